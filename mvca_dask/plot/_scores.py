"""Plots of each row's scores and label: as points, or as a density where the rows are many."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask.plot._canvas import (
    MARKERS,
    VERBATIM,
    Key,
    chosen,
    legend,
    one_axes,
    panels,
    shown,
    whole_ticks,
)
from mvca_dask.plot._counting import Cloud, Pairs, survey_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A lone row in a density must still be seen.
FAINTEST = 0.2


def scatter(
    scores: Any,
    labels: Any = None,
    *,
    which: tuple[int, int] = (0, 1),
    max_points: int = 20_000,
    bins: int = 200,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw two columns of scores against each other, coloured by label.

    Parameters
    ----------
    scores : matrix of shape (n, k)
        What `transform` gives, or whatever :func:`~mvca_dask.open_matrix` takes. A row with a
        missing value is left out.
    labels : array of shape (n,), optional
        Whole numbers, which may be lazy, or text.
    which : (int, int), default (0, 1)
        The components along x and y.
    max_points : int, default 20,000
        More rows than this are counted in two passes, never loaded, and drawn as a density. A cell
        then takes the colour of one of its rows, drawn at random, so that overlap shows.
    bins : int, default 200
        The cells along each side of a density.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    matrix = _scores(scores)
    pair = chosen(which, matrix.shape[1], 2)
    if len(pair) != 2:
        raise InputError(f"which must name two components, not {which!r}.")
    plot = _Plot(matrix, labels, [(pair[0], pair[1])], max_points, bins)
    ax = one_axes(ax)
    plot.draw([ax])
    plot.explain(ax)
    return ax


def pairs(
    scores: Any,
    labels: Any = None,
    *,
    which: Iterable[int] | None = None,
    max_points: int = 20_000,
    bins: int = 100,
    ax: Any = None,
) -> Array:
    """Draw every pair of some columns of scores, in no more passes than one pair takes.

    Parameters
    ----------
    scores, labels, max_points, bins
        As in :func:`scatter`.
    which : iterable of int, optional
        The components to pair. By default the first four.
    ax : Axes or array of Axes, optional
        One to divide, or a square grid with a side one less than the number of components.

    Returns
    -------
    ndarray of Axes
        That grid. The panels above its diagonal are blank.
    """
    matrix = _scores(scores)
    columns = chosen(which, matrix.shape[1], 4)
    if (side := len(columns) - 1) < 1:
        raise InputError(f"which must name at least two components, not {which!r}.")
    rows, across = np.tril_indices(side)
    wanted = [(columns[x], columns[y + 1]) for y, x in zip(rows, across, strict=True)]
    plot = _Plot(matrix, labels, wanted, max_points, bins)
    size = max(2.3, 4.2 / side)
    grid = panels(ax, side**2, side, (size * 1.1, size)).reshape(side, side)
    plot.draw(list(grid[rows, across]))
    for row, column in np.ndindex(grid.shape):
        panel: Any = grid[row, column]
        if column > row:
            panel.set_axis_off()
        if row < side - 1:
            panel.set_xlabel("")
        if column:
            panel.set_ylabel("")
    plot.explain(grid[0, -1], inside=side > 1)
    return grid


def sizes(labels: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how many rows have each label, counted in one pass.

    Parameters
    ----------
    labels : array of shape (n,)
        Whole numbers, which may be lazy, or text.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    survey, key = survey_labels(labels)
    counts = np.bincount(key.entries(np.array(list(survey.counts))), list(survey.counts.values()))
    ax = one_axes(ax, (6.4, 1 + 0.28 * len(counts)))
    bars = ax.barh(range(len(counts)), counts, color=key.colours)
    ax.bar_label(bars, [f"{count:,.0f}" for count in counts], padding=3, fontsize="small")
    ax.set_yticks(range(len(counts)), [shown(name) for name in key.names], **VERBATIM)
    ax.set(xlabel="rows", ylabel="label", ylim=(len(counts) - 0.4, -0.6))
    ax.set_xlim(0, 1.18 * counts.max())
    ax.spines[["top", "right"]].set_visible(False)  # A long count would cross the frame.
    whole_ticks(ax.xaxis)
    return ax


def _scores(scores: Any) -> Matrix:
    if hasattr(scores, "get_params"):
        raise InputError("This plot takes scores, such as model.transform(X), not the model.")
    matrix = as_matrix(scores)
    if matrix.shape[1] < 2:
        raise InputError("A scatter needs two columns of scores, but these have one.")
    return matrix


class _Plot:
    """Reads all that it needs first, so that bad input leaves no empty figure."""

    def __init__(
        self, matrix: Matrix, labels: Any, wanted: Pairs, max_points: int, bins: int
    ) -> None:
        for name, value, least in (("max_points", max_points, 0), ("bins", bins, 1)):
            if not isinstance(value, int | np.integer) or value < least:
                raise InputError(f"{name} must be a whole number from {least}, not {value!r}.")
        columns = sorted({column for pair in wanted for column in pair})
        names = matrix.feature_names
        self.titles = [f"component {c}" if names is None else shown(names[c]) for c in columns]
        self.pairs = [(columns.index(x), columns.index(y)) for x, y in wanted]
        self.labelled = labels is not None
        self.as_points = matrix.shape[0] <= max_points
        self.key: Key
        cloud = Cloud.of(matrix, columns, labels)
        if self.as_points:
            self.rows, self.entries, self.key = cloud.points()
        else:
            survey, self.key = cloud.survey()
            low, high = survey.low.astype(float), survey.high.astype(float)
            margin = np.where(high > low, 0.02 * (high - low), np.maximum(0.02 * abs(low), 0.5))
            self.edges = np.array([low - margin, high + margin])
            self.counts = cloud.density(self.edges, self.key, self.pairs, bins)
            self.fullest = max(int(self.counts.sum(axis=1).max()), 2)

    def draw(self, axes: "list[Axes]") -> None:
        for index, (ax, (x, y)) in enumerate(zip(axes, self.pairs, strict=True)):
            if self.as_points:
                self._draw_points(ax, x, y)
            else:
                self._draw_density(ax, x, y, self.counts[index])
            ax.set_xlabel(self.titles[x], **VERBATIM)
            ax.set_ylabel(self.titles[y], **VERBATIM)

    def explain(self, ax: "Axes", inside: bool = False) -> None:
        """Add the key, or the scale of a density, beside the axes or inside blank ones."""
        from matplotlib.lines import Line2D

        if self.labelled:
            handles = self.key.patches()
            if self.as_points:
                handles = [Line2D([], [], ls="", **self._look(i)) for i in range(len(handles))]
            title = None if self.as_points else "deeper colour,\nmore rows"
            place = {"bbox_to_anchor": (0, 1), "ncols": 1 + len(handles) // 7} if inside else {}
            legend(ax, handles, self.key.names, title=title, **place)
        elif not self.as_points:
            bar = ax.inset_axes((0.1 if inside else 1.03, 0, 0.04, 1))
            ax.figure.colorbar(self.image, cax=bar, label="rows in a cell")

    def _look(self, entry: int) -> dict[str, Any]:
        return {"color": tuple(self.key.colours[entry]), "marker": MARKERS[entry % len(MARKERS)]}

    def _draw_points(self, ax: "Axes", x: int, y: int) -> None:
        area = float(np.clip(12_000 / len(self.rows) / len(self.pairs) ** 0.5, 2.5, 30))
        opacity = 0.8 if len(self.rows) < 5000 else 0.4
        counts = np.bincount(self.entries, minlength=len(self.key.names))
        # The rarest go last, so that they are not buried.
        for entry in np.argsort(-counts, kind="stable"):
            rows = self.rows[self.entries == entry]
            look: dict[str, Any] = self._look(int(entry)) | {"alpha": opacity, "linewidths": 0}
            ax.scatter(rows[:, x], rows[:, y], area, rasterized=len(self.rows) > 500, **look)

    def _draw_density(self, ax: "Axes", x: int, y: int, counts: Array) -> None:
        from matplotlib.colors import LogNorm

        total = counts.sum(axis=0)
        extent = (*self.edges[:, x], *self.edges[:, y])
        place: dict[str, Any] = {"extent": extent, "origin": "lower", "aspect": "auto"}
        if self.labelled:
            depth = np.log(total.clip(1)) / np.log(self.fullest)
            opacity = (total > 0) * (FAINTEST + (1 - FAINTEST) * depth)
            # The commonest label of each cell would draw a sharp border between mixed groups.
            drawn = total * np.random.default_rng(0).random(total.shape)
            entries = (counts.cumsum(axis=0) > drawn).argmax(axis=0)
            picture = np.dstack([self.key.colours[entries], opacity.clip(max=1)])
            ax.imshow(picture, interpolation="nearest", **place)
        else:
            filled, norm = np.ma.masked_equal(total, 0), LogNorm(1, self.fullest)
            self.image = ax.imshow(filled, "viridis", norm, interpolation="nearest", **place)

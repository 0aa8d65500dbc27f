"""Plots of each row's scores and label: as points, or as a density where the rows are many."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.base import is_dask_collection

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.tiles import dense
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import VERBATIM, Key, shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The opacity of a cell of a density that holds one row.
FAINTEST = 0.2
MARKERS = "os^Dv"
#: More different labels than this are taken for measurements, and refused.
MOST_LABELS = 10_000
#: The (x, y) columns of each panel.
Pairs = Sequence[tuple[int, int]]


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
    """
    matrix = _scores(scores)
    pair = canvas.chosen(which, matrix.shape[1], 2)
    if len(pair) != 2:
        raise InputError(f"which must name two components, not {which!r}.")
    plot = _Plot(matrix, labels, [(pair[0], pair[1])], max_points, bins)
    ax = canvas.one_axes(ax)
    plot.draw([ax])
    plot.add_legend(ax)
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
    columns = canvas.chosen(which, matrix.shape[1], 4)
    if (side := len(columns) - 1) < 1:
        raise InputError(f"which must name at least two components, not {which!r}.")
    rows, across = np.tril_indices(side)
    wanted = [(columns[x], columns[y + 1]) for y, x in zip(rows, across, strict=True)]
    plot = _Plot(matrix, labels, wanted, max_points, bins)
    size = max(2.3, 4.2 / side)
    grid = canvas.panels(ax, side**2, side, (size * 1.1, size)).reshape(side, side)
    plot.draw(list(grid[rows, across]))
    for row, column in np.ndindex(grid.shape):
        panel: Any = grid[row, column]
        if column > row:
            panel.set_axis_off()
        if row < side - 1:
            panel.set_xlabel("")
        if column:
            panel.set_ylabel("")
    plot.add_legend(grid[0, -1], inside=side > 1)
    return grid


def sizes(labels: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how many rows have each label, counted in one pass.

    Parameters
    ----------
    labels : array of shape (n,)
        Whole numbers, which may be lazy, or text.
    """
    numbers, names = _numbered(labels)
    if not hasattr(numbers, "shape"):
        raise InputError("labels must be an array, with a label for each row.")
    column = as_matrix(numbers[..., None])
    by_label = _one_pass(_dataset(column, column), _extent, "surveying the rows").counts
    key = Key.of(by_label, names)
    counts = np.bincount(key.entries(np.array(list(by_label))), list(by_label.values()))
    ax = canvas.one_axes(ax, (6.4, 1 + 0.28 * len(counts)))
    bars = ax.barh(range(len(counts)), counts, color=key.colours)
    ax.bar_label(bars, [f"{count:,.0f}" for count in counts], padding=3, fontsize="small")
    ax.set_yticks(range(len(counts)), [shown(name) for name in key.names], **VERBATIM)
    ax.set(xlabel="rows", ylabel="label", ylim=(len(counts) - 0.4, -0.6))
    ax.set_xlim(0, 1.18 * counts.max())
    ax.spines[["top", "right"]].set_visible(False)  # A long count would cross the frame.
    canvas.whole_ticks(ax.xaxis)
    return ax


def _scores(scores: Any) -> Matrix:
    if hasattr(scores, "get_params"):
        raise InputError("This plot takes scores, such as model.transform(X), not the model.")
    matrix = as_matrix(scores)
    if matrix.shape[1] < 2:
        raise InputError("A scatter needs two columns of scores, but these have one.")
    return matrix


class _Plot:
    """Pairs of columns, as points or as densities.

    The rows are read before any figure is made, so that bad input leaves no empty figure.
    """

    def __init__(
        self, matrix: Matrix, labels: Any, wanted: Pairs, max_points: int, bins: int
    ) -> None:
        canvas.check_count("max_points", max_points, 0)
        canvas.check_count("bins", bins)
        columns = sorted({column for pair in wanted for column in pair})
        names = matrix.feature_names
        self.titles = [f"component {c}" if names is None else shown(names[c]) for c in columns]
        self.pairs = [(columns.index(x), columns.index(y)) for x, y in wanted]
        self.labelled = labels is not None
        self.as_points = matrix.shape[0] <= max_points
        numbers, label_names = (None, None) if labels is None else _numbered(labels)
        dataset = _dataset(matrix[:, columns], numbers)
        if self.as_points:
            parts = _one_pass(dataset, lambda *part: [part], "reading the scores")
            self.rows, numbers = (np.concatenate(part) for part in zip(*parts, strict=True))
            self.key = Key.of(_extent(self.rows, numbers).counts, label_names)
            self.entries = self.key.entries(numbers)
            return
        extent = _one_pass(dataset, _extent, "surveying the rows")
        self.key = Key.of(extent.counts, label_names)
        low, high = extent.low.astype(float), extent.high.astype(float)
        margin = np.where(high > low, 0.02 * (high - low), np.maximum(0.02 * abs(low), 0.5))
        self.edges = np.array([low - margin, high + margin])
        size = 8 * len(self.pairs) * len(self.key.names) * bins**2
        needs = Needs(task=2 * size, summary=size, driver=2 * size, advice="Try fewer bins.")
        count = partial(_histograms, self.edges, self.key, self.pairs, bins)
        self.counts = _one_pass(dataset, count, "counting the rows", needs)
        self.fullest = max(int(self.counts.sum(axis=1).max()), 2)

    def draw(self, axes: "list[Axes]") -> None:
        for index, (ax, (x, y)) in enumerate(zip(axes, self.pairs, strict=True)):
            if self.as_points:
                self._draw_points(ax, x, y)
            else:
                self._draw_density(ax, x, y, self.counts[index])
            ax.set_xlabel(self.titles[x], **VERBATIM)
            ax.set_ylabel(self.titles[y], **VERBATIM)

    def add_legend(self, ax: "Axes", inside: bool = False) -> None:
        """Add the labels' legend or a colour bar, beside the axes or inside blank ones."""
        from matplotlib.lines import Line2D

        if self.labelled:
            handles = self.key.patches()
            if self.as_points:
                handles = [Line2D([], [], ls="", **self._style(i)) for i in range(len(handles))]
            title = None if self.as_points else "deeper colour,\nmore rows"
            place = {"bbox_to_anchor": (0, 1), "ncols": 1 + len(handles) // 7} if inside else {}
            canvas.legend(ax, handles, self.key.names, title=title, **place)
        elif not self.as_points:
            bar = ax.inset_axes((0.1 if inside else 1.03, 0, 0.04, 1))
            ax.figure.colorbar(self.image, cax=bar, label="rows in a cell")

    def _style(self, entry: int) -> dict[str, Any]:
        return {"color": tuple(self.key.colours[entry]), "marker": MARKERS[entry % len(MARKERS)]}

    def _draw_points(self, ax: "Axes", x: int, y: int) -> None:
        area = float(np.clip(12_000 / len(self.rows) / len(self.pairs) ** 0.5, 2.5, 30))
        opacity = 0.8 if len(self.rows) < 5000 else 0.4
        counts = np.bincount(self.entries, minlength=len(self.key.names))
        # The rarest go last, so that they are not buried.
        for entry in np.argsort(-counts, kind="stable"):
            rows = self.rows[self.entries == entry]
            style: dict[str, Any] = self._style(int(entry)) | {"alpha": opacity, "linewidths": 0}
            ax.scatter(rows[:, x], rows[:, y], area, rasterized=len(self.rows) > 500, **style)

    def _draw_density(self, ax: "Axes", x: int, y: int, counts: Array) -> None:
        from matplotlib.colors import LogNorm

        total = counts.sum(axis=0)
        extent = (*self.edges[:, x], *self.edges[:, y])
        place: dict[str, Any] = {"extent": extent, "origin": "lower", "aspect": "auto"}
        if self.labelled:
            depth = np.log(total.clip(1)) / np.log(self.fullest)
            opacity = (total > 0) * (FAINTEST + (1 - FAINTEST) * depth)
            # Colour each cell by a random one of its rows. Its commonest label would draw a sharp
            # border between groups that overlap.
            drawn = total * np.random.default_rng(0).random(total.shape)
            entries = (counts.cumsum(axis=0) > drawn).argmax(axis=0)
            picture = np.dstack([self.key.colours[entries], opacity.clip(max=1)])
            ax.imshow(picture, interpolation="nearest", **place)
        else:
            filled, norm = np.ma.masked_equal(total, 0), LogNorm(1, self.fullest)
            self.image = ax.imshow(filled, "viridis", norm, interpolation="nearest", **place)


def _dataset(matrix: Matrix, labels: Any) -> Dataset:
    """Return the rows with numeric labels beside them, and with NaN allowed in both."""
    sides = {}
    if labels is not None:
        sides["labels"] = open_aligned(labels, matrix, "labels", n_columns=1)
    rules = dict.fromkeys((MAIN, "labels"), Rule(missing=True))
    return replace(matrix._dataset, aligned=sides, rules=rules)


def _numbered(labels: Any) -> tuple[Any, list[str] | None]:
    """Return labels as numbers, with the text that each stands for. Lazy ones stay unread."""
    if isinstance(labels, str | os.PathLike | Matrix):
        return labels, None
    dtype = getattr(labels, "dtype", None)
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    if is_dask_collection(labels) or (numeric and not hasattr(labels, "iloc")):
        return getattr(labels, "data", labels) if hasattr(labels, "dims") else labels, None
    values = np.asarray(labels)
    if values.dtype.kind in "iuf":
        return values, None
    names, numbers = np.unique(values.astype(str), return_inverse=True)
    return numbers.reshape(values.shape), names.tolist()


def _one_pass(dataset: Dataset, summarise: Any, phase: str, needs: Needs | None = None) -> Any:
    """Return the sum of `summarise(rows, labels)` over all the blocks."""
    needs = replace(needs or Needs(), row=64 + 32 * dataset.shape[1])
    return reduce_rows(
        dataset, Reduction(partial(_on_complete, summarise), phase=phase), needs, "plot"
    )


@dataclass(frozen=True)
class _Extent:
    """Each column's least and greatest value, and how many rows have each label."""

    low: Array
    high: Array
    counts: Counter[int]

    def __post_init__(self) -> None:
        if len(self.counts) > MOST_LABELS:
            raise InputError(f"Over {MOST_LABELS:,} different labels are too many to draw.")

    def __add__(self, other: "_Extent") -> "_Extent":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Extent(low, high, self.counts + other.counts)


def _on_complete(summarise: Any, block: Block) -> Any:
    """Summarise the rows that have no missing value, and their labels (0 if there are none)."""
    rows = dense(block.rows)
    labels = dense(block.sides["labels"]).ravel() if block.sides else np.zeros(len(rows))
    missing = np.isnan(rows).any(axis=1) | np.isnan(labels)
    if missing.any():
        rows, labels = rows[~missing], labels[~missing]
    return summarise(rows, canvas.whole_numbers(labels))


def _extent(rows: Array, labels: Array) -> _Extent:
    low = np.array([column.min(initial=np.inf) for column in rows.T])
    high = np.array([column.max(initial=-np.inf) for column in rows.T])
    values, counts = np.unique(labels, return_counts=True)
    return _Extent(low, high, Counter(dict(zip(values.tolist(), counts.tolist(), strict=True))))


def _histograms(
    edges: Array, key: Key, pairs: Pairs, bins: int, rows: Array, labels: Array
) -> Array:
    """Return counts of shape (pairs, key entries, y bins, x bins). `edges` is (2, columns)."""
    low, high = edges
    cells = ((rows - low) * (bins / (high - low))).astype(np.intp).clip(0, bins - 1)
    layers, shape = key.entries(labels) * bins, (len(key.names), bins, bins)
    places = ((layers + cells[:, y]) * bins + cells[:, x] for x, y in pairs)
    return np.stack([np.bincount(p, minlength=np.prod(shape)).reshape(shape) for p in places])

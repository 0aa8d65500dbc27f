"""Plots of each row's scores and label: as points, as a density of many, or against time."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import dask.array as da
import numpy as np
import pandas as pd
from dask.base import is_dask_collection

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._estimators import parameters
from mvca_dask._kernels.tiles import dense
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.axes import Axes as Samples
from mvca_dask._matrix.axes import decoded, unflatten_lazily
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._sources.stack import Spread
from mvca_dask._sources.variable import Coordinate, is_text, read_box
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import VERBATIM, Key, shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The opacity of a cell of a density that holds one row.
FAINTEST = 0.2
MARKERS = "os^Dv"
#: More different labels than this are taken for measurements, and refused.
MOST_LABELS = 10_000
#: The span of time is divided into this many steps, each narrower than a pixel.
N_STEPS = 2000
_FORMATS = ("%Y", "%Y-%m", "%Y-%m-%d", "%Y-%m-%d\n%H:00", "%Y-%m-%d\n%H:%M", "%Y-%m-%d\n%H:%M:%S")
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
    if np.size(which) != 2:
        raise InputError(f"which must name two components, not {which!r}.")
    grid = pairs(scores, labels, which=which, max_points=max_points, bins=bins, ax=ax)
    return cast("Axes", grid.item())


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
        One to divide, or a square grid with a side one less than the number of components. The
        grid is returned, with the panels above its diagonal blank.
    """
    if hasattr(scores, "get_params"):
        raise InputError("This plot takes scores, such as model.transform(X), not the model.")
    matrix = as_matrix(scores)
    if matrix.shape[1] < 2:
        raise InputError("A scatter needs two columns of scores, but these have one.")
    columns = canvas.chosen(which, matrix.shape[1], 4)
    if (side := len(columns) - 1) < 1:
        raise InputError(f"which must name at least two components, not {which!r}.")
    parameters.count("max_points", max_points, 0)
    parameters.count("bins", bins)
    read, places = np.unique(columns, return_inverse=True)
    down, across = np.tril_indices(side)
    wanted = list(zip(places[across], places[down + 1], strict=True))
    numbers, names = _numbered(labels)
    dataset = _dataset(matrix[:, read], numbers)
    # The rows are surveyed before any figure is made, so that bad ones leave no empty figure.
    extent = _one_pass(dataset, _extent, "surveying the rows")
    key = Key(extent.counts, names)

    size = max(2.3, 4.2 / side)
    grid = canvas.panels(ax, side**2, side, (size * 1.1, size)).reshape(side, side)
    if matrix.shape[0] <= max_points:
        handles, title = _draw_points(grid[down, across], wanted, dataset, key), None
    else:
        image = _draw_densities(grid[down, across], wanted, dataset, key, extent, bins)
        handles, title = key.patches(), "deeper colour,\nmore rows"
    own = matrix.feature_names
    titles = [f"component {c}" if own is None else shown(own[c]) for c in columns]
    for index in range(side):
        grid[-1, index].set_xlabel(titles[index], **VERBATIM)
        grid[index, 0].set_ylabel(titles[index + 1], **VERBATIM)
    for panel in grid[np.triu_indices(side, 1)]:
        panel.set_axis_off()
    # The legend or colour bar goes in the blank corner, or else beside the only panel.
    corner = grid[0, -1]
    if labels is not None:
        place = {"bbox_to_anchor": (0, 1), "ncols": 1 + len(handles) // 7} if side > 1 else {}
        canvas.legend(corner, handles, key.names, title=title, **place)
    elif matrix.shape[0] > max_points:
        bar = corner.inset_axes((0.1 if side > 1 else 1.03, 0, 0.04, 1))
        corner.figure.colorbar(image, cax=bar, label="rows in a cell")
    return grid


def sizes(labels: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how many rows have each label, in one pass. `labels` are as in :func:`scatter`."""
    numbers, names = _numbered(labels)
    if not hasattr(numbers, "shape"):
        raise InputError("labels must be an array, with a label for each row.")
    column = as_matrix(numbers[..., None])
    by_label = _one_pass(_dataset(column, column), _extent, "surveying the rows").counts
    key = Key(by_label, names)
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


def over_time(scores: da.Array, samples: Samples, noun: str) -> Array | None:
    """Draw each score's mean and range in each step of time. None if the rows span no time."""
    timed = [name for name, labels in samples.coordinates.items() if _is_time(name, labels)]
    if not timed:
        return None
    labels = samples.coordinates[max(timed, key=lambda name: name in samples.dims)]
    sizes = dict(zip(samples.dims, samples.shape, strict=True))
    read = partial(_read_times, labels.values if len(sizes) == 1 else Spread(labels, sizes))
    times = da.arange(samples.size, chunks=2**16).map_blocks(read, meta=np.empty(0))
    first, last = da.compute(da.nanmin(times), da.nanmax(times))
    if not first < last:
        return None
    # Rows that were left out come back as NaN, and so leave gaps.
    flat = Samples(("row",), (samples.size,), keep=samples.keep)
    rows = da.hstack([times[:, None], unflatten_lazily(scores[:, : canvas.MOST_PANELS], flat)])
    table = as_matrix(rows).column_stats(by=((times - first) / (last - first) * N_STEPS).round())
    mean, low, high = table[["mean", "min", "max"]].to_numpy().T.reshape(3, -1, rows.shape[1])
    axes = canvas.panels(None, rows.shape[1] - 1, 1, (8, 1.4))
    for column, ax in enumerate(axes, 1):
        style = {"color": tuple(canvas.PALETTE[column - 1]), "linewidth": 0.8}
        ax.fill_between(mean[:, 0], low[:, column], high[:, column], alpha=0.3, **style)
        ax.plot(mean[:, 0], mean[:, column], marker="." if len(mean) <= 200 else "", **style)
        ax.set_ylabel(f"{noun} {column - 1}")
        ax.sharex(axes[0])
        ax.label_outer()
    attributes = {"units": "seconds since 1970-01-01"} if is_text(labels.values) else labels.attrs
    _label_times(axes[-1], Coordinate(("time",), np.linspace(first, last, N_STEPS), attributes))
    return axes


def _is_time(name: str, labels: Coordinate) -> bool:
    if not is_text(labels.values):
        return " since " in str(labels.attrs.get("units")) or name in ("time", "frame_start")
    first = read_box(labels.values, (slice(0, 1),) * len(labels.dims)).item()
    return re.match(r"\d{4}-\d\d-\d\d($|[ T]\d)", first) is not None


def _read_times(times: Any, places: Array) -> Array:
    values = read_box(times, (slice(places[0], places[-1] + 1),))
    if not is_text(values):
        return values.astype(float)
    dates = pd.to_datetime(values, errors="coerce", format="ISO8601", utc=True)
    return np.asarray((dates - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds())


def _label_times(ax: Any, span: Coordinate) -> None:
    """Put ticks where years begin, or finer units. Matplotlib's own know only one calendar."""
    if (dates := decoded(span)).dtype.kind == "f":
        ax.set_xlabel(f"time ({span.attrs.get('units', 'as stored')})", **VERBATIM)
        return
    for form in _FORMATS:
        texts = np.array(dates.to_index().strftime(form))
        if len(starts := 1 + np.flatnonzero(texts[1:] != texts[:-1])) > 1:
            break
    starts = starts[:: 1 + len(starts) // 8]
    ax.set_xticks(np.asarray(span.values)[starts], texts[starts])


def _draw_points(axes: Array, wanted: Pairs, dataset: Dataset, key: Key) -> list[Any]:
    """Draw every row in each panel, and return the handles for a legend."""
    from matplotlib.lines import Line2D

    parts = _one_pass(dataset, lambda *part: [part], "reading the scores")
    rows, labels = (np.concatenate(part) for part in zip(*parts, strict=True))
    entries = key.entries(labels)
    markers = [MARKERS[entry % len(MARKERS)] for entry in range(len(key.names))]
    area = np.clip(12_000 / len(rows) / len(wanted) ** 0.5, 2.5, 30)
    style = {"alpha": 0.8 if len(rows) < 5000 else 0.4, "lw": 0, "rasterized": len(rows) > 500}
    # The rarest go last, so that they are not buried.
    for entry in np.argsort(-np.bincount(entries), kind="stable"):
        own, colour = rows[entries == entry], tuple(key.colours[entry])
        for ax, (x, y) in zip(axes, wanted, strict=True):
            ax.scatter(own[:, x], own[:, y], area, color=colour, marker=markers[entry], **style)
    return [Line2D([], [], ls="", c=c, marker=m) for c, m in zip(key.colours, markers, strict=True)]


def _draw_densities(
    axes: Array, wanted: Pairs, dataset: Dataset, key: Key, extent: "_Extent", bins: int
) -> Any:
    """Count the rows into cells in one pass, draw them, and return an image for a colour bar."""
    from matplotlib.colors import LogNorm

    low, high = extent.low.astype(float), extent.high.astype(float)
    margin = np.where(high > low, 0.02 * (high - low), np.maximum(0.02 * abs(low), 0.5))
    edges = np.array([low - margin, high + margin])
    size = 8 * len(wanted) * len(key.names) * bins**2
    needs = Needs(task=2 * size, summary=size, driver=2 * size, advice="Try fewer bins.")
    count = partial(_histograms, edges, key, wanted, bins)
    histograms = _one_pass(dataset, count, "counting the rows", needs)
    fullest = max(histograms.sum(axis=1).max(), 2)
    for ax, (x, y), counts in zip(axes, wanted, histograms, strict=True):
        total = counts.sum(axis=0)
        picture: Array = np.ma.masked_equal(total, 0)
        norm = None if dataset.aligned else LogNorm(1, fullest)
        if dataset.aligned:
            depth = np.log(total.clip(1)) / np.log(fullest)
            opacity = (total > 0) * (FAINTEST + (1 - FAINTEST) * depth)
            # Colour each cell by a random one of its rows. Its commonest label would draw a sharp
            # border between groups that overlap.
            drawn = total * np.random.default_rng(0).random(total.shape)
            entries = (counts.cumsum(axis=0) > drawn).argmax(axis=0)
            picture = np.dstack([key.colours[entries], opacity.clip(max=1)])
        place = {"extent": (*edges[:, x], *edges[:, y]), "origin": "lower", "aspect": "auto"}
        image = ax.imshow(picture, "viridis", norm, interpolation="nearest", **place)
    return image


def _dataset(matrix: Matrix, labels: Any) -> Dataset:
    """Return the rows with numeric labels beside them, and with NaN allowed in both."""
    sides = {}
    if labels is not None:
        sides["labels"] = open_aligned(labels, matrix, "labels", n_columns=1)
    rules = dict.fromkeys((MAIN, "labels"), Rule(missing=True))
    return replace(matrix._dataset, aligned=sides, rules=rules)


def _numbered(labels: Any) -> tuple[Any, list[str] | None]:
    """Return labels as numbers, with the text that each stands for. Lazy ones stay unread."""
    if isinstance(labels, str | os.PathLike | Matrix | None):
        return labels, None
    dtype = getattr(labels, "dtype", None)
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    if is_dask_collection(labels) or (numeric and not hasattr(labels, "iloc")):
        return labels.data if hasattr(labels, "dims") else labels, None
    values = np.asarray(labels)
    if values.dtype.kind in "iuf":
        return values, None
    names, numbers = np.unique(values.astype(str), return_inverse=True)
    return numbers.reshape(values.shape), names.tolist()


def _one_pass(dataset: Dataset, summarise: Any, phase: str, needs: Needs | None = None) -> Any:
    """Return the sum of `summarise(rows, labels)` over all the blocks."""
    needs = replace(needs or Needs(), row=64 + 32 * dataset.shape[1])
    reduction = Reduction(partial(_on_complete, summarise), phase=phase)
    return reduce_rows(dataset, reduction, needs, "plot")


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

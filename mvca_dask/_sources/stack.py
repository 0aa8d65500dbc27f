"""Sources and their labels, joined one below or beside another, or with rows picked, uncopied."""

import copy
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Cuts, Rows, Source, stack_rows
from mvca_dask._core.settings import memory_budget
from mvca_dask._sources import variable as variables
from mvca_dask._sources.arrays import DaskSource, MemorySource
from mvca_dask._sources.masks import Places, as_index
from mvca_dask._sources.variable import Box, Coordinate, FlatSource, Variable

# How much of a source, or of its labels, is read at once to pick rows from.
_BYTES_AT_ONCE = 2**21
# The share of the budget for loaded files that wait for their next task. One may always wait.
_WAITING_SHARE = 1 / 8
_WAITING_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class Part:
    source: Source
    #: For each of the stack's columns, its index in this source, or −1 if it is absent.
    #: None if the source has the stack's columns already.
    columns: Array | None = None
    #: What its values are multiplied by, to be in the stack's units.
    factor: float = 1.0


class Stack(Source):
    """Sources one below another. A column that one lacks holds `fill`, or 0 if any is sparse."""

    def __init__(self, parts: Sequence[Part], n_columns: int, fill: float = 0.0) -> None:
        self._parts = [_unloaded(part) for part in parts]
        sources = [part.source for part in self._parts]
        self._edges = [0, *accumulate(source.shape[0] for source in sources)]
        self._densities = [source.entries_per_row for source in sources]
        self.shape = (self._edges[-1], n_columns)
        self.sparse = any(source.sparse for source in sources)
        stored = float(np.diff(self._edges) @ self._densities) / max(self.shape[0], 1)
        self.entries_per_row = stored if self.sparse else max(stored, n_columns)
        self._fill = 0.0 if self.sparse else fill
        maps = {id(part.columns): part.columns for part in parts if part.columns is not None}
        gaps = math.isnan(self._fill) and any(columns.min() < 0 for columns in maps.values())
        self.dtype = np.result_type(*{source.dtype for source in sources})
        scaled = any(part.factor != 1 for part in parts)
        if (gaps or scaled or self.sparse) and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)
        self.dtype = np.promote_types(self.dtype, np.float32) if self.sparse else self.dtype
        self.in_memory = all(source.in_memory for source in sources)
        self.computed = any(source.computed for source in sources)
        self.remote = any(source.remote for source in sources)
        self.chunk_bytes = max(max(s.chunk_bytes, s.loaded_bytes) for s in sources)
        self.grid = (1, n_columns if maps else max(source.grid[1] for source in sources))
        #: In the copy that is a task's first input, how many of its other inputs each part has.
        self._n_inputs: list[int] = []
        #: In a task's own copy, the parts whose rows it was given.
        self._attached: dict[int, Part] | None = None
        #: The index of the part that was read last, and the copy of it that holds its values.
        self._loaded: tuple[int, Part] | None = None
        #: Files that load whole and that several tasks read, by their first row in the stack.
        #: Each waits here, with the number of its rows that no task has claimed yet.
        self._waiting: dict[int, tuple[Source, int]] = {}
        self._claimed: dict[int, Source] = {}

    def cuts(self, n_rows: int) -> Cuts:
        # `filled` is the size of the open span, in average rows: a denser row weighs more.
        starts, filled, mean = [0], 0.0, self.entries_per_row
        for part, top, density in zip(self._parts, self._edges, self._densities, strict=False):
            source, weight = part.source, max((density + 1) / (mean + 1), 1)
            size, step = source.shape[0], max(int(n_rows / weight), 1)
            if size > step:
                own = Cuts.every(step, size) if source.loaded_bytes else source.cuts(step)
                starts += [top + start for start in own.starts if top + start]
                filled = n_rows
            elif filled + size * weight > n_rows:
                starts.append(top)
                filled = size * weight
            else:  # Small files share a span.
                filled += size * weight
        return Cuts.at(starts, self.shape[0])

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        start, stop = variables.bounds_of(rows, self.shape[0])
        pieces = list(_pieces(self._edges, start, stop)) or [(0, 0, 0)]
        return stack_rows([self._read(index, slice(a, b), columns) for index, a, b in pieces])

    def graph(self) -> dict[Any, Any]:
        return {key: task for part in self._parts for key, task in part.source.graph().items()}

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        pieces = list(_pieces(self._edges, start, stop))
        inputs = [self._parts[index].source.inputs(a, b) for index, a, b in pieces]
        own = self._only(pieces[0][0], pieces[-1][0] + 1)
        own._n_inputs = [len(some) for some in inputs]
        return own, *(item for some in inputs for item in some)

    def detached(self) -> Source:
        return self._only(0, 1)  # Workers are checked by an empty read of the first part.

    def _only(self, first: int, stop: int) -> "Stack":
        """Return a copy that can read only these parts, and holds none of their rows."""
        other = copy.copy(self)
        other._parts = [replace(p, source=p.source.detached()) for p in self._parts[first:stop]]
        other._edges, other._densities = self._edges[first : stop + 1], []
        other._loaded, other._waiting = None, {}
        return other

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        """Return a copy for one task, which loads one file at a time."""
        other: Stack = copy.copy(inputs[0])
        other._attached, other._claimed, rest = {}, {}, iter(inputs[1:])
        pieces = _pieces(other._edges, start, stop)
        for (index, a, b), count in zip(pieces, other._n_inputs, strict=True):
            part = other._parts[index]
            if count:
                source = part.source.attached(a, b, list(islice(rest, count)))
                other._attached[index] = replace(part, source=source)
            elif part.source.loaded_bytes and b - a < part.source.shape[0]:
                other._claimed[index] = self._claim(part, other._edges[index], b - a)
        return other

    def _claim(self, part: Part, top: int, n_rows: int) -> Source:
        """Return the copy of a file that tasks share, so that a pass loads it only once."""
        most = max(int(_WAITING_SHARE * memory_budget() / self.chunk_bytes), 1)
        with _WAITING_LOCK:
            source, left = self._waiting.pop(top, (_unloaded(part).source, part.source.shape[0]))
            if left > n_rows:
                self._waiting[top] = source, left - n_rows
            for oldest in list(self._waiting)[:-most]:
                del self._waiting[oldest]
        return source

    def _read(self, index: int, rows: slice, columns: slice) -> Rows:
        part, in_task = self._parts[index], self._attached is not None
        if self._attached and index in self._attached:
            part = self._attached[index]
        elif (in_task or part.source.loaded_bytes) and rows.start < rows.stop:
            if (loaded := self._loaded) is None or loaded[0] != index:
                source = self._claimed.pop(index, None) or _unloaded(part).source
                source = source.attached(rows.start, source.shape[0], ()) if in_task else source
                loaded = self._loaded = index, replace(part, source=source)
            part = loaded[1]
        if part.columns is None:
            values = part.source.read(rows, columns)
        else:
            values = with_columns(self._typed(part.source.read(rows)), part.columns[columns])
            if self._fill and not sp.issparse(values) and values.dtype.kind == "f":
                values[:, part.columns[columns] < 0] = self._fill
        return self._typed(values) if part.factor == 1 else self._typed(values) * part.factor

    def _typed(self, rows: Rows) -> Rows:
        if not sp.issparse(rows):
            rows = rows.astype(self.dtype, copy=False)
            return sp.csr_array(rows) if self.sparse else rows
        # SciPy's own `astype` would sort the entries.
        values = rows.data.astype(self.dtype, copy=False)
        return sp.csr_array((values, rows.indices, rows.indptr), rows.shape)


class SideBySide(Source):
    """Sources of the same rows, with the columns of each after those of the one before."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._edges = sources, [0, *accumulate(s.shape[1] for s in sources)]
        self._factors: Sequence[float] = [1.0] * len(sources)
        self.shape = (sources[0].shape[0], self._edges[-1])
        self.dtype = np.result_type(
            "f4", *(s.dtype if s.dtype.kind == "f" else "f8" for s in sources)
        )
        self.sparse = any(source.sparse for source in sources)
        self.in_memory = all(source.in_memory for source in sources)
        self.computed = any(source.computed for source in sources)
        self.remote = any(source.remote for source in sources)
        self.entries_per_row = sum(source.entries_per_row for source in sources)
        self.chunk_bytes = sum(source.chunk_bytes for source in sources)
        self.loaded_bytes = sum(source.loaded_bytes for source in sources)
        # Reads follow the source with the longest chunks, or the sparse one with the most entries.
        demands = [(source.sparse, source.grid[0], source.entries_per_row) for source in sources]
        self._lead = demands.index(max(demands))
        self.grid = sources[self._lead].grid

    def scaled(self, factors: Sequence[float]) -> "SideBySide":
        """Return this with each source's values multiplied by its factor."""
        other = copy.copy(self)
        other._factors = [a * b for a, b in zip(self._factors, factors, strict=True)]
        return other

    def cuts(self, n_rows: int) -> Cuts:
        return self._sources[self._lead].cuts(n_rows)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        parts = []
        for i, start, stop in _pieces(self._edges, *variables.bounds_of(columns, self.shape[1])):
            part = self._sources[i].read(rows, EVERY if columns == EVERY else slice(start, stop))
            factor = self._factors[i]
            parts.append(part if factor == 1 else part.astype(self.dtype) * factor)
        if self.sparse:
            return sp.hstack(list(map(sp.csr_array, parts)), format="csr", dtype=self.dtype)
        return np.concatenate(parts, axis=1, dtype=self.dtype)

    def graph(self) -> dict[Any, Any]:
        return {key: task for source in self._sources for key, task in source.graph().items()}

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        """Return how many inputs each source has, and then those, unless there are none."""
        each = [source.inputs(start, stop) for source in self._sources]
        return (np.array(list(map(len, each))), *chain(*each)) if any(each) else ()

    def detached(self) -> Source:
        other = copy.copy(self)
        other._sources = [source.detached() for source in self._sources]
        return other

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        other, rest = copy.copy(self), iter(inputs)
        pairs = zip(self._sources, next(rest, [0] * len(self._sources)), strict=True)
        other._sources = [source.attached(start, stop, [*islice(rest, n)]) for source, n in pairs]
        return other


def with_columns(rows: Rows, columns: Array) -> Rows:
    """Return a copy with these columns, and zeros where one is −1."""
    if not sp.issparse(rows):
        chosen = rows.take(columns, axis=1)
        chosen[:, columns < 0] = 0
        return chosen
    from mvca_dask._kernels.columns import renumbered  # Dense rows need not wait for numba.

    return renumbered(rows, columns)


class Joined(Variable):
    """Vectors end to end. Numbers beside text become text, unless `keep_numbers` is set."""

    def __init__(
        self, vectors: Sequence[Variable | Array], dtype: Any = None, *, keep_numbers: bool = False
    ) -> None:
        self._vectors, self._keep_numbers = vectors, keep_numbers
        if dtype is None:
            dtype = np.result_type(*{v.dtype if v.dtype.kind in "biuf" else "O" for v in vectors})
        self._edges = [0, *accumulate(vector.shape[0] for vector in vectors)]
        self.shape, self.dtype = (self._edges[-1],), np.dtype(dtype)

    def read(self, box: Box) -> Array:
        values, filled = np.empty(variables.box_shape(box), self.dtype), 0
        for index, a, b in _pieces(self._edges, box[0].start, box[0].stop):
            own = variables.read_box(self._vectors[index], (slice(a, b),))
            as_text = self.dtype.kind == "O" and own.dtype.kind != "O" and not self._keep_numbers
            values[filled : filled + b - a] = own.astype(str) if as_text else own
            filled += b - a
        return values


def _pieces(edges: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield each part that a range touches, and the range within it."""
    if start >= stop:
        return
    for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        top = edges[index]
        yield index, max(start, top) - top, min(stop, edges[index + 1]) - top


def _unloaded(part: Part) -> Part:
    """Copy a part that loads its file whole, so that the values are freed with the copy."""
    return replace(part, source=copy.deepcopy(part.source)) if part.source.loaded_bytes else part


class Spread(Variable):
    """A coordinate, broadcast over axes of the given sizes and then flattened."""

    def __init__(self, coordinate: Coordinate, sizes: Mapping[str, int]) -> None:
        self._coordinate, self._sizes = coordinate, sizes
        self.shape, self.dtype = (math.prod(sizes.values()),), coordinate.values.dtype

    def read(self, box: Box) -> Array:
        places = np.unravel_index(np.arange(box[0].start, box[0].stop), [*self._sizes.values()])
        along = dict(zip(self._sizes, places, strict=True))
        index = tuple(along[dim] for dim in self._coordinate.dims)
        return np.broadcast_to(variables.read_all(self._coordinate.values)[index], places[0].shape)


def picked_rows(source: Source, index: Places) -> Source:
    """Return `source[index]`, for row numbers in any order."""
    if isinstance(source, MemorySource):
        return MemorySource(source.array[as_index(index)])
    if isinstance(source, DaskSource) and not source.sparse:
        return DaskSource(source.array[as_index(index)])
    return _PickedRows(source, index)


class _PickedRows(Source):
    """`source[index]`, read on demand."""

    def __init__(self, source: Source, index: Places) -> None:
        self._source, self._index, self.entries_per_row = source, index, source.entries_per_row
        self.shape, self.dtype = (len(index), source.shape[1]), source.dtype
        self.sparse, self.loaded_bytes = source.sparse, source.loaded_bytes
        self.chunk_bytes = max(source.chunk_bytes, _BYTES_AT_ONCE)
        self.grid, self.remote = (1, source.shape[1]), source.remote
        self._starts = source.cuts(int(_BYTES_AT_ONCE / (12 * self.entries_per_row + 1)) + 1).starts

    def cuts(self, n_rows: int) -> Cuts:
        return Cuts.every(n_rows, self.shape[0])

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        """Read once from each span of the source that has any of the rows."""
        if not len(wanted := self._index[rows]):
            return self._source.read(slice(0, 0), columns)
        distinct, order = np.unique(wanted, return_inverse=True)
        if isinstance(self._starts, range):  # It may be too long to expand.
            spans = distinct // self._starts.step
        else:
            spans = np.searchsorted(self._starts, distinct, "right")
        parts = []
        for group in np.split(distinct, np.flatnonzero(np.diff(spans)) + 1):
            first, last = int(group[0]), int(group[-1])
            parts.append(self._source.read(slice(first, last + 1), columns)[group - first])
        return stack_rows(parts)[order]


class Picked(Variable):
    """`vector[index]`, read on demand."""

    def __init__(self, vector: Variable, index: Places) -> None:
        self._column = _PickedRows(FlatSource(vector, [0], []), index)
        self.shape, self.dtype = (len(index),), vector.dtype

    def read(self, box: Box) -> Array:
        return np.ravel(self._column.read(box[0]))

"""Sources whose rows reach a task as its arguments: arrays in memory, and dask arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import optimize
from dask.task_spec import TaskRef

from mvca_dask._core.block import EVERY, Array, Rows, stack_rows, view_rows
from mvca_dask._core.source import Cuts, Source


class MemorySource(Source):
    """A NumPy array or a CSR array that the caller holds."""

    in_memory = True

    def __init__(self, array: Rows) -> None:
        self.array = array
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = array.dtype
        self.sparse = sp.issparse(array)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        return self.array[rows] if columns == EVERY else self.array[rows, columns]

    def entry_offsets(self, start: int, stop: int) -> Array:
        return np.asarray(self.array.indptr[start : stop + 1])

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        return (view_rows(self.array, slice(start, stop)),)

    def detached(self) -> Source:
        return _Carried(self.shape, self.dtype, self.sparse, in_memory=True)


class DaskSource(Source):
    """A 2-D dask array of known chunks. Its graph becomes part of each pass."""

    computed = True

    def __init__(self, array: da.Array, entries_per_row: float | None = None) -> None:
        """`entries_per_row` is an estimate, given where the blocks are sparse."""
        self.array = array
        self.shape = (int(array.shape[0]), int(array.shape[1]))
        self.dtype = array.dtype
        self.sparse = entries_per_row is not None
        self._entries = self.shape[1] if entries_per_row is None else entries_per_row
        self._edges = np.cumsum([0, *array.chunks[0]])
        self.grid = (max(*array.chunks[0], 1), 1)
        entry_bytes = max(self.dtype.itemsize, 4) + 4 * self.sparse
        self.chunk_bytes = int(max(array.chunks[0]) * self._entries * entry_bytes)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        bands = da.compute(*self.array[rows, columns].to_delayed().tolist())
        return stack_rows([_joined(band, self.sparse) for band in bands])

    @property
    def entries_per_row(self) -> float:
        return self._entries

    def cuts(self, n_rows: int) -> Cuts:
        starts = [0]
        for start, stop in pairwise(np.unique(self._edges).tolist()):
            if stop - starts[-1] > n_rows and start > starts[-1]:
                starts.append(start)
        return Cuts.at(starts, self.shape[0])

    def graph(self) -> dict[Any, Any]:
        # Optimising keeps the names of the chunks.
        return dict(optimize(self.array)[0].__dask_graph__())

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        bands: Any = self.array.__dask_keys__()[_bands(self._edges, start, stop)]
        return tuple(TaskRef(key) for band in bands for key in band)

    def detached(self) -> Source:
        return _Carried(self.shape, self.dtype, self.sparse, computed=True, edges=self._edges)


@dataclass
class _Carried(Source):
    """Some rows of a source, as a grid of chunks that a task was given row by row."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    sparse: bool = False
    in_memory: bool = False
    computed: bool = False
    #: The rows at which chunks start and stop. None where a task is given just its own rows.
    edges: Any = None
    chunks: Sequence[Rows] = ()

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        if self.edges is None:
            return replace(self, edges=(start, stop), chunks=inputs)
        bands = _bands(self.edges, start, stop)
        return replace(self, edges=self.edges[bands.start : bands.stop + 1].tolist(), chunks=inputs)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        if rows.start == rows.stop:
            return np.empty((0, self.shape[1]), self.dtype)
        across, bands = len(self.chunks) // (len(self.edges) - 1), []
        for index, (top, bottom) in enumerate(pairwise(self.edges)):
            inside = slice(max(rows.start, top) - top, min(rows.stop, bottom) - top)
            if inside.start < inside.stop:
                chunks = self.chunks[index * across : (index + 1) * across]
                whole = inside == slice(0, bottom - top)
                bands.append(_joined(chunks, self.sparse, None if whole else inside))
        stacked = stack_rows(bands)
        return stacked if columns == EVERY else stacked[:, columns]


def _bands(edges: Array, start: int, stop: int) -> slice:
    return slice(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop)))


def _joined(chunks: Sequence[Rows], sparse: bool, rows: slice | None = None) -> Rows:
    """Return some rows of chunks that lie side by side."""
    parts = [_as_csr(chunk) if sparse else _as_dense(chunk) for chunk in chunks]
    parts = parts if rows is None else [view_rows(part, rows) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return sp.hstack(parts, format="csr") if sparse else np.hstack(parts)


def _as_csr(chunk: Rows) -> Rows:
    return chunk if isinstance(chunk, sp.csr_array) else sp.csr_array(chunk)


def _as_dense(chunk: Rows) -> Array:
    if isinstance(chunk, np.ma.MaskedArray):
        return np.ma.filled(chunk.astype(np.result_type(chunk, np.float32)), np.nan)
    return np.asarray(chunk)

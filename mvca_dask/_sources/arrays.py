"""Arrays that the caller holds: NumPy's, SciPy's and Dask's.

No worker can read these from a file, so their rows reach a task as its arguments.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import optimize
from dask.delayed import delayed
from dask.task_spec import TaskRef

from mvca_dask._core.block import EVERY, Array, Cuts, Rows, Source, canonical, stack_rows, view_rows
from mvca_dask._sources.variable import Box, Variable, check_real


def as_variable(array: Any) -> Variable:
    return _DaskVariable(array) if isinstance(array, da.Array) else _MemoryVariable(array)


class _MemoryVariable(Variable):
    def __init__(self, array: Rows) -> None:
        self.array, self.dtype, self.shape = array, array.dtype, tuple(map(int, array.shape))
        self.n_entries = array.nnz if sp.issparse(array) else None

    def read(self, box: Box) -> Array:
        return np.asarray(self.array[box])

    def source(
        self, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
    ) -> Source:
        check_real(self, name)
        order, shape = (*rows, *columns), matrix_shape(self, rows, columns)
        if self.sparse:
            return MemorySource(_as_csr(self.array, transpose=order == (1, 0)))
        if order == (0, 1) and shape == self.shape:
            return MemorySource(self.array)
        return MemorySource(self.array.transpose(order).reshape(shape))


class _DaskVariable(_MemoryVariable):
    # Dask computes the chunks, so none is decoded here.
    chunk_bytes = 0

    def __init__(self, array: da.Array) -> None:
        super().__init__(array)
        self.chunks = tuple(map(int, array.chunksize))

    @cached_property
    def _density(self) -> float | None:
        """The share of the largest chunk's values that is stored, or None if it is dense.

        The chunk is computed, since Dask's `meta` often calls sparse chunks dense.
        """
        if self.array.ndim != 2 or not self.array.size:
            return None
        largest = tuple(int(np.argmax(sizes)) for sizes in self.array.chunks)
        density: float | None = delayed(_density_of)(self.array.to_delayed()[largest]).compute()
        return density

    @property
    def sparse(self) -> bool:
        return self._density is not None

    def source(
        self, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
    ) -> Source:
        check_real(self, name)
        order, shape = (*rows, *columns), matrix_shape(self, rows, columns)
        if self._density is None:
            return DaskSource(self.array.transpose(order).reshape(shape))
        transpose, meta = order == (1, 0), sp.csr_array((0, 0), dtype=self.dtype)
        to_csr = partial(_as_csr, transpose=transpose)
        array = da.blockwise(to_csr, "ji" if transpose else "ij", self.array, "ij", meta=meta)
        return DaskSource(array, entries_per_row=self._density * shape[1])


def matrix_shape(array: Variable, rows: Sequence[int], columns: Sequence[int]) -> tuple[int, int]:
    return math.prod(array.shape[i] for i in rows), math.prod(array.shape[i] for i in columns)


def _density_of(chunk: Any) -> float | None:
    return float(chunk.nnz / math.prod(chunk.shape)) if hasattr(chunk, "nnz") else None


def _as_csr(matrix: Any, *, transpose: bool) -> Rows:
    if hasattr(matrix, "to_scipy_sparse"):
        matrix = matrix.to_scipy_sparse()
    return canonical(sp.csr_array(matrix.T if transpose else matrix))


class MemorySource(Source):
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
        return _TaskRows(self.shape, self.dtype, self.sparse, in_memory=True)


class DaskSource(Source):
    """A 2-D Dask array of known chunks. Its graph becomes part of each pass."""

    computed = True

    def __init__(self, array: da.Array, entries_per_row: float | None = None) -> None:
        """`entries_per_row` is an estimate, given where the blocks are CSR arrays."""
        self.array = array
        self.shape = (int(array.shape[0]), int(array.shape[1]))
        self.dtype = array.dtype
        self.sparse = entries_per_row is not None
        self.entries_per_row = self.shape[1] if entries_per_row is None else entries_per_row
        self._edges = np.cumsum([0, *array.chunks[0]])
        self.grid = (max(*array.chunks[0], 1), 1)
        entry_bytes = max(self.dtype.itemsize, 4) + (4 if self.sparse else 0)
        self.chunk_bytes = int(max(array.chunks[0]) * self.entries_per_row * entry_bytes)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        bands = da.compute(*self.array[rows, columns].to_delayed().tolist())
        return stack_rows([_side_by_side(band, self.sparse) for band in bands])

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
        return _TaskRows(self.shape, self.dtype, self.sparse, computed=True, edges=self._edges)


@dataclass
class _TaskRows(Source):
    """The rows that one task was given as its arguments: a grid of chunks, listed in C order."""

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
                bands.append(_side_by_side(chunks, self.sparse, None if whole else inside))
        stacked = stack_rows(bands)
        return stacked if columns == EVERY else stacked[:, columns]


def _bands(edges: Array, start: int, stop: int) -> slice:
    """Return which rows of the grid of chunks a range of the matrix's rows touches."""
    return slice(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop)))


def _side_by_side(chunks: Sequence[Rows], sparse: bool, rows: slice | None = None) -> Rows:
    """Join the chunks of one band, or only some of their rows."""
    parts = chunks if sparse else [as_dense(chunk) for chunk in chunks]
    parts = parts if rows is None else [view_rows(part, rows) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return sp.hstack(parts, format="csr") if sparse else np.hstack(parts)


def as_dense(array: Any) -> Array:
    """Return a plain NumPy array, with NaN where a masked array is masked."""
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
    return np.asarray(array)


def with_checked_indices(matrix: Any) -> Any:
    """Return the matrix, or raise `ValueError` if it has indices that would crash SciPy's loops."""
    if hasattr(matrix, "check_format"):
        copy.copy(matrix).check_format(full_check=True)  # On a copy, since it also modifies.
    return matrix

"""Sparse matrices: the canonical form of their rows, and CSR that is stored as three arrays."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import EVERY, Source
from mvca_dask._sources.stored import Sequential, Stored, bounds_of

# Entries read at once where only some columns are wanted, or where a matrix is streamed.
_STRIP_ENTRIES = 2**17


def index_dtype(largest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if largest <= np.iinfo(np.int32).max else np.int64


def canonical(matrix: Any) -> Rows:
    """Return a CSR array with sorted, distinct and narrow indices. The argument is unchanged."""
    rows = sp.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    narrow = index_dtype(max(rows.nnz, *rows.shape))
    rows.indices = rows.indices.astype(narrow, copy=False)
    rows.indptr = rows.indptr.astype(narrow, copy=False)
    return rows


def summable(values: Array) -> Array:
    """Return values in a type that SciPy's sparse arrays hold: native, and not half precision."""
    native = values.dtype.newbyteorder("=")
    return values.astype(np.float32 if native == np.float16 else native, copy=False)


class CsrSource(Source):
    """CSR stored as `data`, `indices` and `indptr`, none of which is ever read whole."""

    sparse = True

    def __init__(
        self, data: Stored, indices: Stored, indptr: Stored, shape: tuple[int, int], name: str
    ) -> None:
        if indptr.shape != (shape[0] + 1,) or data.shape != indices.shape:
            raise InputError(f"{name} is corrupt: its data, indices and indptr do not agree.")
        self.data, self.indices, self.indptr = data, indices, indptr
        self.name = name
        self.shape = shape
        self.dtype = summable(np.empty(0, data.dtype)).dtype
        self.chunk_bytes = max(data.chunk_bytes + indices.chunk_bytes, indptr.chunk_bytes)

    def entry_offsets(self, start: int, stop: int) -> Array:
        stop = min(stop, self.shape[0])
        offsets = self.indptr.read((slice(start, stop + 1),)).astype(np.int64)
        if offsets[0] < 0 or offsets[-1] > self.data.shape[0] or (np.diff(offsets) < 0).any():
            raise InputError(f"{self.name} is corrupt: its indptr is out of order or range.")
        return offsets

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        start, stop = bounds_of(rows, self.shape[0])
        if start == stop or bounds_of(columns, self.shape[1]) == (0, self.shape[1]):
            whole = self._rows(self.entry_offsets(start, stop))
            return whole if start < stop else whole[:, columns]
        strips = [strip[:, columns] for strip in self.strips(start, stop)]
        return canonical(sp.vstack(strips, format="csr"))

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        own = copy.copy(self)
        own.data, own.indices, own.indptr = map(Sequential.of, (own.data, own.indices, own.indptr))
        return own

    def strips(self, start: int, stop: int) -> Iterator[Rows]:
        """Yield a range of rows in consecutive pieces of few entries."""
        offsets = self.entry_offsets(start, stop)
        entries = max(_STRIP_ENTRIES, *(self.data.chunks or (0,)))
        first = 0
        while first < stop - start:
            fitting = int(np.searchsorted(offsets, offsets[first] + entries, side="right")) - 1
            last = max(first + 1, fitting)
            yield self._rows(offsets[first : last + 1])
            first = last

    def _rows(self, offsets: Array) -> Rows:
        entries = (slice(int(offsets[0]), int(offsets[-1])),)
        indices = self.indices.read(entries)
        # Compiled loops trust these indices.
        if indices.size and not 0 <= indices.min() <= indices.max() < self.shape[1]:
            raise InputError(f"{self.name} is corrupt: it holds an index outside its shape.")
        narrow = index_dtype(max(indices.size, *self.shape))
        indices, indptr = indices.astype(narrow, copy=False), (offsets - offsets[0]).astype(narrow)
        data = summable(self.data.read(entries))
        rows = sp.csr_array((data, indices, indptr), shape=(len(offsets) - 1, self.shape[1]))
        rows.sum_duplicates()
        return rows


@dataclass(frozen=True)
class Compressed:
    """A stored sparse matrix, which can be read along one axis only."""

    #: The matrix if it is CSR, and its transpose if it is CSC.
    lines: CsrSource
    by_rows: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.lines.shape if self.by_rows else self.lines.shape[::-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.lines.dtype

    @property
    def n_entries(self) -> int:
        return self.lines.data.shape[0]

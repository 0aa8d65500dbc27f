"""Sparse matrices that a file holds as CSR or CSC, in the arrays `data`, `indices` and `indptr`."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Rows, Source, canonical
from mvca_dask._core.errors import InputError
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import many_at_once
from mvca_dask._sources.variable import Sequential, Variable, bounds_of, check_real

# Entries read at once where only some columns are wanted, or where a matrix is streamed.
_STRIP_ENTRIES = 2**17
# A last chunk of this many column indices, or fewer, may be all 0 by chance.
_FEW_ENTRIES = 8


class CompressedVariable(LoadedVariable):
    """CSR can be read in parts by rows, and CSC by columns. The other way, it must be loaded."""

    def __init__(
        self, parts: Sequence[Variable], shape: tuple[int, int], name: str, *, by_rows: bool
    ) -> None:
        """`parts` are data, indices and indptr. `by_rows` is True for CSR and False for CSC."""
        data, indices, indptr = (part.unlabelled() for part in parts)
        #: The matrix if it is CSR, and its transpose if it is CSC.
        self.csr = CsrSource(data, indices, indptr, shape if by_rows else shape[::-1], name)
        super().__init__(shape, self.csr.dtype, data.shape[0])
        self.by_rows, self.chunks = by_rows, data.chunks
        self.chunk_bytes = self.csr.chunk_bytes

    def with_rows(self, kept: Array | slice) -> "CompressedVariable":
        """Return some rows of a CSC matrix. `n_entries` is then an upper bound."""
        other, n_kept = self.unlabelled(), len(np.arange(self.shape[0])[kept])
        other.shape, other.csr = (n_kept, self.shape[1]), copy.copy(self.csr)
        other.csr.shape, other.csr.kept = other.shape[::-1], kept
        return other

    def load(self) -> Rows:
        return self.csr.read(EVERY) if self.by_rows else self.csr.read(EVERY).T

    def load_unchanged(self) -> Rows:
        # Each part checks itself as it is read. The rest of an HDF5 file is free to change.
        return self.load()

    def source(
        self, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
    ) -> Source:
        if self.needs_loading(transpose=(*rows, *columns) == (1, 0)):
            return super().source(rows, columns, name, remedy)
        check_real(self, name)
        return self.csr

    def needs_loading(self, transpose: bool = False) -> bool:
        return self.by_rows == transpose

    def in_parts(self, scratch: Path) -> Variable:
        return self

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        first = 0
        for strip in self.csr.strips(0, self.csr.shape[0]):
            major, minor = strip.tocoo().coords
            major = major.astype(np.int64) + first
            yield (major, minor, strip.data) if self.by_rows else (minor, major, strip.data)
            first += strip.shape[0]

    def absent_chunks(self) -> list[str]:
        parts = (self.csr.data, self.csr.indices, self.csr.indptr)
        return [key for part in parts for key in part.absent_chunks()]

    def check_chunks(
        self, strict: bool | None, columns: Sequence[int] | None, missing: Sequence[Any] = ()
    ) -> None:
        csr = self.csr
        n_entries, (length,) = csr.data.shape[0], csr.indices.chunks or (1,)
        if strict or n_entries:
            csr.data.check_chunks(strict, ())
            csr.indptr.check_chunks(strict, ())
        # A chunk of indices is all 0 only if each is its row's sole entry, as in one-hot data.
        never_zero = n_entries > 2 * csr.shape[0] and (n_entries % length or length) > _FEW_ENTRIES
        if strict or never_zero:
            csr.indices.check_chunks(strict, None)


class CsrSource(Source):
    """CSR stored as `data`, `indices` and `indptr`, none of which is ever read whole."""

    sparse = True
    #: The stored columns that are read, or None for all.
    kept: Array | slice | None = None

    def __init__(
        self, data: Variable, indices: Variable, indptr: Variable, shape: tuple[int, int], name: str
    ) -> None:
        if indptr.shape != (shape[0] + 1,) or data.shape != indices.shape:
            raise InputError(f"{name} is corrupt: its data, indices and indptr do not agree.")
        self.data, self.indices, self.indptr = data, indices, indptr
        self.name, self.remote = name, data.remote
        self.shape, self.stored_width = shape, shape[1]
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
        """Return the rows that have this range of `indptr`."""
        entries = (slice(int(offsets[0]), int(offsets[-1])),)
        parts = many_at_once(lambda a: a.read(entries), (self.indices, self.data), self.remote)
        indices = next(parts)
        # Compiled loops do not check bounds, so a bad index would crash them.
        if indices.size and not 0 <= indices.min() <= indices.max() < self.stored_width:
            raise InputError(f"{self.name} is corrupt: it holds an index outside its shape.")
        narrow = sp.get_index_dtype(maxval=max(indices.size, self.shape[0], self.stored_width))
        indices, indptr = indices.astype(narrow, copy=False), (offsets - offsets[0]).astype(narrow)
        (data,) = map(summable, parts)
        rows = sp.csr_array((data, indices, indptr), shape=(len(offsets) - 1, self.stored_width))
        rows.sum_duplicates()
        return rows if self.kept is None else rows[:, self.kept]


def summable(values: Array) -> Array:
    """Return values in a type that SciPy's sparse arrays hold: native, and not half precision."""
    native = values.dtype.newbyteorder("=")
    return values.astype(np.float32 if native == np.float16 else native, copy=False)

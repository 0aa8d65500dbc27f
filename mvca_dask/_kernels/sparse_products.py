"""Products of CSR rows with a few vectors, which stay in registers while a row's entries go by."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.layouts import Csr, for_kernel
from mvca_dask._kernels.simd import ROW_MULTIPLE, load_row, prefetch_row, store, width_of
from mvca_dask._kernels.tiles import aligned, tiles

#: The most vectors that a kernel takes at once. In float64 they fill half of AVX2's registers.
MOST_VECTORS = 32
#: The vectors outgrow the CPU's cache, so their rows are asked for this many entries early.
AHEAD = np.uint64(64)
#: float32 sums are carried over after this many entries for each, which costs about 1% more.
ENTRIES_PER_SUM = 4


class SparseFactors:
    """(d, k) columns to multiply rows by, in the given type."""

    def __init__(self, columns: Array, dtype: Any = np.float64) -> None:
        self._k, self._columns = columns.shape[1], padded(columns, dtype)

    def times(self, rows: Rows) -> Array:
        """Return rows @ columns."""
        columns = self._columns
        scores = np.zeros((rows.shape[0], columns.shape[1]), columns.dtype)
        _gather(for_kernel(rows), *_in_strips(columns, scores))
        return scores[:, : self._k]


class SparseSums:
    """A running sum of rowsᵀ @ scores.

    In float32 it takes half the cache, and is added to a float64 total before it grows long.
    """

    def __init__(self, n_columns: int, k: int, dtype: Any = np.float64) -> None:
        self._recent = padded(np.broadcast_to(0.0, (n_columns, k)), dtype)
        self._narrow, self._n_entries = self._recent.dtype != np.float64, 0
        self._total = np.zeros((n_columns, k)) if self._narrow else self._recent[:, :k]

    def add(self, rows: Rows, scores: Array) -> None:
        _scatter(for_kernel(rows), *_in_strips(self._recent, padded(scores, self._recent.dtype)))
        self._n_entries += rows.nnz
        if self._n_entries > ENTRIES_PER_SUM * self._recent.size:
            self._carry()

    @property
    def total(self) -> Array:
        """(d, k) in float64."""
        self._carry()
        return self._total

    def _carry(self) -> None:
        if self._narrow and self._n_entries:
            self._total += self._recent[:, : self._total.shape[1]]
            self._recent[:], self._n_entries = 0, 0


def panels(k: int) -> Iterator[slice]:
    """Cut k vectors into the groups that the CPU's cache can hold while all the rows go by."""
    return tiles(k, ROW_MULTIPLE)


def sums_by_label(rows: Rows, labels: Array, counts: Array, k: int) -> Array:
    """Return each label's weighted sum of rows, (k, d)."""
    sums = np.zeros((k, rows.shape[1]))
    _add_by_label(rows.indptr, rows.indices, rows.data, labels, counts, sums)
    return sums


def padded(array: Array, dtype: Any) -> Array:
    """Return an aligned copy, with columns of zeros up to a width that `load_row` takes."""
    width = array.shape[1]
    copy = aligned((len(array), width + -width % ROW_MULTIPLE), dtype)
    copy[:, :width], copy[:, width:] = array, 0
    return copy


def _in_strips(by_column: Array, by_row: Array) -> tuple[Array, Array, int, tuple[int, ...]]:
    """Cut each row of both arrays into equal strips. Return them, their number and their width."""
    k = by_row.shape[1]
    width = max(w for w in range(ROW_MULTIPLE, MOST_VECTORS + 1, ROW_MULTIPLE) if k % w == 0)
    by_column, by_row = by_column.reshape(-1, width), by_row.reshape(-1, width)
    return by_column, by_row, k // width, width_of(by_row)


@kernel
def _gather(
    rows: Csr, columns: Array, scores: Array, n_strips: int, width: tuple[int, ...]
) -> None:
    indptr, indices, values = rows
    last = np.uint64(len(indices) - 1)
    for row in range(len(indptr) - 1):
        for strip in range(n_strips):
            total = load_row(scores, row * n_strips + strip, width)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch_row(columns, indices[min(entry + AHEAD, last)] * n_strips + strip, width)
                total += values[entry] * load_row(columns, indices[entry] * n_strips + strip, width)
            store(scores, row * n_strips + strip, 0, total)


@kernel
def _scatter(rows: Csr, sums: Array, scores: Array, n_strips: int, width: tuple[int, ...]) -> None:
    indptr, indices, values = rows
    last = np.uint64(len(indices) - 1)
    for row in range(len(indptr) - 1):
        for strip in range(n_strips):
            score = load_row(scores, row * n_strips + strip, width)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch_row(sums, indices[min(entry + AHEAD, last)] * n_strips + strip, width)
                place = indices[entry] * n_strips + strip
                store(sums, place, 0, load_row(sums, place, width) + values[entry] * score)


@kernel
def _add_by_label(
    indptr: Array, indices: Array, values: Array, labels: Array, counts: Array, sums: Array
) -> None:
    for row in range(len(labels)):
        label, count = np.uint32(labels[row]), counts[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            sums[label, np.uint32(indices[entry])] += count * values[entry]

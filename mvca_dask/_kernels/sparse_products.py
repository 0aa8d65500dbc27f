"""Products of CSR rows with a few vectors, which stay in registers while a row's entries go by.

Σw·x(xᵀV − c) over CSR rows x, with both products in one sweep of the entries.

The time goes to fetching a row of V and a row of the sums for each entry. So the vectors are cut
into panels, few enough for the CPU's cache, and may be float32.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import Csr, for_kernel, inlined, kernel
from mvca_dask._kernels.simd import ROW_MULTIPLE, load_row, prefetch, prefetch_row, store, width_of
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


#: Rows are asked for this many entries early. The best of 12 to 48, on word and gene counts.
GRAM_AHEAD = np.uint64(24)


class GramSums:
    """A running sum for one panel of vectors, (d, 8j), that is added to float64 `totals`.

    A long sum in float32 loses digits. So each column's sums move to the totals after 256
    additions, which costs nothing for the many columns that are rare.
    """

    def __init__(self, vectors: Array, centres: Array, totals: Array) -> None:
        """`totals` has one row more than `vectors`, for Σw(xᵀV − c)."""
        self._vectors, self._totals = vectors, totals
        self._negated = -centres[None].astype(vectors.dtype)
        self._recent, self._n_recent = totals, None
        if vectors.dtype != totals.dtype:
            self._recent = aligned(totals.shape, vectors.dtype)
            self._recent[:] = 0
            self._n_recent = np.zeros(len(totals), np.uint8)

    def add(self, rows: Rows, counts: Array) -> None:
        dtype = self._vectors.dtype
        _add_rows(
            rows.indptr, rows.indices, rows.data, counts.astype(dtype, copy=False), self._vectors,
            self._negated, self._recent, self._n_recent, self._totals, width_of(self._vectors),
        )  # fmt: skip

    def close(self) -> None:
        """Bring the totals up to date. No rows may follow."""
        if self._n_recent is not None:
            self._totals += self._recent


@kernel
def _add_rows(
    indptr: Array,
    indices: Array,
    values: Array,
    counts: Array,
    vectors: Array,
    negated_centres: Array,
    recent: Array,
    n_recent: Array | None,
    totals: Array,
    width: Any,
) -> None:
    last, extra = np.uint64(len(indices) - 1), len(vectors)
    # Each prefetch brings 64 bytes: 16 values in float32, and the whole of a float64 panel.
    n_vectors = ROW_MULTIPLE * len(width)
    for row in range(len(counts)):
        start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        scores = load_row(negated_centres, 0, width)
        for entry in range(start, stop):
            for first in range(0, n_vectors, 16):
                prefetch(vectors, indices[min(entry + GRAM_AHEAD, last)], first)
            scores += values[entry] * load_row(vectors, indices[entry], width)
        scores *= counts[row]
        for entry in range(start, stop):
            for first in range(0, n_vectors, 16):
                prefetch(recent, indices[min(entry + GRAM_AHEAD, last)], first)
            column = np.uint32(indices[entry])
            store(recent, column, 0, load_row(recent, column, width) + values[entry] * scores)
            if n_recent is not None:
                _count(column, recent, n_recent, totals, n_vectors)
        store(recent, extra, 0, load_row(recent, extra, width) + scores)
        if n_recent is not None:
            _count(extra, recent, n_recent, totals, n_vectors)


@inlined
def _count(column: Any, recent: Array, n_recent: Array, totals: Array, n_vectors: int) -> None:
    """Count an addition to a column. When its byte wraps round, move its sums to the totals."""
    n_recent[column] += 1
    if n_recent[column] == 0:
        for vector in range(n_vectors):
            totals[column, vector] += recent[column, vector]
            recent[column, vector] = 0

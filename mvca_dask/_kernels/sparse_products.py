"""Compiled loops over CSR rows: their products with a few vectors.

In X @ V and Xᵀ @ S, most of the time goes to fetching one row of V, or of the sums, for each entry
of X. So those rows are prefetched, may be float32, and are handled as SIMD vectors.
"""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.simd import load_row, prefetch_row, store, width_of
from mvca_dask._kernels.tiles import WIDTH_MULTIPLE, Csr, aligned, for_kernel, runs, with_values

#: The most vectors that a kernel takes at once. In float64 they fill half of AVX2's registers.
MOST_VECTORS = 32
#: How many entries ahead a row of the vectors is prefetched.
AHEAD = np.uint64(64)
#: The same for `GramSums`. It was the best of 12 to 48, on word counts and gene counts.
GRAM_AHEAD = np.uint64(24)
#: `SparseSums` adds its float32 sums to the float64 total after this many entries for each sum,
#: which takes about 1% more time.
ENTRIES_PER_SUM = 4
#: The entries in a tile of `add_lower_products`, which must stay in the CPU's cache.
TILE_ENTRIES = 2**17


class SparseFactors:
    """A (d, k) matrix, laid out for multiplying CSR rows by it in the given type."""

    def __init__(self, columns: Array, dtype: Any = np.float64) -> None:
        self._k, self._columns = columns.shape[1], padded_copy(columns, dtype)

    def times(self, rows: Rows) -> Array:
        columns = self._columns
        scores = np.zeros((rows.shape[0], columns.shape[1]), columns.dtype)
        _gather(for_kernel(rows), *_in_strips(columns, scores))
        return scores[:, : self._k]


class SparseSums:
    """A running sum of rowsᵀ @ scores.

    Float32 sums take half the cache, and are moved to a float64 total before they lose digits.
    """

    def __init__(self, n_columns: int, k: int, dtype: Any = np.float64) -> None:
        self._recent = padded_copy(np.broadcast_to(0.0, (n_columns, k)), dtype)
        self._narrow, self._n_entries = self._recent.dtype != np.float64, 0
        self._total = np.zeros((n_columns, k)) if self._narrow else self._recent[:, :k]

    def add(self, rows: Rows, scores: Array) -> None:
        scores = padded_copy(scores, self._recent.dtype)
        _scatter(for_kernel(rows), *_in_strips(self._recent, scores))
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


def padded_copy(array: Array, dtype: Any) -> Array:
    """Return an aligned copy, with columns of zeros up to a width that `load_row` takes."""
    width = array.shape[1]
    copy = aligned((len(array), width + -width % WIDTH_MULTIPLE), dtype)
    copy[:, :width], copy[:, width:] = array, 0
    return copy


def _in_strips(by_column: Array, by_row: Array) -> tuple[Array, Array, int, tuple[int, ...]]:
    """Reshape (d, k) and (n, k) arrays so that each row becomes several that fit in registers.

    Return the two views, the number of these strips in a row, and `width_of` a strip.
    """
    k = by_row.shape[1]
    width = max(w for w in range(WIDTH_MULTIPLE, MOST_VECTORS + 1, WIDTH_MULTIPLE) if k % w == 0)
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


class GramSums:
    """Adds Σw·x(xᵀV − c), over CSR rows x, to float64 `totals`, with one sweep of the entries.

    V is `vectors`, (d, b) with b a multiple of 8, and c is `centres`, (b,). `totals` is (d + 1, b),
    and its last row gets Σw(xᵀV − c).

    If V is float32, so are the recent sums. A long float32 sum loses digits, so a column's sums
    move to the totals after 256 additions. That costs nothing for the many columns that are rare.
    """

    def __init__(self, vectors: Array, centres: Array, totals: Array) -> None:
        self._vectors, self._totals = vectors, totals
        self._negated = -centres[None].astype(vectors.dtype)
        self._recent, self._n_recent = totals, None
        if vectors.dtype != totals.dtype:
            self._recent = aligned(totals.shape, vectors.dtype)
            self._recent[:] = 0
            self._n_recent = np.zeros(len(totals), np.uint8)

    def add(self, rows: Rows, counts: Array) -> None:
        vectors, sums = self._vectors, (self._recent, self._n_recent, self._totals)
        counts = counts.astype(vectors.dtype, copy=False)
        _add_rows(for_kernel(rows), counts, vectors, self._negated, *sums, width_of(vectors))

    def close(self) -> None:
        """Bring the totals up to date. No rows may follow."""
        if self._n_recent is not None:
            self._totals += self._recent


@kernel
def _add_rows(
    rows: Csr,
    counts: Array,
    vectors: Array,
    negated_centres: Array,
    recent: Array,
    n_recent: Array | None,
    totals: Array,
    width: Any,
) -> None:
    indptr, indices, values = rows
    last, extra = np.uint64(len(indices) - 1), len(vectors)
    n_vectors = WIDTH_MULTIPLE * len(width)
    for row in range(len(counts)):
        start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        scores = load_row(negated_centres, 0, width)
        for entry in range(start, stop):
            prefetch_row(vectors, indices[min(entry + GRAM_AHEAD, last)], width)
            scores += values[entry] * load_row(vectors, indices[entry], width)
        scores *= counts[row]
        for entry in range(start, stop):
            prefetch_row(recent, indices[min(entry + GRAM_AHEAD, last)], width)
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


def add_lower_products(rows: Rows, counts: Array, lower: Array) -> None:
    """Add the lower triangle of Σw·xxᵀ to `lower`, (d, d), for CSR rows with sorted indices."""
    for place in runs(rows.indptr, TILE_ENTRIES):
        tile = view_rows(rows, place)
        # For each column, the rows that have it, and where in tile.data those entries are.
        by_column = with_values(tile, np.arange(tile.nnz, dtype=np.int32)).tocsc()
        _add_lower(for_kernel(tile), counts[place], for_kernel(by_column), lower)


@kernel
def _add_lower(rows: Csr, counts: Array, by_column: Csr, lower: Array) -> None:
    indptr, indices, values = rows
    column_starts, column_rows, column_entries = by_column
    # Column by column, so that all the writes of the inner loops go to one row of the result.
    for column in range(len(lower)):
        target = lower[column]
        for place in range(column_starts[column], column_starts[column + 1]):
            row, last = column_rows[place], np.uint64(column_entries[place])
            factor = counts[row] * values[last]
            for entry in range(np.uint64(indptr[row]), last + np.uint64(1)):
                target[np.uint32(indices[entry])] += factor * values[entry]

"""Σw·x(xᵀV − c) over CSR rows x, with both products in one sweep of the entries.

The time goes to fetching a row of V and a row of the sums for each entry. So the vectors are cut
into panels, few enough for the CPU's cache, and may be float32.
"""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.simd import ROW_MULTIPLE, load_row, prefetch, store, width_of
from mvca_dask._kernels.tiles import aligned

#: Rows are asked for this many entries early. The best of 12 to 48, on word and gene counts.
AHEAD = np.uint64(24)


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
                prefetch(vectors, indices[min(entry + AHEAD, last)], first)
            scores += values[entry] * load_row(vectors, indices[entry], width)
        scores *= counts[row]
        for entry in range(start, stop):
            for first in range(0, n_vectors, 16):
                prefetch(recent, indices[min(entry + AHEAD, last)], first)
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

"""Products of CSR rows with a few float64 vectors, eight vectors at a time."""

from collections.abc import Iterator

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.simd import loader, prefetch, store
from mvca_dask._kernels.tiles import aligned, tiles

SIMD_WIDTH = 8
#: The vectors outgrow the CPU's cache, so their rows are asked for this many entries early.
AHEAD = np.uint64(48)

load = loader(SIMD_WIDTH)


class SparseFactors:
    """(d, k) columns to multiply rows by."""

    def __init__(self, columns: Array) -> None:
        self._width = columns.shape[1]
        self._columns = _padded(columns)

    def times(self, rows: Rows) -> Array:
        """Return rows @ columns."""
        scores = np.zeros((rows.shape[0], self._columns.shape[1]))
        _gather(rows.indptr, rows.indices, rows.data, self._columns, scores)
        return scores[:, : self._width]


class SparseSums:
    """A running sum of rowsᵀ @ scores."""

    def __init__(self, n_columns: int, k: int) -> None:
        self._sums = _padded(np.broadcast_to(0.0, (n_columns, k)))
        #: (d, k)
        self.total = self._sums[:, :k]

    def add(self, rows: Rows, scores: Array) -> None:
        _scatter(rows.indptr, rows.indices, rows.data, _padded(scores), self._sums)


def panels(k: int) -> Iterator[slice]:
    """Cut k vectors into the groups that the CPU's cache can hold while all the rows go by."""
    return tiles(k, SIMD_WIDTH)


def sums_by_label(rows: Rows, labels: Array, counts: Array, k: int) -> Array:
    """Return each label's weighted sum of rows, (k, d)."""
    sums = np.zeros((k, rows.shape[1]))
    _add_by_label(rows.indptr, rows.indices, rows.data, labels, counts, sums)
    return sums


def _padded(array: Array) -> Array:
    width = array.shape[1]
    padded = aligned((len(array), width + -width % SIMD_WIDTH), np.float64)
    padded[:, :width], padded[:, width:] = array, 0
    return padded


@kernel
def _gather(indptr: Array, indices: Array, values: Array, columns: Array, scores: Array) -> None:
    last = np.uint64(len(indices) - 1)
    for row in range(len(scores)):
        for first in range(0, scores.shape[1], SIMD_WIDTH):
            total = load(scores, row, first)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch(columns, indices[min(entry + AHEAD, last)], first)
                total += values[entry] * load(columns, indices[entry], first)
            store(scores, row, first, total)


@kernel
def _scatter(indptr: Array, indices: Array, values: Array, scores: Array, sums: Array) -> None:
    last = np.uint64(len(indices) - 1)
    for row in range(len(scores)):
        for first in range(0, scores.shape[1], SIMD_WIDTH):
            score = load(scores, row, first)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                prefetch(sums, indices[min(entry + AHEAD, last)], first)
                column = indices[entry]
                store(sums, column, first, load(sums, column, first) + values[entry] * score)


@kernel
def _add_by_label(
    indptr: Array, indices: Array, values: Array, labels: Array, counts: Array, sums: Array
) -> None:
    for row in range(len(labels)):
        label, count = np.uint32(labels[row]), counts[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            sums[label, np.uint32(indices[entry])] += count * values[entry]

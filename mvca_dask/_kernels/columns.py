"""The mean, scatter and range of each column, and choosing columns of sparse rows.

The compiled loops over sparse rows are imported when first needed, because importing numba is slow
and dense data does not need it.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.tiles import for_kernel, tile_rows, tiles

#: Up to this ratio of a squared mean to a variance, it is safe to compute with the raw values and
#: subtract the mean's part afterwards: the cancellation costs at most three digits.
MILD_MEAN = 100.0


@dataclass(frozen=True)
class Moments:
    """The weighted mean and scatter of some rows. Adding two gives those of all their rows."""

    #: Σw and Σw² over the rows.
    weight: float
    squared_weight: float
    #: (d,) Σw over the rows in which each column is not NaN.
    known: Array
    #: (d,) m = Σwx/Σw, or 0 for a column with no known value.
    mean: Array
    #: Σw(x − m)², (d,), or for rows without NaN the whole matrix Σw(x − m)(x − m)ᵀ, (d, d).
    scatter: Array

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        # The pairwise update of Chan, Golub and LeVeque, in which nothing cancels.
        known, gap = self.known + other.known, other.mean - self.mean
        shift = gap * (other.known / np.where(known > 0, known, 1))
        pull = shift * self.known
        scatter = gap * pull if self.scatter.ndim == 1 else np.outer(gap, pull)
        scatter += self.scatter
        scatter += other.scatter
        weight = self.weight + other.weight
        squared_weight = self.squared_weight + other.squared_weight
        return Moments(weight, squared_weight, known, self.mean + shift, scatter)

    @property
    def variance(self) -> Array:
        """(d,) each column's variance, with the divisor Σw."""
        squares = self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()
        return np.asarray(np.maximum(squares, 0) / np.where(self.known > 0, self.known, 1))


def column_moments(block: Block) -> Moments:
    """Return each column's weighted mean and scatter in float64, leaving NaN out."""
    rows, counts = block.rows, block.counts
    of_rows = _sparse_moments if sp.issparse(rows) else _dense_moments
    return Moments(float(counts.sum()), float(counts @ counts), *of_rows(rows, counts))


def _dense_moments(rows: Array, counts: Array) -> tuple[Array, Array, Array]:
    n_columns, weight = rows.shape[1], counts.sum()
    places = list(tiles(len(rows), tile_rows(8 * n_columns, 1)))
    # Summing differences from one of the rows gives a constant column its exact mean.
    shift = rows[counts.argmax()].astype(np.float64)
    mean = shift + sum(counts[at] / (weight or 1) @ (rows[at] - shift) for at in places)
    known, scatter = np.full(n_columns, weight), np.zeros(n_columns)
    if not np.isnan(mean).any():
        for place in places:
            gaps = rows[place] - mean
            scatter += counts[place] @ np.square(gaps, out=gaps)
        return known, mean, scatter
    # The same, with each NaN given no weight.
    shift = np.nan_to_num(np.fmax.reduce(rows, axis=0, where=counts[:, None] > 0, initial=np.nan))
    shift, known, sums = shift.astype(np.float64), np.zeros(n_columns), np.zeros(n_columns)
    for place in places:
        is_known = ~np.isnan(rows[place])
        known += counts[place] @ is_known
        sums += counts[place] @ np.where(is_known, rows[place] - shift, 0)
    mean = shift + sums / np.where(known > 0, known, 1)
    for place in places:
        scatter += counts[place] @ np.where(np.isnan(rows[place]), 0, rows[place] - mean) ** 2
    return known, mean, scatter


def _sparse_moments(rows: Rows, counts: Array) -> tuple[Array, Array, Array]:
    from mvca_dask._kernels.sparse_products import column_sums

    weight = counts.sum()
    stored, sums, squares, missing = column_sums(rows, counts, np.zeros(rows.shape[1]))
    # The weight of each column's implicit zeros.
    zeros = weight - stored - missing
    zeros[zeros < 1e-12 * weight] = 0
    known = np.where(missing > 0, stored + zeros, weight)
    divisor = np.where(known > 0, known, 1)
    mean = sums / divisor
    scatter = squares - sums * mean
    if not (known * mean**2 > MILD_MEAN * scatter).any():
        return known, mean, scatter
    # Σwx² − (Σwx)²/Σw has cancelled, so sum again about the mean. The mean of those differences
    # is the rounding error of the first mean.
    del stored, sums, squares, missing
    _, gaps, squares, _ = column_sums(rows, counts, mean)
    error = (gaps - zeros * mean) / divisor
    return known, mean + error, np.maximum(squares + zeros * mean**2 - known * error**2, 0)


def column_ranges(rows: Rows) -> tuple[Array, Array, Array]:
    """Return each column's number of nonzeros, minimum and maximum, leaving NaN out.

    A column with no known value has the minimum inf and the maximum −inf.
    """
    if not sp.issparse(rows):
        least = np.fmin.reduce(rows, axis=0, initial=np.inf).astype(np.float64)
        most = np.fmax.reduce(rows, axis=0, initial=-np.inf).astype(np.float64)
        places = tiles(len(rows), tile_rows(8 * rows.shape[1], 1))
        nonzero = sum((np.abs(rows[place]) > 0).sum(axis=0, dtype=np.int32) for place in places)
        return np.asarray(nonzero, np.float64), least, most
    from mvca_dask._kernels.sparse_products import add_ranges

    ranges = np.tile([0, 0, np.inf, -np.inf], (rows.shape[1], 1))
    add_ranges(for_kernel(rows), ranges)
    stored, nonzero, least, most = ranges.T
    # NaN, which fmin and fmax pass over, for a column that has no implicit zero.
    zero = np.where(stored < rows.shape[0], 0, np.nan)
    return nonzero.copy(), np.fmin(least, zero), np.fmax(most, zero)


def renumbered(rows: Rows, columns: Array) -> Rows:
    """Return rows[:, columns] of CSR rows, for distinct columns. −1 gives an empty column.

    The entries of each row stay in their old order, so the result's indices may not be sorted.
    """
    from mvca_dask._kernels.sparse_products import renumber

    places = np.full(rows.shape[1], -1, np.int32)
    places[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
    ends = np.zeros(len(rows.indptr), rows.indptr.dtype)
    indices, values = np.empty(rows.nnz + 1, ends.dtype), np.empty(rows.nnz + 1, rows.dtype)
    renumber(for_kernel(rows), places, ends, indices, values)
    # SciPy copies a slice that is under half of its array, which frees the rest.
    kept = slice(ends[-1])
    return sp.csr_array((values[kept], indices[kept], ends), (rows.shape[0], len(columns)))

"""The mean, scatter and range of each column, and choosing columns of sparse rows.

The compiled loops are imported when first needed, because importing numba is slow.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.tiles import for_kernel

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


def column_moments(block: Block, ranges: Array | None = None) -> Moments:
    """Return each column's weighted mean and scatter in float64, leaving NaN out.

    `ranges` is for `column_statistics`, and is filled in the same sweep.
    """
    from mvca_dask._kernels.sparse_products import column_sums

    rows, counts = block.rows, block.counts
    weight, mean = float(counts.sum()), np.zeros(rows.shape[1])
    if not sp.issparse(rows):
        mean += np.nan_to_num(rows[counts.argmax()])
    # Sum about a first guess c at the mean m, and use Σw(x − m)² = Σw(x − c)² − (m − c)²Σw. If that
    # cancels, sum once more about m.
    for _ in range(2):
        stored, sums, squares, missing = column_sums(mean, rows, counts, ranges)
        # The weight of each column's implicit zeros.
        zeros = weight - stored - missing
        zeros[zeros < 1e-12 * weight] = 0
        known = np.where(missing > 0, stored + zeros, weight)
        shift = (sums - zeros * mean) / np.where(known > 0, known, 1)
        scatter = squares + zeros * mean**2 - known * shift**2
        mean, ranges = mean + shift, None
        del stored, sums, squares, missing, zeros
        if not (known * shift**2 > MILD_MEAN * scatter).any():
            break
    return Moments(weight, float(counts @ counts), known, mean, np.maximum(scatter, 0))


def column_statistics(rows: Rows) -> tuple[Moments, Array, Array, Array]:
    """Return the moments, and each column's number of nonzeros, minimum and maximum.

    NaN is left out. A column with no known value has the minimum inf and the maximum −inf.
    """
    ranges = np.tile([0, np.inf, -np.inf], (rows.shape[1], 1))
    moments = column_moments(Block(rows), ranges)
    nonzero, least, most = ranges.T
    # 0 for a column that has a zero, stored or not. Otherwise NaN, which fmin and fmax pass over.
    zero = np.where(nonzero < moments.known, 0, np.nan)
    return moments, nonzero.copy(), np.fmin(least, zero), np.fmax(most, zero)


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

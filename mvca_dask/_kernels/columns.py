"""The mean, scatter and range of each column, and changes to the columns of a block.

The compiled loops are imported when first needed, because importing numba is slow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, view_rows
from mvca_dask._kernels.tiles import aligned, for_kernel, tile_rows, tiles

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


class ColumnSums:
    """Accumulates each column's moments within each group of rows, in float64, leaving NaN out.

    With `ranges` it also counts the nonzero values, and finds the least and the greatest.
    """

    def __init__(self, n_columns: int, n_groups: int = 1, *, ranges: bool = False) -> None:
        # One cache line for each group and column. Over the stored numbers it holds Σw, Σw(x − c),
        # Σw(x − c)² and c, which is kept near their mean so that little cancels. Then the ranges.
        self._table = aligned((n_groups, n_columns, 8 if ranges else 4), np.float64)
        self._table[:] = (0, 0, 0, np.nan, 0, np.inf, -np.inf, 0)[: self._table.shape[2]]
        #: Σw over the NaN of each group and column.
        self._missing = np.zeros((n_groups, n_columns))
        #: Each group's Σw and Σw² over its rows, and Σw over its entries: now, and when c was set.
        self._weights = np.zeros((n_groups, 4))

    def add(self, rows: Rows, counts: Array, groups: Array | None = None) -> None:
        """Add rows with these weights, to the groups of these numbers or else to the first."""
        from mvca_dask._kernels.column_loops import add_to_columns

        # A group's sums stay in the CPU's cache if its rows come together.
        order = None if groups is None else np.argsort(groups, kind="stable")
        entries: Any = for_kernel(rows)
        if not sp.issparse(rows):
            entries = np.arange(0, rows.size + 1, rows.shape[1]), None, entries.reshape(-1)
        indptr, indices, values = entries
        table, missing = self._table.reshape(self._missing.size, -1), self._missing.reshape(-1)
        add_to_columns(
            indptr, indices, values, order, groups, counts, table, missing, self._weights
        )

    def moments(self, groups: slice = EVERY) -> Moments:
        """Return some groups' moments, with the columns of each after those of the one before."""
        stored, sums, squares, centre = np.moveaxis(self._table[groups], 2, 0)[:4]
        weights, missing = self._weights[groups, :1], self._missing[groups]
        shift = sums / np.where(stored > 0, stored, 1)
        mean = np.where(stored > 0, centre + shift, 0)
        scatter = np.maximum(squares - shift * sums, 0)
        # Take in the zeros that sparse rows do not store, as `Moments` are added.
        zeros = weights - stored - missing
        zeros[zeros < 1e-12 * weights] = 0
        known = np.where(missing > 0, stored + zeros, weights)
        share = np.divide(stored, known, out=np.ones(known.shape), where=zeros > 0)
        scatter += zeros * share * mean**2
        weight, squared_weight = self._weights[groups, :2].sum(axis=0).tolist()
        return Moments(weight, squared_weight, *map(np.ravel, (known, share * mean, scatter)))

    def ranges(self, groups: slice = EVERY) -> Array:
        """Return three rows: the number of nonzero values, and the least and greatest stored."""
        return self._table[groups].reshape(-1, 8).T[4:7].copy()


def column_moments(block: Block) -> Moments:
    """Return each column's weighted mean and scatter in float64, leaving NaN out."""
    sums = ColumnSums(block.rows.shape[1])
    sums.add(block.rows, block.counts)
    return sums.moments()


def residual_tiles(
    rows: Rows, shares: Array, theta: float, limit: float
) -> Iterator[tuple[slice, Array]]:
    """Yield the Pearson residuals of counts a tile at a time, each in the memory of the last."""
    from mvca_dask._kernels.column_loops import pearson_residuals

    out = np.empty((tile_rows(12 * len(shares), 16), len(shares)))
    for place in tiles(rows.shape[0], len(out)):
        counts = view_rows(rows, place)
        counts = for_kernel(counts.toarray() if sp.issparse(counts) else counts)
        pearson_residuals(counts, shares, float(theta), float(limit), out)
        yield place, out[: len(counts)]


def renumbered(rows: Rows, columns: Array) -> Rows:
    """Return rows[:, columns] of CSR rows, for distinct columns. −1 gives an empty column.

    The entries of each row stay in their old order, so the result's indices may not be sorted.
    """
    from mvca_dask._kernels.column_loops import renumber

    places = np.full(rows.shape[1], -1, np.int32)
    places[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
    ends = np.zeros(len(rows.indptr), rows.indptr.dtype)
    indices, values = np.empty(rows.nnz + 1, ends.dtype), np.empty(rows.nnz + 1, rows.dtype)
    renumber(for_kernel(rows), places, ends, indices, values)
    # SciPy copies a slice that is under half of its array, which frees the rest.
    kept = slice(ends[-1])
    return sp.csr_array((values[kept], indices[kept], ends), (rows.shape[0], len(columns)))

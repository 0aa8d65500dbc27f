"""Products of rows less an origin, with no dense or float64 copy of a block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, stack_rows, view_rows
from mvca_dask._kernels.tiles import aligned, runs, tile_rows, tiles

if TYPE_CHECKING:
    from mvca_dask._kernels.sparse_products import GramSums

# Up to this ratio of a squared mean to a variance, subtracting it afterwards costs three digits.
MILD_MEAN = 100.0
TILE_ENTRIES = 2**15


@dataclass(frozen=True)
class Origin:
    """A point to measure rows from.

    Subtracting it would fill sparse rows in, so products are corrected afterwards instead. That
    cancels in a column whose mean dwarfs its spread. Such a column has next to no zeros, so it
    alone is shifted first.
    """

    point: Array
    #: The columns to shift, and the point with zeros in them.
    offset: Array
    rest: Array

    @classmethod
    def at(cls, point: Array, variance: Array) -> "Origin":
        large = point**2 > MILD_MEAN * variance
        return cls(point, np.flatnonzero(large), np.where(large, 0, point))

    def shifted(self, rows: Rows) -> Iterator[tuple[slice, Rows]]:
        """Yield tiles of sparse rows from which only `rest` is still to be subtracted."""
        n_rows, n_offset = rows.shape[0], len(self.offset)
        if not n_offset:
            yield slice(0, n_rows), rows
            return
        ends = rows.indptr + n_offset * np.arange(n_rows + 1)
        for place in runs(ends, max(TILE_ENTRIES, rows.shape[1])):
            size = place.stop - place.start
            columns = np.tile(self.offset, size).astype(rows.indices.dtype)
            starts = n_offset * np.arange(size + 1, dtype=rows.indptr.dtype)
            shift = sp.csr_array((self.point[columns], columns, starts), (size, rows.shape[1]))
            yield place, view_rows(rows, place) - shift

    def shifted_whole(self, rows: Rows) -> Rows:
        return stack_rows([tile for _, tile in self.shifted(rows)])

    def scores(self, vectors: Array, block: Block) -> Array:
        """Return (x − o)ᵀV for each row, (n, b)."""
        rows, scores = block.rows, np.empty((len(block), vectors.shape[1]))
        if not sp.issparse(rows):
            for place, tile in self.centred(rows, vectors.shape[1]):
                np.matmul(tile, vectors, out=scores[place])
            return scores
        # Imported here so that dense fits never wait for numba.
        from mvca_dask._kernels.sparse_products import SparseFactors, panels

        for some in panels(vectors.shape[1]):
            factors = SparseFactors(vectors[:, some])
            for place, tile in self.shifted(rows):
                scores[place, some] = factors.times(tile)
        scores -= self.rest @ vectors
        return scores

    def sums(self, factors: Array, block: Block) -> Array:
        """Return a summary of Σ(x − o)fᵀ, for (n, b) factors."""
        rows = block.rows
        summary = np.zeros((len(self.point) + 1, factors.shape[1]))
        if not sp.issparse(rows):
            for place, tile in self.centred(rows, factors.shape[1]):
                summary[:-1] += tile.T @ factors[place]
            return summary
        from mvca_dask._kernels.sparse_products import SparseSums, panels

        for some in panels(factors.shape[1]):
            sums = SparseSums(*summary[:-1, some].shape)
            for place, tile in self.shifted(rows):
                sums.add(tile, factors[place, some])
            summary[:-1, some] = sums.total
        summary[-1] = factors.sum(axis=0)
        return summary

    def finish(self, summary: Array, out: Array) -> Array:
        """Fill `out`, (b, d), with the transpose of the sum that a summary stands for.

        A summary's last row is how often `rest` is still to be subtracted from each column.
        """
        for place in tiles(len(self.rest), tile_rows(24 * summary.shape[1])):
            sums = np.outer(-summary[-1, : len(out)], self.rest[place])
            np.add(sums, summary[place, : len(out)].T, out=out[:, place])
        return out

    def centred(self, rows: Array, n_vectors: int) -> Iterator[tuple[slice, Array]]:
        """Yield tiles of dense rows less the point, in float64."""
        for place in tiles(len(rows), tile_rows(8 * len(self.point), 2 * n_vectors)):
            yield place, rows[place] - self.point


class Images:
    """Accumulates Σw(x − o)(x − o)ᵀV in float64, from products in the precision of V.

    V comes in panels, (p, d, j), and the result is a summary for each, (p, d + 1, j). `centres` is
    the origin's `rest` times V. The weights w are the rows' own times `scale`.
    """

    def __init__(self, origin: Origin, panels: Array, centres: Array, scale: float) -> None:
        self._origin, self._panels, self._centres, self._scale = origin, panels, centres, scale
        self._totals = aligned((len(panels), panels.shape[1] + 1, panels.shape[2]), np.float64)
        self._totals[:] = 0
        self._sparse: list[GramSums] = []

    def add(self, block: Block) -> None:
        dtype, counts = self._panels.dtype, block.counts * self._scale
        if not sp.issparse(block.rows):
            for place, centred in self._origin.centred(block.rows, self._panels.shape[2]):
                tile, weights = centred.astype(dtype, copy=False), counts[place, None].astype(dtype)
                for vectors, totals in zip(self._panels, self._totals, strict=True):
                    totals[:-1] += tile.T @ (weights * (tile @ vectors))
            return
        if not self._sparse:
            from mvca_dask._kernels.sparse_products import GramSums

            parts = zip(self._panels, self._centres, self._totals, strict=True)
            self._sparse = [GramSums(*part) for part in parts]
        for sums in self._sparse:
            for place, tile in self._origin.shifted(block.rows):
                sums.add(tile, counts[place])

    def summary(self) -> Array:
        while self._sparse:
            self._sparse.pop().close()
        return self._totals

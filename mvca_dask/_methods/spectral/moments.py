"""The mean and the scatter of rows, block by block.

Sums over sparse rows, for which SciPy would build large intermediates.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.tiles import aligned, runs, tile_rows, tiles, with_values
from mvca_dask._methods.spectral.centring import MILD_MEAN, Origin
from mvca_dask._methods.spectral.problem import Columns
from mvca_dask._solvers.sampling import no_weight

# The entries of a tile, which every column of the product reads again, stay in the CPU's cache.
TILE_ENTRIES = 2**17


def column_sums(rows: Rows, counts: Array, centre: Array) -> Array:
    """Return Σw, Σw(x − c) and Σw(x − c)² over each column's stored entries, (3, d)."""
    sums = np.zeros((len(centre), 4))
    sums[:, 3] = centre
    _add_powers(rows.indptr, rows.indices, rows.data, counts, sums)
    return sums.T[:3]


def add_lower_products(rows: Rows, counts: Array, lower: Array) -> None:
    """Add the lower triangle of Σw·xxᵀ, for rows whose entries are in order."""
    for place in runs(rows.indptr, TILE_ENTRIES):
        tile = view_rows(rows, place)
        by_column = with_values(tile, np.arange(tile.nnz, dtype=np.int32)).tocsc()
        _add_lower(
            tile.indptr, tile.indices, tile.data, counts[place],
            by_column.indptr, by_column.indices, by_column.data, lower,
        )  # fmt: skip


@kernel
def _add_powers(indptr: Array, indices: Array, values: Array, counts: Array, sums: Array) -> None:
    for row in range(len(counts)):
        count = counts[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = np.uint32(indices[entry])
            gap = values[entry] - sums[column, 3]
            sums[column, 0] += count
            sums[column, 1] += count * gap
            sums[column, 2] += count * gap * gap


@kernel
def _add_lower(
    indptr: Array,
    indices: Array,
    values: Array,
    counts: Array,
    column_starts: Array,
    column_rows: Array,
    column_entries: Array,
    lower: Array,
) -> None:
    # Column by column, so that all the writes of the inner loops go to one row of the result.
    for column in range(len(lower)):
        target = lower[column]
        for place in range(column_starts[column], column_starts[column + 1]):
            row, last = column_rows[place], np.uint64(column_entries[place])
            factor = counts[row] * values[last]
            for entry in range(np.uint64(indptr[row]), last + np.uint64(1)):
                target[np.uint32(indices[entry])] += factor * values[entry]


@dataclass(frozen=True)
class Moments:
    weight: float
    mean: Array
    #: Σw(x − m)(x − m)ᵀ, (d, d), or only its diagonal, (d,).
    scatter: Array
    #: Σw²
    squared_weight: float

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        gap = other.mean - self.mean
        pull = gap * (self.weight * other.weight / weight)
        scatter = gap * pull if self.scatter.ndim == 1 else np.outer(gap, pull)
        scatter += self.scatter
        scatter += other.scatter
        mean = self.mean + gap * (other.weight / weight)
        return Moments(weight, mean, scatter, self.squared_weight + other.squared_weight)

    def columns(self) -> Columns:
        if not self.weight:
            raise no_weight()
        squares = self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()
        variance = np.maximum(squares, 0) / self.weight
        return Columns(self.weight, self.mean, variance, self.squared_weight)


def column_moments(block: Block) -> Moments:
    """Return the moments with the scatter's diagonal alone."""
    rows, counts = block.rows, block.counts
    weight, n_columns = float(counts.sum()), rows.shape[1]
    squared_weight = float(counts @ counts)
    if sp.issparse(rows):
        # Imported here so that dense fits never wait for numba.
        from mvca_dask._methods.spectral.moments import column_sums

        stored, sums, scatter = column_sums(rows, counts, np.zeros(n_columns))
        mean = sums / (weight or 1)
        scatter = scatter - sums * mean
        if not (weight * mean**2 > MILD_MEAN * scatter).any():
            return Moments(weight, mean, scatter, squared_weight)
        # That subtraction cancelled, so measure from the mean. The gaps' own mean is what the
        # plain sum lost.
        absent = np.where(weight - stored < 1e-12 * weight, 0, weight - stored)
        _, gaps, squares = column_sums(rows, counts, mean)
        lost = (gaps - absent * mean) / weight
        scatter = squares + absent * mean**2 - weight * lost**2
        return Moments(weight, mean + lost, scatter, squared_weight)
    shares = counts / (weight or 1)
    shift = rows[counts.argmax()].astype(np.float64)
    places = list(tiles(len(rows), tile_rows(8 * n_columns, 1)))
    mean = shift + sum(shares[place] @ (rows[place] - shift) for place in places)
    squares = (counts[place] @ np.square(rows[place] - mean) for place in places)
    return Moments(weight, mean, sum(squares, np.zeros(n_columns)), squared_weight)


class FullMoments:
    """Accumulates the moments in float64, from dense products in the given precision.

    Each block is multiplied about a point near its own mean, so that no digits go to the mean.
    """

    def __init__(self, n_columns: int, dtype: type = np.float64) -> None:
        self._dtype, self._weight, self._mean = dtype, 0.0, np.zeros(n_columns)
        self._squared_weight = 0.0
        #: Only the lower triangle is kept up.
        self._scatter = np.zeros((n_columns, n_columns))
        self._buffer = np.empty((0, n_columns))

    def add(self, block: Block) -> None:
        if not (weight := float(block.counts.sum())):
            return
        add_products = self._add_sparse if sp.issparse(block.rows) else self._add_dense
        mean, offset = add_products(block, weight)
        # Move the products to the block's mean, and then both scatters to their common mean.
        self._add_outer(-weight, offset)
        self._add_outer(self._weight * weight / (self._weight + weight), mean - self._mean)
        self._weight += weight
        self._squared_weight += float(block.counts @ block.counts)
        self._mean += (mean - self._mean) * (weight / self._weight)

    def summary(self) -> Moments:
        return Moments(self._weight, self._mean, mirrored(self._scatter), self._squared_weight)

    def _add_outer(self, factor: float, vector: Array) -> None:
        scipy.linalg.blas.dsyr(factor, vector, a=self._scatter.T, overwrite_a=True)

    def _add_dense(self, block: Block, weight: float) -> tuple[Array, Array]:
        """Add the products about some point. Return the block's mean, and that less the point."""
        rows, weights = block.rows, block.weights
        n_rows, n_columns = rows.shape
        dtype = self._dtype if rows.dtype == self._dtype else np.float64
        size = min(product_rows(n_columns, np.dtype(dtype).itemsize), n_rows)
        if len(self._buffer) < size or self._buffer.dtype != dtype:
            self._buffer = aligned((size, n_columns), dtype)
        if weights is None:
            some = rows[:: max(1, n_rows // 128)]
            shift = (some[0] + (some - some[0]).mean(axis=0, dtype=np.float64)).astype(dtype)
        else:
            shift = column_moments(block).mean.astype(dtype)
        # NumPy's inner loop then runs over many rows at once, not over one short one.
        shifts = np.tile(shift, max(2**14 // n_columns, 1))
        roots: Array = np.ones(size, dtype)
        sums = np.zeros(n_columns)
        for place in tiles(n_rows, size):
            tile = _shifted(rows[place], shifts, self._buffer[: place.stop - place.start])
            if weights is not None:
                roots = np.sqrt(weights[place])
                tile *= roots[:, None]
            sums += roots[: len(tile)] @ tile
            self._scatter += tile.T @ tile
        return shift + sums / weight, sums / weight

    def _add_sparse(self, block: Block, weight: float) -> tuple[Array, Array]:
        from mvca_dask._methods.spectral.moments import add_lower_products

        columns, counts = column_moments(block), block.counts
        origin, sums = Origin.at(columns.mean, columns.scatter / weight), np.zeros(len(self._mean))
        for place, tile in origin.shifted(block.rows):
            add_lower_products(tile, counts[place], self._scatter)
            sums += counts[place] @ tile
        return columns.mean, sums / weight


def full_moments(block: Block) -> Moments:
    moments = FullMoments(block.rows.shape[1])
    moments.add(block)
    return moments.summary()


def product_rows(n_columns: int, itemsize: int) -> int:
    """Return the rows of a tile: enough that adding up its d×d product costs little beside it."""
    least = min(max((6 if itemsize == 4 else 2) * n_columns, 256), 4096)
    return tile_rows(itemsize * n_columns / 2, least, 2**14)


def _shifted(rows: Array, shifts: Array, out: Array) -> Array:
    values, moved, step = rows.reshape(-1), out.reshape(-1), len(shifts)
    whole = len(values) // step * step
    np.subtract(values[:whole].reshape(-1, step), shifts, out=moved[:whole].reshape(-1, step))
    np.subtract(values[whole:], shifts[: len(values) - whole], out=moved[whole:])
    return out


def mirrored(matrix: Array) -> Array:
    """Copy the lower triangle over the upper."""
    for place in tiles(len(matrix), 128):
        corner = matrix[place, place]
        corner[:] = np.tril(corner) + np.tril(corner, -1).T
        matrix[place, place.stop :] = matrix[place.stop :, place].T
    return matrix

"""The mean and the scatter of rows, block by block."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.products import add_lower_gram, whole_pieces
from mvca_dask._kernels.tiles import aligned, tile_rows, tiles
from mvca_dask._methods.spectral.centring import MILD_MEAN, Origin
from mvca_dask._methods.spectral.problem import Columns
from mvca_dask._solvers.sampling import no_weight

# float32 products err by a share of the largest eigenvalue, which ruins those below this share.
FLOAT32_RANGE = 1e-4


@dataclass(frozen=True)
class Moments:
    weight: float
    mean: Array
    #: Σw(x − m)(x − m)ᵀ, (d, d), or only its diagonal, (d,).
    scatter: Array

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        gap = other.mean - self.mean
        pull = gap * (self.weight * other.weight / weight)
        scatter = gap * pull if self.scatter.ndim == 1 else np.outer(gap, pull)
        scatter += self.scatter
        scatter += other.scatter
        return Moments(weight, self.mean + gap * (other.weight / weight), scatter)

    def columns(self) -> Columns:
        if not self.weight:
            raise no_weight()
        squares = self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()
        return Columns(self.weight, self.mean, np.maximum(squares, 0) / self.weight)


def column_moments(block: Block) -> Moments:
    """Return the moments with the scatter's diagonal alone."""
    rows, counts = block.rows, block.counts
    weight, n_columns = float(counts.sum()), rows.shape[1]
    if sp.issparse(rows):
        # Imported here so that dense fits never wait for numba.
        from mvca_dask._methods.spectral.sparse import column_sums

        stored, sums, scatter = column_sums(rows, counts, np.zeros(n_columns))
        mean = sums / (weight or 1)
        scatter = scatter - sums * mean
        if not (weight * mean**2 > MILD_MEAN * scatter).any():
            return Moments(weight, mean, scatter)
        # That subtraction cancelled, so measure from the mean. The gaps' own mean is what the
        # plain sum lost.
        absent = np.where(weight - stored < 1e-12 * weight, 0, weight - stored)
        _, gaps, squares = column_sums(rows, counts, mean)
        lost = (gaps - absent * mean) / weight
        return Moments(weight, mean + lost, squares + absent * mean**2 - weight * lost**2)
    shares = counts / (weight or 1)
    shift = rows[counts.argmax()].astype(np.float64)
    places = list(tiles(len(rows), tile_rows(8 * n_columns, 1)))
    mean = shift + sum(shares[place] @ (rows[place] - shift) for place in places)
    squares = (counts[place] @ np.square(rows[place] - mean) for place in places)
    return Moments(weight, mean, sum(squares, np.zeros(n_columns)))


def full_moments(n_accurate: int | None, block: Block) -> Moments:
    """Return the moments. Given a count of eigenvalues that matter, float32 may serve."""
    rows = block.rows
    if sp.issparse(rows):
        return _sparse_moments(block)
    if n_accurate and rows.dtype == np.float32 and block.weights is None:
        moments = _dense_moments(rows, None, np.float32, n_accurate)
        if moments is not None:
            return moments
    moments = _dense_moments(rows, block.weights, np.float64, None)
    assert moments is not None
    return moments


def product_rows(n_columns: int, itemsize: int) -> int:
    """Return the rows of a tile: enough that adding up its d×d product costs little beside it."""
    rows = tile_rows(itemsize * n_columns / 2, min(max(2 * n_columns, 256), 4096), 2**14)
    return whole_pieces(rows, n_columns)


def _sparse_moments(block: Block) -> Moments:
    from mvca_dask._methods.spectral.sparse import add_upper_gram

    columns, counts = column_moments(block), block.counts
    weight, n_columns = columns.weight or 1, len(columns.mean)
    sums, scatter = np.zeros(n_columns), np.zeros((n_columns, n_columns))
    origin = Origin.at(columns.mean, columns.scatter / weight)
    for place, tile in origin.shifted(block.rows):
        add_upper_gram(tile, counts[place], scatter)
        sums += counts[place] @ tile
    mirrored(scatter.T)
    scatter -= np.outer(sums, sums / weight)
    np.fill_diagonal(scatter, columns.scatter)
    return Moments(columns.weight, columns.mean, scatter)


def _dense_moments(
    rows: Array, weights: Array | None, dtype: type, n_accurate: int | None
) -> Moments | None:
    """Return None as soon as it is seen that the type cannot resolve `n_accurate` eigenvalues."""
    n_rows, n_columns = rows.shape
    size = min(product_rows(n_columns, np.dtype(dtype).itemsize), n_rows)
    weight = float(n_rows if weights is None else weights.sum())
    if weights is None:
        some = rows[:: max(1, n_rows // 128)]
        shift = (some[0] + (some - some[0]).mean(axis=0, dtype=np.float64)).astype(dtype)
    else:
        shift = column_moments(Block(rows, weights=weights)).mean
    buffer = aligned((size, n_columns), dtype)
    # NumPy's inner loop then runs over many rows at once, not over one short one.
    shifts = np.tile(shift, max(2**14 // n_columns, 1))
    roots: Array = np.ones(size, dtype)
    sums, scatter = np.zeros(n_columns), np.zeros((n_columns, n_columns))
    for place in tiles(n_rows, size):
        tile = _shifted(rows[place], shifts, buffer[: place.stop - place.start])
        if weights is not None:
            roots = np.sqrt(weights[place])
            tile *= roots[:, None]
        sums += roots[: len(tile)] @ tile
        add_lower_gram(tile, scatter)
        if n_accurate and place.start == 0 and not _resolves(mirrored(scatter), n_accurate):
            return None
    offset = sums / (weight or 1)
    mirrored(scatter)
    scatter -= np.outer(offset, sums)
    # A few wild rows later in the block can raise the largest eigenvalue far above the rest.
    if n_accurate and size < n_rows and not _resolves(scatter, n_accurate):
        return None
    return Moments(weight, shift + offset, scatter)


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


def _resolves(scatter: Array, count: int) -> bool:
    """Whether at least `count` eigenvalues lie within float32's range of the largest."""
    diagonal = scatter.diagonal()
    direction, largest = scatter[diagonal.argmax()], 0.0
    for _ in range(4):
        direction = scatter @ (direction / (np.linalg.norm(direction) or 1))
        largest = float(np.linalg.norm(direction))
    # A principal submatrix has no more eigenvalues above a level than the whole has.
    widest = np.sort(np.argsort(-diagonal)[: 2 * count + 32])
    part = scatter[np.ix_(widest, widest)]
    part[np.diag_indices_from(part)] -= FLOAT32_RANGE * largest
    if count < len(part):
        return bool(np.linalg.eigvalsh(part)[-count] > 0)
    return bool(scipy.linalg.lapack.dpotrf(part.T, overwrite_a=True, clean=False)[1] == 0)

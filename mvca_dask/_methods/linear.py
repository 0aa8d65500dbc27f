"""Linear algebra on rows that several methods share: centring, distances, a randomised SVD."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, stack_rows, view_rows
from mvca_dask._kernels.columns import MILD_MEAN
from mvca_dask._kernels.tiles import dense, runs, tile_rows, tiles, with_values

#: The entries in a tile of shifted sparse rows.
TILE_ENTRIES = 2**15


def randomized_svd(
    times: Callable[[Array], Array],
    transpose_times: Callable[[Array], Array],
    weights: Array,
    scores: Array,
    n_iter: int,
) -> tuple[Array, Array]:
    """Approximate the leading axes of an (n, d) matrix A with weighted rows, by subspace iteration.

    `times(V)` is A @ V and `transpose_times(U)` is Aᵀ @ U. The iteration begins with `scores`,
    A @ V for a (d, m) matrix V that is usually random, and a little wider than the axes wanted.

    Return the new scores A @ V, and the orthonormal axes V, largest first.
    """
    # Weights and scores are scaled to at most 1, so that float32 products do not overflow.
    shares = (weights / (weights.max() or 1)).astype(scores.dtype)[:, None]
    for _ in range(n_iter):
        scores = scores * shares
        basis = _orthonormal(transpose_times(scores / (np.abs(scores).max() or 1)))
        scores = times(basis)
    scores = scores.astype(np.float64, copy=False)
    # Solving against basisᵀ·basis, not the identity, undoes the rounding of `_orthonormal`.
    turn = scipy.linalg.eigh(scores.T @ (scores * shares), basis.T @ basis)[1][:, ::-1]
    return scores @ turn, basis @ turn


def _orthonormal(columns: Array) -> Array:
    """Return an orthonormal basis of the columns, in float64."""
    columns = columns.astype(np.float64, copy=False)
    # Going through the Gram matrix is ten times as fast as QR, but needs independent columns.
    values, vectors = np.linalg.eigh(columns.T @ columns)
    if values[0] > 1e-11 * values[-1]:
        return np.asarray(columns @ (vectors / np.sqrt(values)))
    return np.linalg.qr(columns)[0]


@dataclass(frozen=True)
class Centring:
    """A point to subtract from rows, without making sparse rows dense.

    For sparse rows, (x − o)ᵀV is computed as xᵀV − oᵀV. That cancels in a column whose mean is far
    larger than its spread. Such a column has almost no zeros, so it alone is shifted beforehand.
    """

    point: Array
    #: The indices of the columns that are shifted beforehand, and the point with zeros in those.
    offset: Array
    rest: Array

    @classmethod
    def at(cls, point: Array, variance: Array) -> "Centring":
        large = point**2 > MILD_MEAN * variance
        return cls(point, np.flatnonzero(large), np.where(large, 0, point))

    @classmethod
    def at_zero(cls, n_columns: int) -> "Centring":
        return cls.at(np.zeros(n_columns), np.ones(n_columns))

    def shifted(self, rows: Rows, n_vectors: int = 8) -> Iterator[tuple[slice, Rows]]:
        """Yield tiles of the rows minus the point, to be multiplied by `n_vectors` vectors.

        From sparse tiles, `rest` is still to be subtracted.
        """
        if not sp.issparse(rows):
            for place in tiles(len(rows), tile_rows(8 * len(self.point), 2 * n_vectors)):
                yield place, rows[place] - self.point
            return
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


def project(origin: Centring | None, axes: Array, block: Block) -> Array:
    """Return (rows − origin) @ axes in float64, with no float64 or dense copy of the block."""
    origin, scores = origin or Centring.at_zero(len(axes)), np.empty((len(block), axes.shape[1]))
    # Sparse rows use SciPy's product, so that a transform does not have to import numba.
    for place, tile in origin.shifted(block.rows, axes.shape[1]):
        scores[place] = tile @ axes
    if sp.issparse(block.rows):
        scores -= origin.rest @ axes
    return scores


def expand(components: Array, origin: Array | None, block: Block) -> Array:
    rows = block.rows @ components
    if origin is not None:
        rows += origin
    return np.asarray(rows)


def residual_norms(
    score: Callable[[Block], Array], components: Array, origin: Centring | None, block: Block
) -> Array:
    """Return each row's distance from origin + scores @ components, leaving NaN out."""
    rows, scores, n_columns = block.rows, score(block), components.shape[1]
    origin = origin or Centring.at_zero(n_columns)
    squares, doubtful = np.empty(len(block)), np.arange(len(block))
    if sp.issparse(rows):
        whole = _squares_about(block, origin, np.ones(n_columns))
        along = project(origin, components.T, block)
        squares = whole + np.vecdot(scores, scores @ (components @ components.T) - 2 * along)
        # That expansion of ‖x − sH‖² cancels for a close fit, and is NaN for a row with gaps.
        # Those rows are made dense and done directly.
        doubtful = np.flatnonzero(~(squares >= 1e-8 * whole))
    for place in tiles(len(doubtful), tile_rows(8 * n_columns, 1)):
        some = doubtful[place]
        errors = dense(rows[some]) - origin.point - scores[some] @ components
        squares[some] = np.nansum(np.square(errors, out=errors), axis=1)
    return np.sqrt(squares)


def log_density(
    origin: Centring, spreads: Array, axes: Array, variances: Array, noise: float, block: Block
) -> Array:
    """Return each row's log density under probabilistic PCA of the scaled columns.

    A column whose spread is infinite is left out.
    """
    counted = spreads[np.isfinite(spreads)]
    scores = project(origin, (axes / spreads).T, block)
    terms = np.square(scores) @ (1 / variances) + np.log(2 * np.pi * variances).sum()
    if n_others := len(counted) - len(axes):
        outside = _squares_about(block, origin, spreads) - np.vecdot(scores, scores)
        terms += np.maximum(outside, 0) / noise + n_others * np.log(2 * np.pi * noise)
    return np.asarray(-terms / 2 - np.log(counted).sum())


def _squares_about(block: Block, origin: Centring, spreads: Array) -> Array:
    """Return ‖(x − origin)/spreads‖² for each row."""
    rows, weights, rest = block.rows, spreads**-2, origin.rest
    if not sp.issparse(rows):
        return np.concatenate([np.square(tile) @ weights for _, tile in origin.shifted(rows)])
    excess = [
        with_values(tile, tile.data * (tile.data - 2 * rest[tile.indices])) @ weights
        for _, tile in origin.shifted(rows)
    ]
    return np.asarray(np.concatenate(excess) + rest**2 @ weights)


def weighted_sum(function: Callable[[Block], Array], block: Block) -> Array:
    """Return the rows' total weight, and their weighted sum of a function."""
    return np.array([block.counts.sum(), block.counts @ function(block)])

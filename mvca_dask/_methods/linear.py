"""Linear maps of a block's rows, to scores and back."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.tiles import dense, tile_rows, tiles, with_values
from mvca_dask._methods.spectral.centring import Origin


def project(origin: Origin | None, axes: Array, block: Block) -> Array:
    """Return (rows − origin) @ axes in float64, with no float64 or dense copy of the block."""
    rows = block.rows
    if origin is not None and not sp.issparse(rows):
        return origin.scores(axes, block)
    scores = np.empty((len(block), axes.shape[1]))
    if not sp.issparse(rows):
        for place in tiles(len(rows), tile_rows(8 * rows.shape[1])):
            np.matmul(rows[place], axes, out=scores[place])
        return scores
    # SciPy's product, so that a transform does not wait for numba.
    if origin is None:
        return np.asarray(rows @ axes)
    for place, tile in origin.shifted(rows):
        scores[place] = tile @ axes
    scores -= origin.rest @ axes
    return scores


def expand(components: Array, origin: Array | None, block: Block) -> Array:
    """Return scores @ components + origin."""
    rows = block.rows @ components
    if origin is not None:
        rows += origin
    return np.asarray(rows)


def residual_norms(
    score: Callable[[Block], Array], components: Array, origin: Origin | None, block: Block
) -> Array:
    """Return each row's distance from origin + scores @ components, leaving NaN out."""
    rows, scores, n_columns = block.rows, score(block), components.shape[1]
    origin = origin or Origin.at(np.zeros(n_columns), np.ones(n_columns))
    squares, doubtful = np.empty(len(block)), np.arange(len(block))
    if sp.issparse(rows):
        whole = _squared_distances(block, origin, np.ones(n_columns))
        along = project(origin, components.T, block)
        squares = whole + np.vecdot(scores, scores @ (components @ components.T) - 2 * along)
        # A close fit cancels in that, and a gap spoils it.
        doubtful = np.flatnonzero(~(squares >= 1e-8 * whole))
    for place in tiles(len(doubtful), tile_rows(8 * n_columns, 1)):
        some = doubtful[place]
        errors = dense(rows[some]) - origin.point - scores[some] @ components
        squares[some] = np.nansum(np.square(errors, out=errors), axis=1)
    return np.sqrt(squares)


def log_density(
    origin: Origin, spreads: Array, axes: Array, variances: Array, noise: float, block: Block
) -> Array:
    """Return each row's log density under probabilistic PCA of the scaled columns."""
    scores = project(origin, (axes / spreads).T, block)
    terms = np.square(scores) @ (1 / variances) + np.log(2 * np.pi * variances).sum()
    if n_others := len(spreads) - len(axes):
        outside = _squared_distances(block, origin, spreads) - np.vecdot(scores, scores)
        terms += np.maximum(outside, 0) / noise + n_others * np.log(2 * np.pi * noise)
    return np.asarray(-terms / 2 - np.log(spreads).sum())


def _squared_distances(block: Block, origin: Origin, spreads: Array) -> Array:
    rows, weights, rest = block.rows, spreads**-2, origin.rest
    if sp.issparse(rows):
        excess = (
            with_values(tile, tile.data * (tile.data - 2 * rest[tile.indices])) @ weights
            for _, tile in origin.shifted(rows)
        )
        return np.asarray(np.concatenate(list(excess)) + rest**2 @ weights)
    places = tiles(len(rows), tile_rows(8 * len(spreads)))
    return np.concatenate([np.square(rows[place] - origin.point) @ weights for place in places])


def weighted_sum(function: Callable[[Block], Array], block: Block) -> Array:
    """Return the rows' total weight, and their weighted sum of a function."""
    return np.array([block.counts.sum(), block.counts @ function(block)])

"""Linear maps of a block's rows, to scores and back."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.tiles import tile_rows, tiles, with_values


def project(origin: Array | None, axes: Array, block: Block) -> Array:
    """Return (rows − origin) @ axes in float64, with no float64 or dense copy of the block."""
    rows = block.rows
    if sp.issparse(rows):
        return np.asarray(rows @ axes if origin is None else rows @ axes - origin @ axes)
    scores = np.empty((len(rows), axes.shape[1]))
    for tile in tiles(len(rows), tile_rows(8 * rows.shape[1])):
        np.matmul(rows[tile] if origin is None else rows[tile] - origin, axes, out=scores[tile])
    return scores


def expand(components: Array, origin: Array | None, block: Block) -> Array:
    """Return scores @ components + origin."""
    rows = block.rows @ components
    if origin is not None:
        rows += origin
    return np.asarray(rows)


def log_density(
    origin: Array, spreads: Array, axes: Array, variances: Array, noise: float, block: Block
) -> Array:
    """Return each row's log density under probabilistic PCA of the scaled columns."""
    scores = project(origin, (axes / spreads).T, block)
    terms = np.square(scores) @ (1 / variances) + np.log(2 * np.pi * variances).sum()
    if n_others := len(origin) - len(axes):
        outside = _squared_distances(block, origin, spreads) - np.vecdot(scores, scores)
        terms += np.maximum(outside, 0) / noise + n_others * np.log(2 * np.pi * noise)
    return np.asarray(-terms / 2 - np.log(spreads).sum())


def _squared_distances(block: Block, origin: Array, spreads: Array) -> Array:
    rows, weights = block.rows, spreads**-2
    if sp.issparse(rows):
        excess = with_values(rows, rows.data * (rows.data - 2 * origin[rows.indices]))
        return np.asarray(excess @ weights + origin**2 @ weights)
    places = tiles(len(rows), tile_rows(8 * len(origin)))
    return np.concatenate([np.square(rows[place] - origin) @ weights for place in places])


def weighted_sum(function: Callable[[Block], Array], block: Block) -> Array:
    """Return the rows' total weight, and their weighted sum of a function."""
    return np.array([block.counts.sum(), block.counts @ function(block)])

"""Squared distances from rows to centres: by a matrix product, and directly where that cancels."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._kernels.products import Factors
from mvca_dask._kernels.sparse_products import SparseFactors
from mvca_dask._kernels.tiles import squared_lengths, tile_rows, tiles

# Below this share of its terms, a difference has kept too few digits.
DOUBT = 2.0**-16


def distance_tiles(rows: Rows, centres: Array) -> Iterator[tuple[slice, Array]]:
    """Yield a tile's place and its (k, t) squared distances, in float64."""
    k, n_columns = centres.shape
    if sp.issparse(rows):
        sparse_factors, centre_squares = SparseFactors(-2 * centres.T), squared_lengths(centres)
        for place in tiles(rows.shape[0], tile_rows(16 * k, 64)):
            tile = view_rows(rows, place)
            scale = squared_lengths(tile) + centre_squares[:, None]
            distances = scale + sparse_factors.times(tile).T
            distances[distances < 1e-14 * scale] = 0
            yield place, distances
        return
    shift = centres.mean(axis=0)
    factors = Factors(-2 * (centres - shift), np.dtype(np.float64))
    centre_squares = squared_lengths(centres - shift)
    for place in tiles(len(rows), tile_rows(8 * (n_columns + 3 * k), 32)):
        tile = rows[place] - shift
        scale = squared_lengths(tile) + centre_squares[:, None]
        distances = factors.times(tile, np.empty(scale.shape))
        distances += scale
        scale *= DOUBT
        doubtful = distances < scale
        for centre in np.flatnonzero(doubtful.any(axis=1)):
            near = doubtful[centre]
            distances[centre, near] = squared_lengths(rows[place][near] - centres[centre])
        yield place, distances


def squared_distances(rows: Rows, centres: Array) -> Array:
    """Return (n, k) in float64."""
    distances = np.empty((rows.shape[0], len(centres)))
    for place, tile in distance_tiles(rows, centres):
        distances[place] = tile.T
    return distances


def two_nearest(rows: Rows, centres: Array) -> tuple[Array, Array, Array]:
    """Return each row's nearest centre, its squared distance, and that of the next nearest."""
    labels = np.empty(rows.shape[0], np.int32)
    first, second = np.empty((2, rows.shape[0]))
    for place, distances in distance_tiles(rows, centres):
        labels[place] = nearest = distances.argmin(axis=0)
        first[place] = distances.min(axis=0)
        distances[nearest, np.arange(len(nearest))] = np.inf
        second[place] = distances.min(axis=0)
    return labels, first, second

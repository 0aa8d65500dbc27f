"""The rows nearest to each centre, and each row's distance from its own."""

import numpy as np

from mvca_dask._core.block import Array, Block, view_rows
from mvca_dask._kernels.tiles import tile_rows, tiles
from mvca_dask._methods.cluster.distances import squared_distances
from mvca_dask._methods.cluster.kmeans import nearest_labels
from mvca_dask._methods.cluster.packed import Centres
from mvca_dask._methods.cluster.sums import own_distances

#: Squared distances and the rows' indices, each (k, n), nearest first.
Nearest = tuple[Array, Array]


def nearest_rows(centres: Centres, count: int, block: Block) -> Nearest:
    found = np.empty((len(centres), 0)), np.empty((len(centres), 0), np.int64)
    counts = block.counts
    for place in tiles(len(block), tile_rows(8 * len(centres), count)):
        distances = squared_distances(view_rows(block.rows, place), centres).T
        distances[:, counts[place] == 0] = np.inf
        index = np.arange(place.start, place.stop) + block.start
        if found[0].shape[1] == count:
            # Most rows beat none of those so far.
            contenders = (distances < found[0][:, -1:]).any(axis=0)
            distances, index = distances[:, contenders], index[contenders]
        found = merged(count, found, (distances, np.broadcast_to(index, distances.shape)))
    return found


def merged(count: int, first: Nearest, second: Nearest) -> Nearest:
    """The earlier of two rows that are as near comes first."""
    distances, rows = (np.hstack(pair) for pair in zip(first, second, strict=True))
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(rows, order, 1)


def labels_and_distances(centres: Centres, block: Block) -> Array:
    """Return (n, 2). A row that has no angle has no distance."""
    labels = nearest_labels(centres, block)
    costs = own_distances(block, labels, centres.packed_for(block.rows, np.int16))
    return np.column_stack([labels, np.where(block.counts > 0, np.sqrt(costs), np.nan)])

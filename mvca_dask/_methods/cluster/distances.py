"""Squared distances from rows to centres: by a matrix product, and directly where that cancels."""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.layouts import KernelRows, for_kernel
from mvca_dask._kernels.simd import if_less, store
from mvca_dask._methods.cluster.packed import SIMD_WIDTH, Centres, Packed, as_centres
from mvca_dask._methods.cluster.tiler import Tiler, fill_distances, load, make_tiler


def squared_distances(rows: Rows, centres: Array | Centres, precision: Any = np.float64) -> Array:
    """Return (n, k) in Fortran order, in the rows' type or else in `precision`."""
    return _search(rows, as_centres(centres), 0, precision, None)[1].T


def nearest(
    rows: Rows,
    centres: Array | Centres,
    count: int,
    precision: Any = np.float64,
    index: Array | None = None,
) -> tuple[Array, Array]:
    """Return the nearest centres of the rows at `index` and their squared distances, (count, n).

    Where the centres run out, the distances are infinite.
    """
    return _search(rows, as_centres(centres), count, precision, index)


def two_nearest(rows: Rows, centres: Array | Centres) -> tuple[Array, Array, Array]:
    """Return each row's nearest centre, its squared distance, and that of the next nearest."""
    labels, (first, second) = nearest(rows, centres, 2)
    return labels[0], first, second


def _search(
    rows: Rows, centres: Centres, count: int, precision: Any, index: Array | None
) -> tuple[Array, Array]:
    # 16-bit products are asked for only where a rough distance will do.
    projected = centres.projected_for(rows) if precision == np.int16 else None
    packed = projected or centres.packed_for(rows, precision)
    tiler, dtype = make_tiler(packed), packed.squares.dtype
    index = np.arange(rows.shape[0]) if index is None else index
    labels = np.empty((count, len(index)), np.int32)
    distances = np.empty((count or len(centres), len(index)), dtype)
    ranked = np.empty((2 * count, len(tiler.tile)), dtype)
    _search_tiles(for_kernel(rows), index, packed, tiler, ranked, labels, distances)
    return labels, distances


@kernel
def _search_tiles(
    rows: KernelRows,
    index: Array,
    packed: Packed,
    tiler: Tiler,
    ranked: Array,
    labels: Array,
    distances: Array,
) -> None:
    """Keep as many of the least distances as there are rows of labels, or if none, keep all."""
    count, size = len(labels), len(tiler.tile)
    for first in range(0, len(index), size):
        fill_distances(rows, index, first, packed, tiler)
        for start in range(0, size if count else 0, SIMD_WIDTH):
            zeros = if_less(0, 1, 0, load(tiler.squares, 0, start))
            for rank in range(count):
                store(ranked, rank, start, zeros + np.inf)
                store(ranked, count + rank, start, zeros)
            for centre in range(len(packed.centres)):
                # An insertion sort: each rank keeps the nearer, and hands the other on.
                distance, label = load(tiler.products, centre, start), zeros + centre
                for rank in range(count):
                    held, owner = load(ranked, rank, start), load(ranked, count + rank, start)
                    store(ranked, rank, start, if_less(distance, held, distance, held))
                    store(ranked, count + rank, start, if_less(distance, held, label, owner))
                    label = if_less(distance, held, owner, label)
                    distance = if_less(distance, held, held, distance)
        found = ranked if count else tiler.products
        for rank in range(len(distances)):
            for place in range(min(size, len(index) - first)):
                distances[rank, np.uint64(first + place)] = found[rank, place]
        for rank in range(count):
            for place in range(min(size, len(index) - first)):
                labels[rank, np.uint64(first + place)] = ranked[count + rank, place]

"""Fuzzy c-means's sums over a block, in one kernel.

With r = nearest/d and S = Σr^(1/(m−1)), a membership is u = r^(1/(m−1))/S. So uᵐ = u·r·S^(1−m),
and a row's cost Σuᵐd is nearest·S^(1−m): one power for each entry is enough.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.gemm import SQUARE, multiply, padded
from mvca_dask._kernels.layouts import Csr, KernelRows, by_layout, for_kernel, read_only
from mvca_dask._kernels.simd import if_less, loader, power, prefetch, store
from mvca_dask._methods.cluster.packed import SIMD_WIDTH, Packed
from mvca_dask._methods.cluster.tiler import AHEAD, Tiler, fill_distances, load, make_tiler, zeros

# So many dense rows are summed in their own precision before they are added to the float64 sums.
ROWS_AT_ONCE = 1024
# What is kept for each row of a tile.
COST, COUNT, SHARPNESS = range(3)

load_square = loader(SQUARE)


class Sums(NamedTuple):
    #: (k,) Σw·uᵐ
    weights: Array
    #: Σw·uᵐ(x − shift): (k, d), or (d, k) for sparse rows.
    moments: Array
    #: The same over the last few dense rows, the weights (k, t) still unsummed.
    some_weights: Array
    some_moments: Array
    #: (1, k) w·uᵐ of one sparse row.
    of_row: Array


def fuzzy_sums(block: Block, packed: Packed, m: float, costs: Array) -> dict[str, Any]:
    """Return Σw·uᵐ, Σw·uᵐ(x − c) and Σw·u², and fill `costs` with each row's own."""
    tiler, centres = make_tiler(packed), packed.centres
    dtype, (k, n_columns), size = tiler.tile.dtype, centres.shape, len(tiler.tile)
    sparse = sp.issparse(block.rows)
    sums = Sums(
        np.zeros(k),
        zeros((n_columns, padded(k)) if sparse else (k, n_columns), np.float64),
        zeros((k, size), dtype),
        zeros((0 if sparse else k, tiler.tile.shape[1]), dtype),
        np.zeros((1, padded(k))),
    )
    sharpness = _add_block(
        for_kernel(block.rows), np.arange(len(block)), read_only(block.counts), packed, tiler, m,
        zeros((3, size), dtype), costs, sums,
    )  # fmt: skip
    offsets = centres if sparse else centres - packed.shift
    offsets = offsets * -sums.weights[:, None]
    offsets += sums.moments[:, :k].T if sparse else sums.moments
    return {"weights": sums.weights, "offsets": offsets, "sharpness": sharpness}


@inlined
def _weigh(distances: Array, k: int, m: float, by_row: Array) -> None:
    """Turn the distances into w·uᵐ, and find each row's cost and Σu²."""
    for start in range(0, distances.shape[1], SIMD_WIDTH):
        nearest = load(distances, 0, start)
        for centre in range(1, k):
            distance = load(distances, centre, start)
            nearest = if_less(distance, nearest, distance, nearest)
        total = squares = if_less(0, 1, 0, nearest)
        nearest = if_less(0, nearest, nearest, 0)
        for centre in range(k):
            distance = load(distances, centre, start)
            # Centres that lie on the row share it equally.
            ratio = if_less(0, distance, nearest / distance, 1)
            share = ratio if m == 2 else power(ratio, 1 / (m - 1))
            total += share
            squares += share * share
            store(distances, centre, start, ratio * share)
        damping = power(total, 1 - m)
        store(by_row, COST, start, nearest * damping)
        store(by_row, SHARPNESS, start, squares / (total * total))
        factor = load(by_row, COUNT, start) * damping / total
        for centre in range(k):
            store(distances, centre, start, load(distances, centre, start) * factor)


def _add_dense(rows: Array, first: int, tiler: Tiler, sums: Sums) -> None:
    shares, size = tiler.products, len(tiler.tile)
    multiply(shares, tiler.tile, sums.some_moments, True)
    for centre in range(len(shares)):
        for start in range(0, size, SIMD_WIDTH):
            total = load(sums.some_weights, centre, start) + load(shares, centre, start)
            store(sums.some_weights, centre, start, total)
    if (first + size) % ROWS_AT_ONCE < size or first + size >= len(rows):
        for centre in range(len(shares)):
            for column in range(rows.shape[1]):
                sums.moments[centre, column] += sums.some_moments[centre, column]
                sums.some_moments[centre, column] = 0
            for place in range(size):
                sums.weights[centre] += sums.some_weights[centre, place]
                sums.some_weights[centre, place] = 0


def _add_sparse(rows: Csr, first: int, tiler: Tiler, sums: Sums) -> None:
    moments, last = sums.moments, np.uint64(len(rows.indices) - 1)
    for row in range(first, min(first + len(tiler.tile), len(rows.indptr) - 1)):
        for centre in range(len(sums.weights)):
            sums.of_row[0, centre] = tiler.products[centre, row - first]
            sums.weights[centre] += sums.of_row[0, centre]
        for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            column, ahead = rows.indices[entry], rows.indices[min(entry + AHEAD, last)]
            for centre in range(0, moments.shape[1], SQUARE):
                prefetch(moments, ahead, centre)
                share = rows.data[entry] * load_square(sums.of_row, 0, centre)
                store(moments, column, centre, load_square(moments, column, centre) + share)


_add_tile = by_layout(_add_dense, _add_sparse)


@kernel
def _add_block(
    rows: KernelRows,
    index: Array,
    counts: Array,
    packed: Packed,
    tiler: Tiler,
    m: float,
    by_row: Array,
    costs: Array,
    sums: Sums,
) -> float:
    size, sharpness = len(tiler.tile), 0.0
    for first in range(0, len(index), size):
        fill_distances(rows, index, first, packed, tiler)
        for place in range(size):
            row = np.uint64(first + place)
            by_row[COUNT, place] = counts[row] if first + place < len(index) else 0.0
        _weigh(tiler.products, len(packed.centres), m, by_row)
        for place in range(min(size, len(index) - first)):
            costs[np.uint64(first + place)] = by_row[COST, place]
            sharpness += counts[np.uint64(first + place)] * by_row[SHARPNESS, place]
        _add_tile(rows, first, tiler, sums)
    return sharpness

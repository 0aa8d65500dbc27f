"""Fuzzy c-means's sums over a dense block, in one kernel.

With r = nearest/d and S = Σr^(1/(m−1)), a membership is u = r^(1/(m−1))/S. So uᵐ = u·r·S^(1−m),
and a row's cost Σuᵐd is nearest·S^(1−m): one power for each entry is enough.
"""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.gemm import gemm
from mvca_dask._kernels.simd import if_less, power, store
from mvca_dask._methods.cluster.tiler import (
    SIMD_WIDTH,
    Tiler,
    direct_distance,
    load,
    make_tiler,
    multiply,
)

# The tiles that are summed in their own precision before they are added to the float64 sums.
TILES_AT_ONCE = 16


def fuzzy_sums(
    block: Block, centres: Array, m: float, precision: np.dtype[Any], costs: Array
) -> dict[str, Any]:
    """Return Σw·uᵐ, Σw·uᵐ(x − c) and Σw·u², and fill `costs` with each row's own."""
    tiler = make_tiler(centres, np.result_type(block.rows.dtype, precision))
    dtype, (k, size) = tiler.tile.dtype, tiler.products.shape
    # Below this share of its terms, a difference has kept too few digits.
    doubt = 2.0**-6 if dtype == np.float32 else 2.0**-16
    offsets, weights = np.zeros(centres.shape), np.zeros(k)
    sharpness = _add_block(
        tiler, block.rows, np.arange(len(block)), block.counts, centres, m, doubt,
        np.zeros((4, size), dtype), np.zeros(centres.shape, dtype),
        np.zeros((k, SIMD_WIDTH), dtype), costs, offsets, weights,
    )  # fmt: skip
    offsets -= weights[:, None] * (centres - tiler.shift)
    return {"weights": weights, "offsets": offsets, "sharpness": sharpness}


# What is kept for each row of a tile.
NEAREST, MARGIN, COUNT, SHARPNESS = range(4)


@inlined
def _distances(
    tiler: Tiler, rows: Array, first: int, centres: Array, doubt: float, by_row: Array
) -> None:
    """Turn the products into squared distances."""
    products = tiler.products
    for lane in range(0, products.shape[1], SIMD_WIDTH):
        squares = load(tiler.squares, 0, lane)
        nearest = margin = squares + np.inf
        for centre in range(len(products)):
            scale = squares + tiler.centre_squares[centre]
            distance = load(products, centre, lane) + scale
            store(products, centre, lane, distance)
            nearest = if_less(distance, nearest, distance, nearest)
            distance -= doubt * scale
            margin = if_less(distance, margin, distance, margin)
        store(by_row, NEAREST, lane, nearest)
        store(by_row, MARGIN, lane, margin)
    for place in range(min(products.shape[1], len(rows) - first)):
        if by_row[MARGIN, place] < 0:
            by_row[NEAREST, place] = np.inf
            for centre in range(len(products)):
                scale = tiler.squares[0, place] + tiler.centre_squares[centre]
                if products[centre, place] < doubt * scale:
                    products[centre, place] = direct_distance(rows, first + place, centres, centre)
                if products[centre, place] < by_row[NEAREST, place]:
                    by_row[NEAREST, place] = products[centre, place]


@inlined
def _weigh(distances: Array, m: float, by_row: Array, weights: Array) -> None:
    """Turn the distances into w·uᵐ, and each nearest distance into its row's cost."""
    for lane in range(0, distances.shape[1], SIMD_WIDTH):
        nearest = load(by_row, NEAREST, lane)
        nearest = if_less(0, nearest, nearest, 0)
        total = squares = nearest * 0
        for centre in range(len(distances)):
            distance = load(distances, centre, lane)
            # Centres that lie on the row share it equally.
            ratio = if_less(0, distance, nearest / distance, 1)
            share = ratio if m == 2 else power(ratio, 1 / (m - 1))
            total += share
            squares += share * share
            store(distances, centre, lane, ratio * share)
        damping = power(total, 1 - m)
        store(by_row, NEAREST, lane, nearest * damping)
        store(by_row, SHARPNESS, lane, squares / (total * total))
        factor = load(by_row, COUNT, lane) * damping / total
        for centre in range(len(distances)):
            weight = load(distances, centre, lane) * factor
            store(distances, centre, lane, weight)
            store(weights, centre, 0, load(weights, centre, 0) + weight)


@kernel
def _add_block(
    tiler: Tiler,
    rows: Array,
    index: Array,
    counts: Array,
    centres: Array,
    m: float,
    doubt: float,
    by_row: Array,
    some_offsets: Array,
    some_weights: Array,
    costs: Array,
    offsets: Array,
    weights: Array,
) -> float:
    size, sharpness = len(tiler.tile), 0.0
    for first in range(0, len(rows), size):
        multiply(tiler, rows, index, first)
        _distances(tiler, rows, first, centres, doubt, by_row)
        for place in range(size):
            by_row[COUNT, place] = counts[first + place] if first + place < len(rows) else 0.0
        _weigh(tiler.products, m, by_row, some_weights)
        for place in range(min(size, len(rows) - first)):
            costs[first + place] = by_row[NEAREST, place]
            sharpness += counts[first + place] * by_row[SHARPNESS, place]
        gemm(tiler.routine, tiler.products, False, tiler.tile, False, some_offsets, 1)
        if (first // size + 1) % TILES_AT_ONCE == 0 or first + size >= len(rows):
            for centre in range(len(centres)):
                for column in range(rows.shape[1]):
                    offsets[centre, column] += some_offsets[centre, column]
                    some_offsets[centre, column] = 0
                for lane in range(SIMD_WIDTH):
                    weights[centre] += some_weights[centre, lane]
                    some_weights[centre, lane] = 0
    return sharpness

"""Inside a kernel: gather a tile of dense rows, and multiply it by the centres."""

from typing import Any, NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined
from mvca_dask._kernels.gemm import gemm, routine
from mvca_dask._kernels.products import SMALL_PRODUCT, SMALL_RESULT, along_vectors
from mvca_dask._kernels.simd import loader, prefetch
from mvca_dask._kernels.tiles import aligned

SIMD_WIDTH = 16
FASTEST_CACHE = 2**15

load = loader(SIMD_WIDTH)


class Tiler(NamedTuple):
    """Rows and centres are both measured from `shift`, the centres' mean."""

    shift: Array
    centre_squares: Array
    #: −2·centres, (k, d), or their transpose if `flipped`.
    factors: Array
    flipped: bool
    routine: int
    #: What `multiply` fills: the rows (t, d), their squared lengths (1, t), and the products
    #: (k, t), in which neighbouring rows make lanes.
    tile: Array
    squares: Array
    products: Array


def make_tiler(centres: Array, dtype: np.dtype[Any]) -> Tiler:
    if np.abs(centres).max() > 1e15:
        dtype = np.dtype(np.float64)
    k, n_columns = centres.shape
    flipped = along_vectors(k, n_columns)
    size = min(SMALL_PRODUCT // centres.size, 256 if flipped else SMALL_RESULT // k)
    if size < SIMD_WIDTH:
        size = max(min(2**20 // (dtype.itemsize * (n_columns + k)), 256), SIMD_WIDTH)
    else:
        size = min(size, max(FASTEST_CACHE // (dtype.itemsize * n_columns), 2 * SIMD_WIDTH))
    size -= size % SIMD_WIDTH
    shift = centres.mean(axis=0).astype(dtype)
    moved = centres - shift
    factors = np.ascontiguousarray(-2 * (moved.T if flipped else moved), dtype)
    space = aligned((size * (n_columns + 1 + k),), dtype)
    space[:] = 0
    tile, rest = space[: size * n_columns], space[size * n_columns :].reshape(-1, size)
    centre_squares = np.vecdot(moved, moved).astype(dtype)
    return Tiler(
        shift, centre_squares, factors, flipped, routine(dtype),
        tile.reshape(size, -1), rest[:1], rest[1:],
    )  # fmt: skip


@inlined
def multiply(tiler: Tiler, rows: Array, index: Array, first: int) -> None:
    """Take the rows at `index[first:]`, as many as fit. Any places left keep their old rows."""
    tile, shift, last = tiler.tile, tiler.shift, len(index) - 1
    for place in range(min(len(tile), len(index) - first)):
        row, ahead = np.uint64(index[first + place]), index[min(first + place + 8, last)]
        for column in range(0, min(rows.shape[1], 256), 64 // rows.itemsize):
            prefetch(rows, ahead, column)
        total = shift.dtype.type(0)
        for column in range(rows.shape[1]):
            value = rows[row, column] - shift[column]
            tile[place, column] = value
            total += value * value
        tiler.squares[0, place] = total
    gemm(tiler.routine, tiler.factors, tiler.flipped, tile, True, tiler.products, 0)


@inlined
def direct_distance(rows: Array, row: Any, centres: Array, centre: int) -> float:
    total = 0.0
    for column in range(rows.shape[1]):
        difference = rows[row, column] - centres[centre, column]
        total += difference * difference
    return total

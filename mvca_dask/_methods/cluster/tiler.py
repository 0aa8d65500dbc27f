"""Inside a kernel: gather a tile of rows, and multiply it by the centres."""

import math
from typing import Any, NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined
from mvca_dask._kernels.gemm import STRIP_BYTES, multiply, padded, transpose
from mvca_dask._kernels.layouts import Csr, KernelRows, by_layout
from mvca_dask._kernels.simd import if_less, loader, prefetch, sqrt, store
from mvca_dask._kernels.tiles import aligned
from mvca_dask._methods.cluster.packed import (
    DOUBT,
    INT16_LENGTH,
    SIMD_WIDTH,
    Packed,
    direct_distance,
    round_row,
)

TILE_BYTES = 2**13
# Centres that take more than this come from main memory, so each is used for more rows at once.
LARGE_FACTORS = 2**22
# The factors of a sparse row's entries are asked for this many entries early.
AHEAD = np.uint64(24)

load = loader(SIMD_WIDTH)


class Tiler(NamedTuple):
    """Scratch for t rows. Widths are padded with zeros, and what is not needed is empty."""

    #: (t, d) dense rows less the shift, or (t, k) the products of sparse rows.
    tile: Array
    #: (d, t) the transpose of dense rows.
    columns: Array
    #: Instead, rounded rows: (t, d) int16, the same memory as (t, d/2) pairs, and their transpose.
    whole: Array
    pairs: Array
    pair_columns: Array
    #: (r + 1, t) projected rows, each above the length of what the axes leave of it.
    projected: Array
    #: (2, t) the rows' squared lengths, and the units of rounded ones.
    squares: Array
    #: (k, t), so that neighbouring rows are handled as one vector.
    products: Array


def make_tiler(packed: Packed) -> Tiler:
    dtype, (k, n_columns) = packed.squares.dtype, packed.centres.shape
    n_pairs = packed.pairs.shape[1]
    width = depth = 0 if n_pairs else padded(n_columns)
    if len(packed.lengths):
        k = width = packed.factors.shape[1]
        depth = 0
    row_bytes = dtype.itemsize * width + 4 * n_pairs
    size = TILE_BYTES // (row_bytes + dtype.itemsize * k)
    if k * row_bytes > LARGE_FACTORS and not (len(packed.lengths) or len(packed.axes)):
        size = min(2**17 // row_bytes, 2**22 // (dtype.itemsize * k))
    least = max(SIMD_WIDTH, STRIP_BYTES // 4)
    size = max(size - size % least, least)
    space = zeros((width + depth + 2 + k, size), dtype)
    rest, both = space[width + depth :], zeros((2, n_pairs, size), np.int32)
    pairs = both[0].reshape(size, n_pairs)
    return Tiler(
        space[:width].reshape(size, width), space[width : width + depth],
        pairs.view(np.int16), pairs, both[1], zeros((len(packed.axes), size), dtype),
        rest[:2], rest[2:],
    )  # fmt: skip


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    array = aligned(shape, dtype)
    array[:] = 0
    return array


def rounding_error(packed: Packed) -> float:
    """Bound the error of a distance found from a product, as a share of ‖x‖² + ‖c‖².

    Rounding to int16 moves each vector by at most √d/2 units.
    """
    root = math.sqrt(packed.centres.shape[1])
    error = 4 * (root + 2) * float(np.finfo(packed.squares.dtype).eps)
    return error + (1.02 * root / INT16_LENGTH if len(packed.pairs) else 0)


def _fill_dense(rows: Array, index: Array, first: int, packed: Packed, tiler: Tiler) -> None:
    tile, shift, squares, products = tiler.tile, packed.shift, tiler.squares, tiler.products
    for place in range(min(len(tile), len(index) - first)):
        row, ahead = np.uint64(index[first + place]), index[min(first + place + 8, len(index) - 1)]
        for column in range(0, min(rows.shape[1], 256), 64 // rows.itemsize):
            prefetch(rows, ahead, column)
        if len(packed.pairs):
            squares[0, place], squares[1, place] = round_row(rows, row, shift, tiler.whole, place)
        else:
            for column in range(rows.shape[1]):
                tile[place, column] = rows[row, column] - shift[column]
    if len(packed.pairs):
        transpose(tiler.pairs, tiler.pair_columns)
        multiply(packed.pairs, tiler.pair_columns, products, False)
        for centre in range(len(products)):
            for start in range(0, len(tile), SIMD_WIDTH):
                units = load(squares, 1, start) * packed.units[centre]
                store(products, centre, start, load(products, centre, start) * units)
        return
    transpose(tile, tiler.columns)
    for start in range(0, len(tile), SIMD_WIDTH):
        even = odd = load(tiler.columns, 0, start) * 0
        for column in range(0, len(tiler.columns), 2):
            one, other = load(tiler.columns, column, start), load(tiler.columns, column + 1, start)
            even, odd = even + one * one, odd + other * other
        store(squares, 0, start, even + odd)
    if not len(packed.axes):
        multiply(packed.factors, tiler.columns, products, False)
        return
    projected, last = tiler.projected, len(packed.axes) - 1
    multiply(packed.axes, tiler.columns, projected, False)
    # The subtraction below may lose this share of the square, and the length must not be too low.
    lost = 4 * (math.sqrt(len(shift)) + 2) * np.finfo(shift.dtype).eps
    for start in range(0, len(tile), SIMD_WIDTH):
        left = load(squares, 0, start) * (1 + lost)
        for axis in range(last):
            left -= load(projected, axis, start) * load(projected, axis, start)
        store(projected, last, start, sqrt(if_less(0, left, left, 0)))
    multiply(packed.factors, projected, products, False)


def _fill_sparse(rows: Csr, index: Array, first: int, packed: Packed, tiler: Tiler) -> None:
    tile, factors, last = tiler.tile, packed.factors, np.uint64(len(rows.indices) - 1)
    for place in range(min(len(tile), len(index) - first)):
        row = index[first + place]
        for centre in range(0, tile.shape[1], SIMD_WIDTH):
            total, square = load(factors, 0, 0) * 0, 0.0
            for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
                prefetch(factors, rows.indices[min(entry + AHEAD, last)], centre)
                value = rows.data[entry]
                total += value * load(factors, rows.indices[entry], centre)
                square += np.float64(value) * value
            store(tile, place, centre, total)
            tiler.squares[0, place] = square
    transpose(tile, tiler.products)


#: ``fill(rows, index, first, packed, tiler)`` takes the rows at `index[first:]`, as many as fit,
#: and finds their products and squares. Any places left keep their old rows.
fill = by_layout(_fill_dense, _fill_sparse)


@inlined
def fill_distances(
    rows: KernelRows, index: Array, first: int, packed: Packed, tiler: Tiler
) -> None:
    """Do as `fill`, but leave squared distances in place of the products."""
    fill(rows, index, first, packed, tiler)
    products, squares, k = tiler.products, tiler.squares, len(packed.centres)
    doubt = 2.0**-6 if products.itemsize == 4 or len(packed.pairs) else DOUBT
    doubt = 2.0**-13 if len(packed.axes) else doubt
    for start in range(0, products.shape[1], SIMD_WIDTH):
        own = load(squares, 0, start)
        margin = own + np.inf
        for centre in range(k):
            scale = own + packed.squares[centre]
            distance = scale - 2 * load(products, centre, start)
            store(products, centre, start, distance)
            distance -= doubt * scale
            margin = if_less(distance, margin, distance, margin)
        store(squares, 0, start, if_less(margin, 0, own, -1))
    # Only rows with a doubtful distance have kept their squares.
    for place in range(min(products.shape[1], len(index) - first)):
        if squares[0, place] >= 0:
            for centre in range(k):
                if products[centre, place] < doubt * (squares[0, place] + packed.squares[centre]):
                    products[centre, place] = direct_distance(
                        rows, index[first + place], packed.centres, packed.lengths, centre
                    )

"""Centres in the form that the kernels read, made once for all the blocks of a pass.

Inside a kernel: gather a tile of rows, and multiply it by the centres.

Squared distances from rows to centres: by a matrix product, and directly where that cancels.
"""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import (
    Csr,
    KernelRows,
    by_layout,
    for_kernel,
    inlined,
    kernel,
    read_only,
)
from mvca_dask._kernels.gemm import FAST_PAIRS, SQUARE, STRIP_BYTES, multiply, padded, transpose
from mvca_dask._kernels.simd import if_less, loader, prefetch, sqrt, store
from mvca_dask._kernels.tiles import aligned, tiles

SIMD_WIDTH = 16
# Outside this range, squares overflow or lose their digits in float32.
FLOAT32_SQUARES = 1e-24, 1e30
#: The length to which vectors are scaled before they are rounded to int16. No product overflows.
INT16_LENGTH = 32_000
# With fewer centres or columns than this, rounding the rows costs more than it saves.
FEWEST_FOR_INT16 = 48
# Below this share of its terms, a float64 difference has kept too few digits.
DOUBT = 2.0**-16
# A centre is far if its squared length is this many times the median.
FAR_SQUARE = 1e4
# Rows are projected on at most so many of the centres' principal axes, and only if those leave
# under this share of the centres' spread. On image patches, more axes took longer.
MOST_AXES, MOST_LEFT_OUT = 32, 0.1


class Packed(NamedTuple):
    #: (k, d) float64
    centres: Array
    #: Dense rows and their centres are both measured from here, amid the centres.
    shift: Array
    #: The centres less the shift, in the type of the products: (k, d), or (d, k) for sparse rows.
    factors: Array
    #: (k,) the squared lengths of the factors.
    squares: Array
    #: In place of the factors, if they are rounded: (k, d/2) pairs of int16, and (k,) their units.
    pairs: Array
    units: Array
    #: For sparse rows, (k, 4): ‖c‖², and the scale, whole part and rest of `_parts`.
    lengths: Array
    #: If rows are projected first: r orthonormal axes above a row of zeros, (r + 1, d). The factors
    #: are then (k, r + 1): each centre's coordinates, and the length of what the axes leave of it.
    axes: Array


class Centres:
    """(k, d) float64 centres, which threads share along with their packed forms."""

    def __init__(self, values: Array) -> None:
        self.values = read_only(np.asarray(values, np.float64))
        self._packed: dict[tuple[bool, np.dtype[Any], bool], Packed] = {}
        self._projected: dict[np.dtype[Any], Packed | None] = {}
        self._compared: dict[int, tuple[weakref.ref[Array], Array]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return Centres, (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    def since(self, before: Array, compare: Callable[[Array, Array], Array]) -> Array:
        """Return ``compare(before, values)``, found once for all the blocks that last saw those."""
        with self._lock:
            known = self._compared.get(id(before))
            if known is None or known[0]() is not before:
                known = weakref.ref(before), compare(before, self.values)
                self._compared[id(before)] = known
            return known[1]

    def packed_for(self, rows: Rows, precision: Any) -> Packed:
        """Return the form for products with these rows, in their type or else in `precision`.

        With int16, the factors are rounded to that where it pays.
        """
        sparse, dtype = sp.issparse(rows), np.result_type(rows.dtype, precision)
        pays = FAST_PAIRS and not sparse and min(self.values.shape) >= FEWEST_FOR_INT16
        key = sparse, dtype, pays and precision == np.int16
        with self._lock:
            if key not in self._packed:
                self._packed[key] = _pack(self.values, *key)
            return self._packed[key]

    def projected_for(self, rows: Rows) -> Packed | None:
        """Return a form whose products cost less, if the centres lie close to a few axes.

        With P the projection on those axes, x·c ≤ Px·Pc + ‖x − Px‖·‖c − Pc‖. So these products
        give a floor for every distance, and few centres are left to be measured.
        """
        if sp.issparse(rows):
            return None
        with self._lock:
            if rows.dtype not in self._projected:
                self._projected[rows.dtype] = _project(self.values, rows.dtype)
            return self._projected[rows.dtype]


def as_centres(centres: Array | Centres) -> Centres:
    return centres if isinstance(centres, Centres) else Centres(centres)


def _pack(centres: Array, sparse: bool, dtype: np.dtype[Any], rounded: bool) -> Packed:
    k, n_columns = centres.shape
    lengths = np.vecdot(centres, centres)
    if lengths.any() and not FLOAT32_SQUARES[0] < lengths.max() < FLOAT32_SQUARES[1]:
        dtype = np.dtype(np.float64)
    unused, no_pairs = np.empty(0, dtype), np.empty((0, 0), np.int32)
    none = np.empty((0, 0), dtype)
    if sparse:
        factors, parts = aligned((n_columns, padded(k, SIMD_WIDTH)), dtype), np.empty((k, 4))
        parts[:, 0] = lengths
        parts[:, 1] = np.ldexp(1.0, np.minimum(52 - np.frexp(lengths)[1], 1000))
        _pack_sparse(centres, factors, parts)
        squares = lengths.astype(dtype)
        return Packed(centres, unused, factors, squares, no_pairs, unused, parts, none)
    shift, no_parts = _middle(centres, lengths).astype(dtype), np.empty((0, 4))
    if not rounded:
        factors = np.subtract(centres, shift, out=np.empty(centres.shape, dtype))
        squares = np.vecdot(factors, factors)
        return Packed(centres, shift, factors, squares, no_pairs, unused, no_parts, none)
    whole = np.zeros((k, padded(n_columns, 2 * SQUARE)), np.int16)
    squares, units = np.empty((2, k), dtype)
    _round_centres(centres, shift, whole, squares, units)
    return Packed(centres, shift, none, squares, whole.view(np.int32), units, no_parts, none)


def _middle(centres: Array, lengths: Array) -> Array:
    """Return the centres' mean, less any so far away that the rest would be lost beside it."""
    usual = np.partition(lengths, (len(lengths) - 1) // 2)[(len(lengths) - 1) // 2]
    near = lengths <= FAR_SQUARE * usual
    return np.asarray((centres if near.all() else centres[near]).mean(axis=0))


def _project(centres: Array, dtype: np.dtype[Any]) -> Packed | None:
    k, n_columns = centres.shape
    # Two products with r axes must cost at most a fifth of the one with all the columns.
    n_axes = min(k * n_columns // (5 * (k + n_columns)), MOST_AXES)
    if n_axes < 16:
        return None
    plain = _pack(centres, False, dtype, False)
    offsets = plain.factors
    # One step of the power method, from evenly spaced centres. Any axes give valid floors.
    basis = np.linalg.qr(offsets[np.linspace(0, k - 1, n_axes).astype(int)].T)[0]
    scores = offsets @ basis
    if not np.vdot(scores, scores) > (1 - 2 * MOST_LEFT_OUT) * plain.squares.sum():
        return None
    basis = np.linalg.qr((offsets.T @ np.linalg.qr(scores)[0]).astype(np.float64))[0]
    factors = np.empty((k, n_axes + 1), offsets.dtype)
    for place in tiles(k, 256):
        some = centres[place] - plain.shift
        factors[place, :-1] = scores = some @ basis
        factors[place, -1] = np.linalg.norm(some - scores @ basis.T, axis=1)
    if not factors[:, -1] @ factors[:, -1] < MOST_LEFT_OUT * plain.squares.sum():
        return None
    axes = np.zeros((n_axes + 1, n_columns), offsets.dtype)
    axes[:-1] = basis.T
    return plain._replace(factors=factors, axes=axes)


@inlined
def round_row(rows: Array, row: Any, shift: Array, whole: Array, place: int) -> tuple[float, float]:
    """Round a row, less the shift, into `whole[place]`. Return its squared length and its unit."""
    square = shift.dtype.type(0)
    for column in range(len(shift)):
        square += (rows[row, column] - shift[column]) * (rows[row, column] - shift[column])
    unit = math.sqrt(max(square, np.finfo(shift.dtype).tiny)) / INT16_LENGTH
    scale = shift.dtype.type(1 / unit)
    for column in range(len(shift)):
        whole[place, column] = np.int32(np.rint((rows[row, column] - shift[column]) * scale))
    return square, unit


@kernel
def _round_centres(
    centres: Array, shift: Array, whole: Array, squares: Array, units: Array
) -> None:
    for centre in range(len(centres)):
        squares[centre], units[centre] = round_row(centres, centre, shift, whole, centre)


@inlined
def _parts(value: float, scale: float) -> tuple[float, float]:
    """Return a scaled square as a whole number if it is large, or else as a small rest.

    The whole numbers of a centre sum to under 2⁵³, so adding and subtracting them is exact.
    """
    scaled = value * value * scale
    return (np.floor(scaled), 0.0) if scaled > 2.0**26 else (0.0, scaled)


@kernel
def _pack_sparse(centres: Array, factors: Array, lengths: Array) -> None:
    for column in range(len(factors)):
        for centre in range(factors.shape[1]):
            factors[column, centre] = centres[centre, column] if centre < len(centres) else 0.0
    for centre in range(len(centres)):
        wholes = rests = 0.0
        for column in range(len(factors)):
            whole, rest = _parts(centres[centre, column], lengths[centre, 1])
            wholes, rests = wholes + whole, rests + rest
        lengths[centre, 2], lengths[centre, 3] = wholes, rests


def _dense_distance(rows: Array, row: int, centres: Array, lengths: Array, centre: int) -> float:
    total = 0.0
    for column in range(rows.shape[1]):
        difference = rows[row, column] - centres[centre, column]
        total += difference * difference
    return total


def _sparse_distance(rows: Csr, row: int, centres: Array, lengths: Array, centre: int) -> float:
    """Where the row stores nothing the centre's own squares count: ‖c‖² less those passed."""
    first, last = np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])
    stored = passed = 0.0
    for entry in range(first, last):
        value = centres[centre, np.uint64(rows.indices[entry])]
        stored += (rows.data[entry] - value) * (rows.data[entry] - value)
        passed += value * value
    total = stored + (lengths[centre, 0] - passed)
    if total >= DOUBT * lengths[centre, 0]:
        return float(total)
    scale, wholes, rests = lengths[centre, 1], lengths[centre, 2], lengths[centre, 3]
    for entry in range(first, last):
        whole, rest = _parts(centres[centre, np.uint64(rows.indices[entry])], scale)
        wholes, rests = wholes - whole, rests - rest
    rests = rests if rests > 1e-14 * lengths[centre, 3] else 0.0
    return float(stored + (wholes + rests) / scale)


#: ``direct_distance(rows, row, packed.centres, packed.lengths, centre)`` is the squared distance
#: in float64, by differences, so that a large offset does not cancel.
direct_distance = by_layout(_dense_distance, _sparse_distance)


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

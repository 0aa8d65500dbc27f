"""Squared distances from rows to centres, as ‖x‖² + ‖c‖² − 2x·c.

The centres are *packed* once a pass into the layout that the product x·c reads fastest. A kernel
then multiplies them by one tile of rows at a time. Where the formula would lose its digits to
cancellation, that distance is computed again as Σ(xⱼ − cⱼ)² in float64: the *direct* distance.
"""

import math
import threading
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels import simd
from mvca_dask._kernels.compiled import by_layout, inlined, kernel
from mvca_dask._kernels.tiles import Csr, KernelRows, aligned, for_kernel, padded, read_only, tiles
from mvca_dask._methods.linear import randomized_svd

#: The kernels handle this many rows as one vector.
SIMD_WIDTH = 16
# The size of a tile with its products, in bytes.
TILE_BYTES = 2**13
# Centres that take more bytes than this come from main memory, so their tiles get more rows.
LARGE_FACTORS = 2**22
#: Kernels over sparse rows prefetch what they will need this many entries later.
AHEAD = np.uint64(24)
# Outside this range, squares overflow or lose their digits in float32.
FLOAT32_SQUARES = 1e-24, 1e30
# The length to which vectors are scaled before they are rounded to int16. No product overflows.
INT16_LENGTH = 32_000
# With fewer centres or columns than this, rounding the rows costs more than it saves.
FEWEST_FOR_INT16 = 48
# A float64 difference below this share of its terms has kept too few digits.
CANCELLATION = 2.0**-16
# A centre is an outlier if its squared length is this many times the median.
OUTLIER_SQUARE = 1e4
# Rows are projected on at most so many of the centres' principal axes, and only if those leave
# under this share of the centres' variance. On image patches, more axes took longer, and
# labelling by 1,024 centres took under a third of the time that it does with no projection.
MOST_AXES, MOST_LEFT_OUT = 32, 0.1

load = simd.loader(SIMD_WIDTH)


class Packed(NamedTuple):
    """The centres in one of four layouts: dense, sparse, rounded to int16, or projected.

    A field that a layout does not use is empty, so that numba sees one type for them all.
    """

    #: (k, d) float64
    centres: Array
    #: (d,) a point amid the centres. It is subtracted from them and from dense rows.
    shift: Array
    #: The centres less the shift, in the type of the products: (k, d), or (d, k) for sparse rows.
    factors: Array
    #: (k,) the squared lengths of the centres less the shift.
    squares: Array
    #: Rounded, in place of the factors: (k, d/2) pairs of int16, and (k,) what 1 stands for.
    pairs: Array
    units: Array
    #: Sparse, (k, 4): ‖c‖², and the scale, whole part and rest of `_parts`.
    lengths: Array
    #: Projected: r orthonormal axes above a row of zeros, (r + 1, d). The factors are then
    #: (k, r + 1): each centre's coordinates, and its distance from the span of the axes.
    axes: Array


class Centres:
    """(k, d) float64 centres. Each packed layout is made on first use, and threads share it."""

    def __init__(self, values: Array) -> None:
        self.values = read_only(np.asarray(values, np.float64))
        self._packed = cache(partial(_pack, self.values))
        self._projected = cache(partial(_project, self.values))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return Centres, (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    def packed_for(self, rows: Rows, precision: Any) -> Packed:
        """Return the layout for products with such rows, in the wider of their type and this one.

        With a `precision` of int16, the centres are rounded to that if it would be faster.
        """
        sparse, dtype = sp.issparse(rows), np.result_type(rows.dtype, precision)
        pays = simd.FAST_PAIRS and not sparse and min(self.values.shape) >= FEWEST_FOR_INT16
        with self._lock:
            return self._packed(sparse, dtype, pays and precision == np.int16)

    def layouts_for(self, rows: Rows) -> Iterator[Packed]:
        """Yield the layouts that suit such rows. Each is slower and more exact than the last."""
        with self._lock:
            projected = None if sp.issparse(rows) else self._projected(rows.dtype)
        if projected:
            yield projected
        yield self.packed_for(rows, np.int16)
        yield self.packed_for(rows, np.float32)


def as_centres(centres: Array | Centres) -> Centres:
    return centres if isinstance(centres, Centres) else Centres(centres)


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    array = aligned(shape, dtype)
    array[:] = 0
    return array


def _pack(centres: Array, sparse: bool, dtype: np.dtype[Any], rounded: bool) -> Packed:
    k, n_columns = centres.shape
    lengths = np.vecdot(centres, centres)
    if lengths.any() and not FLOAT32_SQUARES[0] < lengths.max() < FLOAT32_SQUARES[1]:
        dtype = np.dtype(np.float64)
    vector, matrix = np.empty(0, dtype), np.empty((0, 0), dtype)
    no_pairs, no_lengths = np.empty((0, 0), np.int32), np.empty((0, 4))
    empty = Packed(centres, vector, matrix, vector, no_pairs, vector, no_lengths, matrix)
    if sparse:
        factors, parts = zeros((n_columns, padded(k, SIMD_WIDTH)), dtype), np.empty((k, 4))
        factors[:, :k], parts[:, 0] = centres.T, lengths
        # The power of two that brings ‖c‖² just under 2⁵².
        parts[:, 1] = np.ldexp(1.0, np.minimum(52 - np.frexp(lengths)[1], 1000))
        _sum_parts(centres, parts)
        return empty._replace(factors=factors, squares=lengths.astype(dtype), lengths=parts)
    # Outliers are left out of the mean, or the other centres would all be far from it.
    near = lengths <= OUTLIER_SQUARE * np.quantile(lengths, 0.5, method="lower")
    shift = (centres if near.all() else centres[near]).mean(axis=0).astype(dtype)
    if not rounded:
        factors = np.subtract(centres, shift, out=np.empty(centres.shape, dtype))
        return empty._replace(shift=shift, factors=factors, squares=np.vecdot(factors, factors))
    whole = np.zeros((k, 2 * padded(math.ceil(n_columns / 2))), np.int16)
    squares, units = np.empty((2, k), dtype)
    _round_centres(centres, shift, whole, squares, units)
    return empty._replace(shift=shift, squares=squares, pairs=whole.view(np.int32), units=units)


def _project(centres: Array, dtype: np.dtype[Any]) -> Packed | None:
    """Return the projected layout, or None unless the centres lie close to a few axes.

    With P the projection on those axes, x·c ≤ Px·Pc + ‖x − Px‖·‖c − Pc‖. So these products give a
    lower bound on every distance, and few centres need a direct distance.
    """
    k, n_columns = centres.shape
    # Two products with r axes must cost at most a fifth of the one with all the columns.
    n_axes = min(k * n_columns // (5 * (k + n_columns)), MOST_AXES)
    if n_axes < 16:
        return None
    plain = _pack(centres, False, dtype, False)
    offsets = plain.factors
    # Start from evenly spaced centres. One iteration will do, since any axes give valid bounds.
    scores = offsets @ np.linalg.qr(offsets[np.linspace(0, k - 1, n_axes).astype(int)].T)[0]
    if not np.vdot(scores, scores) > (1 - 2 * MOST_LEFT_OUT) * plain.squares.sum():
        return None
    basis = randomized_svd(offsets.dot, offsets.T.dot, np.ones(k), scores, n_iter=1)[1]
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
def _sum_parts(centres: Array, lengths: Array) -> None:
    for centre in range(len(centres)):
        wholes = rests = 0.0
        for column in range(centres.shape[1]):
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
    """Return Σ(xⱼ − cⱼ)² over the row's entries, plus ‖c‖² − Σcⱼ² for the other columns.

    If that subtraction cancels, it is done again in whole numbers, which is exact.
    """
    first, last = np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])
    stored = passed = 0.0
    for entry in range(first, last):
        value = centres[centre, np.uint64(rows.indices[entry])]
        stored += (rows.data[entry] - value) * (rows.data[entry] - value)
        passed += value * value
    total = stored + (lengths[centre, 0] - passed)
    if total >= CANCELLATION * lengths[centre, 0]:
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


class TileArrays(NamedTuple):
    """Scratch for a tile of t rows. Widths are padded with zeros, and unused fields are empty."""

    #: (t, d) dense rows less the shift, or (t, k) the products of sparse rows.
    tile: Array
    #: (d, t) the transpose of dense rows.
    columns: Array
    #: Instead, rounded rows: (t, d) int16, the same memory as (t, d/2) pairs, and their transpose.
    whole: Array
    pairs: Array
    pair_columns: Array
    #: (r + 1, t) projected rows, each above its distance from the span of the axes.
    projected: Array
    #: (2, t) the rows' squared lengths, and the units of rounded ones.
    squares: Array
    #: (k, t), so that neighbouring rows are handled as one vector.
    products: Array


def tile_arrays(packed: Packed) -> TileArrays:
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
    least = max(SIMD_WIDTH, simd.STRIP_BYTES // 4)
    size = max(size - size % least, least)
    pairs = zeros((size, n_pairs), np.int32)
    return TileArrays(
        tile=zeros((size, width), dtype),
        columns=zeros((depth, size), dtype),
        whole=pairs.view(np.int16),
        pairs=pairs,
        pair_columns=zeros((n_pairs, size), np.int32),
        projected=zeros((len(packed.axes), size), dtype),
        squares=zeros((2, size), dtype),
        products=zeros((k, size), dtype),
    )


def rounding_error(packed: Packed) -> float:
    """Bound the error of a distance found from a product, as a share of ‖x‖² + ‖c‖².

    Rounding to int16 moves each vector by at most √d/2 units.
    """
    root = math.sqrt(packed.centres.shape[1])
    error = 4 * (root + 2) * float(np.finfo(packed.squares.dtype).eps)
    return error + (1.02 * root / INT16_LENGTH if len(packed.pairs) else 0)


def _fill_dense(rows: Array, index: Array, first: int, packed: Packed, work: TileArrays) -> None:
    tile, shift, squares, products = work.tile, packed.shift, work.squares, work.products
    for place in range(min(len(tile), len(index) - first)):
        row, ahead = np.uint64(index[first + place]), index[min(first + place + 8, len(index) - 1)]
        for column in range(0, min(rows.shape[1], 256), 64 // rows.itemsize):
            simd.prefetch(rows, ahead, column)
        if len(packed.pairs):
            squares[0, place], squares[1, place] = round_row(rows, row, shift, work.whole, place)
        else:
            for column in range(rows.shape[1]):
                tile[place, column] = rows[row, column] - shift[column]
    if len(packed.pairs):
        simd.transpose(work.pairs, work.pair_columns)
        simd.multiply(packed.pairs, work.pair_columns, products, False)
        for centre in range(len(products)):
            for start in range(0, len(tile), SIMD_WIDTH):
                units = load(squares, 1, start) * packed.units[centre]
                simd.store(products, centre, start, load(products, centre, start) * units)
        return
    simd.transpose(tile, work.columns)
    for start in range(0, len(tile), SIMD_WIDTH):
        even = odd = load(work.columns, 0, start) * 0
        for column in range(0, len(work.columns), 2):
            one, other = load(work.columns, column, start), load(work.columns, column + 1, start)
            even, odd = even + one * one, odd + other * other
        simd.store(squares, 0, start, even + odd)
    if not len(packed.axes):
        simd.multiply(packed.factors, work.columns, products, False)
        return
    projected, last = work.projected, len(packed.axes) - 1
    simd.multiply(packed.axes, work.columns, projected, False)
    # The subtraction below may lose this share of the square, and the length must not be too low.
    lost = 4 * (math.sqrt(len(shift)) + 2) * np.finfo(shift.dtype).eps
    for start in range(0, len(tile), SIMD_WIDTH):
        left = load(squares, 0, start) * (1 + lost)
        for axis in range(last):
            left -= load(projected, axis, start) * load(projected, axis, start)
        simd.store(projected, last, start, simd.sqrt(simd.if_less(0, left, left, 0)))
    simd.multiply(packed.factors, projected, products, False)


def _fill_sparse(rows: Csr, index: Array, first: int, packed: Packed, work: TileArrays) -> None:
    tile, factors, last = work.tile, packed.factors, np.uint64(len(rows.indices) - 1)
    for place in range(min(len(tile), len(index) - first)):
        row = index[first + place]
        for centre in range(0, tile.shape[1], SIMD_WIDTH):
            total, square = load(factors, 0, 0) * 0, 0.0
            for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
                simd.prefetch(factors, rows.indices[min(entry + AHEAD, last)], centre)
                value = rows.data[entry]
                total += value * load(factors, rows.indices[entry], centre)
                square += np.float64(value) * value
            simd.store(tile, place, centre, total)
            work.squares[0, place] = square
    simd.transpose(tile, work.products)


#: ``fill(rows, index, first, packed, work)`` takes the rows at `index[first:]`, as many as fit,
#: and finds their products and squares. Any places left keep their old rows.
fill = by_layout(_fill_dense, _fill_sparse)


@inlined
def fill_distances(
    rows: KernelRows, index: Array, first: int, packed: Packed, work: TileArrays
) -> None:
    """Do as `fill`, but leave squared distances in place of the products."""
    fill(rows, index, first, packed, work)
    products, squares, k = work.products, work.squares, len(packed.centres)
    # A distance below this share of ‖x‖² + ‖c‖² is replaced by the direct one.
    threshold = 2.0**-6 if products.itemsize == 4 or len(packed.pairs) else CANCELLATION
    threshold = 2.0**-13 if len(packed.axes) else threshold
    for start in range(0, products.shape[1], SIMD_WIDTH):
        own = load(squares, 0, start)
        margin = own + np.inf
        for centre in range(k):
            scale = own + packed.squares[centre]
            distance = scale - 2 * load(products, centre, start)
            simd.store(products, centre, start, distance)
            distance -= threshold * scale
            margin = simd.if_less(distance, margin, distance, margin)
        simd.store(squares, 0, start, simd.if_less(margin, 0, own, -1))
    # A square of −1 now marks the rows that have no such distance.
    for place in range(min(products.shape[1], len(index) - first)):
        if squares[0, place] >= 0:
            for centre in range(k):
                terms, row = squares[0, place] + packed.squares[centre], index[first + place]
                if products[centre, place] < threshold * terms:
                    exact = direct_distance(rows, row, packed.centres, packed.lengths, centre)
                    products[centre, place] = exact


def squared_distances(rows: Rows, centres: Array | Centres, precision: Any = np.float64) -> Array:
    """Return (n, k) in Fortran order, in the wider of the rows' type and `precision`."""
    return nearest(rows, centres, 0, precision)[1].T


def two_nearest(rows: Rows, centres: Array | Centres) -> tuple[Array, Array, Array]:
    """Return each row's nearest centre, its squared distance, and that of the next nearest."""
    labels, (first, second) = nearest(rows, centres, 2)
    return labels[0], first, second


def nearest(
    rows: Rows,
    centres: Array | Centres,
    count: int,
    precision: Any = np.float64,
    index: Array | None = None,
) -> tuple[Array, Array]:
    """Return the nearest centres of the rows at `index` and their squared distances, (count, n).

    Where the centres run out, the distances are infinite. A count of 0 gives those to all the
    centres, (k, n). A `precision` of int16 says that rough distances will do.
    """
    centres = as_centres(centres)
    rough = precision == np.int16
    packed = next(centres.layouts_for(rows)) if rough else centres.packed_for(rows, precision)
    work, dtype = tile_arrays(packed), packed.squares.dtype
    index = np.arange(rows.shape[0]) if index is None else index
    labels = np.empty((count, len(index)), np.int32)
    distances = np.empty((count or len(centres), len(index)), dtype)
    ranked = np.empty((2 * count, len(work.tile)), dtype)
    _search_tiles(for_kernel(rows), index, packed, work, ranked, labels, distances)
    return labels, distances


@kernel
def _search_tiles(
    rows: KernelRows,
    index: Array,
    packed: Packed,
    work: TileArrays,
    ranked: Array,
    labels: Array,
    distances: Array,
) -> None:
    count, size = len(labels), len(work.tile)
    for first in range(0, len(index), size):
        fill_distances(rows, index, first, packed, work)
        for start in range(0, size if count else 0, SIMD_WIDTH):
            zero = simd.if_less(0, 1, 0, load(work.squares, 0, start))
            for rank in range(count):
                simd.store(ranked, rank, start, zero + np.inf)
                simd.store(ranked, count + rank, start, zero)
            for centre in range(len(packed.centres)):
                # An insertion sort: each rank keeps the nearer, and hands the other on.
                distance, label = load(work.products, centre, start), zero + centre
                for rank in range(count):
                    held, owner = load(ranked, rank, start), load(ranked, count + rank, start)
                    simd.store(ranked, rank, start, simd.if_less(distance, held, distance, held))
                    simd.store(
                        ranked, count + rank, start, simd.if_less(distance, held, label, owner)
                    )
                    label = simd.if_less(distance, held, owner, label)
                    distance = simd.if_less(distance, held, held, distance)
        found = ranked if count else work.products
        for rank in range(len(distances)):
            for place in range(min(size, len(index) - first)):
                distances[rank, np.uint64(first + place)] = found[rank, place]
                if count:
                    labels[rank, np.uint64(first + place)] = ranked[count + rank, place]

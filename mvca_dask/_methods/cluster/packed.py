"""Centres in the form that the kernels read, made once for all the blocks of a pass."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.gemm import FAST_PAIRS, SQUARE, padded
from mvca_dask._kernels.layouts import Csr, by_layout, read_only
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

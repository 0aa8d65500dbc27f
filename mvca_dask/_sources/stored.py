"""The N-dimensional arrays that readers give, which are read a box at a time.

Packed values and missing markers, as the CF conventions and NIfTI define them.

A dense stored array of any number of axes, seen as rows and columns.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import EVERY, Source

#: One slice for each axis, with a start and a stop inside the array and no step.
Box: TypeAlias = tuple[slice, ...]


class Stored(ABC):
    """An array in a file or a store. It pickles as a reference, and holds nothing open."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: The shape of what is decoded as one, or None where any value can be read alone.
    chunks: tuple[int, ...] | None = None

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Return a box of values. Even an empty box fails if the data cannot be seen."""

    def absent_chunks(self) -> Iterator[str] | None:
        """Return the names of the chunks that are not stored, if the format has such chunks."""
        return None

    def be_strict(self) -> None:  # noqa: B027
        """Refuse absent chunks, now and at every read, if the format has such chunks."""

    def refuse_unfinished(  # noqa: B027
        self, columns: tuple[int, ...] | None, missing: Sequence[Any] = ()
    ) -> None:
        """Refuse, as they are read, absent chunks that cannot be empty background.

        `columns` are the axes along a row, or None if there can be no background. `missing` are
        the values that are read as NaN.
        """

    @property
    def chunk_bytes(self) -> int:
        return 0 if self.chunks is None else math.prod(self.chunks) * self.dtype.itemsize


class Unreadable(Stored):
    """A member that could not be opened, which bars only those who need it."""

    def __init__(self, name: str, error: object, shape: tuple[int, ...] = ()) -> None:
        #: The shape is empty where even that is not known.
        self.shape, self.dtype = shape, np.dtype(np.float64)
        self.name, self.reason = name, str(error).rstrip(".")

    def with_shape(self, shape: tuple[int, ...]) -> "Unreadable":
        return Unreadable(self.name, self.reason, shape)

    def read(self, box: Box) -> Array:
        raise InputError(f"Cannot read {self.name}: {self.reason}.")


class Sequential(Stored):
    """An array that one task reads from top to bottom, in pieces that need not end with a chunk.

    It keeps the chunk in which a piece ends, so that the next piece does not decode it again.
    """

    def __init__(self, array: Stored) -> None:
        self._array = array
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        #: The box that is kept, and its values.
        self._kept: tuple[Box, Array] | None = None

    @classmethod
    def of(cls, array: Stored) -> Stored:
        """Wrap an array if a chunk spans all its other axes. Otherwise it would keep many."""
        chunks = array.chunks
        if not chunks or any(n < size for n, size in zip(chunks[1:], array.shape[1:], strict=True)):
            return array
        return cls(array)

    def read(self, box: Box) -> Array:
        assert self.chunks is not None
        start, stop, step, others = box[0].start, box[0].stop, self.chunks[0], box[1:]
        pieces = []
        if self._kept is not None and start < stop:
            (rows, *columns), values = self._kept
            if tuple(columns) == others and rows.start <= start < rows.stop:
                pieces.append(values[start - rows.start : stop - rows.start].copy())
                start = min(stop, rows.stop)
            del values
        if pieces and start == stop:
            return pieces[0]
        self._kept = None
        last_chunk = stop if stop == self.shape[0] or start == stop else stop - stop % step
        if start < last_chunk or start == stop:
            pieces.append(self._array.read((slice(start, last_chunk), *others)))
        if last_chunk < stop:
            kept = (slice(last_chunk, min(last_chunk + step, self.shape[0])), *others)
            self._kept = kept, self._array.read(kept)
            pieces.append(self._kept[1][max(start - last_chunk, 0) : stop - last_chunk])
        # A view would keep the whole chunk alive, in a cache that counts only the view.
        return pieces[0] if len(pieces) == 1 and self._kept is None else np.concatenate(pieces)


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def read_box(array: Stored | Array, box: Box) -> Array:
    return array.read(box) if isinstance(array, Stored) else array[box]


def read_all(array: Stored | Array) -> Array:
    return read_box(array, whole_box(array.shape))


def bounds_of(index: slice, size: int) -> tuple[int, int]:
    """Return the start and stop of a slice, clipped as NumPy clips them."""
    start, stop, _ = index.indices(size)
    return start, max(start, stop)


def boxes_of_range(start: int, stop: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """Yield, in order, the fewest boxes that cover a range of C-order positions."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        slabs = 0 if offset else (stop - start) // inner
        if slabs:
            yield (slice(index, index + slabs), *whole_box(shape[1:]))
            start += slabs * inner
        else:
            end = min(inner, stop - index * inner)
            for rest in boxes_of_range(offset, end, shape[1:]):
                yield (slice(index, index + 1), *rest)
            start += end - offset


def boxes_in_chunks(box: Box, chunks: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Yield the index of each chunk that a box touches, and the part of the box inside it."""
    spans = [range(s.start // n, -(-s.stop // n)) for s, n in zip(box, chunks, strict=True)]
    for index in itertools.product(*spans):
        sides = zip(box, index, chunks, strict=True)
        yield index, tuple(slice(max(s.start, i * n), min(s.stop, i * n + n)) for s, i, n in sides)


def chunk_boxes(shape: tuple[int, ...], chunks: Sequence[int]) -> Iterator[Box]:
    """Yield the box of each chunk, in C order."""
    return (box for _, box in boxes_in_chunks(whole_box(shape), chunks))


def contiguous_chunks(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    """Return the largest chunk shape that is one C-order range of at most `length` places."""
    chunks = []
    for size in reversed(shape):
        chunks.append(max(1, min(size, length)))
        length //= max(1, size)
    return tuple(reversed(chunks))


def sound(matrix: Any) -> Any:
    """Return a sparse or dense matrix, once SciPy's loops can trust its indices."""
    if hasattr(matrix, "check_format"):
        copy.copy(matrix).check_format(full_check=True)  # On a copy, since it also tidies.
    return matrix


#: The attributes that unpacking uses up.
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
#: Set by the netCDF reader, whose library masks more than xarray does: the least and greatest
#: valid value, of which either may be None.
VALID = "mvca_dask:valid"


class Unpacked(Stored):
    """A stored array, decoded by xarray, with NaN also at markers and outside a valid range."""

    def __init__(
        self,
        packed: Stored,
        dtype: Any,
        encoding: Mapping[str, Any],
        markers: Sequence[Any] = (),
        valid: Sequence[Any] = (None, None),
    ) -> None:
        self.packed = packed
        self.shape, self.chunks, self.dtype = packed.shape, packed.chunks, np.dtype(dtype)
        self.encoding, self.markers, self.valid = dict(encoding), markers, valid

    def read(self, box: Box) -> Array:
        values = packed = self.packed.read(box)
        if self.encoding:
            import xarray as xr  # Not at the top: it takes a worker a second to import.

            dims = [f"dim_{axis}" for axis in range(packed.ndim)]
            decoded = xr.decode_cf(xr.Dataset({"packed": (dims, packed, self.encoding)}))
            values = decoded["packed"].to_numpy()
        values = values.astype(self.dtype, copy=False)
        missing = [packed == marker for marker in self.markers]
        view = f"{'u' if '_Unsigned' in self.encoding else packed.dtype.kind}{packed.itemsize}"
        for beyond, bound in zip((np.less, np.greater), self.valid, strict=True):
            missing += [] if bound is None else [beyond(packed.view(view), bound.view(view))]
        for places in missing:
            values = np.where(places, np.nan, values) if places.any() else values
        return values

    def absent_chunks(self) -> Iterator[str] | None:
        return self.packed.absent_chunks()

    def be_strict(self) -> None:
        self.packed.be_strict()

    def refuse_unfinished(
        self, columns: tuple[int, ...] | None, missing: Sequence[Any] = ()
    ) -> None:
        self.packed.refuse_unfinished(columns, self.markers)

    @property
    def chunk_bytes(self) -> int:
        return self.packed.chunk_bytes


def unpack(array: Any, attributes: Mapping[str, Any]) -> Any:
    """Apply an array's CF attributes. Any that is no number is passed over, as netCDF4 does."""
    if array.dtype.kind not in "iuf":
        return array
    scale, offset, *marked = (numbers_in(attributes.get(name)) for name in PACKING_ATTRIBUTES[:4])
    if len(set(scale)) > 1 or len(set(offset)) > 1:
        raise ValueError("its scale_factor or add_offset holds several numbers, where CF has one")
    with np.errstate(over="ignore"):
        # A float32 array's marker is often written down in double precision.
        cast = array.dtype.type if array.dtype.kind == "f" else np.generic.item
        markers = list(dict.fromkeys(cast(m) for part in marked for m in part if not np.isnan(m)))
    # CF: the unpacked type is that of the scale and offset.
    single = np.result_type(array.dtype, *scale[:1], *offset[:1]) == np.float32
    real = np.float32 if single else np.float64
    encoding: dict[str, Any] = {}
    if scale.size or offset.size:
        encoding = {"scale_factor": real((*scale, 1)[0]), "add_offset": real((*offset, 0)[0])}
    if array.dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true":
        encoding["_Unsigned"] = "true"
        # A marker may be written down with or without its sign.
        span = 2 ** (8 * array.dtype.itemsize)
        markers = [marker - span * (marker >= span // 2) for marker in markers]
    valid = attributes.get(VALID, (None, None))
    if not encoding and not markers and all(bound is None for bound in valid):
        return array
    return Unpacked(array, real, encoding, markers, valid)


def numbers_in(attribute: Any) -> Array:
    """Return the numbers that an attribute holds or spells, which may be none."""
    try:
        values = np.ravel([] if attribute is None else attribute)
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)


class FlatSource(Source):
    """Some axes of a stored array as columns and the others as rows, both in C order."""

    def __init__(self, array: Stored, row_axes: Sequence[int], column_axes: Sequence[int]) -> None:
        self.array = array
        self.order = (*row_axes, *column_axes)
        self.row_shape = tuple(array.shape[axis] for axis in row_axes)
        self.column_shape = tuple(array.shape[axis] for axis in column_axes)
        self.shape = (math.prod(self.row_shape), math.prod(self.column_shape))
        self.dtype = array.dtype
        self.chunk_bytes = array.chunk_bytes
        if array.chunks is not None:
            self.grid = (
                _aligned_length(self.row_shape, [array.chunks[axis] for axis in row_axes]),
                _aligned_length(self.column_shape, [array.chunks[axis] for axis in column_axes]),
            )

    def read(self, rows: slice, columns: slice = EVERY) -> Array:
        top, bottom = bounds_of(rows, self.shape[0])
        left, right = bounds_of(columns, self.shape[1])
        row_boxes = list(boxes_of_range(top, bottom, self.row_shape))
        column_boxes = list(boxes_of_range(left, right, self.column_shape))
        shape = (bottom - top, right - left)
        if len(row_boxes) == len(column_boxes) == 1:
            return self._read_box(row_boxes[0] + column_boxes[0]).reshape(shape)
        if 0 in shape:
            self.array.read((slice(0, 0),) * len(self.order))  # Fails if the store is unseen.

        result = np.empty(shape, self.dtype)
        for row_box, row_range in zip(row_boxes, _ranges(row_boxes), strict=True):
            for column_box, column_range in zip(column_boxes, _ranges(column_boxes), strict=True):
                part = result[row_range, column_range]
                part[...] = self._read_box(row_box + column_box).reshape(part.shape)
        return result

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        # Weights and other sides are read in the blocks of their matrix, whatever their own chunks.
        own = copy.copy(self)
        own.array = Sequential.of(self.array) if self.order[0] == 0 else self.array
        return own

    def _read_box(self, box: Box) -> Array:
        stored_box = tuple(box[self.order.index(axis)] for axis in range(len(box)))
        return self.array.read(stored_box).transpose(self.order)


def _ranges(boxes: Sequence[Box]) -> list[slice]:
    sizes = [math.prod(box_shape(box)) for box in boxes]
    return [slice(stop - size, stop) for stop, size in zip(np.cumsum(sizes), sizes, strict=True)]


def _aligned_length(shape: tuple[int, ...], chunks: Sequence[int]) -> int:
    """Return the least count of C-order places whose multiples all fall between chunks."""
    for axis, (size, chunk) in enumerate(zip(shape, chunks, strict=True)):
        if min(size, chunk) > 1:
            # A short last chunk would put every later slab out of step.
            in_step = size % chunk == 0 or math.prod(shape[:axis]) == 1
            return max(1, (min(chunk, size) if in_step else size) * math.prod(shape[axis + 1 :]))
    return 1

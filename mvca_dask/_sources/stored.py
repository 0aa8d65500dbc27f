"""The N-dimensional arrays that readers give, which are read a box at a time."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError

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

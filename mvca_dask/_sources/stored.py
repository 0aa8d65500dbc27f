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

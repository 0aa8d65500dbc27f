"""Labelled N-dimensional arrays in a file or an object, and their view as rows and columns.

A *box* is a tuple of slices, one for each axis. Every format reads its values a box at a time.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from mvca_dask._core.block import EVERY, Array, Rows, Source
from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import many_at_once

#: One slice for each axis, with a start and a stop inside the array and no step.
Box: TypeAlias = tuple[slice, ...]
#: A file's variables by name. The only array of a file that names none is under "".
Catalog: TypeAlias = dict[str, "Variable"]

#: Vectors along one axis, by name: of numbers, or of any objects, which `annotations.typed` turns
#: into numbers or text. Unlike coordinates they do not identify places, and are never compared.
Annotations: TypeAlias = Mapping[str, "Array | Variable"]

#: The attributes of a coordinate whose values are names, even if they are numbers.
IDENTIFIERS = {"long_name": "identifier"}
#: The name of a coordinate of flags, true at the places that a fit leaves out unless a mask
#: chooses them, such as bad bands.
LEFT_OUT = "left_out_by_default"
_LABEL_CHUNK_BYTES = 2**22


class _Labels:
    """The attributes of a `Variable` that describe its values, and play no part in reading them."""

    #: Labels along the axes, by name.
    coordinates: Mapping[str, "Coordinate"] = {}
    #: For each of its first axes, what else is known of every place, such as a cell's type.
    annotations: Sequence["Annotations"] = ()
    #: The annotations that the caller dropped. They can be read, but are written to no file.
    withheld: frozenset[str] = frozenset()
    #: The attributes in its file, such as `scale_factor` and `units`.
    attributes: Mapping[str, Any] = {}
    #: Whether it only supports another variable, as coordinates do, and is read only if named.
    auxiliary: bool = False
    #: The axes that become columns unless the caller's `features` says otherwise.
    feature_axes: tuple[int, ...] = (-1,)
    #: Whether its format has a column for each sample. It is then transposed by default.
    samples_in_columns: bool = False
    #: Where an image lies in space, as JSON values. It has at least an `affine`.
    geometry: Mapping[str, Any] | None = None
    #: The names of a table's columns that were left out.
    dropped: tuple[str, ...] = ()
    #: For the X of an AnnData, whether `uns` says that it holds logarithms. Otherwise None.
    logged: bool | None = None
    #: The base of those logarithms, and the units of the values, where the file declares them.
    log_base: float | None = None
    units: str | None = None


_LABELS = ("dims", *_Labels.__annotations__)


class Variable(_Labels, ABC):
    """An N-dimensional array with named axes and labels, like xarray's, that is read on demand.

    A format's subclass sets `shape`, `dtype` and `chunks`, and defines `read`. Its reader then
    adds what the file says of the array, with `labelled`. A variable in a file holds nothing open,
    and pickles as a small reference.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: The shape of the pieces that are decoded as one, or None if any value can be read alone.
    chunks: tuple[int, ...] | None = None
    #: The number of stored entries of a sparse matrix, where that is known.
    n_entries: int | None = None
    #: Whether `shape` or `n_entries` is a guess, because the file is too large to count them.
    estimated: bool = False
    #: Whether its values come over a network.
    remote: bool = False

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return unnamed_dims(len(self.shape))

    @property
    def labels(self) -> dict[str, Any]:
        """The arguments of `labelled` that give another variable this one's labels."""
        return {name: getattr(self, name) for name in _LABELS}

    def labelled(self, *, dims: Sequence[str] = (), **labels: Any) -> Self:
        """Return a copy with these labels. `dims` is used only if it names each axis distinctly."""
        assert labels.keys() <= set(_LABELS)
        if len(set(filter(None, dims))) == len(dims) == len(self.shape):
            labels["dims"] = tuple(dims)
        other = self.unlabelled()
        vars(other).update(self.labels | labels)
        return other

    def unlabelled(self) -> Self:
        """Return a copy without labels, which can be too large to send with every task."""
        # `copy.copy` would call `__getstate__`, with which a subclass may drop its values.
        other = object.__new__(type(self))
        vars(other).update({name: v for name, v in vars(self).items() if name not in _LABELS})
        return other

    @property
    def sparse(self) -> bool:
        return self.n_entries is not None

    @cached_property
    def chunk_bytes(self) -> int:
        """The decoded size of one chunk, which even the smallest read must hold."""
        return 0 if self.chunks is None else math.prod(self.chunks) * self.dtype.itemsize

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Return a box of dense values. Even an empty box fails if the file cannot be seen."""

    def load(self) -> Any:
        """Return all the values of a dense variable."""
        return self.read(whole_box(self.shape))

    def cast(self, values: Array) -> Array:
        """Return what a library has read in this variable's type, with any text as `str`."""
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)

    def source(
        self, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
    ) -> Source:
        """Return the matrix whose rows and columns run over these axes, in C order.

        For error messages, `name` describes the variable and `remedy` is the command that would
        convert it to a format that need not be loaded whole.
        """
        check_real(self, name)
        return FlatSource(self, rows, columns)

    def needs_loading(self, transpose: bool = False) -> bool:
        """Return whether reading any row (with `transpose`, any column) means loading them all."""
        return False

    def in_parts(self, scratch: Path) -> "Variable":
        """Return an equal variable that can be read a part at a time, if the format allows.

        It may be unpacked into the folder `scratch`. If it still `needs_loading`, it has `entries`.
        """
        return self

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield a sparse matrix's (rows, columns, values), a few at a time and in any order."""
        raise NotImplementedError

    def absent_chunks(self) -> list[str]:
        """Return the keys of the chunks that its store lacks, if they can be listed."""
        return []

    def check_chunks(
        self, strict: bool | None, columns: Sequence[int] | None, missing: Sequence[Any] = ()
    ) -> None:
        """Say which absent chunks are an error from now on, and not the fill value.

        All are if `strict` is True, and none if it is False. If it is None, those are that look
        unwritten and not like empty rows. `columns` are the axes along a row, or None if no chunk
        can be empty. `missing` are the stored values that will become NaN.
        """


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along some axes: numbers or text. Times are numbers with CF's `units`."""

    dims: tuple[str, ...]
    #: The labels of rows stay in their file until they are needed.
    values: Array | Variable
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def loaded(self) -> "Coordinate":
        return replace(self, values=read_all(self.values))


class Counting(Variable):
    """A data frame's default labels, 0, 1, 2 and so on, which may be no more than positions."""

    def __init__(self, length: int, start: int = 0, step: int = 1) -> None:
        self.shape, self.dtype, self._start, self._step = (length,), np.dtype(np.int64), start, step

    def read(self, box: Box) -> Array:
        return np.asarray(self._start + self._step * np.arange(box[0].start, box[0].stop))


class Unreadable(Variable):
    """An array that could not be opened. Only reading it fails, so its file's others stay usable.

    Its shape is () where even that is unknown.
    """

    def __init__(self, name: str, error: object, shape: tuple[int, ...] = ()) -> None:
        self.shape, self.dtype = shape, np.dtype(np.float64)
        self.name, self.reason = name, str(error).rstrip(".")

    def in_place_of(self, variable: Variable) -> Variable:
        """Return this failure with the shape and labels of a variable that depends on this one."""
        return Unreadable(self.name, self.reason, variable.shape).labelled(**variable.labels)

    def read(self, box: Box) -> Array:
        raise InputError(f"Cannot read {self.name}: {self.reason}.")


def attempt(make: Callable[[], Variable], name: str, shape: tuple[int, ...] = ()) -> Variable:
    """Return the variable that `make` opens, or an `Unreadable` that says why it failed."""
    try:
        return make()
    except Exception as error:  # noqa: BLE001  (the libraries share no base class)
        return Unreadable(name, error, shape)


class FlatSource(Source):
    """Some axes of a dense variable as rows and the others as columns, both in C order."""

    def __init__(
        self, array: Variable, row_axes: Sequence[int], column_axes: Sequence[int]
    ) -> None:
        self.array = array.unlabelled()
        self.order = (*row_axes, *column_axes)
        self.row_shape = tuple(array.shape[axis] for axis in row_axes)
        self.column_shape = tuple(array.shape[axis] for axis in column_axes)
        self.shape = (math.prod(self.row_shape), math.prod(self.column_shape))
        self.dtype = array.dtype
        self.chunk_bytes, self.remote = array.chunk_bytes, array.remote
        if array.chunks is not None:
            self.grid = (
                _aligned_length(self.row_shape, [array.chunks[axis] for axis in row_axes]),
                _aligned_length(self.column_shape, [array.chunks[axis] for axis in column_axes]),
            )

    def read(self, rows: slice, columns: slice = EVERY) -> Array:
        top, bottom = bounds_of(rows, self.shape[0])
        left, right = bounds_of(columns, self.shape[1])
        if top == bottom or left == right:
            self.array.read((slice(0, 0),) * len(self.order))  # Fails if the file has gone.
            return np.empty((bottom - top, right - left), self.dtype)
        row_boxes = list(boxes_of_range(top, bottom, self.row_shape))
        column_boxes = list(boxes_of_range(left, right, self.column_shape))
        grid = [[self._read_box(down, across) for across in column_boxes] for down in row_boxes]
        return grid[0][0] if len(row_boxes) == len(column_boxes) == 1 else np.block(grid)

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        # A task's blocks need not end with this array's chunks: weights follow their matrix's.
        own = copy.copy(self)
        own.array = Sequential.of(self.array) if self.order[0] == 0 else self.array
        return own

    def _read_box(self, rows: Box, columns: Box) -> Array:
        sides = dict(zip(self.order, rows + columns, strict=True))
        values = self.array.read(tuple(sides[axis] for axis in sorted(sides)))
        return values.transpose(self.order).reshape(math.prod(box_shape(rows)), -1)


def _aligned_length(shape: tuple[int, ...], chunks: Sequence[int]) -> int:
    """Return the least step through the flattened array that never stops inside a chunk."""
    for axis, (size, chunk) in enumerate(zip(shape, chunks, strict=True)):
        if min(size, chunk) > 1:
            # A short last chunk would put every later slab out of step.
            in_step = size % chunk == 0 or math.prod(shape[:axis]) == 1
            return max(1, (min(chunk, size) if in_step else size) * math.prod(shape[axis + 1 :]))
    return 1


class Sequential(Variable):
    """An array that one task reads from top to bottom, in pieces that need not end with a chunk.

    It keeps the chunk in which a piece ends, so that the next piece does not decode it again.
    """

    def __init__(self, array: Variable) -> None:
        self._array, self.remote = array, array.remote
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        #: The box that is kept, and its values.
        self._kept: tuple[Box, Array] | None = None

    @classmethod
    def of(cls, array: Variable) -> Variable:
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
        boxes = [(slice(start, last_chunk), *others)] if start < last_chunk or start == stop else []
        if last_chunk < stop:
            boxes.append((slice(last_chunk, min(last_chunk + step, self.shape[0])), *others))
        pieces += many_at_once(self._array.read, boxes, self.remote)
        if last_chunk < stop:
            self._kept = boxes[-1], pieces[-1]
            pieces[-1] = pieces[-1][max(start - last_chunk, 0) : stop - last_chunk]
        # A view would keep the whole chunk alive, in a cache that counts only the view.
        return pieces[0] if len(pieces) == 1 and self._kept is None else np.concatenate(pieces)


def check_real(variable: Variable, name: str) -> None:
    if variable.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} holds {variable.dtype}.")
    if variable.dtype.kind not in "biuf":
        raise InputError(f"Expected numbers, but {name} holds values of type {variable.dtype}.")


def unnamed_dims(ndim: int) -> tuple[str, ...]:
    return tuple(f"dim_{axis}" for axis in range(ndim))


def headed(heading: object) -> dict[str, str]:
    """Return the attributes of the row names that a table has under this heading, if under any."""
    return {} if heading in (None, "") else {"long_name": str(heading)}


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def is_text(values: Array | Variable) -> bool:
    return values.dtype.kind in "OSTU"


def as_labels(values: Any) -> Array:
    """Return numbers as they are, and anything else as an object array of `str`."""
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def relative(part: Box, box: Box) -> Box:
    """Return where a part of a box lies among that box's own values."""
    sides = zip(part, box, strict=True)
    return tuple(slice(own.start - side.start, own.stop - side.start) for own, side in sides)


def read_box(array: Variable | Array, box: Box) -> Array:
    return array.read(box) if isinstance(array, Variable) else array[box]


def read_all(array: Variable | Array) -> Array:
    return read_box(array, whole_box(array.shape))


def label_chunks(values: Variable | Array) -> tuple[int, ...]:
    """Return the shape of the pieces in which labels or fitted values are copied."""
    item_bytes = values.dtype.itemsize
    if is_text(values):
        # A name takes 128 bytes as a Python string. Encoding makes 4 copies of a long text.
        first = read_box(values, whole_box(tuple(min(size, 32) for size in values.shape)))
        item_bytes = max([128, *(4 * len(str(text)) for text in np.ravel(first))])
    return contiguous_chunks(values.shape, _LABEL_CHUNK_BYTES // item_bytes)


def bounds_of(index: slice, size: int) -> tuple[int, int]:
    """Return the start and stop of a slice, clipped as NumPy clips them."""
    start, stop, _ = index.indices(size)
    return start, max(start, stop)


def boxes_of_range(start: int, stop: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """Yield, in order, the fewest boxes that cover a range of C-order positions."""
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


def split_box(box: Box, chunks: Sequence[int], most: int) -> list[Box]:
    """Cut a box along the edges of chunks, into parts that each touch at most `most` of them."""
    if 0 in box_shape(box):
        return []
    spanned = tuple(-(-s.stop // n) - s.start // n for s, n in zip(box, chunks, strict=True))
    if math.prod(spanned) <= most:
        return [box]
    step = np.multiply(contiguous_chunks(spanned, most), chunks).tolist()
    return [part for _, part in boxes_in_chunks(box, step)]


def chunk_boxes(shape: tuple[int, ...], chunks: Sequence[int]) -> Iterator[Box]:
    return (box for _, box in boxes_in_chunks(whole_box(shape), chunks))


def contiguous_chunks(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    """Return the largest chunk shape that is one C-order range of at most `length` values."""
    chunks = []
    for size in reversed(shape):
        chunks.append(max(1, min(size, length)))
        length //= max(1, size)
    return tuple(reversed(chunks))

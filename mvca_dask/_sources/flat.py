"""A dense stored array of any number of axes, seen as rows and columns."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.source import EVERY, Source
from mvca_dask._sources.stored import Box, Sequential, Stored, bounds_of, box_shape, boxes_of_range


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

"""Telling a store that its writer never finished from one with empty background.

Zarr stores no chunk that holds only the fill value, so an absent chunk may be either. Background
seldom ends exactly at the edges of chunks: where it is real, some stored rows are empty too.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, boxes_in_chunks, whole_box

#: Gives the values in a box, with the second argument for those of absent chunks.
Read: TypeAlias = Callable[[Box, Any], Array]

# The search for an empty row runs on one thread, so it gives up after a few seconds' reading.
_MOST_CHUNKS = 2000
_MOST_BYTES = 2**30


@dataclass
class Background:
    """What is known of an array's empty rows. A band is the chunks that hold the same rows."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    fill: Any
    #: The axes that run along a row.
    columns: tuple[int, ...]
    #: Whether whole rows may be absent, and whether parts of rows may.
    _empty_rows: bool = False
    _empty_parts: bool = False
    _checked_bands: set[int] = field(default_factory=set)

    def unexplained(self, box: Box, values: Array, read: Read) -> tuple[int, ...] | None:
        """Return the index of an absent chunk in a box that cannot be background, if any."""
        if self._empty_rows:
            return None
        for index, part in boxes_in_chunks(box, self.chunks):
            inside = zip(part, box, strict=True)
            own = values[tuple(slice(p.start - b.start, p.stop - b.start) for p, b in inside)]
            if not own.size or own.flat[0] != self.fill or (own != self.fill).any():
                continue
            band = int(np.ravel_multi_index(index, self._grid, mode="clip"))
            if band in self._checked_bands or not self._is_absent(part, read):
                continue
            if all(self._is_absent(chunk, read) for chunk in self._chunks_of(band)):
                self._empty_rows = self._search(band, read, whole_rows=True)
                return None if self._empty_rows else index
            self._empty_parts = self._empty_parts or self._search(band, read, whole_rows=False)
            if not self._empty_parts:
                return index
            self._checked_bands.add(band)
        return None

    def _search(self, start: int, read: Read, *, whole_rows: bool) -> bool:
        """Look for a stored row that is empty, or else for an empty row or column of one chunk."""
        rows = tuple(axis for axis in range(len(self.shape)) if axis not in self.columns)
        n_chunks = n_bytes = 0
        for band in _outwards(start, math.prod(self._grid)):
            empty: Any = True
            for chunk in self._chunks_of(band):
                if n_chunks > _MOST_CHUNKS or n_bytes > _MOST_BYTES:
                    # Nothing stored within reach, not even at the start: a mostly empty image.
                    return n_bytes == 0
                n_chunks += 1
                if self._is_absent(chunk, read):
                    continue
                values = read(chunk, self.fill)
                n_bytes += values.nbytes
                is_fill = values == self.fill
                if whole_rows:
                    empty = empty & is_fill.all(self.columns)
                    if not empty.any():
                        break
                elif is_fill.all(self.columns).any() or is_fill.all(rows).any():
                    return True
            if empty is not True and empty.any():
                return True
        return False

    def _is_absent(self, box: Box, read: Read) -> bool:
        """A value that changes with the fill value is not stored. This sees inside shards too."""
        corner = tuple(slice(side.start, side.start + 1) for side in box)
        return all(read(corner, fill).item() == fill for fill in (1, 0))

    @property
    def _grid(self) -> tuple[int, ...]:
        """The number of bands along each axis."""
        sides = enumerate(zip(self.shape, self.chunks, strict=True))
        return tuple(1 if axis in self.columns else -(-size // n) for axis, (size, n) in sides)

    def _chunks_of(self, band: int) -> Iterator[Box]:
        box = list(whole_box(self.shape))
        for axis, place in enumerate(map(int, np.unravel_index(band, self._grid))):
            if axis not in self.columns:
                side = self.chunks[axis]
                box[axis] = slice(place * side, min((place + 1) * side, self.shape[axis]))
        return (part for _, part in boxes_in_chunks(tuple(box), self.chunks))


def _outwards(start: int, count: int) -> Iterator[int]:
    """Yield 0, where a writer begins, and then the other numbers, nearest to `start` first."""
    yield 0
    for pair in itertools.zip_longest(range(start, 0, -1), range(start + 1, count)):
        yield from filter(None, pair)

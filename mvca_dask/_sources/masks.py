"""Masks that say which rows are kept: a flag for each row, or only the kept rows' positions."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import EVERY, Array, Rows, Source
from mvca_dask._sources.variable import Box, Variable

Places: TypeAlias = Array | range


class SparseMask(Variable):
    """`size` flags that are true at increasing `places`. It slices like the array of flags."""

    def __init__(self, places: Places, size: int) -> None:
        self.places, self.shape, self.dtype = places, (size,), np.dtype(bool)

    def __getitem__(self, part: slice) -> "SparseMask":
        start, stop, _ = part.indices(self.shape[0])
        own = self.places[bisect_left(self.places, start) : bisect_left(self.places, stop)]
        return SparseMask(take(range(-start, stop - start), own), stop - start)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        flags = np.zeros(self.shape, dtype or bool)
        flags[as_index(self.places)] = True
        return flags

    def read(self, box: Box) -> Array:
        return np.asarray(self[box[0]])

    def any(self) -> bool:
        return len(self.places) > 0

    def all(self) -> bool:
        return len(self.places) == self.shape[0]


Mask: TypeAlias = Array | SparseMask


def n_kept(mask: Mask) -> int:
    return len(mask.places) if isinstance(mask, SparseMask) else int(np.count_nonzero(mask))


def kept_places(mask: Mask) -> Places:
    return mask.places if isinstance(mask, SparseMask) else np.flatnonzero(mask)


def as_index(places: Places) -> Any:
    """Return a range as a slice, which NumPy need not expand."""
    if not isinstance(places, range):
        return places
    stop = places.stop if places.stop >= 0 else None
    return slice(places.start, stop, places.step) if places else slice(0)


def take(places: Places, index: Places) -> Places:
    """Return ``places[index]`` without expanding a range."""
    if isinstance(places, range) and not isinstance(index, range):
        return np.asarray(places.start + places.step * index)
    taken: Places = places[as_index(index)]
    return taken


class Scattered(Source):
    """The given rows, made dense, at the kept places, and zeros at the others."""

    def __init__(self, values: Source, keep: Mask) -> None:
        self._values, self._keep = values, SparseMask(kept_places(keep), keep.shape[0])
        self.shape, self.dtype = (keep.shape[0], values.shape[1]), values.dtype
        self.in_memory, self.computed = values.in_memory, values.computed
        self.chunk_bytes, self.remote = values.chunk_bytes, values.remote

    def _among_kept(self, *rows: int) -> list[int]:
        return [bisect_left(self._keep.places, row) for row in rows]

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        keep, own = self._keep[rows], slice(*self._among_kept(rows.start, rows.stop))
        spread = np.zeros((keep.shape[0], self.shape[1]), self.dtype)
        values = self._values.read(own)
        spread[as_index(keep.places)] = values.toarray() if self._values.sparse else values
        return spread

    def graph(self) -> dict[Any, Any]:
        return self._values.graph()

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        return self._values.inputs(*self._among_kept(start, stop))

    def detached(self) -> Source:
        return Scattered(self._values.detached(), self._keep)

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> Source:
        first, last = self._among_kept(start, stop)
        return Scattered(self._values.attached(first, last, inputs), self._keep)

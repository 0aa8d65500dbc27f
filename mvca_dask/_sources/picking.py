"""Rows and labels in any order, which stay in their store."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mvca_dask._core.block import EVERY, Array, Rows, stack_rows
from mvca_dask._core.source import Cuts, Source
from mvca_dask._sources.arrays import DaskSource, MemorySource
from mvca_dask._sources.stored import Box, Stored

_BYTES_AT_ONCE = 2**21
_LABELS_AT_ONCE = 2**16


def picked_rows(source: Source, index: Array) -> Source:
    if isinstance(source, MemorySource):
        return MemorySource(source.array[index])
    if isinstance(source, DaskSource) and not source.sparse:
        return DaskSource(source.array[index])
    return _PickedRows(source, index)


class _PickedRows(Source):
    def __init__(self, source: Source, index: Array) -> None:
        self._source, self._index, self._entries = source, index, source.entries_per_row
        self.shape, self.dtype = (len(index), source.shape[1]), source.dtype
        self.sparse, self.loaded_bytes = source.sparse, source.loaded_bytes
        self.chunk_bytes = max(source.chunk_bytes, _BYTES_AT_ONCE)
        self.grid = (1, source.shape[1])
        self._starts = source.cuts(int(_BYTES_AT_ONCE / (12 * self._entries + 1)) + 1).starts

    @property
    def entries_per_row(self) -> float:
        return self._entries

    def cuts(self, n_rows: int) -> Cuts:
        return Cuts.every(n_rows, self.shape[0])

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        return _gathered(lambda at: self._source.read(at, columns), self._index[rows], self._starts)


class Picked(Stored):
    """Some places of a vector."""

    def __init__(self, vector: Stored, index: Array) -> None:
        self._vector, self._index = vector, index
        self.shape, self.dtype = index.shape, vector.dtype

    def read(self, box: Box) -> Array:
        starts = range(0, self._vector.shape[0], _LABELS_AT_ONCE)
        return np.asarray(_gathered(lambda at: self._vector.read((at,)), self._index[box], starts))


def _gathered(read: Callable[[slice], Rows], wanted: Array, starts: Any) -> Rows:
    """Read each span that holds a wanted row once."""
    if not len(wanted):
        return read(slice(0, 0))
    distinct, order = np.unique(wanted, return_inverse=True)
    groups = np.split(
        distinct, np.flatnonzero(np.diff(np.searchsorted(starts, distinct, "right"))) + 1
    )
    parts = [read(slice(int(rows[0]), int(rows[-1]) + 1))[rows - rows[0]] for rows in groups]
    return stack_rows(parts)[order]

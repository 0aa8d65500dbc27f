"""What the readers give and the engine takes: a 2-D array that can be read by rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mvca_dask._core.block import EVERY, Array, Rows

__all__ = ["EVERY", "Cuts", "Source", "StoredRows"]

INDEX_BYTES = 4
OFFSETS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Cuts:
    """Where a source's rows are cut into *spans*: rows that are read together."""

    starts: Sequence[int]
    longest: int

    @classmethod
    def every(cls, step: int, n_rows: int) -> "Cuts":
        return cls(range(0, n_rows, step), min(step, n_rows))

    @classmethod
    def at(cls, starts: Sequence[int], n_rows: int) -> "Cuts":
        return cls(starts, int(np.diff([*starts, n_rows]).max()))


class Source(ABC):
    """A matrix that says where its rows may be cut, and gives any range of them.

    Threads may read it at once. A stored one pickles as a small reference.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    #: Whether `read` returns CSR arrays.
    sparse: bool = False
    #: Whether the caller holds the rows, and whether Dask has to compute them.
    in_memory: bool = False
    computed: bool = False
    #: Reads that start and stop on multiples of (rows, columns) decode no chunk twice.
    grid: tuple[int, int] = (1, 1)
    #: The decoded size of one chunk: what even the smallest read must hold.
    chunk_bytes: int = 0
    #: What it takes to load its file, if it can only be read whole.
    loaded_bytes: int = 0

    @abstractmethod
    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        """Return any range of rows and columns, holding at most three times the result.

        Raises `InputError` where the data is corrupt or this process cannot see it, even for
        an empty range, which is how workers are checked before a fit.
        """

    def entry_offsets(self, start: int, stop: int) -> Array:
        """Return ``indptr[start : stop + 1]`` of a sparse source."""
        raise NotImplementedError

    @property
    def entries_per_row(self) -> float:
        n_rows, n_columns = self.shape
        if not self.sparse:
            return n_columns
        return int(self.entry_offsets(n_rows, n_rows)[0]) / max(n_rows, 1)

    def cuts(self, n_rows: int) -> Cuts:
        """Cut into spans no larger than so many average rows, unless one chunk is larger."""
        if not self.sparse:
            return Cuts.every(max(n_rows // self.grid[0], 1) * self.grid[0], self.shape[0])
        most_entries = int(n_rows * (self.entries_per_row + 0.25))
        starts, start = [], 0
        loaded, offsets = 0, np.zeros(1, np.int64)
        while start < self.shape[0]:
            starts.append(start)
            stop = min(start + n_rows, self.shape[0])
            if stop >= loaded + len(offsets):
                end = min(max(stop, start + OFFSETS_AT_ONCE), self.shape[0])
                loaded, offsets = start, self.entry_offsets(start, end).astype(np.int64)
            fitting = offsets.searchsorted(offsets[start - loaded] + most_entries, "right") - 1
            start = max(start + 1, min(stop, loaded + int(fitting)))
        return Cuts.at(starts, self.shape[0])

    # A task cannot read rows that lie in the caller's memory or in a graph. It is sent the
    # source `detached` from them, and `attached` to its `inputs` there.

    def graph(self) -> dict[Any, Any]:
        """Return the tasks that `inputs` refers to."""
        return {}

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        """Return what a task must be given to read these rows: arrays, or references to tasks."""
        return ()

    def detached(self) -> "Source":
        return self

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> "Source":
        """Return the source as one task reads it, in order. That may keep what it has decoded."""
        return self


@dataclass(frozen=True)
class StoredRows:
    """Checked rows with their weights and sides, as in a block, but read as they are needed."""

    rows: Source
    weights: Array | None
    sides: Mapping[str, Source]

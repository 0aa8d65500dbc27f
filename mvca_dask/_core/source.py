"""What the readers give and the engine takes: a 2-D array that can be read by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mvca_dask._core.block import EVERY, Array, Rows

__all__ = ["EVERY", "Cuts", "Selection", "Source", "StoredRows"]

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


@dataclass(frozen=True)
class Selection:
    """A source, and how its rows become the matrix that a method sees."""

    source: Source
    #: (source rows,) bool: the rows that are kept. None keeps all.
    keep: Array | None = None
    #: The source's columns that are kept, in order. None keeps all.
    columns: Array | None = None
    #: Scales float rows once rows and columns are chosen. It never changes its argument.
    prepare: Callable[[Rows], Rows] | None = None
    #: The path and variable that the source was opened by, which identify it when opened again.
    address: str | None = None
    #: How many columns `prepare` leaves if it drops some, and whether it makes sparse rows dense.
    n_prepared: int | None = None
    fills: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_columns = self.source.shape
        return (
            n_rows if self.keep is None else int(np.count_nonzero(self.keep)),
            self.n_prepared or (n_columns if self.columns is None else len(self.columns)),
        )

    @property
    def sparse(self) -> bool:
        return self.source.sparse and not self.fills

    @property
    def entries_per_row(self) -> float:
        """An estimate of the values that a method is given for a row."""
        share = self.shape[1] / max(self.source.shape[1], 1)
        return self.source.entries_per_row * share if self.sparse else self.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of blocks: float32 for floats that narrow, otherwise float64."""
        stored = self.source.dtype
        return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)

    @property
    def in_memory(self) -> bool:
        return self.source.in_memory

    def starts(self, n_rows: int) -> Sequence[int]:
        """Cut the kept rows into ranges no larger than twice so many average ones."""
        source = self.source
        if not source.sparse and (self.keep is not None or source.grid[0] > 2 * n_rows):
            return range(0, self.shape[0], n_rows)
        starts = source.cuts(n_rows).starts
        if self.keep is None:
            return starts
        kept = np.flatnonzero(self.keep)
        return sorted(set(kept.searchsorted(starts).tolist()) - {len(kept)})

    @property
    def row_bytes(self) -> float:
        """The mean size of a decoded row, as stored or as computed, whichever is more."""
        source = self.source
        index = INDEX_BYTES * source.sparse
        value = max(self.dtype.itemsize, source.dtype.itemsize)
        stored = source.entries_per_row * (value + index) + index
        return max(stored, self.fills * value * self.shape[1])

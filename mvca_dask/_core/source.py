"""What the readers give and the engine takes: a 2-D array that can be read by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Rows

if TYPE_CHECKING:
    import dask.array as da

__all__ = ["EVERY", "AnySource", "DaskSource", "MemorySource", "Selection", "Source"]


class Source(ABC):
    """A stored matrix. It pickles as a small reference, and threads may read it at once."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    #: Whether `read` returns CSR arrays.
    sparse: bool = False
    #: Reads that start and stop on multiples of (rows, columns) decode no chunk twice.
    grid: tuple[int, int] = (1, 1)
    #: The decoded size of one stored chunk: what even the smallest read must hold.
    chunk_bytes: int = 0

    @abstractmethod
    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        """Return any range of rows and columns, holding at most three times the result.

        Raises `InputError` where the data is corrupt or this process cannot see it, even for
        an empty range, which is how workers are checked before a fit.
        """

    def entry_offsets(self, start: int, stop: int) -> Array:
        """Return ``indptr[start : stop + 1]`` of a sparse source."""
        raise NotImplementedError


class MemorySource(Source):
    """A NumPy array or a CSR array that the caller holds."""

    def __init__(self, array: Rows) -> None:
        self.array = array
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = array.dtype
        self.sparse = sp.issparse(array)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        return self.array[rows] if columns == EVERY else self.array[rows, columns]

    def entry_offsets(self, start: int, stop: int) -> Array:
        return np.asarray(self.array.indptr[start : stop + 1])


@dataclass(frozen=True)
class DaskSource:
    """A 2-D dask array of known chunks. Its graph becomes part of each pass."""

    array: "da.Array"
    #: Whether its blocks are sparse, whatever its `meta` says.
    sparse: bool = False
    #: The mean number of stored entries in a row, estimated where the blocks are sparse.
    entries_per_row: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.array.shape[0]), int(self.array.shape[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.array.dtype
        return dtype


AnySource = Source | DaskSource


@dataclass(frozen=True)
class Selection:
    """A source, and how its rows become the matrix that a method sees."""

    source: AnySource
    #: (source rows,) bool: the rows that are kept. None keeps all.
    keep: Array | None = None
    #: The source's columns that are kept, in order. None keeps all.
    columns: Array | None = None
    #: Scales float rows once rows and columns are chosen. It never changes its argument.
    prepare: Callable[[Rows], Rows] | None = None
    #: The path and variable that the source was opened by, which identify it when opened again.
    address: str | None = None

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_columns = self.source.shape
        return (
            n_rows if self.keep is None else int(np.count_nonzero(self.keep)),
            n_columns if self.columns is None else len(self.columns),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of blocks: float32 for floats that narrow, otherwise float64."""
        stored = self.source.dtype
        return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.source, MemorySource)

"""Files that cannot be read by rows, and so are loaded whole by each process that needs them."""

import math
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.source import EVERY, Source
from mvca_dask._sources.compressed import canonical
from mvca_dask._sources.location import Location, changed
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Variable

# Tasks that overlap in one process share a copy, which goes when the last of them does.
_SHARED: WeakValueDictionary[str, Any] = WeakValueDictionary()
_LOADING = [threading.RLock() for _ in range(16)]


@dataclass(frozen=True)
class Whole:
    """An array that is known by its header, and has yet to be loaded."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Returns the NumPy or SciPy array. It pickles.
    load: Callable[[], Any]
    #: The number of stored entries, if the array is sparse.
    n_entries: int | None = None
    #: For a sparse array: yields (rows, columns, values), a few at a time and in any order.
    entries: Callable[[], Iterator[tuple[Array, Array, Array]]] | None = None
    #: For a dense array: unpacks it into a scratch folder, where it can be read in parts.
    unpack: Callable[[Path], Variable] | None = None
    #: Whether its size is only a guess, because it is far too large to load.
    estimated: bool = False
    #: What the names of a dense array's rows take, if they are loaded with it.
    name_bytes: int = 0

    @property
    def nbytes(self) -> int:
        """The memory that loading takes. A sparse array is held twice as it is reordered."""
        if self.n_entries is None:
            return math.prod(self.shape) * self.dtype.itemsize + self.name_bytes
        return self.n_entries * (2 * self.dtype.itemsize + 12) + 8 * max(self.shape)


@dataclass
class _Copy:
    """This process's copy of a file's array. It is left behind when pickled."""

    load: Callable[[], Any]
    shape: tuple[int, ...]
    name: str
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    array: Any = None

    def get(self) -> Any:
        with _LOADING[hash(self.key) % len(_LOADING)]:
            if self.array is None:
                self.array = _SHARED.get(self.key)
            if self.array is None:
                with Location(self.name).explaining("read"):
                    array = self.load()
                if array.shape != self.shape:
                    raise changed(self.name)
                self.array = _SHARED[self.key] = array
            return self.array

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "array": None}


class LoadedArray(Stored):
    """A dense array that is loaded when it is first read."""

    def __init__(self, whole: Whole, name: str) -> None:
        self.shape, self.dtype = whole.shape, whole.dtype
        self.copy = _Copy(whole.load, whole.shape, name)

    def read(self, box: Box) -> Array:
        return np.asarray(self.copy.get()[box], self.dtype)


@dataclass(frozen=True)
class _LoadRows:
    load: Callable[[], Any]
    transpose: bool

    def __call__(self) -> Rows:
        matrix = self.load()
        return canonical(matrix.T if self.transpose else matrix)


class LoadedCsr(Source):
    """A sparse matrix that is loaded when it is first read."""

    sparse = True

    def __init__(self, whole: Whole, name: str, *, transpose: bool) -> None:
        n_rows, n_columns = whole.shape[::-1] if transpose else whole.shape
        self.shape, self.dtype = (n_rows, n_columns), whole.dtype
        self.copy = _Copy(_LoadRows(whole.load, transpose), self.shape, name)
        self.loaded_bytes, self._n_entries = whole.nbytes, whole.n_entries or 0

    @property
    def entries_per_row(self) -> float:
        return self._n_entries / max(self.shape[0], 1)

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        part = self.copy.get()[rows]
        return (part if columns == EVERY else part[:, columns]).astype(self.dtype, copy=False)

    def entry_offsets(self, start: int, stop: int) -> Array:
        return np.asarray(self.copy.get().indptr[start : stop + 1])

"""Files that cannot be read by rows, and so are loaded whole by each process that needs them."""

import math
import threading
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import EVERY, Array, Rows, Source
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.settings import memory_budget
from mvca_dask._sources.arrays import as_variable, matrix_shape
from mvca_dask._sources.location import FileStamp, Location, changed
from mvca_dask._sources.variable import Box, FlatSource, Variable, check_real

# Tasks that overlap in one process share the loaded values, which go when the last task does.
_SHARED: WeakValueDictionary[str, Source] = WeakValueDictionary()
# Several locks, chosen by key, so that different files can be loaded at once.
_LOADING = [threading.RLock() for _ in range(16)]


class LoadedVariable(Variable):
    """A variable that is known from its file's header, and whose format can only `load` it all."""

    #: The memory that the names of its rows take, if they are loaded with the values.
    name_bytes = 0
    #: Its file as it was when opened. The loading comes later, and perhaps in another process.
    stamp: FileStamp | None = None

    def __init__(self, shape: tuple[int, ...], dtype: Any, n_entries: int | None = None) -> None:
        self.shape, self.dtype, self.n_entries = shape, np.dtype(dtype), n_entries

    @abstractmethod
    def load(self) -> Any:
        """Return all the values, as a NumPy or SciPy array."""

    def load_unchanged(self) -> Any:
        with nullcontext() if self.stamp is None else self.stamp.unchanged():
            return self.load()

    @property
    def nbytes(self) -> int:
        """The memory that loading takes. A sparse array is held twice while it becomes CSR."""
        if self.n_entries is None:
            return math.prod(self.shape) * self.dtype.itemsize + self.name_bytes
        return self.n_entries * (2 * self.dtype.itemsize + 12) + 8 * max(self.shape)

    def read(self, box: Box) -> Array:
        return np.asarray(self.load_unchanged()[box], self.dtype)

    def source(
        self, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
    ) -> Source:
        check_real(self, name)
        check_loadable(self.nbytes, name, remedy)
        return _LoadedSource(self, rows, columns, name)

    def needs_loading(self, transpose: bool = False) -> bool:
        return True

    def in_parts(self, scratch: Path) -> Variable:
        values = self.load_unchanged().astype(self.dtype, copy=False)
        return as_variable(values).labelled(**self.labels)


def check_loadable(nbytes: int, name: str, remedy: str) -> None:
    """Refuse what exceeds the memory budget. `remedy` is a command that converts it, or empty."""
    if nbytes > (budget := memory_budget()):
        advice = f"Convert it once: {remedy}" if remedy else "Raise mvca.memory (--memory)."
        raise BudgetError(
            f"{name} has to be loaded whole, which takes about {format_bytes(nbytes)}, "
            f"where mvca.memory is {format_bytes(budget)}. {advice}"
        )


class _LoadedSource(Source):
    """Loads its variable when it is first read. A pickle or a copy leaves the values behind."""

    def __init__(
        self, variable: LoadedVariable, rows: Sequence[int], columns: Sequence[int], name: str
    ) -> None:
        self.shape, self.dtype = matrix_shape(variable, rows, columns), variable.dtype
        self.sparse, self.loaded_bytes = variable.sparse, variable.nbytes
        self._variable, self._axes, self._name = variable.unlabelled(), (rows, columns), name
        stored = variable.n_entries
        self.entries_per_row = self.shape[1] if stored is None else stored / max(self.shape[0], 1)
        self._key = uuid.uuid4().hex
        self._values: Source | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_values": None}

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        return self._loaded().read(rows, columns).astype(self.dtype, copy=False)

    def entry_offsets(self, start: int, stop: int) -> Array:
        return self._loaded().entry_offsets(start, stop)

    def _loaded(self) -> Source:
        with _LOADING[hash(self._key) % len(_LOADING)]:
            if self._values is None:
                self._values = _SHARED[self._key] = _SHARED.get(self._key) or self._load()
            return self._values

    def _load(self) -> Source:
        with Location(self._name).explaining("read"):
            values = as_variable(self._variable.load_unchanged())
            if (values.shape, values.sparse) != (self._variable.shape, self.sparse):
                raise changed(self._name)
            if self.sparse:
                return values.source(*self._axes, self._name)
        # Reshaping the array after a transpose would copy all of it.
        return FlatSource(values, *self._axes)

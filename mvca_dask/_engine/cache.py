"""What a process keeps between the passes of a fit: decoded blocks and methods' per-row state."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Worker, get_worker

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError

_lock = threading.RLock()
_shelves: dict[str, "Shelf"] = {}
# A task that outlives its fit must not set up the shelf again.
_cleared: deque[str] = deque(maxlen=1024)


@dataclass(frozen=True)
class ShelfKey:
    """Names one fit's shelf in every process."""

    token: str
    #: The bytes that all the shelves of a process may hold together.
    capacity: int
    #: The client whose fit this is. None on threads, where no process can be lost.
    client: str | None
    #: The driver's `temporary-directory`, if it has set one.
    temporary_directory: str | None


def scratch_root(configured: str | None) -> Path:
    """Return the folder for scratch files: the driver's choice, or else this process's."""
    root = _root(configured)
    root.mkdir(parents=True, exist_ok=True)
    return root


def _root(configured: str | None, worker: Worker | None = None) -> Path:
    if configured:
        return Path(configured)
    with suppress(ValueError):  # This is not a worker.
        # Not its own folder, which would not outlive it.
        return Path((worker or get_worker()).local_directory).parent
    return Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


class Shelf:
    """Keeps what comes first until it is full. A cyclic scan would get no hits from eviction."""

    def __init__(self, key: ShelfKey, worker: Worker | None = None) -> None:
        self.key = key
        self.folder = _root(key.temporary_directory, worker) / f"mvca-{key.token}"
        self.cleared = False
        self.nbytes = 0
        self._items: dict[Hashable, tuple[Any, int]] = {}

    def get(self, name: Hashable) -> Any:
        return self._items.get(name, (None, 0))[0]

    def put(self, name: Hashable, item: Any, nbytes: int, *, share: float = 1.0) -> bool:
        """Keep the item if that fills no more than a share of the capacity."""
        with _lock:
            self.drop(name)
            used = sum(shelf.nbytes for shelf in _shelves.values())
            if self.cleared or (nbytes and used + nbytes > share * self.key.capacity):
                return False
            self._items[name] = item, nbytes
            self.nbytes += nbytes
            return True

    def drop(self, name: Hashable) -> Any:
        with _lock:
            item, nbytes = self._items.pop(name, (None, 0))
            self.nbytes -= nbytes
            return item

    def write(self, name: str, array: Array) -> None:
        """Save an array in scratch, where the other processes that see the disk can find it."""
        if self.cleared:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                np.save(file, array)
            Path(file.name).replace(self.folder / name)
        except FileNotFoundError:
            pass  # The folder was deleted meanwhile. What it held can be computed again.
        except OSError as error:
            raise InputError(
                f"Cannot write scratch files in {self.folder.parent}: {error}. Set Dask's "
                "temporary-directory to a folder with more room."
            ) from error
        finally:
            if self.cleared:  # The fit ended during the write.
                self.clear()

    def clear(self) -> None:
        self.cleared = True
        self._items.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


class BlockMemo:
    """One block's part of a shelf."""

    def __init__(self, shelf: Shelf, start: int) -> None:
        self._shelf = shelf
        self._start = start

    def take(self, key: str) -> Any:
        return self._shelf.drop((self._start, key))

    def put(self, key: str, state: Any, nbytes: int) -> None:
        self._shelf.put((self._start, key), state, nbytes)

    def get_step(self, step: int) -> Array | None:
        state: Array | None = self._shelf.get((self._start, step))
        if state is not None:
            return state
        try:
            return np.asarray(np.load(self._shelf.folder / f"{self._start}-{step}.npy"))
        except FileNotFoundError:
            return None

    def put_step(self, step: int, state: Array) -> None:
        shelf, start = self._shelf, self._start
        in_memory = shelf.drop((start, step - 2)) is not None
        # A worker's memory dies with it; its files may not.
        if shelf.key.client is not None or not shelf.put((start, step), state, state.nbytes):
            shelf.write(f"{start}-{step}.npy", state)
        if not in_memory:
            (shelf.folder / f"{start}-{step - 2}.npy").unlink(missing_ok=True)


def open_shelf(key: ShelfKey) -> Shelf:
    with _lock:
        shelf = _shelves.get(key.token) or Shelf(key)
        if key.token in _cleared:
            shelf.cleared = True
        else:
            _shelves[key.token] = shelf
        return shelf


def clear_shelf(key: ShelfKey, dask_worker: Worker | None = None) -> None:
    """Clear a shelf, or the files that this process's predecessor left of it."""
    with _lock:
        _cleared.append(key.token)
        (_shelves.pop(key.token, None) or Shelf(key, dask_worker)).clear()


def clear_abandoned(clients: Collection[str]) -> None:
    """Clear the shelves of drivers that died, given the clients that are connected."""
    with _lock:
        for shelf in list(_shelves.values()):
            if shelf.key.client is not None and shelf.key.client not in clients:
                clear_shelf(shelf.key)

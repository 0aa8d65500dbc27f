"""What a process keeps between the passes of a fit: decoded blocks and methods' per-row state.

Noticing that a source has changed between two passes, by a checksum of each block.
"""

import os
import shutil
import socket
import tempfile
import threading
import uuid
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import dask
import numpy as np
import psutil
import scipy.sparse as sp
from distributed import Worker, get_worker

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.memory import cache_room, cached

#: The part of a dataset, the first and last row, and the first column and the width.
Place: TypeAlias = tuple[str, int, int, int, int]

# A prime, so that rows of any width move their values to other places if they are reordered.
WORDS = 2039
_FACTORS = np.random.default_rng(0).integers(2**64, size=WORDS, dtype=np.uint64) | np.uint64(1)


def checksum(rows: Rows) -> int:
    """Return 64 bits that depend on every value, at the speed of memory."""
    arrays = (rows.data, rows.indices, rows.indptr) if sp.issparse(rows) else (rows,)
    return hash(tuple(map(_weighted_sum, arrays)))


def _weighted_sum(array: Array) -> int:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = len(raw) - len(raw) % (8 * WORDS)
    sums = raw[:whole].view(np.uint64).reshape(-1, WORDS).sum(axis=0)
    rest = np.zeros(8 * WORDS, np.uint8)
    rest[: len(raw) - whole] = raw[whole:]
    sums += rest.view(np.uint64)
    # A change in the high bits alone, as of signs, must not be multiplied away.
    return int((sums ^ (sums >> np.uint64(32))) @ _FACTORS)


class Readings:
    """The blocks that one process has read, and those that the driver has yet to hear of."""

    def __init__(self) -> None:
        self._known: dict[Place, tuple[int, Any]] = {}
        self._news: list[tuple[Place, int]] = []

    def compare(self, place: Place, found: int, examine: Callable[[], Any]) -> Any:
        """Return what `examine` says of a block, asking again only if its checksum is new."""
        known = self._known.get(place)
        if known is None or known[0] != found:
            known = self._known[place] = found, examine()
            self._news.append((place, found))
        return known[1]

    def news(self) -> list[tuple[Place, int]]:
        news, self._news = self._news, []
        return news


def refuse_changes(dataset: Dataset, first: dict[Place, int], news: Iterable[Any]) -> None:
    """Compare checksums with the first that any process found."""
    for place, found in news:
        if first.setdefault(place, found) != found:
            name, start, stop = place[:3]
            part = dataset.parts[name]
            cause = (
                f"The source of {name} changed during the fit: rows {start} to {stop} are not as "
                "an earlier pass read them."
            )
            if not part.source.computed:
                raise InputError(f"{cause} Let whatever writes to it finish, or fit to a copy.")
            # A graph may round differently each time that it is computed.
            warnings.warn(f"{cause} Persist or store the dask array.", FitWarning, stacklevel=2)
            return


_lock = threading.RLock()
_caches: dict[str, "BlockCache"] = {}
# A task that outlives its fit must not set up the cache again.
_cleared: deque[str] = deque(maxlen=1024)
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"


@dataclass(frozen=True)
class CacheKey:
    """Names one fit's cache in every process."""

    token: str
    #: The bytes that all the caches of a process may hold together, and its whole budget.
    capacity: int
    budget: int
    #: Whether rows could change before they are read again, and whether blocks are kept meanwhile.
    rereads: bool
    keeps_blocks: bool
    #: The client whose fit this is. None on threads, where no process can be lost.
    client: str | None
    #: The driver's `temporary-directory`, if it has set one.
    temporary_directory: str | None


def new_token() -> str:
    """Return a name for a fit that says which process drives it."""
    return f"{_HOST}-{os.getpid()}-{uuid.uuid4().hex}"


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


class BlockCache:
    """Keeps what comes first until it is full. A cyclic scan would get no hits from eviction."""

    def __init__(self, key: CacheKey, worker: Worker | None = None) -> None:
        self.key = key
        self.folder = _root(key.temporary_directory, worker) / f"mvca-{key.token}"
        self.cleared = False
        self.readings = Readings()
        self._items: dict[Hashable, tuple[Any, int]] = {}

    def get(self, name: Hashable) -> Any:
        return self._items.get(name, (None, 0))[0]

    def put(self, name: Hashable, item: Any, nbytes: int, *, share: float = 1.0) -> bool:
        """Keep the item if that fills no more than a share of the capacity."""
        with _lock:
            self.drop(name)
            room = min(self.key.capacity, cache_room(self.key.budget))
            if self.cleared or (nbytes and cached.total + nbytes > share * room):
                return False
            self._items[name] = item, nbytes
            cached.total += nbytes
            return True

    def drop(self, name: Hashable) -> Any:
        with _lock:
            item, nbytes = self._items.pop(name, (None, 0))
            cached.total -= nbytes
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
        with _lock:
            self.cleared = True
            for name in list(self._items):
                self.drop(name)
        shutil.rmtree(self.folder, ignore_errors=True)


class BlockMemo:
    """One block's part of a cache."""

    def __init__(self, cache: BlockCache, name: str) -> None:
        self._cache = cache
        self._name = name

    def scoped(self, name: str) -> "BlockMemo":
        return BlockMemo(self._cache, f"{self._name}.{name}")

    def take(self, key: str) -> Any:
        return self._cache.drop((self._name, key))

    def put(self, key: str, state: Any, nbytes: int) -> None:
        self._cache.put((self._name, key), state, nbytes)

    def get_step(self, step: int) -> Array | None:
        state: Array | None = self._cache.get((self._name, step))
        if state is not None:
            return state
        try:
            return np.asarray(np.load(self._cache.folder / f"{self._name}-{step}.npy"))
        except FileNotFoundError:
            return None

    def put_step(self, step: int, state: Array) -> None:
        cache, name = self._cache, self._name
        in_memory = cache.drop((name, step - 2)) is not None
        # A worker's memory dies with it; its files may not.
        if cache.key.client is not None or not cache.put((name, step), state, state.nbytes):
            cache.write(f"{name}-{step}.npy", state)
        if not in_memory:
            (cache.folder / f"{name}-{step - 2}.npy").unlink(missing_ok=True)


def open_cache(key: CacheKey) -> BlockCache:
    with _lock:
        cache = _caches.get(key.token) or BlockCache(key)
        if key.token in _cleared:
            cache.cleared = True
        else:
            _caches[key.token] = cache
        return cache


def clear_cache(key: CacheKey, dask_worker: Worker | None = None) -> None:
    """Clear a cache, or the files that this process's predecessor left of it."""
    with _lock:
        _cleared.append(key.token)
        (_caches.pop(key.token, None) or BlockCache(key, dask_worker)).clear()


def clear_abandoned(clients: Collection[str]) -> None:
    """Clear the caches of drivers that died, given the clients that are connected."""
    with _lock:
        for cache in list(_caches.values()):
            if cache.key.client is not None and cache.key.client not in clients:
                clear_cache(cache.key)


def clear_dead_scratch(configured: str | None, worker: Worker | None = None) -> None:
    """Remove the scratch folders of fits whose driver was killed on this machine."""
    for folder in _root(configured, worker).glob(f"mvca-{_HOST}-*-*"):
        driver = folder.name.split("-")[2]
        if driver.isdigit() and not psutil.pid_exists(int(driver)):
            shutil.rmtree(folder, ignore_errors=True)

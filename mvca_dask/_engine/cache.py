"""Each fit's cache in each process, and the checksums that show a source changing during a fit."""

import pickle
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from distributed import Worker

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.process import Cache, release_thread_memory
from mvca_dask._core.settings import scratch_file, scratch_room, scratch_root
from mvca_dask._engine.dataset import Dataset

#: What was read: the name of a dataset's part, start and stop rows, first column and width.
Place: TypeAlias = tuple[str, int, int, int, int]

#: The bytes of a block's Python objects, which matter where blocks are tiny.
BLOCK_OBJECTS = 2048
#: Below this many bytes of blocks a second, a thread reads them faster from a scratch disk.
SLOW_READING = 100e6
#: A checksum adds up 64-bit words in this many sums. It is a prime, so that reordering rows of any
#: width moves their values into other sums.
N_SUMS = 2039
_FACTORS = np.random.default_rng(0).integers(2**64, size=N_SUMS, dtype=np.uint64) | np.uint64(1)

_caches: dict[str, "FitCache"] = {}
# The names of fits that have ended, so that a task that outlives one does not start a new cache.
_ended: deque[str] = deque(maxlen=1024)


@dataclass(frozen=True)
class CacheKey:
    """What a task needs to find its fit's cache in whichever process runs it, or to create it."""

    #: Unique to the fit. It is also the name of the cache's scratch folder.
    name: str
    #: The bytes that all the caches of a process may hold together, and its whole budget.
    capacity: int
    budget: int
    #: Whether the fit reads its rows more than once, and whether it keeps decoded blocks for that.
    rereads: bool
    keeps_blocks: bool
    #: The id of the client that runs the fit. None on threads.
    client: str | None
    #: The driver's ``temporary-directory``, if it has set one.
    temporary_directory: str | None


class DiskCache:
    """Blocks in a scratch file, which has no name and so cannot outlive its process.

    Like `Cache`, it evicts nothing. But on a full disk it gives all its room back.
    """

    #: What all the files of this process hold.
    total_bytes = 0
    _lock = threading.Lock()

    def __init__(self, root: Path) -> None:
        self._root, self._size, self._room, self._closed = root, 0, 0, False
        self._file: IO[bytes] | None = None
        #: How many of each block's columns are here, and where their strips are in the file.
        self._places: dict[Hashable, tuple[int, list[int]]] = {}

    def width(self, name: Hashable) -> int:
        return self._places.get(name, (0, []))[0]

    def get(self, name: Hashable) -> Block | None:
        strips: list[Block] = []
        with self._lock:
            if self._file is None or name not in self._places:
                return None
            for offset in self._places[name][1]:
                self._file.seek(offset)
                strips.append(pickle.load(self._file))
        if len(strips) == 1:
            return strips[0]
        return replace(strips[0], rows=np.hstack([strip.rows for strip in strips]))

    def put(self, name: Hashable, block: Block, first_column: int, budget: int | None) -> None:
        """Keep a block, or its next strip of columns, if ``mvca.disk`` leaves room."""
        try:
            with self._lock:
                width, offsets = self._places.get(name, (0, [])) if first_column else (0, [])
                if self._closed or budget == 0 or width != first_column:
                    return
                if self._file is None:
                    self._file = scratch_file(str(self._root))
                    self._room = scratch_room(self._root, budget, DiskCache.total_bytes)
                if DiskCache.total_bytes + block.nbytes + BLOCK_OBJECTS <= self._room:
                    offset = self._file.seek(self._size)
                    pickle.dump(block, self._file, protocol=5)
                    self._file.flush()
                    self._places[name] = width + block.rows.shape[1], [*offsets, offset]
                    self._size = self._file.tell()
                    DiskCache.total_bytes += self._size - offset
        except OSError:
            self.close()

    def close(self) -> None:
        with self._lock, suppress(OSError):  # Closing tries a failed write again.
            DiskCache.total_bytes -= self._size
            self._size, self._closed, self._places = 0, True, {}
            if self._file is not None:
                self._file.close()


class FitCache(Cache):
    """A cache with a `disk` for what it refuses, and the checksum of each block that was read."""

    def __init__(self, key: CacheKey, worker: Worker | None = None) -> None:
        folder = scratch_root(key.temporary_directory, worker) / key.name
        super().__init__(key.capacity, key.budget, folder, on_worker=key.client is not None)
        self.key, self.disk = key, DiskCache(folder.parent)
        #: For the memos of a sample on disk, which the next pass over the matrix drops.
        self.of_sample = Cache(key.capacity, key.budget, None)
        self._seconds_reading, self._bytes_read = 0.0, 0
        self._checked: dict[Place, tuple[int, np.dtype[Any]]] = {}
        self._unreported: list[tuple[Place, int]] = []

    def has_block(self, name: Hashable, n_columns: int) -> bool:
        return self.get(name) is not None or self.disk.width(name) == n_columns

    def clear(self) -> None:
        super().clear()
        self.of_sample.clear()
        self.disk.close()

    def reads_slowly(self, seconds: float, nbytes: int) -> bool:
        """Count one more block's reading, and return whether scratch has been proved faster."""
        self._seconds_reading += seconds
        self._bytes_read += nbytes
        return self._seconds_reading > 1 + self._bytes_read / SLOW_READING

    def check_once(self, place: Place, rows: Rows, check: Callable[[Rows], Rows]) -> Rows:
        """Return ``check(rows)``, which may widen them, but skip the check if they are unchanged.

        The time that this saves pays for the checksum.
        """
        found, known = checksum(rows), self._checked.get(place)
        if known is not None and known[0] == found:
            return rows.astype(known[1], copy=False)
        rows = check(rows)
        self._checked[place] = found, rows.dtype
        self._unreported.append((place, found))
        return rows

    def new_checksums(self) -> list[tuple[Place, int]]:
        """Return the checksums that have not yet been sent to the driver."""
        checksums, self._unreported = self._unreported, []
        return checksums


def open_cache(key: CacheKey) -> FitCache:
    with Cache.lock:
        cache = _caches.get(key.name) or FitCache(key)
        if key.name in _ended:
            cache.clear()
        else:
            _caches[key.name] = cache
        return cache


def clear_cache(key: CacheKey, dask_worker: Worker | None = None) -> None:
    """Clear a fit's cache, including any files left by a dead worker that this one replaced."""
    with Cache.lock:
        _ended.append(key.name)
        (_caches.pop(key.name, None) or FitCache(key, dask_worker)).clear()
    release_thread_memory(key.budget)


def clear_abandoned(clients: Collection[str]) -> None:
    """Clear the caches of drivers that died, given the clients that are still connected."""
    with Cache.lock:
        for cache in list(_caches.values()):
            if cache.key.client is not None and cache.key.client not in clients:
                clear_cache(cache.key)


def checksum(rows: Rows) -> int:
    """Return 64 bits that depend on every value. It takes about as long as reading them."""
    arrays = (rows.data, rows.indices, rows.indptr) if sp.issparse(rows) else (rows,)
    return hash(tuple(map(_weighted_sum, arrays)))


def _weighted_sum(array: Array) -> int:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = len(raw) - len(raw) % (8 * N_SUMS)
    sums = raw[:whole].view(np.uint64).reshape(-1, N_SUMS).sum(axis=0)
    rest = np.zeros(8 * N_SUMS, np.uint8)
    rest[: len(raw) - whole] = raw[whole:]
    sums += rest.view(np.uint64)
    # Fold the high bits down, or the products' overflow could hide a change of signs.
    return int((sums ^ (sums >> np.uint64(32))) @ _FACTORS)


def refuse_changes(
    dataset: Dataset, first: dict[Place, int], checksums: Iterable[tuple[Place, int]]
) -> None:
    """Compare new checksums with the `first` that any process found, and add those that are new."""
    for place, found in checksums:
        if first.setdefault(place, found) != found:
            name, start, stop = place[:3]
            cause = (
                f"The source of {name} changed during the fit: rows {start} to {stop} are not as "
                "an earlier pass read them."
            )
            if not dataset.parts[name].source.computed:
                raise InputError(f"{cause} Let whatever writes to it finish, or fit to a copy.")
            # Only a warning, since a dask array may round differently each time it is computed.
            warnings.warn(f"{cause} Persist or store the dask array.", FitWarning, stacklevel=2)
            return

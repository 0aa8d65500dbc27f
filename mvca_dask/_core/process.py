"""What a solver may use between its passes: a process's threads and memory, and the workers."""

import ctypes
import os
import platform
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (threadpoolctl finds only the libraries that are loaded)
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from mvca_dask._core.errors import InputError

T = TypeVar("T")

#: The share of unused memory that caches may fill. The allocator holds on to some of the rest.
CACHE_SHARE = 0.85
THREAD_NAME = "mvca-task"


@dataclass(frozen=True)
class Workspace:
    """What a solver may use of this process between its passes. The default serves outside fits."""

    n_threads: int = 1
    budget: int = 2**32
    #: The `Needs` that the fit was planned for.
    needs: Any = None
    #: A name for scratch folders to begin with. None keeps everything in memory.
    scratch: Path | None = None
    #: Shows a phase of so many rows, and returns the function that is told of finished rows.
    start_phase: Callable[[str, int], Callable[[int], None]] = lambda *_: lambda _: None
    show_objective: Callable[[float], None] = lambda _: None
    #: On a cluster, it has the workers map a function over a list.
    run_calls: Callable[[Any, Any], list[Any]] | None = None
    #: Has the engine make a pass that no other solver shares.
    run_pass: Callable[[Any], Any] | None = None


workspace = ContextVar("workspace", default=Workspace())  # noqa: B039  (it is immutable)


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value until the ``with`` block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def show_objective(value: float) -> None:
    workspace.get().show_objective(value)


def map_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Return ``function(item)`` for each item, computed on the fit's threads.

    Each call gets one BLAS thread. Calls share memory, so they may fill parts of one array.
    """
    items, outer = list(items), workspace.get()
    # A call that waited for threads of the same pool could wait for ever.
    inner = replace(outer, n_threads=1)

    def call(item: Any) -> T:
        with set_to(workspace, inner), one_blas_thread():
            return function(item)

    with one_blas_thread():
        if outer.n_threads == 1 or len(items) <= 1:
            return list(map(function, items))
        pool = thread_pool(outer.n_threads, os.getpid())
        if len(items) > outer.n_threads:
            return list(pool.map(call, items))
        # Waking a thread takes longer than some calls do, so this thread makes the first call.
        others = pool.map(call, items[1:])
        with set_to(workspace, inner):
            return [function(items[0]), *others]


def map_workers(function: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
    """Give ``function(item)`` for each item, in order. Each worker takes a share of the items.

    The function must pickle, and has an effect only by what it returns: that includes the state of
    a random generator. Bind what is large to it, since it is sent once. It may use `solve_on` and
    `map_threads`. With no cluster, or on a worker, each call is made as its result is taken.
    """
    run_calls = workspace.get().run_calls
    return map(function, items) if run_calls is None else run_calls(function, items)


def on_worker(function: Callable[..., T], *arguments: Any) -> T:
    """Return ``function(*arguments)``. On a cluster, one worker computes it on all its threads."""
    (result,) = map_workers(lambda _: function(*arguments), [None])
    return result


@cache
def thread_pool(n_threads: int, process_id: int) -> ThreadPoolExecutor:
    """Return the pool that all fits share, since each new thread would hoard freed memory.

    The process's id is an argument so that a forked child gets a pool of its own.
    """
    return ThreadPoolExecutor(n_threads, thread_name_prefix=f"{THREAD_NAME}-{process_id}")


class SharedSetting:
    """A process-wide setting: the first thread to enter applies it, and the last out undoes it."""

    def __init__(self, apply: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply, self._undo = apply, ExitStack()
        self._lock, self._n_users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_users:
                self._undo.enter_context(self._apply())
            self._n_users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_users -= 1
            if not self._n_users:
                self._undo.close()


@cache
def _blas_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the BLAS libraries whose thread limit is per thread (OpenMP), and the others."""
    found = ThreadpoolController().select(user_api="blas")
    others = [lib["filepath"] for lib in found.info() if lib.get("threading_layer") != "openmp"]
    return found.select(threading_layer="openmp"), found.select(filepath=others)


@SharedSetting
@contextmanager
def _process_wide_blas_limit() -> Iterator[None]:
    libraries = _blas_libraries()[1]
    limit = libraries.limit(limits=1)
    # threadpoolctl obeys only the thread that set a limit, until that leaves a `with` block.
    # The empty blocks let another thread restore this limit, or set the next.
    with libraries.limit():
        pass
    try:
        yield
    finally:
        limit.restore_original_limits()
        with libraries.limit():
            pass


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS from starting threads of its own, while ours occupy the cores."""
    with _process_wide_blas_limit, ExitStack() as stack:
        if len(per_thread := _blas_libraries()[0]):
            stack.enter_context(per_thread.limit(limits=1))
        yield


@cache
def glibc() -> Any:
    """Return the C library if it is glibc, whose allocator we tune, and otherwise None."""
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


def release_memory() -> None:
    """Return freed memory to the system. glibc would keep it for the thread that allocated it."""
    if libc := glibc():
        libc.malloc_trim(0)


def release_thread_memory(budget: int) -> None:
    """Return what this thread has freed, if that matters beside the budget. It takes about 3 ms.

    glibc gives each further thread a heap, and `release_memory` leaves up to 64 MiB at its end.
    """
    is_further = threading.current_thread() is not threading.main_thread()
    if budget < 2**30 and is_further and (libc := glibc()):
        # Claim that end in pieces too small to be mapped separately, and free all but the last.
        # They are never written to, so they are addresses and not memory in use.
        *pieces, last = (libc.malloc(2**16) for _ in range(2**10))
        for piece in pieces:
            libc.free(piece)
        release_memory()
        libc.free(last)


class _Ledger:
    """The bytes that fits, or tasks, have reserved. A newcomer waits until its own fit too."""

    def __init__(self, name: str) -> None:
        self.held: list[int] = []
        self.n_waiting = 0
        self.changed = threading.Condition()
        self.inside = ContextVar(name, default=False)

    @contextmanager
    def holding(self, nbytes: int, room: Callable[[], int]) -> Iterator[None]:
        # Work inside a task, or inside other work on this ledger, would wait for itself.
        nested = self.inside.get() or tasks.inside.get()
        with self.changed:
            self.n_waiting += 1
            try:
                self.changed.wait_for(
                    lambda: nested or not self.held or sum(self.held) + nbytes <= room()
                )
            finally:
                self.n_waiting -= 1
            self.held.append(nbytes)
        try:
            with set_to(self.inside, True):
                yield
        finally:
            with self.changed:
                self.held.remove(nbytes)
                self.changed.notify_all()


_fits, tasks = _Ledger("fit"), _Ledger("task")


@contextmanager
def reserve_for_fit(nbytes: int, budget: int) -> Iterator[None]:
    """Wait until a fit's memory fits in the budget, beside the other fits and the caches."""
    with _fits.holding(nbytes, lambda: budget - Cache.total_bytes):
        try:
            yield
        finally:
            if _fits.n_waiting:
                release_memory()


class Cache:
    """What one process keeps from one pass of a fit to the next: blocks, and state for their rows.

    It keeps what comes first until it is full, and evicts nothing. Passes go through the blocks in
    a cycle, so evicting the least recently used would always drop a block just before its turn.
    """

    #: What all the caches of this process hold. `capacity` limits this total.
    total_bytes = 0
    lock = threading.RLock()

    def __init__(
        self, capacity: int, budget: int, folder: Path | None, *, on_worker: bool = False
    ) -> None:
        self._capacity, self._budget = capacity, budget
        self.folder, self.on_worker = folder, on_worker
        self.cleared = False
        self._items: dict[Hashable, tuple[Any, int]] = {}

    def get(self, name: Hashable) -> Any:
        return self._items.get(name, (None, 0))[0]

    def put(self, name: Hashable, item: Any, nbytes: int, *, share: float = 1.0) -> bool:
        """Keep the item if at most `share` of the capacity is then full. Return whether it is."""
        with self.lock:
            self.pop(name)
            room = min(self._capacity, CACHE_SHARE * (self._budget - sum(_fits.held)))
            if self.cleared or (nbytes and Cache.total_bytes + nbytes > share * room):
                return False
            self._items[name] = item, nbytes
            Cache.total_bytes += nbytes
            return True

    def pop(self, name: Hashable) -> Any:
        with self.lock:
            item, nbytes = self._items.pop(name, (None, 0))
            Cache.total_bytes -= nbytes
            return item

    def drop_items(self) -> None:
        with self.lock:
            for name in list(self._items):
                self.pop(name)

    def clear(self) -> None:
        """Drop the items and the files, and keep nothing from now on."""
        self.cleared = True
        self.drop_items()
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the cache's folder, to write files in."""
        assert self.folder is not None
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield self.folder
        except OSError as error:
            raise InputError(
                f"Cannot write scratch files in {self.folder.parent}: {error}. Set Dask's "
                "temporary-directory to a folder with more room."
            ) from error
        finally:
            if self.cleared:  # The fit ended during the write.
                self.clear()


@dataclass(frozen=True)
class Memo:
    """One block's part of a cache, where a method may leave per-row state for its next pass.

    The state can be lost at any time, so the method must be able to compute it again.
    """

    cache: Cache
    name: str

    def scoped(self, name: str) -> "Memo":
        """Return a separate memo, for part of the rows or for one of several solvers."""
        return Memo(self.cache, f"{self.name}.{name}")

    def take(self, key: str) -> Any:
        """Remove and return what was left under the key, or None."""
        return self.cache.pop((self.name, key))

    def put(self, key: str, state: Any, nbytes: int) -> None:
        """Keep the state if there is room in memory."""
        self.cache.put((self.name, key), state, nbytes)

    def get_step(self, step: int) -> NDArray[Any] | None:
        """Return the array that was saved for an iteration, or None."""
        state: NDArray[Any] | None = self.cache.get((self.name, step))
        if state is not None or self.cache.folder is None:
            return state
        try:
            return np.asarray(np.load(self.cache.folder / f"{self.name}-{step}.npy"))
        except FileNotFoundError:
            return None

    def put_step(self, step: int, state: NDArray[Any]) -> None:
        """Save an array that is costly to lose, on disk if need be. Two iterations are kept."""
        cache, name = self.cache, self.name
        was_in_memory = cache.pop((name, step - 2)) is not None
        # A worker's memory is lost if the worker dies, but its files may survive.
        in_memory = not cache.on_worker and cache.put((name, step), state, state.nbytes)
        if cache.cleared or cache.folder is None:
            return
        if not in_memory:
            # Another worker on this host may delete the folder, as the fit ends.
            with cache.writing() as folder, suppress(FileNotFoundError):
                with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                    np.save(file, state)
                Path(file.name).replace(folder / f"{name}-{step}.npy")
        if not was_in_memory:
            with suppress(OSError):  # There may be no such step.
                (cache.folder / f"{name}-{step - 2}.npy").unlink()

"""Lets a worker reuse the memory of one block for the next.

Dask starts its workers with glibc set to return freed memory at once. Every block and every
temporary then faults its pages in afresh, which makes a pass take about half as long again.

One budget for the process, however many fits run in it, and one BLAS thread for each task.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks)
from distributed import get_worker
from threadpoolctl import ThreadpoolController

# From malloc.h and mallopt(3). The large values are where glibc's own thresholds settle.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
USUAL_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD = 2**17, 2**25


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for a while. Afterwards return it, and restore the worker's settings."""
    trim = None
    with suppress(ValueError):  # This is not a worker.
        if get_worker().nanny and platform.libc_ver()[0] == "glibc":
            trim = os.environ.get("MALLOC_TRIM_THRESHOLD_")
    if not trim:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)
    try:
        yield
    finally:
        mapped = os.environ.get("MALLOC_MMAP_THRESHOLD_", USUAL_MMAP_THRESHOLD)
        libc.mallopt(M_MMAP_THRESHOLD, int(mapped))
        libc.mallopt(M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)


def release_memory() -> None:
    """Return freed memory to the system, where another thread's arena could not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


# What the allocator keeps of freed blocks counts against the budget too.
CACHE_SHARE = 0.85


class _Account:
    """Bytes that are in use, and that others may wait for."""

    def __init__(self, name: str) -> None:
        self.held: list[int] = []
        self.n_waiting = 0
        self.changed = threading.Condition()
        #: Work within work that holds bytes never waits, since it would wait for itself.
        self.inside = ContextVar(name, default=False)

    @contextmanager
    def holding(self, nbytes: int, limit: int, other_bytes: "CachedBytes") -> Iterator[None]:
        with self.changed:
            self.n_waiting += 1
            try:
                self.changed.wait_for(
                    lambda: (
                        not self.held
                        or self.inside.get()
                        or _tasks.inside.get()
                        or sum(self.held) + other_bytes.total + nbytes <= limit
                    )
                )
            finally:
                self.n_waiting -= 1
            self.held.append(nbytes)
        token = self.inside.set(True)
        try:
            yield
        finally:
            self.inside.reset(token)
            with self.changed:
                self.held.remove(nbytes)
                self.changed.notify_all()


class CachedBytes:
    total = 0


_fits, _tasks = _Account("fit"), _Account("task")
#: What all the caches of this process hold.
cached = CachedBytes()


@contextmanager
def reserved(nbytes: int, budget: int) -> Iterator[None]:
    """Wait until a fit's own memory fits beside that of the other fits in this process."""
    with _fits.holding(nbytes, budget, cached):
        try:
            yield
        finally:
            if _fits.n_waiting:
                release_memory()


def cache_room(budget: int) -> float:
    """Return what the fits under way leave of a budget for caches."""
    return CACHE_SHARE * (budget - sum(_fits.held))


def inside_task() -> bool:
    return _tasks.inside.get()


@contextmanager
def admitted(nbytes: int, limit: int) -> Iterator[None]:
    """Wait until this task's bytes fit beside those of the tasks at work."""
    with _tasks.holding(nbytes, limit, CachedBytes()), one_blas_thread(), ExitStack() as own:
        if len(per_thread := _blas()[0]):
            own.enter_context(per_thread.limit(limits=1))
        yield


_settings, _settings_lock, _n_users = ExitStack(), threading.Lock(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The first to enter changes the process's settings, and the last to leave restores them."""
    global _n_users
    with _settings_lock:
        if not _n_users:
            _settings.callback(_give_up_control)
            _settings.callback(_blas()[1].limit(limits=1).restore_original_limits)
            _give_up_control()
            _settings.enter_context(reusing_memory())
        _n_users += 1
    try:
        yield
    finally:
        with _settings_lock:
            _n_users -= 1
            if not _n_users:
                _settings.close()


def _give_up_control() -> None:
    # threadpoolctl obeys only the thread that set a limit, until that leaves a `with` block.
    with _blas()[1].limit():
        pass


@cache
def _blas() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the libraries whose limit is each thread's own, and those with one for all."""
    found = ThreadpoolController().select(user_api="blas")
    shared = [lib["filepath"] for lib in found.info() if lib.get("threading_layer") != "openmp"]
    return found.select(threading_layer="openmp"), found.select(filepath=shared)

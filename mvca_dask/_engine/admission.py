"""Admits a process's tasks to work: within the budget, and with one BLAS thread each."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller looks)
from threadpoolctl import ThreadpoolController

from mvca_dask._engine.allocator import reusing_memory

_changed = threading.Condition()
_held: list[int] = []
_settings = ExitStack()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def admitted(nbytes: int, limit: int) -> Iterator[None]:
    """Wait until this task's bytes fit beside those of the tasks at work."""
    with _changed:
        _changed.wait_for(lambda: not _held or sum(_held) + nbytes <= limit)
        if not _held:
            _settings.enter_context(_blas().limit(limits=1))
            _settings.enter_context(reusing_memory())
        _held.append(nbytes)
    try:
        yield
    finally:
        with _changed:
            _held.remove(nbytes)
            if not _held:
                _settings.close()
            _changed.notify_all()

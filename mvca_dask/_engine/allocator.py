"""Lets a worker reuse the memory of one block for the next.

Dask starts its workers with glibc set to return freed memory at once. Every block and every
temporary then faults its pages in afresh, which makes a pass take about half as long again.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import get_worker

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

"""The one policy for compiled kernels.

Kernels take plain arrays, allocate nothing and use no array expressions, which keeps their
compilation short. Tasks hold the Python functions that call them, never a kernel itself.

One kernel for dense and sparse rows: the few steps that differ are chosen as it compiles.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
import scipy.sparse as sp
from numba import types
from numba.extending import overload

from mvca_dask._core.block import Array, Rows

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough for sums to vectorise. The rest of `fastmath` would assume away NaN and infinity.
OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}
IMPORT = re.compile(r"^from (mvca_dask[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def kernel(function: Function) -> Function:
    """Compile a function on its first call, and keep the result on disk where that is allowed."""
    # numba names its cache after the function, and would notice changes in its own file alone.
    function.__qualname__ += f"_{_sources_digest(function.__module__)}"
    uncached = numba.njit(**OPTIONS)(function)
    try:
        cached = numba.njit(cache=True, **OPTIONS)(function)
    except RuntimeError:  # no folder is writable
        return cast(Function, uncached)
    if cached is not function:  # As it is where numba is switched off.
        cached.compile = partial(_compile, cached, cached.compile, uncached)
    return cast(Function, cached)


def _compile(cached: Any, compile_or_load: Any, uncached: Any, types: Any) -> Any:
    """Compile a kernel for some types, even if its cache is damaged or cannot be written."""
    try:
        return compile_or_load(types)
    except Exception:  # noqa: BLE001  (a damaged pickle can raise anything)
        # numba keeps a kernel that it compiled and then failed to save.
        if tuple(types) not in cached.overloads:
            uncached.compile(types)  # A fault of the kernel's own is raised again here.
            cached.add_overload(uncached.overloads[tuple(types)])
        # Without the index, the next process compiles the kernel and saves it afresh.
        with suppress(OSError):
            for index in Path(cached.stats.cache_path).glob(f"*.{cached.__qualname__}-*.nbi"):
                index.unlink()
        return cached.overloads[tuple(types)].entry_point


@cache
def _sources_digest(module: str) -> str:
    """Return a digest of a module's source, and of the package's that it imports at any remove."""
    sources, waiting = {}, [module]
    while waiting:
        if (name := waiting.pop()) not in sources and name in sys.modules:
            sources[name] = source = inspect.getsource(sys.modules[name])
            for package, names in IMPORT.findall(source):
                waiting += [package, *(f"{package}.{leaf}" for leaf in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def inlined(function: Function) -> Function:
    """Mark a part of a kernel. It is compiled once, within its caller."""
    return cast(Function, numba.njit(inline="always", **OPTIONS)(function))


class Csr(NamedTuple):
    indptr: Array
    indices: Array
    data: Array


#: Rows as a kernel takes them: a 2-D array or a `Csr`.
KernelRows = Any


def for_kernel(rows: Rows) -> KernelRows:
    if sp.issparse(rows):
        return Csr(*map(read_only, (rows.indptr, rows.indices, rows.data)))
    return read_only(rows)


def read_only(array: Array) -> Array:
    """Return a view. numba would compile a kernel anew for each mix of writable arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def by_layout(dense: Callable[..., Any], sparse: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for kernels that is one or the other, by its first argument."""

    def either(*arguments: Any) -> Any:
        raise NotImplementedError("This runs only inside a kernel.")

    options: Any = {**OPTIONS, "forceinline": True}

    @overload(either, jit_options=options, strict=False)
    def choose(*arguments: Any) -> Callable[..., Any]:
        return dense if isinstance(arguments[0], types.Array) else sparse

    return either

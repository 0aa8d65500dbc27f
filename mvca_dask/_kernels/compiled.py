"""How numba compiles and caches the package's kernels.

A kernel takes plain arrays, allocates nothing and uses no array expressions, which keeps its
compilation short. A task holds the Python function that calls a kernel, never the kernel itself.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])

# These `fastmath` flags let sums vectorise. The others would assume that there is no NaN or inf.
OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}
IMPORT = re.compile(r"^from (mvca_dask[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def kernel(function: Function) -> Function:
    """Compile a function on its first call, and keep the result on disk where that is allowed."""
    # numba notices a change in the function's own file, but not in helpers from other files. It
    # names the cache after the function, so put a digest of all those files in the name.
    function.__qualname__ += f"_{_sources_digest(function.__module__)}"
    uncached = numba.njit(**OPTIONS)(function)
    try:
        cached = numba.njit(cache=True, **OPTIONS)(function)
    except RuntimeError:  # no folder is writable
        return cast(Function, uncached)
    if cached is not function:  # NUMBA_DISABLE_JIT returns the function itself.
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
    """Hash a module's source, and that of all our modules that it imports, directly or not."""
    sources, waiting = {}, [module]
    while waiting:
        if (name := waiting.pop()) not in sources and name in sys.modules:
            sources[name] = source = inspect.getsource(sys.modules[name])
            for package, names in IMPORT.findall(source):
                waiting += [package, *(f"{package}.{leaf}" for leaf in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def inlined(function: Function) -> Function:
    """Mark a helper that is compiled as part of each kernel that calls it."""
    return cast(Function, numba.njit(inline="always", **OPTIONS)(function))


def by_layout(dense: Callable[..., Any], sparse: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for kernels: `dense` if its first argument is an array, else `sparse`.

    The choice is made at compile time, so one kernel can serve both kinds of rows.
    """

    def either(*arguments: Any) -> Any:
        raise NotImplementedError("This runs only inside a kernel.")

    options: Any = {**OPTIONS, "forceinline": True}

    @overload(either, jit_options=options, strict=False)
    def choose(*arguments: Any) -> Callable[..., Any]:
        return dense if isinstance(arguments[0], types.Array) else sparse

    return either

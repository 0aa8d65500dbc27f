"""The one policy for compiled kernels.

Kernels take plain arrays, allocate nothing and use no array expressions, which keeps their
compilation short. Tasks hold the Python functions that call them, never a kernel itself.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba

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
    try:
        return cast(Function, numba.njit(cache=True, **OPTIONS)(function))
    except RuntimeError:  # no folder is writable
        return cast(Function, numba.njit(**OPTIONS)(function))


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

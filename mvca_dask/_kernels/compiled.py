"""The one policy for compiled kernels.

Kernels take plain arrays, allocate nothing and use no array expressions, which keeps their
compilation short. Tasks hold the Python functions that call them, never a kernel itself.
"""

from collections.abc import Callable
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


def kernel(function: Function) -> Function:
    """Compile a function on its first call, and keep the result on disk where that is allowed."""
    try:
        return cast(Function, numba.njit(cache=True, **OPTIONS)(function))
    except RuntimeError:  # no folder is writable
        return cast(Function, numba.njit(**OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Mark a part of a kernel. It is compiled once, within its caller."""
    return cast(Function, numba.njit(inline="always", **OPTIONS)(function))

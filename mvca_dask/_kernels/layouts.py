"""One kernel for dense and sparse rows: the few steps that differ are chosen as it compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numba import types
from numba.extending import overload

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import OPTIONS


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

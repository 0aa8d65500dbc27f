"""Arrays that the caller holds: NumPy's, SciPy's and dask's, and their like."""

import sys
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import is_dask_collection

from mvca_dask._core.errors import InputError


def as_array(source: Any) -> Any:
    """Return a NumPy, SciPy or dask array of known shape, copying only what must change."""
    if sp.issparse(source):
        return source if source.ndim == 2 else source.toarray()
    if is_instance(source, "sparse", "SparseArray"):
        return source.asformat("coo").tocsr()
    if isinstance(source, da.Array):
        # On a copy, because it changes the array that it is called on.
        return source.copy().compute_chunk_sizes() if np.isnan(source.size) else source
    if is_dask_collection(source):
        raise InputError(f"A {type(source).__name__} is not an array. Make a dask array of it.")
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.result_type(source.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(source)
        array = array.astype(np.float64) if array.dtype == object and array.ndim else array
    except (TypeError, ValueError) as error:
        raise InputError(f"The input is not an array of numbers: {error}") from error
    if array.ndim < 2 and array.dtype.kind in "OSUV":
        raise InputError(
            f"Expected an array of numbers, or the path of one file or store, but this "
            f"{type(source).__name__} is neither."
        )
    return array


def is_instance(source: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(source, tuple(getattr(library, c) for c in classes if hasattr(library, c)))

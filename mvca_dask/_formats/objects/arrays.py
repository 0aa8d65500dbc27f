"""Arrays that the caller holds: NumPy's, SciPy's and dask's, and their like."""

import sys
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import is_dask_collection

from mvca_dask._core.errors import InputError
from mvca_dask._sources.stored import sound


def as_array(source: Any) -> Any:
    """Return a NumPy, SciPy or dask array of known shape, copying only what must change."""
    if sp.issparse(source):
        try:
            return sound(source) if source.ndim == 2 else source.toarray()
        except ValueError as error:
            raise InputError(f"The sparse matrix is corrupt: {error}.") from None
    if is_instance(source, "sparse", "SparseArray"):
        if source.ndim != 2 or source.fill_value != 0:
            raise InputError(
                "A sparse array must have 2 axes and a fill value of 0. Use todense()."
            )
        return source.asformat("coo").tocsr()
    if isinstance(source, da.Array):
        # On a copy, because it changes the array that it is called on.
        return source.copy().compute_chunk_sizes() if np.isnan(source.size) else source
    if is_dask_collection(source):
        raise InputError(f"A {type(source).__name__} is not an array. Make a dask array of it.")
    if _gives_no_rows(source):
        raise InputError(
            f"This {type(source).__name__} is not an array, and its items are not rows of numbers. "
            "Join its parts, and pass one array, file or store."
        )
    try:
        # netCDF4's variables, and lists of rows, may hold masks that `asarray` would drop.
        masked = isinstance(source, list | tuple) and any(map(np.ma.isMaskedArray, source))
        array = np.ma.asarray(source) if masked else np.asanyarray(source)
        array = array.astype(np.float64) if array.dtype == object and array.ndim else array
        if np.ma.isMaskedArray(array):
            array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
        array = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"The input is not an array of numbers: {error}") from error
    if array.ndim < 2 and array.dtype.kind in "OSUV":
        raise InputError(
            f"Expected an array of numbers, or the path of a file or store, but this "
            f"{type(source).__name__} is neither."
        )
    return array


def _gives_no_rows(source: Any) -> bool:
    """Return whether indexing gives only more of the same, which NumPy would unwrap for ever."""
    item = source[0] if isinstance(source, list | tuple) and source else source
    if hasattr(item, "__array__") or len(getattr(item, "shape", ())) < 2:
        return False
    try:
        return len(item[0].shape) == len(item.shape)
    except (TypeError, LookupError, AttributeError, NotImplementedError):
        return False


def is_instance(source: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(source, tuple(getattr(library, c) for c in classes if hasattr(library, c)))

"""Arrays that the caller holds: NumPy's, SciPy's, dask's and zarr's, and their like."""

import sys
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import is_dask_collection

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Catalog, unlabelled


def read_object(source: Any, options: ReadOptions) -> Catalog:
    """Return the variables of an object. Its library is imported only if the caller has."""
    if _is(source, "pandas", "DataFrame", "Series") or _is(
        source, "dask.dataframe", "DataFrame", "Series"
    ):
        from mvca_dask._formats.objects.frames import read_frame

        return {"": read_frame(source, options)}
    options.refuse_table_options(f"a {type(source).__name__}")
    if _is(source, "xarray", "DataArray", "Dataset"):
        from mvca_dask._formats.objects.xarray import read_xarray

        return read_xarray(source)
    if _is(source, "zarr", "Array", "Group"):
        from mvca_dask._formats.zarr.store import read_node

        return read_node(source)
    if _is(source, "zarr.abc.store", "Store"):
        import zarr

        return read_object(zarr.open(source, mode="r"), options)
    if _is(source, "anndata", "AnnData"):
        from mvca_dask._formats.objects.anndata import read_anndata

        return read_anndata(source)
    if _is(source, "h5py", "Dataset", "Group"):
        from mvca_dask._formats.hdf5 import read_node as read_hdf5_node

        return read_hdf5_node(source)
    if _is(source, "nibabel", "Nifti1Image", "Nifti2Image"):
        from mvca_dask._formats.nifti import read_image

        return {"": read_image(source)}
    return {"": unlabelled(as_array(source))}


def location_of(source: Any) -> Location | None:
    """Return the file or store behind an object, where the object tells."""
    path = None
    if _is(source, "zarr", "Array", "Group") or _is(source, "zarr.abc.store", "Store"):
        store = getattr(source, "store", source)
        if hasattr(store, "fs"):
            path = store.fs.unstrip_protocol(store.path)
        else:
            path = getattr(store, "root", None) or getattr(store, "path", None)
    elif _is(source, "xarray", "DataArray", "Dataset"):
        path = source.encoding.get("source")
    elif _is(source, "h5py", "Dataset", "Group"):
        path = source.file.filename
    elif _is(source, "nibabel", "Nifti1Image", "Nifti2Image"):
        path = source.get_filename()
    elif isinstance(source, np.memmap) or _is(source, "anndata", "AnnData"):
        path = source.filename
    return Location.of(path) if path else None


def as_array(source: Any) -> Any:
    """Return a NumPy, SciPy or dask array of known shape, copying only what must change."""
    if sp.issparse(source):
        return source if source.ndim == 2 else source.toarray()
    if _is(source, "sparse", "SparseArray"):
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


def _is(source: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(source, tuple(getattr(library, c) for c in classes if hasattr(library, c)))

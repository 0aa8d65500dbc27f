"""Choose the reader of an object. A library is imported only if the caller has imported it."""

from typing import Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._formats.objects.arrays import as_array, is_instance
from mvca_dask._formats.options import ReadOptions
from mvca_dask._sources.location import Location, retrying
from mvca_dask._sources.variable import Catalog, unlabelled


def read_object(source: Any, options: ReadOptions) -> Catalog:
    if is_instance(source, "pandas", "DataFrame", "Series") or is_instance(
        source, "dask.dataframe", "DataFrame", "Series"
    ):
        from mvca_dask._formats.objects.frames import read_frame

        return {"": read_frame(source, options)}
    options.refuse_table_options(f"a {type(source).__name__}")
    if is_instance(source, "xarray", "DataArray", "Dataset"):
        from mvca_dask._formats.objects.xarray import read_xarray

        return read_xarray(source)
    if is_instance(source, "zarr", "Array", "Group"):
        from mvca_dask._formats.zarr_store import read_node

        return read_node(source)
    if is_instance(source, "zarr.abc.store", "Store"):
        from mvca_dask._formats.zarr_store import open_node

        if (node := retrying(lambda: open_node(source), "The zarr store")) is None:
            raise InputError("The zarr store holds no array or group.")
        return read_object(node, options)
    if is_instance(source, "anndata", "AnnData"):
        from mvca_dask._formats.objects.anndata import read_anndata

        return read_anndata(source, lambda element: read_object(element, options)[""])
    if is_instance(source, "anndata.abc", "CSRDataset", "CSCDataset"):
        return read_object(source.group, options)
    if is_instance(source, "h5py", "Dataset", "Group"):
        from mvca_dask._formats.hdf5 import read_node as read_hdf5_node

        return read_hdf5_node(source)
    if is_instance(source, "nibabel", "AnalyzeImage"):
        from mvca_dask._formats.nifti import read_image

        return {"": read_image(source)}
    return {"": unlabelled(as_array(source))}


def location_of(source: Any) -> Location | None:
    """Return the file or store behind an object, where the object tells."""
    path = None
    if is_instance(source, "anndata.abc", "CSRDataset", "CSCDataset"):
        source = source.group
    if is_instance(source, "zarr", "Array", "Group") or is_instance(
        source, "zarr.abc.store", "Store"
    ):
        store = getattr(source, "store", source)
        if hasattr(store, "fs"):
            path = store.fs.unstrip_protocol(store.path)
        else:
            path = getattr(store, "root", None) or getattr(store, "path", None)
    elif is_instance(source, "xarray", "DataArray", "Dataset"):
        path = source.encoding.get("source")
    elif is_instance(source, "h5py", "Dataset", "Group"):
        path = source.file.filename
    elif is_instance(source, "nibabel", "AnalyzeImage"):
        path = source.get_filename()
    elif isinstance(source, np.memmap) or is_instance(source, "anndata", "AnnData"):
        path = source.filename
    return Location.of(path) if path else None

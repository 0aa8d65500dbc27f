"""One reader a format. Each is imported only when a source needs it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._sources.location import FileStamp, Location
from mvca_dask._sources.variable import Catalog, Variable
from mvca_dask._sources.whole import Whole

_READERS = {
    "zarr_store": (".zip",),
    "numpy_files": (".npy", ".npz", ".npy.gz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".h5mu", ".loom"),
    "netcdf": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "matlab": (".mat",),
    "nifti": (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz"),
    "envi": (".bsq", ".bil", ".bip"),
    "tiff": (".tif", ".tiff"),
    "workbook": (".xlsx", ".xlsm"),
    "market": (".mtx", ".mtx.gz", ".mm", ".mm.gz"),
    "parquet": (".parquet", ".pq"),
    "text": tuple(
        f".{kind}{packing}"
        for kind in ("csv", "tsv", "tab", "txt", "dat", "data")
        for packing in ("", ".gz", ".bz2", ".xz")
    ),
}
SUFFIXES = tuple(suffix for suffixes in _READERS.values() for suffix in suffixes)
_REMOTE = {"numpy_files": (".npy",), "parquet": (".parquet", ".pq")}
_EXTRAS = {
    "h5py": "hdf5",
    "netCDF4": "netcdf",
    "nibabel": "nifti",
    "openpyxl": "excel",
    "spectral": "envi",
    "tifffile": "tiff",
}


def read_source(
    source: Any, options: ReadOptions, storage_options: Mapping[str, Any] | None = None
) -> tuple[Catalog, Location | None]:
    """Return the variables of a path or an object, and where they are stored if they are."""
    if not isinstance(source, str | os.PathLike | Location):
        from mvca_dask._formats.objects.reading import location_of, read_object

        return read_object(source, options), location_of(source)

    location = source if isinstance(source, Location) else Location.of(source, storage_options)
    name = _reader_name(location)
    with location.explaining("read"):
        try:
            reader = import_module(f"{__name__}.{name}")
            stamp = FileStamp(location.url) if location.local and location.path.is_file() else None
            if name in ("text", "workbook", "parquet"):
                catalog = reader.read(location, options)
            else:
                options.refuse_table_options(str(location))
                catalog = reader.read(location)
            return {key: _guarded(found, stamp) for key, found in catalog.items()}, location
        except ModuleNotFoundError as error:
            raise missing_extra(error, f"Reading {location}") from None


def _guarded(variable: Variable, stamp: FileStamp | None) -> Variable:
    """Return a variable that is not loaded, later and perhaps elsewhere, from another file."""
    whole = variable.data
    if stamp is None or not isinstance(whole, Whole):
        return variable
    return replace(variable, data=replace(whole, load=partial(stamp.guard, whole.load)))


def missing_extra(error: ModuleNotFoundError, action: str) -> Exception:
    """Return the error that names the extra to install, or the same error if none would help."""
    library = (error.name or "").partition(".")[0]
    if library not in _EXTRAS:
        return error
    extra = _EXTRAS[library]
    return InputError(
        f"{action} needs {library}. Install the extra '{extra}', as in pip install '.[{extra}]'."
    )


def _reader_name(location: Location) -> str:
    if not location.local:
        url = str(location).lower()
        return next((name for name, ends in _REMOTE.items() if url.endswith(ends)), "zarr_store")
    if not os.path.exists(location.url):
        raise InputError(f"{location} does not exist.")
    name = location.path.name.lower()
    reader = next((r for r, suffixes in _READERS.items() if name.endswith(suffixes)), None)
    if location.path.is_dir():
        if any(location.path.glob("matrix.mtx*")):
            return "market"
        return "parquet" if reader == "parquet" else "zarr_store"
    if reader == "nifti" and name.endswith((".hdr", ".img")):
        headers = (Path(f"{location.url}.hdr"), location.path.with_suffix(".hdr"))
        if any(path.is_file() and path.read_bytes().startswith(b"ENVI") for path in headers):
            return "envi"
    if reader is None:
        raise InputError(
            f"{location} is in no format that is read here. An input is a zarr store, or a file "
            "whose name ends in one of .csv, .tsv, .txt, .xlsx, .parquet, .npy, .npz, .h5, .h5ad, "
            ".nc, .mat, .nii, .nii.gz, .hdr, .tif and .mtx."
        )
    return reader

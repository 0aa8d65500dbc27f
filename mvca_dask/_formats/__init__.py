"""Find the variables in a file, a store or an object, and choose among them.

Each format has a module with `read(location, options) -> Catalog`, imported only when needed.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import FileStamp, Location
from mvca_dask._sources.variable import Catalog, Unreadable, Variable, shape_text

#: The version of results, and the newest that is read. docs/format.md describes them all.
FORMAT_VERSION = 3
#: The version of converted matrices, whose layout has never changed.
MATRIX_VERSION = 1

_TEXT = [
    f".{kind}{packing}"
    for kind in ("csv", "tsv", "tab", "txt", "dat", "data")
    for packing in ("", ".gz", ".bz2", ".xz")
]
# The endings of file names, by the module that reads them.
_READERS = {
    "zarr_store": (".zip",),
    "numpy_files": (".npy", ".npz", ".npy.gz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".h5mu", ".loom"),
    "netcdf": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "matlab": (".mat",),
    "nifti": (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz"),
    "rasters": (".bsq", ".bil", ".bip", ".sli", ".tif", ".tiff", ".btf", ".tf8"),
    "market": (".mtx", ".mtx.gz", ".mm", ".mm.gz"),
    "parquet": (".parquet", ".pq"),
    "text": (".xlsx", ".xlsm", *_TEXT),
}
SUFFIXES = tuple(suffix for suffixes in _READERS.values() for suffix in suffixes)
#: What is read from a URL, besides zarr.
REMOTE_SUFFIXES = (".npy", ".parquet", ".pq")
# The extra of this package that installs each optional library.
_EXTRAS = {
    "h5py": "hdf5",
    "netCDF4": "netcdf",
    "nibabel": "nifti",
    "openpyxl": "excel",
    "imagecodecs": "tiff",
    "rasterio": "envi",
    "tifffile": "tiff",
}
# The options that apply to data frames and Parquet as well as to text.
_COLUMN_OPTIONS = ("row_names", "drop_columns")
# The fields of `ReadOptions` that this package sets, and no caller does.
_INTERNAL = ("dropped_before", "kept_before", "width_before", "earlier", "streamed")
# The most variables that a message lists.
_LISTED = 12


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. `open_matrix` documents the options, and None means to detect one."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    row_names: str | int | bool | None = None
    drop_columns: Sequence[str | int] | None = None
    #: The columns that a fit left out, which are left out again where the table has them.
    dropped_before: Sequence[str] = ()
    #: The columns that a fit used, which are data whatever they look like.
    kept_before: Sequence[str] = ()
    #: How many columns the fit used. A table as wide is laid out like the fit's, headings or not.
    width_before: int | None = None
    #: Whether the fit read its files by the first rules (see `History.reading`). A reader whose
    #: values have changed since then gives the old ones, so that the model keeps its answers.
    earlier: bool = False
    #: Whether the table will only be streamed, so that its rows need not be counted first.
    streamed: bool = False

    def given(self) -> dict[str, Any]:
        """Return the caller's options that are set."""
        return {n: v for n, v in vars(self).items() if n not in _INTERNAL and v is not None}

    def refuse_table_options(self, source: str, *, has_columns: bool = False) -> None:
        for name in self.given():
            if not (has_columns and name in _COLUMN_OPTIONS):
                kind = "tables" if name in _COLUMN_OPTIONS else "CSV and TSV files"
                raise InputError(f"{name} is for {kind}, and does not apply to {source}.")


def read_source(
    source: Any, options: ReadOptions, storage_options: Mapping[str, Any] | None = None
) -> tuple[Catalog, Location | None]:
    """Return the variables of a path or an object, and where they are stored if they are."""
    if not isinstance(source, str | os.PathLike | Location):
        from mvca_dask._formats.objects import read_object

        catalog, path = read_object(source, options)
        return catalog, Location.of(path) if path else None

    # It imports dask.array, which a worker that only reads a store should not wait for.
    from mvca_dask._sources.loaded import LoadedVariable

    location = source if isinstance(source, Location) else Location.of(source, storage_options)
    name = _reader_name(location)
    is_file = location.local and location.path.is_file()
    remedy = " It may be damaged, or not what its suffix says. Copy or write it again."
    is_readable = is_file and os.access(location.url, os.R_OK)
    with location.explaining("read", remedy if is_readable else ""):
        try:
            reader = import_module(f"{__name__}.{name}")
            stamp = FileStamp(location.url) if is_file else None
            if name not in ("text", "parquet"):
                options.refuse_table_options(str(location))
            catalog = reader.read(location, options)
        except ModuleNotFoundError as error:
            raise missing_extra(error, f"Reading {location}") from None
    for variable in catalog.values():
        if isinstance(variable, LoadedVariable):
            variable.stamp = stamp
    return catalog, location


def _reader_name(location: Location) -> str:
    name = str(location).lower()
    reader = next((r for r, suffixes in _READERS.items() if name.endswith(suffixes)), None)
    if not location.local:
        return reader if reader and name.endswith(REMOTE_SUFFIXES) else "zarr_store"
    if not os.path.exists(location.url):
        raise InputError(f"{location} does not exist.")
    if location.path.is_dir():
        if any(location.path.glob("matrix.mtx*")):
            return "market"
        return "parquet" if reader == "parquet" else "zarr_store"
    # ENVI's data may have any name, and shares these endings with Analyze and with tables.
    if reader is None or name.endswith((".hdr", ".img", ".dat")):
        from mvca_dask._formats.rasters import envi_files

        if envi_files(location.path):
            return "rasters"
    if reader is None:
        raise InputError(
            f"{location} is in no format that is read here. An input is a zarr store, or a file "
            "whose name ends in one of .csv, .tsv, .txt, .xlsx, .parquet, .npy, .npz, .h5, .h5ad, "
            ".nc, .mat, .nii, .nii.gz, .hdr, .tif and .mtx."
        )
    return reader


def missing_extra(error: ModuleNotFoundError, action: str) -> Exception:
    """Return the error that names the extra to install, or the same error if none would help."""
    library = (error.name or "").partition(".")[0]
    if library not in _EXTRAS:
        return error
    extra = "tiff" if library == "rasterio" and ".tif" in action.lower() else _EXTRAS[library]
    return InputError(
        f"{action} needs {library}. Install the extra '{extra}', as in pip install '.[{extra}]'."
    )


def check_version(attributes: Mapping[str, Any], store: object) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{store} has format version {attributes['format_version']}, and this mvca-dask "
            f"reads up to version {FORMAT_VERSION}. Upgrade mvca-dask to open it."
        )


def choose(catalog: Catalog, wanted: str | None, source: str) -> str:
    """Return the name of the variable to read: the one that is wanted, or the only likely one."""
    if not catalog:
        raise InputError(f"{source} holds no array of numbers.")
    if not isinstance(wanted, str | None):
        raise InputError(f"Here `variable` (--variable) must name one array, not {wanted!r}.")
    name, *others = _candidates(catalog) if wanted is None else [wanted.strip("/")]
    if others:
        raise InputError(
            f"{source} holds several arrays: {_with_shapes(catalog, [name, *others])}. "
            "Choose one with `variable` (--variable)."
        )
    if name not in catalog and "" in catalog:
        raise InputError(f"{source} is a single array, with no variable {wanted!r} to choose.")
    if name not in catalog:
        listing = _with_shapes(catalog, list(catalog))
        raise InputError(f"{source} has no numeric variable {wanted!r}. It has {listing}.")
    if isinstance(catalog[name], Unreadable):
        catalog[name].load()  # Raises the reason.
    return name


def _candidates(catalog: Catalog) -> list[str]:
    """Return the variables that could be meant when none is named: matrices before vectors."""
    main = [name for name, variable in catalog.items() if not variable.auxiliary] or list(catalog)
    return [name for name in main if may_be_matrix(catalog[name])] or main


def may_be_matrix(variable: Variable) -> bool:
    """Return whether it has two axes longer than 1, or a shape that could not be read."""
    unknown = isinstance(variable, Unreadable) and not variable.shape
    return unknown or sum(size > 1 for size in variable.shape) > 1


def _with_shapes(catalog: Catalog, names: Sequence[str]) -> str:
    def note(variable: Variable) -> str:
        return "unreadable" if isinstance(variable, Unreadable) else shape_text(variable.shape)

    shown = ", ".join(f"{name} ({note(catalog[name])})" for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED} more"


def describe(
    source: Any,
    *,
    variable: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **table: Any,
) -> tuple[Catalog, str | None]:
    """Return a source's readable variables, or only the one that is named, without loading them.

    Also return the name of the one that `open_matrix` would read, or None if it must be told.
    """
    catalog, location = read_source(source, ReadOptions(**table), storage_options)
    chosen = None
    if variable is not None or len(_candidates(catalog)) <= 1:
        chosen = choose(catalog, variable, str(location or "The source"))
    shown = catalog if variable is None else [name for name in catalog if name == chosen]
    return {n: catalog[n] for n in shown if not isinstance(catalog[n], Unreadable)}, chosen

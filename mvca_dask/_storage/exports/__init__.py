"""Results as files for other programs: images, tables, netCDF and anndata."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._formats import missing_extra
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix, files_of
from mvca_dask._sources.location import Location
from mvca_dask._storage.exports.pieces import Export, Fit
from mvca_dask._storage.staging import check_file, writing_file

_WRITERS = {
    ".nii": "image",
    ".nii.gz": "image",
    ".tif": "tiff",
    ".tiff": "tiff",
    ".nc": "netcdf",
    ".h5ad": "h5ad",
    ".csv": "text",
    ".tsv": "text",
    ".parquet": "parquet",
}
_SPACE = ("x", "y", "z")

PathLike = str | os.PathLike[str]


def is_export(path: PathLike) -> bool:
    """Return whether a path's suffix is one of an export."""
    return os.fspath(path).lower().endswith(tuple(_WRITERS))


def check_export(
    path: PathLike,
    matrix: Matrix,
    *,
    overwrite: bool = False,
    names: Sequence[str] = (),
    components: bool = False,
) -> None:
    """Refuse an export that could not be written. `names` are those of its results."""
    _plan(path, matrix, dict.fromkeys(names or [""]), components, overwrite)


def export_rows(
    rows: Mapping[str, Any],
    matrix: Matrix,
    path: PathLike,
    *,
    overwrite: bool = False,
    fit: Fit | None = None,
) -> list[Path]:
    """Write per-row results in the format of the path's suffix, and return the files.

    An image holds one result for one source, so several go to files named after them.
    """
    return _export(rows, matrix, path, overwrite, fit, components=False)


def export_components(
    components: Any, matrix: Matrix, path: PathLike, *, overwrite: bool = False
) -> list[Path]:
    """Write (k, d) components or centres, as k maps or as a table with a row for each feature."""
    columns = {"components": np.asarray(components).T}
    return _export(columns, matrix, path, overwrite, None, components=True)


def _export(
    results: Mapping[str, Any],
    matrix: Matrix,
    path: PathLike,
    overwrite: bool,
    fit: Fit | None,
    *,
    components: bool,
) -> list[Path]:
    for name, values in results.items():
        if values.shape[0] != matrix.shape[components]:
            raise InputError(f"{name} has {values.shape[0]} rows, not {matrix.shape[components]}.")
    writer, exports = _plan(path, matrix, results, components, overwrite)
    written, start = [], 0
    for export in exports:
        targets = list(dict.fromkeys(export.files.values()))
        rows = slice(start, start := start + export.axes.n_kept)
        with ExitStack() as stack:
            hidden = {t: stack.enter_context(writing_file(t, overwrite=overwrite)) for t in targets}
            files = {name: hidden[file] for name, file in export.files.items()}
            own = {name: values[rows] for name, values in results.items()}
            writer.write(replace(export, results=own, files=files, fit=fit))
        written += targets
    return written


def _plan(
    path: PathLike, matrix: Matrix, results: Mapping[str, Any], components: bool, overwrite: bool
) -> tuple[Any, list[Export]]:
    """Return the module that writes a format, and what it is to write."""
    location, origin = Location.of(path), matrix._origin
    suffix = next((s for s in _WRITERS if location.url.lower().endswith(s)), None)
    if suffix is None or not location.local:
        raise InputError(
            f"Cannot export to {location}: an export is a file on a disk, whose name ends in "
            f"one of {', '.join(_WRITERS)}."
        )
    kind, target = _WRITERS[suffix], location.path
    is_image, stem = kind in ("image", "tiff"), target.name[: -len(suffix)]
    sides = {stem: (matrix._samples, origin.geometry)}
    if components:
        sides = {stem: (matrix._recipe.features, files_of(matrix)[0].geometry)}
    elif is_image and origin.files:
        files = files_of(matrix)
        pairs = zip(_short_names([file.name for file in files]), files, strict=True)
        sides = {f"{stem}_{name}": (file.samples, file.geometry) for name, file in pairs}

    exports = []
    for own, (axes, geometry) in sides.items():
        if reason := _unfit(kind, axes, geometry, components):
            raise InputError(
                f"Cannot export to {location}: {reason}. Export them as Parquet or CSV, or save "
                "them as zarr."
            )
        ends = {name: f"_{name}" * (is_image and len(results) > 1) for name in results}
        ending = target.name[len(stem) :]
        paths = {name: target.with_name(own + end + ending) for name, end in ends.items()}
        for file in set(paths.values()):
            check_file(file, overwrite=overwrite, inputs=origin.locations)
        exports.append(Export({}, axes, geometry, paths))
    try:
        return import_module(f"{__name__}.{kind}"), exports
    except ModuleNotFoundError as error:
        raise missing_extra(error, f"Writing {location}") from None


def _unfit(kind: str, axes: Axes, geometry: Any, components: bool) -> str | None:
    if kind == "image" and (geometry is None or axes.dims != _SPACE):
        return "these results do not run over the voxels of a NIfTI image"
    if kind == "tiff" and len(axes.dims) < 2:
        return "these results do not run over the pixels of an image"
    if kind == "h5ad" and components:
        return "components go into .h5ad only beside the rows' results"
    return None


def _short_names(sources: Sequence[str]) -> list[str]:
    """Name each source by its file, with as many of its folders as tell them apart."""
    stems = [Path(source.removesuffix(".gz")).with_suffix("").parts for source in sources]
    for depth in (1, 2, 3):
        names = [re.sub(r"[^\w.-]+", "_", "_".join(parts[-depth:])) for parts in stems]
        if len({name.lower() for name in names}) == len(names):
            return names
    return [str(number) for number in range(len(sources))]

"""Results as files for other programs: NIfTI images, and Parquet and CSV tables."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._formats import missing_extra
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix, origin_of, recipe_of, samples_of
from mvca_dask._sources.location import Location
from mvca_dask._storage.staging import check_file, writing_file

_WRITERS = {
    ".nii": "image",
    ".nii.gz": "image",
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
    axes = recipe_of(matrix).features if components else samples_of(matrix)
    _plan(path, matrix, axes, names or [""], overwrite)


def export_rows(
    rows: Mapping[str, Any], matrix: Matrix, path: PathLike, *, overwrite: bool = False
) -> list[Path]:
    """Write per-row results in the format of the path's suffix, and return the files.

    A table holds them all. An image holds one, so several go to files named after them.
    """
    return _export(rows, matrix, samples_of(matrix), path, overwrite)


def export_components(
    components: Any, matrix: Matrix, path: PathLike, *, overwrite: bool = False
) -> list[Path]:
    """Write (k, d) components or centres, as k maps or as a table with a row for each feature."""
    columns = {"components": np.asarray(components).T}
    return _export(columns, matrix, recipe_of(matrix).features, path, overwrite)


def _export(
    results: Mapping[str, Any], matrix: Matrix, axes: Axes, path: PathLike, overwrite: bool
) -> list[Path]:
    for name, values in results.items():
        if values.shape[0] != axes.n_kept:
            raise InputError(f"{name} has {values.shape[0]} rows, not {axes.n_kept}.")
    writer, files = _plan(path, matrix, axes, list(results), overwrite)
    targets = list(dict.fromkeys(files.values()))
    with ExitStack() as stack:
        hidden = {t: stack.enter_context(writing_file(t, overwrite=overwrite)) for t in targets}
        paths = {name: hidden[file] for name, file in files.items()}
        writer.write(results, axes, origin_of(matrix).geometry, paths)
    return targets


def _plan(
    path: PathLike, matrix: Matrix, axes: Axes, names: Sequence[str], overwrite: bool
) -> tuple[Any, dict[str, Path]]:
    """Return the module that writes a format, and the file for each result."""
    location = Location.of(path)
    suffix = next((s for s in _WRITERS if location.url.lower().endswith(s)), None)
    if suffix is None or not location.local:
        raise InputError(
            f"Cannot export to {location}: an export is a file on a disk, whose name ends in "
            f"one of {', '.join(_WRITERS)}."
        )
    kind, target = _WRITERS[suffix], location.path
    if kind == "image" and (origin_of(matrix).geometry is None or axes.dims != _SPACE):
        raise InputError(
            f"Cannot export to {location}: these results do not run over the voxels of a NIfTI "
            "image. Export them as Parquet or CSV, or save them as zarr."
        )
    try:
        writer = import_module(f"{__name__}.{kind}")
    except ModuleNotFoundError as error:
        raise missing_extra(error, f"Writing {location}") from None

    files = dict.fromkeys(names, target)
    if kind == "image" and len(names) > 1:
        stem = target.name[: -len(suffix)]
        files = {name: target.with_name(f"{stem}_{name}{suffix}") for name in names}
    for file in files.values():
        check_file(file, overwrite=overwrite, inputs=origin_of(matrix).locations)
    return writer, files

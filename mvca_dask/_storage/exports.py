"""Write results as files for other programs: images, netCDF, anndata, CSV and Parquet.

Only one process can write such a file, so the results are computed in order, a piece at a time.
A "place" is a row of the source, such as a voxel, whether or not a mask has left it out.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.mapping import RowStream
from mvca_dask._formats import missing_extra, rasters
from mvca_dask._matrix.axes import Axes, decoded, missing_value, unflatten
from mvca_dask._matrix.matrix import Matrix, files_of
from mvca_dask._sources import variable
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Box, Coordinate, box_shape, is_text, read_box
from mvca_dask._storage.folder import check_file, put_in_place, writing_file
from mvca_dask._storage.group import cf_coordinates
from mvca_dask._storage.h5ad import AnnDataWriter, Components

PathLike = str | os.PathLike[str]

#: The share of the budget that a piece takes. It is copied a few times on its way to a file,
#: while Dask's tasks need most of the budget.
_PIECE_SHARE = 1 / 32
#: What the labels of one place are taken to need, and how many labels are copied at once.
_LABEL_BYTES, _LABELS_AT_ONCE = 64, 2**16
_LONGEST_NIFTI1_AXIS = 2**15 - 1

_MONTH = (
    "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    "(?:uary|ruary|ch|il|e|y|ust|t|t?ember|ober)?"
)
# What a spreadsheet would run, or strip of its first character.
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r']")
# What it would turn into a number, a date or a truth value: 007, 1e5, 3-4, SEPT2, TRUE.
_VALUE = re.compile(
    rf"[$(]?[.,]?\d[-\d.,/: ]*(?:e[-+]?\d+|[%)]|[ap]m?)?|true|false"
    rf"|{_MONTH}[-/ ]?\d+|\d+[-/ ]?{_MONTH}(?:[-/ ]?\d+)?",
    re.I,
)
# These are shown as they were written, even as numbers or dates.
_UNHARMED = re.compile(r"0|[1-9]\d{0,10}|\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d)?")


@dataclass(frozen=True)
class _Export:
    """The results for one source, or for all of them if the format is not an image."""

    axes: Axes
    geometry: Mapping[str, Any] | None
    #: Where each result goes. Only images have a file for each.
    files: Mapping[str, Path]
    #: (n,) or (n, k) arrays over the kept places of all the sources, and their rows yet to write.
    results: Mapping[str, Any]
    stream: RowStream
    model: Components | None

    @property
    def file(self) -> Path:
        return next(iter(self.files.values()))


def export_rows(
    rows: Mapping[str, Any],
    matrix: Matrix,
    path: PathLike,
    *,
    overwrite: bool = False,
    model: Components | None = None,
) -> list[Path]:
    """Write per-row results in the format of the path's suffix, and return the files.

    An image holds one result for one source, so several go to files named after them. The result
    named "components" is (d, k): it runs over the matrix's columns, and not over its rows.
    """
    write, layouts = plan(path, matrix, rows, overwrite=overwrite)
    written, stream = [], RowStream(rows)
    for axes, geometry, targets in layouts:
        with ExitStack() as stack:
            hidden = {
                target: stack.enter_context(writing_file(target, overwrite=overwrite))
                for target in dict.fromkeys(targets.values())
            }
            files = {name: hidden[target] for name, target in targets.items()}
            write(_Export(axes, geometry, files, rows, stream, model))
            for target, file in hidden.items():
                written += [target, *_replace_sidecars(file, target)]
    return written


def _replace_sidecars(file: Path, target: Path) -> list[Path]:
    """Move what GDAL wrote beside a hidden file to beside its target, and return those files."""
    # An old scene's header, mask or overviews must never describe the new one, nor the reverse.
    for sidecar in _sidecars(target):
        sidecar.unlink(missing_ok=True)
    names = [made.name for made in file.parent.iterdir() if made != file]
    for name in names:
        target.unlink(missing_ok=True)
        put_in_place(file.with_name(name), target.with_name(name))
    return [target.with_name(name) for name in names]


def _sidecars(file: Path) -> list[Path]:
    """Return the files that GDAL would read together with a scene."""
    own = [Path(f"{file}{ending}") for ending in (".aux.xml", ".msk", ".ovr")]
    if file.suffix.lower() == ".img":
        return [file.with_suffix(".hdr"), Path(f"{file}.hdr"), *own]
    return own if file.suffix.lower() in (".tif", ".tiff") else []


def plan(
    path: PathLike, matrix: Matrix, results: Collection[str], *, overwrite: bool
) -> tuple[Callable[[_Export], None], list[tuple[Axes, Any, dict[str, Path]]]]:
    """Return the format's writer, and each `_Export`'s axes, geometry and files. Or refuse."""
    components = "components" in results
    location, origin = Location.of(path), matrix._origin
    suffix = next((s for s in WRITERS if location.url.lower().endswith(s)), None)
    if suffix is None or not location.local:
        raise InputError(
            f"Cannot export to {location}: an export is a file on a disk, whose name ends in "
            f"one of {', '.join(WRITERS)}."
        )
    (write, *libraries), target = WRITERS[suffix], location.path
    is_image = write in (_write_nifti, _write_scene)
    stem = target.name[: -len(suffix)]
    ending = ".img" if suffix == ".hdr" else target.name.removeprefix(stem)
    most_axes = 2 if suffix in (".hdr", ".img") else math.inf  # A TIFF may have many pages.
    layouts = {stem: (matrix._samples, origin.geometry)}
    if components:
        layouts = {stem: (matrix._recipe.features, files_of(matrix)[0].geometry)}
    elif is_image and origin.files:
        files = files_of(matrix)
        named = zip(_short_names([file.name for file in files]), files, strict=True)
        layouts = {f"{stem}_{name}": (file.samples, file.geometry) for name, file in named}

    # An ENVI scene is two files, whichever of them named it.
    pairs = [rasters.envi_files(own.path) or () for own in origin.locations if own.local]
    inputs = [*origin.locations, *(Location(str(file)) for pair in pairs for file in pair)]
    # Inputs are looked up by path, since a stack of n files may have n outputs to compare.
    on_disk = {own.path.resolve(): own for own in inputs if own.local}
    others, exports = [own for own in inputs if not own.local], []
    for prefix, (axes, geometry) in layouts.items():
        reason = None
        if write is _write_nifti and (geometry is None or axes.dims != ("x", "y", "z")):
            reason = "these results do not run over the voxels of a NIfTI image"
        elif write is _write_scene and not 2 <= len(axes.dims) <= most_axes:
            reason = "these results do not run over the pixels of an image"
        elif write is _write_h5ad and components:
            reason = "components go into .h5ad only beside the rows' results"
        if reason:
            raise InputError(
                f"Cannot export to {location}: {reason}. Export them as Parquet or CSV, or save "
                "them as zarr."
            )
        paths = dict.fromkeys(results, target.with_name(prefix + ending))
        if is_image and len(results) > 1:
            paths = {name: target.with_name(f"{prefix}_{name}{ending}") for name in results}
        for file in set(paths.values()):
            for own in (file, *filter(Path.exists, _sidecars(file))):
                real = own.resolve()
                above = [on_disk[path] for path in (real, *real.parents) if path in on_disk]
                check_file(own, overwrite=overwrite, inputs=above + others)
        exports.append((axes, geometry, paths))
    try:
        for library in libraries:
            import_module(library)
    except ModuleNotFoundError as error:
        raise missing_extra(error, f"Writing {location}") from None
    return write, exports


def _short_names(sources: Sequence[str]) -> list[str]:
    """Name each source by its file, with as many of its folders as tell them apart."""
    stems = [Path(source.removesuffix(".gz")).with_suffix("").parts for source in sources]
    for depth in (1, 2, 3):
        names = [re.sub(r"[^\w.-]+", "_", "_".join(parts[-depth:])) for parts in stems]
        if len({name.lower() for name in names}) == len(names):
            return names
    return [str(number) for number in range(len(sources))]


def _pieces(export: _Export, axes: Axes) -> Iterator[tuple[Box, dict[str, Array]]]:
    """Yield consecutive boxes of the source's places, and each result's flat values there."""
    results, stream, place = export.results, export.stream, 0
    row_bytes = _LABEL_BYTES + sum(8 * math.prod(values.shape[1:]) for values in results.values())
    length = max(1, int(_PIECE_SHARE * memory_budget() / row_bytes))
    for box in variable.chunk_boxes(axes.shape, variable.contiguous_chunks(axes.shape, length)):
        size = math.prod(box_shape(box))
        keep = None if axes.keep is None else axes.keep[place : place + size]
        part = Axes(("place",), (size,), keep=keep)
        yield box, {name: unflatten(rows, part) for name, rows in stream.take(part.n_kept).items()}
        place += size


def _tables(export: _Export) -> Iterator[pd.DataFrame]:
    """Yield a table in pieces: a row for each place, with its labels and then its results."""
    results, axes = export.results, export.axes
    headings = {
        name: [name] if values.ndim == 1 else [f"{name}_{i}" for i in range(values.shape[1])]
        for name, values in results.items()
    }
    axes = axes.renamed(axes.avoiding({heading for own in headings.values() for heading in own}))
    for box, values in _pieces(export, axes):
        columns = _labels_in(axes, box)
        for name, own in headings.items():
            columns |= dict(zip(own, values[name].reshape(-1, len(own)).T, strict=True))
        yield pd.DataFrame(columns)


def _labels_in(axes: Axes, box: Box) -> dict[str, Array]:
    """Return every coordinate at each place of a box. An axis with none gives its positions."""
    sides = dict(zip(axes.dims, box, strict=True))
    coordinates = {d: Coordinate((d,), np.arange(s.start, s.stop)) for d, s in sides.items()}
    for name, c in axes.coordinates.items():
        values = read_box(c.values, tuple(sides[dim] for dim in c.dims))
        coordinates[name] = Coordinate(c.dims, values, c.attrs)
    sizes, columns = dict(zip(axes.dims, box_shape(box), strict=True)), {}
    for name, coordinate in coordinates.items():
        flat = decoded(coordinate).set_dims(sizes).to_numpy().ravel()  # type: ignore[no-untyped-call]
        # Dates of other calendars are objects that only cftime knows.
        columns[name] = np.array(list(map(str, flat)), object) if flat.dtype == object else flat
    return columns


def export_table(table: pd.DataFrame, path: PathLike, *, overwrite: bool) -> None:
    with writing_file(Location.of(path).path, overwrite=overwrite) as file:
        _write_tables([table], file)


def _write_text(export: _Export) -> None:
    _write_tables(_tables(export), export.file)


def _write_tables(tables: Iterable[pd.DataFrame], path: Path) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, table in enumerate(tables):
            for name in table.select_dtypes(exclude=["number", "bool", "datetime", "timedelta"]):
                table[name] = table[name].map(lambda cell: _escaped(str(cell)), "ignore")
            header = index == 0 and [_escaped(name) for name in table.columns]
            table.to_csv(file, sep=delimiter, header=header, index=False, lineterminator="\r\n")


def _escaped(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run or reinterpret."""
    changed = _VALUE.fullmatch(name.strip()) and not _UNHARMED.fullmatch(name)
    return f"'{name}" if changed or _FORMULA.match(name) else name


def _write_parquet(export: _Export) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    groups = (pa.Table.from_pandas(table, preserve_index=False) for table in _tables(export))
    first = next(groups)
    with pyarrow.parquet.ParquetWriter(export.file, first.schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _pixel_dtypes(export: _Export) -> dict[str, np.dtype[Any]]:
    """Return each result's type in an image. Few viewers read 64-bit integers."""
    dtypes = {name: values.dtype for name, values in export.results.items()}
    return {name: own if own.kind == "f" else np.dtype(np.int32) for name, own in dtypes.items()}


def _write_nifti(export: _Export) -> None:
    """Write images that overlay the input, with one volume in memory at a time."""
    import nibabel
    from nibabel.openers import Opener

    results, axes, files, geometry = export.results, export.axes, export.files, export.geometry
    assert geometry is not None
    dtypes = _pixel_dtypes(export)
    # Rows come with z fastest and a file has x fastest, so each volume is gathered first.
    volumes = {
        name: [files[name].with_name(f"{name}.{i}") for i in range(math.prod(values.shape[1:]))]
        for name, values in results.items()
    }
    for _, piece in _pieces(export, axes):
        for name, values in piece.items():
            for path, column in zip(volumes[name], values.reshape(len(values), -1).T, strict=True):
                with path.open("ab") as scratch:
                    scratch.write(column.astype(dtypes[name]).tobytes())

    for name, values in results.items():
        shape = (*axes.shape, *values.shape[1:])
        is_long = max(shape) > _LONGEST_NIFTI1_AXIS
        header: Any = nibabel.Nifti2Header() if is_long else nibabel.Nifti1Header()
        header.set_data_shape(shape)
        header.set_data_dtype(dtypes[name])
        header.set_qform(np.array(geometry["qform"]), geometry["qform_code"])
        header.set_sform(np.array(geometry["affine"]), geometry["sform_code"])
        header.set_xyzt_units(geometry["units"])
        if dtypes[name].kind == "i":
            header.set_intent("label")
        with Opener(str(files[name]), "wb") as file:
            header.write_to(file)
            for path in volumes[name]:
                volume = np.fromfile(path, dtypes[name]).reshape(axes.shape)
                for plane in volume.T:
                    file.write(plane.tobytes())
                path.unlink()


def _write_scene(export: _Export) -> None:
    """Write TIFF or ENVI images in which a result's columns are the bands of each pixel.

    The libraries lay out an empty image, into which the pixels are then copied in order. GDAL
    would keep them in a cache outside the budget, and only log a full disk as it closes the file.
    """
    starts, dtypes, shape = {}, _pixel_dtypes(export), export.axes.shape
    for name, values in export.results.items():
        file, count, dtype = export.files[name], math.prod(values.shape[1:]), dtypes[name]
        geometry = export.geometry if export.axes.dims == ("y", "x") else None
        starts[name] = rasters.create(file, shape, count, dtype, missing_value(dtype), geometry)
    for _, piece in _pieces(export, export.axes):
        for name, values in piece.items():
            with export.files[name].open("r+b") as image:
                image.seek(starts[name])
                starts[name] += image.write(values.astype(dtypes[name]).tobytes())


def _write_netcdf(export: _Export) -> None:
    """Write the results and the components in the source's shapes."""
    import netCDF4

    results, model = export.results, export.model
    taken = {"component", "components", *results}
    with netCDF4.Dataset(export.file, "w") as file:
        axes = _netcdf_axes(file, export.axes, taken)
        for name, values in results.items():
            _netcdf_variable(file, name, values.dtype, axes, values.shape[1:])
        for box, piece in _pieces(export, export.axes):
            for name, values in piece.items():
                folded = values.T.reshape(*values.shape[1:], *box_shape(box))
                file[name][(..., *box)] = folded
        if model is not None and (vectors := model.vectors) is not None:
            features = _netcdf_axes(file, model.features, {*taken, *axes.dims, *axes.coordinates})
            maps = _netcdf_variable(file, "components", vectors.dtype, features, vectors.shape[:1])
            maps[:] = unflatten(vectors, features, 1)


def _netcdf_variable(file: Any, name: str, dtype: Any, axes: Axes, columns: Sequence[int]) -> Any:
    """Declare a variable over `axes`. `columns` is (k,) for k components, or empty."""
    if columns and "component" not in file.dimensions:
        file.createDimension("component", *columns)
    fill = missing_value(dtype) if dtype.kind == "f" else None
    dims = ("component", *axes.dims) if columns else axes.dims
    stored = file.createVariable(name, dtype, dims, fill_value=fill)
    stored.setncatts(cf_coordinates(name for name in axes.coordinates if name not in axes.dims))
    return stored


def _netcdf_axes(file: Any, axes: Axes, taken: set[str]) -> Axes:
    """Write dimensions and coordinates, and return the axes under the names that they got."""
    axes = axes.renamed(axes.avoiding(taken))
    for dim, size in zip(axes.dims, axes.shape, strict=True):
        file.createDimension(dim, size)
    for name, coordinate in axes.coordinates.items():
        values = coordinate.values
        dtype = str if is_text(values) else "i1" if values.dtype.kind == "b" else values.dtype
        stored = file.createVariable(name, dtype, coordinate.dims)
        stored.setncatts(coordinate.attrs)
        chunks = variable.contiguous_chunks(values.shape, _LABELS_AT_ONCE)
        for box in variable.chunk_boxes(values.shape, chunks):
            stored[box or ...] = read_box(values, box)
    return axes


def _write_h5ad(export: _Export) -> None:
    """Write an AnnData with the kept rows' results and no X."""
    import h5py

    assert export.model is not None
    axes, model = export.axes.kept(), export.model
    with h5py.File(export.file, "w") as file:
        writer = AnnDataWriter(file, model)
        obs = axes.renamed(axes.avoiding({"_index", *map(writer.key_of, export.results)}))
        for box, piece in _pieces(export, axes):
            writer.add_rows(_labels_in(obs, box), obs.dims, piece)
        var = model.features.kept()
        var = var.renamed(var.avoiding({"_index"}))
        writer.add_labels("var", _labels_in(var, variable.whole_box(var.shape)), var.dims)
        writer.finish(obs, var)


#: Each suffix's writer, and the libraries that it needs.
WRITERS: dict[str, tuple[Callable[[_Export], None], *tuple[str, ...]]] = {
    ".nii": (_write_nifti, "nibabel"),
    ".nii.gz": (_write_nifti, "nibabel"),
    ".tif": (_write_scene, "tifffile", "rasterio"),
    ".tiff": (_write_scene, "tifffile", "rasterio"),
    ".img": (_write_scene, "rasterio"),
    ".hdr": (_write_scene, "rasterio"),
    ".nc": (_write_netcdf, "netCDF4"),
    ".h5ad": (_write_h5ad, "h5py"),
    ".csv": (_write_text, "pandas"),
    ".tsv": (_write_text, "pandas"),
    ".parquet": (_write_parquet, "pyarrow"),
}

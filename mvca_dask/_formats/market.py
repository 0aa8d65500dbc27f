"""Matrix Market files, with the names that lie beside them."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.raw import RawArray, open_unpacked
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Catalog, Variable, unlabelled
from mvca_dask._sources.whole import Whole

_LINES_AT_ONCE = 2**14
_DTYPES = {"integer": np.int64, "unsigned-integer": np.uint64, "complex": np.complex128}


class _Names(Stored):
    """The first field of each line of a file."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.shape, self.dtype = path, (length,), np.dtype(object)

    def read(self, box: Box) -> Array:
        with open_unpacked(self.path) as stream:
            lines = itertools.islice(filter(bytes.strip, stream), box[0].start, box[0].stop)
            names = [line.decode("utf-8-sig", "replace").split("\t")[0].strip() for line in lines]
            return np.array(names, object)


def read(location: Location) -> Catalog:
    path = min(location.path.glob("matrix.mtx*")) if location.path.is_dir() else location.path
    n_rows, n_columns, n_entries, layout, field, symmetry = scipy.io.mminfo(path)
    dtype = np.dtype(_DTYPES.get(field, np.float64))
    whole = Whole((n_rows, n_columns), dtype, partial(scipy.io.mmread, path, spmatrix=False))
    if layout == "coordinate":
        mirrored = 1 if symmetry == "general" else 2
        whole = replace(whole, n_entries=mirrored * n_entries, entries=partial(_entries, path))
    elif symmetry == "general":
        whole = replace(whole, unpack=partial(_unpack, path, whole.shape))

    variable = unlabelled(whole)
    coordinates = {}
    kinds = (("rows", "features", "genes"), ("columns", "barcodes"))
    for dim, size, (side, *stems) in zip(variable.dims, whole.shape, kinds, strict=True):
        if (names := _beside(path, side, stems, size)) is not None:
            coordinates[dim] = Coordinate((dim,), names)
    return {"": replace(variable, coordinates=coordinates)}


def _beside(path: Path, side: str, stems: list[str], size: int) -> _Names | None:
    """Find one side's names: in NAME.rows.txt or NAME.columns.txt, or in 10x Genomics' files."""
    files = [f"{Path(path.name.removesuffix('.gz')).stem}.{side}.txt"]
    prefix, found, _ = path.name.rpartition("matrix.mtx")
    files += [prefix + stem + end for stem in stems if found for end in (".tsv.gz", ".tsv")]
    for names in map(path.with_name, files):
        if names.is_file():
            with open_unpacked(names) as stream:
                count = sum(1 for line in stream if line.strip())
            if count != size:
                raise InputError(f"{names} has {count} names, where {path.name} needs {size}.")
            return _Names(names, size)
    return None


def _tables(path: Path, dtype: Any) -> Iterator[Array]:
    """Yield the lines after the header, a few at a time. SciPy reads only whole files."""
    with open_unpacked(path) as stream:
        text = io.TextIOWrapper(stream, "latin-1")
        lines = (line for line in text if line.strip() and not line.lstrip().startswith("%"))
        next(lines)
        while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
            yield np.loadtxt(batch, dtype, ndmin=1)


def _entries(path: Path) -> Iterator[tuple[Array, Array, Array]]:
    n_rows, n_columns, n_entries, _, field, symmetry = scipy.io.mminfo(path)
    fields: list[Any] = [("row", np.int64), ("column", np.int64)]
    fields += [] if field == "pattern" else [("value", _DTYPES.get(field, np.float64))]
    seen = 0
    for table in _tables(path, fields):
        rows, columns = table["row"] - 1, table["column"] - 1
        values = np.ones(len(table)) if field == "pattern" else table["value"]
        outside = (rows < 0) | (rows >= n_rows) | (columns < 0) | (columns >= n_columns)
        if outside.any():
            raise InputError(f"Entry {seen + outside.argmax() + 1} of {path} is outside its shape.")
        seen += len(table)
        yield rows, columns, values
        if symmetry != "general":
            off = rows != columns
            mirror = -values[off] if symmetry == "skew-symmetric" else values[off]
            yield columns[off], rows[off], mirror
    if seen != n_entries:
        raise InputError(f"{path} has {seen} entries, but its header says {n_entries}.")


def _unpack(path: Path, shape: tuple[int, ...], scratch: Path) -> Variable:
    with (scratch / "values").open("wb") as file:
        for values in _tables(path, np.float64):
            file.write(values.tobytes())
    return unlabelled(RawArray(scratch / "values", 0, shape, np.float64, fortran=True))

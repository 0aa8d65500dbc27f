"""netCDF 3 and 4."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._formats.netcdf_classic import classic_length
from mvca_dask._sources.coordinates import as_labels, is_text
from mvca_dask._sources.location import Location
from mvca_dask._sources.packing import VALID, numbers_in
from mvca_dask._sources.stamp import FileStamp, changed
from mvca_dask._sources.stored import Box, Stored, box_shape
from mvca_dask._sources.variable import Catalog, Variable, attempt, unlabelled

with warnings.catch_warnings():
    # NumPy hides this harmless warning too, but a program's own filters can bring it back.
    warnings.filterwarnings("ignore", "numpy.ndarray size changed", RuntimeWarning)
    import netCDF4

# The netCDF library is not thread-safe, even across files.
_LIBRARY = threading.Lock()


class NetcdfArray(Stored):
    """A variable, still packed. The file is opened for each read."""

    def __init__(self, file: FileStamp, name: str, variable: Any) -> None:
        self.file, self.name, self.layout = file, name, (variable.shape, variable.dtype)
        # Characters along the last axis are how netCDF 3 holds a name.
        self.spelt = variable.dtype == "S1" and variable.ndim > 1
        self.shape = variable.shape[: variable.ndim - self.spelt]
        chunking = variable.chunking()
        self.chunks = tuple(chunking[: len(self.shape)]) if isinstance(chunking, list) else None
        ragged = isinstance(variable.datatype, netCDF4.VLType)
        self.dtype = np.dtype(object if ragged else variable.dtype)
        self.dtype = np.dtype(object) if is_text(self) else self.dtype.newbyteorder("=")

    def read(self, box: Box) -> Array:
        self.file.check()
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype)
        with _LIBRARY, netCDF4.Dataset(self.file.path) as file:
            variable = dict(_variables(file)).get(self.name)
            if variable is None or (variable.shape, variable.dtype) != self.layout:
                raise changed(self.file.path)
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            if self.chunks is not None:
                variable.set_var_chunk_cache(size=0)
            try:
                values = np.asarray(variable[box])
            except RuntimeError as error:
                place = ", ".join(f"{side.start}:{side.stop}" for side in box)
                raise InputError(
                    f"A chunk of {self.name}[{place}] in {self.file.path} is corrupt: {error}"
                ) from None
        if self.spelt:
            values = np.char.rstrip(np.ascontiguousarray(values).view(f"S{values.shape[-1]}"))[
                ..., 0
            ]
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)


def read(location: Location) -> Catalog:
    needed = 0
    with _LIBRARY, netCDF4.Dataset(location.url) as file:
        if file.data_model.startswith("NETCDF3"):
            with location.path.open("rb") as stream:
                needed = classic_length(stream, list(file.variables.values()))
        stamp = FileStamp(location.url, least_size=needed)
        # The library would read the missing end of a broken download as zeros.
        if (size := stamp.status.st_size) < needed:
            raise InputError(f"{location} is cut short: it has {size} of {needed} bytes.")
        root, variables = _attributes(file), dict(_variables(file))
        listed = [a.get("coordinates") for a in (root, *map(_attributes, variables.values()))]
        labels = set(" ".join(map(str, listed)).split())
        members = {
            name: attempt(partial(_member, stamp, name, v, labels), f"{location} ({name})", v.shape)
            for name, v in variables.items()
        }
    return labelled_catalog(members, root, str(location))


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for child in group.groups.values():
        yield from _variables(child)


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for name in node.ncattrs():
        with suppress(KeyError):  # Of a type that netCDF4 does not read.
            found[name] = node.getncattr(name)
    return found


def _member(file: FileStamp, name: str, variable: Any, labels: set[str]) -> Variable:
    array, attributes = NetcdfArray(file, name, variable), _attributes(variable)
    # Labels keep their type, and a longitude outside its stated range is still a label.
    is_label = variable.dimensions == (variable.name,) or variable.name in labels
    if array.dtype.kind == "f" or (array.dtype.kind in "iu" and not is_label):
        # What was never written. netCDF sets no value of a byte aside for that.
        if array.dtype.itemsize > 1:
            attributes.setdefault("_FillValue", netCDF4.default_fillvals[array.dtype.str[1:]])
        attributes |= {} if is_label else {VALID: _valid_range(attributes, array.dtype)}
    return unlabelled(array, variable.dimensions[: len(array.shape)], attributes=attributes)


def _valid_range(attributes: dict[str, Any], dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """Return the bounds that netCDF4 honours: those that the variable's own type can hold."""

    def held(name: str, count: int) -> tuple[Any, ...]:
        given = numbers_in(attributes.get(name))
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        return tuple(cast) if len(given) == count and (cast == given).all() else ()

    return held("valid_range", 2) or tuple(
        (*held(f"valid_{e}", 1), None)[0] for e in ("min", "max")
    )

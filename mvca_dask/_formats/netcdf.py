"""netCDF 3 and 4."""

import math
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._formats.raw import check_visible
from mvca_dask._sources.coordinates import as_labels, is_text
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored, box_shape
from mvca_dask._sources.variable import Catalog, Variable, unlabelled

with warnings.catch_warnings():
    # NumPy hides this harmless warning too, but a program's own filters can bring it back.
    warnings.filterwarnings("ignore", "numpy.ndarray size changed", RuntimeWarning)
    import netCDF4

# The netCDF library is not thread-safe, even across files.
_LIBRARY = threading.Lock()


class NetcdfArray(Stored):
    """A variable, still packed. The file is opened for each read."""

    def __init__(self, path: str, name: str, variable: Any) -> None:
        self.path, self.name, self.shape = path, name, variable.shape
        chunking = variable.chunking()
        self.chunks = tuple(chunking) if isinstance(chunking, list) else None
        self.dtype = np.dtype(variable.dtype)
        self.dtype = np.dtype(object) if is_text(self) else self.dtype.newbyteorder("=")

    def read(self, box: Box) -> Array:
        check_visible(self.path)
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype)
        with _LIBRARY, netCDF4.Dataset(self.path) as file:
            variable = file[self.name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            if self.chunks is not None:
                variable.set_var_chunk_cache(size=0)
            try:
                values = np.asarray(variable[box])
            except RuntimeError as error:
                place = ", ".join(f"{side.start}:{side.stop}" for side in box)
                raise InputError(
                    f"A chunk of {self.name}[{place}] in {self.path} is corrupt: {error}"
                ) from None
        if values.shape != box_shape(box):
            raise InputError(f"{self.path} has been rewritten since it was opened.")
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)


def read(location: Location) -> Catalog:
    with _LIBRARY, netCDF4.Dataset(location.url) as file:
        members = {name: _member(location.url, name, v) for name, v in _variables(file)}
        if file.data_model.startswith("NETCDF3"):
            _check_length(location, file)
        return labelled_catalog(members, str(getattr(file, "coordinates", "")))


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for child in group.groups.values():
        yield from _variables(child)


def _member(path: str, name: str, variable: Any) -> Variable:
    array = NetcdfArray(path, name, variable)
    attributes = {key: variable.getncattr(key) for key in variable.ncattrs()}
    if array.dtype.kind == "f":
        # What the library gives for values that were never written.
        attributes.setdefault("_FillValue", netCDF4.default_fillvals[array.dtype.str[1:]])
    return unlabelled(array, variable.dimensions, attributes=attributes)


def _check_length(location: Location, file: Any) -> None:
    """Refuse a broken download, whose missing end the library would read as zeros."""
    needed = sum(math.prod(v.shape) * v.dtype.itemsize for v in file.variables.values())
    if (size := os.path.getsize(location.url)) < needed:
        raise InputError(f"{location} is cut short: it has {size} bytes for {needed} of values.")

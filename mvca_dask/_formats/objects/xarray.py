"""xarray's objects, whether they are in memory, in dask or still in a file."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.objects.arrays import as_array
from mvca_dask._sources.location import redact
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Catalog, Coordinate, Variable, attempt, encoded_coordinate


class BackendArray(Stored):
    """A variable that xarray has opened without dask, and has not loaded."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable = variable
        self.shape, self.dtype = variable.shape, variable.dtype
        if chunks := variable.encoding.get("preferred_chunks"):
            self.chunks = tuple(int(np.max(chunks.get(dim, 1))) for dim in variable.dims)

    def read(self, box: Box) -> Array:
        try:
            return np.asarray(self.variable[box].to_numpy())
        except (RuntimeError, ValueError) as error:
            source = redact(str(self.variable.encoding.get("source", "xarray's file")))
            raise InputError(f"Cannot read {source}: {redact(str(error))}") from None


def read_xarray(source: xr.DataArray | xr.Dataset) -> Catalog:
    if isinstance(source, xr.DataArray):
        return {"": _variable(source)}
    bounds = {str((v.encoding | v.attrs).get("bounds")) for v in source.variables.values()}
    return {
        str(name): replace(
            attempt(partial(_variable, array), f"the Dataset's {name}", array.shape),
            auxiliary=str(name) in bounds,
        )
        for name, array in source.data_vars.items()
        if array.dtype.kind in "biufc"
    }


def _variable(array: xr.DataArray) -> Variable:
    coordinates = {
        str(name): _coordinate(coordinate.variable)
        for name, coordinate in array.coords.items()
        # A stacked axis's tuples only repeat its levels, which are coordinates too.
        if coordinate.ndim and not _is_stacked(array, name)
    }
    data: Any = BackendArray(array.variable) if _is_unread(array.variable) else as_array(array.data)
    return Variable(data, tuple(map(str, array.dims)), coordinates)


def _coordinate(variable: xr.Variable) -> Coordinate:
    # xarray refuses to encode times that already claim units.
    stale = ("units", "calendar", "dtype") if variable.dtype.kind in "mMO" else ()
    attributes = {name: value for name, value in variable.attrs.items() if name not in stale}
    return encoded_coordinate(xr.Variable(variable.dims, variable.to_numpy(), attributes))


def _is_stacked(array: xr.DataArray, name: Hashable) -> bool:
    return name in array.dims and name in array.xindexes and array.xindexes.is_multi(name)


def _is_unread(variable: xr.Variable) -> bool:
    """Values in memory give views of themselves, where a file gives a new array each time."""
    if variable.chunks is not None or not variable.encoding or not variable.ndim:
        return False
    corner = (slice(0, 1),) * variable.ndim
    return not np.shares_memory(variable[corner].to_numpy(), variable[corner].to_numpy())

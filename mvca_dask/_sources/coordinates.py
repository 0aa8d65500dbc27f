"""The labels along an array's axes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, Stored, read_all

if TYPE_CHECKING:
    import xarray as xr

#: The attributes of labels that are names, even if they are numbers.
IDENTIFIERS = {"long_name": "identifier"}


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along some axes: numbers or text. Times are numbers with CF's `units`."""

    dims: tuple[str, ...]
    #: The labels of rows stay in their store until they are needed.
    values: Array | Stored
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def loaded(self) -> "Coordinate":
        return replace(self, values=read_all(self.values))


class Counting(Stored):
    """A data frame's default labels, 0, 1, 2 and so on, which may be no more than positions."""

    def __init__(self, length: int) -> None:
        self.shape, self.dtype = (length,), np.dtype(np.int64)

    def read(self, box: Box) -> Array:
        return np.arange(box[0].start, box[0].stop, dtype=self.dtype)


class Spread(Stored):
    """A coordinate's value at each place, in C order, of axes with these sizes."""

    def __init__(self, coordinate: Coordinate, sizes: Mapping[str, int]) -> None:
        self._coordinate, self._sizes = coordinate, sizes
        self.shape, self.dtype = (math.prod(sizes.values()),), coordinate.values.dtype

    def read(self, box: Box) -> Array:
        places = np.unravel_index(np.arange(box[0].start, box[0].stop), [*self._sizes.values()])
        along = dict(zip(self._sizes, places, strict=True))
        values = read_all(self._coordinate.values)[tuple(along[d] for d in self._coordinate.dims)]
        return np.broadcast_to(values, places[0].shape)


def in_units_of(first: Coordinate, other: Coordinate) -> Coordinate:
    """Count times from the same date as the first's, since each year's file may have its own."""
    units = [str(coordinate.attrs.get("units")) for coordinate in (first, other)]
    if units[0] == units[1] or not all(" since " in unit for unit in units):
        return other
    import xarray as xr

    coder = xr.coders.CFDatetimeCoder()
    times = coder.decode(xr.Variable(other.dims, read_all(other.values), dict(other.attrs)))
    encoding = {**times.encoding, "units": units[0], "dtype": np.dtype(np.float64)}
    numbers = coder.encode(xr.Variable(other.dims, times.to_numpy(), encoding=encoding))
    return replace(first, values=numbers.to_numpy())


def is_text(values: Array | Stored) -> bool:
    return values.dtype.kind in "OSTU"


def as_labels(values: Any) -> Array:
    """Return numbers as they are, and anything else as an object array of `str`."""
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def encoded_coordinate(variable: "xr.Variable") -> Coordinate:
    """Return one of xarray's coordinates, with its times as CF's numbers."""
    import xarray as xr

    for coder in (xr.coders.CFDatetimeCoder(), xr.coders.CFTimedeltaCoder()):
        variable = coder.encode(xr.Variable(variable.dims, variable.to_numpy(), variable.attrs))
    dims = tuple(map(str, variable.dims))
    return Coordinate(dims, as_labels(variable.to_numpy()), plain_attributes(variable.attrs))


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, str]:
    """Return the attributes that say what a coordinate's values mean."""
    meaningful = ["units", "calendar", "long_name", "standard_name", "axis", "positive"]
    meaningful += ["half_life", "activity_units"]  # Of a PET scan's frames.
    return {name: str(attributes[name]) for name in meaningful if name in attributes}

"""The labels along an array's axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, Stored, read_all

if TYPE_CHECKING:
    import xarray as xr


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
    meaningful = ("units", "calendar", "long_name", "standard_name", "axis", "positive")
    return {name: str(attributes[name]) for name in meaningful if name in attributes}

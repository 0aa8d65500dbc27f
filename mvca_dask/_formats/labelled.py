"""Arrays with named dimensions, as netCDF files and xarray's stores hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mvca_dask._sources.coordinates import Coordinate, is_text, plain_attributes
from mvca_dask._sources.packing import unpack
from mvca_dask._sources.variable import Catalog, Variable, unnamed_dims


@dataclass(frozen=True)
class Member:
    """One array of a group, still packed."""

    #: A `Stored`, or a `Compressed`.
    array: Any
    dims: tuple[str, ...] | None
    attributes: Mapping[str, Any]


def labelled_catalog(members: Mapping[str, Member], shared_coordinates: str = "") -> Catalog:
    """Unpack a group's numeric arrays, and give each the coordinates that CF assigns to it."""
    listed = set(shared_coordinates.split())
    helpers: set[str] = set()
    for member in members.values():
        listed.update(str(member.attributes.get("coordinates", "")).split())
        helpers.update(str(member.attributes.get(key)) for key in ("bounds", "climatology"))

    coordinates = {
        path: Coordinate(m.dims, unpack(m.array, m.attributes), plain_attributes(m.attributes))
        for path, m in members.items()
        if m.dims
        and (m.dims == (_leaf(path),) or _leaf(path) in listed)
        and (is_text(m.array) or m.array.dtype.kind in "biuf")
    }
    catalog = {}
    for path, member in members.items():
        if member.array.dtype.kind not in "biufc":
            continue
        sizes = dict(zip(member.dims or (), member.array.shape, strict=False))
        own = {
            _leaf(name): coordinate
            for name, coordinate in coordinates.items()
            if path.startswith(name.removesuffix(_leaf(name)))
            and tuple(sizes.get(dim) for dim in coordinate.dims) == coordinate.values.shape
        }
        catalog[path] = Variable(
            unpack(member.array, member.attributes),
            member.dims or unnamed_dims(len(member.array.shape)),
            own,
            auxiliary=path in coordinates or _leaf(path) in helpers,
        )
    return catalog


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]

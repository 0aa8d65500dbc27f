"""Arrays with named dimensions, as netCDF files and xarray's stores hold them."""

from dataclasses import replace

from mvca_dask._sources.coordinates import Coordinate, is_text, plain_attributes
from mvca_dask._sources.packing import unpack
from mvca_dask._sources.variable import Catalog


def labelled_catalog(members: Catalog, shared_coordinates: str = "") -> Catalog:
    """Unpack a group's numeric arrays, and give each the coordinates that CF assigns to it."""
    listed = set(shared_coordinates.split())
    helpers: set[str] = set()
    for member in members.values():
        listed.update(str(member.attributes.get("coordinates", "")).split())
        helpers.update(str(member.attributes.get(key)) for key in ("bounds", "climatology"))

    coordinates = {
        path: Coordinate(m.dims, unpack(m.data, m.attributes), plain_attributes(m.attributes))
        for path, m in members.items()
        if m.dims
        and (m.dims == (_leaf(path),) or _leaf(path) in listed)
        and (is_text(m.data) or m.data.dtype.kind in "biuf")
    }
    catalog = {}
    for path, member in members.items():
        if member.data.dtype.kind not in "biufc":
            continue
        sizes = dict(zip(member.dims, member.shape, strict=True))
        own = {
            _leaf(name): coordinate
            for name, coordinate in coordinates.items()
            if path.startswith(name.removesuffix(_leaf(name)))
            and tuple(sizes.get(dim) for dim in coordinate.dims) == coordinate.values.shape
        }
        catalog[path] = replace(
            member,
            data=unpack(member.data, member.attributes),
            coordinates=own,
            auxiliary=path in coordinates or _leaf(path) in helpers,
        )
    return catalog


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]

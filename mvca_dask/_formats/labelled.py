"""Arrays with named dimensions, as netCDF files and xarray's stores hold them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._sources.stored import Unreadable, unpack
from mvca_dask._sources.variable import (
    Catalog,
    Coordinate,
    Variable,
    attempt,
    is_text,
    plain_attributes,
)

_HELPERS = ("bounds", "climatology")


def labelled_catalog(members: Catalog, root: Mapping[str, Any], source: str) -> Catalog:
    """Unpack a group's numeric arrays, and give each the coordinates that CF assigns to it."""
    every = [member.attributes for member in members.values()]
    listed = {word for attributes in (root, *every) for word in _words(attributes, "coordinates")}
    helpers = {word for attributes in every for key in _HELPERS for word in _words(attributes, key)}
    labels = {p for p, m in members.items() if m.dims == (_leaf(p),) or _leaf(p) in listed}
    dims = {dim for member in members.values() for dim in member.dims}
    members = {
        path: attempt(partial(_unpacked, member), f"{source} ({path})", member.shape)
        for path, member in members.items()
    }
    # Nearer groups last, since their coordinates hide those of the groups above.
    ordered = sorted(members.items(), key=lambda item: item[0].count("/"))
    lost = {p: m for p, m in ordered if isinstance(m.data, Unreadable) and _leaf(p) in dims}
    coordinates = {
        path: Coordinate(m.dims, m.data, plain_attributes(m.attributes))
        for path, m in ordered
        if path in labels and m.dims and (is_text(m.data) or m.data.dtype.kind in "biuf")
    }
    catalog = {}
    for path, member in members.items():
        if member.data.dtype.kind not in "biufc":
            continue
        sizes = dict(zip(member.dims, member.shape, strict=True))
        own = {
            _leaf(name): coordinate
            for name, coordinate in coordinates.items()
            if _sees(path, name)
            and tuple(sizes.get(dim) for dim in coordinate.dims) == coordinate.values.shape
        }
        # Without its labels, the array's columns would be matched by position.
        needed = [m.data for name, m in lost.items() if _leaf(name) in sizes and _sees(path, name)]
        auxiliary = member.auxiliary or path in coordinates or path in lost
        catalog[path] = replace(
            member,
            data=needed[0].with_shape(member.shape) if needed else member.data,
            coordinates={**member.coordinates, **own},
            auxiliary=auxiliary or _leaf(path) in helpers,
            attributes={},
        )
    return catalog


def _unpacked(member: Variable) -> Variable:
    return replace(member, data=unpack(member.data, member.attributes))


def _words(attributes: Mapping[str, Any], key: str) -> list[str]:
    value = attributes.get(key, "")
    parts = value if isinstance(value, list | np.ndarray) else [value]
    return [word for part in parts for word in str(part).split()]


def _sees(path: str, other: str) -> bool:
    return path.startswith(other.removesuffix(_leaf(other)))


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]

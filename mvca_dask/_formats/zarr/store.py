"""Zarr arrays and groups: in a folder, a zip or at a URL, plain or xarray's or anndata's."""

import base64
import struct
import warnings
from dataclasses import replace
from typing import Any
from zipfile import ZipFile

import zarr
from zarr.errors import ZarrUserWarning
from zarr.storage import ZipStore

from mvca_dask._core.errors import InputError
from mvca_dask._formats.anndata_groups import tree_catalog
from mvca_dask._formats.zarr.array import ZarrArray
from mvca_dask._formats.zarr.version import check_version
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Catalog, Variable, unlabelled

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def read(location: Location) -> Catalog:
    if location.local and location.path.is_file():
        store, path = ZipStore(location.url, mode="r"), _root_in_zip(location)
    elif str(location).endswith(".zip"):
        raise InputError(f"{location} is a zip, which is read only from a disk. Copy it to one.")
    else:
        store, path = location.store(read_only=True), ""
    try:
        node = zarr.open(store, path=path, mode="r")
    except FileNotFoundError:
        raise InputError(
            f"{location} is not a zarr store: it has no zarr.json, .zarray or .zgroup."
            if location.local
            else f"There is no zarr store at {location}. Other formats are read only from a disk."
        ) from None
    # Consolidated metadata may be stale, but over HTTP it is the only list of the members.
    if isinstance(node, zarr.Group) and location.listable:
        ours = "mvca_dask" in node.attrs
        node = node if ours else zarr.open_group(store, path=path, mode="r", use_consolidated=False)
    return read_node(node, location)


def read_node(node: "zarr.Array[Any] | zarr.Group", location: Location | None = None) -> Catalog:
    """Return the variables of an open array or group."""
    if isinstance(node, zarr.Array):
        member = _member(node, location)
        catalog = tree_catalog({"": member}, {}, "")
        if not catalog:
            raise InputError(f"The zarr array holds {node.dtype}, not numbers.")
        return catalog

    with warnings.catch_warnings():
        # Such as .DS_Store.
        warnings.filterwarnings("ignore", "Object at .* is not recognized", ZarrUserWarning)
        nodes = dict(sorted(node.members(max_depth=None), key=lambda item: item[0]))
    members = {p: _member(n, location) for p, n in nodes.items() if isinstance(n, zarr.Array)}
    groups: dict[str, Any] = {p: dict(n.attrs) for p, n in nodes.items() if p not in members}
    attributes: dict[str, Any] = dict(node.attrs)
    groups[""] = attributes
    catalog = tree_catalog(members, groups, str(location or "the zarr group"))
    if attributes.get("mvca_dask") == "matrix":
        check_version(attributes, location or "The zarr group")
        axes = tuple(range(-attributes["n_feature_axes"], 0))
        catalog["X"] = replace(catalog["X"], feature_axes=axes, geometry=attributes["geometry"])
    elif attributes.get("mvca_dask") == "result":
        check_version(attributes, location or "The zarr group")
        # So that an image's scores can be clustered, and the labels exported as an image.
        for name in attributes["rows"] if attributes["source"] else ():
            catalog[name] = replace(catalog[name], geometry=attributes["source"]["geometry"])
    return catalog


def _member(array: "zarr.Array[Any]", location: Location | None) -> Variable:
    stored = ZarrArray(array, location)
    attributes = dict(stored.attributes)
    if array.metadata.zarr_format == 2:
        # xarray keeps the missing marker in `fill_value`. In a plain array that is only what
        # unwritten chunks hold, most often a real zero.
        packed = "scale_factor" in attributes and array.fill_value != 0
        if stored.dims is not None or packed:
            attributes.setdefault("_FillValue", array.fill_value)
    elif isinstance(attributes.get("_FillValue"), str) and stored.dtype.kind == "f":
        (attributes["_FillValue"],) = struct.unpack(
            "<d", base64.b64decode(attributes["_FillValue"])
        )
    return unlabelled(stored, stored.dims or (), attributes=attributes)


def _root_in_zip(location: Location) -> str:
    """Return the folder of the store, which is not the zip's top if a folder was zipped."""
    with ZipFile(location.url) as archive:
        parts = [name.rpartition("/") for name in archive.namelist()]
    folders = [folder for folder, _, leaf in parts if leaf in _METADATA]
    if not folders:
        raise InputError(f"{location} holds no zarr store.")
    root = min(folders, key=len)
    if root and not all(f"{folder}/".startswith(f"{root}/") for folder in folders):
        raise InputError(f"{location} holds several zarr stores. Unpack the one that you want.")
    return root

"""Zarr arrays and groups: in a folder, a zip or at a URL, plain or xarray's or anndata's."""

import base64
import struct
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, ZipStore

from mvca_dask._core.errors import InputError
from mvca_dask._formats.single_cell import tree_catalog
from mvca_dask._formats.streams import zip_members
from mvca_dask._formats.zarr.array import ZarrArray, is_listable, moved
from mvca_dask._formats.zarr.members import members_of
from mvca_dask._formats.zarr.ome import as_image
from mvca_dask._formats.zarr.version import check_version
from mvca_dask._sources.location import Location, redact
from mvca_dask._sources.retrying import retrying
from mvca_dask._sources.stored import Unreadable
from mvca_dask._sources.variable import Catalog, Variable, attempt, unlabelled

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def read(location: Location) -> Catalog:
    if location.local and location.path.is_file():
        store, path = ZipStore(location.url, mode="r"), _root_in_zip(location)
    elif str(location).endswith(".zip"):
        raise InputError(f"{location} is a zip, which is read only from a disk. Copy it to one.")
    else:
        store, path = location.store(read_only=True), ""
    node = retrying(partial(open_node, store, path), str(location), location.scrub)
    if node is None:
        raise InputError(
            f"{location} is not a zarr store: it has no zarr.json, .zarray or .zgroup."
            if location.local
            else f"There is no zarr store at {location}. Formats other than .npy and Parquet "
            "are read only from a disk."
        )
    return read_node(node, location)


def open_node(store: Store, path: str = "") -> "zarr.Array[Any] | zarr.Group | None":
    """Return the array or group at a path, or None if there is neither."""
    with suppress(FileNotFoundError, zarr.errors.NodeTypeValidationError):
        return zarr.open_array(store, path=path, mode="r")
    try:
        # Consolidated metadata may be stale, but over HTTP it is the only list of the members.
        consolidated = False if is_listable(store) else None
        group = zarr.open_group(store, path=path, mode="r", use_consolidated=consolidated)
    except FileNotFoundError:
        return None
    return zarr.open_group(store, path=path, mode="r") if "mvca_dask" in group.attrs else group


def read_node(node: "zarr.Array[Any] | zarr.Group", location: Location | None = None) -> Catalog:
    """Return the variables of an open array or group."""
    name, scrub = (str(location), location.scrub) if location else ("the zarr store", redact)
    if isinstance(node, zarr.Array):
        catalog = tree_catalog({"": _member(node, location)}, {}, name)
        if not catalog:
            raise InputError(f"The zarr array holds {node.dtype}, not numbers.")
        return {"": as_image(catalog[""], *_parent(node))} if node.ndim > 2 else catalog

    members, groups = {}, {}
    for path, member in {"": node, **members_of(node, name, scrub)}.items():
        if isinstance(member, zarr.Group):
            groups[path] = dict(member.attrs)
        elif isinstance(member, Unreadable):
            members[path] = unlabelled(member)
        else:
            make = partial(_member, moved(member, node.store), location)
            members[path] = attempt(make, f"{name} ({path})", member.shape)
    catalog = tree_catalog(members, groups, name)
    for path, variable in catalog.items():
        parent, _, leaf = path.rpartition("/")
        catalog[path] = as_image(variable, leaf, groups.get(parent, {}))
    attributes: dict[str, Any] = groups[""]
    if attributes.get("mvca_dask") == "matrix":
        check_version(attributes, name)
        axes = tuple(range(-attributes["n_feature_axes"], 0))
        catalog["X"] = replace(catalog["X"], feature_axes=axes, geometry=attributes["geometry"])
    elif attributes.get("mvca_dask") == "result":
        check_version(attributes, name)
        # So that an image's scores can be clustered, and the labels exported as an image.
        for rows in attributes["rows"] if attributes["source"] else ():
            catalog[rows] = replace(catalog[rows], geometry=attributes["source"]["geometry"])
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
    elif isinstance(marker := attributes.get("_FillValue"), str) and marker.endswith("="):
        with suppress(ValueError, struct.error):
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return unlabelled(stored, stored.dims or (), attributes=attributes)


def _parent(array: "zarr.Array[Any]") -> tuple[str, dict[str, Any]]:
    """Return the name of what may be a level of an image, and the attributes of its group."""
    store, (path, _, leaf) = array.store, array.path.rpartition("/")
    if not leaf and isinstance(store, LocalStore):
        folder = store.root.absolute()
        store, leaf = LocalStore(folder.parent, read_only=True), folder.name
    elif not leaf and isinstance(store, FsspecStore):
        above, _, leaf = store.path.rpartition("/")
        store = FsspecStore(store.fs, read_only=True, path=above) if leaf[-1:].isdigit() else store
    # Levels are numbered. What lies above any other array is no business of ours.
    if leaf[-1:].isdigit():
        with suppress(Exception):
            group = zarr.open_group(store, path=path, mode="r", use_consolidated=False)
            return leaf, dict(group.attrs)
    return leaf, {}


def _root_in_zip(location: Location) -> str:
    """Return the folder of the store, which is not the zip's top if a folder was zipped."""
    parts = [name.rpartition("/") for name in zip_members(location.url)]
    folders = [folder for folder, _, leaf in parts if leaf in _METADATA]
    if not folders:
        raise InputError(f"{location} holds no zarr store.")
    root = min(folders, key=len)
    if root and not all(f"{folder}/".startswith(f"{root}/") for folder in folders):
        raise InputError(f"{location} holds several zarr stores. Unpack the one that you want.")
    return root

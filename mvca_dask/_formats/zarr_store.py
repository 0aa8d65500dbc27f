"""Zarr arrays and groups, in a folder, in a zip or at a URL.

They may be plain, or laid out by xarray, anndata, OME-Zarr or this package.
"""

import asyncio
import base64
import json
import posixpath
import re
import struct
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions, check_version
from mvca_dask._formats.annotations import stored_annotation
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._formats.raw import zip_members
from mvca_dask._formats.single_cell import tree_catalog
from mvca_dask._formats.zarr_array import ZarrArray, is_listable, moved
from mvca_dask._formats.zarr_checks import CheckedStore
from mvca_dask._sources import variable as variables
from mvca_dask._sources.location import Location, redact, retrying
from mvca_dask._sources.variable import Catalog, Coordinate, Unreadable, Variable

# The files that mark an array or a group, and all that hold metadata.
_METADATA = ("zarr.json", ".zarray", ".zgroup")
_DOCUMENTS = (*_METADATA, ".zattrs", ".zmetadata")
# How far above an array its OME-Zarr image is looked for, if the array is opened alone.
_DEEPEST_LEVEL = 3


def read(location: Location, options: ReadOptions) -> Catalog:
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
    return read_node(node, options, location)


def open_node(store: Store, path: str = "") -> "zarr.Array[Any] | zarr.Group | None":
    with suppress(FileNotFoundError, zarr.errors.NodeTypeValidationError):
        return zarr.open_array(store, path=path, mode="r")
    try:
        # Consolidated metadata may be stale, but over HTTP it is the only list of the members.
        consolidated = False if is_listable(store) else None
        group = zarr.open_group(store, path=path, mode="r", use_consolidated=consolidated)
    except FileNotFoundError:
        return None
    return zarr.open_group(store, path=path, mode="r") if "mvca_dask" in group.attrs else group


def read_node(
    node: "zarr.Array[Any] | zarr.Group", options: ReadOptions, location: Location | None = None
) -> Catalog:
    name, scrub = (str(location), location.scrub) if location else ("the zarr store", redact)
    if isinstance(node, zarr.Array):
        catalog = labelled_catalog({"": _member(node, location)}, {}, name)
        if not catalog:
            raise InputError(f"The zarr array holds {node.dtype}, not numbers.")
        return {"": _as_image(catalog[""], _parents(node) if node.ndim > 2 else {}, name, options)}

    members: Catalog = {}
    groups = {}
    for path, member in {"": node, **_members_of(node, name, scrub)}.items():
        if isinstance(member, zarr.Group):
            groups[path] = dict(member.attrs)
        elif isinstance(member, Unreadable):
            members[path] = member
        else:
            make = partial(_member, moved(member, node.store), location)
            members[path] = variables.attempt(make, f"{name} ({path})", member.shape)
    catalog = tree_catalog(members, groups, name)
    for path, variable in catalog.items():
        parts = path.split("/")
        above = {
            "/".join(parts[n:]): groups.get("/".join(parts[:n]), {}) for n in range(len(parts))
        }
        catalog[path] = image = _as_image(variable, above, name, options)
        # An image's segmentations are in its group "labels".
        if image is not variable and "labels" in parts[:-2]:
            catalog[path] = image.labelled(auxiliary=True)
    attributes: dict[str, Any] = groups[""]
    if (kind := attributes.get("mvca_dask")) in ("matrix", "result"):
        check_version(attributes, name)
    if kind == "matrix":
        axes = tuple(range(-attributes["n_feature_axes"], 0))
        sides = attributes.get("annotations", ())
        about = [{name: _annotation(members[at]) for name, at in side.items()} for side in sides]
        catalog = {p: v for p, v in catalog.items() if not p.startswith("annotations/")}
        labels = {"geometry": attributes["geometry"], **attributes.get("declared", {})}
        catalog["X"] = catalog["X"].labelled(feature_axes=axes, annotations=about, **labels)
    elif kind == "result":
        # So that an image's scores can be clustered, and the labels exported as an image.
        for rows in attributes["rows"] if attributes["source"] else ():
            catalog[rows] = catalog[rows].labelled(geometry=attributes["source"]["geometry"])
    return catalog


def _annotation(member: Variable) -> Variable:
    if isinstance(member, ZarrArray):
        member.require_chunks(now=False)
    return stored_annotation(member)


def _member(array: "zarr.Array[Any]", location: Location | None) -> Variable:
    """Return an array whose `_FillValue` attribute is the number that marks missing values."""
    stored = ZarrArray(array, location)
    attributes = dict(stored.attributes)
    if array.metadata.zarr_format == 2:
        # xarray keeps the missing marker in `fill_value`. In a plain array that is only what
        # unwritten chunks hold, most often a real zero.
        packed = "scale_factor" in attributes and array.fill_value != 0
        if stored.has_dims or packed:
            attributes.setdefault("_FillValue", array.fill_value)
    elif isinstance(marker := attributes.get("_FillValue"), str) and marker.endswith("="):
        # xarray writes a float marker as its eight bytes in base 64.
        with suppress(ValueError, struct.error):
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return stored.labelled(attributes=attributes)


def _parents(array: "zarr.Array[Any]") -> dict[str, Any]:
    """Return the groups above what may be a level of an image, as `_as_image` takes them."""
    store, path, below, found = array.store, array.path, "", {}
    for _ in range(_DEEPEST_LEVEL):
        path, _, leaf = path.rpartition("/")
        if not leaf and isinstance(store, LocalStore):
            folder = store.root.absolute()
            store, leaf = LocalStore(folder.parent, read_only=True), folder.name
        elif not leaf and isinstance(store, FsspecStore):
            above, _, leaf = store.path.rpartition("/")
            store = FsspecStore(store.fs, read_only=True, path=above)
        below = f"{leaf}/{below}".strip("/")
        # Writers number the levels, as in 0, s0 or scale0/image. To save requests, no other
        # remote array's parents are read.
        if isinstance(store, LocalStore) or re.search(r"\d(/[^/.]+)?$", below):
            with suppress(Exception):
                group = zarr.open_group(store, path=path, mode="r", use_consolidated=False)
                found[below] = dict(group.attrs)
    return found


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


def _as_image(
    variable: Variable, above: Mapping[str, Any], name: str, options: ReadOptions
) -> Variable:
    """Label a level of an OME-Zarr image, with channels as columns. Leave other arrays alone.

    `above` has the attributes of each group above the array, by the array's path from there.
    """
    for level, group in above.items():
        with suppress(LookupError, TypeError, AttributeError):
            described = group.get("ome", group)
            levels = [(d["path"], p) for p in described["multiscales"] for d in p["datasets"]]
            pyramids = {posixpath.normpath(str(path)): pyramid for path, pyramid in levels}
            version = str(pyramids[level].get("version", described.get("version", "0.4")))
            # Before version 0.3 there were always five axes, and before 0.4 they had only names.
            listed = pyramids[level].get("axes", "tczyx")
            axes = [axis if isinstance(axis, Mapping) else {"name": axis} for axis in listed]
            names = [str(axis["name"]) for axis in axes]
            break
    else:
        return variable
    is_coarser = level != next(iter(pyramids))
    if not (re.match(r"0\.[1-5]\b", version) or options.earlier):
        reason = (
            f"it is OME-Zarr {version}, and only the axes of 0.1 to 0.5 are understood. Write it "
            "as 0.5, or pass a level as dask.array.from_zarr(...) and choose its `features`"
        )
        return Unreadable(name, reason, variable.shape).labelled(auxiliary=is_coarser)
    if variable.labelled(dims=names).dims != tuple(names):
        return variable
    kinds = [axis.get("type", {"c": "channel", "t": "time"}.get(axis["name"])) for axis in axes]
    found = [kinds.index(kind) for kind in ("channel", "time") if kind in kinds]
    # One channel over time is a curve for each pixel.
    features = [axis for axis in found if variable.shape[axis] > 1] or found or [-1]
    coordinates = dict(variable.coordinates) if variable.dims == tuple(names) else {}
    with suppress(LookupError, TypeError, ValueError):
        axis = kinds.index("channel")
        channels = described["omero"]["channels"]
        labels = variables.as_labels([str(channel["label"]) for channel in channels])
        if len(labels) == variable.shape[axis]:
            coordinates.setdefault(names[axis], Coordinate((names[axis],), labels))
    return variable.labelled(
        dims=names, coordinates=coordinates, feature_axes=(features[0],), auxiliary=is_coarser
    )


def _members_of(group: zarr.Group, name: str, scrub: Callable[[str], str]) -> dict[str, Any]:
    """Return every array and group below a group, and an `Unreadable` for any that is damaged.

    Consolidated metadata says which members there are, but an append leaves their shapes stale.
    """
    known: dict[str, Any]
    known = dict(group.members(max_depth=None)) if group.metadata.consolidated_metadata else {}
    store = _OpenableMembers(group, known, name, scrub)
    metadata = replace(group.metadata, consolidated_metadata=None)
    view = zarr.Group(zarr.AsyncGroup(metadata, StorePath(store, group.path)))
    fresh = dict(retrying(lambda: view.members(max_depth=None), name, scrub))
    if not known:
        return dict(sorted((fresh | store.unreadable).items()))
    pairs = [(known[p], n) for p, n in fresh.items() if isinstance(n, zarr.Array) and p in known]
    # While this package overwrites a store, the root is new and the members' own metadata may be
    # old. The two name their chunks differently, and then only the root is trusted.
    same = all(_first_key(old) == _first_key(new) for old, new in pairs)
    resized = same and any(old.shape != new.shape for old, new in pairs)
    return dict(sorted((known | fresh if resized else known).items()))


def _first_key(node: Any) -> str | None:
    return node.metadata.encode_chunk_key((0,)) if isinstance(node, zarr.Array) else None


class _OpenableMembers(CheckedStore):
    """A store that lists only the members that open, since zarr gives up at the first failure."""

    def __init__(
        self, group: zarr.Group, known: Collection[str], name: str, scrub: Callable[[str], str]
    ) -> None:
        super().__init__(group.store, name, scrub)
        self.root, self.version = f"{group.path}/".lstrip("/"), group.metadata.zarr_format
        #: The paths to try, where the store is not to be listed.
        self.known = [self.root + path for path in known]
        self.documents: dict[str, Any] = {}
        self.unreadable: dict[str, Unreadable] = {}

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self.documents:
            self.documents[key] = await super().get(key, prototype, byte_range)
        return self.documents[key]

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if self.known:
            names = [posixpath.basename(p) for p in self.known if posixpath.dirname(p) == prefix]
        else:
            names = [name async for name in self.inner.list_dir(prefix) if name not in _DOCUMENTS]
        tries = (self._opens(f"{prefix}/{name}".lstrip("/")) for name in names)
        for name, opens in zip(names, await asyncio.gather(*tries), strict=True):
            if opens:
                yield name

    async def _opens(self, path: str) -> bool:
        where: dict[str, Any] = {"store": StorePath(self, path), "zarr_format": self.version}
        try:
            try:
                await zarr.AsyncArray.open(**where)
            except (FileNotFoundError, zarr.errors.NodeTypeValidationError):
                await zarr.AsyncGroup.open(**where, use_consolidated=False)
        except FileNotFoundError:  # Such as .DS_Store.
            return False
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001  (zarr's parsers share no base class)
            if (shape := self._numeric_shape(path)) is not None:
                member = path.removeprefix(self.root)
                self.unreadable[member] = Unreadable(f"{self.name} ({member})", error, shape)
            return False
        return True

    def _numeric_shape(self, path: str) -> tuple[int, ...] | None:
        """Return a member's shape, empty if that is lost, or None if it never held numbers."""
        try:
            key = f"{path}/{'zarr.json' if self.version == 3 else '.zarray'}"
            document = json.loads(self.documents[key].to_bytes())
            shape, kind = document["shape"], document.get("dtype", document.get("data_type"))
        except (ValueError, LookupError, TypeError, AttributeError):
            return ()
        numeric = isinstance(kind, str) and kind.lstrip("<>|")[:1] not in "OSUV"
        return tuple(np.ravel(shape).tolist()) if numeric else None

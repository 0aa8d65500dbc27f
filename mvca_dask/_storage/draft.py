"""A zarr group that appears whole or not at all, on a disk or in an object store.

Object stores cannot rename a folder, but any store can replace one small object atomically.
So the root's ``zarr.json``, which holds the consolidated metadata of every array, is written
last, and is what makes the group exist. Zarr has two ways to name chunks, ``c/0/0`` and
``0/0``. A group that replaces another uses the way that the other does not, so the old chunks
stay as they are until the new root has taken over.
"""

import glob
import json
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._matrix.unflattening import missing_value
from mvca_dask._sources.location import Location
from mvca_dask._storage.writers import UNFINISHED, is_current, stop_writers
from mvca_dask._version import __version__

if TYPE_CHECKING:
    import zarr

METADATA = "zarr.json"
#: The root attribute that marks a group as this package's, and says what kind it is.
KIND = "mvca_dask"
# The names of chunks and metadata, and of either while it is being written.
_WRITTEN = re.compile(r"c|\d+|zarr\.json|.*\.partial")
_OTHER_FORMAT = re.compile(r"\.(zip|gz|np[yz]|h5|h5ad|nc|mat|mtx|nii|[ct]sv|parquet)$", re.I)


def read_root(location: Location) -> dict[str, Any] | None:
    """Return the root metadata of a finished group of ours, or None if there is none."""
    filesystem, path = location.filesystem()
    try:
        root = json.loads(filesystem.cat_file(f"{path}/{METADATA}"))
        return dict(root) if KIND in root["attributes"] else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def check_apart(output: Location, inputs: Iterable[Location]) -> None:
    for source in inputs:
        if output.contains(source) or source.contains(output):
            raise InputError(
                f"The output {output} would replace or alter the input {source}. "
                "Choose another output."
            )


def check_target(
    location: Location, kind: str, *, overwrite: bool, inputs: Iterable[Location] = ()
) -> None:
    """Refuse an output that would damage something. A group replaces only one of its kind."""
    check_apart(location, inputs)
    with location.explaining("write"):
        filesystem, path = location.filesystem()
        if location.local:
            parent = next(folder for folder in location.path.parents if folder.exists())
            if not parent.is_dir():
                raise InputError(f"Cannot write {location}: {parent} is not a folder.")
        if not filesystem.exists(path):
            if _OTHER_FORMAT.search(path):
                raise InputError(
                    f"{location} would be a zarr folder, whatever its suffix. End it in .zarr."
                )
            return
        if (root := read_root(location)) is not None:
            if (found := root["attributes"][KIND]) != kind:
                raise InputError(
                    f"{location} holds a {found}, which is never replaced by a {kind}. "
                    "Choose another output."
                )
            if not overwrite:
                raise InputError(f"{location} exists. Pass overwrite (--overwrite) to replace it.")
        elif not filesystem.exists(f"{path}/{UNFINISHED}") and (
            filesystem.ls(path) if location.local else _holds_an_object(filesystem, path)
        ):
            raise InputError(
                f"{location} exists and was not written by mvca-dask, so it is never replaced. "
                "Choose another output."
            )


def _holds_an_object(filesystem: Any, path: str) -> bool:
    """Look past folders, which some object stores go on listing after their last object."""
    # Not `find`, which lists all of a large store, nor `walk`, which hides a failed listing.
    try:
        entries = filesystem.ls(path, detail=True)
    except FileNotFoundError:
        return False
    return any(
        entry["type"] != "directory"
        or (entry["name"].rstrip("/") != path and _holds_an_object(filesystem, entry["name"]))
        for entry in entries
    )


class Draft:
    """A group that is being written. Its chunks go to the store, and its metadata waits."""

    def __init__(self, location: Location, earlier: Mapping[str, Any] | None) -> None:
        import zarr  # Not at the top: a fit in memory has no need to wait for it.

        self.identifier = uuid.uuid4().hex
        self.location = location
        self.filesystem, self.path = location.filesystem()
        self.earlier = earlier
        self._store = location.store(read_only=False)
        self._documents: dict[str, Any] = {}
        self._root = zarr.create_group(zarr.storage.MemoryStore(self._documents))
        taken = {n["chunk_key_encoding"]["name"] for n in _arrays(earlier).values()}
        self._naming = "v2" if "default" in taken else "default"

    def group(self, name: str, attributes: Mapping[str, Any]) -> None:
        """Declare a subgroup, or with the name "" add to the root's attributes."""
        (self._root.require_group(name) if name else self._root).attrs.update(attributes)

    def array(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        chunks: Sequence[int],
        dims: Sequence[str] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> "zarr.Array[Any]":
        """Declare an array, and return it for its chunks to be written."""
        from mvca_dask._formats.zarr.array import moved

        dtype = np.dtype(dtype)
        text = dtype.kind in "OSTU"
        declared = self._root.create_array(
            name,
            shape=tuple(map(int, shape)),
            dtype=str if text else dtype.newbyteorder("="),
            chunks=tuple(max(1, int(size)) for size in chunks),
            fill_value="" if text else 0 if dtype.kind == "u" else missing_value(dtype),
            dimension_names=dims,
            overwrite=True,
            attributes=dict(attributes or {}),
            chunk_key_encoding={"name": self._naming, "separator": "/"},
        )
        # Every chunk is stored, so that an absent one always means damage.
        return moved(declared, self._store, {"write_empty_chunks": True})

    def begin(self) -> None:
        marker = f"{self.path}/{UNFINISHED}"
        if self.filesystem.exists(marker):
            self.tidy(self.earlier)
        self.filesystem.pipe_file(marker, self.identifier.encode())

    def commit(self) -> dict[str, Any]:
        import zarr

        with warnings.catch_warnings():
            # xarray expects consolidated metadata, though zarr 3 has yet to specify it.
            warnings.filterwarnings("ignore", "Consolidated metadata", UserWarning)
            zarr.consolidate_metadata(self._root.store)
        if not is_current(self.location, self.identifier):
            raise InputError(f"Another process began to write {self.location} meanwhile.")
        document = self._documents[METADATA].to_bytes()
        self._put(METADATA, document)
        return dict(json.loads(document))

    def abandon(self) -> None:
        """Remove what was written, unless another writer has taken over."""
        if is_current(self.location, self.identifier):
            stop_writers(self.location, self.identifier)
            self.remove_strays(read_root(self.location))

    def tidy(self, root: Mapping[str, Any] | None) -> None:
        """Make the folder agree with a root: each node's own metadata, and no other chunks."""
        nodes = _nodes(root)
        for name, node in nodes.items():
            document = {key: value for key, value in node.items() if key != "consolidated_metadata"}
            self._put(f"{name}/{METADATA}", json.dumps(document, indent=2).encode())
        self.remove_strays(root)

    def remove_strays(self, root: Mapping[str, Any] | None) -> None:
        """Remove the arrays and chunks that a root does not refer to, and then the marker."""
        self.filesystem.invalidate_cache()
        nodes, arrays = _nodes(root), _arrays(root)
        for name in ("", *nodes):
            for entry in self.filesystem.ls(f"{self.path}/{name}".rstrip("/"), detail=True):
                leaf = entry["name"].rstrip("/").rpartition("/")[2]
                if name in arrays:
                    default = arrays[name]["chunk_key_encoding"]["name"] == "default"
                    stray = not (leaf == METADATA or (leaf == "c" if default else leaf.isdigit()))
                else:
                    child = f"{name}/{leaf}".lstrip("/")
                    stray = entry["type"] == "directory" and child not in nodes
                if stray and self._holds_only_zarr(entry["name"]):
                    self._remove(entry["name"])
        self.filesystem.rm_file(f"{self.path}/{UNFINISHED}")

    def _holds_only_zarr(self, path: str) -> bool:
        """Spare what someone has put beside the arrays, such as a folder of figures."""
        names = (name.rpartition("/")[2] for name in self.filesystem.find(path))
        return all(map(_WRITTEN.fullmatch, names))

    def _remove(self, path: str) -> None:
        # fsspec would read brackets and stars in a remote name as a pattern.
        pattern = path if self.location.local else glob.escape(path)
        # An object store may drop an empty folder at any moment after listing it.
        with suppress(FileNotFoundError):
            self.filesystem.rm(pattern, recursive=True)

    def _put(self, key: str, content: bytes) -> None:
        target = f"{self.path}/{key}"
        if self.location.local:
            self.filesystem.pipe_file(f"{target}.partial", content)
            self.filesystem.mv(f"{target}.partial", target)
        else:
            self.filesystem.pipe_file(target, content)


@contextmanager
def drafting(location: Location, kind: str) -> Iterator[Draft]:
    """Write a group where `check_target` allows it. It takes effect as the block ends."""
    with _staged(location) as place:
        with location.explaining("write"):
            draft = Draft(place, read_root(place))
            draft.begin()
        try:
            identity = {KIND: kind, "package_version": __version__, "id": draft.identifier}
            draft.group("", identity)
            yield draft
            with location.explaining("write"):
                root = draft.commit()
        except BaseException as error:
            with suppress(OSError):
                draft.abandon()
            if isinstance(error, OSError):
                with location.explaining("write"):
                    raise
            raise
        with location.explaining("tidy the finished"):
            draft.tidy(root)


@contextmanager
def _staged(location: Location) -> Iterator[Location]:
    """Give a new local folder a hidden name until it is whole."""
    if not location.local or location.path.exists():
        yield location
        return
    target = location.path
    prefix = f".{target.name}.unfinished-"
    for abandoned in target.parent.glob(f"{glob.escape(prefix)}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = target.with_name(prefix + uuid.uuid4().hex[:8])
    try:
        yield Location(str(staging))
        with location.explaining("write"):
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _nodes(root: Mapping[str, Any] | None) -> dict[str, Any]:
    return {} if root is None else dict(root["consolidated_metadata"]["metadata"])


def _arrays(root: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: node for name, node in _nodes(root).items() if node["node_type"] == "array"}

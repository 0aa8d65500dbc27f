"""A zarr group that appears whole or not at all, on a disk or in an object store.

Object stores cannot rename a folder, but any store can replace one small object atomically.
So the root's ``zarr.json``, which holds the consolidated metadata of every array, is written
last, and is what makes the group exist. Zarr has two ways to name chunks, ``c/0/0`` and
``0/0``. A group that replaces another uses the way that the other does not, so the old chunks
stay as they are until the new root has taken over.
"""

import copy
import json
import re
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import missing_value
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import (
    Annotations,
    Box,
    chunk_boxes,
    is_text,
    label_chunks,
    read_box,
)
from mvca_dask._storage.folder import (
    LOCK_FILE,
    Folder,
    Lock,
    check_absent,
    check_apart,
    staged,
    staging_folder,
)
from mvca_dask._version import __version__

if TYPE_CHECKING:
    import zarr

#: Present while a group is being written, or if its writer died. It holds the write's identifier.
UNFINISHED = ".mvca-unfinished"
METADATA = "zarr.json"
#: The root attribute that marks a group as this package's, and says what kind it is.
KIND = "mvca_dask"
# The names of chunks and metadata, and of either while it is being written.
_WRITTEN = re.compile(r"c|\d+|zarr\.json|.*\.partial")
_OTHER_FORMAT = re.compile(r"\.(zip|gz|np[yz]|h5|h5ad|nc|mat|mtx|nii|[ct]sv|parquet)$", re.I)
_COMPRESSOR: Any = {"name": "zstd", "configuration": {"level": 0, "checksum": True}}

# The identifier of each chunk's write that is under way in this process.
_writing: list[str] = []
_changed = threading.Condition()


@dataclass(frozen=True)
class Permit:
    """Lets tasks write to a group for as long as its UNFINISHED file holds this identifier.

    The lock is not enough: tasks may run on other machines, and go on after their driver has died.
    """

    folder: Folder
    identifier: str

    def check(self) -> None:
        if self.folder.read(UNFINISHED) != self.identifier.encode():
            raise InputError(
                f"A worker cannot see the output {self.folder.location}, or another process has "
                "begun to write it. On a cluster, write to a shared disk or to an object store."
            )

    def revoke(self) -> None:
        """Let no task begin to write, and wait for those in this process that have.

        Dask raises at the first task that fails, while the others run on.
        """
        self.check()
        self.folder.write(UNFINISHED, b"")
        with _changed:
            _changed.wait_for(lambda: self.identifier not in _writing)

    def write(self, array: "zarr.Array[Any]", box: Box, values: Array) -> None:
        """Store whole chunks. A part of one would be read and rewritten, and so could be lost."""
        with _changed:
            _writing.append(self.identifier)
        try:
            self.check()
            self.folder.with_retries(lambda: array.set_basic_selection(box, values))
        finally:
            with _changed:
                _writing.remove(self.identifier)
                _changed.notify_all()

    def write_chunk(self, array: "zarr.Array[Any]", index: tuple[int, ...], values: Array) -> None:
        sides = zip(index, array.chunks, strict=True)
        self.write(array, tuple(slice(at * side, (at + 1) * side) for at, side in sides), values)


def read_root(location: Location) -> dict[str, Any] | None:
    """Return the root metadata of a finished group of ours, or None if there is none."""
    document = Folder(location).read(METADATA)
    try:
        root = json.loads(document or "")
        return dict(root) if KIND in root["attributes"] else None
    except (ValueError, KeyError, TypeError):
        return None


def check_group(
    location: Location, kind: str, *, overwrite: bool, inputs: Iterable[Location] = ()
) -> None:
    """Refuse an output that overlaps an input, or would replace anything but our own `kind`."""
    check_apart(location, inputs)
    with location.explaining("write"):
        if location.local:
            parent = next(folder for folder in location.path.parents if folder.exists())
            if not parent.is_dir():
                raise InputError(f"Cannot write {location}: {parent} is not a folder.")
        # Listed before the root is read, since a writer removes its marker after writing that.
        folder = Folder(location)
        entries = {n: sub for n, sub in folder.entries().items() if not LOCK_FILE.fullmatch(n)}
        if (root := read_root(location)) is not None:
            if (found := root["attributes"][KIND]) != kind:
                raise InputError(
                    f"{location} holds a {found}, which is never replaced by a {kind}. "
                    "Choose another output."
                )
            check_absent(location, exists=True, overwrite=overwrite)
        elif UNFINISHED not in entries and any(
            # Some object stores go on listing a folder after its last object.
            location.local or not is_folder or any(folder.files(name))
            for name, is_folder in entries.items()
        ):
            raise InputError(
                f"{location} exists and was not written by mvca-dask, so it is never replaced. "
                "Choose another output."
            )
        elif _OTHER_FORMAT.search(str(location)) and not entries:
            raise InputError(
                f"{location} would be a zarr folder, whatever its suffix. End it in .zarr."
            )


class GroupWriter:
    """A group that is being written. Its chunks go to the store, and its metadata waits."""

    def __init__(self, location: Location) -> None:
        import zarr  # Not at the top: a fit in memory has no need to wait for it.

        self._folder = Folder(location)
        self.permit = Permit(self._folder, uuid.uuid4().hex)
        earlier = read_root(location)
        self._store = location.store(read_only=False)
        self._documents: dict[str, Any] = {}
        self._root = zarr.create_group(zarr.storage.MemoryStore(self._documents))
        taken = {node["chunk_key_encoding"]["name"] for node in arrays_of(earlier).values()}
        self._naming = "v2" if "default" in taken else "default"
        interrupted = self._folder.read(UNFINISHED) is not None
        self._folder.write(UNFINISHED, self.permit.identifier.encode())
        if interrupted:  # Clear what the last writer left.
            self._write_nodes(earlier)
            self._remove_strays(earlier)

    def within(self, name: str) -> "GroupWriter":
        """Return a writer for a subgroup."""
        inner = copy.copy(self)
        inner._root = self._root.require_group(name)
        return inner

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
        """Declare an array, or declare it anew. Its chunks are written through `permit`."""
        from mvca_dask._formats.zarr_array import moved

        dtype = np.dtype(dtype)
        text = dtype.kind in "OSTU"
        declared = self._root.create_array(
            name,
            shape=tuple(map(int, shape)),
            dtype=str if text else dtype.newbyteorder("="),
            chunks=tuple(max(1, int(size)) for size in chunks),
            compressors=_COMPRESSOR,
            fill_value="" if text else 0 if dtype.kind == "u" else missing_value(dtype),
            dimension_names=dims,
            overwrite=True,
            attributes=dict(attributes or {}),
            chunk_key_encoding={"name": self._naming, "separator": "/"},
        )
        # Every chunk is stored, so that an absent one always means damage.
        return moved(declared, self._store, {"write_empty_chunks": True})

    def write(
        self,
        name: str,
        values: Any,
        dims: Sequence[str] | None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy an array, in memory or stored, into the group, a chunk at a time."""
        chunks = label_chunks(values)
        target = self.array(name, values.shape, values.dtype, chunks, dims, attributes)
        for box in chunk_boxes(values.shape, chunks):
            some = read_box(values, box)
            self.permit.write(target, box, as_text(some) if is_text(values) else some)

    def write_annotations(self, side: str, annotations: Annotations) -> dict[str, str]:
        """Write annotations under numbers, since zarr takes few names. Return each one's path."""
        paths = {name: f"annotations/{side}_{number}" for number, name in enumerate(annotations)}
        for name, values in annotations.items():
            self.write(paths[name], values, [side])
        return paths

    def commit(self) -> dict[str, Any]:
        """Write the root with the consolidated metadata, and return it.

        `zarr.consolidate_metadata` always warns, and silencing a warning is not thread-safe.
        """
        nodes = {
            key.rpartition("/")[0]: json.loads(document.to_bytes())
            for key, document in sorted(self._documents.items())
        }
        root: dict[str, Any] = nodes.pop("")
        inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
        root["consolidated_metadata"] = inline
        self.permit.check()
        self._write_json(METADATA, root)
        return root

    def tidy(self, root: Mapping[str, Any]) -> None:
        """After the commit, write each array's own metadata and remove the old chunks."""
        self._write_nodes(root)
        self.permit.check()
        self._remove_strays(root)
        self._folder.remove(UNFINISHED)

    def abandon(self) -> None:
        """Remove what was written, unless another writer has taken over."""
        self.permit.revoke()
        self._remove_strays(read_root(self._folder.location))
        self._folder.remove(UNFINISHED)

    def _write_nodes(self, root: Mapping[str, Any] | None) -> None:
        for name, node in _nodes(root).items():
            document = {key: value for key, value in node.items() if key != "consolidated_metadata"}
            self._write_json(f"{name}/{METADATA}", document)

    def _write_json(self, name: str, document: Mapping[str, Any]) -> None:
        with self._folder.replacing(name) as unfinished:
            self._folder.write(unfinished, json.dumps(document, indent=2).encode())

    def _remove_strays(self, root: Mapping[str, Any] | None) -> None:
        """Remove the arrays and chunks that a root does not refer to.

        What someone has put beside them, such as a folder of figures, is spared.
        """
        folder, nodes, arrays = self._folder, _nodes(root), arrays_of(root)
        for name in ("", *nodes):
            for leaf, is_folder in folder.entries(name).items():
                child = f"{name}/{leaf}".lstrip("/")
                if name in arrays:
                    default = arrays[name]["chunk_key_encoding"]["name"] == "default"
                    stray = not (leaf == METADATA or (leaf == "c" if default else leaf.isdigit()))
                else:
                    stray = child not in nodes if is_folder else leaf == f"{METADATA}.partial"
                held = folder.files(child) if is_folder else [leaf]
                if stray and all(map(_WRITTEN.fullmatch, held)):
                    (folder.remove_folder if is_folder else folder.remove)(child)


@contextmanager
def writing_group(location: Location, kind: str, *, overwrite: bool) -> Iterator[GroupWriter]:
    """Write a group where `check_group` allows it. It takes effect as the block ends."""
    with ExitStack() as held:
        with location.explaining("write"):
            place = location
            # A new folder on a disk has a hidden name until it is whole.
            if location.local and (
                not location.path.exists() or staging_folder(location.path).exists()
            ):
                hidden = held.enter_context(staged(location.path))
                place = location if location.path.exists() else Location(str(hidden))
            held.enter_context(Lock(Folder(place), location))
            # Again, since another writer may have finished before we had the lock.
            check_group(location, kind, overwrite=overwrite)
            writer = GroupWriter(place)
        try:
            identifier = writer.permit.identifier
            writer.group("", {KIND: kind, "package_version": __version__, "id": identifier})
            yield writer
            with location.explaining("write"):
                root = writer.commit()
        except BaseException as error:
            with suppress(OSError, InputError):
                writer.abandon()
            if isinstance(error, OSError):
                with location.explaining("write"):
                    raise
            raise
        with location.explaining("tidy the finished"):
            writer.tidy(root)


def as_text(values: Array) -> Array:
    """Return objects as `str`, with nothing for None."""
    texts = ["" if value is None else str(value) for value in values.flat]
    return np.array(texts, object).reshape(values.shape)


def cf_coordinates(names: Iterable[str | None]) -> dict[str, str]:
    """Return CF's attribute that lists coordinates. Spaces separate them, so no name has one."""
    listed = " ".join(name for name in names if name and len(name.split()) == 1)
    return {"coordinates": listed} if listed else {}


def _nodes(root: Mapping[str, Any] | None) -> dict[str, Any]:
    return {} if root is None else dict(root["consolidated_metadata"]["metadata"])


def arrays_of(root: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: node for name, node in _nodes(root).items() if node["node_type"] == "array"}

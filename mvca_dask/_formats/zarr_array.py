"""One zarr array, read so that a missing store or a corrupt chunk cannot pass for data."""

import math
import platform
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.labelled import PACKING_ATTRIBUTES
from mvca_dask._formats.zarr_checks import Background, CheckedStore, check_length, with_checks
from mvca_dask._sources import variable as variables
from mvca_dask._sources.location import (
    Location,
    changed,
    many_at_once,
    redact,
    retrying,
    sampled_checksum,
    stale,
)
from mvca_dask._sources.variable import Box, Variable, relative

# A listing holds every key in memory, so the absent chunks of a larger array are not counted.
_MOST_LISTED = 50_000
# The most chunks that zarr is asked for at once, since it holds kilobytes for each.
_CHUNKS_AT_ONCE = 1024
# Zarr makes ten requests at once by default, so a remote read is split into batches of that many.
_REQUESTS_AT_ONCE = 10
# How many chunks of another host's copy are compared with the original's.
_COMPARED_CHUNKS = 32
# A codec does not say how much it wrote, so a buffer's last byte is set to this beforehand. Few
# numbers have it as their top byte, and a chunk that does end in it is merely left to zarr.
_UNWRITTEN = 0x81
_STRICT = (
    "The chunk {key} of {name} is absent{others}. Either it is lost, or it held only the fill "
    "value, as which it is read with strict=False (--no-strict)."
)
_UNFINISHED = (
    "{name} looks unfinished: its chunk {key} is absent, and would be read as {fill}, though no "
    "stored row near it is all {fill}. Write the store again, or pass strict=False (--no-strict) "
    "if those are its values."
)
_DAMAGED = "{name} is damaged: its chunk {key} is absent{others}."


class ZarrArray(Variable):
    """A zarr array with its attributes and dimension names, and its values still packed."""

    def __init__(self, array: "zarr.Array[Any]", location: Location | None = None) -> None:
        self.scrub = location.scrub if location else redact
        self.name = "/".join(filter(None, (str(location or redact(str(array.store))), array.path)))
        # A worker's current folder may be another.
        store = array.store
        if isinstance(store, LocalStore):
            store = LocalStore(store.root.absolute(), read_only=True)
        elif isinstance(store, ZipStore) and store.read_only and not store.path.is_absolute():
            store = ZipStore(store.path.absolute(), mode="r")
        self.array = moved(array, store)
        self.shape, self.chunks = array.shape, array.chunks
        #: The shape of a stored object, which is a shard or else a chunk.
        self._object_shape = array.shards or array.chunks
        self.dtype = np.dtype(array.dtype)
        labels = variables.is_text(self) or self.dtype.kind in "mM"
        self.dtype = np.dtype(object) if labels else self.dtype.newbyteorder("=")
        self.attributes = dict(array.attrs)
        names = getattr(array.metadata, "dimension_names", None)
        names = names or self.attributes.get("_ARRAY_DIMENSIONS")
        names = [str(name) for name in names if name] if isinstance(names, list | tuple) else []
        self.has_dims = bool(names) and len(set(names)) == len(names) == array.ndim
        if self.has_dims:
            self.dims = tuple(names)
        codecs = (*array.filters, *array.compressors)
        self.pickled = any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs)
        self._files = ChunkFiles.of(self.array)
        #: The message that refuses an absent chunk, or None to read it as the fill value.
        self._refusal: str | None = None
        self._background: Background | None = None
        self.remote = not location.local if location else isinstance(store, FsspecStore)
        self._host = platform.node()
        #: What that host saw when it sent the array to a worker, which may have its own copy.
        self._original: list[int | None] | None = None
        self._n_absent: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        if platform.node() != self._host or not (checksums := self._checksums()):
            return vars(self)
        if self._n_absent is None:
            self._n_absent = len(self.absent_chunks())
        return {**vars(self), "_original": checksums}

    @property
    def _grid(self) -> list[int]:
        """The number of stored objects along each axis."""
        return [
            -(-size // max(1, n)) for size, n in zip(self.shape, self._object_shape, strict=True)
        ]

    def _checksums(self) -> list[int | None]:
        """Return checksums of evenly spread chunks, if the array is on a disk."""
        store, count = self.array.store, math.prod(self._grid)
        if not isinstance(store, LocalStore):
            return [sampled_checksum(store.path)] if isinstance(store, ZipStore) else []
        places = np.linspace(0, count - 1, min(count, _COMPARED_CHUNKS), dtype=int)
        keys = (self._key(np.unravel_index(place, self._grid)) for place in places)
        return [sampled_checksum(store.root / key, 8) for key in keys]

    def _check_copy(self) -> None:
        """On another host, refuse a copy whose chunks differ from the original's."""
        if self._original is None or platform.node() == self._host:
            return
        self.check_present()
        if self._checksums() != self._original:
            raise stale(self.name)
        self._original = None

    def read(self, box: Box) -> Array:
        self._check_copy()
        if self.pickled:
            raise InputError(f"{self.name} is stored as pickles, which could run code if read.")
        if self._files is not None and (values := self._files.read(box)) is not None:
            return values
        store = self._checked_store()
        values = self._decode(box, store)
        # An absent chunk may mean that the whole store has gone. Otherwise, to save requests, a
        # remote array is checked only at the first box of each pass.
        if store.absent or not (self.remote and values.size and any(side.start for side in box)):
            self.check_present()
        if store.absent and self._n_absent is not None and platform.node() != self._host:
            if len(self.absent_chunks()) > self._n_absent:
                raise stale(self.name)
            self._n_absent = None
        if store.absent and self._refusal:
            raise InputError(self._refusal.format(key=store.absent, name=self.name, others=""))
        # A shard may lack some of its chunks, which only its values show.
        if self._background and (store.absent or self.array.shards):
            self._check_finished(self._background, box, values)
        return self.cast(values)

    def check_present(self) -> None:
        """Refuse an array that has been removed or rewritten since it was opened."""
        now = retrying(self._reopened, self.name, self.scrub)
        if now is None:
            raise InputError(f"{self.name} is missing, or this process cannot see it.")
        # Rows that are appended leave the others as they were.
        if _layout(now) != _layout(self.array) or any(np.less(now.shape, self.shape)):
            raise changed(self.name)

    def absent_chunks(self) -> list[str]:
        if math.prod(self._grid) > _MOST_LISTED or not is_listable(self.array.store):
            return []
        listing = self._checked_store()
        retrying(lambda: moved(self.array, listing).nchunks_initialized, self.name, self.scrub)
        return [key for key in map(self._key, np.ndindex(*self._grid)) if key not in listing.listed]

    def check_chunks(
        self, strict: bool | None, columns: Sequence[int] | None, missing: Sequence[Any] = ()
    ) -> None:
        if strict:
            self.require_chunks(_STRICT)
        if strict is not None:
            return
        fill = self.array.fill_value or 0
        if columns is None:
            self._refusal = _STRICT
        # A fill value that is read as missing cannot pass for data.
        elif self.dtype.kind in "biuf" and self.shape and not (np.isnan(fill) or fill in missing):
            self._background = Background(self.shape, self.array.chunks, fill, tuple(columns))

    def require_chunks(self, refusal: str = _DAMAGED, *, now: bool = True) -> None:
        """Refuse absent chunks with this message at every read, and also `now`."""
        self._refusal = refusal
        if now and (absent := self.absent_chunks()):
            others = f", the first of {len(absent)}"
            raise InputError(refusal.format(key=absent[0], name=self.name, others=others))

    def _check_finished(self, background: Background, box: Box, values: Array) -> None:
        def read(part: Box, fill: Any) -> Array:
            return self._decode(part, self._checked_store(), self.dtype.type(fill))

        if (index := background.unexplained(box, values, read)) is not None:
            key = self._key(np.multiply(index, self.array.chunks) // self._object_shape)
            key = f"{list(index)} in the shard {key}" if self.array.shards else key
            raise InputError(_UNFINISHED.format(name=self.name, key=key, fill=background.fill))

    def _checked_store(self) -> CheckedStore:
        return CheckedStore(self.array.store, self.name, self.scrub)

    def _reopened(self) -> "zarr.Array[Any] | None":
        version = self.array.metadata.zarr_format
        try:
            return zarr.open_array(self.array.store_path, mode="r", zarr_format=version)
        except (FileNotFoundError, ValueError):
            return None

    def _decode(self, box: Box, store: CheckedStore, fill: Any = None) -> Array:
        """Read a box through zarr, naming any corrupt chunk. `fill` replaces the fill value."""
        if 0 in variables.box_shape(box):
            return np.empty(variables.box_shape(box), self.dtype)
        metadata = self.array.metadata
        metadata = metadata if fill is None else replace(metadata, fill_value=fill)
        array = zarr.Array(
            zarr.AsyncArray(with_checks(metadata), StorePath(store, self.array.path))
        )
        try:
            return self._in_batches(array, box, store)
        except InputError:
            raise
        except Exception as failure:  # noqa: BLE001  (the codecs share no base class)
            self.check_present()
            for index, part in variables.boxes_in_chunks(box, self._object_shape):
                try:
                    array[part]
                except InputError:
                    raise
                except Exception as error:  # noqa: BLE001
                    reason = self.scrub(str(error)) or type(error).__name__
                    message = f"The chunk {self._key(index)} of {self.name} is corrupt: {reason}"
                    raise InputError(message) from None
            # No chunk fails a second time, so the fault was temporary.
            raise OSError(self.scrub(str(failure))) from None

    def _in_batches(self, array: "zarr.Array[Any]", box: Box, store: CheckedStore) -> Array:
        """Ask zarr for a few chunks at a time. A remote array's batches are fetched together."""
        sides = zip(box, array.chunks, strict=True)
        n_decoded = math.prod((-(-side.stop // n) - side.start // n) * n for side, n in sides)
        # Together they hold all their chunks at once, so the box must have most of those values.
        fills_chunks = n_decoded <= 2 * math.prod(variables.box_shape(box))
        together = self.remote and not array.shards and fills_chunks
        most = _REQUESTS_AT_ONCE if together else _CHUNKS_AT_ONCE
        parts = variables.split_box(box, array.chunks, most)
        if len(parts) == 1:
            return self._select(array, box, store)
        values = np.empty(variables.box_shape(box), array.dtype)

        def copy(part: Box) -> None:
            values[relative(part, box)] = self._select(array, part, store)

        list(many_at_once(copy, parts, together))
        return values

    def _select(self, array: "zarr.Array[Any]", box: Box, store: CheckedStore) -> Array:
        """Read a box, after telling the store which inner chunks of remote shards it touches."""
        if self.remote and array.shards:
            inner = np.floor_divide(array.shards, array.chunks)
            for shard, part in variables.boxes_in_chunks(box, array.shards):
                indices = np.array([i for i, _ in variables.boxes_in_chunks(part, array.chunks)])
                places = np.ravel_multi_index(tuple((indices % inner).T), tuple(inner))
                store.wanted[self._key(shard)] = places
        return np.asarray(array[box])

    def _key(self, index: Any) -> str:
        """Return the key of the stored object at this place in the grid."""
        key = self.array.metadata.encode_chunk_key(tuple(map(int, index)))
        return f"{self.array.path}/{key}".lstrip("/")


def is_listable(store: Store) -> bool:
    """Return whether the keys can be listed, as those of a web server cannot."""
    web = str(getattr(store, "path", "")).startswith(("http://", "https://"))
    return store.supports_listing and not web


def _layout(array: "zarr.Array[Any]") -> tuple[Any, ...]:
    """Return what gives the stored bytes their meaning."""
    packing = str([array.attrs.get(name) for name in PACKING_ATTRIBUTES])
    key = array.metadata.encode_chunk_key((1,) * array.ndim)
    return array.chunks, array.dtype, getattr(array.metadata, "order", None), key, packing


def moved(array: Any, store: Store, config: Any = None) -> "zarr.Array[Any]":
    """Return an array with the same metadata and path, whose chunks are in another store."""
    return zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path), config))


class ChunkFiles:
    """Decodes the commonest zarr arrays from their files, straight into the result.

    Zarr decodes each chunk into a buffer of its own and copies it out, on threads that Dask does
    not count. This saves 40 to 80% of a read's CPU time. Anything unusual is left to zarr.
    """

    def __init__(self, array: Any, metadata_file: Path, compressor: str | None) -> None:
        """`compressor` is the name of one that needs no settings to decode."""
        self.chunks, self.dtype, self.compressor = array.chunks, np.dtype(array.dtype), compressor
        self.folder, self.key_of = metadata_file.parent, array.metadata.encode_chunk_key
        self.metadata_file, self.stamp = metadata_file, _stamp(metadata_file)

    @classmethod
    def of(cls, array: "zarr.Array[Any]") -> "ChunkFiles | None":
        """Return the files of an array on a disk, if each holds plain numbers in C order."""
        dtype = np.dtype(array.dtype)
        plain = array.ndim and dtype.kind in "iuf" and dtype.isnative and not array.filters
        if type(array.store) is not LocalStore or array.shards or not plain:
            return None
        described: Any = array.metadata.to_dict()
        if array.metadata.zarr_format == 2:
            name, in_order = ".zarray", described["order"] == "C"
            compressors = [getattr(codec, "codec_id", "") for codec in array.compressors]
        else:
            serializer, *others = described["codecs"]
            endian = serializer.get("configuration", {}).get("endian", "little")
            name = "zarr.json"
            in_order = serializer["name"] == "bytes" and endian == "little" and np.little_endian
            compressors = [codec["name"] for codec in others]
        file = array.store.root / array.path / name
        if not (in_order and compressors in ([], ["zstd"], ["blosc"], ["lz4"]) and file.is_file()):
            return None
        return cls(array, file, compressors[0] if compressors else None)

    def read(self, box: Box) -> Array | None:
        """Return a box, or None if a chunk is absent or corrupt or the array has changed."""
        values = np.empty(variables.box_shape(box), self.dtype)
        try:
            for index, part in variables.boxes_in_chunks(box, self.chunks):
                target = values[relative(part, box)]
                in_place = target.shape == self.chunks and target.flags.c_contiguous
                chunk = target if in_place else np.empty(self.chunks, self.dtype)
                if not self._decode(index, chunk.reshape(-1).view(np.uint8)):
                    return None
                if not in_place:
                    whole = (
                        slice(i * n, i * n + n) for i, n in zip(index, self.chunks, strict=True)
                    )
                    target[...] = chunk[relative(part, tuple(whole))]
            return values if _stamp(self.metadata_file) == self.stamp else None
        except (OSError, ValueError, RuntimeError, MemoryError):
            return None

    def _decode(self, index: tuple[int, ...], buffer: Array) -> bool:
        """Decode a chunk into a buffer of bytes, and return whether it filled it exactly."""
        with open(self.folder / self.key_of(index), "rb") as file:
            if self.compressor is None:
                return file.readinto(buffer.data) == len(buffer) and not file.read(1)
            encoded = file.read()
        if self.compressor == "blosc":
            check_length(encoded)
        buffer[-1] = _UNWRITTEN
        numcodecs.get_codec({"id": self.compressor}).decode(encoded, buffer)
        return bool(buffer[-1] != _UNWRITTEN)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size

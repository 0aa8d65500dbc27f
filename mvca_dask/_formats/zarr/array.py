"""One zarr array, read so that a missing store or a corrupt chunk cannot pass for data."""

import lzma
import zlib
from collections.abc import AsyncIterator, Iterator
from gzip import BadGzipFile
from typing import Any
from zipfile import BadZipFile

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore, StorePath, WrapperStore, ZipStore

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.zarr.files import ChunkFiles
from mvca_dask._sources.coordinates import as_labels, is_text
from mvca_dask._sources.location import Location, redact
from mvca_dask._sources.stored import Box, Stored, box_shape, boxes_in_chunks, whole_box

# What the codecs raise for bytes that they cannot decode.
_UNDECODABLE = (
    *(ValueError, RuntimeError, TypeError, IndexError, EOFError),
    *(zlib.error, lzma.LZMAError, BadGzipFile, BadZipFile),
)


class ZarrArray(Stored):
    def __init__(self, array: "zarr.Array[Any]", location: Location | None = None) -> None:
        self.location = location
        self.name = "/".join(filter(None, (str(location or redact(str(array.store))), array.path)))
        self.array = _with_absolute_path(array)
        self.shape, self.chunks = array.shape, array.chunks
        self.dtype = np.dtype(array.dtype)
        self.dtype = np.dtype(object) if is_text(self) else self.dtype.newbyteorder("=")
        self.attributes: dict[str, Any] = dict(array.attrs)
        names = getattr(array.metadata, "dimension_names", None)
        names = names or self.attributes.get("_ARRAY_DIMENSIONS")
        named = names and len(set(filter(None, names))) == array.ndim
        self.dims: tuple[str, ...] | None = tuple(map(str, names)) if names and named else None
        codecs = (*array.filters, *array.compressors)
        self.pickled = any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs)
        self._files = ChunkFiles.of(self.array)

    def read(self, box: Box) -> Array:
        if self.pickled:
            raise InputError(f"{self.name} is stored as pickles, which could run code if read.")
        if self._files is not None and (values := self._files.read(box)) is not None:
            return values
        try:
            values = self._decode(box)
            # The chunks of a store that has gone are read as fill values.
            if self._may_be_unstored(values, box):
                self.check_present()
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                self.check_present()
            if self.location is None or self.location.local:
                raise
            raise OSError(f"{self.name}: {self.location.scrub(str(error))}") from None
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)

    def check_present(self) -> None:
        try:
            version = self.array.metadata.zarr_format
            now = zarr.open_array(self.array.store_path, mode="r", zarr_format=version)
        except (FileNotFoundError, ValueError):
            raise InputError(f"{self.name} is missing, or this process cannot see it.") from None
        if _layout(now) != _layout(self.array) or now.shape < self.shape:
            raise InputError(f"{self.name} has been rewritten since it was opened.")

    def absent_chunks(self) -> Iterator[str] | None:
        if not self.array.store.supports_listing or (self.location and not self.location.listable):
            return None
        listing = _Listing(self.array.store)
        listed = moved(self.array, listing)
        if listed.nchunks_initialized >= listed.nchunks and listed.shards is None:
            return iter(())
        keys = (key for key, _ in self._objects(whole_box(self.shape)))
        return (key for key in keys if key not in listing.keys)

    def require_chunks(self) -> None:
        """Refuse an array that was written with every chunk, if one is absent."""
        if (key := next(self.absent_chunks() or iter(()), None)) is not None:
            raise InputError(f"{self.location} is damaged: its chunk {key} is absent.")

    def _may_be_unstored(self, values: Array, box: Box) -> bool:
        """Spare a remote read its second request where every chunk shows a value of its own."""
        if self.location is None or self.location.local or is_text(self) or not values.size:
            return True
        starts = [
            np.unique(np.maximum(np.arange(-(side.start % size), length, size), 0))
            for side, size, length in zip(box, self.array.chunks, values.shape, strict=True)
        ]
        corners = values[np.ix_(*starts)]
        return bool(np.any((corners == (self.array.fill_value or 0)) | (corners != corners)))

    def _decode(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype)
        try:
            return np.asarray(self.array[box])
        except _UNDECODABLE as failure:
            self.check_present()
            for key, part in self._objects(box):
                try:
                    self.array[part]
                except _UNDECODABLE as error:
                    raise InputError(
                        f"The chunk {key} of {self.name} is corrupt: {error}"
                    ) from None
            # No chunk fails a second time, so the fault was a passing one.
            raise OSError(str(failure)) from failure

    def _objects(self, box: Box) -> Iterator[tuple[str, Box]]:
        """Yield the key of each stored object that a box touches, and the part that it holds."""
        for index, part in boxes_in_chunks(box, self.array.shards or self.array.chunks):
            key = self.array.metadata.encode_chunk_key(index)
            yield f"{self.array.path}/{key}".lstrip("/"), part


class _Listing(WrapperStore[Store]):
    """Notes the keys that zarr lists to count chunks: it has no public call that returns them."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.listed = store
        self.keys: set[str] = set()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for key in self.listed.list_prefix(prefix):
            self.keys.add(key)
            yield key


def _layout(array: "zarr.Array[Any]") -> tuple[Any, ...]:
    return array.chunks, array.dtype, array.metadata.encode_chunk_key((1,) * array.ndim)


def moved(array: Any, store: Store, config: Any = None) -> "zarr.Array[Any]":
    """Return an array with the same metadata and path, whose chunks are in another store."""
    return zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path), config))


def _with_absolute_path(array: "zarr.Array[Any]") -> "zarr.Array[Any]":
    """Return the array in a form that means the same to a worker, and that cannot write."""
    store = array.store
    if isinstance(store, LocalStore):
        store = LocalStore(store.root.absolute(), read_only=True)
    elif isinstance(store, ZipStore) and store.read_only and not store.path.is_absolute():
        store = ZipStore(store.path.absolute(), mode="r")
    return moved(array, store)

"""One zarr array, read so that a missing store or a corrupt chunk cannot pass for data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore, StorePath, ZipStore

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.zarr.blosc import with_checks
from mvca_dask._formats.zarr.files import ChunkFiles
from mvca_dask._formats.zarr.unfinished import Background
from mvca_dask._formats.zarr.views import CheckedStore, KeyListing
from mvca_dask._sources.coordinates import as_labels, is_text
from mvca_dask._sources.location import Location, redact
from mvca_dask._sources.packing import PACKING_ATTRIBUTES
from mvca_dask._sources.retrying import retrying
from mvca_dask._sources.stamp import changed
from mvca_dask._sources.stored import Box, Stored, box_shape, boxes_in_chunks, whole_box

# A listing holds every key in memory, so the absent chunks of a larger array are not counted.
_MOST_LISTED = 50_000
_CHUNKS_AT_ONCE = 1024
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


class ZarrArray(Stored):
    def __init__(self, array: "zarr.Array[Any]", location: Location | None = None) -> None:
        self.location, self.scrub = location, location.scrub if location else redact
        self.name = "/".join(filter(None, (str(location or redact(str(array.store))), array.path)))
        self.array = _with_absolute_path(array)
        self.shape, self.chunks = array.shape, array.chunks
        self.dtype = np.dtype(array.dtype)
        labels = is_text(self) or self.dtype.kind in "mM"
        self.dtype = np.dtype(object) if labels else self.dtype.newbyteorder("=")
        self.attributes: dict[str, Any] = dict(array.attrs)
        names = getattr(array.metadata, "dimension_names", None)
        names = names or self.attributes.get("_ARRAY_DIMENSIONS")
        names = [str(name) for name in names if name] if isinstance(names, list | tuple) else []
        self.dims = tuple(names) if names and len(set(names)) == array.ndim else None
        codecs = (*array.filters, *array.compressors)
        self.pickled = any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs)
        self._files = ChunkFiles.of(self.array)
        #: The message that refuses an absent chunk, or None to read it as the fill value.
        self._refusal: str | None = None
        self._background: Background | None = None

    def read(self, box: Box) -> Array:
        if self.pickled:
            raise InputError(f"{self.name} is stored as pickles, which could run code if read.")
        if self._files is not None and (values := self._files.read(box)) is not None:
            return values
        store = CheckedStore(self.array.store, self.name, self.scrub)
        values = self._decode(box, store)
        # The chunks of a store that has gone are absent too. A server is otherwise asked only
        # once a pass whether the array is still the same.
        remote = self.location is not None and not self.location.local
        if store.absent or not remote or not values.size or not any(side.start for side in box):
            self.check_present()
        if store.absent and self._refusal:
            raise InputError(self._refusal.format(key=store.absent, name=self.name, others=""))
        # A shard may lack some of its chunks, which only its values show.
        if self._background and (store.absent or self.array.shards):
            self._check_finished(self._background, box, values)
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)

    def check_present(self) -> None:
        now = retrying(self._reopened, self.name, self.scrub)
        if now is None:
            raise InputError(f"{self.name} is missing, or this process cannot see it.")
        # Rows that are appended leave the others as they were.
        if _layout(now) != _layout(self.array) or any(np.less(now.shape, self.shape)):
            raise changed(self.name)

    def absent_chunks(self) -> Iterator[str] | None:
        sides = zip(self.shape, self.array.shards or self.array.chunks, strict=True)
        count = math.prod(-(-size // max(1, side)) for size, side in sides)
        if count > _MOST_LISTED or not is_listable(self.array.store):
            return None
        listing = KeyListing(self.array.store)
        retrying(lambda: moved(self.array, listing).nchunks_initialized, self.name, self.scrub)
        keys = (key for key, _ in self._objects(whole_box(self.shape))) if count else ()
        return (key for key in keys if key not in listing.keys)

    def be_strict(self) -> None:
        self.require_chunks(_STRICT)

    def refuse_unfinished(
        self, columns: tuple[int, ...] | None, missing: Sequence[Any] = ()
    ) -> None:
        fill = self.array.fill_value or 0
        if columns is None:
            self._refusal = _STRICT
        # What is read as missing cannot pass for data.
        elif (
            self.dtype.kind in "biuf" and self.shape and not np.isnan(fill) and fill not in missing
        ):
            self._background = Background(self.shape, self.array.chunks, fill, columns)

    def require_chunks(self, refusal: str = _DAMAGED) -> None:
        """Refuse absent chunks, now and at every read. By default, all were written."""
        self._refusal = refusal
        if absent := list(self.absent_chunks() or ()):
            others = f", the first of {len(absent)}"
            raise InputError(refusal.format(key=absent[0], name=self.name, others=others))

    def _check_finished(self, background: Background, box: Box, values: Array) -> None:
        def read(part: Box, fill: Any) -> Array:
            store = CheckedStore(self.array.store, self.name, self.scrub)
            return self._decode(part, store, self.dtype.type(fill))

        if (index := background.unexplained(box, values, read)) is not None:
            sides = zip(index, self.array.chunks, strict=True)
            key, _ = next(self._objects(tuple(slice(i * n, i * n + 1) for i, n in sides)))
            key = f"{list(index)} in the shard {key}" if self.array.shards else key
            raise InputError(_UNFINISHED.format(name=self.name, key=key, fill=background.fill))

    def _reopened(self) -> "zarr.Array[Any] | None":
        version = self.array.metadata.zarr_format
        try:
            return zarr.open_array(self.array.store_path, mode="r", zarr_format=version)
        except (FileNotFoundError, ValueError):
            return None

    def _decode(self, box: Box, store: Store, fill: Any = None) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype)
        place = StorePath(store, self.array.path)
        metadata = self.array.metadata
        metadata = metadata if fill is None else replace(metadata, fill_value=fill)
        array = zarr.Array(zarr.AsyncArray(with_checks(metadata), place))
        try:
            return self._in_parts(array, box)
        except InputError:
            raise
        except Exception as failure:  # noqa: BLE001  (the codecs share no base class)
            self.check_present()
            for key, part in self._objects(box):
                try:
                    array[part]
                except InputError:
                    raise
                except Exception as error:  # noqa: BLE001
                    reason = self.scrub(str(error)) or type(error).__name__
                    raise InputError(
                        f"The chunk {key} of {self.name} is corrupt: {reason}"
                    ) from None
            # No chunk fails a second time, so the fault was a passing one.
            raise OSError(self.scrub(str(failure))) from None

    def _in_parts(self, array: "zarr.Array[Any]", box: Box) -> Array:
        """Read a few chunks at a time, since zarr holds kilobytes for each that it is asked for."""
        sides = list(zip(box, array.chunks, strict=True))
        spanned = tuple((side.stop - 1) // size - side.start // size + 1 for side, size in sides)
        if math.prod(spanned) <= _CHUNKS_AT_ONCE:
            return np.asarray(array[box])
        axis = int(np.argmax(spanned))
        side, size = sides[axis]
        middle = (side.start // size + spanned[axis] // 2) * size
        halves = (slice(side.start, middle), slice(middle, side.stop))
        parts = [self._in_parts(array, (*box[:axis], half, *box[axis + 1 :])) for half in halves]
        return np.concatenate(parts, axis)

    def _objects(self, box: Box) -> Iterator[tuple[str, Box]]:
        """Yield the key of each stored object that a box touches, and the part that it holds."""
        for index, part in boxes_in_chunks(box, self.array.shards or self.array.chunks):
            key = self.array.metadata.encode_chunk_key(index)
            yield f"{self.array.path}/{key}".lstrip("/"), part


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


def _with_absolute_path(array: "zarr.Array[Any]") -> "zarr.Array[Any]":
    """Return the array in a form that means the same to a worker, and that cannot write."""
    store = array.store
    if isinstance(store, LocalStore):
        store = LocalStore(store.root.absolute(), read_only=True)
    elif isinstance(store, ZipStore) and store.read_only and not store.path.is_absolute():
        store = ZipStore(store.path.absolute(), mode="r")
    return moved(array, store)

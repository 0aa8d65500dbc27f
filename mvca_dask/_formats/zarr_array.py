"""Views of a store, through which zarr's own reads are retried, checked and noted.

Telling a store that its writer never finished from one with empty background.

Zarr stores no chunk that holds only the fill value, so an absent chunk may be either. Background
seldom ends exactly at the edges of chunks: where it is real, some stored rows are empty too.

One zarr array, read so that a missing store or a corrupt chunk cannot pass for data.
"""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, Store
from zarr.storage import LocalStore, StorePath, WrapperStore, ZipStore

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.zarr_chunks import ChunkFiles, with_checks
from mvca_dask._sources.location import Location, changed, pause_after, redact, retrying
from mvca_dask._sources.stored import (
    PACKING_ATTRIBUTES,
    Box,
    Stored,
    box_shape,
    boxes_in_chunks,
    whole_box,
)
from mvca_dask._sources.variable import as_labels, is_text


class CheckedStore(WrapperStore[Store]):
    """Asks again for an object whose failure may pass, and notes the first that is absent."""

    def __init__(self, store: Store, name: str, scrub: Callable[[str], str]) -> None:
        super().__init__(store)
        self.inner, self.name, self.scrub = store, name, scrub
        self.absent: str | None = None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        tries = 0
        while True:
            try:
                value = await self.inner.get(key, prototype, byte_range)
                break
            except FileNotFoundError:  # The whole folder has gone.
                value = None
                break
            except Exception as error:
                tries += 1
                pause = pause_after(error, tries, f"{key} of {self.name}", self.scrub)
                if pause is None:
                    raise
            await asyncio.sleep(pause)
        ranged = isinstance(byte_range, RangeByteRequest)
        if value is None:
            self.absent = self.absent or key
        # Zarr would take the missing bytes of a shard for chunks that were never written.
        elif len(value) < (byte_range.end - byte_range.start if ranged else 1):
            raise ValueError("it is cut short")
        return value


class KeyListing(WrapperStore[Store]):
    """Notes the keys that zarr lists to count chunks: it has no public call that returns them."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.inner = store
        self.keys: set[str] = set()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for key in self.inner.list_prefix(prefix):
            self.keys.add(key)
            yield key


#: Gives the values in a box, with the second argument for those of absent chunks.
Read: TypeAlias = Callable[[Box, Any], Array]

# The search for an empty row runs on one thread, so it gives up after a few seconds' reading.
_MOST_CHUNKS = 2000
_MOST_BYTES = 2**30


@dataclass
class Background:
    """What is known of an array's empty rows. A band is the chunks that hold the same rows."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    fill: Any
    #: The axes that run along a row.
    columns: tuple[int, ...]
    #: Whether whole rows may be absent, and whether parts of rows may.
    _empty_rows: bool = False
    _empty_parts: bool = False
    _checked_bands: set[int] = field(default_factory=set)

    def unexplained(self, box: Box, values: Array, read: Read) -> tuple[int, ...] | None:
        """Return the index of an absent chunk in a box that cannot be background, if any."""
        if self._empty_rows:
            return None
        for index, part in boxes_in_chunks(box, self.chunks):
            inside = zip(part, box, strict=True)
            own = values[tuple(slice(p.start - b.start, p.stop - b.start) for p, b in inside)]
            if not own.size or own.flat[0] != self.fill or (own != self.fill).any():
                continue
            band = int(np.ravel_multi_index(index, self._grid, mode="clip"))
            if band in self._checked_bands or not self._is_absent(part, read):
                continue
            if all(self._is_absent(chunk, read) for chunk in self._chunks_of(band)):
                self._empty_rows = self._search(band, read, whole_rows=True)
                return None if self._empty_rows else index
            self._empty_parts = self._empty_parts or self._search(band, read, whole_rows=False)
            if not self._empty_parts:
                return index
            self._checked_bands.add(band)
        return None

    def _search(self, start: int, read: Read, *, whole_rows: bool) -> bool:
        """Look for a stored row that is empty, or else for an empty row or column of one chunk."""
        rows = tuple(axis for axis in range(len(self.shape)) if axis not in self.columns)
        n_chunks = n_bytes = 0
        for band in _outwards(start, math.prod(self._grid)):
            empty: Any = True
            for chunk in self._chunks_of(band):
                if n_chunks > _MOST_CHUNKS or n_bytes > _MOST_BYTES:
                    # Nothing stored within reach, not even at the start: a mostly empty image.
                    return n_bytes == 0
                n_chunks += 1
                if self._is_absent(chunk, read):
                    continue
                values = read(chunk, self.fill)
                n_bytes += values.nbytes
                is_fill = values == self.fill
                if whole_rows:
                    empty = empty & is_fill.all(self.columns)
                    if not empty.any():
                        break
                elif is_fill.all(self.columns).any() or is_fill.all(rows).any():
                    return True
            if empty is not True and empty.any():
                return True
        return False

    def _is_absent(self, box: Box, read: Read) -> bool:
        """A value that changes with the fill value is not stored. This sees inside shards too."""
        corner = tuple(slice(side.start, side.start + 1) for side in box)
        return all(read(corner, fill).item() == fill for fill in (1, 0))

    @property
    def _grid(self) -> tuple[int, ...]:
        """The number of bands along each axis."""
        sides = enumerate(zip(self.shape, self.chunks, strict=True))
        return tuple(1 if axis in self.columns else -(-size // n) for axis, (size, n) in sides)

    def _chunks_of(self, band: int) -> Iterator[Box]:
        box = list(whole_box(self.shape))
        for axis, place in enumerate(map(int, np.unravel_index(band, self._grid))):
            if axis not in self.columns:
                side = self.chunks[axis]
                box[axis] = slice(place * side, min((place + 1) * side, self.shape[axis]))
        return (part for _, part in boxes_in_chunks(tuple(box), self.chunks))


def _outwards(start: int, count: int) -> Iterator[int]:
    """Yield 0, where a writer begins, and then the other numbers, nearest to `start` first."""
    yield 0
    for pair in itertools.zip_longest(range(start, 0, -1), range(start + 1, count)):
        yield from filter(None, pair)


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

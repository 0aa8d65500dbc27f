"""Checks that zarr does not make: for truncated chunks, and for a store that was never finished."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numcodecs
import numpy as np
from zarr.abc.codec import BytesBytesCodec
from zarr.abc.store import RangeByteRequest, Store
from zarr.codecs import ShardingCodec
from zarr.storage import WrapperStore

from mvca_dask._core.block import Array
from mvca_dask._sources.location import merged, pause_after
from mvca_dask._sources.variable import Box, boxes_in_chunks, relative, whole_box

#: Reads a box of an array. Its second argument is the fill value to use for absent chunks.
Read: TypeAlias = Callable[[Box, Any], Array]

_BLOSC_HEADER_BYTES = 16
# The search for an empty row runs on one thread, so it gives up after a few seconds' reading.
_MOST_CHUNKS = 2000
_MOST_BYTES = 2**30


class CheckedStore(WrapperStore[Store]):
    """Retries temporary failures, refuses truncated objects, and notes the first absent key."""

    def __init__(self, store: Store, name: str, scrub: Callable[[str], str]) -> None:
        super().__init__(store)
        self.inner, self.name, self.scrub = store, name, scrub
        self.absent: str | None = None
        #: The keys that zarr has listed to count chunks: it has no public call that returns them.
        self.listed: set[str] = set()
        #: By a shard's key, the places in its index of the inner chunks that will be asked for.
        self.wanted: dict[str, Array] = {}
        self._held: dict[str, list[tuple[RangeByteRequest, Any]]] = {}

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        for held, value in self._held.get(key, ()):
            if isinstance(byte_range, RangeByteRequest):
                start, stop = byte_range.start - held.start, byte_range.end - held.start
                if value is not None and 0 <= start < stop <= len(value):
                    return value[start:stop]
        value = await self._request(key, prototype, byte_range)
        # Zarr reads a shard's index, and then its inner chunks one by one. Fetch them together.
        if byte_range and value is not None and (places := self.wanted.pop(key, None)) is not None:
            # The index has an offset and a length for each chunk, both all ones if it is absent.
            index = np.frombuffer(value.to_bytes(), "<i8", len(value) // 16 * 2).reshape(-1, 2)
            ranges = merged((at, at + n) for at, n in index[places].tolist() if min(at, n) >= 0)
            requests = [RangeByteRequest(*one) for one in ranges]
            values = await asyncio.gather(*(self._request(key, prototype, r) for r in requests))
            self._held[key] = list(zip(requests, values, strict=True))
        return value

    async def _request(self, key: str, prototype: Any, byte_range: Any) -> Any:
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

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for key in self.inner.list_prefix(prefix):
            self.listed.add(key)
            yield key


def check_length(encoded: Any) -> None:
    """Refuse a truncated Blosc chunk, which numcodecs would decode past its end."""
    raw = np.frombuffer(encoded, np.uint8)
    if len(raw) < _BLOSC_HEADER_BYTES or len(raw) < int.from_bytes(raw[12:16].tobytes(), "little"):
        raise ValueError("it is shorter than its Blosc header says")


def with_checks(metadata: Any) -> Any:
    """Return an array's metadata with a check before each Blosc codec, those in shards too."""
    if metadata.zarr_format == 3:
        return replace(metadata, codecs=_with_checks(metadata.codecs))
    filters = metadata.filters and tuple(map(_checked, metadata.filters))
    return replace(metadata, compressor=_checked(metadata.compressor), filters=filters)


class _CheckedBlosc(numcodecs.Blosc):  # type: ignore[misc]
    def decode(self, buf: Any, out: Any = None) -> Any:
        check_length(buf)
        return super().decode(buf, out)


@dataclass(frozen=True)
class _LengthCheck(BytesBytesCodec):
    is_fixed_size = False

    async def decode(self, chunks_and_specs: Iterable[tuple[Any, Any]]) -> list[Any]:
        chunks = [chunk for chunk, _ in chunks_and_specs]
        for chunk in chunks:
            if chunk is not None:
                check_length(chunk.as_numpy_array())
        return chunks

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


def _checked(codec: Any) -> Any:
    return _CheckedBlosc() if isinstance(codec, numcodecs.Blosc) else codec


def _with_checks(codecs: Iterable[Any]) -> list[Any]:
    checked: list[Any] = []
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            checked.append(replace(codec, codecs=tuple(_with_checks(codec.codecs))))
        else:
            is_blosc = codec.to_dict()["name"] in ("blosc", "numcodecs.blosc")
            checked += [codec, _LengthCheck()] if is_blosc else [codec]
    return checked


@dataclass
class Background:
    """Tells chunks that are absent because they are empty from chunks that were never written.

    Zarr does not store a chunk that holds only the fill value, so an absent chunk may be either.
    But an empty region, such as an image's background, seldom ends exactly at the edges of chunks.
    Where it is real, some stored rows are empty too. A *band* is all the chunks of some rows.
    """

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    fill: Any
    #: The axes that run along a row.
    columns: tuple[int, ...]
    #: Whether stored chunks have shown that whole rows can be empty, and that parts of rows can.
    _empty_rows: bool = False
    _empty_parts: bool = False
    _checked_bands: set[int] = field(default_factory=set)

    def unexplained(self, box: Box, values: Array, read: Read) -> tuple[int, ...] | None:
        """Return the index of an absent chunk in a box that cannot be background, if any."""
        if self._empty_rows:
            return None
        for index, part in boxes_in_chunks(box, self.chunks):
            own = values[relative(part, box)]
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
        """Return whether the stored bands near band `start` have an empty row.

        Without `whole_rows`, an empty row or column of a single chunk is enough.
        """
        rows = tuple(axis for axis in range(len(self.shape)) if axis not in self.columns)
        n_chunks = n_bytes = 0
        reach = 2 * _MOST_CHUNKS
        near = range(max(start - reach, 1), min(start + reach, math.prod(self._grid)))
        # Band 0 comes first, since a writer begins there.
        for band in (0, *sorted(near, key=lambda band: abs(band - start))):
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
        """Return whether a chunk reads as any fill value it is given. This works in shards too."""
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

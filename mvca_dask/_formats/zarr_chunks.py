"""Check the length of a Blosc chunk, which numcodecs would decode past its end.

The commonest zarr arrays, decoded from their files straight into the block that is asked for.

Zarr decodes each chunk into a buffer of its own and copies it out, on threads that Dask does not
count. This short cut saves 40 to 80% of a read's CPU time. Whatever is at all unusual is left to
zarr, errors included.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec
from zarr.storage import LocalStore

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, box_shape, boxes_in_chunks

_HEADER_BYTES = 16


def check_length(encoded: Any) -> None:
    raw = np.frombuffer(encoded, np.uint8)
    if len(raw) < _HEADER_BYTES or len(raw) < int.from_bytes(raw[12:16].tobytes(), "little"):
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


# A codec does not say how much it wrote, so a buffer's last byte holds this until it is filled.
# It is the top byte of no likely number; a chunk that does end in it is merely left to zarr.
_UNWRITTEN = 0x81


@dataclass(frozen=True)
class ChunkFiles:
    folder: Path
    key_of: Callable[[tuple[int, ...]], str]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    #: The name of a compressor, whose frames describe themselves, or None.
    compressor: str | None
    metadata_file: Path
    #: What that file was like when the array was opened.
    stamp: tuple[int, int]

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
        folder = array.store.root / array.path
        known = compressors in ([], ["zstd"], ["blosc"], ["lz4"])
        if not (in_order and known and (folder / name).is_file()):
            return None
        compressor = compressors[0] if compressors else None
        key_of, file = array.metadata.encode_chunk_key, folder / name
        return cls(folder, key_of, array.chunks, dtype, compressor, file, _stamp(file))

    def read(self, box: Box) -> Array | None:
        """Return a box, or None if a chunk is absent or corrupt or the array has changed."""
        values = np.empty(box_shape(box), self.dtype)
        try:
            for index, part in boxes_in_chunks(box, self.chunks):
                target = values[_relative(part, [side.start for side in box])]
                in_place = target.shape == self.chunks and target.flags.c_contiguous
                chunk = target if in_place else np.empty(self.chunks, self.dtype)
                if not self._decode(index, chunk.reshape(-1).view(np.uint8)):
                    return None
                if not in_place:
                    corner = [i * size for i, size in zip(index, self.chunks, strict=True)]
                    target[...] = chunk[_relative(part, corner)]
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


def _relative(box: Box, corner: list[int]) -> Box:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, corner, strict=True))


def _stamp(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_mtime_ns, status.st_size

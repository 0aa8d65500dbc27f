"""Check the length of a Blosc chunk, which numcodecs would decode past its end."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numcodecs
import numpy as np
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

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

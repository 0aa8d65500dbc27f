"""The length that a netCDF 3 file must have, which its library does not check."""

import math
from collections.abc import Iterator
from typing import IO, Any

# The bytes of a value of each type, by the type's number.
_SIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


def classic_length(stream: IO[bytes], variables: list[Any]) -> int:
    """Return where the values of a classic file end. Only its header says where they begin."""
    version = stream.read(4)[3]

    def number(size: int = 8 if version == 5 else 4) -> int:
        if len(raw := stream.read(size)) < size:
            raise EOFError("its header is cut short")
        return int.from_bytes(raw, "big")

    def skip(item_bytes: int = 1) -> None:
        stream.seek(-(-number() * item_bytes // 4) * 4, 1)

    def named_items() -> Iterator[None]:
        number(4)
        for _ in range(number()):
            skip()
            yield

    def skip_attributes() -> None:
        for _ in named_items():
            skip(_SIZES[number(4)])

    number()  # The count of records.
    for _ in named_items():
        number()  # A dimension's length.
    skip_attributes()
    starts = []
    for _ in named_items():
        skip(8 if version == 5 else 4)  # Its dimensions.
        skip_attributes()
        number(4)  # Its type.
        number()  # Its size, which overflows for a large variable.
        starts.append(number(4 if version == 1 else 8))

    by_record = [v.ndim > 0 and v.get_dims()[0].isunlimited() for v in variables]
    spans = zip(variables, by_record, strict=True)
    sizes = [math.prod(v.shape[first:]) * v.dtype.itemsize for v, first in spans]
    recorded = [size for size, first in zip(sizes, by_record, strict=True) if first]
    # A record pads each of its variables, unless it has only one.
    record = sum(recorded) if len(recorded) == 1 else sum(-(-size // 4) * 4 for size in recorded)
    places = zip(variables, starts, sizes, by_record, strict=True)
    ends = [at + n + (record * (len(v) - 1) if r else 0) for v, at, n, r in places if v.size]
    return max(ends, default=0)

"""Packed values and missing markers, as the CF conventions and NIfTI define them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, Stored

#: The attributes that unpacking uses up.
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Unpacked(Stored):
    """A stored array with its markers turned to NaN, then scaled and shifted."""

    def __init__(
        self,
        packed: Stored,
        dtype: Any,
        *,
        scale: float = 1.0,
        offset: float = 0.0,
        markers: Sequence[Any] = (),
        unsigned: bool = False,
    ) -> None:
        self.packed = packed
        self.shape, self.chunks, self.dtype = packed.shape, packed.chunks, np.dtype(dtype)
        self.scale, self.offset, self.markers, self.unsigned = scale, offset, markers, unsigned

    def read(self, box: Box) -> Array:
        packed = self.packed.read(box)
        numbers = packed.view(f"u{packed.itemsize}") if self.unsigned else packed
        values = numbers.astype(self.dtype)
        for marker in self.markers:
            values[packed == marker] = np.nan
        if (self.scale, self.offset) != (1, 0):
            values *= self.scale
            values += self.offset
        return values

    def absent_chunks(self) -> Iterator[str] | None:
        return self.packed.absent_chunks()

    @property
    def chunk_bytes(self) -> int:
        return self.packed.chunk_bytes


def unpack(array: Stored, attributes: Mapping[str, Any]) -> Stored:
    """Apply an array's CF attributes. An array that has none is returned as it is."""
    if array.dtype.kind not in "iuf":
        return array
    markers = [
        # A float32 array's marker is often written down in double precision.
        array.dtype.type(marker) if array.dtype.kind == "f" else float(marker)
        for name in ("_FillValue", "missing_value")
        if attributes.get(name) is not None
        for marker in np.ravel(attributes[name])
        if not np.isnan(float(marker))
    ]
    scale, offset = (attributes.get(name) for name in ("scale_factor", "add_offset"))
    factors = [np.asarray(factor) for factor in (scale, offset) if factor is not None]
    unsigned = array.dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    if not (markers or factors or unsigned):
        return array
    # CF: the unpacked type is that of the scale and offset.
    single = np.result_type(array.dtype, *factors) == np.float32
    return Unpacked(
        array,
        np.float32 if single else np.float64,
        scale=1.0 if scale is None else float(np.ravel(scale)[0]),
        offset=0.0 if offset is None else float(np.ravel(offset)[0]),
        markers=list(dict.fromkeys(markers)),
        unsigned=unsigned,
    )

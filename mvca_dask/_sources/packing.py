"""Packed values and missing markers, as the CF conventions and NIfTI define them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Box, Stored

#: The attributes that unpacking uses up.
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
#: Set by the netCDF reader, whose library masks more than xarray does: the least and greatest
#: valid value, of which either may be None.
VALID = "mvca_dask:valid"


class Unpacked(Stored):
    """A stored array, decoded by xarray, with NaN also at markers and outside a valid range."""

    def __init__(
        self,
        packed: Stored,
        dtype: Any,
        encoding: Mapping[str, Any],
        markers: Sequence[Any] = (),
        valid: Sequence[Any] = (None, None),
    ) -> None:
        self.packed = packed
        self.shape, self.chunks, self.dtype = packed.shape, packed.chunks, np.dtype(dtype)
        self.encoding, self.markers, self.valid = dict(encoding), markers, valid

    def read(self, box: Box) -> Array:
        values = packed = self.packed.read(box)
        if self.encoding:
            import xarray as xr  # Not at the top: it takes a worker a second to import.

            dims = [f"dim_{axis}" for axis in range(packed.ndim)]
            decoded = xr.decode_cf(xr.Dataset({"packed": (dims, packed, self.encoding)}))
            values = decoded["packed"].to_numpy()
        values = values.astype(self.dtype, copy=False)
        missing = [packed == marker for marker in self.markers]
        view = f"{'u' if '_Unsigned' in self.encoding else packed.dtype.kind}{packed.itemsize}"
        for beyond, bound in zip((np.less, np.greater), self.valid, strict=True):
            missing += [] if bound is None else [beyond(packed.view(view), bound.view(view))]
        for places in missing:
            values = np.where(places, np.nan, values) if places.any() else values
        return values

    def absent_chunks(self) -> Iterator[str] | None:
        return self.packed.absent_chunks()

    def be_strict(self) -> None:
        self.packed.be_strict()

    def refuse_unfinished(
        self, columns: tuple[int, ...] | None, missing: Sequence[Any] = ()
    ) -> None:
        self.packed.refuse_unfinished(columns, self.markers)

    @property
    def chunk_bytes(self) -> int:
        return self.packed.chunk_bytes


def unpack(array: Any, attributes: Mapping[str, Any]) -> Any:
    """Apply an array's CF attributes. Any that is no number is passed over, as netCDF4 does."""
    if array.dtype.kind not in "iuf":
        return array
    scale, offset, *marked = (numbers_in(attributes.get(name)) for name in PACKING_ATTRIBUTES[:4])
    if len(set(scale)) > 1 or len(set(offset)) > 1:
        raise ValueError("its scale_factor or add_offset holds several numbers, where CF has one")
    with np.errstate(over="ignore"):
        # A float32 array's marker is often written down in double precision.
        cast = array.dtype.type if array.dtype.kind == "f" else np.generic.item
        markers = list(dict.fromkeys(cast(m) for part in marked for m in part if not np.isnan(m)))
    # CF: the unpacked type is that of the scale and offset.
    single = np.result_type(array.dtype, *scale[:1], *offset[:1]) == np.float32
    real = np.float32 if single else np.float64
    encoding: dict[str, Any] = {}
    if scale.size or offset.size:
        encoding = {"scale_factor": real((*scale, 1)[0]), "add_offset": real((*offset, 0)[0])}
    if array.dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true":
        encoding["_Unsigned"] = "true"
        # A marker may be written down with or without its sign.
        span = 2 ** (8 * array.dtype.itemsize)
        markers = [marker - span * (marker >= span // 2) for marker in markers]
    valid = attributes.get(VALID, (None, None))
    if not encoding and not markers and all(bound is None for bound in valid):
        return array
    return Unpacked(array, real, encoding, markers, valid)


def numbers_in(attribute: Any) -> Array:
    """Return the numbers that an attribute holds or spells, which may be none."""
    try:
        values = np.ravel([] if attribute is None else attribute)
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)

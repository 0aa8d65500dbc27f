"""What the attributes of an array say under the CF conventions, as in netCDF and xarray's stores.

They give its coordinates, and how its stored numbers become values: a scale, an offset, and
markers of what is missing. Readers of other formats state the same through `Unpacked`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources import variable as variables
from mvca_dask._sources.variable import Box, Catalog, Coordinate, Unreadable, Variable

#: The attributes that say how stored numbers become values.
PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
#: All that is read of an array of values. Coordinates have no valid range: a longitude outside
#: it is still a label.
VALUE_ATTRIBUTES = (*PACKING_ATTRIBUTES, "valid_range", "valid_min", "valid_max", "units")
#: An attribute that the netCDF reader gives every array: what unwritten cells hold, or None.
NETCDF_FILL = "mvca_dask:netcdf_fill"
#: The attributes of the times that a NIfTI header gives its frames.
FRAME_TIME = {"units": "s", "long_name": "time of the frame in the NIfTI header"}
# The attributes that name an array of cell boundaries.
_BOUNDS = ("bounds", "climatology")
# The attributes that say what a coordinate's values mean. The second are a PET scan's.
_MEANINGS = ("units", "calendar", "long_name", "standard_name", "axis", "positive")
_MEANINGS_OF_FRAMES = ("half_life", "activity_units")


def labelled_catalog(members: Catalog, root: Mapping[str, Any], source: str) -> Catalog:
    """Unpack a group's numeric arrays, and give each the coordinates that CF assigns to it.

    `members` are the arrays by their paths, and `root` is the group's own attributes.
    """
    every = [member.attributes for member in members.values()]
    listed = {word for attributes in (root, *every) for word in _words(attributes, "coordinates")}
    bounds = {word for attributes in every for key in _BOUNDS for word in _words(attributes, key)}
    labels = {p for p, m in members.items() if m.dims == (_leaf(p),) or _leaf(p) in listed}
    dims = {dim for member in members.values() for dim in member.dims}
    members = dict(members)
    for path, m in members.items():
        names = PACKING_ATTRIBUTES if path in labels else VALUE_ATTRIBUTES
        packing = {name: m.attributes[name] for name in names if name in m.attributes}
        if path not in labels or m.dtype.kind == "f":  # Labels that are integers keep their type.
            packing.setdefault("_FillValue", m.attributes.get(NETCDF_FILL))
        make = partial(unpack, m, packing)
        members[path] = variables.attempt(make, f"{source} ({path})", m.shape)
    # Deeper groups last, since their coordinates hide those of the groups above.
    ordered = sorted(members.items(), key=lambda item: item[0].count("/"))
    lost = {p: m for p, m in ordered if isinstance(m, Unreadable) and _leaf(p) in dims}
    coordinates = {
        path: Coordinate(m.dims, m.unlabelled(), plain_attributes(m.attributes))
        for path, m in ordered
        if path in labels
        and (m.dims or not m.shape)
        and (variables.is_text(m) or m.dtype.kind in "biuf")
    }
    catalog = {}
    for path, member in members.items():
        if member.dtype.kind not in "biufc":
            continue
        sizes = dict(zip(member.dims, member.shape, strict=True))
        own = {
            _leaf(name): coordinate
            for name, coordinate in coordinates.items()
            if _in_scope(name, path)
            and tuple(sizes.get(dim) for dim in coordinate.dims) == coordinate.values.shape
        }
        supports = path in coordinates or path in lost or _leaf(path) in bounds
        member = member.labelled(
            coordinates={**member.coordinates, **own},
            auxiliary=member.auxiliary or supports,
            units=plain_attributes(member.attributes).get("units"),
        )
        # An array whose labels are unreadable is refused, or its columns would match by position.
        needed = [m for name, m in lost.items() if _leaf(name) in sizes and _in_scope(name, path)]
        catalog[path] = needed[0].in_place_of(member) if needed else member
    return catalog


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, str]:
    return {n: str(attributes[n]) for n in _MEANINGS + _MEANINGS_OF_FRAMES if n in attributes}


def _words(attributes: Mapping[str, Any], key: str) -> list[str]:
    value = attributes.get(key, "")
    parts = value if isinstance(value, list | np.ndarray) else [value]
    return [word for part in parts for word in str(part).split()]


def _in_scope(coordinate: str, path: str) -> bool:
    """Return whether a coordinate is in the group of the array at `path`, or in one above it."""
    return path.startswith(coordinate.removesuffix(_leaf(coordinate)))


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]


class Unpacked(Variable):
    """The values `packed * scale + offset`, with NaN where a stored number means "missing".

    `scaling` is (scale, offset). Each is a number, or an array that broadcasts to the values, such
    as a gain for each band. A stored number is missing if it is one of `markers`, or lies outside
    the range `valid`. With `unsigned`, signed integers are taken as unsigned.
    """

    def __init__(
        self,
        packed: Variable,
        dtype: Any,
        scaling: tuple[Any, Any] | None = None,
        markers: Sequence[Any] = (),
        valid: Sequence[Any] = (None, None),
        unsigned: bool = False,
    ) -> None:
        self.shape, self.chunks, self.dtype = packed.shape, packed.chunks, np.dtype(dtype)
        self.packed, self.scaling = packed.unlabelled(), scaling
        self.markers, self.valid, self.unsigned = markers, valid, unsigned
        self.chunk_bytes, self.remote = packed.chunk_bytes, packed.remote

    def read(self, box: Box) -> Array:
        packed = self.packed.read(box)
        numbers = packed.view(f"u{packed.itemsize}") if self.unsigned else packed
        values = numbers.astype(self.dtype, copy=self.scaling is not None)
        if self.scaling is not None:
            values *= np.broadcast_to(np.asarray(self.scaling[0], self.dtype), self.shape)[box]
            values += np.broadcast_to(np.asarray(self.scaling[1], self.dtype), self.shape)[box]
        missing = [packed == marker for marker in self.markers]
        for beyond, bound in zip((np.less, np.greater), self.valid, strict=True):
            if bound is not None:
                missing.append(beyond(numbers, bound.view(numbers.dtype)))
        for places in missing:
            values = np.where(places, np.nan, values) if places.any() else values
        return values

    def absent_chunks(self) -> list[str]:
        return self.packed.absent_chunks()

    def check_chunks(
        self, strict: bool | None, columns: Sequence[int] | None, missing: Sequence[Any] = ()
    ) -> None:
        self.packed.check_chunks(strict, columns, self.markers)


def unpack(array: Variable, attributes: Mapping[str, Any]) -> Variable:
    """Apply CF's packing attributes. One that is not a number is ignored, as netCDF4 does."""
    if array.dtype.kind not in "iuf":
        return array
    scale, offset, *marked = (numbers_in(attributes.get(name)) for name in PACKING_ATTRIBUTES[:4])
    if len(set(scale)) > 1 or len(set(offset)) > 1:
        raise ValueError("its scale_factor or add_offset holds several numbers, where CF has one")
    with np.errstate(over="ignore"):
        # A float32 array's marker is often written down in double precision.
        cast = array.dtype.type if array.dtype.kind == "f" else np.generic.item
        markers = list(dict.fromkeys(cast(m) for part in marked for m in part if not np.isnan(m)))
    unsigned = array.dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    if unsigned:
        # A marker may be written as the signed or as the unsigned number.
        span = 2 ** (8 * array.dtype.itemsize)
        markers = [marker - span if marker >= span // 2 else marker for marker in markers]
    scaling = None
    if scale.size or offset.size:
        scaling = (scale[0] if scale.size else 1, offset[0] if offset.size else 0)
    valid = _valid_range(attributes, array.dtype)
    if not (scaling or unsigned or markers) and all(bound is None for bound in valid):
        return array
    # Under CF, the unpacked type is that of the scale and offset.
    single = np.result_type(array.dtype, *scale[:1], *offset[:1]) == np.float32
    dtype = np.float32 if single else np.float64
    return Unpacked(array, dtype, scaling, markers, valid, unsigned).labelled(**array.labels)


def _valid_range(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """Return the bounds that netCDF4 honours: those that the variable's own type can hold."""

    def held(name: str, count: int) -> tuple[Any, ...]:
        given = numbers_in(attributes.get(name))
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        return tuple(cast) if len(given) == count and (cast == given).all() else ()

    (least,), (greatest,) = held("valid_min", 1) or [None], held("valid_max", 1) or [None]
    return held("valid_range", 2) or (least, greatest)


def as_first_read(variable: Variable) -> Variable:
    """Drop what the first rules of reading ignored, for a model that was fitted under them."""
    coordinates = {n: c for n, c in variable.coordinates.items() if c.attrs != FRAME_TIME}
    other = variable.labelled(units=None, coordinates=coordinates)
    if isinstance(other, Unpacked) and NETCDF_FILL not in other.attributes:
        other.valid = (None, None)
    return other


def numbers_in(attribute: Any) -> Array:
    """Return the numbers that an attribute holds, even as text. There may be none."""
    try:
        values = np.ravel([] if attribute is None else attribute)
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)

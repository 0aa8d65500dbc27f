"""netCDF 3 and 4, through the netCDF4 library."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.labelled import NETCDF_FILL, labelled_catalog
from mvca_dask._sources import variable as variables
from mvca_dask._sources.location import FileStamp, Location, changed, cut_short
from mvca_dask._sources.variable import Box, Catalog, Variable

with warnings.catch_warnings():
    # NumPy hides this harmless warning too, but a program's own filters can bring it back.
    warnings.filterwarnings("ignore", "numpy.ndarray size changed", RuntimeWarning)
    import netCDF4

# The netCDF library is not thread-safe, even across files.
_LIBRARY = threading.Lock()
# The size in bytes of each of netCDF 3's types, by its type code.
_SIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


class NetcdfArray(Variable):
    """A variable, still packed. The file is opened for each read."""

    def __init__(self, file: FileStamp, name: str, variable: Any) -> None:
        self.file, self.name, self.layout = file, name, (variable.shape, variable.dtype)
        # netCDF 3 holds text as single characters along an extra last axis.
        self.characters = variable.dtype == "S1" and variable.ndim > 1
        self.shape = variable.shape[: variable.ndim - self.characters]
        chunking = variable.chunking()
        self.chunks = tuple(chunking[: len(self.shape)]) if isinstance(chunking, list) else None
        ragged = isinstance(variable.datatype, netCDF4.VLType)
        self.dtype = np.dtype(object if ragged else variable.dtype)
        self.dtype = np.dtype(object) if variables.is_text(self) else self.dtype.newbyteorder("=")

    def read(self, box: Box) -> Array:
        self.file.check()
        if 0 in variables.box_shape(box):
            return np.empty(variables.box_shape(box), self.dtype)
        with _LIBRARY, netCDF4.Dataset(self.file.path) as file:
            variable = dict(_variables(file)).get(self.name)
            if variable is None or (variable.shape, variable.dtype) != self.layout:
                raise changed(self.file.path)
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            if self.chunks is not None:
                variable.set_var_chunk_cache(size=0)
            try:
                values = np.asarray(variable[box])
            except RuntimeError as error:
                place = ", ".join(f"{side.start}:{side.stop}" for side in box)
                raise InputError(
                    f"A chunk of {self.name}[{place}] in {self.file.path} is corrupt: {error}"
                ) from None
        if self.characters:
            texts = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")
            values = np.char.rstrip(texts[..., 0])
        return self.cast(values)


def read(location: Location, _options: ReadOptions) -> Catalog:
    needed = 0
    with _LIBRARY, netCDF4.Dataset(location.url) as file:
        if file.data_model.startswith("NETCDF3"):
            with location.path.open("rb") as stream:
                needed = _classic_length(stream, list(file.variables.values()))
        stamp = FileStamp(location.url, least_size=needed)
        # The library would read the missing end of a broken download as zeros.
        if (size := stamp.size) < needed:
            raise cut_short(location, size, needed)
        root, members = _attributes(file), {}
        for name, array in _variables(file):
            make = partial(_member, stamp, name, array)
            members[name] = variables.attempt(make, f"{location} ({name})", array.shape)
    return labelled_catalog(members, root, str(location))


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for child in group.groups.values():
        yield from _variables(child)


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for name in node.ncattrs():
        with suppress(KeyError):  # Of a type that netCDF4 does not read.
            found[name] = node.getncattr(name)
    return found


def _member(file: FileStamp, name: str, variable: Any) -> Variable:
    array, fill = NetcdfArray(file, name, variable), None
    # Bytes have no default fill value, since any of them may be data.
    if array.dtype.kind in "fiu" and array.dtype.itemsize > 1:
        fill = netCDF4.default_fillvals[array.dtype.str[1:]]
    attributes = _attributes(variable) | {NETCDF_FILL: fill}
    return array.labelled(dims=variable.dimensions[: len(array.shape)], attributes=attributes)


def _classic_length(stream: IO[bytes], arrays: list[Any]) -> int:
    """Return the size that a netCDF 3 file must have to hold all its values.

    The library does not say where each variable starts, so the header is parsed for that.
    """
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

    by_record = [v.ndim > 0 and v.get_dims()[0].isunlimited() for v in arrays]
    spans = zip(arrays, by_record, strict=True)
    sizes = [math.prod(v.shape[first:]) * v.dtype.itemsize for v, first in spans]
    recorded = [size for size, first in zip(sizes, by_record, strict=True) if first]
    # A record pads each of its variables, unless it has only one.
    record = sum(recorded) if len(recorded) == 1 else sum(-(-size // 4) * 4 for size in recorded)
    places = zip(arrays, starts, sizes, by_record, strict=True)
    # A variable that is stored by record ends in the last record.
    ends = [at + n + (record * (len(v) - 1) if r else 0) for v, at, n, r in places if v.size]
    return max(ends, default=0)

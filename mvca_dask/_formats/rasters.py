"""Images with several bands or pages: ENVI through Spectral Python, and TIFF through tifffile."""

import itertools
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.labelled import unpack
from mvca_dask._formats.raw import RawArray
from mvca_dask._sources.location import FileStamp, Location
from mvca_dask._sources.variable import Box, Catalog, Coordinate, Variable, as_labels, box_shape

# The order of an ENVI file's axes, by its interleave.
_DIMS = {"bsq": ("band", "y", "x"), "bil": ("y", "band", "x"), "bip": ("y", "x", "band")}
# The names of a TIFF's axes, by tifffile's letters.
_NAMES = {"S": "band", "C": "channel", "T": "time", "Z": "z", "Y": "y", "X": "x"}


def read(location: Location) -> Catalog:
    if location.path.suffix.lower() in (".tif", ".tiff"):
        return _read_tiff(location)
    return {"": _read_envi(location.path)}


def _read_envi(path: Path) -> Variable:
    from spectral.io import envi

    appended = path.with_name(f"{path.name}.hdr")
    with warnings.catch_warnings(action="ignore"):  # Of keys that are not in lower case.
        image = envi.open(str(appended if appended.is_file() else path.with_suffix(".hdr")))
    image.fid.close()
    header = image.metadata
    dims = _DIMS[header["interleave"].lower()]
    sizes = dict(zip(_DIMS["bip"], image.shape, strict=True))
    shape = tuple(sizes[dim] for dim in dims)
    raw = RawArray(Path(image.filename), image.offset, shape, image.dtype, fortran=False)
    packing = {"_FillValue": header.get("data ignore value")}
    if image.scale_factor != 1:
        packing["scale_factor"] = 1 / image.scale_factor
    coordinates = {}
    if len(image.bands.centers or ()) == sizes["band"]:
        units = {"units": image.bands.band_unit} if image.bands.band_unit else {}
        coordinates["band"] = Coordinate(("band",), np.array(image.bands.centers), units)
    elif len(header.get("band names", ())) == sizes["band"]:
        coordinates["band"] = Coordinate(("band",), as_labels(header["band names"]))
    features = (dims.index("band"),)
    return unpack(raw, packing).labelled(dims=dims, coordinates=coordinates, feature_axes=features)


def _read_tiff(location: Location) -> Catalog:
    import tifffile

    stamp = FileStamp(location.url)
    with tifffile.TiffFile(location.url) as file:
        last = file.pages[-1]
        ends = np.add(last.dataoffsets, last.databytecounts)
        # tifffile only logs a chain of pages that breaks off.
        file.filehandle.seek(file.pages.next_page_offset or stamp.size)
        if ends.max() > stamp.size or any(file.filehandle.read(file.tiff.offsetsize)):
            raise InputError(f"{location} is cut short. Copy it again.")
        found = [_series(stamp, n, series, file.byteorder) for n, series in enumerate(file.series)]
    return {"": found[0]} if len(found) == 1 else {str(n): one for n, one in enumerate(found)}


def _series(stamp: FileStamp, number: int, series: Any, order: str) -> Variable:
    axes = series.axes
    data: Variable
    if series.dataoffset is None:
        data = _Pages(stamp, number, series)
    else:
        dtype = series.dtype.newbyteorder(order)
        data = RawArray(stamp, series.dataoffset, series.shape, dtype, fortran=False)
    others = [axis for axis in (*"CST", *axes) if axis in axes and axis not in "YX"]
    features = (axes.index(others[0]) if others else -1,)
    return data.labelled(dims=[_NAMES.get(axis, "page") for axis in axes], feature_axes=features)


class _Pages(Variable):
    """A TIFF series that is decoded a page at a time. Its first `n_outer` axes choose the page."""

    def __init__(self, file: FileStamp, number: int, series: Any) -> None:
        self.file, self.number = file, number
        self.shape, self.dtype = series.shape, series.dtype.newbyteorder("=")
        sizes = [math.prod(self.shape[:axis]) for axis in range(len(self.shape))]
        self.n_outer = sizes.index(len(series))
        self.chunks = (1,) * self.n_outer + self.shape[self.n_outer :]

    def read(self, box: Box) -> Array:
        return self.file.guard(lambda: self._read(box))

    def _read(self, box: Box) -> Array:
        import tifffile

        values, outer = np.empty(box_shape(box), self.dtype), box[: self.n_outer]
        if not values.size:
            return values
        with Location(self.file.path).explaining("read"), tifffile.TiffFile(self.file.path) as file:
            pages: Any = file.series[self.number]
            for index in itertools.product(*(range(side.start, side.stop) for side in outer)):
                number = (
                    int(np.ravel_multi_index(index, self.shape[: self.n_outer])) if index else 0
                )
                page = pages[number].asarray(maxworkers=1).reshape(self.shape[self.n_outer :])
                place = tuple(i - side.start for i, side in zip(index, outer, strict=True))
                values[place] = page[box[self.n_outer :]]
        return values

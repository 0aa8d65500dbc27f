"""TIFF stacks, read a page at a time by tifffile."""

import itertools
import math
from typing import Any

import numpy as np
import tifffile

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.raw import RawArray
from mvca_dask._sources.location import FileStamp, Location
from mvca_dask._sources.stored import Box, Stored, box_shape
from mvca_dask._sources.variable import Catalog, Variable, unlabelled

_NAMES = {"S": "band", "C": "channel", "T": "time", "Z": "z", "Y": "y", "X": "x"}


class _Pages(Stored):
    """A series whose last axes are those of a page."""

    def __init__(self, file: FileStamp, number: int, series: Any) -> None:
        self.file, self.number = file, number
        self.shape, self.dtype = series.shape, series.dtype.newbyteorder("=")
        sizes = [math.prod(self.shape[:axis]) for axis in range(len(self.shape))]
        self.n_outer = sizes.index(len(series))
        self.chunks = (1,) * self.n_outer + self.shape[self.n_outer :]

    def read(self, box: Box) -> Array:
        return self.file.guard(lambda: self._read(box))

    def _read(self, box: Box) -> Array:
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


def read(location: Location) -> Catalog:
    stamp = FileStamp(location.url)
    with tifffile.TiffFile(location.url) as file:
        last = file.pages[-1]
        ends = np.add(last.dataoffsets, last.databytecounts)
        # tifffile only logs a chain of pages that breaks off.
        file.filehandle.seek(file.pages.next_page_offset or stamp.size)
        if ends.max() > stamp.size or any(file.filehandle.read(file.tiff.offsetsize)):
            raise InputError(f"{location} is cut short.")
        found = [
            _variable(stamp, n, series, file.byteorder) for n, series in enumerate(file.series)
        ]
    return {"": found[0]} if len(found) == 1 else {str(n): one for n, one in enumerate(found)}


def _variable(stamp: FileStamp, number: int, series: Any, order: str) -> Variable:
    axes = series.axes
    data: Stored
    if series.dataoffset is None:
        data = _Pages(stamp, number, series)
    else:
        dtype = series.dtype.newbyteorder(order)
        data = RawArray(stamp, series.dataoffset, series.shape, dtype, fortran=False)
    others = [axis for axis in (*"CST", *axes) if axis in axes and axis not in "YX"]
    features = (axes.index(others[0]) if others else -1,)
    return unlabelled(data, [_NAMES.get(axis, "page") for axis in axes], feature_axes=features)

"""Uncompressed arrays at an offset in a file, as .npy and NIfTI hold them."""

import math
import os
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.streams import open_unpacked as open_unpacked
from mvca_dask._sources.stamp import FileStamp
from mvca_dask._sources.stored import Box, Stored, box_shape

# Mapped pages count as resident memory, so only this much is mapped at a time.
_WINDOW_BYTES = 2**21


class RawArray(Stored):
    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: Any, *, fortran: bool
    ) -> None:
        self.path, self.offset, self.fortran = path, offset, fortran
        self.stored_dtype = np.dtype(dtype)
        self.shape, self.dtype = shape, self.stored_dtype.newbyteorder("=")
        self.file = FileStamp(path)
        needed = offset + math.prod(shape) * self.dtype.itemsize
        if (size := self.file.status.st_size) < needed:
            raise InputError(f"{path} is cut short: it has {size} of {needed} bytes.")

    def read(self, box: Box) -> Array:
        return self.file.guard(lambda: self._read(box))

    def _read(self, box: Box) -> Array:
        values = np.empty(box_shape(box), self.dtype, "F" if self.fortran else "C")
        if values.size:
            step = -1 if self.fortran else 1
            target = np.atleast_1d(values.T if self.fortran else values)
            with self.path.open("rb") as file:
                shape, box = self.shape[::step] or (1,), box[::step] or (slice(0, 1),)
                self._copy(file, self.offset, shape, box, target)
        return values

    def _copy(
        self, file: BufferedReader, offset: int, shape: tuple[int, ...], box: Box, target: Array
    ) -> None:
        """Copy a box of the C-order array at an offset."""
        slab_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        first, last = box[0].start, box[0].stop
        if target.shape[1:] == shape[1:] and self.stored_dtype.isnative:
            file.seek(offset + first * slab_bytes)
            file.readinto(target.reshape(-1).view(np.uint8).data)
            return
        step = _WINDOW_BYTES // slab_bytes
        for start in range(first, last, step or 1):
            place = offset + start * slab_bytes
            if step:
                count = min(step, last - start)
                window = np.memmap(file, self.stored_dtype, "r", place, (count, *shape[1:]))
                target[start - first : start - first + count] = window[(slice(None), *box[1:])]
            else:
                self._copy(file, place, shape[1:], box[1:], target[start - first])


def check_visible(path: str | Path) -> None:
    if not os.path.exists(path):
        raise InputError(f"{path} is missing, or this process cannot see it.")

"""Uncompressed arrays at an offset in a file, as .npy and NIfTI hold them."""

import math
import os
import shutil
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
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
        self._check_length()

    def read(self, box: Box) -> Array:
        self._check_length()
        values = np.empty(box_shape(box), self.dtype)
        if values.size:
            step = -1 if self.fortran else 1
            target = np.atleast_1d(values.T if self.fortran else values)
            with self.path.open("rb") as file:
                shape, box = self.shape[::step] or (1,), box[::step] or (slice(0, 1),)
                self._copy(file, self.offset, shape, box, target)
        return values

    def _copy(
        self, file: IO[bytes], offset: int, shape: tuple[int, ...], box: Box, target: Array
    ) -> None:
        """Copy a box of the C-order array at an offset."""
        slab_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        first, last = box[0].start, box[0].stop
        step = _WINDOW_BYTES // slab_bytes
        for start in range(first, last, step or 1):
            place = offset + start * slab_bytes
            if step:
                count = min(step, last - start)
                window = np.memmap(file, self.stored_dtype, "r", place, (count, *shape[1:]))
                target[start - first : start - first + count] = window[(slice(None), *box[1:])]
            else:
                self._copy(file, place, shape[1:], box[1:], target[start - first])

    def _check_length(self) -> None:
        needed = self.offset + math.prod(self.shape) * self.dtype.itemsize
        check_visible(self.path)
        if (size := self.path.stat().st_size) < needed:
            raise InputError(f"{self.path} is cut short: it has {size} of {needed} bytes.")


def check_visible(path: str | Path) -> None:
    if not os.path.exists(path):
        raise InputError(f"{path} is missing, or this process cannot see it.")


def open_unpacked(path: str | Path) -> Any:
    """Return a context that opens a file's bytes, decompressed as its suffix says."""
    packing = fsspec.utils.infer_compression(str(path))
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rb", packing)


def spill(stream: IO[bytes], target: Path) -> Path:
    with target.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return target

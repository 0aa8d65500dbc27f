"""The bytes of files: plain arrays at an offset, as in .npy and NIfTI, and compressed streams."""

import math
import shutil
from io import BufferedReader
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import fsspec
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import FileStamp, cut_short
from mvca_dask._sources.variable import Box, Variable, box_shape

# The most bytes that are read at once to take some values out of them.
_WINDOW_BYTES = 2**19
# A slab is the values at one index of the first axis. Up to this size, reading all of it costs
# less than seeking to a part.
_SLAB_BYTES = 2**14


def open_unpacked(path: str | Path) -> Any:
    """Return a context that opens a file's bytes, decompressed as its suffix says."""
    packing = fsspec.utils.infer_compression(str(path))
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rb", packing)


def spill(stream: IO[bytes], target: Path) -> Path:
    with target.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return target


def drain(stream: IO[bytes]) -> None:
    """Read to the end, since only there do gzip and zip compare their checksums."""
    while stream.read(2**20):
        pass


def zip_members(path: str | Path) -> list[str]:
    """Return the names in a zip, after checking its directory, which has no checksum."""
    with ZipFile(path) as archive:
        for entry in archive.infolist():
            # A damaged length makes this entry swallow the next, which starts with this mark.
            if b"PK\1\2" in entry.extra + entry.comment:
                raise InputError(f"{path} is corrupt: its directory is damaged.")
            archive.open(entry).close()
        return archive.namelist()


class RawArray(Variable):
    """An uncompressed array in a file, in C or Fortran order.

    The file is read and not memory-mapped, since truncating a mapped file kills the process.
    """

    def __init__(
        self,
        file: Path | FileStamp,
        offset: int,
        shape: tuple[int, ...],
        dtype: Any,
        *,
        fortran: bool,
    ) -> None:
        self.offset, self.fortran = offset, fortran
        self.stored_dtype = np.dtype(dtype)
        self.shape, self.dtype = shape, self.stored_dtype.newbyteorder("=")
        self.file = file if isinstance(file, FileStamp) else FileStamp(file)
        needed = offset + math.prod(shape) * self.dtype.itemsize
        if (size := self.file.size) < needed:
            raise cut_short(self.file.path, size, needed)

    def read(self, box: Box) -> Array:
        return self.file.guard(lambda: self._read(box))

    def _read(self, box: Box) -> Array:
        values = np.empty(box_shape(box), self.stored_dtype, "F" if self.fortran else "C")
        if values.size:
            step = -1 if self.fortran else 1
            target = np.atleast_1d(values.T if self.fortran else values)
            with self.file.open() as file:
                shape, box = self.shape[::step] or (1,), box[::step] or (slice(0, 1),)
                self._copy(file, self.offset, shape, box, target)
        return values.astype(self.dtype, copy=False)

    def _copy(
        self, file: BufferedReader, offset: int, shape: tuple[int, ...], box: Box, target: Array
    ) -> None:
        """Copy a box of the C-order array at an offset."""
        slab_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        first, last = box[0].start, box[0].stop
        file.seek(offset + first * slab_bytes)
        if target.shape[1:] == shape[1:]:
            file.readinto(target.reshape(-1).view(np.uint8).data)
        elif slab_bytes > _SLAB_BYTES and (
            target.shape[1] < shape[1] or slab_bytes > _WINDOW_BYTES
        ):
            for index, part in zip(range(first, last), target, strict=True):
                self._copy(file, offset + index * slab_bytes, shape[1:], box[1:], part)
        else:
            step = _WINDOW_BYTES // slab_bytes
            for part in np.split(target, range(step, len(target), step)):
                window = np.frombuffer(file.read(len(part) * slab_bytes), self.stored_dtype)
                part[...] = window.reshape(-1, *shape[1:])[(slice(None), *box[1:])]

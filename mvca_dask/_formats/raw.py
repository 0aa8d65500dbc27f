"""The bytes of files: plain arrays at an offset, as in .npy and NIfTI, and compressed streams."""

import math
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import fsspec
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import FileStamp, cut_short, many_at_once
from mvca_dask._sources.variable import Box, Variable, box_shape

# The most bytes that are read at once to take some values out of them.
_WINDOW_BYTES = 2**19
# A slab is the values at one index of the first axis. Up to this size, reading all of it costs
# less than seeking to a part.
_SLAB_BYTES = 2**14
# One read: its offset, the shape of its slabs, the box to take from each, and where that goes.
_Piece = tuple[int, tuple[int, ...], Box, Array]


def open_unpacked(path: str | Path) -> Any:
    """Return a context that opens a file's bytes, decompressed as its suffix says."""
    packing = fsspec.utils.infer_compression(str(path))
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rb", packing)


def copy_to(stream: IO[bytes], target: Path) -> Path:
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
        self.remote = self.file.remote
        needed = offset + math.prod(shape) * self.dtype.itemsize
        if (size := self.file.size) < needed:
            raise cut_short(self.file.path, size, needed)

    def read(self, box: Box) -> Array:
        values = np.empty(box_shape(box), self.stored_dtype, "F" if self.fortran else "C")
        step = -1 if self.fortran else 1
        shape, box = self.shape[::step] or (1,), box[::step] or (slice(0, 1),)
        target = np.atleast_1d(values.T if self.fortran else values)
        pieces = self._pieces(self.offset, shape, box, target) if values.size else ()

        def copy(piece: _Piece) -> None:
            offset, slab, inside, part = piece
            window = part if part.shape[1:] == slab else np.empty((len(part), *slab), part.dtype)
            with self.file.open() if self.remote else nullcontext(shared) as file:
                file.seek(offset)
                file.readinto(window.reshape(-1).view(np.uint8).data)
            if window is not part:
                part[...] = window[(slice(None), *inside)]

        with self.file.unchanged(), self.file.open() as shared:
            list(many_at_once(copy, pieces, self.remote))
        return values.astype(self.dtype, copy=False)

    def _pieces(
        self, offset: int, shape: tuple[int, ...], box: Box, target: Array
    ) -> Iterator[_Piece]:
        """Yield the reads that copy a box of the C-order array at an offset."""
        slab_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        offset += box[0].start * slab_bytes
        if target.shape[1:] == shape[1:]:
            yield offset, shape[1:], box[1:], target
        elif slab_bytes > _WINDOW_BYTES or (
            slab_bytes > _SLAB_BYTES and target.shape[1] < shape[1] and not self.remote
        ):
            for index, part in enumerate(target):
                yield from self._pieces(offset + index * slab_bytes, shape[1:], box[1:], part)
        else:
            step = _WINDOW_BYTES // slab_bytes
            for top in range(0, len(target), step):
                yield offset + top * slab_bytes, shape[1:], box[1:], target[top : top + step]

"""NumPy's .npy and .npz files, and SciPy's sparse .npz. None is ever unpickled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.raw import RawArray, copy_to, drain, open_unpacked, zip_members
from mvca_dask._sources.arrays import with_checked_indices
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import FileStamp, Location, stamp_of
from mvca_dask._sources.variable import Catalog, Variable, attempt

# A sparse .npz has one of these members, whatever its format.
_SPARSE_INDICES = {"indptr", "offsets", "row", "coords"}
_HEADER_BYTES = 2**12


def read(location: Location, _options: ReadOptions) -> Catalog:
    if str(location).lower().endswith(".npy"):
        return {"": _uncompressed(stamp_of(location))}
    path = location.path
    if path.suffix.lower() != ".npz":
        array = _CompressedArray(path)
        _refuse_objects(array.dtype, location)
        return {"": array}
    names = [name.removesuffix(".npy") for name in zip_members(path) if name.endswith(".npy")]
    if set(names) >= {"format", "shape", "data"} and set(names) & _SPARSE_INDICES:
        return {"": _SparseArchive(path)}
    arrays = {n: attempt(partial(_CompressedArray, path, n), f"{path} ({n})") for n in names}
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biufc"}


def _uncompressed(file: FileStamp) -> Variable:
    with file.open([(0, _HEADER_BYTES)]) as stream:
        shape, fortran, dtype = _header(stream)
        _refuse_objects(dtype, file.path)
        return RawArray(file, stream.tell(), shape, dtype, fortran=fortran)


class _CompressedArray(LoadedVariable):
    """An .npy.gz file, or one member of an .npz file."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        with self._opened() as stream:
            shape, _, dtype = _header(stream)
        super().__init__(shape, dtype.newbyteorder("="))

    def load(self) -> Array:
        with self._opened() as stream:
            values = np.lib.format.read_array(stream, allow_pickle=False)
            drain(stream)
        return values

    def in_parts(self, scratch: Path) -> Variable:
        with self._opened() as stream:
            return _uncompressed(FileStamp(copy_to(stream, scratch / "array.npy")))

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self.member is None:
            with open_unpacked(self.path) as stream:
                yield stream
        else:
            with ZipFile(self.path) as archive, archive.open(f"{self.member}.npy") as stream:
                yield stream


class _SparseArchive(LoadedVariable):
    def __init__(self, path: Path) -> None:
        data = _CompressedArray(path, "data")
        shape = tuple(map(int, _CompressedArray(path, "shape").load()))
        if len(shape) > 2:
            raise InputError(f"{path} holds a sparse array of {len(shape)} axes, where 2 are read.")
        super().__init__(shape, data.dtype, math.prod(data.shape))
        self.path = path

    def load(self) -> Any:
        return with_checked_indices(sp.load_npz(self.path))


def _refuse_objects(dtype: np.dtype[Any], name: object) -> None:
    if dtype.hasobject:
        raise InputError(f"{name} holds pickled objects, which could run code if read.")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)

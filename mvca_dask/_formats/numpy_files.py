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
from mvca_dask._formats.raw import RawArray, drain, open_unpacked, spill, zip_members
from mvca_dask._sources.location import FileStamp, Location, stamp_of
from mvca_dask._sources.stored import sound
from mvca_dask._sources.variable import Catalog, Variable, attempt, unlabelled
from mvca_dask._sources.whole import Whole

_SPARSE_INDICES = {"indptr", "offsets", "row", "coords"}


def read(location: Location) -> Catalog:
    path = location.path
    if str(location).lower().endswith(".npy"):
        return {"": _mapped(stamp_of(location))}
    if path.suffix.lower() == ".npz":
        return _read_archive(path)
    whole = _whole(path, None)
    _refuse_objects(whole.dtype, location)
    return {"": unlabelled(whole)}


def _refuse_objects(dtype: np.dtype[Any], name: object) -> None:
    if dtype.hasobject:
        raise InputError(f"{name} holds pickled objects, which could run code if read.")


def _read_archive(path: Path) -> Catalog:
    names = [name.removesuffix(".npy") for name in zip_members(path) if name.endswith(".npy")]
    if set(names) >= {"format", "shape", "data"} and set(names) & _SPARSE_INDICES:
        data, shape = _whole(path, "data"), tuple(map(int, _load(path, "shape")))
        if len(shape) > 2:
            raise InputError(f"{path} holds a sparse array of {len(shape)} axes, where 2 are read.")
        load = partial(_load_sparse, path)
        return {"": unlabelled(Whole(shape, data.dtype, load, math.prod(data.shape)))}
    arrays = {name: attempt(partial(_member, path, name), f"{path} ({name})") for name in names}
    return {name: array for name, array in arrays.items() if array.data.dtype.kind in "biufc"}


def _member(path: Path, name: str) -> Variable:
    return unlabelled(_whole(path, name))


def _whole(path: Path, member: str | None) -> Whole:
    with _opened(path, member) as stream:
        shape, _, dtype = _header(stream)
    load, unpack = partial(_load, path, member), partial(_unpack, path, member)
    return Whole(shape, dtype.newbyteorder("="), load, unpack=unpack)


def _mapped(file: FileStamp) -> Variable:
    with file.open() as stream:
        shape, fortran, dtype = _header(stream)
        _refuse_objects(dtype, file.path)
        return unlabelled(RawArray(file, stream.tell(), shape, dtype, fortran=fortran))


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _load(path: Path, member: str | None) -> Array:
    with _opened(path, member) as stream:
        values = np.lib.format.read_array(stream, allow_pickle=False)
        drain(stream)
    return values


def _load_sparse(path: Path) -> Any:
    return sound(sp.load_npz(path))


def _unpack(path: Path, member: str | None, scratch: Path) -> Variable:
    with _opened(path, member) as stream:
        return _mapped(FileStamp(spill(stream, scratch / "array.npy")))


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with open_unpacked(path) as stream:
            yield stream
    else:
        with ZipFile(path) as archive, archive.open(f"{member}.npy") as stream:
            yield stream

"""MATLAB files, with arrays in the shapes that MATLAB shows."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import scipy.io

from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats import ReadOptions
from mvca_dask._sources.arrays import with_checked_indices
from mvca_dask._sources.compressed import CompressedVariable
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import Location, cut_short
from mvca_dask._sources.variable import Catalog, Unreadable

_DTYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "uint8",
    "sparse": "float64",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# The type codes of a variable, and of a compressed one.
_PLAIN, _PACKED = 14, 15
# How much is decompressed at once. It is little, since zeros expand a thousandfold.
_PIECE_BYTES = 2**13


def read(location: Location, _options: ReadOptions) -> Catalog:
    major, _ = scipy.io.matlab.matfile_version(location.url)
    if major == 2:
        return _read_hdf5(location)
    path, size = location.path, location.path.stat().st_size
    catalog: Catalog = {}
    for name, shape, kind in _checked_variables(path) if major else scipy.io.whosmat(path):
        if kind in _DTYPES and not name.startswith("__"):
            catalog[name] = variable = _MatlabArray(path, name, shape, _DTYPES[kind])
            # The header gives no count of entries, and does not say if a logical array is sparse.
            if kind in ("sparse", "logical") and size <= memory_budget():
                variable.n_entries = getattr(variable.load(), "nnz", None)
            elif kind == "sparse":
                variable.n_entries, variable.estimated = size // 12, True
        # A struct shows its fields only once it is loaded, which may expand it tenfold.
        elif kind == "struct" and 10 * size <= memory_budget():
            for field, array in _arrays(path, name).items():
                variable = _MatlabArray(path, field, array.shape, array.dtype)
                variable.n_entries = getattr(array, "nnz", None)
                catalog[field] = variable.labelled(auxiliary=True)
    return catalog


class _MatlabArray(LoadedVariable):
    """A variable, or a struct's field, in a file older than version 7.3."""

    def __init__(self, path: Path, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(tuple(map(int, shape)), dtype)
        self.path, self.name = path, name

    def load(self) -> Any:
        array = _arrays(self.path, self.name.partition("/")[0])[self.name]
        if array.dtype.kind == "c":
            raise InputError(f"Complex data not supported: {self.name} in {self.path} is complex.")
        return with_checked_indices(array)


def _checked_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """List the variables one by one, after checking each for damage.

    SciPy parses a compressed variable before it reaches the checksum, and can crash on damage. It
    also gives up on the whole list at an object such as a table.
    """
    with path.open("rb") as file:
        header = file.read(128)
        tag = struct.Struct("<II" if header.endswith(b"IM") else ">II")
        while start := file.read(tag.size):
            kind, left = tag.unpack(start.ljust(tag.size, b"\xff"))
            if (end := file.tell() + left) > (size := path.stat().st_size):
                raise cut_short(path, size, end)
            piece = file.read(min(left, _PIECE_BYTES))
            described = io.BytesIO(header + start + piece)
            unpacker = zlib.decompressobj()
            while kind == _PACKED and piece:
                unpacker.decompress(piece)
                piece = file.read(min(end - file.tell(), _PIECE_BYTES))
            if kind not in (_PLAIN, _PACKED):
                raise InputError(f"{path} is corrupt: it holds something that is no variable.")
            file.seek(end)
            with suppress(TypeError):
                yield from scipy.io.whosmat(described)


def _arrays(path: Path, name: str) -> dict[str, Any]:
    """Load a variable, and return its numeric arrays: itself, or a struct's as "name/field"."""
    found = {}
    pending = [(name, scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name])]
    for key, value in pending:
        if getattr(value, "dtype", None) is None:
            continue
        if value.dtype.kind in "biufc":
            found[key] = value
        elif value.dtype.names and value.size == 1:
            pending += [(f"{key}/{field}", value[field].item()) for field in value.dtype.names]
    return found


def _read_hdf5(location: Location) -> Catalog:
    """Read version 7.3, which is HDF5 with the axes reversed and sparse matrices as CSC."""
    import h5py

    from mvca_dask._formats.hdf5 import Hdf5Array, attributes_of, descendants

    catalog: Catalog = {}
    with h5py.File(location.url, "r") as file:
        for path, node in descendants(file)[0].items():
            if isinstance(node, Unreadable):
                catalog[path] = node
                continue
            kind = str(attributes_of(node, ("MATLAB_class",)).get("MATLAB_class"))
            if kind not in _DTYPES or path.startswith("#") or "MATLAB_empty" in node.attrs:
                continue
            if isinstance(node, h5py.Dataset):
                catalog[path] = Hdf5Array(node, reverse=True)
            elif "data" in node:
                parts = [Hdf5Array(node[part]) for part in ("data", "ir", "jc")]
                shape = (int(node.attrs["MATLAB_sparse"]), parts[2].shape[0] - 1)
                name = f"{location} ({path})"
                catalog[path] = CompressedVariable(parts, shape, name, by_rows=False)
    return catalog

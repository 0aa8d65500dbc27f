"""MATLAB files, with arrays in the shapes that MATLAB shows."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp

from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._sources.compressed import Compressed, CsrSource
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Unreadable, sound
from mvca_dask._sources.variable import Catalog, unlabelled
from mvca_dask._sources.whole import Whole

_DTYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "uint8",
    "sparse": "float64",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

_PLAIN, _PACKED = 14, 15
# Little enough to unpack at once, though zeros are packed a thousandfold.
_PIECE_BYTES = 2**13


def read(location: Location) -> Catalog:
    major, _ = scipy.io.matlab.matfile_version(location.url)
    if major == 2:
        return _read_hdf5(location)
    path, catalog = location.path, {}
    for name, shape, kind in _listing(path) if major else scipy.io.whosmat(path):
        if kind in _DTYPES and not name.startswith("__"):
            catalog[name] = unlabelled(_whole(path, name, tuple(map(int, shape)), kind))
        # A struct shows its fields only once it is loaded, and it may be packed tenfold.
        elif kind == "struct" and 10 * path.stat().st_size <= memory_budget():
            for field, array in _arrays(path, name).items():
                n_entries = array.nnz if sp.issparse(array) else None
                whole = Whole(array.shape, array.dtype, partial(_load, path, field), n_entries)
                catalog[field] = replace(unlabelled(whole), auxiliary=True)
    return catalog


def _listing(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """List the variables one by one, once each is known to be whole.

    SciPy parses a packed variable before it reaches the checksum, and can crash on damage. It
    also gives up on the whole list at an object such as a table.
    """
    with path.open("rb") as file:
        header = file.read(128)
        tag = struct.Struct("<II" if header.endswith(b"IM") else ">II")
        while start := file.read(tag.size):
            kind, left = tag.unpack(start.ljust(tag.size, b"\xff"))
            if file.tell() + left > path.stat().st_size:
                raise InputError(f"{path} is cut short.")
            end, piece = file.tell() + left, file.read(min(left, _PIECE_BYTES))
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


def _whole(path: Path, name: str, shape: tuple[int, ...], kind: str) -> Whole:
    load = partial(_load, path, name)
    n_entries = None
    # The header gives no count of entries, and does not say if a logical array is sparse.
    if kind in ("sparse", "logical") and (size := path.stat().st_size) <= memory_budget():
        array = load()
        n_entries = array.nnz if sp.issparse(array) else None
    elif kind == "sparse":
        return Whole(shape, np.dtype(_DTYPES[kind]), load, size // 12, estimated=True)
    return Whole(shape, np.dtype(_DTYPES[kind]), load, n_entries)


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


def _load(path: Path, name: str) -> Any:
    array = _arrays(path, name.partition("/")[0])[name]
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} in {path} is complex.")
    return sound(array)


def _read_hdf5(location: Location) -> Catalog:
    """Read version 7.3, which is HDF5 with the axes reversed and sparse matrices as CSC."""
    import h5py

    from mvca_dask._formats.hdf5 import Hdf5Array, attributes_of, descendants

    catalog = {}
    with h5py.File(location.url, "r") as file:
        for path, node in descendants(file)[0].items():
            if isinstance(node, Unreadable):
                catalog[path] = unlabelled(node)
                continue
            kind = str(attributes_of(node, ("MATLAB_class",)).get("MATLAB_class"))
            if kind not in _DTYPES or path.startswith("#") or "MATLAB_empty" in node.attrs:
                continue
            if isinstance(node, h5py.Dataset):
                catalog[path] = unlabelled(Hdf5Array(node, reverse=True))
            elif "data" in node:
                data, indices, indptr = (Hdf5Array(node[part]) for part in ("data", "ir", "jc"))
                shape = (indptr.shape[0] - 1, int(node.attrs["MATLAB_sparse"]))
                columns = CsrSource(data, indices, indptr, shape, f"{location} ({path})")
                catalog[path] = unlabelled(Compressed(columns, by_rows=False))
    return catalog

"""Damage to a file gives a message that names it, and never other numbers or a crash."""

import gzip
import os
import random
import shutil

import anndata
import h5py
import nibabel
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, ZstdCodec

from mvca_dask import InputError, open_matrix
from mvca_dask._sources.location import Location
from mvca_dask._storage.convert import convert

pytestmark = pytest.mark.filterwarnings(
    "ignore:numpy.ndarray size changed", "ignore:Numcodecs codecs", "ignore:Combining a `sharding"
)

# The places that are tried in each file. A longer hunt sets this variable.
TRIES = int(os.environ.get("MVCA_TEST_DAMAGES", 10))
VALUES = np.random.default_rng(0).poisson(0.8, (40, 30)).astype(float) * 1.25e-7


def gzipped(write):
    def write_packed(path, X):
        write(path.with_suffix(""), X)
        path.write_bytes(gzip.compress(path.with_suffix("").read_bytes(), 1))

    return write_packed


def write_hdf5(path, X):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=(16, 30), compression="gzip", fletcher32=True)


def write_netcdf(**options):
    return lambda path, X: xr.Dataset({"x": (("a", "b"), X)}).to_netcdf(path, **options)


def write_nifti(path, X):
    nibabel.save(nibabel.Nifti1Image(X.reshape(len(X), 1, 1, -1), np.eye(4)), path)


def write_zip(path, X):
    zarr.create_array(path.with_suffix(""), data=X, chunks=(8, 30), compressors=None)
    shutil.make_archive(path.with_suffix(""), "zip", path.with_suffix(""))


def write_matlab(kind, packed):
    return lambda path, X: scipy.io.savemat(path, {"x": kind(X)}, do_compression=packed)


def write_market(path, X):
    scipy.io.mmwrite(path, sp.coo_array(X))


CHECKSUMMED = {
    "x.npy.gz": gzipped(np.save),
    "x.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "sparse.npz": lambda path, X: sp.save_npz(path, sp.csc_array(X)),
    "x.nii.gz": write_nifti,
    "x.mtx.gz": gzipped(write_market),
    "packed.mat": write_matlab(np.asarray, True),
    "sparse.mat": write_matlab(sp.csc_array, True),
    "x.h5": write_hdf5,
    "x.zip": write_zip,
}
FILES = CHECKSUMMED | {
    "x.npy": np.save,
    "x.nii": write_nifti,
    "x.mat": write_matlab(np.asarray, False),
    "4.mat": lambda path, X: scipy.io.savemat(path, {"x": X}, format="4"),
    "x.mtx": write_market,
    "dense.mtx": scipy.io.mmwrite,
    "3.nc": write_netcdf(format="NETCDF3_CLASSIC"),
    "4.nc": write_netcdf(encoding={"x": {"zlib": True}}),
    "x.h5ad": lambda path, X: anndata.AnnData(sp.csr_matrix(X)).write_h5ad(path),
}


def sharded(*codecs, **options):
    shards = ShardingCodec(chunk_shape=(4, 30), codecs=[BytesCodec(), *codecs], **options)
    return {"serializer": shards, "compressors": None}


CHECKED_CHUNKS = {
    "zstd": lambda: {"compressors": ZstdCodec(checksum=True)},
    "gzip": lambda: {"compressors": GzipCodec()},
    "crc32c": lambda: {"compressors": [BloscCodec(), Crc32cCodec()]},
    "zlib": lambda: {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "checked shard": lambda: sharded(Crc32cCodec()),
}
CHUNKS = CHECKED_CHUNKS | {
    "plain": lambda: {"compressors": None},
    "unchecked zstd": dict,
    "lz4": lambda: {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "blosc": lambda: {"compressors": BloscCodec()},
    "copying blosc": lambda: {"compressors": BloscCodec(clevel=0)},
    "blosc 2": lambda: {"zarr_format": 2, "compressors": numcodecs.Blosc(clevel=0), "order": "F"},
    "blosc filter": lambda: {"zarr_format": 2, "filters": numcodecs.Blosc(), "compressors": None},
    "numcodecs blosc": lambda: {"compressors": zarr.codecs.numcodecs.Blosc(clevel=0)},
    "shard": lambda: sharded(BloscCodec(clevel=0)),
    "index first": lambda: sharded(BloscCodec(clevel=0), index_location="start"),
    "plain, index first": lambda: sharded(index_location="start"),
}


def places(size):
    return {0, size // 2, size - 1, *random.Random(size).choices(range(size), k=TRIES)}


def cut(content):
    return (content[:place] for place in places(len(content)))


def flipped(content):
    for place in places(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= (0xFF, 1 << place % 8)[place % 3 > 0]
        yield damaged


def assert_refused_or_harmless(file, damages, read, name):
    """Padding, dates and the like may be damaged without harm."""
    assert_array_equal(read(), VALUES)
    messages = []
    for damaged in damages(file.read_bytes()):
        file.write_bytes(damaged)
        try:
            assert_array_equal(read(), VALUES)
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if name not in message] == []


@pytest.mark.parametrize(
    ("name", "damages"), [(name, cut) for name in FILES] + [(n, flipped) for n in CHECKSUMMED]
)
def test_a_damaged_file(tmp_path, stored, name, damages):
    FILES[name](path := tmp_path / name, VALUES)
    assert_refused_or_harmless(path, damages, lambda: stored(path), name)


@pytest.mark.parametrize(
    ("layout", "damages"), [(name, cut) for name in CHUNKS] + [(n, flipped) for n in CHECKED_CHUNKS]
)
def test_a_damaged_chunk(tmp_path, layout, damages):
    array = zarr.create_array(tmp_path, data=VALUES, chunks=(16, 30), **CHUNKS[layout]())
    key, source = array.metadata.encode_chunk_key((1, 0)), source_of(tmp_path)

    def read():
        """Take a part of the chunk first, since a part of a shard is fetched in its own way."""
        assert_array_equal(source.read(slice(28, 32)), VALUES[28:32])
        return source.read(slice(None))

    assert_refused_or_harmless(tmp_path / key, damages, read, f"chunk {key} of {tmp_path}")


def source_of(path, **options):
    return open_matrix(path, **options)._dataset.source


@pytest.mark.parametrize("name", ["x.nii.gz", "x.npy.gz", "x.mtx.gz"])
def test_a_wrong_checksum_stops_a_fit_and_a_conversion(tmp_path, stored, name):
    FILES[name](path := tmp_path / name, VALUES)
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    for use in (stored, lambda path: convert(path, tmp_path / "out.zarr")):
        with pytest.raises(InputError, match=f"{name}: CRC"):
            use(path)


def test_indices_outside_a_sparse_matrix_never_reach_scipys_loops(tmp_path, stored):
    parts = {"data": [1.0], "indices": [10**8], "indptr": [0, 1, 1]}
    np.savez(tmp_path / "x.npz", format="csc", shape=(2, 2), **parts)
    with pytest.raises(InputError, match=r"x\.npz"):
        stored(tmp_path / "x.npz")


@pytest.mark.parametrize("name", [n for n in FILES if n != "x.zip"])
@pytest.mark.parametrize("rows", [40, 20], ids=["replaced", "resized"])
def test_a_file_that_changes_after_it_was_opened(tmp_path, name, rows):
    FILES[name](path := tmp_path / name, VALUES)
    source = source_of(path)
    FILES[name](other := tmp_path / f"other{name}", 2 * VALUES[:rows])
    if rows == 40:
        other.replace(path)
    else:
        path.write_bytes(other.read_bytes())
    with pytest.raises(InputError, match=f"{name} has changed"):
        source.read(slice(0, 5))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("where", ["", "memory:/"])
def test_strict_holds_at_every_read(tmp_path, sparse, where):
    convert(sp.csr_array(VALUES) if sparse else VALUES, url := f"{where}{tmp_path}/x.zarr")
    source, key = source_of(url, strict=True), "X/data/c/0" if sparse else "X/c/0/0"
    assert source.read(slice(None)).shape == VALUES.shape
    files, path = Location.of(url).filesystem()
    files.rm(f"{path}/{key}")
    with pytest.raises(InputError, match=f"chunk {key} of .* is absent"):
        source.read(slice(None))

"""The short cut to a zarr array's files gives what zarr gives, or leaves the read to zarr."""

import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec, ZstdCodec

from mvca_dask import InputError, open_matrix
from mvca_dask._formats.zarr_array import ChunkFiles, ZarrArray
from mvca_dask._storage.convert import convert

PLAIN = [
    {},
    {"compressors": None},
    {"compressors": BloscCodec()},
    {"compressors": ZstdCodec(checksum=True)},
    {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    {"zarr_format": 2},
    {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    {"zarr_format": 2, "compressors": numcodecs.Blosc()},
]
OTHERS = [
    {"serializer": BytesCodec(endian="big")},
    {"filters": TransposeCodec(order=(1, 0))},
    {"compressors": [ZstdCodec(), GzipCodec()]},
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "filters": numcodecs.Delta("f8")},
]


def source_of(path, **options):
    return open_matrix(path, **options)._dataset.source


@pytest.mark.parametrize("layout", PLAIN)
@given(data=st.data())
def test_any_box_of_a_plain_array(tmp_path_factory, layout, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    dtype = data.draw(st.sampled_from(["u1", "i2", "f4", "f8"]))
    values = (np.arange(np.prod(shape)) % 100 + 1).reshape(shape).astype(dtype)
    stored = zarr.create_array(tmp_path_factory.mktemp("x"), data=values, chunks=chunks, **layout)
    box = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2)))) for n in shape)
    assert_array_equal(ChunkFiles.of(stored).read(box), values[box], strict=True)


@pytest.mark.parametrize("layout", OTHERS)
def test_other_layouts_are_left_to_zarr(tmp_path, X, layout):
    stored = zarr.create_array(tmp_path, data=X, chunks=(5, 7), **layout)
    assert ChunkFiles.of(stored) is None
    assert_array_equal(source_of(tmp_path).read(slice(None)), stored[:])


@pytest.mark.parametrize("layout", PLAIN[:3])
@pytest.mark.parametrize("rows", [4, 6])
def test_a_sound_chunk_of_another_size_is_corrupt(tmp_path, X, layout, rows):
    zarr.create_array(tmp_path / "x", data=X, chunks=(5, 7), **layout)
    zarr.create_array(tmp_path / "y", data=X, chunks=(rows, 7), **layout)
    shutil.copy(tmp_path / "y/c/0/0", tmp_path / "x/c/1/0")
    with pytest.raises(InputError, match=r"chunk c/1/0 of .* is corrupt"):
        source_of(tmp_path / "x").read(slice(None))


def test_every_byte_can_end_a_chunk(tmp_path):
    values = np.arange(256, dtype="u1").reshape(-1, 1)
    zarr.create_array(tmp_path, data=values, chunks=(1, 1))
    source = source_of(tmp_path, strict=False)
    assert [source.read(slice(row, row + 1)).item() for row in range(256)] == list(range(256))


def test_a_store_that_was_rewritten_is_not_misread(tmp_path, X):
    zarr.create_array(tmp_path / "x", data=X)
    convert(X, tmp_path / "converted")
    sources = [source_of(tmp_path / name) for name in ("x", "converted")]
    zarr.create_array(tmp_path / "x", data=X.astype("i8"), overwrite=True)
    convert(X + 1, tmp_path / "converted", overwrite=True)
    for source in sources:
        with pytest.raises(InputError, match="rewritten"):
            source.read(slice(None))


def test_a_remote_read_asks_for_metadata_only_where_a_chunk_may_be_absent(tmp_path, X, monkeypatch):
    X[10:15, 3:6] = 0
    zarr.create_array(url := f"memory://{tmp_path.name}/x.zarr", data=X, chunks=(5, 3))
    source, checks = source_of(url, strict=False), []
    monkeypatch.setattr(ZarrArray, "check_present", lambda array: checks.append(array))
    assert_array_equal(source.read(slice(2, 10)), X[2:10])
    assert not checks
    for rows in (slice(7, 11), slice(13, 20)):
        assert_array_equal(source.read(rows), X[rows])
    assert len(checks) == 2

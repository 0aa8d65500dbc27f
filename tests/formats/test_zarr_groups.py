"""Zarr groups: their odd members, their layouts, and what was appended to them."""

import json
import tracemalloc

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import InputError, open_matrix
from mvca_dask._formats import describe
from mvca_dask._storage.convert import convert


def edit(document, **fields):
    document.write_text(json.dumps(json.loads(document.read_text()) | fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": [["a", [["b", "<f4"], ["c", "<i4"]]]], "fill_value": None, "shape": [2]},
        {"dtype": [["a", "<f4", [3]]], "fill_value": None},
        {"dtype": "|O", "filters": [{"id": "pickle"}]},
        {"compressor": {"id": "unheard-of"}, "shape": [2], "chunks": [2]},
    ],
    ids=["nested records", "records of arrays", "objects", "unknown codec"],
)
@pytest.mark.parametrize("in_hand", [False, True])
def test_a_member_that_zarr_cannot_open_bars_no_other(tmp_path, X, stored, fields, in_hand):
    group = zarr.create_group(tmp_path, zarr_format=2)
    group.create_array("x", data=X)
    group.create_array("deep/odd", data=X)
    zarr.consolidate_metadata(tmp_path)
    edit(tmp_path / "deep/odd/.zarray", **fields)
    consolidated = json.loads((tmp_path / ".zmetadata").read_text())["metadata"]
    consolidated["deep/odd/.zarray"] |= fields
    edit(tmp_path / ".zmetadata", metadata=consolidated)
    assert_array_equal(stored(group if in_hand else tmp_path), X)


@pytest.mark.parametrize(("version", "document"), [(2, ".zarray"), (3, "zarr.json")])
def test_damaged_metadata_bars_only_what_needs_it(tmp_path, X, stored, version, document):
    arrays = {"x": (("a", "b"), X), "y": (("a", "c"), X), "z": (("a", "d"), X)}
    xr.Dataset(arrays, {"b": range(7)}).to_zarr(tmp_path, zarr_format=version, consolidated=False)
    for name in "bz":
        (tmp_path / name / document).write_text('{"shape": [')
    assert_array_equal(stored(tmp_path, variable="y"), X)
    with pytest.raises(InputError, match=r"y \(23×7\), z \(unreadable\)"):
        open_matrix(tmp_path)
    for variable, damaged in (("z", "z"), ("x", "b")):
        with pytest.raises(InputError, match=rf"Cannot read .* \({damaged}\)"):
            open_matrix(tmp_path, variable=variable)


@pytest.mark.parametrize("version", [2, 3])
def test_odd_attributes_bar_nothing(tmp_path, X, stored, version):
    odd = {"_FillValue": "none", "missing_value": {"a": 1}, "coordinates": [1], "bounds": None}
    group = zarr.create_group(tmp_path, zarr_format=version, attributes={"multiscales": 3})
    group.create_array("x", data=X, attributes=odd | {"_ARRAY_DIMENSIONS": 2, "scale_factor": ""})
    assert_array_equal(stored(tmp_path), X)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"dtype": ">f4", "missing_value": -9},
        {"dtype": "u1", "scale_factor": 0.5, "_FillValue": 255},
        {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1},
        {"dtype": "i4", "add_offset": -3.0, "_FillValue": 0},
    ],
    ids=str,
)
def test_what_xarray_writes(tmp_path, stored, version, encoding):
    labels = {"x": np.array([b"a", b"b"]), "time": xr.date_range("2000", periods=2)}
    field = xr.DataArray([[1, np.nan], [127, 0]], labels, ("time", "x"), "t")
    field.to_zarr(tmp_path, zarr_format=version, encoding={"t": encoding}, mode="w")
    assert_allclose(stored(tmp_path), xr.open_zarr(tmp_path).t)
    assert list(open_matrix(tmp_path).feature_names) == ["a", "b"]


def write_image(path, image, axes, version):
    names = [axis if isinstance(axis, str) else axis["name"] for axis in axes or "tczyx"]
    pyramid = {"datasets": [{"path": "0"}, {"path": "1"}]} | ({"axes": axes} if axes else {})
    channels = [{"label": label} for label in ("DAPI", "GFP", "RFP")]
    described = {"multiscales": [pyramid], "omero": {"channels": channels}}
    attributes = described if version == 2 else {"ome": described}
    group = zarr.create_group(path, zarr_format=version, attributes=attributes)
    for level, values in enumerate((image, image[..., ::2, ::2])):
        group.create_array(str(level), data=values, dimension_names=names if version == 3 else None)


@pytest.mark.parametrize(
    ("version", "axes"),
    [
        (2, None),
        (2, ["c", "y", "x"]),
        (3, [{"name": "stain", "type": "channel"}, {"name": "y"}, {"name": "x"}]),
    ],
)
def test_the_channels_of_an_ome_image_are_its_features(tmp_path, rng, stored, version, axes):
    image, path = rng.random((3, 4, 6)), tmp_path / "image.zarr"
    write_image(path, image if axes else image[None, :, None], axes, version)
    for source in (path, path / "0", zarr.open(path), zarr.open(path)["0"]):
        assert_array_equal(stored(source), image.reshape(3, -1).T)
        assert list(open_matrix(source).feature_names) == ["DAPI", "GFP", "RFP"]
    assert open_matrix(path, variable="1").shape == (6, 3)
    assert open_matrix(path, features="x").shape == (12, 6)


def test_a_converted_store_that_was_appended_to_is_read_whole(tmp_path, X, stored):
    convert(X, path := tmp_path / "x.zarr")
    zarr.open_array(path / "X").append(2 * X)
    for source in (path, zarr.open(path)):
        assert_array_equal(stored(source), np.vstack([X, 2 * X]))


def test_a_converted_sparse_store_that_was_appended_to_is_read_whole(tmp_path, counts, stored):
    convert(sp.csr_array(counts), path := tmp_path / "x.zarr")
    anndata.io.sparse_dataset(zarr.open_group(path / "X")).append(sp.csr_matrix(counts))
    assert_array_equal(stored(path), np.vstack([counts, counts]))


def test_ten_million_chunks_are_not_listed(tmp_path):
    zarr.create_array(tmp_path, shape=(10**7, 4), chunks=(1, 4), dtype="f4")
    tracemalloc.start()
    (variable,) = describe(tmp_path)[0].values()
    absent = variable.absent_chunks()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (variable.shape, absent) == ((10**7, 4), [])
    assert peak < 10**7


def test_a_block_of_many_chunks_is_read_in_parts(tmp_path, X, stored, monkeypatch):
    monkeypatch.setattr("mvca_dask._formats.zarr_array._CHUNKS_AT_ONCE", 3)
    zarr.create_array(tmp_path, data=X, chunks=(5, 2), compressors=zarr.codecs.GzipCodec())
    assert_array_equal(stored(tmp_path), X)

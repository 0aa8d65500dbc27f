import json
import pickle
import shutil
import subprocess
import sys

import dask
import numcodecs
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import BudgetError, InputError, open_matrix
from mvca_dask._formats import describe


def count_absent(path):
    variables, chosen = describe(path)
    return len(list(variables[chosen].absent_chunks()))


def source_of(*args, **options):
    return open_matrix(*args, **options)._dataset.source


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (5, 3)},
        {"chunks": (4, 2), "shards": (8, 4)},
        {"chunks": (5, 7), "zarr_format": 2, "order": "F"},
        {"chunks": (23, 1), "zarr_format": 2, "dtype": ">f8"},
    ],
)
def test_layouts_read_alike(tmp_path, X, values_of, layout):
    zarr.create_array(tmp_path / "x", shape=X.shape, **{"dtype": "f8", **layout})[:] = X
    matrix = open_matrix(tmp_path / "x")
    assert_array_equal(values_of(matrix), X)
    assert matrix._dataset.source.grid == layout["chunks"]
    assert matrix._dataset.source.chunk_bytes == 8 * np.prod(layout["chunks"])


@given(st.data())
def test_any_range_of_any_axes_equals_numpys_reshape(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=4))
    chunks = [data.draw(st.integers(1, size)) for size in shape]
    order = data.draw(st.permutations(range(len(shape))))
    n_row_axes = data.draw(st.integers(1, len(shape) - 1))
    order[:n_row_axes] = sorted(order[:n_row_axes])
    array = np.arange(np.prod(shape)).reshape(shape)
    stored = zarr.create_array({}, data=array, chunks=tuple(chunks))
    source = source_of(stored, features=order[n_row_axes:], strict=False)
    flat = array.transpose(order).reshape(source.shape)
    for _ in range(4):
        rows, columns = (
            slice(*sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2)))) for n in flat.shape
        )
        assert_array_equal(source.read(rows, columns), flat[rows, columns])

    chunk_of = np.ravel_multi_index(
        [i // c for i, c in zip(np.indices(shape), chunks, strict=True)], shape
    )
    chunk_of = chunk_of.transpose(order).reshape(source.shape)
    tall, wide = source.grid
    decoded = sum(
        len(np.unique(chunk_of[top : top + tall, left : left + wide]))
        for top in range(0, flat.shape[0], tall)
        for left in range(0, flat.shape[1], wide)
    )
    assert decoded == len(np.unique(chunk_of))


@pytest.mark.parametrize("in_hand", [False, True])
def test_a_relative_path_survives_another_folder(tmp_path, X, monkeypatch, in_hand):
    monkeypatch.chdir(tmp_path)
    array = zarr.create_array("x.zarr", data=X)
    sent = pickle.dumps(source_of(array if in_hand else "x.zarr"))
    monkeypatch.chdir("/")
    assert_array_equal(pickle.loads(sent).read(slice(None)), X)


def test_a_worker_imports_no_heavy_library_to_read(tmp_path, X):
    zarr.create_array(tmp_path / "x", data=X)
    (tmp_path / "source").write_bytes(pickle.dumps(source_of(tmp_path / "x")))
    program = (
        "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')).read(slice(0, 2));"
        "print({'xarray', 'pandas', 'sklearn', 'h5py', 'anndata'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "source"])
    assert printed.strip() == b"set()"


@pytest.mark.parametrize("rows", [slice(0, 0), slice(0, 5)])
def test_a_store_that_has_gone_is_not_read_as_fill(tmp_path, X, rows):
    zarr.create_array(tmp_path / "x", data=X)
    source = source_of(tmp_path / "x")
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(InputError, match="cannot see"):
        source.read(rows)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"compressors": None},
        {"compressors": zarr.codecs.GzipCodec()},
        {"compressors": zarr.codecs.BloscCodec()},
        {"shards": (10, 7)},
    ],
)
def test_a_corrupt_chunk_is_named(tmp_path, X, layout):
    zarr.create_array(tmp_path / "x", data=X, chunks=(5, 7), **layout)
    (tmp_path / "x/c/1/0").write_bytes(b"not a chunk")
    with pytest.raises(InputError, match=r"chunk c/1/0 of .* is corrupt"):
        source_of(tmp_path / "x").read(slice(None))


@pytest.mark.parametrize(("version", "key"), [(2, "2.0"), (3, "c/2/0")])
@pytest.mark.parametrize("lost", [True, False])
def test_absent_chunks_are_counted_and_named_by_strict(tmp_path, X, version, key, lost):
    if not lost:
        X[10:15] = 0
    zarr.create_array(tmp_path / "x", data=X, chunks=(5, 7), zarr_format=version, fill_value=0)
    if lost:
        assert open_matrix(tmp_path / "x", strict=True).shape == X.shape
        (tmp_path / "x" / key).unlink()
    assert count_absent(tmp_path / "x") == 1
    assert not open_matrix(tmp_path / "x", strict=False).to_dask()[10:15].compute().any()
    with pytest.raises(InputError, match=f"chunk {key} of .* is absent, the first of 1"):
        open_matrix(tmp_path / "x", strict=True)


def test_an_absent_shard_of_a_groups_array_counts_once(tmp_path, X):
    zarr.create_group(tmp_path / "g").create_array("a", data=X, chunks=(5, 7), shards=(10, 7))
    assert count_absent(tmp_path / "g") == 0
    (tmp_path / "g/a/c/1/0").unlink()
    assert count_absent(tmp_path / "g") == 1


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 5, "_FillValue": -999},
        {"dtype": "float32", "_FillValue": 1e20},
    ],
)
def test_xarrays_packing_is_undone(tmp_path, values_of, version, encoding):
    field = np.array([[5.0, np.nan], [5.25, 0.0]])
    dataset = xr.Dataset({"t": (("time", "x"), field)}, {"x": [10, 20]})
    dataset.to_zarr(
        tmp_path / "s", zarr_format=version, encoding={"t": encoding}, consolidated=False
    )
    matrix = open_matrix(tmp_path / "s")
    assert_allclose(values_of(matrix), field, atol=1e-12)
    assert matrix.unflatten_features([1, 2]).x.values.tolist() == [10, 20]


def test_plain_zeros_are_not_missing(tmp_path, counts, values_of):
    zarr.create_array(tmp_path / "x", data=counts.astype("i2"), zarr_format=2, fill_value=0)
    assert_array_equal(values_of(open_matrix(tmp_path / "x")), counts)


def test_a_group_needs_a_variable_only_if_several_could_be_meant(tmp_path, X, values_of):
    group = zarr.create_group(tmp_path / "g")
    group.create_array("deep/a", data=X)
    group.create_array("labels", data=np.arange(23))
    (tmp_path / "g/.DS_Store").touch()
    assert_array_equal(values_of(open_matrix(tmp_path / "g")), X)
    group.create_array("b", data=2 * X)
    with pytest.raises(InputError, match=r"b \(23×7\), deep/a \(23×7\).*variable"):
        open_matrix(tmp_path / "g")
    assert_array_equal(values_of(open_matrix(group, variable="b")), 2 * X)
    with pytest.raises(InputError, match="no numeric variable 'c'"):
        open_matrix(tmp_path / "g", variable="c")


def test_stale_consolidated_metadata_is_passed_over(tmp_path, X):
    array = zarr.create_group(tmp_path / "g", zarr_format=2).create_array("a", data=X)
    zarr.consolidate_metadata(tmp_path / "g")
    array.append(X)
    assert open_matrix(tmp_path / "g").shape == (46, 7)


@pytest.mark.parametrize("folder", [".", "x.zarr"])
def test_a_zip(tmp_path, X, values_of, scheduler, folder):
    zarr.create_array(tmp_path / "in" / folder, data=X, chunks=(5, 7))
    archive = shutil.make_archive(str(tmp_path / "x"), "zip", tmp_path / "in")
    assert_array_equal(values_of(open_matrix(archive, strict=True)), X)


def test_a_url(tmp_path, X, values_of):
    url = f"memory://{tmp_path.name}/x.zarr"
    zarr.create_array(url, data=X, chunks=(5, 7))
    assert_array_equal(values_of(open_matrix(url, strict=True)), X)
    with pytest.raises(InputError, match="no zarr store at"):
        open_matrix(f"{url}-not")
    assert_array_equal(values_of(open_matrix(url)), X)


def write_csr(path, data, indices, indptr, shape):
    group = zarr.create_group(path, attributes={"encoding-type": "csr_matrix", "shape": shape})
    for name, values in {"data": data, "indices": indices, "indptr": indptr}.items():
        group.create_array(name, data=np.asarray(values), chunks=(3,))


def test_stored_csr_is_made_canonical(tmp_path):
    write_csr(tmp_path, [1.0, 2, 3, 4], np.uint8([2, 0, 2, 1]), np.uint64([0, 3, 3, 4]), [3, 3])
    source = source_of(tmp_path)
    rows = source.read(slice(None))
    assert isinstance(rows, sp.csr_array)
    assert (rows.indices.tolist(), rows.indices.dtype) == ([0, 2, 1], np.int32)
    assert rows.toarray().tolist() == [[2, 0, 4], [0, 0, 0], [0, 4, 0]]
    assert source.read(slice(0, 2), slice(1, 3)).toarray().tolist() == [[0, 4], [0, 0]]
    assert source.read(slice(1, 1)).shape == (0, 3)


@pytest.mark.parametrize(("indices", "indptr"), [([0, 3], [0, 1, 2]), ([0, 1], [0, 2, 1])])
def test_corrupt_csr_never_reaches_a_kernel(tmp_path, indices, indptr):
    write_csr(tmp_path, [1.0, 2], indices, indptr, [2, 3])
    with pytest.raises(InputError, match="corrupt"):
        source_of(tmp_path).read(slice(None))


def test_a_pickle_codec_is_never_run(tmp_path, X, monkeypatch):
    options = {"zarr_format": 2, "compressors": numcodecs.Pickle()}
    zarr.create_array(tmp_path / "values", data=X, **options)
    dataset = xr.Dataset({"x": (("row", "name"), X)}, {"name": np.array(list("abcdefg"), object)})
    dataset.to_zarr(tmp_path / "names", zarr_format=2)
    document = json.loads((tmp_path / "names/name/.zarray").read_text())
    document["compressor"] = {"id": "pickle"}
    (tmp_path / "names/name/.zarray").write_text(json.dumps(document))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("unpickled"))
    for store in ("values", "names"):
        with pytest.raises(InputError, match=r"as pickles|'pickle'"):
            source_of(tmp_path / store).read(slice(None))


def test_a_chunk_beyond_the_budget_is_refused_with_its_size(tmp_path, values_of):
    zarr.create_array(tmp_path, shape=(2**20, 128), chunks=(2**20, 128), dtype="f4")
    with (
        dask.config.set({"mvca.memory": "100MB"}),
        pytest.raises(BudgetError, match=r"512\.00 MiB"),
    ):
        values_of(open_matrix(tmp_path))


def test_paths_that_hold_no_matrix(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_matrix(tmp_path / "nothing")
    with pytest.raises(InputError, match="not a zarr store"):
        open_matrix(tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "zarr.json").write_text("{")
    with pytest.raises(InputError, match="Cannot read"):
        open_matrix(tmp_path)

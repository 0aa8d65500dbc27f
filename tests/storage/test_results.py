import json
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import mvca_dask
from mvca_dask import PCA, InputError, open_matrix
from mvca_dask._matrix import axes
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.location import Location
from mvca_dask._storage.convert import convert
from mvca_dask._storage.result_reader import read_result
from mvca_dask._storage.results import Result, write_result


def result_of(matrix, **rows):
    components = np.arange(2.0 * matrix.shape[1]).reshape(2, -1)
    return Result(
        "PCA",
        {"n_components": np.int64(2), "init": np.eye(2), "tol": np.inf, "fixed": (0, 1)},
        {"components": (("component", "feature"), components), "error": ((), np.array(0.5))},
        {"history": [1.0, -np.inf], "warnings": ["text"]},
        matrix._recipe,
        rows,
    )


def labelled_result(label):
    return result_of(open_matrix(np.ones((1, 3))), labels=da.full(40, label, chunks=10))


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["disk", "url"])
def out(request, tmp_path):
    return tmp_path / "out.zarr" if request.param == "disk" else f"memory://{tmp_path.name}/o.zarr"


def test_a_result_comes_back_as_it_was_and_opens_in_xarray(tmp_path, rng, scheduler):
    times = xr.date_range("2000", periods=4)
    coordinates = {"time": times, "band": list("abc"), "height": (("time", "x"), np.ones((4, 5)))}
    cube = xr.DataArray(rng.random((4, 5, 3)), coordinates, ("time", "x", "band"))
    cube[..., 1] = np.nan
    mask = rng.random((4, 5)) > 0.4
    matrix = open_matrix(cube, mask=mask, dropna="columns", feature_scale=[2, 3], normalize="l1")
    scores, labels = rng.random((mask.sum(), 2)), np.arange(mask.sum())
    written = result_of(matrix, scores=da.from_array(scores, (3, 2)), labels=labels)
    write_result(written, tmp_path / "out", matrix=matrix)

    read = read_result(tmp_path / "out")
    assert_array_equal(read.parameters.pop("init"), np.eye(2))
    assert read.parameters == {"n_components": 2, "tol": np.inf, "fixed": [0, 1]}
    assert read.values == written.values
    for name, (dims, values) in written.arrays.items():
        assert read.arrays[name][0] == dims
        assert_array_equal(read.arrays[name][1], values)
    read.recipe.check_prepared(matrix._recipe, "PCA")
    assert list(read.recipe.features.names) == ["a", "c"]
    assert_array_equal(read.rows["scores"].compute(), scores)
    assert read.rows["scores"][3, 1].compute() == scores[3, 1]
    assert_array_equal(read.rows["labels"][::-2].compute(), labels[::-2])

    dataset = xr.open_zarr(tmp_path / "out").drop_vars(["sample_mask", "feature_mask"])
    xr.testing.assert_equal(dataset.scores, matrix.unflatten(scores))
    xr.testing.assert_equal(dataset.labels, matrix.unflatten(labels))
    assert dataset.labels.dtype == labels.dtype
    assert_array_equal(dataset.components, [[0, np.nan, 1], [2, np.nan, 3]])


def test_a_sources_names_never_clash_with_the_results(tmp_path, X):
    source = xr.DataArray(
        X, {"labels": np.arange(23), "a/b": ("component", np.arange(7))}, ("labels", "component")
    )
    matrix = open_matrix(source)
    write_result(result_of(matrix, labels=np.ones(23, int)), tmp_path / "out", matrix=matrix)
    dataset = xr.open_zarr(tmp_path / "out")
    assert dataset.components.dims == ("component", "source_component")
    assert dataset.labels.dims == ("source_labels",)
    features = read_result(tmp_path / "out").recipe.features
    assert (features.dims, list(features.coordinates)) == (("component",), ["a/b"])


@given(st.data())
def test_lazy_folding_equals_numpys_in_regular_chunks(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    keep = np.random.default_rng(data.draw(st.integers(0, 99))).random(shape) < 0.4
    keep.flat[data.draw(st.integers(0, keep.size - 1))] = True
    cuts = sorted(data.draw(st.lists(st.integers(0, keep.sum()), max_size=9)))
    rows = da.from_array(np.arange(keep.sum()), (tuple(np.diff([0, *cuts, keep.sum()]).tolist()),))
    expected = np.full(shape, -1)
    expected[keep] = np.arange(keep.sum())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(axes, "SMALLEST_CHUNK_BYTES", data.draw(st.integers(1, 99)))
        folded = axes.unflatten_lazily(
            rows, Axes(tuple("abc"[: len(shape)]), shape, keep=keep.ravel())
        )
    assert_array_equal(folded.compute(scheduler="sync"), expected)
    assert folded.chunks == da.core.normalize_chunks(folded.chunksize, shape)


def test_each_object_has_one_writer_and_each_block_is_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(axes, "SMALLEST_CHUNK_BYTES", 1)
    writes, computed = Counter(), Counter()
    store_object = zarr.storage.LocalStore.set

    async def counting(store, key, value):
        writes[key] += 1
        await store_object(store, key, value)

    def noting(block):
        computed[block[0, 0]] += 1
        return block

    monkeypatch.setattr(zarr.storage.LocalStore, "set", counting)
    values = np.arange(1400.0).reshape(700, 2)
    scores = da.from_array(values, (70, 2)).map_blocks(noting, meta=values[:0])
    matrix = open_matrix(np.ones((7, 100, 3)))
    write_result(
        result_of(matrix, scores=scores, first=scores[:, 0]), tmp_path / "o", matrix=matrix
    )
    assert (len(computed), set(computed.values()), set(writes.values())) == (10, {1}, {1})
    assert_array_equal(zarr.open_array(tmp_path / "o/scores"), values.reshape(7, 100, 2))


def test_overwriting_is_asked_for_and_leaves_nothing_of_the_old(out):
    write_result(labelled_result(1), out)
    with pytest.raises(InputError, match="overwrite"):
        write_result(labelled_result(2), out)
    filesystem, path = Location.of(out).filesystem()
    n_files = len(filesystem.find(path))
    for label in (2, 3):
        write_result(labelled_result(label), out, overwrite=True)
        assert set(zarr.open_array(f"{out}/labels", mode="r")[:]) == {label}
        assert len(filesystem.find(path)) == n_files
    write_result(replace(labelled_result(0), rows={}), out, overwrite=True)
    assert not filesystem.exists(f"{path}/labels")


def test_saving_over_the_result_that_lazy_rows_come_from(out):
    write_result(labelled_result(7), out)
    loaded = read_result(out)
    write_result(loaded, out, overwrite=True)
    assert set(read_result(out).rows["labels"].compute()) == {7}
    with pytest.raises(InputError, match="Load it again"):
        loaded.rows["labels"].compute()


def test_a_failed_write_leaves_what_was_there(out, tmp_path):
    def fail(block):
        raise InputError("a bad row")

    bad = replace(labelled_result(2), rows={"x": da.ones(4).map_blocks(fail, meta=np.ones(0))})
    filesystem, path = Location.of(out).filesystem()
    with pytest.raises(InputError, match="a bad row"):
        write_result(bad, out)
    assert not filesystem.find(path)
    assert not list(tmp_path.iterdir())
    write_result(labelled_result(1), out)
    before = filesystem.cat(path, recursive=True, on_error="omit")
    with pytest.raises(InputError, match="a bad row"):
        write_result(bad, out, overwrite=True)
    assert filesystem.cat(path, recursive=True, on_error="omit") == before


def test_a_disk_that_takes_no_more_leaves_the_earlier_result(tmp_path):
    write_result(labelled_result(1), tmp_path / "out")
    before = files_of(tmp_path)
    large = replace(labelled_result(2), rows={"scores": da.random.random((10**5, 2))})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*too large"):
            write_result(large, tmp_path / "out", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(tmp_path) == before


KILLED_WRITER = """
import os, signal, sys
import dask.array as da, numpy as np
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._storage.results import Result, write_result

path, count = sys.argv[1], int(sys.argv[2])

def die_before_a_change(event, _):
    global count
    if event in ("os.rename", "os.remove", "shutil.rmtree") and (count := count - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

arrays = {"centre": (("feature",), np.full(3, 2))}
recipe = Recipe(Axes(("feature",), (3,)))
result = Result("KMeans", {}, arrays, {}, recipe, {"labels": da.full(9, 2)})
sys.addaudithook(die_before_a_change)
write_result(result, path, overwrite=True)
"""


@pytest.mark.parametrize(
    ("earlier", "changes"), [(False, 3), (False, 6), (True, 2), (True, 3), (True, 4), (True, 6)]
)
@pytest.mark.slow
def test_a_kill_leaves_the_old_result_or_the_new(tmp_path, earlier, changes):
    out = tmp_path / "out"
    if earlier:
        write_result(labelled_result(1), out)
    writer = subprocess.run([sys.executable, "-c", KILLED_WRITER, out, str(changes)], check=False)
    assert writer.returncode == -signal.SIGKILL
    assert out.exists() == earlier
    if earlier:
        found = read_result(out)
        labels = found.rows["labels"].compute().tolist()
        assert labels == ([1] * 40 if found.method == "PCA" else [2] * 9)
        assert xr.open_zarr(out).labels.values.tolist() == labels
        assert zarr.open_array(out / "labels")[:].tolist() in ([1] * 40, [2] * 9)

    write_result(labelled_result(3), out, overwrite=True)
    write_result(labelled_result(3), tmp_path / "clean")
    assert set(read_result(out).rows["labels"].compute()) == {3}
    assert len(files_of(tmp_path)) == 2 * len(files_of(tmp_path / "clean"))


def test_a_writer_that_was_taken_for_dead_stops_and_spares_the_newer_result(out):
    def write_another(block):
        filesystem, path = Location.of(out).filesystem()
        filesystem.rm(filesystem.glob(f"{path}/.mvca-lock-*"))
        another = result_of(open_matrix(np.ones((1, 3))), labels=np.full(4, 9))
        write_result(another, out, overwrite=True)
        return block

    write_result(labelled_result(1), out)
    slow = {"labels": da.ones(4).map_blocks(write_another, meta=np.ones(0))}
    with pytest.raises(InputError, match="another process"):
        write_result(replace(labelled_result(2), rows=slow), out, overwrite=True)
    assert set(read_result(out).rows["labels"].compute()) == {9}


def test_overwrite_spares_the_input_and_whatever_is_not_ours(tmp_path, X):
    zarr.create_array(tmp_path / "other.zarr", data=X)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("years of work")
    write_result(result_of(open_matrix(X), scores=X[:, :2]), tmp_path / "first")
    (tmp_path / "link").symlink_to(tmp_path / "first")
    matrix = open_matrix(tmp_path / "first", variable="scores")
    before = files_of(tmp_path)
    for name in (
        "other.zarr",
        "notes",
        "notes/thesis.txt",
        "notes/thesis.txt/x",
        "first",
        "link",
        "first/x",
    ):
        with pytest.raises(InputError, match=r"never replaced|the input|not a folder"):
            write_result(result_of(matrix), tmp_path / name, matrix=matrix, overwrite=True)
    assert files_of(tmp_path) == before


def test_a_model_never_replaces_the_converted_store_that_it_was_fitted_to(tmp_path, X):
    convert(X, tmp_path / "x.zarr")
    model = PCA(2).fit(tmp_path / "x.zarr")
    model.save(tmp_path / "model.zarr")
    before = files_of(tmp_path)
    with pytest.raises(InputError, match="holds a matrix"):
        model.save(tmp_path / "x.zarr", overwrite=True)
    with pytest.raises(InputError, match="holds a result"):
        convert(X, tmp_path / "model.zarr", overwrite=True)
    assert files_of(tmp_path) == before


def test_overwrite_spares_what_was_put_inside_a_result(tmp_path):
    write_result(labelled_result(1), tmp_path)
    (tmp_path / "figures").mkdir()
    kept = [tmp_path / name for name in ("figures/map.png", "labels/notes.txt", "README")]
    for path in kept:
        path.write_text("mine")
    write_result(labelled_result(2), tmp_path, overwrite=True)
    assert [path.read_text() for path in kept] == ["mine"] * 3
    assert set(read_result(tmp_path).rows["labels"].compute()) == {2}


def test_a_failed_save_waits_for_the_writes_that_are_under_way(tmp_path, monkeypatch):
    writing, written = threading.Event(), threading.Event()
    write = zarr.Array.set_basic_selection

    def write_late(array, box, values):
        if array.basename != "labels":
            return write(array, box, values)
        writing.set()
        deadline = time.monotonic() + 30
        while b"" not in files_of(tmp_path).values() and time.monotonic() < deadline:
            time.sleep(0.01)  # Until the marker is emptied, as the save is given up.
        time.sleep(0.1)
        write(array, box, values)
        return written.set()

    def fail(block):
        writing.wait(30)
        raise ZeroDivisionError

    monkeypatch.setattr(zarr.Array, "set_basic_selection", write_late)
    rows = {"labels": da.ones(4), "scores": da.ones(4).map_blocks(fail, meta=np.ones(0))}
    with dask.config.set(num_workers=2), pytest.raises(ZeroDivisionError):
        write_result(replace(labelled_result(1), rows=rows), tmp_path / "out")
    assert written.is_set()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["KMeans", "FuzzyCMeans"])
def test_a_model_needs_neither_its_cluster_nor_its_input(tmp_path, rng, two_workers, name):
    X = rng.normal(size=(6000, 4)) + 9 * rng.integers(2, size=(6000, 1))
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(1000, 4))
    with Client(two_workers):
        model = getattr(mvca_dask, name)(2, random_state=0).fit(tmp_path / "x.zarr")
        labels = model.labels_.compute()
        pickled = pickle.dumps(model)
        model.save(tmp_path / "model.zarr")
    shutil.rmtree(tmp_path / "x.zarr")
    moved = (tmp_path / "model.zarr").rename(tmp_path / "elsewhere.zarr")

    assert len(pickled) < len(X)
    assert b"x.zarr" not in pickled
    assert max(array.size for _, array in zarr.open_group(moved).arrays()) < len(X)
    for loaded in (pickle.loads(pickled), mvca_dask.load(moved)):
        assert_array_equal(loaded.predict(X), labels)


def test_what_is_no_whole_result_of_this_version_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_result(tmp_path / "out")
    with pytest.raises(InputError, match="not a result"):
        read_result(tmp_path)
    write_result(labelled_result(1), tmp_path / "out")
    (tmp_path / "out/components/c/0/0").unlink()
    with pytest.raises(InputError, match="components/c/0/0 is absent"):
        read_result(tmp_path / "out")
    root = json.loads((tmp_path / "out/zarr.json").read_text())
    root["attributes"]["format_version"] = 99
    (tmp_path / "out/zarr.json").write_text(json.dumps(root))
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        read_result(tmp_path / "out")


def test_no_key_reaches_a_result_or_a_message(tmp_path, X):
    url = f"memory://user:hunter2@{tmp_path.name}/x.zarr"
    zarr.create_array(url, data=X)
    matrix = open_matrix(url)
    write_result(result_of(matrix), tmp_path / "out", matrix=matrix)
    assert read_result(tmp_path / "out").origin.description == f"memory://{tmp_path.name}/x.zarr"
    assert b"hunter2" not in b"".join(files_of(tmp_path).values())

    location = Location.of("s3://AKID:se/cret@bucket/x?sig=abc", {"config": {"token": "tok3n"}})
    with pytest.raises(InputError) as refusal, location.explaining("read"):
        raise PermissionError(f"denied {location.url} for AKID with se/cret and tok3n")
    assert (
        str(refusal.value)
        == "Cannot read s3://bucket/x: denied s3://bucket/x for *** with *** and ***."
    )
    assert refusal.value.__suppress_context__
    assert repr(location) == "Location()"

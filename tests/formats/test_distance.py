"""Distant stores are read in few requests, made together, and other hosts' copies are checked."""

import os
import pickle
import platform
import shutil
import threading
import time
from functools import partial

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from benchmarks import distance
from mvca_dask import InputError, open_matrix
from mvca_dask._sources import location

VALUES = np.random.default_rng(0).standard_normal((2000, 32), np.float32)


def source_of(path, **options):
    return open_matrix(path, **options)._dataset.source


def write_hdf5(path, X):
    with h5py.File(path, "w") as file:
        file["x"] = X


WRITERS = {
    "x.npy": np.save,
    "fortran.npy": lambda path, X: np.save(path, np.asfortranarray(X)),
    "x.parquet": partial(distance.write_columns, rows=500),
    "lists.parquet": distance.write_lists,
    "small.zarr": partial(distance.write_dense, rows=25),
    "shards.zarr": partial(distance.write_dense, rows=25, shard=1000),
}
ON_DISK = {**WRITERS, "x.h5": write_hdf5, "x.npz": np.savez}


def sent_to_another_host(path, monkeypatch, **options):
    """Return a worker's source. The original is moved away, to make room for that host's copy."""
    source = pickle.loads(pickle.dumps(source_of(path, **options)))
    monkeypatch.setattr(platform, "node", lambda: "another")
    return source, path.rename(path.with_name("original"))


@pytest.mark.parametrize("name", ON_DISK)
def test_another_host_reads_a_faithful_copy_and_no_stale_one(tmp_path, monkeypatch, name):
    ON_DISK[name](path := tmp_path / name, VALUES)
    source, original = sent_to_another_host(path, monkeypatch)
    ON_DISK[name](path, VALUES[::-1].copy())
    with pytest.raises(InputError, match="another has a stale or partial copy"):
        source.read(slice(0, 0))
    path.rename(tmp_path / "stale")
    (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
    os.utime(path, (1, 1))
    assert_array_equal(source.read(slice(None)), VALUES)


def test_a_stale_hdf5_file_is_refused_even_with_the_same_inode(tmp_path, monkeypatch):
    """Hosts that were cloned from one image have their files at the same inodes."""
    write_hdf5(path := tmp_path / "x.h5", VALUES)
    source = source_of(path)
    with h5py.File(path, "r+") as file:
        (name,) = file
        file["results"] = np.arange(5)
    source = pickle.loads(pickle.dumps(source))
    monkeypatch.setattr(platform, "node", lambda: "another")
    assert_array_equal(source.read(slice(None)), VALUES)
    with h5py.File(path, "r+") as file:
        file[name][...] = VALUES[::-1]
    with pytest.raises(InputError, match="stale or partial copy"):
        source.read(slice(None))


def test_an_edit_of_one_value_is_reported_by_the_host_that_opened_the_file(tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", np.zeros((10**6, 2)))
    source, before = source_of(path), location.sampled_checksum(path)
    np.load(path, mmap_mode="r+")[1000, 0] = 1
    os.utime(path, (1, 1))
    assert location.sampled_checksum(path) == before
    source = pickle.loads(pickle.dumps(source))
    monkeypatch.setattr(platform, "node", lambda: "another")
    with pytest.raises(InputError, match="has changed"):
        source.read(slice(0, 0))


@pytest.mark.parametrize("lost", [[], [41], range(41, 80)], ids=len)
def test_another_host_may_lack_only_the_chunks_that_were_never_stored(tmp_path, monkeypatch, lost):
    X = VALUES.copy()
    X[10:60] = 0
    WRITERS["small.zarr"](path := tmp_path / "x.zarr", X)
    source, original = sent_to_another_host(path, monkeypatch, strict=False)
    shutil.copytree(original, path)
    for chunk in lost:
        (path / f"c/{chunk}/0").unlink()
    if lost:
        with pytest.raises(InputError, match="stale or partial copy"):
            source.read(slice(None))
    else:
        assert_array_equal(source.read(slice(None)), X)


class Handler(distance.Handler):
    def do_GET(self):
        server = self.server
        fault = next(server.faults, None) if self.command in server.faulty else None
        if fault == "no ranges":
            del self.headers["Range"]
        elif fault:
            time.sleep(0.5 if fault == "stall" else 0)
            self.close_connection = True
            return
        server.active.add(self)
        server.most_active = max(server.most_active, len(server.active))
        super().do_GET()
        server.active.discard(self)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "PAUSES", (0, 0, 0, 0))
    with distance.Server(tmp_path, distance.Counters(), Handler) as server:
        server.faults, server.faulty = iter(()), ("GET", "HEAD")
        server.active, server.most_active = set(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def served(server, name):
    WRITERS[name](server.folder / name, VALUES)
    return f"{server.url}/{name}"


@pytest.mark.parametrize(
    ("name", "most"), [("x.npy", 2), ("x.parquet", 2), ("lists.parquet", 2), ("shards.zarr", 4)]
)
def test_neighbouring_ranges_are_one_request(server, name, most):
    source = pickle.loads(pickle.dumps(source_of(served(server, name))))
    source.read(slice(1, 2))
    assert source.remote
    assert not source_of(server.folder / name).remote
    server.counters.reset()
    assert_array_equal(source.read(slice(130, 1720)), VALUES[130:1720])
    assert server.counters.requests.value <= most
    assert_array_equal(source.read(slice(7, 1100), slice(3, 9)), VALUES[7:1100, 3:9])


def test_chunks_are_asked_for_together(server):
    source = source_of(served(server, "small.zarr"))
    server.counters.reset(delay=0.2)
    assert_array_equal(source.read(slice(25, 2000)), VALUES[25:])
    assert server.counters.requests.value == 79
    assert server.most_active > zarr.config.get("async.concurrency")


def test_sparse_rows(server):
    distance.write_csr(server.folder / "x.zarr", VALUES)
    rows = source_of(f"{server.url}/x.zarr").attached(0, 2000, [])
    found = sp.vstack([rows.read(slice(top, top + 500)) for top in range(0, 2000, 500)])
    assert rows.remote
    assert_array_equal(found.toarray(), np.where(VALUES > 0.5, VALUES, 0))


def test_shards_are_opened_together_by_their_footers(server):
    urls = [served(server, "lists.parquet")] * 12
    server.counters.reset(delay=0.05)
    assert open_matrix(urls).shape == (24_000, 32)
    assert server.counters.bytes.value <= 12 * 2**16
    assert server.most_active > 1


def test_plain_columns_are_judged_in_few_requests(server):
    open_matrix(url := served(server, "x.parquet"))
    assert server.counters.bytes.value <= 2**16
    counts = np.random.default_rng(0).integers(0, 9, (500, 128))
    distance.write_columns(server.folder / "x.parquet", counts)
    server.counters.reset()
    open_matrix(url)
    assert server.counters.requests.value <= 10
    counts[:, 5] = np.arange(500)
    distance.write_columns(server.folder / "x.parquet", counts)
    with pytest.raises(InputError, match="'c5', may name the rows"):
        open_matrix(url)


@pytest.mark.parametrize("name", ["x.npy", "fortran.npy", "x.parquet", "shards.zarr"])
def test_dropped_connections_are_tried_again(server, name):
    url = served(server, name)
    server.faults = iter(["drop"] * 5)
    source = source_of(url)
    for server.faulty in (("GET",), ("HEAD",), ("GET", "HEAD")):
        server.faults = iter(["drop"] * 5)
        assert_array_equal(source.read(slice(100, 900)), VALUES[100:900])


@pytest.mark.parametrize("name", ["x.npy", "shards.zarr"])
def test_a_stalled_request_is_given_up(server, monkeypatch, name):
    monkeypatch.setattr(location, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(location, "PAUSES", (0,) * 9)
    source, failures = source_of(served(server, name)), []
    judge = location._is_temporary
    monkeypatch.setattr(location, "_is_temporary", lambda e: failures.append(e) or judge(e))
    server.faults, server.faulty = iter(["stall"]), ("GET",)
    assert_array_equal(source.read(slice(100, 900)), VALUES[100:900])
    assert any(isinstance(error, TimeoutError) for error in failures)


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "shards.zarr"])
def test_a_server_without_ranges_is_named_as_the_cause(server, name):
    server.faults = iter(["no ranges"] * 100)
    with pytest.raises(InputError, match="ignores requests for a range"):
        source_of(served(server, name)).read(slice(100, 900))


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
def test_a_remote_file_that_is_rewritten_is_refused(server, name):
    source = source_of(served(server, name))
    WRITERS[name](server.folder / name, VALUES[::-1].copy())
    os.utime(server.folder / name, (1, 1))
    with pytest.raises(InputError, match="has changed"):
        source.read(slice(0, 10))

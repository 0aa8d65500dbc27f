"""Blocks that memory cannot hold wait in scratch, and a distant store is read ahead."""

import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask import extend
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._core.settings import scratch_room
from mvca_dask._engine.cache import DiskCache
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import Session
from tests.engine.test_passes import CountingSource
from tests.estimators.simulated import csr_store, store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
X = np.random.default_rng(0).random((24_000, 20))


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        if "/c/" in self.path or self.path[-1].isdigit():
            self.server.before_chunk(self.path)
            self.server.sent[self.path] += os.fstat(source.fileno()).st_size
        super().copyfile(source, target)

    def log_message(self, *_):
        pass


@pytest.fixture
def scratch(tmp_path):
    # Set, since the tests' own folder may be in memory.
    folder = tmp_path / "scratch"
    settings = {"temporary-directory": str(folder), "mvca.memory": "2MB", "mvca.disk": "1GB"}
    with dask.config.set(settings):
        yield folder


@pytest.fixture
def server(tmp_path):
    store(tmp_path, X, (500, 20))
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.sent, server.before_chunk = Counter(), lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.downloads = lambda: max(
            n / (tmp_path / path[1:]).stat().st_size for path, n in server.sent.items()
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def held_in(folder, pid="self"):
    """Return the status of each file that a process has open in a folder."""
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link.stat() for link in links if os.path.realpath(link).startswith(str(folder))]


def weighted_sum(block):
    return block.rows.T @ np.arange(block.start, block.stop)


def sum_thrice(passes, expected=X):
    for _ in range(3):
        assert_allclose(passes.fold(weighted_sum), expected.T @ np.arange(expected.shape[0]))


def opened(server, name="X.zarr"):
    matrix = md.open_matrix(f"{server.url}/{name}")
    server.sent.clear()
    return matrix


def test_many_passes_make_one_download_by_default(server, scratch, tmp_path, scheduler):
    if not scratch_room(tmp_path, None, 0):
        pytest.skip("the tests' folder is in memory")
    with dask.config.set({"mvca.disk": None}), extend.open_passes(opened(server)) as passes:
        sum_thrice(passes)
    assert server.downloads() == 1


def test_sparse_rows_are_downloaded_once(server, scratch, tmp_path):
    rows = sp.csr_array(X * (X > 0.3))
    matrix = opened(server, Path(csr_store(tmp_path, rows)).name)
    with (
        dask.config.set({"mvca.memory": "5MB"}),
        extend.open_passes(matrix) as passes,
    ):
        passes.fold(weighted_sum)
        server.sent.clear()
        sum_thrice(passes, rows)
        assert held_in(scratch)
    assert not server.sent


@pytest.mark.parametrize("width", [5, 20])
def test_passes_over_columns_share_the_download(server, scratch, tmp_path, width):
    store(tmp_path, X, (2000, width), "wide.zarr")
    dataset = opened(server, "wide.zarr")._dataset
    with dask.config.set({"mvca.memory": "4MB"}), Session(dataset, Needs()) as session:
        for columns in (slice(0, 5), slice(5, 15), slice(15, 20), None, slice(3, 4)):
            found = session.run(Reduction(weighted_sum, columns=columns))
            assert_allclose(found, (X.T @ np.arange(len(X)))[columns or slice(None)])
    assert server.downloads() == 1


@pytest.mark.parametrize("limit", [0, 1_000_000])
def test_the_file_is_private_limited_and_removed(server, scratch, limit):
    with dask.config.set({"mvca.disk": limit}), extend.open_passes(opened(server)) as passes:
        sum_thrice(passes)
        files = held_in(scratch)
        assert 0.7 * limit <= sum(file.st_size for file in files) <= limit
        assert all(file.st_mode & 0o077 == file.st_nlink == 0 for file in files)
    assert server.downloads() == 3
    assert not held_in(scratch)
    assert DiskCache.total_bytes == 0


def test_a_full_disk_gets_its_room_back(server, scratch):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    with extend.open_passes(opened(server)) as passes:
        process.rlimit(psutil.RLIMIT_FSIZE, (1_000_000, before[1]))
        try:
            sum_thrice(passes)
        finally:
            process.rlimit(psutil.RLIMIT_FSIZE, before)
        assert not held_in(scratch)
    assert server.downloads() == 3


@pytest.mark.slow
def test_a_killed_fit_leaves_nothing(server, scratch):
    program = f"""
import dask, mvca_dask.extend
dask.config.set({{"temporary-directory": "{scratch}", "mvca.memory": "2MB", "mvca.disk": "1GB"}})
with mvca_dask.extend.open_passes("{server.url}/X.zarr") as passes:
    print(passes.fold(len), flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert int(child.stdout.readline()) == len(X)
        assert held_in(scratch, child.pid)[0].st_size > X.nbytes / 2
        child.kill()
    assert not list(scratch.iterdir())


def test_scratch_in_memory_is_used_only_on_request():
    if ("/dev/shm", "tmpfs") not in [mount[1:3] for mount in psutil.disk_partitions(all=True)]:
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert scratch_room(Path(folder), None, 0) == 0
        assert scratch_room(Path(folder), 1000, 0) == 1000


def test_the_workers_of_a_machine_share_its_disk(client, tmp_path):
    share = client.submit(scratch_room, tmp_path, 10**18, 0).result()
    assert 0 < share < 0.55 * scratch_room(tmp_path, 10**18, 0)


@pytest.mark.parametrize(
    ("columns", "seconds", "n_reads"), [(20, 0, 3), (8, 0, 1), (20, 1.1, 1)], ids=str
)
def test_a_local_store_is_copied_where_that_pays(scratch, monkeypatch, columns, seconds, n_reads):
    clock = threading.local()

    def tick():
        clock.now = getattr(clock, "now", 0) + seconds
        return clock.now

    monkeypatch.setattr("mvca_dask._engine.reading.perf_counter", tick)
    source = CountingSource(X, (500, 20))
    with Session(Dataset(source, columns=np.arange(columns)), Needs()) as session:
        sums = [session.run(Reduction(weighted_sum)) for _ in range(3)]
    assert_allclose(sums[0], X[:, :columns].T @ np.arange(len(X)))
    assert_array_equal(sums[2], sums[0])
    assert source.decoded.max() == n_reads


def test_requests_overlap_each_other_and_the_arithmetic(server, scratch, tmp_path):
    store(tmp_path, X, (3000, 20), "large.zarr")
    matrix, three_at_once = opened(server, "large.zarr"), threading.Barrier(3, timeout=20)
    fourth = threading.Event()

    def before_chunk(path):
        if (index := int(path.split("/")[-2])) < 3:
            three_at_once.wait()
        elif index == 3:
            fourth.set()

    server.before_chunk = before_chunk
    settings = {"mvca.memory": "12MB", "num_workers": 1}
    with dask.config.set(settings), extend.open_passes(matrix) as passes:
        assert passes.fold(lambda block: len(block) * fourth.wait(20)) == len(X)


@pytest.mark.parametrize("setting", ["lots", -1])
def test_a_malformed_size_is_refused(setting):
    with dask.config.set({"mvca.disk": setting}), pytest.raises(md.InputError, match="0 or a size"):
        md.PCA(2).fit(X)

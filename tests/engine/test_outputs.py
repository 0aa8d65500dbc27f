from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._engine import mapping
from mvca_dask._engine.executors import Threads
from mvca_dask._engine.progress import Progress
from tests.faults.harness import wait_until


@pytest.fixture
def few_keys(monkeypatch):
    monkeypatch.setattr(mapping, "KEYS_PER_THREAD", 2)


@pytest.mark.parametrize(("centred", "sizes"), [(False, 10 * [4]), (True, [40])])
def test_outputs_go_a_few_at_a_time_unless_they_share_work(centred, sizes, few_keys, monkeypatch):
    computed, seen, finished = Counter(), [], []

    def noting(block):
        computed[block[0]] += 1
        return block

    def run(self, graph, keys, *others, real=Threads.run):
        seen.append(len(keys))
        return real(self, graph, keys, *others)

    monkeypatch.setattr(Threads, "run", run)
    array = da.arange(40.0, chunks=1).map_blocks(noting, meta=np.empty(0))
    array = array - array.mean() if centred else array
    with dask.config.set(num_workers=2):
        mapping.write_chunks([(array, lambda index, _: finished.append(index))], "PCA", 40)
    assert (seen, sorted(finished)) == (sizes, [(index,) for index in range(40)])
    assert computed == dict.fromkeys(range(40), 1)


def test_a_result_written_in_many_rounds_is_whole(tmp_path, scheduler, few_keys):
    X = np.random.default_rng(0).random((400_000, 3))
    model = md.FuzzyCMeans(4, m=1.5, random_state=0).fit(X[:1000])
    model.save(tmp_path / "out.zarr", da.from_array(X, (9_000, 3)))
    saved = xr.open_zarr(tmp_path / "out.zarr")
    assert saved.memberships.data.npartitions > 4 * mapping.KEYS_PER_THREAD
    assert_allclose(saved.memberships, model.transform(X), rtol=1e-9)
    assert_array_equal(saved.labels, model.predict(X))


def test_the_chunks_of_a_write_add_up_to_its_rows(scheduler, monkeypatch):
    shares = []
    monkeypatch.setattr(Progress, "start", lambda *_: shares.append)
    mapping.write_chunks([(da.ones(1000, chunks=150), lambda *_: None)], "PCA", 1000)
    wait_until(lambda: len(shares) == 7)
    assert sum(shares) == 1000


def test_a_stream_computes_each_chunk_once_whatever_is_taken():
    computed = Counter()

    def noting(block):
        computed[block[0]] += 1
        return block

    lazy = da.arange(50, chunks=7).map_blocks(noting, meta=np.empty(0, int))
    stream = mapping.RowStream({"lazy": lazy, "twice": 2 * lazy, "held": np.arange(50)})
    pieces = [stream.take(count) for count in (0, 3, 4, 20, 1, 22)]
    for name, factor in {"lazy": 1, "twice": 2, "held": 1}.items():
        assert_array_equal(np.concatenate([p[name] for p in pieces]), factor * np.arange(50))
    assert computed == dict.fromkeys(range(0, 50, 7), 1)

from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._engine import outputs as waves
from mvca_dask._engine.executors import Threads


@pytest.fixture
def small_waves(monkeypatch):
    monkeypatch.setattr(waves, "KEYS_PER_THREAD", 2)


@pytest.mark.parametrize(("centred", "sizes"), [(False, 10 * [4]), (True, [40])])
def test_outputs_go_in_waves_unless_they_share_work(centred, sizes, small_waves, monkeypatch):
    computed, seen, finished = Counter(), [], []

    def noting(block):
        computed[block[0]] += 1
        return block

    def get(self, graph, keys, finished, real=Threads.get):
        seen.append(len(keys))
        return real(self, graph, keys, finished)

    monkeypatch.setattr(Threads, "get", get)
    array = da.arange(40.0, chunks=1).map_blocks(noting, meta=np.empty(0))
    array = array - array.mean() if centred else array
    with dask.config.set(num_workers=2):
        waves.run_in_waves(dict(array.dask), array.__dask_keys__(), lambda: finished.append(1))
    assert (seen, len(finished)) == (sizes, 40)
    assert computed == dict.fromkeys(range(40), 1)


def test_a_result_written_in_many_waves_is_whole(tmp_path, scheduler, small_waves):
    X = np.random.default_rng(0).random((400_000, 3))
    model = md.FuzzyCMeans(4, m=1.5, random_state=0).fit(X[:1000])
    model.save(tmp_path / "out.zarr", da.from_array(X, (9_000, 3)))
    saved = xr.open_zarr(tmp_path / "out.zarr")
    assert saved.memberships.data.npartitions > 4 * waves.KEYS_PER_THREAD
    assert_allclose(saved.memberships, model.transform(X), rtol=1e-9)
    assert_array_equal(saved.labels, model.predict(X))

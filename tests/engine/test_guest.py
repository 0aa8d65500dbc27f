"""Fits among other work, in Dask and in the process."""

import copy
from concurrent.futures import ThreadPoolExecutor

import dask
import fsspec.config
import joblib
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info, threadpool_limits

import mvca_dask as md
from mvca_dask._core.process import reserve_for_fit
from tests.estimators.simulated import graded, store

X = graded(2000, 8)
VARIANCES = np.linalg.eigvalsh(np.cov(X.T))[::-1][:2]


@pytest.fixture
def path(tmp_path):
    return store(tmp_path, X, (300, 8))


def test_a_fit_in_a_task_on_every_worker_thread_finishes(path, client):
    def variances(source):
        model = md.PCA(2).fit(source)
        return np.asarray(model.transform(source)).var(axis=0, ddof=1)

    for source in (path, X):
        futures = [client.submit(variances, source, pure=False) for _ in range(4)]
        assert_allclose([future.result(60) for future in futures], [VARIANCES] * 4)


def test_a_search_runs_on_joblibs_dask_backend(client):
    search = GridSearchCV(md.KMeans(random_state=0), {"n_clusters": [2, 3]}, cv=2, n_jobs=2)
    with joblib.parallel_config("dask"):
        assert search.fit(X).best_params_ == {"n_clusters": 3}


def test_a_fit_in_a_task_on_every_thread_finishes(path):
    fits = [dask.delayed(md.PCA(2).fit)(path) for _ in range(8)]
    for model in dask.compute(*fits, scheduler="threads"):
        assert_allclose(model.explained_variance_, VARIANCES)


def test_an_adaptive_cluster_starts_a_worker(path):
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp", **places) as cluster,
        Client(cluster),
    ):
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1000)
        assert_allclose(md.PCA(2).fit(path).explained_variance_, VARIANCES)


def test_the_settings_of_other_libraries_stay_as_they_were(path):
    def settings():
        threads = {lib["filepath"]: lib["num_threads"] for lib in threadpool_info()}
        return threads, copy.deepcopy((fsspec.config.conf, zarr.config.config, dask.config.config))

    def use(_):
        return md.PCA(2).fit(path).transform(path).compute()

    use(None)
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        before = settings()
        list(pool.map(use, range(8)))
        assert settings() == before


def test_fits_that_exceed_the_budget_together_take_turns():
    order = []

    def second():
        with reserve_for_fit(60, 100):
            order.append("second")

    with ThreadPoolExecutor(2) as pool:
        with reserve_for_fit(60, 100):
            waiting = pool.submit(second)
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
            order.append("first")
        waiting.result(60)
    assert order == ["first", "second"]


def test_a_scheduler_that_is_not_honoured_says_so(path):
    with dask.config.set(scheduler="processes"), pytest.warns(md.FitWarning, match="not honoured"):
        assert_allclose(md.PCA(2).fit(path).explained_variance_, VARIANCES)

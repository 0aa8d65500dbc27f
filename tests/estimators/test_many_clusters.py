"""Grown starts and rounded products, on simulated rows: the answers stay exact."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.preprocessing import normalize

import mvca_dask as md
from mvca_dask._methods.cluster.kmeans import KMeansMethod
from tests.estimators.simulated import blobs, counts, store
from tests.estimators.test_allocations import MB, peak


@pytest.fixture(scope="module")
def rows():
    return blobs(6000, 64, 300, spread=6)[0].astype(np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("sparse", [False, True])
def test_labels_and_inertia_are_exact_and_no_worse_than_scikit_learns(rows, metric, sparse):
    X = counts(3000, 200)[4:] if sparse else rows
    model = md.KMeans(100, metric=metric, random_state=0).fit(sp.csr_array(X) if sparse else X)
    X = normalize(X) if metric == "cosine" else X
    distances = cdist(X, model.cluster_centers_, "sqeuclidean")
    assert_allclose(distances[np.arange(len(X)), model.labels_], distances.min(axis=1), 1e-6)
    assert_allclose(model.inertia_, distances.min(axis=1).sum(), rtol=1e-6)
    assert len(np.unique(model.labels_)) == 100
    centres = cluster.KMeans(100, random_state=0).fit(X).cluster_centers_
    centres = normalize(centres) if metric == "cosine" else centres
    assert model.inertia_ <= cdist(X, centres, "sqeuclidean").min(axis=1).sum()


def test_a_given_start_takes_the_textbooks_steps(rows):
    steps = {"init": rows[:500], "tol": 0, "max_iter": 3}
    peer = cluster.KMeans(500, n_init=1, **steps).fit(rows.astype(float))
    model = md.KMeans(500, **steps).fit(rows)
    assert_allclose(model.cluster_centers_, peer.cluster_centers_, atol=1e-9)
    assert_array_equal(model.labels_, peer.labels_)


def test_a_seed_gives_one_answer_under_any_chunks_and_workers(rows, tmp_path, scheduler):
    options = {"sample_size": 2000, "random_state": 0}
    stored = md.KMeans(100, **options).fit(store(tmp_path, rows, (700, 64)))
    with dask.config.set(scheduler="sync"):
        alone = md.KMeans(100, **options).fit(rows)
    assert_allclose(stored.cluster_centers_, alone.cluster_centers_, atol=1e-9)


@pytest.mark.slow
def test_the_centres_may_take_a_fifth_of_the_budget(tmp_path):
    X = np.random.default_rng(0).standard_normal((40_000, 384), np.float32)
    with dask.config.set({"mvca.memory": "80MB"}):
        model = md.KMeans(4096, max_passes=3, random_state=0)
        assert peak(model, store(tmp_path, X, (1000, 384))) < 80 * MB


def test_a_large_fuzziness_leaves_its_seeds():
    X = blobs(150, 2, 3)[0]
    model = md.FuzzyCMeans(3, m=20, random_state=0).fit(X)
    centres = np.array([X[blobs(150, 2, 3)[1] == label].mean(axis=0) for label in range(3)])
    for _ in range(300):
        distances = cdist(X, centres, "sqeuclidean")
        shares = distances ** (-1 / 19)
        weights = (shares / shares.sum(axis=1, keepdims=True)) ** 20
        centres = weights.T @ X / weights.sum(axis=0)[:, None]
    assert_allclose(model.objective_, (weights * distances).sum(), rtol=0.01)


def test_wide_centres_are_summed_once_for_each_thread_and_pass(monkeypatch):
    X = sp.random_array((20_000, 100_000), density=1e-4, format="csr", rng=0)
    made, new = [], KMeansMethod.accumulator
    monkeypatch.setattr(KMeansMethod, "accumulator", lambda *given: made.append(1) or new(*given))
    with dask.config.set({"mvca.memory": "100MB", "num_workers": 2}):
        md.KMeans(16, init=X[:16].toarray(), tol=0, max_iter=1).fit(X)
    assert len(made) == 2 * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
def test_centres_near_a_few_axes_give_exact_labels(noise, dtype):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 6)) @ rng.standard_normal((6, 200)) + 50
    X = (X + noise * rng.standard_normal(X.shape) * rng.exponential(3, (3000, 1))).astype(dtype)
    model = md.KMeans(300, init=X[:300], tol=0, max_iter=3).fit(X)
    distances = cdist(X, model.cluster_centers_, "sqeuclidean")
    assert_array_equal(model.labels_, distances.argmin(axis=1))
    assert_array_equal(model.predict(X), model.labels_)
    assert_allclose(model.inertia_, distances.min(axis=1).sum(), rtol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_on_disk_gives_one_answer_on_any_workers(weighted, tmp_path, scheduler):
    X = blobs(30_000, 64, 40)[0]
    weights = 1.0 + np.arange(len(X)) % 5 if weighted else None
    model = md.KMeans(40, sample_size=20_000, random_state=0)
    with dask.config.set({"mvca.memory": "16MB"}):
        stored = model.fit(store(tmp_path, X, (700, 64)), sample_weight=weights).cluster_centers_
        with dask.config.set(scheduler="sync"):
            assert_allclose(model.fit(X, sample_weight=weights).cluster_centers_, stored, atol=1e-9)

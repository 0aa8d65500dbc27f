"""Default clusters on simulated rows that a sample, a start or m=2 would get wrong."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.base import clone
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import adjusted_rand_score

import mvca_dask as md
from mvca_dask._core.passes import Reduction, once
from mvca_dask._solvers import spilled
from tests.estimators.simulated import blobs, store
from tests.storage.saved_progress import fit_until_saved

slow = pytest.mark.slow


def with_far_groups(n_rows, n_groups, size, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 8)) + 10 * rng.standard_normal((5, 8))[np.arange(n_rows) % 5]
    rare = rng.choice(n_rows, (n_groups, size), replace=False)
    X[rare] += 300 * rng.standard_normal((n_groups, 1, 8)) - X[rare].round()
    return X


def inertia(X, centres, weights=None):
    return np.average(cdist(X, centres, "sqeuclidean").min(axis=1), weights=weights)


@pytest.mark.parametrize(
    ("n_rows", "n_groups", "size", "k", "weighted", "memory"),
    [
        pytest.param(300_000, 25, 4, 30, False, "2GB", marks=slow),
        pytest.param(300_000, 25, 4, 30, True, "16MB", marks=slow),
        pytest.param(150_000, 290, 2, 300, False, "64MB", marks=slow),
        pytest.param(100_000, 60, 1, 70, True, "2GB", marks=slow),
        (20_000, 45, 3, 50, False, "2GB"),
        (60_000, 10, 3, 15, True, "12MB"),
    ],
)
def test_rare_groups_get_their_centres(n_rows, n_groups, size, k, weighted, memory):
    X = with_far_groups(n_rows, n_groups, size, seed=k)
    weights = np.random.default_rng(0).lognormal(0, 2, n_rows) if weighted else None
    with dask.config.set({"mvca.memory": memory}):
        model = md.KMeans(k, random_state=0).fit(X, sample_weight=weights)
    peer = cluster.KMeans(k, random_state=0).fit(X, sample_weight=weights)
    ours, theirs = (inertia(X, one.cluster_centers_, weights) for one in (model, peer))
    assert ours <= 1.01 * theirs
    assert model.converged_


def test_sparse_rare_groups_get_their_centres():
    X = np.abs(with_far_groups(50_000, 10, 2, seed=0))
    model = md.KMeans(15, sample_size=2000, random_state=0).fit(sp.csr_array(X))
    assert model.inertia_ <= 1.01 * cluster.KMeans(15, random_state=0).fit(X).inertia_


@pytest.mark.parametrize("weights", [None, "uneven"])
def test_a_sample_has_the_rows_that_were_asked_for(weights, monkeypatch):
    X, sizes, subsample = blobs(50_000, 16, 4)[0], [], spilled.SpilledSample.subsample

    def noted(self, *arguments):
        sizes.append(self.solve(once(Reduction(len))))
        return subsample(self, *arguments)

    monkeypatch.setattr(spilled.SpilledSample, "subsample", noted)
    weights = weights and 1.0 + np.arange(len(X)) % 3
    with dask.config.set({"mvca.memory": "12MB"}):
        md.KMeans(4, sample_size=40_000, random_state=0).fit(X, sample_weight=weights)
    assert set(sizes) == {40_000}


@pytest.mark.parametrize("given_start", [False, True])
@pytest.mark.parametrize(("n_columns", "deviation"), [(20, 6), (200, 12)])
def test_the_default_fuzziness_keeps_the_centres_apart(n_columns, deviation, given_start):
    X, labels = make_blobs(2000, n_columns, centers=5, cluster_std=deviation, random_state=0)
    start = X[np.unique(labels, return_index=True)[1]] if given_start else "k-means++"
    model = md.FuzzyCMeans(5, init=start, random_state=0).fit(X)
    assert model.m_ < 2
    assert adjusted_rand_score(labels, model.labels_) > 0.97


def test_the_default_fuzziness_is_two_where_that_works():
    X = load_iris().data
    default, given = (md.FuzzyCMeans(3, random_state=0, **m).fit(X) for m in ({}, {"m": 2}))
    assert default.m_ == 2
    assert_allclose(default.cluster_centers_, given.cluster_centers_)


def test_a_checkpoint_from_when_the_default_was_two_resumes(tmp_path):
    X = make_blobs(500, 20, centers=5, cluster_std=3, random_state=0)[0]
    steps = {"tol": 0, "max_iter": 8, "random_state": 0}
    whole = md.FuzzyCMeans(5, m=2.0, **steps).fit(X)
    fit_until_saved(clone(whole), X, tmp_path / "state", 3)
    resumed = md.FuzzyCMeans(5, checkpoint=tmp_path / "state", **steps).fit(X)
    assert resumed.m_ == 2
    assert_allclose(resumed.cluster_centers_, whole.cluster_centers_)


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_rows", "value"), [(2000, 1e20), (50_000, 1e20), (2000, -9.99e8)])
def test_a_few_huge_rows_leave_the_other_clusters_alone(kind, dtype, n_rows, value):
    X, labels = make_blobs(n_rows, 6, centers=4, random_state=0)
    X[[5, 700, 1999]], labels[[5, 700, 1999]] = value, 4
    found = kind(5, random_state=0).fit(X.astype(dtype)).labels_
    assert adjusted_rand_score(labels, found) > 0.99
    assert_array_equal(np.flatnonzero(found == found[5]), [5, 700, 1999])


@pytest.mark.parametrize(
    "model", [md.KMeans(6), md.KMeans(6, metric="cosine"), md.FuzzyCMeans(6, m=1.5)], ids=repr
)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.filterwarnings("ignore:.*coincide")
def test_one_blob_a_call_comes_near_a_refit(model, sparse):
    X, labels = make_blobs(6000, 5, centers=6, random_state=1)
    X = sp.csr_array(X) if sparse else X
    model = clone(model).set_params(random_state=0)
    for label in range(6):
        model.partial_fit(X[labels == label])
    assert -model.score(X) <= -1.1 * clone(model).fit(X).score(X)
    if isinstance(model, md.KMeans):
        assert -model.score(X) <= model.inertia_ * (1 + 1e-9) <= -1.1 * model.score(X)


def test_rare_rows_in_a_later_call_get_a_centre_and_the_others_keep_their_numbers(tmp_path):
    X, labels = make_blobs(100_000, 5, centers=4, random_state=1)
    model = md.KMeans(5, random_state=0).fit(X[:50_000])
    before, X[-3:] = model.predict(X[:50_000]), 1000
    model.partial_fit(store(tmp_path, X[50_000:], (5000, 5)))
    assert adjusted_rand_score(labels[:-3], model.predict(X[:-3])) > 0.99
    assert_allclose(model.cluster_centers_.max(axis=0), 1000)
    assert np.mean(model.predict(X[:50_000]) == before) > 0.8


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
def test_one_source_a_call_comes_near_a_refit(loss):
    rng = np.random.default_rng(0)
    sources = rng.gamma(0.3, size=(4, 40)) + 0.01
    parts = [rng.poisson(20 * np.outer(rng.uniform(1, 2, 400), one)) * 1.0 for one in sources]
    model, X = md.NMF(4, beta_loss=loss, random_state=0), np.vstack(parts)
    for part in parts:
        model.partial_fit(part)
    assert -model.score(X) <= model.reconstruction_err_ * (1 + 1e-9)
    assert -model.score(X) <= -1.1 * clone(model).fit(X).score(X)

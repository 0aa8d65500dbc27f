"""Simulated sparse matrices with rare columns, a large offset, or a few heavy rows."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import decomposition

import mvca_dask as md
from mvca_dask._methods.nmf import alternating
from tests.estimators import oracles
from tests.estimators.simulated import counts
from tests.estimators.test_allocations import MB, peak

KL = {"beta_loss": "kullback-leibler"}


def with_rare_columns(n_rows=60_000, n_rare=3000):
    rng = np.random.default_rng(0)
    common = rng.poisson(8 * rng.dirichlet([0.3] * 3, n_rows) @ rng.dirichlet([0.5] * 30, 3))
    places = rng.choice(n_rows, n_rare, replace=False), np.arange(n_rare)
    rare = sp.csr_array((np.ones(n_rare), places), (n_rows, n_rare))
    return sp.hstack([sp.csr_array(common), rare], format="csr", dtype=float)


def with_offset(n_rows, n_columns):
    rng = np.random.default_rng(0)
    X = sp.random_array((n_rows, n_columns), density=0.1, rng=rng).toarray() * 5
    X[:, 3] = 1.7e9 + rng.uniform(0, 4, n_rows)
    return X


@pytest.mark.parametrize(
    ("memory", "options"), [("2GB", {}), ("32MB", {}), ("32MB", {"max_passes": 2})]
)
def test_every_count_has_a_positive_fit(memory, options):
    X = with_rare_columns()
    with dask.config.set({"mvca.memory": memory}):
        model = md.NMF(3, **KL, **options, random_state=0)
        W, H = model.fit_transform(X), model.components_
    rows, columns = X.nonzero()
    fitted = np.vecdot(W[rows], H.T[columns])
    assert fitted.min() > 0
    divergence = X.data @ np.log(X.data / fitted) - X.sum() + W.sum(axis=0) @ H.sum(axis=1)
    assert_allclose(model.reconstruction_err_**2 / 2, divergence)
    if not options:
        assert model.converged_
        assert_allclose(W.sum(axis=0) @ H, X.sum(axis=0), rtol=0.05)


@pytest.mark.parametrize("solver", ["auto", "mu"])
def test_an_infinite_divergence_is_never_convergence(solver):
    X, H = counts(80, 12), np.random.default_rng(0).random((2, 12))
    H[:, 0] = 0
    model = md.NMF(2, solver=solver, init="custom", fixed_components=[0, 1], **KL)
    with pytest.warns(md.FitWarning, match="infinite"):
        model.fit(X, H=H)
    assert not model.converged_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("loss", [{}, KL])
def test_rows_at_hand_reach_scikit_learns_objective_and_honour_weights(loss, monkeypatch):
    monkeypatch.setattr(alternating, "MANY_ENTRIES", 0)
    X, repeats, doubled = counts(600, 60), np.arange(600) % 3, 1 + np.arange(60) % 2
    spelt_out = sp.csr_array(X.repeat(repeats, axis=0).repeat(doubled, axis=1))
    solver = "mu" if loss else "cd"
    peer = decomposition.NMF(4, solver=solver, tol=1e-7, max_iter=400, **loss).fit(spelt_out)
    model = md.NMF(4, **loss, random_state=0)
    model.fit(sp.csr_array(X), sample_weight=repeats, feature_weight=doubled)
    assert model.converged_
    assert_allclose(model.reconstruction_err_, peer.reconstruction_err_, rtol=1e-3)
    assert (np.diff(model.history_) <= 1e-5 * model.history_[0]).all()


def test_rows_of_the_divergence_meet_their_kkt_conditions():
    rng = np.random.default_rng(0)
    H = rng.gamma(0.3, size=(12, 400)) + rng.gamma(1, size=400)
    X = rng.poisson(rng.gamma(0.3, size=(200, 12)) @ H * 10.0 ** rng.uniform(-4, 1, (200, 1)))
    model = md.NMF(12, init="custom", fixed_components=range(12), **KL)
    W = model.fit_transform(sp.csr_array(X), H=H)
    slopes = 1 - np.divide(X, W @ H, where=X > 0, out=np.zeros(X.shape)) @ H.T / H.sum(axis=1)
    assert slopes.min() > -1e-7
    assert np.abs(slopes[W > 0]).max() < 1e-7


@pytest.mark.parametrize("solver", ["auto", "tall", "wide", "krylov"])
@pytest.mark.parametrize("shape", [(500, 20), (200, 1000)])
def test_an_offset_spares_the_axes(solver, shape):
    X = with_offset(*shape)
    pca = md.PCA(3, solver=solver, random_state=0).fit(sp.csr_array(X))
    axes, variances = oracles.pca(X, 3)
    assert_allclose(pca.explained_variance_, variances[:3], rtol=1e-6)
    assert_allclose(pca.transform(sp.csr_array(X)), (X - X.mean(axis=0)) @ axes.T, atol=1e-4)
    mvca = md.MVCA(1, solver=solver, random_state=0).fit(sp.csr_array(X))
    assert_allclose(mvca.mean_vector_values_, oracles.mvca(X, 1)[1])


@pytest.mark.filterwarnings("ignore:.*coincide")
@pytest.mark.parametrize(("k", "shape"), [(3, (1500, 20)), (40, (300, 200))])
def test_an_offset_spares_the_clusters(k, shape):
    X = with_offset(*shape)
    near = X - 1.7e9 * (np.arange(shape[1]) == 3)
    model = md.KMeans(k, random_state=0).fit(sp.csr_array(X))
    assert_allclose(model.inertia_, oracles.inertia(X, model.cluster_centers_), rtol=1e-6)
    assert model.inertia_ < 1.03 * md.KMeans(k, random_state=0).fit(near).inertia_
    steps = {"m": 1.2, "tol": 0, "max_iter": 3}
    fuzzy = md.FuzzyCMeans(3, init=X[:3], **steps).fit(sp.csr_array(X))
    plain = md.FuzzyCMeans(3, init=near[:3], **steps).fit(near)
    assert_allclose(fuzzy.objective_, plain.objective_, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
def test_an_offset_spares_the_error_of_a_factorisation():
    X = with_offset(500, 100)
    model = md.NMF(2, max_iter=20, random_state=0)
    W = model.fit_transform(sp.csr_array(X))
    assert_allclose(model.reconstruction_err_, np.linalg.norm(X - W @ model.components_), 1e-4)
    assert model.reconstruction_err_ <= np.linalg.norm(X - X.mean(axis=0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        md.KMeans(4, max_iter=3),
        md.KMeans(4, metric="cosine", max_iter=3),
        md.FuzzyCMeans(4, m=1.1, max_iter=3),
        md.NMF(3, max_iter=3),
        md.NMF(3, max_iter=3, **KL),
        md.PCA(3, max_iter=3),
        md.MVCA(3, max_iter=3),
    ],
    ids=repr,
)
def test_a_few_full_rows_stay_within_the_budget(estimator):
    rng = np.random.default_rng(0)
    light = sp.random_array((200_000, 50_000), density=1e-4, rng=rng, dtype="f4", format="csr")
    heavy = sp.csr_array(rng.random((400, 50_000), "f4"))
    X = sp.vstack([light[:100_000], heavy, light[100_000:]], format="csr")
    with dask.config.set({"mvca.memory": "64MB"}):
        assert peak(estimator, X, X[:30_000]) < 64 * MB


def test_a_trail_that_outgrows_the_budget_names_max_iter():
    with dask.config.set({"mvca.memory": "32MB"}), pytest.raises(md.BudgetError, match="max_iter"):
        md.NMF(20, solver="mu", max_iter=5000).fit(sp.eye_array(500_000, 100, format="csr"))

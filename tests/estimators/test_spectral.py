"""MVCA and PCA against a dense float64 SVD, with every solver."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.decomposition
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

import mvca_dask as md
from tests.estimators import oracles
from tests.estimators.simulated import graded, store

solvers = pytest.mark.parametrize("solver", ["tall", "wide", "krylov"])
shapes = pytest.mark.parametrize("shape", [(400, 60), (50, 300)])


@solvers
@shapes
def test_mvca_is_the_svds(solver, shape):
    X = graded(*shape)
    model = md.MVCA(5, solver=solver, random_state=0).fit(X)
    axes, values, eigenvalues, ranks = oracles.mvca(X, 5)
    assert_array_equal(model.eigenvalue_ranks_, ranks)
    assert_allclose(model.components_, axes, atol=1e-7)
    assert_allclose(model.mean_vector_values_, values, rtol=1e-7)
    assert_allclose(model.eigenvalues_, eigenvalues, rtol=1e-10)
    assert_allclose(model.mean_vector_ratio_, values / np.square(X.mean(axis=0)).sum(), rtol=1e-7)
    assert_allclose(model.transform(X), X @ axes.T, atol=1e-6)
    assert_allclose(model.spectrum_[ranks - 1], np.column_stack([eigenvalues, values]), rtol=1e-7)
    assert model.score(X) == pytest.approx(model.mean_vector_ratio_.sum())
    assert (model.solver_, model.n_proved_) == (solver, 5)
    assert model.residuals_.max() < 1e-8


@solvers
@shapes
@pytest.mark.parametrize("center", [True, False])
def test_pca_is_the_svds(solver, shape, center):
    X = graded(*shape)
    model = md.PCA(5, center=center, solver=solver, random_state=0).fit(X)
    axes, eigenvalues = oracles.pca(X, 5, center)
    assert_allclose(model.components_, axes, atol=1e-7)
    assert_allclose(model.explained_variance_, eigenvalues[:5], rtol=1e-10)
    assert model.truncation_error_ == pytest.approx(eigenvalues[5:].sum(), rel=1e-10)
    lost = np.square(X - model.inverse_transform(model.transform(X))).sum()
    assert lost / (len(X) - center) == pytest.approx(model.truncation_error_)


@solvers
@pytest.mark.parametrize("whiten", [False, True])
def test_scaled_pca_is_scikit_learns(solver, whiten):
    X = graded(300, 20) * np.geomspace(1e-3, 1e3, 20)
    X[:, 4] = 0.1
    scaled = StandardScaler().fit_transform(X)
    ours = md.PCA(4, scale=True, whiten=whiten, solver=solver, random_state=0).fit(X)
    theirs = sklearn.decomposition.PCA(4, whiten=whiten, svd_solver="full").fit(scaled)
    for name in ("components_", "explained_variance_ratio_", "singular_values_", "noise_variance_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-7)
    assert_allclose(ours.transform(X), theirs.transform(scaled), atol=1e-6)


def test_pca_likelihood_is_scikit_learns():
    X = graded(300, 20)
    theirs = sklearn.decomposition.PCA(4).fit(X)
    assert_allclose(md.PCA(4).fit(X).score_samples(X), theirs.score_samples(X))
    assert md.PCA(4).fit(X).score(X) == pytest.approx(theirs.score(X))


@solvers
def test_a_share_takes_the_fewest_axes_that_hold_it(solver):
    X = graded(300, 80)
    values, eigenvalues = oracles.mvca(X, 80)[1], oracles.pca(X, 1)[1]
    for kind, merits in ((md.MVCA, values), (md.PCA, eigenvalues)):
        wanted = np.argmax(np.cumsum(merits) >= 0.8 * merits.sum()) + 1
        assert kind(0.8, solver=solver, random_state=0).fit(X).n_components_ == wanted


def mean_far_down():
    """The mean lies along the 90th of 300 axes."""
    rng = np.random.default_rng(0)
    scores = np.linalg.qr(np.column_stack([np.ones(600), rng.standard_normal((600, 300))]))[0]
    spreads = np.sqrt(600) * 0.97 ** np.arange(300)
    columns = scores[:, 1:] * spreads
    columns[:, 89] = spreads[89] * (0.6 * scores[:, 90] + 0.8 * np.abs(scores[:, 0]))
    basis = np.linalg.qr(rng.standard_normal((300, 300)))[0]
    return columns @ basis, basis[89]


@solvers
def test_a_mean_far_down_the_spectrum_is_found(solver):
    X, axis = mean_far_down()
    model = md.MVCA(1, solver=solver, random_state=0).fit(X)
    assert_array_equal(model.eigenvalue_ranks_, [90])
    assert_allclose(model.components_[0], axis, atol=1e-6)


def test_a_limit_says_how_many_axes_are_proved():
    X = np.random.default_rng(0).poisson(1.0, (900, 700))
    with pytest.warns(md.FitWarning, match="Only 1 of the 4 axes are proved"):
        model = md.MVCA(4, solver="krylov", max_iter=6, random_state=0).fit(X)
    assert (model.n_proved_, model.n_passes_) == (1, 7)
    assert_allclose(model.components_[0], oracles.mvca(X, 1)[0][0], atol=1e-8)


@solvers
def test_in_a_tie_one_axis_follows_the_mean(solver):
    # XᵀX is the identity, so any basis is an eigenbasis.
    X = np.linalg.qr(np.random.default_rng(0).random((40, 6)))[0] @ np.eye(6)[::-1]
    model = md.MVCA(2, solver=solver, random_state=0).fit(X)
    mean = X.mean(axis=0)
    assert_allclose(model.components_[0], mean / np.linalg.norm(mean), atol=1e-9)
    assert_allclose(model.mean_vector_ratio_, [1, 0], atol=1e-12)


@solvers
def test_a_zero_mean_warns_and_falls_back_on_the_eigenvalues(solver):
    X = graded(100, 10)
    with pytest.warns(md.FitWarning, match="mean of the rows is zero"):
        model = md.MVCA(3, solver=solver, random_state=0).fit(X - X.mean(axis=0))
    assert_array_equal(model.eigenvalue_ranks_, [1, 2, 3])


@solvers
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e5), ("float64", 1e9)])
def test_a_large_offset_spares_the_small_eigenvalues(solver, dtype, offset):
    X = (np.random.default_rng(0).standard_normal((900, 4)) * [3, 2, 1, 0.5] + offset).astype(dtype)
    lazy = da.from_array(X, (300, 4))
    variances = md.PCA(solver=solver).fit(lazy).explained_variance_
    assert_allclose(variances, oracles.pca(X, 4)[1], rtol=1e-5)
    eigenvalues = md.MVCA(4, solver=solver).fit(lazy).spectrum_[:, 0]
    assert_allclose(eigenvalues, oracles.pca(X, 4, center=False)[1], rtol=1e-5)


@pytest.mark.parametrize("decay", [0.99, 0.9])
def test_large_float32_input_keeps_its_small_eigenvalues(decay):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((256, 256)))[0]
    X = (rng.standard_normal((40_000, 256)) * decay ** np.arange(256) @ basis + 1).astype("f4")
    exact = np.linalg.eigvalsh(np.cov(X.astype(float).T))[::-1]
    assert_allclose(md.PCA(80).fit(X).explained_variance_, exact[:80], rtol=1e-5)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_a_flat_spectrum_is_exact_by_default(solver):
    X = np.random.default_rng(0).standard_normal((5000, 30))
    model = md.PCA(2, solver=solver).fit(X)
    assert_allclose(model.components_, oracles.pca(X, 2)[0], atol=1e-6)


@pytest.mark.parametrize("kind", [md.MVCA, md.PCA])
def test_tall_input_takes_one_pass(kind, tmp_path, scheduler):
    X = graded(3000, 20)
    model = kind(3).fit(store(tmp_path, X, (300, 7)))
    assert (model.solver_, model.n_passes_) == ("tall", 1)
    assert_allclose(model.components_, kind(3).fit(X).components_, atol=1e-10)


@pytest.mark.slow
def test_very_wide_input_forms_no_matrix_of_columns(tmp_path):
    X = graded(200, 50_000).astype("float32")
    with dask.config.set({"mvca.memory": "100MB"}):
        model = md.PCA(5).fit(store(tmp_path, X, (10, 50_000)))
    assert model.solver_ == "wide"
    assert_allclose(model.components_, oracles.pca(X, 5)[0], atol=1e-9)


def test_a_small_budget_calls_for_krylov():
    X = graded(900, 800)
    with dask.config.set({"mvca.memory": "24MB"}):
        model = md.PCA(3, random_state=0).fit(X)
        with pytest.raises(md.BudgetError, match="800×800"):
            md.PCA(3, solver="tall").fit(X)
    assert model.solver_ == "krylov"
    assert_allclose(model.components_, oracles.pca(X, 3)[0], atol=1e-7)


@pytest.mark.slow
def test_a_very_wide_sparse_matrix_is_proved_in_a_small_budget():
    """Simulated word counts. A basis over the columns fills this budget with 3 axes proved."""
    rng, shape = np.random.default_rng(0), (5000, 200_000)
    topics, rows = rng.integers(60, size=shape[0]), np.repeat(np.arange(shape[0]), 30)
    words = rng.zipf(1.3, len(rows)) + (rng.random(len(rows)) < 0.5) * 50 * topics[rows] ** 2
    X = sp.csr_array((np.ones(len(rows)), (rows, words % shape[1])), shape)
    with dask.config.set({"mvca.memory": "200MB"}):
        model = md.MVCA(10, random_state=0).fit(X)
    assert (model.solver_, model.n_proved_) == ("krylov", 10)
    images = (X @ model.components_.T).T @ X / shape[0]
    assert_allclose(images, model.eigenvalues_[:, None] * model.components_, atol=1e-6)


@pytest.mark.parametrize("k", [2, 6])
def test_covariance_and_precision_are_scikit_learns(k):
    X = np.random.default_rng(0).normal(size=(80, 6)) * np.arange(1, 7)
    ours, theirs = md.PCA(k).fit(X), sklearn.decomposition.PCA(k).fit(X)
    assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-10)
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-10)
    assert_allclose(md.PCA(6, scale=True).fit(X).get_covariance(), np.cov(X.T), atol=1e-10)

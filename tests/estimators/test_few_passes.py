"""MVCA and PCA of large stores, which start from a sample and multiply in float32.

The stores are simulated and small. They are made to count as large.
"""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._core.passes import drive
from mvca_dask._methods.spectral import choice, exact
from mvca_dask._solvers.sampling import sample_by_length
from tests.estimators import oracles
from tests.estimators.simulated import csr_store, graded, store
from tests.looping import Plain
from tests.storage.saved_progress import fit_until_saved

KRYLOV = {"solver": "krylov", "random_state": 0}


@pytest.fixture(autouse=True)
def every_store_is_large(monkeypatch):
    monkeypatch.setattr(choice, "LARGE_STORE", 0)


@pytest.fixture(scope="module")
def words():
    """Counts of 60 topics of falling frequency."""
    rng = np.random.default_rng(0)
    topics, shares = rng.dirichlet(np.full(700, 0.05), 60), 1 / np.arange(3, 63)
    labels = rng.choice(60, 8000, p=shares / shares.sum())
    return rng.poisson(25 * topics[labels]).astype("float32")


def eigenvalues(X, weights=None):
    return np.linalg.eigvalsh(np.cov(X.astype(float).T, fweights=weights))[::-1]


@pytest.mark.parametrize("layout", ["sparse", "dense"])
def test_few_passes_give_five_digits(layout, words, tmp_path, scheduler):
    path = csr_store(tmp_path, words) if layout == "sparse" else store(tmp_path, words, (900, 700))
    model = md.PCA(20, **KRYLOV).fit(path)
    assert_allclose(model.explained_variance_, eigenvalues(words)[:20], rtol=1e-5)
    assert_allclose(model.components_ @ model.components_.T, np.eye(20), atol=2e-6)
    assert model.components_.dtype == np.float64
    assert model.n_passes_ <= 8


def test_mvca_is_proved_under_any_budget(words, tmp_path):
    _, values, _, ranks = oracles.mvca(words, 5)
    for budget in ("12MB", "1GB"):
        with dask.config.set({"mvca.memory": budget}):
            model = md.MVCA(5, **KRYLOV).fit(csr_store(tmp_path, words, f"{budget}.zarr"))
        assert model.n_proved_ == 5
        assert_array_equal(model.eigenvalue_ranks_, ranks)
        assert_allclose(model.mean_vector_values_, values, rtol=1e-3)


def test_an_axis_that_one_row_carries_is_found(words, tmp_path):
    X = np.pad(words, ((0, 0), (0, 1)))
    X[4321] = 0
    X[4321, -1] = 130
    model = md.PCA(10, **KRYLOV).fit(csr_store(tmp_path, X))
    assert_allclose(model.explained_variance_, eigenvalues(X)[:10], rtol=1e-5)
    assert model.components_[:, -1].max() > 0.99


@pytest.mark.parametrize("scale", [False, True])
def test_weights_count_as_repeats(scale, words, tmp_path):
    repeats = np.arange(len(words)) % 3
    X = words[:, words.T @ repeats > 0]
    model = md.PCA(5, scale=scale, **KRYLOV).fit(csr_store(tmp_path, X), sample_weight=repeats)
    spreads = X.repeat(repeats, axis=0).std(axis=0, dtype=float) if scale else 1
    assert_allclose(model.explained_variance_, eigenvalues(X / spreads, repeats)[:5], rtol=1e-5)


@pytest.mark.parametrize(("first", "every"), [(1e5, 1), (1, 1e25), (1, 1e-25)])
def test_what_float32_cannot_hold_is_done_in_float64(first, every, words, tmp_path):
    X = words.astype(float) * every
    X[:, X.sum(axis=0).argmax()] *= first
    model = md.PCA(10, **KRYLOV).fit(csr_store(tmp_path, X))
    assert_allclose(model.explained_variance_, oracles.pca(X, 1)[1][:10], rtol=1e-5)


@pytest.mark.parametrize("budget", ["9MB", "1GB"])
def test_a_float32_basis_resumes(budget, words, tmp_path):
    path, model = csr_store(tmp_path, words), md.PCA(20, **KRYLOV)
    n_passes = model.fit(path).n_passes_
    fit_until_saved(model, path, tmp_path / "state", 2)
    with dask.config.set({"mvca.memory": budget}):
        model.fit(path)
    assert model.n_passes_ < n_passes or budget == "9MB"
    assert_allclose(model.explained_variance_, eigenvalues(words)[:20], rtol=1e-5)


def test_the_sample_is_unbiased_and_the_same_in_any_blocks(words):
    def drawn(step, seed):
        return drive(sample_by_length(20_000, seed), Plain(X, step=step)).block

    X = sp.csr_array(words)
    first, second = drawn(300, 0), drawn(8000, 0)
    assert (first.rows != second.rows).nnz == 0
    assert_array_equal(first.weights, second.weights)
    assert 19_900 < first.rows.nnz + 4 * len(first) <= 20_000
    assert np.mean([drawn(8000, seed).weights.sum() for seed in range(20)]) == pytest.approx(
        len(words), rel=0.02
    )


@pytest.mark.parametrize(("noise", "n_passes"), [(1, 1), (1e-3, 2)])
def test_the_tall_solver_reads_again_only_if_float32_is_too_coarse(noise, n_passes, monkeypatch):
    monkeypatch.setattr(exact, "LARGE_PRODUCT", 0)
    rng = np.random.default_rng(0)
    X = noise * graded(6000, 40) + rng.standard_normal((6000, 2)) @ rng.standard_normal((2, 40))
    X = X.astype("float32")
    model = md.MVCA(5, solver="tall").fit(X)
    _, values, spectrum, ranks = oracles.mvca(X, 5)
    assert model.n_passes_ == n_passes
    assert_array_equal(model.eigenvalue_ranks_, ranks)
    assert_allclose(model.eigenvalues_, spectrum, rtol=1e-5)
    assert_allclose(model.mean_vector_values_, values, rtol=1e-3)


def test_many_axes_out_of_core_stop_early_and_say_what_they_would_take(tmp_path):
    X = sp.random_array((40_000, 3000), density=0.02, rng=0, format="csr", dtype="float32")
    with dask.config.set({"mvca.memory": "48MB"}):
        with pytest.warns(md.FitWarning, match=r"stopped proving more.*tall.*MiB"):
            model = md.MVCA(30, random_state=0).fit(csr_store(tmp_path, X))
    assert 1 <= model.n_proved_ < 30
    assert model.n_passes_ < 40
    assert not model.converged_

"""`n_proved_` against a dense SVD, on simulated spectra that are made to mislead."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mvca_dask as md
from mvca_dask._methods.spectral import choice, proof
from tests.estimators.simulated import csr_store

pytestmark = pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")


def spectrum(kind, size, rng):
    values = 1 / (1 + np.arange(size)) ** rng.uniform(0.3, 1.5)
    if kind == "clustered":
        values = np.repeat(values[::5], 5)[:size] * (1 + 10.0 ** rng.uniform(-7, -2, size))
    if kind == "repeated":
        values = np.repeat(values[::12], 12)[:size]
    return np.sort(values)[::-1]


def planted(kind, shape, seed):
    """Return X = U√Λ·V, with the true mean vector values in falling order."""
    rng = np.random.default_rng(seed)
    size = min(shape) - 1
    values = spectrum(kind, size, rng)
    shares = rng.standard_normal(size) / (1 + np.arange(size)) ** rng.uniform(0, 1)
    if kind == "far":
        shares[rng.integers(size // 2, size)] = 4 * np.abs(shares).max()
    # U's columns have these products with the constant vector.
    shares *= 0.9 / np.linalg.norm(shares)
    turn = np.linalg.qr(np.column_stack([np.ones(shape[0]), rng.standard_normal((shape[0], size))]))
    mixing = np.linalg.qr(
        np.column_stack([np.append(shares, np.sqrt(0.19)), rng.standard_normal((size + 1, size))])
    )[0]
    left = turn[0] @ mixing.T[:, :size]
    right = np.linalg.qr(rng.standard_normal((shape[1], size)))[0].T
    X = (left * np.sqrt(values * shape[0])) @ right
    _, singular, axes = np.linalg.svd(X, full_matrices=False)
    along = np.square(axes @ X.mean(axis=0))
    # Within a repeated eigenvalue, one axis takes all of the mean.
    groups = np.cumsum(np.append(0, -np.diff(singular**2) > 1e-10 * singular[1:] ** 2))
    return X, np.sort(np.bincount(groups, along))[::-1]


@pytest.mark.parametrize("shape", [(300, 160), (160, 300)])
@pytest.mark.parametrize("kind", ["plain", "clustered", "repeated", "far"])
def test_no_axis_is_proved_that_is_not_the_svds(kind, shape):
    n_proved = []
    for seed in range(4):
        X, truth = planted(kind, shape, seed)
        for max_iter in (1, 2, 3, 5, 8, None):
            options = {"max_iter": max_iter, "tol": (1e-8, 1e-4)[seed % 2], "random_state": seed}
            model = md.MVCA(4, solver="krylov", **options).fit(sp.csr_array(X))
            n = model.n_proved_
            assert_allclose(model.mean_vector_values_[:n], truth[:n], rtol=2e-3)
            n_proved.append(n)
    assert min(n_proved) < 4 == n_proved[-1]


@pytest.mark.parametrize("kind", ["plain", "clustered", "repeated", "far"])
def test_no_wrong_axis_is_proved_in_float32(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "LARGE_STORE", 0)
    X, truth = planted(kind, (500, 400), 0)
    path, n_proved = csr_store(tmp_path, X), []
    for max_iter in (2, 4, 5, None):
        model = md.MVCA(4, solver="krylov", max_iter=max_iter, random_state=0).fit(path)
        n_proved.append(n := model.n_proved_)
        assert_allclose(model.mean_vector_values_[:n], truth[:n], rtol=2e-3)
    assert min(n_proved) < 4 == n_proved[-1]


@pytest.mark.parametrize("max_iter", [8, 24, 32, 40, 48])
def test_what_is_proved_is_returned_though_ties_are_still_being_counted(max_iter):
    # The first block has one eigenvalue 500 times, and one of its axes follows the mean.
    tied = sp.csr_array((np.full(1500, 10.0), (np.arange(1500), np.arange(1500) // 3)))
    rng = np.random.default_rng(0)
    other = 0.3 * sp.random_array((1500, 150), density=0.05, rng=rng)
    X = sp.block_diag([tied, other], format="csr")
    axes = np.linalg.svd(other.toarray(), full_matrices=False)[2]
    truth = [500 * (30 / 3000) ** 2, (axes[0] @ other.sum(axis=0) / 3000) ** 2]
    with pytest.warns(md.FitWarning) as caught:
        model = md.MVCA(2, solver="krylov", max_iter=max_iter, random_state=0).fit(X)
    n = model.n_proved_
    assert_allclose(model.mean_vector_values_[:n], truth[:n], rtol=1e-6)
    assert n == 2 or max_iter < 48
    assert (model.converged_, model.ranks_certain_) == (n == 2, False)
    assert ("ranks_ may be too low" if n == 2 else f"Only {n} of") in str(caught[0].message)


@pytest.mark.parametrize("seed", range(10))
def test_the_bound_holds_for_every_eigenvector_and_beats_the_plain_one(seed):
    rng = np.random.default_rng(seed)
    values, mean = spectrum("plain", 200, rng), rng.standard_normal(200)
    powers = [np.column_stack([mean, rng.standard_normal((200, 3))])]
    for _ in range(12):
        basis = np.linalg.qr(np.hstack(powers))[0]
        powers.append(values[:, None] * basis[:, -4:])
    ritz, turn = np.linalg.eigh(basis.T @ (values[:, None] * basis))
    ritz, vectors = ritz[::-1], basis @ turn[:, ::-1]
    residuals = np.linalg.qr(values[:, None] * vectors - vectors * ritz, mode="r")
    rest = proof.Unresolved(ritz, residuals, vectors.T @ mean, values.sum(), values.sum())
    assert (rest.between(0.99 * values, 1.01 * values) >= np.abs(mean)).all()
    bound = rest.largest(np.linspace(0, np.linalg.norm(mean), 50))
    assert np.abs(mean).max() <= bound < 0.8 * np.linalg.norm(mean)

"""The benchmarks' objectives and inputs, against their definitions."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import quality, real
from benchmarks.races import rscript
from benchmarks.racing import Unavailable

RNG = np.random.default_rng(0)
X = RNG.random((40, 12)) * (RNG.random((40, 12)) < 0.6)
W, H = RNG.random((40, 3)), RNG.random((3, 12))
containers = pytest.mark.parametrize("given", [X, sp.csr_array(X)], ids=["dense", "sparse"])


@containers
def test_clustering(given):
    squares = np.square(X[:, None] - H).sum(axis=2)
    shares = (1 / squares) / (1 / squares).sum(axis=1, keepdims=True)
    rows, centres = (A / np.linalg.norm(A, axis=1, keepdims=True) for A in (X, H))
    angles = np.square(rows[:, None] - centres).sum(axis=2)
    assert_allclose(quality.inertia(given, H), squares.min(axis=1).sum())
    assert_allclose(quality.cosine_inertia(given, H), angles.min(axis=1).sum())
    assert_allclose(quality.memberships(given, H, 2), shares)
    assert_allclose(quality.fuzzy_objective(given, H, 2), (shares**2 * squares).sum())


@containers
def test_factorising(given):
    fitted, stored = W @ H, X > 0
    logs = X[stored] * np.log(X[stored] / fitted[stored])
    assert_allclose(quality.squared_error(given, W, H), np.square(X - fitted).sum())
    assert_allclose(quality.divergence(given, W, H), logs.sum() - X.sum() + fitted.sum())
    no_first_column = H * (np.arange(12) > 0)
    assert quality.divergence(given, W, no_first_column) == np.inf
    assert quality.divergence(given, W, no_first_column, floor=1e-7) < np.inf


@containers
def test_axes(given):
    _, singular, axes = np.linalg.svd(X - X.mean(axis=0))
    values = np.square(np.linalg.svd(X)[2][:8] @ X.mean(axis=0))
    assert_allclose(quality.left_by_axes(given, axes[:2]), np.square(singular[2:]).sum())
    assert_allclose(quality.variances(given, 4), singular[:4] ** 2 / 39)
    assert_array_equal(quality.mvca_ranks(given, 4, among=8), 1 + np.argsort(-values)[:4])


@pytest.mark.parametrize("rows", [X, X.T], ids=["tall", "wide"])
def test_ranks_from_the_smaller_gram_matrix(rows):
    values = np.square(np.linalg.svd(rows)[2] @ rows.mean(axis=0))
    assert_array_equal(quality.dense_mvca_ranks(sp.csr_array(rows), 8), 1 + np.argsort(-values)[:8])


def test_a_dictionary_is_cut_at_its_headwords_and_keeps_only_prose():
    text = "Ant \\Ant\\, n. [OE. ante]\n   An insect.\n   See \\x\\.\nBee \\Bee\\ Another."
    words = [entry.split() for entry in real.dictionary_entries(text)]
    assert words == [["Ant", ",", "n.", "An", "insect.", "See", "."], ["Bee", "Another."]]


@pytest.mark.slow
def test_r_is_given_the_matrix_and_its_results_are_read_back():
    try:
        rscript.require("irlba")
        rscript.require("RcppML")
    except Unavailable as lack:
        pytest.skip(f"needs {lack}")
    variances = rscript.pca_variances(sp.csr_array(X), 2, 1e-9, 0).result
    assert_allclose(variances, np.linalg.eigvalsh(np.cov(X.T))[:-3:-1])
    exact = np.outer(W[:, 0], H[0]) + np.outer(W[:, 1], H[1])
    factors = rscript.nmf_factors(sp.csr_array(exact), 2, 1e-12, 0).result
    assert_allclose(np.matmul(*factors), exact, atol=1e-2)

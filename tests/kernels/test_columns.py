"""Column moments and ranges against NumPy's, and the randomised SVD against LAPACK's."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import open_matrix
from mvca_dask._core.block import Block
from mvca_dask._kernels.columns import column_moments
from mvca_dask._methods.linear import randomized_svd


@pytest.mark.parametrize("layout", [np.array, sp.csr_array])
@pytest.mark.parametrize("gaps", [False, True])
def test_moments_of_two_blocks_are_those_of_their_repeated_rows(layout, gaps):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 5)) * (rng.random((60, 5)) < 0.5)
    X[:, 1], X[:, 2] = 0.1, X[:, 2] + 1e6
    if gaps:
        X[::4, 0] = X[2, 1] = X[:20, 3] = np.nan
    repeats = np.arange(60) % 3
    block, repeated = Block(layout(X), weights=1.0 * repeats), X.repeat(repeats, axis=0)
    moments = column_moments(block.take(slice(20))) + column_moments(block.take(slice(20, 60)))
    assert_array_equal(moments.known, (~np.isnan(repeated)).sum(axis=0))
    assert_allclose(moments.mean, np.nanmean(repeated, axis=0), rtol=1e-13)
    assert_allclose(moments.variance, np.nanvar(repeated, axis=0), rtol=1e-9, atol=1e-30)
    ranges = [(np.abs(X) > 0).sum(axis=0), np.nanmin(X, axis=0), np.nanmax(X, axis=0)]
    stats = open_matrix(layout(X)).column_stats()
    assert_array_equal(stats[["nonzero", "min", "max"]].T, ranges)


@pytest.mark.parametrize("layout", [np.array, sp.csr_array])
@pytest.mark.parametrize("first_weight", [1, 1e-9])
def test_an_outlier_in_the_first_row_costs_no_digits(layout, first_weight):
    X, weights = 1e3 + np.random.default_rng(0).standard_normal((200_000, 1)), np.ones(200_000)
    X[0], weights[0] = 2e3, first_weight
    moments, mean = column_moments(Block(layout(X), weights=weights)), np.average(X, 0, weights)
    assert_allclose(moments.mean, mean, rtol=1e-14)
    assert_allclose(moments.variance, np.average((X - mean) ** 2, 0, weights), rtol=1e-12)


@pytest.mark.parametrize("rank", [3, 40])
def test_the_randomised_svd_finds_the_leading_vectors(rank):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((200, rank)) * 0.7 ** np.arange(rank) @ rng.standard_normal((rank, 50))
    repeats, start = np.arange(200) % 3, A @ rng.random((50, 10))
    scores, axes = randomized_svd(lambda V: A @ V, lambda U: A.T @ U, repeats, start, 5)
    _, singular, right = np.linalg.svd(A.repeat(repeats, axis=0))
    assert_allclose(np.sqrt(repeats @ scores[:, :3] ** 2), singular[:3])
    assert_allclose(axes.T @ axes, np.eye(10), atol=1e-14)
    assert_allclose(np.abs(right[:3] @ axes[:, :3]), np.eye(3), atol=1e-8)

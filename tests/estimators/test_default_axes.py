"""Default fits of MVCA, PCA and kernel ECA to awkward input, simulated unless it is named."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist, squareform
from scipy.stats import special_ortho_group
from sklearn import datasets

import mvca_dask as md
from tests.estimators.simulated import graded

solvers = pytest.mark.parametrize("solver", ["tall", "wide", "krylov"])


def tied_blocks(n_tied):
    """Return a matrix whose leading eigenvalue has `n_tied` copies, and its best two values."""
    n = 3 * n_tied
    tied = sp.csr_array((np.full(n, 10.0), (np.arange(n), np.arange(n) // 3)))
    other = 0.3 * sp.random_array((n, 150), density=0.05, rng=np.random.default_rng(0))
    axis = np.linalg.eigh((other.T @ other).toarray())[1][:, -1]
    values = [n_tied * (15 / n) ** 2, (axis @ other.sum(axis=0) / (2 * n)) ** 2]
    return sp.block_diag([tied, other], format="csr"), values


@pytest.mark.slow
def test_ranks_below_a_long_tie_are_called_lower_bounds(tmp_path):
    X, values = tied_blocks(5000)
    with pytest.warns(md.FitWarning, match="ranks_ may be too low"):
        model = md.MVCA(3, random_state=0).fit(X)
    assert_allclose(values, [5.0e-3, 2.1e-3], rtol=0.01)
    assert_allclose(model.mean_vector_values_[:2], values, rtol=1e-6)
    assert model.eigenvalue_ranks_[1] <= 5001
    model.save(tmp_path / "model.zarr")
    for one in (model, md.load(tmp_path / "model.zarr")):
        assert (one.n_proved_, one.converged_, one.ranks_certain_) == (3, True, False)


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize("n_tied", [3, 20])
def test_ranks_that_are_called_certain_are_right(n_tied):
    X, values = tied_blocks(n_tied)
    exact, certain = md.MVCA(2, solver="tall").fit(X), []
    for max_iter in (2, 5, 9, None):
        model = md.MVCA(2, solver="krylov", max_iter=max_iter, random_state=0).fit(X)
        n = model.n_proved_
        assert_allclose(model.mean_vector_values_[:n], values[:n], rtol=1e-6)
        assert model.converged_ == (n == 2)
        if model.ranks_certain_:
            assert_array_equal(model.eigenvalue_ranks_, [1, n_tied + 1])
        certain.append(model.ranks_certain_)
    assert exact.ranks_certain_
    assert certain[-1]


@solvers
@pytest.mark.parametrize("decimals", [3, 6, 10])
def test_centred_data_is_known_though_rounded(solver, decimals):
    X = datasets.load_digits().data[:200]
    X = (X - X.mean(axis=0)).round(decimals)
    with pytest.warns(md.FitWarning, match="mean of the rows is zero"):
        model = md.MVCA(3, solver=solver, random_state=0).fit(X)
    assert_array_equal(model.eigenvalue_ranks_, [1, 2, 3])
    assert_allclose(model.components_, md.PCA(3).fit(X).components_, atol=1e-6)


def test_a_column_of_large_scale_hides_no_mean():
    X = np.array([[9e4, 1], [-9e4, 1], [0, 1]])
    assert_array_equal(md.MVCA(1).fit(X).eigenvalue_ranks_, [2])


@solvers
@pytest.mark.parametrize("total", [1e-6, 1, 1.001, 2, 30])
def test_small_weights_are_shares(solver, total):
    X, weights = graded(100, 6), np.random.default_rng(0).random(100)
    weights *= total / weights.sum()
    model = md.PCA(2, solver=solver, random_state=0).fit(X, sample_weight=weights)
    expected = np.linalg.eigvalsh(np.cov(X.T, aweights=weights))[:-3:-1]
    assert_allclose(model.explained_variance_, expected)


def test_the_divisor_is_continuous_and_survives_partial_fit():
    X = graded(1000, 4)
    plain = md.PCA(1).fit(X).explained_variance_
    for weight in (0.001, 0.001001, 0.5, 1, 1 + 1e-9):
        assert_allclose(md.PCA(1).fit(X, sample_weight=weight).explained_variance_, plain)
        model = md.PCA(1).partial_fit(X[:300], sample_weight=weight)
        assert_allclose(model.partial_fit(X[300:], sample_weight=weight).explained_variance_, plain)


def varimax_criterion(loadings):
    """Of (..., k, d) loadings."""
    squares = loadings**2
    return (squares / squares.sum(axis=-2, keepdims=True)).var(axis=-1).sum(axis=-1)


@pytest.mark.parametrize(("k", "correlation"), [(2, 0), (2, 0.4), (2, 0.9), (3, 0.4)])
def test_varimax_beats_every_other_rotation(k, correlation):
    turns = special_ortho_group.rvs(k, 5000, random_state=0)
    for rng in map(np.random.default_rng, range(5)):
        factors = rng.multivariate_normal([0] * k, correlation + (1 - correlation) * np.eye(k), 300)
        X = factors.repeat(3, axis=1) + 0.1 * rng.standard_normal((300, 3 * k))
        model = md.PCA(k, rotation="varimax").fit(X)
        best = varimax_criterion(turns @ md.PCA(k).fit(X).loadings_).max()
        assert varimax_criterion(model.loadings_) >= best - 1e-12
        assert model.converged_


@pytest.mark.parametrize("scale", [False, True])
def test_promax_shares_out_what_the_axes_hold(scale):
    X = datasets.load_breast_cancer().data
    ratios = md.PCA(5, scale=scale, rotation="promax").fit(X).explained_variance_ratio_
    assert ratios.min() > 0
    assert_allclose(ratios.sum(), md.PCA(5, scale=scale).fit(X).explained_variance_ratio_.sum())


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("copies", [1, 15])
def test_whitening_reaches_columns_of_any_scale(center, copies):
    rng = np.random.default_rng(0)
    for deviations in itertools.permutations([1e6, 1, 0.01]):
        X = rng.standard_normal((500, 3 * copies)) * np.tile(deviations, copies)
        scores = md.PCA(whiten=True, center=center).fit_transform(X)
        assert_allclose(scores.T @ scores / (500 - center), np.eye(3 * copies), atol=1e-5)


@solvers
@pytest.mark.parametrize("rotation", [None, "promax"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whitening_does_not_blow_up_rounding(solver, rotation, dtype):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((60, 3)) @ rng.standard_normal((3, 6)) + 50).astype(dtype)
    model = md.PCA(5, whiten=True, rotation=rotation, solver=solver, random_state=0)
    assert_allclose(model.fit_transform(X).std(axis=0, ddof=1), [1, 1, 1, 0, 0], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 1e-8, 1e15])
def test_a_column_that_is_constant_but_for_rounding_stays_constant(dtype, size):
    rng = np.random.default_rng(0)
    ones = rng.dirichlet(np.ones(10), 300).astype(dtype).sum(axis=1)
    assert np.ptp(ones) > 0
    noise = rng.standard_normal((2, 300))
    X = np.column_stack([ones * dtype(size), 1e-12 * noise[0], 1000 + noise[1] / 100]).astype(dtype)
    assert_allclose(md.open_matrix(X).standardize().column_stats()["var"], [0, 1, 1], atol=1e-5)
    model = md.PCA(scale=True).fit(X)
    assert_allclose(np.square(model.loadings_).sum(axis=0), [0, 300 / 299, 300 / 299], atol=1e-5)


@pytest.mark.slow
def test_kernel_eca_of_the_digits_is_near_the_exact_method():
    X = datasets.load_digits().data
    model = md.KernelECA(4, random_state=0).fit(X)
    values, vectors = np.linalg.eigh(np.exp(-model.gamma_ * squareform(pdist(X, "sqeuclidean"))))
    exact = np.sort(values * vectors.mean(axis=0) ** 2)[:-5:-1]
    assert_allclose(model.entropy_values_, exact, rtol=0.05)


def test_the_kernels_width_ignores_units_outliers_and_empty_rows():
    X = graded(80, 5)
    model = md.KernelECA(3).fit(X)
    assert_allclose(md.KernelECA(3).fit_transform(1e4 * X + 7), model.transform(X), atol=1e-6)
    for extra in (np.full((2, 5), 1e5), np.tile(X.mean(axis=0), (300, 1))):
        assert 0.4 < md.KernelECA(3).fit(np.vstack([X, extra])).gamma_ / model.gamma_ < 3

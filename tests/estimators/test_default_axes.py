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
from mvca_dask._solvers.fitting import Run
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


def with_gaps(X, share):
    return np.where(np.random.default_rng(0).random(X.shape) < share, np.nan, X)


def low_rank(n_rows, n_columns, rank, noise):
    rng = np.random.default_rng(1)
    signal = rng.standard_normal((n_rows, rank)) @ rng.standard_normal((rank, n_columns))
    return signal + noise * rng.standard_normal(signal.shape)


def test_iris_with_gaps_keeps_its_variance_and_its_petals():
    X = with_gaps(datasets.load_iris().data, 0.1)
    model = md.PCA(2, missing="ignore", scale=True, random_state=0).fit(X)
    assert model.explained_variance_[0] == pytest.approx(2.93, rel=0.02)
    assert model.inverse_transform(model.transform(X))[:, 2].max() < 7.5


@pytest.mark.parametrize(
    ("whole", "share", "ks"),
    [
        pytest.param(datasets.load_iris().data, 0.1, [1, 2, 3, 4], id="iris"),
        pytest.param(datasets.load_wine().data, 0.3, [2, 6, 12], id="wine", marks=pytest.mark.slow),
        pytest.param(low_rank(40, 20, 3, 1), 0.5, [3, 8, 20], id="few", marks=pytest.mark.slow),
        pytest.param(low_rank(15, 60, 3, 1), 0.2, [3, 10, 15], id="wide", marks=pytest.mark.slow),
        pytest.param(low_rank(300, 20, 2, 3), 0.3, [2, 8, 14], id="weak", marks=pytest.mark.slow),
    ],
)
def test_fills_beat_the_columns_means_at_any_k(whole, share, ks):
    X = with_gaps(whole, share)

    def error(fills):
        return np.square((fills - whole) / whole.std(axis=0))[np.isnan(X)].mean()

    for k in ks:
        model = md.PCA(k, missing="ignore", scale=True, random_state=0).fit(X)
        assert error(model.inverse_transform(model.transform(X))) < error(np.nanmean(X, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_columns_in_different_units_are_filled_well_without_scaling(seed):
    whole = datasets.load_wine().data
    gaps = np.random.default_rng(seed).random(whole.shape) < 0.2
    X = np.where(gaps, np.nan, whole)
    for k in (1, 2, 3):
        model = md.PCA(k, missing="ignore", random_state=0).fit(X)
        errors = model.inverse_transform(model.transform(X)) - whole
        assert errors[gaps].std() < 0.9 * (np.nanmean(X, axis=0) - whole)[gaps].std()


def test_large_columns_with_no_more_noise_keep_their_precision():
    whole = np.hstack([low_rank(100, 8, 2, 0), np.zeros((100, 12))])
    whole += 0.01 * np.random.default_rng(2).standard_normal(whole.shape)
    model = md.PCA(2, missing="ignore", random_state=0).fit(X := with_gaps(whole, 0.1))
    assert (model.inverse_transform(model.transform(X)) - whole)[np.isnan(X)].std() < 0.015


def test_columns_with_few_entries_are_filled_tamely():
    whole = low_rank(200, 30, 4, 1)
    X = whole.copy()
    X[:, :10] = with_gaps(X[:, :10], 0.97)
    model = md.PCA(6, missing="ignore", random_state=0).fit(X)
    errors = (model.inverse_transform(model.transform(X)) - whole)[np.isnan(X)]
    assert errors.std() < (np.nanmean(X, axis=0) - whole)[np.isnan(X)].std()


def test_shrinkage_spares_exact_data_and_data_without_gaps():
    whole = low_rank(100, 12, 3, 0)
    model = md.PCA(3, missing="ignore", random_state=0).fit(X := with_gaps(whole, 0.2))
    assert_allclose(model.inverse_transform(model.transform(X)), whole, atol=1e-6)
    X = low_rank(100, 30, 3, 1)
    ignoring, plain = md.PCA(3, missing="ignore", random_state=0).fit(X), md.PCA(3).fit(X)
    assert_allclose(ignoring.transform(X), plain.transform(X), atol=1e-3)
    assert_allclose(ignoring.noise_variance_, plain.noise_variance_, rtol=1e-6)


@pytest.mark.parametrize("n_columns", [9, 20, 30, 60])
def test_ignoring_gaps_finds_axes_within_the_noise_and_their_residuals(n_columns):
    X = low_rank(100, n_columns, 1, 1)
    model = md.PCA(4, missing="ignore", random_state=0).fit(X)
    covariance, axes = np.cov(X.T), model.components_
    values = np.linalg.eigvalsh(covariance)[:-5:-1]
    assert_allclose(model.explained_variance_, values, rtol=1e-4)
    errors = axes @ covariance - model.explained_variance_[:, None] * axes
    assert_allclose(model.residuals_, np.linalg.norm(errors, axis=1) / values[0], atol=1e-7)


def test_with_gaps_a_weight_counts_repeats():
    X, repeats = with_gaps(low_rank(60, 6, 2, 0.5), 0.2), np.arange(60) % 4
    weighted = md.PCA(2, missing="ignore", random_state=0).fit(X, sample_weight=repeats)
    repeated = md.PCA(2, missing="ignore", random_state=0).fit(X.repeat(repeats, axis=0))
    assert_allclose(weighted.transform(X), repeated.transform(X), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_a_checkpoint_of_least_squares_resumes(finished, tmp_path, monkeypatch):
    def as_it_was(run):
        state = {name: a for name, a in to_state(run).items() if "log_noise" not in name}
        return state | {"converged": np.array(finished)}

    X, to_state = with_gaps(low_rank(60, 6, 2, 0.5), 0.2), Run.to_state
    model = md.PCA(2, missing="ignore", checkpoint=tmp_path / "progress", random_state=0)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "to_state", as_it_was)
        scores = model.fit_transform(X)
    assert_allclose(model.fit_transform(X), scores, atol=1e-3)


@pytest.mark.parametrize("rotation", [None, "varimax", "promax"])
@pytest.mark.parametrize(
    "how",
    ["tall", *(pytest.param(how, marks=pytest.mark.slow) for how in ("wide", "krylov", "gaps"))],
)
def test_every_attribute_agrees_with_transform(how, rotation):
    X = low_rank(60, 7, 3, 0.5) * np.arange(1, 8) + 2
    options = {"missing": "ignore"} if how == "gaps" else {"solver": how}
    X = with_gaps(X, 0.15) if how == "gaps" else X
    for center, scale, whiten, weighted in itertools.product([True, False], repeat=4):
        repeats = np.arange(60) % 3 if weighted else np.ones(60, int)
        model = md.PCA(3, center=center, scale=scale, whiten=whiten, rotation=rotation, **options)
        model.set_params(random_state=0).fit(X, sample_weight=repeats if weighted else None)
        rows = X.repeat(repeats, axis=0)
        divisor, given = len(rows) - center, model.transform(rows)
        scores = given * model.score_scale_ if whiten else given
        fit = scores @ model.components_
        assert_allclose(model.inverse_transform(given), fit * model.scale_ + model.mean_)
        assert_allclose(np.linalg.norm(model.components_, axis=1), 1)
        assert_allclose(np.linalg.norm(scores, axis=0), model.singular_values_)
        assert_allclose(model.singular_values_**2 / divisor, model.explained_variance_)
        assert_allclose(model.score_scale_**2, model.explained_variance_)
        assert_allclose(scores / model.score_scale_ @ model.loadings_, fit)
        if center:
            # With gaps, mean_ is that of the probabilistic model, and not of the filled rows.
            slack = 0.02 if how == "gaps" else 1e-7
            assert_allclose(scores.mean(axis=0) / model.score_scale_, 0, atol=slack)
        held = np.square(fit).sum() / divisor
        total = held + model.truncation_error_
        assert_allclose(model.explained_variance_ratio_.sum(), held / total)
        if rotation != "promax":
            assert_allclose(model.explained_variance_ratio_, model.explained_variance_ / total)
        if rotation is None:
            assert_allclose(scores.T @ scores, np.diag(model.singular_values_**2), atol=1e-4)
        errors = (rows - model.mean_) / model.scale_ - fit
        assert_allclose(model.residual_norms(rows) ** 2, np.nansum((errors * model.scale_) ** 2, 1))
        if how != "gaps":
            assert_allclose(np.square(errors).sum() / divisor, model.truncation_error_)
        covariance = model.get_covariance() / np.outer(model.scale_, model.scale_)
        assert_allclose(np.trace(covariance), total)
        assert model.converged_


def test_a_saved_model_fills_gaps_as_it_did(tmp_path):
    X = with_gaps(low_rank(60, 6, 2, 0.5), 0.2)
    model = md.PCA(2, missing="ignore", whiten=True, rotation="promax", random_state=0).fit(X)
    model.save(tmp_path / "model.zarr")
    assert_allclose(md.load(tmp_path / "model.zarr").transform(X), model.transform(X))

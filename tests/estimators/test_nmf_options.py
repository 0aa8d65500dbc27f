"""NMF for real measurements: weights, gaps, priors and scale."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import mvca_dask as md
from tests.estimators import oracles
from tests.estimators.simulated import counts, mixtures, store

X, TRUE_W, TRUE_H = mixtures(150, 14, 3)
RNG = np.random.default_rng(1)
START = {"W": RNG.random((150, 3)) + 0.1, "H": RNG.random((3, 14)) + 0.1}
WEIGHTS = {
    "feature_weight": RNG.gamma(1, size=14),
    "sample_weight": RNG.gamma(1, size=150),
    "entry_weight": RNG.gamma(1, size=X.shape) * (RNG.random(X.shape) > 0.2),
}
solvers = pytest.mark.parametrize("solver", ["auto", "mu"])
losses = pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
kinds = pytest.mark.parametrize("names", [*([name] for name in WEIGHTS), list(WEIGHTS)], ids=str)


def stepping(solver, **options):
    return md.NMF(3, solver=solver, init="custom", tol=0, max_iter=10, **options)


def product(names):
    shaped = WEIGHTS | {"sample_weight": WEIGHTS["sample_weight"][:, None]}
    return np.prod([np.broadcast_to(shaped[name], X.shape) for name in names], axis=0)


@kinds
def test_weighted_mu_takes_the_reference_steps(names):
    model = stepping("mu")
    found = model.fit_transform(X, **START, **{name: WEIGHTS[name] for name in names})
    W, H, costs = oracles.weighted_mu(X, product(names), START["W"], START["H"], 10)
    assert_allclose(model.history_, costs, rtol=1e-10)
    assert (np.diff(model.history_) <= 0).all()
    assert_allclose(found, W, rtol=1e-9)
    assert_allclose(model.components_, H, rtol=1e-9)


@kinds
def test_the_default_solver_ends_where_neither_factor_can_improve(names):
    model = md.NMF(3, tol=1e-12, max_iter=5000, random_state=0)
    W, weights = model.fit_transform(X, **{name: WEIGHTS[name] for name in names}), product(names)
    assert_allclose(W, oracles.best_w(X, model.components_, weights), atol=1e-8)
    assert_allclose(model.components_, oracles.best_w(X.T, W.T, weights.T).T, atol=1e-5)
    error = np.sqrt((weights * np.square(X - W @ model.components_)).sum())
    assert model.reconstruction_err_ == pytest.approx(error)


@solvers
def test_column_weights_equal_scaling_by_their_roots(solver):
    weights = WEIGHTS["feature_weight"]
    roots = np.sqrt(weights)
    weighted = stepping(solver).fit(X, H=START["H"], W=START["W"], feature_weight=weights)
    scaled = stepping(solver).fit(X * roots, H=START["H"] * roots, W=START["W"])
    assert_allclose(weighted.history_, scaled.history_, rtol=1e-9)
    assert_allclose(weighted.transform(X), scaled.transform(X * roots), atol=1e-9)


@solvers
@losses
def test_a_zero_weight_equals_a_gap(solver, loss):
    seen = WEIGHTS["entry_weight"] > 0
    weighted = stepping(solver, beta_loss=loss).fit(
        np.where(seen, X, 99), entry_weight=seen, **START
    )
    gapped = stepping(solver, beta_loss=loss, missing="ignore")
    assert_allclose(gapped.fit(np.where(seen, X, np.nan), **START).history_, weighted.history_)
    assert_allclose(gapped.components_, weighted.components_, atol=1e-9)


@solvers
def test_a_column_of_weight_zero_is_left_out_and_then_fitted_to_w(solver):
    weighted, without = stepping(solver), stepping(solver)
    W = weighted.fit_transform(X, feature_weight=np.arange(14) > 0, **START)
    assert_allclose(
        W, without.fit_transform(X[:, 1:], W=START["W"], H=START["H"][:, 1:]), atol=1e-9
    )
    assert_allclose(weighted.components_[:, 0], oracles.best_w(X.T[:1], W.T)[0], atol=1e-8)


def test_hidden_entries_come_back(tmp_path):
    rng = np.random.default_rng(0)
    whole = rng.random((500, 5)) @ rng.random((5, 40))
    hidden = rng.random(whole.shape) < 0.3
    path = store(tmp_path, np.where(hidden, np.nan, whole), (64, 40))
    model = md.NMF(5, missing="ignore", random_state=0)
    filled = model.inverse_transform(model.fit_transform(path)).compute()
    assert np.abs(filled / whole - 1)[hidden].max() < 0.01


@solvers
def test_lazy_weights_index_the_sources_rows(solver, tmp_path, scheduler):
    kept = np.arange(150) % 4 > 0
    matrix = md.open_matrix(store(tmp_path, X, (32, 14)), mask=kept)
    lazy = stepping(solver).fit(
        matrix,
        H=START["H"],
        W=da.from_array(START["W"], (45, 2)),
        sample_weight=da.from_array(WEIGHTS["sample_weight"], 19),
        entry_weight=store(tmp_path, WEIGHTS["entry_weight"], (50, 5), "weights.zarr"),
    )
    rows = {name: WEIGHTS[name][kept] for name in ("sample_weight", "entry_weight")}
    eager = stepping(solver).fit(X[kept], H=START["H"], W=START["W"][kept], **rows)
    assert_allclose(lazy.components_, eager.components_, atol=1e-9)


@solvers
@losses
def test_absent_entries_are_zeros_and_absent_weights_are_zero(solver, loss):
    words, weights = counts(150, 14), WEIGHTS["entry_weight"]
    dense = stepping(solver, beta_loss=loss).fit(words, entry_weight=weights, **START)
    sparse = stepping(solver, beta_loss=loss)
    sparse.fit(sp.csr_array(words), entry_weight=sp.csr_array(weights), **START)
    assert_allclose(sparse.components_, dense.components_, atol=1e-7)


def test_negative_noise_is_fitted_and_not_clipped():
    noisy = TRUE_W @ TRUE_H + 0.3 * np.random.default_rng(0).standard_normal(X.shape)
    model = md.NMF(3, negative="allow", random_state=0)
    W = model.fit_transform(noisy)
    assert_allclose(W, oracles.best_w(noisy, model.components_), atol=1e-8)
    assert model.reconstruction_err_ == pytest.approx(np.linalg.norm(noisy - W @ model.components_))


def test_abundances_are_the_best_that_sum_to_one():
    model = md.NMF(3, sum_to_one=True, random_state=0)
    W, H = model.fit_transform(X), model.components_
    assert_allclose(W.sum(axis=1), 1)
    simplex = {"bounds": [(0, 1)] * 3, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
    for row, found in zip(X[:20], W, strict=False):
        best = minimize(
            lambda w, x=row: np.square(x - w @ H).sum(), [1, 0, 0], tol=1e-13, **simplex
        )
        assert_allclose(found, best.x, atol=1e-5)


@solvers
@losses
def test_fixed_components_come_back_bit_for_bit(solver, loss):
    data, _, H = mixtures(200, 20, 4, noise=0.01)
    prior = np.array([H[0] + 0.3, 3.7 * H[1], H[2] + 0.3, 0.01 * H[3]])
    model = md.NMF(
        4, solver=solver, beta_loss=loss, init="custom", fixed_components=[1, 3], tol=1e-3
    )
    found = model.fit(data, H=prior).components_
    assert_array_equal(found[[1, 3]], prior[[1, 3]])
    assert -model.score(data) < 0.5 * -md.NMF(
        4, beta_loss=loss, init="custom", fixed_components=range(4)
    ).fit(data, H=prior).score(data)


@solvers
@pytest.mark.parametrize(
    "prior", [{"W": TRUE_W + 0.01}, {"H": TRUE_H + 0.01}, {"H": TRUE_H[:2] + 0.01}]
)
def test_a_prior_in_either_factor_decides_the_order(solver, prior):
    model = md.NMF(3, solver=solver, init="custom", tol=1e-3, random_state=0).fit(X, **prior)
    assert (np.corrcoef(model.components_, TRUE_H)[:3, 3:].diagonal() > 0.95).all()


def test_rescale_takes_a_curves_scale_and_leaves_the_product():
    model = md.NMF(3, random_state=0).fit(X)
    curve = 40 * model.components_[1]
    curve[::2] = np.nan
    rescaled = model.rescale(1, curve)
    assert_allclose(rescaled.components_, model.components_ * [[1], [40], [1]])
    products = (m.inverse_transform(m.transform(X)) for m in (model, rescaled))
    assert_allclose(*products, atol=1e-9)


@pytest.mark.parametrize("options", [{"sum_to_one": True}, {"alpha_W": 1e-4}])
def test_rescale_refuses_a_scale_that_has_a_meaning(options):
    with pytest.raises(md.InputError, match="sum_to_one or penalties"):
        md.NMF(3, tol=1e-2, **options).fit(X).rescale(0, np.ones(14))


@pytest.mark.parametrize("options", [{"sum_to_one": True}, {"negative": "allow"}])
def test_a_solver_that_cannot_honour_an_option_names_one_that_can(options):
    with pytest.raises(md.InputError, match="solver='auto'"):
        md.NMF(3, solver="mu", **options).fit(X)


@solvers
@losses
@pytest.mark.parametrize("most", [1, 2, 3, 5])
@pytest.mark.filterwarnings("ignore:With max_passes=1")
def test_max_passes_bounds_the_reads(solver, loss, most, monkeypatch):
    monkeypatch.setattr("mvca_dask._methods.nmf.SAMPLE_SIZE", 64)
    taken = []

    def read(chunk):
        taken.append(len(chunk))
        return chunk

    # Rows that Dask keeps would be read only once.
    monkeypatch.setattr("mvca_dask._engine.plan.CACHE_SHARE", 0)
    rows = da.from_array(X, (50, 14)).map_blocks(read, meta=X[:0])
    model = md.NMF(3, solver=solver, beta_loss=loss, max_passes=most, max_iter=40, random_state=0)
    model.fit(rows, feature_weight=np.arange(14) > 0, sample_weight=WEIGHTS["sample_weight"])
    # Opening looks at one chunk.
    assert sum(taken[1:]) / len(X) <= model.n_passes_ <= most
    fitted = model.transform(X) @ model.components_
    assert fitted[:, 0].sum() == pytest.approx(X[:, 0].sum(), rel=0.1)
    if solver == "auto":
        assert np.linalg.norm(fitted - X) < 0.2 * np.linalg.norm(X)

"""The batched solver against SciPy's, one problem at a time."""

import numpy as np
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from mvca_dask._methods import nnls


@settings(max_examples=40)
@given(
    size=st.integers(1, 20),
    n_problems=st.integers(1, 150),
    kind=st.sampled_from(["plain", "parallel", "repeated", "zero", "scales"]),
    shared=st.booleans(),
    seed=st.integers(0, 99),
)
def test_no_solution_costs_more_than_scipys(size, n_problems, kind, shared, seed):
    rng = np.random.default_rng(seed)
    H = rng.gamma(0.6, size=(size, 30))
    if kind == "parallel":
        H = np.exp(-np.outer(np.geomspace(0.1, 5, size), np.linspace(0, 2, 30)))
    elif kind == "scales":
        H *= np.geomspace(1e-6, 1e6, size)[:, None]
    elif kind != "plain":
        H[-1] = H[0] * (kind == "repeated")
    mixed = rng.dirichlet(np.full(size, 0.3), n_problems) @ (H / (H.max(axis=1)[:, None] + 1e-300))
    X = mixed + 0.05 * rng.standard_normal(mixed.shape)
    weights = np.ones(X.shape) if shared else rng.random(X.shape) * (rng.random(X.shape) > 0.3)
    grams = nnls.pack(H @ H.T) if shared else weights @ nnls.pairs(H.T)

    solutions = nnls.solve(grams, (weights * X) @ H.T)

    assert solutions.min() >= 0
    for row, roots, found in zip(X, np.sqrt(weights), solutions, strict=True):
        best = scipy.optimize.nnls((H * roots).T, row * roots, maxiter=10_000)[1]
        assert np.linalg.norm((row - found @ H) * roots) <= best + 1e-6 * np.linalg.norm(row)


@given(size=st.integers(1, 40), seed=st.integers(0, 99))
def test_float32_finds_scipys_solution_where_it_is_well_conditioned(size, seed):
    rng = np.random.default_rng(seed)
    H = rng.gamma(0.6, size=(size, 100))
    X = rng.dirichlet(np.full(size, 0.2), 70) @ H + 0.1 * rng.standard_normal((70, 100))
    solver = nnls.BatchSolver(nnls.pack(H @ H.T), size, np.dtype("float32"))
    expected = [scipy.optimize.nnls(H.T, row)[0] for row in X]
    np.testing.assert_allclose(solver.solve(X @ H.T), expected, atol=1e-5)

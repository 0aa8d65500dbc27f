"""New methods: the manual's example on `extend`, and one on the package's own solver."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from mvca_dask._core.passes import Merging, Needs
from mvca_dask._estimators.base import Estimator, Fitted, weighted
from mvca_dask._estimators.iterative import Setup, make_schedule, plan_fit
from mvca_dask._kernels.tiles import squared_lengths, unit_rows
from mvca_dask._solvers.method import Method, Totals
from tests.estimators.simulated import store

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def test_a_new_method_runs_on_the_engine(tmp_path, scheduler):
    source = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert len(source.splitlines()) < 60
    names = {"__name__": "__main__"}
    exec(source, names)
    rng = np.random.default_rng(0)
    X, weights = rng.exponential(size=(60_000, 3)), rng.random(60_000)
    path = store(tmp_path, X, (7000, 3))

    model = names["GeometricMedian"]().fit(path, sample_weight=weights)

    best = minimize(
        lambda centre: np.average(np.linalg.norm(X - centre, axis=1), weights=weights),
        np.ones(3),
        tol=1e-8,
    )
    assert_allclose(model.median_, best.x, atol=1e-5)
    expected = -np.linalg.norm(X - model.median_, axis=1)
    assert_allclose(model.score_samples(path).compute(), expected)
    assert_allclose(model.score_samples(X), expected)


class Lines(Method):
    """Puts each row on the nearest of k lines through the origin."""

    def __init__(self, k):
        self.k = k

    def starts(self, sample, rng, schedule):
        draws = (rng.choice(len(sample), self.k, replace=False) for _ in range(schedule.n_init))
        return [{"lines": unit_rows(sample.rows[rows])} for rows in draws]

    def accumulator(self, model, costs=None):
        return Merging(partial(self.totals, model, costs), Totals.absorb)

    def totals(self, model, costs, block):
        along = block.rows @ model["lines"].T
        along *= np.arange(self.k) == np.abs(along).argmax(axis=1)[:, None]
        own = squared_lengths(block.rows) - squared_lengths(along)
        if costs is not None:
            costs.append(own)
        return Totals(block.counts @ own, {"pull": (along.T * block.counts) @ block.rows})

    def update(self, model, totals):
        return {"lines": unit_rows(totals.sums["pull"])}


class KLines(Estimator):
    _ARRAYS = {"components": ("component", "feature")}  # noqa: RUF012
    _VALUES = ()

    def __init__(
        self,
        k,
        n_init=5,
        tol=None,
        max_iter=100,
        max_passes=None,
        checkpoint=None,
        random_state=None,
    ):
        self.k, self.n_init, self.tol, self.max_iter = k, n_init, tol, max_iter
        self.max_passes, self.checkpoint, self.random_state = max_passes, checkpoint, random_state

    _plan = plan_fit

    def _setup(self, matrix, sample_weight, feature_weight):
        def finish(setup, run):
            yield from ()
            return Fitted({"components": run.model["lines"]}, 0)

        dataset = weighted(matrix, sample_weight)
        schedule = make_schedule(self, dataset, self.k, 10_000)
        needs = Needs(summary=8 * self.k * matrix.shape[1], row=32 * self.k)
        return Setup(matrix, dataset, Lines(self.k), schedule, needs, finish)


def test_a_method_in_the_package_gets_restarts_and_checkpoints(tmp_path, scheduler):
    rng = np.random.default_rng(0)
    lines = np.linalg.qr(rng.normal(size=(5, 3)))[0].T
    X = lines[rng.integers(3, size=40_000)] * rng.normal(size=(40_000, 1))
    path = store(tmp_path, X + 0.01 * rng.normal(size=X.shape), (7000, 5))

    model = KLines(3, checkpoint=tmp_path / "state", random_state=0).fit(path)

    assert_allclose(np.abs(model.components_ @ lines.T).max(axis=0), 1, atol=1e-4)
    assert list((tmp_path / "state").glob("checkpoint-*"))
    found, n_passes = model.components_, model.n_passes_
    assert_allclose(model.fit(path).components_, found)
    assert model.n_passes_ < n_passes

"""The iterative fit, on a method small enough to check by hand, and with no engine."""

from functools import partial

import numpy as np
import pytest
from scipy.optimize import minimize

from mvca_dask._core.passes import Context, Merging, drive
from mvca_dask._core.process import Workspace, set_to, workspace
from mvca_dask._solvers.fitting import fit
from mvca_dask._solvers.method import Method, Schedule, Totals
from tests.looping import Plain

X = np.random.default_rng(0).exponential(size=(4000, 3))


class Median(Method):
    def starts(self, sample, rng, schedule):
        return [{"centre": row + 0.1} for row in rng.choice(sample.rows, schedule.n_init)]

    def accumulator(self, model, costs=None):
        return Merging(partial(self.totals, model), Totals.absorb)

    def totals(self, model, block):
        distances = np.linalg.norm(block.rows - model["centre"], axis=1)
        pull = block.counts / distances
        return Totals(block.counts @ distances, {"pull": pull.sum(), "rows": pull @ block.rows})

    def update(self, model, totals):
        return {"centre": totals.sums["rows"] / totals.sums["pull"]}


def objective(centre):
    return np.linalg.norm(X - centre, axis=1).sum()


def fitted(step=700, folder=None, **changes):
    schedule = Schedule(**{"n_init": 2, "tol": 1e-14, "max_iter": 99, "sample_size": 200} | changes)
    loop = Plain(X, step, folder=folder)
    with set_to(workspace, Workspace(run_pass=loop)):
        run = drive(fit(Context(X.shape), Median(), schedule, np.random.default_rng(0)), loop)
    return run, loop.n_read / len(X)


def test_a_fit_reaches_the_optimum_under_any_blocks():
    run, _ = fitted()
    assert run.converged
    best = minimize(lambda centre: objective(centre) / len(X), np.ones(3), tol=1e-9)
    np.testing.assert_allclose(run.model["centre"], best.x, atol=1e-5)
    np.testing.assert_allclose(fitted(step=333)[0].history[:5], run.history[:5], rtol=1e-12)


@pytest.mark.parametrize("most", [1, 2, 3, 5])
def test_max_passes_bounds_the_reads(most):
    run, n_passes = fitted(max_passes=most)
    assert (n_passes, run.estimated) == (most, most == 1)
    exact = objective(run.model["centre"])
    assert run.totals.objective == pytest.approx(exact, rel=0.1 if run.estimated else 1e-12)


def test_a_sample_on_disk_brings_the_first_model_closer_in_no_more_reads(tmp_path):
    small, _ = fitted(max_passes=2)
    large, n_passes = fitted(max_passes=2, n_spilled=2000, folder=tmp_path)
    assert n_passes == 2
    assert large.totals.objective < small.totals.objective

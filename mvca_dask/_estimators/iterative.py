"""What the estimators that iterate share: planning a fit, running it, and its common results."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.combining import counted
from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.sharing import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, NotConverged
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._solvers import fitting
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.method import Method, Totals
from mvca_dask._solvers.schedule import Schedule

# The sample, the parts that it is joined from, and a scaled or enlarged copy.
SAMPLE_COPIES = 3


@dataclass(frozen=True)
class Setup:
    """A fit that is ready to run."""

    matrix: Matrix
    dataset: Dataset
    method: Method
    schedule: Schedule
    needs: Needs
    start: State | None = None
    #: The small arrays given to `fit`, which a checkpoint must match too.
    fit_arrays: Mapping[str, Any] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return Context(self.matrix.shape, self.dataset.weights is not None)

    @property
    def total_needs(self) -> Needs:
        if self.start is not None:
            return self.needs
        rows = min(self.schedule.sample_size, self.matrix.shape[0])
        sample = rows * (SAMPLE_COPIES * self.dataset.row_bytes + 128)
        return replace(self.needs, driver=self.needs.driver + int(sample))


class IterativeEstimator(Estimator):
    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        """Plan a fit, given the arguments of `fit`."""
        raise NotImplementedError

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        """Return the method's own fitted values and warnings, and any passes more that count."""
        raise NotImplementedError

    def _job(self, matrix: Matrix, **fit_params: Any) -> Job[Fitted]:
        setup = self._setup(matrix, **fit_params)
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        checkpoint = checkpoint_of(self, **setup.fit_arrays)

        def solver() -> Solver[Fitted]:
            context = replace(setup.context, checkpoint=checkpoint)
            fit = fitting.fit(context, setup.method, setup.schedule, rng, setup.start)
            with checkpoint or nullcontext():
                run, n_passes = yield from counted(fit, matrix.shape[0])
            return (yield from finished(self, setup, run, n_passes))

        return Job(type(self).__name__, setup.dataset, setup.total_needs, solver())

    def _schedule(
        self, dataset: Dataset, k: int, sample_size: int, change_tol: float | None = None
    ) -> Schedule:
        """Check the common parameters. The sample may take a quarter of the driver's budget."""
        affordable = memory_budget() / 4 // (SAMPLE_COPIES * dataset.row_bytes + 128)
        return Schedule(
            parameters.count("n_init", self.n_init),
            None if self.tol is None else parameters.number("tol", self.tol),
            parameters.count("max_iter", self.max_iter),
            int(max(min(max(sample_size, 64 * k), affordable), 4 * k)),
            change_tol,
        )

    def _totals(self, dataset: Dataset, method: Method, model: State, needs: Needs) -> Totals:
        scoring, needs = method.evaluate(model, "scoring"), replace(needs, driver=0)
        return run_job(Job(type(self).__name__, dataset, needs, scoring, rereads=False))


def setup_of(model: IterativeEstimator, matrix: Matrix, **fit_params: Any) -> Setup:
    return model._setup(matrix, **fit_params)


def finished(model: IterativeEstimator, setup: Setup, run: Run, n_passes: int) -> Solver[Fitted]:
    """Return all that a fit found, given where its iterations ended and how many passes it made."""
    own = yield from model._fitted(setup, run)
    notes = list(own.notes)
    if not run.converged and (model.tol != 0 or setup.schedule.change_tol is not None):
        notes.append(
            NotConverged(
                f"{type(model).__name__} had not converged after max_iter={model.max_iter} "
                "iterations. Raise max_iter, or tol."
            )
        )
    history = {"history": np.array(run.history), "n_iter": len(run.history)}
    values = {**own.values, **history, "converged": bool(run.converged)}
    return Fitted(values, n_passes + own.n_passes, notes)

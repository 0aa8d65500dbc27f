"""What the estimators that iterate share: planning a fit, running it, and its common results."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mvca_dask._core.block import Needs, State
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.plan import row_bytes
from mvca_dask._engine.session import Session
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, NotConverged
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._solvers import fitting
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.method import Method, Totals

# The sample, the parts that it is joined from, and a scaled or enlarged copy.
SAMPLE_COPIES = 3


@dataclass(frozen=True)
class Setup:
    """A fit that is ready to run."""

    matrix: Matrix
    dataset: Dataset
    method: Method
    schedule: fitting.Schedule
    needs: Needs
    start: State | None = None
    #: The small arrays given to `fit`, which a checkpoint must match too.
    fit_arrays: Mapping[str, Any] = field(default_factory=dict)

    @property
    def total_needs(self) -> Needs:
        if self.start is not None:
            return self.needs
        rows = min(self.schedule.sample_size, self.matrix.shape[0])
        sample = rows * (SAMPLE_COPIES * _row_bytes(self.dataset) + 128)
        return replace(self.needs, driver=self.needs.driver + int(sample))


class IterativeEstimator(Estimator):
    #: The name of the parameter that `sweep` varies.
    _K: str

    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        """Plan a fit, given the arguments of `fit`."""
        raise NotImplementedError

    def _fitted(
        self, passes: Session, setup: Setup, run: Run
    ) -> tuple[dict[str, Any], list[Warning]]:
        """Return the method's own fitted values, and its warnings."""
        raise NotImplementedError

    def _fit(self, setup: Setup) -> Self:
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        checkpoint = self._checkpoint(setup.matrix, **setup.fit_arrays)
        name = type(self).__name__
        with Session(setup.dataset, setup.total_needs, name=name, checkpoint=checkpoint) as passes:
            run = fitting.fit(passes, setup.method, setup.schedule, rng, setup.start)
            return self._finish(passes, setup, run)

    def _finish(self, passes: Session, setup: Setup, run: Run) -> Self:
        fitted, notes = self._fitted(passes, setup, run)
        if not run.converged and (self.tol != 0 or setup.schedule.change_tol is not None):
            notes.append(
                NotConverged(
                    f"{type(self).__name__} had not converged after max_iter={self.max_iter} "
                    "iterations. Raise max_iter, or tol."
                )
            )
        history = {"history": np.array(run.history), "n_iter": len(run.history)}
        fitted = {**fitted, **history, "converged": bool(run.converged)}
        iterated, n_passes = fitted.pop("iterated", None), fitted.pop("n_passes", passes.n_passes)
        self._conclude(setup.matrix, fitted, n_passes, notes)
        if iterated is not None:
            self._iterated = iterated
        return self

    def _schedule(
        self, dataset: Dataset, k: int, sample_size: int, change_tol: float | None = None
    ) -> fitting.Schedule:
        """Check the common parameters. The sample may take a quarter of the driver's budget."""
        affordable = memory_budget() / 4 // (SAMPLE_COPIES * _row_bytes(dataset) + 128)
        return fitting.Schedule(
            parameters.count("n_init", self.n_init),
            None if self.tol is None else parameters.number("tol", self.tol),
            parameters.count("max_iter", self.max_iter),
            int(max(min(max(sample_size, 64 * k), affordable), 4 * k)),
            change_tol,
        )

    def _totals(self, dataset: Dataset, method: Method, model: State, needs: Needs) -> Totals:
        needs = replace(needs, driver=0)
        with Session(dataset, needs, name=type(self).__name__, cache=False) as passes:
            return method.evaluate(passes, model, "scoring")


def _row_bytes(dataset: Dataset) -> float:
    return sum(row_bytes(part) for part in dataset.parts.values())

# TEMPORARY
"""What the estimators that iterate share: planning a fit, running it, and its common results."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.errors import FitWarning
from mvca_dask._core.passes import Context, Needs, Solver, counted
from mvca_dask._core.settings import memory_budget, temporary_directory
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Threads, current_executor
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, NotConverged
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._solvers import old_fitting as fitting
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.old_method import Method, Schedule, Totals
from mvca_dask._solvers.old_updating import add_rows
from mvca_dask._storage.last_pass import LastPass, RowResults

__all__ = ["IterativeEstimator", "RowResults", "Setup", "Updatable", "finished", "setup_of"]

# A larger sample is worth having if it is this many times the one in memory.
LEAST_SPILL = 2
#: The most that a sample takes on disk, unless its size was asked for.
LARGEST_SPILL = 2**31
# A row on disk keeps its index and its weight in memory.
SPILLED_ROW_BYTES = 16
SPARSE_SAMPLE_BYTES = 2**25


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
        selection = self.dataset
        local = isinstance(current_executor(selection.in_memory), Threads)
        return Context(
            self.matrix.shape,
            self.dataset.weights is not None,
            cuts=None if local else selection.starts,
            scratch=temporary_directory(),
        )

    @property
    def sample_bytes(self) -> int:
        rows = min(self.schedule.sample_size, self.matrix.shape[0]) * (self.start is None)
        return int(rows * self.schedule.row_bytes)

    @property
    def total_needs(self) -> Needs:
        """The method's needs with those of its sample, which passes see only if it has no file."""
        needs, schedule = self.needs, self.schedule
        held = self.sample_bytes + (schedule.starts_at_once - 1) * _start_bytes(self)
        if not schedule.n_spilled:
            return replace(needs, driver=needs.driver + held)
        places = SPILLED_ROW_BYTES * schedule.n_spilled
        peak = max(needs.peak, needs.driver + held) + places
        return replace(needs, driver=needs.driver + places, peak=peak)


class IterativeEstimator(Estimator):
    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        """Plan a fit, given the arguments of `fit`."""
        raise NotImplementedError

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        """Return the method's own fitted values and warnings, and any passes more that count."""
        raise NotImplementedError

    def _row_results(self, setup: Setup, model: State) -> RowResults | None:
        """Return what `_results_for` will give, if the model alone decides it."""
        return None

    def _job(
        self, matrix: Matrix, *, last_pass: LastPass | None = None, **fit_params: Any
    ) -> Job[Fitted]:
        setup = setup_of(self, matrix, **fit_params)
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        checkpoint = checkpoint_of(self, **setup.fit_arrays)

        def solver() -> Solver[Fitted]:
            results = partial(self._row_results, setup)
            offer = last_pass and partial(last_pass.record, setup.dataset, setup.needs, results)
            context = replace(setup.context, checkpoint=checkpoint, last_pass=offer)
            fit = fitting.fit(context, setup.method, setup.schedule, rng, setup.start)
            with checkpoint or nullcontext():
                run, n_passes = yield from counted(fit, matrix.shape[0])
            fitted = yield from finished(self, setup, run, n_passes)
            if last_pass is not None:
                last_pass.finish(run.model, fitted.arrange)
            return fitted

        return Job(type(self).__name__, setup.dataset, setup.total_needs, solver())

    def _schedule(
        self,
        dataset: Dataset,
        k: int,
        sample_size: int,
        *,
        repairs: bool = True,
        extra: float = 0,
        n_larger: int = 0,
    ) -> Schedule:
        """Check the common parameters, and size the samples as they would be in any budget.

        The start is found on `sample_size` rows, and refined on `n_larger` if the matrix has four
        times as many. `extra` is the bytes that the method holds for each row of the sample.
        """
        # The sample, the parts that it is joined from or a scaled copy, and one for repairs.
        row_bytes = (2 + repairs) * dataset.row_bytes + 128 + extra
        n_rows, most_spilled = dataset.shape[0], int(LARGEST_SPILL // dataset.row_bytes)
        if getattr(self, "sample_size", None) is None:
            sample_size = min(sample_size, most_spilled)
        most_indexed = memory_budget() // 16 // SPILLED_ROW_BYTES
        n_larger = min(n_larger, n_rows // 4, most_spilled, most_indexed)
        most, tol = getattr(self, "max_passes", None), getattr(self, "tol", None)
        fewest = (4 if repairs else 2) * k
        # Resuming takes one pass to know the data and one to go on from the saved model.
        least = 1 if self.checkpoint is None else 2
        return Schedule(
            parameters.count("n_init", getattr(self, "n_init", 1)),
            None if tol is None else parameters.number("tol", tol),
            parameters.count("max_iter", getattr(self, "max_iter", 1)),
            max(sample_size, fewest),
            max_passes=None if most is None else parameters.count("max_passes", most, least),
            n_spilled=n_larger if n_larger >= LEAST_SPILL * sample_size else 0,
            fewest_rows=fewest,
            row_bytes=row_bytes,
        )

    def _totals(self, dataset: Dataset, method: Method, model: State, needs: Needs) -> Totals:
        scoring, needs = method.evaluate(model, "scoring"), replace(needs, driver=0, peak=0)
        return run_job(Job(type(self).__name__, dataset, needs, scoring, rereads=False))


class Updatable(IterativeEstimator):
    def partial_fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        """Add rows to the model, or fit it if it is new. No checkpoint is kept.

        The old rows count by their sums, with the memberships or scores that they had. So the
        objective, which is that of all the rows, is an upper bound. Where the new rows need
        clusters or components of their own, the most alike of the old ones are merged. Fuzzy
        c-means can then only estimate its objective. `labels_` are the new rows'.
        """
        if not hasattr(self, "n_passes_"):
            return self._fit(X, sample_weight=sample_weight)
        memory, matrix = self._remembered(), self._matrix_like_fit(X)
        setup = holding_sample(self._update_setup(matrix, sample_weight))
        rng = np.random.default_rng(parameters.seed_from(self.random_state))

        def solver() -> Solver[Fitted]:
            adding = add_rows(setup.context, setup.method, setup.schedule, memory, rng)
            run, n_passes = yield from counted(adding, matrix.shape[0])
            return (yield from finished(self, setup, run, n_passes))

        needs = setup.total_needs
        needs = replace(needs, driver=needs.driver + 3 * needs.summary)
        return self._updated(run_job(Job(type(self).__name__, setup.dataset, needs, solver())))

    def _update_setup(self, matrix: Matrix, sample_weight: Any) -> Setup:
        """Plan passes over new rows, for a model that is fitted."""
        raise NotImplementedError


def setup_of(model: IterativeEstimator, matrix: Matrix, **fit_params: Any) -> Setup:
    """Plan a fit, and decide where its sample is kept and how many starts run at once."""
    setup = model._setup(matrix, **fit_params)
    setup = replace(setup, schedule=_within_budget(setup))
    at_once = 1 + min(setup.schedule.n_init - 1, memory_budget() // 8 // _start_bytes(setup))
    return replace(setup, schedule=replace(setup.schedule, starts_at_once=at_once))


def _within_budget(setup: Setup) -> Schedule:
    """Move the sample to disk unless it is small beside the budget, and hold what fits of it."""
    schedule, needs, budget = setup.schedule, setup.needs, memory_budget()
    n_rows = setup.matrix.shape[0]
    wanted, spare = min(schedule.sample_size, n_rows), budget - needs.driver - needs.task
    # A sample on disk is out of memory during the passes, so it may take more between them.
    on_disk = setup.method.spills and setup.start is None
    room = min(budget / 2, spare / 1.5) if on_disk else budget / 4
    held = max(min(wanted, int(room // schedule.row_bytes)), schedule.fewest_rows)
    if not on_disk or held >= n_rows:
        return replace(schedule, sample_size=held, n_spilled=0)
    if not schedule.n_spilled and held >= wanted and wanted * schedule.row_bytes <= spare / 8:
        return schedule
    return replace(schedule, sample_size=held, n_spilled=max(schedule.n_spilled, wanted, held))


def holding_sample(setup: Setup) -> Setup:
    """Return the plan with a sample that stays in memory, in at most a quarter of the budget."""
    schedule = setup.schedule
    affordable = max(int(memory_budget() / 4 // schedule.row_bytes), schedule.fewest_rows)
    size = min(schedule.sample_size, affordable)
    return replace(setup, schedule=replace(schedule, sample_size=size, n_spilled=0))


def _start_bytes(setup: Setup) -> int:
    return setup.needs.driver + setup.needs.task + setup.sample_bytes + 1


def cheap_rows(dataset: Dataset) -> int:
    """Return how many sparse rows are worth sampling: short ones cost little, and say little."""
    return int(SPARSE_SAMPLE_BYTES // dataset.row_bytes) * dataset.sparse


def finished(model: IterativeEstimator, setup: Setup, run: Run, n_passes: int) -> Solver[Fitted]:
    """Return all that a fit found, given where its iterations ended and how many passes it made."""
    own = yield from model._fitted(setup, run)
    if not setup.schedule.max_iter:
        return replace(own, n_passes=n_passes + own.n_passes)
    notes = list(own.notes)
    if run.estimated:
        notes.append(
            FitWarning(
                "With max_passes=1 the model is a sample's, and its objective is estimated from "
                "that sample. A second pass makes the objective exact."
            )
        )
    wanted = model.tol != 0 or setup.schedule.change_tol is not None
    if not run.converged and wanted and n_passes != setup.schedule.max_passes:
        notes.append(
            NotConverged(
                f"{type(model).__name__} had not converged after max_iter={model.max_iter} "
                "iterations. Raise max_iter, or tol."
            )
        )
    history = {"history": np.array(run.history), "n_iter": len(run.history)}
    values = {**history, "converged": bool(run.converged), **own.values}
    return Fitted(values, n_passes + own.n_passes, notes, own.arrange)

"""Planning a fit that iterates: the size and place of its sample, its memory, and its job."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.errors import FitWarning
from mvca_dask._core.passes import Context, Needs, PassCounter, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, NotConverged
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._solvers.fitting import Run, fit
from mvca_dask._solvers.method import Method, Schedule, Totals
from mvca_dask._solvers.updating import add_rows
from mvca_dask._storage.results import LastPass, RowResults

# A second sample, on disk, is worth having if it is this many times the one in memory.
LEAST_SPILL = 2
# The most bytes that a sample takes on disk, unless its size was asked for.
LARGEST_SPILL = 2**31
# A row on disk keeps its index and its weight in memory.
SPILLED_ROW_BYTES = 16
# Short sparse rows cost little and say little, so a sample may take this many bytes of them.
SPARSE_SAMPLE_BYTES = 2**25
ESTIMATED = (
    "With max_passes=1 the model is a sample's, and its objective is estimated from that sample. "
    "A second pass makes the objective exact."
)


@dataclass(frozen=True)
class Setup:
    """A fit whose parameters have been checked."""

    matrix: Matrix
    dataset: Dataset
    method: Method
    schedule: Schedule
    #: The method's own, without the sample.
    needs: Needs
    #: Returns the estimator's own fitted values and warnings, and any further passes that count.
    finish: Callable[["Setup", Run], Solver[Fitted]] | None = None
    #: A model to iterate from, with no sample.
    start: State | None = None
    #: The small arrays given to `fit`, which a checkpoint must match too.
    fit_arrays: Mapping[str, Any] = field(default_factory=dict)
    #: Says how to find a model's results for each row, if the last pass can.
    row_results: Callable[["Setup", State], RowResults | None] | None = None

    @property
    def context(self) -> Context:
        return Context(self.matrix.shape, self.dataset.weights is not None)

    @property
    def total_needs(self) -> Needs:
        """The method's needs with those of its sample."""
        needs, schedule = self.needs, self.schedule
        if self.start is not None:
            return needs
        held = int(min(schedule.sample_size, self.matrix.shape[0]) * schedule.row_bytes)
        needs = replace(needs, on_sample=max(needs.peak, needs.driver + held))
        if not schedule.n_spilled:
            return replace(needs, driver=needs.driver + held)
        # With a sample on disk, no rows are held during the passes.
        indices = SPILLED_ROW_BYTES * schedule.n_spilled
        return replace(needs, driver=needs.driver + indices, peak=needs.on_sample + indices)


def make_schedule(
    estimator: Estimator,
    dataset: Dataset,
    k: int,
    sample_size: int,
    *,
    mends_on_sample: bool = True,
    extra: float = 0,
    n_larger: int = 0,
    size_was_asked: bool = False,
) -> Schedule:
    """Check the estimator's n_init, tol, max_iter and max_passes, and size its samples.

    The start is found on `sample_size` rows. It is refined on `n_larger` on disk, if the matrix has
    four times as many. `extra` is the bytes that the method holds for each row of the sample.
    """
    most_spilled = int(LARGEST_SPILL // dataset.row_bytes)
    if not size_was_asked:
        sample_size = min(sample_size, most_spilled)
    most_indexed = memory_budget() // 16 // SPILLED_ROW_BYTES
    n_larger = min(n_larger, dataset.shape[0] // 4, most_spilled, most_indexed)
    # The sample, the parts that it is joined from or a scaled copy, and a copy to mend on.
    n_copies, fewest_rows = (3, 4 * k) if mends_on_sample else (2, 2 * k)
    max_passes = estimator.max_passes
    if max_passes is not None:
        # Resuming takes one pass to identify the data, and one to score the saved model.
        least = 1 if estimator.checkpoint is None else 2
        max_passes = parameters.count("max_passes", max_passes, least)
    return Schedule(
        parameters.count("n_init", estimator.n_init),
        None if estimator.tol is None else parameters.number("tol", estimator.tol),
        parameters.count("max_iter", estimator.max_iter),
        max(sample_size, fewest_rows),
        max_passes=max_passes,
        row_bytes=n_copies * dataset.row_bytes + 128 + extra,
        fewest_rows=fewest_rows,
        n_spilled=n_larger if n_larger >= LEAST_SPILL * sample_size else 0,
        mends_on_sample=mends_on_sample,
    )


def cheap_rows(dataset: Dataset) -> int:
    """Return how many rows fill SPARSE_SAMPLE_BYTES, or 0 if they are dense."""
    return int(SPARSE_SAMPLE_BYTES // dataset.row_bytes) if dataset.sparse else 0


def with_sample_in_memory(setup: Setup) -> Setup:
    """Return the setup with no sample on disk, and one in at most a quarter of the budget."""
    schedule = setup.schedule
    affordable = max(int(memory_budget() / 4 // schedule.row_bytes), schedule.fewest_rows)
    size = min(schedule.sample_size, affordable)
    return replace(setup, schedule=replace(schedule, sample_size=size, n_spilled=0))


def _within_budget(setup: Setup) -> Setup:
    """Move the sample to disk unless it is small beside the budget, and hold what fits of it."""
    schedule, needs, budget = setup.schedule, setup.needs, memory_budget()
    if setup.start is not None or schedule.from_start or schedule.entries_per_row is not None:
        return with_sample_in_memory(setup)
    n_rows = setup.matrix.shape[0]
    wanted, spare = min(schedule.sample_size, n_rows), budget - needs.driver - needs.task
    # A sample on disk is out of memory during the passes, so it may take more between them.
    room = min(budget / 2, spare / 1.5)
    held = max(min(wanted, int(room // schedule.row_bytes)), schedule.fewest_rows)
    if held >= n_rows:
        n_spilled = 0
    elif not schedule.n_spilled and held >= wanted and wanted * schedule.row_bytes <= spare / 8:
        return setup
    else:
        n_spilled = max(schedule.n_spilled, wanted, held)
    return replace(setup, schedule=replace(schedule, sample_size=held, n_spilled=n_spilled))


def plan_fit(
    estimator: Estimator, matrix: Matrix, last_pass: LastPass | None = None, **fit_params: Any
) -> Job[Fitted]:
    """The `_plan` of an estimator whose `_setup` takes the arguments of `fit`.

    `last_pass` gets the rows' results, if the last pass finds them.
    """
    setup = _within_budget(estimator._setup(matrix, **fit_params))
    rng = np.random.default_rng(parameters.seed_from(estimator.random_state))
    checkpoint = parameters.checkpoint_of(estimator, **setup.fit_arrays)
    record = None
    if last_pass is not None and setup.row_results is not None:
        results = partial(setup.row_results, setup)
        record = partial(last_pass.record, setup.dataset, setup.needs, results)

    def solver() -> Solver[Fitted]:
        context = replace(setup.context, checkpoint=checkpoint, last_pass=record)
        passes = PassCounter()
        with checkpoint or nullcontext():
            run = yield from fit(context, setup.method, setup.schedule, rng, setup.start)
        fitted = yield from finished(estimator, setup, run, passes.spent)
        if last_pass is not None:
            last_pass.finish(run.model, fitted.arrange)
        return fitted

    return Job(type(estimator).__name__, setup.dataset, setup.total_needs, solver())


def plan_update(estimator: Estimator, setup: Setup, memory: State) -> Job[Fitted]:
    """Return the job of `partial_fit`, given the saved totals of the old rows."""
    setup = with_sample_in_memory(setup)
    rng = np.random.default_rng(parameters.seed_from(estimator.random_state))

    def solver() -> Solver[Fitted]:
        passes = PassCounter()
        run = yield from add_rows(setup.context, setup.method, setup.schedule, memory, rng)
        return (yield from finished(estimator, setup, run, passes.spent))

    # The old rows' sums: as they were saved, regrouped, and under the current model.
    needs = setup.total_needs
    needs = replace(needs, driver=needs.driver + 3 * needs.summary)
    return Job(type(estimator).__name__, setup.dataset, needs, solver())


def finished(estimator: Estimator, setup: Setup, run: Run, n_passes: int) -> Solver[Fitted]:
    """Return all that a fit found, given where its iterations ended and how many passes it made."""
    assert setup.finish is not None
    own, schedule = (yield from setup.finish(setup, run)), setup.schedule
    notes = list(own.notes)
    if run.estimated:
        notes.append(FitWarning(ESTIMATED))
    meant_to_converge = schedule.tol != 0 or schedule.change_tol is not None
    if not run.converged and meant_to_converge and n_passes != schedule.max_passes:
        limit = f"had not converged after max_iter={schedule.max_iter} iterations"
        notes.append(NotConverged(f"{type(estimator).__name__} {limit}. Raise max_iter, or tol."))
    history = {"history": np.array(run.history), "n_iter": len(run.history)}
    values = {**history, "converged": bool(run.converged), **own.values}
    return Fitted(values, n_passes + own.n_passes, notes, own.arrange)


def score_rows(name: str, dataset: Dataset, method: Method, model: State, needs: Needs) -> Totals:
    """Return the totals of some rows under a fitted model, in one pass."""
    needs = replace(needs, driver=0, peak=0)
    return run_job(Job(name, dataset, needs, method.evaluate(model, "scoring"), rereads=False))

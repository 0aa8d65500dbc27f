"""A whole iterative fit: choose among starts on a sample, then finish on all the rows."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.combining import Allowance, immediately, on, together
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._solvers.iteration import Loop, Run
from mvca_dask._solvers.method import Method
from mvca_dask._solvers.rehearsal import Rehearsal, rehearse, repaired
from mvca_dask._solvers.resuming import resume
from mvca_dask._solvers.sampling import Sample
from mvca_dask._solvers.schedule import Schedule
from mvca_dask._solvers.spilled import SpilledSample

MOST_SPILLED_ITERATIONS = 50
# Each check that fails takes a pass, and mends many faults at once.
MOST_CHECKS = 32


def fit(
    context: Context,
    method: Method,
    schedule: Schedule,
    rng: np.random.Generator,
    start: State | None = None,
) -> Solver[Run]:
    """Fit from a given start by the textbook's steps, or else by way of a sample."""
    loop = loop_of(context, method, schedule)

    def solver() -> Solver[Run]:
        # Apart from the loop, so that the sample is freed before it.
        run = yield from _first_run(loop, schedule, rng, start)
        return (yield from loop.iterate(run))

    return loop.allowance.spent_by(solver())


def loop_of(context: Context, method: Method, schedule: Schedule) -> Loop:
    stopping = schedule.on_all(method.default_tols, context.shape[0])
    return Loop(
        context, method, stopping, allowance=Allowance(context.shape[0], schedule.max_passes)
    )


def _first_run(
    loop: Loop, schedule: Schedule, rng: np.random.Generator, start: State | None
) -> Solver[Run]:
    context, method = loop.context, loop.method
    with ExitStack() as files:
        # Drawing by weight takes a pass more.
        drawing = replace(context, weighted=context.weighted and loop.allowance.left > 2)
        sampling: Solver[Any] = immediately(None)
        spilled = None
        if start is None and schedule.n_spilled:
            spilled = files.enter_context(SpilledSample(drawing))
            sampling = spilled.fill(schedule.n_spilled, schedule.sample_size, rng)
        elif start is None:
            sampling = method.draw(drawing, schedule.sample_size, rng)
        # One read identifies the data for a checkpoint, and draws the sample.
        state, sample = yield from together([resume(context), sampling], context.shape[0])
        if state is not None:
            return (yield from loop.resumed(state))
        if start is not None:
            return (yield from loop.begin(start))
        if spilled is not None:
            return (yield from _from_spilled(loop, schedule, spilled, rng))
    starts = yield from on(sample.block, method.find_starts(sample, rng, schedule))
    if len(starts) == 1 and _starts_over(method, schedule, sample) and loop.allowance.left:
        return (yield from loop.begin(starts.pop()))
    best = yield from rehearse(method, schedule, sample, starts)
    checking = checked(loop, schedule, sample, best)
    del sample, starts, best
    return (yield from checking)


def _from_spilled(
    loop: Loop, schedule: Schedule, spilled: SpilledSample, rng: np.random.Generator
) -> Solver[Run]:
    """Converge on some rows in memory, then on all those in the file, and check the result."""
    method, rows = loop.method, spilled.stored.rows
    subsample = partial(spilled.subsample, schedule.sample_size, int(rng.integers(2**63)))
    sample = yield from subsample()
    if (pilot := method.pilot) is not None:
        # Most of the objective lies in the rows that are hard to fit, so half of the sample is
        # drawn by cost. Rounding the costs keeps the draw the same under any chunking.
        finding = pilot.find_starts(sample, rng, schedule)
        (rough,) = yield from on(sample.block, finding)
        del sample, finding
        costs = yield from on(spilled.stored, pilot.row_costs(rough))
        sample = yield from subsample(np.round(costs / (costs.mean() or 1)) + 1)
    starts = yield from on(sample.block, method.find_starts(sample, rng, schedule))
    model = (yield from rehearse(method, schedule, sample, starts)).model
    n_values, is_all = sample.block.rows.size, len(sample.block) == rows.shape[0]
    del sample, starts
    if not is_all and schedule.max_iter:
        stopping = schedule.on_spilled(method.default_tols, MOST_SPILLED_ITERATIONS)
        larger = Loop(Context(rows.shape), method, stopping, "on a larger sample, iteration")
        refining = larger.converge(method.generalise(model, n_values))
        del model
        model = (yield from on(spilled.stored, refining)).model
    model = method.generalise(model, int(rows.shape[0] * rows.entries_per_row))
    checking = _checked_on_all(loop, schedule, subsample, model)
    del model
    return (yield from checking)


def checked(loop: Loop, schedule: Schedule, sample: Sample, best: Rehearsal) -> Solver[Run]:
    """Return a rehearsed model with its totals on all the rows, repaired if they call for it."""
    method = loop.method
    if _starts_over(method, schedule, sample) and loop.allowance.left:
        return (yield from loop.begin(best.start))
    if sample.whole:
        assert best.run is not None
        return best.run
    model = method.generalise(best.model, sample.block.rows.size)
    checking = _checked_on_all(loop, schedule, partial(immediately, sample), model)
    del sample, best, model
    return (yield from checking)


def _checked_on_all(
    loop: Loop, schedule: Schedule, get_sample: Callable[[], Solver[Sample]], model: State
) -> Solver[Run]:
    """Score a sample's model on all the rows, and mend it until its worst rows show no more."""
    method, allowance = loop.method, loop.allowance
    if not allowance.left:
        block = (yield from get_sample()).block
        weights = block.counts * (loop.context.shape[0] / len(block))
        estimating = method.evaluate(model, "estimating the objective")
        totals = yield from on(replace(block, weights=weights), estimating)
        return Run(model, totals, estimated=True)
    if not method.repairs:
        del get_sample
    n_misfits = min(method.n_misfits, max(schedule.sample_size // 8, 1))
    checking = partial(loop.begin, phase="checking the sample's model", n_misfits=n_misfits)
    run = yield from checking(model)
    del model
    for _ in range(MOST_CHECKS):
        if run.totals.misfits is None:
            break
        if method.repairs:
            better = yield from repaired(method, schedule, get_sample, run, allowance.left > 1)
        else:
            better = method.relocate(run.model, run.totals)
        if better is None:
            break
        # A model with no sample may take a fifth of the budget, so its old sums are freed first.
        old = run if method.repairs else replace(run, totals=replace(run.totals, sums={}))
        del run
        run = yield from checking(better)
        if run.totals.objective >= old.totals.objective and (method.repairs or allowance.left):
            del run, better
            return old if method.repairs else (yield from loop.begin(old.model))
        del old
    return run


def _starts_over(method: Method, schedule: Schedule, sample: Sample) -> bool:
    """Whether the iterations that count must be real passes from the start itself."""
    return not method.learns_from_sample or (sample.whole and schedule.tol == 0)

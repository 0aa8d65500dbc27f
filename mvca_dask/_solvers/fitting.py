"""A whole iterative fit: choose among starts on a sample, then finish on all the rows."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.combining import Allowance, immediately, on, together
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._solvers.iteration import Loop, Run
from mvca_dask._solvers.method import Method
from mvca_dask._solvers.rehearsal import Rehearsal, rehearse, repaired
from mvca_dask._solvers.resuming import resume
from mvca_dask._solvers.sampling import Sample, draw, random_rows
from mvca_dask._solvers.schedule import Schedule, Stopping
from mvca_dask._solvers.spilled import SpilledSample

N_MISFITS = 256
MOST_SPILLED_ITERATIONS = 50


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
    context, method, n_rows = loop.context, loop.method, loop.context.shape[0]
    with ExitStack() as files:
        # One read identifies the data for a checkpoint, and draws the samples.
        first: list[Solver[Any]] = [resume(context), immediately(None)]
        spilled = None
        if start is None:
            # Drawing by weight takes a pass more.
            drawing = replace(context, weighted=context.weighted and loop.allowance.left > 2)
            first[1] = draw(drawing, schedule.sample_size, rng)
        if start is None and schedule.n_spilled:
            spilled = files.enter_context(SpilledSample(context))
            index = random_rows(n_rows, schedule.n_spilled, rng)
            first.append(spilled.fill(index, schedule.sample_size))
        state, sample, *_ = yield from together(first, n_rows)
        if state is not None:
            return (yield from loop.resumed(state))
        if start is not None:
            return (yield from loop.begin(start))
        starts = yield from on(sample.block, method.find_starts(sample, rng, schedule))
        if len(starts) == 1 and _starts_over(method, schedule, sample) and loop.allowance.left:
            return (yield from loop.begin(starts.pop()))
        best = yield from rehearse(method, schedule, sample, starts)
        del starts
        if spilled is not None:
            stopping = Stopping(method.default_tols.passes, MOST_SPILLED_ITERATIONS)
            larger = Loop(Context(context.shape), method, stopping, "on a larger sample, iteration")
            best.model = (yield from spilled.running(larger.converge(best.model))).model
    checking = checked(loop, schedule, sample, best)
    del sample, best
    return (yield from checking)


def checked(loop: Loop, schedule: Schedule, sample: Sample, best: Rehearsal) -> Solver[Run]:
    """Return a rehearsed model with its totals on all the rows, repaired if they call for it."""
    method = loop.method
    model = best.model if sample.whole else method.generalise(best.model, sample.block)
    if sample.whole and not (_starts_over(method, schedule, sample) and loop.allowance.left):
        assert best.run is not None
        return best.run
    if not loop.allowance.left:
        weights = sample.block.counts * (loop.context.shape[0] / len(sample.block))
        estimating = method.evaluate(model, "estimating the objective")
        totals = yield from on(replace(sample.block, weights=weights), estimating)
        return Run(model, totals, estimated=True)
    if _starts_over(method, schedule, sample):
        return (yield from loop.begin(best.start))
    if not method.repairs or loop.allowance.left < 2:
        del sample, best
        return (yield from loop.begin(model))
    n_misfits = max(1, min(N_MISFITS, schedule.sample_size // 8))
    run = Run(model, (yield from method.evaluate(model, "checking the sample's model", n_misfits)))
    better = yield from repaired(method, schedule, sample, run, loop.allowance.left > 1)
    if better is not None:
        trial = yield from loop.begin(method.generalise(better, sample.block))
        return trial if trial.totals.objective < run.totals.objective else run
    return run


def _starts_over(method: Method, schedule: Schedule, sample: Sample) -> bool:
    """Whether the iterations that count must be real passes from the start itself."""
    return not method.learns_from_sample or (sample.whole and schedule.tol == 0)

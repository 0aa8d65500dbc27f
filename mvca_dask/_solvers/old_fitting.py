# TEMPORARY
"""A whole iterative fit: choose among starts on a sample, then finish on all the rows.

Work on a sample: converging the starts side by side, and mending what the sample missed.

Resuming from a checkpoint, which knows its data by values alone, however they are stored.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State, stack_blocks
from mvca_dask._core.passes import Allowance, Context, Reduction, Solver, immediately, on, together
from mvca_dask._solvers.old_iteration import Loop, Run
from mvca_dask._solvers.old_method import Method, Schedule, Stopping
from mvca_dask._solvers.sampling import Sample
from mvca_dask._solvers.old_spilled import SpilledSample

# The worst rows get a second look if they hold this share of the objective, and the very worst
# costs this many times the mean.
MISFIT_SHARE = 0.002
MISFIT_RATIO = 10
MOST_REPAIRS = 8
# With one pass left, a repair takes the place of a step, so it must gain more than steps do.
WORTH_A_STEP = 0.02


@dataclass
class Rehearsal:
    """The best start, and where it led on the sample."""

    start: State
    model: State
    #: None where nothing would have used the totals.
    run: Run | None


def rehearse(
    method: Method, schedule: Schedule, sample: Sample, starts: list[State]
) -> Solver[Rehearsal]:
    """Converge every start on the sample, side by side where they fit, and return the best."""
    stopping = schedule.on_sample(method.default_tols, sample.whole)
    if len(starts) == 1 and not sample.whole:
        found = yield from on(
            sample.block, method.approach(starts[0], sample.block, False, stopping)
        )
        if found[2]:
            return Rehearsal(starts[0], found[0], None)
        run = yield from on(sample.block, _continued(method, found, sample.block, stopping))
        return Rehearsal(starts[0], run.model, run)
    best, least = None, 0.0
    for first in range(0, len(starts), schedule.starts_at_once):
        some = starts[first : first + schedule.starts_at_once]
        # To the engine a new block is a new sample, so it frees what the starts before kept.
        block = replace(sample.block)
        solvers = (_settled(method, start, block, sample.whole, stopping) for start in some)
        runs = yield from on(block, together(solvers, len(block)))
        for start, run in zip(some, runs, strict=True):
            # Starts that reach one optimum differ by rounding, which must not choose among them.
            if best is None or run.totals.objective < (1 - 1e-6) * least:
                best, least = Rehearsal(start, run.model, run), run.totals.objective
    assert best is not None
    return best


def repaired(
    method: Method,
    schedule: Schedule,
    get_sample: Callable[[], Solver[Sample]],
    run: Run,
    passes_to_spare: bool,
) -> Solver[State | None]:
    """Return a better model if the rows fitted worst show something that the sample missed."""
    totals, misfits = run.totals, run.totals.misfits
    assert misfits is not None
    share = MISFIT_SHARE if passes_to_spare else WORTH_A_STEP
    if (
        misfits.costs @ misfits.block.counts <= share * totals.objective
        or misfits.costs.max() <= MISFIT_RATIO * totals.objective / totals.weight
    ):
        return None
    drawn = (yield from get_sample()).block
    drawn = replace(drawn, weights=drawn.counts * (totals.weight / drawn.counts.sum()))
    enlarged = stack_blocks([drawn, misfits.block])
    del drawn
    stopping = schedule.on_sample(method.default_tols, whole=False)
    best = unmended = yield from on(
        enlarged, _settled(method, run.model, enlarged, False, stopping)
    )
    for _ in range(MOST_REPAIRS):
        start = method.repair(best.model, enlarged, misfits.block)
        if start is None:
            break
        trial = yield from on(enlarged, _settled(method, start, enlarged, False, stopping))
        if trial.totals.objective > (1 - MISFIT_SHARE / 4) * best.totals.objective:
            break
        best = trial
    if best is unmended:
        # Converging anew on few rows loses what more rows taught, so it must gain on the misfits.
        scoring = method.evaluate(best.model, "scoring the worst rows")
        left = (yield from on(misfits.block, scoring)).objective
        if not passes_to_spare or left > misfits.costs @ misfits.block.counts / 2:
            return None
    return method.generalise(best.model, enlarged.rows.size)


def _settled(
    method: Method, model: State, sample: Block, whole: bool, stopping: Stopping
) -> Solver[Run]:
    found = yield from method.approach(model, sample, whole, stopping)
    return (yield from _continued(method, found, sample, stopping))


def _continued(
    method: Method, found: tuple[State, list[float], bool], sample: Block, stopping: Stopping
) -> Solver[Run]:
    """Converge on the sample from where `Method.approach` ended."""
    model, history, converged = found
    loop = Loop(Context.of(sample), method, stopping, "on a sample, iteration")
    run = yield from loop.begin(model)
    run.history, run.converged = [*history[:-1], run.totals.objective][: len(history)], converged
    return (yield from loop.iterate(run))


VALUES_AT_ONCE = 2**16
ODD = np.uint64(0x9E3779B97F4A7C15)


def resume(context: Context) -> Solver[State | None]:
    """Return the state of an interrupted run of this fit, if there is one."""
    if context.checkpoint is None:
        return None
    digest = yield Reduction(digest_block, add_digests, phase="identifying the data")
    return context.checkpoint.open(f"{context.shape[0]}x{context.shape[1]}-{digest:016x}")


def digest_block(block: Block) -> int:
    weights = [] if block.weights is None else [block.weights[:, None]]
    parts = [block.rows, *weights, *(block.sides[name] for name in sorted(block.sides))]
    total = sum((2 * index + 1) * _digest(rows, block.start) for index, rows in enumerate(parts))
    return total % 2**64


def add_digests(first: int, second: int) -> int:
    return (first + second) % 2**64


def _digest(rows: Rows, first_row: int) -> int:
    """Sum a hash of each value times a hash of its place. Zeros add nothing."""
    values = rows.data if sp.issparse(rows) else rows.reshape(-1)
    total = 0
    for start in range(0, len(values), VALUES_AT_ONCE):
        some = values[start : start + VALUES_AT_ONCE].astype(np.float64)
        places = np.arange(start, start + len(some))
        if sp.issparse(rows):
            row = rows.indptr.searchsorted(places, "right") - 1
            places = row * rows.shape[1] + rows.indices[places]
        places = (places + first_row * rows.shape[1] + 1).astype(np.uint64)
        total += int(np.dot(_mixed(some.view(np.uint64)), _mixed(places) | np.uint64(1)))
    return total


def _mixed(bits: Array) -> Array:
    half = np.uint64(32)
    bits = (bits ^ (bits >> half)) * ODD
    return np.asarray(bits ^ (bits >> half))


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

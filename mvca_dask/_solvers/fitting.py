"""A whole iterative fit: choose among starts on a sample, then finish on all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from mvca_dask._core.block import Block, State, stack_blocks
from mvca_dask._core.combining import on, together
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._solvers.iteration import Run, converge, iterate
from mvca_dask._solvers.method import Method
from mvca_dask._solvers.resuming import resume
from mvca_dask._solvers.sampling import Sample, draw
from mvca_dask._solvers.schedule import Schedule, Stopping

N_MISFITS = 256
# The worst rows get a second look if they hold this share of the objective, and the very worst
# costs this many times the mean.
MISFIT_SHARE = 0.002
MISFIT_RATIO = 10
MOST_REPAIRS = 8


@dataclass(frozen=True)
class Rehearsal:
    """The best start, and where it led on the sample."""

    start: State
    run: Run


def fit(
    context: Context,
    method: Method,
    schedule: Schedule,
    rng: np.random.Generator,
    start: State | None = None,
) -> Solver[Run]:
    """Fit from a given start by the textbook's steps, or else by way of a sample."""
    stopping = schedule.on_all(method.default_tols, context.shape[0])
    if (state := (yield from resume(context))) is not None:
        run = yield from Run.from_state(state, method)
        return (yield from iterate(context, method, run, stopping, "iteration"))
    if start is not None:
        return (yield from converge(context, method, start, stopping, "iteration"))
    sample = yield from draw(context, schedule.sample_size, rng)
    starts = yield from on(sample.block, method.find_starts(sample, rng, schedule))
    if len(starts) == 1 and _starts_over(method, schedule, sample):
        return (yield from converge(context, method, starts[0], stopping, "iteration"))
    best = yield from rehearse(method, schedule, sample, starts)
    return (yield from finish(context, method, schedule, sample, best))


def rehearse(
    method: Method, schedule: Schedule, sample: Sample, starts: list[State]
) -> Solver[Rehearsal]:
    """Converge every start on the sample, side by side where they fit, and return the best."""
    stopping = schedule.on_sample(method.default_tols, sample.whole)
    best = None
    for first in range(0, len(starts), schedule.starts_at_once):
        some = starts[first : first + schedule.starts_at_once]
        # To the engine a new block is a new sample, so it frees what the starts before kept.
        block = replace(sample.block)
        solvers = (
            _settle(method, start, block, sample.whole, stopping, "starts on a sample, iteration")
            for start in some
        )
        runs = yield from on(block, together(solvers, len(block)))
        for start, run in zip(some, runs, strict=True):
            # Starts that reach one optimum differ by rounding, which must not choose among them.
            if best is None or run.totals.objective < (1 - 1e-6) * best.run.totals.objective:
                best = Rehearsal(start, run)
    assert best is not None
    return best


def finish(
    context: Context, method: Method, schedule: Schedule, sample: Sample, best: Rehearsal
) -> Solver[Run]:
    """Carry a rehearsed model to convergence on all the rows."""
    stopping = schedule.on_all(method.default_tols, context.shape[0])
    if _starts_over(method, schedule, sample):
        return (yield from converge(context, method, best.start, stopping, "iteration"))
    if sample.whole:
        context.save(best.run.to_state, force=True)
        return best.run
    n_misfits = max(1, min(N_MISFITS, schedule.sample_size // 8))
    model = best.run.model
    run = Run(model, (yield from method.evaluate(model, "checking the sample's model", n_misfits)))
    if (repaired := (yield from _repaired(method, schedule, sample, run))) is not None:
        totals = yield from method.evaluate(repaired, "checking the repaired model")
        if totals.objective < run.totals.objective:
            run = Run(repaired, totals)
    return (yield from iterate(context, method, run, stopping, "iteration"))


def _settle(
    method: Method, model: State, sample: Block, whole: bool, stopping: Stopping, phase: str
) -> Solver[Run]:
    """Converge a model on the sample that the caller runs this over."""
    model, history, converged = yield from method.approach(model, sample, whole, stopping)
    run = Run(model, (yield from method.evaluate(model, f"{phase} 0")), history, converged)
    history[-1:] = [run.totals.objective] * bool(history)
    return (yield from iterate(Context.of(sample), method, run, stopping, phase))


def _starts_over(method: Method, schedule: Schedule, sample: Sample) -> bool:
    """Whether the iterations that count must be real passes from the start itself."""
    return not method.learns_from_sample or (sample.whole and schedule.tol == 0)


def _repaired(method: Method, schedule: Schedule, sample: Sample, run: Run) -> Solver[State | None]:
    """Return a better model if the rows fitted worst show something that the sample missed."""
    totals, misfits = run.totals, run.totals.misfits
    assert misfits is not None
    if (
        misfits.costs @ misfits.block.counts <= MISFIT_SHARE * totals.objective
        or misfits.costs[0] <= MISFIT_RATIO * totals.objective / totals.weight
    ):
        return None
    counts = sample.block.counts
    drawn = replace(sample.block, weights=counts * (totals.weight / counts.sum()))
    enlarged = stack_blocks([drawn, misfits.block])
    stopping = schedule.on_sample(method.default_tols, whole=False)

    def settled(model: State, phase: str) -> Solver[Run]:
        return on(enlarged, _settle(method, model, enlarged, False, stopping, phase))

    best = yield from settled(run.model, "with the worst rows, iteration")
    for _ in range(MOST_REPAIRS):
        start = method.repair(best.model, enlarged, misfits.block)
        if start is None:
            break
        trial = yield from settled(start, "repairing, iteration")
        if trial.totals.objective > (1 - MISFIT_SHARE / 4) * best.totals.objective:
            break
        best = trial
    return best.model

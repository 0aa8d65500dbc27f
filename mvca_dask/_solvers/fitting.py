"""A whole iterative fit: choose among starts on a sample, then finish on all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from mvca_dask._core.block import Passes, State, stack_blocks
from mvca_dask._solvers.iteration import Run, Stopping, converge, iterate
from mvca_dask._solvers.method import Method
from mvca_dask._solvers.sampling import Sample, draw

N_MISFITS = 256
# The worst rows get a second look if they hold this share of the objective, and the very worst
# costs this many times the mean.
MISFIT_SHARE = 0.002
MISFIT_RATIO = 10
MOST_REPAIRS = 8


@dataclass(frozen=True)
class Schedule:
    """How long to work, and on how many rows at first."""

    n_init: int
    tol: float | None
    max_iter: int
    sample_size: int
    change_tol: float | None = None

    def on_sample(self, method: Method, whole: bool) -> Stopping:
        for_whole, for_sample, _ = method.default_tols
        if whole:
            return Stopping(self.tol or for_whole, self.max_iter, self.change_tol)
        return Stopping(min(self.tol or for_sample, for_sample), self.max_iter)

    def on_all(self, method: Method, n_rows: int) -> Stopping:
        default = method.default_tols[0 if n_rows <= self.sample_size else 2]
        return Stopping(default if self.tol is None else self.tol, self.max_iter, self.change_tol)


@dataclass(frozen=True)
class Rehearsal:
    """The best start, and where it led on the sample."""

    start: State
    run: Run


def fit(
    passes: Passes,
    method: Method,
    schedule: Schedule,
    rng: np.random.Generator,
    start: State | None = None,
) -> Run:
    """Fit from a given start by the textbook's steps, or else by way of a sample."""
    stopping = schedule.on_all(method, passes.shape[0])
    if (state := passes.resume()) is not None:
        return iterate(passes, method, Run.from_state(state, passes, method), stopping, "iteration")
    if start is not None:
        return converge(passes, method, start, stopping, "iteration")
    sample = draw(passes, schedule.sample_size, rng)
    starts = method.starts(sample.block, rng, schedule.n_init)
    if len(starts) == 1 and _starts_over(passes, method, schedule, sample):
        return converge(passes, method, starts[0], stopping, "iteration")
    best = rehearse(passes, method, schedule, sample, starts)
    return finish(passes, method, schedule, sample, best)


def rehearse(
    passes: Passes, method: Method, schedule: Schedule, sample: Sample, starts: list[State]
) -> Rehearsal:
    """Converge every start on the sample, and return the best."""
    stopping = schedule.on_sample(method, sample.whole)
    best = None
    for number, start in enumerate(starts, 1):
        with passes.over(sample.block) as few:
            run = converge(few, method, start, stopping, f"start {number} on a sample, iteration")
        # Starts that reach one optimum differ by rounding, which must not choose among them.
        if best is None or run.totals.objective < (1 - 1e-6) * best.run.totals.objective:
            best = Rehearsal(start, run)
    assert best is not None
    return best


def finish(
    passes: Passes, method: Method, schedule: Schedule, sample: Sample, best: Rehearsal
) -> Run:
    """Carry a rehearsed model to convergence on all the rows."""
    stopping = schedule.on_all(method, passes.shape[0])
    if _starts_over(passes, method, schedule, sample):
        return converge(passes, method, best.start, stopping, "iteration")
    if sample.whole:
        return best.run
    n_misfits = max(1, min(N_MISFITS, schedule.sample_size // 8))
    model = best.run.model
    run = Run(model, method.evaluate(passes, model, "checking the sample's model", n_misfits))
    if (repaired := _repaired(passes, method, schedule, sample, run)) is not None:
        totals = method.evaluate(passes, repaired, "checking the repaired model")
        if totals.objective < run.totals.objective:
            run = Run(repaired, totals)
    return iterate(passes, method, run, stopping, "iteration")


def _starts_over(passes: Passes, method: Method, schedule: Schedule, sample: Sample) -> bool:
    """Whether the iterations that count must be real passes from the start itself."""
    exact = schedule.tol == 0 or passes.checkpointed
    return not method.learns_from_sample or (sample.whole and exact)


def _repaired(
    passes: Passes, method: Method, schedule: Schedule, sample: Sample, run: Run
) -> State | None:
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
    stopping = schedule.on_sample(method, whole=False)
    with passes.over(enlarged) as few:
        best = converge(few, method, run.model, stopping, "with the worst rows, iteration")
        for _ in range(MOST_REPAIRS):
            start = method.repair(best.model, enlarged, misfits.block)
            if start is None:
                break
            trial = converge(few, method, start, stopping, "repairing, iteration")
            if trial.totals.objective > (1 - MISFIT_SHARE / 4) * best.totals.objective:
                break
            best = trial
    return best.model

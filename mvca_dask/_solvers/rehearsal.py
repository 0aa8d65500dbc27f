"""Work on a sample: converging the starts side by side, and mending what the sample missed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mvca_dask._core.block import Block, State, stack_blocks
from mvca_dask._core.combining import on, together
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._solvers.iteration import Loop, Run
from mvca_dask._solvers.method import Method
from mvca_dask._solvers.sampling import Sample
from mvca_dask._solvers.schedule import Schedule, Stopping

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

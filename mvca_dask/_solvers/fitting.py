"""A whole iterative fit, for any `Method`.

1. One pass draws a sample of the rows.
2. Each start converges on the sample. If there is a larger one on disk, the best goes on there.
3. One pass scores that model on all the rows. The method may mend it from those it fits worst.
4. Passes over all the rows update the model until the objective settles, with checkpoints.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State
from mvca_dask._core.passes import Context, PassCounter, Reduction, Solver, once, solve_on, together
from mvca_dask._core.process import map_workers, on_worker, show_objective
from mvca_dask._solvers.method import Method, Schedule, Stopping, Totals, part_of
from mvca_dask._solvers.sampling import Sample, draw, draw_by_length
from mvca_dask._solvers.spilled import SpilledSample, spill

MOST_SPILLED_ITERATIONS = 50
# How often a model may be mended. Each time takes a pass, and can mend many faults.
MOST_MENDS = 32
# A later start must beat an earlier one by this share, so that rounding does not choose.
TIE = 1e-6
# The data is hashed so many values at a time, with this odd multiplier.
VALUES_AT_ONCE = 2**16
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Run:
    """A model on its way to convergence, with its totals."""

    model: State
    totals: Totals
    #: The objective after each iteration, so the last is the model's own.
    history: list[float] = field(default_factory=list)
    converged: bool = False
    #: The last update before momentum was added to it, and how much momentum to add next.
    before: State | None = None
    momentum: float = 0.5
    #: Whether the totals are estimated from the sample, because no pass was left.
    estimated: bool = False

    def to_state(self) -> State:
        """Return what a checkpoint holds. The totals are found again by a pass."""
        return {
            "history": np.array(self.history),
            "converged": np.array(self.converged),
            "stride": np.array(self.momentum),
            **{f"model_{name}": array for name, array in self.model.items()},
            **{f"before_{name}": array for name, array in (self.before or {}).items()},
        }


@dataclass(frozen=True)
class Loop:
    """Updates a model and makes a pass to score it, until the objective has settled."""

    context: Context
    method: Method
    stopping: Stopping
    phase: str = "iteration"
    passes: PassCounter = field(default_factory=PassCounter)
    #: For `partial_fit`: gives the totals of the earlier rows under a model, to add to each pass.
    old_totals: Callable[[State], Totals] | None = None

    def begin(self, model: State, phase: str = "", n_worst: int = 0) -> Solver[Run]:
        """Score a model. The worst rows are collected only if a pass would be left to use them."""
        n_worst = n_worst if self.passes.left > 1 else 0
        return Run(model, (yield from self._evaluate(model, phase or f"{self.phase} 0", n_worst)))

    def resumed(self, state: State) -> Solver[Run]:
        model, before = part_of(state, "model_"), part_of(state, "before_")
        totals = yield from self._evaluate(model, "resuming")
        history, converged = state["history"].tolist(), bool(state["converged"])
        return Run(model, totals, history, converged, before or None, float(state["stride"]))

    def converge(
        self, model: State, history: Sequence[float] = (), converged: bool = False
    ) -> Solver[Run]:
        """Iterate from a model. `history` and `converged` are those of `Method.refine`."""
        run = yield from self.begin(model)
        del model
        run.converged = converged
        if history:
            run.history = [*history[:-1], run.totals.objective]
        return (yield from self.iterate(run))

    def iterate(self, run: Run) -> Solver[Run]:
        """Advance a run until it converges, or reaches the limit on iterations or on passes."""
        self.context.save(run.to_state)
        while not run.converged and len(run.history) < self.stopping.max_iter and self.passes.left:
            show_objective(before := run.totals.objective)
            overshot = yield from self._step(run, f"{self.phase} {len(run.history) + 1}")
            run.history.append(run.totals.objective)
            # A step whose momentum was refused is short for that reason, and proves nothing.
            if not overshot or run.momentum < 0.1:
                run.converged = self._has_settled(before, run.totals)
            self.context.save(run.to_state)
        run.converged &= math.isfinite(run.totals.objective)
        self.context.save(run.to_state, force=True)
        return run

    def _step(self, run: Run, phase: str) -> Solver[bool]:
        """Take one step that does not raise the objective. Return whether momentum overshot."""
        method = self.method
        if self.passes.left > 1 and self.old_totals is None:
            plain = yield from method.advance(run.model, run.totals, self.context)
        else:
            plain = method.update(run.model, run.totals)
        # Free the old model and its sums: with thousands of clusters they take half the budget.
        run.model, run.totals = plain, replace(run.totals, sums={}, worst=None)
        extrapolated = None
        if self.passes.left > 1:
            extrapolated = method.extrapolate(plain, run.before or plain, run.momentum)
        overshot = extrapolated is not None
        if extrapolated is not None:
            run.before = plain
            totals = yield from self._evaluate(extrapolated, phase)
            if totals.objective <= run.totals.objective:
                run.model, run.totals = extrapolated, totals
                run.momentum = min(1.1 * run.momentum, 1.0)
                return False
            run.momentum /= 1.5
            del extrapolated, totals
        run.totals = yield from self._evaluate(plain, phase)
        return overshot

    def _evaluate(self, model: State, phase: str, n_worst: int = 0) -> Solver[Totals]:
        """Make a pass. If it is the last allowed, `Context.last_pass` shares it."""
        evaluating = self.method.evaluate(model, phase, n_worst)
        if self.passes.left == 1 and self.context.last_pass is not None:
            both = [evaluating, self.context.last_pass(model)]
            totals: Totals = (yield from together(both))[0]
        else:
            totals = yield from evaluating
        return totals if self.old_totals is None else totals + self.old_totals(model)

    def _has_settled(self, before: float, after: Totals) -> bool:
        tol, change_tol = self.stopping.tol, self.stopping.change_tol
        if not math.isfinite(before + after.objective):
            return False
        if change_tol is not None:
            return after.change <= change_tol
        small = abs(before - after.objective) <= tol * before or after.objective <= after.floor
        return tol > 0 and small


def loop_of(context: Context, method: Method, schedule: Schedule) -> Loop:
    """Return the loop over all the rows. Call it inside a solver, whose passes it then counts."""
    passes = PassCounter(limit=schedule.max_passes)
    return Loop(context, method, schedule.on_all(context.shape[0]), passes=passes)


def converge_on(
    sample: Block,
    method: Method,
    stopping: Stopping,
    model: State,
    history: Sequence[float] = (),
    converged: bool = False,
) -> Run:
    """Like `Loop.converge`, on rows that are in memory."""
    loop = Loop(Context.of(sample), method, stopping, "on a sample, iteration")
    return solve_on(sample, loop.converge(model, history, converged))


@dataclass
class SampleFit:
    """The best start, and the model to which it converged on the sample."""

    start: State
    model: State
    #: None if the model was never scored, because nothing needed its totals.
    run: Run | None


def fit_sample(
    method: Method, schedule: Schedule, sample: Sample, starts: list[State]
) -> SampleFit:
    """Converge each start on the sample, and return the best."""
    stopping, must_score = schedule.on_sample(sample.whole), len(starts) > 1 or sample.whole
    fits = map_workers(partial(_fit_start, method, stopping, sample, must_score), starts)
    best, least = None, math.inf
    for start, (model, run) in zip(starts, fits, strict=True):
        objective = 0.0 if run is None else run.totals.objective
        if best is None or objective < (1 - TIE) * least:
            best, least = SampleFit(start, model, run), objective
    assert best is not None
    return best


def _fit_start(
    method: Method, stopping: Stopping, sample: Sample, must_score: bool, start: State
) -> tuple[State, Run | None]:
    model, history, converged = method.refine(start, sample.block, sample.whole, stopping)
    if converged and not must_score:
        return model, None
    run = converge_on(sample.block, method, stopping, model, history, converged)
    return run.model, run


def find_starts(
    method: Method, schedule: Schedule, sample: Block, rng: np.random.Generator
) -> tuple[list[State], np.random.Generator]:
    """Return a method's starts, and the generator to go on with: a worker advances a copy."""

    def find() -> tuple[list[State], np.random.Generator]:
        return method.starts(sample, rng, schedule), rng

    return find() if method.shares_out_starts else on_worker(find)


def draw_sample(context: Context, schedule: Schedule, rng: np.random.Generator) -> Solver[Sample]:
    """Draw the sample into memory."""
    if schedule.entries_per_row is None:
        return draw(context, schedule.sample_size, rng)
    return draw_by_length(context, schedule.sample_size, schedule.entries_per_row, rng)


# The functions below `del` what they have handed on. A generator's variables live on during its
# passes, and the memory budget assumes that a sample or a model is freed once it has served.


def fit(
    context: Context,
    method: Method,
    schedule: Schedule,
    rng: np.random.Generator,
    start: State | None = None,
) -> Solver[Run]:
    """Fit from a checkpoint if there is one, or else from `start`, or else from a sample."""
    loop = loop_of(context, method, schedule)
    # Drawing by weight takes one more pass.
    drawing = replace(context, weighted=context.weighted and loop.passes.left > 2)
    # One read identifies the data for the checkpoint, and draws the sample.
    solvers: list[Solver[Any]] = [resume(context)]
    if start is None and schedule.n_spilled:
        solvers.append(spill(drawing, schedule.n_spilled, schedule.sample_size, rng))
    elif start is None:
        solvers.append(draw_sample(drawing, schedule, rng))
    state, *drawn = yield from together(solvers)
    if state is not None:
        first = loop.resumed(state)
    elif start is not None:
        first = loop.begin(start)
    elif schedule.n_spilled:
        first = _from_spilled(loop, schedule, drawn[0], rng)
    else:
        sample = drawn.pop()
        starts, rng = find_starts(method, schedule, sample.block, rng)
        if len(starts) == 1 and _begins_at_start(loop, schedule, sample):
            best = SampleFit(starts[0], starts[0], None)
        else:
            best = fit_sample(method, schedule, sample, starts)
        first = _after_sample(loop, schedule, sample, best)
        del sample, starts, best
    del state, drawn
    run = yield from first
    return (yield from loop.iterate(run))


def fit_from_sample(
    context: Context, method: Method, schedule: Schedule, sample: Sample, best: SampleFit
) -> Solver[Run]:
    """Finish a fit on all the rows, given its sample and the best model for that."""
    loop = loop_of(context, method, schedule)
    run = yield from _after_sample(loop, schedule, sample, best)
    return (yield from loop.iterate(run))


# The next two do their work on the sample at once, and return the solver for the first passes.


def _after_sample(loop: Loop, schedule: Schedule, sample: Sample, best: SampleFit) -> Solver[Run]:
    if _begins_at_start(loop, schedule, sample):
        return loop.begin(best.start)
    if sample.whole:
        assert best.run is not None
        return _as_solver(best.run)
    model = loop.method.generalise(best.model, sample.block.rows.size)
    return _check_and_mend(loop, schedule, lambda: sample.block, model)


def _from_spilled(
    loop: Loop, schedule: Schedule, spilled: SpilledSample, rng: np.random.Generator
) -> Solver[Run]:
    method = loop.method
    subsample = partial(spilled.subsample, schedule.sample_size, int(rng.integers(2**63)))
    sample = subsample()
    if (pilot := schedule.pilot) is not None:
        # Most of the objective lies in the rows that are hard to fit, so half of the sample is
        # drawn by cost. Rounding the costs keeps the draw the same under any chunking.
        (rough,), rng = find_starts(pilot, schedule, sample.block, rng)
        del sample
        scoring = Reduction(partial(_row_costs, pilot, rough), phase="scoring the rows")
        costs = np.concatenate(spilled.solve(once(scoring)))
        sample = subsample(np.round(costs / (costs.mean() or 1)) + 1)
    starts, rng = find_starts(method, schedule, sample.block, rng)
    model = fit_sample(method, schedule, sample, starts).model
    n_values, is_all = sample.block.rows.size, len(sample.block) == spilled.context.shape[0]
    del sample, starts
    if not is_all:
        tol = schedule.default_tols.spilled or schedule.default_tols.passes
        stopping = Stopping(tol, min(MOST_SPILLED_ITERATIONS, schedule.max_iter))
        larger = Loop(spilled.context, method, stopping, "on a larger sample, iteration")
        converging = larger.converge(method.generalise(model, n_values))
        del model
        model = spilled.solve(converging).model
    model = method.generalise(model, spilled.n_values)
    return _check_and_mend(loop, schedule, lambda: subsample().block, model)


def _check_and_mend(
    loop: Loop, schedule: Schedule, get_sample: Callable[[], Block], model: State
) -> Solver[Run]:
    """Score a sample's model on all the rows, and mend it for as long as that helps."""
    method, passes = loop.method, loop.passes
    if not passes.left:
        block = get_sample()
        block = replace(block, weights=block.counts * (loop.context.shape[0] / len(block)))
        totals = solve_on(block, method.evaluate(model, "estimating the objective"))
        return Run(model, totals, estimated=True)
    n_worst = min(schedule.n_worst, max(schedule.sample_size // 8, 1))
    kept_sample = get_sample if n_worst and schedule.mends_on_sample else None
    del get_sample
    check = partial(loop.begin, phase="checking the sample's model", n_worst=n_worst)
    run = yield from check(model)
    del model
    for _ in range(MOST_MENDS):
        if run.totals.worst is None:
            break
        mended = method.mend(run.model, run.totals, schedule, kept_sample, passes.left)
        if mended is None:
            break
        old = run
        if kept_sample is None:
            # The budget has no room for two sets of sums. Going back then takes another pass.
            old.totals = replace(old.totals, sums={})
        run = yield from check(mended)
        if run.totals.objective >= old.totals.objective:
            if kept_sample is not None:
                return old
            if passes.left:
                del run, mended
                return (yield from loop.begin(old.model))
        del old
    return run


def _begins_at_start(loop: Loop, schedule: Schedule, sample: Sample) -> bool:
    """Whether to drop the sample's iterations. With tol=0, all `max_iter` must be real ones."""
    wanted = schedule.from_start or (sample.whole and schedule.tol == 0)
    return wanted and loop.passes.left > 0


def _as_solver(run: Run) -> Solver[Run]:
    yield from ()
    return run


def _row_costs(method: Method, model: State, block: Block) -> list[Array]:
    costs: list[Array] = []
    method.accumulator(model, costs).add(replace(block, memo=None))
    return costs


def resume(context: Context) -> Solver[State | None]:
    """Return the state that an interrupted run of this fit saved, if there is one.

    A pass identifies the data by its values, however they are chunked or stored.
    """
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
    """Sum a hash of each value times a hash of its place. Zeros add nothing, stored or not."""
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
    bits = (bits ^ (bits >> half)) * MULTIPLIER
    return np.asarray(bits ^ (bits >> half))

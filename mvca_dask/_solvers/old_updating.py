# TEMPORARY
"""Adding rows to a model whose old rows are known only by their totals.

The old rows keep their memberships or scores, as in Neal and Hinton's incremental EM. So the
objective is at least what those rows would give if they were read again.

New rows may show that the old model spent its clusters or components badly, which no small step
mends. A few weighted rows then stand in for the old ones, and the fit starts afresh on a sample.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, stack_blocks
from mvca_dask._core.passes import Context, Solver, on, together
from mvca_dask._solvers.old_fitting import loop_of, rehearse
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.old_method import Method, Schedule, Summing, Totals
from mvca_dask._solvers.sampling import Sample, draw

MODEL, SUM = "model_", "sum_"
# A fresh start renames some clusters, so it must lower the objective by this share.
LEAST_GAIN = 0.01


def add_rows(
    context: Context,
    method: Method,
    schedule: Schedule,
    memory: State,
    rng: np.random.Generator,
) -> Solver[Run]:
    """Fit the rows of the context together with those that a model remembers."""
    updating = Updating(method, *recalled(memory))
    # The new rows can move the objective only by their own share of it.
    share = context.shape[0] / (context.shape[0] + updating.old.weight)
    tol = method.default_tols.passes if schedule.tol is None else schedule.tol
    loop = loop_of(context, updating, replace(schedule, tol=tol * share))

    def solver() -> Solver[Run]:
        if loop.allowance.left < 3 or not tol:
            return (yield from loop.converge(updating.then))
        n_misfits = min(max(method.n_misfits, 1), max(schedule.sample_size // 8, 1))
        scoring = method.evaluate(updating.then, "scoring the new rows", n_misfits)
        # Rows are drawn alike whatever their weights, so that this one read does both.
        drawing = draw(replace(context, weighted=False), schedule.sample_size, rng)
        both: list[Solver[Any]] = [scoring, drawing]
        new, sample = yield from together(both, context.shape[0])
        fresh = yield from _restarted(updating, schedule, new, sample, rng)
        del sample
        if fresh is None:
            return (yield from loop.iterate(Run(updating.then, new + updating.old)))
        return (yield from replace(loop, method=fresh).converge(fresh.then))

    return loop.allowance.spent_by(solver())


def _restarted(
    updating: "Updating", schedule: Schedule, new: Totals, sample: Sample, rng: np.random.Generator
) -> Solver["Updating | None"]:
    """Return the old rows regrouped under a fresh model, if that beats going on with theirs."""
    method, then, old = updating.method, updating.then, updating.old
    excess = new.objective - new.weight * old.objective / old.weight
    if not excess > LEAST_GAIN * (new.objective + old.objective):
        return None
    if (stand_ins := method.stand_ins(then, old)) is None:
        return None
    rows = sample.block
    if not sample.whole:
        assert new.misfits is not None
        scaled = replace(rows, weights=rows.counts * (new.weight / rows.counts.sum()))
        rows = stack_blocks([scaled, new.misfits.block])
    values = stand_ins.rows.astype(rows.rows.dtype)
    stand_ins = replace(stand_ins, rows=sp.csr_array(values) if sp.issparse(rows.rows) else values)
    pooled = Sample(stack_blocks([rows, stand_ins]), np.arange(len(rows) + len(stand_ins)), False)
    starts = yield from on(pooled.block, method.find_starts(pooled, rng, schedule))
    best = yield from rehearse(method, schedule, pooled, starts)
    fresh = Updating(method, *method.regrouped(old, then, best.model))
    objectives = []
    for one in (updating, fresh):
        loop = loop_of(Context.of(rows), one, replace(schedule, max_iter=10, max_passes=None))
        objectives.append((yield from on(rows, loop.converge(one.then))).totals.objective)
    return fresh if objectives[1] < (1 - LEAST_GAIN) * objectives[0] else None


def memory_of(model: State, totals: Totals) -> State:
    return {
        "objective": np.array(totals.objective),
        "weight": np.array(totals.weight),
        **{MODEL + name: array for name, array in model.items()},
        **{SUM + name: np.asarray(value) for name, value in totals.sums.items()},
    }


def recalled(memory: State) -> tuple[State, Totals]:
    model, sums = (
        {name.removeprefix(part): array for name, array in memory.items() if name.startswith(part)}
        for part in (MODEL, SUM)
    )
    return model, Totals(float(memory["objective"]), sums, weight=float(memory["weight"]))


@dataclass(frozen=True)
class Updating(Method):
    """A method whose every pass counts the old rows too."""

    method: Method
    then: State
    old: Totals

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        return [self.then]

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        return self.method.summarise(model, block, costs)

    def summing(self, model: State) -> Summing:
        return self.method.summing(model)

    def update(self, model: State, totals: Totals) -> State:
        return self.method.update(model, totals)

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        return self.method.extrapolate(model, before, stride)

    def evaluate(self, model: State, phase: str, n_misfits: int = 0) -> Solver[Totals]:
        new = yield from self.method.evaluate(model, phase)
        return new + self.method.restate(self.old, self.then, model)

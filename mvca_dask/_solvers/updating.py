"""`partial_fit`: adding rows to a model whose old rows are known only by their totals.

The old rows keep their memberships or scores, as in Neal and Hinton's incremental EM. So the
objective is at least what those rows would give if they were read again.

New rows may need clusters or components that the old model has none to spare for, which no small
step mends. A few weighted rows then stand in for the old ones, and the fit restarts on a sample.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Block, State, stack_blocks
from mvca_dask._core.passes import Context, Solver, solve_on, together
from mvca_dask._core.process import on_worker
from mvca_dask._solvers.fitting import Loop, Run, fit_sample, loop_of
from mvca_dask._solvers.method import Method, Schedule, Totals, part_of
from mvca_dask._solvers.sampling import Sample, draw

# A restart renumbers some clusters, so it must lower the objective by this share.
LEAST_GAIN = 0.01
# The old model and the restart are compared after so many iterations on the sample.
TRIAL_ITERATIONS = 10


@runtime_checkable
class Incremental(Protocol):
    """What a method needs for `partial_fit`. `totals` are the old rows' under the model `then`."""

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
        """Return their totals under `model`, if each keeps its memberships or scores."""

    def stand_ins(self, model: State, totals: Totals) -> Block | None:
        """Return a few dense rows that would move a model much as all the old ones would."""

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Return a model that is unrelated to `then`, perhaps reordered, with their totals."""


def add_rows(
    context: Context, method: Method, schedule: Schedule, memory: State, rng: np.random.Generator
) -> Solver[Run]:
    """Fit the rows of the context together with the old ones, given their `Totals.to_state`."""
    assert isinstance(method, Incremental)
    model, sums = part_of(memory, "model_"), part_of(memory, "sum_")
    old = Totals(float(memory["objective"]), sums, weight=float(memory["weight"]))
    # The new rows can change the objective only by their own share of it.
    share = context.shape[0] / (context.shape[0] + old.weight)
    tol = schedule.default_tols.passes if schedule.tol is None else schedule.tol
    loop = loop_of(context, method, replace(schedule, tol=tol * share))
    loop = replace(loop, old_totals=partial(method.restate, old, model))
    if loop.passes.left < 3 or not tol:
        return (yield from loop.converge(model))
    n_worst = max(min(schedule.n_worst, schedule.sample_size // 8), 1)
    both: list[Solver[Any]] = [
        method.evaluate(model, "scoring the new rows", n_worst),
        # Rows are drawn alike whatever their weights, so that one read serves both.
        draw(replace(context, weighted=False), schedule.sample_size, rng),
    ]
    new, sample = yield from together(both)
    restart = on_worker(_restart, method, schedule, model, old, new, sample, rng)
    del sample
    if restart is None:
        return (yield from loop.iterate(Run(model, new + old)))
    model, old = restart
    loop = replace(loop, old_totals=partial(method.restate, old, model))
    return (yield from loop.converge(model))


def _restart(
    method: Method,
    schedule: Schedule,
    model: State,
    old: Totals,
    new: Totals,
    sample: Sample,
    rng: np.random.Generator,
) -> tuple[State, Totals] | None:
    """Return a fresh model and the old rows' totals under it, if that beats the old model."""
    assert isinstance(method, Incremental)
    excess = new.objective - new.weight * old.objective / old.weight
    if not excess > LEAST_GAIN * (new.objective + old.objective):
        return None  # The new rows fit about as well as the old.
    if (stand_ins := method.stand_ins(model, old)) is None:
        return None
    rows = sample.block
    if not sample.whole:
        assert new.worst is not None
        scaled = replace(rows, weights=rows.counts * (new.weight / rows.counts.sum()))
        rows = stack_blocks([scaled, new.worst.block])
    values = stand_ins.rows.astype(rows.rows.dtype)
    stand_ins = replace(stand_ins, rows=sp.csr_array(values) if sp.issparse(rows.rows) else values)
    pooled = Sample(stack_blocks([rows, stand_ins]), np.arange(len(rows) + len(stand_ins)), False)
    best = fit_sample(method, schedule, pooled, method.starts(pooled.block, rng, schedule))
    fresh = method.regrouped(old, model, best.model)
    stopping = replace(schedule.on_all(len(rows)), max_iter=TRIAL_ITERATIONS)
    objectives = []
    for start, totals in ((model, old), fresh):
        old_totals = partial(method.restate, totals, start)
        loop = Loop(Context.of(rows), method, stopping, old_totals=old_totals)
        objectives.append(solve_on(rows, loop.converge(start)).totals.objective)
    return fresh if objectives[1] < (1 - LEAST_GAIN) * objectives[0] else None

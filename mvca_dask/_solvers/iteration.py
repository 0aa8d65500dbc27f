"""The one loop: update the model, make a pass, and stop when the objective has settled."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.combining import amended
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._solvers.method import Method, Totals
from mvca_dask._solvers.schedule import Stopping

MODEL = "model_"
BEFORE = "before_"


@dataclass
class Run:
    """A model on its way to convergence. All but `totals` goes into a checkpoint."""

    model: State
    totals: Totals
    #: The objective after each iteration, so the last is the model's own.
    history: list[float] = field(default_factory=list)
    converged: bool = False
    #: The last update before momentum was added, and how much momentum to add next.
    before: State | None = None
    stride: float = 0.5

    def to_state(self) -> State:
        return {
            "history": np.array(self.history),
            "converged": np.array(self.converged),
            "stride": np.array(self.stride),
            **{MODEL + name: array for name, array in self.model.items()},
            **{BEFORE + name: array for name, array in (self.before or {}).items()},
        }

    @classmethod
    def from_state(cls, state: State, method: Method) -> Solver["Run"]:
        model, before = (
            {name.removeprefix(part): a for name, a in state.items() if name.startswith(part)}
            for part in (MODEL, BEFORE)
        )
        totals = yield from method.evaluate(model, "resuming")
        history, converged = state["history"].tolist(), bool(state["converged"])
        return cls(model, totals, history, converged, before or None, float(state["stride"]))


def iterate(
    context: Context, method: Method, run: Run, stopping: Stopping, phase: str
) -> Solver[Run]:
    """Advance a run until it converges or reaches the limit."""
    context.save(run.to_state)
    while not run.converged and len(run.history) < stopping.max_iter:
        before = run.totals
        step = _step(context, method, run, f"{phase} {len(run.history) + 1}")
        overshot = yield from amended(step, partial(replace, objective=before.objective))
        run.history.append(run.totals.objective)
        # A step that had to do without momentum is short for that reason alone.
        settled = not overshot or run.stride < 0.1
        run.converged = settled and has_settled(stopping, before, run.totals)
        context.save(run.to_state)
    run.converged &= math.isfinite(run.totals.objective)
    context.save(run.to_state, force=True)
    return run


def converge(
    context: Context, method: Method, model: State, stopping: Stopping, phase: str
) -> Solver[Run]:
    run = Run(model, (yield from method.evaluate(model, f"{phase} 0")))
    return (yield from iterate(context, method, run, stopping, phase))


def has_settled(stopping: Stopping, before: Totals, after: Totals) -> bool:
    if not math.isfinite(before.objective + after.objective):
        return False
    if stopping.change_tol is not None:
        return after.change <= stopping.change_tol
    change = abs(before.objective - after.objective)
    small = change <= stopping.tol * before.objective or after.objective <= after.floor
    return stopping.tol > 0 and small


def _step(context: Context, method: Method, run: Run, phase: str) -> Solver[bool]:
    """Take one step that does not raise the objective. Return whether momentum overshot."""
    plain = yield from method.advance(run.model, run.totals, context)
    bold = method.extrapolate(plain, run.before or plain, run.stride)
    if bold is not None:
        run.before = plain
        totals = yield from method.evaluate(bold, phase)
        if totals.objective <= run.totals.objective:
            run.model, run.totals, run.stride = bold, totals, min(1.1 * run.stride, 1.0)
            return False
        run.stride /= 1.5
    run.model, run.totals = plain, (yield from method.evaluate(plain, phase))
    return bold is not None

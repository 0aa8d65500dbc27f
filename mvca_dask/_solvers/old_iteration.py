# TEMPORARY
"""The one loop: update the model, make a pass, and stop when the objective has settled."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.passes import Allowance, Context, Solver, amended, together
from mvca_dask._solvers.old_method import Method, Stopping, Totals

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
    #: Whether the totals are those of a sample, for want of a pass.
    estimated: bool = False

    def to_state(self) -> State:
        return {
            "history": np.array(self.history),
            "converged": np.array(self.converged),
            "stride": np.array(self.stride),
            **{MODEL + name: array for name, array in self.model.items()},
            **{BEFORE + name: array for name, array in (self.before or {}).items()},
        }


@dataclass(frozen=True)
class Loop:
    context: Context
    method: Method
    stopping: Stopping
    phase: str = "iteration"
    allowance: Allowance = field(default_factory=Allowance)

    def begin(self, model: State, phase: str = "", n_misfits: int = 0) -> Solver[Run]:
        """Score a model. Misfits are collected only if a pass would be left to act on them."""
        n_misfits *= self.allowance.left > 1
        return Run(model, (yield from self._evaluate(model, phase or f"{self.phase} 0", n_misfits)))

    def resumed(self, state: State) -> Solver[Run]:
        model, before = (
            {name.removeprefix(part): a for name, a in state.items() if name.startswith(part)}
            for part in (MODEL, BEFORE)
        )
        totals = yield from self._evaluate(model, "resuming")
        history, converged = state["history"].tolist(), bool(state["converged"])
        return Run(model, totals, history, converged, before or None, float(state["stride"]))

    def converge(self, model: State) -> Solver[Run]:
        run = yield from self.begin(model)
        del model
        return (yield from self.iterate(run))

    def iterate(self, run: Run) -> Solver[Run]:
        """Advance a run until it converges or reaches a limit."""
        self.context.save(run.to_state)
        limit = self.stopping.max_iter
        while not run.converged and len(run.history) < limit and self.allowance.left:
            before = replace(run.totals, sums={}, misfits=None)
            step = self._step(run, f"{self.phase} {len(run.history) + 1}")
            overshot = yield from amended(step, partial(replace, objective=before.objective))
            run.history.append(run.totals.objective)
            # A step that had to do without momentum is short for that reason alone.
            settled = not overshot or run.stride < 0.1
            run.converged = settled and has_settled(self.stopping, before, run.totals)
            self.context.save(run.to_state)
        run.converged &= math.isfinite(run.totals.objective)
        self.context.save(run.to_state, force=True)
        return run

    def _step(self, run: Run, phase: str) -> Solver[bool]:
        """Take one step that does not raise the objective. Return whether momentum overshot."""
        method = self.method
        advancing = method.advance(run.model, run.totals, self.context)
        plain = yield from self.allowance.unless_last(advancing)
        plain = method.update(run.model, run.totals) if plain is None else plain
        # With thousands of clusters, the old model and its sums would take half of the budget.
        run.model, run.totals, bold = plain, replace(run.totals, sums={}, misfits=None), None
        if self.allowance.left > 1:
            bold = method.extrapolate(plain, run.before or plain, run.stride)
        overshot = bold is not None
        if bold is not None:
            run.before = plain
            totals = yield from method.evaluate(bold, phase)
            if totals.objective <= run.totals.objective:
                run.model, run.totals, run.stride = bold, totals, min(1.1 * run.stride, 1.0)
                return False
            run.stride /= 1.5
            del bold, totals
        run.totals = yield from self._evaluate(plain, phase)
        return overshot

    def _evaluate(self, model: State, phase: str, n_misfits: int = 0) -> Solver[Totals]:
        """Make a pass. If it is the last, it is offered to whoever waits for the final model."""
        evaluating = self.method.evaluate(model, phase, n_misfits)
        if self.allowance.left != 1 or self.context.last_pass is None:
            return (yield from evaluating)
        both = [evaluating, self.context.last_pass(model)]
        totals: Totals = (yield from together(both, self.context.shape[0]))[0]
        return totals


def has_settled(stopping: Stopping, before: Totals, after: Totals) -> bool:
    if not math.isfinite(before.objective + after.objective):
        return False
    if stopping.change_tol is not None:
        return after.change <= stopping.change_tol
    change = abs(before.objective - after.objective)
    small = change <= stopping.tol * before.objective or after.objective <= after.floor
    return stopping.tol > 0 and small

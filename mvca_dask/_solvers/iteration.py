"""The one loop: update the model, make a pass, and stop when the objective has settled."""

from dataclasses import dataclass, field

import numpy as np

from mvca_dask._core.block import Passes, State
from mvca_dask._solvers.method import Method, Totals

MODEL = "model_"
BEFORE = "before_"


@dataclass(frozen=True)
class Stopping:
    #: Bounds the objective's relative change. At 0, every iteration is made.
    tol: float
    max_iter: int
    #: If given, bounds `Totals.change` instead.
    change_tol: float | None = None

    def reached(self, before: Totals, after: Totals) -> bool:
        if self.change_tol is not None:
            return after.change <= self.change_tol
        change = abs(before.objective - after.objective)
        return self.tol > 0 and (
            change <= self.tol * before.objective or after.objective <= after.floor
        )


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
    def from_state(cls, state: State, passes: Passes, method: Method) -> "Run":
        model, before = (
            {name.removeprefix(part): a for name, a in state.items() if name.startswith(part)}
            for part in (MODEL, BEFORE)
        )
        totals = method.evaluate(passes, model, "resuming")
        history, converged = state["history"].tolist(), bool(state["converged"])
        return cls(model, totals, history, converged, before or None, float(state["stride"]))


def iterate(passes: Passes, method: Method, run: Run, stopping: Stopping, phase: str) -> Run:
    """Advance a run until it converges or reaches the limit."""
    passes.save(run.to_state)
    while not run.converged and len(run.history) < stopping.max_iter:
        passes.report(run.totals.objective)
        totals_before = run.totals
        overshot = _step(passes, method, run, f"{phase} {len(run.history) + 1}")
        run.history.append(run.totals.objective)
        # A step that had to do without momentum is short for that reason alone.
        settled = not overshot or run.stride < 0.1
        run.converged = settled and stopping.reached(totals_before, run.totals)
        passes.save(run.to_state)
    passes.save(run.to_state, force=True)
    return run


def converge(passes: Passes, method: Method, model: State, stopping: Stopping, phase: str) -> Run:
    run = Run(model, method.evaluate(passes, model, f"{phase} 0"))
    return iterate(passes, method, run, stopping, phase)


def _step(passes: Passes, method: Method, run: Run, phase: str) -> bool:
    """Take one step that does not raise the objective. Return whether momentum overshot."""
    plain = method.update(run.model, run.totals, passes)
    bold = method.extrapolate(plain, run.before or plain, run.stride)
    if bold is not None:
        run.before = plain
        totals = method.evaluate(passes, bold, phase)
        if totals.objective <= run.totals.objective:
            run.model, run.totals, run.stride = bold, totals, min(1.1 * run.stride, 1.0)
            return False
        run.stride /= 1.5
    run.model, run.totals = plain, method.evaluate(passes, plain, phase)
    return bold is not None

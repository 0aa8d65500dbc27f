"""Adding rows to a model whose old rows are known only by their totals.

The old rows keep their memberships or scores, as in Neal and Hinton's incremental EM. So the
objective is at least what those rows would give if they were read again.
"""

from dataclasses import dataclass

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.reduction import Solver
from mvca_dask._solvers.method import Method, Summing, Totals

MODEL, SUM = "model_", "sum_"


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

# TEMPORARY
"""What an iterative method must say: how to start, summarise a block, and update its model.

How long an iterative fit works, and on how many rows at first.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Context, Reduction, Solver, immediately
from mvca_dask._solvers.sampling import Misfits, Sample, draw, no_weight


class Tolerances(NamedTuple):
    """A method's default bounds on the objective's relative change."""

    #: Where the sample holds every row, where it does not, and for the passes that follow.
    whole: float
    sample: float
    passes: float
    #: For a sample on disk, if not the same as for the passes.
    spilled: float | None = None


@dataclass(frozen=True)
class Stopping:
    #: Bounds the objective's relative change. At 0, every iteration is made.
    tol: float
    max_iter: int
    #: If given, bounds `Totals.change` instead.
    change_tol: float | None = None


@dataclass(frozen=True)
class Schedule:
    n_init: int
    tol: float | None
    max_iter: int
    sample_size: int
    change_tol: float | None = None
    #: How many starts the budget holds side by side.
    starts_at_once: int = 1
    max_passes: int | None = None
    #: The rows of a sample on disk, if there is one. The sample in memory is drawn from them.
    n_spilled: int = 0
    #: What a row of the sample takes, with the copies that are made of it.
    row_bytes: float = 0.0
    #: The sample in memory has at least so many rows, however small the budget.
    fewest_rows: int = 1

    def on_sample(self, defaults: Tolerances, whole: bool) -> Stopping:
        if whole:
            return Stopping(self.tol or defaults.whole, self.max_iter, self.change_tol)
        return Stopping(min(self.tol or defaults.sample, defaults.sample), self.max_iter)

    def on_spilled(self, defaults: Tolerances, max_iter: int) -> Stopping:
        """An iteration there costs a small part of a pass, so it is worth making for less gain."""
        return Stopping(defaults.spilled or defaults.passes, min(max_iter, self.max_iter))

    def on_all(self, defaults: Tolerances, n_rows: int) -> Stopping:
        default = defaults.whole if n_rows <= self.sample_size else defaults.passes
        return Stopping(default if self.tol is None else self.tol, self.max_iter, self.change_tol)


@dataclass(frozen=True)
class Totals:
    """The summary of some rows under a model."""

    objective: float
    sums: dict[str, Any]
    #: The largest change in any row since the model before, for methods that stop on it.
    change: float = 0.0
    #: An objective this small is rounding.
    floor: float = 0.0
    weight: float = 0.0
    misfits: Misfits | None = None

    def __add__(self, other: "Totals") -> "Totals":
        return self._joined(other, operator.add)

    def absorb(self, other: "Totals") -> "Totals":
        """Add into these totals' own arrays."""
        return self._joined(other, operator.iadd)

    def _joined(self, other: "Totals", add: Callable[[Any, Any], Any]) -> "Totals":
        both = self.sums.keys() & other.sums.keys()
        return Totals(
            self.objective + other.objective,
            self.sums
            | other.sums
            | {name: add(self.sums[name], other.sums[name]) for name in both},
            max(self.change, other.change),
            self.floor + other.floor,
            self.weight + other.weight,
            self.misfits and other.misfits and self.misfits + other.misfits,
        )


class Summing(Protocol):
    """One task's running totals under a model."""

    def add(self, block: Block, costs: Array | None) -> None:
        """Add a block. If `costs` is given, fill it with each row's own."""

    def totals(self) -> Totals: ...


class Method(ABC):
    """A method holds its options and is sent to the workers. A model is a dict of arrays."""

    #: Whether a model that has converged on a sample is a good start for all the rows.
    learns_from_sample: ClassVar[bool] = True
    default_tols: Tolerances = Tolerances(1e-7, 1e-5, 1e-4)

    @property
    def spills(self) -> bool:
        """Whether its sample may be kept on disk, where rows are drawn by their weights alone."""
        return self.learns_from_sample

    @property
    def repairs(self) -> bool:
        """Whether `repair` can mend a model on its sample, given the rows that it fits worst."""
        return True

    @property
    def pilot(self) -> "Method | None":
        """A quick method whose start shows which rows of a sample on disk are worth holding."""
        return None

    @property
    def n_misfits(self) -> int:
        """How many of the rows fitted worst the first pass collects, to check a sample's model."""
        return 256 * self.repairs

    @abstractmethod
    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        """Return the models from which to choose, normally `count` of them."""

    @abstractmethod
    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        """Summarise a block in new arrays. If `costs` is given, fill it with each row's own."""

    @abstractmethod
    def update(self, model: State, totals: Totals) -> State:
        """Return the next model."""

    # The rest is optional. A solver among them may make passes of its own.

    def summing(self, model: State) -> Summing:
        """Return empty totals for a task. A method with a large model adds to them in place."""
        return _BlockByBlock(partial(self.summarise, model))

    def draw(self, context: Context, size: int, rng: np.random.Generator) -> Solver[Sample]:
        """Draw the sample that is held in memory, where there is none on disk."""
        return draw(context, size, rng)

    def find_starts(
        self, sample: Sample, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[State]]:
        """Like `starts`. Its passes go over the sample."""
        return immediately(self.starts(sample.block, rng, schedule.n_init))

    def approach(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        """Improve a model by a way that only rows at hand allow. Its passes go over the sample.

        Return it, the objective after each iteration, and whether that has converged.
        """
        return immediately((model, [], False))

    def generalise(self, model: State, n_values: int) -> State:
        """Return the model of a sample with so many stored values, made fit for other rows."""
        return model

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        """Like `update`, where the totals are those of all the rows."""
        return immediately(self.update(model, totals))

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        """Return a bolder model along the last step, if the method gains from momentum."""
        return None

    def repair(self, model: State, sample: Block, misfits: Block) -> State | None:
        """Return a model whose least useful part is given over to rows that it fits badly."""
        return None

    def relocate(self, model: State, totals: Totals) -> State | None:
        """Like `repair`, but from the totals of all the rows and their misfits, with no sample."""
        return None

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
        """Return the totals that rows would have under a new model, keeping their part in it."""
        raise NotImplementedError

    def stand_ins(self, model: State, totals: Totals) -> Block | None:
        """Return a few dense rows that pull a model much as all those behind the totals would."""
        return None

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Like `restate`, for a model whose parts are unrelated. It may be put in another order."""
        raise NotImplementedError

    def evaluate(self, model: State, phase: str, n_misfits: int = 0) -> Solver[Totals]:
        """Make one pass."""
        scoring = partial(_Scoring, self, model, n_misfits)
        totals: Totals = yield Reduction(accumulator=scoring, absorb=Totals.absorb, phase=phase)
        if totals.weight == 0:
            raise no_weight()
        return totals

    def row_costs(self, model: State) -> Solver[Array]:
        """Return every row's own cost, in one pass."""
        parts = yield Reduction(accumulator=partial(_Costs, self, model), phase="scoring the rows")
        return np.concatenate(parts)

    def worst_rows(self, model: State, count: int) -> Solver[Misfits]:
        misfits = (yield from self.evaluate(model, "finding the worst rows", count)).misfits
        assert misfits is not None
        return misfits


class _BlockByBlock:
    def __init__(self, summarise: Callable[[Block, Array | None], Totals]) -> None:
        self._summarise, self._totals = summarise, Totals(0.0, {})

    def add(self, block: Block, costs: Array | None) -> None:
        self._totals = self._totals.absorb(self._summarise(block, costs))

    def totals(self) -> Totals:
        return self._totals


class _Costs:
    def __init__(self, method: Method, model: State) -> None:
        self._summing = method.summing(model)
        self._parts: list[Array] = []

    def add(self, block: Block) -> None:
        self._parts.append(np.empty(len(block)))
        self._summing.add(replace(block, memo=None), self._parts[-1])

    def summary(self) -> list[Array]:
        return self._parts


class _Scoring:
    """A task's totals under a model, with its rows' weight and those that are fitted worst."""

    def __init__(self, method: Method, model: State, n_misfits: int) -> None:
        self._summing, self._n_misfits = method.summing(model), n_misfits
        self._weight = 0.0
        self._misfits: Misfits | None = None

    def add(self, block: Block) -> None:
        costs = np.empty(len(block)) if self._n_misfits else None
        self._summing.add(block, costs)
        self._weight += len(block) if block.weights is None else float(block.weights.sum())
        if costs is not None:
            if block.weights is not None:
                costs[block.weights == 0] = 0
            floor = -np.inf if self._misfits is None else self._misfits.floor
            worst = Misfits.among(block, costs, self._n_misfits, floor)
            self._misfits = worst if self._misfits is None else self._misfits + worst

    def summary(self) -> Totals:
        return replace(self._summing.totals(), weight=self._weight, misfits=self._misfits)

"""What an iterative method provides, and the schedule by which it is fitted.

A method says how to start, how to sum over rows under a model, and how to update the model from
those sums. `fitting.py` supplies the rest: the sample, restarts, stopping and checkpoints.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Accumulator, Context, Reduction, Solver
from mvca_dask._solvers.sampling import WorstRows, no_weight


class Tolerances(NamedTuple):
    """A method's defaults for `tol`, the bound on the objective's relative change."""

    #: On a sample that holds every row, which is then the whole fit.
    whole: float
    #: On a sample in memory that does not.
    sample: float
    #: In the passes over all the rows that follow such a sample.
    passes: float
    #: On a sample on disk, if not the same as in the passes.
    spilled: float | None = None


@dataclass(frozen=True)
class Stopping:
    #: Bounds the objective's relative change. At 0, all `max_iter` iterations are made.
    tol: float
    max_iter: int
    #: If given, it bounds `Totals.change`, and `tol` is not used.
    change_tol: float | None = None


@dataclass(frozen=True)
class Schedule:
    """How a fit samples the rows, and how long it iterates."""

    n_init: int
    #: The user's, or None for the defaults.
    tol: float | None
    max_iter: int
    #: The rows of the sample in memory.
    sample_size: int
    _: KW_ONLY
    default_tols: Tolerances = Tolerances(1e-7, 1e-5, 1e-4)  # noqa: RUF009  (it is a tuple)
    change_tol: float | None = None
    max_passes: int | None = None
    #: The bytes that a row of the sample takes, with the copies that are made of it.
    row_bytes: float = 0.0
    #: The sample has at least so many rows, however small the budget.
    fewest_rows: int = 1
    #: The rows of a sample on disk, or 0. The sample in memory is then drawn from those.
    n_spilled: int = 0
    #: A quick method that finds the costly rows on disk, which are then drawn more often.
    pilot: "Method | None" = None
    #: If rows are to be drawn by their length, the stored entries of an average one.
    entries_per_row: float | None = None
    #: Whether the passes begin at the best start itself, so that the sample only chooses it.
    from_start: bool = False
    #: How many of the rows fitted worst are collected for `Method.mend`. At 0 it is not called.
    n_worst: int = 0
    #: Whether `Method.mend` needs the sample, which must then be kept during the first passes.
    mends_on_sample: bool = False

    def on_sample(self, whole: bool) -> Stopping:
        defaults = self.default_tols
        if whole:
            return Stopping(self.tol or defaults.whole, self.max_iter, self.change_tol)
        return Stopping(min(self.tol or defaults.sample, defaults.sample), self.max_iter)

    def on_all(self, n_rows: int) -> Stopping:
        defaults = self.default_tols
        default = defaults.whole if n_rows <= self.sample_size else defaults.passes
        return Stopping(default if self.tol is None else self.tol, self.max_iter, self.change_tol)


@dataclass(frozen=True)
class Totals:
    """The summary of some rows under a model."""

    objective: float
    #: What `Method.update` needs of the rows, by name. Each is added up over the blocks.
    sums: dict[str, Any]
    #: The largest change in any row's result since the model before, for methods that stop on it.
    change: float = 0.0
    #: An objective no larger than this is rounding error.
    floor: float = 0.0
    #: The rows' total weight, and those of them that cost most. `Method.evaluate` fills these in.
    weight: float = 0.0
    worst: WorstRows | None = None

    def __add__(self, other: "Totals") -> "Totals":
        return self.absorb(other, operator.add)

    def absorb(self, other: "Totals", add: Callable[[Any, Any], Any] = operator.iadd) -> "Totals":
        """Return the sum of both, by default in these totals' own arrays."""
        both = {n: add(self.sums[n], other.sums[n]) for n in self.sums.keys() & other.sums.keys()}
        return Totals(
            self.objective + other.objective,
            self.sums | other.sums | both,
            max(self.change, other.change),
            self.floor + other.floor,
            self.weight + other.weight,
            self.worst and other.worst and self.worst + other.worst,
        )

    def to_state(self, model: State) -> State:
        """Return these totals and their model as they are saved, for `partial_fit`."""
        return {
            "objective": np.array(self.objective),
            "weight": np.array(self.weight),
            **{f"model_{name}": array for name, array in model.items()},
            **{f"sum_{name}": np.asarray(value) for name, value in self.sums.items()},
        }


def part_of(state: State, prefix: str) -> State:
    """Return the saved arrays whose names have a prefix, without it."""
    return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}


class Method(ABC):
    """A method holds its options, and is sent to the workers. A model is a dict of arrays.

    Only the first three hooks are required.
    """

    #: Whether `starts` calls `map_workers`, and so must itself be called by the driver.
    shares_out_starts = False

    @abstractmethod
    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        """Return the models from which to start, normally `schedule.n_init` of them."""

    @abstractmethod
    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        """Return an accumulator whose summary is the `Totals` of its blocks under a model.

        If `costs` is a list, each block appends its rows' unweighted costs, (n,), to it.
        """

    @abstractmethod
    def update(self, model: State, totals: Totals) -> State:
        """Return the next model."""

    def refine(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> tuple[State, list[float], bool]:
        """Improve a start by a faster optimiser, which needs its rows in memory.

        Return the model, the objective after each iteration, and whether it has converged.
        """
        return model, [], False

    def generalise(self, model: State, n_values: int) -> State:
        """Prepare a sample's model for rows that it has not seen, given the sample's size."""
        return model

    def mend(
        self,
        model: State,
        totals: Totals,
        schedule: Schedule,
        get_sample: Callable[[], Block] | None,
        passes_left: float,
    ) -> State | None:
        """Return a better model if `totals.worst` shows rows of a kind that the sample missed."""
        return None

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        """Like `update`, but it may make one pass. It is used only if there is one to spare."""
        yield from ()
        return self.update(model, totals)

    def extrapolate(self, model: State, before: State, momentum: float) -> State | None:
        """Return about ``model + momentum·(model − before)``, if the method gains from that."""
        return None

    def evaluate(self, model: State, phase: str, n_worst: int = 0) -> Solver[Totals]:
        """Make one pass, and return the totals with the `n_worst` rows that cost most."""
        scoring = partial(_Scoring, self, model, n_worst)
        totals: Totals = yield Reduction(accumulator=scoring, absorb=Totals.absorb, phase=phase)
        if totals.weight == 0:
            raise no_weight()
        return totals

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        """Return the totals of a single block. If `costs` is given, fill it with its rows'."""
        found: list[Array] = []
        accumulator = self.accumulator(model, None if costs is None else found)
        accumulator.add(block)
        if costs is not None:
            costs[:] = found[0]
        totals: Totals = accumulator.summary()
        return totals


class _Scoring:
    """Wraps a method's accumulator, to add up the rows' weight and keep those that cost most."""

    def __init__(self, method: Method, model: State, n_worst: int) -> None:
        self._costs: list[Array] = []
        self._accumulator = method.accumulator(model, self._costs if n_worst else None)
        self._n_worst, self._weight = n_worst, 0.0
        self._worst: WorstRows | None = None

    def add(self, block: Block) -> None:
        self._accumulator.add(block)
        self._weight += len(block) if block.weights is None else float(block.weights.sum())
        if self._costs:
            costs = self._costs.pop()
            if block.weights is not None:
                costs[block.weights == 0] = 0
            worst = WorstRows.among(block, costs, self._n_worst)
            self._worst = worst if self._worst is None else self._worst + worst

    def summary(self) -> Totals:
        totals: Totals = self._accumulator.summary()
        return replace(totals, weight=self._weight, worst=self._worst)

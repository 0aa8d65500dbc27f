"""A pass as a value, and solvers: generators that yield passes and are sent their results.

Solvers made of other solvers: side by side, over a sample, or with their passes counted.
"""

import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from mvca_dask._core.block import Block, State
from mvca_dask._core.source import StoredRows

T = TypeVar("T")


@dataclass(frozen=True)
class Needs:
    """The memory that a method takes besides its blocks, in bytes."""

    #: Held while one block is summarised: its summary, copies of the model, and scratch.
    task: int = 0
    #: One summary.
    summary: int = 0
    #: For each row of a block at work: its results and temporaries.
    row: int = 0
    #: Held by the driver during a pass: the model, a sample, a basis.
    driver: int = 0
    #: What takes this memory, and how to take less, for the message that refuses a job.
    advice: str = ""
    #: Whether rows leave state behind that is costly to lose, so that tasks should not move.
    sticky: bool = False
    #: Held once by each worker, however many tasks it runs. On threads it is part of `driver`.
    shared: int = 0
    #: Whether `task` includes the task's only summary, to which it adds each block in place.
    accumulates: bool = False
    #: The most that the driver holds between passes, if that is more.
    peak: int = 0

    def __add__(self, other: "Needs") -> "Needs":
        """Return the needs of two solvers that share their reads, and otherwise take turns."""
        # From block to block an accumulator keeps its sums, and at most three arrays of their size.
        # The rest of a task's memory is used in turn.
        kept = [min(x.task, 4 * x.summary) if x.accumulates else x.summary for x in (self, other)]
        return Needs(
            max(self.task + kept[1], other.task + kept[0]),
            self.summary + other.summary,
            max(self.row, other.row),
            self.driver + other.driver,
            self.advice,
            self.sticky or other.sticky,
            self.shared + other.shared,
            self.accumulates and other.accumulates,
            max(self.peak + other.driver, other.peak + self.driver),
        )


class Accumulator(Protocol):
    """One task's running summary. Adding a block costs nothing that grows with the model."""

    def add(self, block: Block) -> None: ...

    def summary(self) -> Any:
        """Return the summary of all the blocks. It is called once, after at least one block."""


class Merging:
    """The accumulator that summarises each block apart, and merges it with those before."""

    def __init__(self, summarise: Callable[[Block], Any], merge: Callable[[Any, Any], Any]) -> None:
        self._summarise, self._merge = summarise, merge
        self._so_far: list[Any] = []

    def add(self, block: Block) -> None:
        summary = self._summarise(block)
        self._so_far = [self._merge(self._so_far[0], summary) if self._so_far else summary]

    def summary(self) -> Any:
        return self._so_far[0]


@dataclass(frozen=True)
class Reduction:
    """One pass: summarise every block, merge the summaries in row order, and finish.

    The functions must pickle and leave their arguments alone, since a task may run twice.
    """

    summarise: Callable[[Any], Any] | None = None
    merge: Callable[[Any, Any], Any] = operator.add
    #: Applied to the last summary where it lies.
    finish: Callable[[Any], Any] | None = None
    #: Like `merge`, but it may change its first argument. It is used where no task runs twice.
    absorb: Callable[[Any, Any], Any] | None = None
    #: In place of `summarise`, where a summary is too large to make one for every block.
    accumulator: Callable[[], Accumulator] | None = None
    #: What the progress display says meanwhile.
    phase: str = "pass"
    objective: float | None = None
    #: The part of the matrix to read, if not all.
    rows: range | None = None
    columns: slice | None = None
    #: Rows that the driver holds, to go over instead of the matrix, and what that takes if it
    #: is not what the fit was planned for.
    sample: Block | StoredRows | None = None
    needs: Needs | None = None
    #: Anything else that the driver holds, for `summarise` to take in place of blocks.
    items: Sequence[Any] | None = None

    @property
    def reads(self) -> bool:
        return self.sample is None and self.items is None

    @property
    def new_accumulator(self) -> Callable[[], Accumulator]:
        """What each task calls before its first block."""
        if self.accumulator is not None:
            return self.accumulator
        assert self.summarise is not None
        return partial(Merging, self.summarise, self.absorb or self.merge)


Solver: TypeAlias = Generator[Reduction, Any, T]


class Checkpoint(Protocol):
    """Where a fit keeps its state. It is the fit's alone while it is entered."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    def open(self, data: str) -> State | None:
        """Return the newest state, provided that it is of this fit to the data so identified."""

    def due(self) -> bool:
        """Whether enough work has been done since the last save to be worth another."""

    def save(self, state: State) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a solver knows before it reads."""

    shape: tuple[int, int]
    #: Whether the rows have sample weights.
    weighted: bool = False
    checkpoint: Checkpoint | None = None
    #: Gives the starts of ranges that hold as much as so many average rows, and suit the source.
    #: None where tasks share the driver's process, so that no rows have to be sent back.
    cuts: Callable[[int], Sequence[int]] | None = None
    #: The folder for scratch files, if not the system's.
    scratch: str | None = None
    #: Given the final model before the last pass, it returns other work for that same read.
    last_pass: Callable[[State], Solver[Any]] | None = None

    @classmethod
    def of(cls, sample: Block) -> "Context":
        return cls(sample.rows.shape, sample.weights is not None)

    def save(self, state: Callable[[], State], *, force: bool = False) -> None:
        """Checkpoint the state, unless that was done a moment ago or no folder was given."""
        if self.checkpoint is not None and (force or self.checkpoint.due()):
            self.checkpoint.save(state())


_numbers = itertools.count()


def once(reduction: Reduction) -> Solver[Any]:
    return (yield reduction)


def immediately(result: T) -> Solver[T]:
    """Return a solver that needs no pass."""
    yield from ()
    return result


def each(function: Callable[[Any], T], items: Sequence[Any]) -> Solver[list[T]]:
    """Call a function with each item on the driver's threads. It need not pickle, nor be pure."""
    return once(Reduction(lambda item: [function(item)], items=items)) if items else immediately([])


def drive(solver: Solver[T], run: Callable[[Reduction], Any]) -> T:
    """Run a solver to its end, given a function that makes one pass."""
    with closing(solver):
        running = _Running(solver)
        while running.wanted is not None:
            running.send(run(running.wanted))
    return running.result


def amended(solver: Solver[T], amend: Callable[[Reduction], Reduction]) -> Solver[T]:
    """Change each of a solver's passes."""
    with closing(solver):
        running = _Running(solver)
        while running.wanted is not None:
            running.send((yield amend(running.wanted)))
    return running.result


def on(sample: Block | StoredRows, solver: Solver[T], needs: Needs | None = None) -> Solver[T]:
    """Run a solver over rows that the driver holds. Its passes then read nothing."""

    def moved(reduction: Reduction) -> Reduction:
        if not reduction.reads:
            return reduction
        return replace(reduction, sample=sample, needs=needs)

    return amended(solver, moved)


class Allowance:
    """Counts the passes of a solver, against a limit that the solver is trusted to keep to."""

    def __init__(self, n_rows: int = 1, most: int | None = None) -> None:
        self._n_rows, self._most, self._n_read = n_rows, most, 0

    @property
    def spent(self) -> int:
        return math.ceil(self._n_read / self._n_rows)

    @property
    def left(self) -> float:
        return math.inf if self._most is None else max(self._most - self.spent, 0)

    def spent_by(self, solver: Solver[T]) -> Solver[T]:
        def count(reduction: Reduction) -> Reduction:
            if reduction.reads:
                self._n_read += self._n_rows if reduction.rows is None else len(reduction.rows)
            return reduction

        return amended(solver, count)

    def unless_last(self, solver: Solver[T]) -> Solver[T | None]:
        """Run a solver, but give it up if it asks for the last pass."""
        with closing(solver):
            running = _Running(solver)
            while running.wanted is not None:
                if running.wanted.reads and self.left <= 1:
                    return None
                running.send((yield running.wanted))
        return running.result


def counted(solver: Solver[T], n_rows: int) -> Solver[tuple[T, int]]:
    """Return a solver's result, and how many times it read the matrix."""
    allowance = Allowance(n_rows)
    result = yield from allowance.spent_by(solver)
    return result, allowance.spent


def together(solvers: Iterable[Solver[T]], n_rows: int) -> Solver[list[T]]:
    """Run solvers side by side, so that one read of the matrix serves them all."""
    with ExitStack() as stack:
        everyone = [_Running(stack.enter_context(closing(solver))) for solver in solvers]
        while wanted := {one: one.wanted for one in everyone if one.wanted is not None}:
            # Work that reads nothing goes first, so that whoever is ready to read waits for it.
            lead = min(wanted, key=lambda one: (wanted[one].reads, one.rows_left(n_rows).start))
            if wanted[lead].items is not None:
                lead.send((yield wanted[lead]))
                continue
            sharing, rows = _sharing_with(lead, wanted, n_rows)
            summaries = yield replace(
                wanted[lead],
                accumulator=partial(_Several, {s.name: wanted[s].new_accumulator for s in sharing}),
                merge=partial(_merge_all, [wanted[one].merge for one in sharing]),
                absorb=partial(_merge_all, [wanted[s].absorb or wanted[s].merge for s in sharing]),
                finish=None,
                rows=None if len(rows) == n_rows else rows,
            )
            for one in sharing:
                one.add(summaries.pop(0), rows.stop, n_rows)
    return [one.result for one in everyone]


class _Running(Generic[T]):
    """A solver, the pass that it waits for, and as much of that pass as has been made."""

    result: T

    def __init__(self, solver: Solver[T]) -> None:
        self._solver = solver
        self.name = str(next(_numbers))
        self.send(None)

    def send(self, result: Any) -> None:
        self.wanted: Reduction | None = None
        self._summary: Any = None
        self._reached: int | None = None
        try:
            self.wanted = self._solver.send(result)
        except StopIteration as end:
            self.result = end.value

    def rows_left(self, n_rows: int) -> range:
        assert self.wanted is not None
        rows = self.wanted.rows or range(n_rows)
        return range(self._reached or rows.start, rows.stop)

    def add(self, summary: Any, stop: int, n_rows: int) -> None:
        """Take the summary of the rows before `stop`, and go on if that ends the pass."""
        assert self.wanted is not None
        if self._reached is not None:
            summary = self.wanted.merge(self._summary, summary)
        if stop < self.rows_left(n_rows).stop:
            self._summary, self._reached = summary, stop
        else:
            self.send(summary if self.wanted.finish is None else self.wanted.finish(summary))


def _sharing_with(
    lead: _Running[T], wanted: dict[_Running[T], Reduction], n_rows: int
) -> tuple[list[_Running[T]], range]:
    """Return the solvers that want the same rows next, and how far all of them do."""
    first, start = wanted[lead], lead.rows_left(n_rows).start
    left = {
        one: one.rows_left(n_rows)
        for one, its in wanted.items()
        if its.sample is first.sample and its.items is None and its.columns == first.columns
    }
    stop = min(rows.stop if rows.start == start else rows.start for rows in left.values())
    return [one for one, rows in left.items() if rows.start == start], range(start, stop)


class _Several:
    """The accumulators of the solvers that share a read, by the solvers' names."""

    def __init__(self, makers: dict[str, Callable[[], Accumulator]]) -> None:
        self._accumulators = {name: make() for name, make in makers.items()}

    def add(self, block: Block) -> None:
        for name, accumulator in self._accumulators.items():
            accumulator.add(replace(block, memo=block.memo and block.memo.scoped(name)))

    def summary(self) -> list[Any]:
        return [accumulator.summary() for accumulator in self._accumulators.values()]


def _merge_all(
    functions: Sequence[Callable[[Any, Any], Any]], first: list[Any], second: list[Any]
) -> list[Any]:
    return [merge(*pair) for merge, *pair in zip(functions, first, second, strict=True)]

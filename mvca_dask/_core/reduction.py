"""A pass as a value, and solvers: generators that yield passes and are sent their results."""

import operator
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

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

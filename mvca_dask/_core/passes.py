"""Passes over a matrix, and the solvers that ask for them.

A `Reduction` describes one pass. A `Solver` is a generator that yields reductions and is sent
their results, so it does not know where the rows are or who computes on them. The engine runs a
solver over a whole matrix, `solve_on` runs it over a sample, and `together` joins several.
"""

import itertools
import math
import operator
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from mvca_dask._core import process
from mvca_dask._core.block import Block, State, cut_block, size_of
from mvca_dask._core.process import Cache, Memo

T = TypeVar("T")

MiB = 2**20
#: The range of a block's size, where memory allows.
SMALLEST_BLOCK, LARGEST_BLOCK = MiB // 2, 32 * MiB
#: With blocks below this size, one more thread would only queue for the GIL.
TINY_BLOCK = MiB // 16
#: A read holds the encoded bytes, the decoded chunk and the block.
READ_COPIES = 3
#: Above this size, a thread gets a single task, so that few summaries exist at once.
LARGE_SUMMARY = 2 * MiB
#: The most tasks that a thread gets in one pass. Their summaries all wait to be merged.
TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Needs:
    """The memory that a method takes besides its blocks, in bytes.

    The *driver* is the process that called ``fit``. A *task* summarises blocks, one at a time.
    """

    #: What a task holds while it summarises a block: a summary, the model, and work arrays.
    task: int = 0
    summary: int = 0
    #: What a task holds for each row of its block: results and temporary arrays.
    row: int = 0
    #: What the driver holds during a pass, such as the model, a sample or a basis.
    driver: int = 0
    #: What takes this memory, and how to take less, for the message that refuses a job.
    advice: str = ""
    #: Whether blocks leave state that is costly to lose, so that tasks should stay on one worker.
    sticky: bool = False
    #: What each worker holds once, however many tasks it runs. On threads it is part of `driver`.
    shared: int = 0
    #: Whether a task adds every block in place to a single summary, which `task` includes.
    accumulates: bool = False
    #: The most that the driver holds between passes, if that is more than `driver`.
    peak: int = 0
    #: What a worker holds during a call of `map_workers`. At 0 the driver makes such calls itself.
    on_sample: int = 0

    def __add__(self, other: "Needs") -> "Needs":
        """Return the needs of two solvers that share their passes, and take turns on each block."""
        # While the other solver has its turn, an accumulator keeps its summary and at most three
        # arrays of that size.
        kept = [min(x.task, 4 * x.summary) if x.accumulates else x.summary for x in (self, other)]
        return Needs(
            task=max(self.task + kept[1], other.task + kept[0]),
            summary=self.summary + other.summary,
            row=max(self.row, other.row),
            driver=self.driver + other.driver,
            advice=self.advice,
            sticky=self.sticky or other.sticky,
            shared=self.shared + other.shared,
            accumulates=self.accumulates and other.accumulates,
            peak=max(self.peak + other.driver, other.peak + self.driver),
            on_sample=max(self.on_sample, other.on_sample),
        )


def fixed_task_bytes(needs: Needs, local: bool) -> int:
    """Return what a task holds whatever its blocks' size, with summaries that await merging."""
    if needs.summary <= LARGE_SUMMARY:
        return needs.task + TASKS_PER_THREAD * needs.summary
    if needs.accumulates and local:
        return needs.task
    return needs.task + 2 * needs.summary


def share_memory(
    room: float, fixed: float, row_bytes: float, row_cost: float, n_threads: int
) -> tuple[int, float]:
    """Return how many tasks can run at once in `room` bytes, and the bytes for each one's block.

    A task takes `fixed` bytes, and `row_cost` for each row. Every thread gets a task if tiny blocks
    allow it. Half of the memory that remains is for larger blocks, and half for the cache.
    """
    smallest_task = fixed + row_cost * max(TINY_BLOCK / row_bytes, 1)
    n_tasks = max(1, min(n_threads, int(room // smallest_task)))
    return n_tasks, (room / n_tasks - fixed) / 2


class Accumulator(Protocol):
    """One task's running summary, to which it adds its blocks in order."""

    def add(self, block: Block) -> None: ...

    def summary(self) -> Any:
        """Return the summary of all the blocks. It is called once, after at least one block."""


class StoredSample(Protocol):
    """Some of a matrix's rows, which are kept in the scratch folders of the fit's caches."""

    @property
    def name(self) -> str: ...

    def pieces(self, rows: range, source: Iterable[Block], cache: Cache) -> Iterator[Block]:
        """Yield its part of these rows of the matrix. Iterating `source` reads them all."""


class Merging:
    """The accumulator that summarises each block separately, and merges the summaries."""

    def __init__(self, summarise: Callable[[Block], Any], merge: Callable[[Any, Any], Any]) -> None:
        self._summarise, self._merge = summarise, merge
        self._empty, self._total = True, None

    def add(self, block: Block) -> None:
        summary = self._summarise(block)
        self._total = summary if self._empty else self._merge(self._total, summary)
        self._empty = False

    def summary(self) -> Any:
        return self._total


@dataclass(frozen=True)
class Reduction:
    """One pass: summarise every block, merge the summaries in row order, and finish.

    The functions must pickle and leave their arguments alone, since a task may run twice.
    """

    summarise: Callable[[Block], Any] | None = None
    merge: Callable[[Any, Any], Any] = operator.add
    #: Applied to the final summary, before that is sent to the driver.
    finish: Callable[[Any], Any] | None = None
    #: Like `merge`, but it may change its first argument. It is used where no task runs twice.
    absorb: Callable[[Any, Any], Any] | None = None
    #: In place of `summarise`, where a summary is too large to make one for every block.
    accumulator: Callable[[], Accumulator] | None = None
    phase: str = "pass"
    #: The columns to read, if not all.
    columns: slice | None = None
    #: What the pass goes over, if not the matrix.
    sample: StoredSample | None = None

    @property
    def new_accumulator(self) -> Callable[[], Accumulator]:
        if self.accumulator is not None:
            return self.accumulator
        assert self.summarise is not None
        return partial(Merging, self.summarise, self.absorb or self.merge)

    def finished(self, summary: Any) -> Any:
        return summary if self.finish is None else self.finish(summary)


Solver: TypeAlias = Generator[Reduction, Any, T]


class CheckpointStore(Protocol):
    """Where a fit saves its state. No other fit can use it until the ``with`` block ends."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    def open(self, data: str) -> State | None: ...

    def due(self) -> bool: ...

    def save(self, state: State) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a solver knows before it reads."""

    shape: tuple[int, int]
    weighted: bool = False
    checkpoint: CheckpointStore | None = None
    #: Given the final model before the last pass, it returns other work to share that pass.
    last_pass: Callable[[State], Solver[Any]] | None = None

    @classmethod
    def of(cls, sample: Block) -> "Context":
        return cls(sample.rows.shape, sample.weights is not None)

    def save(self, state: Callable[[], State], *, force: bool = False) -> None:
        """Checkpoint the state, unless that was done a moment ago or there is no checkpoint."""
        if self.checkpoint is not None and (force or self.checkpoint.due()):
            self.checkpoint.save(state())


def once(reduction: Reduction) -> Solver[Any]:
    return (yield reduction)


class PassCounter:
    """Counts the passes that a solver asks for from now on. Create it in that solver's body.

    It does not enforce `limit`: the solver checks `left` before it asks for a pass.
    """

    def __init__(self, *, limit: int | None = None) -> None:
        self._limit, self.spent = limit, 0
        if (counters := _counters.get()) is not None:
            counters.append(self)
        elif limit is not None:
            raise RuntimeError("A counter with a limit must be created by a running solver.")

    @property
    def left(self) -> float:
        return math.inf if self._limit is None else max(self._limit - self.spent, 0)


#: The counters of the solver whose code is running. Solvers that share passes each have their own.
_counters: ContextVar[list[PassCounter] | None] = ContextVar("counters", default=None)
#: How `together` changes the blocks of the solver whose code is running.
adapter: ContextVar[Callable[[Block], Block] | None] = ContextVar("adapter", default=None)
_solver_numbers = itertools.count()


def drive(solver: Solver[T], run: Callable[[Reduction], Any]) -> T:
    """Run a solver to its end, given a function that makes one pass."""
    with closing(solver):
        running = _Running(solver)
        while running.wanted is not None:
            running.send([run(running.wanted)])
    return running.result


class _Running(Generic[T]):
    """A solver that has begun. `wanted` is its next pass, or None once it has a `result`."""

    result: T
    wanted: Any

    def __init__(self, solver: Solver[T], adapt: Callable[[Block], Block] | None = None) -> None:
        self._solver, self.name, self.adapt = solver, str(next(_solver_numbers)), adapt
        self._counters: list[PassCounter] = []
        self.send([None])

    def send(self, result: list[Any]) -> None:
        """Resume the solver. The result comes in a list, so that no caller keeps it alive."""
        self.wanted = None
        try:
            adapt = self.adapt or adapter.get()
            with process.set_to(_counters, self._counters), process.set_to(adapter, adapt):
                self.wanted = self._solver.send(result.pop())
        except StopIteration as end:
            self.result = end.value
        else:
            for counter in self._counters:
                counter.spent += 1


def together(
    solvers: Iterable[Solver[T]],
    *,
    adapters: Iterable[Callable[[Block], Block] | None] | None = None,
) -> Solver[list[T]]:
    """Run solvers side by side, so that one read of the matrix serves them all.

    `adapters` has, for each solver, a function that changes the blocks that it sees, or None.
    """
    with ExitStack() as stack:
        everyone = []
        for solver, adapt in zip(solvers, adapters or itertools.repeat(None), strict=False):
            everyone.append(_Running(stack.enter_context(closing(solver)), adapt))
        while waiting := [one for one in everyone if one.wanted is not None]:
            columns = waiting[0].wanted.columns
            sharing = [one for one in waiting if one.wanted.columns == columns]
            summaries = yield _joint_pass(sharing)
            for one in sharing:
                one.send([one.wanted.finished(summaries.pop(0))])
    return [one.result for one in everyone]


def _joint_pass(sharing: list[_Running[T]]) -> Reduction:
    """Return the pass whose summary is the list of these solvers' summaries."""
    wanted: list[Reduction] = [one.wanted for one in sharing]
    members = [(one.name, one.adapt, one.wanted.new_accumulator) for one in sharing]
    return replace(
        wanted[0],
        accumulator=partial(_Several, members),
        merge=partial(_merge_each, [its.merge for its in wanted]),
        absorb=partial(_merge_each, [its.absorb or its.merge for its in wanted]),
        finish=None,
    )


class _Several:
    """Gives each block to the accumulators of several solvers, each with a memo of its own."""

    def __init__(self, members: list[tuple[str, Any, Callable[[], Accumulator]]]) -> None:
        self._members = [(name, adapt, new()) for name, adapt, new in members]

    def add(self, block: Block) -> None:
        for name, adapt, accumulator in self._members:
            own = replace(block, memo=block.memo and block.memo.scoped(name))
            accumulator.add(own if adapt is None else adapt(own))

    def summary(self) -> list[Any]:
        return [accumulator.summary() for _, _, accumulator in self._members]


def _merge_each(
    merges: Sequence[Callable[[Any, Any], Any]], first: list[Any], second: list[Any]
) -> list[Any]:
    return [merge(*pair) for merge, *pair in zip(merges, first, second, strict=True)]


def solve_on(sample: Block, solver: Solver[T]) -> T:
    """Run a solver over rows in memory, on the fit's threads and within its budget.

    Each of its passes goes over all of the sample. Blocks keep their memos until this returns.
    """
    space = process.workspace.get()
    n_tasks, block_rows, cache_bytes = _plan_sample(sample)
    folder = space.scratch and Path(f"{space.scratch}-{uuid.uuid4().hex}")
    cache = Cache(cache_bytes, space.budget, folder)
    blocks = list(cut_block(replace(sample, start=0, memo=Memo(cache, "sample")), block_rows))
    # Each task takes neighbouring blocks of equal bytes in all, since the last may be tiny.
    sizes = np.array([block.nbytes + 1 for block in blocks])
    owners = (sizes.cumsum() - sizes / 2) * n_tasks // sizes.sum()
    batches = [list(itertools.compress(blocks, owners == task)) for task in np.unique(owners)]

    def run(reduction: Reduction) -> Any:
        assert reduction.columns is None
        advance = space.start_phase(reduction.phase, len(sample))

        def summarise(batch: list[Block]) -> Any:
            accumulator = reduction.new_accumulator()
            for block in batch:
                if cache.cleared:  # The solver failed or was interrupted, and nobody waits.
                    return None
                accumulator.add(block)
                advance(len(block))
            return accumulator.summary()

        summaries = process.map_threads(summarise, batches)
        return reduction.finished(reduce(reduction.absorb or reduction.merge, summaries))

    if sample.nbytes > space.budget // 64:
        process.release_memory()  # The allocator still holds the pieces that it was stacked from.
    try:
        return drive(solver, run)
    finally:
        cache.clear()


def _plan_sample(sample: Block) -> tuple[int, int, int]:
    """Return the number of tasks, a block's rows and the cache's bytes."""
    space, n_rows = process.workspace.get(), len(sample)
    row_bytes = max(sample.nbytes / n_rows, 1)
    needs = space.needs or Needs()
    # Tasks get what the driver and the sample leave. But the fit's plan may have counted the
    # sample already, so they get at least room for two of them, and a quarter of the budget.
    two_tasks = 2 * (needs.task + TASKS_PER_THREAD * min(needs.summary, LARGE_SUMMARY))
    left = space.budget - needs.driver
    room = max(left - size_of(sample.rows), min(two_tasks, left), space.budget // 4)
    fixed = fixed_task_bytes(needs, local=True)
    row_cost = READ_COPIES * row_bytes + needs.row
    n_tasks, allowed = share_memory(room, fixed, row_bytes, row_cost, space.n_threads)
    per_thread = max(n_rows * row_bytes / space.n_threads, SMALLEST_BLOCK)
    wanted = min(per_thread, max(LARGEST_BLOCK, 0 if needs.accumulates else 4 * needs.summary))
    block_rows = max(1, min(int(allowed / row_cost), math.ceil(wanted / row_bytes), n_rows))
    spare = room - n_tasks * (fixed + block_rows * row_cost)
    return n_tasks, block_rows, int(process.CACHE_SHARE * max(spare, 0))

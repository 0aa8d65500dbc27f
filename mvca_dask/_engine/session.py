"""Runs solvers over a dataset: each reduction that they yield becomes a pass.

Runs several jobs over one matrix in the same reads, as many at once as the budget holds.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, Generic, Self

from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from mvca_dask._core.block import Block, size_of
from mvca_dask._core.errors import BudgetError, ClusterError
from mvca_dask._core.passes import (
    Accumulator,
    Needs,
    Reduction,
    Solver,
    T,
    amended,
    drive,
    once,
    together,
)
from mvca_dask._core.settings import memory_budget, temporary_directory
from mvca_dask._core.source import StoredRows
from mvca_dask._engine.cache import CacheKey, Place, new_token, open_cache, refuse_changes
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Executor, Graph, InputsLost, Threads, current_executor
from mvca_dask._engine.memory import admitted, release_memory, reserved
from mvca_dask._engine.plan import (
    LARGE_SUMMARY,
    Batch,
    Loaded,
    deal,
    graph_of,
    make_plan,
    span_bounds,
)
from mvca_dask._engine.progress import Progress
from mvca_dask._engine.reading import Reader

TRIES = 5
#: A summary, and the checksums of the blocks that were new to the processes that made it.
Outcome = tuple[Any, list[tuple[Place, int]]]


@dataclass(frozen=True)
class _Job:
    """What the tasks of one pass share."""

    reader: Reader
    cache: CacheKey
    new_accumulator: Callable[[], Accumulator]
    columns: slice | None
    task_bytes: int
    work_bytes: int


def summarise_batch(job: _Job, batch: Batch, *inputs: Any) -> Outcome:
    cache = open_cache(job.cache)
    with admitted(job.task_bytes, job.work_bytes):
        accumulator = job.new_accumulator()
        for block in job.reader.blocks(batch, inputs, cache, job.columns):
            accumulator.add(block)
            del block  # Before the next is read.
            if cache.cleared:
                raise ClusterError("The fit has ended.")
        return accumulator.summary(), cache.readings.news()


def merge_summaries(
    merge: Callable[[Any, Any], Any], finish: Callable[[Any], Any] | None, *outcomes: Outcome
) -> Outcome:
    merged = reduce(merge, (summary for summary, _ in outcomes))
    news = [reading for _, readings in outcomes for reading in readings]
    return merged if finish is None else finish(merged), news


def reduce_rows(dataset: Dataset, reduction: Reduction, needs: Needs, name: str = "mvca") -> Any:
    """Make a single pass."""
    with Session(dataset, needs, name=name, rereads=False) as session:
        return session.solve(once(reduction))


class Session(ExitStack):
    """Passes over one dataset. Leaving it frees whatever they kept.

    Without `rereads` no block is kept, which suits a single pass.
    """

    def __init__(
        self,
        dataset: Dataset,
        needs: Needs,
        *,
        name: str = "mvca",
        rereads: bool = True,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`progress` is given for a sample, which belongs to the session that shows it."""
        super().__init__()
        self._dataset, self._needs, self._name = dataset, needs, name
        self._is_sample = progress is not None
        self._progress = progress or Progress(name)
        self._executor = executor or current_executor(dataset.in_memory)
        self._threads = self._executor if isinstance(self._executor, Threads) else Threads()
        self._rereads = rereads
        self._dealt: dict[range | None, list[Loaded]] = {}
        self._checksums: dict[Place, int] = {}
        self._sample: tuple[Block | StoredRows, Session] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.push(self)
            self.enter_context(self._executor.driving())
            self._capacity = self._executor.capacity()
            plan = self._plan = make_plan(self._dataset, self._needs, self._capacity)
            self._graph, scratch = graph_of(self._dataset), temporary_directory()
            self._held: dict[Any, Any] | None = None if self._graph and self._rereads else {}
            self._reader = Reader(
                self._dataset.detached(),
                plan.block_rows,
                plan.stage_columns,
                scratch,
                trusted=self._is_sample,
            )
            on_disk = self._is_sample and not self._dataset.in_memory
            self._cache = CacheKey(
                new_token(),
                # Chunks that Dask computes are kept by Dask.
                plan.cache_bytes // 10 if self._graph else plan.cache_bytes,
                plan.budget,
                # A sample cannot change, so it needs no checksums.
                self._rereads and not self._is_sample,
                # A sample on disk is not compressed, and the plan has no room for a copy of it.
                self._rereads and not self._graph and not on_disk,
                self._executor.client_id,
                scratch,
            )
            self.callback(self._executor.clear, self._cache)
            self.callback(self._forget)
            if not self._is_sample:
                self.callback(self._progress.close)
                parts = self._reader.dataset.parts.values()
                self._executor.check([part.source for part in parts], scratch)
            undo.pop_all()
        return self

    def solve(self, solver: Solver[T]) -> T:
        """Run a solver, once the other fits of this process have left it room."""
        here = self._executor.shares_process
        nbytes = max(self._needs.driver + self._plan.work_bytes * here, self._needs.peak)
        with reserved(nbytes, self._plan.budget if here else memory_budget()):
            return drive(solver, self.run)

    def run(self, reduction: Reduction) -> Any:
        """Make one pass."""
        if reduction.objective is not None:
            self.report(reduction.objective)
        if reduction.items is not None:
            self._progress.start(reduction.phase, None)
            assert reduction.summarise is not None
            calls = [partial(reduction.summarise, item) for item in reduction.items]
            return reduce(reduction.merge, self._threads.call(calls))
        if self._sample is not None and self._sample[0] is not reduction.sample:
            self._close_sample()
        if reduction.sample is not None:
            session = self._session_of(reduction.sample, reduction.needs)
            return session.run(replace(reduction, sample=None, objective=None))
        if self._needs.summary > 8 * LARGE_SUMMARY:
            release_memory()  # The last pass's arrays, which other threads' arenas would keep.
        plan = self._plan
        job = _Job(
            self._reader, self._cache, reduction.new_accumulator, reduction.columns,
            plan.task_bytes, plan.work_bytes,
        )  # fmt: skip
        for _ in range(TRIES):
            try:
                summary, news = self._attempt(job, reduction)
            except InputsLost:
                self._dealt.clear()
            else:
                refuse_changes(self._dataset, self._checksums, news)
                return summary
        raise ClusterError(f"A pass lost its workers {TRIES} times in a row.")

    def report(self, objective: float) -> None:
        self._progress.objective = objective

    def _session_of(self, sample: Block | StoredRows, needs: Needs | None) -> "Session":
        if self._sample is None:
            release_memory()  # The pieces that the sample was stacked from.
            # The sample's tasks get what the driver leaves, but never too little for one.
            needs = needs or self._needs
            held = self._needs.driver + (size_of(sample.rows) if isinstance(sample, Block) else 0)
            most = memory_budget() - 2 * (needs.task + 8 * min(needs.summary, LARGE_SUMMARY))
            most = min(max(most, self._needs.driver), 3 * memory_budget() // 4)
            session = Session(
                Dataset.of(sample),
                replace(needs, driver=min(held, most), peak=0),
                name=self._name,
                executor=self._threads,
                progress=self._progress,
            )
            self._sample = sample, session.__enter__()
        return self._sample[1]

    def _close_sample(self) -> None:
        if self._sample is not None:
            self._sample[1].close()
            if isinstance(self._sample[0], StoredRows):
                release_memory()
        self._sample = None

    def _forget(self) -> None:
        # A traceback keeps the session alive, and so it would keep the rows.
        self._close_sample()
        self._dealt, self._held = {}, {}

    def _attempt(self, job: _Job, reduction: Reduction) -> Outcome:
        batches = self._batches(reduction.rows)
        advance = self._progress.start(reduction.phase, self._dataset.shape[0])
        advance(reduction.rows.start if reduction.rows else 0)
        executor = self._executor
        # A cluster may need a summary again, so only threads merge in place.
        merge = (self._capacity.local and reduction.absorb) or reduction.merge
        if isinstance(executor, Threads) and not self._graph and len(batches) <= executor.count:
            # With a thread for each batch there is nothing to schedule, and a small fit makes
            # many passes that are shorter than a scheduler's start.
            calls = [partial(summarise_batch, job, batch, *inputs) for batch, inputs in batches]
            return merge_summaries(merge, reduction.finish, *executor.call(calls))
        # Dask's dashboard groups tasks by the words before the token.
        words = (word for word in reduction.phase.split() if word.isalpha())
        label, token = "-".join([self._name, *words]).lower(), uuid.uuid4().hex
        shared, rows = executor.send(job), {}
        graph: Graph = dict(self._graph)
        for index, (batch, inputs) in enumerate(batches):
            key = (f"{label}-{token}", index)
            graph[key] = Task(key, summarise_batch, shared, batch, *inputs)
            rows[key] = batch.n_kept
        if reduction.rows is not None and self._graph:
            graph = cull(graph, list(rows))[0]
        level: list[Any] = list(rows)
        fan_in = 2 if self._needs.summary > LARGE_SUMMARY else 16
        while True:
            groups = [level[start : start + fan_in] for start in range(0, len(level), fan_in)]
            level = [(f"{label}-merge-{token}", len(graph) + i) for i in range(len(groups))]
            last = reduction.finish if len(groups) == 1 else None
            for key, group in zip(level, groups, strict=True):
                graph[key] = Task(key, merge_summaries, merge, last, *map(TaskRef, group))
            if len(level) == 1:
                outcome: Outcome = executor.run(graph, level[0], rows, advance)
                return outcome

    def _batches(self, rows: range | None) -> list[Loaded]:
        """Return a pass's batches. They are dealt again only when there are more threads."""
        if self._dealt and not self._capacity.local:
            before, self._capacity = self._capacity.threads, self._executor.capacity()
            if self._capacity.threads > before:
                self._dealt.clear()
        if rows not in self._dealt:
            if self._held is None:
                self._hold_chunks()
            bounds = span_bounds(self._dataset, self._plan, rows, self._capacity.threads)
            batches = deal(self._dataset, bounds, self._n_batches(len(bounds) - 1))
            self._dealt[rows] = [
                (batch, tuple(self._sent(item, slot) for item in inputs))
                for slot, (batch, inputs) in enumerate(batches)
            ]
        return self._dealt[rows]

    def _sent(self, item: Any, slot: int) -> Any:
        if isinstance(item, TaskRef):
            return (self._held or {}).get(item.key, item)
        return self._executor.send(item, slot)

    def _n_batches(self, n_spans: int) -> int:
        threads = self._capacity.threads
        if any(part.source.computed for part in self._dataset.parts.values()):
            # A task holds all its inputs at once.
            return n_spans
        # Dask moves tasks that wait, never one that runs.
        if self._needs.summary > LARGE_SUMMARY and self._capacity.local:
            # A finished batch's summary waits for the others.
            return min(threads, self._plan.work_bytes // self._plan.task_bytes)
        if self._needs.summary > LARGE_SUMMARY or (self._needs.sticky and not self._capacity.local):
            return threads
        if self._dataset.in_memory:
            return threads * min(max(n_spans // (8 * threads), 1), 8)
        # Enough to balance the load and move the progress bar, whatever the number of rows.
        per_thread = min(max(n_spans // (2 * threads), 2), 8)
        if (source := self._dataset.source).sparse and source.chunk_bytes:
            # Sparse rows straddle chunks, so two tasks decode the chunk where their batches meet.
            n_chunks = self._plan.matrix_bytes // source.chunk_bytes
            per_thread = min(per_thread, max(n_chunks // (32 * threads), 1))
        return threads * per_thread

    def _hold_chunks(self) -> None:
        """Have Dask keep as many computed chunks as fit the cache."""
        bounds = span_bounds(self._dataset, self._plan, None)
        batches = deal(self._dataset, bounds, len(bounds))
        room = self._plan.cache_bytes * self._capacity.processes * 0.9
        keys = _referenced(batches[: int(len(batches) * room / max(self._plan.matrix_bytes, 1))])
        held = self._executor.hold(self._graph, keys) if keys else []
        self._held = dict(zip(keys, held, strict=True))
        wanted = [key for key in _referenced(batches) if key not in self._held]
        self._graph = cull(self._graph, wanted)[0]


def _referenced(batches: Sequence[Loaded]) -> list[Any]:
    keys = (item.key for _, inputs in batches for item in inputs if isinstance(item, TaskRef))
    return list(dict.fromkeys(keys))


@dataclass(frozen=True)
class Job(Generic[T]):
    """A solver that has not begun, with what it runs over and the memory that it takes."""

    name: str
    dataset: Dataset
    needs: Needs
    solver: Solver[T]
    #: Whether it makes more than one pass.
    rereads: bool = True


def run_job(job: Job[T]) -> T:
    with Session(job.dataset, job.needs, name=job.name, rereads=job.rereads) as session:
        return session.solve(job.solver)


def run_jobs(jobs: Sequence[Job[T]]) -> list[T]:
    """Run jobs whose datasets differ only in their rules and in how they adapt a block."""
    groups: list[list[int]] = []
    for index, job in enumerate(jobs):
        make_plan(job.dataset, job.needs)  # What cannot run alone is refused before any read.
        roomy = (group for group in groups if _fit_together([job, *(jobs[i] for i in group)]))
        if (group := next(roomy, None)) is None:
            groups.append([index])
        else:
            group.append(index)
    results: dict[int, T] = {}
    for group in groups:
        results.update(zip(group, run_job(_joined([jobs[i] for i in group])), strict=True))
    return [results[index] for index in range(len(jobs))]


def _fit_together(jobs: list[Job[T]]) -> bool:
    if len({job.dataset.fills for job in jobs}) > 1:
        return False  # PCA takes standardized rows sparse, and the others take them dense.
    try:
        make_plan(_shared_dataset(jobs), _shared_needs(jobs))
    except BudgetError:
        return False
    return True


def _joined(jobs: list[Job[T]]) -> Job[list[T]]:
    dataset = _shared_dataset(jobs)
    solvers = [
        job.solver
        if job.dataset.adapt is None or dataset.adapt is not None
        else amended(job.solver, partial(_adapted, job.dataset.adapt))
        for job in jobs
    ]
    return Job(
        "+".join(dict.fromkeys(job.name for job in jobs)),
        dataset,
        _shared_needs(jobs),
        together(solvers, dataset.shape[0]),
        any(job.rereads for job in jobs),
    )


def _shared_needs(jobs: list[Job[T]]) -> Needs:
    needs = reduce(add, (job.needs for job in jobs))
    adapts = len({job.dataset.adapt for job in jobs}) > 1
    return replace(needs, row=needs.row + int(jobs[0].dataset.row_bytes) * adapts)


def _shared_dataset(jobs: list[Job[T]]) -> Dataset:
    first = jobs[0].dataset
    rules = {name: reduce(add, (job.dataset.rule(name) for job in jobs)) for name in first.parts}
    alike = all(job.dataset.adapt is first.adapt for job in jobs)
    return replace(first, rules=rules, adapt=first.adapt if alike else None)


def _adapted(adapt: Callable[[Block], Block], reduction: Reduction) -> Reduction:
    if not reduction.reads:
        return reduction
    return replace(reduction, accumulator=partial(_Adapting, adapt, reduction.new_accumulator))


class _Adapting:
    """Gives an accumulator its method's own view of each block."""

    def __init__(self, adapt: Callable[[Block], Block], make: Callable[[], Accumulator]) -> None:
        self._adapt, self._accumulator = adapt, make()

    def add(self, block: Block) -> None:
        self._accumulator.add(self._adapt(block))

    def summary(self) -> Any:
        return self._accumulator.summary()

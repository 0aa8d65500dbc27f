"""Runs solvers over a dataset: each reduction that they yield becomes a graph of tasks."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, groupby
from operator import add, call
from typing import Any, Generic

from dask.base import tokenize
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from mvca_dask._core import passes, process
from mvca_dask._core.errors import BudgetError, ClusterError
from mvca_dask._core.passes import Needs, Reduction, Solver, T
from mvca_dask._core.settings import memory_budget, scratch_name, scratch_root, temporary_directory
from mvca_dask._engine import executors, plan
from mvca_dask._engine.cache import CacheKey, Place, open_cache, refuse_changes
from mvca_dask._engine.calls import run_calls
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Cluster, Executor, Graph, InputsLost, Threads, Timing
from mvca_dask._engine.plan import Batch, Loaded
from mvca_dask._engine.progress import Progress
from mvca_dask._engine.reading import Reader, RowsNotSent

#: How often a pass is started before the cluster is given up.
TRIES = 5
#: A list of one summary, or of none if the tasks had no rows of a sample. Then the checksums of the
#: blocks that were new to the processes that made it, and how long workers took over them.
Outcome = tuple[list[Any], list[tuple[Place, int]], list[Timing]]


def summarise_batch(
    fit: tuple[Reader, CacheKey], reduction: Reduction, batch: Batch, *inputs: Any
) -> Outcome:
    """The task that reads a batch's blocks, and adds each to one summary."""
    (reader, key), reduction = executors.opened(fit), executors.opened(reduction)
    worker = executors.decline_without_room(key.budget) if key.client else ""
    cache = open_cache(key)
    with reader.task_memory():
        accumulator, started, nbytes = reduction.new_accumulator(), time.perf_counter(), 0
        if reduction.sample is None:
            cache.of_sample.drop_items()
            blocks = reader.blocks(batch, inputs, cache, reduction.columns)
        else:
            blocks = reader.sample_blocks(reduction.sample, batch, inputs, cache)
        for block in blocks:
            accumulator.add(block)
            nbytes += block.nbytes
            del block  # Before the next is read.
            if cache.cleared:
                raise ClusterError("The fit has ended.")
        timing = worker, time.perf_counter() - started, nbytes
        return [accumulator.summary()] if nbytes else [], cache.new_checksums(), [timing]


def merge_summaries(reduction: Reduction, local: bool, last: bool, *outcomes: Outcome) -> Outcome:
    """The task that merges neighbouring summaries, in the order of their rows."""
    reduction = executors.opened(reduction)
    # A cluster may need a summary again, so only threads merge in place.
    merge = reduction.absorb if local and reduction.absorb else reduction.merge
    summaries, checksums, timings = (list(chain(*lists)) for lists in zip(*outcomes, strict=True))
    if summaries:
        merged = reduce(merge, summaries)
        summaries = [reduction.finished(merged) if last else merged]
    return summaries, checksums, timings


class Session(ExitStack):
    """Passes over one dataset. Use it in a ``with`` block, which frees what they kept.

    Without `rereads` no block is cached, which suits a single pass.
    """

    def __init__(
        self,
        dataset: Dataset,
        needs: Needs,
        *,
        name: str = "mvca",
        rereads: bool = True,
        executor: Executor | None = None,
    ) -> None:
        super().__init__()
        self._dataset, self._needs, self._name = dataset, needs, name
        self._progress = Progress(name)
        self._executor = executor or executors.current_executor(dataset.in_memory)
        self._batches: list[Loaded] = []
        self._checksums: dict[Place, int] = {}
        # What the tasks of every pass share, or the future that stands for it.
        self._shared: Any = None
        # The graph is empty unless the dataset is a dask array. Then Dask keeps its chunks, in
        # `_held`, and our cache is only for the method's memos.
        self._graph = plan.graph_of(dataset)
        self._held: dict[Any, Any] = {}
        self._must_hold = bool(self._graph) and rereads
        with ExitStack() as undo:
            undo.push(self)
            self.enter_context(self._executor.driving())
            self._capacity, scratch = self._executor.capacity(), temporary_directory()
            self._plan = plan.make_plan(dataset, needs, self._capacity)
            self._reader = Reader(dataset, self._plan)
            self._cache = CacheKey(
                name=scratch_name(),
                capacity=self._plan.cache_bytes // 10 if self._graph else self._plan.cache_bytes,
                budget=self._plan.budget,
                rereads=rereads,
                keeps_blocks=rereads and not self._graph,
                client=self._executor.client_id,
                temporary_directory=scratch,
            )
            self._workspace = process.Workspace(
                n_threads=Threads().count,
                budget=memory_budget(),
                needs=needs,
                scratch=scratch_root(scratch) / self._cache.name,
                start_phase=self._progress.start,
                show_objective=self.report,
                # The driver solves a sample itself only if no worker has the memory for it.
                run_calls=self._run_calls if self._plan.solves_samples else None,
                run_pass=self.run,
            )
            self.callback(self._executor.clear, self._cache)
            # A traceback keeps the session alive, and would keep these rows with it.
            self.callback(self._batches.clear)
            self.callback(self._held.clear)
            self.callback(self._progress.close)
            self._executor.check([p.source for p in self._reader.dataset.parts.values()], scratch)
            undo.pop_all()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wait until the other fits of this process leave room, and hold it for some passes."""
        nbytes, budget = self._needs.driver, memory_budget()
        if self._executor.shares_process:
            nbytes, budget = nbytes + self._plan.work_bytes, self._plan.budget
        with (
            process.reserve_for_fit(max(nbytes, self._needs.peak), budget),
            process.set_to(process.workspace, self._workspace),
            executors.reusing_memory,
        ):
            yield

    def run(self, reduction: Reduction) -> Any:
        self._release_memory()
        summaries, checksums, timings = self._retrying(partial(self._attempt, reduction))
        self._release_memory()
        if isinstance(self._executor, Cluster):
            self._executor.note_speeds(timings)
        refuse_changes(self._dataset, self._checksums, checksums)
        return summaries[0]

    def _release_memory(self) -> None:
        """The solver and the tasks use the same part of the budget in turn, on other threads."""
        if self._needs.summary > 8 * passes.LARGE_SUMMARY:
            process.release_memory()
            # With more calls than threads, each thread of the pool takes some.
            budgets = [self._workspace.budget] * (2 * self._workspace.n_threads)
            process.map_threads(process.release_thread_memory, budgets)

    def _run_calls(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        self._progress.start("working on a sample", self._dataset.shape[0])
        calls = partial(run_calls, self._executor, self._cache, self._needs, function, items)
        return self._retrying(calls)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        for _ in range(TRIES):
            try:
                return attempt()
            except InputsLost:
                self._batches.clear()
                self._shared = None
        raise ClusterError(f"A pass lost its workers {TRIES} times in a row.")

    def report(self, objective: float) -> None:
        self._progress.objective = objective

    def _attempt(self, reduction: Reduction) -> Outcome:
        # A sample's files belong to the batches that drew it, so those stay while it is used.
        if not self._batches or (reduction.sample is None and self._has_resized()):
            self._deal()
        if reduction.sample is not None and self._graph:
            # Inputs would have a dask array computed, so give them only if a task lacks its file.
            with suppress(RowsNotSent):
                return self._run_batches(reduction, [(b, ()) for b, _ in self._batches], {})
        return self._run_batches(reduction, self._batches, dict(self._graph))

    def _run_batches(self, reduction: Reduction, batches: list[Loaded], graph: Graph) -> Outcome:
        """Add to the graph a task for each batch and a tree of tasks that merge, and run it."""
        local = self._capacity.local
        advance = self._progress.start(reduction.phase, self._dataset.shape[0])
        if self._shared is None:
            self._shared = self._executor.send((self._reader, self._cache))
        if local and not graph and len(batches) <= self._capacity.threads:
            # With a thread for each batch there is nothing to schedule, and a small fit makes
            # many passes that take less time than starting Dask's scheduler.
            task = partial(summarise_batch, self._shared, reduction)
            calls = [partial(task, batch, *inputs) for batch, inputs in batches]
            return merge_summaries(reduction, local, True, *process.map_threads(call, calls))
        # Dask's dashboard groups tasks by the words before the token.
        words = (word for word in reduction.phase.split() if word.isalpha())
        label, token = "-".join([self._name, *words]).lower(), uuid.uuid4().hex
        model, n_rows = self._executor.send(reduction), {}
        for index, (batch, inputs) in enumerate(batches):
            key = (f"{label}-{token}", index)
            graph[key] = Task(key, summarise_batch, self._shared, model, batch, *inputs)
            n_rows[key] = batch.n_kept
        level: list[Any] = list(n_rows)
        homes = dict(zip(level, self._executor.place(len(level)), strict=True))
        fan_in = 2 if self._needs.summary > passes.LARGE_SUMMARY else 16
        while True:
            # A worker merges its own summaries first, so that only one of them travels.
            runs = [list(run) for _, run in groupby(level, homes.__getitem__)]
            runs = runs if len(runs) < len(level) else [level]
            groups = [run[at : at + fan_in] for run in runs for at in range(0, len(run), fan_in)]
            level, last = [group[0] for group in groups], len(groups) == 1
            for index, group in enumerate(groups):
                if last or len(group) > 1:
                    key = level[index] = (f"{label}-merge-{token}", len(graph))
                    homes[key], parts = homes[group[0]], map(TaskRef, group)
                    graph[key] = Task(key, merge_summaries, model, local, last, *parts)
            if last:
                break
        # If a task left the host that has its file, the whole dask array would be computed.
        pinned = reduction.sample is not None and bool(self._graph)
        outcome: Outcome = self._executor.run(graph, level, n_rows, advance, homes, pinned=pinned)[
            0
        ]
        return outcome

    def _has_resized(self) -> bool:
        """Note the cluster's size, and return whether the batches should be dealt again."""
        if self._capacity.local:
            return False
        before, self._capacity = self._capacity.threads, self._executor.capacity()
        # Large summaries have a batch for each thread, so one thread fewer would double a pass.
        uneven = self._needs.summary > passes.LARGE_SUMMARY and not self._needs.sticky
        return self._capacity.threads > before or (uneven and self._capacity.threads < before)

    def _deal(self) -> None:
        dataset, bounds = self._dataset, plan.span_bounds(self._dataset, self._plan)
        count = plan.count_batches(
            dataset, self._needs, self._capacity, self._plan, len(bounds) - 1
        )
        dealt = plan.deal(dataset, bounds, count)
        if self._must_hold:
            self._hold_chunks(dealt)
        self._batches.clear()
        for home, (batch, inputs) in zip(self._executor.place(len(dealt)), dealt, strict=True):
            self._batches.append((batch, tuple(self._argument(item, home) for item in inputs)))

    def _argument(self, item: Any, home: str) -> Any:
        """Return what stands for one input of a batch in the graph of every pass."""
        if isinstance(item, TaskRef):
            return self._held.get(item.key, item)
        return self._executor.send(item, home)

    def _hold_chunks(self, batches: list[Loaded]) -> None:
        """Have Dask keep as many of a dask array's chunks as fit in the cache's memory."""
        room = self._plan.cache_bytes * self._capacity.processes * 0.9
        keys = _referenced(batches[: int(len(batches) * room / max(self._plan.matrix_bytes, 1))])
        held = self._executor.hold(self._graph, keys) if keys else []
        self._held.update(zip(keys, held, strict=True))
        self._must_hold = False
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
    session = Session(job.dataset, job.needs, name=job.name, rereads=job.rereads)
    with session, session.working():
        return passes.drive(job.solver, session.run)


def reduce_rows(dataset: Dataset, reduction: Reduction, needs: Needs, name: str = "mvca") -> Any:
    return run_job(Job(name, dataset, needs, passes.once(reduction), rereads=False))


def run_jobs(jobs: Sequence[Job[T]]) -> list[T]:
    """Run jobs over one matrix in shared passes, as many at a time as the budget allows.

    Their datasets may differ only in `rules`, `adapt`, `column_scales` and `fills`.
    """
    groups: list[dict[int, Job[T]]] = []
    for index, job in enumerate(jobs):
        plan.make_plan(job.dataset, job.needs)  # What cannot run alone is refused before any read.
        for group in groups:
            if _can_share([job, *group.values()]):
                group[index] = job
                break
        else:
            groups.append({index: job})
    results: dict[int, T] = {}
    for group in groups:
        results.update(zip(group, run_job(_as_one_job(list(group.values()))), strict=True))
    return [results[index] for index in range(len(jobs))]


def _can_share(jobs: list[Job[T]]) -> bool:
    if len({job.dataset.fills for job in jobs}) > 1:
        return False  # Some want their blocks sparse, and others dense.
    if len({tokenize(job.dataset.column_scales) for job in jobs}) > 1:
        return False
    joined = _as_one_job(jobs)
    try:
        plan.make_plan(joined.dataset, joined.needs)
    except BudgetError:
        return False
    return True


def _as_one_job(jobs: list[Job[T]]) -> Job[list[T]]:
    """Return one job that runs these side by side, and allows only the values that all allow."""
    first = jobs[0].dataset
    rules = {name: reduce(add, (job.dataset.rule(name) for job in jobs)) for name in first.parts}
    dataset = replace(first, rules=rules)
    needs = reduce(add, (job.needs for job in jobs))
    adapters = None
    if any(job.dataset.adapt is not first.adapt for job in jobs):
        # Blocks are cached as they are read, and each job adapts a copy in every pass.
        dataset, adapters = replace(dataset, adapt=None), [job.dataset.adapt for job in jobs]
        needs = replace(needs, row=needs.row + int(first.row_bytes))
    name = "+".join(dict.fromkeys(job.name for job in jobs))
    solver = passes.together([job.solver for job in jobs], adapters=adapters)
    return Job(name, dataset, needs, solver, any(job.rereads for job in jobs))

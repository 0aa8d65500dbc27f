"""Passes over a dataset, for the length of one fit."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from mvca_dask._core.block import EVERY, Block, Needs, Rows, State, Summary
from mvca_dask._core.errors import ClusterError
from mvca_dask._engine.admission import admitted
from mvca_dask._engine.batches import Batch, Layout
from mvca_dask._engine.cache import ShelfKey, open_shelf
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Executor, Graph, InputsLost, Threads, current_executor
from mvca_dask._engine.plan import LARGE_SUMMARY, make_plan
from mvca_dask._engine.progress import Progress
from mvca_dask._engine.reading import Reader, Span
from mvca_dask._solvers.resuming import add_digests, digest_block
from mvca_dask._storage.checkpoint import Checkpoint

TRIES = 5
BRIEF_SECONDS = 0.003


@dataclass(frozen=True)
class _Job:
    """What the tasks of one pass share."""

    reader: Reader
    shelf: ShelfKey
    pin: bool
    columns: slice
    summarise: Callable[[Block], Any]
    merge: Callable[[Any, Any], Any]
    task_bytes: int
    work_bytes: int


def summarise_batch(job: _Job, spans: Sequence[Span], *inputs: Rows) -> Any:
    shelf = open_shelf(job.shelf)
    summaries: list[Any] = []
    with admitted(job.task_bytes, job.work_bytes):
        for span in spans:
            if shelf.cleared:
                raise ClusterError("The fit has ended.")
            blocks = job.reader.blocks(span, inputs, shelf=shelf, pin=job.pin, columns=job.columns)
            # `map` lets go of a block before the next is read, which a loop variable would not.
            for summary in map(job.summarise, blocks):
                summaries = [reduce(job.merge, [*summaries, summary])]
                del summary
    return summaries[0]


def merge_summaries(
    merge: Callable[[Any, Any], Any], finish: Callable[[Any], Any] | None, *summaries: Any
) -> Any:
    merged = reduce(merge, summaries)
    return merged if finish is None else finish(merged)


class Session:
    """The engine's side of `Passes`. Leaving it frees whatever the passes kept.

    With `cache` false no block is kept, which suits a single pass.
    """

    def __init__(
        self,
        dataset: Dataset,
        needs: Needs,
        *,
        name: str = "mvca",
        cache: bool = True,
        checkpoint: Checkpoint | None = None,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._dataset = dataset
        self._needs = needs
        self._name = name
        self._cache = cache
        self._checkpoint = checkpoint
        self._executor = executor or current_executor()
        self._owns_progress = progress is None
        self._progress = progress or Progress(name)
        self._capacity = self._executor.capacity()
        self._plan = make_plan(dataset, needs, self._capacity)
        self._layout = Layout(dataset, self._plan)
        self._shelf = ShelfKey(
            uuid.uuid4().hex,
            self._plan.cache_bytes,
            self._executor.client_id,
            self._layout.reader.temporary_directory,
        )
        self._batches = self._layout.batches(self._n_batches())
        self._graph = self._layout.graph
        self._sent: list[Batch] | None = None
        self._fan_in = 2 if needs.summary > LARGE_SUMMARY else 16
        self._brief = False
        self.shape = dataset.selection.shape
        self.weighted = dataset.weights is not None
        self.checkpointed = checkpoint is not None
        self.n_passes = 0

    def __enter__(self) -> Self:
        parts = self._layout.reader.parts.values()
        self._executor.check([part.source for part in parts if part.source is not None])
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_progress:
            self._progress.close()
        self._sent, self._batches = None, []
        self._executor.clear(self._shelf)

    def fold(
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary],
        *,
        phase: str,
        finish: Callable[[Summary], Any] | None = None,
        columns: slice = EVERY,
    ) -> Any:
        if self.n_passes == 0 and self._cache and self._graph:
            self._hold_chunks()
        elif self.n_passes and not self._capacity.local:
            self._use_new_workers()
        plan = self._plan
        # Chunks that Dask computes are kept by Dask.
        pin = self._cache and not self._layout.graph
        job = _Job(
            self._layout.reader,
            self._shelf,
            pin,
            columns,
            summarise,
            merge,
            plan.task_bytes,
            plan.work_bytes,
        )
        self.n_passes += 1
        for _ in range(TRIES):
            advance = self._progress.start(phase, self.shape[0])
            try:
                start = time.perf_counter()
                summary = self._run(job, finish, phase, advance)
            except InputsLost:
                self._sent = None
            else:
                # Up to one merge's worth of batches, both ways add up in the same order.
                few = len(self._batches) <= self._fan_in
                self._brief = few and time.perf_counter() - start < BRIEF_SECONDS
                return summary
        raise ClusterError(f"A pass lost its workers {TRIES} times in a row.")

    @contextmanager
    def over(self, sample: Block) -> Iterator["Session"]:
        with Session(
            self._dataset.holding(sample),
            replace(self._needs, driver=0),
            name=self._name,
            executor=Threads(),
            progress=self._progress,
        ) as session:
            yield session

    def report(self, objective: float) -> None:
        self._progress.objective = objective

    def resume(self) -> State | None:
        if self._checkpoint is None:
            return None
        digest = self.fold(digest_block, add_digests, phase="identifying the data")
        return self._checkpoint.open(f"{self.shape[0]}x{self.shape[1]}-{digest:016x}")

    def save(self, state: Callable[[], State], *, force: bool = False) -> None:
        if self._checkpoint is not None and (force or self._checkpoint.due()):
            self._checkpoint.save(state())

    def _n_batches(self) -> int:
        threads = self._capacity.threads
        # Dask moves tasks that wait, never one that runs.
        if self._needs.summary > LARGE_SUMMARY or (self._needs.sticky and not self._capacity.local):
            return threads
        if self._dataset.selection.in_memory:
            return threads * min(max(len(self._layout.spans) // (8 * threads), 1), 8)
        # Enough to balance the load and move the progress bar, whatever the number of rows.
        return threads * min(max(len(self._layout.spans) // (2 * threads), 2), 8)

    def _use_new_workers(self) -> None:
        """Deal the spans again, into more batches, when there are more threads."""
        if len(self._batches) < len(self._layout.spans):
            threads, self._capacity = self._capacity.threads, self._executor.capacity()
            if self._capacity.threads > threads and self._n_batches() > len(self._batches):
                self._batches, self._sent = self._layout.batches(self._n_batches()), None

    def _hold_chunks(self) -> None:
        """Have Dask keep as many computed chunks as fit the cache."""
        room = self._plan.cache_bytes * self._capacity.processes * 0.9
        count = int(len(self._batches) * room / max(self._plan.matrix_bytes, 1))
        keys = _referenced(self._batches[:count])
        held = dict(zip(keys, self._executor.hold(self._graph, keys), strict=True)) if keys else {}
        wanted = [key for key in _referenced(self._batches) if key not in held]
        self._graph = cull(self._graph, wanted)[0]
        self._shelf = replace(self._shelf, capacity=self._plan.cache_bytes // 10)
        self._batches = [
            Batch(
                batch.spans,
                tuple(held.get(i.key, i) if isinstance(i, TaskRef) else i for i in batch.inputs),
            )
            for batch in self._batches
        ]

    def _run(
        self,
        job: _Job,
        finish: Callable[[Any], Any] | None,
        phase: str,
        advance: Callable[[int], None],
    ) -> Any:
        send = self._executor.send
        if self._sent is None:
            self._sent = [
                Batch(
                    b.spans, tuple(i if isinstance(i, TaskRef) else send(i, slot) for i in b.inputs)
                )
                for slot, b in enumerate(self._batches)
            ]
        if self._capacity.local and not self._graph and (self._brief or len(self._sent) == 1):
            # Small fits make many passes, each shorter than a scheduler's start.
            summaries = [summarise_batch(job, batch.spans, *batch.inputs) for batch in self._sent]
            advance(self.shape[0])
            return merge_summaries(job.merge, finish, *summaries)

        # Dask's dashboard groups tasks by the words before the token.
        label = "-".join([self._name, *(word for word in phase.split() if word.isalpha())]).lower()
        token = uuid.uuid4().hex
        shared = send(job)
        graph: Graph = dict(self._graph)
        rows = {}
        for index, batch in enumerate(self._sent):
            key = (f"{label}-{token}", index)
            graph[key] = Task(key, summarise_batch, shared, batch.spans, *batch.inputs)
            rows[key] = batch.n_rows
        level: list[Any] = list(rows)
        fan_in = self._fan_in
        while True:
            groups = [level[start : start + fan_in] for start in range(0, len(level), fan_in)]
            level = [(f"{label}-merge-{token}", len(graph) + i) for i in range(len(groups))]
            last = finish if len(groups) == 1 else None
            for key, group in zip(level, groups, strict=True):
                graph[key] = Task(key, merge_summaries, job.merge, last, *map(TaskRef, group))
            if len(level) == 1:
                return self._executor.run(graph, level[0], rows, advance)


def _referenced(batches: Sequence[Batch]) -> list[Any]:
    keys = (item.key for batch in batches for item in batch.inputs if isinstance(item, TaskRef))
    return list(dict.fromkeys(keys))

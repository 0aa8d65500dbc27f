"""Runs the calls of `map_workers` on a cluster, as one task for each worker."""

import uuid
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from dask.task_spec import Task

from mvca_dask._core import process
from mvca_dask._core.errors import ClusterError
from mvca_dask._core.passes import Needs
from mvca_dask._core.settings import current_worker
from mvca_dask._engine import executors
from mvca_dask._engine.cache import CacheKey, open_cache
from mvca_dask._engine.executors import Executor, Graph


def run_calls(
    executor: Executor,
    cache: CacheKey,
    needs: Needs,
    function: Callable[[Any], Any],
    items: Sequence[Any],
) -> list[Any]:
    n_tasks, name = min(executor.capacity().processes, len(items)), f"sample-{uuid.uuid4().hex}"
    homes: dict[Any, str] = {(name, i): home for i, home in enumerate(executor.place(n_tasks))}
    shared, graph = executor.send(function), Graph()
    for i, (key, home) in enumerate(homes.items()):
        own = tuple(items[len(items) * i // n_tasks : len(items) * (i + 1) // n_tasks])
        graph[key] = Task(key, _call_each, cache, needs, shared, executor.send(own, home))
    return list(chain(*executor.run(graph, list(homes), {}, lambda _: None, homes)))


def _call_each(
    key: CacheKey, needs: Needs, function: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    """The task. It waits to have the worker to itself, and uses all its threads and its budget."""
    executors.decline_without_room(key.budget)
    cache, worker = open_cache(key), current_worker()
    assert worker is not None

    def start_phase(*_: object) -> Callable[[int], None]:
        if cache.cleared:
            raise ClusterError("The fit has ended.")
        return lambda _: None

    space = process.Workspace(worker.state.nthreads, key.budget, needs, cache.folder, start_phase)
    alone = process.tasks.holding(key.budget, lambda: key.budget)
    try:
        with alone, executors.reusing_memory, process.set_to(process.workspace, space):
            return list(map(executors.opened(function), items))
    finally:
        process.release_memory()

"""Compute lazy per-row results on their way out: to tasks that write them, or in order to here."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from mvca_dask._core.block import Array
from mvca_dask._engine.executors import Graph, current_executor
from mvca_dask._engine.progress import Progress

#: Dask keeps about 10 kB for each task that it knows of, so it is told of a few at a time.
KEYS_PER_THREAD = 64

ChunkWrite = Callable[[tuple[int, ...], Array], None]


def write_chunks(pairs: Sequence[tuple[da.Array, ChunkWrite]], name: str, n_rows: int) -> None:
    """Have tasks call `write(index, values)` for each chunk of each array."""
    graph: Graph = {}
    places = {}
    for array, write in pairs:
        graph.update(array.__dask_graph__())
        label = f"write-{uuid.uuid4().hex}"
        for number, index in enumerate(np.ndindex(array.numblocks)):
            key = (label, number)
            graph[key] = Task(key, write, index, TaskRef((array.name, *index)))
            places[key] = number / array.npartitions
    # In the order of the rows, so that chunks of different arrays from one read are neighbours.
    keys = sorted(places, key=places.__getitem__)
    shares = iter([(n_rows + index) // len(keys) for index in range(len(keys))])
    with closing(Progress(name)) as progress:
        advance = progress.start("writing the results", n_rows)
        _run(graph, keys, lambda: advance(next(shares)))


def _run(graph: Graph, keys: list[Any], finished: Callable[[], None]) -> None:
    executor, start = current_executor(), 0
    while start < len(keys):
        some = keys[start : start + KEYS_PER_THREAD * executor.capacity().threads]
        needed = cull(graph, some)[0]
        if len(needed) > 2 * len(graph) * len(some) / len(keys):
            # Each round would repeat shared work, such as the mean that an array is centred on.
            some = keys[start:]
            needed = cull(graph, some)[0]
        executor.get(needed, some, finished)
        start += len(some)


class RowStream:
    """Arrays whose rows are computed in whole chunks, each once, and taken in any amounts."""

    def __init__(self, arrays: Mapping[str, Array | da.Array]) -> None:
        self._arrays = arrays
        self._ready = {name: np.empty((0, *a.shape[1:]), a.dtype) for name, a in arrays.items()}
        self._taken = 0

    def take(self, count: int) -> dict[str, Array]:
        lacking = {}
        for name, array in self._arrays.items():
            start, stop = self._taken + len(self._ready[name]), self._taken + count
            if start < stop:
                edges = np.cumsum(array.chunks[0]) if isinstance(array, da.Array) else [stop]
                lacking[name] = array[start : int(edges[np.searchsorted(edges, stop)])]
        # Together, so that results of the same tasks share them.
        for name, rows in zip(lacking, da.compute(*lacking.values()), strict=True):
            self._ready[name] = np.concatenate([self._ready[name], rows])
        taken = {name: rows[:count] for name, rows in self._ready.items()}
        self._ready = {name: rows[count:] for name, rows in self._ready.items()}
        self._taken += count
        return taken

"""A result for every row: computed at once or as a dask array, and then written or streamed."""

import uuid
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import call
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block, stack_rows
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Graph, Threads, current_executor
from mvca_dask._engine.plan import Batch, deal, graph_of, make_plan, span_bounds
from mvca_dask._engine.progress import Progress
from mvca_dask._engine.reading import Reader
from mvca_dask._engine.session import Session

#: NumPy for input that is in memory, and otherwise a lazy dask array.
PerRow = Array | da.Array
#: Returns the results of rows start to stop without reading those rows, or None if it cannot.
Recall = Callable[[int, int], Array | None]
#: Stores one chunk of an array, given the chunk's index and its values.
ChunkWrite = Callable[[tuple[int, ...], Array], None]

#: A task holds its result, and the copies made as that is joined and encoded.
OUTPUT_COPIES = 4
#: Dask keeps about 10 kB for each task that it knows of, so it is given a few at a time.
KEYS_PER_THREAD = 64


def per_row(
    dataset: Dataset,
    function: Callable[[Block], Array],
    n_columns: int | None,
    dtype: DTypeLike,
    *,
    needs: Needs | None = None,
    name: str = "mvca-rows",
) -> PerRow:
    """Like `map_rows`, but rows in memory give a NumPy array, on this process's threads."""
    if not dataset.in_memory:
        return map_rows(dataset, function, n_columns, dtype, needs=needs, name=name)
    trailing = () if n_columns is None else (n_columns,)
    result = np.empty((dataset.shape[0], *trailing), dtype)

    def fill(block: Block) -> int:
        result[block.start : block.stop] = function(block)
        return len(block)

    needs = needs or Needs()
    needs = replace(needs, row=needs.row + 16 * (n_columns or 1))
    session = Session(dataset, needs, name=name, rereads=False, executor=Threads())
    with session, session.working():
        session.run(Reduction(fill, phase="applying the model"))
    return result


def map_rows(
    dataset: Dataset,
    function: Callable[[Block], Array],
    n_columns: int | None,
    dtype: DTypeLike,
    *,
    needs: Needs | None = None,
    name: str = "mvca-rows",
    recall: Recall | None = None,
    sparse: bool = False,
) -> da.Array:
    """Return the dask array of ``function(block)`` over all the blocks.

    For n rows, the function returns (n, `n_columns`), or (n,) if that is None.
    """
    dtype = np.dtype(dtype)
    output_row = OUTPUT_COPIES * int(
        dataset.row_bytes if sparse else (n_columns or 1) * dtype.itemsize
    )
    plan = make_plan(dataset, needs or Needs(), output_row=output_row)
    name = f"{name}-{uuid.uuid4().hex}"
    # The function holds the model, so it is in the graph once and the tasks refer to it.
    shared = DataNode(
        f"model-{name}", partial(_map_batch, Reader(dataset, plan), function, dtype, recall)
    )
    graph = {**graph_of(dataset), shared.key: shared}
    trailing = () if n_columns is None else (n_columns,)
    batches = deal(dataset, span_bounds(dataset, plan), len(plan.cuts.starts))
    for index, (batch, inputs) in enumerate(batches):
        key = (name, index, *(0 for _ in trailing))
        graph[key] = Task(key, call, shared.ref(), batch, *inputs)
    counts = tuple(batch.n_kept for batch, _ in batches)
    chunks = (counts, *((size,) for size in trailing))
    if sparse:
        return da.Array(graph, name, chunks, meta=sp.csr_array((0, 0), dtype=dtype))
    array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
    # zarr needs chunks of one length, and masks make them uneven.
    regular: da.Array = array.rechunk({0: max(counts)}, method="tasks")
    return regular


def _map_batch(
    reader: Reader,
    function: Callable[[Block], Array],
    dtype: np.dtype[Any],
    recall: Recall | None,
    batch: Batch,
    *inputs: Any,
) -> Array:
    with reader.task_memory():
        result = recall and recall(batch.first_kept, batch.first_kept + batch.n_kept)
        if result is None:
            result = stack_rows(list(map(function, reader.blocks(batch, inputs))))
        return result.astype(dtype, copy=False)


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
    # For the progress display, each chunk stands for an equal share of the rows.
    shares = {key: (n_rows + index) // len(keys) for index, key in enumerate(keys)}
    executor, start = current_executor(), 0
    with closing(Progress(name)) as progress, executor.driving():
        advance = progress.start("writing the results", n_rows)
        while start < len(keys):
            some = keys[start : start + KEYS_PER_THREAD * executor.capacity().threads]
            if len(cull(graph, some)[0]) > 2 * len(graph) * len(some) / len(keys):
                # Each round would repeat shared work, such as the mean that an array is centred on.
                some = keys[start:]
            executor.run(cull(graph, some)[0], some, {k: shares[k] for k in some}, advance, {})
            start += len(some)


class RowStream:
    """Gives the next rows of several arrays, in any amounts, and computes each chunk only once.

    A cluster computes up to two chunks ahead for each thread, and they wait on its workers.
    """

    def __init__(self, arrays: Mapping[str, Array | da.Array]) -> None:
        self._ready, self._taken = dict(arrays), 0
        self._graph: Graph = {}
        #: For each lazy array: its chunks' first rows and keys, and the chunks that wait.
        self._chunks: dict[str, tuple[list[int], list[Any], deque[Any]]] = {}
        for name, array in arrays.items():
            if isinstance(array, da.Array):
                whole = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
                self._graph.update(whole.__dask_graph__())
                keys = [(whole.name, *index) for index in np.ndindex(whole.numblocks)]
                self._chunks[name] = [0, *accumulate(whole.chunks[0][:-1])], keys, deque()
                self._ready[name] = np.empty((0, *array.shape[1:]), array.dtype)
        self._n_asked = dict.fromkeys(self._chunks, 0)
        self._executor = current_executor() if self._chunks else Threads()
        capacity = self._executor.capacity()
        self._ahead = 0 if capacity.local else capacity.threads

    def take(self, count: int) -> dict[str, Array]:
        self._taken += count
        needed = {name: bisect_left(own[0], self._taken) for name, own in self._chunks.items()}
        if any(self._n_asked[name] < needed[name] + self._ahead for name in needed):
            self._ask({name: n + 2 * self._ahead for name, n in needed.items()})
        for name, (_, _, waiting) in self._chunks.items():
            n_fetched = self._n_asked[name] - len(waiting)
            if held := [waiting.popleft() for _ in range(n_fetched, needed[name])]:
                with self._executor.driving():
                    chunks = self._executor.gather(held)
                self._ready[name] = np.concatenate([self._ready[name], *chunks])
        taken = {name: np.asarray(rows[:count]) for name, rows in self._ready.items()}
        self._ready = {name: rows[count:] for name, rows in self._ready.items()}
        return taken

    def _ask(self, stops: Mapping[str, int]) -> None:
        """Compute chunks in one call, so that tasks that several arrays share run only once."""
        new = [(n, key) for n in stops for key in self._chunks[n][1][self._n_asked[n] : stops[n]]]
        if keys := [key for _, key in new]:
            chunks = self._executor.hold(cull(self._graph, keys)[0], keys)
            for (name, _), chunk in zip(new, chunks, strict=True):
                self._chunks[name][2].append(chunk)
                self._n_asked[name] += 1

"""A result for every row, as a lazy array or at once."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block, stack_rows
from mvca_dask._core.combining import once
from mvca_dask._core.reduction import Needs, Reduction
from mvca_dask._core.settings import temporary_directory
from mvca_dask._engine.admission import admitted
from mvca_dask._engine.batches import Batch, deal, graph_of, span_bounds
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Threads
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.reading import Reader
from mvca_dask._engine.session import Session

#: NumPy for input that is in memory, and otherwise a lazy dask array.
PerRow = Array | da.Array
#: Returns the results of a range of rows without reading them, or None.
Recall = Callable[[int, int], Array | None]
# The result itself, and the copies made as it is joined and encoded.
OUTPUT_COPIES = 4


@dataclass(frozen=True)
class _Job:
    reader: Reader
    function: Callable[[Block], Array]
    dtype: np.dtype[Any]
    task_bytes: int
    work_bytes: int
    recall: Recall | None


def map_span(job: _Job, batch: Batch, *inputs: Any) -> Array:
    with admitted(job.task_bytes, job.work_bytes):
        joined = job.recall and job.recall(batch.first_kept, batch.first_kept + batch.n_kept)
        if joined is None:
            parts = list(map(job.function, job.reader.blocks(batch, inputs)))
            joined = stack_rows(parts)
        return joined.astype(job.dtype, copy=False)


def per_row(
    dataset: Dataset,
    function: Callable[[Block], Array],
    n_columns: int | None,
    dtype: DTypeLike,
    *,
    needs: Needs | None = None,
    name: str = "mvca-rows",
) -> PerRow:
    """Like `map_rows`, but at once and on this process's threads for rows that it holds."""
    if not dataset.selection.in_memory:
        return map_rows(dataset, function, n_columns, dtype, needs=needs, name=name)
    trailing = () if n_columns is None else (n_columns,)
    result = np.empty((dataset.selection.shape[0], *trailing), dtype)

    def fill(block: Block) -> int:
        result[block.start : block.stop] = function(block)
        return len(block)

    needs = needs or Needs()
    needs = replace(needs, row=needs.row + 16 * (n_columns or 1))
    with Session(dataset, needs, name=name, rereads=False, executor=Threads()) as session:
        session.solve(once(Reduction(fill, phase="applying the model")))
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
    """Apply a function to every block. It returns (n, `n_columns`), or (n,) if that is None."""
    dtype = np.dtype(dtype)
    output_row = OUTPUT_COPIES * int(
        dataset.row_bytes if sparse else (n_columns or 1) * dtype.itemsize
    )
    plan = make_plan(dataset, needs or Needs(), output_row=output_row)
    reader = Reader(dataset.detached(), plan.block_rows, plan.stage_columns, temporary_directory())
    name = f"{name}-{uuid.uuid4().hex}"
    job_key = f"model-{name}"
    job = _Job(reader, function, dtype, plan.task_bytes, plan.work_bytes, recall)
    graph = {**graph_of(dataset), job_key: DataNode(job_key, job)}
    trailing = () if n_columns is None else (n_columns,)
    batches = deal(dataset, span_bounds(dataset, plan, None), len(plan.cuts.starts))
    for index, (batch, inputs) in enumerate(batches):
        key = (name, index, *(0 for _ in trailing))
        graph[key] = Task(key, map_span, TaskRef(job_key), batch, *inputs)
    counts = tuple(batch.n_kept for batch, _ in batches)
    chunks = (counts, *((size,) for size in trailing))
    if sparse:
        return da.Array(graph, name, chunks, meta=sp.csr_array((0, 0), dtype=dtype))
    array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
    regular: da.Array = array.rechunk({0: max(counts)}, method="tasks")
    return regular

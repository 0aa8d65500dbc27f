"""How a dataset is cut into tasks and blocks within the memory budget, or why it cannot be.

A *span* is a range of rows that is read together, so that no chunk is decoded twice. It gives one
block or several. A *batch* is the neighbouring spans that one task reads.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core import passes
from mvca_dask._core.block import Cuts
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.passes import Needs
from mvca_dask._core.process import CACHE_SHARE
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Capacity, current_executor
from mvca_dask._sources import masks

#: A sparse block of this size is still in the CPU's last cache when it is decoded and checked.
LARGEST_DECODED = 8 * 2**20


@dataclass(frozen=True)
class Plan:
    """The sizes of a dataset's spans and blocks, and the division of each process's memory."""

    cuts: Cuts
    #: The most rows in a block, their decoded size, and that of the whole matrix.
    block_rows: int
    block_bytes: int
    matrix_bytes: int
    #: The columns to decode at a time, where a span's chunks do not fit together.
    stage_columns: int | None
    #: The blocks that a task reads from a remote source while it computes on another.
    reads_ahead: int
    #: What one task may hold, and what all the tasks of a process may.
    task_bytes: int
    work_bytes: int
    #: The bytes of each process that may hold decoded blocks.
    cache_bytes: int
    budget: int
    #: Whether the caches of all the processes can hold the whole matrix.
    fits_cache: bool
    #: Whether a cluster's workers have room to do the driver's work on a sample.
    solves_samples: bool = False

    @property
    def n_blocks(self) -> int:
        return len(self.cuts.starts) * math.ceil(self.cuts.longest / self.block_rows)


def make_plan(
    dataset: Dataset, needs: Needs, capacity: Capacity | None = None, *, output_row: int = 0
) -> Plan:
    """Size the blocks and the cache. `output_row` is the bytes of a task's result for each row."""
    if 0 in dataset.shape:
        rows, columns = dataset.shape
        raise InputError(f"X has {rows} rows and {columns} columns; at least 1 of each is needed.")
    capacity = capacity or current_executor(dataset.in_memory).capacity()
    source, row_bytes = dataset.source, dataset.row_bytes
    n_rows, n_columns = source.shape

    # The driver's own memory comes first. The tasks and the cache share the `room` that is left.
    driver_budget = capacity.budget if capacity.local else memory_budget()
    if (most_held := max(needs.driver, needs.peak)) > driver_budget:
        raise _refusal(most_held, driver_budget, needs.advice)
    taken = needs.driver if capacity.local else needs.shared
    room = capacity.budget - taken

    # A task takes fixed + buffers + block_rows * row_cost bytes.
    fixed = passes.fixed_task_bytes(needs, capacity.local)
    row_cost = passes.READ_COPIES * row_bytes + needs.row + output_row
    if fixed + row_cost > room:
        raise _refusal(taken + fixed + row_cost, capacity.budget, needs.advice)
    chunk = max(part.source.chunk_bytes for part in dataset.parts.values())
    # Sparse blocks are cut from decoded chunks, which a task keeps until it has passed them.
    buffers: float = passes.READ_COPIES * chunk if source.sparse and not source.computed else 0
    n_threads = capacity.threads_per_process
    n_tasks, allowed = passes.share_memory(room, fixed + buffers, row_bytes, row_cost, n_threads)
    wanted_rows = math.ceil(_wanted_block_bytes(dataset, needs, capacity) / row_bytes)
    block_rows = max(1, min(int(allowed / row_cost), wanted_rows, n_rows))

    # Spans end where chunks do, so a span can be longer than the block that was wanted.
    cuts, stage_columns = source.cuts(block_rows), None
    span_rows = cuts.longest
    span_output = span_rows * output_row
    if source.computed:
        # Dask gives a task its chunks whole, and the task cuts them into blocks.
        buffers = 2 * span_rows * row_bytes if span_rows > block_rows else 0
        if span_output > allowed:
            cuts = Cuts.at(sorted({*cuts.starts, *range(0, n_rows, block_rows)}), n_rows)
        elif buffers:
            buffers += span_output
        block_rows = max(1, min(block_rows, int((room - fixed - buffers) / row_cost)))
    elif source.sparse:
        pass  # A sparse source can be cut at any row.
    elif span_rows <= block_rows or fixed + span_rows * row_cost <= room:
        # A whole span fits in memory, so it is the block.
        block_rows = span_rows
        buffers = 2 * chunk if chunk > block_rows * row_bytes else 0
    else:
        # Decode a span's chunks a few at a time into a scratch file, and read blocks from that.
        stage_columns = min(source.grid[1] * max(1, int(allowed / 6 // chunk)), n_columns)
        buffers = passes.READ_COPIES * chunk * math.ceil(stage_columns / source.grid[1])
        block_rows = max(1, min(block_rows, int((room - fixed - buffers) / (2 * row_cost))))
        if fixed + buffers + block_rows * row_cost + 2 * span_output <= room:
            buffers += 2 * span_output
        else:  # Even a span's output is too large, so each block decodes its chunks anew.
            cuts = Cuts.every(block_rows, n_rows)

    task_bytes = int(fixed + buffers + block_rows * row_cost)
    if task_bytes > room:
        advice = (
            f"One stored chunk decodes to {format_bytes(chunk)}, and reading it takes a few times "
            "that. Store the matrix in smaller chunks."
        )
        raise _refusal(taken + task_bytes, capacity.budget, advice)
    ahead = 0
    if source.remote and stage_columns is None:
        # The first read ahead adds only the block in use. A task with buffers must read in order.
        block, spare = block_rows * row_bytes, 0.75 * (room / n_tasks - task_bytes)
        ahead = int(np.clip((spare / block + 2) // passes.READ_COPIES, 0, 1 if buffers else 8))
        task_bytes += int(max(passes.READ_COPIES * ahead - 2, 0) * block)
    work_bytes = task_bytes * min(n_tasks, room // task_bytes)
    if capacity.local:
        # The cache must also leave room for the driver's peak, when tasks work on a sample.
        room = min(room, capacity.budget - needs.peak)
    solves_samples = not capacity.local and 0 < needs.on_sample <= capacity.budget
    if solves_samples:
        room = min(room, capacity.budget - needs.on_sample)
    cache_bytes = int(CACHE_SHARE * max(room - work_bytes, 0))
    matrix_bytes = int(row_bytes * dataset.shape[0])
    return Plan(
        cuts=cuts,
        block_rows=block_rows,
        block_bytes=int(block_rows * row_bytes),
        matrix_bytes=matrix_bytes,
        stage_columns=stage_columns,
        reads_ahead=ahead,
        task_bytes=task_bytes,
        work_bytes=work_bytes,
        cache_bytes=cache_bytes,
        budget=capacity.budget,
        solves_samples=solves_samples,
        fits_cache=matrix_bytes <= cache_bytes * capacity.processes,
    )


def _wanted_block_bytes(dataset: Dataset, needs: Needs, capacity: Capacity) -> float:
    """Return the size that blocks would have if memory were no limit."""
    source = dataset.source
    per_thread = source.shape[0] * dataset.row_bytes / capacity.threads
    # Where every block makes a summary of its own, blocks should be large beside a summary.
    summary = 0 if needs.accumulates else needs.summary
    if source.in_memory and capacity.local:
        wanted = max(per_thread, passes.SMALLEST_BLOCK)
    else:  # Reads take uneven times, so each thread gets several blocks.
        wanted = max(per_thread / 4, passes.SMALLEST_BLOCK, summary)
    on_disk = not (source.in_memory or source.remote)
    largest = LARGEST_DECODED if source.sparse and on_disk else passes.LARGEST_BLOCK
    return min(wanted, max(largest, 4 * summary))


def count_batches(
    dataset: Dataset, needs: Needs, capacity: Capacity, plan: Plan, n_spans: int
) -> int:
    """Return the number of tasks for a pass over `n_spans` spans."""
    source, threads = dataset.source, capacity.threads
    if any(part.source.computed for part in dataset.parts.values()):
        return n_spans  # A task holds all its chunks of a dask array at once.
    if needs.summary > passes.LARGE_SUMMARY:
        # A finished task's summary waits for the others, so start no more than can run at once.
        return min(threads, plan.work_bytes // plan.task_bytes) if capacity.local else threads
    if needs.sticky and not capacity.local:
        return threads  # Dask moves only the tasks that wait to other workers, and none will wait.
    # Otherwise a few tasks for each thread balance the load and move the progress bar.
    if dataset.in_memory:
        per_thread = max(n_spans // (8 * threads), 1)
    else:
        per_thread = max(n_spans // (2 * threads), 2)
        if source.sparse and source.chunk_bytes:
            # Two tasks both decode the chunk where they meet, so give each at least 32 chunks.
            n_chunks = plan.matrix_bytes // source.chunk_bytes
            per_thread = min(per_thread, max(n_chunks // (32 * threads), 1))
        if source.remote:  # Nothing hides a task's first request, so give each at least 32 spans.
            per_thread = min(per_thread, max(n_spans // (32 * threads), 1))
    return threads * min(per_thread, passes.TASKS_PER_THREAD)


def _refusal(needed: float, budget: int, advice: str) -> BudgetError:
    return BudgetError(
        f"This needs {format_bytes(int(needed))} of memory in one process, but mvca.memory is "
        f"{format_bytes(budget)}. {advice + ' Or raise' if advice else 'Raise'} mvca.memory "
        "(--memory on the command line)."
    )


@dataclass(frozen=True)
class Batch:
    """The neighbouring spans that one task reads."""

    #: The source rows at which they start and stop.
    bounds: Sequence[int]
    #: The index in the matrix of their first kept row, and how many are kept.
    first_kept: int
    n_kept: int
    #: The task's first input is the mask of its rows. This many follow for each of the parts.
    n_inputs: tuple[int, ...]


#: A batch, and the inputs that carry rows to its task: arrays, or references to tasks.
Loaded = tuple[Batch, tuple[Any, ...]]


def graph_of(dataset: Dataset) -> dict[Any, Any]:
    """Return the tasks that compute those parts of a dataset that are dask arrays."""
    return {key: task for p in dataset.parts.values() for key, task in p.source.graph().items()}


def span_bounds(dataset: Dataset, plan: Plan) -> list[int]:
    """Return the source rows that bound the spans. A slice of a long source has only its own."""
    starts, keep = plan.cuts.starts, dataset.keep
    if not isinstance(keep, masks.SparseMask):
        return [*starts, dataset.source.shape[0]]
    start, stop = int(keep.places[0]), int(keep.places[-1]) + 1
    return [start, *starts[bisect_right(starts, start) : bisect_left(starts, stop)], stop]


def deal(dataset: Dataset, bounds: Sequence[int], count: int) -> list[Loaded]:
    """Deal spans into at most `count` batches, of about as many rows each and none empty."""
    keep, n_spans = dataset.keep, len(bounds) - 1
    places = list(range(n_spans + 1))
    if count < n_spans:
        even = np.linspace(bounds[0], bounds[-1], count + 1)
        places = np.unique(np.rint(np.interp(even, bounds, places)).astype(int)).tolist()
    first_kept, batches = 0, []
    for first, last in pairwise(places):
        start, stop = bounds[first], bounds[last]
        mask = None if keep is None else keep[start:stop]
        if n_kept := stop - start if mask is None else masks.n_kept(mask):
            inputs = [part.source.inputs(start, stop) for part in dataset.parts.values()]
            batch = Batch(bounds[first : last + 1], first_kept, n_kept, tuple(map(len, inputs)))
            batches.append((batch, (mask, *(item for part in inputs for item in part))))
        first_kept += n_kept
    return batches

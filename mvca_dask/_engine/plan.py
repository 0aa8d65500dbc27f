"""How a dataset is cut into blocks within the memory budget, or why it cannot be.

A planned dataset as the arguments of tasks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.passes import Needs
from mvca_dask._core.settings import memory_budget
from mvca_dask._core.source import Cuts
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Capacity, current_executor
from mvca_dask._engine.memory import CACHE_SHARE

MiB = 2**20
LARGEST_BLOCK = 32 * MiB
# A block of this size is still in the CPU's last cache when it has been decoded and checked.
LARGEST_DECODED = 8 * MiB
SMALLEST_BLOCK = MiB // 2
# With blocks below this size, another thread would only queue for the GIL.
TINY_BLOCK = MiB // 16
# A read holds the encoded bytes, the decoded chunk and the block.
READ_COPIES = 3
LARGE_SUMMARY = 2 * MiB


@dataclass(frozen=True)
class Plan:
    """A span of the source gives one block or several."""

    cuts: Cuts
    block_rows: int
    block_bytes: int
    matrix_bytes: int
    #: The columns to decode at a time, where a span's chunks do not fit together.
    stage_columns: int | None
    #: What one task may hold, and what all the tasks of a process may.
    task_bytes: int
    work_bytes: int
    #: The bytes of each process that may hold decoded blocks.
    cache_bytes: int
    budget: int
    fits_cache: bool

    @property
    def n_blocks(self) -> int:
        return len(self.cuts.starts) * -(-self.cuts.longest // self.block_rows)


def make_plan(
    dataset: Dataset, needs: Needs, capacity: Capacity | None = None, *, output_row: int = 0
) -> Plan:
    """Size the blocks and the cache. `output_row` is what a task keeps for each row of its span."""
    if 0 in dataset.shape:
        rows, columns = dataset.shape
        raise InputError(f"X has {rows} rows and {columns} columns; at least 1 of each is needed.")
    capacity = capacity or current_executor(dataset.in_memory).capacity()
    source = dataset.source
    n_rows, n_columns = source.shape
    threads = capacity.threads_per_process
    row = dataset.row_bytes
    row_cost = READ_COPIES * row + needs.row + output_row

    driver_budget = capacity.budget if capacity.local else memory_budget()
    if (most_held := max(needs.driver, needs.peak)) > driver_budget:
        raise _refusal(most_held, driver_budget, needs.advice)
    room = capacity.budget - (needs.driver if capacity.local else needs.shared)
    if needs.summary <= LARGE_SUMMARY:
        copies = 8  # A thread has several batches, whose summaries wait to be merged.
    else:
        copies = 0 if needs.accumulates and capacity.local else 2
    fixed = needs.task + needs.summary * copies
    if fixed + row_cost > room:
        raise _refusal(capacity.budget - room + fixed + row_cost, capacity.budget, needs.advice)

    chunk = max(part.source.chunk_bytes for part in dataset.parts.values())
    # Sparse blocks are cut from decoded chunks, which a task keeps until it has passed them.
    held: float = READ_COPIES * chunk * (source.sparse and not source.computed)
    # Every core gets a task first. The blocks and the cache share what that leaves.
    least_task = fixed + held + row_cost * max(TINY_BLOCK / row, 1)
    slots = max(1, min(threads, int(room // least_task)))
    allowance = (room / slots - fixed - held) / 2
    # Blocks that each make a summary must be large beside it.
    per_block = 0 if needs.accumulates else needs.summary
    even_share = max(n_rows * row / (4 * capacity.threads), SMALLEST_BLOCK, per_block)
    if source.in_memory and capacity.local:
        even_share = max(n_rows * row / capacity.threads, SMALLEST_BLOCK)
    largest = LARGEST_DECODED if source.sparse and not source.in_memory else LARGEST_BLOCK
    wanted_bytes = min(even_share, max(largest, 4 * per_block))
    block_rows = max(1, min(int(allowance / row_cost), int(-(-wanted_bytes // row)), n_rows))

    stage_columns = None
    cuts = source.cuts(block_rows)
    band = cuts.longest
    if source.computed:
        # A task is given its chunks whole.
        held = 2 * band * row * (band > block_rows)
        if band * output_row > allowance:
            cuts = Cuts.at(sorted({*cuts.starts, *range(0, n_rows, block_rows)}), n_rows)
        elif held:
            held += band * output_row
    elif source.sparse:
        pass
    elif band <= block_rows or fixed + band * row_cost <= room:
        block_rows = band
        held = 2 * chunk if chunk > block_rows * row else 0
    else:
        # Decode a few chunks at a time into scratch, and cut the blocks from that.
        stage_columns = min(source.grid[1] * max(1, int(allowance / 6 // chunk)), n_columns)
        held = READ_COPIES * chunk * -(-stage_columns // source.grid[1])
        block_rows = max(1, min(block_rows, int((room - fixed - held) / (2 * row_cost))))
        whole_band = fixed + held + block_rows * row_cost + 2 * band * output_row <= room
        cuts = cuts if whole_band else Cuts.every(block_rows, n_rows)
        held += 2 * band * output_row * whole_band

    task_bytes = int(fixed + held + block_rows * row_cost)
    if task_bytes > room:
        advice = (
            f"One stored chunk decodes to {format_bytes(chunk)}, and reading it takes a few times "
            "that. Store the matrix in smaller chunks."
        )
        raise _refusal(capacity.budget - room + task_bytes, capacity.budget, advice)
    work_bytes = task_bytes * min(slots, room // task_bytes)
    # Work on a sample takes the tasks' memory while the driver holds its most.
    spare = min(room, capacity.budget - needs.peak * capacity.local) - work_bytes
    cache_bytes = int(CACHE_SHARE * max(spare, 0))
    matrix_bytes = int(row * dataset.shape[0])
    return Plan(
        cuts=cuts,
        block_rows=block_rows,
        block_bytes=int(block_rows * row),
        matrix_bytes=matrix_bytes,
        stage_columns=stage_columns,
        task_bytes=task_bytes,
        work_bytes=work_bytes,
        cache_bytes=cache_bytes,
        budget=capacity.budget,
        fits_cache=matrix_bytes <= cache_bytes * capacity.processes,
    )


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
    #: How many of the task's inputs each part has. They follow the mask of the rows.
    n_inputs: tuple[int, ...]


#: A batch, and the inputs that carry rows to its task: arrays, or references to tasks.
Loaded = tuple[Batch, tuple[Any, ...]]


def graph_of(dataset: Dataset) -> dict[Any, Any]:
    return {key: task for p in dataset.parts.values() for key, task in p.source.graph().items()}


def span_bounds(dataset: Dataset, plan: Plan, rows: range | None, least: int = 1) -> list[int]:
    """Return the source rows that bound the spans of some of the matrix's rows, or of all."""
    starts, keep = plan.cuts.starts, dataset.keep
    if rows is None:
        return [*starts, dataset.source.shape[0]]
    start, stop = rows.start, rows.stop
    if keep is not None:
        start, stop = (np.flatnonzero(keep)[[start, stop - 1]] + [0, 1]).tolist()
    bounds = [start, *starts[bisect_right(starts, start) : bisect_left(starts, stop)], stop]
    if len(bounds) <= least and dataset.in_memory:
        # So few spans would leave threads idle, and rows in memory can be cut anywhere.
        even = [start + (stop - start) * index // least for index in range(least)]
        return sorted({*bounds, *even})
    return bounds


def deal(dataset: Dataset, bounds: Sequence[int], count: int) -> list[Loaded]:
    """Deal spans into at most `count` batches, of about as many rows each and none empty."""
    keep, n_spans = dataset.keep, len(bounds) - 1
    places = list(range(n_spans + 1))
    if count < n_spans:
        even = np.linspace(bounds[0], bounds[-1], count + 1)
        places = np.unique(np.rint(np.interp(even, bounds, places)).astype(int)).tolist()
    first_kept = bounds[0] if keep is None else int(np.count_nonzero(keep[: bounds[0]]))
    batches = []
    for first, last in pairwise(places):
        start, stop = bounds[first], bounds[last]
        mask = None if keep is None else keep[start:stop]
        if n_kept := stop - start if mask is None else int(np.count_nonzero(mask)):
            inputs = [part.source.inputs(start, stop) for part in dataset.parts.values()]
            batch = Batch(bounds[first : last + 1], first_kept, n_kept, tuple(map(len, inputs)))
            batches.append((batch, (mask, *(item for part in inputs for item in part))))
        first_kept += n_kept
    return batches

"""How a dataset is cut into blocks within the memory budget, or why it cannot be."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import Array, Needs
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._core.source import DaskSource, MemorySource, Selection, Source
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import Capacity, current_executor

MiB = 2**20
LARGEST_BLOCK = 32 * MiB
SMALLEST_BLOCK = MiB // 2
# A read holds the encoded bytes, the decoded chunk and the block.
READ_COPIES = 3
INDEX_BYTES = 4
OFFSETS_AT_ONCE = 2**18
LARGE_SUMMARY = 2 * MiB


@dataclass(frozen=True)
class Plan:
    """A *span* is the source rows that are read together. It gives one block or several."""

    #: (spans + 1,) the source rows at which spans start and stop.
    bounds: Array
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
        return int(np.sum(-(-np.diff(self.bounds) // self.block_rows)))


def entry_bytes(selection: Selection) -> int:
    """Return the bytes of one value, as stored or as computed, whichever is more."""
    value = max(selection.dtype.itemsize, selection.source.dtype.itemsize)
    return value + INDEX_BYTES * selection.source.sparse


def row_bytes(selection: Selection) -> float:
    """Return the mean bytes of one decoded row."""
    source = selection.source
    n_rows, n_columns = source.shape
    if not source.sparse:
        return n_columns * entry_bytes(selection)
    if isinstance(source, DaskSource):
        entries = source.entries_per_row
    else:
        entries = int(source.entry_offsets(n_rows, n_rows)[0]) / max(n_rows, 1)
    return entries * entry_bytes(selection) + INDEX_BYTES


def make_plan(
    dataset: Dataset, needs: Needs, capacity: Capacity | None = None, *, output_row: int = 0
) -> Plan:
    """Size the blocks and the cache. `output_row` is what a task keeps for each row of its span."""
    if 0 in dataset.selection.shape:
        rows, columns = dataset.selection.shape
        raise InputError(f"X has {rows} rows and {columns} columns; at least 1 of each is needed.")
    capacity = capacity or current_executor().capacity()
    source = dataset.selection.source
    n_rows, n_columns = source.shape
    threads = capacity.threads_per_process
    row = sum(row_bytes(part) for part in dataset.parts.values())
    row_cost = READ_COPIES * row + needs.row + output_row

    driver_budget = capacity.budget if capacity.local else memory_budget()
    if needs.driver > driver_budget:
        raise _refusal(needs.driver, driver_budget, needs.advice)
    room = capacity.budget - needs.driver * capacity.local
    fixed = needs.task + needs.summary * (2 if needs.summary > LARGE_SUMMARY else 8)
    if fixed + row_cost > room:
        raise _refusal(capacity.budget - room + fixed + row_cost, capacity.budget, needs.advice)

    # Half of the room is for the blocks at work, which leaves half for the cache.
    slots = max(1, min(threads, int(room // (2 * (fixed + row_cost)))))
    allowance = max(room / (2 * slots) - fixed, (room / slots - fixed) / 4)
    even_share = max(n_rows * row / (4 * capacity.threads), SMALLEST_BLOCK, needs.summary)
    if isinstance(source, MemorySource) and capacity.local:
        even_share = max(n_rows * row / capacity.threads, SMALLEST_BLOCK)
    wanted_bytes = min(even_share, max(LARGEST_BLOCK, 4 * needs.summary))
    block_rows = max(1, min(int(allowance / row_cost), int(-(-wanted_bytes // row)), n_rows))

    stage_columns = None
    chunk = max(_chunk_bytes(part) for part in dataset.parts.values())
    if isinstance(source, DaskSource):
        bounds = _grouped(np.cumsum([0, *source.array.chunks[0]]), block_rows)
        band = int(np.diff(bounds).max())
        held = 2 * band * row
        if band * output_row > allowance:
            bounds = np.union1d(bounds, _regular(n_rows, block_rows))
        else:
            held += band * output_row
        if band <= block_rows:
            held = 0
    elif source.sparse:
        bounds = _by_entries(dataset.selection, source, block_rows)
        held = 2 * chunk
    elif (band := min(source.grid[0], n_rows)) <= block_rows or fixed + band * row_cost <= room:
        block_rows = max(band, block_rows // band * band)
        bounds = _regular(n_rows, block_rows)
        held = 2 * chunk if chunk > block_rows * row else 0
    else:
        # Decode a few chunks at a time into scratch, and cut the blocks from that.
        stage_columns = min(source.grid[1] * max(1, int(allowance / 6 // chunk)), n_columns)
        held = READ_COPIES * chunk * -(-stage_columns // source.grid[1])
        block_rows = max(1, min(block_rows, int((room - fixed - held) / (2 * row_cost))))
        whole_band = fixed + held + block_rows * row_cost + 2 * band * output_row <= room
        bounds = _regular(n_rows, band if whole_band else block_rows)
        held += 2 * band * output_row * whole_band

    task_bytes = int(fixed + held + block_rows * row_cost)
    if task_bytes > room:
        advice = (
            f"One stored chunk decodes to {format_bytes(chunk)}, and reading it takes a few times "
            "that. Store the matrix in smaller chunks."
        )
        raise _refusal(capacity.budget - room + task_bytes, capacity.budget, advice)
    work_bytes = task_bytes * min(threads, room // task_bytes)
    # What the allocator keeps of freed blocks counts against the budget too.
    cache_bytes = int(0.85 * (room - work_bytes))
    matrix_bytes = int(row * dataset.selection.shape[0])
    return Plan(
        bounds=bounds,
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


def _chunk_bytes(selection: Selection) -> int:
    source = selection.source
    if isinstance(source, DaskSource):
        return int(max(source.array.chunks[0]) * row_bytes(selection))
    return source.chunk_bytes


def _regular(n_rows: int, step: int) -> Array:
    return np.append(np.arange(0, n_rows, step), n_rows)


def _grouped(edges: Array, most_rows: int) -> Array:
    """Join neighbouring chunks into spans of at most so many rows, splitting none."""
    bounds = [0]
    for start, stop in pairwise(np.unique(edges)):
        if stop - bounds[-1] > most_rows and start > bounds[-1]:
            bounds.append(int(start))
    return np.array([*bounds, edges[-1]])


def _by_entries(selection: Selection, source: Source, mean_rows: int) -> Array:
    """Cut sparse rows into spans that hold no more entries than `mean_rows` average rows do."""
    n_rows = source.shape[0]
    most_entries = int(mean_rows * row_bytes(selection) / entry_bytes(selection))
    bounds = [0]
    loaded, offsets = 0, np.zeros(1, np.int64)
    while (start := bounds[-1]) < n_rows:
        stop = min(start + mean_rows, n_rows)
        if stop >= loaded + len(offsets):
            end = min(max(stop, start + OFFSETS_AT_ONCE), n_rows)
            loaded, offsets = start, source.entry_offsets(start, end).astype(np.int64)
        last = loaded + offsets.searchsorted(offsets[start - loaded] + most_entries, "right") - 1
        bounds.append(max(start + 1, min(stop, int(last))))
    return np.array(bounds)

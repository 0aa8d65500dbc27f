"""A planned dataset as the arguments of tasks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.plan import Plan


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
    starts, keep = plan.cuts.starts, dataset.selection.keep
    if rows is None:
        return [*starts, dataset.selection.source.shape[0]]
    start, stop = rows.start, rows.stop
    if keep is not None:
        start, stop = (np.flatnonzero(keep)[[start, stop - 1]] + [0, 1]).tolist()
    bounds = [start, *starts[bisect_right(starts, start) : bisect_left(starts, stop)], stop]
    if len(bounds) <= least and dataset.selection.in_memory:
        # So few spans would leave threads idle, and rows in memory can be cut anywhere.
        even = [start + (stop - start) * index // least for index in range(least)]
        return sorted({*bounds, *even})
    return bounds


def deal(dataset: Dataset, bounds: Sequence[int], count: int) -> list[Loaded]:
    """Deal spans into at most `count` batches, of about as many rows each and none empty."""
    keep, n_spans = dataset.selection.keep, len(bounds) - 1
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

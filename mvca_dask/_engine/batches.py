"""A planned dataset as the arguments of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask
import numpy as np
from dask.base import optimize
from dask.task_spec import TaskRef

from mvca_dask._core.block import view_rows
from mvca_dask._core.source import DaskSource, MemorySource
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.plan import Plan
from mvca_dask._engine.reading import KEEP, Carried, Part, Reader, Span


@dataclass(frozen=True)
class Batch:
    """The spans of one task, with the inputs that carry rows to it: arrays or graph references."""

    spans: tuple[Span, ...]
    inputs: tuple[Any, ...]

    @property
    def n_rows(self) -> int:
        return sum(span.n_kept for span in self.spans)


class Layout:
    """The reader and the spans of a dataset, and the graph of its dask arrays."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        self._dataset = dataset
        self._keys: dict[str, list[list[Any]]] = {}
        self._edges: dict[str, Any] = {}
        self.graph: dict[Any, Any] = {}
        parts = {}
        for name, selection in dataset.parts.items():
            source = selection.source
            parts[name] = Part(
                None if isinstance(source, MemorySource | DaskSource) else source,
                source.sparse,
                selection.dtype,
                selection.columns,
                selection.prepare,
                dataset.rule(name),
            )
            if isinstance(source, DaskSource):
                (array,) = optimize(source.array)
                self.graph.update(array.__dask_graph__())
                self._keys[name] = array.__dask_keys__()
                self._edges[name] = np.cumsum([0, *array.chunks[0]])
        scratch = dask.config.get("temporary-directory", None)
        self.reader = Reader(
            parts, plan.block_rows, plan.stage_columns, None if scratch is None else str(scratch)
        )
        keep = dataset.selection.keep
        self.spans: list[Span] = []
        first_kept = 0
        for start, stop in pairwise(plan.bounds.tolist()):
            n_kept = stop - start if keep is None else int(np.count_nonzero(keep[start:stop]))
            if n_kept:
                self.spans.append(Span(start, stop, first_kept, n_kept, {}))
            first_kept += n_kept

    def batches(self, count: int) -> list[Batch]:
        """Deal the spans into runs of neighbours."""
        # A task holds all its inputs at once, so chunks that Dask computes go a span at a time.
        count = len(self.spans) if self.graph else min(count, len(self.spans))
        cuts = [len(self.spans) * index // count for index in range(count + 1)]
        return [self._batch(self.spans[start:stop]) for start, stop in pairwise(cuts)]

    def _batch(self, spans: Sequence[Span]) -> Batch:
        inputs: list[Any] = []
        keep = self._dataset.selection.keep
        filled = []
        for span in spans:
            carried = {}
            whole = (span.start, span.stop)
            if keep is not None:
                carried[KEEP] = Carried(len(inputs), whole)
                inputs.append(keep[span.start : span.stop, None])
            for name, selection in self._dataset.parts.items():
                if isinstance(selection.source, MemorySource):
                    carried[name] = Carried(len(inputs), whole)
                    inputs.append(view_rows(selection.source.array, slice(*whole)))
                elif name in self._keys:
                    edges = self._edges[name]
                    top = edges.searchsorted(span.start, "right") - 1
                    bottom = edges.searchsorted(span.stop, "left")
                    bands = self._keys[name][top:bottom]
                    edges = tuple(edges[top : bottom + 1].tolist())
                    carried[name] = Carried(len(inputs), edges, len(bands[0]))
                    inputs += [TaskRef(key) for band in bands for key in band]
            filled.append(replace(span, carried=carried))
        return Batch(tuple(filled), tuple(inputs))

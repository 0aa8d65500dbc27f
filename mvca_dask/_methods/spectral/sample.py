"""A sample whose covariance resembles the matrix's, drawn in the pass that finds the column means.

This is priority sampling by w‖x‖². An axis with a large eigenvalue is carried by rows that hold
that much of the sum of squares, so the sample has some of them, however few they are.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from operator import iadd
from typing import Self

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.reduction import Reduction, Solver
from mvca_dask._kernels.tiles import squared_lengths
from mvca_dask._methods.spectral.moments import Moments, column_moments
from mvca_dask._methods.spectral.problem import Columns
from mvca_dask._solvers.sampling import uniform_by_index

#: A task drops its surplus rows once it holds this many times the sample.
SLACK = 1.25


@dataclass(frozen=True)
class WeightedRows:
    #: Sums over these rows, with their weights, are unbiased for those over the matrix.
    block: Block
    #: The w‖x‖² that one row stands for, unless its own is more.
    threshold: float


def columns_and_sample(n_entries: int, seed: int) -> Solver[tuple[Columns, WeightedRows | None]]:
    """Make one pass. There is no sample if every row is zero, or longer than `n_entries`."""
    drawing: _Drawing = yield Reduction(
        accumulator=partial(_Drawing, n_entries, seed),
        merge=_merged,
        absorb=iadd,
        phase="column means",
    )
    return drawing.moments.columns(), drawing.rows()


class _Drawing:
    """The column moments so far, and the rows of highest priority that fit `n_entries`."""

    def __init__(self, n_entries: int, seed: int) -> None:
        self._n_entries, self._seed = n_entries, seed
        self.moments = Moments(0.0, np.zeros(0), np.zeros(0))
        #: The highest priority that has been left out.
        self._threshold = 0.0
        #: Rows in order, with their priorities.
        self._parts: list[tuple[Block, Array]] = []
        self._n_held = 0

    def add(self, block: Block) -> None:
        self.moments += column_moments(block)
        uniform = uniform_by_index(np.arange(block.start, block.stop), self._seed)
        self._keep(block, block.counts * squared_lengths(block.rows) / uniform)
        if self._n_held > SLACK * self._n_entries:
            self._prune()

    def summary(self) -> Self:
        self._prune()
        return self

    def __iadd__(self, other: "_Drawing") -> Self:
        self.moments += other.moments
        self._threshold = max(self._threshold, other._threshold)
        self._parts = self._parts + other._parts
        return self.summary()

    def rows(self) -> WeightedRows | None:
        if not self._parts:
            return None
        block = stack_blocks([block for block, _ in self._parts])
        weights = np.maximum(block.counts, self._threshold / squared_lengths(block.rows))
        return WeightedRows(replace(block, weights=weights), self._threshold)

    def _keep(self, block: Block, priorities: Array) -> None:
        if len(kept := np.flatnonzero(priorities > self._threshold)):
            self._parts.append((block.take(kept), priorities[kept]))
            self._n_held += int(_sizes(block)[kept].sum())

    def _prune(self) -> None:
        if not self._parts:
            return
        priorities = np.concatenate([priorities for _, priorities in self._parts])
        order = np.argsort(-priorities)
        sizes = np.concatenate([_sizes(block) for block, _ in self._parts])[order]
        if (n_kept := sizes.cumsum().searchsorted(self._n_entries, "right")) < len(order):
            self._threshold = max(self._threshold, float(priorities[order[n_kept]]))
        # Part by part, so that the rows are never held twice.
        waiting, self._parts, self._n_held = self._parts[::-1], [], 0
        while waiting:
            self._keep(*waiting.pop())


def _merged(first: _Drawing, second: _Drawing) -> _Drawing:
    merged = copy(first)
    merged += second
    return merged


def _sizes(block: Block) -> Array:
    """Return each row's entries, and four more for the memory of its priority and its weight."""
    rows = block.rows
    entries = np.diff(rows.indptr) if sp.issparse(rows) else np.full(len(rows), rows.shape[1])
    return np.asarray(entries + 4)

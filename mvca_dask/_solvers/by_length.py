"""A sample for a sum of squares, drawn in one pass by priority sampling on w‖x‖².

In sparse counts a few rows can hold much of the sum. A uniform sample misses them or counts them
many times over. This one has each of them once, and lets every other row stand for many.
"""

import math
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.reduction import Context, Reduction, Solver
from mvca_dask._kernels.tiles import squared_lengths
from mvca_dask._solvers.sampling import Sample, draw, uniform_by_index

# A row takes as much memory as so many entries besides its own.
ROW_ENTRIES = 4
# A task drops its surplus rows once it holds this many times the sample.
SLACK = 1.25


def draw_by_length(
    context: Context, size: int, entries_per_row: float, rng: np.random.Generator
) -> Solver[Sample]:
    """Draw sparse rows that take about as much memory as `size` average ones."""
    # Rounded, since the average may be an estimate that depends on the chunks.
    n_entries = 2 ** round(math.log2(size * (entries_per_row + ROW_ENTRIES)))
    drawing = partial(_Drawn, n_entries, int(rng.integers(2**63)))
    drawn: _Drawn = yield Reduction(accumulator=drawing, merge=_Drawn.joined, phase="sampling")
    # Nothing is drawn if every row is zero, or if the first to be drawn does not fit.
    return drawn.sample(context.shape[0]) or (yield from draw(context, size, rng))


class _Drawn:
    """The rows of highest priority so far, with their places in the matrix and their priorities."""

    def __init__(self, n_entries: int, seed: int) -> None:
        self._n_entries, self._seed = n_entries, seed
        self._parts: list[tuple[Block, Array, Array]] = []
        self._n_held = 0
        #: The highest priority that has been left out.
        self._threshold = 0.0

    def add(self, block: Block) -> None:
        index = np.arange(block.start, block.stop)
        priorities = block.counts * _importance(block) / uniform_by_index(index, self._seed)
        self._keep(block, index, priorities)
        if self._n_held > SLACK * self._n_entries:
            self.summary()

    def summary(self) -> "_Drawn":
        """Drop the rows of lowest priority until the rest fit."""
        if self._n_held > self._n_entries:
            priorities = np.concatenate([part[2] for part in self._parts])
            order = np.argsort(-priorities)
            sizes = np.concatenate([_sizes(part[0]) for part in self._parts])[order]
            first_out = order[sizes.cumsum().searchsorted(self._n_entries, "right")]
            self._threshold = max(self._threshold, float(priorities[first_out]))
        # Part by part, so that the rows are never held twice.
        waiting, self._parts, self._n_held = self._parts[::-1], [], 0
        while waiting:
            self._keep(*waiting.pop())
        return self

    def joined(self, later: "_Drawn") -> "_Drawn":
        both = _Drawn(self._n_entries, self._seed)
        both._parts, both._n_held = self._parts + later._parts, self._n_held + later._n_held
        both._threshold = max(self._threshold, later._threshold)
        return both.summary()

    def sample(self, n_rows: int) -> Sample | None:
        if not self._parts:
            return None
        block = stack_blocks([part[0] for part in self._parts])
        # With these weights, a mean over the sample is unbiased for the mean over the matrix.
        weights = np.maximum(block.counts, self._threshold / _importance(block))
        weighted = Block(block.rows, weights=weights * (len(block) / n_rows), sides=block.sides)
        return Sample(weighted, np.concatenate([part[1] for part in self._parts]), whole=False)

    def _keep(self, block: Block, index: Array, priorities: Array) -> None:
        if len(kept := np.flatnonzero(priorities > self._threshold)):
            self._parts.append((block.take(kept), index[kept], priorities[kept]))
            self._n_held += int(_sizes(block)[kept].sum())


def _sizes(block: Block) -> Array:
    return np.asarray(np.diff(block.rows.indptr) + ROW_ENTRIES)


def _importance(block: Block) -> Array:
    """For a given memory, the sum errs least if a row's chance falls with the root of its size."""
    return np.asarray(squared_lengths(block.rows) / np.sqrt(_sizes(block)))

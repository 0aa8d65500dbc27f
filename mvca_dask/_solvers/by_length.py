"""A sample for a sum of squares, drawn in one pass by priority sampling on w‖x‖².

In sparse counts a few rows can hold much of the sum. A uniform sample misses them or counts them
many times over. This one has each of them once, and lets every other row stand for many. An axis
with a large eigenvalue is carried by rows that hold that much of the sum, so some of them are drawn
however few they are.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.reduction import Context, Reduction, Solver
from mvca_dask._kernels.tiles import squared_lengths
from mvca_dask._solvers.sampling import Sample, draw, uniform_by_index

# A row takes as much memory as so many entries besides its own.
ROW_ENTRIES = 4
#: A task drops its surplus rows once it holds this many times the sample.
SLACK = 1.25


@dataclass(frozen=True)
class LengthSample:
    #: Sums over these rows, with their weights, are unbiased for those over the matrix.
    block: Block
    index: Array
    #: About the most w‖x‖² that one of them stands for, unless its own is more.
    most_stood_for: float


def sample_by_length(n_entries: int, seed: int) -> Solver[LengthSample | None]:
    """Make one pass. There is no sample if every row is zero, or the first drawn does not fit."""
    drawing = partial(_Drawn, n_entries, seed)
    drawn: _Drawn = yield Reduction(accumulator=drawing, merge=_Drawn.joined, phase="sampling")
    return drawn.sample()


def draw_by_length(
    context: Context, size: int, entries_per_row: float, rng: np.random.Generator
) -> Solver[Sample]:
    """Draw rows that take about as much memory as `size` average ones, and weigh about 1 each."""
    # Rounded, since the average may be an estimate that depends on the chunks.
    n_entries = 2 ** round(math.log2(size * (entries_per_row + ROW_ENTRIES)))
    if (found := (yield from sample_by_length(n_entries, int(rng.integers(2**63))))) is None:
        return (yield from draw(context, size, rng))
    weights = found.block.counts * (len(found.block) / context.shape[0])
    return Sample(replace(found.block, weights=weights), found.index, whole=False)


@dataclass
class _Drawn:
    """The rows of highest priority so far, with their places in the matrix and their priorities."""

    n_entries: int
    seed: int
    parts: list[tuple[Block, Array, Array]] = field(default_factory=list)
    n_held: int = 0
    #: The highest priority that has been left out.
    threshold: float = 0.0

    def add(self, block: Block) -> None:
        index = np.arange(block.start, block.stop)
        priorities = block.counts * _importance(block) / uniform_by_index(index, self.seed)
        self._keep(block, index, priorities)
        if self.n_held > SLACK * self.n_entries:
            self.summary()

    def summary(self) -> "_Drawn":
        """Drop the rows of lowest priority until the rest fit."""
        if self.n_held > self.n_entries:
            priorities = np.concatenate([part[2] for part in self.parts])
            order = np.argsort(-priorities)
            sizes = np.concatenate([_sizes(part[0]) for part in self.parts])[order]
            first_out = order[sizes.cumsum().searchsorted(self.n_entries, "right")]
            self.threshold = max(self.threshold, float(priorities[first_out]))
        # Part by part, so that the rows are never held twice.
        waiting, self.parts, self.n_held = self.parts[::-1], [], 0
        while waiting:
            self._keep(*waiting.pop())
        return self

    def joined(self, later: "_Drawn") -> "_Drawn":
        parts, n_held = self.parts + later.parts, self.n_held + later.n_held
        threshold = max(self.threshold, later.threshold)
        return replace(self, parts=parts, n_held=n_held, threshold=threshold).summary()

    def sample(self) -> LengthSample | None:
        if not self.parts:
            return None
        block = stack_blocks([part[0] for part in self.parts])
        weights = np.maximum(block.counts, self.threshold / _importance(block))
        index = np.concatenate([part[1] for part in self.parts])
        most = self.threshold * math.sqrt(_sizes(block).max())
        return LengthSample(replace(block, weights=weights), index, most)

    def _keep(self, block: Block, index: Array, priorities: Array) -> None:
        if len(kept := np.flatnonzero(priorities > self.threshold)):
            self.parts.append((block.take(kept), index[kept], priorities[kept]))
            self.n_held += int(_sizes(block)[kept].sum())


def _sizes(block: Block) -> Array:
    rows = block.rows
    entries = np.diff(rows.indptr) if sp.issparse(rows) else np.full(len(rows), rows.shape[1])
    return np.asarray(entries + ROW_ENTRIES)


def _importance(block: Block) -> Array:
    """For a given memory, the sum errs least if a row's chance falls with the root of its size."""
    return np.asarray(squared_lengths(block.rows) / np.sqrt(_sizes(block)))

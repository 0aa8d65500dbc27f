"""Samples of a matrix's rows: at random, by weight, by length, or those that a model fits worst.

Random numbers depend on a row's index in the matrix, so that chunking does not change a sample.

Unequal chances use *priority sampling*. A row's priority is its importance divided by a uniform
random number, and the rows of highest priority are kept. With τ the highest priority left out, a
kept row counts max(1, τ/importance) times, which makes sums over the sample unbiased.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Context, Reduction, Solver
from mvca_dask._kernels.tiles import squared_lengths

# The worst rows of a sparse matrix hold about so many entries at most.
WORST_ENTRIES = 2**17
# Besides its own entries, a row takes as much memory as so many more.
ROW_ENTRIES = 4
#: A task that draws by priority drops its surplus rows once it holds this many times the sample.
SLACK = 1.25


@dataclass(frozen=True)
class Sample:
    """Rows whose weights make them stand for the whole matrix, up to one factor."""

    block: Block
    #: (n,) the indices of the rows in what they were drawn from, in order.
    index: Array
    #: Whether these are all the rows.
    whole: bool


def no_weight() -> InputError:
    return InputError(
        "No row counts: every sample weight is zero or, for the cosine metric, every row is."
    )


def uniform_by_index(index: Array, seed: int) -> Array:
    """Return a number in (0, 1] for each index: SplitMix64's output at that step."""
    bits = (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return np.asarray(((bits >> np.uint64(11)) + np.uint64(1)) * 2.0**-53)


def random_rows(n_rows: int, size: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(n_rows, size, replace=False, shuffle=False))


def choose_rows(
    context: Context, size: int, rng: np.random.Generator
) -> Solver[tuple[Array, float]]:
    """Return the indices of a sample's rows, and τ: the weight to which lower ones are raised.

    This takes a pass if the rows have weights.
    """
    n_rows = context.shape[0]
    if size >= n_rows:
        return np.arange(n_rows), 0.0
    if not context.weighted:
        return random_rows(n_rows, size, rng), 0.0
    weighing = partial(_ByPriority, size * ROW_ENTRIES, int(rng.integers(2**63)), by_length=False)
    drawn = yield Reduction(accumulator=weighing, merge=_ByPriority.joined, phase="weighing rows")
    if not drawn.parts:
        raise no_weight()
    return np.concatenate([index for _, index, _ in drawn.parts]), drawn.threshold


def draw(context: Context, size: int, rng: np.random.Generator) -> Solver[Sample]:
    """Draw rows without replacement, in one pass, or two if they have weights."""
    index, least_weight = yield from choose_rows(context, size, rng)
    block = stack_blocks((yield Reduction(partial(pick, index, least_weight), phase="sampling")))
    if block.weights is not None and not block.weights.any():
        raise no_weight()
    return Sample(block, index, whole=size >= context.shape[0])


def largest(values: Array, count: int) -> Array:
    """Return the places of the largest values, largest first, and the earlier of two equal ones."""
    places = np.arange(len(values))
    if len(values) > count:
        places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def pick(index: Array, least_weight: float, block: Block) -> list[Block]:
    """Return the block's part of the sample, in a list so that parts merge by `+`."""
    first, last = index.searchsorted([block.start, block.stop])
    whole = last - first == len(block)
    picked = replace(block, memo=None) if whole else block.take(index[first:last] - block.start)
    if least_weight:
        picked = replace(picked, weights=np.maximum(picked.counts, least_weight))
    return [picked]


@dataclass(frozen=True)
class LengthSample:
    #: Sums over these rows, with their weights, are unbiased for those over the matrix.
    block: Block
    index: Array
    #: A bound on w‖x‖², with the raised weight, of the rows whose weight was raised.
    most_stood_for: float


def sample_by_length(n_entries: int, seed: int) -> Solver[LengthSample | None]:
    """Draw rows with up to `n_entries` entries in all, by their w‖x‖², in one pass.

    In sparse counts a few rows can hold much of the sum of squares. A uniform sample misses them or
    counts them many times over, where this one has each of them once. The result is None if every
    row is zero, or if the first that is drawn has too many entries.
    """
    drawing = partial(_ByPriority, n_entries, seed, by_length=True)
    drawn = yield Reduction(accumulator=drawing, merge=_ByPriority.joined, phase="sampling")
    if not drawn.parts:
        return None
    blocks, indices, _ = zip(*drawn.parts, strict=True)
    block = stack_blocks(blocks)
    weights = np.maximum(block.counts, drawn.threshold / _importance(block))
    most = drawn.threshold * math.sqrt(_sizes(block).max())
    return LengthSample(replace(block, weights=weights), np.concatenate(indices), most)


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
class _ByPriority:
    """Accumulates the rows of highest priority, in parts: each a block, indices and priorities."""

    n_entries: int
    seed: int
    #: Otherwise rows are drawn by weight alone, and are kept with no columns.
    by_length: bool
    parts: list[tuple[Block, Array, Array]] = field(default_factory=list)
    n_held: int = 0
    #: τ, the highest priority that has been left out.
    threshold: float = 0.0

    def add(self, block: Block) -> None:
        index = np.arange(block.start, block.stop)
        priorities = block.counts / uniform_by_index(index, self.seed)
        if self.by_length:
            priorities *= _importance(block)
        else:
            block = Block(np.empty((len(block), 0)))
        self._keep(block, index, priorities)
        if self.n_held > SLACK * self.n_entries:
            self.summary()

    def summary(self) -> "_ByPriority":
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

    def joined(self, later: "_ByPriority") -> "_ByPriority":
        parts, n_held = self.parts + later.parts, self.n_held + later.n_held
        threshold = max(self.threshold, later.threshold)
        return replace(self, parts=parts, n_held=n_held, threshold=threshold).summary()

    def _keep(self, block: Block, index: Array, priorities: Array) -> None:
        if len(kept := np.flatnonzero(priorities > self.threshold)):
            self.parts.append((block.take(kept), index[kept], priorities[kept]))
            self.n_held += int(_sizes(block)[kept].sum())


def _sizes(block: Block) -> Array:
    """Return the memory that each row takes, in entries."""
    rows = block.rows
    entries = np.diff(rows.indptr) if sp.issparse(rows) else np.full(len(rows), rows.shape[1])
    return np.asarray(entries + ROW_ENTRIES)


def _importance(block: Block) -> Array:
    """Return ‖x‖²/√size, which gives the least error in Σ‖x‖² for a given amount of memory."""
    return np.asarray(squared_lengths(block.rows) / np.sqrt(_sizes(block)))


@dataclass(frozen=True)
class WorstRows:
    """The rows that add most to the objective, in that order, and their costs before weighting."""

    costs: Array
    block: Block
    limit: int

    @classmethod
    def among(cls, block: Block, costs: Array, limit: int, floor: float = -np.inf) -> "WorstRows":
        """Keep at most `limit` rows, and none whose weighted cost is no more than `floor`."""
        weighted = costs if block.weights is None else costs * block.weights
        worst = largest(weighted, limit)
        worst = worst[~(weighted[worst] <= floor)]
        if sp.issparse(block.rows):
            # The worst rows tend to have the most entries. Keeping the row that crosses the limit
            # makes the result the same in any order of merging.
            entries = np.cumsum(np.diff(block.rows.indptr)[worst])
            worst = worst[: entries.searchsorted(WORST_ENTRIES) + 1]
        return cls(costs[worst], block.take(worst), limit)

    def __add__(self, other: "WorstRows") -> "WorstRows":
        if not len(other.costs):
            return self
        block = stack_blocks([self.block, other.block])
        return WorstRows.among(block, np.concatenate([self.costs, other.costs]), self.limit)

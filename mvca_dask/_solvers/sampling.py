"""Random rows, drawn by their index in the matrix so that chunking does not change the draw."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Context, Reduction, Solver

MISFIT_ENTRIES = 2**17


@dataclass(frozen=True)
class Sample:
    """Rows whose weights make them stand for the whole matrix, up to one factor."""

    block: Block
    #: (n,) where the rows are in the matrix, in order.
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
    """Return the places of a sample's rows, and the least weight that one of them counts for.

    Rows with weights take a pass.
    """
    n_rows = context.shape[0]
    if size >= n_rows:
        return np.arange(n_rows), 0.0
    if not context.weighted:
        return random_rows(n_rows, size, rng), 0.0
    # Priority sampling: keep the largest of weight/uniform, and count each row as at least the
    # first priority left out. Sums over the sample are then unbiased.
    index, priorities = yield Reduction(
        accumulator=partial(_Priorities, size + 1, int(rng.integers(2**63))),
        merge=lambda first, second: _highest(size + 1, [first, second]),
        phase="weighing rows",
    )
    index = np.sort(index[priorities > priorities[-1]])
    if not len(index):
        raise no_weight()
    return index, float(priorities[-1])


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


@dataclass(frozen=True)
class Misfits:
    """The rows that add most to the objective, in that order, and their costs before weighting."""

    costs: Array
    block: Block
    limit: int

    @classmethod
    def among(cls, block: Block, costs: Array, limit: int, floor: float = -np.inf) -> "Misfits":
        """Keep at most `limit` rows, and none whose weighted cost is no more than `floor`."""
        weighted = costs if block.weights is None else costs * block.weights
        worst = largest(weighted, limit)
        worst = worst[~(weighted[worst] <= floor)]
        if sp.issparse(block.rows):
            # The worst rows tend to be the fullest. Keeping the one that passes the limit makes
            # the result the same in any order of merging.
            entries = np.cumsum(np.diff(block.rows.indptr)[worst])
            worst = worst[: entries.searchsorted(MISFIT_ENTRIES) + 1]
        return cls(costs[worst], block.take(worst), limit)

    @property
    def floor(self) -> float:
        """The weighted cost that a later row must exceed to be kept."""
        rows = self.block.rows
        full = len(self.costs) == self.limit or (sp.issparse(rows) and rows.nnz >= MISFIT_ENTRIES)
        return float(self.costs[-1] * self.block.counts[-1]) if full else -np.inf

    def __add__(self, other: "Misfits") -> "Misfits":
        if not len(other.costs):
            return self
        block = stack_blocks([self.block, other.block])
        return Misfits.among(block, np.concatenate([self.costs, other.costs]), self.limit)


def pick(index: Array, least_weight: float, block: Block) -> list[Block]:
    first, last = index.searchsorted([block.start, block.stop])
    whole = last - first == len(block)
    picked = replace(block, memo=None) if whole else block.take(index[first:last] - block.start)
    if least_weight:
        picked = replace(picked, weights=np.maximum(picked.counts, least_weight))
    return [picked]


class _Priorities:
    """The places and priorities of the rows with the highest weight/uniform."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._parts: list[tuple[Array, Array]] = []
        self._n_held = 0

    def add(self, block: Block) -> None:
        index = np.arange(block.start, block.stop)
        self._parts.append((index, block.counts / uniform_by_index(index, self._seed)))
        self._n_held += len(block)
        if self._n_held > 2 * self._count:
            self._parts, self._n_held = [self.summary()], self._count

    def summary(self) -> tuple[Array, Array]:
        return _highest(self._count, self._parts)


def _highest(count: int, parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    index, priorities = map(np.concatenate, zip(*parts, strict=True))
    top = largest(priorities, count)
    return index[top], priorities[top]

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


def draw(context: Context, size: int, rng: np.random.Generator) -> Solver[Sample]:
    """Draw rows without replacement, in one pass, or two if they have weights."""
    n_rows = context.shape[0]
    threshold = 0.0
    if size >= n_rows:
        index = np.arange(n_rows)
    elif not context.weighted:
        index = random_rows(n_rows, size, rng)
    else:
        # Priority sampling: keep the largest of weight/uniform, and count each row as at least
        # the first priority left out. Sums over the sample are then unbiased.
        index, priorities = yield Reduction(
            partial(_priorities, size + 1, int(rng.integers(2**63))),
            partial(_merge_priorities, size + 1),
            phase="weighing rows",
        )
        threshold = priorities[-1]
        index = np.sort(index[priorities > threshold])
        if not len(index):
            raise no_weight()
    block = stack_blocks((yield Reduction(partial(pick, index), phase="sampling")))
    if block.weights is not None:
        if not block.weights.any():
            raise no_weight()
        block = replace(block, weights=np.maximum(block.weights, threshold))
    return Sample(block, index, whole=size >= n_rows)


def largest(values: Array, count: int) -> Array:
    """Return the places of the largest values, largest first, and the earlier of two equal ones."""
    places = np.arange(len(values))
    if len(values) > count:
        places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


@dataclass(frozen=True)
class Misfits:
    """The rows that a model fits worst, worst first."""

    costs: Array
    block: Block
    limit: int

    @classmethod
    def among(cls, block: Block, costs: Array, limit: int) -> "Misfits":
        worst = largest(costs, limit)
        if sp.issparse(block.rows):
            # The worst rows tend to be the fullest. Keeping the one that passes the limit makes
            # the result the same in any order of merging.
            entries = np.cumsum(np.diff(block.rows.indptr)[worst])
            worst = worst[: entries.searchsorted(MISFIT_ENTRIES) + 1]
        return cls(costs[worst], block.take(worst), limit)

    def __add__(self, other: "Misfits") -> "Misfits":
        block = stack_blocks([self.block, other.block])
        return Misfits.among(block, np.concatenate([self.costs, other.costs]), self.limit)


def pick(index: Array, block: Block) -> list[Block]:
    first, last = index.searchsorted([block.start, block.stop])
    if last - first == len(block):
        return [replace(block, memo=None)]
    return [block.take(index[first:last] - block.start)]


def _priorities(count: int, seed: int, block: Block) -> tuple[Array, Array]:
    index = np.arange(block.start, block.stop)
    priorities = block.counts / uniform_by_index(index, seed)
    top = largest(priorities, count)
    return index[top], priorities[top]


def _merge_priorities(
    count: int, first: tuple[Array, Array], second: tuple[Array, Array]
) -> tuple[Array, Array]:
    index, priorities = (np.concatenate(pair) for pair in zip(first, second, strict=True))
    top = largest(priorities, count)
    return index[top], priorities[top]

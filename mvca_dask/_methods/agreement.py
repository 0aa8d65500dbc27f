"""How far the components or centres of separate fits agree, and noise to compare them with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linear_sum_assignment

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.tiles import pairwise_squares, squared_lengths

#: How many times `consensus` matches the fits to their median and takes the median again.
ROUNDS = 3


def matched(reference: Array, other: Array) -> Array:
    """Reorder the rows of `other` to minimise their squared distances to those of `reference`."""
    return np.asarray(other[linear_sum_assignment(_distances(reference, other) ** 2)[1]])


def stability(reference: Array, others: Sequence[Array], rivals: Sequence[Array] = ()) -> Array:
    """Return how well each row of the (k, d) `reference` recurs in other fits, from 0 to 1.

    This is the mean over `others` of max(1 − a/b, 0), where a is the distance to the row's match
    in the other fit and b the distance to its nearest neighbour in `reference`. The rows of the
    `rivals`, such as fits to noise, count as neighbours too.
    """
    gaps = _distances(reference, reference) + np.diag(np.full(len(reference), np.inf))
    room = gaps.min(axis=1) if len(reference) > 1 else np.sqrt(squared_lengths(reference))
    for rival in rivals:
        room = np.minimum(room, _distances(reference, rival).min(axis=1))
    moves = np.sqrt([squared_lengths(matched(reference, other) - reference) for other in others])
    return np.asarray(np.maximum(1 - moves / np.maximum(room, 1e-300), 0).mean(axis=0) * (room > 0))


def consensus(fits: Sequence[Array]) -> Array:
    """Return the median of matched vectors, beginning from the fit that is most like the rest."""
    centre = min(fits, key=lambda one: sum(_mismatch(one, other) for other in fits))
    for _ in range(ROUNDS):
        centre = np.median([matched(centre, fit) for fit in fits], axis=0, overwrite_input=True)
    return centre


def shuffled(block: Block, rng: np.random.Generator) -> Block:
    """Return the rows with each column permuted on its own. Sparse rows stay sparse."""
    rows = block.rows
    if not sp.issparse(rows):
        return replace(block, rows=np.ascontiguousarray(rng.permuted(rows, axis=0)), memo=None)
    columns = sp.csc_array(rows)
    sizes = np.diff(columns.indptr)
    for start, size in zip(columns.indptr[:-1][sizes > 0], sizes[sizes > 0], strict=True):
        columns.indices[start : start + size] = rng.choice(len(block), size, replace=False)
    return replace(block, rows=columns.tocsr(), memo=None)


def _mismatch(first: Array, second: Array) -> float:
    distances = _distances(first, second)
    return float(distances[linear_sum_assignment(distances)].sum())


def _distances(first: Array, second: Array) -> Array:
    centre = first.mean(axis=0)
    return np.sqrt(pairwise_squares(first - centre, second - centre))

"""Giving centres to far groups of rows that a sample missed, by merging the closest clusters.

Both sides of the trade are known for all the rows. Merging clusters of weights a and b costs
ab/(a + b) times the squared distance between their means (Ward's formula), and the rows fitted
worst show what a new centre among them would save.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.tiles import dense, squared_lengths
from mvca_dask._methods.cluster.distances import nearest
from mvca_dask._solvers.sampling import Misfits

# A cluster may be merged with any of its so many nearest.
N_NEIGHBOURS = 3


class Group(NamedTuple):
    rows: Block
    #: How much a centre of their own would lower the objective, at least.
    gain: float


def far_groups(misfits: Misfits, least_gain: float) -> list[Group]:
    """Return the groups of misfits that would gain most by a centre of their own, best first."""
    rows, counts, costs = misfits.block.rows, misfits.block.counts, misfits.costs.copy()
    if not counts @ costs > least_gain:
        return []
    rows = rows.astype(np.float64)
    if not sp.issparse(rows):
        rows -= np.median(rows, axis=0)
    squares = squared_lengths(rows)
    distances = np.maximum(squares[:, None] + squares - 2 * dense(rows @ rows.T), 0)
    np.fill_diagonal(distances, 0)
    groups: list[Group] = []
    while True:
        # Each misfit is tried as the centre, which takes those that are nearer to it than now.
        gains = np.maximum(costs - distances, 0) @ counts
        if not gains[best := gains.argmax()] > least_gain:
            return groups
        taken = np.flatnonzero((distances[best] < costs) & (counts > 0))
        groups.append(Group(misfits.block.take(taken), float(gains[best])))
        costs[taken] = 0


def relocate(centres: Array, weights: Array, groups: list[Group], least_gain: float) -> int:
    """Move centres, in place, while a group gains more than a merge costs. Return how many."""
    others, squares = nearest(centres, centres, min(N_NEIGHBOURS + 1, len(centres)))
    own = np.broadcast_to(np.arange(len(centres)), others.shape)
    first, second = weights[own], weights[others]
    costs = squares * (first * second / np.maximum(first + second, np.finfo(float).tiny))
    costs[own == others] = np.inf
    for n_moved, group in enumerate(groups):
        cheapest = np.unravel_index(costs.argmin(), costs.shape)
        if not group.gain - costs[cheapest] > least_gain:
            return n_moved
        pair = [own[cheapest], others[cheapest]]
        if weights[pair].any():
            centres[pair[0]] = weights[pair] @ centres[pair] / weights[pair].sum()
        counts = group.rows.counts
        centres[pair[1]] = counts @ group.rows.rows / counts.sum()
        # The costs of these two are out of date. The next pass gives new ones.
        costs[np.isin(own, pair) | np.isin(others, pair)] = np.inf
    return len(groups)

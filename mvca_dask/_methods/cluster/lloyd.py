"""Lloyd's assignment of a dense block, skipping the rows whose centre cannot have changed.

Hamerly's bounds say which rows those are. The clusters' sums are kept up to date too, so a row
that is skipped is not touched at all. The labels are those of float64 direct distances.
"""

import math
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.simd import if_less, store
from mvca_dask._methods.cluster.distances import squared_distances
from mvca_dask._methods.cluster.tiler import (
    SIMD_WIDTH,
    Tiler,
    direct_distance,
    load,
    make_tiler,
    multiply,
)

# Sums that have shrunk by this factor have lost too many digits to be updated further.
MOST_SHRINKAGE = 1e-4
NEIGHBOURS = 16
# With more centres than this, the distances between them take too much memory for what they save.
MOST_COMPARED = 256


class Assignment:
    """The labels of a block's rows, and each cluster's sums about its centre."""

    def __init__(self, n_rows: int, centres: Array) -> None:
        self.centres = centres
        self.labels = np.full(n_rows, -1, np.int32)
        #: At least the distance to the row's own centre, and at most that to any other.
        self.upper = np.full(n_rows, np.inf)
        self.lower = np.zeros(n_rows)
        #: For each cluster: its rows that count, Σw, Σw(x − c) and Σw‖x − c‖².
        self.members = np.zeros(len(centres), np.int64)
        self.weights = np.zeros(len(centres))
        self.offsets = np.zeros(centres.shape)
        self.costs = np.zeros(len(centres))
        self._peak_cost = 0.0

    @property
    def nbytes(self) -> int:
        return 20 * len(self.labels) + 2 * self.centres.nbytes

    @property
    def accurate(self) -> bool:
        return bool(self.costs.sum() >= MOST_SHRINKAGE * self._peak_cost)

    def assign(self, rows: Array, weights: Array | None, centres: Array) -> None:
        """Bring the labels and sums up to date with new centres."""
        stale = self._move(centres)
        if not len(stale):
            return
        tiler = make_tiler(centres, rows.dtype)
        # A bound on the rounding in a product, as a share of the squared lengths.
        error = 4 * (rows.shape[1] ** 0.5 + 2) * float(np.finfo(tiler.tile.dtype).eps)
        _assign(
            tiler, rows, stale, np.empty(0) if weights is None else weights, centres,
            error, float(tiler.centre_squares.max()), np.empty((3, SIMD_WIDTH), tiler.tile.dtype),
            self.labels, self.upper, self.lower,
            self.members, self.weights, self.offsets, self.costs,
        )  # fmt: skip
        if not self.members.all():
            empty = self.members == 0
            self.weights[empty] = self.offsets[empty] = self.costs[empty] = 0

    def _move(self, centres: Array) -> Array:
        """Restate the sums about new centres, and return the rows that must be looked at."""
        if centres is self.centres and self.labels[0] < 0:
            return np.arange(len(self.labels))
        steps = centres - self.centres
        squares = np.vecdot(steps, steps)
        self._peak_cost = max(self._peak_cost, self.costs.sum() + self.weights @ squares)
        self.costs += self.weights * squares - 2 * np.vecdot(steps, self.offsets)
        self.offsets -= self.weights[:, None] * steps
        self.centres = centres
        moves = _moves(np.sqrt(squares), centres, len(self.labels))
        stale = np.empty(len(self.labels), np.int64)
        return stale[: _loosen(self.labels, self.upper, self.lower, moves, stale)]


def _moves(moved: Array, centres: Array, n_rows: int) -> Array:
    """Return, for each centre: how far it moved, the most that any other did, the most that any
    of its neighbours did, and the distance to the nearest centre that is no neighbour.
    """
    k = len(moved)
    others = np.full(k, moved.max())
    others[moved.argmax()] = np.sort(moved)[-2:][0]
    neighbours, beyond = others, np.zeros(k)
    if 2 * NEIGHBOURS < k <= min(n_rows // 32, MOST_COMPARED):
        gaps = squared_distances(centres, centres)
        np.fill_diagonal(gaps, np.inf)
        order = gaps.argpartition(NEIGHBOURS)
        neighbours = moved[order[:, :NEIGHBOURS]].max(axis=1)
        beyond = np.sqrt(gaps[np.arange(k), order[:, NEIGHBOURS]]) * (1 - 1e-8)
    return np.stack([moved, others, neighbours, beyond], axis=1)


@kernel
def _loosen(labels: Array, upper: Array, lower: Array, moves: Array, stale: Array) -> int:
    n_stale = 0
    for row in range(len(labels)):
        label = np.uint32(labels[row])
        upper[row] += moves[label, 0]
        to_all, to_near = lower[row] - moves[label, 1], lower[row] - moves[label, 2]
        to_far = moves[label, 3] - upper[row]
        to_either = to_near if to_near < to_far else to_far
        lower[row] = to_either if to_either > to_all else to_all
        stale[np.uint64(n_stale)] = row
        n_stale += upper[row] >= lower[row]
    return n_stale


@inlined
def _two_smallest(tiler: Tiler, lane: int, found: Array) -> None:
    """Fill `found` with some rows' nearest centres, and their two least squared distances."""
    squares = load(tiler.squares, 0, lane)
    nearest, best, second = squares * 0, squares + np.inf, squares + np.inf
    for centre in range(len(tiler.products)):
        score = load(tiler.products, centre, lane) + tiler.centre_squares[centre]
        loser = if_less(score, best, best, score)
        second = if_less(loser, second, loser, second)
        nearest = if_less(score, best, centre, nearest)
        best = if_less(score, best, score, best)
    store(found, 0, 0, nearest)
    store(found, 1, 0, best + squares)
    store(found, 2, 0, second + squares)


@inlined
def _two_nearest_directly(rows: Array, row: Any, centres: Array) -> tuple[int, float, float]:
    nearest, own, other = 0, np.inf, np.inf
    for centre in range(len(centres)):
        distance = direct_distance(rows, row, centres, centre)
        if distance < own:
            nearest, own, other = centre, distance, own
        elif distance < other:
            other = distance
    return nearest, own, other


@kernel
def _assign(
    tiler: Tiler,
    rows: Array,
    stale: Array,
    counts: Array,
    centres: Array,
    error: float,
    reach: float,
    found: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    members: Array,
    weights: Array,
    offsets: Array,
    costs: Array,
) -> None:
    place = len(tiler.tile) - 1
    for position in range(len(stale)):
        place = place + 1 if place + 1 < len(tiler.tile) else 0
        row, lane = np.uint64(stale[position]), place % SIMD_WIDTH
        if place == 0:
            multiply(tiler, rows, stale, position)
        if lane == 0:
            _two_smallest(tiler, place, found)
        slack = error * (tiler.squares[0, place] + reach)
        old, new = labels[row], int(found[0, lane])
        own, other = found[1, lane] + slack, found[2, lane] - slack
        if other <= own:
            new, own, other = _two_nearest_directly(rows, row, centres)
        labels[row], upper[row], lower[row] = new, math.sqrt(own), math.sqrt(other)
        count = counts[row] if len(counts) else 1.0
        if old == new or count == 0:
            continue
        # The row leaves one cluster's sums, unless it had none, and joins the other's.
        for sign in range(1 if old < 0 else -1, 2, 2):
            cluster = np.uint32(old if sign < 0 else new)
            weight, cost = sign * count, 0.0
            for column in range(rows.shape[1]):
                difference = rows[row, column] - centres[cluster, column]
                offsets[cluster, column] += weight * difference
                cost += difference * difference
            members[cluster] += sign
            weights[cluster] += weight
            costs[cluster] += weight * cost

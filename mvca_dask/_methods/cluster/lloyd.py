"""Lloyd's assignment of a block, skipping the rows whose centre cannot have changed.

Hamerly's bounds say which rows those are. If the clusters' sums are kept up to date too, a row
that is skipped is not touched at all. The labels are those of float64 direct distances.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.layouts import KernelRows, for_kernel, read_only
from mvca_dask._kernels.simd import if_less, store
from mvca_dask._methods.cluster.distances import nearest
from mvca_dask._methods.cluster.packed import SIMD_WIDTH, Centres, Packed, direct_distance
from mvca_dask._methods.cluster.sums import join
from mvca_dask._methods.cluster.tiler import Tiler, fill, load, make_tiler, rounding_error

# Sums that have shrunk by this factor have lost too many digits to be updated further.
MOST_SHRINKAGE = 1e-4
NEIGHBOURS = 16
# Centres with more values than this take too much memory to compare with each other.
MOST_COMPARED = 2**20


class Bounds(NamedTuple):
    labels: Array
    #: At least the distance to the row's own centre, and at most that to any other.
    upper: Array
    lower: Array


class Sums(NamedTuple):
    """For each cluster: its rows that count, Σw, Σw(x − c) and Σw‖x − c‖²."""

    members: Array
    weights: Array
    offsets: Array
    costs: Array


class Assignment:
    """The labels of a block's rows and, if it `keeps_sums`, each cluster's sums."""

    def __init__(self, n_rows: int, centres: Centres, *, keeps_sums: bool) -> None:
        self._centres = centres.values
        self.bounds = Bounds(np.full(n_rows, -1, np.int32), np.empty(n_rows), np.empty(n_rows))
        k = len(centres) * keeps_sums
        offsets = np.zeros((k, centres.values.shape[1]))
        self.sums = Sums(np.zeros(k, np.int64), np.zeros(k), offsets, np.zeros(k))
        self._peak_cost = 0.0

    @property
    def nbytes(self) -> int:
        return 20 * len(self.bounds.labels) + self.sums.offsets.nbytes

    @property
    def accurate(self) -> bool:
        return bool(self.sums.costs.sum() >= MOST_SHRINKAGE * self._peak_cost)

    def assign(self, rows: Rows, weights: Array | None, centres: Centres) -> None:
        """Bring the labels and sums up to date with new centres."""
        stale = self._move(centres)
        counts = read_only(np.empty(0) if weights is None else weights)
        # Each form is dearer than the one before, and takes the rows that it gave up on.
        for precision in (None, np.int16, np.float32):
            if not len(stale):
                break
            if precision is not None:
                packed = centres.packed_for(rows, precision)
            elif (projected := centres.projected_for(rows)) is not None:
                packed = projected
            else:
                continue
            tiler = make_tiler(packed)
            n_done = _assign(
                for_kernel(rows), stale, counts,
                packed, tiler, rounding_error(packed),
                np.empty((3, SIMD_WIDTH), tiler.tile.dtype), self.bounds, self.sums,
            )  # fmt: skip
            stale = stale[n_done:]
        if not self.sums.members.all():
            for array in self.sums:
                array[self.sums.members == 0] = 0

    def _move(self, centres: Centres) -> Array:
        """Restate the sums about new centres, and return the rows that must be looked at."""
        n_rows, before, self._centres = len(self.bounds.labels), self._centres, centres.values
        if self.bounds.labels[0] < 0:
            return np.arange(n_rows)
        if len(self.sums.weights):
            self._peak_cost = max(self._peak_cost, _restate(before, centres.values, self.sums))
        stale = np.empty(n_rows, np.int64)
        return stale[: _loosen(self.bounds, centres.since(before, _moves), stale)]


def _moves(before: Array, centres: Array) -> Array:
    """Return four distances for each centre, (k, 4).

    They are how far it moved, the most that any other did, the most that any of its neighbours
    did, and how far away the nearest centre is that is no neighbour.
    """
    k, moves = len(centres), np.zeros((len(centres), 4))
    moves[:, 0] = moved = np.sqrt([step @ step for step in map(np.subtract, centres, before)])
    second, most = np.sort(np.append(moved, 0))[-2:]
    moves[:, 1] = moves[:, 2] = np.where(moved == most, second, most)
    if k > 2 * NEIGHBOURS and centres.size <= MOST_COMPARED:
        # The nearest of all is the centre itself, or a copy of it.
        near, squares = nearest(centres, centres, NEIGHBOURS + 2)
        moves[:, 2] = np.where(near[:-1] == np.arange(k), 0, moved[near[:-1]]).max(axis=0)
        moves[:, 3] = np.sqrt(squares[-1]) * (1 - 1e-8)
    return moves


@kernel
def _restate(before: Array, centres: Array, sums: Sums) -> float:
    """Return the size of the terms from which the new costs were found."""
    terms = 0.0
    for centre in range(len(centres)):
        square = along = 0.0
        for column in range(centres.shape[1]):
            step = centres[centre, column] - before[centre, column]
            square += step * step
            along += step * sums.offsets[centre, column]
            sums.offsets[centre, column] -= sums.weights[centre] * step
        sums.costs[centre] += sums.weights[centre] * square
        terms += sums.costs[centre]
        sums.costs[centre] -= 2 * along
    return terms


@kernel
def _loosen(bounds: Bounds, moves: Array, stale: Array) -> int:
    labels, upper, lower = bounds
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
def _two_smallest(packed: Packed, tiler: Tiler, start: int, error: float, found: Array) -> None:
    """Fill `found` with some rows' nearest centres, and floors for their two least distances."""
    squares = load(tiler.squares, 0, start) * (1 - error)
    label, best, second = if_less(0, 1, 0, squares), squares + np.inf, squares + np.inf
    for centre in range(len(packed.squares)):
        score = packed.squares[centre] * (1 - error) - 2 * load(tiler.products, centre, start)
        loser = if_less(score, best, best, score)
        second = if_less(loser, second, loser, second)
        label = if_less(score, best, centre, label)
        best = if_less(score, best, score, best)
    store(found, 0, 0, label)
    store(found, 1, 0, best + squares)
    store(found, 2, 0, second + squares)


@kernel
def _assign(
    rows: KernelRows,
    stale: Array,
    counts: Array,
    packed: Packed,
    tiler: Tiler,
    error: float,
    found: Array,
    bounds: Bounds,
    sums: Sums,
) -> int:
    """Return how many rows are done: all, unless rough products leave too many close calls."""
    place, n_measured = len(tiler.tile) - 1, 0
    # Measuring one centre takes as long as a rounded product with 16 of them does.
    most_measured = len(packed.squares) / (32 if len(packed.axes) else 16)
    is_rough = len(packed.pairs) + len(packed.axes) > 0
    for position in range(len(stale)):
        place = place + 1 if place + 1 < len(tiler.tile) else 0
        row, within = np.uint64(stale[position]), place % SIMD_WIDTH
        if place == 0:
            if is_rough and n_measured > (position + 256) * most_measured:
                return position
            fill(rows, stale, position, packed, tiler)
        if within == 0:
            _two_smallest(packed, tiler, place, error, found)
        old, new, square = bounds.labels[row], int(found[0, within]), tiler.squares[0, place]
        own = found[1, within] + 2 * error * (square + packed.squares[new])
        if len(packed.axes):
            own += 4 * packed.factors[new, -1] * tiler.projected[-1, place]
        other: Any = np.float64(found[2, within])
        if not other > own:
            own = direct_distance(rows, row, packed.centres, packed.lengths, new)
            n_measured += 1
        if not other > own:
            # Too close to call: measure every centre that may be the nearest.
            first, other = new, np.inf
            for centre in range(len(packed.squares)):
                if centre == first:
                    continue
                distance = (square + packed.squares[centre]) * (1 - error)
                distance -= 2 * tiler.products[centre, place]
                if not distance > own:
                    distance = direct_distance(rows, row, packed.centres, packed.lengths, centre)
                    n_measured += 1
                if distance < own or (distance == own and centre < new):
                    new, own, other = centre, distance, own
                elif distance < other:
                    other = distance
        bounds.labels[row] = new
        bounds.upper[row], bounds.lower[row] = math.sqrt(own), math.sqrt(other)
        count = counts[row] if len(counts) else 1.0
        if old == new or count == 0 or not len(sums.weights):
            continue
        # The row leaves one cluster's sums, unless it had none, and joins the other's.
        for sign in range(1 if old < 0 else -1, 2, 2):
            cluster, weight = np.uint32(old if sign < 0 else new), sign * count
            cost = join(rows, row, weight, packed, cluster, sums.offsets)
            sums.members[cluster] += sign
            sums.weights[cluster] += weight
            sums.costs[cluster] += weight * cost
    return len(stale)

"""A start for many centres: split the clusters that gain most, on more and more of the sample.

Seeding k centres from single rows costs as much as k/10 passes, and in many dimensions one row
says little of where its cluster lies. Growing them by splits costs about two, and ends lower.

Rows are assigned by Hartigan's method: move one row at a time, wherever that lowers the objective.
A cluster of weight W whose rows sum to S *explains* ‖S‖²/W of their squared lengths, or 2‖S‖ under
the cosine metric, and the objective is what is left. Unlike Lloyd's steps this allows for a row's
pull on its own centre, which in many dimensions is what holds it there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.process import map_threads
from mvca_dask._kernels import tiles
from mvca_dask._kernels.compiled import by_layout, inlined, kernel
from mvca_dask._kernels.tiles import Csr, KernelRows, dense, for_kernel, read_only, squared_lengths
from mvca_dask._methods.cluster.packed import Centres, nearest

# Each level has this many times the clusters of the one before, and this many times the rows.
GROWTH = 1.5
FEWEST_ROWS = 1024
# How many of its nearest centres a row may move among.
CHOICES = 4
# Sweeps end once one gains less than this share of the objective: while growing, and at the end.
ROUGH_TOL, FINE_TOL = 5e-3, 2e-5
# The most sweeps over the rows: of all the clusters, and of one that is being split.
MOST_SWEEPS, HALVING_SWEEPS = 8, 3
# A split-and-merge cycle adds this share of clusters, and merges as many (Fritzke's "breathing").
EXTRA_SHARE = 0.1
# Gains below this share of what a cluster explains may be rounding.
ROUNDING = 1e-12
# Work is cut into this many pieces for the threads.
N_PIECES = 16

#: What merging two groups would add to the objective, and their places in a list of groups.
Merge = tuple[float, int, int]


class SampleRows(NamedTuple):
    """The sample as the kernels take it."""

    rows: KernelRows
    counts: Array
    #: The rows' squared lengths.
    squares: Array
    cosine: bool


class Clusters(NamedTuple):
    #: For each cluster: S, ‖S‖², W and its number of rows.
    sums: Array
    squares: Array
    weights: Array
    members: Array


def clusters_in(sums: Array) -> Clusters:
    """Return clusters for `gather` to fill, in the memory of a (k, d) array."""
    k = len(sums)
    return Clusters(sums, np.empty(k), np.empty(k), np.empty(k, np.int64))


def _dense_dot(rows: Array, row: int, sums: Array, cluster: int) -> float:
    total = 0.0
    for column in range(rows.shape[1]):
        total += rows[row, column] * sums[cluster, column]
    return total


def _sparse_dot(rows: Csr, row: int, sums: Array, cluster: int) -> float:
    total = 0.0
    for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
        total += rows.data[entry] * sums[cluster, np.uint64(rows.indices[entry])]
    return total


def _dense_add(rows: Array, row: int, weight: float, sums: Array, cluster: int) -> None:
    for column in range(rows.shape[1]):
        sums[cluster, column] += weight * rows[row, column]


def _sparse_add(rows: Csr, row: int, weight: float, sums: Array, cluster: int) -> None:
    for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
        sums[cluster, np.uint64(rows.indices[entry])] += weight * rows.data[entry]


_dot, _add = by_layout(_dense_dot, _sparse_dot), by_layout(_dense_add, _sparse_add)


@inlined
def _explained(square: float, weight: float, cosine: bool) -> float:
    if cosine:
        return 2 * math.sqrt(max(square, 0.0))
    return square / weight if weight > 0 else 0.0


@kernel
def gather(sample: SampleRows, index: Array, labels: Array, clusters: Clusters) -> float:
    """Fill the clusters with the rows at `index`, and return what they explain."""
    sums, squares, weights, members = clusters
    for cluster in range(len(sums)):
        weights[cluster] = members[cluster] = 0
        for column in range(sums.shape[1]):
            sums[cluster, column] = 0
    for place, row in enumerate(index):
        label = np.int64(labels[place])
        _add(sample.rows, row, sample.counts[row], sums, label)
        weights[label] += sample.counts[row]
        members[label] += 1
    explained = 0.0
    for cluster in range(len(sums)):
        square = 0.0
        for column in range(sums.shape[1]):
            square += sums[cluster, column] * sums[cluster, column]
        squares[cluster] = square
        explained += _explained(square, weights[cluster], sample.cosine)
    return explained


@kernel
def sweep_rows(
    sample: SampleRows, index: Array, choices: Array, labels: Array, clusters: Clusters
) -> float:
    """Move each row at `index` to the best of its `choices`, (c, n), and return the total gain."""
    rows, counts, lengths, cosine = sample
    sums, squares, weights, members = clusters
    total = 0.0
    for place, row in enumerate(index):
        old, count = np.int64(labels[place]), counts[row]
        if members[old] == 1:
            continue
        own = count * count * lengths[row]
        left = squares[old] - 2 * count * _dot(rows, row, sums, old) + own
        before = _explained(squares[old], weights[old], cosine)
        loss = before - _explained(left, weights[old] - count, cosine)
        new, best, joined = old, -np.inf, 0.0
        for rank in range(len(choices)):
            other = np.int64(choices[rank, place])
            if other != old:
                square = squares[other] + 2 * count * _dot(rows, row, sums, other) + own
                gain = _explained(square, weights[other] + count, cosine)
                gain -= _explained(squares[other], weights[other], cosine)
                if gain > best:
                    new, best, joined = other, gain, square
        if best > loss + ROUNDING * before:
            for cluster, sign in ((old, -1), (new, 1)):
                _add(rows, row, sign * count, sums, cluster)
                weights[cluster] += sign * count
                members[cluster] += sign
            labels[place], squares[old], squares[new] = new, left, joined
            total += best - loss
    return total


@kernel
def halve(
    sample: SampleRows, index: Array, draws: Array, one: Clusters, scratch: Array, sides: Array
) -> float:
    """Try to split the rows at `index` in two, once for each draw, and return the best gain.

    `sides`, (2, n), holds each row's half, 0 or 1: in the current try, and in the best. Half 1
    starts from a single row, drawn by its cost as in k-means++, or the farthest row if the draw is
    negative. Only that half is summed, in `one`, since the other is the whole less it.
    """
    rows, counts, lengths, cosine = sample
    along, chances, part, first = scratch[0], scratch[1], one.sums, np.int64(0)
    whole = gather(sample, index, sides[0], one)
    weight, square = one.weights[0], one.squares[0]
    size = math.sqrt(square) if cosine else weight
    total, worst, most = 0.0, 0, 0.0
    for place, row in enumerate(index):
        along[place] = _dot(rows, row, part, first)
        cost = counts[row] * (lengths[row] - 2 * along[place] / size + square / (size * size))
        if cost > 0:
            total += cost
        if cost > most:
            worst, most = place, cost
        chances[place] = total
    record = ROUNDING * whole
    for draw in draws:
        seed = worst if draw < 0 else 0
        while seed < len(index) - 1 and chances[seed] < draw * total:
            seed += 1
        for column in range(part.shape[1]):
            part[0, column] = 0
        for place in range(len(index)):
            sides[0, place] = 0
        members, part_weight, part_square, rest_square = 0, 0.0, 0.0, square
        gain = gain_before = -np.inf
        # The seed moves first, whatever that gains. Then the sweeps begin.
        for step in range(-1, HALVING_SWEEPS * len(index)):
            place = seed if step < 0 else step % len(index)
            if step >= 0 and place == 0:
                if step and gain - gain_before <= 0.05 * gain:
                    break
                gain_before = gain
            row, sign = index[place], 1 - 2 * sides[0, place]
            if 0 < members + sign < len(index):
                count, dot = sign * counts[row], _dot(rows, row, part, first)
                own = count * count * lengths[row]
                inside = part_square + 2 * count * dot + own
                outside = rest_square - 2 * count * (along[place] - dot) + own
                new = _explained(inside, part_weight + count, cosine) - whole
                new += _explained(outside, weight - part_weight - count, cosine)
                if new > gain + ROUNDING * whole:
                    _add(rows, row, count, part, first)
                    members, part_weight = members + sign, part_weight + count
                    sides[0, place] = sign > 0
                    gain, part_square, rest_square = new, inside, outside
        if gain > record + ROUNDING * whole:
            record = gain
            for place in range(len(index)):
                sides[1, place] = sides[0, place]
    return record if record > ROUNDING * whole else 0.0


@dataclass(frozen=True, eq=False)
class _Split:
    """A cluster's rows, and the best way found to halve them."""

    index: Array
    sides: Array
    gain: float


def grow(
    sample: Block, k: int, cosine: bool, rng: np.random.Generator, tries: int, n_cycles: int
) -> Array:
    """Return (k, d) centres. Each split is the best of so many tries.

    Each of `n_cycles` then splits clusters beyond k and merges others, to leave a poor optimum.
    """
    grower = _Grower(sample, cosine)
    halved = partial(grower.halved, rng, tries)
    order = rng.permutation(np.flatnonzero(sample.counts))
    sizes = [k]
    while sizes[-1] > 2:
        sizes.append(math.ceil(sizes[-1] / GROWTH))
    groups = [order[:1]]
    for size in reversed(sizes):
        index = np.sort(order[: max(len(order) * size // k, FEWEST_ROWS)])
        groups, merges = grower.settle(grower.means(groups), index, ROUGH_TOL)
        groups = _split(groups, merges, size, halved)
    for _ in range(n_cycles):
        groups, _ = grower.settle(grower.means(groups), index, ROUGH_TOL / 5)
        groups = _split(groups, [], math.ceil(k * (1 + EXTRA_SHARE)), halved)
        groups, merges = grower.settle(grower.means(groups), index, ROUGH_TOL / 5)
        groups = _merged(groups, merges, k)
    return grower.centres(groups, k)


def _split(
    groups: list[Array], merges: list[Merge], size: int, halved: Callable[..., list[_Split]]
) -> list[Array]:
    """Make the best splits until there are `size` groups, and then any that pay for a merge."""
    first = halved(groups)
    current = dict.fromkeys(first)

    def make_room(split: _Split) -> bool:
        """Make the cheapest merge that costs less than this split gains, if there is one."""
        while merges and merges[-1][0] < split.gain:
            _, a, b = merges.pop()
            pair = first[a], first[b]
            if split not in pair and all(one in current for one in pair):
                for one in pair:
                    del current[one]
                fresh.append(np.concatenate([one.index for one in pair]))
                return True
        return False

    while True:
        fresh: list[Array] = []
        ranked = sorted(current, key=lambda split: -split.gain)
        for split in ranked:
            # Weak splits wait, since splitting the halves of the best may gain more.
            if split.gain <= ranked[0].gain / 2:
                break
            if split in current:
                if len(current) + len(fresh) >= size and not make_room(split):
                    break
                del current[split]
                fresh += [split.index[split.sides == side] for side in (0, 1)]
        if not fresh:
            return [split.index for split in current]
        current |= dict.fromkeys(halved(fresh))


def _merged(groups: list[Array], merges: list[Merge], k: int) -> list[Array]:
    """Make the cheapest merges, of which no two share a group, until k groups are left."""
    left = dict(enumerate(groups))
    joined: list[Array] = []
    for _, a, b in reversed(merges):
        if len(left) + len(joined) > k and a in left and b in left:
            joined.append(np.concatenate([left.pop(a), left.pop(b)]))
    return [*left.values(), *joined]


def polish(sample: Block, centres: Array, cosine: bool) -> Array:
    """Return better centres for the sample, from which Lloyd's steps have little left to do."""
    grower, index = _Grower(sample, cosine), np.flatnonzero(sample.counts)
    groups, _ = grower.settle(centres - grower.shift, index, FINE_TOL)
    return grower.centres(groups, len(centres))


def _recentred(rows: Rows) -> tuple[Rows, Array | float]:
    """Subtract an offset so large that gains would be lost in rounding. Return rows and offset."""
    some = dense(rows[np.linspace(0, rows.shape[0] - 1, 7).astype(int)])
    shift = np.median(some, axis=0)
    if 2**16 * np.median(squared_lengths(some - shift)) >= shift @ shift:
        return rows, 0.0
    if not sp.issparse(rows):
        return rows - shift.astype(rows.dtype), shift
    ones = sp.csr_array(np.ones((rows.shape[0], 1), rows.dtype))
    return rows - ones @ sp.csr_array(shift[None], dtype=rows.dtype), shift


def _groups(index: Array, labels: Array, k: int) -> list[Array]:
    ends = np.cumsum(np.bincount(labels, minlength=k))
    return np.split(index[np.argsort(labels, kind="stable")], ends[:-1])


def _pieces(count: int) -> list[slice]:
    return list(tiles.tiles(count, -(-count // N_PIECES)))


class _Grower:
    """The steps of growing. A *group* is the indices of one cluster's rows in the sample."""

    def __init__(self, sample: Block, cosine: bool) -> None:
        rows, self.shift = (sample.rows, 0.0) if cosine else _recentred(sample.rows)
        self._rows = rows
        self._precision = np.int16 if math.prod(rows.shape) > tiles.LARGE_MATRIX else np.float64
        self._sample = SampleRows(
            for_kernel(rows), read_only(sample.counts), squared_lengths(rows), cosine
        )

    def centres(self, groups: list[Array], k: int) -> Array:
        """Return (k, d) centres in the units of X. With too few groups, some are repeated."""
        centres = self.means([groups[place % len(groups)] for place in range(k)])
        centres += self.shift
        return centres

    def means(self, groups: list[Array]) -> Array:
        sums = np.empty((len(groups), self._rows.shape[1]))
        return self._as_centres(self._gathered(groups, sums))[0]

    def settle(self, centres: Array, index: Array, tol: float) -> tuple[list[Array], list[Merge]]:
        """Cluster the rows at `index`, starting from centres whose memory is then reused.

        Return the groups, and each one's merge with a neighbour, the cheapest last.
        """
        k, sample = len(centres), self._sample
        search = partial(nearest, self._rows, Centres(centres), min(k, CHOICES), self._precision)
        pieces = np.array_split(index, min(N_PIECES, len(index) // 1024 + 1))
        choices, distances = map(np.hstack, zip(*map_threads(search, pieces), strict=True))
        del search
        labels, objective = choices[0].copy(), distances[0] @ sample.counts[index]
        clusters = self._gathered(_groups(index, labels, k), centres)
        for _ in range(MOST_SWEEPS):
            if sweep_rows(sample, index, choices, labels, clusters) <= tol * objective:
                break
        # A cluster's neighbour is the second choice of the row that is closest to its border.
        neighbours, second = np.arange(k), min(k - 1, 1)
        closest_last = np.argsort(distances[0] - distances[second], kind="stable")
        neighbours[choices[0, closest_last]] = choices[second, closest_last]
        filled = clusters.members > 0
        groups = [group for group in _groups(index, labels, k) if len(group)]
        centres, sizes = self._as_centres(clusters)
        pairs = np.flatnonzero(filled & filled[neighbours] & (neighbours != np.arange(k)))
        places = np.cumsum(filled) - 1
        merges: list[Merge] = []
        for piece in tiles.tiles(len(pairs), max(1, 2**17 // centres.shape[1])):
            a, b = pairs[piece], neighbours[pairs[piece]]
            costs = squared_lengths(centres[a] - centres[b]) / (1 / sizes[a] + 1 / sizes[b])
            merges += zip(costs, places[a], places[b], strict=True)
        return groups, sorted(merges, reverse=True)

    def halved(self, rng: np.random.Generator, tries: int, groups: list[Array]) -> list[_Split]:
        draws = rng.random((len(groups), tries))
        draws[:, 1:2] = -1  # The second try starts from the farthest row.

        def halve_piece(piece: slice) -> list[_Split]:
            one, splits = clusters_in(np.empty((1, self._rows.shape[1]))), []
            for index, its_draws in zip(groups[piece], draws[piece], strict=True):
                sides = np.zeros((2, len(index)), np.int32)
                gain = halve(self._sample, index, its_draws, one, np.empty(sides.shape), sides)
                splits.append(_Split(index, sides[1], gain))
            return splits

        return [split for some in map_threads(halve_piece, _pieces(len(groups))) for split in some]

    def _gathered(self, groups: list[Array], sums: Array) -> Clusters:
        clusters = clusters_in(sums)

        def gather_piece(piece: slice) -> None:
            some = groups[piece]
            labels = np.arange(len(some), dtype=np.int32).repeat([len(group) for group in some])
            part = Clusters(*(array[piece] for array in clusters))
            gather(self._sample, np.concatenate(some), labels, part)

        map_threads(gather_piece, _pieces(len(groups)))
        return clusters

    def _as_centres(self, clusters: Clusters) -> tuple[Array, Array]:
        """Turn the sums into centres, in place. Return them, and what they were divided by."""
        sizes = np.sqrt(np.abs(clusters.squares)) if self._sample.cosine else clusters.weights
        sizes = np.where(sizes > 0, sizes, 1)
        return np.divide(clusters.sums, sizes[:, None], out=clusters.sums), sizes

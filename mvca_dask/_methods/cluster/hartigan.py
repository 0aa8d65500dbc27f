"""Hartigan's method on a sample: move one row at a time, wherever that lowers the objective.

A cluster of weight W whose rows sum to S explains ‖S‖²/W of their squared lengths, or for the
cosine 2‖S‖. Unlike Lloyd's steps this allows for a row's pull on its own centre, which in many
dimensions is what holds it there. A move touches only the row's own entries.
"""

import math
from typing import NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.layouts import Csr, KernelRows, by_layout

# Gains below this share of a cluster's worth may be rounding.
ROUNDING = 1e-12
HALVING_SWEEPS = 3


class Sample(NamedTuple):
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
def _worth(square: float, weight: float, cosine: bool) -> float:
    if cosine:
        return 2 * math.sqrt(max(square, 0.0))
    return square / weight if weight > 0 else 0.0


@kernel
def gather(sample: Sample, index: Array, labels: Array, clusters: Clusters) -> float:
    """Fill the clusters with the rows at `index`, and return their worth."""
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
    worth = 0.0
    for cluster in range(len(sums)):
        square = 0.0
        for column in range(sums.shape[1]):
            square += sums[cluster, column] * sums[cluster, column]
        squares[cluster] = square
        worth += _worth(square, weights[cluster], sample.cosine)
    return worth


@kernel
def sweep(
    sample: Sample, index: Array, choices: Array, labels: Array, clusters: Clusters, margins: Array
) -> float:
    """Offer each row its column of `choices`. Return the gain, and note how nearly rows moved."""
    rows, counts, lengths, cosine = sample
    sums, squares, weights, members = clusters
    total = 0.0
    for place, row in enumerate(index):
        old, count = np.int64(labels[place]), counts[row]
        margins[place] = 0
        if members[old] == 1:
            continue
        own = count * count * lengths[row]
        left = squares[old] - 2 * count * _dot(rows, row, sums, old) + own
        before = _worth(squares[old], weights[old], cosine)
        loss = before - _worth(left, weights[old] - count, cosine)
        new, best, joined = old, -np.inf, 0.0
        for rank in range(len(choices)):
            other = np.int64(choices[rank, place])
            if other != old:
                square = squares[other] + 2 * count * _dot(rows, row, sums, other) + own
                gain = _worth(square, weights[other] + count, cosine)
                gain -= _worth(squares[other], weights[other], cosine)
                if gain > best:
                    new, best, joined = other, gain, square
        margins[place] = abs(best - loss) / count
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
    sample: Sample, index: Array, draws: Array, one: Clusters, scratch: Array, sides: Array
) -> float:
    """Split some rows in two, once for each draw. Keep the best in `sides[1]`, and return its gain.

    One half starts from a single row, drawn by its cost as in k-means++, or the worst row where
    the draw is negative. Only that half is summed: the other is the whole less it.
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
                new = _worth(inside, part_weight + count, cosine) - whole
                new += _worth(outside, weight - part_weight - count, cosine)
                if new > gain + ROUNDING * whole:
                    _add(rows, row, count, part, first)
                    members, part_weight, sides[0, place] = (
                        members + sign,
                        part_weight + count,
                        sign > 0,
                    )
                    gain, part_square, rest_square = new, inside, outside
        if gain > record + ROUNDING * whole:
            record = gain
            for place in range(len(index)):
                sides[1, place] = sides[0, place]
    return record if record > ROUNDING * whole else 0.0

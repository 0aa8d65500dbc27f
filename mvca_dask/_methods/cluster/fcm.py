"""Fuzzy c-means. Memberships exist for one tile of rows at a time.

Let d be a row's squared distances to the centres, r = min(d)/d and S = Σr^(1/(m−1)). A membership
is u = r^(1/(m−1))/S. So uᵐ = u·r·S^(1−m), and the row's cost Σuᵐd is min(d)·S^(1−m): one power for
each distance is enough.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._core.passes import Accumulator, Merging
from mvca_dask._kernels import tiles
from mvca_dask._kernels.compiled import by_layout, inlined, kernel
from mvca_dask._kernels.simd import if_less, loader, multiply, power, prefetch, store
from mvca_dask._kernels.tiles import WIDTH_MULTIPLE, Csr, KernelRows, for_kernel, padded, read_only
from mvca_dask._methods.cluster import kmeans, packed
from mvca_dask._methods.cluster.centres import CentreMethod
from mvca_dask._methods.cluster.packed import SIMD_WIDTH, Centres, Packed, TileArrays, load, zeros
from mvca_dask._solvers.fitting import fit_sample
from mvca_dask._solvers.method import Schedule, Totals
from mvca_dask._solvers.sampling import Sample

# The values among which m is chosen, on about so many rows or 16 a cluster.
M_CHOICES = (1.01, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.7, 2.0)
ROWS_TO_CHOOSE_M = 4096
# The closest centres must keep this share of the distance that they have under the lowest m.
KEPT_APART = 0.7
# Centres closer than this share of the clusters' radius describe the same cluster.
COINCIDENT = 0.05
# So many dense rows are summed in their own precision before they are added to the float64 sums.
ROWS_AT_ONCE = 1024
# The rows of `by_row`, (3, t): for each row of a tile its cost, its weight and its Σu².
COST, COUNT, SHARPNESS = range(3)

_load_columns = loader(WIDTH_MULTIPLE)


class FuzzySums(NamedTuple):
    #: (k,) Σw·uᵐ
    weights: Array
    #: Σw·uᵐ(x − shift): (k, d), or (d, k) for sparse rows.
    moments: Array
    #: The same over the last few dense rows, the weights (k, t) still unsummed.
    some_weights: Array
    some_moments: Array
    #: (1, k) w·uᵐ of one sparse row.
    of_row: Array


def _fuzzy_sums(block: Block, layout: Packed, m: float, costs: Array) -> dict[str, Any]:
    """Return Σw·uᵐ, Σw·uᵐ(x − c) and Σw·u², and fill `costs` with each row's own."""
    work, centres = packed.tile_arrays(layout), layout.centres
    dtype, (k, n_columns), size = work.tile.dtype, centres.shape, len(work.tile)
    sparse = sp.issparse(block.rows)
    sums = FuzzySums(
        np.zeros(k),
        zeros((n_columns, padded(k)) if sparse else (k, n_columns), np.float64),
        zeros((k, size), dtype),
        zeros((0 if sparse else k, work.tile.shape[1]), dtype),
        np.zeros((1, padded(k))),
    )
    rows, counts, by_row = for_kernel(block.rows), read_only(block.counts), zeros((3, size), dtype)
    index = np.arange(len(block))
    sharpness = _add_block(rows, index, counts, layout, work, m, by_row, costs, sums)
    offsets = centres if sparse else centres - layout.shift
    offsets = offsets * -sums.weights[:, None]
    offsets += sums.moments[:, :k].T if sparse else sums.moments
    return {"weights": sums.weights, "offsets": offsets, "sharpness": sharpness}


@inlined
def _weigh(distances: Array, k: int, m: float, by_row: Array) -> None:
    """Turn the distances into w·uᵐ, and find each row's cost and Σu²."""
    for start in range(0, distances.shape[1], SIMD_WIDTH):
        nearest = load(distances, 0, start)
        for centre in range(1, k):
            distance = load(distances, centre, start)
            nearest = if_less(distance, nearest, distance, nearest)
        total = squares = if_less(0, 1, 0, nearest)
        nearest = if_less(0, nearest, nearest, 0)
        for centre in range(k):
            distance = load(distances, centre, start)
            # Centres that lie on the row share it equally.
            ratio = if_less(0, distance, nearest / distance, 1)
            share = ratio if m == 2 else power(ratio, 1 / (m - 1))
            total += share
            squares += share * share
            store(distances, centre, start, ratio * share)
        damping = power(total, 1 - m)
        store(by_row, COST, start, nearest * damping)
        store(by_row, SHARPNESS, start, squares / (total * total))
        factor = load(by_row, COUNT, start) * damping / total
        for centre in range(k):
            store(distances, centre, start, load(distances, centre, start) * factor)


def _add_dense(rows: Array, first: int, work: TileArrays, sums: FuzzySums) -> None:
    shares, size = work.products, len(work.tile)
    multiply(shares, work.tile, sums.some_moments, True)
    for centre in range(len(shares)):
        for start in range(0, size, SIMD_WIDTH):
            total = load(sums.some_weights, centre, start) + load(shares, centre, start)
            store(sums.some_weights, centre, start, total)
    if (first + size) % ROWS_AT_ONCE < size or first + size >= len(rows):
        for centre in range(len(shares)):
            for column in range(rows.shape[1]):
                sums.moments[centre, column] += sums.some_moments[centre, column]
                sums.some_moments[centre, column] = 0
            for place in range(size):
                sums.weights[centre] += sums.some_weights[centre, place]
                sums.some_weights[centre, place] = 0


def _add_sparse(rows: Csr, first: int, work: TileArrays, sums: FuzzySums) -> None:
    moments, last = sums.moments, np.uint64(len(rows.indices) - 1)
    for row in range(first, min(first + len(work.tile), len(rows.indptr) - 1)):
        for centre in range(len(sums.weights)):
            sums.of_row[0, centre] = work.products[centre, row - first]
            sums.weights[centre] += sums.of_row[0, centre]
        for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            column, ahead = rows.indices[entry], rows.indices[min(entry + packed.AHEAD, last)]
            for centre in range(0, moments.shape[1], WIDTH_MULTIPLE):
                prefetch(moments, ahead, centre)
                share = rows.data[entry] * _load_columns(sums.of_row, 0, centre)
                store(moments, column, centre, _load_columns(moments, column, centre) + share)


_add_tile = by_layout(_add_dense, _add_sparse)


@kernel
def _add_block(
    rows: KernelRows,
    index: Array,
    counts: Array,
    layout: Packed,
    work: TileArrays,
    m: float,
    by_row: Array,
    costs: Array,
    sums: FuzzySums,
) -> float:
    """Add the rows to `sums`, fill `costs` with each one's Σuᵐd, and return Σw·u²."""
    size, sharpness = len(work.tile), 0.0
    for first in range(0, len(index), size):
        packed.fill_distances(rows, index, first, layout, work)
        for place in range(size):
            row = np.uint64(first + place)
            by_row[COUNT, place] = counts[row] if first + place < len(index) else 0.0
        _weigh(work.products, len(layout.centres), m, by_row)
        for place in range(min(size, len(index) - first)):
            costs[np.uint64(first + place)] = by_row[COST, place]
            sharpness += counts[np.uint64(first + place)] * by_row[SHARPNESS, place]
        _add_tile(rows, first, work, sums)
    return sharpness


@dataclass(frozen=True)
class FuzzyMethod(CentreMethod):
    precision: np.dtype[Any]
    #: None if it is to be chosen. It is then part of the model.
    m: float | None = 2.0
    #: Whether to measure the largest change in a membership. The model then holds the centres
    #: `before` too.
    tracks_change: bool = False
    #: (k, d) the centres to start from, if they were given and m is yet to be chosen.
    given: Array | None = None

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        if self.given is None:
            starts = super().starts(sample, rng, schedule)
        else:
            starts = [{"centres": self.given}]
        if self.m is not None:
            return starts
        m = self._chosen_m(sample, starts, schedule)
        return [start | {"m": np.array(m)} for start in starts]

    def seeded(self, sample: Block, rng: np.random.Generator) -> State:
        """Move each seed to the mean of the rows nearest to it.

        A row on a centre weighs 1 and the others about k⁻ᵐ, so with a large m it would never move.
        """
        centres, places = super().seeded(sample, rng)["centres"], np.arange(len(sample))
        labels = kmeans.nearest_labels(Centres(centres), sample)
        weights = np.bincount(labels, sample.counts, len(centres))
        shares = sample.counts / np.where(weights > 0, weights, 1)[labels]
        members = sp.csr_array((shares, (labels, places)), (len(centres), len(sample)))
        centres[weights > 0] = tiles.dense(members @ sample.rows)[weights > 0]
        return {"centres": centres}

    def _chosen_m(self, sample: Block, starts: list[State], schedule: Schedule) -> float:
        """Return 2 if that keeps the centres apart, or else the largest m that does."""
        step = len(sample) // max(ROWS_TO_CHOOSE_M, 16 * self.n_clusters) + 1
        some = np.flatnonzero(sample.counts)[::step]
        few = Sample(sample.take(some), some, whole=False)
        schedule = replace(schedule, tol=1e-6, max_iter=200, change_tol=None)

        def converged(m: float, models: list[State]) -> tuple[State, float]:
            """Return the best model, and the squared distance between its closest centres."""
            trying = [model | {"m": np.array(m)} for model in models]
            model = fit_sample(self, schedule, few, trying).model
            return model, packed.two_nearest(model["centres"], model["centres"])[2].min()

        model, widest = converged(M_CHOICES[0], starts)
        least = KEPT_APART**2 * widest
        if not converged(M_CHOICES[-1], [model])[1] < least:
            return M_CHOICES[-1]
        for lower, m in pairwise(M_CHOICES[:-1]):
            model, gap = converged(m, [model])
            if gap < least:
                return lower
        return M_CHOICES[-2]

    def fuzziness(self, model: State) -> float:
        # Checkpoints from when the default was 2 hold no m.
        return float(model.get("m", 2.0) if self.m is None else self.m)

    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        return Merging(partial(self._block_totals, model, costs), Totals.absorb)

    def _block_totals(self, model: State, all_costs: list[Array] | None, block: Block) -> Totals:
        costs = np.empty(len(block))
        if all_costs is not None:
            all_costs.append(costs)
        # With a large m, uᵐ underflows in float32.
        precision = self.precision if self.fuzziness(model) <= 4 else np.dtype(np.float64)
        layout = packed.as_centres(model["centres"]).packed_for(block.rows, precision)
        sums = _fuzzy_sums(block, layout, self.fuzziness(model), costs)
        change = self._change(model, block) if "before" in model else np.inf
        return Totals(float(block.counts @ costs), sums, change)

    def update(self, model: State, totals: Totals) -> State:
        centres = self._means(model, totals)
        before = {"before": model["centres"]} if self.tracks_change else {}
        return model | {"centres": centres, **before}

    def memberships(self, centres: Centres, block: Block) -> Array:
        """Return (n, k) in float64. Centres that lie on a row share it equally."""
        assert self.m is not None
        memberships = np.ones((len(block), len(centres)))
        for place in tiles.tiles(len(block), tiles.tile_rows(8 * len(centres))):
            distances = packed.squared_distances(view_rows(block.rows, place), centres)
            shares = memberships[place]
            np.divide(distances.min(axis=1, keepdims=True), distances, shares, where=distances > 0)
            shares **= 1 / (self.m - 1)
            shares /= shares.sum(axis=1, keepdims=True)
        return memberships

    def _change(self, model: State, block: Block) -> float:
        """Return the largest change in a membership since the centres `before`."""
        plain = replace(self, m=self.fuzziness(model))
        change, both = 0.0, [packed.as_centres(model[name]) for name in ("centres", "before")]
        for place in tiles.tiles(len(block), tiles.tile_rows(8 * self.n_clusters)):
            some = block.take(place)
            now, before = (plain.memberships(centres, some) for centres in both)
            change = max(change, np.abs(now - before)[some.counts > 0].max(initial=0))
        return float(change)


def count_coincident(centres: Array, totals: Totals) -> int:
    """Return how many centres lie on another."""
    squared_radius = totals.objective / max(totals.sums["weights"].sum(), np.finfo(float).tiny)
    gaps = packed.two_nearest(centres, centres)[2]
    return int(np.count_nonzero(gaps <= COINCIDENT**2 * squared_radius))

"""What k-means and fuzzy c-means share: how centres start, move, and take in new rows.

The model is ``centres``, (k, d) float64. The sums of a pass are each cluster's ``weights``, Σw,
and ``offsets``, Σw(x − c). For fuzzy c-means, w includes the membership to the power m.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Needs, Solver
from mvca_dask._core.process import map_threads
from mvca_dask._kernels.tiles import (
    SCRATCH_BYTES,
    dense,
    pairwise_squares,
    squared_lengths,
    unit_rows,
)
from mvca_dask._methods.agreement import matched
from mvca_dask._methods.cluster.growth import grow
from mvca_dask._methods.cluster.packed import Centres, nearest, squared_distances, two_nearest
from mvca_dask._solvers.method import Method, Schedule, Totals
from mvca_dask._solvers.sampling import WorstRows

#: With more values than this, copies of the centres matter to the memory budget.
MANY_VALUES = 2**20
# Moving a centre is worth a pass if it gains this share of what an average cluster costs.
LEAST_GAIN = 0.02
# To free a centre, a cluster may be merged with any of its so many nearest.
N_NEIGHBOURS = 3


@dataclass(frozen=True)
class CentreMethod(Method):
    n_clusters: int
    #: "k-means++", "random" or "growth".
    seeding: str
    #: Whether rows and centres have unit length.
    cosine: bool = field(default=False, kw_only=True)
    #: The split-and-merge cycles that end a grown start.
    n_cycles: int = field(default=0, kw_only=True)

    def needs(self, n_columns: int) -> Needs:
        """Return the memory of a fit, which is mostly copies of the centres and of their sums."""
        k, centres = self.n_clusters, 8 * self.n_clusters * n_columns
        return Needs(
            task=SCRATCH_BYTES // 2 + 5 * centres + 56 * n_columns,
            summary=centres,
            row=48,
            driver=8 * centres,
            advice=f"The {k}×{n_columns} centres are held several times over; try fewer clusters.",
        )

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        k, count = self.n_clusters, schedule.n_init
        if self.seeding == "growth":
            return [{"centres": grow(sample, k, self.cosine, rng, count, self.n_cycles)}]
        if self.seeding == "random":
            return [self.seeded(sample, rng) for _ in range(count)]
        return map_threads(partial(self.seeded, sample), rng.spawn(count))

    def seeded(self, sample: Block, rng: np.random.Generator) -> State:
        """Return a start whose centres are rows of the sample."""
        choose = _random_rows if self.seeding == "random" else _kmeans_plus_plus
        return {"centres": dense(sample.rows[choose(sample, self.n_clusters, rng)])}

    def fuzziness(self, model: State) -> float:
        return 1.0

    def evaluate(self, model: State, phase: str, n_worst: int = 0) -> Solver[Totals]:
        # As `Centres`, they are packed once for all the tasks of a process.
        shared: dict[str, Any] = {name: Centres(a) if a.ndim else a for name, a in model.items()}
        return super().evaluate(shared, phase, n_worst)

    def mend(
        self,
        model: State,
        totals: Totals,
        schedule: Schedule,
        get_sample: Callable[[], Block] | None,
        passes_left: float,
    ) -> State | None:
        """Give centres to far groups of rows that the sample missed, by merging close clusters.

        Merging clusters of weights a and b costs ab/(a + b) times the squared distance between
        their means (Ward's formula). A centre moves while a group gains more than that.
        """
        assert totals.worst is not None
        least_gain = LEAST_GAIN * totals.objective / self.n_clusters
        if not (groups := _far_groups(totals.worst, least_gain)):
            return None
        moved, weights = self.update(model, totals), totals.sums["weights"]
        centres = moved["centres"]
        others, squares = nearest(centres, centres, min(N_NEIGHBOURS + 1, len(centres)))
        own = np.broadcast_to(np.arange(len(centres)), others.shape)
        a, b = weights[own], weights[others]
        costs = squares * (a * b / np.maximum(a + b, np.finfo(float).tiny))
        costs[own == others] = np.inf
        if not groups[0][0] - costs.min() > least_gain:
            return None
        for gain, group in groups:
            cheapest = np.unravel_index(costs.argmin(), costs.shape)
            if not gain - costs[cheapest] > least_gain:
                break
            pair = [own[cheapest], others[cheapest]]
            if weights[pair].any():
                centres[pair[0]] = weights[pair] @ centres[pair] / weights[pair].sum()
            centres[pair[1]] = group.counts @ group.rows / group.counts.sum()
            # The costs of merging these two are out of date until the next pass.
            costs[np.isin(own, pair) | np.isin(others, pair)] = np.inf
        return moved | {"centres": unit_rows(centres)} if self.cosine else moved

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
        # ‖x − c − s‖² = ‖x − c‖² + ‖s‖² − 2s·(x − c), for a centre that moves by s.
        steps, weights = model["centres"] - then["centres"], totals.sums["weights"]
        offsets = totals.sums["offsets"]
        rise = weights @ np.vecdot(steps, steps) - 2 * np.vdot(steps, offsets)
        sums = totals.sums | {"offsets": offsets - weights[:, None] * steps}
        return replace(totals, objective=totals.objective + float(rise), sums=sums)

    def relative_error(self, model: State, totals: Totals) -> float:
        """Return the root of the objective as a share of what one centre, at the mean, would cost.

        A row keeps its weight in the objective, which for fuzzy c-means is Σuᵐ.
        """
        centres, weights, offsets = model["centres"], totals.sums["weights"], totals.sums["offsets"]
        mean = (weights @ centres + offsets.sum(axis=0)) / (weights.sum() or 1)
        if self.cosine:
            mean = unit_rows(mean[None])[0] if mean.any() else centres[0]
        spread = totals.objective
        # One centre at a time, since a copy of them all may not fit the budget.
        for centre, weight, offset in zip(centres, weights, offsets, strict=True):
            step = centre - mean
            spread += weight * step @ step + 2 * step @ offset
        return math.sqrt(max(totals.objective, 0) / spread) if spread > 0 else 0.0

    def stand_ins(self, model: State, totals: Totals) -> Block | None:
        """Return each cluster's mean, with the weight of its rows."""
        weights = totals.sums["weights"]
        return Block(self._means(model, totals), weights=weights * (totals.weight / weights.sum()))

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Give each old cluster to its nearest new centre. Those are ordered to match the old."""
        means, weights = self._means(then, totals), totals.sums["weights"]
        centres = matched(means, model["centres"])
        owners, distances, _ = two_nearest(means, centres)
        within = totals.objective - weights @ squared_lengths(means - then["centres"])
        # n equal memberships add up, and (nu)ᵐ is nᵐ⁻¹ times the sum of their uᵐ.
        counts = weights * np.bincount(owners)[owners] ** (self.fuzziness(then) - 1)
        counts *= min(totals.weight / counts.sum(), 1)
        members = sp.csr_array((counts, (owners, np.arange(len(means)))), (len(means), len(means)))
        sums = {"weights": members.sum(axis=1), "offsets": members @ (means - centres[owners])}
        objective = max(within, 0) * counts.sum() / weights.sum() + counts @ distances
        totals = replace(totals, objective=float(objective), sums=totals.sums | sums)
        return then | {"centres": centres}, totals

    def _means(self, model: State, totals: Totals) -> Array:
        weights = totals.sums["weights"][:, None]
        centres: Array = np.asarray(totals.sums["offsets"]) / np.where(weights > 0, weights, np.inf)
        centres += model["centres"]
        return centres


def _random_rows(sample: Block, k: int, rng: np.random.Generator) -> Array:
    # The smallest of exponential/weight are a weighted draw without replacement.
    with np.errstate(divide="ignore"):
        return np.argsort(rng.exponential(size=len(sample)) / sample.counts, kind="stable")[:k]


def _kmeans_plus_plus(sample: Block, k: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++: of a few rows drawn by their cost, take the one that saves the most."""
    rows, counts = sample.rows, sample.counts
    chosen, least = np.empty(k, np.intp), np.full(len(sample), np.inf)
    for step in range(k):
        chances = np.cumsum(counts * least if step and counts @ least > 0 else counts)
        draws = rng.random(2 + int(math.log(k)) if step else 1) * chances[-1]
        trials = np.minimum(chances.searchsorted(draws, "right"), len(sample) - 1)
        costs = np.minimum(squared_distances(rows, dense(rows[trials]), np.float32).T, least)
        best = (costs @ counts).argmin()
        chosen[step], least = trials[best], costs[best]
    return chosen


def _far_groups(worst: WorstRows, least_gain: float) -> list[tuple[float, Block]]:
    """Return groups of the worst rows, each with what a centre of its own gains, best first."""
    rows, counts, costs = worst.block.rows, worst.block.counts, worst.costs.copy()
    if not counts @ costs > least_gain:
        return []
    rows = rows.astype(np.float64)
    if not sp.issparse(rows):
        rows -= np.median(rows, axis=0)
    distances = pairwise_squares(rows, rows)
    np.fill_diagonal(distances, 0)
    groups: list[tuple[float, Block]] = []
    while True:
        # Each row is tried as a centre. It takes the rows that are nearer to it than to their own.
        gains = np.maximum(costs - distances, 0) @ counts
        if not gains[best := gains.argmax()] > least_gain:
            return groups
        taken = np.flatnonzero((distances[best] < costs) & (counts > 0))
        groups.append((float(gains[best]), worst.block.take(taken)))
        costs[taken] = 0

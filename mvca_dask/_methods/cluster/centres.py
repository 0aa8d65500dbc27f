"""What k-means and fuzzy c-means share: how their centres start, and how one is moved.

Giving centres to far groups of rows that a sample missed, by merging the closest clusters.

Both sides of the trade are known for all the rows. Merging clusters of weights a and b costs
ab/(a + b) times the squared distance between their means (Ward's formula), and the rows fitted
worst show what a new centre among them would save.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Solver, each
from mvca_dask._kernels.tiles import dense, squared_lengths, unit_rows
from mvca_dask._methods.agreement import matched
from mvca_dask._methods.cluster.growth import grow
from mvca_dask._methods.cluster.packed import Centres, nearest, squared_distances, two_nearest
from mvca_dask._solvers.method import Method, Schedule, Tolerances, Totals
from mvca_dask._solvers.sampling import Misfits, Sample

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


#: Centres with more values than this are held as few times as can be.
MANY_VALUES = 2**20
# The distances between all pairs of misfits are held.
MOST_MISFITS = 512
# Moving a centre is worth a pass if it gains this share of what an average cluster costs.
LEAST_GAIN = 0.02


@dataclass(frozen=True)
class CentreMethod(Method):
    """A method whose model is ``centres``, (k, d) float64, and whose sums are Σw and Σw(x − c)."""

    n_clusters: int
    #: "k-means++", "random" or "growth".
    seeding: str
    #: Whether rows and centres have unit length.
    cosine: bool = field(default=False, kw_only=True)
    #: How often a grown start is given more clusters and merged back, to leave a poor optimum.
    n_breaths: int = field(default=0, kw_only=True)
    default_tols: Tolerances = field(default=Method.default_tols, kw_only=True)

    @property
    def repairs(self) -> bool:
        return False

    @property
    def n_misfits(self) -> int:
        return min(max(4 * self.n_clusters, 256), MOST_MISFITS) * (self.n_clusters > 1)

    @property
    def pilot(self) -> Method | None:
        if not self.n_breaths:
            return None
        return replace(self, n_clusters=max(self.n_clusters // 8, 16), n_breaths=0)

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        seed = _random_rows if self.seeding == "random" else _spread_rows
        chosen = (seed(sample, self.n_clusters, rng) for _ in range(count))
        return [{"centres": dense(sample.rows[index])} for index in chosen]

    def find_starts(
        self, sample: Sample, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[State]]:
        block, count = sample.block, schedule.n_init
        if self.seeding == "growth":
            growing = grow(block, self.n_clusters, self.cosine, rng, count, self.n_breaths)
            return [{"centres": (yield from growing)}]
        if self.seeding == "random":
            return self.starts(block, rng, count)
        return (yield from each(lambda own: self.starts(block, own, 1)[0], rng.spawn(count)))

    def evaluate(self, model: State, *arguments: Any, **options: Any) -> Solver[Totals]:
        shared: dict[str, Any] = {name: Centres(a) if a.ndim else a for name, a in model.items()}
        return super().evaluate(shared, *arguments, **options)

    def relocate(self, model: State, totals: Totals) -> State | None:
        assert totals.misfits is not None
        least = LEAST_GAIN * totals.objective / self.n_clusters
        groups = far_groups(totals.misfits, least)
        if not groups:
            return None
        moved = self.update(model, totals)
        n_moved = relocate(moved["centres"], totals.sums["weights"], groups, least)
        if self.cosine:
            moved["centres"] = unit_rows(moved["centres"])
        return moved if n_moved else None

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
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
        weights = totals.sums["weights"]
        return Block(self._means(model, totals), weights=weights * (totals.weight / weights.sum()))

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Give each old cluster whole to its nearest new centre, which takes its number if free."""
        means, weights = self._means(then, totals), totals.sums["weights"]
        centres = matched(means, model["centres"])
        owners, distances, _ = two_nearest(means, centres)
        within = totals.objective - weights @ squared_lengths(means - then["centres"])
        counts = self._merged_weights(totals, owners)
        members = sp.csr_array((counts, (owners, np.arange(len(means)))), (len(means), len(means)))
        sums = {"weights": members.sum(axis=1), "offsets": members @ (means - centres[owners])}
        objective = max(within, 0) * counts.sum() / weights.sum() + counts @ distances
        totals = replace(totals, objective=float(objective), sums=totals.sums | sums)
        return then | {"centres": centres}, totals

    def _merged_weights(self, totals: Totals, owners: Array) -> Array:
        """Return what each cluster weighs once those with one owner have become one."""
        return np.asarray(totals.sums["weights"])

    def _means(self, model: State, totals: Totals) -> Array:
        weights = totals.sums["weights"][:, None]
        centres: Array = np.asarray(totals.sums["offsets"]) / np.where(weights > 0, weights, np.inf)
        centres += model["centres"]
        return centres


def _random_rows(sample: Block, k: int, rng: np.random.Generator) -> Array:
    # The smallest of exponential/weight are a weighted draw without replacement.
    with np.errstate(divide="ignore"):
        return np.argsort(rng.exponential(size=len(sample)) / sample.counts, kind="stable")[:k]


def _spread_rows(sample: Block, k: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++: of a few rows drawn by their cost, take the one that saves the most."""
    rows, counts = sample.rows, sample.counts
    chosen, nearest = np.empty(k, np.intp), np.full(len(sample), np.inf)
    for step in range(k):
        chances = np.cumsum(counts * nearest if step and counts @ nearest > 0 else counts)
        draws = rng.random(2 + int(math.log(k)) if step else 1) * chances[-1]
        trials = np.minimum(chances.searchsorted(draws, "right"), len(sample) - 1)
        costs = np.minimum(squared_distances(rows, dense(rows[trials]), np.float32).T, nearest)
        best = (costs @ counts).argmin()
        chosen[step], nearest = trials[best], costs[best]
    return chosen

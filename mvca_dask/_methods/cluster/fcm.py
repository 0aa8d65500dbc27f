"""Fuzzy c-means. Memberships live only for the length of a tile."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._core.reduction import Solver
from mvca_dask._kernels.tiles import dense, tile_rows, tiles
from mvca_dask._methods.cluster.centres import CentreMethod
from mvca_dask._methods.cluster.distances import squared_distances, two_nearest
from mvca_dask._methods.cluster.kmeans import nearest_labels
from mvca_dask._methods.cluster.memberships import fuzzy_sums
from mvca_dask._methods.cluster.packed import Centres, as_centres
from mvca_dask._solvers.method import Totals
from mvca_dask._solvers.rehearsal import rehearse
from mvca_dask._solvers.sampling import Sample
from mvca_dask._solvers.schedule import Schedule

# Centres closer than this share of the clusters' radius describe the same cluster.
COINCIDENT = 0.05
LADDER = (1.01, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.7, 2.0)
# The closest centres must keep this share of the distance that they have when nearly crisp.
KEPT_APART = 0.7
FEW_ROWS = 4096


@dataclass(frozen=True)
class FuzzyMethod(CentreMethod):
    precision: np.dtype[Any]
    #: None if it is to be chosen. It is then part of the model.
    m: float | None = 2.0
    #: Whether to measure how far the memberships moved, which takes the centres before too.
    tracks_change: bool = False

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        """Move each seed to the mean of the rows nearest to it.

        A row on a centre weighs 1 and the others about k⁻ᵐ, so with a large m it never lets go.
        """
        starts = super().starts(sample, rng, count)
        for start in starts:
            centres, places = start["centres"], np.arange(len(sample))
            labels = nearest_labels(Centres(centres), sample)
            weights = np.bincount(labels, sample.counts, len(centres))
            shares = sample.counts / np.where(weights > 0, weights, 1)[labels]
            members = sp.csr_array((shares, (labels, places)), (len(centres), len(sample)))
            centres[weights > 0] = dense(members @ sample.rows)[weights > 0]
        return starts

    def find_starts(
        self, sample: Sample, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[State]]:
        """Choose m if it was not given: 2, or else the largest that keeps the centres apart."""
        starts = yield from super().find_starts(sample, rng, schedule)
        if self.m is not None:
            return starts
        step = len(sample.block) // max(FEW_ROWS, 16 * self.n_clusters) + 1
        some = np.flatnonzero(sample.block.counts)[::step]
        few = Sample(sample.block.take(some), sample.index[some], False)
        rough = replace(schedule, tol=1e-6, max_iter=200, change_tol=None)

        def converged(m: float, models: list[State]) -> Solver[tuple[State, float]]:
            """Return the best model, and the squared distance between its closest centres."""
            trying = [model | {"m": np.array(m)} for model in models]
            model = (yield from rehearse(self, rough, few, trying)).model
            return model, two_nearest(model["centres"], model["centres"])[2].min()

        model, crisp = yield from converged(LADDER[0], starts)
        least = KEPT_APART**2 * crisp
        chosen = LADDER[-1]
        if (yield from converged(chosen, [model]))[1] < least:
            chosen = LADDER[0]
            for m in LADDER[1:-1]:
                model, gap = yield from converged(m, [model])
                if gap < least:
                    break
                chosen = m
        return [start | {"m": np.array(chosen)} for start in starts]

    def fuzziness(self, model: State) -> float:
        # Checkpoints from when the default was 2 hold no m.
        return float(model.get("m", 2.0) if self.m is None else self.m)

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        costs = np.empty(len(block)) if costs is None else costs
        # With a large m, uᵐ underflows in float32.
        precision = self.precision if self.fuzziness(model) <= 4 else np.dtype(np.float64)
        packed = as_centres(model["centres"]).packed_for(block.rows, precision)
        sums = fuzzy_sums(block, packed, self.fuzziness(model), costs)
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
        for place in tiles(len(block), tile_rows(8 * len(centres))):
            distances = squared_distances(view_rows(block.rows, place), centres)
            shares = memberships[place]
            np.divide(distances.min(axis=1, keepdims=True), distances, shares, where=distances > 0)
            shares **= 1 / (self.m - 1)
            shares /= shares.sum(axis=1, keepdims=True)
        return memberships

    def _merged_weights(self, totals: Totals, owners: Array) -> Array:
        # n equal memberships add up, and (nu)ᵐ is nᵐ⁻¹ times the sum of their uᵐ.
        assert self.m is not None
        weights = totals.sums["weights"] * np.bincount(owners)[owners] ** (self.m - 1)
        return np.asarray(weights * min(totals.weight / weights.sum(), 1))

    def _change(self, model: State, block: Block) -> float:
        plain = replace(self, m=self.fuzziness(model))
        change, both = 0.0, [as_centres(model[name]) for name in ("centres", "before")]
        for place in tiles(len(block), tile_rows(8 * self.n_clusters)):
            some = block.take(place)
            now, before = (plain.memberships(centres, some) for centres in both)
            change = max(change, np.abs(now - before)[some.counts > 0].max(initial=0))
        return float(change)


@dataclass(frozen=True)
class FuzzyFromStart(FuzzyMethod):
    """A fit from given centres. Its sample serves only to choose m."""

    learns_from_sample: ClassVar[bool] = False
    given: Array = field(kw_only=True)

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        return [{"centres": self.given}]


def count_coincident(centres: Array, totals: Totals) -> int:
    """Return how many centres lie on another."""
    squared_radius = totals.objective / max(totals.sums["weights"].sum(), np.finfo(float).tiny)
    gaps = two_nearest(centres, centres)[2]
    return int(np.count_nonzero(gaps <= COINCIDENT**2 * squared_radius))

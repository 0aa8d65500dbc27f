"""Fuzzy c-means. Memberships live only for the length of a tile."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._kernels.sparse_products import SparseSums
from mvca_dask._methods.cluster.centres import CentreMethod
from mvca_dask._methods.cluster.distances import distance_tiles, two_nearest
from mvca_dask._methods.cluster.memberships import fuzzy_sums
from mvca_dask._solvers.method import Totals

# Centres closer than this share of the clusters' radius describe the same cluster.
COINCIDENT = 0.05


@dataclass(frozen=True)
class FuzzyMethod(CentreMethod):
    precision: np.dtype[Any]
    m: float = 2.0
    #: Whether to measure how far the memberships moved, which takes the centres before too.
    tracks_change: bool = False

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        centres = model["centres"]
        costs = np.empty(len(block)) if costs is None else costs
        if sp.issparse(block.rows):
            sums = self._sparse_sums(block, centres, costs)
        else:
            # With a large m, uᵐ underflows in float32.
            precision = self.precision if self.m <= 4 else np.dtype(np.float64)
            sums = fuzzy_sums(block, centres, float(self.m), precision, costs)
        change = self._change(model, block) if "before" in model else np.inf
        return Totals(float(block.counts @ costs), sums, change)

    def update(self, model: State, totals: Totals) -> State:
        weights = totals.sums["weights"][:, None]
        centres = model["centres"] + totals.sums["offsets"] / np.where(weights > 0, weights, np.inf)
        return {"centres": centres, **({"before": model["centres"]} if self.tracks_change else {})}

    def memberships(self, centres: Array, block: Block) -> Array:
        """Return (n, k) in float64."""
        memberships = np.empty((len(block), len(centres)))
        for place, distances in distance_tiles(block.rows, centres):
            memberships[place] = self._shares(distances).T
        return memberships

    def _shares(self, distances: Array) -> Array:
        """Return (k, t) memberships. Centres that lie on a row share it equally."""
        ones = np.ones(distances.shape)
        shares: Array = np.divide(distances.min(axis=0), distances, ones, where=distances > 0)
        shares **= 1 / (self.m - 1)
        shares /= shares.sum(axis=0)
        return shares

    def _sparse_sums(self, block: Block, centres: Array, costs: Array) -> dict[str, Any]:
        sums, weights, sharpness = SparseSums(*centres.T.shape), np.zeros(len(centres)), 0.0
        counts = block.counts
        for place, distances in distance_tiles(block.rows, centres):
            shares = self._shares(distances)
            sharpness += np.square(shares).sum(axis=0) @ counts[place]
            shares **= self.m
            costs[place] = (shares * distances).sum(axis=0)
            shares *= counts[place]
            weights += shares.sum(axis=1)
            sums.add(view_rows(block.rows, place), shares.T)
        offsets = sums.total.T - weights[:, None] * centres
        return {"weights": weights, "offsets": offsets, "sharpness": sharpness}

    def _change(self, model: State, block: Block) -> float:
        change = 0.0
        step = max(1, 2**17 // self.n_clusters)
        for start in range(0, len(block), step):
            some = block.take(slice(start, start + step))
            now, before = (self.memberships(model[name], some) for name in ("centres", "before"))
            change = max(change, np.abs(now - before)[some.counts > 0].max(initial=0))
        return float(change)


def count_coincident(centres: Array, totals: Totals) -> int:
    """Return how many centres lie on another."""
    squared_radius = totals.objective / max(totals.sums["weights"].sum(), np.finfo(float).tiny)
    gaps = two_nearest(centres, centres)[2]
    return int(np.count_nonzero(gaps <= COINCIDENT**2 * squared_radius))

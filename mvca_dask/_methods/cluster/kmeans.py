"""k-means. The cosine form takes rows of unit length, and keeps its centres so."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._kernels.sparse_products import sums_by_label
from mvca_dask._kernels.tiles import dense, squared_lengths, unit_rows
from mvca_dask._methods.cluster.centres import CentreMethod
from mvca_dask._methods.cluster.distances import squared_distances, two_nearest
from mvca_dask._methods.cluster.lloyd import Assignment
from mvca_dask._solvers.method import Totals


@dataclass(frozen=True)
class KMeansMethod(CentreMethod):
    cosine: bool = False

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        centres = model["centres"]
        if sp.issparse(block.rows):
            return _summarise_sparse(centres, block, costs)
        key = f"lloyd-{len(centres)}"
        state = block.memo.take(key) if block.memo and costs is None else None
        if state is not None:
            state.assign(block.rows, block.weights, centres)
        if state is None or not state.accurate:
            state = Assignment(len(block), centres)
            state.assign(block.rows, block.weights, centres)
        if costs is not None:
            np.square(state.upper, out=costs)
        sums = {"weights": state.weights.copy(), "offsets": state.offsets.copy()}
        totals = Totals(float(state.costs.sum()), sums)
        if block.memo:
            block.memo.put(key, state, state.nbytes)
        return totals

    def update(self, model: State, totals: Totals) -> State:
        return self._means(model["centres"].copy(), totals.sums["weights"], totals.sums["offsets"])

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        centres = model["centres"].copy()
        weights, offsets = totals.sums["weights"].copy(), totals.sums["offsets"].copy()
        empty = np.flatnonzero(weights == 0)
        if len(empty) and totals.objective > 0:
            # An empty cluster takes over the row that is farthest from its centre.
            far = (yield from self.worst_rows(model, len(empty))).block
            owners, distances, _ = two_nearest(far.rows, centres)
            for cluster, row, count, owner, distance in zip(
                empty, dense(far.rows), far.counts, owners, distances, strict=False
            ):
                if distance > 0 and weights[owner] > count * (1 + 1e-9) > 0:
                    weights[owner] -= count
                    offsets[owner] -= count * (row - centres[owner])
                    centres[cluster] = row
        return self._means(centres, weights, offsets)

    def _means(self, centres: Array, weights: Array, offsets: Array) -> State:
        filled = weights > 0
        centres[filled] += offsets[filled] / weights[filled, None]
        return {"centres": unit_rows(centres) if self.cosine else centres}


def nearest_labels(centres: Array, block: Block) -> Array:
    if sp.issparse(block.rows):
        return two_nearest(block.rows, centres)[0]
    state = block.memo.take(f"lloyd-{len(centres)}") if block.memo else None
    state = state or Assignment(len(block), centres)
    # With no weight on any row, the sums cost nothing.
    state.assign(block.rows, np.zeros(len(block)), centres)
    return state.labels


def listed_labels(centres: Array, block: Block) -> list[Array]:
    return [nearest_labels(centres, block)]


def distances_to(centres: Array, block: Block) -> Array:
    return np.sqrt(squared_distances(block.rows, centres))


def on_unit_sphere(block: Block) -> Block:
    """Scale rows to unit length. A row of zeros has no angle, and gets a weight of zero."""
    rows = block.rows
    filled = rows.count_nonzero(axis=1) > 0 if sp.issparse(rows) else rows.any(axis=1)
    weights = block.weights if filled.all() else filled * block.counts
    return replace(block, rows=unit_rows(rows), weights=weights)


def _summarise_sparse(centres: Array, block: Block, costs: Array | None) -> Totals:
    labels, distances, _ = two_nearest(block.rows, centres)
    counts = block.counts
    if costs is not None:
        costs[:] = distances
    weights = np.bincount(labels, counts, len(centres))
    offsets = sums_by_label(block.rows, labels, counts, len(centres))
    offsets -= weights[:, None] * centres
    floor = 1e-14 * float(weights @ squared_lengths(centres))
    return Totals(float(counts @ distances), {"weights": weights, "offsets": offsets}, floor=floor)

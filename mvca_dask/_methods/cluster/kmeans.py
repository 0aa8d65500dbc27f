"""k-means. The cosine form takes rows of unit length, and keeps its centres so."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._kernels.tiles import dense, unit_rows
from mvca_dask._methods.cluster.centres import CentreMethod
from mvca_dask._methods.cluster.distances import squared_distances, two_nearest
from mvca_dask._methods.cluster.growth import polish
from mvca_dask._methods.cluster.lloyd import Assignment
from mvca_dask._methods.cluster.packed import Centres, as_centres
from mvca_dask._methods.cluster.sums import Offsets, sum_by_label
from mvca_dask._solvers.method import Totals
from mvca_dask._solvers.schedule import Stopping


@dataclass(frozen=True)
class KMeansMethod(CentreMethod):
    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        centres = as_centres(model["centres"])
        k = len(centres)
        # Sums are worth keeping only if they are smaller than the rows.
        keeps_sums = not sp.issparse(block.rows) and len(block) >= 2 * k
        state = block.memo.take(f"lloyd-{k}") if block.memo and costs is None else None
        if state is not None:
            state.assign(block.rows, block.weights, centres)
        if state is None or not state.accurate:
            state = Assignment(len(block), centres, keeps_sums=keeps_sums)
            state.assign(block.rows, block.weights, centres)
        if keeps_sums:
            if costs is not None:
                np.square(state.bounds.upper, out=costs)
            weights, objective = state.sums.weights.copy(), state.sums.costs.sum()
            offsets = Offsets(
                k, np.arange(k), state.sums.offsets.copy() if block.memo else state.sums.offsets
            )
        else:
            costs = np.empty(len(block)) if costs is None else costs
            packed = centres.packed_for(block.rows, np.int16)
            weights, offsets = sum_by_label(block, state.bounds.labels, packed, costs)
            objective = block.counts @ costs
        if block.memo:
            block.memo.put(f"lloyd-{k}", state, state.nbytes)
        return Totals(float(objective), {"weights": weights, "offsets": offsets})

    def approach(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        if self.seeding != "growth":
            return model, [], False
        return (
            {"centres": (yield from polish(sample, model["centres"], self.cosine))},
            [],
            not whole,
        )

    def update(self, model: State, totals: Totals) -> State:
        return self._model(self._means(model, totals))

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        if self.seeding != "growth" or not self.repairs:
            return None
        centres = model["centres"]
        return self._model(centres + stride * (centres - before["centres"]))

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        weights = totals.sums["weights"].copy()
        empty = np.flatnonzero(weights == 0)
        if not len(empty) or totals.objective == 0:
            return self.update(model, totals)
        # An empty cluster takes over the row that is farthest from its centre.
        far = (yield from self.worst_rows(model, len(empty))).block
        owners, distances, _ = two_nearest(far.rows, model["centres"])
        centres = self._means(model, totals)
        for place, (cluster, count, owner) in enumerate(
            zip(empty, far.counts, owners, strict=False)
        ):
            if distances[place] > 0 and weights[owner] > count * (1 + 1e-9) > 0:
                centres[cluster] = dense(far.rows[place : place + 1])[0]
                weights[owner] -= count
                centres[owner] -= count / weights[owner] * (centres[cluster] - centres[owner])
        return self._model(centres)

    def _model(self, centres: Array) -> State:
        if self.cosine:
            lengths = np.sqrt(np.vecdot(centres, centres))
            centres /= np.where(lengths > 0, lengths, 1)[:, None]
        return {"centres": centres}


def nearest_labels(centres: Centres, block: Block) -> Array:
    state = block.memo.take(f"lloyd-{len(centres)}") if block.memo else None
    state = state or Assignment(len(block), centres, keeps_sums=False)
    # With no weight on any row, the sums cost nothing.
    state.assign(block.rows, np.zeros(len(block)), centres)
    return state.bounds.labels


def listed_labels(centres: Centres, block: Block) -> list[Array]:
    return [nearest_labels(centres, block)]


def distances_to(centres: Centres, block: Block) -> Array:
    return np.sqrt(squared_distances(block.rows, centres), order="C")


def on_unit_sphere(block: Block) -> Block:
    """Scale rows to unit length. A row of zeros has no angle, and gets a weight of zero."""
    rows = block.rows
    filled = rows.count_nonzero(axis=1) > 0 if sp.issparse(rows) else rows.any(axis=1)
    weights = block.weights if filled.all() else filled * block.counts
    return replace(block, rows=unit_rows(rows), weights=weights)

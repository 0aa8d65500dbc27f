"""k-means. The cosine form takes rows of unit length, and keeps its centres so."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._kernels.tiles import dense, unit_rows
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.distances import squared_distances, two_nearest
from mvca_dask._methods.cluster.growth import polish
from mvca_dask._methods.cluster.lloyd import Assignment
from mvca_dask._methods.cluster.packed import Centres, as_centres
from mvca_dask._methods.cluster.sums import add_by_label, take_centres
from mvca_dask._solvers.method import Summing, Totals
from mvca_dask._solvers.schedule import Stopping

ROWS_TO_KEEP_SUMS = 64


@dataclass(frozen=True)
class KMeansMethod(CentreMethod):
    def summing(self, model: State) -> Summing:
        return _Lloyd(as_centres(model["centres"]))

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        summing = self.summing(model)
        summing.add(block, costs)
        return summing.totals()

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
        if self.seeding != "growth":
            return None
        centres = model["centres"] - before["centres"]
        centres *= stride
        centres += model["centres"]
        return self._model(centres)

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


class _Lloyd:
    """One task's Σw, Σw(x − c) and Σw‖x − c‖² over the rows nearest to each centre c."""

    def __init__(self, centres: Centres) -> None:
        self._centres, self._is_first = centres, True
        self._weights, self._objective = np.zeros(len(centres)), 0.0
        self._offsets, self._sparse = np.zeros(centres.values.shape), False

    def add(self, block: Block, costs: Array | None) -> None:
        centres, k, rows = self._centres, len(self._centres), block.rows
        self._sparse = sp.issparse(rows)
        # A block with sums of its own need not touch the rows that keep their centre. That pays
        # only if the sums are tiny beside the rows.
        keeps_sums = not self._sparse and len(block) >= ROWS_TO_KEEP_SUMS * k
        memo, key = block.memo, f"lloyd-{k}"
        state = memo.take(key) if memo else None
        if state is not None and not (keeps_sums and costs is not None):
            state.assign(rows, block.weights, centres)
        else:
            state = None
        if state is None or not state.accurate:
            state = Assignment(len(block), centres, keeps_sums=keeps_sums)
            state.assign(rows, block.weights, centres)
        if keeps_sums:
            if costs is not None:
                np.square(state.bounds.upper, out=costs)
            self._weights += state.sums.weights
            self._offsets += state.sums.offsets
            self._objective += state.sums.costs.sum()
        else:
            costs = np.empty(len(block)) if costs is None else costs
            labels, packed = state.bounds.labels, centres.packed_for(rows, np.int16)
            add_by_label(block, labels, packed, self._weights, self._offsets, costs)
            self._objective += float(block.counts @ costs)
        # Bounds refer to the centres that they were found for, and so keep those in memory.
        if memo and centres.values.size <= max(MANY_VALUES, rows.size):
            memo.put(key, state, state.nbytes + centres.values.nbytes * self._is_first)
        self._is_first = False

    def totals(self) -> Totals:
        if self._sparse:
            take_centres(self._centres.values, self._weights, self._offsets)
        return Totals(float(self._objective), {"weights": self._weights, "offsets": self._offsets})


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

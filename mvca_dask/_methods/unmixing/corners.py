"""Unmixing as a method of the engine: sources are found on a sample, and checked on all rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.combining import immediately
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._kernels.tiles import squared_lengths, tile_rows, tiles
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.unmixing import simplex
from mvca_dask._solvers.method import Totals
from mvca_dask._solvers.schedule import Stopping

METHODS = ("auto", "anchors", "purified", "min-volume")
#: What may keep the rows from identifying the sources, in the order of a model's `doubts`.
DOUBTS = ("faint", "no pure rows", "no faces")
# Past the sources, the eigenvalues of noise are level. If they fall this much over the next few,
# the sources themselves vary from row to row.
STEEP, N_NEXT = 3.0, 4
# How far beyond the purest rows others must reach to show that those are not pure, where the
# spectrum is level and where it is steep.
REACH = 0.02, 0.1
# The last source must stand this far above the noise.
LEAST_GAP = 1.5


@dataclass(frozen=True)
class Corners(Alternating):
    """The model's H is final once it is found. A pass only scores it."""

    method: str = "auto"

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        k, rows = self.n_components, sample.rows
        cloud, values = self._cloud(sample)
        level = values[k] <= max(STEEP * values[-1], 1e-10 * values[0])
        anchors = simplex.anchors(cloud)
        pure = simplex.purified(cloud, anchors)
        # An anchor that is a mixture of the purified sources has found the scene's dim edge.
        shares = simplex.shares_of(cloud.mean_of(anchors), cloud.mean_of(pure)).diagonal()
        anchors = np.where(shares > 0.7, anchors, pure)
        reach = min(simplex.outside(cloud, cloud.mean_of(each)) for each in (anchors, pure))
        is_mixed, method = reach > REACH[not level], self.method
        if method == "auto":
            method = "min-volume" if is_mixed else "anchors" if level else "purified"

        sources = cloud.mean_of(anchors)
        if method == "min-volume":
            sources = simplex.least_simplex(cloud, sources)
        # Each source is a sum of rows. Outside the cloud's axes a few rows hold only noise.
        weighted = cloud.points * cloud.counts[:, None]
        fitted = weighted @ np.linalg.pinv(weighted.T @ cloud.points) @ sources.T
        H = _sums(rows, pure if method == "purified" else fitted)
        doubts = [
            values[k - 1] <= max(LEAST_GAP * values[k], 1e-12 * values[0]),
            is_mixed and method != "min-volume",
            method == "min-volume" and not simplex.has_faces(cloud, sources),
        ]
        found = {"method": np.array(METHODS.index(method)), "doubts": np.array(doubts)}
        return [{"H": np.maximum(H, 0), **found}]

    def approach(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        return immediately((model, [], True))

    def update(self, model: State, totals: Totals) -> State:
        return model

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        return immediately(model)

    def repair(self, model: State, sample: Block, misfits: Block) -> State | None:
        """Look again, now that the rows fitted worst have joined the sample."""
        return self.starts(sample, np.random.default_rng(0), 1)[0]

    def _cloud(self, sample: Block) -> tuple[simplex.Cloud, Array]:
        """Return the rows on their leading axes, and the eigenvalues of a few axes more."""
        rows, k, weights = sample.rows, self.n_components, self.objective.feature_weight
        n_columns, shares = rows.shape[1], sample.counts / sample.counts.sum()
        roots = np.ones((n_columns, 1)) if weights is None else np.sqrt(weights)[:, None]
        size = min(2 * (k + N_NEXT), n_columns)
        basis = np.random.default_rng(0).standard_normal((n_columns, size))
        for _ in range(1 if size == n_columns else 6):
            images = _sums(rows, _times(rows, roots * basis) * shares[:, None]).T * roots
            basis = np.linalg.qr(images)[0]
        scores = _times(rows, roots * basis)
        values, turn = np.linalg.eigh(scores.T @ (scores * shares[:, None]))
        points = scores @ turn[:, : -k - 1 : -1]
        n_known = min(k + N_NEXT + 1, int(np.count_nonzero(roots)))
        values = np.maximum(values[::-1][: max(n_known, k)], 0)
        values = values if n_known > k else np.append(values, 0)
        constant = np.full(len(points), np.sqrt(shares @ squared_lengths(scores)))
        lifted = np.column_stack([points, constant])
        lifted = lifted @ np.linalg.eigh(lifted.T @ (lifted * shares[:, None]))[1][:, 1:]
        return simplex.Cloud(points, sample.counts, lifted, float(np.sqrt(values[k]))), values


def _places(rows: Any) -> Any:
    """Tiles keep the float64 copies of float32 rows small."""
    return tiles(rows.shape[0], tile_rows(8 * rows.size / rows.shape[0] + 1, most=2**16))


def _times(rows: Any, vectors: Array) -> Array:
    return np.concatenate([rows[place] @ vectors for place in _places(rows)])


def _sums(rows: Any, weights: Array) -> Array:
    return np.asarray(sum(rows[place].T @ weights[place] for place in _places(rows))).T

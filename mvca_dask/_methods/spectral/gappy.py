"""PCA of rows with gaps: the mean and the axes that fit the known entries with the least error.

Each pass solves every row's scores from its own entries, and sums what solves every column's mean
and loadings from those. This reaches the optimum that filling the gaps again and again does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Reduction, Solver
from mvca_dask._kernels.tiles import dense, tile_rows, tiles
from mvca_dask._methods.spectral.problem import Columns, Solution, signed
from mvca_dask._solvers.method import Method, Totals
from mvca_dask._solvers.schedule import Tolerances

# Keeps the scores of a row with too few entries at the shortest that fit.
RIDGE = 1e-10


@dataclass(frozen=True)
class Gappy(Method):
    """The model is `axes`, (k, d), and `shift`, (d,), in the rows' standard units."""

    n_components: int
    origin: Array
    spreads: Array
    centred: bool = True
    default_tols: Tolerances = field(default=Tolerances(1e-11, 1e-7, 1e-8), kw_only=True)

    @property
    def repairs(self) -> bool:
        return False

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        """The axes of the rows with the means in their gaps."""
        k, n_columns, counts = self.n_components, len(self.origin), sample.counts
        basis = rng.standard_normal((n_columns, min(2 * k + 10, n_columns)))
        for _ in range(6):
            basis = np.linalg.qr(basis)[0]
            images = sum(x.T @ (x @ basis * counts[at, None]) for at, x, _ in self._tiles(sample))
            basis, before = np.asarray(images), basis
        axes = before @ np.linalg.eigh(before.T @ basis)[1][:, : -k - 1 : -1]
        return [{"axes": axes.T, "shift": np.zeros(n_columns)}]

    def scores(self, model: State, block: Block) -> Array:
        return np.concatenate([_scores(model, *tile)[0] for _, *tile in self._tiles(block)])

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        size, n_columns = self.n_components + 1, len(self.origin)
        grams, targets = np.zeros((n_columns, size * size)), np.zeros((n_columns, size))
        moments, error, whole, counts = np.zeros((size, size)), 0.0, 0.0, block.counts
        for place, values, known in self._tiles(block):
            scores, errors = _scores(model, values, known)
            terms = np.column_stack([scores, np.full(len(scores), float(self.centred))])
            weighted = terms * counts[place, None]
            grams += known.T @ (weighted[:, :, None] * terms[:, None]).reshape(len(terms), -1)
            targets += values.T @ weighted
            moments += weighted.T @ terms
            error += counts[place] @ np.vecdot(errors, errors)
            whole += counts[place] @ np.vecdot(values, values)
        sums = {"grams": grams, "targets": targets, "moments": moments}
        return Totals(float(error), sums, floor=1e-16 * float(whole))

    def update(self, model: State, totals: Totals) -> State:
        size = self.n_components + 1
        grams = totals.sums["grams"].reshape(-1, size, size)
        old = np.column_stack([model["axes"].T, model["shift"]])
        # The ridge pulls towards the old values, so a column that these rows lack stays.
        ridge = RIDGE * totals.sums["moments"].diagonal() + 1e-300
        pulled = totals.sums["targets"] + ridge * old
        solved = np.linalg.solve(grams + np.diag(ridge), pulled[..., None])[..., 0]
        return {"axes": solved[:, :-1].T, "shift": solved[:, -1]}

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        return {name: now + stride * (now - before[name]) for name, now in model.items()}

    def solution(self, model: State, totals: Totals) -> Solution:
        """Turn the axes to be the principal ones of the rows with their gaps filled."""
        k, moments = self.n_components, totals.sums["moments"] / totals.weight
        centre = moments[:k, k]
        basis, triangle = np.linalg.qr(model["axes"].T)
        covariance = triangle @ (moments[:k, :k] - np.outer(centre, centre)) @ triangle.T
        values, turn = np.linalg.eigh(covariance)
        values, axes = np.maximum(values[::-1], 0), (basis @ turn[:, ::-1]).T
        mean = self.origin + self.spreads * (model["shift"] + centre @ model["axes"])
        variance = values @ axes**2 + totals.objective / totals.weight / len(mean)
        columns = Columns(totals.weight, mean, variance, totals.weight)
        none = np.zeros(k)
        return Solution(
            "em", columns, values, none, np.arange(k), signed(axes, None), none + np.nan, k
        )

    def _tiles(self, block: Block) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows in standard units with zeros in their gaps, and ones where they have none."""
        row_bytes = 8 * (2 * len(self.origin) + 2 * self.n_components**2)
        for place in tiles(len(block), tile_rows(row_bytes, 4)):
            values = (dense(view_rows(block.rows, place)) - self.origin) / self.spreads
            gaps = np.isnan(values)
            values[gaps] = 0
            yield place, values, 1.0 - gaps


def known_columns() -> Solver[Columns]:
    """Return the weighted mean and variance of each column's known entries."""
    weights, mean, scatter = yield Reduction(_moments, _merged, phase="column means")
    if not weights.all():
        raise InputError(
            f"Column {weights.argmin()} has no value in any row that counts. Leave it out with a "
            "mask."
        )
    return Columns(float(weights.max()), mean, scatter / weights, float(weights.max()))


def _scores(model: State, values: Array, known: Array) -> tuple[Array, Array]:
    axes = model["axes"]
    k, centred = len(axes), values - model["shift"] * known
    pairs = (axes[:, None] * axes).reshape(k * k, -1)
    grams = (known @ pairs.T).reshape(-1, k, k) + np.diag(RIDGE * np.vecdot(axes, axes) + 1e-300)
    scores = np.linalg.solve(grams, (centred @ axes.T)[..., None])[..., 0]
    return scores, centred - scores @ axes * known


def _moments(block: Block) -> Array:
    total, counts = np.zeros((3, block.rows.shape[1])), block.counts
    for place in tiles(len(block), tile_rows(24 * total.shape[1], 1)):
        values = dense(view_rows(block.rows, place))
        weights = counts[place] @ ~np.isnan(values)
        mean = counts[place] @ np.nan_to_num(values) / np.maximum(weights, 1e-300)
        scatter = counts[place] @ np.nan_to_num(values - mean) ** 2
        total = _merged(total, np.stack([weights, mean, scatter]))
    return total


def _merged(first: Array, second: Array) -> Array:
    weights, gap = first[0] + second[0], second[1] - first[1]
    share = second[0] / np.maximum(weights, 1e-300)
    scatter = first[2] + second[2] + gap**2 * share * first[0]
    return np.stack([weights, first[1] + gap * share, scatter])

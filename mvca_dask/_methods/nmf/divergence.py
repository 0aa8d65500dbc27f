"""Kullback and Leibler's divergence, Σ x·log(x/y) − x + y, which needs y = WH only where x > 0."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.tiles import with_values
from mvca_dask._methods.nmf.objective import Objective, Observed

# The least that y counts as, relative to x: a count that no component explains costs a finite sum.
LEAST_FIT = 1e-12
MOST_SWEEPS = 500
KKT_TOLERANCE = 1e-8


class Divergence:
    """One block's work under one H, with the same steps as `Squares`."""

    dtype = np.dtype(np.float64)

    def __init__(self, objective: Objective, H: Array, block: Block) -> None:
        self._objective = objective
        self._columns = np.ascontiguousarray(H.T)
        self._factors = np.ascontiguousarray(objective.weighted(H).T)
        weights = objective.feature_weight
        self._feature_weight = np.ones(H.shape[1]) if weights is None else weights
        self.sums: dict[str, Any] = {"above": np.zeros(H.shape[::-1]), "below": 0.0}
        self.floor = 0.0

    def load(self, tile: Observed) -> None:
        self._tile = tile
        self._masses = tile.over_columns(self._factors)
        self._counts = sp.csr_array(tile.weighted, dtype=np.float64)
        self._values = self._counts.data
        if tile.weighted is not tile.values and self._counts.nnz:
            rows = np.repeat(np.arange(self._counts.shape[0]), np.diff(self._counts.indptr))
            self._values = np.ravel(tile.values[rows, self._counts.indices])
        self._fitted: tuple[Array, Array] | None = None

    def solve(self) -> Array:
        counts, (l1, l2) = self._counts, self._objective.w_penalty
        W = np.empty((counts.shape[0], self._columns.shape[1]))
        longest = int(np.diff(counts.indptr).max())
        _solve_rows(
            counts.indptr, counts.indices, counts.data * self._feature_weight[counts.indices],
            self._columns, self._masses + l1, float(l2), W,
            np.empty((W.shape[1], longest)), np.empty(longest),
        )  # fmt: skip
        return W

    def multiply(self, W: Array) -> Array:
        above = self._ratios(W) @ self._factors
        return _multiplied(W, above, self._masses, *self._objective.w_penalty)

    def costs(self, W: Array) -> Array:
        counts = self._counts
        logs = np.log(np.where(counts.data > 0, self._values, 1) / self._fit(W))
        masses = np.vecdot(W, self._masses)
        self.floor += 1e-14 * masses.sum()
        terms = with_values(counts, counts.data * (logs - 1))
        return np.asarray(np.maximum(terms @ self._feature_weight + masses, 0))

    def add(self, W: Array, counts: Array | None) -> None:
        counted = W if counts is None else W * counts[:, None]
        self.sums["above"] += self._ratios(W).T @ counted
        self.sums["below"] += self._tile.over_rows(counted)

    def _fit(self, W: Array) -> Array:
        if self._fitted is None or self._fitted[0] is not W:
            counts, fit = self._counts, np.empty(self._counts.nnz)
            _fit_at_entries(counts.indptr, counts.indices, W, self._columns, fit)
            self._fitted = W, np.maximum(fit, LEAST_FIT * self._values + 1e-300)
        return self._fitted[1]

    def _ratios(self, W: Array) -> Rows:
        return with_values(self._counts, self._counts.data / self._fit(W))

    @staticmethod
    def multiply_columns(H: Array, sums: dict[str, Any], l1: Array, l2: Array) -> Array:
        return _multiplied(H.T, sums["above"], sums["below"], l1, l2).T


def _multiplied(factor: Array, above: Array, below: Array, l1: Any, l2: Any) -> Array:
    return np.asarray(factor * above / np.maximum(below + l1 + l2 * factor, 1e-300))


@kernel
def _fit_at_entries(indptr: Array, indices: Array, W: Array, columns: Array, fit: Array) -> None:
    for row in range(len(W)):
        for entry in range(indptr[row], indptr[row + 1]):
            column, total = np.uint32(indices[entry]), 0.0
            for component in range(W.shape[1]):
                total += W[row, component] * columns[column, component]
            fit[entry] = total


@kernel
def _solve_rows(
    indptr: Array,
    indices: Array,
    counts: Array,
    columns: Array,
    masses: Array,
    l2: float,
    W: Array,
    local: Array,
    fit: Array,
) -> None:
    """Minimise each row's mass·w − Σ count·log(fit) + ½·l2·‖w‖², one coordinate at a time."""
    k = W.shape[1]
    for row in range(len(W)):
        own = counts[indptr[row] : indptr[row + 1]]
        mass = masses[row if len(masses) > 1 else 0]
        total = 0.0
        for entry in range(len(own)):
            total += own[entry]
            fit[entry] = 1e-150
        for i in range(k):
            W[row, i] = total / (k * mass[i]) if mass[i] > 0 else 0.0
            for entry in range(len(own)):
                local[i, entry] = columns[indices[indptr[row] + entry], i]
                fit[entry] += W[row, i] * local[i, entry]
        for _ in range(MOST_SWEEPS):
            settled = True
            for i in range(k):
                value, pull, curvature, steepest = W[row, i], 0.0, l2, 0.0
                for entry in range(len(own)):
                    share = local[i, entry] / fit[entry]
                    pull += own[entry] * share
                    curvature += own[entry] * share * share
                slope = mass[i] + l2 * value - pull
                if abs(slope) <= KKT_TOLERANCE * mass[i] or (slope > 0 and value == 0):
                    continue
                settled = False
                step = max(-slope / curvature, -value) if curvature > 0 else -value
                if step < 0:
                    # Newton overshoots downhill. Halving a fit at most keeps every log finite.
                    for entry in range(len(own)):
                        steepest = max(steepest, local[i, entry] / fit[entry] * (own[entry] > 0))
                    if steepest * step < -0.5:
                        step = -0.5 / steepest
                W[row, i] = value + step
                for entry in range(len(own)):
                    fit[entry] = max(fit[entry] + step * local[i, entry], 1e-150)
            if settled:
                break

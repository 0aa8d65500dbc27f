"""Kullback and Leibler's divergence, Σ x·log(x/y) − x + y, which needs y = WH only where x > 0.

The divergence for the passes of a large fit, where W need only give the right objective.

An exact row of W takes many of Newton's steps in float64. A few multiplicative steps with
momentum, in float32, come as close in the objective as a fit's tolerance can tell, in a tenth of
the time. Every row takes the same number, so its result does not depend on its block.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import Csr, for_kernel, inlined, kernel, read_only
from mvca_dask._kernels.gemm import transpose
from mvca_dask._kernels.simd import (
    ROW_MULTIPLE,
    if_less,
    load_row,
    loader,
    prefetch_row,
    sqrt,
    store,
    total,
    width_of,
)
from mvca_dask._kernels.sparse_products import AHEAD, SparseSums, padded
from mvca_dask._kernels.tiles import aligned, with_values
from mvca_dask._methods.nmf.objective import Objective, Observed

# What y counts as where it is zero, relative to x, so that such a count costs a finite sum.
LEAST_FIT = 1e-12
ZERO_FIT = 1e-100
MOST_SWEEPS = 500
KKT_TOLERANCE = 1e-8
# Multiplicative steps, which cost no division for each coordinate, go before the sweeps.
STARTING_STEPS = 4
RIDGE = 1e-12


class Divergence:
    """The work under one H, with the same steps as `Squares`."""

    dtype = np.dtype(np.float64)

    def __init__(self, objective: Objective, H: Array) -> None:
        self._objective = objective
        self._columns = np.ascontiguousarray(H.T)
        weights = objective.feature_weight
        self._factors = self._columns if weights is None else self._columns * weights[:, None]
        self._feature_weight = np.ones(H.shape[1]) if weights is None else weights
        self._mass = self._factors.sum(axis=0, keepdims=True)
        self.floor = 0.0

    def start_sums(self) -> None:
        self._above = SparseSums(*self._columns.shape)
        self._sums: dict[str, Any] = {"below": 0.0, "unexplained": 0}

    def sums(self) -> dict[str, Any]:
        return self._sums | {"above": self._above.total}

    def load(self, tile: Observed) -> None:
        self._tile = tile
        self._masses = self._mass if tile.entries is None else tile.over_columns(self._factors)
        self._counts = sp.csr_array(tile.weighted, dtype=np.float64)
        self._values = self._counts.data
        if tile.weighted is not tile.values and self._counts.nnz:
            rows = np.repeat(np.arange(self._counts.shape[0]), np.diff(self._counts.indptr))
            self._values = np.ravel(tile.values[rows, self._counts.indices])
        self._fitted: tuple[Array, Array] | None = None

    def solve(self) -> Array:
        counts, (l1, l2) = self._counts, self._objective.w_penalty
        k = self._columns.shape[1]
        W = np.empty((counts.shape[0], k))
        longest = int(np.diff(counts.indptr).max())
        _solve_rows(
            counts.indptr, counts.indices, counts.data * self._feature_weight[counts.indices],
            self._columns, self._masses + l1, float(l2), W,
            np.empty((k, longest)), np.empty((3, longest)), np.empty((k + 2, k)), np.empty(k, int),
        )  # fmt: skip
        return W

    def multiply(self, W: Array) -> Array:
        above = self._ratios(W) @ self._factors
        return _multiplied(W, above, self._masses, *self._objective.w_penalty)

    def costs(self, W: Array) -> Array:
        counts = self._counts
        logs = np.log(np.where(counts.data > 0, self._values, 1) / self._fit(W))
        masses = np.vecdot(W, self._masses)
        # No entry of H may be zero, which leaves an exact fit about 1e-12 a count.
        self.floor += 1e-11 * masses.sum()
        terms = with_values(counts, counts.data * (logs - 1))
        return np.asarray(np.maximum(terms @ self._feature_weight + masses, 0))

    def add(self, W: Array, counts: Array | None) -> None:
        counted = W if counts is None else W * counts[:, None]
        self._above.add(self._ratios(W), counted)
        self._sums["below"] += self._tile.over_rows(counted)
        self._sums["unexplained"] += self._n_unexplained

    def _fit(self, W: Array) -> Array:
        if self._fitted is None or self._fitted[0] is not W:
            counts, fit = self._counts, np.empty(self._counts.nnz)
            _fit_at_entries(counts.indptr, counts.indices, W, self._columns, fit)
            missed = np.flatnonzero(fit <= ZERO_FIT * self._values)
            fit[missed] = LEAST_FIT * self._values[missed] + 1e-300
            counted = counts.data[missed] * self._feature_weight[counts.indices[missed]]
            self._n_unexplained = np.count_nonzero(counted)
            self._fitted = W, fit
        return self._fitted[1]

    def _ratios(self, W: Array) -> Rows:
        return with_values(self._counts, self._counts.data / self._fit(W))

    @staticmethod
    def restate(sums: dict[str, Any], old: Array, H: Array) -> Array:
        """Likewise, with each count shared among the components as it was. `sums` is changed."""
        counts = sums["above"] * old.T
        ratios = np.divide(old.T, np.maximum(H.T, 1e-300), np.ones(counts.shape), where=counts > 0)
        sums["above"] = sums["above"] * ratios * (counts > 0)
        return np.asarray((counts * np.log(ratios) + sums["below"] * (H - old).T).sum(axis=1))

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
    by_entry: Array,
    system: Array,
    free: Array,
) -> None:
    """Minimise each row's mass·w − Σ count·log(fit) + ½·l2·‖w‖².

    Sweeps of the coordinates find which are zero, and Newton's steps settle the others.
    """
    k, fit, inverse = W.shape[1], by_entry[0], by_entry[1]
    for row in range(len(W)):
        own = counts[indptr[row] : indptr[row + 1]]
        w, mass = W[row], masses[row if len(masses) > 1 else 0]
        for entry in range(len(own)):
            column, inverse[entry] = np.uint32(indices[indptr[row] + entry]), 0.0
            for i in range(k):
                local[i, entry] = columns[column, i]
        total = own.sum()
        for i in range(k):
            w[i] = total / (k * mass[i]) if mass[i] > 0 else 0.0
        for sweep in range(-STARTING_STEPS, MOST_SWEEPS):
            if sweep <= 0:
                _refit(w, local, len(own), fit, inverse)
            settled = sweep >= 0
            for i in range(k):
                value, pull, curvature = w[i], 0.0, l2
                for entry in range(len(own)):
                    share = local[i, entry] * inverse[entry]
                    pull += own[entry] * share
                    curvature += own[entry] * share * share
                slope = mass[i] + l2 * value - pull
                if sweep < 0:
                    w[i] *= pull / mass[i] if mass[i] > 0 else 0.0
                elif abs(slope) > KKT_TOLERANCE * mass[i] and (slope < 0 or value > 0):
                    settled = False
                    step = max(-slope / curvature, -value) if curvature > 0 else -value
                    w[i] += _move(step, local[i], own, fit, inverse)
            if settled:
                break
            if sweep > 0:
                _newton(w, mass, l2, own, local, by_entry, system, free)


@inlined
def _refit(w: Array, local: Array, n_entries: int, fit: Array, inverse: Array) -> None:
    for entry in range(n_entries):
        fit[entry] = 1e-150
    for i in range(len(w)):
        for entry in range(n_entries):
            fit[entry] += w[i] * local[i, entry]
    for entry in range(n_entries):
        inverse[entry] = 1 / fit[entry]


@inlined
def _move(step: float, direction: Array, own: Array, fit: Array, inverse: Array) -> float:
    """Move the fit along a direction, and return how far.

    Newton overshoots downhill. Halving a fit at most keeps every log finite.
    """
    n_halved = 0
    for entry in range(len(own)):
        n_halved += (step * direction[entry] * inverse[entry] < -0.5) & (own[entry] > 0)
    for entry in range(len(own) if n_halved else 0):
        if step * direction[entry] * inverse[entry] < -0.5 and own[entry] > 0:
            step = -0.5 / (direction[entry] * inverse[entry])
    for entry in range(len(own)):
        moved = fit[entry] + step * direction[entry]
        fit[entry] = moved = moved if moved > 1e-150 else 1e-150
        inverse[entry] = 1 / moved
    return step


@kernel
def _newton(
    w: Array,
    mass: Array,
    l2: float,
    own: Array,
    local: Array,
    by_entry: Array,
    system: Array,
    free: Array,
) -> None:
    """Take Newton's step in the positive coordinates, as far as they stay so."""
    fit, inverse, work, step, n_free = by_entry[0], by_entry[1], by_entry[2], system[-1], 0
    for i in range(len(w)):
        free[n_free] = i
        n_free += w[i] > 0
    # Cholesky's factor of the Hessian, row by row, and the forward solve with it.
    for a in range(n_free):
        i, pull = free[a], 0.0
        for entry in range(len(own)):
            share = own[entry] * local[i, entry] * inverse[entry]
            pull, work[entry] = pull + share, share * inverse[entry]
        step[a] = pull - mass[i] - l2 * w[i]
        for b in range(a + 1):
            value, j = 0.0, free[b]
            for entry in range(len(own)):
                value += work[entry] * local[j, entry]
            value = value if b < a else (value + l2) * (1 + RIDGE) + 1e-300
            least = RIDGE * value
            for c in range(b):
                value -= system[a, c] * system[b, c]
            system[a, b] = value * system[b, b] if b < a else 1 / np.sqrt(max(value, least))
            step[a] = step[a] - system[a, b] * step[b] if b < a else step[a] * system[a, a]
    reach = 1.0
    for entry in range(len(own)):
        work[entry] = 0
    for a in range(n_free - 1, -1, -1):
        for b in range(a + 1, n_free):
            step[a] -= system[b, a] * step[b]
        step[a] *= system[a, a]
        if w[free[a]] + reach * step[a] < 0:
            reach = -w[free[a]] / step[a]
        for entry in range(len(own)):
            work[entry] += step[a] * local[free[a], entry]
    reach = _move(reach, work, own, fit, inverse)
    for a in range(n_free):
        moved = w[free[a]] + reach * step[a]
        w[free[a]] = moved if moved > 1e-14 * w[free[a]] else 0.0


# The least share of a row that a component has, and of a component that a column has. Their
# product is still a normal float32.
LEAST_SHARE, LEAST_CHANCE = 1e-7, 1e-25
SIMD_WIDTH = 16

load = loader(SIMD_WIDTH)


class RoughDivergence:
    """Takes the place of `Divergence` where there is no gap, entry weight or penalty."""

    def __init__(self, objective: Objective, H: Array, n_steps: int) -> None:
        self._feature_weight = weights = objective.feature_weight
        self._n_steps = n_steps
        masses = objective.weighted(H).sum(axis=1)
        self._masses = np.where(masses > 0, masses, np.inf)
        #: (d, k) each component as a distribution over the columns.
        self._chances = padded(H.T, np.float32)
        chances = self._chances[:, : len(H)]
        np.maximum(np.divide(H.T, self._masses, out=chances), LEAST_CHANCE, out=chances)
        # Columns that count, and that no component has.
        empty = np.asarray(~H.any(axis=0) & (True if weights is None else weights > 0))
        self._empty = empty if empty.any() else None
        self.floor = 0.0

    def start_sums(self) -> None:
        self._above = SparseSums(len(self._chances), len(self._masses), np.float32)
        self._sums: dict[str, Any] = {"below": 0.0, "unexplained": 0}

    def sums(self) -> dict[str, Any]:
        return self._sums | {"above": self._above.total}

    def load(self, tile: Observed) -> None:
        self._rows = rows = tile.values if sp.issparse(tile.values) else sp.csr_array(tile.values)
        weights = self._feature_weight
        counts = rows.data if weights is None else rows.data * weights[rows.indices]
        self._counts = counts.astype(np.float32, copy=False)

    def solve(self) -> Array:
        rows, chances = self._rows, self._chances
        fitted = np.ones((rows.shape[0], chances.shape[1]), np.float32)
        #: x / (WH) at the entries.
        self._ratios = np.empty(rows.nnz, np.float32)
        longest = int(np.diff(rows.indptr).max()) + SIMD_WIDTH
        _share_out(
            for_kernel(rows), read_only(self._counts), chances, self._n_steps, width_of(chances),
            fitted, self._ratios, *self._scratch(longest),
        )  # fmt: skip
        return np.asarray(fitted[:, : len(self._masses)] / self._masses)

    def _scratch(self, n_entries: int) -> list[Array]:
        n_entries, k = n_entries + -n_entries % SIMD_WIDTH, self._chances.shape[1]
        shapes = (n_entries, k), (k, n_entries), (2, n_entries)
        return [aligned(shape, np.float32) for shape in shapes]

    def costs(self, W: Array) -> Array:
        # A row's fitted total is its own, so only the logarithms are left.
        logs = np.log(np.maximum(self._ratios, np.finfo(np.float32).tiny))
        costs = np.empty(len(W))
        _sum_products(read_only(self._rows.indptr), read_only(self._counts), logs, costs)
        return np.asarray(np.maximum(costs, 0))

    def add(self, W: Array, counts: Array | None) -> None:
        counted = W if counts is None else W * counts[:, None]
        self._above.add(with_values(self._rows, self._ratios), counted)
        self._sums["below"] += counted.sum(axis=0, keepdims=True)
        if self._empty is not None:
            missed = self._counts[self._empty[self._rows.indices]]
            self._sums["unexplained"] += np.count_nonzero(missed)


@kernel
def _share_out(
    rows: Csr,
    counts: Array,
    chances: Array,
    n_steps: int,
    width: tuple[int, ...],
    fitted: Array,
    ratios: Array,
    by_entry: Array,
    by_component: Array,
    work: Array,
) -> None:
    """Share each row's counts among the components, starting from the equal shares in `fitted`.

    The row's columns of `chances` are copied in both orders, so that no step adds across a vector.
    """
    indptr, indices, values = rows
    last = np.uint64(len(indices) - 1)
    for row in range(len(fitted)):
        start, n_entries = np.uint64(indptr[row]), np.uint64(indptr[row + 1] - indptr[row])
        n_padded = (n_entries + np.uint64(SIMD_WIDTH - 1)) & ~np.uint64(SIMD_WIDTH - 1)
        shares = plain = load_row(fitted, row, width)
        size = np.float32(1e-30)
        for entry in range(n_entries):
            prefetch_row(chances, indices[min(start + entry + AHEAD, last)], width)
            store(by_entry, entry, 0, load_row(chances, indices[start + entry], width))
            work[0, entry] = counts[start + entry]
            size += counts[start + entry]
        for entry in range(n_entries, n_padded):
            store(by_entry, entry, 0, shares)
            work[0, entry] = 0
        transpose(by_entry[:n_padded], by_component)
        for step in range(n_steps + 1):
            for first in range(0, n_padded, SIMD_WIDTH):
                even = odd = load(work, 0, first) * 0
                for i in range(0, ROW_MULTIPLE * len(width), 2):
                    even += fitted[row, i] * load(by_component, i, first)
                    odd += fitted[row, i + 1] * load(by_component, i + 1, first)
                above = load(work, 0, first) if step < n_steps else even * 0 + 1
                store(work, 1, first, above / (even + odd + 1e-37))
            if step == n_steps:
                break
            pull = other = shares * 0
            for pair in range((n_entries + np.uint64(1)) >> np.uint64(1)):
                left, right = pair + pair, pair + pair + np.uint64(1)
                pull += work[1, left] * load_row(by_entry, left, width)
                other += work[1, right] * load_row(by_entry, right, width)
            before, plain = plain, shares * (pull + other) * (np.float32(1) / size) + LEAST_SHARE
            # Go on by the step's own factor, to the power of 3/4.
            growth = plain / before if step else before
            growth = sqrt(if_less(growth, 0.25, 0.25, if_less(4, growth, 4, growth)))
            shares = plain * growth * sqrt(growth)
            if step == n_steps - 1:
                shares *= size / total(shares)
            store(fitted, row, 0, shares)
        for entry in range(n_entries):
            ratios[start + entry] = values[start + entry] * work[1, entry]


@kernel
def _sum_products(indptr: Array, first: Array, second: Array, sums: Array) -> None:
    for row in range(len(sums)):
        summed = 0.0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            summed += first[entry] * second[entry]
        sums[row] = summed

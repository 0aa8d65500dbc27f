"""NMF under the Kullback–Leibler divergence, Σ x·log(x/y) − x + y with y = WH.

Σy is w times the row sums of H, the components' *masses*. So y itself, the *fit*, is needed only
where x > 0, and all rows are handled as sparse. Both classes have the methods of `SquaredError`.
"""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels import simd, tiles
from mvca_dask._kernels.compiled import inlined, kernel
from mvca_dask._kernels.sparse_products import AHEAD, padded_copy
from mvca_dask._kernels.tiles import Csr, for_kernel, with_values
from mvca_dask._methods.nmf import Objective, Tile, multiplicative_step
from mvca_dask._methods.nnls import Arrays

#: A fit below `ZERO_FIT`·x is zero. It counts as `LEAST_FIT`·x, so that the loss stays finite.
ZERO_FIT, LEAST_FIT = 1e-100, 1e-12
#: A row of W is solved when no coordinate's gradient exceeds this share of its component's mass.
KKT_TOLERANCE = 1e-8
#: A row takes so many multiplicative steps, which are cheap, and then at most so many sweeps.
STARTING_STEPS, MOST_SWEEPS = 4, 500
#: The share of its diagonal that is added to a row's Hessian, which may be singular.
RIDGE = 1e-12
#: In rough passes, the least share of a row that a component has, and of a component that a column
#: has. Their product is still a normal float32.
LEAST_SHARE, LEAST_CHANCE = 1e-7, 1e-25
SIMD_WIDTH = 16

load = simd.loader(SIMD_WIDTH)


class Divergence:
    """The loss under one H, with each row of W solved exactly in float64."""

    dtype = precision = np.dtype(np.float64)

    def __init__(self, objective: Objective, H: Array) -> None:
        self._objective, self._feature_weight = objective, objective.column_weights(H.shape[1])
        self._columns = np.ascontiguousarray(H.T)
        weights = objective.feature_weight
        self._factors = self._columns if weights is None else self._columns * weights[:, None]
        #: (1, k), or with entry weights a row for each of the tile's.
        self._masses = self._factors.sum(axis=0, keepdims=True)
        self.floor = 0.0
        #: How many positive entries of X, among those given to `terms`, have a fit of zero.
        self.n_unexplained = 0

    def load(self, tile: Tile) -> None:
        self._tile = tile
        if tile.entries is not None:
            self._masses = tile.weights_times(self._factors)
        self._counts = sp.csr_array(tile.weighted, dtype=np.float64)
        #: X at the stored entries of `_counts`, without the entries' weights.
        self._values = self._counts.data
        if tile.weighted is not tile.values and self._counts.nnz:
            rows = np.repeat(np.arange(self._counts.shape[0]), np.diff(self._counts.indptr))
            self._values = np.ravel(tile.values[rows, self._counts.indices])
        self._last_fit: tuple[Array, Array] | None = None

    def solve(self) -> Array:
        counts, (l1, l2), k = self._counts, self._objective.w_penalty, self._columns.shape[1]
        W, longest = np.empty((counts.shape[0], k)), int(np.diff(counts.indptr).max())
        rows = for_kernel(with_values(counts, counts.data * self._feature_weight[counts.indices]))
        by_entry, system = np.empty((3, longest)), np.empty((k + 1, k))
        work = np.empty((k, longest)), by_entry, system, np.empty(k, int)
        _solve_rows(rows, self._columns, self._masses + l1, float(l2), W, work)
        return W

    def multiply(self, W: Array) -> Array:
        above = self._ratios(W) @ self._factors
        return multiplicative_step(W, above, self._masses, *self._objective.w_penalty)

    def costs(self, W: Array) -> Array:
        counts = self._counts
        logs = np.log(np.where(counts.data > 0, self._values, 1) / self._fit(W))
        fitted_totals = np.vecdot(W, self._masses)
        # No entry of H may be zero, so even an exact fit leaves about 1e-12 for each count.
        self.floor += 1e-11 * fitted_totals.sum()
        terms = with_values(counts, counts.data * (logs - 1))
        return np.asarray(np.maximum(terms @ self._feature_weight + fitted_totals, 0))

    def terms(self, W: Array, counted: Array) -> tuple[Rows, Array]:
        """Return x/y, and the sum over the rows of `counted`, which is W times their weights."""
        ratios = self._ratios(W)
        self.n_unexplained += self._n_zero_fits
        return ratios, self._tile.weights_times(counted, transposed=True)

    def _fit(self, W: Array) -> Array:
        """Return WH at the stored entries. Several methods ask for it in turn, so it is kept."""
        if self._last_fit is None or self._last_fit[0] is not W:
            counts, fit = self._counts, np.empty(self._counts.nnz)
            _fit_at_entries(counts.indptr, counts.indices, W, self._columns, fit)
            missed = np.flatnonzero(fit <= ZERO_FIT * self._values)
            fit[missed] = LEAST_FIT * self._values[missed] + 1e-300
            weighted = counts.data[missed] * self._feature_weight[counts.indices[missed]]
            self._last_fit, self._n_zero_fits = (W, fit), int(np.count_nonzero(weighted))
        return self._last_fit[1]

    def _ratios(self, W: Array) -> Rows:
        return with_values(self._counts, self._counts.data / self._fit(W))


class RoughDivergence:
    """The loss for the passes of a large fit that has no gaps, entry weights or penalties.

    Each row of W takes `n_steps` multiplicative steps with momentum, in float32. That gives the
    objective to within a fit's tolerance in a tenth of the time. The number is the same for every
    row, so that a row's result does not depend on its block.
    """

    precision = np.dtype(np.float32)
    #: H has been smoothed by `Alternating.generalise`, so no count has a fit of zero.
    floor, n_unexplained = 0.0, 0

    def __init__(self, objective: Objective, H: Array, n_steps: int) -> None:
        self._feature_weight, self._n_steps = objective.feature_weight, n_steps
        masses = objective.weighted(H).sum(axis=1)
        self._masses = np.where(masses > 0, masses, np.inf)
        #: (d, k), padded: each component as a probability distribution over the columns.
        self._chances = padded_copy(H.T, np.float32)
        chances = self._chances[:, : len(H)]
        np.maximum(np.divide(H.T, self._masses, out=chances), LEAST_CHANCE, out=chances)

    def load(self, tile: Tile) -> None:
        self._rows = rows = tile.values if sp.issparse(tile.values) else sp.csr_array(tile.values)
        weights = self._feature_weight
        counts = rows.data if weights is None else rows.data * weights[rows.indices]
        self._counts = with_values(rows, counts.astype(np.float32, copy=False))

    def solve(self) -> Array:
        rows, chances, width = self._rows, self._chances, self._chances.shape[1]
        shares = np.ones((rows.shape[0], width), np.float32)
        self._ratios = np.empty(rows.nnz, np.float32)
        longest = tiles.padded(int(np.diff(rows.indptr).max()) + SIMD_WIDTH, SIMD_WIDTH)
        shapes = (longest, width), (width, longest), (2, longest)
        scratch = tuple(tiles.aligned(shape, np.float32) for shape in shapes)
        inputs = for_kernel(self._counts), chances, self._n_steps, simd.width_of(chances)
        _rough_rows(*inputs, (shares, self._ratios, *scratch))
        self._ratios *= rows.data  # The kernel gives 1/y.
        return np.asarray(shares[:, : len(self._masses)] / self._masses)

    def costs(self, W: Array) -> Array:
        # `solve` makes Σy = Σx in each row, so only Σ x·log(x/y) is left.
        terms = np.log(np.maximum(self._ratios, np.finfo(np.float32).tiny))
        terms *= self._counts.data
        return np.asarray(np.maximum(with_values(self._rows, terms).sum(axis=1), 0))

    def terms(self, W: Array, counted: Array) -> tuple[Rows, Array]:
        return with_values(self._rows, self._ratios), counted.sum(axis=0, keepdims=True)


@kernel
def _fit_at_entries(indptr: Array, indices: Array, W: Array, columns: Array, fit: Array) -> None:
    for row in range(len(W)):
        for entry in range(indptr[row], indptr[row + 1]):
            column, total = np.uint32(indices[entry]), 0.0
            for component in range(W.shape[1]):
                total += W[row, component] * columns[column, component]
            fit[entry] = total


@kernel
def _solve_rows(X: Csr, columns: Array, masses: Array, l2: float, W: Array, work: Arrays) -> None:
    """Fill W with the minimisers over w ≥ 0 of mass·w − Σ x·log(fit) + ½·l2·‖w‖².

    Coordinate descent finds which entries of w are zero, and Newton's steps settle the others.
    `local_H` holds the columns of H in which the row has entries.
    """
    indptr, indices, counts = X
    local_H, by_entry, _, _ = work
    k, fit, inverse = W.shape[1], by_entry[0], by_entry[1]
    for row in range(len(W)):
        x = counts[indptr[row] : indptr[row + 1]]
        w, mass = W[row], masses[row if len(masses) > 1 else 0]
        for entry in range(len(x)):
            column = np.uint32(indices[indptr[row] + entry])
            for i in range(k):
                local_H[i, entry] = columns[column, i]
        total = x.sum()
        for i in range(k):
            w[i] = total / (k * mass[i]) if mass[i] > 0 else 0.0
        for sweep in range(-STARTING_STEPS, MOST_SWEEPS):
            if sweep <= 0:
                for entry in range(len(x)):
                    fit[entry] = 1e-150
                for i in range(k):
                    for entry in range(len(x)):
                        fit[entry] += w[i] * local_H[i, entry]
                for entry in range(len(x)):
                    inverse[entry] = 1 / fit[entry]
            settled = sweep >= 0
            for i in range(k):
                value, above, curvature = w[i], 0.0, l2
                for entry in range(len(x)):
                    share = local_H[i, entry] * inverse[entry]
                    above += x[entry] * share
                    curvature += x[entry] * share * share
                slope = mass[i] + l2 * value - above
                if sweep < 0:
                    w[i] *= above / mass[i] if mass[i] > 0 else 0.0
                elif abs(slope) > KKT_TOLERANCE * mass[i] and (slope < 0 or value > 0):
                    settled = False
                    step = max(-slope / curvature, -value) if curvature > 0 else -value
                    w[i] += _move(step, local_H[i], x, fit, inverse)
            if settled:
                break
            if sweep > 0:
                _newton(w, mass, l2, x, work)


@inlined
def _move(step: float, direction: Array, x: Array, fit: Array, inverse: Array) -> float:
    """Add step·direction to the fit, and return the step.

    Newton's step may make a fit negative, so it is cut short until no fit falls by more than half.
    """
    n_halved = 0
    for entry in range(len(x)):
        n_halved += (step * direction[entry] * inverse[entry] < -0.5) & (x[entry] > 0)
    for entry in range(len(x) if n_halved else 0):
        if step * direction[entry] * inverse[entry] < -0.5 and x[entry] > 0:
            step = -0.5 / (direction[entry] * inverse[entry])
    for entry in range(len(x)):
        moved = fit[entry] + step * direction[entry]
        fit[entry] = moved = moved if moved > 1e-150 else 1e-150
        inverse[entry] = 1 / moved
    return step


@kernel
def _newton(w: Array, mass: Array, l2: float, x: Array, scratch: Arrays) -> None:
    """Take Newton's step in the positive entries of w, until the first of them reaches zero."""
    local_H, by_entry, system, free = scratch
    fit, inverse, work, step, n_free = by_entry[0], by_entry[1], by_entry[2], system[-1], 0
    for i in range(len(w)):
        free[n_free] = i
        n_free += w[i] > 0
    # Cholesky's factor of the Hessian, row by row, and the forward solve with it.
    for a in range(n_free):
        i, above = free[a], 0.0
        for entry in range(len(x)):
            share = x[entry] * local_H[i, entry] * inverse[entry]
            above, work[entry] = above + share, share * inverse[entry]
        step[a] = above - mass[i] - l2 * w[i]
        for b in range(a + 1):
            value, j = 0.0, free[b]
            for entry in range(len(x)):
                value += work[entry] * local_H[j, entry]
            value = value if b < a else (value + l2) * (1 + RIDGE) + 1e-300
            least = RIDGE * value
            for c in range(b):
                value -= system[a, c] * system[b, c]
            system[a, b] = value * system[b, b] if b < a else 1 / np.sqrt(max(value, least))
            step[a] = step[a] - system[a, b] * step[b] if b < a else step[a] * system[a, a]
    # The backward solve, which leaves the step's effect on the fit in `work`.
    reach = 1.0
    for entry in range(len(x)):
        work[entry] = 0
    for a in range(n_free - 1, -1, -1):
        for b in range(a + 1, n_free):
            step[a] -= system[b, a] * step[b]
        step[a] *= system[a, a]
        if w[free[a]] + reach * step[a] < 0:
            reach = -w[free[a]] / step[a]
        for entry in range(len(x)):
            work[entry] += step[a] * local_H[free[a], entry]
    reach = _move(reach, work, x, fit, inverse)
    for a in range(n_free):
        moved = w[free[a]] + reach * step[a]
        w[free[a]] = moved if moved > 1e-14 * w[free[a]] else 0.0


@kernel
def _rough_rows(X: Csr, chances: Array, n_steps: int, width: tuple[int, ...], out: Arrays) -> None:
    """Fill `fitted` with each component's share of each row's counts, and `inverses` with 1/y.

    The steps are EM's for a mixture, from the equal shares in `fitted`. A row's part of `chances`
    is copied `by_entry` and `by_component`, since sums across a SIMD vector take 40% longer.
    """
    indptr, indices, counts = X
    fitted, inverses, by_entry, by_component, work = out
    last = np.uint64(len(indices) - 1)
    for row in range(len(fitted)):
        start, n_entries = np.uint64(indptr[row]), np.uint64(indptr[row + 1] - indptr[row])
        n_padded = (n_entries + np.uint64(SIMD_WIDTH - 1)) & ~np.uint64(SIMD_WIDTH - 1)
        shares = stepped = simd.load_row(fitted, row, width)
        size = np.float32(1e-30)
        for entry in range(n_entries):
            simd.prefetch_row(chances, indices[min(start + entry + AHEAD, last)], width)
            simd.store(by_entry, entry, 0, simd.load_row(chances, indices[start + entry], width))
            work[0, entry] = counts[start + entry]
            size += counts[start + entry]
        for entry in range(n_entries, n_padded):
            simd.store(by_entry, entry, 0, shares)
            work[0, entry] = 0
        simd.transpose(by_entry[:n_padded], by_component)
        for step in range(n_steps + 1):
            for first in range(0, n_padded, SIMD_WIDTH):
                even = odd = load(work, 0, first) * 0
                for i in range(0, tiles.WIDTH_MULTIPLE * len(width), 2):
                    even += fitted[row, i] * load(by_component, i, first)
                    odd += fitted[row, i + 1] * load(by_component, i + 1, first)
                above = load(work, 0, first) if step < n_steps else even * 0 + 1
                simd.store(work, 1, first, above / (even + odd + 1e-37))
            if step == n_steps:
                break
            gain = gain_odd = shares * 0
            for pair in range((n_entries + np.uint64(1)) >> np.uint64(1)):
                left, right = pair + pair, pair + pair + np.uint64(1)
                gain += work[1, left] * simd.load_row(by_entry, left, width)
                gain_odd += work[1, right] * simd.load_row(by_entry, right, width)
            before = stepped
            stepped = shares * (gain + gain_odd) * (np.float32(1) / size) + LEAST_SHARE
            # Momentum: apply the step's factor again, clipped, to the power of 3/4.
            growth = stepped / before if step else before
            growth = simd.sqrt(simd.if_less(growth, 0.25, 0.25, simd.if_less(4, growth, 4, growth)))
            shares = stepped * growth * simd.sqrt(growth)
            if step == n_steps - 1:
                shares *= size / simd.total(shares)
            simd.store(fitted, row, 0, shares)
        for entry in range(n_entries):
            inverses[start + entry] = work[1, entry]

"""NMF under the squared error, by way of the normal equations of W's rows and H's columns.

A row x costs ½‖x‖² − w·b + ½wᵀGw, with the *target* b = Hx and the Gram matrix G = HHᵀ, all under
the weights. The columns of H have the same form, with W in the place of Hᵀ.
"""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.sparse_products import SparseFactors
from mvca_dask._kernels.tiles import dense, squared_lengths, tile_rows, tiles, with_values
from mvca_dask._methods import nnls
from mvca_dask._methods.nmf import Objective, Tile, multiplicative_step, stays_sparse

# The largest condition numbers of G at which float32 will do. W errs by the products' rounding
# times that number, but the objective by the rounding's square times it. So a rough pass, which
# wants only the objective and the sums, can bear far more.
FLOAT32_CONDITION, ROUGH_CONDITION = 1e4, 1e8
#: In a close fit to sparse rows, the residuals of this many columns are taken directly.
LARGEST_COLUMNS = 16


class SquaredError:
    """The loss under one H, for rows of the given block's kind. `load` selects the tile."""

    def __init__(self, objective: Objective, H: Array, block: Block, rough: bool = False) -> None:
        self._objective, self._H, self._rough = objective, H, rough
        self._per_entry, self._sparse = objective.per_entry(block), stays_sparse(block)
        self._feature_weight = objective.column_weights(H.shape[1])
        factors = objective.weighted(H).T
        gram = H @ factors
        needs_float64 = self._per_entry or (sp.issparse(block.rows) and not rough)
        condition = np.inf if needs_float64 else _condition(gram)
        narrowest = np.result_type(block.rows.dtype, objective.precision)
        #: The type of W, and that of the products with the rows.
        self.dtype = narrowest if condition < FLOAT32_CONDITION else np.dtype(np.float64)
        self.precision = narrowest if rough and condition < ROUGH_CONDITION else self.dtype
        if self._sparse:
            self._sparse_factors = SparseFactors(factors, self.precision)
        else:
            self._factors = np.ascontiguousarray(factors, self.precision)
        if self._per_entry:
            self._outer_products = nnls.pairs(H.T) * self._feature_weight[:, None]
        self._grams = nnls.pack(gram)
        self._solver: nnls.BatchSolver | None = None
        #: How much of the costs so far may be rounding.
        self.floor = 0.0

    def load(self, tile: Tile) -> None:
        self._tile, self._rows = tile, tile.weighted
        if self._sparse:
            targets = self._sparse_factors.times(self._rows)
        else:
            self._rows = self._rows.astype(self.precision, copy=False)
            targets = self._rows @ self._factors
        self._targets = np.ascontiguousarray(targets, self.dtype)
        if self._per_entry:
            self._grams = tile.weights_times(self._outer_products)

    def solve(self) -> Array:
        (l1, l2), k = self._objective.w_penalty, len(self._H)
        if self._objective.sum_to_one:
            targets = self._targets.astype(np.float64)
            return nnls.solve_on_simplex(_ridged(self._grams, l2, k), targets, self._squares())
        if self._solver is None or self._per_entry:
            self._solver = nnls.BatchSolver(_ridged(self._grams, l2, k), k, self.dtype)
        return self._solver.solve(self._targets - l1 if l1 else self._targets)

    def multiply(self, W: Array) -> Array:
        """Return W after one multiplicative update."""
        below = nnls.multiply(self._grams, W)
        return multiplicative_step(W, self._targets, below, *self._objective.w_penalty)

    def costs(self, W: Array) -> Array:
        """Return each row's loss, and leave its weighted ‖x‖² in `squares`."""
        self.squares = self._squares()
        terms = nnls.multiply(self._grams, W) - self._targets
        terms -= self._targets
        terms *= W
        doubled = self.squares + terms @ np.ones(len(self._H), terms.dtype)
        # That difference cancels if the fit is close. The residuals are then taken directly.
        total = self.squares.sum()
        if self.precision == np.float32:
            resolution, rounding = 1e-4 if self._rough else 1e-3, 1e-11
        else:
            resolution, rounding = 1e-6, 1e-21
        close = doubled.sum() < resolution * total
        if close and self._sparse and not self._per_entry:
            return self._close_sparse_costs(W, total)
        self.floor += total * (2e-15 if self._sparse else rounding)
        if close and not self._sparse:
            tile, dtype = self._tile, self.precision if self._rough else np.float64
            errors = W.astype(dtype, copy=False) @ self._H.astype(dtype, copy=False)
            errors -= tile.values
            doubled = self._row_dots(errors, errors if tile.base else errors * tile.entries)
        return np.asarray(np.maximum(doubled, 0) / 2)

    def terms(self, W: Array, counted: Array) -> tuple[Rows, Array]:
        """Return the weighted rows, and their part of the packed Gram matrices of H's columns.

        `counted` is W times the rows' weights. Without entry weights, all columns share one matrix.
        """
        if not self._per_entry:
            return self._rows, nnls.pack(counted.T @ W).astype(np.float64)
        left, right = nnls.triangle(len(self._H))
        return self._rows, self._tile.weights_times(counted[:, left] * W[:, right], transposed=True)

    def _close_sparse_costs(self, W: Array, total: float) -> Array:
        """Take residuals directly in the largest columns alone, which cause the cancellation."""
        rows, weights = self._rows, self._feature_weight.copy()
        largest = np.argsort(-weights * np.square(self._H).sum(axis=0))[:LARGEST_COLUMNS]
        direct = np.square(dense(rows[:, largest]) - W @ self._H[:, largest]) @ weights[largest]
        weights[largest] = 0
        squares = with_values(rows, np.square(rows.data, dtype=np.float64)) @ weights
        factors = (self._H * weights).T
        others = squares + np.vecdot(W, W @ (self._H @ factors) - 2 * (rows @ factors))
        self.floor += 2e-15 * squares.sum() + 1e-21 * total
        return np.asarray((direct + np.maximum(others, 0)) / 2)

    def _squares(self) -> Array:
        rows, values = self._rows, self._tile.values
        if not self._sparse:
            return self._row_dots(rows, values if self._per_entry else rows)
        if not self._per_entry and self._objective.feature_weight is None:
            return squared_lengths(rows)
        products = rows.astype(np.float64, copy=False).multiply(values)
        return np.asarray(products @ self._feature_weight)

    def _row_dots(self, first: Array, second: Array) -> Array:
        if self._objective.feature_weight is not None:
            first = first * self._feature_weight.astype(first.dtype)
        return np.asarray(np.vecdot(first, second), np.float64)


def solve_columns(
    H: Array, grams: Array, targets: Array, l1: Array, l2: Array, free: Array
) -> Array:
    """Return the best H, given its columns' normal equations. Only the `free` rows change."""
    k, n_columns = H.shape
    left, right = nnls.triangle(k)
    among_free = free[left] & free[right]
    solved = H.copy()
    for place in tiles(n_columns, tile_rows(8 * len(left), 64)):
        own_grams = grams if len(grams) == 1 else grams[place]
        own_targets = targets[place] - l1[place]
        if not free.all():
            own_targets -= nnls.multiply(own_grams, H[:, place].T * ~free)
        own_grams = _ridged(own_grams, l2[place], k)[:, among_free]
        solved[free, place] = nnls.solve(own_grams, own_targets[:, free]).T
    return solved


def _ridged(grams: Array, l2: float | Array, size: int) -> Array:
    """Return G + l2·I, packed. It stays one shared matrix if l2 is the same for all."""
    if not np.any(l2):
        return grams
    return np.asarray(grams + (l2 if np.ptp(l2) else np.max(l2)) * nnls.pack(np.eye(size)))


def _condition(gram: Array) -> float:
    """Return the condition number for unit components, or infinity beyond float32's range."""
    lengths = np.sqrt(gram.diagonal())
    if not (lengths.min() > 1e-15 and lengths.max() < 1e15):
        return np.inf
    values = np.linalg.eigvalsh(gram / np.outer(lengths, lengths))
    return float(values[-1] / values[0]) if values[0] > 0 else np.inf

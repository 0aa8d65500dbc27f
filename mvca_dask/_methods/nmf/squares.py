"""The squared error. Both solvers work on its normal equations, row by row and column by column."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.compiled import Csr, for_kernel, kernel
from mvca_dask._kernels.products import Factors, weighted_sums
from mvca_dask._kernels.sparse_products import SparseFactors, SparseSums
from mvca_dask._kernels.tiles import dense, tile_rows, tiles, with_values
from mvca_dask._methods.nmf import nnls
from mvca_dask._methods.nmf.objective import Objective, Observed

# W errs by the products' rounding times the condition number of HHᵀ. The objective errs by the
# square of that rounding times the same number, so a pass that gives no W can bear far more.
FLOAT32_CONDITION, ROUGH_CONDITION = 1e4, 1e8
LARGEST_COLUMNS = 16


class Squares:
    """The work under one H on rows like the given block's. `load` turns it to the next tile.

    If `rough`, W need only be good enough for the objective and the sums.
    """

    def __init__(self, objective: Objective, H: Array, block: Block, rough: bool = False) -> None:
        self._objective = objective
        self._H = H
        self._per_entry = objective.per_entry(block)
        factors = objective.weighted(H).T
        gram = H @ factors
        wide = self._per_entry or (sp.issparse(block.rows) and not rough)
        condition = np.inf if wide else _condition(gram)
        narrow = np.result_type(block.rows.dtype, objective.precision)
        #: The type of W, and that of the products with the rows.
        self.dtype = narrow if condition < FLOAT32_CONDITION else np.dtype(np.float64)
        self._precision = narrow if rough and condition < ROUGH_CONDITION else self.dtype
        self._rough, self._sparse = rough, objective.stays_sparse(block)
        if self._sparse:
            self._sparse_factors = SparseFactors(factors, self._precision)
        else:
            self._factors = Factors(factors.T, self._precision)
        weights = objective.feature_weight
        self._feature_weight = np.ones(H.shape[1]) if weights is None else weights
        if self._per_entry:
            self._pairs = nnls.pairs(H.T) * self._feature_weight[:, None]
        else:
            self._grams = nnls.pack(gram)
        self.floor = 0.0
        self._solver: nnls.Solver | None = None

    def start_sums(self) -> None:
        """Make room for what `add` adds to."""
        self._sums: dict[str, Any] = {"grams": 0.0}
        if self._sparse:
            self._sparse_sums = SparseSums(len(self._H.T), len(self._H), self._precision)
        else:
            self._sums["targets"] = np.zeros(self._H.shape).T

    def sums(self) -> dict[str, Any]:
        return self._sums | {"targets": self._sparse_sums.total} if self._sparse else self._sums

    def load(self, tile: Observed) -> None:
        self._tile = tile
        self._rows = tile.weighted
        self._fitted: tuple[Array, Array] | None = None
        if sp.issparse(self._rows):
            self._targets = self._sparse_factors.times(self._rows)
        else:
            self._rows = self._rows.astype(self._precision, copy=False)
            self._targets = np.empty((len(self._rows), len(self._H)), self._precision)
            self._factors.times(self._rows, self._targets.T)
        self._targets = np.ascontiguousarray(self._targets, self.dtype)
        if self._per_entry:
            self._grams = tile.over_columns(self._pairs)

    def solve(self) -> Array:
        """Return the best W."""
        (l1, l2), k = self._objective.w_penalty, len(self._H)
        if self._objective.sum_to_one:
            targets = self._targets.astype(np.float64)
            return nnls.solve_on_simplex(_ridged(self._grams, l2, k), targets, self._squares())
        if self._solver is None or self._per_entry:
            self._solver = nnls.Solver(_ridged(self._grams, l2, k), k, self.dtype)
        return self._solver.solve(self._targets - l1 if l1 else self._targets)

    def multiply(self, W: Array) -> Array:
        """Return W after Lee and Seung's step."""
        below, self._fitted = self._gram_times(W), None
        return _multiplied(W, below, self._targets, *self._objective.w_penalty)

    def costs(self, W: Array) -> Array:
        #: Each row's weighted sum of squares.
        self.squares = squares = self._squares()
        gains = self._gram_times(W) - self._targets
        gains -= self._targets
        gains *= W
        doubled = squares + gains @ np.ones(len(self._H), gains.dtype)
        tile, narrow, total = self._tile, self._precision == np.float32, squares.sum()
        # A closer fit than this is lost in the cancellation above.
        close = doubled.sum() < (1e-6 if not narrow else 1e-4 if self._rough else 1e-3) * total
        if self._sparse and not self._per_entry and close:
            return self._close_sparse_costs(W, total)
        self.floor += total * (2e-15 if self._sparse else 1e-11 if narrow else 1e-21)
        if close and not self._sparse:
            dtype = self._precision if self._rough else np.float64
            errors = W.astype(dtype, copy=False) @ self._H.astype(dtype, copy=False)
            errors -= tile.values
            doubled = self._products(errors, errors if tile.base else errors * tile.entries)
        return np.asarray(np.maximum(doubled, 0) / 2)

    def _close_sparse_costs(self, W: Array, total: float) -> Array:
        """Take differences in the largest columns, whose offsets would cancel in the products."""
        rows, weights = self._rows, self._feature_weight.copy()
        largest = np.argsort(-weights * np.square(self._H).sum(axis=0))[:LARGEST_COLUMNS]
        direct = np.square(dense(rows[:, largest]) - W @ self._H[:, largest]) @ weights[largest]
        weights[largest] = 0
        squares = with_values(rows, np.square(rows.data, dtype=np.float64)) @ weights
        factors = (self._H * weights).T
        others = squares + np.vecdot(W, W @ (self._H @ factors) - 2 * (rows @ factors))
        self.floor += 2e-15 * squares.sum() + 1e-21 * total
        return np.asarray((direct + np.maximum(others, 0)) / 2)

    def add(self, W: Array, counts: Array | None) -> None:
        """Add the tile to the normal equations of H's columns."""
        counted = W if counts is None else W * counts[:, None]
        if sp.issparse(self._rows):
            self._sparse_sums.add(self._rows, counted)
        else:
            narrow = counted.astype(self._precision, copy=False)
            self._sums["targets"] += weighted_sums(narrow.T, self._rows).T
        if self._per_entry:
            pairs = nnls.pairs(W) if counts is None else nnls.pairs(W) * counts[:, None]
            self._sums["grams"] += self._tile.over_rows(pairs)
        else:
            self._sums["grams"] += nnls.pack(counted.T @ W).astype(np.float64)

    def _gram_times(self, W: Array) -> Array:
        if self._fitted is None or self._fitted[0] is not W:
            self._fitted = W, nnls.multiply(self._grams, W)
        return self._fitted[1]

    def _squares(self) -> Array:
        tile = self._tile
        if sp.issparse(tile.values):
            if not self._per_entry and self._objective.feature_weight is None:
                squares = np.empty(self._rows.shape[0])
                _sparse_squares(for_kernel(self._rows), squares)
                return squares
            products = self._rows.astype(np.float64, copy=False).multiply(tile.values)
            return np.asarray(products @ self._feature_weight)
        return self._products(self._rows, tile.values if self._per_entry else self._rows)

    def _products(self, first: Array, second: Array) -> Array:
        products = np.empty(len(first))
        _row_products(first, second, self._feature_weight.astype(first.dtype), products)
        return products

    @staticmethod
    def solve_columns(H: Array, sums: dict[str, Any], l1: Array, l2: Array, free: Array) -> Array:
        """Return the best H for the W that gave the sums. Rows that are not free stay."""
        k, n_columns = H.shape
        left, right = nnls.triangle(k)
        among_free = free[left] & free[right]
        solved = H.copy()
        for place in tiles(n_columns, tile_rows(8 * len(left), 64)):
            grams = sums["grams"] if len(sums["grams"]) == 1 else sums["grams"][place]
            targets = sums["targets"][place] - l1[place]
            if not free.all():
                targets -= nnls.multiply(grams, H[:, place].T * ~free)
            grams = _ridged(grams, l2[place], k)[:, among_free]
            solved[free, place] = nnls.solve(grams, targets[:, free]).T
        return solved

    @staticmethod
    def restate(sums: dict[str, Any], old: Array, H: Array) -> Array:
        """Return how much more each column costs under H than it did, W being the same."""
        slopes = nnls.multiply(sums["grams"], (H + old).T / 2) - sums["targets"]
        return np.asarray(np.vecdot((H - old).T, slopes))

    @staticmethod
    def multiply_columns(H: Array, sums: dict[str, Any], l1: Array, l2: Array) -> Array:
        return _multiplied(H.T, nnls.multiply(sums["grams"], H.T), sums["targets"], l1, l2).T


def _multiplied(factor: Array, below: Array, targets: Array, l1: Any, l2: Any) -> Array:
    if np.any(l1) or np.any(l2):
        below += l1 + l2 * factor
    np.maximum(below, np.finfo(below.dtype).tiny, out=below)
    stepped = factor * targets
    stepped /= below
    return np.asarray(stepped)


def _ridged(grams: Array, l2: Any, size: int) -> Array:
    if not np.any(l2):
        return grams
    identity = nnls.pack(np.eye(size))
    return np.asarray(grams + (l2 if np.ptp(l2) else np.max(l2)) * identity)


def _condition(gram: Array) -> float:
    """Return the condition number for unit components, or infinity beyond float32's range."""
    lengths = np.sqrt(gram.diagonal())
    if not (lengths.min() > 1e-15 and lengths.max() < 1e15):
        return np.inf
    values = np.linalg.eigvalsh(gram / np.outer(lengths, lengths))
    return float(values[-1] / values[0]) if values[0] > 0 else np.inf


@kernel
def _sparse_squares(rows: Csr, squares: Array) -> None:
    for row in range(len(squares)):
        total = 0.0
        for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            total += np.float64(rows.data[entry]) ** 2
        squares[row] = total


@kernel
def _row_products(first: Array, second: Array, weights: Array, products: Array) -> None:
    for row in range(len(first)):
        total = weights.dtype.type(0)
        for column in range(len(weights)):
            total += weights[column] * first[row, column] * second[row, column]
        products[row] = total

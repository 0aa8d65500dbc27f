"""The divergence for the passes of a large fit, where W need only give the right objective.

An exact row of W takes many of Newton's steps in float64. A few multiplicative steps with
momentum, in float32, come as close in the objective as a fit's tolerance can tell, in a tenth of
the time. Every row takes the same number, so its result does not depend on its block.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.gemm import transpose
from mvca_dask._kernels.layouts import Csr, for_kernel, read_only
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

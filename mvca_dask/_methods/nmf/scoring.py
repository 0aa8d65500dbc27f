"""The two halves of an NMF iteration: finding W under a given H, and the next H from sums over W.

The sums of a pass, which are also saved for `partial_fit`, are these, with the rows' weights:

    error           the loss without the penalties
    usage           (k,) Σw²
    data            the total weight, then Σx², or for the divergence Σ1, Σx and Σ x·log(x)
    targets, grams  for the squared error: XᵀW, (d, k), and WᵀW, packed
    above, below    for the divergence: (X / WH)ᵀW, (d, k), and Σw
    unexplained     for the divergence: how many positive entries have a fit of zero

`grams` and `below` have one row, or with entry weights a row for each column of X.
"""

import copy
import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._core.passes import Needs
from mvca_dask._kernels.sparse_products import SparseSums
from mvca_dask._kernels.tiles import SCRATCH_BYTES, with_values
from mvca_dask._methods import nnls
from mvca_dask._methods.nmf import Objective, Tile, multiplicative_step, penalty, stays_sparse
from mvca_dask._methods.nmf.divergence import Divergence, RoughDivergence
from mvca_dask._methods.nmf.squares import SquaredError, solve_columns
from mvca_dask._solvers.method import Totals

#: The numbers of steps to try for a rough pass. More would cost as much as the exact solver.
STEP_COUNTS = 4, 6, 8, 12, 16, 24, 32, 48, 64
#: They are tried on about so many of the sample's entries.
TRIAL_ENTRIES = 2**17
#: Under the divergence an entry of H is at least this share of its row's mean, so that it can grow.
LEAST_ENTRY = 1e-10


def pass_needs(objective: Objective, k: int, n_columns: int, entry_weights: bool) -> Needs:
    """Return the memory that passes and the updates between them take."""
    components = summary = 8 * k * n_columns
    # A task holds H in the kernels' layout, its sums, and a copy of either while it makes them.
    task = SCRATCH_BYTES + 8 * n_columns * (3 * k + 14) + 300 * k * k
    advice = f"The {k}×{n_columns} components are held several times over; try fewer."
    if objective.gaps or entry_weights:
        summary *= 2 if objective.divergence else (k + 3) // 2
        task += 3 * summary
        advice = f"Gaps and entry weights take a {k}×{k} matrix a column; try fewer components."
    return Needs(
        task=task,
        summary=summary,
        row=16 * k + 24,
        driver=4 * components + summary,
        peak=8 * components + 2 * summary,
        accumulates=True,
        advice=advice,
    )


def loss_for(objective: Objective, H: Array, block: Block, rough_steps: int = 0) -> Any:
    if not objective.divergence:
        return SquaredError(objective, H, block, rough=rough_steps > 0)
    return RoughDivergence(objective, H, rough_steps) if rough_steps else Divergence(objective, H)


class Scorer:
    """A function that returns the best W for each block of one matrix. Threads may share it."""

    def __init__(self, objective: Objective, H: Array) -> None:
        self._objective, self._H = objective, H
        #: What is computed from H alone. It is made once, copied for each block, and not pickled.
        self._prepared: SquaredError | Divergence | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Scorer, (self._objective, self._H)

    def __call__(self, block: Block) -> Array:
        if self._prepared is None:
            self._prepared = loss_for(self._objective, self._H, block)
        loss = copy.copy(self._prepared)
        W = np.empty((len(block), len(self._H)), loss.dtype)
        for place, tile in self._objective.tiles(block, len(self._H)):
            loss.load(tile)
            W[place] = loss.solve()
        return W


class FactorSums:
    """Accumulates the sums of one task under one H.

    If `costs` is a list, each block appends its rows' losses to it. With `rough_steps`, products
    are in float32 and, under the divergence, W is the result of only that many steps.
    """

    def __init__(
        self, objective: Objective, H: Array, costs: list[Array] | None = None, rough_steps: int = 0
    ) -> None:
        self._objective, self._H, self._costs, self._rough_steps = objective, H, costs, rough_steps
        self._loss: Any = None
        self._error = self._w_penalty = self._weight = 0.0
        self._n_rows, self._usage = 0, np.zeros(len(H))
        self._data = np.zeros(3 if objective.divergence else 1)
        #: "targets" and "grams", or "above" and "below".
        self._above: Any = None
        self._below: Any = 0.0

    def add(self, block: Block, given: Array | None = None, stepped: Array | None = None) -> None:
        """Add a block under its best W, or under a `given` one.

        If there is `stepped`, fill it with W after a multiplicative step, and sum that for H.
        """
        objective, (k, n_columns) = self._objective, self._H.shape
        if self._loss is None:
            self._loss = loss_for(objective, self._H, block, self._rough_steps)
            if objective.divergence or stays_sparse(block):
                self._above = SparseSums(n_columns, k, self._loss.precision)
            else:
                self._above = np.zeros((k, n_columns)).T
        loss, all_counts = self._loss, block.counts
        costs = np.empty(len(block))
        for place, tile in objective.tiles(block, k, self._rough_steps > 0):
            loss.load(tile)
            W, counts = loss.solve() if given is None else given[place], all_counts[place]
            costs[place] = loss.costs(W)
            self._error += float(counts @ costs[place])
            if objective.divergence:
                self._data += self._sums_of_counts(tile, counts)
            else:
                self._data += counts @ loss.squares
            if any(objective.w_penalty):
                self._w_penalty += counts @ penalty(objective.w_penalty, W)
            self._usage += counts.astype(W.dtype) @ np.square(W)
            if stepped is not None:
                stepped[place] = W = loss.multiply(W)
            counted = W if block.weights is None else W * counts[:, None]
            rows, below = loss.terms(W, counted)
            self._below += below
            if sp.issparse(rows):
                self._above.add(rows, counted)
            else:
                self._above += (counted.astype(rows.dtype, copy=False).T @ rows).T
        self._weight += float(all_counts.sum())
        self._n_rows += len(block)
        if self._costs is not None:
            self._costs.append(costs)

    def summary(self) -> Totals:
        objective, H, loss, above = self._objective, self._H, self._loss, self._above
        self._loss = self._above = None
        if isinstance(above, SparseSums):
            above = np.ascontiguousarray(above.total)  # A view would keep its padding alive.
        if objective.divergence:
            sums = {"above": above, "below": self._below, "unexplained": loss.n_unexplained}
        else:
            sums = {"targets": above, "grams": self._below}
        data = np.append(self._weight, self._data)
        sums |= {"usage": self._usage, "error": self._error, "data": data}
        penalties = self._w_penalty
        if any(objective.h_penalty):
            counted = H[:, objective.column_weights(H.shape[1]) > 0]
            penalties += self._weight * penalty(objective.h_penalty, counted).sum()
        floor = loss.floor * self._weight / self._n_rows
        return Totals(float(self._error + penalties), sums, floor=floor, weight=self._weight)

    def _sums_of_counts(self, tile: Tile, counts: Array) -> list[float]:
        """Return Σ1, Σx and Σ x·log(x) over the tile's entries, under all the weights."""
        dtype, sparse = self._loss.precision, sp.issparse(tile.values)
        values = (tile.values.data if sparse else tile.values).astype(dtype, copy=False)
        terms = values * np.log(np.maximum(values, np.finfo(dtype).tiny))
        terms = with_values(tile.values, terms) if sparse else terms
        if tile.weighted is not tile.values:
            terms = terms * tile.entries
        weights = self._objective.column_weights(self._H.shape[1]).astype(dtype)
        ones = tile.weights_times(weights[:, None])[:, 0]
        return [(counts * sums).sum() for sums in (ones, tile.weighted @ weights, terms @ weights)]


def next_components(
    objective: Objective, H: Array, totals: Totals, free: Array, *, multiplicative: bool = False
) -> Array:
    """Return H with its `free` rows updated for the totals' W: exactly, or by Lee and Seung."""
    if not free.any():
        return H
    # The sums leave out each column's weight, so its penalties are divided by that instead.
    sums, weights = totals.sums, objective.column_weights(H.shape[1])
    scales = totals.weight / np.where(weights > 0, weights, np.inf)[:, None]
    l1, l2 = (strength * scales for strength in objective.h_penalty)
    if objective.divergence:
        stepped = multiplicative_step(H.T, sums["above"], sums["below"], l1, l2).T
        if not multiplicative:
            least = LEAST_ENTRY * stepped.mean(axis=1, keepdims=True) * sums["above"].any(axis=1)
            stepped = np.maximum(stepped, least)
    elif multiplicative:
        below = nnls.multiply(sums["grams"], H.T)
        stepped = multiplicative_step(H.T, sums["targets"], below, l1, l2).T
    else:
        return solve_columns(H, sums["grams"], sums["targets"], l1, l2, free)
    return np.where(free[:, None], stepped, H)


def relative_error(objective: Objective, totals: Totals) -> float | None:
    """Return √(loss / that of predicting zero), or under the divergence the mean entry."""
    weight, *sums = totals.sums["data"]
    if not math.isclose(weight, totals.weight, rel_tol=1e-6):
        return None  # Rows were added to a model that was saved without these sums.
    if objective.divergence:
        n_entries, total, terms = sums
        baseline = terms - total * math.log(total / n_entries) if total else 0.0
        rounding = 1e-12 * (abs(terms) + total)
    else:
        baseline, rounding = sums[0] / 2, 0.0
    return math.sqrt(totals.sums["error"] / baseline) if baseline > rounding else 0.0


def rough_steps(objective: Objective, H: Array, sample: Block, slack: float) -> int:
    """Return the fewest rough steps that give a sample's objective to within the share `slack`.

    If none do, return 0, for exact passes. For the squared error, 1 just means float32.
    """
    some = sample.take(np.arange(0, len(sample), math.ceil(sample.rows.size / TRIAL_ENTRIES) or 1))

    def error(n_steps: int) -> float:
        sums = FactorSums(objective, H, rough_steps=n_steps)
        sums.add(some)
        return sums.summary().objective

    exact, tried = error(0), STEP_COUNTS if objective.divergence else (1,)
    return next((n for n in tried if abs(error(n) - exact) < slack * exact), 0)

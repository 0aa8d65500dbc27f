"""Going over blocks under one H. What is made from H is made once, not for each block."""

import copy
import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.tiles import with_values
from mvca_dask._methods.nmf.divergence import Divergence, RoughDivergence
from mvca_dask._methods.nmf.objective import Objective, Observed, penalty
from mvca_dask._methods.nmf.squares import Squares
from mvca_dask._solvers.old_method import Totals

# Beyond the last of these, rough steps would cost about as much as the exact solver.
STEP_COUNTS = 4, 6, 8, 12, 16, 24, 32, 48, 64
TRIAL_ENTRIES = 2**17


def exact_loss(objective: Objective, H: Array, block: Block) -> Squares | Divergence:
    return Divergence(objective, H) if objective.divergence else Squares(objective, H, block)


class Scorer:
    """Gives the best W for each block of a matrix. Threads may share it."""

    def __init__(self, objective: Objective, H: Array) -> None:
        self._objective, self._H = objective, H
        self._unused: Squares | Divergence | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Scorer, (self._objective, self._H)

    def __call__(self, block: Block) -> Array:
        if self._unused is None:
            self._unused = exact_loss(self._objective, self._H, block)
        loss = copy.copy(self._unused)
        W = np.empty((len(block), len(self._H)), loss.dtype)
        for place, tile in self._objective.observe(block, len(self._H)):
            loss.load(tile)
            W[place] = loss.solve()
        return W


class Sweep:
    """The running totals of some blocks of a matrix.

    With `rough_steps`, W is only as good as the objective needs: its products are in float32 and,
    under the divergence, it is the result of so many steps.
    """

    def __init__(self, objective: Objective, H: Array, rough_steps: int = 0) -> None:
        self._objective, self._H, self._rough_steps = objective, H, rough_steps
        self._loss: Any = None
        self._error = self._w_penalty = self._weight = 0.0
        self._n_rows, self._usage = 0, np.zeros(len(H))
        #: Σx², or for the divergence Σ1, Σx and Σx·log(x), over the weighted entries.
        self._data = np.zeros(3 if objective.divergence else 1)

    def add(
        self,
        block: Block,
        costs: Array | None = None,
        given: Array | None = None,
        stepped: Array | None = None,
    ) -> None:
        """Add a block under its best W, or a given one.

        With `stepped`, fill that with W after a multiplicative step, and make H's sums from it.
        """
        if self._loss is None:
            self._loss = self._loss_for(block)
            self._loss.start_sums()
        objective, loss, all_counts = self._objective, self._loss, block.counts
        for place, tile in objective.observe(block, len(self._H), self._rough_steps > 0):
            loss.load(tile)
            W = loss.solve() if given is None else given[place]
            row_costs = loss.costs(W)
            if costs is not None:
                costs[place] = row_costs
            counts = all_counts[place]
            self._error += counts @ row_costs
            self._data += (
                self._count_sums(tile, counts) if objective.divergence else counts @ loss.squares
            )
            if any(objective.w_penalty):
                self._w_penalty += counts @ penalty(objective.w_penalty, W)
            self._usage += counts.astype(W.dtype) @ np.square(W)
            if stepped is not None:
                stepped[place] = W = loss.multiply(W)
            loss.add(W, None if block.weights is None else counts)
        self._weight += all_counts.sum()
        self._n_rows += len(block)

    def totals(self) -> Totals:
        """Return the totals. Nothing more can be added."""
        objective, H, penalties = self._objective, self._H, self._w_penalty
        sums = {**self._loss.sums(), "usage": self._usage, "error": self._error}
        sums["data"] = np.append(self._weight, self._data)
        floor, self._loss = self._loss.floor * self._weight / self._n_rows, None
        if any(objective.h_penalty):
            counted = H if objective.feature_weight is None else H[:, objective.feature_weight > 0]
            penalties += self._weight * penalty(objective.h_penalty, counted).sum()
        for name in sums.keys() & {"targets", "above"}:
            if not sums[name].flags.forc:
                sums[name] = sums[name].copy()  # A view would keep its padding alive.
        return Totals(float(self._error + penalties), sums, floor=floor)

    def _count_sums(self, tile: Observed, counts: Array) -> list[float]:
        dtype, sparse = np.float32 if self._rough_steps else np.float64, sp.issparse(tile.values)
        values = (tile.values.data if sparse else tile.values).astype(dtype, copy=False)
        terms = values * np.log(np.maximum(values, np.finfo(dtype).tiny))
        terms = with_values(tile.values, terms) if sparse else terms
        if tile.weighted is not tile.values:
            terms = terms * tile.entries
        weights = self._objective.weighted(np.ones(self._H.shape[1])).astype(dtype)
        by_row = tile.over_columns(weights[:, None])[:, 0], tile.weighted @ weights, terms @ weights
        return [(counts * sums).sum() for sums in by_row]

    def _loss_for(self, block: Block) -> Squares | Divergence | RoughDivergence:
        if not self._rough_steps:
            return exact_loss(self._objective, self._H, block)
        if self._objective.divergence:
            return RoughDivergence(self._objective, self._H, self._rough_steps)
        return Squares(self._objective, self._H, block, rough=True)


def relative_error(objective: Objective, totals: Totals) -> float | None:
    """Return the root of the loss as a share of a blank model's.

    That model is zero, or for the divergence, under which zero is infinitely far, the mean entry.
    """
    weight, *sums = totals.sums["data"]
    if not math.isclose(weight, totals.weight, rel_tol=1e-6):
        return None  # Rows were added to a model that was saved without these sums.
    if objective.divergence:
        n_entries, total, terms = sums
        blank = terms - total * math.log(total / n_entries) if total else 0.0
        # Of a constant matrix, only rounding is left.
        blank *= blank > 1e-12 * (abs(terms) + total)
    else:
        blank = sums[0] / 2
    return math.sqrt(totals.sums["error"] / blank) if blank > 0 else 0.0


def rough_steps(objective: Objective, H: Array, sample: Block, slack: float) -> int:
    """Return the fewest steps that bring some of the rows within `slack` of their exact objective.

    If none do, return 0, for exact passes. The squared error takes one step or none.
    """
    some = sample.take(np.arange(0, len(sample), -(-sample.rows.size // TRIAL_ENTRIES) or 1))

    def error(n_steps: int) -> float:
        sweep = Sweep(objective, H, n_steps)
        sweep.add(some)
        return sweep.totals().objective

    exact, tried = error(0), STEP_COUNTS if objective.divergence else (1,)
    return next((n for n in tried if abs(error(n) - exact) < slack * exact), 0)

"""What NMF's two solvers share: the start for H, and the columns of weight zero at the end."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State
from mvca_dask._core.passes import Solver
from mvca_dask._kernels.sparse_products import SparseFactors, SparseSums
from mvca_dask._kernels.tiles import dense, squared_lengths, unit_rows, with_values
from mvca_dask._methods.linear import randomized_svd
from mvca_dask._methods.nmf import ENTRY_WEIGHT, GIVEN_W, Objective
from mvca_dask._methods.nmf.scoring import FactorSums, next_components
from mvca_dask._solvers.method import Method, Totals

#: Under the divergence, the most passes that are spent on the columns of weight zero.
MOST_REFITS = 100


@dataclass(frozen=True)
class FactorMethod(Method):
    """The options of a factorisation. Its model holds "H"."""

    objective: Objective
    n_components: int
    init: str | None = None
    #: The leading rows of H as the user gave them, and the indices of those that must not change.
    prior: Array | None = None
    fixed: tuple[int, ...] = ()
    #: Whether `max_passes` is set, so that no pass may be made beyond those of the iterations.
    limited: bool = False

    @property
    def free(self) -> Array:
        """(k,) whether each component may change."""
        return ~np.isin(np.arange(self.n_components), self.fixed)

    @property
    def seeding(self) -> str:
        """How the components that are not given start: "nndsvd", "nndsvda", "random" or "rows"."""
        if self.init is None or self.init == "custom":
            return "rows" if self.objective.sum_to_one else "nndsvda"
        return self.init

    def initial_components(self, sample: Block, rng: np.random.Generator, attempt: int) -> Array:
        """Return the prior followed by new components. Attempts after the first are random."""
        rows, counts, init = filled_and_scaled(sample, self.objective), sample.counts, self.seeding
        roots = np.sqrt(self.objective.column_weights(rows.shape[1]))
        prior = np.empty((0, rows.shape[1])) if self.prior is None else self.prior
        k = self.n_components - len(prior)
        if init == "rows" or len(prior):
            H = _purest_rows(rows, counts, k, prior * roots, rng, greedy=attempt == 0)
        elif init == "random" or attempt:
            H = _random(rows, k, rng)
        else:
            H = _nndsvd(rows, counts, k, rng)
        H = np.where(H.any(axis=1, keepdims=True), H, _random(rows, k, rng))
        if self.objective.sum_to_one and init != "rows" and not len(prior):
            H = unit_rows(H) * np.sqrt(np.average(squared_lengths(rows), weights=counts))
        if init != "nndsvd":
            # A multiplicative step cannot move an entry away from zero.
            H = np.maximum(H, H.mean(axis=1, keepdims=True) * (0.1 if init == "nndsvda" else 1e-3))
        return np.vstack([prior, H / np.where(roots > 0, roots, 1)])

    def components_for_w(self, sample: Block, free: Array | None = None) -> Array:
        """Return the least-squares H for the user's W. By default, the prior's rows are held."""
        H = np.zeros((self.n_components, sample.rows.shape[1]))
        n_given = 0 if self.prior is None else len(self.prior)
        if self.prior is not None:
            H[:n_given] = self.prior
        squares = replace(self.objective, divergence=False, precision=np.dtype(np.float64))
        sums = FactorSums(squares, H)
        sums.add(sample, given=dense(sample.sides[GIVEN_W]))
        free = np.arange(len(H)) >= n_given if free is None else free
        return next_components(squares, H, sums.summary(), free)

    def final_components(self, model: State, totals: Totals) -> Solver[Array]:
        """Return H with its columns of weight zero, which W does not depend on, fitted to W."""
        objective, H = self.objective, model["H"].copy()
        unweighted = np.ix_(self.free, objective.column_weights(H.shape[1]) == 0)
        if not H[unweighted].size:
            return H
        if self.limited or not objective.divergence:
            H[unweighted] = next_components(objective, H, totals, self.free)[unweighted]
            return H
        H[unweighted] = np.maximum(H[unweighted], 1e-3 * H.mean())
        for _ in range(MOST_REFITS):
            totals = yield from self.evaluate(model | {"H": H}, "columns of weight zero")
            before = H[unweighted]
            H[unweighted] = next_components(objective, H, totals, self.free)[unweighted]
            if np.abs(H[unweighted] - before).max() <= 1e-6 * before.max():
                break
        return H


def filled_and_scaled(sample: Block, objective: Objective) -> Rows:
    """Return rows whose unweighted squared error resembles the objective.

    Columns are scaled by the roots of their weights. Gaps get the column's mean, or 0 if sparse.
    """
    rows, weights = sample.rows, sample.sides.get(ENTRY_WEIGHT)
    if sp.issparse(rows):
        rows = with_values(rows, np.nan_to_num(rows.data))
        rows = rows if weights is None else sp.csr_array(rows.multiply(weights > 0))
    elif objective.per_entry(sample):
        seen = ~np.isnan(rows) if weights is None else ~np.isnan(rows) & (dense(weights) > 0)
        means = np.where(seen, rows, 0).sum(axis=0) / np.maximum(seen.sum(axis=0), 1)
        rows = np.where(seen, rows, means)
    if objective.feature_weight is None:
        return rows
    roots = np.sqrt(objective.feature_weight)
    return with_values(rows, rows.data * roots[rows.indices]) if sp.issparse(rows) else rows * roots


def _random(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    scale = np.sqrt(abs(rows.mean(dtype=np.float64)) / k)
    return np.asarray(scale * np.abs(rng.standard_normal((k, rows.shape[1]))))


def _nndsvd(rows: Rows, counts: Array, k: int, rng: np.random.Generator) -> Array:
    """Keep the larger of each singular pair's positive and negative parts (Boutsidis 2008)."""
    n_columns = rows.shape[1]

    # SciPy's sparse products take several times as long as ours on wide rows.
    def times(vectors: Array) -> Array:
        if sp.issparse(rows):
            return SparseFactors(vectors, rows.dtype).times(rows)
        return np.asarray(rows @ vectors.astype(rows.dtype))

    def transpose_times(scores: Array) -> Array:
        if not sp.issparse(rows):
            return np.asarray(rows.T @ scores)
        sums = SparseSums(n_columns, scores.shape[1], rows.dtype)
        sums.add(rows, scores)
        return sums.total

    start = rng.standard_normal((n_columns, min(k + 10, n_columns)))
    scores, axes = randomized_svd(times, transpose_times, counts, times(start), n_iter=5)
    H = np.zeros((k, n_columns))
    for index, (u, v) in enumerate(zip(scores.T[:k] * np.sqrt(counts), axes.T[:k], strict=True)):
        parts = [(np.maximum(sign * u, 0), np.maximum(sign * v, 0)) for sign in (1, -1)]
        sizes = [np.linalg.norm(left) * np.linalg.norm(right) for left, right in parts]
        right = parts[int(np.argmax(sizes))][1]
        H[index] = np.sqrt(max(sizes)) * right / (np.linalg.norm(right) or 1)
    return H


def _purest_rows(
    rows: Rows, counts: Array, k: int, known: Array, rng: np.random.Generator, *, greedy: bool
) -> Array:
    """Successive projection: k times, take the row farthest from the span of those before.

    The span starts with the `known` rows. Unless greedy, draw by distance to the fourth power.
    """
    distances = squared_lengths(rows) * (counts > 0)
    rounding = 1e-10 * distances.max()
    basis = np.zeros((len(known) + k, rows.shape[1]))
    H = np.zeros((k, rows.shape[1]))
    for step in range(len(basis)):
        if step < len(known):
            row = known[step]
        elif distances.max() <= rounding:
            break
        else:
            odds = counts * (np.maximum(distances, 0) / distances.max()) ** 2
            place = distances.argmax() if greedy else rng.choice(len(odds), p=odds / odds.sum())
            row = dense(rows[[place]])[0]
            H[step - len(known)] = np.maximum(row, 0)
        direction = row - (basis @ row) @ basis
        basis[step] = direction / (np.linalg.norm(direction) or 1)
        distances -= np.square(rows @ basis[step].astype(rows.dtype), dtype=np.float64)
    return H

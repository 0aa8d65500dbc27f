"""What NMF minimises, and a tile of rows as that objective sees it.

Starting values for H, from a sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.sparse_products import SparseFactors, SparseSums
from mvca_dask._kernels.tiles import dense, runs, squared_lengths, tile_rows, tiles, with_values

ENTRY_WEIGHT = "entry_weight"
GIVEN_W = "W"
TILE_ENTRIES = 2**16


@dataclass(frozen=True)
class Objective:
    """Σ sᵢfⱼeᵢⱼ·loss(Xᵢⱼ, (WH)ᵢⱼ) and penalties, with weights for rows, columns and entries."""

    #: Kullback and Leibler's divergence, not half the squared error.
    divergence: bool
    #: (d,) or None for ones.
    feature_weight: Array | None
    #: The L1 and L2 penalties on a row of W, and on H for each unit of the rows' weight.
    w_penalty: tuple[float, float]
    h_penalty: tuple[float, float]
    #: Whether NaN marks an entry to leave out.
    gaps: bool
    sum_to_one: bool
    precision: np.dtype[Any]

    @property
    def penalised(self) -> bool:
        return any(self.w_penalty + self.h_penalty)

    def weighted(self, H: Array) -> Array:
        return H if self.feature_weight is None else H * self.feature_weight

    def column_penalties(self, weight: float, n_columns: int) -> tuple[Array, Array]:
        """Return H's penalties for each column, (d, 1), once its loss is divided by its weight."""
        factors = np.full(n_columns, float(weight))
        if self.feature_weight is not None:
            factors /= np.where(self.feature_weight > 0, self.feature_weight, np.inf)
        return self.h_penalty[0] * factors[:, None], self.h_penalty[1] * factors[:, None]

    def per_entry(self, block: Block) -> bool:
        return self.gaps or ENTRY_WEIGHT in block.sides

    def stays_sparse(self, block: Block) -> bool:
        """Dense entry weights make the tiles of sparse rows dense."""
        return bool(
            sp.issparse(block.rows) and sp.issparse(block.sides.get(ENTRY_WEIGHT, block.rows))
        )

    def observe(
        self, block: Block, k: int, rough: bool = False
    ) -> Iterator[tuple[slice, "Observed"]]:
        entry_weight = block.sides.get(ENTRY_WEIGHT)
        n_columns = block.rows.shape[1]
        row_values = 4 * k + k * k * self.per_entry(block)
        if self.stays_sparse(block):
            # A row counts as so many entries, for its temporaries.
            ends = block.rows.indptr + np.arange(len(block) + 1) * (row_values // 24 + 1)
            plain = rough or not (self.divergence or self.per_entry(block))
            places = runs(ends, TILE_ENTRIES * (4 if plain else 1))
        else:
            size = tile_rows(block.rows.dtype.itemsize * n_columns + 2 * row_values, min(k, 64))
            if not (self.divergence or self.per_entry(block)):
                # Fewer calls from Python matter more here than the cache. The temporaries fit in
                # what reading the block took.
                size = max(size, min(3 * size, -(-len(block) // 2)))
            places = tiles(len(block), size)
        for place in places:
            weights = None if entry_weight is None else view_rows(entry_weight, place)
            yield place, Observed.of(view_rows(block.rows, place), weights, self.gaps)


def penalty(strengths: tuple[float, float], rows: Array) -> Array:
    return np.asarray(strengths[0] * rows.sum(axis=1) + strengths[1] / 2 * np.vecdot(rows, rows))


@dataclass(frozen=True)
class Observed:
    """Rows with zeros for their gaps, and their entries' weights E."""

    values: Rows
    #: E times the values.
    weighted: Rows
    #: E is `base` plus `entries`. Sparse rows with gaps have a base of 1, and −1 at each gap.
    entries: Rows | None = None
    base: float = 1.0

    @classmethod
    def of(cls, rows: Rows, weights: Rows | None, gaps: bool) -> "Observed":
        if weights is None and not gaps:
            return cls(rows, rows)
        if sp.issparse(rows) and (weights is None or sp.issparse(weights)):
            missing = np.isnan(rows.data)
            values = with_values(rows, np.where(missing, 0.0, rows.data.astype(np.float64)))
            holes = with_values(rows, -missing.astype(np.float64))
            if weights is None:
                return cls(values, values, holes)
            weights = weights + weights.multiply(holes)
            return cls(values, sp.csr_array(weights.multiply(values)), weights, 0.0)
        rows = dense(rows)
        missing = np.isnan(rows)
        values = np.where(missing, 0.0, rows)
        weights = np.where(missing, 0.0, 1.0 if weights is None else dense(weights))
        return cls(values, weights * values, weights, 0.0)

    def over_columns(self, per_column: Array) -> Array:
        """Return E @ per_column, or one row of it where all the rows are alike."""
        return _product(self.entries, self.base, per_column)

    def over_rows(self, per_row: Array) -> Array:
        """Return Eᵀ @ per_row, or one row of it where all the columns are alike."""
        return _product(None if self.entries is None else self.entries.T, self.base, per_row)


def _product(entries: Rows | None, base: float, right: Array) -> Array:
    if not base:
        return np.asarray(entries @ right)
    total = right.sum(axis=0, keepdims=True)
    # The factors are non-negative, so whatever falls below zero is rounding.
    return np.asarray(total if entries is None else np.maximum(entries @ right + total, 0))


def filled_and_scaled(sample: Block, objective: Objective) -> Rows:
    """Return rows whose plain squared error resembles the objective. Gaps get column means."""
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


def random(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    scale = np.sqrt(abs(rows.mean(dtype=np.float64)) / k)
    return np.asarray(scale * np.abs(rng.standard_normal((k, rows.shape[1]))))


def nndsvd(rows: Rows, counts: Array, k: int, rng: np.random.Generator) -> Array:
    """Boutsidis and Gallopoulos's start: the heavier signed half of each singular pair."""
    right = rng.standard_normal((rows.shape[1], min(k + 10, rows.shape[1])))
    for _ in range(5):
        scores = _times(rows, right) * counts[:, None].astype(rows.dtype)
        right = _orthonormal(_transpose_times(rows, scores / (np.abs(scores).max() or 1)))
    scores = _times(rows, right) * np.sqrt(counts)[:, None]
    turn = np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :k]
    H = np.zeros((k, rows.shape[1]))
    for index, (u, v) in enumerate(zip((scores @ turn).T, (right @ turn).T, strict=True)):
        halves = [(np.maximum(sign * u, 0), np.maximum(sign * v, 0)) for sign in (1, -1)]
        sizes = [np.linalg.norm(left) * np.linalg.norm(half) for left, half in halves]
        half = halves[int(np.argmax(sizes))][1]
        H[index] = np.sqrt(max(sizes)) * half / (np.linalg.norm(half) or 1)
    return H


def _orthonormal(columns: Array) -> Array:
    """Return a basis of the columns: by way of their Gram matrix, ten times as fast, if it can."""
    values, vectors = np.linalg.eigh(columns.T @ columns)
    if values[0] > 1e-11 * values[-1]:
        return np.asarray(columns @ (vectors / np.sqrt(values)))
    return np.linalg.qr(columns)[0]


def _times(rows: Rows, columns: Array) -> Array:
    """Return rows @ columns, in the rows' type. SciPy takes several times as long on wide rows."""
    if not sp.issparse(rows):
        return np.asarray(rows @ columns.astype(rows.dtype))
    return SparseFactors(columns, rows.dtype).times(rows)


def _transpose_times(rows: Rows, scores: Array) -> Array:
    """Return rowsᵀ @ scores, in float64."""
    if not sp.issparse(rows):
        return np.asarray(rows.T @ scores, float)
    sums = SparseSums(rows.shape[1], scores.shape[1], rows.dtype)
    sums.add(rows, scores)
    return sums.total


def pure_rows(
    rows: Rows, counts: Array, k: int, known: Array, rng: np.random.Generator, *, greedy: bool
) -> Array:
    """Successive projection: take the row farthest from the span of those before, and repeat.

    Unless greedy, draw each row with a chance that grows with that distance.
    """
    distances = squared_lengths(rows) * (counts > 0)
    noise = 1e-10 * distances.max()
    basis = np.zeros((len(known) + k, rows.shape[1]))
    H = np.zeros((k, rows.shape[1]))
    for step in range(len(basis)):
        if step < len(known):
            row = known[step]
        elif distances.max() <= noise:
            break
        else:
            chances = counts * (np.maximum(distances, 0) / distances.max()) ** 2
            place = (
                distances.argmax() if greedy else rng.choice(len(counts), p=chances / chances.sum())
            )
            row = dense(rows[[place]])[0]
            H[step - len(known)] = np.maximum(row, 0)
        direction = row - (basis @ row) @ basis
        basis[step] = direction / (np.linalg.norm(direction) or 1)
        distances -= np.square(rows @ basis[step].astype(rows.dtype), dtype=np.float64)
    return H

"""What NMF minimises, and a tile of rows as that objective sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.tiles import dense, runs, tile_rows, tiles, with_values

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

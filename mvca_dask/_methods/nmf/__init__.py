"""Non-negative matrix factorisation, X ≈ WH: its defaults, and the objective that it minimises.

X is (n, d), the scores W are (n, k) and the components H are (k, d).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.tiles import dense, runs, tile_rows, tiles, with_values
from mvca_dask._solvers.method import Tolerances

#: The default `tol` of solver="auto", and of solver="mu".
TOLERANCES = Tolerances(whole=1e-6, sample=1e-5, passes=1e-4)
MU_TOLERANCES = Tolerances(whole=1e-5, sample=1e-4, passes=1e-4)
#: The rows of the sample on which a fit converges first. Short sparse rows may get more.
SAMPLE_SIZE = 2**14
#: How many of the rows fitted worst the first pass collects, to check the sample's model.
N_WORST = 256
#: A large dense sample is first fitted on a subsample of at least this many rows.
SUBSAMPLE_SIZE = 2048
#: A sparse sample gets the solver of sparse_sample.py if it has this many entries (with fewer, the
#: fit takes less time than compiling that solver) and a row of W fits the CPU's registers.
MANY_ENTRIES, MOST_SIMD_COMPONENTS = 2**17, 128
#: From this many entries on, passes may find W approximately, in float32. Their objective is then
#: off by at most the share `MOST_SLACK`.
LARGE_FIT, MOST_SLACK = 2**23, 1e-4
#: A large matrix with `PASS_RATIO` times its sample's rows is also fitted on a larger sample, with
#: `ENTRIES_PER_PARAMETER` entries for each entry of H. Its passes then stop at `LARGE_TOL`. On 3
#: million rows of word counts and 2 million image patches, they ended within 0.2% of the error that
#: many more passes would reach.
PASS_RATIO, ENTRIES_PER_PARAMETER, LARGE_TOL = 16, 10, 1e-3
#: The `tol` on that larger sample. The divergence overfits it sooner, and costs more an iteration.
SQUARES_SPILLED_TOL, DIVERGENCE_SPILLED_TOL = 3e-5, 2.5e-4
#: Under the divergence, a sample's components are smoothed before they meet other rows: each gets
#: `PSEUDOCOUNT` counts in every column, but at most `MOST_SMOOTHING` of its total in all.
PSEUDOCOUNT, MOST_SMOOTHING = 0.1, 0.02
#: The stored entries in a tile of sparse rows.
TILE_ENTRIES = 2**16

#: The keys in `Block.sides` of the entries' weights, and of a starting W.
ENTRY_WEIGHT, GIVEN_W = "entry_weight", "W"


@dataclass(frozen=True)
class Objective:
    """Σ sᵢ·fⱼ·eᵢⱼ·loss(Xᵢⱼ, (WH)ᵢⱼ) plus penalties, with weights for rows, columns and entries."""

    #: Whether the loss is the Kullback–Leibler divergence. If not, it is half the squared error.
    divergence: bool
    #: The narrowest type in which products with X may be taken.
    precision: np.dtype[Any]
    #: (d,) the columns' weights f, or None if all are 1.
    feature_weight: Array | None = None
    #: The L1 and L2 penalties on each row of W, and on H for each unit of the rows' total weight.
    w_penalty: tuple[float, float] = (0.0, 0.0)
    h_penalty: tuple[float, float] = (0.0, 0.0)
    #: Whether NaN in X marks an entry to leave out, and whether X may have negative values.
    gaps: bool = False
    negatives: bool = False
    #: Whether each row of W must sum to 1.
    sum_to_one: bool = False

    @property
    def penalised(self) -> bool:
        return any(self.w_penalty + self.h_penalty)

    def column_weights(self, n_columns: int) -> Array:
        return np.ones(n_columns) if self.feature_weight is None else self.feature_weight

    def weighted(self, H: Array) -> Array:
        return H if self.feature_weight is None else H * self.feature_weight

    def per_entry(self, block: Block) -> bool:
        """Whether entries have weights of their own. A gap is an entry of weight zero."""
        return self.gaps or ENTRY_WEIGHT in block.sides

    def tiles(self, block: Block, k: int, rough: bool = False) -> Iterator[tuple[slice, "Tile"]]:
        """Cut a block into tiles whose temporaries fit the CPU's cache."""
        per_entry, entry_weight = self.per_entry(block), block.sides.get(ENTRY_WEIGHT)
        temporaries = 4 * k + k * k if per_entry else 4 * k  # values for each row
        # The plain squared error does so little with a tile that the calls from Python would
        # dominate, so its tiles are larger.
        plain = not (self.divergence or per_entry)
        if stays_sparse(block):
            ends = block.rows.indptr + np.arange(len(block) + 1) * (temporaries // 24 + 1)
            places = runs(ends, 4 * TILE_ENTRIES if plain or rough else TILE_ENTRIES)
        else:
            row_bytes = block.rows.dtype.itemsize * block.rows.shape[1]
            size = tile_rows(row_bytes + 2 * temporaries, min(k, 64))
            if plain:
                size = max(size, min(3 * size, (len(block) + 1) // 2))
            places = tiles(len(block), size)
        for place in places:
            weights = None if entry_weight is None else view_rows(entry_weight, place)
            yield place, Tile.of(view_rows(block.rows, place), weights, self.gaps)


@dataclass(frozen=True)
class Tile:
    """A few rows of X, with their entries' weights E."""

    #: X with zeros for its gaps, and that times E.
    values: Rows
    weighted: Rows
    #: E = base + entries. So sparse rows with gaps stay sparse: the base is 1, and a gap is −1.
    entries: Rows | None = None
    base: float = 1.0

    @classmethod
    def of(cls, rows: Rows, weights: Rows | None, gaps: bool) -> "Tile":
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

    def weights_times(self, factor: Array, *, transposed: bool = False) -> Array:
        """Return E @ factor or Eᵀ @ factor. If E is all ones, return only one of its equal rows."""
        if self.entries is None:
            return np.asarray(factor.sum(axis=0, keepdims=True))
        product = (self.entries.T if transposed else self.entries) @ factor
        # The factor is non-negative, so whatever falls below zero is rounding.
        return np.asarray(np.maximum(product + factor.sum(axis=0), 0) if self.base else product)


def stays_sparse(block: Block) -> bool:
    """Whether a block's tiles are sparse. Dense entry weights make them dense."""
    return bool(sp.issparse(block.rows) and sp.issparse(block.sides.get(ENTRY_WEIGHT, block.rows)))


def penalty(strengths: tuple[float, float], rows: Array) -> Array:
    """Return l1·Σx + ½·l2·Σx² for each row."""
    l1, l2 = strengths
    return np.asarray(l1 * rows.sum(axis=1) + l2 / 2 * np.vecdot(rows, rows))


def multiplicative_step(factor: Array, above: Array, below: Array, l1: Any, l2: Any) -> Array:
    """Return Lee and Seung's update of a factor, given the loss's gradient as below − above."""
    if np.any(l1) or np.any(l2):
        below = below + (l1 + l2 * factor)
    stepped = factor * above
    stepped /= np.maximum(below, np.finfo(below.dtype).tiny)
    return np.asarray(stepped)

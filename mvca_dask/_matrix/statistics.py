"""Statistics of each row of a matrix, and which rows and columns have gaps."""

import copy
import warnings
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.tiles import with_values

# The most distinct values that a pass counts on its way to a median.
_MOST_BINS = 2**15
_KEEP_GAPS = "PCA and NMF can fit around gaps, with missing='ignore'."


def stored_values(rows: Rows) -> Array:
    """Return dense rows as they are, or the entries of CSR rows."""
    return np.asarray(rows.data if sp.issparse(rows) else rows)


def row_sums(rows: Rows, terms: Array) -> Array:
    """Sum within each row some `terms`, which are shaped like `stored_values(rows)`."""
    if not sp.issparse(rows):
        return np.asarray(np.einsum("ij->i", terms, dtype=float))  # Faster than sum on short rows.
    # A shallow copy and cached ones matter, because this is called for every tile.
    rows = copy.copy(rows)
    rows.data = terms
    return np.asarray(rows @ _ones(rows.shape[1]))


_ones = lru_cache(maxsize=1)(np.ones)


def row_stats(dataset: Dataset) -> dict[str, Array]:
    """Return each row's count of nonzero values, sum and norms. NaN counts as 0."""
    needs = Needs(row=int(16 * dataset.entries_per_row) + 64)
    parts = reduce_rows(any_values(dataset), Reduction(_of_rows, phase="row statistics"), needs)
    nonzero, total, l1, squares = np.concatenate(parts, axis=1)
    return {"nonzero": nonzero.astype(np.int64), "sum": total, "l1": l1, "l2": np.sqrt(squares)}


def _of_rows(block: Block) -> list[Array]:
    rows = block.rows
    values = stored_values(rows).astype(np.float64)
    values[np.isnan(values)] = 0
    nonzero, total = row_sums(rows, values != 0), row_sums(rows, values)
    l1 = row_sums(rows, np.abs(values, out=values))
    return [np.stack([nonzero, total, l1, row_sums(rows, np.square(values, out=values))])]


def median_norm(dataset: Dataset, norm: str) -> float:
    """Return the exact median of the rows' nonzero norms, or 1 if there are none.

    Positive floats sort as their bits do. A pass counts the norms by their leading bits, and the
    next looks only inside the median's bin. Counts have few distinct totals, and take one pass.
    """
    needs = Needs(task=2**22, summary=16 * _MOST_BINS, row=int(16 * dataset.entries_per_row) + 128)

    @cache
    def histogram(low: int, high: int) -> _Histogram:
        reduction = Reduction(partial(_Histogram.of, norm, low, high), phase="row statistics")
        found: _Histogram = reduce_rows(any_values(dataset), reduction, needs)
        return found

    def bits_at(rank: int, found: _Histogram) -> int:
        """Return the bits of the norm that has this rank among those that `found` counts."""
        index = np.cumsum(found.counts).searchsorted(rank, "right")
        low, below = int(found.bins[index]) << found.shift, int(found.counts[:index].sum())
        if not found.shift:
            return low
        return bits_at(rank - below, histogram(max(low, 1), low + 2**found.shift - 1))

    positive = histogram(1, 2**63 - 1)
    if not (total := int(positive.counts.sum())):
        return 1.0
    middle = [bits_at(rank, positive) for rank in ((total - 1) // 2, total // 2)]
    return float(np.array(middle, np.int64).view(np.float64).mean())


@dataclass(frozen=True)
class _Histogram:
    """How many norms have each pattern of bits, once the last `shift` bits are dropped."""

    bins: Array
    counts: Array
    shift: int

    @classmethod
    def of(cls, norm: str, low: int, high: int, block: Block) -> "_Histogram":
        *_, l1, squares = _of_rows(block)[0]
        bits = (l1 if norm == "l1" else np.sqrt(squares)).view(np.int64)
        return cls.binned(*np.unique(bits[(low <= bits) & (bits <= high)], return_counts=True), 0)

    @classmethod
    def binned(cls, bins: Array, counts: Array, shift: int) -> "_Histogram":
        """Join sorted bins until there are few enough."""
        while np.count_nonzero(first := np.diff(bins, prepend=-1)) > _MOST_BINS:
            bins, shift = bins >> 4, shift + 4
        starts = np.flatnonzero(first)
        return cls(bins[starts], np.add.reduceat(counts, starts), shift)

    def __add__(self, other: "_Histogram") -> "_Histogram":
        shift = max(self.shift, other.shift)
        bins = np.concatenate([one.bins >> (shift - one.shift) for one in (self, other)])
        order = bins.argsort(kind="stable")
        return self.binned(bins[order], np.append(self.counts, other.counts)[order], shift)


def complete(dataset: Dataset, dropna: str, *, keep_columns: bool) -> tuple[Array, Array]:
    """Return flags for the rows and for the columns that `dropna` keeps, from one pass."""
    n_rows, n_columns = dataset.shape
    needs = Needs(summary=8 * n_columns, row=int(dataset.entries_per_row) + 16)
    reduction = Reduction(_count_gaps, _add_gaps, phase="finding missing values")
    by_block, in_columns = reduce_rows(any_values(dataset), reduction, needs)
    in_rows = np.concatenate(by_block)
    rows, columns = in_rows < n_columns, (in_columns < n_rows) | keep_columns
    if not rows.any():
        raise InputError(f"Every value is missing, so dropna={dropna!r} leaves none.")
    # An empty row puts a gap in every column, and the reverse. Such gaps are forgiven, unless
    # dropping the other side would do, as it would if some of that side has no gap.
    other, in_other = ("columns", in_columns) if dropna == "rows" else ("rows", in_rows)
    other_would_do = not (keep_columns or in_other.all())
    if dropna == "rows":
        rows &= in_rows == (0 if other_would_do else np.count_nonzero(~columns))
    elif dropna == "columns":
        columns &= in_columns == (0 if other_would_do else np.count_nonzero(~rows))
    if not (rows.any() and columns.any()):
        advice = f"Try dropna={other!r}, or a mask. {_KEEP_GAPS}" if other_would_do else _KEEP_GAPS
        raise InputError(f"The gaps are so many that dropna={dropna!r} leaves none. {advice}")
    # Only known values count as lost: dropping the land from a map of the sea loses none.
    if 2 * int(rows.sum()) * int(columns.sum()) < n_rows * n_columns - in_columns.sum():
        keep = rows if dropna == "rows" else columns
        warnings.warn(
            f"dropna={dropna!r} keeps only {keep.sum():,} of {len(keep):,} {dropna}, and so drops "
            f"most of the values that are known. {_KEEP_GAPS}",
            FitWarning,
            stacklevel=4,
        )
    return rows, columns


def _count_gaps(block: Block) -> tuple[list[Array], Array]:
    """Count the NaNs in each row, as a list that other blocks extend, and in each column."""
    gaps = with_stored(block.rows, np.isnan(stored_values(block.rows)))
    return [gaps.sum(axis=1).astype(np.min_scalar_type(gaps.shape[1]))], gaps.sum(axis=0)


def _add_gaps(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[list[Array], Array]:
    return first[0] + second[0], first[1] + second[1]


def with_stored(rows: Rows, values: Array) -> Rows:
    return with_values(rows, values) if sp.issparse(rows) else values


def any_values(dataset: Dataset) -> Dataset:
    """Allow NaN, and do not sort the entries of sparse rows."""
    return replace(dataset, rules={MAIN: Rule(missing=True)}, ordered=False)

"""Statistics of each column or row of a matrix, each from one pass, and the choices they serve."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows

# As in scanpy's highly_variable_genes.
_MEAN_BINS = 20
_KEEP_GAPS = "PCA and NMF can fit around gaps, with missing='ignore'."


@dataclass(frozen=True)
class ColumnStats:
    """Of the values that are not NaN."""

    count: Array
    nonzero: Array
    mean: Array
    #: Σ(x − mean)²
    scatter: Array
    min: Array
    max: Array

    @classmethod
    def of(cls, rows: Rows, values: Array | None = None) -> "ColumnStats":
        from mvca_dask._kernels.columns import tally  # Opening a matrix need not wait for numba.

        first, count, sums, squares, nonzero, least, most, missing = tally(rows, values)
        gaps = sums / np.maximum(count, 1)
        stored = cls(
            count, nonzero, first + gaps, np.maximum(squares - sums * gaps, 0), least, most
        )
        n_zeros, none = rows.shape[0] - count - missing, np.zeros(len(count))
        bound = np.where(n_zeros > 0, 0, np.inf)
        return stored + cls(n_zeros, none, none, none, bound, 0 - bound)

    def __add__(self, other: "ColumnStats") -> "ColumnStats":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return ColumnStats(
            count,
            self.nonzero + other.nonzero,
            self.mean + gap * share,
            self.scatter + other.scatter + gap**2 * share * self.count,
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
        )

    def __getitem__(self, columns: Array) -> "ColumnStats":
        return ColumnStats(*(getattr(self, field.name)[columns] for field in fields(self)))

    @property
    def var(self) -> Array:
        return np.asarray(self.scatter / np.where(self.count > 1, self.count - 1, np.nan))

    def table(self) -> dict[str, Array]:
        counts = {"count": self.count.astype(np.int64), "nonzero": self.nonzero.astype(np.int64)}
        values = {"mean": self.mean, "var": self.var, "min": self.min, "max": self.max}
        return counts | {name: np.where(self.count > 0, v, np.nan) for name, v in values.items()}


def stored_values(rows: Rows) -> Array:
    """Return dense rows as they are, or the entries of CSR rows."""
    return np.asarray(rows.data if sp.issparse(rows) else rows)


def row_sums(rows: Rows, terms: Array) -> Array:
    """Sum within each row some `terms`, which are shaped like `stored_values(rows)`."""
    if not sp.issparse(rows):
        return np.asarray(np.einsum("ij->i", terms, dtype=float))  # Faster than sum on short rows.
    sums, filled = np.zeros(rows.shape[0]), np.flatnonzero(np.diff(rows.indptr))
    sums[filled] = np.add.reduceat(terms, rows.indptr[filled], dtype=float)
    return sums


def column_stats(dataset: Dataset, *, unlogged: bool = False) -> list[ColumnStats]:
    """Return the statistics of the values x and, if `unlogged`, those of exp(x) − 1 as well."""
    summary = 96 * dataset.shape[1]
    needs = Needs(task=4 * summary, summary=summary, row=int(8 * dataset.entries_per_row))
    reduction = Reduction(partial(_of_columns, unlogged), _add_each, phase="column statistics")
    stats: list[ColumnStats] = reduce_rows(_any_values(dataset), reduction, needs)
    return stats


def _of_columns(unlogged: bool, block: Block) -> list[ColumnStats]:
    stats = [ColumnStats.of(block.rows)]
    if unlogged:
        with np.errstate(all="ignore"):
            stats.append(ColumnStats.of(block.rows, np.expm1(stored_values(block.rows))))
    return stats


def _add_each(first: list[ColumnStats], second: list[ColumnStats]) -> list[ColumnStats]:
    with np.errstate(all="ignore"):
        return [one + other for one, other in zip(first, second, strict=True)]


def row_stats(dataset: Dataset) -> dict[str, Array]:
    """Return each row's count of nonzero values, sum and norms. NaN counts as 0."""
    needs = Needs(row=int(16 * dataset.entries_per_row) + 64)
    parts = reduce_rows(_any_values(dataset), Reduction(_of_rows, phase="row statistics"), needs)
    nonzero, total, l1, squares = np.concatenate(parts, axis=1)
    return {"nonzero": nonzero.astype(np.int64), "sum": total, "l1": l1, "l2": np.sqrt(squares)}


def _of_rows(block: Block) -> list[Array]:
    rows = block.rows
    values = stored_values(rows).astype(np.float64)
    values[np.isnan(values)] = 0
    nonzero, total = row_sums(rows, values != 0), row_sums(rows, values)
    l1 = row_sums(rows, np.abs(values, out=values))
    return [np.stack([nonzero, total, l1, row_sums(rows, np.square(values, out=values))])]


def most_variable(unlogged: ColumnStats, n_top: int) -> Array:
    """Return the columns that Seurat's method finds most variable.

    Columns are binned by their mean. A column's score is its log(variance / mean), as a z-score
    within its bin.
    """
    import pandas as pd

    mean = np.where(unlogged.mean == 0, 1e-12, unlogged.mean)
    if not np.isfinite(unlogged.scatter).all() or (mean < 0).any():
        raise InputError("highly_variable takes logged counts. Call log1p before it.")
    dispersion = pd.Series(np.log(np.where(unlogged.var > 0, unlogged.var, np.nan) / mean))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), _MEAN_BINS, labels=False))
    centre, spread = bins.transform("mean"), bins.transform("std")
    # A column that is alone in its bin scores 1.
    scores = ((dispersion - centre) / spread).where(spread.notna(), dispersion / centre).to_numpy()
    if not len(ranked := np.sort(scores[~np.isnan(scores)])):
        raise InputError("No column varies, so none is highly variable.")
    return np.flatnonzero(scores >= ranked[-min(n_top, len(ranked))])


def complete(dataset: Dataset, side: str) -> Array:
    """Return a flag for each of the "rows" or "columns": True if it has no missing value."""
    n_rows, n_columns = dataset.shape
    needs = Needs(summary=8 * n_columns, row=1 if dataset.source.sparse else n_columns)
    find = _gaps_by_row if side == "rows" else _gaps_by_column
    found = reduce_rows(_any_values(dataset), Reduction(find, phase="finding missing values"), needs)
    if side == "rows":
        keep = ~np.concatenate([np.unpackbits(bits, count=n).view(bool) for bits, n, _ in found])
        n_gaps = sum(count for _, _, count in found)
    else:
        keep, n_gaps = found == 0, found.sum()
    if not keep.any():
        other = "columns" if side == "rows" else "rows"
        raise InputError(
            f"All {len(keep)} {side} have a missing value, so dropna={side!r} leaves none. "
            f"Try dropna={other!r}, or a mask. {_KEEP_GAPS}"
        )
    # Only known values count as lost: dropping the land from a map of the sea loses none.
    if 2 * keep.mean() * n_rows * n_columns < n_rows * n_columns - n_gaps:
        warnings.warn(
            f"dropna={side!r} keeps only {keep.sum():,} of {len(keep):,} {side}, and so drops most "
            f"of the values that are known. {_KEEP_GAPS}",
            FitWarning,
            stacklevel=4,
        )
    return keep


def _gaps_by_column(block: Block) -> Array:
    rows = block.rows
    if sp.issparse(rows):
        return np.bincount(rows.indices[np.isnan(rows.data)], minlength=rows.shape[1])
    return np.asarray(np.isnan(rows).sum(axis=0))


def _gaps_by_row(block: Block) -> list[tuple[Array, int, int]]:
    """Return a bit for each row, set if it has a NaN; the number of rows; and that of NaNs."""
    rows = block.rows
    gaps = np.isnan(stored_values(rows))
    missing = np.isnan(rows.sum(axis=1)) if sp.issparse(rows) else gaps.any(axis=1)
    return [(np.packbits(missing), len(block), int(gaps.sum()))]


def _any_values(dataset: Dataset) -> Dataset:
    """Allow NaN, and do not sort the entries of sparse rows."""
    return replace(dataset, rules={MAIN: Rule(missing=True)}, ordered=False)

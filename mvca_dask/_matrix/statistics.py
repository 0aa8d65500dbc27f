"""Facts about each column or row of a matrix, from one pass, and the genes that they single out."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.tiles import with_values

N_BINS = 20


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


def column_stats(selection: Dataset, *, unlogged: bool = False) -> list[ColumnStats]:
    """Return the statistics of the values and, if asked, those of exp(x) − 1 from the same read."""
    summary = 96 * selection.shape[1]
    needs = Needs(task=4 * summary, summary=summary, row=int(8 * selection.entries_per_row))
    reduction = Reduction(partial(_of_columns, unlogged), _add_each, phase="column statistics")
    stats: list[ColumnStats] = reduce_rows(_any_values(selection), reduction, needs)
    return stats


def row_stats(selection: Dataset) -> dict[str, Array]:
    needs = Needs(row=int(16 * selection.entries_per_row) + 64)
    parts = reduce_rows(_any_values(selection), Reduction(_of_rows, phase="row statistics"), needs)
    nonzero, total, l1, squares = np.concatenate(parts, axis=1)
    return {"nonzero": nonzero.astype(np.int64), "sum": total, "l1": l1, "l2": np.sqrt(squares)}


def most_variable(unlogged: ColumnStats, n_top: int) -> Array:
    """Seurat's choice: the log dispersions that stand out most among columns of a like mean."""
    import pandas as pd

    mean = np.where(unlogged.mean == 0, 1e-12, unlogged.mean)
    if not np.isfinite(unlogged.scatter).all() or (mean < 0).any():
        raise InputError("highly_variable takes logged counts. Call log1p before it.")
    dispersion = pd.Series(np.log(np.where(unlogged.var > 0, unlogged.var, np.nan) / mean))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), N_BINS, labels=False))
    centre, spread = bins.transform("mean"), bins.transform("std")
    # A column that is alone in its bin scores 1.
    scores = ((dispersion - centre) / spread).where(spread.notna(), dispersion / centre).to_numpy()
    if not len(ranked := np.sort(scores[~np.isnan(scores)])):
        raise InputError("No column varies, so none is highly variable.")
    return np.flatnonzero(scores >= ranked[-min(n_top, len(ranked))])


def _any_values(selection: Dataset) -> Dataset:
    return replace(selection, rules={MAIN: Rule(missing=True)}, ordered=False)


def _of_columns(unlogged: bool, block: Block) -> list[ColumnStats]:
    rows = block.rows
    stats = [ColumnStats.of(rows)]
    if unlogged:
        with np.errstate(all="ignore"):
            stats.append(ColumnStats.of(rows, np.expm1(rows.data if sp.issparse(rows) else rows)))
    return stats


def _add_each(first: list[Any], second: list[Any]) -> list[Any]:
    with np.errstate(all="ignore"):
        return [one + other for one, other in zip(first, second, strict=True)]


def _of_rows(block: Block) -> list[Array]:
    rows, sparse = block.rows, sp.issparse(block.rows)
    values = (rows.data if sparse else rows).astype(np.float64)
    values[np.isnan(values)] = 0
    ones = np.ones(rows.shape[1])

    def sums(terms: Array) -> Array:
        return np.asarray((with_values(rows, terms) if sparse else terms) @ ones)

    found = [sums(values != 0), sums(values), sums(np.abs(values, out=values))]
    return [np.stack([*found, sums(np.square(values, out=values))])]

"""Statistics of each column in one pass: within groups of rows, or against the rows' scores.

Both are the product YᵀX, for a tall Y that is one-hot or is the scores. Sparse rows stay sparse.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, resolution_of, rounding_of
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.columns import ColumnSums, Moments, column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES, dense, tiles
from mvca_dask._matrix.groups import Groups, group_numbers
from mvca_dask._matrix.matching import listed
from mvca_dask._matrix.statistics import any_values, stored_values, with_stored

#: "count", "nonzero", "mean", "var", "min" and "max", each with a row for each group.
Table = dict[str, Array]

# The groups' summaries are made and merged about so many values at a time, in the CPU's cache.
_VALUES_AT_ONCE = 2**14
# scanpy adds this to both means of a fold change.
_PSEUDOCOUNT = 1e-9
# Scores are taken to depend on each other if their correlation matrix has an eigenvalue below this.
# Shares that sum to 1 in single precision give about 1e-14.
_DEPENDENT = 1e-10


def column_stats(
    dataset: Dataset, groups: Groups | None = None, unlogged: Sequence[bool] = (False,)
) -> list[Table]:
    """Return a table for each flag in `unlogged`: of the values x, or if set of exp(x) − 1."""
    shape, n_tables = (len(groups) if groups else 1, dataset.shape[1]), len(unlogged)
    summary = 48 * n_tables * shape[0] * shape[1]
    # A task holds 72 bytes of sums beside each 48 of its summary. Each chunk of a dask array may
    # have a task of its own, and then a summary waits at each level of the tree that merges them,
    # and one more if tasks end out of order.
    source = dataset.source
    n_waiting = (2 * source.shape[0] // source.grid[0] - 1).bit_length() if source.computed else 0
    needs = Needs(
        task=SCRATCH_BYTES // 4 + int((2.5 + n_waiting) * summary) + 128 * shape[1],
        summary=summary,
        row=int(8 * dataset.entries_per_row) + 48,
        peak=3 * summary,
        accumulates=True,
        advice=f"Six figures are held for each of {shape[0]:,} groups and {shape[1]:,} columns.",
    )
    summing = partial(_GroupSums, *shape, unlogged)
    reduction = Reduction(
        accumulator=summing, merge=_merged, absorb=_absorbed, phase="column statistics"
    )
    parts = reduce_rows(any_values(groups.beside(dataset) if groups else dataset), reduction, needs)
    return [_table(parts[start::n_tables], shape) for start in range(n_tables)]


class _GroupSums:
    """Its summary lists moments with their ranges, for a few groups of each table in turn."""

    def __init__(self, n_groups: int, n_columns: int, unlogged: Sequence[bool]) -> None:
        self._unlogged = unlogged
        self._sums = [ColumnSums(n_columns, n_groups, ranges=True) for _ in unlogged]
        self._places = list(tiles(n_groups, _VALUES_AT_ONCE // n_columns + 1))

    def add(self, block: Block) -> None:
        rows, counts, groups = block.rows, block.counts, group_numbers(block)
        for sums, unlogged in zip(self._sums, self._unlogged, strict=True):
            with np.errstate(all="ignore"):
                values = with_stored(rows, np.expm1(stored_values(rows))) if unlogged else rows
            sums.add(values, counts, groups)

    def summary(self) -> list[tuple[Moments, Array]]:
        with np.errstate(all="ignore"):
            return [(s.moments(at), s.ranges(at)) for at in self._places for s in self._sums]


def _merged(first: list[Any], second: list[Any]) -> list[tuple[Moments, Array]]:
    return _absorbed(first.copy(), second)


def _absorbed(first: list[Any], second: list[Any]) -> list[tuple[Moments, Array]]:
    """Merge in place, a part at a time. The budget has no room for a third summary."""
    with np.errstate(all="ignore"):
        for place, ((moments, a), (others, b)) in enumerate(zip(first, second, strict=True)):
            ranges = np.stack([a[0] + b[0], np.fmin(a[1], b[1]), np.fmax(a[2], b[2])])
            first[place] = moments + others, ranges
    return first


def _table(parts: list[tuple[Moments, Array]], shape: tuple[int, int]) -> Table:
    table: Table = {name: np.empty(shape, np.int64) for name in ("count", "nonzero")}
    table |= {name: np.empty(shape) for name in ("mean", "var", "min", "max")}
    start = 0
    for moments, (nonzero, least, greatest) in parts:
        count, own = moments.known, slice(start, start := start + len(nonzero))
        # 0 for a column that has a zero, stored or not. Otherwise NaN, which fmin and fmax skip.
        zero = np.where(nonzero < count, 0, np.nan)
        values = moments.mean, _variance(moments), np.fmin(least, zero), np.fmax(greatest, zero)
        figures = count, nonzero, *(np.where(count > 0, value, np.nan) for value in values)
        for column, figure in zip(table.values(), figures, strict=True):
            column.reshape(-1)[own] = figure
    return table


def _variance(moments: Moments) -> Array:
    """Return the variance with the divisor n − 1."""
    return np.asarray(moments.scatter / np.where(moments.known > 1, moments.known - 1, np.nan))


def filled_groups(table: Table, groups: Groups) -> Array:
    """Return the numbers of the labelled groups that have any values in the matrix."""
    if not len(filled := np.flatnonzero(table["count"][: len(groups.labels)].any(axis=1))):
        raise InputError("No row with a known value has a label in `by`, so there is no group.")
    return filled


def as_frame(table: Table, groups: Groups, features: Any) -> Any:
    import pandas as pd

    filled = filled_groups(table, groups)
    index = pd.MultiIndex.from_product(
        [groups.labels[filled], features], names=["group", "feature"]
    )
    columns = {name: table.pop(name)[filled].ravel() for name in list(table)}
    return pd.DataFrame(columns, index, copy=False)


def markers(table: Table, groups: Groups, features: Any, n: int, log_base: float) -> Any:
    """Return each group's n columns of the highest Welch's t, against all the other rows."""
    import pandas as pd

    each = []
    for count, mean, variance in zip(table["count"], table["mean"], table["var"], strict=True):
        scatter, size = np.nan_to_num(variance) * (count - 1), float(count.max())
        each.append(Moments(size, size, count.astype(float), np.nan_to_num(mean), scatter))
    # Adding up the groups before and after one is exact, where taking it from the whole is not.
    after, before = list(accumulate(reversed(each)))[::-1], replace(each[0], weight=0.0)
    found, single = [], []
    for number, label in enumerate(groups.labels):
        own, rest, before = each[number], before + after[number + 1], before + each[number]
        if min(own.weight, rest.weight) < 2:
            single += [label] if own.weight else []
            continue
        with np.errstate(all="ignore"):
            error = np.sqrt(_variance(own) / own.known + _variance(rest) / rest.known)
            scores = (own.mean - rest.mean) / error
            scores[np.isnan(scores)] = 0
            top = np.argsort(-scores, kind="stable")[:n]
            change = _log2_count(own.mean[top], log_base) - _log2_count(rest.mean[top], log_base)
        columns = {"feature": features[top], "score": scores[top], "log_fold_change": change}
        found.append(pd.DataFrame({"group": [label] * len(top), **columns}))
    if not found:
        raise InputError("markers needs a group of at least two rows, and two rows outside it.")
    if single:
        note = f"The groups {listed(single)} have no markers: one row alone has no variance."
        warnings.warn(note, FitWarning, stacklevel=3)
    return pd.concat(found, ignore_index=True)


def _log2_count(logs: Array, base: float) -> Array:
    """Return log₂ of the count x whose log(1 + x) this is, even where x would overflow."""
    natural = logs * np.log(base)
    direct = np.log2(np.expm1(natural) + _PSEUDOCOUNT)
    return np.asarray(np.where(natural > 100, natural / np.log(2), direct))


@dataclass(frozen=True)
class CrossMoments:
    """The moments of k scores and of the columns, and their scatter Σ(y − ȳ)(x − x̄)ᵀ, (k, d)."""

    scores: Moments
    columns: Moments
    cross: Array
    #: The machine epsilons of the scores and of the columns, as they were stored.
    resolutions: tuple[float, float]

    @classmethod
    def over(cls, dataset: Dataset, scores: Dataset) -> "CrossMoments":
        k, n_columns = scores.shape[1], dataset.shape[1]
        summary = 8 * (k + 3) * (n_columns + k)
        row = int(8 * dataset.entries_per_row) + 24 * k + 48
        needs = Needs(task=4 * summary + 128 * n_columns, summary=summary, row=row)
        rules = {"scores": Rule(missing_advice="Leave out such rows of both.")}
        dataset = replace(dataset, aligned={"scores": scores}, rules=rules, ordered=False)
        resolutions = resolution_of(scores.source.dtype), resolution_of(dataset.source.dtype)
        reduction = Reduction(partial(cls.of, resolutions), phase="regressing")
        found: CrossMoments = reduce_rows(dataset, reduction, needs)
        return found

    @classmethod
    def of(cls, resolutions: tuple[float, float], block: Block) -> "CrossMoments":
        rows, scores, columns = block.rows, dense(block.sides["scores"]), column_moments(block)
        own = column_moments(Block(scores))
        centred = scores - own.mean
        if sp.issparse(rows):  # Centring the rows would make them dense, so centre the product.
            cross = centred.T @ rows - np.outer(centred.sum(axis=0), columns.mean)
        else:
            cross = centred.T @ (rows - columns.mean)
        return cls(replace(own, scatter=centred.T @ centred), columns, cross, resolutions)

    def __add__(self, other: "CrossMoments") -> "CrossMoments":
        a, b = self.scores.weight, other.scores.weight
        pull = (self.scores.mean - other.scores.mean) * (a * b / (a + b))
        cross = np.outer(pull, self.columns.mean - other.columns.mean) + self.cross + other.cross
        scores, columns = self.scores + other.scores, self.columns + other.columns
        return CrossMoments(scores, columns, cross, self.resolutions)

    def correlations(self) -> Array:
        """Return (k, d), with NaN for a score or a column that is constant."""
        products = np.outer(*map(_deviations, (self.scores, self.columns), self.resolutions))
        return np.asarray(np.clip(self.cross / (self.scores.weight * products), -1, 1))

    def coefficients(self) -> Array:
        """Return the (k, d) least-squares coefficients of a fit that has an intercept."""
        scales = np.nan_to_num(1 / _deviations(self.scores, self.resolutions[0]))[:, None]
        correlations = scales * self.scores.scatter * scales.T / self.scores.weight
        values, vectors = np.linalg.eigh(correlations)
        free, fixed = scales * vectors[:, values < _DEPENDENT], values >= _DEPENDENT
        basis = scales * vectors[:, fixed]
        coefficients = (basis / values[fixed]) @ (basis.T @ self.cross) / self.scores.weight
        # If some sum of the scores is a constant, as that of shares is, it can stand in for the
        # intercept. Take the solution whose intercept is the column's mean.
        constants = self.scores.mean @ free
        if (size := constants @ constants) > 1e-6:
            coefficients -= np.outer(free @ constants, self.scores.mean @ coefficients) / size
        return np.asarray(coefficients)


def _deviations(moments: Moments, resolution: float) -> Array:
    """Return each standard deviation, or NaN if it is only rounding."""
    deviations = np.sqrt(moments.variance)
    return np.where(deviations > rounding_of(moments.mean, resolution), deviations, np.nan)

"""Choosing the most variable columns of counts, by the rules of scanpy's two flavours.

With groups, each group makes its own choice, and the columns that most of them chose are kept.
"""

from dataclasses import replace
from functools import partial
from operator import iadd

import numpy as np

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.columns import residual_tiles
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.grouped import Table, filled_groups
from mvca_dask._matrix.groups import Groups, group_numbers

FLAVORS = ("seurat", "pearson_residuals")
#: scanpy's defaults: the negative binomial's dispersion, and the bins of Seurat's method.
THETA, _MEAN_BINS = 100.0, 20


def by_dispersion(unlogged: Table, groups: Groups | None, n_top: int) -> Array:
    """Return the columns that Seurat's method finds most variable, given the table of counts."""
    import pandas as pd

    means, variances = unlogged["mean"], unlogged["var"]
    known = unlogged["count"] > 1
    if not np.isfinite(variances[known]).all() or (means < 0).any():
        raise InputError("highly_variable takes logged counts. Call log1p before it.")
    if groups is None:
        scores = _dispersion_scores(means[0], variances[0])
        if np.isnan(scores).all():
            raise InputError("No column varies, so none is highly variable.")
        return np.flatnonzero(_among_highest(scores, n_top))
    filled = filled_groups(unlogged, groups)
    scores, votes = np.zeros((len(filled), means.shape[1])), np.zeros(means.shape[1])
    for own, group in zip(scores, filled, strict=True):
        # A column that a group lacks scores 0 there, and is not among its choices.
        if (present := unlogged["nonzero"][group] > 0).any():
            own[present] = _dispersion_scores(means[group, present], variances[group, present])
            votes[present] += _among_highest(own[present], n_top)
    mean_scores = pd.DataFrame(scores).mean().to_numpy()
    return np.sort(np.lexsort((-mean_scores, -votes))[:n_top])


def _dispersion_scores(mean: Array, variance: Array) -> Array:
    """Return log(variance / mean), as a z-score among the columns of about the same mean."""
    import pandas as pd

    mean = np.where(mean == 0, 1e-12, mean)
    dispersion = pd.Series(np.log(np.where(variance > 0, variance, np.nan) / mean))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), _MEAN_BINS, labels=False))
    centre, spread = bins.transform("mean"), bins.transform("std")
    # A column that is alone in its bin scores 1.
    return np.asarray(((dispersion - centre) / spread).where(spread.notna(), dispersion / centre))


def _among_highest(scores: Array, n_top: int) -> Array:
    """Flag the `n_top` highest scores, and any that tie with the last of them."""
    return np.asarray(scores >= np.sort(scores[~np.isnan(scores)])[-n_top:].min(initial=np.inf))


def count_shares(table: Table) -> Array:
    """Return each column's share of each group's counts."""
    if (table["min"] < 0).any():
        raise InputError("Pearson residuals are of counts, but some are negative or missing.")
    means = np.nan_to_num(table["mean"])
    totals = means.sum(axis=-1, keepdims=True)
    return np.asarray(means / np.where(totals > 0, totals, 1))


def by_residuals(dataset: Dataset, table: Table, groups: Groups | None, n_top: int) -> Array:
    """Return the columns whose Pearson residuals vary most, in one pass."""
    import pandas as pd

    filled = np.arange(1) if groups is None else filled_groups(table, groups)
    shares, sizes = count_shares(table), table["count"][filled].max(axis=1, keepdims=True)
    # scanpy clips the residuals of every group at the root of the first group's size.
    summing = partial(_residual_sums, shares, np.sqrt(sizes.flat[0]))
    row, summary = int(12 * dataset.entries_per_row) + 48, 2 * shares.nbytes
    needs = Needs(
        task=SCRATCH_BYTES + 2 * summary + 256 * shares.shape[1], summary=summary, row=row
    )
    dataset = replace(groups.beside(dataset) if groups else dataset, ordered=False)
    sums = reduce_rows(dataset, Reduction(summing, absorb=iadd, phase="residuals"), needs)
    means, squares = sums[:, filled] / sizes
    ranks = np.argsort(np.argsort(means**2 - squares, kind="stable"))
    chosen = pd.DataFrame(np.where(ranks < n_top, ranks, np.nan))
    return np.sort(np.lexsort((chosen.median(), -chosen.count()))[:n_top])


def _residual_sums(shares: Array, limit: float, block: Block) -> Array:
    """Return the sums of the residuals and of their squares, (2, groups, d)."""
    sums, groups = np.zeros((2, *shares.shape)), group_numbers(block)
    for group in [0] if groups is None else np.unique(groups):
        rows = block.rows if groups is None else block.rows[groups == group]
        for _, tile in residual_tiles(rows, shares[group], THETA, limit):
            sums[0, group] += tile.sum(axis=0)
            sums[1, group] += np.einsum("ij,ij->j", tile, tile)
    return sums

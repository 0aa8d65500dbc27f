"""Leaving out the rows, or the columns, that have a missing value."""

import warnings

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.reduction import Needs, Reduction
from mvca_dask._engine.checks import Rule
from mvca_dask._engine.dataset import MAIN, Dataset
from mvca_dask._engine.session import reduce_rows
from mvca_dask._matrix.matrix import Matrix, recipe_of, revised, samples_of, selection_of

KEEP_GAPS = "PCA and NMF can fit around gaps, with missing='ignore'."


def without_missing(matrix: Matrix, side: str) -> Matrix:
    if selection_of(matrix).source.dtype.kind != "f":
        return matrix
    n_rows, n_columns = matrix.shape
    dataset = Dataset(selection_of(matrix), rules={MAIN: Rule(missing=True)})
    needs = Needs(summary=8 * n_columns, row=1 if selection_of(matrix).source.sparse else n_columns)
    phase = "finding missing values"
    if side == "columns":
        gaps = reduce_rows(dataset, Reduction(_gaps_by_column, phase=phase), needs)
        keep, n_gaps = gaps == 0, gaps.sum()
    else:
        packed = reduce_rows(dataset, Reduction(_rows_with_nan, phase=phase), needs)
        keep = ~np.concatenate([np.unpackbits(bits, count=n).view(bool) for bits, n, _ in packed])
        n_gaps = sum(count for _, _, count in packed)
    if not keep.any():
        other = "columns" if side == "rows" else "rows"
        raise InputError(
            f"All {n_rows if side == 'rows' else n_columns} {side} have a missing value, so "
            f"dropna={side!r} leaves none. Try dropna={other!r}, or a mask. {KEEP_GAPS}"
        )
    # Land in a map of the sea is no loss, however much of it there is.
    if 2 * keep.mean() * n_rows * n_columns < n_rows * n_columns - n_gaps:
        warnings.warn(
            f"dropna={side!r} keeps only {keep.sum():,} of {len(keep):,} {side}, and so drops most "
            f"of the values that are known. {KEEP_GAPS}",
            FitWarning,
            stacklevel=3,
        )
    if side == "rows":
        return revised(matrix, samples_of(matrix).narrowed(keep))
    return revised(matrix, raw=recipe_of(matrix).raw.narrowed(keep))


def _gaps_by_column(block: Block) -> Array:
    rows = block.rows
    if sp.issparse(rows):
        return np.bincount(rows.indices[np.isnan(rows.data)], minlength=rows.shape[1])
    return np.asarray(np.isnan(rows).sum(axis=0))


def _rows_with_nan(block: Block) -> list[tuple[Array, int, int]]:
    """Return a bit for each row, the count of them, and that of the gaps."""
    rows = block.rows
    gaps = np.isnan(rows.data if sp.issparse(rows) else rows)
    missing = np.isnan(rows.sum(axis=1)) if sp.issparse(rows) else gaps.any(axis=1)
    return [(np.packbits(missing), len(block), int(gaps.sum()))]

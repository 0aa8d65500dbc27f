"""The W that multiplicative updates reached, and whether it belongs to the rows being saved."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from dask.base import tokenize

from mvca_dask._core.block import Array, Block
from mvca_dask._core.source import Selection
from mvca_dask._engine.checks import Rule
from mvca_dask._engine.dataset import MAIN, Dataset
from mvca_dask._engine.mapping import per_row
from mvca_dask._estimators.base import PerRow
from mvca_dask._kernels.tiles import with_values
from mvca_dask._matrix.matrix import Matrix, selection_of
from mvca_dask._methods.nmf.objective import ENTRY_WEIGHT


@dataclass(frozen=True)
class Iterated:
    W: PerRow
    #: What identifies X, and its entry weights if it had any.
    rows: Any
    entry_weight: Any

    @classmethod
    def of(cls, W: PerRow, matrix: Matrix, dataset: Dataset) -> "Iterated":
        weights = dataset.aligned.get(ENTRY_WEIGHT)
        return cls(W, _identity(selection_of(matrix)), weights and _identity(weights))

    def belongs_to(self, matrix: Matrix, dataset: Dataset) -> bool:
        """Whether these are the fitted rows, perhaps opened again, with no other weights."""
        given = Iterated.of(self.W, matrix, dataset)
        same_weights = given.entry_weight is None or _same(given.entry_weight, self.entry_weight)
        return same_weights and _same(given.rows, self.rows)


def _identity(selection: Selection) -> Any:
    """Return a number for each row that is in memory, where it can be changed, or else a token."""
    if not selection.in_memory:
        source = selection.source
        data = getattr(source, "array", source)
        return tokenize(selection.address or data, source.shape, selection.keep)
    direction = 1 + np.random.default_rng(0).random(selection.shape[1], selection.dtype)
    dataset = Dataset(selection, rules={MAIN: Rule(missing=True)})
    return per_row(dataset, partial(_sketch, direction), None, selection.dtype)


def _sketch(direction: Array, block: Block) -> Array:
    rows = block.rows
    sums = rows @ direction
    if np.isnan(sums).any():
        filled = np.nan_to_num(rows.data if sp.issparse(rows) else rows)
        sums = (with_values(rows, filled) if sp.issparse(rows) else filled) @ direction
    return np.asarray(sums)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        close = 100 * np.finfo(first.dtype).eps
        return first.shape == second.shape and np.allclose(first, second, close, 0)
    return type(first) is type(second) and bool(first == second)

"""What a picture needs of many rows, found in passes: their extent, labels and density."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.base import is_dask_collection

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.tiles import dense
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask.plot._canvas import Key

LABELS = "labels"
MOST_LABELS = 10_000
Pairs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Survey:
    """Of the rows that have no missing value."""

    #: (columns,) the least and the greatest value.
    low: Array
    high: Array
    #: How many rows have each label.
    counts: Counter[int]

    def __add__(self, other: "Survey") -> "Survey":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Survey(low, high, _few(self.counts + other.counts))


@dataclass(frozen=True)
class Cloud:
    """Some columns of scores, with a label for each row."""

    dataset: Dataset
    #: The text that each label stands for, if the labels are not numbers.
    names: list[str] | None = None

    @classmethod
    def of(cls, matrix: Matrix, columns: Sequence[int], labels: Any) -> "Cloud":
        """`columns` are in ascending order."""
        selection = matrix._dataset
        kept = np.arange(matrix.shape[1]) if selection.columns is None else selection.columns
        if selection.prepare is None:
            selection = replace(selection, columns=kept[list(columns)])
        else:
            # A row is normalised by all its columns.
            narrow = partial(_narrow, selection.prepare, columns)
            selection = replace(selection, prepare=narrow, n_prepared=len(columns))
        sides, names = {}, None
        if labels is not None:
            numbers, names = _numbered(labels)
            sides[LABELS] = open_aligned(numbers, matrix, LABELS, n_columns=1)
        rules = dict.fromkeys((MAIN, LABELS), Rule(missing=True))
        return cls(replace(selection, aligned=sides, rules=rules), names)

    def points(self) -> tuple[Array, Array, Key]:
        """Return every row, its entry in the key, and the key."""
        parts = self._pass(_listed, Needs(), "reading the scores")
        rows, labels = (np.concatenate(part) for part in zip(*parts, strict=True))
        key = self._key(_count(labels))
        return rows, key.entries(labels), key

    def survey(self) -> tuple[Survey, Key]:
        survey: Survey = self._pass(_survey, Needs(), "surveying the rows")
        return survey, self._key(survey.counts)

    def density(self, edges: Array, key: Key, pairs: Pairs, bins: int) -> Array:
        """Return counts of shape (pairs, key entries, y bins, x bins). `edges` is (2, columns)."""
        size = 8 * len(pairs) * len(key.names) * bins**2
        needs = Needs(task=2 * size, summary=size, driver=2 * size, advice="Try fewer bins.")
        count = partial(_histograms, edges, key, pairs, bins)
        return np.asarray(self._pass(count, needs, "counting the rows"))

    def _key(self, counts: Counter[int]) -> Key:
        if not counts:
            raise InputError("Every row has a missing value, so there is nothing to draw.")
        return Key.of(counts, self.names)

    def _pass(self, summarise: Any, needs: Needs, phase: str) -> Any:
        needs = replace(needs, row=64 + 32 * self.dataset.shape[1])
        return reduce_rows(self.dataset, Reduction(summarise, phase=phase), needs, "plot")


def survey_labels(labels: Any) -> tuple[Survey, Key]:
    """Count labels that come with no scores."""
    numbers, names = _numbered(labels)
    if not hasattr(numbers, "shape"):
        raise InputError("labels must be an array, with a label for each row.")
    column = as_matrix(numbers[..., None])
    return replace(Cloud.of(column, [0], column), names=names).survey()


def whole_numbers(labels: Array) -> Array:
    if (labels != np.round(labels)).any():
        raise InputError("labels must be whole numbers or text, which name each row's group.")
    return labels.astype(np.int64)


def _numbered(labels: Any) -> tuple[Any, list[str] | None]:
    """Return labels as numbers, with the text that each stands for. Lazy ones stay unread."""
    if isinstance(labels, str | os.PathLike | Matrix):
        return labels, None
    dtype = getattr(labels, "dtype", None)
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    if is_dask_collection(labels) or (numeric and not hasattr(labels, "iloc")):
        return getattr(labels, "data", labels) if hasattr(labels, "dims") else labels, None
    values = np.asarray(labels)
    if values.dtype.kind in "iuf":
        return values, None
    names, numbers = np.unique(values.astype(str), return_inverse=True)
    return numbers.reshape(values.shape), names.tolist()


def _narrow(prepare: Any, columns: Sequence[int], rows: Any) -> Any:
    return prepare(rows)[:, list(columns)]


def _complete(block: Block) -> tuple[Array, Array]:
    rows = dense(block.rows)
    labels = dense(block.sides[LABELS]).ravel() if block.sides else np.zeros(len(rows))
    missing = np.isnan(rows).any(axis=1) | np.isnan(labels)
    if missing.any():
        rows, labels = rows[~missing], labels[~missing]
    return rows, whole_numbers(labels)


def _listed(block: Block) -> list[tuple[Array, Array]]:
    return [_complete(block)]


def _count(labels: Array) -> Counter[int]:
    values, counts = np.unique(labels, return_counts=True)
    return _few(Counter(dict(zip(values.tolist(), counts.tolist(), strict=True))))


def _few(counts: Counter[int]) -> Counter[int]:
    if len(counts) > MOST_LABELS:
        raise InputError(f"labels has over {MOST_LABELS:,} different values; it must name groups.")
    return counts


def _survey(block: Block) -> Survey:
    rows, labels = _complete(block)
    low = np.array([column.min(initial=np.inf) for column in rows.T])
    high = np.array([column.max(initial=-np.inf) for column in rows.T])
    return Survey(low, high, _count(labels))


def _histograms(edges: Array, key: Key, pairs: Pairs, bins: int, block: Block) -> Array:
    rows, labels = _complete(block)
    low, high = edges
    cells = ((rows - low) * (bins / (high - low))).astype(np.intp).clip(0, bins - 1)
    layers, shape = key.entries(labels) * bins, (len(key.names), bins, bins)
    places = ((layers + cells[:, y]) * bins + cells[:, x] for x, y in pairs)
    return np.stack([np.bincount(p, minlength=np.prod(shape)).reshape(shape) for p in places])

"""Scores that compare results with known classes, in one pass and in bounded memory."""

from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._kernels.columns import Moments, column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES, MiB
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.groups import label_array
from mvca_dask._matrix.opening import as_matrix

__all__ = ["clustering_error", "fisher_ratio"]

# The limit on distinct (class, cluster) pairs. Without it, measurements passed as labels by mistake
# would add an entry to the table of counts for every row.
_MOST_PAIRS = 2**20
_LABELLED = Rule(missing_advice="Every row needs a label.")


def clustering_error(labels_true: Any, labels_pred: Any) -> float:
    """Return the share of rows in the wrong cluster, under the best matching of the labels.

    Each cluster is matched with at most one class, and each class with at most one cluster, so
    that the most rows agree. Where their numbers differ, the rows of the unmatched ones are wrong.

    Parameters
    ----------
    labels_true, labels_pred : arrays of the same shape
        Numbers, text or any other labels, in memory or lazy. None may be missing.

    Examples
    --------
    >>> clustering_error(["cat", "cat", "dog", "dog"], [1, 1, 0, 1])
    0.25
    """
    true, predicted = _codes(labels_true, "labels_true"), _codes(labels_pred, "labels_pred")
    if true.squeeze().shape != predicted.squeeze().shape:
        raise InputError(
            f"labels_true has the shape {true.shape} and labels_pred {predicted.shape}, "
            "but they must label the same rows."
        )
    # Blocks follow the chunks of the main matrix, so that must be the lazy array, if either is.
    guide = as_matrix((true if isinstance(true, da.Array) else predicted).reshape(-1, 1))
    sides = {
        name: open_aligned(codes.reshape(-1), guide, name, n_columns=1)
        for name, codes in (("labels_true", true), ("labels_pred", predicted))
    }
    rules = {MAIN: Rule(missing=True)} | dict.fromkeys(sides, _LABELLED)
    dataset = replace(guide._dataset, aligned=sides, rules=rules)
    reduction = Reduction(_count_pairs, _add_counts, phase="counting labels")
    counts = reduce_rows(dataset, reduction, Needs(summary=MiB, row=96), "metrics")
    return float((true.size - _most_agreeing(counts)) / true.size)


def fisher_ratio(X: Any, labels: Any) -> float:
    """Return how far apart two classes lie: ‖m₁ − m₂‖² / tr(S₁ + S₂).

    mᵢ is a class's mean row, and Sᵢ its covariance with the divisor Nᵢ − 1. The ratio is
    infinite if the classes are two distinct points.

    Parameters
    ----------
    X : matrix of shape (n, d)
        Whatever :func:`~mvca_dask.open_matrix` takes, or its result. Sparse input stays sparse.
    labels : array
        One of two labels, of any type, for each row of X or of its source. It may be lazy.

    Examples
    --------
    >>> fisher_ratio([[0.0], [2.0], [10.0], [12.0]], ["a", "a", "b", "b"])
    25.0
    """
    matrix, codes = as_matrix(X), _codes(labels, "labels")
    n_rows, n_columns = matrix.shape
    if matrix._dataset.keep is not None and codes.shape == (n_rows,):
        codes = matrix.unflatten(codes).data
    side = open_aligned(codes, matrix, "labels", n_columns=1)
    dataset = replace(matrix._dataset, aligned={"labels": side}, rules={"labels": _LABELLED})
    needs = Needs(task=SCRATCH_BYTES, summary=32 * n_columns, row=48)
    reduction = Reduction(_class_moments, _add_moments, phase="measuring classes")
    classes = reduce_rows(dataset, reduction, needs, "metrics")
    if len(classes) < 2:
        raise InputError("The Fisher ratio compares two classes, but every row has the same label.")
    first, second = classes.values()
    if min(first.weight, second.weight) < 2:
        raise InputError("One of the classes has a single row, and so no covariance.")
    between = float(np.square(first.mean - second.mean).sum())
    within = float(sum(each.scatter.sum() / (each.weight - 1) for each in (first, second)))
    if not (between or within):
        raise InputError("All the rows are the same, so the Fisher ratio is 0/0.")
    return between / within if within else float("inf")


def _codes(labels: Any, name: str) -> Any:
    """Return a float for each label, equal for equal labels, with NaN for a missing one."""
    labels = label_array(labels)
    if not (labels.ndim and labels.size):
        found = "is empty" if labels.ndim else "is a single value"
        raise InputError(f"{name} must be an array with a label for each row, but it {found}.")
    if isinstance(labels, da.Array):
        return labels.map_blocks(_hashed, meta=np.empty((0,) * labels.ndim))
    try:
        codes = pd.factorize(np.asarray(labels).ravel())[0].reshape(labels.shape)
    except TypeError as error:
        raise InputError(f"{name} holds values that cannot be labels: {error}") from error
    return np.where((codes < 0) | np.ma.getmask(labels), np.nan, codes)


def _hashed(labels: Array) -> Array:
    """Return a 53-bit hash of each label: exact in a float, and the same in every chunk."""
    codes, values = pd.factorize(np.asarray(labels).ravel())
    if values.dtype.kind == "f":
        values = values + 0.0  # −0.0 equals 0.0, but has other bits.
    elif values.dtype.kind not in "biu":
        values = np.array([str(value) for value in values], dtype=object)
    # A missing label has the code −1, and so takes the last number.
    numbers = np.append(pd.util.hash_array(values) >> np.uint64(11), np.nan)
    return np.where(np.ma.getmask(labels), np.nan, numbers[codes].reshape(labels.shape))


def _count_pairs(block: Block) -> pd.Series:
    pairs = pd.DataFrame({name: side[:, 0] for name, side in block.sides.items()})
    return _few_enough(pairs.value_counts(sort=False))


def _add_counts(first: pd.Series, second: pd.Series) -> pd.Series:
    return _few_enough(pd.concat([first, second]).groupby(level=[0, 1]).sum())


def _few_enough(counts: pd.Series) -> pd.Series:
    if len(counts) > _MOST_PAIRS:
        raise InputError(
            f"The labels make more than {_MOST_PAIRS:,} different pairs of class and cluster. "
            "Are they measurements rather than labels?"
        )
    return counts


def _most_agreeing(counts: pd.Series) -> int:
    """Count the rows that agree under the best matching, without making the table dense."""
    table = sp.csr_array((counts.to_numpy() + 1.0, tuple(counts.index.codes)))
    table = table if table.shape[0] <= table.shape[1] else table.T
    # The solver must match every row, so each gets a spare column that stands for no partner.
    # Adding 1 to every count keeps those edges from being zero, and favours no matching.
    table = sp.hstack([table, sp.eye_array(table.shape[0])], format="csr")
    rows, columns = min_weight_full_bipartite_matching(table, maximize=True)
    return int(table[rows, columns].sum()) - len(rows)


def _class_moments(block: Block) -> dict[float, Moments]:
    labels = block.sides["labels"][:, 0]
    present = np.unique(labels).tolist()
    _check_two(len(present))
    return {label: column_moments(block.take(np.flatnonzero(labels == label))) for label in present}


def _add_moments(first: dict[float, Moments], second: dict[float, Moments]) -> dict[float, Moments]:
    merged = first | second | {key: first[key] + second[key] for key in first if key in second}
    _check_two(len(merged))
    return merged


def _check_two(n_classes: int) -> None:
    if n_classes > 2:
        raise InputError(
            f"The Fisher ratio compares two classes, but the labels have at least {n_classes}. "
            "Choose the rows of two with open_matrix's mask."
        )

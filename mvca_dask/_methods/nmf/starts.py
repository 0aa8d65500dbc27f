"""Starting values for H, from a sample."""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.sparse_products import SparseFactors, SparseSums
from mvca_dask._kernels.tiles import dense, squared_lengths, with_values
from mvca_dask._methods.nmf.objective import ENTRY_WEIGHT, Objective


def filled_and_scaled(sample: Block, objective: Objective) -> Rows:
    """Return rows whose plain squared error resembles the objective. Gaps get column means."""
    rows, weights = sample.rows, sample.sides.get(ENTRY_WEIGHT)
    if sp.issparse(rows):
        rows = with_values(rows, np.nan_to_num(rows.data))
        rows = rows if weights is None else sp.csr_array(rows.multiply(weights > 0))
    elif objective.per_entry(sample):
        seen = ~np.isnan(rows) if weights is None else ~np.isnan(rows) & (dense(weights) > 0)
        means = np.where(seen, rows, 0).sum(axis=0) / np.maximum(seen.sum(axis=0), 1)
        rows = np.where(seen, rows, means)
    if objective.feature_weight is None:
        return rows
    roots = np.sqrt(objective.feature_weight)
    return with_values(rows, rows.data * roots[rows.indices]) if sp.issparse(rows) else rows * roots


def random(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    scale = np.sqrt(abs(rows.mean(dtype=np.float64)) / k)
    return np.asarray(scale * np.abs(rng.standard_normal((k, rows.shape[1]))))


def nndsvd(rows: Rows, counts: Array, k: int, rng: np.random.Generator) -> Array:
    """Boutsidis and Gallopoulos's start: the heavier signed half of each singular pair."""
    right = rng.standard_normal((rows.shape[1], min(k + 10, rows.shape[1])))
    for _ in range(5):
        scores = _times(rows, right) * counts[:, None].astype(rows.dtype)
        right = _orthonormal(_transpose_times(rows, scores / (np.abs(scores).max() or 1)))
    scores = _times(rows, right) * np.sqrt(counts)[:, None]
    turn = np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :k]
    H = np.zeros((k, rows.shape[1]))
    for index, (u, v) in enumerate(zip((scores @ turn).T, (right @ turn).T, strict=True)):
        halves = [(np.maximum(sign * u, 0), np.maximum(sign * v, 0)) for sign in (1, -1)]
        sizes = [np.linalg.norm(left) * np.linalg.norm(half) for left, half in halves]
        half = halves[int(np.argmax(sizes))][1]
        H[index] = np.sqrt(max(sizes)) * half / (np.linalg.norm(half) or 1)
    return H


def _orthonormal(columns: Array) -> Array:
    """Return a basis of the columns: by way of their Gram matrix, ten times as fast, if it can."""
    values, vectors = np.linalg.eigh(columns.T @ columns)
    if values[0] > 1e-11 * values[-1]:
        return np.asarray(columns @ (vectors / np.sqrt(values)))
    return np.linalg.qr(columns)[0]


def _times(rows: Rows, columns: Array) -> Array:
    """Return rows @ columns, in the rows' type. SciPy takes several times as long on wide rows."""
    if not sp.issparse(rows):
        return np.asarray(rows @ columns.astype(rows.dtype))
    return SparseFactors(columns, rows.dtype).times(rows)


def _transpose_times(rows: Rows, scores: Array) -> Array:
    """Return rowsᵀ @ scores, in float64."""
    if not sp.issparse(rows):
        return np.asarray(rows.T @ scores, float)
    sums = SparseSums(rows.shape[1], scores.shape[1], rows.dtype)
    sums.add(rows, scores)
    return sums.total


def pure_rows(
    rows: Rows, counts: Array, k: int, known: Array, rng: np.random.Generator, *, greedy: bool
) -> Array:
    """Successive projection: take the row farthest from the span of those before, and repeat.

    Unless greedy, draw each row with a chance that grows with that distance.
    """
    distances = squared_lengths(rows) * (counts > 0)
    noise = 1e-10 * distances.max()
    basis = np.zeros((len(known) + k, rows.shape[1]))
    H = np.zeros((k, rows.shape[1]))
    for step in range(len(basis)):
        if step < len(known):
            row = known[step]
        elif distances.max() <= noise:
            break
        else:
            chances = counts * (np.maximum(distances, 0) / distances.max()) ** 2
            place = (
                distances.argmax() if greedy else rng.choice(len(counts), p=chances / chances.sum())
            )
            row = dense(rows[[place]])[0]
            H[step - len(known)] = np.maximum(row, 0)
        direction = row - (basis @ row) @ basis
        basis[step] = direction / (np.linalg.norm(direction) or 1)
        distances -= np.square(rows @ basis[step].astype(rows.dtype), dtype=np.float64)
    return H

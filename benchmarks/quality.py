"""Each method's objective, in float64, with no code of ours or of a peer. Lower is better."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.spatial.distance import pdist
from scipy.special import rel_entr

Array = NDArray[Any]


def _pieces(X: Any) -> Iterator[tuple[slice, Any]]:
    step = 2**13 if sp.issparse(X) else max(2**21 // X.shape[1], 1)
    for start in range(0, X.shape[0], step):
        yield slice(start, start + step), X[start : start + step].astype(np.float64)


def _squares(rows: Any) -> Array:
    return (rows * rows).sum(axis=1) if sp.issparse(rows) else np.vecdot(rows, rows)


def _distances(X: Any, centres: Array) -> Iterator[Array]:
    centres = np.asarray(centres, np.float64)
    for _, rows in _pieces(X):
        yield np.maximum(
            _squares(rows)[:, None] - 2 * (rows @ centres.T) + _squares(centres), 1e-30
        )


def left_by_axes(X: Any, axes: Array, centred: bool = True) -> float:
    """Return the sum of squares outside the span of the axes."""
    basis = np.linalg.qr(np.asarray(axes, np.float64).T)[0]
    total, mean = 0.0, np.zeros(X.shape[1])
    for _, rows in _pieces(X):
        total += _squares(rows).sum() - np.square(rows @ basis).sum()
        mean += rows.sum(axis=0) / X.shape[0]
    return float(total - centred * X.shape[0] * (mean @ mean - np.square(mean @ basis).sum()))


def inertia(X: Any, centres: Array) -> float:
    return float(sum(distances.min(axis=1).sum() for distances in _distances(X, centres)))


def fuzzy_objective(X: Any, centres: Array, m: float) -> float:
    total = 0.0
    for distances in _distances(X, centres):
        least = distances.min(axis=1)
        total += least @ ((distances / least[:, None]) ** (1 / (1 - m))).sum(axis=1) ** (1 - m)
    return float(total)


def memberships(X: Any, centres: Array, m: float) -> Array:
    distances = np.concatenate(list(_distances(X, centres)))
    shares = (distances / distances.min(axis=1, keepdims=True)) ** (1 / (1 - m))
    return shares / shares.sum(axis=1, keepdims=True)


def cosine_inertia(X: Any, centres: Array) -> float:
    """Return the inertia between rows and centres of unit length. Rows of zeros add nothing."""
    centres = np.asarray(centres, np.float64)
    centres = centres / np.linalg.norm(centres, axis=1, keepdims=True)
    total = 0.0
    for _, rows in _pieces(X):
        lengths = np.sqrt(_squares(rows))
        cosines = (rows @ centres.T).max(axis=1)[lengths > 0] / lengths[lengths > 0]
        total += 2 * (1 - cosines).sum()
    return float(total)


def separation(X: Any, centres: Array) -> float:
    """Return the least distance between two centres, over the rows' RMS distance from the mean."""
    mean = sum(rows.sum(axis=0) for _, rows in _pieces(X)) / X.shape[0]
    return float(pdist(centres).min() / np.sqrt(inertia(X, mean[None]) / X.shape[0]))


def squared_error(X: Any, W: Array, H: Array) -> float:
    """Return ‖X − WH‖²."""
    H, total = np.asarray(H, np.float64), 0.0
    gram = H @ H.T
    for place, rows in _pieces(X):
        scores = np.asarray(W[place], np.float64)
        total += _squares(rows).sum() + np.vdot(scores, scores @ gram - 2 * (rows @ H.T))
    return float(total)


def divergence(X: Any, W: Array, H: Array, floor: float = 0) -> float:
    """Return the Kullback–Leibler divergence of WH from X, with WH at least `floor` in its log."""
    W, H = np.asarray(W, np.float64), np.asarray(H, np.float64)
    total = W.sum(axis=0) @ H.sum(axis=1)
    for place, rows in _pieces(X):
        entries = sp.coo_array(rows)
        fitted = sum(w[entries.row] * h[entries.col] for w, h in zip(W[place].T, H, strict=True))
        total += (rel_entr(entries.data, np.maximum(fitted, floor)) - entries.data).sum()
    return float(total)


def variances(X: Any, k: int) -> Array:
    """Return those of the first k principal components."""
    X = X.astype(np.float64)
    return _eigenpairs(X, k, X.mean(axis=0))[0] / (X.shape[0] - 1)


def mvca_ranks(X: Any, k: int, among: int = 64) -> Array:
    """Return the ranks, from 1, of the k eigenvectors with the largest mean vector values."""
    X = X.astype(np.float64)
    return ranks_by_mean(X, _eigenpairs(X, among, np.zeros(X.shape[1]))[1], k)


def dense_mvca_ranks(X: sp.csr_array, k: int) -> Array:
    """Return the same from every eigenpair of the smaller of XᵀX and XXᵀ."""
    X = X.astype(np.float64)
    if X.shape[1] <= X.shape[0]:
        return ranks_by_mean(X, np.linalg.eigh((X.T @ X).toarray())[1].T[::-1], k)
    # An eigenpair (λ, u) of XXᵀ has the axis Xᵀu/√λ, whose product with the mean is √λ·Σu/N.
    values, vectors = np.linalg.eigh((X @ X.T).toarray())
    return 1 + np.argsort(-(values * vectors.sum(axis=0) ** 2)[::-1])[:k]


def ranks_by_mean(X: Any, axes: Array, k: int) -> Array:
    return 1 + np.argsort(-np.abs(axes @ X.mean(axis=0)))[:k]


def _eigenpairs(X: Any, k: int, origin: Array) -> tuple[Array, Array]:
    """Return the first eigenvalues of the scatter about `origin`, and their vectors as rows."""

    def scatter(vector: Array) -> Array:
        scores = X @ vector - origin @ vector
        return X.T @ scores - origin * scores.sum()

    operator = LinearOperator(2 * (X.shape[1],), scatter, dtype=np.float64)
    start = np.random.default_rng(0).random(X.shape[1])
    values, vectors = eigsh(operator, k, v0=start, tol=1e-9)
    return values[::-1], vectors.T[::-1]

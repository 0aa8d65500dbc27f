"""Small dense eigenproblems, solved so that a large mean does not drown the small eigenvalues."""

from itertools import pairwise

import numpy as np
import scipy.linalg

from mvca_dask._core.block import Array
from mvca_dask._methods.spectral.centring import MILD_MEAN
from mvca_dask._methods.spectral.problem import Eigenpairs

TIE = 1e-10
# LAPACK's eigenvalues err by 1e-16 of the largest, so one below this share has half its digits.
FAINT = 1e-8


def descending(matrix: Array, count: int | None = None) -> tuple[Array, Array]:
    """Return the leading eigenvalues of a positive semidefinite matrix, and vectors as rows."""
    size = len(matrix)
    if count is not None and size > 256 and count < size // 8:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1))
    else:
        values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1], 0), vectors.T[::-1]


def graded(matrix: Array, count: int | None = None) -> tuple[Array, Array]:
    """Like `descending`, but keep the small eigenvalues of columns whose scales are far apart.

    The faint eigenvectors span the right space, even where each is wrong. The matrix is projected
    on that space, where no large eigenvalue is left, and solved again.
    """
    values, vectors = descending(matrix, count)
    least = FAINT * values[0]
    if not values[:count][-1] < least or matrix.diagonal().min() > 100 * least:
        return values, vectors
    if len(values) < len(matrix):
        values, vectors = descending(matrix)
    faint = values < least
    values[faint], turn = graded(vectors[faint] @ matrix @ vectors[faint].T)
    vectors[faint] = turn @ vectors[faint]
    return values, vectors


def of_covariance(covariance: Array, mean: Array, count: int | None = None) -> Eigenpairs:
    """Return the eigenpairs of covariance + mmᵀ: at least `count` of them, or all."""
    spread = float(np.trace(covariance))
    if mean @ mean <= MILD_MEAN * spread:
        matrix = covariance + np.outer(mean, mean) if mean.any() else covariance
        values, vectors = graded(matrix, count)
        along_mean = vectors @ mean
    else:
        values, vectors = graded(covariance)
        left, singular, vectors = scipy.linalg.svd(
            np.vstack([mean, np.sqrt(values)[:, None] * vectors]), full_matrices=False
        )
        # The factor's first row is m, so m·v = σ·u₀, which does not cancel as the product would.
        values, along_mean = singular**2, singular * left[0]
    # An axis among columns of a far smaller scale is resolved to theirs.
    own = np.einsum("pd,pd,d->p", vectors, vectors, covariance.diagonal()) / (100 * FAINT)
    return _untied(values, vectors, along_mean, np.clip(own, 1e-12 * spread, spread))


def of_projection(
    gram: Array, lead: Array, *, rooted: bool, count: int | None = None
) -> Eigenpairs:
    """Return the eigenpairs of a matrix in which a large mean is all in the first row and column.

    An axis's product with the mean is its eigenvector's with `lead`, the first coordinates of some
    vector, and if `rooted` times the root of its eigenvalue.
    """
    corner, spread = gram[0, 0], float(np.trace(gram[1:, 1:]))
    if corner <= MILD_MEAN * spread:
        values, vectors = descending(gram, count)
    else:
        # One step of Cholesky's takes the mean out before anything is added to it.
        factor = np.zeros(gram.shape)
        factor[:, 0] = border = gram[:, 0] / np.sqrt(corner)
        values, vectors = descending(gram[1:, 1:] - np.outer(border[1:], border[1:]))
        factor[1:, 1:] = vectors.T * np.sqrt(values)
        left, singular, _ = np.linalg.svd(factor)
        values, vectors = singular**2, left.T
    along_mean = vectors[:, : len(lead)] @ lead * (np.sqrt(values) if rooted else 1)
    return _untied(values, vectors, along_mean * (corner > 0), np.full(len(values), spread))


def residuals(matrix: Array, vectors: Array, values: Array, mean: Array | None = None) -> Array:
    """Return ‖Av − λv‖ for A = matrix + mmᵀ."""
    images = vectors @ matrix - values[:, None] * vectors
    if mean is not None:
        images += np.outer(vectors @ mean, mean)
    return np.asarray(np.linalg.norm(images, axis=1))


def _untied(values: Array, vectors: Array, along_mean: Array, spreads: Array) -> Eigenpairs:
    """Within each tied eigenvalue, turn the basis so that the first axis alone meets the mean.

    `spreads` holds the variance that sets each eigenvalue's rounding.
    """
    noise = 1e-14 * spreads
    length = min(np.linalg.norm(along_mean), np.sqrt(spreads.max()))
    negligible = (np.abs(along_mean) <= 1e-13 * length) | (values <= noise)
    along_mean = np.where(negligible, 0.0, along_mean)
    apart = (
        np.flatnonzero(-np.diff(values) > TIE * values[1:] + np.maximum(noise[:-1], noise[1:])) + 1
    )
    for start, stop in pairwise([0, *apart, len(values)]):
        shares = along_mean[start:stop]
        if stop - start > 1 and shares[1:].any():
            # Householder's reflection takes the shares to a multiple of the first axis.
            first = -np.copysign(np.linalg.norm(shares), shares[0])
            mirror = shares.copy()
            mirror[0] -= first
            mirror /= np.linalg.norm(mirror)
            vectors[start:stop] -= 2 * np.outer(mirror, mirror @ vectors[start:stop])
            shares[0], shares[1:] = first, 0
    return Eigenpairs(values, vectors, along_mean)

"""Small dense eigenproblems, solved so that a large mean does not drown the small eigenvalues."""

from itertools import pairwise

import numpy as np
import scipy.linalg

from mvca_dask._core.block import Array
from mvca_dask._methods.spectral.centring import MILD_MEAN
from mvca_dask._methods.spectral.problem import Eigenpairs

TIE = 1e-10


def descending(matrix: Array, count: int | None = None) -> tuple[Array, Array]:
    """Return the leading eigenvalues of a positive semidefinite matrix, and vectors as rows."""
    size = len(matrix)
    if count is not None and size > 256 and count < size // 8:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1))
    else:
        values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1], 0), vectors.T[::-1]


def of_covariance(covariance: Array, mean: Array, count: int | None = None) -> Eigenpairs:
    """Return the eigenpairs of covariance + mmᵀ: at least `count` of them, or all."""
    spread = float(np.trace(covariance))
    if mean @ mean <= MILD_MEAN * spread:
        matrix = covariance + np.outer(mean, mean) if mean.any() else covariance
        values, vectors = descending(matrix, count)
        along_mean = vectors @ mean
    else:
        values, vectors = descending(covariance)
        left, singular, vectors = scipy.linalg.svd(
            np.vstack([mean, np.sqrt(values)[:, None] * vectors]), full_matrices=False
        )
        # The factor's first row is m, so m·v = σ·u₀, which does not cancel as the product would.
        values, along_mean = singular**2, singular * left[0]
    return _untied(values, vectors, along_mean, spread)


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
    return _untied(values, vectors, along_mean * (corner > 0), spread)


def residuals(matrix: Array, vectors: Array, values: Array, mean: Array | None = None) -> Array:
    """Return ‖Av − λv‖ for A = matrix + mmᵀ."""
    images = vectors @ matrix - values[:, None] * vectors
    if mean is not None:
        images += np.outer(vectors @ mean, mean)
    return np.asarray(np.linalg.norm(images, axis=1))


def _untied(values: Array, vectors: Array, along_mean: Array, spread: float) -> Eigenpairs:
    """Within each tied eigenvalue, turn the basis so that the first axis alone meets the mean."""
    noise = 1e-14 * spread
    length = float(np.linalg.norm(along_mean))
    negligible = (np.abs(along_mean) <= 1e-13 * min(length, np.sqrt(spread))) | (values <= noise)
    along_mean = np.where(negligible, 0.0, along_mean)
    apart = np.flatnonzero(-np.diff(values) > TIE * values[1:] + noise) + 1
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

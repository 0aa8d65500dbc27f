"""MVCA and PCA: the problem, its solution, and the small dense eigenproblems of every solver.

Let m be the mean row and C the covariance matrix. Centred PCA wants the leading eigenpairs of C.
MVCA wants the eigenvectors u of C + mmᵀ = XᵀX/N that have the largest (u·m)². `exact` forms such a
matrix and `krylov` only multiplies by it. `choice` picks between them.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import scipy.linalg

from mvca_dask._core.block import Array, State, standard_divisors
from mvca_dask._kernels.columns import MILD_MEAN, Moments
from mvca_dask._solvers.sampling import no_weight

#: By chance alone, the mean of N rows is about one standard error, σ/√N, from zero. If it is
#: within this share of that, the data is taken to have been centred.
CENTRED = 0.01
#: Eigenvalues that differ by less than this share count as one repeated eigenvalue.
TIE = 1e-10
#: LAPACK's eigenvalues err by 1e-16 of the largest, so one below this share has half its digits.
FAINT = 1e-8


@dataclass(frozen=True)
class Columns:
    """Σw and Σw² over the rows, and each column's mean and variance, with the divisor Σw."""

    weight: float
    mean: Array
    variance: Array
    squared_weight: float

    @classmethod
    def of(cls, moments: Moments) -> "Columns":
        if not moments.weight:
            raise no_weight()
        return cls(moments.weight, moments.mean, moments.variance, moments.squared_weight)

    @property
    def n_effective(self) -> float:
        """How many rows these count as: the total weight, or Kish's (Σw)²/Σw² if that is more.

        So integer weights count as repeated rows, and the scale of small weights does not matter.
        """
        return self.weight * max(1.0, self.weight / (self.squared_weight or self.weight))


@dataclass(frozen=True)
class Eigenpairs:
    """Leading eigenpairs, largest first, in whatever basis the solver works in."""

    values: Array
    #: (p, basis size), one vector a row.
    vectors: Array
    #: (p,) each axis's product with the mean row. Zero for a centred problem.
    along_mean: Array

    def leading(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:count], self.along_mean[:count])


@dataclass(frozen=True)
class Problem:
    #: A number of axes, or the share of the variance (PCA) or of ‖m‖² (MVCA) that they must hold.
    n_components: int | float
    #: The most axes that the matrix has.
    most: int
    centred: bool
    scaled: bool = False
    #: Choose by mean vector value (MVCA), not by eigenvalue (PCA).
    by_mean: bool = False
    #: The relative rounding of the stored values.
    resolution: float = float(np.finfo(np.float64).eps)
    #: (d,) the roots of the columns' weights, which multiply them after any scaling.
    roots: Array | None = None

    @property
    def count(self) -> int | None:
        return self.n_components if isinstance(self.n_components, int) else None

    @property
    def n_pairs(self) -> int:
        """Estimate how many eigenpairs are needed. MVCA's k are commonly among the first 4k."""
        if self.count is None:
            return min(self.most // 4 + 1, 200)
        return min(self.count * (4 if self.by_mean else 1), self.most)

    def spreads(self, columns: Columns) -> Array:
        """Return the divisors of the columns, which scale them and then weigh them."""
        return self.scales(columns) / (1 if self.roots is None else self.roots)

    def scales(self, columns: Columns) -> Array:
        """Return ones or, if scaled, the divisors to unit variance or unit mean square."""
        if not self.scaled:
            return np.ones(len(columns.mean))
        if self.centred:
            return standard_divisors(columns.mean, columns.variance, self.resolution)
        sizes = np.sqrt(columns.variance + columns.mean**2)
        return np.where(sizes > 0, sizes, 1.0)

    def origin_to_mean(self, columns: Columns) -> Array:
        """Return the m of C + mmᵀ: the scaled mean row, or zero if the problem is centred."""
        return columns.mean / self.spreads(columns) * (not self.centred)

    def trace(self, columns: Columns) -> float:
        """Return the sum of all the eigenvalues."""
        mean = self.origin_to_mean(columns)
        return float(np.sum(columns.variance / self.spreads(columns) ** 2) + mean @ mean)

    def weightless(self, columns: Columns) -> Array:
        """Flag the columns whose weights are so small that their part of an axis is rounding."""
        if self.roots is None:
            return np.zeros(len(columns.mean), bool)
        squares = columns.variance / self.spreads(columns) ** 2 + self.origin_to_mean(columns) ** 2
        is_light = self.roots < 1e-4 * self.roots.max()
        return np.asarray(is_light & (squares < 1e-12 * squares.sum()))

    def follows_mean(self, columns: Columns) -> bool:
        """Whether to rank axes by (u·m)². MVCA does, unless the mean is zero but for rounding."""
        squares = self.origin_to_mean(columns) ** 2
        variances = columns.variance / self.spreads(columns) ** 2
        total = variances.sum()
        noise = max(16 * self.resolution, 1e-12) ** 2 * total
        if not self.by_mean or squares.sum() <= noise:
            return False
        # Values that were written to a few decimals are rounded far more than their type shows.
        is_small = squares.sum() <= max(CENTRED**2 / columns.n_effective, 1e-12) * total
        # Columns of a large scale must not hide another's mean.
        return bool(not is_small or (squares > 0.01 * variances + noise).any())

    def choose(self, pairs: Eigenpairs, columns: Columns) -> tuple[Array, bool]:
        """Return the indices of the pairs to keep, best first, and whether there were enough."""
        merits, total = pairs.values[: self.most], self.trace(columns)
        order = np.arange(len(merits))
        if self.follows_mean(columns):
            mean = self.origin_to_mean(columns)
            merits, total = pairs.along_mean[: self.most] ** 2, float(mean @ mean)
            # Values that agree to 30 bits keep the order of their eigenvalues.
            fractions, exponents = np.frexp(merits)
            order = np.argsort(-np.ldexp(np.round(fractions * 2.0**30), exponents), kind="stable")
        count = self.count
        if count is None:
            reached = np.cumsum(merits[order]).searchsorted(self.n_components * total * (1 - 1e-12))
            count = min(int(reached) + 1, self.most)
        return order[:count], count <= len(order)

    def solution(
        self, name: str, columns: Columns, pairs: Eigenpairs, kept: Array, axes: Array, norms: Array
    ) -> "Solution":
        """Return the solution, given the axes of the kept pairs and their ‖Av − λv‖."""
        axes = signed(axes, pairs.along_mean[kept] if self.follows_mean(columns) else None)
        values, mean_values = pairs.values[: self.most], pairs.along_mean[: self.most] ** 2
        residuals = norms / (values[0] or 1)
        return Solution(name, columns, values, mean_values, kept, axes, residuals, len(kept))


@dataclass(frozen=True)
class Solution:
    solver: str
    columns: Columns
    #: Every eigenvalue that was computed, and the square of its axis's product with the mean.
    values: Array
    mean_values: Array
    #: The indices in those arrays of the axes kept, and those axes, (k, d).
    chosen: Array
    axes: Array
    #: (k,) ‖Av − λv‖ as a share of the largest eigenvalue.
    residuals: Array
    #: How many of the leading axes are certain to be the right ones.
    n_proved: int
    #: Why the solver stopped early, if it did: "max_iter", "stalled", "basis" or "ties" for the
    #: Krylov solver, and "iterations" for PCA with gaps.
    shortfall: str = ""
    n_steps: int = 1
    #: What `partial_fit` needs: the rows' weight, mean and d×d scatter, if the solver formed them.
    memory: State = field(default_factory=dict)
    #: For PCA with gaps: the fitted values that fill them, and the mean and scale of the columns.
    filling: State = field(default_factory=dict)


def signed(axes: Array, along_mean: Array | None) -> Array:
    """Choose the signs so that u·m > 0 or, failing that, so that the largest entry is positive."""
    sizes = np.abs(axes)
    # The first of the entries that are largest but for rounding.
    largest = (sizes >= (1 - 1e-9) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    signs = np.sign(axes[np.arange(len(axes)), largest])
    if along_mean is not None:
        signs = np.where(along_mean != 0, np.sign(along_mean), signs)
    return np.asarray(axes * signs[:, None])


def with_weightless(axes: Array, images: Array, weightless: Array) -> Array:
    """Give the axes the right digits in weightless columns, given their images Au under the matrix.

    A reconstruction divides those entries by the roots of their weights. Au/λ is u again, and has
    each entry to that entry's own precision. An axis with no variance reconstructs nothing there.
    """
    values = np.vecdot(images, axes)
    values = np.where(values > 1e-14 * values.max(), values, np.inf)
    return np.where(weightless, images / values[:, None], axes)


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

    The eigenvectors of the tiny eigenvalues may each be wrong, but together they span the right
    space. The matrix is projected on that space, which has no large eigenvalue, and solved again.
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
        values, vectors, along_mean = _with_large_mean(*graded(covariance), mean)
    # An axis that lies among columns of a far smaller scale has the smaller rounding of those.
    own = np.einsum("pd,pd,d->p", vectors, vectors, covariance.diagonal()) / (100 * FAINT)
    return _untied(values, vectors, along_mean, np.clip(own, 1e-12 * spread, spread))


def of_projection(
    gram: Array, mean: Array, *, over_rows: bool, count: int | None = None
) -> Eigenpairs:
    """Return the eigenpairs of a matrix in which a large mean is all in the first row and column.

    `mean` holds the first coordinates of the mean in the matrix's basis, whose others are zero. For
    an eigenpair (λ, y), u·m is y·mean. If `over_rows`, the matrix is the N×N one, and u·m is that
    times √λ.
    """
    corner, spread = gram[0, 0], float(np.trace(gram[1:, 1:]))
    if corner <= MILD_MEAN * spread:
        values, vectors = descending(gram, count)
    else:
        # One step of Cholesky's method splits off the mean, whose size would round the rest away.
        border = gram[0] / np.sqrt(corner)
        values, vectors = descending(gram[1:, 1:] - np.outer(border[1:], border[1:]))
        values, vectors, _ = _with_large_mean(values, np.pad(vectors, ((0, 0), (1, 0))), border)
    along_mean = vectors[:, : len(mean)] @ mean * (np.sqrt(values) if over_rows else 1)
    return _untied(values, vectors, along_mean * (corner > 0), np.full(len(values), spread))


def _with_large_mean(values: Array, vectors: Array, mean: Array) -> tuple[Array, Array, Array]:
    """Given the eigenpairs of C, return those of C + mmᵀ, and their vectors' products with m.

    Forming that sum would round C away. So take the SVD of a factor F that has FᵀF = C + mmᵀ.
    """
    factor = np.vstack([mean, np.sqrt(values)[:, None] * vectors])
    left, singular, vectors = scipy.linalg.svd(factor, full_matrices=False)
    # The factor's first row is m, so m·v = σ·u₀, which does not cancel as the product would.
    return singular**2, vectors, singular * left[0]


def _untied(values: Array, vectors: Array, along_mean: Array, spreads: Array) -> Eigenpairs:
    """Rotate the axes of each repeated eigenvalue so that only the first has u·m ≠ 0.

    Any basis of a repeated eigenvalue's space is valid, and this one makes (u·m)² unique. Each
    eigenvalue's rounding error is in proportion to its entry of `spreads`.
    """
    noise = 1e-14 * spreads
    length = min(np.linalg.norm(along_mean), np.sqrt(spreads.max()))
    negligible = (np.abs(along_mean) <= 1e-13 * length) | (values <= noise)
    along_mean = np.where(negligible, 0.0, along_mean)
    is_apart = -np.diff(values) > TIE * values[1:] + np.maximum(noise[:-1], noise[1:])
    for start, stop in pairwise([0, *np.flatnonzero(is_apart) + 1, len(values)]):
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

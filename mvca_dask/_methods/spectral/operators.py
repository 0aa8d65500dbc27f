"""The two matrices whose eigenpairs give the axes, each as products that take passes.

Let A be the mean row m above the centred rows, each of those times √(w/Σw). Then AᵀA is the
correlation matrix, AAᵀ has its eigenvalues, and Aᵀ takes the one's eigenvectors to the other's.
"""

from functools import partial
from operator import iadd

import numpy as np
import scipy.linalg

from mvca_dask._core.block import Array, Block
from mvca_dask._core.reduction import Reduction, Solver
from mvca_dask._methods.spectral.centring import Origin
from mvca_dask._methods.spectral.problem import Columns, Problem


class _Operator:
    def __init__(self, problem: Problem, columns: Columns, n_rows: int) -> None:
        self._weight, self._n_rows = columns.weight, n_rows
        self._variance = columns.variance
        self._origin = Origin.at(columns.mean, columns.variance)
        self._spreads = problem.spreads(columns)
        self._mean = problem.origin_to_mean(columns)


class OverColumns(_Operator):
    """AᵀA, d×d. A product takes one pass."""

    #: Whether u·m is an eigenvector's product with `lead` times the root of its eigenvalue.
    rooted = False

    @property
    def lead(self) -> Array:
        """The vector whose products with the eigenvectors give the mean vector values."""
        return self._mean

    def random(self, count: int, rng: np.random.Generator) -> Array:
        # The leading axes lean on the columns that vary most, and this saves about a step.
        spreads = np.sqrt(self._variance) / self._spreads
        return np.asarray(rng.standard_normal((count, len(spreads))) * spreads)

    def times(self, rows: Array, phase: str, *, first: bool) -> Solver[tuple[Array, float]]:
        """Return the rows' images, and what is still to be added to the first's Rayleigh quotient.

        The `first` rows of all are m's direction and others at right angles to it. Adding mmᵀ's
        part to m's own image could drown the covariance's.
        """
        vectors = np.divide(rows.T, self._spreads[:, None], order="C")
        summary = yield Reduction(partial(self._origin.images, vectors), absorb=iadd, phase=phase)
        images = self._origin.finish(summary)
        images /= self._weight * self._spreads
        if first or not self._mean.any():
            return images, float(np.square(self._mean).sum())
        images += np.outer(np.einsum("ij,j->i", rows, self._mean), self._mean)
        return images, 0.0

    def axes(self, vectors: Array, values: Array) -> Solver[Array]:
        yield from ()
        return vectors


class OverRows(_Operator):
    """AAᵀ, (N + 1)×(N + 1). A product takes two passes, each with half the arithmetic."""

    rooted = True

    @property
    def lead(self) -> Array:
        return np.asarray(np.eye(1, self._n_rows + 1)[0] * self._mean.any())

    def random(self, count: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((count, self._n_rows + 1))

    def times(self, rows: Array, phase: str, *, first: bool) -> Solver[tuple[Array, float]]:
        combined = yield from self._combine(rows, phase)
        vectors = np.divide(combined.T, self._spreads[:, None], order="C")
        parts = yield Reduction(partial(_scores, self._origin, vectors), phase=phase)
        images = np.empty(rows.shape)
        images[:, 0] = np.einsum("ij,j->i", combined, self._mean)
        images[:, 1:] = np.concatenate(parts).T / np.sqrt(self._weight)
        return images, 0.0

    def axes(self, vectors: Array, values: Array) -> Solver[Array]:
        """Return the axes that belong to eigenpairs of AAᵀ."""
        axes = yield from self._combine(vectors, "forming the axes")
        order = np.argsort(-values, kind="stable")
        # An eigenvalue of zero leaves its axis open: QR completes the others to an orthonormal set.
        is_open = values <= 1e-14 * np.sum(self._variance / self._spreads**2)
        if is_open.any():
            axes[is_open] = 0
            basis, triangle = scipy.linalg.qr(axes[order].T, mode="economic", overwrite_a=True)
            axes[order] = (basis * np.where(triangle.diagonal() < 0, -1, 1)).T
            return axes
        # Cholesky's factor does the same for rows that are nearly orthogonal, ten times as fast.
        lower = np.linalg.cholesky((axes @ axes.T)[np.ix_(order, order)])
        turn = np.empty(lower.shape)
        turn[np.ix_(order, order)] = scipy.linalg.lapack.dtrtri(lower, lower=True)[0]
        return np.asarray(turn @ axes)

    def _combine(self, rows: Array, phase: str) -> Solver[Array]:
        """Return rows @ A."""
        factors = np.divide(rows[:, 1:].T, np.sqrt(self._weight), order="C")
        summary = yield Reduction(partial(_sums, self._origin, factors), absorb=iadd, phase=phase)
        combined = self._origin.finish(summary)
        combined /= self._spreads
        if self._mean.any():
            combined += np.outer(rows[:, 0], self._mean)
        return combined


Operator = OverColumns | OverRows


def _sums(origin: Origin, factors: Array, block: Block) -> Array:
    return origin.sums(factors[block.start : block.stop] * np.sqrt(block.counts)[:, None], block)


def _scores(origin: Origin, vectors: Array, block: Block) -> list[Array]:
    return [origin.scores(vectors, block) * np.sqrt(block.counts)[:, None]]

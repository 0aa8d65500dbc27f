"""The two matrices whose eigenpairs give the axes, each as products that take passes.

Let A be the mean row m above the centred rows, each of those times √(w/Σw). Then AᵀA is the
correlation matrix, AAᵀ has its eigenvalues, and Aᵀ takes the one's eigenvectors to the other's.
"""

from functools import partial
from operator import iadd

import numpy as np
import scipy.linalg

from mvca_dask._core.block import Array, Block
from mvca_dask._core.passes import Reduction, Solver
from mvca_dask._kernels.tiles import aligned, tile_rows, tiles
from mvca_dask._methods.spectral.centring import Images, Origin
from mvca_dask._methods.spectral.problem import Columns, Problem

#: How many vectors of each size in bytes multiply sparse rows at a time. Of 16, 32 and 64 in
#: float32, 32 was fastest on word counts, gene counts and simulated long rows.
PANEL = {4: 32, 8: 8}


class _Operator:
    def __init__(
        self, problem: Problem, columns: Columns, n_rows: int, sparse: bool = False
    ) -> None:
        self._sparse = sparse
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

    def random(self, count: int, rng: np.random.Generator, dtype: type) -> Array:
        # The leading axes lean on the columns that vary most, and this saves about a step.
        spreads = np.sqrt(self._variance) / self._spreads
        normal = rng.standard_normal((count, len(spreads)), np.float32)
        rows: Array = normal.astype(dtype, copy=False)
        rows *= spreads
        return rows

    def times(self, rows: Array, phase: str, *, first: bool) -> Solver[tuple[Array, float]]:
        """Return the rows' images, and what is still to be added to the first's Rayleigh quotient.

        The `first` rows of all are m's direction and others at right angles to it. Adding mmᵀ's
        part to m's own image could drown the covariance's.
        """
        width = PANEL[rows.itemsize] if self._sparse else len(rows)
        groups = list(tiles(len(rows), width))
        panels = aligned((len(groups), rows.shape[1], width), rows.dtype)
        centres = np.zeros((len(groups), width))
        panels[-1] = 0
        for panel, centre, group in zip(panels, centres, groups, strict=True):
            for place in tiles(len(panel), tile_rows(24 * width)):
                panel[place, : len(rows[group])] = (rows[group, place] / self._spreads[place]).T
            centre[:] = np.einsum("i,ij->j", self._origin.rest, panel)
        # Weights that average 1 stay within float32's range.
        accumulator = partial(Images, self._origin, panels, centres, self._n_rows / self._weight)
        del panels, panel
        summaries = yield Reduction(accumulator=accumulator, absorb=iadd, phase=phase)
        del accumulator
        images = np.empty_like(rows)
        for summary, group in zip(summaries, groups, strict=True):
            summary /= self._n_rows
            self._origin.finish(summary, images[group])
        images /= self._spreads
        if first or not self._mean.any():
            return images, float(np.square(self._mean).sum())
        for image, along in zip(images, np.einsum("ij,j->i", rows, self._mean), strict=True):
            image += along * self._mean
        return images, 0.0

    def axes(self, vectors: Array, values: Array) -> Solver[Array]:
        yield from ()
        return vectors.astype(np.float64, copy=False)


class OverRows(_Operator):
    """AAᵀ, (N + 1)×(N + 1). A product takes two passes, each with half the arithmetic."""

    rooted = True

    @property
    def lead(self) -> Array:
        return np.asarray(np.eye(1, self._n_rows + 1)[0] * self._mean.any())

    def random(self, count: int, rng: np.random.Generator, dtype: type) -> Array:
        return rng.standard_normal((count, self._n_rows + 1)).astype(dtype, copy=False)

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
        combined = self._origin.finish(summary, np.empty((len(rows), len(self._mean))))
        combined /= self._spreads
        if self._mean.any():
            combined += np.outer(rows[:, 0], self._mean)
        return combined


Operator = OverColumns | OverRows


def _sums(origin: Origin, factors: Array, block: Block) -> Array:
    return origin.sums(factors[block.start : block.stop] * np.sqrt(block.counts)[:, None], block)


def _scores(origin: Origin, vectors: Array, block: Block) -> list[Array]:
    return [origin.scores(vectors, block) * np.sqrt(block.counts)[:, None]]

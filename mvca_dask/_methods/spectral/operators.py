"""Products with the two matrices whose eigenpairs give the axes, made by passes over the rows.

Let A be the (N + 1)×d matrix whose first row is the mean m, and whose others are the centred rows
√(w/Σw)·(x − m). Then AᵀA is the covariance plus mmᵀ, and its eigenvectors are the axes. AAᵀ has the
same nonzero eigenvalues, and Aᵀ maps its eigenvectors to the axes. For a centred problem the first
row is zero, and for a scaled one the columns are divided by their spreads.
"""

from functools import partial
from operator import iadd
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._core.passes import Reduction, Solver
from mvca_dask._kernels.tiles import aligned, tile_rows, tiles
from mvca_dask._methods.linear import Centring, project
from mvca_dask._methods.spectral import Columns, Problem

#: Sparse rows are multiplied by a panel of this many vectors at a time, so that the panel stays in
#: the CPU's cache. The key is the bytes of a value. Of 16, 32 and 64 in float32, 32 was fastest on
#: word counts, gene counts and simulated long rows.
PANEL = {4: 32, 8: 8}


class Operator:
    def __init__(self, problem: Problem, columns: Columns, n_rows: int, sparse: bool) -> None:
        self._sparse, self._weight, self._n_rows = sparse, columns.weight, n_rows
        self._variance = columns.variance
        self._origin = Centring.at(columns.mean, columns.variance)
        self._spreads = problem.spreads(columns)
        self.mean, self.weightless = problem.origin_to_mean(columns), problem.weightless(columns)

    def _centred_sums(self, summary: Array, out: Array) -> Array:
        """Fill `out`, (b, d), with Σf(x − m)ᵀ over the spreads, given a (d + 1, b) summary.

        Sparse rows are summed without being centred. The summary's last row is then Σf, which says
        how much of the mean is still to be subtracted.
        """
        rest = self._origin.rest
        for place in tiles(len(rest), tile_rows(24 * summary.shape[1])):
            correction = np.outer(-summary[-1, : len(out)], rest[place])
            np.add(correction, summary[place, : len(out)].T, out=out[:, place])
        out /= self._spreads
        return out


class OverColumns(Operator):
    """AᵀA, d×d. A product takes one pass."""

    def random(self, count: int, rng: np.random.Generator, dtype: type) -> Array:
        """Return starting vectors. Favouring columns that vary much saves about a step."""
        spreads = np.sqrt(self._variance) / self._spreads
        normal = rng.standard_normal((count, len(spreads)), np.float32)
        rows: Array = normal.astype(dtype, copy=False)
        rows *= spreads
        return rows

    def times(self, rows: Array, phase: str, *, first: bool) -> Solver[tuple[Array, float]]:
        """Return rows @ AᵀA, and a number still to be added to the projected matrix at [0, 0].

        In the `first` step, the first row is m/‖m‖ and the others are orthogonal to it. Adding
        mmᵀ's part to that row's image could round the covariance's part away. So it is left out,
        and its effect, ‖m‖², is the number returned. In other steps that is 0.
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
        accumulator = partial(_Images, self._origin, panels, centres, self._n_rows / self._weight)
        del panels, panel
        summaries = yield Reduction(accumulator=accumulator, absorb=iadd, phase=phase)
        del accumulator
        images = np.empty_like(rows)
        for summary, group in zip(summaries, groups, strict=True):
            summary /= self._n_rows
            self._centred_sums(summary, images[group])
        if first or not self.mean.any():
            return images, float(np.square(self.mean).sum())
        for image, along in zip(images, np.einsum("ij,j->i", rows, self.mean), strict=True):
            image += along * self.mean
        return images, 0.0


class OverRows(Operator):
    """AAᵀ, (N + 1)×(N + 1). A product takes two passes, each with half the arithmetic.

    If N is much less than d, its short vectors let a far larger Krylov basis fit the budget.
    """

    def random(self, count: int, rng: np.random.Generator, dtype: type) -> Array:
        return rng.standard_normal((count, self._n_rows + 1)).astype(dtype, copy=False)

    def times(self, rows: Array, phase: str, *, first: bool) -> Solver[tuple[Array, float]]:
        """Return rows @ AAᵀ, and 0: the mean has a coordinate to itself, and needs no care."""
        combined = yield from self._combine(rows, phase)
        vectors = np.divide(combined.T, self._spreads[:, None], order="C")
        parts = yield Reduction(partial(_scores, self._origin, vectors), phase=phase)
        images = np.empty(rows.shape)
        images[:, 0] = np.einsum("ij,j->i", combined, self.mean)
        images[:, 1:] = np.concatenate(parts).T / np.sqrt(self._weight)
        return images, 0.0

    def axes(self, vectors: Array, values: Array) -> Solver[Array]:
        """Return the axes that belong to eigenpairs of AAᵀ."""
        axes = yield from self._combine(vectors, "forming the axes")
        # An eigenvalue of zero gives no axis. QR then completes the others to an orthonormal set.
        axes[values <= 1e-14 * np.sum(self._variance / self._spreads**2)] = 0
        # QR would round away the tiny entries of weightless columns. Each axis's length is √λ.
        tiny = axes[:, self.weightless] / np.sqrt(np.where(values > 0, values, 1))[:, None]
        order = np.argsort(-values, kind="stable")
        basis, triangle = scipy.linalg.qr(axes[order].T, mode="economic", overwrite_a=True)
        basis *= np.where(triangle.diagonal() < 0, -1, 1)
        axes[order] = basis.T
        axes[:, self.weightless] = tiny
        return axes

    def _combine(self, rows: Array, phase: str) -> Solver[Array]:
        """Return rows @ A."""
        factors = np.divide(rows[:, 1:].T, np.sqrt(self._weight), order="C")
        summary = yield Reduction(partial(_sums, self._origin, factors), absorb=iadd, phase=phase)
        combined = self._centred_sums(summary, np.empty((len(rows), len(self.mean))))
        if self.mean.any():
            combined += np.outer(rows[:, 0], self.mean)
        return combined


class _Images:
    """Accumulates Σw(x − m)(x − m)ᵀV in float64, from products in the precision of V.

    V comes as p panels, (p, d, j). The result, (p, d + 1, j), has a summary for `_centred_sums` for
    each. `centres` is origin.rest @ V. The weights w are the rows' own, times `scale`.
    """

    def __init__(self, origin: Centring, panels: Array, centres: Array, scale: float) -> None:
        self._origin, self._panels, self._centres, self._scale = origin, panels, centres, scale
        self._totals = aligned((len(panels), panels.shape[1] + 1, panels.shape[2]), np.float64)
        self._totals[:] = 0
        self._sparse: list[Any] = []

    def add(self, block: Block) -> None:
        dtype, counts = self._panels.dtype, block.counts * self._scale
        if not sp.issparse(block.rows):
            for place, centred in self._origin.shifted(block.rows, self._panels.shape[2]):
                tile, weights = centred.astype(dtype, copy=False), counts[place, None].astype(dtype)
                for vectors, totals in zip(self._panels, self._totals, strict=True):
                    totals[:-1] += tile.T @ (weights * (tile @ vectors))
            return
        if not self._sparse:
            from mvca_dask._kernels.sparse_products import GramSums  # numba is slow to import.

            parts = zip(self._panels, self._centres, self._totals, strict=True)
            self._sparse = [GramSums(*part) for part in parts]
        for sums in self._sparse:
            for place, tile in self._origin.shifted(block.rows):
                sums.add(tile, counts[place])

    def summary(self) -> Array:
        while self._sparse:
            self._sparse.pop().close()
        return self._totals


def _sums(origin: Centring, factors: Array, block: Block) -> Array:
    """Return a summary for `_centred_sums` of Σ√w·(x − m)fᵀ, given all the rows' (N, b) factors."""
    rows, n_vectors = block.rows, factors.shape[1]
    factors = factors[block.start : block.stop] * np.sqrt(block.counts)[:, None]
    summary = np.zeros((rows.shape[1] + 1, n_vectors))
    for place, tile in origin.shifted(rows, n_vectors):
        summary[:-1] += tile.T @ factors[place]
    if sp.issparse(rows):
        summary[-1] = factors.sum(axis=0)
    return summary


def _scores(origin: Centring, vectors: Array, block: Block) -> list[Array]:
    """Return √w·(x − m)ᵀV for each row, in a list so that the blocks' results concatenate."""
    return [project(origin, vectors, block) * np.sqrt(block.counts)[:, None]]

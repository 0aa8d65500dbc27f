"""A block Krylov solver that takes one pass a step, for matrices with both sides large.

It keeps an orthonormal basis V and its image under the covariance C, and extends V by the
residuals of the leading Ritz pairs that have not converged. The mean m is always V's first row.
So mmᵀ is added only in the small projected problem, where `eigen` can do it without loss, and
the Ritz vectors' mean vector values sum to ‖m‖² exactly. What the pairs that have not converged
hold of that sum bounds the value of every axis not yet seen, which is MVCA's proof.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, tile_rows, tiles
from mvca_dask._methods.spectral import eigen
from mvca_dask._methods.spectral.moments import column_moments
from mvca_dask._methods.spectral.problem import Columns, Eigenpairs, Problem, Solution, signed
from mvca_dask._solvers.resuming import resume

LARGEST_BASIS = 1024
# Residuals are relative to their own eigenvalue, or to this share of the variance if that is more.
SMALL_EIGENVALUE = 1e-5


@dataclass(frozen=True)
class Limits:
    #: The vectors multiplied in a pass, and the most that the basis may hold.
    block: int
    basis: int
    tol: float
    max_iter: int


def limits(n_columns: int, problem: Problem, budget: int, tol: float, max_iter: int) -> Limits:
    """Size the block and the basis so that `needs` takes about two thirds of the budget."""
    vectors = budget // (8 * n_columns)
    least = (problem.count or 8) + 2
    # A block of k vectors finds every copy of a tied eigenvalue that the top k can hold. Where
    # the axes needed may be many more, a larger one saves passes.
    wanted = 16 if problem.count and not problem.by_mean else 32
    block = min(max(wanted, least + 5), vectors // 36)
    # Sparse products take eight vectors at a time.
    block = min(block - block % 8 or 4, n_columns)
    basis = min(max(LARGEST_BASIS, 6 * block, 3 * least), (2 * vectors // 3 - 10 * block) // 2)
    # The projected matrices count too, where the columns are few.
    basis = min(basis, int(np.sqrt(budget / 200)))
    return Limits(block, min(max(basis, least + 3 * block), n_columns), tol, max_iter)


def needs(n_columns: int, limits: Limits) -> Needs:
    block = 8 * n_columns * limits.block
    return Needs(
        task=SCRATCH_BYTES // 2 + 24 * n_columns * max(limits.block, 8),
        summary=block,
        row=200,
        driver=16 * n_columns * limits.basis + 5 * block + 40 * limits.basis**2,
        advice=f"The Krylov solver holds at least {2 * limits.basis} vectors of {n_columns} "
        "values; ask for fewer components.",
    )


class _Basis:
    """Orthonormal rows V, their images VC, and the projected matrix VCVᵀ."""

    def __init__(self, capacity: int, n_columns: int) -> None:
        self._vectors, self._images = np.empty((2, capacity, n_columns))
        self.projected = np.empty((0, 0))

    def __len__(self) -> int:
        return len(self.projected)

    @property
    def vectors(self) -> Array:
        return self._vectors[: len(self)]

    @property
    def images(self) -> Array:
        return self._images[: len(self)]

    def extend(self, vectors: Array, images: Array) -> None:
        old, new = len(self), len(self) + len(vectors)
        self._vectors[old:new], self._images[old:new] = vectors, images
        self.projected = np.pad(self.projected, (0, len(vectors)))
        self.projected[old:] = images @ self.vectors.T
        self.projected = np.tril(self.projected) + np.tril(self.projected, -1).T

    def residuals(self, ritz: Array) -> Array:
        residuals = ritz @ self.images
        residuals -= (ritz @ self.projected) @ self.vectors
        return np.asarray(residuals)

    def shrink(self, ritz: Array) -> None:
        """Keep only the first row and the span of some Ritz vectors."""
        turn = np.zeros((len(ritz) + 1, len(self)))
        turn[0, 0] = 1
        turn[1:, 1:] = np.linalg.qr(ritz[:, 1:].T)[0].T
        for array in (self.vectors, self.images):
            for place in tiles(array.shape[1], 1024):
                array[: len(turn), place] = turn @ array[:, place]
        self.projected = turn @ self.projected @ turn.T

    def orthonormal(self, block: Array, rng: np.random.Generator) -> Array:
        """Return as many new directions, with random ones for those that the block lacks."""
        block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), np.finfo(float).tiny)
        for _ in range(8):
            block -= (block @ self.vectors.T) @ self.vectors
            lengths, turn = np.linalg.eigh(block @ block.T)
            lost = lengths < 1e-13
            block = (turn / np.sqrt(np.maximum(lengths, 1e-13))).T @ block
            if lengths[0] > 0.5:
                break
            block[lost] = rng.standard_normal((lost.sum(), block.shape[1])) / block.shape[1] ** 0.5
        return block


def solve(context: Context, problem: Problem, limits: Limits, seed: int) -> Solver[Solution]:
    n_columns = context.shape[1]
    basis = _Basis(limits.basis, n_columns)
    if (state := (yield from resume(context))) is not None:
        columns = Columns(float(state["weight"]), state["mean"], state["variance"])
        step, seed = int(state["step"]), int(state["seed"])
        basis.extend(state.pop("vectors"), state.pop("images"))
    else:
        columns = (yield Reduction(column_moments, phase="column means")).columns()
        step = 0
    spreads, mean = problem.spreads(columns), problem.origin_to_mean(columns)

    def grow(block: Array) -> Solver[None]:
        vectors = np.ascontiguousarray((block / spreads).T)
        summarise = partial(_multiply, columns.mean, vectors)
        images = yield Reduction(summarise, phase=f"Krylov step {step + 1}")
        basis.extend(block, images.T / (columns.weight * spreads))

    def snapshot() -> State:
        scalars = {"weight": columns.weight, "step": step, "seed": seed}
        arrays = {"mean": columns.mean, "variance": columns.variance}
        arrays |= {"vectors": basis.vectors, "images": basis.images}
        return arrays | {name: np.array(value) for name, value in scalars.items()}

    if step == 0:
        start = np.random.default_rng(seed).standard_normal((n_columns, limits.block))
        if mean.any():
            start[:, 0] = mean
        yield from grow(np.linalg.qr(start)[0].T)
        step = 1
    while True:
        context.save(snapshot)
        in_basis = np.zeros(len(basis))
        in_basis[0] = basis.vectors[0] @ mean
        pairs = eigen.of_covariance(basis.projected, in_basis)
        n_converged, block = _unconverged(basis, pairs, limits)
        n_proved, done = _proved(problem, pairs, columns, n_converged)
        complete = len(basis) == n_columns
        full = limits.basis < n_columns and n_converged + 2 * limits.block >= limits.basis
        if done or complete or full or step >= limits.max_iter:
            break
        if limits.basis < min(len(basis) + limits.block, n_columns):
            n_kept = max(n_converged + limits.block, (limits.basis + n_converged) // 2)
            basis.shrink(pairs.vectors[: min(n_kept, limits.basis - limits.block - 1)])
        rng = np.random.default_rng([seed, step])
        yield from grow(basis.orthonormal(block[: n_columns - len(basis)], rng))
        step += 1
    context.save(snapshot, force=True)

    n_known = min(max(n_converged, problem.count or 1), problem.most)
    chosen, _ = problem.choose(_leading(pairs, n_known), columns)
    ritz = pairs.vectors[chosen]
    residuals = np.linalg.norm(basis.residuals(ritz), axis=1) / (pairs.values[0] or 1)
    shortfall = ""
    if not (done or complete):
        shortfall = "max_iter" if step >= limits.max_iter else "basis"
    return Solution(
        columns,
        pairs.values[:n_known],
        np.square(pairs.along_mean[:n_known]),
        chosen,
        signed(ritz @ basis.vectors, pairs.along_mean[chosen] if problem.by_mean else None),
        residuals,
        n_proved if shortfall else len(chosen),
        shortfall,
        step,
    )


def _unconverged(basis: _Basis, pairs: Eigenpairs, limits: Limits) -> tuple[int, Array]:
    """Return how many leading pairs have converged, and the residuals of the next ones."""
    scale = np.maximum(pairs.values, SMALL_EIGENVALUE * np.trace(basis.projected))
    block = np.zeros((limits.block, basis.vectors.shape[1]))
    n_converged, n_found = len(basis), 0
    for place in tiles(len(basis), limits.block):
        residuals = basis.residuals(pairs.vectors[place])
        large = np.flatnonzero(np.linalg.norm(residuals, axis=1) > limits.tol * scale[place])
        large = large[: limits.block - n_found]
        if len(large):
            n_converged = min(n_converged, place.start + int(large[0]))
            block[n_found : n_found + len(large)] = residuals[large]
            n_found += len(large)
        if n_found == limits.block:
            break
    return n_converged, block


def _proved(
    problem: Problem, pairs: Eigenpairs, columns: Columns, n_converged: int
) -> tuple[int, bool]:
    """Return how many of the axes chosen are certain, and whether that is all that are wanted."""
    chosen, enough = problem.choose(_leading(pairs, n_converged), columns)
    n_proved = len(chosen)
    if problem.by_mean and problem.has_mean(columns):
        values = pairs.along_mean**2
        n_proved = int(np.count_nonzero(values[chosen] >= values[n_converged:].sum()))
    return n_proved, (enough and n_proved == len(chosen)) or n_converged >= problem.most


def _leading(pairs: Eigenpairs, count: int) -> Eigenpairs:
    return Eigenpairs(pairs.values[:count], pairs.vectors[:count], pairs.along_mean[:count])


def _multiply(mean: Array, vectors: Array, block: Block) -> Array:
    """Return Σw(x − m)(x − m)ᵀV, but for terms that sum to zero over all the rows."""
    rows, counts = block.rows, block.counts
    if sp.issparse(rows):
        from mvca_dask._methods.spectral.sparse import covariance_product

        return covariance_product(rows, counts, vectors, mean @ vectors)
    images = np.zeros(vectors.shape)
    for place in tiles(len(rows), tile_rows(8 * len(mean), 2 * vectors.shape[1])):
        tile = rows[place] - mean
        images += tile.T @ (counts[place, None] * (tile @ vectors))
    return images

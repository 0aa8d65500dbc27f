"""The N×N matrix, accumulated over slabs of columns.

Let A be the mean row above the centred rows, each of those times √(w/Σw). Then AᵀA is the
correlation matrix, AAᵀ has its eigenvalues, and Aᵀ takes the one's eigenvectors to the other's.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, tile_rows, tiles, with_values
from mvca_dask._methods.spectral import eigen
from mvca_dask._methods.spectral.moments import column_moments
from mvca_dask._methods.spectral.problem import Columns, Problem, Solution, signed


def needs(shape: tuple[int, int], n_axes: int, slab_bytes: int) -> Needs:
    square, axes = 8 * (shape[0] + 1) ** 2, 8 * n_axes * shape[1]
    return Needs(
        task=SCRATCH_BYTES + axes,
        summary=axes,
        # A slab and its product are held once, by whichever task ends the pass.
        driver=5 * square + 3 * axes + 2 * slab_bytes + 64 * shape[1],
        advice=f"The wide solver holds a few {shape[0]}×{shape[0]} matrices and the axes; "
        "solver='krylov' with fewer components holds less.",
    )


def solve(context: Context, problem: Problem, n_slabs: int) -> Solver[Solution]:
    n_rows, n_columns = context.shape
    gram = np.zeros((n_rows + 1, n_rows + 1))
    parts = []
    for number, slab in enumerate(tiles(n_columns, -(-n_columns // n_slabs)), 1):
        part, product = yield Reduction(
            _keep,
            phase=f"columns {number} of {n_slabs}",
            finish=partial(_slab_gram, problem),
            columns=None if n_slabs == 1 else slab,
        )
        parts.append(part)
        gram += product
        del product
    columns = Columns(
        parts[0].weight,
        np.concatenate([part.mean for part in parts]),
        np.concatenate([part.variance for part in parts]),
    )
    pairs = eigen.of_gram(gram, None if problem.by_mean else problem.count)
    chosen, _ = problem.choose(pairs, columns)
    vectors, values = pairs.vectors[chosen], pairs.values[chosen]
    residuals = eigen.residuals(gram, vectors, values) / (pairs.values[0] or 1)

    summarise = partial(_combine_rows, vectors[:, 1:] / np.sqrt(columns.weight), columns.mean)
    axes = (yield Reduction(summarise, phase="forming the axes")) / problem.spreads(columns)
    axes += np.outer(vectors[:, 0], problem.origin_to_mean(columns))
    # An eigenvalue of zero leaves its axis open: QR completes the others to an orthonormal set.
    axes[values <= 1e-14 * np.trace(gram[1:, 1:])] = 0
    order = np.argsort(chosen)
    basis, triangle = scipy.linalg.qr(axes[order].T, mode="economic", overwrite_a=True)
    axes[order] = (basis * np.where(triangle.diagonal() < 0, -1, 1)).T
    return Solution(
        columns,
        pairs.values[: problem.most],
        np.square(pairs.along_mean[: problem.most]),
        chosen,
        signed(axes, pairs.along_mean[chosen] if problem.by_mean else None),
        residuals,
        len(chosen),
    )


def _keep(block: Block) -> list[Block]:
    # A view of some columns would keep all the others alive.
    narrowed = not sp.issparse(block.rows) and not block.rows.flags.c_contiguous
    return [replace(block, rows=block.rows.copy() if narrowed else block.rows, memo=None)]


def _slab_gram(problem: Problem, blocks: list[Block]) -> tuple[Columns, Array]:
    slab = stack_blocks(blocks)
    rows = slab.rows
    columns = column_moments(slab).columns()
    spreads, mean = problem.spreads(columns), problem.origin_to_mean(columns)
    roots = np.sqrt(slab.counts / columns.weight)
    gram = np.zeros((len(slab) + 1, len(slab) + 1))
    if not sp.issparse(rows):
        for place in tiles(rows.shape[1], tile_rows(8 * len(slab), min(len(slab), 1024))):
            factor = np.empty((len(gram), place.stop - place.start))
            factor[0] = mean[place]
            np.subtract(rows[:, place], columns.mean[place], out=factor[1:])
            factor[1:] *= roots[:, None]
            factor[1:] /= spreads[place]
            gram += factor @ factor.T
        return columns, gram
    rows = with_values(rows, rows.data / spreads[rows.indices])
    centre = columns.mean / spreads
    transposed, body = rows.T.tocsr(), gram[1:, 1:]
    along = rows @ centre
    for place in tiles(len(slab), tile_rows(8 * len(slab))):
        centred = (
            (rows[place] @ transposed).toarray() - along - along[place, None] + centre @ centre
        )
        body[place] = centred * roots * roots[place, None]
    gram[0, 0] = mean @ mean
    gram[0, 1:] = gram[1:, 0] = roots * (rows @ mean - centre @ mean)
    return columns, gram


def _combine_rows(coefficients: Array, mean: Array, block: Block) -> Array:
    factors = coefficients[:, block.start : block.stop] * np.sqrt(block.counts)
    rows = block.rows
    if sp.issparse(rows):
        return np.asarray(factors @ rows - np.outer(factors.sum(axis=1), mean))
    axes = np.empty((len(factors), len(mean)))
    for place in tiles(len(mean), tile_rows(8 * len(block))):
        axes[:, place] = factors @ (rows[:, place] - mean[place])
    return axes

"""The N×N matrix AAᵀ of `operators`, accumulated over slabs of columns."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, tile_rows, tiles
from mvca_dask._methods.spectral import eigen
from mvca_dask._methods.spectral.centring import Origin
from mvca_dask._methods.spectral.moments import column_moments, mirrored
from mvca_dask._methods.spectral.operators import OverRows
from mvca_dask._methods.spectral.problem import Columns, Problem, Solution, signed


def needs(shape: tuple[int, int], n_axes: int, slab_bytes: int) -> Needs:
    square, axes = 8 * (shape[0] + 1) ** 2, 8 * n_axes * shape[1]
    return Needs(
        task=SCRATCH_BYTES + axes,
        summary=axes,
        row=16 * n_axes,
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
        parts[0].squared_weight,
    )
    count = None if problem.by_mean else problem.count
    pairs = eigen.of_projection(gram, np.ones(1), rooted=True, count=count)
    chosen, _ = problem.choose(pairs, columns)
    vectors, values = pairs.vectors[chosen], pairs.values[chosen]
    residuals = eigen.residuals(gram, vectors, values) / (pairs.values[0] or 1)
    axes = yield from OverRows(problem, columns, n_rows).axes(vectors, values)
    return Solution(
        "wide",
        columns,
        pairs.values[: problem.most],
        np.square(pairs.along_mean[: problem.most]),
        chosen,
        signed(axes, pairs.along_mean[chosen] if problem.follows_mean(columns) else None),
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
    # Imported here so that dense fits never wait for numba.
    from mvca_dask._methods.spectral.sparse import add_lower_products

    origin = Origin.at(columns.mean, columns.variance)
    rows = origin.shifted_whole(rows)
    # An empty first row stands for the mean's.
    starts = np.append(rows.indptr[:1], rows.indptr)
    by_column = sp.csc_array((rows.data, rows.indices, starts), (rows.shape[1], len(gram))).tocsr()
    add_lower_products(by_column, spreads**-2, gram)
    body, centre = mirrored(gram)[1:, 1:], origin.rest / spreads
    along = rows @ (centre / spreads) - centre @ centre / 2
    body -= along
    body -= along[:, None]
    body *= roots
    body *= roots[:, None]
    gram[0, 0] = mean @ mean
    gram[0, 1:] = gram[1:, 0] = roots * (rows @ (mean / spreads) - centre @ mean)
    return columns, gram

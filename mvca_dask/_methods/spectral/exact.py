"""The d×d matrix, accumulated in one pass.

The N×N matrix AAᵀ of `operators`, accumulated over slabs of columns.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, stack_blocks
from mvca_dask._core.passes import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, tile_rows, tiles
from mvca_dask._methods.spectral import proof
from mvca_dask._methods.spectral.centring import Origin
from mvca_dask._methods.spectral.moments import (
    FullMoments,
    Moments,
    column_moments,
    mirrored,
    product_rows,
)
from mvca_dask._methods.spectral.operators import OverRows
from mvca_dask._methods.spectral.problem import (
    Columns,
    Problem,
    Solution,
    of_covariance,
    of_projection,
    residual_norms,
    signed,
)

# Below this many multiplications, float32 products would save a few hundredths of a second.
LARGE_PRODUCT = 2**31
# float32 products err by about 1e-7 of the variances of their two columns, at random. So they
# resolve an eigenvalue that is at least this share of the variances of its axis's columns.
FLOAT32_RANGE = 1e-2


def tall_needs(n_columns: int) -> Needs:
    square = 8 * n_columns**2
    return Needs(
        task=SCRATCH_BYTES // 2
        + 2 * square
        + max(size * n_columns * product_rows(n_columns, size) for size in (4, 8)),
        summary=square,
        accumulates=True,
        driver=5 * square,
        advice=f"The tall solver holds a few {n_columns}×{n_columns} matrices; solver='krylov' "
        "does not.",
    )


def memory_of(moments: Moments) -> State:
    return {name: np.asarray(value) for name, value in vars(moments).items()}


def remembered(memory: State) -> Moments:
    """Return the moments in a model's memory. Release 0.1.0 took every weight as a count."""
    squared_weight = float(memory.get("squared_weight", memory["weight"]))
    return Moments(float(memory["weight"]), memory["mean"], memory["scatter"], squared_weight)


def solve_tall(
    context: Context,
    problem: Problem,
    is_float32: bool,
    complete: Callable[[Moments], Moments] = lambda moments: moments,
) -> Solver[Solution]:
    """Solve in one pass, or in two if float32 products turn out too coarse for the axes kept.

    `is_float32` says whether the rows are dense float32. `complete` may add other rows' moments.
    """
    n_rows, n_columns = context.shape
    # The last eigenvalues are often zero, or nearly.
    is_few = (problem.count or 0) <= n_columns // 2
    if is_float32 and is_few and not context.weighted and n_rows * n_columns**2 > LARGE_PRODUCT:
        moments = complete((yield from accumulate(n_columns, np.float32)))
        # Squares can leave float32's range.
        if 1e-20 < moments.scatter.diagonal().max() < np.inf:
            solution = from_moments(moments, problem)
            if _float32_resolves(solution, problem):
                return solution
            del solution
        del moments
    return from_moments(complete((yield from accumulate(n_columns))), problem)


def accumulate(n_columns: int, dtype: type = np.float64) -> Solver[Moments]:
    accumulator = partial(FullMoments, n_columns, dtype)
    moments: Moments = yield Reduction(accumulator=accumulator, phase="accumulating")
    return moments


def _float32_resolves(solution: Solution, problem: Problem) -> bool:
    columns, chosen = solution.columns, solution.chosen
    variances = columns.variance / problem.spreads(columns) ** 2
    if not (solution.values[chosen] >= FLOAT32_RANGE * (solution.axes**2 @ variances)).all():
        return False
    if not problem.follows_mean(columns):
        return True
    # Rounding mixes axes whose eigenvalues are close, and must not change which of them win.
    along = np.sqrt(solution.mean_values)
    errors = np.full(len(along), 4 * np.finfo(np.float32).eps * variances.max())
    doubt = proof.doubts(solution.values, along, errors)
    return len(proof.unbeaten(along, doubt, chosen)) == len(chosen)


def from_moments(moments: Moments, problem: Problem) -> Solution:
    columns = moments.columns()
    spreads = problem.spreads(columns)
    covariance = moments.scatter / (moments.weight * spreads)
    covariance /= spreads[:, None]
    mean = problem.origin_to_mean(columns)
    pairs = of_covariance(covariance, mean, None if problem.by_mean else problem.count)
    chosen, _ = problem.choose(pairs, columns)
    along_mean = pairs.along_mean[chosen] if problem.follows_mean(columns) else None
    axes = signed(pairs.vectors[chosen], along_mean)
    residuals = residual_norms(covariance, axes, pairs.values[chosen], mean)
    return Solution(
        "tall",
        columns,
        pairs.values[: problem.most],
        np.square(pairs.along_mean[: problem.most]),
        chosen,
        axes,
        residuals / (pairs.values[0] or 1),
        len(chosen),
        memory=memory_of(moments),
    )


def wide_needs(shape: tuple[int, int], n_axes: int, slab_bytes: int) -> Needs:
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


def solve_wide(context: Context, problem: Problem, n_slabs: int) -> Solver[Solution]:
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
    pairs = of_projection(gram, np.ones(1), rooted=True, count=count)
    chosen, _ = problem.choose(pairs, columns)
    vectors, values = pairs.vectors[chosen], pairs.values[chosen]
    residuals = residual_norms(gram, vectors, values) / (pairs.values[0] or 1)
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
    from mvca_dask._methods.spectral.moments import add_lower_products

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

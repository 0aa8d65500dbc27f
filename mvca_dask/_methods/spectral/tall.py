"""The d×d matrix, accumulated in one pass."""

from functools import partial

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._methods.spectral import eigen
from mvca_dask._methods.spectral.moments import Moments, full_moments, product_rows
from mvca_dask._methods.spectral.problem import Problem, Solution, signed

# Below this many multiplications, float32 products would save a few hundredths of a second.
LARGE_PRODUCT = 2**31


def needs(n_columns: int) -> Needs:
    square = 8 * n_columns**2
    return Needs(
        task=SCRATCH_BYTES // 2 + 2 * square + 8 * n_columns * product_rows(n_columns, 8),
        summary=square,
        driver=5 * square,
        advice=f"The tall solver holds a few {n_columns}×{n_columns} matrices; solver='krylov' "
        "does not.",
    )


def memory_of(moments: Moments) -> State:
    return {name: np.asarray(value) for name, value in vars(moments).items()}


def solve(context: Context, problem: Problem) -> Solver[Solution]:
    return from_moments((yield from accumulate(context, problem)), problem)


def accumulate(context: Context, problem: Problem) -> Solver[Moments]:
    n_rows, n_columns = context.shape
    n_accurate = None
    if n_rows * n_columns**2 > LARGE_PRODUCT and not problem.scaled:
        # MVCA may keep any axis, and a share may reach any.
        n_accurate = n_columns if problem.by_mean else problem.count or n_columns
    moments: Moments = yield Reduction(partial(full_moments, n_accurate), phase="accumulating")
    return moments


def from_moments(moments: Moments, problem: Problem) -> Solution:
    columns = moments.columns()
    spreads = problem.spreads(columns)
    covariance = moments.scatter / (moments.weight * spreads)
    covariance /= spreads[:, None]
    mean = problem.origin_to_mean(columns)
    pairs = eigen.of_covariance(covariance, mean, None if problem.by_mean else problem.count)
    chosen, _ = problem.choose(pairs, columns)
    axes = signed(pairs.vectors[chosen], pairs.along_mean[chosen] if problem.by_mean else None)
    residuals = eigen.residuals(covariance, axes, pairs.values[chosen], mean)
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

"""The d×d matrix, accumulated in one pass."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._methods.spectral import eigen, proof
from mvca_dask._methods.spectral.moments import FullMoments, Moments, product_rows
from mvca_dask._methods.spectral.problem import Problem, Solution, signed

# Below this many multiplications, float32 products would save a few hundredths of a second.
LARGE_PRODUCT = 2**31
# float32 products err by about 1e-7 of the variances of their two columns, at random. So they
# resolve an eigenvalue that is at least this share of the variances of its axis's columns.
FLOAT32_RANGE = 1e-2


def needs(n_columns: int) -> Needs:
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


def solve(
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
    pairs = eigen.of_covariance(covariance, mean, None if problem.by_mean else problem.count)
    chosen, _ = problem.choose(pairs, columns)
    along_mean = pairs.along_mean[chosen] if problem.follows_mean(columns) else None
    axes = signed(pairs.vectors[chosen], along_mean)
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

"""Which solver suits a matrix and a budget, by the time that each is expected to take.

The rates below are nanoseconds on one core with AVX2. Only their ratios matter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, MiB
from mvca_dask._methods.spectral import krylov, tall, wide
from mvca_dask._methods.spectral.problem import Problem, Solution

SOLVERS = ("auto", "tall", "wide", "krylov")
# A dense eigenproblem of this side takes some ten seconds, and grows with the cube.
LARGEST_DIRECT = 4096
LARGEST_BASIS = 1024
LARGEST_KEPT = 2048
#: The default `tol` where every pass reads a large matrix again.
LOOSE_TOL = 1e-5


@dataclass(frozen=True)
class Workload:
    """A matrix, and where it is to be fitted."""

    shape: tuple[int, int]
    sparse: bool
    itemsize: int
    nbytes: float
    #: Whether its blocks stay in memory from one pass to the next.
    cached: bool
    budget: int
    threads: int = 1
    #: Whether the tasks share the driver's process.
    local: bool = True
    #: The values that a pass is given, once columns have been chosen.
    entries: float = 0

    @property
    def is_reread(self) -> bool:
        return not self.cached and self.nbytes > 64 * MiB

    def passes(self, count: float) -> float:
        """Return the time that passes take before any arithmetic."""
        reading = 0 if self.cached else 2 * self.nbytes / self.threads
        return count * (reading + (1e6 if self.local else 5e7))


@dataclass(frozen=True)
class Candidate:
    needs: Needs
    solve: Callable[[Context], Solver[Solution]]
    nanoseconds: float
    #: Whether it makes several passes, and whether it has a state to checkpoint.
    rereads: bool = True
    iterates: bool = False


def candidates(
    name: str,
    problem: Problem,
    work: Workload,
    *,
    tol: float | None,
    max_iter: int | None,
    seed: int,
    checkpointed: bool = False,
) -> list[Candidate]:
    """Return the ways to solve, fastest first. The first that fits the budget is the one to use."""
    direct = {"tall": _tall(problem, work), "wide": _wide(problem, work)}
    if name in direct:
        return [direct[name]]
    # A checkpoint must resume under any budget, and the side would depend on that.
    sides = (False,) if checkpointed or not work.cached else (False, True)
    every = [_limits(problem, work, over_rows, tol, max_iter) for over_rows in sides]
    found = [_krylov(problem, work, limits, seed) for limits in every]
    if name == "auto":
        best = direct["tall" if work.shape[1] <= work.shape[0] else "wide"]
        if min(work.shape) <= LARGEST_DIRECT:
            found[:0] = [_hedged(problem, work, limits, seed, best) for limits in every]
        found[:0] = direct.values()
    return sorted(found, key=lambda candidate: candidate.nanoseconds)


def moments_are_cheap(work: Workload, candidate: Candidate) -> bool:
    """Whether forming the d×d matrix besides, for rows to come, would go unnoticed."""
    side = work.shape[1]
    pairs = work.entries**2 / work.shape[0] * (1 if work.sparse else 0.03) + 10 * side**2
    roomy = work.cached and side <= LARGEST_KEPT and 400 * side**2 <= work.budget
    return roomy and pairs <= max(0.1 * candidate.nanoseconds, 2e7)


def _tall(problem: Problem, work: Workload) -> Candidate:
    n_columns = work.shape[1]
    time = work.passes(1) + _direct_time(problem, work, n_columns, work.itemsize)
    solve = partial(tall.solve, problem=problem)
    return Candidate(tall.needs(n_columns), solve, time, rereads=False)


def _wide(problem: Problem, work: Workload) -> Candidate:
    n_slabs = min(int(work.nbytes // (work.budget / 8)) + 1, work.shape[1])
    n_axes = problem.count or problem.most // 2
    # One task multiplies each slab.
    time = _direct_time(problem, replace(work, threads=1), work.shape[0], 8)
    time += work.passes(n_slabs + 1) + _product_time(work, n_axes) / 2
    needs = wide.needs(work.shape, n_axes, int(work.nbytes / n_slabs))
    return Candidate(needs, partial(wide.solve, problem=problem, n_slabs=n_slabs), time)


def _direct_time(problem: Problem, work: Workload, side: int, itemsize: int) -> float:
    """Return the time to form a side×side matrix and to find its eigenpairs."""
    pairs = work.entries**2 * side / math.prod(work.shape)
    product = pairs * (1 if work.sparse else 0.0035 * itemsize) / work.threads
    few = not problem.by_mean and (problem.count or side) < side // 8
    return product + (0.04 * side + 40 if few else 0.08 * side + 100) * side**2


def _product_time(work: Workload, width: int) -> float:
    """Return the time to multiply the rows by vectors, and their transpose by the result."""
    entry = 5 * math.ceil(width / 8) if work.sparse else 1.2 + 0.14 * width
    return work.entries * entry / work.threads


def _n_steps(problem: Problem, width: int) -> float:
    """Return the steps that real spectra take, which decay slowly."""
    n_pairs = problem.count or min(problem.most / 4, 200)
    # MVCA's ten axes are commonly among the leading fifty.
    return 10 + 4 * n_pairs * (5 if problem.by_mean and problem.count else 1) / width


def _step_time(work: Workload, width: int, over_rows: bool, size: float) -> float:
    basis = work.shape[not over_rows] * size * (1 + 0.12 * width)
    vectors = width * (20 * work.shape[not over_rows] + 10 * work.shape[1])
    return work.passes(1 + over_rows) + _product_time(work, width) + basis + vectors


def _krylov_time(problem: Problem, work: Workload, width: int, over_rows: bool) -> float:
    steps = _n_steps(problem, width)
    size = min(steps * width, work.shape[not over_rows])
    time = steps * _step_time(work, width, over_rows, size / 2) + 600 * size**2
    return time + work.passes(1) + over_rows * _product_time(work, problem.count or 8) / 2


def _limits(
    problem: Problem, work: Workload, over_rows: bool, tol: float | None, max_iter: int | None
) -> krylov.Limits:
    """Size the block and the basis so that the driver takes about half of the budget."""
    dimension = work.shape[0] + 1 if over_rows else work.shape[1]
    least = (problem.count or 8) + 2
    # Sparse products take eight vectors at a time.
    widest = min(
        max(64 if problem.by_mean else 32, least + 12), work.budget // (256 * work.shape[1])
    )
    widths = [*range(8, widest + 1, 8)] or [4]
    # Where the cost is the passes, the widest block is best. Elsewhere the basis costs too.
    in_time = [w for w in widths if 2 * _n_steps(problem, w) <= (max_iter or math.inf)]
    width = widths[-1]
    if work.cached and in_time:
        width = min(in_time, key=lambda w: _krylov_time(problem, work, w, over_rows))
    width = min(width, dimension)

    capacity = max(LARGEST_BASIS, 6 * width, 3 * least)
    if problem.count and not problem.by_mean:
        # A restart costs PCA little, where it costs MVCA's proof much.
        capacity = min(capacity, max(8 * least, 32 * width))
    room = (work.budget // 2 - 40 * width * work.shape[1]) // (8 * dimension)
    # The projected matrices count too, where the dimensions are few.
    capacity = min(capacity, room, int(math.sqrt(work.budget / 200)))
    capacity = min(max(capacity, 2 * least + 3 * width), dimension)
    steps = _n_steps(problem, width)
    return krylov.Limits(
        width,
        capacity,
        (LOOSE_TOL if work.is_reread else krylov.STRICT_TOL) if tol is None else tol,
        max_iter or int(max(100, 8 * steps, 0 if work.is_reread else 4000 / width)),
        over_rows,
        patience=int(steps) if work.is_reread and max_iter is None else None,
        cheap_size=int(math.sqrt(_step_time(work, width, over_rows, steps * width / 2) / 160)),
    )


def _krylov(problem: Problem, work: Workload, limits: krylov.Limits, seed: int) -> Candidate:
    n_columns, dimension = work.shape[1], work.shape[not limits.over_rows]
    block, n_axes = 8 * n_columns * limits.width, problem.count or limits.capacity // 2
    # Over the rows, the axes are one more sum over the blocks.
    summary = 8 * n_columns * max(limits.width, n_axes * limits.over_rows)
    # The basis is freed before the axes are signed, which copies them twice.
    held = 8 * dimension * (limits.capacity + n_axes + 4 * limits.width) + 2 * block
    needs = Needs(
        task=SCRATCH_BYTES // 2 + 192 * n_columns + block * (2 if work.sparse else 3),
        summary=summary,
        row=200 + 16 * max(limits.width, n_axes) * limits.over_rows,
        driver=max(held, 24 * n_columns * n_axes) + 40 * limits.capacity**2,
        advice=f"The Krylov solver holds at least {limits.capacity} vectors of {dimension} "
        "values; ask for fewer components.",
    )
    solve = partial(krylov.solve, problem=problem, limits=limits, seed=seed)
    time = _krylov_time(problem, work, limits.width, limits.over_rows)
    # Some spectra take far longer, where the direct solvers' times are sure.
    return Candidate(needs, solve, 1.25 * time, iterates=True)


def _hedged(
    problem: Problem, work: Workload, limits: krylov.Limits, seed: int, direct: Candidate
) -> Candidate:
    """Return Krylov's solver, giving way to a direct one once it has taken as long as that will."""
    step = _step_time(work, limits.width, limits.over_rows, limits.capacity / 2)
    n_steps = max(direct.nanoseconds / step, 2 * _n_steps(problem, limits.width))
    limits = replace(limits, max_iter=min(limits.max_iter, int(n_steps)))
    first = _krylov(problem, work, limits, seed)

    def solve(context: Context) -> Solver[Solution]:
        solution = yield from first.solve(context)
        return (yield from direct.solve(context)) if solution.shortfall else solution

    larger = {
        name: max(getattr(first.needs, name), getattr(direct.needs, name))
        for name in ("task", "summary", "row", "driver")
    }
    return replace(first, needs=replace(first.needs, **larger), solve=solve)

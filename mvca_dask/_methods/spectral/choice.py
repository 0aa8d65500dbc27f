"""Which solver suits a matrix's shape and density, and how the Krylov solver uses the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mvca_dask._core.passes import Context, Needs, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, MiB
from mvca_dask._methods.spectral import Problem, Solution, exact, krylov
from mvca_dask._methods.spectral.operators import PANEL
from mvca_dask._solvers.sampling import SLACK

SOLVERS = ("auto", "tall", "wide", "krylov")
#: A dense eigenproblem of the first side takes a tenth of a second, and of the second about ten.
SMALL_DIRECT = 1024
LARGEST_DIRECT = 4096
#: The most columns for which a solver other than "tall" may keep the d×d matrix for `partial_fit`.
LARGEST_KEPT = 1400
#: For a stored matrix of more than this, the Krylov solver aims at few passes, not at few products.
LARGE_STORE = 64 * MiB
#: What the driver and each task hold for a column's mean, its spread and their temporaries.
COLUMN_BYTES = 80


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, int]
    sparse: bool
    is_dense_float32: bool
    nbytes: float
    #: The number of stored values in the columns that are kept.
    entries: float
    #: Whether it is read from somewhere, and whether its blocks then stay in memory.
    stored: bool
    cached: bool
    budget: int
    #: Whether the tasks share the driver's process.
    local: bool

    @property
    def is_large(self) -> bool:
        """This sets the default tolerance, so it must not depend on the budget."""
        return self.stored and self.nbytes > LARGE_STORE


@dataclass(frozen=True)
class Candidate:
    """A solver that is ready to run, if its needs fit the budget."""

    needs: Needs
    solve: Callable[[Context], Solver[Solution]]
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
    n_rows, n_columns = work.shape
    solve = partial(exact.solve_tall, problem=problem, is_dense_float32=work.is_dense_float32)
    tall = Candidate(exact.tall_needs(n_columns), solve, rereads=False)
    n_slabs = min(int(work.nbytes // (work.budget / 8)) + 1, n_columns)
    n_axes = problem.count or problem.most // 2
    needs = exact.wide_needs(work.shape, n_axes, int(work.nbytes / n_slabs))
    wide = Candidate(needs, partial(exact.solve_wide, problem=problem, n_slabs=n_slabs))
    if name in ("tall", "wide"):
        return [tall if name == "tall" else wide]
    # If N < d, vectors over the rows are shorter, but a step then takes two passes. That choice
    # depends on the budget, so it is not made for a checkpoint, which must resume under any.
    try_rows = n_rows < n_columns and work.cached and not checkpointed
    # In a small budget the engine's own needs count for more, so smaller bases are offered too.
    every = [
        _limits(problem, replace(work, budget=budget), over_rows, tol, max_iter)
        for budget in (work.budget, work.budget // 2, work.budget // 4)
        for over_rows in ((True, False) if try_rows else (False,))
    ]
    iterative = [_krylov(problem, work, limits, seed) for limits in every]
    if name == "krylov":
        return iterative
    # "tall" takes one pass and "wide" at least two, so "tall" serves for somewhat wide data too.
    is_tall = n_columns <= max(1.25 * n_rows, SMALL_DIRECT / 4)
    direct = [tall, wide] if is_tall else [wide, tall]
    if min(work.shape) <= LARGEST_DIRECT:
        iterative = [_with_fallback(first, direct[0]) for first in iterative] + iterative
    if _suits_tall(problem, work) if is_tall else _suits_wide(problem, work, n_slabs):
        return [direct[0], *iterative, direct[1]]
    return iterative + direct


def _suits_tall(problem: Problem, work: Workload) -> bool:
    """Whether d is small, or many axes are wanted, or the entries far outweigh the d×d matrix."""
    n_rows, side = work.shape
    if side <= max(SMALL_DIRECT, 8 * problem.n_pairs):
        return True
    # A sparse row's outer product grows as the square of its entries, and is not left to BLAS.
    has_long_rows = work.sparse and work.entries > 500 * n_rows
    return side <= LARGEST_DIRECT and side**3 <= 1000 * work.entries and not has_long_rows


def _suits_wide(problem: Problem, work: Workload, n_slabs: int) -> bool:
    """Whether N is small or many axes are wanted, and its slabs take no more passes than Krylov."""
    is_small = work.shape[0] <= max(SMALL_DIRECT, 8 * problem.n_pairs)
    return is_small and n_slabs <= _krylov_steps(problem, 16)


def moments_are_cheap(work: Workload) -> bool:
    """Whether also forming the d×d matrix, for `partial_fit`, takes only hundredths of a second."""
    side = work.shape[1]
    has_room = work.cached and side <= LARGEST_KEPT and 400 * side**2 <= work.budget
    return has_room and work.entries * side <= 2**30


def _krylov_steps(problem: Problem, width: int) -> float:
    """Estimate the steps that a block of this width takes on real data, whose spectra are flat."""
    n_steps = 10 + 4 * problem.n_pairs / width
    # MVCA's proof needs two steps or so for each axis, however wide the block.
    return max(n_steps, 2 * (problem.count or 0)) if problem.by_mean else n_steps


def _limits(
    problem: Problem, work: Workload, over_rows: bool, tol: float | None, max_iter: int | None
) -> krylov.Limits:
    """Give about half of the budget to the products of two tasks, and the rest to the basis."""
    if tol is None:
        tol = krylov.LOOSE_TOL if work.is_large else krylov.STRICT_TOL
    # `least` is the Ritz vectors that a restart must keep. A share is guessed to take 8 axes.
    n_columns, least = work.shape[1], (problem.count or 8) + 2
    dimension = work.shape[0] + 1 if over_rows else n_columns
    # Passes are saved by float32 and a sample. With few columns neither is needed, since the basis
    # soon spans them all.
    saves_passes = work.is_large and not over_rows and n_columns > 4 * max(64, least)
    # Some of the budget is left for reading, and for the columns' means and spreads.
    room = work.budget - min(work.budget // 4, 96 * MiB) - 3 * COLUMN_BYTES * n_columns

    def widest(itemsize: int) -> int:
        vector = n_columns * (itemsize + 2 * _task_bytes(work, itemsize))
        width = min(max(64, least + 12), int(0.55 * room // vector))
        return width - width % (PANEL[itemsize] if work.sparse else 8)

    itemsize = 4 if saves_passes and tol >= krylov.FLOAT32_TOL and widest(4) > 0 else 8
    width = max(widest(itemsize), 4)
    # A wide block needs the fewest passes. A narrow one needs the fewest products and the smallest
    # basis, so it is better where passes are cheap.
    narrow = 8 if work.sparse else 16
    if not problem.by_mean:
        narrow *= 1 + least // 128
    passes_are_cheap = work.cached and work.local and (over_rows or not work.is_large)
    if passes_are_cheap and 2 * _krylov_steps(problem, narrow) <= (max_iter or math.inf):
        width = min(width, narrow)
    width = min(width, dimension)

    room = min(room - 2 * width * n_columns * _task_bytes(work, itemsize), work.budget * 3 // 5)
    capacity = _capacity(problem, width, dimension, itemsize, room - itemsize * width * n_columns)
    n_steps = _krylov_steps(problem, width)
    # A step sweeps the entries and the basis. These are nanoseconds, as measured on two cores.
    step_time = 2e6 + (15 if work.sparse else 3) * work.entries
    step_time += dimension * min(n_steps * width, capacity)
    limits = krylov.Limits(
        width,
        capacity,
        tol,
        max_iter or int(max(100, 8 * n_steps, 0 if work.is_large else 4000 / width)),
        work.sparse,
        over_rows,
        balanced_size=int(math.sqrt(step_time / 160)),
    )
    if work.is_large and not work.cached and max_iter is None:
        limits = replace(limits, patience=krylov.PATIENCE)
    # Rows are sampled by length, which scaling or weights would change. The scales are not known
    # until the first pass has ended.
    if saves_passes and not problem.scaled and problem.roots is None:
        sample_bytes = min(work.nbytes / 16, work.budget / 10)
        limits = replace(limits, sample_entries=int(sample_bytes * work.entries / work.nbytes))
    if itemsize == 8:
        return limits
    # If float64 turns out to be needed, it must fit in the same memory.
    if 8 * dimension * (2 * least + 4 * width) > room:
        width = max(width // 2, 1)
    capacity = _capacity(problem, width, dimension, 8, room - 8 * width * n_columns)
    return replace(limits, in_float64=replace(limits, width=width, capacity=capacity))


def _capacity(problem: Problem, width: int, dimension: int, itemsize: int, room: int) -> int:
    """Return the rows of the basis: as many as help and fit `room`, but enough to make progress."""
    least = (problem.count or 8) + 2
    useful = max(1024, 8 * problem.n_pairs, 6 * width)
    if problem.count and not problem.by_mean:
        # A restart costs PCA little, so a smaller basis will do. It weakens MVCA's proof.
        useful = max(min(max(8 * least, 32 * width), 1024), 3 * least)
    # n rows take n·row bytes, and their projected matrices 40n². Solve that quadratic for n.
    row = itemsize * dimension
    fitting = int((math.sqrt(row**2 + 160 * max(room, 0)) - row) / 80)
    return min(max(min(useful, fitting), 2 * least + 3 * width), dimension)


def _task_bytes(work: Workload, itemsize: int) -> int:
    """Return what a task holds for each column and vector: a float64 total, and recent sums."""
    if work.sparse:
        return 8 if itemsize == 8 else 12
    # Also a tile of two rows for each vector, in float64 and again in float32.
    return 32 if itemsize == 8 else 36


def _krylov(problem: Problem, work: Workload, limits: krylov.Limits, seed: int) -> Candidate:
    needs = _krylov_needs(problem, work, limits)
    if limits.in_float64 is not None:
        needs = _larger(needs, _krylov_needs(problem, work, limits.in_float64))
    solve = partial(krylov.solve, problem=problem, limits=limits, seed=seed)
    return Candidate(needs, solve, iterates=True)


def _krylov_needs(problem: Problem, work: Workload, limits: krylov.Limits) -> Needs:
    n_columns, dimension = work.shape[1], work.shape[0 if limits.over_rows else 1]
    itemsize, n_axes = 8 if limits.in_float64 is None else 4, problem.count or limits.capacity // 2
    block = n_columns * max(limits.width, 8)
    basis = itemsize * dimension * limits.capacity + 40 * limits.capacity**2
    task, summary, row = block * _task_bytes(work, itemsize), 8 * block, 200
    if limits.over_rows:
        # The axes are one more sum over the blocks, and each block has a summary of its own.
        summary = max(summary, 8 * n_columns * n_axes)
        task, row = task + 8 * block + 2 * summary, row + 16 * max(limits.width, n_axes)
    sample_bytes = int(limits.sample_entries * work.nbytes / max(work.entries, 1))
    # Between passes: the summary and the images, or the axes as they leave the basis.
    results = max(8 * block + 2 * itemsize * block, itemsize * dimension * n_axes)
    return Needs(
        task=SCRATCH_BYTES // 2 + COLUMN_BYTES * n_columns + max(task, int(SLACK * sample_bytes)),
        summary=summary,
        accumulates=True,
        row=row,
        shared=itemsize * block,
        driver=max(basis, 2 * sample_bytes) + itemsize * block + COLUMN_BYTES * n_columns,
        # The basis is freed before the axes are signed, which copies them twice.
        peak=max(basis + results, 24 * n_columns * n_axes) + COLUMN_BYTES * n_columns,
        on_sample=sample_bytes and basis * 2 // 3 + sample_bytes + results,
        advice=f"The Krylov solver holds at least {limits.capacity} vectors of {dimension} "
        "values; ask for fewer components.",
    )


def _with_fallback(first: Candidate, direct: Candidate) -> Candidate:
    """Return a Krylov solver that hands over to a direct one if it falls short."""

    def solve(context: Context) -> Solver[Solution]:
        solution = yield from first.solve(context)
        if solution.shortfall:
            solution = yield from direct.solve(context)
        return solution

    needs = replace(_larger(first.needs, direct.needs), accumulates=direct.needs.accumulates)
    return replace(first, needs=needs, solve=solve)


def _larger(first: Needs, second: Needs) -> Needs:
    """Return the needs of two solvers that run one after the other."""
    names = ("task", "summary", "row", "shared", "driver", "peak", "on_sample")
    return replace(first, **{n: max(getattr(first, n), getattr(second, n)) for n in names})

"""Which solver suits a matrix, and how the Krylov solver shares out the budget.

A direct solver is chosen if it costs no more than the steps that Krylov's is likely to take.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mvca_dask._core.passes import Context, Needs, Solver
from mvca_dask._kernels.tiles import SCRATCH_BYTES, MiB
from mvca_dask._methods.spectral import krylov
from mvca_dask._methods.spectral.exact import solve_tall, solve_wide, tall_needs, wide_needs
from mvca_dask._methods.spectral.operators import PANEL
from mvca_dask._methods.spectral.problem import Problem, Solution
from mvca_dask._solvers.sampling import SLACK

SOLVERS = ("auto", "tall", "wide", "krylov")
# A dense eigenproblem of this side takes some ten seconds, and grows with the cube.
LARGEST_DIRECT = 4096
LARGEST_KEPT = 2048
LARGE_STORE = 64 * MiB
#: The default `tol` for a large stored matrix. The eigenvalues err by about its square, over their
#: relative distance from those outside the basis.
LOOSE_TOL = 1e-3
#: The strictest `tol` that is worth trying in float32.
FLOAT32_TOL = 1e-4
#: Where each step reads the matrix, MVCA gives up after so many that gain nothing.
PATIENCE = 12
#: What the driver and each task hold for a column's mean, its spread and their temporaries.
COLUMN_BYTES = 80
# Nanoseconds on two cores, from fits to word counts, gene counts and images. Only ratios matter.
STEP_NS = 2e6  # to start a pass
READ_NS = 1  # for each decoded byte
ENTRY_NS = {"sparse": 15, "dense": 3}  # for each entry in a Krylov step
PAIR_NS = {"sparse": 0.5, "dense": 0.012}  # for each product of two entries in a direct solver
EIGH_NS = 0.1  # times the cube of a dense eigenproblem's side


@dataclass(frozen=True)
class Workload:
    """A matrix, and where it is to be fitted."""

    shape: tuple[int, int]
    sparse: bool
    itemsize: int
    nbytes: float
    #: The values that a pass is given, once columns have been chosen.
    entries: float
    #: Whether it is read from somewhere, and whether its blocks then stay in memory.
    stored: bool
    cached: bool
    budget: int
    #: Whether the tasks share the driver's process.
    local: bool

    @property
    def is_large(self) -> bool:
        """Whether passes are to be saved. No budget changes this, nor so the default tolerance."""
        return self.stored and self.nbytes > LARGE_STORE

    @property
    def is_float32(self) -> bool:
        return not self.sparse and self.itemsize == 4

    @property
    def step_ns(self) -> float:
        reading = 0 if self.cached else self.nbytes * READ_NS
        return STEP_NS + reading + self.entries * ENTRY_NS["sparse" if self.sparse else "dense"]

    def product_ns(self, side: int) -> float:
        """Return the time to form the d×d or the N×N matrix."""
        n_pairs = self.entries**2 * side / math.prod(self.shape)
        return n_pairs * PAIR_NS["sparse" if self.sparse else "dense"]


@dataclass(frozen=True)
class Candidate:
    needs: Needs
    solve: Callable[[Context], Solver[Solution]]
    #: What it is likely to cost, in Krylov steps.
    n_steps: float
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
    # The basis is shorter over the rows if they are fewer, but a step then takes two passes. A
    # checkpoint must resume under any budget, and the side would depend on that.
    has_choice = work.shape[0] < work.shape[1] and work.cached and not checkpointed
    sides = (True, False) if has_choice else (False,)
    # In a small budget the engine's own needs count for more, so a smaller basis is on offer too.
    every = [
        _limits(problem, replace(work, budget=budget), over_rows, tol, max_iter)
        for budget in (work.budget, work.budget // 2, work.budget // 4)
        for over_rows in sides
    ]
    found = [_krylov(problem, work, limits, seed) for limits in every]
    if name == "krylov":
        return found
    best = min(direct.values(), key=lambda candidate: candidate.n_steps)
    if min(work.shape) <= LARGEST_DIRECT:
        found[:0] = [_hedged(problem, work, limits, seed, best) for limits in every]
    ordered = sorted(direct.values(), key=lambda candidate: candidate.n_steps)
    n_cheaper = sum(candidate.n_steps <= found[0].n_steps for candidate in ordered)
    return ordered[:n_cheaper] + found + ordered[n_cheaper:]


def moments_are_cheap(work: Workload, candidate: Candidate) -> bool:
    """Whether forming the d×d matrix besides, for rows to come, would go unnoticed."""
    side = work.shape[1]
    roomy = work.cached and side <= LARGEST_KEPT and 400 * side**2 <= work.budget
    # Each entry of the matrix is also cleared, mirrored and added up.
    time = 2 * work.product_ns(side) + 10 * side**2
    return roomy and time <= max(0.1 * candidate.n_steps * work.step_ns, 10 * STEP_NS)


def _tall(problem: Problem, work: Workload) -> Candidate:
    solve = partial(solve_tall, problem=problem, is_float32=work.is_float32)
    n_steps = _direct_steps(problem, work, work.shape[1])
    return Candidate(tall_needs(work.shape[1]), solve, n_steps, rereads=False)


def _wide(problem: Problem, work: Workload) -> Candidate:
    n_slabs = min(int(work.nbytes // (work.budget / 8)) + 1, work.shape[1])
    n_axes = problem.count or problem.most // 2
    needs = wide_needs(work.shape, n_axes, int(work.nbytes / n_slabs))
    # Each slab takes a pass, and is multiplied by one task. A last pass forms the axes.
    n_steps = 2 * _direct_steps(problem, work, work.shape[0]) + n_slabs
    return Candidate(needs, partial(solve_wide, problem=problem, n_slabs=n_slabs), n_steps)


def _direct_steps(problem: Problem, work: Workload, side: int) -> float:
    # LAPACK finds a few eigenvectors in half the time.
    is_few = not problem.by_mean and (problem.count or side) < side // 8
    return (work.product_ns(side) + EIGH_NS * side**3 / (1 + is_few)) / work.step_ns


def _krylov_steps(problem: Problem, width: int) -> float:
    """Return the steps that real spectra take, which decay slowly."""
    n_steps = 10 + 4 * problem.n_pairs / width
    # MVCA's proof needs two steps or so for each axis, however wide the block.
    return max(n_steps, 2 * (problem.count or 0)) if problem.by_mean else n_steps


def _limits(
    problem: Problem, work: Workload, over_rows: bool, tol: float | None, max_iter: int | None
) -> krylov.Limits:
    """Give up to half of the budget to the products of two tasks, and the rest to the basis."""
    if tol is None:
        tol = LOOSE_TOL if work.is_large else krylov.STRICT_TOL
    n_columns, least = work.shape[1], (problem.count or 8) + 2
    dimension = work.shape[0] + 1 if over_rows else n_columns
    # With few columns the basis soon spans them all, and is then exact.
    saves_passes = work.is_large and not over_rows and n_columns > 4 * max(64, least)
    # The remainder is for reading, and for the columns' means and spreads.
    room = work.budget - min(work.budget // 4, 96 * MiB) - 3 * COLUMN_BYTES * n_columns

    def widest(itemsize: int) -> int:
        vector = n_columns * (itemsize + 2 * _task_bytes(work, itemsize))
        width = min(max(64, least + 12), int(0.55 * room // vector))
        return width - width % (PANEL[itemsize] if work.sparse else 8)

    itemsize = 4 if saves_passes and tol >= FLOAT32_TOL and widest(4) > 0 else 8
    width = max(widest(itemsize), 4)
    # A narrow block needs the fewest products and the smallest basis, and a wide one the fewest
    # passes.
    narrow = (8 if work.sparse else 16) * (1 if problem.by_mean else 1 + least // 128)
    is_cheap = work.cached and work.local and (over_rows or not work.is_large)
    if is_cheap and 2 * _krylov_steps(problem, narrow) <= (max_iter or math.inf):
        width = min(width, narrow)
    width = min(width, dimension)
    room = min(room - 2 * width * n_columns * _task_bytes(work, itemsize), work.budget * 3 // 5)
    # Scaling would change which rows matter, and is not known until the first pass has ended.
    sample_bytes = min(work.nbytes / 16, work.budget / 10) * (saves_passes and not problem.scaled)
    n_steps = _krylov_steps(problem, width)
    capacity = _capacity(problem, width, dimension, itemsize, room - itemsize * width * n_columns)
    # A step also sweeps the basis, at about a nanosecond a value.
    step_ns = work.step_ns + dimension * min(n_steps * width, capacity)
    limits = krylov.Limits(
        width,
        capacity,
        tol,
        max_iter or int(max(100, 8 * n_steps, 0 if work.is_large else 4000 / width)),
        work.sparse,
        over_rows,
        patience=PATIENCE if work.is_large and not work.cached and max_iter is None else None,
        # A check takes 160 ns for each entry of the projected matrix.
        cheap_size=int(math.sqrt(step_ns / 160)),
        sample_entries=int(sample_bytes * work.entries / max(work.nbytes, 1)),
    )
    if itemsize == 8:
        return limits
    # Should float64 be needed, it has the same memory.
    if 8 * dimension * (2 * least + 4 * width) > room:
        width = max(width // 2, 1)
    capacity = _capacity(problem, width, dimension, 8, room - 8 * width * n_columns)
    return replace(limits, in_float64=replace(limits, width=width, capacity=capacity))


def _capacity(problem: Problem, width: int, dimension: int, itemsize: int, room: int) -> int:
    """Return the rows of the basis: as many as help and fit `room`, but enough to make progress."""
    least = (problem.count or 8) + 2
    useful = max(1024, 8 * problem.n_pairs, 6 * width)
    if problem.count and not problem.by_mean:
        # A restart costs PCA little, where it costs MVCA's proof much.
        useful = max(min(max(8 * least, 32 * width), 1024), 3 * least)
    # n rows take n·row bytes, and their projected matrices 40n².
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
    return Candidate(needs, solve, _krylov_steps(problem, limits.width), iterates=True)


def _krylov_needs(problem: Problem, work: Workload, limits: krylov.Limits) -> Needs:
    n_columns, dimension = work.shape[1], work.shape[not limits.over_rows]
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
        advice=f"The Krylov solver holds at least {limits.capacity} vectors of {dimension} "
        "values; ask for fewer components.",
    )


def _hedged(
    problem: Problem, work: Workload, limits: krylov.Limits, seed: int, direct: Candidate
) -> Candidate:
    """Return Krylov's solver, giving way to a direct one once it has taken as long as that will."""
    n_steps = max(direct.n_steps, 2 * _krylov_steps(problem, limits.width))
    max_iter = min(limits.max_iter, int(n_steps))
    in_float64 = limits.in_float64 and replace(limits.in_float64, max_iter=max_iter)
    first = _krylov(problem, work, replace(limits, max_iter=max_iter, in_float64=in_float64), seed)

    def solve(context: Context) -> Solver[Solution]:
        solution = yield from first.solve(context)
        return (yield from direct.solve(context)) if solution.shortfall else solution

    needs = replace(_larger(first.needs, direct.needs), accumulates=direct.needs.accumulates)
    return replace(first, needs=needs, solve=solve)


def _larger(first: Needs, second: Needs) -> Needs:
    """Return the needs of two solvers that run one after the other."""
    names = ("task", "summary", "row", "shared", "driver", "peak")
    return replace(first, **{n: max(getattr(first, n), getattr(second, n)) for n in names})

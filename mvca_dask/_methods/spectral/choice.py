"""Which solver suits a shape and a budget."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._methods.spectral import krylov, tall, wide
from mvca_dask._methods.spectral.problem import Problem, Solution

SOLVERS = ("auto", "tall", "wide", "krylov")
# A dense eigenproblem of this side takes some ten seconds, and grows with the cube.
LARGEST_DIRECT = 4096
MOST_SLABS = 32


@dataclass(frozen=True)
class Candidate:
    name: str
    needs: Needs
    solve: Callable[[Context], Solver[Solution]]


def candidates(
    name: str,
    problem: Problem,
    shape: tuple[int, int],
    *,
    matrix_bytes: float,
    budget: int,
    tol: float,
    max_iter: int,
    seed: int,
) -> list[Candidate]:
    """Return the solvers to try, best first. The first that fits the budget is the one to use."""
    n_rows, n_columns = shape
    n_slabs = min(int(matrix_bytes // (budget / 8)) + 1, n_columns)
    limits = krylov.limits(n_columns, problem, budget, tol, max_iter)
    solvers = {
        "tall": Candidate("tall", tall.needs(n_columns), partial(tall.solve, problem=problem)),
        "wide": Candidate(
            "wide",
            wide.needs(shape, problem.count or problem.most // 2, int(matrix_bytes / n_slabs)),
            partial(wide.solve, problem=problem, n_slabs=n_slabs),
        ),
        "krylov": Candidate(
            "krylov",
            krylov.needs(n_columns, limits),
            partial(krylov.solve, problem=problem, limits=limits, seed=seed),
        ),
    }
    if name != "auto":
        return [solvers[name]]
    direct = "tall" if n_columns <= n_rows else "wide"
    side = min(shape)
    few_wanted = (problem.count or 0) < side // 8
    if few_wanted and (side > LARGEST_DIRECT or (direct == "wide" and n_slabs > MOST_SLABS)):
        return [solvers["krylov"], solvers[direct]]
    return [solvers[direct], solvers["krylov"]]

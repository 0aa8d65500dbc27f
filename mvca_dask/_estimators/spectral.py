"""What MVCA and PCA share: choosing a solver and running it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import Array
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.passes import Context, Solver, counted
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import current_executor
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, NotConverged, conclude, numeric, weighted
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._matrix.matrix import Matrix, resolution, unshifted
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods.spectral.choice import (
    SOLVERS,
    Candidate,
    Workload,
    candidates,
    moments_are_cheap,
)
from mvca_dask._methods.spectral.exact import (
    accumulate,
    memory_of,
    remembered,
    solve_tall,
    tall_needs,
)
from mvca_dask._methods.spectral.moments import Moments
from mvca_dask._methods.spectral.problem import Problem, Solution

FIRST_DEFAULTS = {"tol": 1e-8, "max_iter": 100}
#: About how many square matrices a direct solver holds.
DIRECT_MATRICES = 9
REMEDIES = {
    "max_iter": "reached max_iter. Raise it",
    "stalled": "had stopped proving more, since the rest of the mean is spread thinly over very "
    "many axes. Ask for fewer components, or give max_iter to go on",
    "basis": "filled its basis. Raise mvca.memory if that is small, or ask for fewer components",
}


class SpectralEstimator(Estimator):
    def partial_fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        """Add rows in one pass, and become the model that a fit to all of them would give.

        It needs the d×d matrix of the rows so far, whatever `solver` says. A fit keeps that if its
        `solver_` was "tall", or if it is small.
        """
        is_new = not hasattr(self, "n_passes_")
        memory = {} if is_new else self._remembered()
        matrix = as_matrix(numeric(X)) if is_new else self._matrix_like_fit(X)
        shape = matrix.shape[0] + int(memory.get("n_rows", 0)), matrix.shape[1]
        problem = self._problem(shape, resolution(matrix))
        dataset, offset = self._dataset(matrix, problem, sample_weight)

        def complete(moments: Moments) -> Moments:
            moments = replace(moments, mean=moments.mean + offset)
            if memory:
                moments += remembered(memory)
            return moments

        def solver() -> Solver[Fitted]:
            context = Context(matrix.shape, dataset.weights is not None)
            solving = solve_tall(context, problem, _workload(dataset).is_float32, complete)
            return self._concluded(shape, problem, *(yield from counted(solving, matrix.shape[0])))

        needs = tall_needs(shape[1])
        advice = f"partial_fit holds a few {shape[1]}×{shape[1]} matrices. Fit all the rows anew."
        needs = replace(needs, driver=needs.driver + needs.summary, advice=advice)
        fitted = run_job(Job(type(self).__name__, dataset, needs, solver(), rereads=False))
        if is_new:
            conclude(self, matrix, fitted)
            return self
        return self._updated(fitted)

    def _problem(self, shape: tuple[int, int], resolution: float) -> Problem:
        raise NotImplementedError

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        # Release 0.1.0 recorded a shortfall only in its warnings.
        fell_short = any("Krylov" in note or "converged" in note for note in fitted["warnings"])
        return {"converged": not fell_short} | fitted

    def _dataset(
        self, matrix: Matrix, problem: Problem, sample_weight: Any
    ) -> tuple[Dataset, Array | float]:
        """Return the rows, less an offset if they are to be centred anyway, and that offset."""
        dataset = weighted(matrix, sample_weight)
        if not problem.centred:
            return dataset, 0.0
        rows, offset = unshifted(matrix)
        return replace(dataset, prepare=rows.prepare, fills=rows.fills), offset

    def _fitted(
        self, shape: tuple[int, int], problem: Problem, solution: Solution
    ) -> tuple[dict[str, Any], list[Warning]]:
        """Return the estimator's own fitted values, and its warnings."""
        raise NotImplementedError

    def _job(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        problem = self._problem(matrix.shape, resolution(matrix))
        dataset, offset = self._dataset(matrix, problem, sample_weight)
        solver, remembers = self._solver(dataset, problem)
        # A checkpoint records the defaults as release 0.1.0 had them.
        defaults = {
            name: old for name, old in FIRST_DEFAULTS.items() if getattr(self, name) is None
        }
        checkpoint = checkpoint_of(self, **defaults) if solver.iterates else None
        context = Context(matrix.shape, dataset.weights is not None, checkpoint)

        def solving() -> Solver[Fitted]:
            with checkpoint or nullcontext():
                solution, n_passes = yield from counted(solver.solve(context), matrix.shape[0])
            memory = solution.memory
            if remembers and not memory:
                memory = memory_of((yield from accumulate(matrix.shape[1])))
            columns = replace(solution.columns, mean=solution.columns.mean + offset)
            memory = memory and {**memory, "mean": columns.mean}
            solution = replace(solution, columns=columns, memory=memory)
            return self._concluded(matrix.shape, problem, solution, n_passes)

        return Job(type(self).__name__, dataset, solver.needs, solving(), solver.rereads)

    def _concluded(
        self, shape: tuple[int, int], problem: Problem, solution: Solution, n_passes: int
    ) -> Fitted:
        fitted, notes = self._fitted(shape, problem, solution)
        if solution.shortfall == "iterations":
            notes.append(
                NotConverged(
                    f"PCA had not converged after {solution.n_steps} iterations. "
                    "Raise max_iter, or tol."
                )
            )
        elif solution.shortfall:
            notes.append(NotConverged(_shortfall(solution, shape)))
        common = {
            "components": solution.axes,
            "n_components": len(solution.axes),
            "solver": solution.solver,
            "residuals": solution.residuals,
            "relative_error": relative_error(problem, solution),
            "n_iter": solution.n_steps,
            "converged": not solution.shortfall,
            "memory": solution.memory and {**solution.memory, "n_rows": np.array(shape[0])},
        }
        return Fitted(common | fitted, n_passes, notes)

    def _solver(self, dataset: Dataset, problem: Problem) -> tuple[Candidate, bool]:
        """Return the solver, and whether the moments are worth forming if it does not."""
        work = _workload(dataset)
        capacity = current_executor(dataset.in_memory).capacity()
        solvers = candidates(
            parameters.choice("solver", self.solver, SOLVERS),
            problem,
            work,
            tol=None if self.tol is None else parameters.number("tol", self.tol),
            max_iter=None if self.max_iter is None else parameters.count("max_iter", self.max_iter),
            seed=parameters.seed_from(self.random_state),
            checkpointed=self.checkpoint is not None,
        )
        refusals = []
        for solver in solvers:
            try:
                make_plan(dataset, solver.needs, capacity)
            except BudgetError as refusal:
                refusals.append((solver.needs.driver, refusal))
            else:
                return solver, moments_are_cheap(work, solver)
        raise min(refusals, key=lambda pair: pair[0])[1]


def _shortfall(solution: Solution, shape: tuple[int, int]) -> str:
    """Say what the Krylov solver left open, and what it would take to settle that."""
    direct = "tall" if shape[1] <= shape[0] else "wide"
    nbytes = format_bytes(8 * DIRECT_MATRICES * min(shape) ** 2)
    remedy = f"solver='{direct}', which needs about {nbytes} of mvca.memory."
    if solution.shortfall == "ties":
        return (
            "The axes are proved, but eigenvalue_ranks_ may be too low: an eigenvalue is repeated "
            f"more often than the Krylov solver could count. For true ranks use {remedy}"
        )
    k = len(solution.chosen)
    lack = f"Only {solution.n_proved} of the {k} axes are proved to be the right ones"
    if solution.n_proved == k:
        lack = f"The {k} axes found hold less than the share asked for"
    return (
        f"{lack}: after {solution.n_steps} steps the Krylov solver {REMEDIES[solution.shortfall]}, "
        f"or use {remedy}"
    )


def _workload(dataset: Dataset) -> Workload:
    selection = dataset
    capacity = current_executor(selection.in_memory).capacity()
    nbytes = selection.shape[0] * selection.own_row_bytes
    return Workload(
        selection.shape,
        selection.sparse,
        max(selection.dtype.itemsize, selection.source.dtype.itemsize),
        nbytes,
        entries=selection.shape[0] * selection.entries_per_row,
        stored=not selection.in_memory,
        # The rest of the budget goes to a basis, and to the blocks at work.
        cached=selection.in_memory or nbytes <= capacity.budget * capacity.processes / 3,
        budget=min(capacity.budget, memory_budget()),
        local=capacity.local,
    )


def relative_error(problem: Problem, solution: Solution) -> float:
    """Return the root of the share of the eigenvalues that is left out."""
    values, total = solution.values, problem.trace(solution.columns)
    left = total - values[solution.chosen].sum()
    if len(values) >= problem.most:
        left = np.delete(values, solution.chosen).sum()
    return float(np.sqrt(max(left, 0) / (total or 1)))


def left_over(kept: Array, rest: float) -> Array:
    """Return what the first 0, 1, …, k components leave of the total, with no cancellation."""
    return np.cumsum(np.append(kept, max(rest, 0.0))[::-1])[::-1]

"""What MVCA and PCA share: choosing a solver and running it."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.combining import counted
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.reduction import Context, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import current_executor
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.sharing import Job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, NotConverged, weighted
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.spectral.choice import SOLVERS, Candidate, Workload, candidates
from mvca_dask._methods.spectral.problem import Problem, Solution

FIRST_DEFAULTS = {"tol": 1e-8, "max_iter": 100}
REMEDIES = {
    "max_iter": "reached max_iter. Raise it",
    "stalled": "had stopped proving more, since the rest of the mean is spread thinly over very "
    "many axes. Ask for fewer components, or give max_iter to go on",
    "basis": "filled its basis. Raise mvca.memory if that is small, or ask for fewer components",
}


class SpectralEstimator(Estimator):
    def _problem(self, matrix: Matrix) -> Problem:
        raise NotImplementedError

    def _fitted(
        self, matrix: Matrix, problem: Problem, solution: Solution
    ) -> tuple[dict[str, Any], list[Warning]]:
        """Return the estimator's own fitted values, and its warnings."""
        raise NotImplementedError

    def _job(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        problem, dataset = self._problem(matrix), weighted(matrix, sample_weight)
        solver = self._solver(dataset, problem)
        # A checkpoint records the defaults as release 0.1.0 had them.
        defaults = {
            name: old for name, old in FIRST_DEFAULTS.items() if getattr(self, name) is None
        }
        checkpoint = checkpoint_of(self, **defaults) if solver.iterates else None
        context = Context(matrix.shape, dataset.weights is not None, checkpoint)
        solving = self._solve(matrix, context, problem, solver)
        return Job(type(self).__name__, dataset, solver.needs, solving, solver.rereads)

    def _solve(
        self, matrix: Matrix, context: Context, problem: Problem, solver: Candidate
    ) -> Solver[Fitted]:
        with context.checkpoint or nullcontext():
            solution, n_passes = yield from counted(solver.solve(context), matrix.shape[0])
        fitted, notes = self._fitted(matrix, problem, solution)
        if solution.shortfall:
            notes.append(
                NotConverged(
                    f"Only {solution.n_proved} of the {len(solution.chosen)} axes are proved to "
                    f"be the right ones: after {solution.n_steps} steps the Krylov solver "
                    f"{REMEDIES[solution.shortfall]}, or use solver='tall' or 'wide' if one fits."
                )
            )
        fitted |= {
            "components": solution.axes,
            "n_components": len(solution.axes),
            "solver": solution.solver,
            "residuals": solution.residuals,
            "n_iter": solution.n_steps,
        }
        return Fitted(fitted, n_passes, notes)

    def _solver(self, dataset: Dataset, problem: Problem) -> Candidate:
        selection, source = dataset.selection, dataset.selection.source
        capacity = current_executor(selection.in_memory).capacity()
        nbytes = selection.shape[0] * selection.row_bytes
        work = Workload(
            selection.shape,
            source.sparse,
            max(selection.dtype.itemsize, source.dtype.itemsize),
            nbytes,
            # The rest of the budget goes to a basis, and to the blocks at work.
            cached=selection.in_memory or nbytes <= capacity.budget * capacity.processes / 3,
            budget=min(capacity.budget, memory_budget()),
            threads=capacity.threads,
            local=capacity.local,
        )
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
                return solver
        raise min(refusals, key=lambda pair: pair[0])[1]


def resolution(matrix: Matrix) -> float:
    return float(np.finfo(matrix.dtype).eps)


def left_over(kept: Array, rest: float) -> Array:
    """Return what the first 0, 1, …, k components leave of the total, with no cancellation."""
    return np.cumsum(np.append(kept, max(rest, 0.0))[::-1])[::-1]

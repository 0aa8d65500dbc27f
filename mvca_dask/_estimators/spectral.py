"""What MVCA and PCA share: choosing a solver and running it."""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import current_executor
from mvca_dask._engine.plan import make_plan, row_bytes
from mvca_dask._engine.session import Session
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, NotConverged, weighted
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.spectral.choice import SOLVERS, Solver, candidates
from mvca_dask._methods.spectral.problem import Problem, Solution

REMEDIES = {
    "max_iter": "reached max_iter. Raise it",
    "basis": "filled its basis. Raise mvca.memory if that is small, or ask for fewer components",
}


class SpectralEstimator(Estimator):
    def _solve(
        self, matrix: Matrix, sample_weight: Any, problem: Problem
    ) -> tuple[Solution, dict[str, Any], int, list[Warning]]:
        """Return the solution, the fitted values that both estimators have, passes and warnings."""
        dataset = weighted(matrix, sample_weight)
        solver = self._solver(dataset, problem)
        with Session(
            dataset,
            solver.needs,
            name=type(self).__name__,
            cache=solver.name != "tall",
            checkpoint=self._checkpoint(matrix) if solver.name == "krylov" else None,
        ) as passes:
            solution = solver.solve(passes)
        notes: list[Warning] = []
        if solution.shortfall:
            notes.append(
                NotConverged(
                    f"Only {solution.n_proved} of the {len(solution.chosen)} axes are proved to "
                    f"be the right ones: after {solution.n_steps} steps the Krylov solver "
                    f"{REMEDIES[solution.shortfall]}, or use solver='tall' or 'wide' if one fits."
                )
            )
        fitted = {
            "components": solution.axes,
            "n_components": len(solution.axes),
            "solver": solver.name,
            "residuals": solution.residuals,
            "n_iter": solution.n_steps,
        }
        return solution, fitted, passes.n_passes, notes

    def _solver(self, dataset: Dataset, problem: Problem) -> Solver:
        selection, capacity = dataset.selection, current_executor().capacity()
        solvers = candidates(
            parameters.choice("solver", self.solver, SOLVERS),
            problem,
            selection.shape,
            matrix_bytes=selection.shape[0] * row_bytes(selection),
            budget=min(capacity.budget, memory_budget()),
            tol=parameters.number("tol", self.tol),
            max_iter=parameters.count("max_iter", self.max_iter),
            seed=parameters.seed_from(self.random_state),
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

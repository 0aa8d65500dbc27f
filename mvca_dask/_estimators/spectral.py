"""What MVCA, PCA and KernelECA share: choosing a solver, running it, and reporting its result.

MVCA and PCA each say what to solve, in `_problem`, and what a solution means, in `_describe`.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import Array
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.passes import Context, PassCounter, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.executors import current_executor
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import base, parameters
from mvca_dask._estimators.base import Estimator, Fitted, Model, NotConverged, PerRow, kept_sums
from mvca_dask._kernels.tiles import column_scales
from mvca_dask._matrix.aligned import column_weights
from mvca_dask._matrix.matrix import Matrix, resolution, unshifted
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._matrix.origin import note_rows
from mvca_dask._methods.spectral import Problem, Solution, choice, exact

#: What `_describe` returns: an estimator's own fitted values and warnings.
Described: TypeAlias = tuple[dict[str, Any], list[Warning]]

SAVED_VALUES = ("n_components", "solver", "n_iter", "converged")
#: A checkpoint identifies its fit with these in place of None, as they were in release 0.1.0.
CHECKPOINT_DEFAULTS = {"tol": 1e-8, "max_iter": 100}
#: About how many square matrices a direct solver holds.
DIRECT_MATRICES = 9
REMEDIES = {
    "max_iter": "reached max_iter. Raise it",
    "stalled": "had stopped proving more, since the rest of the mean is spread thinly over very "
    "many axes. Ask for fewer components, or give max_iter to go on",
    "basis": "filled its basis. Raise mvca.memory if that is small, or ask for fewer components",
}


def transform(self: Estimator, X: Any) -> PerRow:
    """Return the rows' scores on the axes, (n, k). Only PCA centres them."""
    matrix = self._matrix_like_fit(X)
    return note_rows(self._results_for(matrix)["scores"], matrix._samples)


def partial_fit(
    self: Model, X: Any, y: None = None, *, sample_weight: Any = None, feature_weight: Any = None
) -> Model:
    """Add rows in one pass, and become the model that a fit to all of them would give.

    It needs the d×d matrix of the rows so far, whatever `solver` says. A fit keeps that if its
    `solver_` was "tall", or if it is small.
    """
    if getattr(self, "_has_gaps", False):
        raise InputError("partial_fit cannot honour missing='ignore'. Fit all the rows anew.")
    is_new = not hasattr(self, "n_passes_")
    memory = {} if is_new else kept_sums(self, "Fit all the rows anew, with solver='tall'.")
    matrix = as_matrix(base.numeric(X)) if is_new else self._matrix_like_fit(X)
    n_earlier, (n_rows, n_columns) = int(memory.get("n_rows", 0)), matrix.shape
    if is_new:
        weights = column_weights(feature_weight, matrix)
    else:
        weights = base.kept_weights(self, feature_weight, matrix)
    problem = problem_of(self, n_earlier + n_rows, matrix, weights)
    dataset, offset = _rows_and_offset(matrix, problem, sample_weight)
    solve = partial(
        exact.solve_tall,
        problem=problem,
        is_dense_float32=_workload(dataset).is_dense_float32,
        earlier=exact.remembered(memory, offset) if memory else None,
    )
    needs = exact.tall_needs(n_columns)
    advice = f"partial_fit holds a few {n_columns}×{n_columns} matrices. Fit all the rows anew."
    needs = replace(needs, driver=needs.driver + needs.summary, advice=advice)
    solver = choice.Candidate(needs, solve, rereads=False)
    adding = job(self, dataset, problem, solver, weights, offset=offset, n_earlier=n_earlier)
    return self._set_fitted(run_job(adding), matrix if is_new else None)


def problem_of(model: Estimator, n_rows: int, matrix: Matrix, weights: Array) -> Problem:
    """Return what to solve. A column of weight zero adds no axis."""
    if getattr(model, "scale", False):
        matrix._recipe.check_keeps_scale("scale=True")
    problem: Problem = model._problem((n_rows, int(np.count_nonzero(weights))))
    return replace(problem, resolution=resolution(matrix), roots=column_scales(weights))


def roots_of(model: Estimator) -> Array:
    """Return the roots of a fitted model's column weights."""
    roots = column_scales(model.feature_weight_)
    return model.feature_weight_ if roots is None else roots


def plan(
    model: Estimator, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
) -> Job[Fitted]:
    """Plan a fit of MVCA or PCA, with the fastest solver that fits the budget."""
    weights = column_weights(feature_weight, matrix)
    problem = problem_of(model, matrix.shape[0], matrix, weights)
    dataset, offset = _rows_and_offset(matrix, problem, sample_weight)
    work = _workload(dataset)
    solver = _choose_solver(model, dataset, problem, work)
    checkpoint = None
    if solver.iterates:
        unset = {name: v for name, v in CHECKPOINT_DEFAULTS.items() if getattr(model, name) is None}
        checkpoint = parameters.checkpoint_of(model, feature_weight=problem.roots, **unset)
    keep_moments = choice.moments_are_cheap(work)
    return job(model, dataset, problem, solver, weights, checkpoint, offset, keep_moments)


def job(
    model: Estimator,
    dataset: Dataset,
    problem: Problem,
    solver: choice.Candidate,
    weights: Array,
    checkpoint: Any = None,
    offset: Array | float = 0.0,
    keep_moments: bool = False,
    n_earlier: int = 0,
) -> Job[Fitted]:
    """Return a job that runs the solver. `partial_fit` has `n_earlier` rows beside the dataset."""
    n_rows, n_columns = dataset.shape[0] + n_earlier, dataset.shape[1]

    def solving() -> Solver[Fitted]:
        passes = PassCounter()
        context = Context(dataset.shape, dataset.weights is not None, checkpoint)
        with checkpoint or nullcontext():
            solution = yield from solver.solve(context)
        n_passes, memory = passes.spent, solution.memory
        if keep_moments and not memory:
            memory = exact.memory_of((yield from exact.accumulate(n_columns, np.float64)))
        columns = replace(solution.columns, mean=solution.columns.mean + offset)
        own, notes = model._describe(problem, replace(solution, columns=columns), n_rows, weights)
        if solution.shortfall:
            notes.append(NotConverged(_shortfall(solution, (n_rows, n_columns))))
        common = {
            "components": solution.axes,
            "feature_weight": weights,
            "n_components": len(solution.axes),
            "solver": solution.solver,
            "residuals": solution.residuals,
            "relative_error": relative_error(problem, solution),
            "n_iter": solution.n_steps,
            "converged": not solution.shortfall,
            "memory": memory and memory | {"mean": columns.mean, "n_rows": np.array(n_rows)},
        }
        return Fitted(common | own | solution.filling, n_passes, notes)

    return Job(type(model).__name__, dataset, solver.needs, solving(), solver.rereads)


def _rows_and_offset(
    matrix: Matrix, problem: Problem, sample_weight: Any
) -> tuple[Dataset, Array | float]:
    """Return the rows to fit, and an offset that is still to be added to them.

    If the solver will centre them anyway, `standardize` need not, and sparse rows stay sparse.
    """
    dataset = base.weighted(matrix, sample_weight)
    if not problem.centred:
        return dataset, 0.0
    rows, offset = unshifted(matrix)
    return replace(dataset, prepare=rows.prepare, fills=rows.fills), offset


def _workload(dataset: Dataset) -> choice.Workload:
    capacity = current_executor(dataset.in_memory).capacity()
    nbytes = dataset.shape[0] * dataset.own_row_bytes
    itemsize = max(dataset.dtype.itemsize, dataset.source.dtype.itemsize)
    return choice.Workload(
        dataset.shape,
        dataset.sparse,
        is_dense_float32=not dataset.sparse and itemsize == 4,
        nbytes=nbytes,
        entries=dataset.shape[0] * dataset.entries_per_row,
        stored=not dataset.in_memory,
        # The rest of the budget goes to a basis, and to the blocks at work.
        cached=dataset.in_memory or nbytes <= capacity.budget * capacity.processes / 3,
        budget=min(capacity.budget, memory_budget()),
        local=capacity.local,
    )


def _choose_solver(
    model: Estimator, dataset: Dataset, problem: Problem, work: choice.Workload
) -> choice.Candidate:
    solvers = choice.candidates(
        parameters.choice("solver", model.solver, choice.SOLVERS),
        problem,
        work,
        tol=None if model.tol is None else parameters.number("tol", model.tol),
        max_iter=None if model.max_iter is None else parameters.count("max_iter", model.max_iter),
        seed=parameters.seed_from(model.random_state),
        checkpointed=model.checkpoint is not None,
    )
    capacity, refusals = current_executor(dataset.in_memory).capacity(), []
    for solver in solvers:
        try:
            make_plan(dataset, solver.needs, capacity)
        except BudgetError as refusal:
            refusals.append((solver.needs.driver, refusal))
        else:
            return solver
    # None fits, so report on the one that needs least.
    raise min(refusals, key=lambda pair: pair[0])[1]


def _shortfall(solution: Solution, shape: tuple[int, int]) -> str:
    if solution.shortfall == "iterations":
        return f"PCA had not converged after {solution.n_steps} iterations. Raise max_iter, or tol."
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


def relative_error(problem: Problem, solution: Solution) -> float:
    """Return √(the sum of the eigenvalues left out, over the sum of all)."""
    values, total = solution.values, problem.trace(solution.columns)
    left = total - values[solution.chosen].sum()
    if len(values) >= problem.most:
        left = np.delete(values, solution.chosen).sum()
    return float(np.sqrt(max(left, 0) / (total or 1)))


def with_converged(saved: dict[str, Any]) -> dict[str, Any]:
    """Add `converged` to values saved by release 0.1.0, which recorded it only in warnings."""
    fell_short = any("Krylov" in note or "converged" in note for note in saved["warnings"])
    return {"converged": not fell_short} | saved

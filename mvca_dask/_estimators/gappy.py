"""Planning a fit of PCA to rows with gaps."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from mvca_dask._core.combining import counted
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._estimators import parameters
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._methods.spectral.gappy import Gappy, known_columns
from mvca_dask._methods.spectral.problem import Problem, Solution
from mvca_dask._solvers import fitting
from mvca_dask._solvers.schedule import Schedule

SAMPLE_SIZE = 2**14
MOST_ITERATIONS = 1000


def needs_of(k: int, n_columns: int) -> Needs:
    summary = 8 * n_columns * (k + 2) ** 2
    advice = f"Gaps take a {k}×{k} matrix a column; try fewer components."
    return Needs(
        SCRATCH_BYTES + 3 * summary + 160 * n_columns, summary, 16 * k, 4 * summary, advice
    )


def plan(
    model: Any, dataset: Dataset, problem: Problem
) -> tuple[Needs, Solver[tuple[Solution, Any, int]]]:
    """The solver returns the axes, the columns' divisors, and its passes."""
    k, shape = problem.count, dataset.selection.shape
    if k is None or model.n_components is None or model.solver != "auto":
        raise InputError(
            "missing='ignore' needs a whole number as n_components, and solver='auto'."
        )
    tol = None if model.tol is None else parameters.number("tol", model.tol)
    most = (
        MOST_ITERATIONS if model.max_iter is None else parameters.count("max_iter", model.max_iter)
    )
    size = int(max(min(SAMPLE_SIZE, memory_budget() / 8 // dataset.row_bytes), 4 * k))
    rng = np.random.default_rng(parameters.seed_from(model.random_state))
    checkpoint = checkpoint_of(model)

    def solver() -> Solver[tuple[Solution, Any, int]]:
        columns = yield from known_columns()
        spreads = problem.spreads(columns)
        method = Gappy(k, columns.mean * problem.centred, spreads, problem.centred)
        context = Context(shape, dataset.weights is not None, checkpoint)
        with checkpoint or nullcontext():
            fit = fitting.fit(context, method, Schedule(1, tol, most, size), rng)
            run, n_passes = yield from counted(fit, shape[0])
        shortfall = "" if run.converged or tol == 0 else "iterations"
        solution = method.solution(run.model, run.totals)
        return (
            replace(solution, shortfall=shortfall, n_steps=len(run.history)),
            spreads,
            n_passes + 1,
        )

    needs = needs_of(k, shape[1])
    sample = int(2 * min(size, shape[0]) * dataset.row_bytes)
    return replace(needs, driver=needs.driver + sample), solver()

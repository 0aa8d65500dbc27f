"""Planning a fit of PCA to rows with gaps."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.combining import counted
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import Dataset
from mvca_dask._estimators import parameters
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._methods.spectral.gappy import known_columns, likeliest
from mvca_dask._methods.spectral.problem import Problem, Solution
from mvca_dask._solvers import fitting
from mvca_dask._solvers.schedule import Schedule

SAMPLE_SIZE = 2**14
MOST_ITERATIONS = 1000


def needs_of(k: int, n_columns: int) -> Needs:
    summary = 8 * n_columns * max((k + 2) ** 2, k + 10)
    advice = f"Gaps take a {k}×{k} matrix a column; try fewer components."
    return Needs(
        SCRATCH_BYTES + 3 * summary + 160 * n_columns, summary, 16 * k, 4 * summary, advice
    )


def plan(
    model: Any, dataset: Dataset, problem: Problem
) -> tuple[Needs, Solver[tuple[Solution, State, int]]]:
    """The solver returns the axes, the fitted values that fill gaps, and its passes."""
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
    schedule = Schedule(1, tol, most, size)
    seed = parameters.seed_from(model.random_state)
    checkpoint = checkpoint_of(model)

    def solver() -> Solver[tuple[Solution, State, int]]:
        columns, known_share = yield from known_columns()
        context = Context(shape, dataset.weights is not None, checkpoint)
        choosing = likeliest(context, problem, k, columns, known_share, size)
        method, n_first = yield from counted(choosing, shape[0])
        with checkpoint or nullcontext():
            fit = fitting.fit(context, method, schedule, np.random.default_rng(seed))
            run, n_passes = yield from counted(fit, shape[0])
            if "log_noise" not in run.model:
                # Release 0.1.0's checkpoint of a finished fit, by least squares, is only a start.
                going_on = fitting.loop_of(context, method, schedule).converge(run.model)
                run, n_more = yield from counted(going_on, shape[0])
                n_passes += n_more
        shortfall = "" if run.converged or tol == 0 else "iterations"
        shrunk = method.shrunk(run.model, run.totals, columns)
        closing = method.solution(
            shrunk, k, columns, problem.spreads(columns), np.random.default_rng(seed)
        )
        (solution, filling), n_more = yield from counted(closing, shape[0])
        solution = replace(solution, shortfall=shortfall, n_steps=len(run.history))
        return solution, filling, 1 + n_first + n_passes + n_more

    needs = needs_of(k, shape[1])
    sample = int(2 * min(size, shape[0]) * dataset.row_bytes)
    return replace(needs, driver=needs.driver + sample), solver()

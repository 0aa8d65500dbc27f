"""Unmixing."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import FitWarning
from mvca_dask._core.passes import Solver, counted
from mvca_dask._core.settings import memory_budget
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike
from mvca_dask._estimators.factors import (
    Factorisation,
    dataset_of,
    feature_weights,
    needs_of,
    objective_of,
)
from mvca_dask._estimators.old_iterative import Setup
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.nmf.objective import Objective
from mvca_dask._methods.unmixing.corners import DOUBTS, METHODS, Corners
from mvca_dask._solvers.old_iteration import Run

SAMPLE_SIZE = 2**17
# What a pass keeps of the rows: projected ones at random, and whole outliers.
MOST_POINTS, MOST_OUTLIERS = 2**14, 1024
REASONS = {
    "faint": "the last is no stronger than the noise. Try fewer",
    "no pure rows": "many rows lie outside the purest, which are mixtures too. Try "
    "method='min-volume'",
    "no faces": "no rows are pure, and few lack any one source, so the true ones may lie farther "
    "out",
    "poor fit": "those found leave over three times the error of as many principal axes. Try "
    "another method, or NMF",
    "more sources": "what is left over stands far above the noise. Try more",
}


class Unmixing(Factorisation):
    """The pure sources of rows that are mixtures, such as spectra or time-activity curves.

    Where NMF seeks the least error, this seeks the corners of the cloud of rows. `transform` gives
    the non-negative abundances that fit each row best. Rows of noise alone, and bad pixels, do not
    move the sources.

    Parameters
    ----------
    n_components : int, default 2
    method : {"auto", "anchors", "purified", "min-volume"}, default "auto"
        "anchors" averages a few of the most extreme rows, and suits sources that differ from row
        to row by noise alone. "purified" averages all the nearly pure rows, and suits sources that
        vary. "min-volume" fits the smallest simplex that noise allows, and needs no pure row.
        "auto" chooses by the rows' spectrum, and by how far they reach beyond the purest, but
        takes no method that fits far worse than another.
    negative : {"allow", "raise"}, default "allow"
        Whether X may have negative values, as noise gives. The sources never do.
    sum_to_one : bool, default False
        Make each row's abundances sum to 1.
    checkpoint, random_state
        As in :class:`KMeans`. The seed matters only if there are more rows than the sample holds.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        The sources, in the units of X, largest contribution first.
    method_ : str
    reconstruction_err_, feature_weight_, n_components_, n_passes_
        As in :class:`NMF`.

    Examples
    --------
    >>> X = [[4.0, 1.0, 0.0], [0.0, 1.0, 2.0], [2.0, 1.0, 1.0], [3.0, 1.0, 0.5]]
    >>> Unmixing(2).fit(X).components_.round(6)
    array([[4., 1., 0.],
           [0., 1., 2.]])
    """

    _KEY = "unmix"
    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "feature_weight": ("feature",),
    }
    _VALUES = ("n_components", "reconstruction_err", "method")

    def __init__(
        self,
        n_components: int = 2,
        method: str = "auto",
        *,
        negative: str = "allow",
        sum_to_one: bool = False,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.negative = negative
        self.sum_to_one = sum_to_one
        self.checkpoint = checkpoint
        self.random_state = random_state

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        k = parameters.count("n_components", self.n_components)
        parameters.count_or_share(k, matrix.shape)
        weights = feature_weights(feature_weight, matrix)
        objective = objective_of(self, matrix.shape, weights)
        dataset = dataset_of(self, matrix, sample_weight, None)
        schedule = self._schedule(dataset, k, SAMPLE_SIZE, extra=120 * k + 400)
        schedule = replace(schedule, max_iter=0)
        # A dozen surveys may wait to be merged, so each takes a small share of the budget.
        budget, point_bytes = memory_budget(), 8 * (k + 8)
        method = Corners(
            objective,
            k,
            method=parameters.choice("method", self.method, METHODS),
            n_points=min(MOST_POINTS, budget // 64 // point_bytes),
            n_outliers=int(np.clip(budget // 256 // dataset.row_bytes, 2 * k, MOST_OUTLIERS)),
        )
        needs = method.needs(needs_of(k, objective, dataset), matrix.shape, dataset.row_bytes)
        return Setup(matrix, dataset, method, schedule, needs, None, {"f": weights})

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        assert isinstance(setup.method, Corners)
        run, n_passes = yield from counted(setup.method.settle(run), setup.matrix.shape[0])
        own = yield from super()._fitted(setup, run)
        doubts = [
            FitWarning(f"These rows may not identify the sources: {REASONS[name]}.")
            # An earlier release's checkpoint has only the first three.
            for name, holds in zip(DOUBTS, run.model["doubts"], strict=False)
            if holds
        ]
        values = {**own.values, "method": METHODS[int(run.model["method"])]}
        notes = [*own.notes, *doubts]
        return replace(own, values=values, n_passes=own.n_passes + n_passes, notes=notes)

    def _arrangement(self, H: Array, usage: Array, objective: Objective) -> tuple[Array, Array]:
        return super()._arrangement(H, usage, objective)[0], np.ones(len(H))

"""Unmixing: the pure sources of rows that are mixtures."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from mvca_dask._core.errors import FitWarning
from mvca_dask._core.passes import PassCounter, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.session import Job
from mvca_dask._estimators import factors, parameters
from mvca_dask._estimators.base import Estimator, Fitted, PathLike
from mvca_dask._estimators.iterative import LARGEST_SPILL, Setup, with_sample_in_memory
from mvca_dask._matrix.aligned import column_weights
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods import unmixing
from mvca_dask._methods.nmf import Objective
from mvca_dask._methods.nmf.scoring import next_components
from mvca_dask._solvers.fitting import Run
from mvca_dask._solvers.method import Schedule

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


@dataclass(eq=False, repr=False)
class Unmixing(Estimator):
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
        "auto" chooses by the rows' spectrum and by the fits: see :doc:`sources`.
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
    _ARRAYS = factors.ARRAYS
    _VALUES = ("n_components", "reconstruction_err", "method")

    n_components: int = 2
    method: str = "auto"
    _: KW_ONLY
    negative: str = "allow"
    sum_to_one: bool = False
    checkpoint: PathLike | None = None
    random_state: Any = None

    transform = factors.transform
    shares = factors.shares
    inverse_transform = factors.inverse_transform
    residual_norms = factors.residual_norms
    score = factors.score
    rescale = factors.rescale
    __sklearn_tags__ = factors.tags
    _results_for = factors.results_for
    _objective = factors.checked_objective

    def _plan(self, matrix: Matrix, **fit_params: Any) -> Job[Fitted]:
        setup = with_sample_in_memory(self._setup(matrix, **fit_params))
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        checkpoint = parameters.checkpoint_of(self, **setup.fit_arrays)
        search: Any = setup.method

        def solver() -> Solver[Fitted]:
            context = replace(setup.context, checkpoint=checkpoint)
            passes = PassCounter()
            with checkpoint or nullcontext():
                run = yield from search.fit(context, setup.schedule.sample_size, rng)
            return _fitted(search.objective, run, passes.spent)

        return Job(type(self).__name__, setup.dataset, setup.total_needs, solver())

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        """Check the parameters. The result has a `CornerSearch` in the place of a `Method`."""
        k = parameters.count("n_components", self.n_components)
        parameters.count_or_share(k, matrix.shape)
        weights = column_weights(feature_weight, matrix)
        objective = self._objective(matrix.shape, weights)
        dataset = factors.dataset_of(objective, matrix, sample_weight)
        # A dozen surveys may wait to be merged, so each takes a small share of the budget.
        budget, point_bytes = memory_budget(), 8 * (k + 8)
        n_points = min(unmixing.MOST_POINTS, budget // 64 // point_bytes)
        n_outliers = int(np.clip(budget // 256 // dataset.row_bytes, 2 * k, unmixing.MOST_OUTLIERS))
        method = parameters.choice("method", self.method, unmixing.METHODS)
        search: Any = unmixing.CornerSearch(objective, k, method, n_points, n_outliers)
        # A row of the sample is held three times over, with its scores and their temporaries.
        row_bytes = 3 * dataset.row_bytes + 120 * k + 528
        size = max(min(unmixing.SAMPLE_SIZE, int(LARGEST_SPILL // dataset.row_bytes)), 4 * k)
        schedule = Schedule(1, None, 0, size, row_bytes=row_bytes, fewest_rows=4 * k)
        needs = search.needs(matrix.shape, dataset.row_bytes)
        return Setup(matrix, dataset, search, schedule, needs, fit_arrays={"f": weights})


def _fitted(objective: Objective, run: Run, n_passes: int) -> Fitted:
    H, every = run.model["H"], np.ones(len(run.model["H"]), bool)
    if (unweighted := objective.column_weights(H.shape[1]) == 0).any():
        # The abundances do not depend on these columns, which are fitted to them afterwards.
        H = np.where(unweighted, next_components(objective, H, run.totals, every), H)
    fitted = factors.fitted_factors(objective, run, H, every, sort=True, normalise=False)
    doubts = [
        FitWarning(f"These rows may not identify the sources: {REASONS[name]}.")
        # An earlier release's checkpoint has only the first three.
        for name, holds in zip(unmixing.DOUBTS, run.model["doubts"], strict=False)
        if holds
    ]
    values = {**fitted.values, "method": unmixing.METHODS[int(run.model["method"])]}
    return replace(fitted, values=values, n_passes=n_passes, notes=[*fitted.notes, *doubts])

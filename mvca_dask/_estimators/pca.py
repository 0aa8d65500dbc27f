"""Principal component analysis.

Planning a fit of PCA to rows with gaps.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State, rounding_of
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Context, Needs, Reduction, Solver, counted
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import Job, reduce_rows
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, NotConverged, PathLike, PerRow, weighted
from mvca_dask._estimators.saving import checkpoint_of
from mvca_dask._estimators.spectral import SpectralEstimator, left_over
from mvca_dask._kernels.tiles import SCRATCH_BYTES, unit_rows
from mvca_dask._matrix.matrix import Matrix, resolution, unshifted
from mvca_dask._methods import linear
from mvca_dask._methods.spectral.centring import Origin
from mvca_dask._methods.spectral.gappy import Filling, Standard, known_columns, likeliest
from mvca_dask._methods.spectral.problem import Problem, Solution
from mvca_dask._methods.spectral.rotation import ROTATIONS, rotation, variance_shares
from mvca_dask._solvers import fitting
from mvca_dask._solvers.method import Schedule
from mvca_dask._solvers.sampling import no_weight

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
    k, shape = problem.count, dataset.shape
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


NO_FILLING = {"fill_loadings": None, "fill_noise": None}
GAPS = {MAIN: Rule(missing=True)}


class PCA(SpectralEstimator):
    """Principal component analysis, exact for any shape. Sparse input is never made dense.

    Parameters
    ----------
    n_components : int or float, optional
        How many axes to keep, or, between 0 and 1, the share of the variance that they must
        hold. By default all.
    center : bool, default True
        Use the covariance, with the divisor N − 1. Otherwise use XᵀX/N. With weights, N is their
        sum, or the effective number of rows (Σw)²/Σw² if that is more.
    scale : bool, default False
        First divide each column by its standard deviation, as ``StandardScaler`` does, or by its
        root mean square if not centred. A column that is constant but for rounding stays constant.
    whiten : bool, default False
        Give the scores unit variance.
    missing : {"raise", "ignore"}, default "raise"
        "ignore" fits probabilistic PCA to the entries that are not NaN, in a pass for each
        iteration. Scores are those of the rows with their expected values in the gaps, so
        `inverse_transform` fills them. `tol` bounds the change in the log-likelihood of an entry.
    rotation : {"varimax", "promax"}, optional
        Rotate the loadings, so that each leans on few columns. Promax's power is 4.
    solver, tol, max_iter, checkpoint, random_state
        As in :class:`MVCA`.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        The axes, of unit length. The largest entry of each is positive. Rotated ones need not be
        at right angles.
    loadings_ : ndarray of shape (k, d)
        The axes times their scores' standard deviations.
    rotation_matrix_ : ndarray of shape (k, k)
        With `rotation`: the loadings are its transpose times those before the rotation.
    explained_variance_, singular_values_ : ndarray of shape (k,)
        The variance and the length of each column of scores, before any whitening.
    explained_variance_ratio_ : ndarray of shape (k,)
        Each axis's share of the total variance. Promax's scores are correlated, so each gets the
        share of the nearest uncorrelated ones, and their sum is as without a rotation.
    score_scale_ : ndarray of shape (k,)
        What `whiten` divides the scores by: their standard deviations, or 1 if that is rounding.
    mean_, scale_ : ndarray of shape (d,)
        What is subtracted from the columns, and what they are then divided by. Without `center`
        and `scale` these are zeros and ones.
    truncation_error_ : float
        The sum of the eigenvalues left out.
    noise_variance_ : float
        Their mean.
    relative_error_ : float
        The root of the share of the variance that is left out.
    fill_loadings_, fill_noise_ : ndarray of shape (at most k, d) and (d,), or None
        With ``missing="ignore"``: the loadings and the noise's deviations in the probabilistic
        model that fills the gaps, over `scale_`.
    solver_ : str
    residuals_ : ndarray of shape (k,)
        ‖Au − λu‖ as a share of the largest eigenvalue. A rotated axis has the sum of those of
        the eigenvectors in it, each times its coefficient.
    converged_ : bool
        Whether the solver, and any rotation, reached its tolerance.
    n_components_, n_samples_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> import numpy as np
    >>> X = np.array([[9.0, 1.0], [-9.0, 1.0], [0.0, 1.0]])
    >>> PCA(n_components=1).fit(X).explained_variance_.round(6)
    array([81.])
    """

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "explained_variance": ("component",),
        "explained_variance_ratio": ("component",),
        "singular_values": ("component",),
        "score_scale": ("component",),
        "residuals": ("component",),
        "mean": ("feature",),
        "scale": ("feature",),
    }
    _VALUES = (
        "n_components",
        "solver",
        "n_iter",
        "converged",
        "n_samples",
        "truncation_error",
        "noise_variance",
    )

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        center: bool = True,
        scale: bool = False,
        whiten: bool = False,
        missing: str = "raise",
        rotation: str | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.scale = scale
        self.whiten = whiten
        self.missing = missing
        self.rotation = rotation
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.checkpoint = checkpoint
        self.random_state = random_state

    def fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        """Find the axes of X, which is whatever :func:`open_matrix` takes, or its result."""
        return self._fit(X, sample_weight=sample_weight)

    def partial_fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        if self._has_gaps:
            raise InputError("partial_fit cannot honour missing='ignore'. Fit all the rows anew.")
        return super().partial_fit(X, sample_weight=sample_weight)

    @property
    def loadings_(self) -> Array:
        return np.asarray(self.components_ * np.sqrt(self.explained_variance_)[:, None])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "ignore"
        return tags

    @property
    def _has_gaps(self) -> bool:
        return parameters.choice("missing", self.missing, ("raise", "ignore")) == "ignore"

    def _job(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        if not self._has_gaps:
            return super()._job(matrix, sample_weight=sample_weight)
        problem = self._problem(matrix.shape, resolution(matrix))
        dataset = weighted(matrix, sample_weight, rules=GAPS)
        needs, solving = plan(self, dataset, problem)

        def solver() -> Solver[Fitted]:
            solution, filling, n_passes = yield from solving
            # The solution is in standard units already.
            plain = replace(problem, scaled=False)
            fitted = self._concluded(matrix.shape, plain, solution, n_passes)
            return replace(fitted, values={**fitted.values, **filling})

        return Job("PCA", dataset, needs, solver())

    def _problem(self, shape: tuple[int, int], resolution: float) -> Problem:
        most = min(shape)
        wanted: int | float = most
        if self.n_components is not None:
            wanted = parameters.count_or_share(self.n_components, shape)
        parameters.flag("whiten", self.whiten)
        if self.rotation is not None:
            parameters.choice("rotation", self.rotation, ROTATIONS)
        centred = parameters.flag("center", self.center)
        scaled = parameters.flag("scale", self.scale)
        return Problem(wanted, most, centred, scaled, resolution=resolution)

    def _fitted(
        self, shape: tuple[int, int], problem: Problem, solution: Solution
    ) -> tuple[dict[str, Any], list[Warning]]:
        columns, k, most = solution.columns, len(solution.chosen), problem.most
        n = columns.n_effective
        factor = n / (n - 1) if problem.centred and n > 1 + 1e-12 else 1.0
        kept, total = solution.values[:k], problem.trace(columns)
        left_out = solution.values[k:].sum() if len(solution.values) == most else total - kept.sum()
        truncation_error = factor * max(float(left_out), 0.0)
        varies = kept > _rounding_variances(problem, solution)
        fitted = {
            "mean": columns.mean if problem.centred else np.zeros(len(columns.mean)),
            "scale": problem.spreads(columns),
            "truncation_error": truncation_error,
            "noise_variance": truncation_error / max(most - k, 1),
            "n_samples": shape[0],
            **NO_FILLING,
        }
        variances, shares = kept, kept
        notes: list[Warning] = []
        if self.rotation is not None:
            # An axis with no variance has no loadings to turn.
            turn, converged = np.eye(k), True
            if varies.any():
                loadings = solution.axes[varies].T * np.sqrt(kept[varies])
                turn[np.ix_(varies, varies)], converged = rotation(loadings, self.rotation)
            mixing = turn.T * np.where(varies, np.sqrt(kept), 1)
            variances, shares = kept @ np.square(turn), variance_shares(kept, turn)
            fitted |= {
                "components": unit_rows(mixing) @ solution.axes,
                "residuals": np.abs(unit_rows(mixing)) @ solution.residuals,
                "rotation_matrix": turn,
            }
            if not converged:
                fitted["converged"] = False
                notes.append(NotConverged("The rotation had not converged. Try fewer components."))
        fitted |= {
            "explained_variance": factor * variances,
            "explained_variance_ratio": shares / (total or 1),
            "singular_values": np.sqrt(columns.weight * variances),
            "score_scale": np.sqrt(np.where(varies, factor * variances, 1)),
        }
        return fitted, notes

    def transform(self, X: Any) -> PerRow:
        """Return the scores, (n, k)."""
        return self._scores_for(X)

    def inverse_transform(self, X: Any) -> PerRow:
        """Return the rows, (n, d), that have the scores X."""
        return self._expand(self._scores(X), self._patterns(), self.mean_)

    def residual_norms(self, X: Any) -> PerRow:
        """Return each row's distance from its reconstruction, over its known entries."""
        dataset, offset, score, needs = self._scoring(self._matrix_like_fit(X))
        norms = partial(linear.residual_norms, score, self._patterns(), self._origin(offset))
        return self._per_row(dataset, norms, None, needs=needs)

    def score_samples(self, X: Any) -> PerRow:
        """Return each row's log-likelihood under probabilistic PCA."""
        dataset = self._matrix_like_fit(X)._dataset
        return self._per_row(dataset, self._log_density(), None, needs=self._scoring_needs())

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of the rows."""
        dataset = weighted(self._matrix_like_fit(X), sample_weight)
        summarise = partial(linear.weighted_sum, self._log_density())
        scoring = Reduction(summarise, phase="scoring")
        weight, total = reduce_rows(dataset, scoring, self._scoring_needs(), "PCA")
        if not weight:
            raise no_weight()
        return float(total / weight)

    def get_covariance(self) -> Array:
        """Return the covariance of the columns under probabilistic PCA, (d, d)."""
        check_is_fitted(self)
        (axes, variances), noise = self._principal(), self.noise_variance_
        scaled = (axes.T * (variances - noise)) @ axes + noise * np.eye(len(axes.T))
        return np.asarray(scaled * np.outer(self.scale_, self.scale_))

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance`, or its pseudo-inverse if it has none."""
        covariance, scales = self.get_covariance(), np.outer(self.scale_, self.scale_)
        return np.asarray(np.linalg.pinv(covariance / scales, hermitian=True) / scales)

    def _transform(self, matrix: Matrix) -> PerRow:
        dataset, _, score, needs = self._scoring(matrix)
        return self._per_row(dataset, score, self._width, needs=needs)

    def _scoring(
        self, matrix: Matrix
    ) -> tuple[Dataset, Array | float, Callable[[Block], Array], Needs | None]:
        """Return the rows less an offset, the offset, what scores them, and what that takes."""
        duals = self.components_ if self.rotation is None else np.linalg.pinv(self.components_).T
        duals = duals.T / self._score_spreads()
        if self._has_gaps:
            units = Standard(self.mean_, self.scale_)
            if self.fill_loadings_ is None:
                score = partial(units.least_squares, self._patterns() / self.scale_)
            else:
                axes = np.linalg.qr(self.components_.T)[0].T
                score = partial(
                    Filling(units, self.fill_loadings_, self.fill_noise_).scores, axes, duals
                )
            needs = replace(needs_of(*self.components_.shape), driver=0, summary=0)
            return replace(matrix._dataset, rules=GAPS), 0, score, needs
        axes = np.ascontiguousarray(duals / self.scale_[:, None])
        selection, offset = unshifted(matrix)
        return selection, offset, partial(linear.project, self._origin(offset), axes), None

    def _patterns(self) -> Array:
        """Return what one unit of each score adds to a row."""
        return np.asarray(self.components_ * self.scale_ * self._score_spreads()[:, None])

    def _principal(self) -> tuple[Array, Array]:
        """Return the axes and their variances, as they were before any rotation."""
        if self.rotation is None:
            return self.components_, self.explained_variance_
        back = np.linalg.pinv(self.rotation_matrix_).T
        loadings = back @ self.loadings_
        axes = unit_rows(back @ (self.components_ * self.score_scale_[:, None]))
        return axes, np.vecdot(loadings, loadings)

    def _saved_arrays(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        arrays = super()._saved_arrays()
        if self.rotation is not None:
            arrays["rotation_matrix"] = ("principal", "component"), self.rotation_matrix_
        if self.fill_loadings_ is not None:
            arrays["fill_loadings"] = ("factor", "feature"), self.fill_loadings_
            arrays["fill_noise"] = ("feature",), self.fill_noise_
        return arrays

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        if "score_scale" not in fitted:
            # As release 0.1.0 whitened.
            variances = fitted["explained_variance"]
            varies = variances > 1e-14 * variances[0] * self.center
            fitted["score_scale"] = np.sqrt(np.where(varies, variances, 1))
        return super()._restore(NO_FILLING | fitted, n_columns)

    def _left_over(self) -> Array:
        return left_over(self.explained_variance_, self.truncation_error_)

    def _truncate(self, k: int) -> None:
        self.truncation_error_: float = float(self._left_over()[k])
        n_left = min(self.n_samples_, self.n_features_in_) - k
        self.noise_variance_ = self.truncation_error_ / max(n_left, 1)
        super()._truncate(k)

    def _origin(self, offset: Array | float = 0.0) -> Origin:
        """Return the mean, with the columns' variances as the model has them."""
        kept = np.einsum("k,kd,kd->d", self.explained_variance_, self.components_, self.components_)
        return Origin.at(self.mean_ - offset, (kept + self.noise_variance_) * self.scale_**2)

    def _floored(self, variances: Any) -> Any:
        return np.maximum(variances, np.finfo(float).eps ** 2 * (self.explained_variance_[0] or 1))

    def _score_spreads(self) -> Array:
        return self.score_scale_ if self.whiten else np.ones(self._width)

    def _log_density(self) -> Callable[[Block], Array]:
        axes, variances = self._principal()
        floors = self._floored(variances), float(self._floored(self.noise_variance_))
        return partial(linear.log_density, self._origin(), self.scale_, axes, *floors)

    def _scoring_needs(self) -> Needs:
        return Needs(task=SCRATCH_BYTES + 3 * self.components_.nbytes, row=16 * self._width + 32)


def _rounding_variances(problem: Problem, solution: Solution) -> Array:
    """Return the variance that rounding alone could give each axis."""
    columns, spreads = solution.columns, problem.spreads(solution.columns)
    variances = columns.variance / spreads**2
    of_values = solution.axes**2 @ rounding_of(columns.mean / spreads, problem.resolution) ** 2
    of_values += solution.axes**2 @ variances * problem.resolution**2
    # Two solvers mix the columns, so the largest variance sets their error. The others keep each
    # column to its own precision.
    if solution.solver in ("wide", "krylov"):
        of_solver = 1e-14 * min(solution.values[0], variances.sum())
    else:
        of_solver = 1e-13 * solution.axes**2 @ variances
    return np.asarray(of_values + of_solver + 1e-26 * solution.values[0])

"""Principal component analysis."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, rounding_of
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.session import Job, reduce_rows
from mvca_dask._estimators import base, parameters, spectral
from mvca_dask._estimators.base import Estimator, Fitted, PathLike, PerRow
from mvca_dask._kernels.tiles import SCRATCH_BYTES, unit_rows
from mvca_dask._matrix.aligned import column_weights
from mvca_dask._matrix.matrix import Matrix, unshifted
from mvca_dask._methods import linear
from mvca_dask._methods.spectral import Problem, Solution, gappy
from mvca_dask._methods.spectral.choice import Candidate
from mvca_dask._methods.spectral.rotation import ROTATIONS, rotation, variance_shares
from mvca_dask._solvers.method import Schedule
from mvca_dask._solvers.sampling import no_weight

NO_FILLING = {"fill_loadings": None, "fill_noise": None}
ALLOW_NAN = {MAIN: Rule(missing=True)}


@dataclass(repr=False, eq=False)
class PCA(Estimator):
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
        Rotate the loadings, so that each is large in only a few columns. Promax's power is 4.
    solver, tol, max_iter, checkpoint, random_state
        As in :class:`MVCA`.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        The axes of the scaled and weighted columns, of unit length. The largest entry of each is
        positive. Rotated ones need not be at right angles. For maps or curves in the units of X,
        use `inverse_transform` or :meth:`Matrix.regress`.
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
    feature_weight_ : ndarray of shape (d,)
        The columns are multiplied by its root, last of all. One of weight zero is reconstructed
        by its regression on the scores. It has no part in `score`, and its noise has no bound.
    truncation_error_, noise_variance_ : float
        The sum and the mean of the eigenvalues left out.
    relative_error_ : float
        The root of the share of the variance that is left out.
    fill_loadings_, fill_noise_ : ndarray of shape (at most k, d) and (d,), or None
        With ``missing="ignore"``: the loadings and the noise's deviations in the probabilistic
        model that fills the gaps, in scaled and weighted units.
    solver_, residuals_, n_components_, n_iter_, n_passes_
        As in :class:`MVCA`. A rotated axis's residual is the sum of those of the eigenvectors in
        it, each times its coefficient.
    converged_ : bool
        Whether the solver, and any rotation, reached its tolerance.
    n_samples_ : int

    Examples
    --------
    >>> import numpy as np
    >>> X = np.array([[9.0, 1.0], [-9.0, 1.0], [0.0, 1.0]])
    >>> PCA(n_components=1).fit(X).explained_variance_.round(6)
    array([81.])
    """

    n_components: int | float | None = None
    _: KW_ONLY
    center: bool = True
    scale: bool = False
    whiten: bool = False
    missing: str = "raise"
    rotation: str | None = None
    solver: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "explained_variance": ("component",),
        "explained_variance_ratio": ("component",),
        "singular_values": ("component",),
        "score_scale": ("component",),
        "residuals": ("component",),
        "mean": ("feature",),
        "scale": ("feature",),
        "rotation_matrix": ("principal", "component"),
        "fill_loadings": ("factor", "feature"),
        "fill_noise": ("feature",),
    }
    _VALUES = (*spectral.SAVED_VALUES, "n_samples", "truncation_error", "noise_variance")

    partial_fit = spectral.partial_fit
    transform = spectral.transform

    @property
    def loadings_(self) -> Array:
        return np.asarray(self.components_ * np.sqrt(self.explained_variance_)[:, None])

    def inverse_transform(self, X: Any) -> PerRow:
        """Return the rows, (n, d), that have the scores X."""
        check_is_fitted(self)
        return base.reconstruct(self, X, self._patterns(), self.mean_)

    def residual_norms(self, X: Any) -> PerRow:
        """Return each row's distance from its reconstruction, unweighted and without its gaps."""
        dataset, offset, score, needs = self._scoring(self._matrix_like_fit(X))
        norms = partial(linear.residual_norms, score, self._patterns(), self._origin(offset))
        return base.apply_to_rows(self, dataset, norms, None, needs=needs)

    def score_samples(self, X: Any) -> PerRow:
        """Return each row's log-likelihood under probabilistic PCA."""
        dataset = self._matrix_like_fit(X)._dataset
        log_density, needs = self._log_density()
        return base.apply_to_rows(self, dataset, log_density, None, needs=needs)

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of the rows."""
        dataset = base.weighted(self._matrix_like_fit(X), sample_weight)
        log_density, needs = self._log_density()
        scoring = Reduction(partial(linear.weighted_sum, log_density), phase="scoring")
        weight, total = reduce_rows(dataset, scoring, needs, "PCA")
        if not weight:
            raise no_weight()
        return float(total / weight)

    def get_covariance(self) -> Array:
        """Return the covariance of the columns under probabilistic PCA, (d, d)."""
        check_is_fitted(self)
        (axes, variances), noise = self._principal(), self.noise_variance_
        scaled = (axes.T * (variances - noise)) @ axes + noise * np.eye(len(axes.T))
        return np.asarray(scaled * np.outer(self._spreads, self._spreads))

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance`, or its pseudo-inverse if it has none."""
        covariance, scales = self.get_covariance(), np.outer(self._spreads, self._spreads)
        return np.asarray(np.linalg.pinv(covariance / scales, hermitian=True) / scales)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "ignore"
        return tags

    @property
    def _has_gaps(self) -> bool:
        return parameters.choice("missing", self.missing, ("raise", "ignore")) == "ignore"

    @property
    def _spreads(self) -> Array:
        """What the columns are divided by, to scale them and then to weigh them."""
        return np.asarray(self.scale_ / spectral.roots_of(self))

    def _plan(self, matrix: Matrix, **fit_params: Any) -> Job[Fitted]:
        if not self._has_gaps:
            return spectral.plan(self, matrix, **fit_params)
        weights = column_weights(fit_params.get("feature_weight"), matrix)
        problem = spectral.problem_of(self, matrix.shape[0], matrix, weights)
        dataset = base.weighted(matrix, fit_params.get("sample_weight"), rules=ALLOW_NAN)
        k, shape = problem.count, dataset.shape
        if k is None or self.n_components is None or self.solver != "auto":
            raise InputError(
                "missing='ignore' needs a whole number as n_components, and solver='auto'."
            )
        tol = None if self.tol is None else parameters.number("tol", self.tol)
        max_iter = gappy.MAX_ITER
        if self.max_iter is not None:
            max_iter = parameters.count("max_iter", self.max_iter)
        size = int(max(min(gappy.SAMPLE_SIZE, memory_budget() / 8 // dataset.row_bytes), 4 * k))
        schedule = Schedule(1, tol, max_iter, size, default_tols=gappy.DEFAULT_TOLS)
        seed = parameters.seed_from(self.random_state)
        solve = partial(gappy.solve, problem, weights > 0, k, schedule, seed)
        needs = gappy.fit_needs(k, shape[1])
        held = needs.driver + int(2 * min(size, shape[0]) * dataset.row_bytes)
        solver = Candidate(replace(needs, driver=held, on_sample=held), solve)
        # The solution is in scaled units already.
        unscaled = replace(problem, scaled=False, roots=None)
        checkpoint = parameters.checkpoint_of(self, feature_weight=problem.roots)
        return spectral.job(self, dataset, unscaled, solver, weights, checkpoint)

    def _problem(self, shape: tuple[int, int]) -> Problem:
        wanted: int | float = min(shape)
        if self.n_components is not None:
            wanted = parameters.count_or_share(self.n_components, shape)
        parameters.flag("whiten", self.whiten)
        if self.rotation is not None:
            parameters.choice("rotation", self.rotation, ROTATIONS)
        centred = parameters.flag("center", self.center)
        scaled = parameters.flag("scale", self.scale)
        return Problem(wanted, min(shape), centred, scaled)

    def _describe(
        self, problem: Problem, solution: Solution, n_rows: int, weights: Array
    ) -> spectral.Described:
        columns, k, most = solution.columns, len(solution.chosen), problem.most
        n = columns.n_effective
        # The solvers divide by N, and a covariance by N − 1.
        factor = n / (n - 1) if problem.centred and n > 1 + 1e-12 else 1.0
        kept, total = solution.values[:k], problem.trace(columns)
        left_out = solution.values[k:].sum() if len(solution.values) == most else total - kept.sum()
        truncation_error = factor * max(float(left_out), 0.0)
        varies = kept > _rounding_variances(problem, solution)
        fitted = {
            "mean": columns.mean if problem.centred else np.zeros(len(columns.mean)),
            "scale": problem.scales(columns),
            "truncation_error": truncation_error,
            "noise_variance": truncation_error / max(most - k, 1),
            "n_samples": n_rows,
            **NO_FILLING,
        }
        variances, shares = kept, kept
        notes: list[Warning] = []
        if self.rotation is not None:
            # An axis with no variance has no loadings to turn.
            turn, converged = np.eye(k), True
            if varies.any():
                loadings = solution.axes[np.ix_(varies, weights > 0)].T * np.sqrt(kept[varies])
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
                message = "The rotation had not converged. Try fewer components."
                notes.append(base.NotConverged(message))
        fitted |= {
            "explained_variance": factor * variances,
            "explained_variance_ratio": shares / (total or 1),
            "singular_values": np.sqrt(columns.weight * variances),
            "score_scale": np.sqrt(np.where(varies, factor * variances, 1)),
        }
        return fitted, notes

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        dataset, _, score, needs = self._scoring(matrix)
        return {"scores": base.apply_to_rows(self, dataset, score, self.n_components_, needs=needs)}

    def _scoring(
        self, matrix: Matrix
    ) -> tuple[Dataset, Array | float, Callable[[Block], Array], Needs | None]:
        """Return the rows minus an offset, the offset, a function to score them, and its needs."""
        # Rotated axes need not be orthogonal, so the scores on them come from their dual basis.
        duals = self.components_ if self.rotation is None else np.linalg.pinv(self.components_).T
        duals = duals.T / self._score_spreads()
        if self._has_gaps:
            units = gappy.Units(self.mean_, self._spreads, self.feature_weight_ > 0)
            if self.fill_loadings_ is None:
                score = partial(units.least_squares, self._patterns() / self._spreads)
            else:
                axes = np.linalg.qr(self.components_.T)[0].T
                filling = gappy.Filling(units, self.fill_loadings_, self.fill_noise_)
                score = partial(filling.scores, axes, duals)
            needs = replace(gappy.fit_needs(*self.components_.shape), driver=0, summary=0)
            return replace(matrix._dataset, rules=ALLOW_NAN), 0, score, needs
        axes = np.ascontiguousarray(duals / self._spreads[:, None])
        dataset, offset = unshifted(matrix)
        return dataset, offset, partial(linear.project, self._origin(offset), axes), None

    def _patterns(self) -> Array:
        """Return what one unit of each score adds to a row."""
        return np.asarray(self.components_ * self._spreads * self._score_spreads()[:, None])

    def _principal(self) -> tuple[Array, Array]:
        """Return the axes and their variances, as they were before any rotation."""
        if self.rotation is None:
            return self.components_, self.explained_variance_
        back = np.linalg.pinv(self.rotation_matrix_).T
        loadings = back @ self.loadings_
        axes = unit_rows(back @ (self.components_ * self.score_scale_[:, None]))
        return axes, np.vecdot(loadings, loadings)

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        if "score_scale" not in fitted:
            # Release 0.1.0 did not save it, and whitened by this rule.
            variances = fitted["explained_variance"]
            varies = variances > 1e-14 * variances[0] * self.center
            fitted["score_scale"] = np.sqrt(np.where(varies, variances, 1))
        return spectral.with_converged(NO_FILLING | fitted)

    def _origin(self, offset: Array | float = 0.0) -> linear.Centring:
        """Return the mean, with the columns' variances as the model has them."""
        kept = np.einsum("k,kd,kd->d", self.explained_variance_, self.components_, self.components_)
        variances = (kept + self.noise_variance_) * self._spreads**2
        return linear.Centring.at(self.mean_ - offset, variances)

    def _score_spreads(self) -> Array:
        return self.score_scale_ if self.whiten else np.ones(self.n_components_)

    def _log_density(self) -> tuple[Callable[[Block], Array], Needs]:
        axes, variances = self._principal()
        # A variance of zero would give an infinite density.
        least = np.finfo(float).eps ** 2 * (self.explained_variance_[0] or 1)
        variances, noise = np.maximum(variances, least), float(max(self.noise_variance_, least))
        spreads = np.where(self.feature_weight_ > 0, self._spreads, np.inf)
        function = partial(linear.log_density, self._origin(), spreads, axes, variances, noise)
        return function, Needs(task=SCRATCH_BYTES + 3 * axes.nbytes, row=16 * len(axes) + 32)


def _rounding_variances(problem: Problem, solution: Solution) -> Array:
    """Return the variance that rounding alone could give each axis."""
    columns, spreads = solution.columns, problem.spreads(solution.columns)
    variances = columns.variance / spreads**2
    of_values = solution.axes**2 @ rounding_of(columns.mean / spreads, problem.resolution) ** 2
    of_values += solution.axes**2 @ variances * problem.resolution**2
    # The wide and Krylov solvers mix the columns, so the largest variance sets their error. The
    # others keep each column to its own precision.
    if solution.solver in ("wide", "krylov"):
        of_solver = 1e-14 * min(solution.values[0], variances.sum())
    else:
        of_solver = 1e-13 * solution.axes**2 @ variances
    return np.asarray(of_values + of_solver + 1e-26 * solution.values[0])

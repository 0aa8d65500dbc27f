"""Mean vector component analysis."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.session import Job, reduce_rows
from mvca_dask._estimators import base, parameters, spectral
from mvca_dask._estimators.base import Estimator, Fitted, PathLike, PerRow
from mvca_dask._kernels.columns import column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.matrix import Matrix, resolution
from mvca_dask._methods import linear
from mvca_dask._methods.spectral import Columns, Problem, Solution


@dataclass(repr=False, eq=False)
class MVCA(Estimator):
    """Mean vector component analysis (Jenssen 2013).

    Of the eigenvectors uᵢ of XᵀX/N, it keeps those with the largest *mean vector values*
    (uᵢ·m)², where m is the mean row. Clusters of non-negative data then lie along rays.

    Parameters
    ----------
    n_components : int or float, default 2
        How many axes to keep, or, between 0 and 1, the share of ‖m‖² that they must hold.
    solver : {"auto", "tall", "wide", "krylov"}, default "auto"
        "tall" forms the d×d matrix in one pass and "wide" the N×N one. "krylov" forms neither,
        and takes a pass or two a step until it has proved its choice. "auto" chooses by the
        matrix's shape and density, and by the budget.
    tol : float, optional
        The Krylov solver's bound on each residual, relative to its eigenvalue. By default 1e-8,
        or 1e-3 for a stored matrix of over 64 MiB, whose eigenvalues then have about five digits.
    max_iter : int, optional
        The most steps of the Krylov solver. By default at least 100. But if such a large matrix
        does not fit in memory, MVCA stops after 12 steps in a row that prove nothing more.
    checkpoint : path or URL, optional
        A folder in which the Krylov solver saves its state, and from which it resumes.
    random_state : int, Generator or RandomState, optional
        Seeds the Krylov solver's sample and its first block.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        The axes, largest mean vector value first. Each has uᵢ·m ≥ 0. Those of centred data are
        ordered and signed as PCA's.
    mean_vector_values_, mean_vector_ratio_ : ndarray of shape (k,)
        Their (uᵢ·m)², and that as a share of ‖m‖².
    eigenvalues_, eigenvalue_ranks_ : ndarray of shape (k,)
        Their eigenvalues, and the ranks of those, counted from 1.
    mean_ : ndarray of shape (d,)
    spectrum_ : ndarray of shape (p, 2)
        The eigenvalue and the mean vector value of every eigenpair that was computed.
    solver_ : str
    residuals_ : ndarray of shape (k,)
        ‖Au − λu‖ as a share of the largest eigenvalue.
    relative_error_ : float
        The rows' distance from the span of the axes, as a share of ‖X‖.
    n_proved_ : int
        How many of the leading axes are certain to be the right ones.
    converged_ : bool
        Whether all the axes that were asked for are certain.
    ranks_certain_ : bool
        If false, the Krylov solver may have missed eigenvalues, and `eigenvalue_ranks_` holds lower
        bounds.
    n_components_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> import numpy as np
    >>> X = np.array([[9.0, 1.0], [-9.0, 1.0], [0.0, 1.0]])
    >>> MVCA(n_components=1).fit(X).eigenvalue_ranks_
    array([2])
    """

    n_components: int | float = 2
    _: KW_ONLY
    solver: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "mean_vector_values": ("component",),
        "mean_vector_ratio": ("component",),
        "eigenvalues": ("component",),
        "eigenvalue_ranks": ("component",),
        "residuals": ("component",),
        "mean": ("feature",),
        "spectrum": ("eigenpair", "quantity"),
    }
    _VALUES = (*spectral.SAVED_VALUES, "n_proved", "ranks_certain")

    fit = spectral.fit
    transform = spectral.transform

    def partial_fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        """Add rows in one pass, and become the model that a fit to all of them would give.

        It needs the d×d matrix of the rows so far, whatever `solver` says. A fit keeps that if its
        `solver_` was "tall", or if it is small.
        """
        spectral.add_rows(self, X, sample_weight, self._problem, _describe)
        return self

    def inverse_transform(self, X: Any) -> PerRow:
        """Return the rows, (n, d), in the span of the axes that have the scores X."""
        check_is_fitted(self)
        return base.reconstruct(self, X, self.components_)

    def residual_norms(self, X: Any) -> PerRow:
        """Return each row's distance from the span of the axes."""
        dataset = self._matrix_like_fit(X)._dataset
        project = partial(linear.project, None, np.ascontiguousarray(self.components_.T))
        norms = partial(linear.residual_norms, project, self.components_, None)
        return base.apply_to_rows(self, dataset, norms, None)

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the share of the squared length of X's mean that the axes keep."""
        dataset = base.weighted(self._matrix_like_fit(X), sample_weight)
        needs = Needs(task=SCRATCH_BYTES, summary=24 * dataset.shape[1])
        moments = reduce_rows(dataset, Reduction(column_moments, phase="scoring"), needs, "MVCA")
        mean = Columns.of(moments).mean
        return float(np.square(self.components_ @ mean).sum() / (mean @ mean or 1))

    def _plan(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        problem = self._problem(matrix.shape, resolution(matrix))
        return spectral.plan(self, matrix, sample_weight, problem, _describe)

    def _problem(self, shape: tuple[int, int], resolution: float) -> Problem:
        wanted = parameters.count_or_share(self.n_components, shape)
        return Problem(wanted, min(shape), centred=False, by_mean=True, resolution=resolution)

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        project = partial(linear.project, None, np.ascontiguousarray(self.components_.T))
        return {"scores": base.apply_to_rows(self, matrix._dataset, project, self._width)}

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        fitted = spectral.with_converged(fitted)
        return {"ranks_certain": fitted["converged"]} | fitted

    def _left_over(self) -> Array:
        values = self.mean_vector_values_
        return spectral.left_over(values, self.mean_ @ self.mean_ - values.sum())

    def _truncate(self, k: int) -> None:
        spectral.truncate(self, k, self.eigenvalues_)
        self.n_proved_: int = min(self.n_proved_, k)


def _describe(problem: Problem, solution: Solution, n_rows: int) -> spectral.Described:
    mean, values = solution.columns.mean, solution.mean_values[solution.chosen]
    fitted, notes = spectral.describe_ranking(problem, solution)
    fitted |= {
        "mean": mean,
        "mean_vector_values": values,
        "mean_vector_ratio": values / (mean @ mean or 1),
        "n_proved": solution.n_proved,
        "ranks_certain": not solution.shortfall,
        "converged": solution.shortfall in ("", "ties"),
    }
    return fitted, notes

"""Mean vector component analysis, in the space of the columns and in that of a kernel."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Context, Needs, PassCounter, Reduction, Solver
from mvca_dask._engine.session import Job, reduce_rows
from mvca_dask._estimators import base, parameters, spectral
from mvca_dask._estimators.base import Estimator, Fitted, PathLike, PerRow
from mvca_dask._kernels.columns import column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.aligned import column_weights
from mvca_dask._matrix.matrix import Matrix, resolution
from mvca_dask._methods import linear
from mvca_dask._methods.spectral import Columns, Problem, Solution, exact, keca
from mvca_dask._solvers.sampling import draw

ZERO_MEAN = (
    "The mean of the rows is zero but for rounding, so the axes are in the order of their "
    "eigenvalues, as in PCA. This method is for data that has not been centred."
)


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
    mean_, feature_weight_ : ndarray of shape (d,)
        The mean is in the units of X. The axes and their values are those of the weighted columns.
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

    partial_fit = spectral.partial_fit
    transform = spectral.transform
    _plan = spectral.plan

    def inverse_transform(self, X: Any) -> PerRow:
        """Return the rows, (n, d), that have the scores X."""
        check_is_fitted(self)
        return base.reconstruct(self, X, self.components_ / spectral.roots_of(self))

    def residual_norms(self, X: Any) -> PerRow:
        """Return each row's distance from its reconstruction, in the units of X."""
        dataset = self._matrix_like_fit(X)._dataset
        patterns = self.components_ / spectral.roots_of(self)
        norms = partial(linear.residual_norms, self._projection(), patterns, None)
        return base.apply_to_rows(self, dataset, norms, None)

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the share of the squared length of X's mean that the axes keep."""
        dataset = base.weighted(self._matrix_like_fit(X), sample_weight)
        needs = Needs(task=SCRATCH_BYTES, summary=24 * dataset.shape[1])
        moments = reduce_rows(dataset, Reduction(column_moments, phase="scoring"), needs, "MVCA")
        mean = Columns.of(moments).mean * spectral.roots_of(self)
        return float(np.square(self.components_ @ mean).sum() / (mean @ mean or 1))

    def _problem(self, shape: tuple[int, int]) -> Problem:
        wanted = parameters.count_or_share(self.n_components, shape)
        return Problem(wanted, min(shape), centred=False, by_mean=True)

    def _describe(self, problem: Problem, solution: Solution, *_: Any) -> spectral.Described:
        mean = problem.origin_to_mean(solution.columns)
        values = solution.mean_values[solution.chosen]
        fitted, notes = _describe_ranking(problem, solution)
        fitted |= {
            "mean": solution.columns.mean,
            "mean_vector_values": values,
            "mean_vector_ratio": values / (mean @ mean or 1),
            "n_proved": solution.n_proved,
            "ranks_certain": not solution.shortfall,
            "converged": solution.shortfall in ("", "ties"),
        }
        return fitted, notes

    def _projection(self) -> Callable[[Block], Array]:
        axes = np.ascontiguousarray((self.components_ * spectral.roots_of(self)).T)
        return partial(linear.project, None, axes)

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        project = self._projection()
        return {"scores": base.apply_to_rows(self, matrix._dataset, project, self.n_components_)}

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        fitted = spectral.with_converged(fitted)
        return {"ranks_certain": fitted["converged"]} | fitted


@dataclass(repr=False, eq=False)
class KernelECA(Estimator):
    """Kernel entropy component analysis: MVCA in a kernel's feature space.

    It works out of core through Nyström's approximation, in two passes. With every row a landmark
    it is the exact N×N method.

    Parameters
    ----------
    n_components : int or float, default 2
        How many axes to keep, or, between 0 and 1, the share of the kernel's mean that they must
        hold.
    kernel : {"rbf", "linear", "cosine", "precomputed"}, default "rbf"
        With "precomputed", `fit` takes the N×N kernel matrix, and `transform` the kernel between
        new rows and those N.
    gamma : float, optional
        The "rbf" kernel is exp(−gamma·‖x − y‖²). By default 1 over the median of the squared
        distances between the landmarks, so the data's units do not matter.
    n_landmarks : int, default 1000
        The most rows to draw as landmarks. Memory grows with its square.
    random_state : int, Generator or RandomState, optional
        Seeds that draw.

    Attributes
    ----------
    entropy_values_ : ndarray of shape (k,)
        λᵢ(eᵢ·1)²/N² for the kernel matrix's eigenpairs that are kept, largest first. Over all the
        pairs they sum to the mean of the kernel matrix.
    eigenvalues_, eigenvalue_ranks_, spectrum_, relative_error_
        As in :class:`MVCA`, for the part of the kernel's space that the landmarks span. The
        eigenvalues are the kernel matrix's over N, and `spectrum_` has the entropy values.
    landmarks_ : array of shape (l, d)
        The landmark rows, or for a precomputed kernel their (l,) indices.
    coefficients_ : ndarray of shape (l, k)
        A row's scores are its kernel values with the landmarks, times these.
    gamma_ : float
        The `gamma` that the "rbf" kernel uses.
    n_components_, n_passes_ : int
    """

    n_components: int | float = 2
    _: KW_ONLY
    kernel: str = "rbf"
    gamma: float | None = None
    n_landmarks: int = 1000
    random_state: Any = None

    _KEY = "keca"
    _VALUES = ("n_components", "gamma")
    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "entropy_values": ("component",),
        "eigenvalues": ("component",),
        "eigenvalue_ranks": ("component",),
        "spectrum": ("eigenpair", "quantity"),
        "coefficients": ("landmark", "component"),
    }

    transform = spectral.transform

    def _plan(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Job[Fitted]:
        (n_rows, n_columns), weights = matrix.shape, column_weights(feature_weight, matrix)
        name = parameters.choice("kernel", self.kernel, keca.KERNELS)
        if name == "precomputed" and n_rows != n_columns:
            raise InputError(f"A precomputed kernel must be square, not {n_rows}×{n_columns}.")
        if name == "precomputed" and (weights != 1).any():
            raise InputError("A precomputed kernel has no columns for feature_weight to weigh.")
        if name != "rbf" and self.gamma is not None:
            raise InputError(f"gamma belongs to the 'rbf' kernel, not to {name!r}.")
        gamma = None if self.gamma is None else parameters.number("gamma", self.gamma, above=True)
        size = min(parameters.count("n_landmarks", self.n_landmarks), n_rows)
        wanted = parameters.count_or_share(self.n_components, (n_rows, n_rows))
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        dataset = base.weighted(matrix, sample_weight)
        context = Context(matrix.shape, dataset.weights is not None)

        def solving() -> Solver[Fitted]:
            passes = PassCounter()
            sample = yield from draw(context, size, rng)
            kernel, among_landmarks = keca.Kernel.on(sample, name, gamma, weights)
            whitener, negative_share = keca.whitening(among_landmarks)
            del sample, among_landmarks
            if (rank := whitener.shape[1]) < max(wanted, 1):
                raise InputError(
                    f"n_components={wanted} is too large: among {len(whitener)} landmarks, the "
                    f"kernel of X (n_samples={n_rows}, n_features={n_columns}) has rank {rank}."
                )
            problem = Problem(wanted, rank, False, by_mean=True, resolution=resolution(matrix))
            summarise = partial(keca.feature_moments, kernel, whitener)
            moments = yield Reduction(summarise, phase="accumulating")
            solution = exact.from_moments(moments, problem)
            fitted, notes = _describe_ranking(problem, solution)
            if negative_share > 1e-4:
                message = (
                    f"The kernel is not positive semidefinite: {negative_share:.2%} of its "
                    "spectrum is negative, and that part was left out."
                )
                notes.insert(0, FitWarning(message))
            fitted |= {
                "entropy_values": solution.mean_values[solution.chosen],
                "relative_error": spectral.relative_error(problem, solution),
                "landmarks": kernel.landmarks,
                "coefficients": whitener @ solution.axes.T,
                "gamma": kernel.gamma,
                "feature_weight": weights,
                "n_components": len(solution.chosen),
            }
            return Fitted(fitted, passes.spent, notes)

        needs = keca.fit_needs(n_rows, dataset.own_row_bytes, size)
        return Job("KernelECA", dataset, needs, solving())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        dataset, n_landmarks = matrix._dataset, len(self.coefficients_)
        needs = Needs(task=keca.kernel_bytes(matrix.shape[0], dataset.own_row_bytes, n_landmarks))
        kernel = keca.Kernel(self.kernel, self.gamma_, self.landmarks_, self.feature_weight_)
        score = partial(kernel.scores, self.coefficients_)
        return {"scores": base.apply_to_rows(self, dataset, score, self.n_components_, needs=needs)}

    def _saved_arrays(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        landmarks = self.landmarks_
        if not sp.issparse(landmarks):
            own = {"landmarks": (("landmark", "feature")[: landmarks.ndim], landmarks)}
        else:
            entries = landmarks.tocoo()
            parts = {"values": entries.data, "rows": entries.row, "columns": entries.col}
            own = {f"landmark_{name}": (("entry",), part) for name, part in parts.items()}
        return super()._saved_arrays() | own

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        if "landmarks" not in fitted:
            values, *places = (fitted.pop(f"landmark_{n}") for n in ("values", "rows", "columns"))
            shape = len(fitted["coefficients"]), n_columns
            fitted["landmarks"] = sp.csr_array((values, tuple(places)), shape=shape)
        return fitted


def _describe_ranking(problem: Problem, solution: Solution) -> spectral.Described:
    """Return the fitted values and warnings that MVCA and KernelECA share."""
    fitted = {
        "eigenvalues": solution.values[solution.chosen],
        "eigenvalue_ranks": solution.chosen + 1,
        "spectrum": np.column_stack([solution.values, solution.mean_values]),
    }
    return fitted, [] if problem.follows_mean(solution.columns) else [FitWarning(ZERO_MEAN)]

"""Kernel entropy component analysis."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Context, Needs, PassCounter, Reduction, Solver
from mvca_dask._engine.session import Job
from mvca_dask._estimators import parameters, spectral
from mvca_dask._estimators.base import Estimator, Fitted, PerRow, apply_to_rows, weighted
from mvca_dask._matrix.matrix import Matrix, resolution
from mvca_dask._methods.spectral import Problem, keca
from mvca_dask._methods.spectral.exact import from_moments
from mvca_dask._solvers.sampling import draw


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

    fit = spectral.fit
    transform = spectral.transform

    def _plan(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        n_rows, n_columns = matrix.shape
        name = parameters.choice("kernel", self.kernel, keca.KERNELS)
        if name == "precomputed" and n_rows != n_columns:
            raise InputError(f"A precomputed kernel must be square, not {n_rows}×{n_columns}.")
        if name != "rbf" and self.gamma is not None:
            raise InputError(f"gamma belongs to the 'rbf' kernel, not to {name!r}.")
        gamma = None if self.gamma is None else parameters.number("gamma", self.gamma, above=True)
        size = min(parameters.count("n_landmarks", self.n_landmarks), n_rows)
        wanted = parameters.count_or_share(self.n_components, (n_rows, n_rows))
        rng = np.random.default_rng(parameters.seed_from(self.random_state))
        dataset = weighted(matrix, sample_weight)
        context = Context(matrix.shape, dataset.weights is not None)

        def solving() -> Solver[Fitted]:
            passes = PassCounter()
            sample = yield from draw(context, size, rng)
            kernel, among_landmarks = keca.Kernel.on(sample, name, gamma)
            whitener, negative_share = keca.whitening(among_landmarks)
            del sample, among_landmarks
            if (rank := whitener.shape[1]) < max(wanted, 1):
                raise InputError(
                    f"n_components={wanted} is too large: among {len(whitener)} landmarks, the "
                    f"kernel of X (n_samples={n_rows}, n_features={n_columns}) has rank {rank}."
                )
            problem = Problem(wanted, rank, False, by_mean=True, resolution=resolution(matrix))
            summarise = partial(keca.feature_moments, kernel, whitener)
            solution = from_moments((yield Reduction(summarise, phase="accumulating")), problem)
            fitted, notes = spectral.describe_ranking(problem, solution)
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
        kernel = keca.Kernel(self.kernel, self.gamma_, self.landmarks_)
        scores = partial(kernel.scores, self.coefficients_)
        return {"scores": apply_to_rows(self, dataset, scores, self._width, needs=needs)}

    def _left_over(self) -> Array:
        values = self.entropy_values_
        return spectral.left_over(values, self.spectrum_[:, 1].sum() - values.sum())

    def _truncate(self, k: int) -> None:
        spectral.truncate(self, k, self.eigenvalues_)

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

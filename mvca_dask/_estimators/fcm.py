"""Fuzzy c-means."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning
from mvca_dask._core.reduction import Solver
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike, PerRow
from mvca_dask._estimators.clustering import ClusterEstimator
from mvca_dask._estimators.iterative import RowResults, Setup
from mvca_dask._kernels.tiles import least_precision
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.cluster.fcm import FuzzyFromStart, FuzzyMethod, count_coincident
from mvca_dask._methods.cluster.packed import Centres
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.updating import memory_of


class FuzzyCMeans(ClusterEstimator):
    """Fuzzy c-means, which minimises Σ uᵢⱼᵐ‖xᵢ − cⱼ‖² and never stores the memberships u.

    Parameters
    ----------
    n_clusters : int, default 8
    m : float or "auto", default "auto"
        The fuzziness, above 1. In many dimensions the centres collapse onto the mean unless it is
        low. "auto" takes 2 where that keeps them apart, and otherwise the largest that does.
        An `init` array with ``tol=0`` asks for the textbook's steps alone, and "auto" is then 2.
    init, n_init, sample_size, tol, max_iter, max_passes, checkpoint, random_state
        As in :class:`KMeans`.
    membership_tol : float, optional
        Stop once no membership changes by more than this, instead of by `tol`. A pass then takes
        a few times as long.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (k, d)
    m_, objective_ : float
    relative_error_ : float
        The root of `objective_` as a share of what it would be, under the same memberships, with
        every centre at the mean. It is 1 if the centres have collapsed.
    partition_coefficient_ : float
        The mean of a row's Σuᵢⱼ²: 1 if the clusters are crisp, and 1/k if they say nothing.
    labels_ : array of shape (n,)
        The cluster of each row's largest membership. Lazy unless X is in memory.
    history_ : ndarray of shape (n_iter_,)
        The objective after each iteration over all the rows.
    converged_ : bool
    n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> FuzzyCMeans(2, random_state=0).fit(X).transform([[5.5]]).round(2)
    array([[0.5, 0.5]])
    """

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "cluster_centers": ("component", "feature"),
        "history": ("iteration",),
    }
    _KEY = "fcm"
    _VALUES = ("m", "objective", "partition_coefficient", "n_iter", "converged")

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float | str = "auto",
        init: Any = "k-means++",
        n_init: int = 3,
        sample_size: int | None = None,
        tol: float | None = None,
        membership_tol: float | None = None,
        max_iter: int = 300,
        max_passes: int | None = None,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.init = init
        self.n_init = n_init
        self.sample_size = sample_size
        self.tol = tol
        self.membership_tol = membership_tol
        self.max_iter = max_iter
        self.max_passes = max_passes
        self.checkpoint = checkpoint
        self.random_state = random_state

    def transform(self, X: Any) -> PerRow:
        """Return the memberships, (n, k). Each row's sum to 1."""
        return self._scores_for(X)

    def _transform(self, matrix: Matrix) -> PerRow:
        method = self._method(self._width, "random", matrix.shape)
        memberships = partial(method.memberships, Centres(self.cluster_centers_))
        return self._per_row(self._dataset(matrix), memberships, self._width)

    def _method(self, k: int, seeding: str, shape: tuple[int, int]) -> FuzzyMethod:
        m = getattr(self, "m_", 2.0) if self.m == "auto" else self.m
        m = parameters.number("m", m, 1, above=True)
        return FuzzyMethod(k, seeding, least_precision(shape), m, self.membership_tol is not None)

    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        setup = super()._setup(matrix, sample_weight=sample_weight)
        assert isinstance(setup.method, FuzzyMethod)
        if self.m == "auto":
            is_textbook = setup.start is not None and self.tol == 0
            method = replace(setup.method, m=2.0 if is_textbook else None)
            if setup.start is not None and not is_textbook:
                method = FuzzyFromStart(**vars(method), given=setup.start["centres"])
            setup = replace(setup, method=method, start=setup.start if is_textbook else None)
        if self.membership_tol is None:
            return setup
        bound = parameters.number("membership_tol", self.membership_tol)
        return replace(setup, schedule=replace(setup.schedule, change_tol=bound))

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        centres, totals = run.model["centres"], run.totals
        assert isinstance(setup.method, FuzzyMethod)
        m = setup.method.fuzziness(run.model)
        notes: list[Warning] = []
        if n_coincident := count_coincident(centres, totals):
            remedy = "fewer clusters" if self.m == "auto" else "fewer clusters, or a lower m"
            notes.append(
                FitWarning(
                    f"{n_coincident} of the {len(centres)} centres coincide with another. "
                    f"Try {remedy}."
                )
            )
        fitted = {
            "cluster_centers": centres,
            "m": m,
            "objective": totals.objective,
            "relative_error": setup.method.relative_error(run.model, totals),
            "partition_coefficient": float(totals.sums["sharpness"] / totals.weight),
            "memory": memory_of({"centres": centres}, totals),
        }
        labels = yield from self._fitted_labels(setup, centres)
        return Fitted({**fitted, "labels": labels}, 0, notes)

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        return {"m": self.m, **fitted}

    def _row_results(self, setup: Setup, model: State) -> RowResults:
        k, dtype = len(model["centres"]), setup.dataset.selection.dtype
        assert isinstance(setup.method, FuzzyMethod)
        method = replace(setup.method, m=setup.method.fuzziness(model))
        both = partial(_memberships_and_labels, method, Centres(model["centres"]), dtype)
        return RowResults(both, {"memberships": (dtype, k), "labels": (np.int32, None)})

    def _results_for(self, matrix: Matrix, distances: bool = False) -> dict[str, PerRow]:
        if distances:
            return {"memberships": self._transform(matrix), **self._labels_and_distances(matrix)}
        # From the memberships, so that writing both reads X once.
        memberships = self._transform(matrix)
        return {"memberships": memberships, "labels": memberships.argmax(axis=1).astype(np.int32)}


def _memberships_and_labels(
    method: FuzzyMethod, centres: Centres, dtype: np.dtype[Any], block: Block
) -> dict[str, Array]:
    memberships = method.memberships(centres, block).astype(dtype, copy=False)
    return {"memberships": memberships, "labels": memberships.argmax(axis=1).astype(np.int32)}

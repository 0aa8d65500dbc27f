"""What KMeans and FuzzyCMeans share.

k-means.

Fuzzy c-means.
"""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Reduction, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import reduce_rows
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike, PerRow, weighted
from mvca_dask._estimators.iterative import RowResults, Setup, Updatable, cheap_rows
from mvca_dask._kernels.tiles import SCRATCH_BYTES, least_precision, unit_rows
from mvca_dask._matrix.aligned import match_columns
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.fcm import FuzzyFromStart, FuzzyMethod, count_coincident
from mvca_dask._methods.cluster.kmeans import (
    KMeansMethod,
    distances_to,
    labels_and_distances,
    listed_labels,
    merged,
    nearest_labels,
    nearest_rows,
    on_unit_sphere,
)
from mvca_dask._methods.cluster.packed import Centres
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.updating import memory_of

SAMPLE_SIZE = 2**15
# A start is grown if it has more clusters than this, or its centres more values.
MOST_SEEDS, MOST_SEEDED_VALUES = 32, 2**15
# On image patches, four breaths lower the inertia of 100 clusters by 0.3%.
N_BREATHS = 4


class ClusterEstimator(ClusterMixin, Updatable):  # type: ignore[misc]
    def fit(self, X: Any, y: None = None, *, sample_weight: Any = None) -> Self:
        """Cluster X, which is whatever :func:`open_matrix` takes, or its result."""
        return self._fit(X, sample_weight=sample_weight)

    def predict(self, X: Any) -> PerRow:
        """Return the index of each row's nearest centre."""
        dataset = self._dataset(self._matrix_like_fit(X))
        return self._labels(dataset, self.cluster_centers_)

    def nearest(self, X: Any, n: int = 1) -> tuple[Array, Array]:
        """Return the distances and the indices, each (k, n), of the rows nearest to each centre."""
        matrix, n = self._matrix_like_fit(X), parameters.count("n", n)
        if n > matrix.shape[0]:
            raise InputError(f"n={n} is more than X has rows ({matrix.shape[0]}).")
        search = partial(nearest_rows, Centres(self.cluster_centers_), n)
        reduction = Reduction(search, partial(merged, n), phase="searching")
        usual, summary = self._needs(*self.cluster_centers_.shape), 16 * n * self._width
        needs = replace(usual, task=usual.task + SCRATCH_BYTES + 8 * summary, summary=summary)
        squares, rows = reduce_rows(self._dataset(matrix), reduction, needs, type(self).__name__)
        return np.sqrt(squares), rows

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the negative of the objective on X."""
        dataset = self._dataset(self._matrix_like_fit(X), sample_weight)
        method = self._method(self._width, "random", dataset.shape)
        model = {"centres": self.cluster_centers_}
        needs = self._needs(*self.cluster_centers_.shape)
        return -self._totals(dataset, method, model, needs).objective

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # ClusterMixin empties this.
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _width(self) -> int:
        return len(self.cluster_centers_)

    def _method(self, k: int, seeding: str, shape: tuple[int, int]) -> CentreMethod:
        raise NotImplementedError

    def _rows_wanted(self, method: CentreMethod, dataset: Dataset) -> int:
        """Return how many rows the sample should hold, if SAMPLE_SIZE is too few."""
        return 64 * method.n_clusters

    def _rows_to_refine(self, method: CentreMethod) -> int:
        """Return the rows of a larger sample, on disk, that is worth iterating on."""
        return 0

    def _dataset(self, matrix: Matrix, sample_weight: Any = None) -> Dataset:
        return weighted(matrix, sample_weight)

    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        n_rows, n_columns = matrix.shape
        k = parameters.count("n_clusters", self.n_clusters)
        if k > n_rows:
            raise InputError(f"n_clusters={k} is more than X has rows (n_samples={n_rows}).")
        start, seeding = None, "random"
        if isinstance(self.init, str):
            seeding = parameters.choice("init", self.init, ("k-means++", "random"))
        else:
            given = match_columns(self.init, matrix._recipe.features, "init")
            start = {"centres": parameters.finite_rows("init", given, n_columns)}
            if len(start["centres"]) != k:
                raise InputError(f"init has {len(start['centres'])} rows, but n_clusters={k}.")
        dataset = self._dataset(matrix, sample_weight)
        if seeding == "k-means++":
            seeding = _usual_seeding(k, n_columns)
        method = self._method(k, seeding, matrix.shape)
        if n_rows > SAMPLE_SIZE:
            tols = method.default_tols
            method = replace(method, default_tols=tols._replace(whole=tols.passes))
        if self.sample_size is None:
            sample_size = max(SAMPLE_SIZE, self._rows_wanted(method, dataset))
            n_larger = self._rows_to_refine(method)
        else:
            sample_size, n_larger = parameters.count("sample_size", self.sample_size), 0
        schedule = self._schedule(dataset, k, sample_size, repairs=False, n_larger=n_larger)
        if schedule.n_spilled:
            # A large sample does the work of the early passes, and the rest gain little each.
            tols = method.default_tols._replace(passes=5e-4, spilled=2e-4)
            # Beside those passes, a better start costs little unless the centres are very wide.
            n_breaths = N_BREATHS * (k * n_columns <= MANY_VALUES)
            method = replace(method, default_tols=tols, n_breaths=n_breaths)
        return Setup(matrix, dataset, method, schedule, self._needs(k, n_columns), start)

    def _update_setup(self, matrix: Matrix, sample_weight: Any) -> Setup:
        k, dataset = self._width, self._dataset(matrix, sample_weight)
        method = self._method(k, _usual_seeding(k, matrix.shape[1]), matrix.shape)
        schedule = self._schedule(dataset, k, max(SAMPLE_SIZE, 64 * k))
        return Setup(matrix, dataset, method, schedule, self._needs(k, matrix.shape[1]))

    def _labels_and_distances(self, matrix: Matrix) -> dict[str, PerRow]:
        both = partial(labels_and_distances, Centres(self.cluster_centers_))
        needs = replace(self._needs(*self.cluster_centers_.shape), driver=0, summary=0)
        found = self._per_row(self._dataset(matrix), both, 2, np.float64, needs)
        return {
            "labels": found[:, 0].astype(np.int32),
            "distance": found[:, 1].astype(matrix.dtype),
        }

    def _fitted_labels(self, setup: Setup, centres: Array) -> Solver[PerRow]:
        """Label the rows, which never counts as a pass."""
        dataset = replace(setup.dataset, weights=None)
        if not dataset.in_memory:
            return self._labels(dataset, centres)
        parts = yield Reduction(partial(listed_labels, Centres(centres)), phase="labelling")
        return np.concatenate(parts)

    def _labels(self, dataset: Dataset, centres: Array) -> PerRow:
        label = partial(nearest_labels, Centres(centres))
        needs = replace(self._needs(*centres.shape), driver=0, summary=0)
        return self._per_row(dataset, label, None, np.int32, needs)

    def _needs(self, k: int, n_columns: int) -> Needs:
        centres = 8 * k * n_columns
        return Needs(
            task=SCRATCH_BYTES // 2 + 5 * centres + 56 * n_columns,
            summary=centres,
            row=48,
            driver=8 * centres,
            advice=f"The {k}×{n_columns} centres are held several times over; try fewer clusters.",
        )


def _usual_seeding(k: int, n_columns: int) -> str:
    return "growth" if k > MOST_SEEDS or k * n_columns > MOST_SEEDED_VALUES else "k-means++"


# With so many rows a cluster, passes over all the rows gained under 0.2% on images and on text.
ROWS_TO_REFINE = 2560


class KMeans(ClusterEstimator):
    """k-means by Lloyd's iteration. Starts compete on a sample, and the best finishes on all rows.

    Parameters
    ----------
    n_clusters : int, default 8
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" scales rows and centres to unit length, and so clusters by angle. A row of zeros
        has no angle: it counts for nothing, and its label means nothing.
    init : {"k-means++", "random"} or array of shape (k, d), default "k-means++"
        From an array there is one start and no sample: every step is the textbook's.
    n_init : int, default 3
        How many starts to try. Many clusters are grown by splits instead, each tried so often.
    sample_size : int, optional
        How many rows the start is found on. By default 32,768, or more for many clusters. What
        the budget cannot hold is kept in a scratch file.
    tol : float, optional
        Stop once the objective changes by less than this share. By default 1e-7 if the sample
        holds all of at most 32,768 rows, 5e-4 after a second, larger sample, and otherwise 1e-4.
        With 0, make exactly `max_iter` iterations.
    max_iter : int, default 300
    max_passes : int, optional
        Read X at most so many times. The first read draws the sample, so with 1 the centres are
        the sample's and `inertia_` is an estimate.
    checkpoint : path or URL, optional
        A folder in which the fit saves its state, and from which the same call resumes.
    random_state : int, Generator or RandomState, optional
        Seeds the sample and the starts. Chunking and the number of workers do not matter.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (k, d)
    inertia_ : float
        The weighted sum of squared distances to the nearest centre. For "cosine" these are between
        unit vectors: 2·(1 − cos).
    relative_error_ : float
        The root of `inertia_` as a share of that of a single cluster.
    labels_ : array of shape (n,)
        Lazy unless X is in memory.
    history_ : ndarray of shape (n_iter_,)
        The inertia after each iteration over all the rows.
    converged_ : bool
    n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> KMeans(2, init=[[0.0], [11.0]]).fit(X).cluster_centers_.ravel()
    array([ 0.5, 10.5])
    """

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "cluster_centers": ("component", "feature"),
        "history": ("iteration",),
    }
    _VALUES = ("inertia", "n_iter", "converged")

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        metric: str = "euclidean",
        init: Any = "k-means++",
        n_init: int = 3,
        sample_size: int | None = None,
        tol: float | None = None,
        max_iter: int = 300,
        max_passes: int | None = None,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.init = init
        self.n_init = n_init
        self.sample_size = sample_size
        self.tol = tol
        self.max_iter = max_iter
        self.max_passes = max_passes
        self.checkpoint = checkpoint
        self.random_state = random_state

    def transform(self, X: Any) -> PerRow:
        """Return the distance from each row to each centre, (n, k), after any scaling to unit."""
        return self._scores_for(X)

    def _transform(self, matrix: Matrix) -> PerRow:
        distances = partial(distances_to, Centres(self.cluster_centers_))
        return self._per_row(self._dataset(matrix), distances, self._width)

    @property
    def _cosine(self) -> bool:
        return parameters.choice("metric", self.metric, ("euclidean", "cosine")) == "cosine"

    def _method(self, k: int, seeding: str, shape: tuple[int, int]) -> KMeansMethod:
        return KMeansMethod(k, seeding, cosine=self._cosine)

    def _rows_wanted(self, method: CentreMethod, dataset: Dataset) -> int:
        if method.seeding != "growth":
            return super()._rows_wanted(method, dataset)
        return max(256 * method.n_clusters, cheap_rows(dataset))

    def _needs(self, k: int, n_columns: int) -> Needs:
        usual = super()._needs(k, n_columns)
        centres = usual.summary
        if centres <= MANY_VALUES * 8:
            return replace(usual, task=usual.task - 3 * centres, accumulates=True)
        # The threads share the centres and their packed form. The driver also keeps the centres
        # from before momentum was added, and holds two sets more while it updates them.
        shared = 13 * centres // 8
        task = SCRATCH_BYTES + 56 * n_columns + 64 * k + centres
        return replace(
            usual,
            task=task,
            driver=shared + centres,
            shared=shared,
            accumulates=True,
            peak=4 * centres,
        )

    def _rows_to_refine(self, method: CentreMethod) -> int:
        return ROWS_TO_REFINE * method.n_clusters if method.seeding == "growth" else 0

    def _dataset(self, matrix: Matrix, sample_weight: Any = None) -> Dataset:
        dataset = super()._dataset(matrix, sample_weight)
        return replace(dataset, adapt=on_unit_sphere) if self._cosine else dataset

    def _setup(self, matrix: Matrix, *, sample_weight: Any = None) -> Setup:
        setup = super()._setup(matrix, sample_weight=sample_weight)
        if setup.start is None or not self._cosine:
            return setup
        return replace(setup, start={"centres": unit_rows(setup.start["centres"])})

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        centres = run.model["centres"]
        notes: list[Warning] = []
        if (n_found := np.count_nonzero(run.totals.sums["weights"])) < len(centres):
            notes.append(
                FitWarning(
                    f"Only {n_found} of the {len(centres)} clusters have any rows. X may have "
                    "fewer distinct rows than that."
                )
            )
        fitted: dict[str, Any] = {"cluster_centers": centres, "inertia": run.totals.objective}
        assert isinstance(setup.method, CentreMethod)
        fitted["relative_error"] = setup.method.relative_error(run.model, run.totals)
        fitted["memory"] = memory_of({"centres": centres}, run.totals)
        labels = yield from self._fitted_labels(setup, centres)
        return Fitted({**fitted, "labels": labels}, 0, notes)

    def _row_results(self, setup: Setup, model: State) -> RowResults:
        labels = partial(_named_labels, Centres(model["centres"]))
        return RowResults(labels, {"labels": (np.int32, None)})

    def _results_for(self, matrix: Matrix, distances: bool = False) -> dict[str, PerRow]:
        if distances:
            return self._labels_and_distances(matrix)
        return {"labels": self._labels(self._dataset(matrix), self.cluster_centers_)}


def _named_labels(centres: Centres, block: Block) -> dict[str, Array]:
    return {"labels": nearest_labels(centres, block)}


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
        k, dtype = len(model["centres"]), setup.dataset.dtype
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

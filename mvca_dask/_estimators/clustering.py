"""KMeans and FuzzyCMeans, with their defaults. FuzzyCMeans borrows most of its methods."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin

from mvca_dask._core.block import Array, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Reduction, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import reduce_rows, run_job
from mvca_dask._estimators import base, iterative, parameters
from mvca_dask._estimators.base import Estimator, Fitted, Model, PathLike, PerRow, apply_to_rows
from mvca_dask._estimators.iterative import Setup
from mvca_dask._kernels.tiles import (
    SCRATCH_BYTES,
    column_scales,
    least_precision,
    scaled_columns,
    unit_rows,
)
from mvca_dask._matrix.aligned import column_weights, match_columns
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import note_rows
from mvca_dask._methods.cluster import kmeans
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.fcm import FuzzyMethod, count_coincident
from mvca_dask._methods.cluster.packed import Centres
from mvca_dask._solvers.fitting import Run
from mvca_dask._solvers.method import Schedule
from mvca_dask._storage.results import RowResults

# A second, larger sample does the work of the early passes, and the rest gain little each.
LARGER_SAMPLE_TOL, TOL_AFTER_LARGER_SAMPLE = 2e-4, 5e-4
# The sample has at least so many rows, and so many a cluster: more if k-means grows its start.
SAMPLE_SIZE, ROWS_TO_SEED, ROWS_TO_GROW = 2**15, 64, 256
# The rows a cluster in the larger sample of a grown start. After so many, passes over all the rows
# gained under 0.2% on images and on text.
ROWS_TO_REFINE = 2560
# A start is grown by splits if it has more clusters than this, or its centres more values.
MOST_SEEDS, MOST_SEEDED_VALUES = 32, 2**15
# On image patches, four split-and-merge cycles lower the inertia of 100 clusters by 0.3%.
N_CYCLES = 4
# The first pass keeps four of the worst rows a cluster, within this range. The distances between
# all pairs of them are held.
FEWEST_WORST, MOST_WORST = 256, 512

ARRAYS = {"cluster_centers": ("component", "feature"), "history": ("iteration",)}


@dataclass(repr=False, eq=False)
class KMeans(ClusterMixin, Estimator):  # type: ignore[misc]
    """k-means by Lloyd's iteration. Starts compete on a sample, and the best finishes on all rows.

    Parameters
    ----------
    n_clusters : int, default 8
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" scales rows and centres to unit length, and so clusters by angle. A row of zeros
        has no angle: it counts for nothing, and its label means nothing.
    init : {"k-means++", "random"} or array of shape (k, d), default "k-means++"
        From an array there is one start and no sample, and every step is plain Lloyd's.
    n_init : int, default 3
        How many starts to try. For many clusters a single start is grown by splitting them, and
        this is how often each split is tried.
    sample_size : int, optional
        How many rows the start is found on. By default 32,768, or more for many clusters. What
        the budget cannot hold is kept in a scratch file.
    tol : float, optional
        Stop once the objective changes by less than this share. With 0, make exactly `max_iter`
        iterations over all the rows. :doc:`methods` lists the defaults, from 1e-7 to 5e-4.
        On a sample that lacks some rows, the starts converge to 1e-5, or to `tol` if that is less.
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
        In the units of X. Distances, and the lengths of "cosine", are under `feature_weight_`.
    inertia_ : float
        The weighted sum of squared distances to the nearest centre. For "cosine" these are between
        unit vectors: 2·(1 − cos).
    relative_error_ : float
        The square root of `inertia_` divided by the inertia of a single cluster.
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

    n_clusters: int = 8
    _: KW_ONLY
    metric: str = "euclidean"
    init: Any = "k-means++"
    n_init: int = 3
    sample_size: int | None = None
    tol: float | None = None
    max_iter: int = 300
    max_passes: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

    _ARRAYS = ARRAYS
    _ROWS = ("labels",)
    _VALUES = ("inertia", "n_iter", "converged")
    _plan = iterative.plan_fit

    def partial_fit(
        self: Model,
        X: Any,
        y: None = None,
        *,
        sample_weight: Any = None,
        feature_weight: Any = None,
    ) -> Model:
        """Add rows to the model, or `fit` it if it is new. Only that first call uses `checkpoint`.

        The old rows count by their sums, and keep their clusters or memberships. Where the new
        rows need clusters of their own, the most alike of the old ones are merged. `labels_` are
        the new rows'. `inertia_` is an upper bound for all the rows. So is the `objective_` of
        fuzzy c-means, which after a merge is only an estimate.
        """
        if not hasattr(self, "n_passes_"):
            return self.fit(X, sample_weight=sample_weight, feature_weight=feature_weight)
        method = self._method(matrix := self._matrix_like_fit(X))
        weights = base.kept_weights(self, feature_weight, matrix)
        k, dataset = method.n_clusters, _dataset(method, matrix, weights, sample_weight)
        schedule = iterative.make_schedule(self, dataset, k, max(SAMPLE_SIZE, ROWS_TO_SEED * k))
        schedule, needs = replace(schedule, n_worst=_n_worst(k)), method.needs(matrix.shape[1])
        setup = Setup(matrix, dataset, method, schedule, needs, partial(_finish, self, weights))
        return self._set_fitted(run_job(iterative.plan_update(self, setup, base.kept_sums(self))))

    def predict(self: Estimator, X: Any) -> PerRow:
        """Return the index of each row's nearest centre."""
        return KMeans._results_for(self, self._matrix_like_fit(X))["labels"]

    def transform(self, X: Any) -> PerRow:
        """Return the distance from each row to each centre, (n, k), after any scaling to unit."""
        matrix = self._matrix_like_fit(X)
        dataset, centres = _as_compared(self, matrix)
        measure = partial(kmeans.distances_to, Centres(centres))
        distances = apply_to_rows(self, dataset, measure, len(centres), matrix.dtype)
        return note_rows(distances, matrix._samples)

    def nearest(self: Estimator, X: Any, n: int = 1) -> tuple[Array, Array]:
        """Return the distances and the indices, each (k, n), of the rows nearest to each centre."""
        method = self._method(matrix := self._matrix_like_fit(X))
        if (n := parameters.count("n", n)) > matrix.shape[0]:
            raise InputError(f"n={n} is more than X has rows ({matrix.shape[0]}).")
        dataset, centres = _as_compared(self, matrix)
        search = partial(kmeans.nearest_rows, Centres(centres), n)
        reduction = Reduction(search, partial(kmeans.merge_nearest, n), phase="searching")
        usual, summary = method.needs(matrix.shape[1]), 16 * n * method.n_clusters
        needs = replace(usual, task=usual.task + SCRATCH_BYTES + 8 * summary, summary=summary)
        squares, rows = reduce_rows(dataset, reduction, needs, type(self).__name__)
        return np.sqrt(squares), rows

    def score(self: Estimator, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the negative of the objective on X, which for k-means is the inertia."""
        method = self._method(matrix := self._matrix_like_fit(X))
        dataset, centres = _as_compared(self, matrix, sample_weight)
        model, needs = {"centres": centres}, method.needs(matrix.shape[1])
        return -iterative.score_rows(type(self).__name__, dataset, method, model, needs).objective

    def __sklearn_tags__(self: Estimator) -> Any:
        tags = ClusterMixin.__sklearn_tags__(self)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]  # ClusterMixin empties it.
        return tags

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        weights = column_weights(feature_weight, matrix)
        k, seeding, start = _checked_init(self, matrix, weights)
        method = kmeans.KMeansMethod(k, seeding, cosine=self._cosine)
        if start is not None and method.cosine:
            start = {"centres": unit_rows(start["centres"])}
        dataset = _dataset(method, matrix, weights, sample_weight)
        if seeding == "growth":
            size = max(ROWS_TO_GROW * k, iterative.cheap_rows(dataset))
            schedule = _schedule(self, dataset, k, size, ROWS_TO_REFINE * k)
        else:
            schedule = _schedule(self, dataset, k, ROWS_TO_SEED * k)
        if schedule.n_spilled:
            tols = schedule.default_tols
            tols = tols._replace(spilled=LARGER_SAMPLE_TOL, passes=TOL_AFTER_LARGER_SAMPLE)
            schedule = replace(schedule, default_tols=tols)
            # In so large a fit, a better start costs little unless the centres are very wide.
            if k * matrix.shape[1] <= MANY_VALUES:
                schedule = replace(schedule, pilot=replace(method, n_clusters=max(k // 8, 16)))
                method = replace(method, n_cycles=N_CYCLES)
        needs, finish = method.needs(matrix.shape[1]), partial(_finish, self, weights)
        return Setup(matrix, dataset, method, schedule, needs, finish, start, {}, _row_results)

    @property
    def _cosine(self) -> bool:
        return parameters.choice("metric", self.metric, ("euclidean", "cosine")) == "cosine"

    def _method(self, matrix: Matrix) -> kmeans.KMeansMethod:
        """Return the method of the fitted model, for other rows."""
        k, n_columns = self.cluster_centers_.shape
        return kmeans.KMeansMethod(k, _default_seeding(k, n_columns), cosine=self._cosine)

    def _results_for(self: Estimator, matrix: Matrix, distances: bool = False) -> dict[str, PerRow]:
        return _labels(self, self._method(matrix), matrix, *_as_compared(self, matrix), distances)


@dataclass(repr=False, eq=False)
class FuzzyCMeans(ClusterMixin, Estimator):  # type: ignore[misc]
    """Fuzzy c-means, which minimises Σ uᵢⱼᵐ‖xᵢ − cⱼ‖² and never stores the memberships u.

    Parameters
    ----------
    n_clusters : int, default 8
    m : float or "auto", default "auto"
        The fuzziness, above 1. In many dimensions the centres collapse onto the mean unless it is
        low. "auto" takes 2 where that keeps them apart, and otherwise the largest that does.
        An `init` array with ``tol=0`` asks for plain steps with no sample, and "auto" is then 2.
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
        The square root of `objective_` divided by what that would be, under the same memberships,
        with every centre at the mean. It is 1 if the centres have collapsed.
    partition_coefficient_ : float
        The mean of a row's Σuᵢⱼ²: 1 if the clusters are crisp, and 1/k if they say nothing.
    labels_ : array of shape (n,)
        The cluster of each row's largest membership. Lazy unless X is in memory.
    history_, converged_, n_iter_, n_passes_
        As in :class:`KMeans`.

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> FuzzyCMeans(2, random_state=0).fit(X).transform([[5.5]]).round(2)
    array([[0.5, 0.5]])
    """

    n_clusters: int = 8
    _: KW_ONLY
    m: float | str = "auto"
    init: Any = "k-means++"
    n_init: int = 3
    sample_size: int | None = None
    tol: float | None = None
    membership_tol: float | None = None
    max_iter: int = 300
    max_passes: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

    _ARRAYS = ARRAYS
    _KEY = "fcm"
    _ROWS = ("memberships", "labels")
    _VALUES = ("m", "objective", "partition_coefficient", "n_iter", "converged")

    partial_fit = KMeans.partial_fit
    predict = KMeans.predict
    nearest = KMeans.nearest
    score = KMeans.score
    __sklearn_tags__ = KMeans.__sklearn_tags__
    _plan = iterative.plan_fit

    def transform(self, X: Any) -> PerRow:
        """Return the memberships, (n, k). Each row's sum to 1."""
        matrix = self._matrix_like_fit(X)
        return note_rows(self._memberships(matrix), matrix._samples)

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        weights = column_weights(feature_weight, matrix)
        k, seeding, start = _checked_init(self, matrix, weights)
        m, given, bound = None, None, self.membership_tol
        if self.m != "auto":
            m = parameters.number("m", self.m, 1, above=True)
        elif start is not None and self.tol == 0:
            m = 2.0
        elif start is not None:
            # A sample is drawn after all, but only to choose m.
            given, start = start["centres"], None
        method = FuzzyMethod(k, seeding, least_precision(matrix.shape), m, bound is not None, given)
        dataset = _dataset(method, matrix, weights, sample_weight)
        schedule = replace(
            _schedule(self, dataset, k, ROWS_TO_SEED * k),
            change_tol=None if bound is None else parameters.number("membership_tol", bound),
            from_start=given is not None,
        )
        needs, finish = method.needs(matrix.shape[1]), partial(_finish, self, weights)
        return Setup(matrix, dataset, method, schedule, needs, finish, start, {}, _row_results)

    def _method(self, matrix: Matrix) -> FuzzyMethod:
        """Return the method of the fitted model, for other rows."""
        m = parameters.number("m", self.m_ if self.m == "auto" else self.m, 1, above=True)
        k, n_columns = self.cluster_centers_.shape
        seeding, precision = _default_seeding(k, n_columns), least_precision(matrix.shape)
        return FuzzyMethod(k, seeding, precision, m, self.membership_tol is not None)

    def _memberships(self, matrix: Matrix) -> PerRow:
        dataset, centres = _as_compared(self, matrix)
        memberships = partial(self._method(matrix).memberships, Centres(centres))
        return apply_to_rows(self, dataset, memberships, len(centres), matrix.dtype)

    def _results_for(self, matrix: Matrix, distances: bool = False) -> dict[str, PerRow]:
        found = _with_labels(self._memberships(matrix))
        if distances:
            found |= KMeans._results_for(self, matrix, distances)
        return found

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        return {"m": self.m, **fitted}  # The oldest results hold m only as a parameter.


def _checked_init(
    model: Estimator, matrix: Matrix, weights: Array
) -> tuple[int, str, State | None]:
    """Check n_clusters and init. Return k, how to seed the starts, and the given one if any."""
    n_rows, n_columns = matrix.shape
    k = parameters.count("n_clusters", model.n_clusters)
    if k > n_rows:
        raise InputError(f"n_clusters={k} is more than X has rows (n_samples={n_rows}).")
    if isinstance(model.init, str):
        init = parameters.choice("init", model.init, ("k-means++", "random"))
        return k, init if init == "random" else _default_seeding(k, n_columns), None
    given = match_columns(model.init, matrix._recipe.features, "init")
    centres = parameters.finite_rows("init", given, n_columns)
    if len(centres) != k:
        raise InputError(f"init has {len(centres)} rows, but n_clusters={k}.")
    return k, "random", {"centres": scaled_columns(centres, column_scales(weights))}


def _default_seeding(k: int, n_columns: int) -> str:
    return "growth" if k > MOST_SEEDS or k * n_columns > MOST_SEEDED_VALUES else "k-means++"


def _dataset(method: CentreMethod, matrix: Matrix, weights: Array, sample_weight: Any) -> Dataset:
    """Return the rows as the method sees them: with weighted columns, and any unit length."""
    adapt: Any = kmeans.on_unit_sphere if method.cosine else None
    if method.cosine and not weights.all():
        adapt = partial(adapt, counted=weights > 0)
    return base.weighted(matrix, sample_weight, column_scales=column_scales(weights), adapt=adapt)


def _as_compared(
    model: Estimator, matrix: Matrix, sample_weight: Any = None
) -> tuple[Dataset, Array]:
    """Return the rows and a fitted model's centres, both with their columns weighted."""
    dataset = _dataset(model._method(matrix), matrix, model.feature_weight_, sample_weight)
    return dataset, scaled_columns(model.cluster_centers_, dataset.column_scales)


def _schedule(model: Estimator, dataset: Dataset, k: int, size: int, n_larger: int = 0) -> Schedule:
    """Return the schedule of a fit. The samples have these sizes unless the user gave one."""
    size, asked = max(SAMPLE_SIZE, size), model.sample_size is not None
    if asked:
        size, n_larger = parameters.count("sample_size", model.sample_size), 0
    schedule = iterative.make_schedule(
        model, dataset, k, size, mends_on_sample=False, n_larger=n_larger, size_was_asked=asked
    )
    tols = schedule.default_tols
    if dataset.shape[0] > SAMPLE_SIZE:
        tols = tols._replace(whole=tols.passes)
    return replace(schedule, default_tols=tols, n_worst=_n_worst(k))


def _n_worst(k: int) -> int:
    return min(max(4 * k, FEWEST_WORST), MOST_WORST) if k > 1 else 0


def _finish(model: Estimator, weights: Array, setup: Setup, run: Run) -> Solver[Fitted]:
    """Return the fitted values and warnings. Labelling rows in memory does not count as a pass."""
    method, centres, totals = setup.method, run.model["centres"], run.totals
    assert isinstance(method, CentreMethod)
    scales = setup.dataset.column_scales
    fitted: dict[str, Any] = {
        "cluster_centers": centres if scales is None else centres / scales,
        "feature_weight": weights,
        "relative_error": method.relative_error(run.model, totals),
        "memory": totals.to_state({"centres": centres}),
    }
    notes = []
    if isinstance(method, FuzzyMethod):
        fitted["m"], fitted["objective"] = method.fuzziness(run.model), totals.objective
        fitted["partition_coefficient"] = float(totals.sums["sharpness"] / totals.weight)
        if n_coincident := count_coincident(centres, totals):
            remedy = "fewer clusters" if model.m == "auto" else "fewer clusters, or a lower m"
            notes.append(
                f"{n_coincident} of the {len(centres)} centres coincide with another. Try {remedy}."
            )
    else:
        fitted["inertia"] = totals.objective
        if (n_found := np.count_nonzero(totals.sums["weights"])) < len(centres):
            notes.append(
                f"Only {n_found} of the {len(centres)} clusters have any rows. X may have fewer "
                "distinct rows than that."
            )
    if setup.matrix._dataset.in_memory:
        label = partial(kmeans.nearest_labels, Centres(centres))
        parts = yield Reduction(lambda block: [label(block)], phase="labelling")
        fitted["labels"] = np.concatenate(parts)
    else:
        unweighted = replace(setup.dataset, weights=None)
        fitted |= _labels(model, method, setup.matrix, unweighted, centres)
    return Fitted(fitted, 0, [FitWarning(note) for note in notes])


def _row_results(setup: Setup, model: State) -> RowResults:
    """Say how the last pass can find what `_results_for` would."""
    method, centres, dtype = setup.method, Centres(model["centres"]), setup.matrix.dtype
    if not isinstance(method, FuzzyMethod):
        label = partial(kmeans.nearest_labels, centres)
        return RowResults(lambda block: {"labels": label(block)}, {"labels": (np.int32, None)})
    memberships = partial(replace(method, m=method.fuzziness(model)).memberships, centres)
    kinds: Any = {"memberships": (dtype, len(centres)), "labels": (np.int32, None)}
    return RowResults(lambda block: _with_labels(memberships(block).astype(dtype)), kinds)


def _with_labels(memberships: Any) -> dict[str, Any]:
    """Take the labels from the memberships, so that writing both reads X once."""
    return {"memberships": memberships, "labels": memberships.argmax(axis=1).astype(np.int32)}


def _labels(
    model: Estimator,
    method: CentreMethod,
    matrix: Matrix,
    dataset: Dataset,
    centres: Array,
    distances: bool = False,
) -> dict[str, PerRow]:
    needs = replace(method.needs(matrix.shape[1]), driver=0, summary=0)
    if not distances:
        label = partial(kmeans.nearest_labels, Centres(centres))
        labels = apply_to_rows(model, dataset, label, None, np.int32, needs)
        return {"labels": note_rows(labels, matrix._samples)}
    both = partial(kmeans.labels_and_distances, Centres(centres))
    found = apply_to_rows(model, dataset, both, 2, np.float64, needs)
    return {"labels": found[:, 0].astype(np.int32), "distance": found[:, 1].astype(matrix.dtype)}

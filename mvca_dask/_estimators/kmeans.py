"""k-means."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning
from mvca_dask._core.reduction import Needs, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike, PerRow
from mvca_dask._estimators.clustering import ClusterEstimator
from mvca_dask._estimators.iterative import RowResults, Setup, cheap_rows
from mvca_dask._kernels.tiles import SCRATCH_BYTES, unit_rows
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.kmeans import (
    KMeansMethod,
    distances_to,
    nearest_labels,
    on_unit_sphere,
)
from mvca_dask._methods.cluster.packed import Centres
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.updating import memory_of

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

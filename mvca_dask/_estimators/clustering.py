"""What KMeans and FuzzyCMeans share."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Needs, Reduction, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import reduce_rows
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import PerRow, weighted
from mvca_dask._estimators.iterative import Setup, Updatable
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.aligned import match_columns
from mvca_dask._matrix.matrix import Matrix, recipe_of
from mvca_dask._methods.cluster import nearest
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.kmeans import listed_labels, nearest_labels
from mvca_dask._methods.cluster.packed import Centres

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
        search = partial(nearest.nearest_rows, Centres(self.cluster_centers_), n)
        reduction = Reduction(search, partial(nearest.merged, n), phase="searching")
        usual, summary = self._needs(*self.cluster_centers_.shape), 16 * n * self._width
        needs = replace(usual, task=usual.task + SCRATCH_BYTES + 8 * summary, summary=summary)
        squares, rows = reduce_rows(self._dataset(matrix), reduction, needs, type(self).__name__)
        return np.sqrt(squares), rows

    def score(self, X: Any, y: None = None, *, sample_weight: Any = None) -> float:
        """Return the negative of the objective on X."""
        dataset = self._dataset(self._matrix_like_fit(X), sample_weight)
        method = self._method(self._width, "random", dataset.selection.shape)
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
            given = match_columns(self.init, recipe_of(matrix).features, "init")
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
        both = partial(nearest.labels_and_distances, Centres(self.cluster_centers_))
        needs = replace(self._needs(*self.cluster_centers_.shape), driver=0, summary=0)
        found = self._per_row(self._dataset(matrix), both, 2, np.float64, needs)
        return {
            "labels": found[:, 0].astype(np.int32),
            "distance": found[:, 1].astype(matrix.dtype),
        }

    def _fitted_labels(self, setup: Setup, centres: Array) -> Solver[PerRow]:
        """Label the rows, which never counts as a pass."""
        dataset = replace(setup.dataset, weights=None)
        if not dataset.selection.in_memory:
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

"""k-means and fuzzy c-means."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import dask_ml.cluster
import faiss
import numpy as np
import scipy.sparse as sp
import skfuzzy
import sklearn.cluster
import superkmeans
from sklearn.preprocessing import normalize

import mvca_dask as md
from benchmarks import quality
from benchmarks.data import some_rows
from benchmarks.races.peers import CLUSTERS
from benchmarks.racing import Fit, Quality, Race

FCM_STEPS = 10
FAISS_STEPS = 25
# Local optima from different starts count as equal within this share.
SAME_OPTIMUM = 1e-3
INERTIAS = {"euclidean": quality.inertia, "cosine": quality.cosine_inertia}


def lloyd(X: Any, k: int, target: float = 1, steps: int = 30, store: Path | None = None) -> Race:
    start = some_rows(X, k)
    # The peers stop once no label changes, and we take every step that is asked for.
    steps = sklearn.cluster.KMeans(k, init=start, tol=0, max_iter=steps).fit(X).n_iter_

    def fitted(module: Any, rows: Any, _: int) -> Any:
        model = module.KMeans(k, n_init=1, init=start, tol=0, max_iter=steps)
        return model.fit(rows).cluster_centers_

    def by_faiss(_: int) -> Any:
        model = faiss.Kmeans(X.shape[1], k, niter=steps, max_points_per_centroid=len(X))
        model.train(X, init_centroids=start)
        return model.centroids

    peers: dict[str, Fit] = {label: partial(fitted, kind, X) for label, kind in CLUSTERS.items()}
    if store is not None:
        peers = {"dask-ml": partial(fitted, dask_ml.cluster, da.from_zarr(store))}
    elif sp.issparse(X):
        peers = {"scikit-learn": peers["scikit-learn"]}
    elif X.dtype == np.float32:
        peers["faiss"] = by_faiss
    inertia = Quality(partial(quality.inertia, X))
    ours = partial(fitted, md, store or X)
    return Race(ours, peers, inertia, target, note=lambda _: f"{steps} steps")


def default_kmeans(X: Any, k: int, target: float, metric: str = "euclidean") -> Race:
    def peer(seed: int) -> Any:
        rows = normalize(X) if metric == "cosine" else X
        return sklearn.cluster.KMeans(k, random_state=seed).fit(rows).cluster_centers_

    race = _kmeans(X, k, {"scikit-learn": peer}, target, SAME_OPTIMUM, metric)
    # Sparse counts have optima far apart.
    return replace(race, seed_matters=sp.issparse(X))


def beside_faiss(X: Any, k: int, target: float, metric: str = "euclidean") -> Race:
    def peer(seed: int) -> Any:
        cosine = metric == "cosine"
        options = {"niter": FAISS_STEPS, "max_points_per_centroid": len(X), "spherical": cosine}
        model = faiss.Kmeans(X.shape[1], k, seed=seed, **options)
        model.train(normalize(X) if cosine else X)
        return model.centroids

    return _kmeans(X, k, {f"faiss, {FAISS_STEPS} steps": peer}, target, 0, metric)


def beside_superkmeans(X: Any, k: int, **setting: Any) -> Race:
    def peer(seed: int) -> Any:
        return superkmeans.SuperKMeans(k, X.shape[1], seed=seed).train(X)

    return _kmeans(X, k, {"SuperKMeans": peer}, 1, 0, "euclidean", **setting)


def fuzzy_steps(X: Any, k: int, m: float, target: float = 1) -> Race:
    # Halfway to the mean, since a row that is itself a centre would hold it fast.
    start = (some_rows(X, k) + X.mean(axis=0)) / 2
    model = md.FuzzyCMeans(k, m=m, init=start, tol=0, max_iter=FCM_STEPS)
    if sp.issparse(X):  # scikit-fuzzy takes no sparse input.
        peers = {"a SciPy loop": lambda _: _fuzzy_loop(X, start, m)}
    else:
        shares = np.ascontiguousarray(quality.memberships(X, start, m).T)
        peers = {"scikit-fuzzy": lambda _: skfuzzy.cmeans(X.T, k, m, 0, FCM_STEPS, init=shares)[0]}
    return Race(
        lambda _: model.fit(X).cluster_centers_,
        peers,
        Quality(lambda centres: quality.fuzzy_objective(X, centres, m)),
        target,
        note=lambda centres: f"nearest centres {quality.separation(X, centres):.2g} radii apart",
    )


def _kmeans(
    X: Any, k: int, peers: dict[str, Fit], target: float, slack: float, metric: str, **setting: Any
) -> Race:
    def ours(seed: int) -> Any:
        return md.KMeans(k, metric=metric, random_state=seed, **setting).fit(X).cluster_centers_

    return Race(ours, peers, Quality(partial(INERTIAS[metric], X), slack), target)


def _fuzzy_loop(X: sp.csr_array, centres: Any, m: float) -> Any:
    """Take the textbook's steps, in the precision of X."""
    squares = (X * X).sum(axis=1)[:, None]
    for _ in range(FCM_STEPS):
        distances = np.maximum(squares - 2 * (X @ centres.T) + (centres**2).sum(axis=1), 1e-30)
        shares = (distances.min(axis=1, keepdims=True) / distances) ** (1 / (m - 1))
        weights = (shares / shares.sum(axis=1, keepdims=True)) ** m
        centres = ((X.T @ weights) / weights.sum(axis=0, dtype=np.float64)).T.astype(X.dtype)
    return centres

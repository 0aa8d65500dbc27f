"""k-means and fuzzy c-means."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import skfuzzy
import sklearn.cluster
import superkmeans
from sklearn.preprocessing import normalize

import mvca_dask as md
from benchmarks import blas, quality
from benchmarks.data import some_rows
from benchmarks.races.peers import CLUSTERS
from benchmarks.racing import SAME_OPTIMUM, Fit, Quality, Race

faiss = blas.import_faiss()

FCM_STEPS = 10
FAISS_STEPS = 25
INERTIAS = {"euclidean": quality.inertia, "cosine": quality.cosine_inertia}


def lloyd(X: Any, k: int, steps: int) -> Race:
    start = some_rows(X, k)
    # The peers stop once no label changes, and we take every step that is asked for.
    steps = sklearn.cluster.KMeans(k, init=start, tol=0, max_iter=steps).fit(X).n_iter_

    def fitted(module: Any, _: int) -> Any:
        model = module.KMeans(k, n_init=1, init=start, tol=0, max_iter=steps)
        return model.fit(X).cluster_centers_

    def by_faiss(_: int) -> Any:
        model = faiss.Kmeans(X.shape[1], k, niter=steps, max_points_per_centroid=len(X))
        model.train(X, init_centroids=start)
        return model.centroids

    peers = {label: partial(fitted, module) for label, module in CLUSTERS.items()}
    inertia = Quality(partial(quality.inertia, X))
    return Race(partial(fitted, md), {**peers, "faiss": by_faiss}, inertia)


def default_kmeans(X: Any, k: int, metric: str = "euclidean") -> Race:
    def peer(seed: int) -> Any:
        rows = normalize(X) if metric == "cosine" else X
        return sklearn.cluster.KMeans(k, random_state=seed).fit(rows).cluster_centers_

    race = _kmeans(X, k, {"scikit-learn": peer}, metric)
    # Sparse counts have optima far apart.
    return replace(race, seed_matters=sp.issparse(X))


def beside_faiss(X: Any, k: int) -> Race:
    def peer(seed: int) -> Any:
        options = {"niter": FAISS_STEPS, "max_points_per_centroid": len(X)}
        model = faiss.Kmeans(X.shape[1], k, seed=seed, **options)
        model.train(X)
        return model.centroids

    return _kmeans(X, k, {f"faiss, {FAISS_STEPS} steps": peer})


def beside_superkmeans(X: Any, k: int, **setting: Any) -> Race:
    def peer(seed: int) -> Any:
        return superkmeans.SuperKMeans(k, X.shape[1], seed=seed).train(X)

    return _kmeans(X, k, {"SuperKMeans": peer}, **setting)


def fuzzy_steps(X: Any, k: int, m: float) -> Race:
    # Halfway to the mean, since a row that is itself a centre would hold it fast.
    start = (some_rows(X, k) + X.mean(axis=0)) / 2
    model = md.FuzzyCMeans(k, m=m, init=start, tol=0, max_iter=FCM_STEPS)
    shares = np.ascontiguousarray(quality.memberships(X, start, m).T)
    peers = {"scikit-fuzzy": lambda _: skfuzzy.cmeans(X.T, k, m, 0, FCM_STEPS, init=shares)[0]}
    return Race(
        lambda _: model.fit(X).cluster_centers_,
        peers,
        Quality(lambda centres: quality.fuzzy_objective(X, centres, m)),
        note=lambda centres: f"nearest centres {quality.separation(X, centres):.2g} radii apart",
    )


def _kmeans(
    X: Any, k: int, peers: dict[str, Fit], metric: str = "euclidean", **setting: Any
) -> Race:
    def ours(seed: int) -> Any:
        return md.KMeans(k, metric=metric, random_state=seed, **setting).fit(X).cluster_centers_

    return Race(ours, peers, Quality(partial(INERTIAS[metric], X), SAME_OPTIMUM))

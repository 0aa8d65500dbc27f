"""MVCA and PCA."""

from functools import partial
from typing import Any

import numpy as np
import sklearn.decomposition
from scipy.sparse.linalg import svds

import mvca_dask as md
from benchmarks import quality
from benchmarks.races import rscript
from benchmarks.races.peers import DECOMPOSITIONS
from benchmarks.racing import Fit, Quality, Race

VARIANCE_ERROR = 1e-5


def dense_pca(X: Any, k: int) -> Race:
    def fitted(module: Any, seed: int, **options: Any) -> Any:
        return module.PCA(k, random_state=seed, **options).fit(X).components_

    peers = {label: partial(fitted, module) for label, module in DECOMPOSITIONS.items()}
    if X.shape[1] > 500:
        exact = partial(fitted, sklearn.decomposition, svd_solver="covariance_eigh")
        peers["scikit-learn covariance_eigh"] = exact
    left = Quality(partial(quality.left_by_axes, X))
    wide = X.shape[1] > 500
    return Race(partial(fitted, md), peers, left, rounds=5, equal_peers_only=wide)


def sparse_mvca(X: Any, k: int) -> Race:
    """The error is how many axes are unproved, or have another rank than float64 gives them."""
    ranks = quality.mvca_ranks(X, k)

    def ours(seed: int) -> Any:
        model = md.MVCA(k, random_state=seed).fit(X)
        return model.eigenvalue_ranks_[: model.n_proved_]

    def peer(seed: int) -> Any:
        _, singular, axes = svds(X, 5 * k, rng=seed)
        return quality.ranks_by_mean(X, axes[np.argsort(-singular)], k)

    return Race(
        ours,
        {f"SciPy svds(k={5 * k})": peer},
        Quality(lambda found: k - np.count_nonzero(found == ranks[: len(found)]), bound=0),
        note=lambda found: f"{len(found)} proved: ranks {', '.join(map(str, found))}",
    )


def sparse_pca(X: Any, k: int) -> Race:
    def peer(seed: int) -> Any:
        model = sklearn.decomposition.PCA(k, svd_solver="arpack", random_state=seed)
        return model.fit(X).explained_variance_

    return _variances(X, k, {"scikit-learn ARPACK": peer})


def beside_irlba(X: Any, k: int) -> Race:
    rscript.require("irlba")
    peers = {
        f"irlba, tol={tol:g}": partial(rscript.pca_variances, X, k, tol)
        for tol in (1e-2, 1e-3, 1e-5)
    }
    return _variances(X, k, peers, ladder=True)


def _variances(X: Any, k: int, peers: dict[str, Fit], **rules: Any) -> Race:
    """The error is the largest of any variance, as a share of float64's."""
    exact = quality.variances(X, k)
    return Race(
        lambda seed: md.PCA(k, random_state=seed).fit(X).explained_variance_,
        peers,
        Quality(lambda found: np.abs(found / exact - 1).max(), bound=VARIANCE_ERROR),
        **rules,
    )

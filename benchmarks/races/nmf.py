"""NMF. Every entrant's time includes W."""

from functools import partial
from typing import Any

import numpy as np
import sklearn.decomposition

import mvca_dask as md
from benchmarks import quality
from benchmarks.races import rscript
from benchmarks.racing import SAME_QUALITY, Quality, Race

MU_STEPS = 20
# Local optima from different starts count as equal within this share.
SAME_OPTIMUM = 1e-3


def least_squares(X: Any, k: int, target: float = 1, slack: float = SAME_QUALITY) -> Race:
    peers = {"scikit-learn cd": partial(_factors, sklearn.decomposition, X, k)}
    return Race(partial(_factors, md, X, k), peers, _error(X, slack), target)


def beside_60_steps(X: Any, k: int) -> Race:
    """Race a peer that is stopped early, which on small data is far quicker than its default."""
    peer = partial(_factors, sklearn.decomposition, X, k, tol=0, max_iter=60)
    return Race(partial(_factors, md, X, k), {"scikit-learn cd, 60 steps": peer}, _error(X))


def beside_rcppml(X: Any, k: int) -> Race:
    rscript.require("RcppML")
    peers = {
        f"RcppML, tol={tol:g}": partial(rscript.nmf_factors, X, k, tol)
        for tol in (1e-3, 1e-4, 1e-5)
    }
    return Race(partial(_factors, md, X, k), peers, _error(X, SAME_OPTIMUM), ladder=True)


def divergence(X: Any, k: int, target: float) -> Race:
    """An entry that WH misses makes our divergence infinite. The peer is forgiven it."""
    loss = {"beta_loss": "kullback-leibler"}

    def peer(seed: int) -> Any:
        factors = _factors(sklearn.decomposition, X, k, seed, solver="mu", **loss)
        return *factors, np.finfo(np.float32).eps

    rule = Quality(lambda result: quality.divergence(X, *result), SAME_OPTIMUM)
    return Race(partial(_factors, md, X, k, **loss), {"scikit-learn mu": peer}, rule, target)


def mu_steps(X: Any, k: int, target: float = 1) -> Race:
    rng = np.random.default_rng(0)
    W, H = rng.random((X.shape[0], k), X.dtype), rng.random((k, X.shape[1]), X.dtype)

    def fitted(module: Any, _: int) -> Any:
        model = module.NMF(k, solver="mu", init="custom", tol=0, max_iter=MU_STEPS)
        return model.fit_transform(X, W=W.copy(), H=H.copy()), model.components_

    peers = {"scikit-learn mu": partial(fitted, sklearn.decomposition)}
    return Race(partial(fitted, md), peers, _error(X), target)


def _factors(module: Any, X: Any, k: int, seed: int, **options: Any) -> tuple[Any, Any]:
    model = module.NMF(k, random_state=seed, **options)
    return np.asarray(model.fit_transform(X)), model.components_


def _error(X: Any, slack: float = SAME_QUALITY) -> Quality:
    return Quality(lambda factors: quality.squared_error(X, *factors), slack)

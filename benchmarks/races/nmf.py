"""NMF. Every entrant's time includes W."""

from functools import partial
from typing import Any

import numpy as np
import sklearn.decomposition

import mvca_dask as md
from benchmarks import quality
from benchmarks.races import rscript
from benchmarks.racing import SAME_OPTIMUM, Quality, Race


def least_squares(X: Any, k: int) -> Race:
    peers = {"scikit-learn cd": partial(_factors, sklearn.decomposition, X, k)}
    return Race(partial(_factors, md, X, k), peers, _error(X))


def beside_rcppml(X: Any, k: int) -> Race:
    rscript.require("RcppML")
    peers = {
        f"RcppML, tol={tol:g}": partial(rscript.nmf_factors, X, k, tol)
        for tol in (1e-3, 1e-4, 1e-5)
    }
    return Race(partial(_factors, md, X, k), peers, _error(X), ladder=True)


def divergence(X: Any, k: int) -> Race:
    """An entry that WH misses makes our divergence infinite. The peer is forgiven it."""
    loss = {"beta_loss": "kullback-leibler"}

    def peer(seed: int) -> Any:
        factors = _factors(sklearn.decomposition, X, k, seed, solver="mu", **loss)
        return *factors, np.finfo(np.float32).eps

    rule = Quality(lambda result: quality.divergence(X, *result), SAME_OPTIMUM)
    return Race(partial(_factors, md, X, k, **loss), {"scikit-learn mu": peer}, rule)


def _factors(module: Any, X: Any, k: int, seed: int, **options: Any) -> tuple[Any, Any]:
    model = module.NMF(k, random_state=seed, **options)
    return np.asarray(model.fit_transform(X)), model.components_


def _error(X: Any) -> Quality:
    return Quality(lambda factors: quality.squared_error(X, *factors), SAME_OPTIMUM)

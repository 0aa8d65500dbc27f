"""Several estimators fitted in the same reads."""

from collections.abc import Iterable
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._engine.session import run_jobs
from mvca_dask._estimators.base import Estimator, numeric
from mvca_dask._matrix.opening import as_matrix


def fit_many(estimators: Iterable[Estimator], X: Any, *, sample_weight: Any = None) -> list[Any]:
    """Fit several estimators to one matrix, in about as many reads as the slowest needs alone.

    Each becomes the model that its own `fit` gives. Those that the memory budget cannot hold
    together take turns. If one fails, none is changed. `X` and `sample_weight` are as in `fit`.
    The estimators are returned in a list. The ``n_passes_`` of each counts the reads that it used.

    Examples
    --------
    >>> import mvca_dask as md
    >>> X = [[0.0, 1.0], [1.0, 1.0], [10.0, 1.0], [11.0, 1.0]]
    >>> pca, kmeans = fit_many([md.PCA(1), md.KMeans(2)], X)
    >>> round(kmeans.inertia_, 6)
    1.0
    """
    if not isinstance(estimators, Iterable):
        raise InputError(f"fit_many takes a list of estimators, not {estimators!r}.")
    models = list(estimators)
    for model in models:
        if not isinstance(model, Estimator):
            raise InputError(f"fit_many takes this package's estimators, not {model!r}.")
    if len(set(map(id, models))) < len(models):
        raise InputError("An estimator is listed twice. Clone it to fit it twice.")
    matrix = as_matrix(numeric(X))
    jobs = [model._plan(matrix, sample_weight=sample_weight) for model in models]
    for model, fitted in zip(models, run_jobs(jobs), strict=True):
        model._set_fitted(fitted, matrix)
    return models

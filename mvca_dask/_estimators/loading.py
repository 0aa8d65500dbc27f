"""Pipelines of estimators to results, and results back to either."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.errors import InputError
from mvca_dask._estimators.base import (
    Estimator,
    PathLike,
    digest_of,
    numeric,
    recipe_fitted_by,
    restore,
    result_of,
    results_of,
)
from mvca_dask._estimators.clustering import FuzzyCMeans, KMeans
from mvca_dask._estimators.consensus import ConsensusNMF
from mvca_dask._estimators.keca import KernelECA
from mvca_dask._estimators.mvca import MVCA
from mvca_dask._estimators.nmf import NMF
from mvca_dask._estimators.pca import PCA
from mvca_dask._estimators.unmixing import Unmixing
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._storage.results import Result, check_output, read_result, write_result

ESTIMATORS: dict[str, type[Estimator]] = {
    kind.__name__: kind
    for kind in (MVCA, PCA, KernelECA, KMeans, FuzzyCMeans, NMF, ConsensusNMF, Unmixing)
}


Steps = list[tuple[str, Estimator]]


def save(
    pipeline: Any,
    path: PathLike,
    X: Any = None,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save a fitted scikit-learn ``Pipeline`` of this package's estimators, without pickle.

    Parameters
    ----------
    pipeline : Pipeline or estimator
    path, overwrite, storage_options
        As in :meth:`MVCA.save`.
    X : matrix, optional
        Also write what the last step gives for it.
    """
    steps, matrix, rows = steps_of(pipeline), None, {}
    if X is not None:
        first = steps[0][1]
        matrix = as_matrix(numeric(X), recipe_fitted_by(first), owner=type(first).__name__)
    check_output(path, overwrite=overwrite, matrix=matrix, storage_options=storage_options)
    if matrix is not None:
        rows = results_of(steps[-1][1], through(steps[:-1], matrix, steps[-1][1]))
    result = result_of_steps(steps, rows, chained=isinstance(pipeline, Pipeline))
    write_result(result, path, matrix=matrix, overwrite=overwrite, storage_options=storage_options)


def steps_of(pipeline: Any) -> Steps:
    steps = pipeline.steps if isinstance(pipeline, Pipeline) else [("", pipeline)]
    steps = [(name, model) for name, model in steps if model not in (None, "passthrough")]
    for _, model in steps or [("", None)]:
        if not isinstance(model, Estimator):
            raise InputError(f"Only this package's estimators can be saved, and not {model!r}.")
        check_is_fitted(model)
    return steps


def through(steps: Steps, matrix: Matrix, following: Estimator | None = None) -> Matrix:
    """Return what some steps make of a matrix, for the fitted model that follows them if any."""
    rows: Any = matrix
    for _, model in steps:
        rows = model.transform(rows)
    return as_matrix(rows, following and recipe_fitted_by(following))


def result_of_steps(steps: Steps, rows: dict[str, Any], *, chained: bool) -> Result:
    last = result_of(steps[-1][1], rows)
    if not chained:
        return last
    earlier = tuple(result_of(model, {}) for _, model in steps[:-1])
    return replace(last, names=tuple(name for name, _ in steps), earlier=earlier)


def load(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return the fitted estimator or pipeline that `save` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        What fsspec needs to open a URL.

    Returns
    -------
    estimator or Pipeline
        It has ``labels_``, as a lazy array, only if they were saved.
    """
    result = read_result(path, storage_options)
    models: list[Estimator] = []
    for step in (*result.earlier, result):
        recipe = step.recipe.noting(scores_of=digest_of(models[-1])) if models else step.recipe
        models.append(estimator_of(replace(step, recipe=recipe)))
    return Pipeline(list(zip(result.names, models, strict=True))) if result.names else models[0]


def estimator_of(result: Result) -> Estimator:
    if result.method not in ESTIMATORS:
        raise InputError(f"The result is of the method {result.method!r}, which is unknown here.")
    model = ESTIMATORS[result.method](**result.parameters)
    restore(model, result)
    return model

"""The public `save` and `load`, for estimators and for pipelines of them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.errors import InputError
from mvca_dask._estimators.base import Estimator, PathLike, Steps, save_steps
from mvca_dask._estimators.clustering import FuzzyCMeans, KMeans
from mvca_dask._estimators.mvca import MVCA, KernelECA
from mvca_dask._estimators.nmf import NMF, ConsensusNMF
from mvca_dask._estimators.pca import PCA
from mvca_dask._estimators.tracing import digest_of
from mvca_dask._estimators.unmixing import Unmixing
from mvca_dask._storage.result_reader import read_result
from mvca_dask._storage.results import Result

ESTIMATORS: dict[str, type[Estimator]] = {
    kind.__name__: kind
    for kind in (MVCA, PCA, KernelECA, KMeans, FuzzyCMeans, NMF, ConsensusNMF, Unmixing)
}


def save(
    pipeline: Any,
    path: PathLike,
    X: Any = None,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save a fitted scikit-learn ``Pipeline`` of this package's estimators, without pickle.

    It takes a single estimator too. The other arguments are those of :meth:`MVCA.save`, and with
    `X` it also writes what the last step gives for that.
    """
    steps = steps_of(pipeline)
    matrix = None if X is None else steps[0][1]._matrix_like_fit(X)
    save_steps(steps, path, matrix, overwrite=overwrite, storage_options=storage_options)


def steps_of(pipeline: Any) -> Steps:
    """Return the steps of a fitted pipeline, or a fitted estimator as the only step."""
    steps = pipeline.steps if isinstance(pipeline, Pipeline) else [(None, pipeline)]
    steps = [(name, model) for name, model in steps if model not in (None, "passthrough")]
    for _, model in steps or [(None, None)]:
        if not isinstance(model, Estimator):
            raise InputError(f"Only this package's estimators can be saved, and not {model!r}.")
        check_is_fitted(model)
    return steps


def load(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return the fitted estimator or pipeline that `save` wrote. Nothing is unpickled.

    `path` may be a URL, with what fsspec needs to open it in `storage_options`. The model has
    ``labels_``, as a lazy array, only if they were saved.
    """
    result = read_result(path, storage_options)
    models: list[Estimator] = []
    for step in (*result.earlier, result):
        recipe = step.recipe
        if models:
            recipe = replace(
                recipe.noting(scores_of=digest_of(models[-1])), producer=copy(models[-1])
            )
        models.append(estimator_of(replace(step, recipe=recipe)))
    return Pipeline(list(zip(result.names, models, strict=True))) if result.names else models[0]


def estimator_of(result: Result) -> Estimator:
    """Return the fitted estimator that a result holds: for a pipeline, its last step."""
    if result.method not in ESTIMATORS:
        raise InputError(f"The result is of the method {result.method!r}, which is unknown here.")
    model = ESTIMATORS[result.method](**result.parameters)
    fitted: dict[str, Any] = {name: array for name, (_, array) in result.arrays.items()}
    fitted |= {**result.values, "memory": result.memory}
    if "labels" in result.rows:
        fitted["labels"] = result.rows["labels"]
    fitted = model._restore(fitted, result.recipe.features.n_kept)
    n_passes, notes = fitted.pop("n_passes"), fitted.pop("warnings")
    model._become(result.recipe, fitted, n_passes, notes)
    return model

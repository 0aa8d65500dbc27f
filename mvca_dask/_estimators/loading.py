"""From a saved result back to its estimator."""

from collections.abc import Mapping
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._estimators.base import Estimator, PathLike, restore
from mvca_dask._estimators.fcm import FuzzyCMeans
from mvca_dask._estimators.keca import KernelECA
from mvca_dask._estimators.kmeans import KMeans
from mvca_dask._estimators.mvca import MVCA
from mvca_dask._estimators.nmf import NMF
from mvca_dask._estimators.pca import PCA
from mvca_dask._storage.results import Result, read_result

ESTIMATORS: dict[str, type[Estimator]] = {
    kind.__name__: kind for kind in (MVCA, PCA, KernelECA, KMeans, FuzzyCMeans, NMF)
}


def load(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Estimator:
    """Return the fitted estimator that `save` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        What fsspec needs to open a URL.

    Returns
    -------
    estimator
        It has ``labels_``, as a lazy array, only if they were saved.
    """
    return estimator_of(read_result(path, storage_options))


def estimator_of(result: Result) -> Estimator:
    if result.method not in ESTIMATORS:
        raise InputError(f"The result is of the method {result.method!r}, which is unknown here.")
    model = ESTIMATORS[result.method](**result.parameters)
    restore(model, result)
    return model

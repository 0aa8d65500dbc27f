"""MVCA, PCA, NMF, fuzzy c-means and k-means on matrices larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mvca_dask._core.errors import BudgetError, ClusterError, FitWarning, InputError
from mvca_dask._version import __version__

if TYPE_CHECKING:
    from mvca_dask import extend, metrics, plot
    from mvca_dask._cluster import start_cluster
    from mvca_dask._estimators.clustering import FuzzyCMeans, KMeans
    from mvca_dask._estimators.keca import KernelECA
    from mvca_dask._estimators.loading import load, save
    from mvca_dask._estimators.many import fit_many
    from mvca_dask._estimators.mvca import MVCA
    from mvca_dask._estimators.nmf import NMF, ConsensusNMF
    from mvca_dask._estimators.pca import PCA
    from mvca_dask._estimators.sweep import SweepResult, sweep
    from mvca_dask._estimators.unmixing import Unmixing
    from mvca_dask._matrix.matrix import Matrix
    from mvca_dask._matrix.opening import open_matrix
    from mvca_dask._storage.checkpoint import CheckpointFolder

__all__ = [
    "MVCA",
    "NMF",
    "PCA",
    "BudgetError",
    "CheckpointFolder",
    "ClusterError",
    "ConsensusNMF",
    "FitWarning",
    "FuzzyCMeans",
    "InputError",
    "KMeans",
    "KernelECA",
    "Matrix",
    "SweepResult",
    "Unmixing",
    "__version__",
    "extend",
    "fit_many",
    "load",
    "metrics",
    "open_matrix",
    "plot",
    "save",
    "start_cluster",
    "sweep",
]

# Imported on first use: workers and `--help` should not wait for scikit-learn.
_SUBMODULES = ("extend", "metrics", "plot")
_HOMES = {
    "CheckpointFolder": "_storage.checkpoint",
    "ConsensusNMF": "_estimators.nmf",
    "FuzzyCMeans": "_estimators.clustering",
    "KMeans": "_estimators.clustering",
    "KernelECA": "_estimators.keca",
    "MVCA": "_estimators.mvca",
    "Matrix": "_matrix.matrix",
    "NMF": "_estimators.nmf",
    "PCA": "_estimators.pca",
    "SweepResult": "_estimators.sweep",
    "Unmixing": "_estimators.unmixing",
    "fit_many": "_estimators.many",
    "load": "_estimators.loading",
    "open_matrix": "_matrix.opening",
    "save": "_estimators.loading",
    "start_cluster": "_cluster",
    "sweep": "_estimators.sweep",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

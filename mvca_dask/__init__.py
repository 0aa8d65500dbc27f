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
_MODULES = {
    "_cluster": ["start_cluster"],
    "_estimators.clustering": ["FuzzyCMeans", "KMeans"],
    "_estimators.keca": ["KernelECA"],
    "_estimators.loading": ["load", "save"],
    "_estimators.many": ["fit_many"],
    "_estimators.mvca": ["MVCA"],
    "_estimators.nmf": ["NMF", "ConsensusNMF"],
    "_estimators.pca": ["PCA"],
    "_estimators.sweep": ["SweepResult", "sweep"],
    "_estimators.unmixing": ["Unmixing"],
    "_matrix.matrix": ["Matrix"],
    "_matrix.opening": ["open_matrix"],
    "_storage.checkpoint": ["CheckpointFolder"],
}


def __getattr__(name: str) -> Any:
    if name in ("extend", "metrics", "plot"):
        return import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

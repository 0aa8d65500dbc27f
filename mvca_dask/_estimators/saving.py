"""An estimator's way to storage: results, exports and checkpoints."""

import inspect
import os
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._engine.mapping import PerRow
from mvca_dask._engine.progress import showing
from mvca_dask._estimators import parameters
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._storage.checkpoint import Checkpoint
from mvca_dask._storage.exports import export_rows
from mvca_dask._storage.exports.pieces import Fit

PathLike = str | os.PathLike[str]
# What a loaded model would do in its own way, whatever the saved subclass did.
_APPLYING = ("transform", "inverse_transform", "predict", "score")
# A call that leaves these to their defaults resumes a checkpoint from when they had others.
FORMER_DEFAULTS = {"m": ("'auto'", "2.0")}


def identity_of(estimator: Any) -> tuple[str, dict[str, Any]]:
    """Return the method and the parameters to save. A subclass is saved as what it derives from."""
    kind, ours = type(estimator), _our_class(estimator)
    for name in _APPLYING:
        if hasattr(ours, name) and getattr(kind, name) is not getattr(ours, name):
            raise InputError(
                f"{kind.__name__} redefines {name}, but a result holds no code and would load as "
                f"{ours.__name__}. Pickle the estimator instead."
            )
    return ours.__name__, {n: parameters.plain(v) for n, v in _parameters_of(estimator).items()}


def export(
    name: str, rows: dict[str, PerRow], fit: Fit, matrix: Matrix, path: PathLike, overwrite: bool
) -> None:
    with showing(name, "writing the results"):
        export_rows(rows, matrix, path, overwrite=overwrite, fit=fit)


def checkpoint_of(estimator: Any, **fit_arrays: Any) -> Checkpoint | None:
    """`fit_arrays` are the small arrays given to `fit`, which a checkpoint must match too."""
    given = _parameters_of(estimator) | estimator.get_params()
    folder = given.pop("checkpoint")
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"checkpoint must be a folder or a URL, not {folder!r}.")
    texts = {name: parameters.fingerprint(v) for name, v in (given | fit_arrays).items()}
    former = {name: old for name, (new, old) in FORMER_DEFAULTS.items() if texts.get(name) == new}
    return Checkpoint(folder, {"method": type(estimator).__name__, **texts}, former)


def _our_class(estimator: Any) -> type:
    return next(
        kind for kind in type(estimator).__mro__ if kind.__module__.startswith("mvca_dask.")
    )


def _parameters_of(estimator: Any) -> dict[str, Any]:
    """Return those of this package's class, which a subclass may fix or add to."""
    names = sorted(inspect.signature(_our_class(estimator)).parameters)
    return {name: getattr(estimator, name) for name in names}

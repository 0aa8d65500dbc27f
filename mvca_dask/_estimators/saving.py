"""An estimator's way to storage: results, exports and checkpoints."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._engine.mapping import PerRow
from mvca_dask._engine.progress import showing
from mvca_dask._estimators import parameters
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._storage.checkpoint import Checkpoint
from mvca_dask._storage.results import Result, check_output, write_result

PathLike = str | os.PathLike[str]


def save(
    result: Callable[[], Result],
    path: PathLike,
    matrix: Matrix | None,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """Write a result, which is not made unless it may be written."""
    check_output(path, overwrite=overwrite, inputs=[matrix], storage_options=storage_options)
    write_result(
        result(), path, matrix=matrix, overwrite=overwrite, storage_options=storage_options
    )


def export(
    name: str, rows: dict[str, PerRow], matrix: Matrix, path: PathLike, overwrite: bool
) -> None:
    from mvca_dask._storage.exports import export_rows

    with showing(name, "writing the results"):
        export_rows(rows, matrix, path, overwrite=overwrite)


def checkpoint_of(estimator: Any, **fit_arrays: Any) -> Checkpoint | None:
    """`fit_arrays` are the small arrays given to `fit`, which a checkpoint must match too."""
    given = estimator.get_params()
    folder = given.pop("checkpoint")
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"checkpoint must be a folder or a URL, not {folder!r}.")
    texts = {name: parameters.fingerprint(v) for name, v in (given | fit_arrays).items()}
    return Checkpoint(folder, {"method": type(estimator).__name__, **texts})

"""Checks of estimators' parameters, and their plain forms for checkpoints and results."""

import hashlib
import inspect
import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.limits import LIMITS, check_limit
from mvca_dask._kernels.tiles import dense
from mvca_dask._sources.location import redact
from mvca_dask._storage.checkpoint import CheckpointFiles

#: The methods that a subclass must not redefine if it is to be saved.
_APPLYING = ("transform", "inverse_transform", "predict", "score")
#: Defaults that have changed, as (now, before). A call that leaves one to its default also
#: resumes a checkpoint that has the earlier default.
_FORMER_DEFAULTS = {"m": ("'auto'", "2.0")}


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if name in LIMITS:
        check_limit(name, int(value))
    return int(value)


def number(
    name: str, value: Any, least: float = 0.0, most: float = math.inf, *, above: bool = False
) -> float:
    """Return a finite number in a range, which with `above` does not include its lower end."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not valid or not least <= value <= most or (above and value == least):
        wanted = f"above {least:g}" if above else f"of at least {least:g}"
        wanted += f" and at most {most:g}" if math.isfinite(most) else ""
        raise InputError(f"{name} must be a number {wanted}, not {value!r}.")
    return float(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def count_or_share(value: Any, shape: tuple[int, int]) -> int | float:
    """Return a number of axes that a matrix of this shape has, or a share between 0 and 1."""
    if isinstance(value, Real) and not isinstance(value, Integral):
        if not 0 < float(value) < 1:
            raise InputError(
                f"n_components must be a whole number, or a share between 0 and 1, not {value!r}."
            )
        return float(value)
    if count("n_components", value) > min(shape):
        raise InputError(
            f"n_components={value} is too large: X has n_samples={shape[0]} and "
            f"n_features={shape[1]}, so at most {min(shape)} axes."
        )
    return int(value)


def finite_rows(name: str, value: Any, n_columns: int) -> Array:
    """Return a float64 copy of a small matrix that the user gave."""
    try:
        rows = np.array(dense(value), ndmin=2, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if rows.ndim != 2 or rows.shape[1] != n_columns:
        raise InputError(f"{name} must have X's {n_columns} columns, but has shape {rows.shape}.")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise InputError(f"{name} contains NaN or infinity at row {row}, column {column}.")
    return rows


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**63))
    return count("random_state", random_state, 0) % 2**63


def as_saved(estimator: Any) -> tuple[str, dict[str, Any]]:
    """Return the class name and the parameters to save. A subclass is saved as our class."""
    kind, ours = type(estimator), _our_class(estimator)
    for name in _APPLYING:
        if hasattr(ours, name) and getattr(kind, name) is not getattr(ours, name):
            raise InputError(
                f"{kind.__name__} redefines {name}, but a result holds no code and would load as "
                f"{ours.__name__}. Pickle the estimator instead."
            )
    return ours.__name__, {name: plain(value) for name, value in _parameters(estimator).items()}


def checkpoint_of(estimator: Any, **fit_arrays: Any) -> CheckpointFiles | None:
    """Return the estimator's checkpoint, which only a fit with the same parameters may resume.

    `fit_arrays` are the small arrays given to `fit`, which must be the same too.
    """
    given = _parameters(estimator) | estimator.get_params()
    folder = given.pop("checkpoint")
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"checkpoint must be a folder or a URL, not {folder!r}.")
    texts = {name: fingerprint(value) for name, value in (given | fit_arrays).items()}
    former = {name: old for name, (new, old) in _FORMER_DEFAULTS.items() if texts.get(name) == new}
    return CheckpointFiles(folder, {"method": type(estimator).__name__, **texts}, former)


def _our_class(estimator: Any) -> type:
    """Return the estimator's class, or for a user's subclass, the one of ours that it extends."""
    classes = type(estimator).__mro__
    return next(kind for kind in classes if kind.__module__.startswith("mvca_dask."))


def _parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters of our class, which a subclass may fix or add to."""
    names = sorted(inspect.signature(_our_class(estimator)).parameters)
    return {name: getattr(estimator, name) for name in names}


def plain(value: Any) -> Any:
    """Return a parameter as a result stores it: no random generator, and no secret in a URL."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, str | os.PathLike):
        return redact(os.fspath(value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, set | frozenset):
        return sorted(value)
    is_matrix = not isinstance(value, np.ndarray) and np.ndim(value) == 2
    return dense(value) if is_matrix else value


def fingerprint(value: Any) -> str:
    """Return a parameter as text, which a checkpoint compares. An array is hashed."""
    value = plain(value)
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(np.ascontiguousarray(value, np.float64).data).hexdigest()
        return f"an array of shape {value.shape} ({digest[:16]})"
    return repr(list(value) if isinstance(value, tuple | range) else value)

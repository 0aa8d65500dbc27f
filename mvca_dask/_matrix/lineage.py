"""What a model's results carry to the next model: their rows' labels, and whose they are."""

import weakref
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix

T = TypeVar("T")

# By a dask array's name, which changes with its values. A NumPy array may be shuffled in place.
_SAMPLES: dict[str, Axes] = {}
# By an array's id, for as long as it lives.
_MODELS: dict[int, str] = {}


def labelled_like(matrix: Matrix, results: T) -> T:
    samples = matrix._samples
    if isinstance(results, da.Array) and len(samples.dims) == 1 and samples.coordinates:
        _SAMPLES[results.name] = samples
        weakref.finalize(results, _SAMPLES.pop, results.name, None)
    return results


def note_model(results: Any, digest: str) -> None:
    if isinstance(results, np.ndarray | da.Array):
        _MODELS[id(results)] = digest
        weakref.finalize(results, _MODELS.pop, id(results), None)


def model_of(results: Any) -> str | None:
    """Return the digest of the model that gave this very array, if one did."""
    return _MODELS.get(id(results))


def with_lineage(matrix: Matrix, source: Any) -> Matrix:
    """Give a matrix what is known of its source, if that is a model's result."""
    samples = _SAMPLES.get(source.name) if isinstance(source, da.Array) else None
    if (samples is None and model_of(source) is None) or matrix._recipe.positions != (-1,):
        return matrix
    samples = matrix._samples if samples is None else samples.kept()
    recipe = matrix._recipe.noting(scores_of=model_of(source))
    return Matrix(matrix._dataset.source, samples, recipe, matrix._origin)

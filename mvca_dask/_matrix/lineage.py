"""The labels of rows, carried from a matrix to the lazy results that a model gives for it."""

import weakref
from typing import Any, TypeVar

import dask.array as da

from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix, origin_of, recipe_of, samples_of, selection_of

T = TypeVar("T")

# By a dask array's name, which changes with its values. A NumPy array may be shuffled in place.
_SAMPLES: dict[str, Axes] = {}


def labelled_like(matrix: Matrix, results: T) -> T:
    samples = samples_of(matrix)
    if isinstance(results, da.Array) and len(samples.dims) == 1 and samples.coordinates:
        _SAMPLES[results.name] = samples
        weakref.finalize(results, _SAMPLES.pop, results.name, None)
    return results


def with_lineage(matrix: Matrix, source: Any) -> Matrix:
    """Give a matrix the labels of the rows that its source was computed from, if it was."""
    samples = _SAMPLES.get(source.name) if isinstance(source, da.Array) else None
    if samples is None or recipe_of(matrix).positions != (-1,):
        return matrix
    return Matrix(selection_of(matrix).source, samples.kept(), recipe_of(matrix), origin_of(matrix))

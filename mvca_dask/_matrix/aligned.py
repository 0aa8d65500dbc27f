"""Arrays that go with a matrix: its mask, and values for its rows, columns or entries."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array
from mvca_dask._core.errors import InputError
from mvca_dask._engine.dataset import Dataset
from mvca_dask._formats import ReadOptions
from mvca_dask._matrix import pet
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import axes_over, check_aligned, label_match
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import open_variable
from mvca_dask._sources.arrays import as_variable
from mvca_dask._sources.loaded import check_loadable
from mvca_dask._sources.location import Location
from mvca_dask._sources.masks import Scattered
from mvca_dask._sources.variable import Variable, shape_text


def apply_mask(matrix: Matrix, mask: Any, storage_options: Mapping[str, Any] | None) -> Matrix:
    """Leave out rows or columns, whichever the mask has the shape and labels of. Rows win a tie."""
    variable, mask_origin = open_variable(mask, storage_options=storage_options)
    samples, features = matrix._samples, matrix._recipe.raw
    variable = _broadcast(_broadcast(variable, samples, "The mask"), features, "The mask")
    n_values, whole = math.prod(variable.shape), Axes.of(variable, range(len(variable.shape)))
    sides = [side for side in (samples, features) if side.size == n_values]
    for axes in sorted(sides, key=lambda side: -label_match(side, whole)):
        if (values := _values_over(variable, axes, "The mask")) is not None:
            break
    else:
        raise InputError(
            f"The mask has the shape {shape_text(variable.shape)}, which is neither the "
            f"rows' ({shape_text(samples.shape)}) nor the columns' ({shape_text(features.shape)})."
        )
    keep = np.ravel((values != 0) & ~np.isnan(values))
    if not keep.any():
        raise InputError("The mask keeps nothing: all of its values are false.")
    origin = replace(matrix._origin, locations=matrix._origin.locations + mask_origin.locations)
    chosen = replace(axes, keep=None).narrowed(keep)  # A mask overrides the source's own choice.
    if axes is samples:
        return Matrix(matrix._dataset.source, chosen, matrix._recipe, origin)
    recipe = replace(matrix._recipe, raw=chosen, usual=None)
    return Matrix(matrix._dataset.source, samples, recipe, origin)


def column_values(
    values: Any, matrix: Matrix, name: str, storage_options: Mapping[str, Any] | None = None
) -> Array:
    """Return (d,) floats from an array, a file, or a scan's "duration" or "decay" weights."""
    if isinstance(values, str) and values in ("decay", "duration", "durations"):
        weights = pet.decayed_durations if values == "decay" else pet.frame_durations
        return weights(matrix._recipe.features, matrix._origin.description)
    variable, _ = open_variable(values, storage_options=storage_options)
    features = matrix._recipe.features
    found = _over_columns(_broadcast(variable, features, name), features, name, matrix._samples)
    if found is None or found.size != features.n_kept:
        raise InputError(
            f"{name} needs one value for each of the {features.n_kept} columns, "
            f"but its shape is {variable.shape}."
        )
    return found.ravel()


def column_weights(values: Any, matrix: Matrix) -> Array:
    """Return the (d,) weights that `feature_weight` gives, which are ones if it is None."""
    if values is None:
        return np.ones(matrix.shape[1])
    weights = column_values(values, matrix, "feature_weight")
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        # In single precision, the cosine of 90° is −4e-8.
        advice = " If that is rounding, as at a pole, use clip(0)." if weights[bad[0]] < 0 else ""
        raise InputError(
            f"feature_weight must be finite and not negative, but is {weights[bad[0]]} for "
            f"column {bad[0]}.{advice}"
        )
    if not weights.any():
        raise InputError("Every feature weight is zero; at least one column must count.")
    if not 1e-50 < (largest := weights.max()) < 1e50:  # Scores would leave float32's range.
        raise InputError(f"The largest feature weight is {largest:g}. Divide them all by it.")
    return weights


def match_columns(values: Any, features: Axes, name: str) -> Any:
    """Check the labels of a curve or of given components against the columns'.

    What has labels comes back as floats of shape (d,) or (k, d), for the kept columns. Anything
    else comes back as it is, and the caller checks the shape of both.
    """
    if isinstance(values, list | tuple) and any(map(_may_have_labels, values)):
        return [match_columns(row, features, name) for row in values]
    if not (_may_have_labels(values) or isinstance(values, str | os.PathLike | Location)):
        return values
    options = ReadOptions(kept_before=features.headings)
    found = _over_columns(open_variable(values, None, options)[0], features, name)
    return load_array(values) if found is None else found


def load_array(source: Any, storage_options: Mapping[str, Any] | None = None) -> Array:
    """Return a small array or file whole, as floats in its own shape."""
    variable, origin = open_variable(source, storage_options=storage_options)
    return _load(variable, list(range(len(variable.shape))), origin.description).astype(np.float64)


def open_aligned(values: Any, matrix: Matrix, name: str, *, n_columns: int | None) -> Dataset:
    """Open values for each of the source's rows, such as weights, and keep the matrix's rows.

    They must have `n_columns` columns, or any number if that is None. Values for every column
    of the source lose the columns that the matrix has lost. They are never scaled.
    """
    samples, features = matrix._samples, matrix._recipe.features
    if isinstance(values, Matrix):
        given = values._samples, values._recipe.features
        source, address = values._dataset.source, values._dataset.address
        if source.shape[0] != samples.size or values._dataset.prepare is not None:
            raise InputError(f"{name} must have the source's {samples.size} rows, and be unscaled.")
    else:
        variable, origin = open_variable(values, None, ReadOptions(kept_before=features.headings))
        if n_columns == 1:
            variable = _broadcast(variable, samples, name)
        if samples.keep is not None and variable.shape == (samples.n_kept,) and n_columns == 1:
            check_aligned(samples.kept(), Axes.of(variable, [0]), name, across=features)
            scattered = Scattered(variable.source([0], [], name), samples.keep)
            return Dataset(scattered, samples.keep, address=origin.address)
        rows, columns = _rows_and_columns(variable, matrix, name, n_columns)
        given = Axes.of(variable, rows), Axes.of(variable, columns)
        source, address = variable.source(rows, columns, name), origin.address

    width = source.shape[1]
    check_aligned(samples, given[0], name, across=features)
    if n_columns in (features.n_kept, features.size):
        check_aligned(features if width == features.size else features.kept(), given[1], name)
    for_every_column = width == features.size and n_columns in (None, features.n_kept)
    if features.keep is not None and for_every_column:
        return Dataset(source, samples.keep, np.flatnonzero(features.keep), address=address)
    if n_columns is not None and width != n_columns:
        raise InputError(f"{name} must have {n_columns} column(s) for each row, but has {width}.")
    return Dataset(source, samples.keep, address=address)


def _broadcast(variable: Variable, axes: Axes, name: str) -> Variable:
    """Repeat values along the axes that they lack, if their own are some of these by name."""
    if not variable.dims or not set(variable.dims) < set(axes.dims):
        return variable
    sizes = dict(zip(axes.dims, axes.shape, strict=True))
    if variable.shape != (shape := tuple(sizes[dim] for dim in variable.dims)):
        raise InputError(
            f"{name} has the shape {shape_text(variable.shape)} along "
            f"{', '.join(variable.dims)}, where the matrix has {shape_text(shape)}."
        )
    order = [variable.dims.index(dim) for dim in axes.dims if dim in variable.dims]
    own = [size if dim in variable.dims else 1 for dim, size in sizes.items()]
    values = np.broadcast_to(_load(variable, order, name).reshape(own), axes.shape)
    return as_variable(values).labelled(**variable.labels | {"dims": axes.dims})


def _may_have_labels(values: Any) -> bool:
    """pandas's objects have `axes`, xarray's `dims`, and nibabel's an `affine`."""
    return any(hasattr(values, attribute) for attribute in ("axes", "dims", "affine"))


def _values_over(
    variable: Variable, axes: Axes, name: str, across: Axes | None = None
) -> Array | None:
    """Load (size,) or (k, size) values for every place of `axes`. None if the shape is another."""
    every = list(range(len(variable.shape)))
    if (own := axes_over(variable, axes, every[1:], every)) is None:
        return None
    check_aligned(axes, Axes.of(variable, own), name, across)
    others = [axis for axis in every if axis not in own]
    return _load(variable, others + own, name).reshape((-1, axes.size) if others else -1)


def _over_columns(
    variable: Variable, features: Axes, name: str, across: Axes | None = None
) -> Array | None:
    """Return (d,) or (k, d) floats from values for all or the kept columns, or else None."""
    for axes in (features, features.kept()):
        if (values := _values_over(variable, axes, name, across)) is not None:
            return (values if axes.keep is None else values[..., axes.keep]).astype(np.float64)
    return None


def _rows_and_columns(
    variable: Variable, matrix: Matrix, name: str, n_columns: int | None
) -> tuple[list[int], list[int]]:
    """Return which of an array's axes run over the matrix's rows, and which are the rest."""
    samples, features = matrix._samples, matrix._recipe.features
    shape, every = variable.shape, list(range(len(variable.shape)))
    rows = axes_over(variable, samples, every if n_columns in (None, 1) else [])
    if rows is None and len(shape) == len(samples.shape) + len(features.shape):
        # It may be laid out like the source, whose columns need not be its last axes.
        columns = [position % len(shape) for position in matrix._recipe.positions]
        others = [axis for axis in every if axis not in columns]
        fits = tuple(shape[axis] for axis in others + columns) == samples.shape + features.shape
        if fits and n_columns in (None, features.n_kept, features.size):
            return others, columns
    rows = rows or axes_over(variable, samples, every[: len(samples.shape)], every[:1])
    if rows is None:
        masked = "" if samples.keep is None else ", those that are left out included"
        raise InputError(
            f"{name} has the shape {shape}, but needs a value for each of the source's "
            f"{samples.size} rows{masked}."
        )
    rest, named = [axis for axis in every if axis not in rows], axes_over(variable, features)
    return rows, named if named and sorted(named) == rest else rest


def _load(variable: Variable, order: list[int], name: str) -> Array:
    """Return all the values, with their axes in this order."""
    check_loadable(math.prod(variable.shape) * variable.dtype.itemsize, name, "")
    rows, columns = (order[:1], order[1:]) if len(order) == 2 else (order, [])
    values = variable.source(rows, columns, name).read(EVERY)
    shape = [variable.shape[axis] for axis in order]
    return np.reshape(values.toarray() if sp.issparse(values) else values, shape)

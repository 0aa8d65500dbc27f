"""Arrays that go with a matrix: its mask, and values for its rows, columns or entries."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import EVERY, Selection
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix, origin_of, recipe_of, samples_of, selection_of
from mvca_dask._matrix.splitting import Opened, open_variable
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.making import check_loadable, make_source
from mvca_dask._sources.variable import shape_text

# In millimetres: far below a voxel, and above the rounding of a header's single precision.
_AFFINE_TOLERANCE = 1e-3


def apply_mask(matrix: Matrix, mask: Any, storage_options: Mapping[str, Any] | None) -> Matrix:
    """Leave out rows or columns, whichever the mask has the shape of. Rows win a tie."""
    opened = open_variable(mask, storage_options=storage_options)
    _check_overlay(opened, matrix, "The mask")
    samples, features = samples_of(matrix), recipe_of(matrix).features
    by_name = set(opened.variable.dims) == set(features.dims)
    for axes in (features, samples) if by_name else (samples, features):
        if (order := _order_over(opened, axes)) is not None:
            break
    else:
        raise InputError(
            f"The mask has the shape {shape_text(opened.variable.shape)}, which is neither the "
            f"rows' ({shape_text(samples.shape)}) nor the columns' ({shape_text(features.shape)})."
        )
    _check_order(opened, order, axes, "The mask")
    values = _load(opened, order)
    keep = (values != 0) & ~np.isnan(values)
    if not keep.any():
        raise InputError("The mask keeps nothing: all of its values are false.")
    origin = origin_of(matrix)
    if opened.location is not None:
        origin = replace(origin, locations=(*origin.locations, opened.location))
    if axes is samples:
        return Matrix(
            selection_of(matrix).source, samples.narrowed(keep), recipe_of(matrix), origin
        )
    recipe = replace(recipe_of(matrix), features=features.narrowed(keep))
    return Matrix(selection_of(matrix).source, samples, recipe, origin)


def column_values(
    values: Any, matrix: Matrix, name: str, storage_options: Mapping[str, Any] | None = None
) -> Array:
    """Return (d,) floats from an array, a file, or "duration" for the frames' durations."""
    if isinstance(values, str) and values in ("duration", "durations"):
        if matrix.frame_durations is None:
            raise InputError(
                f"{name} asks for frame durations, but {origin_of(matrix).description} has none: "
                "they come from FrameDuration in a BIDS sidecar."
            )
        return matrix.frame_durations.astype(np.float64)
    opened = open_variable(values, storage_options=storage_options)
    features = recipe_of(matrix).features
    if (order := _order_over(opened, features)) is not None:
        _check_order(opened, order, features, name)
        flat = _load(opened, order).astype(np.float64)
        return flat if features.keep is None else flat[features.keep]
    if (order := _order_over(opened, Axes(("feature",), (features.n_kept,)))) is not None:
        if (names := features.names) is not None:
            kept = Axes(("feature",), names.shape, {"feature": Coordinate(("feature",), names)})
            _check_order(opened, order, kept, name)
        return _load(opened, order).astype(np.float64)
    raise InputError(
        f"{name} needs one value for each of the {features.n_kept} columns, "
        f"but its shape is {opened.variable.shape}."
    )


def load_array(source: Any, storage_options: Mapping[str, Any] | None = None) -> Array:
    """Return a small array or file whole, as floats in its own shape."""
    opened = open_variable(source, storage_options=storage_options)
    shape = opened.variable.shape
    return _load(opened, list(range(len(shape)))).astype(np.float64).reshape(shape)


def open_aligned(values: Any, matrix: Matrix, name: str, *, n_columns: int | None) -> Selection:
    """Return values for each of the source's rows as a selection of the matrix's rows.

    They must have `n_columns` columns, or any number if that is None. Values for every column
    of the source lose the columns that the matrix has lost. They are never scaled.
    """
    samples, features = samples_of(matrix), recipe_of(matrix).features
    if isinstance(values, Matrix):
        source, address = selection_of(values).source, selection_of(values).address
        if source.shape[0] != samples.size or selection_of(values).prepare is not None:
            raise InputError(f"{name} must have the source's {samples.size} rows, and be unscaled.")
    else:
        opened = open_variable(values)
        _check_overlay(opened, matrix, name)
        rows, columns = _side_axes(opened, matrix, name, n_columns)
        _check_order(opened, rows, samples, name)
        if n_columns in (features.n_kept, features.size):
            _check_order(opened, columns, features, name)
        source, address = make_source(opened.variable.data, rows, columns, name), opened.address

    width = source.shape[1]
    if (
        features.keep is not None
        and width == features.size
        and n_columns in (None, features.n_kept)
    ):
        return Selection(source, samples.keep, selection_of(matrix).columns, address=address)
    if n_columns is not None and width != n_columns:
        raise InputError(f"{name} must have {n_columns} column(s) for each row, but has {width}.")
    return Selection(source, samples.keep, address=address)


def _side_axes(
    opened: Opened, matrix: Matrix, name: str, n_columns: int | None
) -> tuple[list[int], list[int]]:
    samples, features = samples_of(matrix), recipe_of(matrix).features
    shape, dims = opened.variable.shape, opened.variable.dims
    every = list(range(len(shape)))
    if n_columns in (None, 1) and (order := _order_over(opened, samples)) is not None:
        return order, []
    if set(samples.dims) < set(dims):
        rows = [dims.index(dim) for dim in samples.dims]
        rest = features.dims if set(features.dims) < set(dims) else dims
        if tuple(shape[axis] for axis in rows) == samples.shape:
            return rows, [dims.index(dim) for dim in rest if dim not in samples.dims]
    if len(shape) == len(samples.shape) + len(features.shape):
        # Laid out like the source, whose columns need not be its last axes.
        columns = [position % len(shape) for position in recipe_of(matrix).positions]
        rows = [axis for axis in every if axis not in columns]
        fits = tuple(shape[axis] for axis in rows + columns) == samples.shape + features.shape
        if fits and n_columns in (None, features.n_kept, features.size):
            return rows, columns
    for leading in (samples.shape, (samples.size,)):
        if shape[: len(leading)] == leading:
            return every[: len(leading)], every[len(leading) :]
    masked = "" if samples.keep is None else ", those that are left out included"
    raise InputError(
        f"{name} has the shape {shape}, but needs a value for each of the source's "
        f"{samples.size} rows{masked}."
    )


def _order_over(opened: Opened, axes: Axes) -> list[int] | None:
    """Return the order of an array's axes that gives one value a place, or None if none does."""
    shape, dims = opened.variable.shape, opened.variable.dims
    named = set(dims) == set(axes.dims)
    order = [dims.index(dim) for dim in axes.dims] if named else list(range(len(shape)))
    sizes = [shape[axis] for axis in order if shape[axis] != 1]
    fits = sizes == [size for size in axes.shape if size != 1] or sizes == [axes.size]
    return order if fits and shape and math.prod(shape) == axes.size else None


def _load(opened: Opened, order: list[int]) -> Array:
    data = opened.variable.data
    check_loadable(math.prod(data.shape) * data.dtype.itemsize, opened.description, "")
    rows, columns = (order[:1], order[1:]) if len(order) == 2 else (order, [])
    source = make_source(data, rows, columns, opened.description)
    values = source.read(EVERY)
    return np.ravel(values.toarray() if sp.issparse(values) else values)


def _check_order(opened: Opened, order: list[int], axes: Axes, name: str) -> None:
    """Refuse labels which show that the values, taken by position, would land in wrong places."""
    variable = opened.variable
    given = [(variable.dims[axis], variable.shape[axis]) for axis in order]
    own = list(zip(axes.dims, axes.shape, strict=True))
    given, own = ([pair for pair in side if pair[1] > 1] for side in (given, own))
    if [size for _, size in given] != [size for _, size in own]:
        return
    for (theirs, _), (ours, _) in zip(given, own, strict=True):
        if theirs not in variable.coordinates or ours not in axes.coordinates:
            continue
        expected = axes.coordinates[ours]
        if (found := expected.first_difference(variable.coordinates[theirs])) is not None:
            place, wanted, label = found
            # On an axis of another name, labels that the matrix lacks are only other names.
            if theirs == ours or expected.holds(label):
                raise InputError(
                    f"{name} is not in the matrix's order: at place {place} of {ours!r} it has "
                    f"{label!r}, where the matrix has {wanted!r}. Reorder it, or pass bare values."
                )


def _check_overlay(opened: Opened, matrix: Matrix, name: str) -> None:
    geometry = opened.variable.geometry
    if geometry is None or matrix.affine is None:
        return
    if not np.allclose(geometry["affine"], matrix.affine, rtol=0, atol=_AFFINE_TOLERANCE):
        raise InputError(
            f"{name}, {opened.description}, does not overlay the image: their affines differ. "
            "Resample it to the image's grid."
        )

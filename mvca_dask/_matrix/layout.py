"""Which of a variable's axes become the columns of a matrix, and which its rows."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._core.limits import check_limit
from mvca_dask._formats import ReadOptions
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import index_of, is_named
from mvca_dask._matrix.matrix import Matrix, revised
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import History, Recipe
from mvca_dask._sources.arrays import matrix_shape
from mvca_dask._sources.variable import LEFT_OUT, Coordinate, Variable, shape_text, unnamed_dims

Features: TypeAlias = int | str | Sequence[int | str] | None
#: The axis along which files are joined when each is a column.
FRAME = "frame"
_HORIZONTAL = {"x", "y", "lat", "lon", "latitude", "longitude", "rlat", "rlon"}
_VERTICAL = {"z", "lev", "level", "plev", "depth", "height"}


def asks_for_frames(variable: Variable, features: Features) -> bool:
    return np.ravel(np.array(features, object)).tolist() == [FRAME] and FRAME not in variable.dims


def as_one_row(
    variable: Variable, origin: Origin, options: ReadOptions, strict: bool | None, *, is_frame: bool
) -> Matrix:
    """Return a whole file as a row. If it `is_frame`, its stack will be transposed."""
    columns = grid_axes(variable, origin) or range(len(variable.dims))
    matrix = raw_matrix(variable, origin, columns, options, strict, one_row=True)
    return revised(matrix, history=replace(matrix._recipe.history, file_per_frame=is_frame))


def raw_matrix(
    variable: Variable,
    origin: Origin,
    wanted: Features,
    options: ReadOptions,
    strict: bool | None,
    *,
    one_row: bool,
) -> Matrix:
    """Return a variable as a matrix with the `wanted` axes as columns."""
    columns = feature_axes(variable, origin, wanted, one_row=one_row)
    ndim = len(variable.dims)
    rows = [axis for axis in range(ndim) if axis not in columns]
    for side, size in zip(("rows", "columns"), matrix_shape(variable, rows, columns), strict=True):
        check_limit(side, size, origin.description)
    variable.check_chunks(strict, columns)
    remedy = ""
    if origin.locations and len(columns) < ndim:
        chosen = None if columns == feature_axes(variable, origin, None) else columns
        given = {"variable": origin.name, "features": chosen, **options.given()}
        headings = Axes.of(variable, [ndim - 1]).headings if options.given() else []
        remedy = _convert_command(str(origin.locations[0]), given, [*headings, *variable.dropped])
    source = variable.source(rows, columns, origin.description, remedy)
    samples, features = split_axes(variable, columns)
    samples, features = _usual(samples, not options.earlier), _usual(features.loaded(), True)
    positions = tuple(axis - ndim for axis in columns)
    recipe = Recipe(
        features,
        # Other sources of the same cells will not have them in columns.
        (-1,) if variable.samples_in_columns and wanted is None else positions,
        variable=origin.name,
        dropped=variable.dropped,
        history=History(log_base=variable.log_base, units=variable.units),
        usual=features.keep,
    )
    return Matrix(source, samples, recipe, origin)


def _usual(axes: Axes, leave_out: bool) -> Axes:
    """Turn the flags of the places that a source leaves out by default into a mask."""
    if (flags := axes.labels(LEFT_OUT)) is None:
        return axes
    axes = replace(axes, coordinates={n: c for n, c in axes.coordinates.items() if n != LEFT_OUT})
    return axes.narrowed(flags == 0) if leave_out and not flags.all() else axes


def _convert_command(path: str, options: Mapping[str, Any], headings: list[str]) -> str:
    """Return the command that converts a file, with `open_matrix`'s options as its flags."""

    def column(value: Any) -> str:
        # In a flag, 2 means the column headed "2" if there is one, but 02 is always a position.
        value = {True: 0, False: "none"}[value] if isinstance(value, bool) else value
        return f"0{value}" if isinstance(value, int) and str(value) in headings else str(value)

    words = ["mvca-dask", "convert", path, "-o", "converted.zarr"]
    for name, value in options.items():
        if name == "header":
            words.append("--header" if value else "--no-header")
        elif value is not None:
            values = [value] if isinstance(value, str | int) else value
            text = ",".join(map(column if name in ("row_names", "drop_columns") else str, values))
            if text:
                words += [f"--{name.replace('_', '-')}", "tab" if text == "\t" else text]
    return shlex.join(words)


def grid_axes(variable: Variable, origin: Origin) -> list[int]:
    """Return the axes in space of an image or a map that has one value at each place, or none."""
    dims = [dim.lower() for dim in variable.dims]
    grid = [axis for axis, dim in enumerate(dims) if dim in _HORIZONTAL | _VERTICAL]
    single = all(size == 1 or axis in grid for axis, size in enumerate(variable.shape))
    # In memory, x and y are often just the names of a table's axes.
    is_image = (origin.locations or origin.geometry) and len(_HORIZONTAL.intersection(dims)) > 1
    return grid if single and is_image and not variable.sparse else []


def feature_axes(
    variable: Variable, origin: Origin, features: Features, *, one_row: bool = False
) -> tuple[int, ...]:
    """Return the positions of the axes that become columns. With `one_row`, they may be all."""
    ndim = len(variable.shape)
    if ndim < 2 and not (one_row and features is not None):
        raise InputError(
            f"Expected at least 2 dimensions, but {origin.description} has the shape "
            f"{variable.shape}. Reshape your data to have a row for each sample."
        )
    if features is None:
        usual = (0,) if variable.samples_in_columns else variable.feature_axes
        return tuple(axis % ndim for axis in usual)
    dims, axes = variable.dims, []
    for axis in [features] if isinstance(features, Integral | int | str) else features:
        if axis in dims:
            axes.append(dims.index(axis))
        elif str(axis).removeprefix("-").isdecimal() and -ndim <= int(axis) < ndim:
            axes.append(int(axis) % ndim)
        else:
            named = "" if dims == unnamed_dims(ndim) else f", and its axes are {', '.join(dims)}"
            raise InputError(
                f"features names the axis {axis!r}, which {origin.description} does not have. "
                f"Its shape is {shape_text(variable.shape)}{named}."
            )
    if not 0 < len(set(axes)) == len(axes) < ndim + one_row:
        raise InputError(
            f"features must name some of the {ndim} axes, each once, and leave at least one "
            f"for the rows, which {features!r} does not."
        )
    return tuple(axes)


def features_like(variable: Variable, recipe: Recipe, stacked: bool) -> Features:
    """Return the axes of a new source that correspond to a fit's columns.

    They are found by the axes' names, or else by the labels along them, or else by position.
    """
    dims = variable.dims
    if set(recipe.raw.dims) < set(dims):
        return recipe.raw.dims
    if len(dims) == len(recipe.positions) == len(recipe.raw.dims) and (stacked or len(dims) > 1):
        # The source is one row.
        if set(recipe.raw.dims) == set(dims):
            return recipe.raw.dims
        if variable.shape == tuple(np.array(recipe.raw.shape)[np.argsort(recipe.positions)]):
            return recipe.positions
    if len(dims) < 2:
        return None
    turned = variable.samples_in_columns and recipe.history.reading > 1
    if (recipe.by_name or turned) and len(dims) == 2 and is_named(recipe.raw):
        sides = [Axes.of(variable, [axis]) for axis in (0, 1)]
        shared = [index_of(s).isin(index_of(recipe.raw)).sum() if is_named(s) else 0 for s in sides]
        if shared[0] != shared[1]:
            return int(shared[1] > shared[0])
    if turned and variable.shape[0] == recipe.raw.size:
        return 0
    if len(dims) > len(recipe.positions) and -min(recipe.positions) <= len(dims):
        return recipe.positions
    return -1


def split_axes(variable: Variable, columns: Sequence[int]) -> tuple[Axes, Axes]:
    """Return the axes of the rows and of the columns. Unnamed ones are named for their role."""

    def side(positions: Sequence[int], role: str) -> Axes:
        axes = Axes.of(variable, positions)
        if variable.dims != unnamed_dims(len(variable.dims)):
            return axes
        names = [role] if len(positions) == 1 else [f"{role}_{i}" for i in range(len(positions))]
        return axes.renamed(dict(zip(axes.dims, names, strict=True)))

    rows = [axis for axis in range(len(variable.dims)) if axis not in columns]
    samples = side(rows, "sample")
    if not rows:  # The variable is one row, which its scalar coordinates label, such as its day.
        scalars = samples.loaded().coordinates.items()
        own = {n: Coordinate(("sample",), np.array(c.values).ravel(), c.attrs) for n, c in scalars}
        samples = Axes(("sample",), (1,), own)
    return samples, side(columns, "feature")

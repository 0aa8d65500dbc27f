"""Split a variable's axes into the rows and the columns of a matrix."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from mvca_dask._core.errors import InputError, convert_command
from mvca_dask._formats.options import ReadOptions
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import index_of, is_named
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._sources.making import make_source
from mvca_dask._sources.variable import Variable, shape_text, unnamed_dims

Features: TypeAlias = int | str | Sequence[int | str] | None


def feature_axes(variable: Variable, origin: Origin, features: Features) -> tuple[int, ...]:
    """Return the positions of the axes that become columns."""
    ndim = len(variable.shape)
    if ndim < 2:
        raise InputError(
            f"Expected at least 2 dimensions, but {origin.description} has the shape "
            f"{variable.shape}. Reshape your data to have a row for each sample."
        )
    if features is None:
        return tuple(axis % ndim for axis in variable.feature_axes)
    wanted = [features] if isinstance(features, Integral | int | str) else list(features)
    axes = tuple(_position(axis, variable, origin) for axis in wanted)
    if not 0 < len(set(axes)) == len(axes) < ndim:
        raise InputError(
            f"features must name some of the {ndim} axes, each once, and leave at least one "
            f"for the rows, which {features!r} does not."
        )
    return axes


def feature_axes_like(variable: Variable, origin: Origin, recipe: Recipe) -> tuple[int, ...]:
    """Return the axes of a new source that answer to a fit's columns."""
    dims = variable.dims
    if set(recipe.raw.dims) < set(dims):
        return feature_axes(variable, origin, recipe.raw.dims)
    if recipe.by_name and len(dims) == 2 and is_named(recipe.raw):
        sides = [Axes.of(variable, [axis]) for axis in (0, 1)]
        shared = [index_of(s).isin(index_of(recipe.raw)).sum() if is_named(s) else 0 for s in sides]
        if shared[0] != shared[1]:
            return (int(shared[1] > shared[0]),)
    if len(dims) > len(recipe.positions) and -min(recipe.positions) <= len(dims):
        return feature_axes(variable, origin, recipe.positions)
    return feature_axes(variable, origin, -1)


def split_axes(variable: Variable, columns: Sequence[int]) -> tuple[Axes, Axes]:
    """Return the axes of the rows and of the columns."""
    rows = [axis for axis in range(len(variable.dims)) if axis not in columns]
    return _axes(variable, rows, "sample"), _axes(variable, columns, "feature")


def as_raw_matrix(
    variable: Variable, origin: Origin, columns: Sequence[int], options: ReadOptions
) -> Matrix:
    """Return the variable as a matrix, with nothing left out or scaled."""
    ndim = len(variable.dims)
    samples, features = split_axes(variable, columns)
    positions = tuple(axis - ndim for axis in columns)
    recipe = Recipe(features.loaded(), positions, variable=origin.name, dropped=variable.dropped)
    remedy = ""
    if origin.locations:
        chosen = None if tuple(columns) == feature_axes(variable, origin, None) else columns
        given = {"variable": origin.name, "features": chosen, **options.given()}
        headings = Axes.of(variable, [ndim - 1]).headings if options.given() else []
        remedy = convert_command(str(origin.locations[0]), given, [*headings, *variable.dropped])
    rows = [axis for axis in range(ndim) if axis not in columns]
    source = make_source(variable.data, rows, columns, origin.description, remedy)
    return Matrix(source, samples, recipe, origin)


def _position(axis: Any, variable: Variable, origin: Origin) -> int:
    dims = variable.dims
    if axis in dims:
        return dims.index(axis)
    if str(axis).removeprefix("-").isdecimal() and -len(dims) <= int(axis) < len(dims):
        return int(axis) % len(dims)
    named = "" if dims == unnamed_dims(len(dims)) else f", and its axes are {', '.join(dims)}"
    raise InputError(
        f"features names the axis {axis!r}, which {origin.description} does not have. "
        f"Its shape is {shape_text(variable.shape)}{named}."
    )


def _axes(variable: Variable, positions: Sequence[int], role: str) -> Axes:
    axes = Axes.of(variable, positions)
    dims = axes.dims
    if variable.dims != unnamed_dims(len(variable.dims)):
        return axes
    names = [role] if len(dims) == 1 else [f"{role}_{i}" for i in range(len(dims))]
    return axes.renamed(dict(zip(dims, names, strict=True)))

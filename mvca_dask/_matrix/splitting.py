"""Open one variable of a source, and split its axes into rows and columns."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from mvca_dask._core.errors import InputError
from mvca_dask._formats import read_source
from mvca_dask._formats.options import ReadOptions
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix, Origin
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._sources.location import Location
from mvca_dask._sources.making import absent_chunks, make_source
from mvca_dask._sources.stored import read_all
from mvca_dask._sources.variable import Variable, choose, shape_text, unnamed_dims

Features: TypeAlias = int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class Opened:
    """The chosen variable of a source."""

    variable: Variable
    #: Its name in the source, or None if the source is a single array.
    name: str | None
    location: Location | None
    description: str
    options: ReadOptions
    #: The path and variable that were asked for. An object in hand may be any part of its file.
    address: str | None = None

    def require_chunks(self) -> None:
        """Refuse a store with an absent chunk, which would be read as its fill value."""
        absent = absent_chunks(self.variable.data)
        if absent is None and self.location is not None and not self.location.listable:
            raise InputError(f"strict cannot check {self.description}, which cannot be listed.")
        if absent is not None and (first := next(absent, None)) is not None:
            raise InputError(
                f"The chunk {first} of {self.description} is absent, the first of "
                f"{1 + sum(1 for _ in absent)}. Either it is lost, or it held only the fill "
                "value, as which it is read without `strict` (--strict)."
            )


def open_variable(
    source: Any,
    variable: str | None = None,
    options: ReadOptions | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    preferred: str | None = None,
) -> Opened:
    """Open a path or an object. If no variable is named, `preferred` is tried first."""
    options = options or ReadOptions()
    catalog, location = read_source(source, options, storage_options)
    is_path = isinstance(source, str | os.PathLike | Location)
    described = str(location) if is_path else f"the {type(source).__name__}"
    name = choose(
        catalog, preferred if variable is None and preferred in catalog else variable, described
    )
    description = f"{described} ({name})" if name else described
    address = description if is_path else None
    return Opened(catalog[name], name or None, location, description, options, address)


def feature_axes(opened: Opened, features: Features) -> tuple[int, ...]:
    """Return the positions of the axes that become columns."""
    variable = opened.variable
    ndim = len(variable.shape)
    if ndim < 2:
        raise InputError(
            f"Expected at least 2 dimensions, but {opened.description} has the shape "
            f"{variable.shape}. Reshape your data to have a row for each sample."
        )
    if features is None:
        return tuple(range(ndim - variable.n_feature_axes, ndim))
    wanted = [features] if isinstance(features, Integral | int | str) else list(features)
    axes = tuple(_position(axis, opened) for axis in wanted)
    if not 0 < len(set(axes)) == len(axes) < ndim:
        raise InputError(
            f"features must name some of the {ndim} axes, each once, and leave at least one "
            f"for the rows, which {features!r} does not."
        )
    return axes


def feature_axes_like(opened: Opened, recipe: Recipe) -> tuple[int, ...]:
    """Return the axes of a new source that answer to a fit's columns."""
    dims = opened.variable.dims
    if set(recipe.features.dims) < set(dims):
        return feature_axes(opened, recipe.features.dims)
    if len(dims) > len(recipe.positions) and -min(recipe.positions) <= len(dims):
        return feature_axes(opened, recipe.positions)
    return feature_axes(opened, -1)


def split_axes(variable: Variable, columns: Sequence[int]) -> tuple[Axes, Axes]:
    """Return the axes of the rows and of the columns."""
    rows = [axis for axis in range(len(variable.dims)) if axis not in columns]
    return _axes(variable, rows, "sample"), _axes(variable, columns, "feature")


def as_raw_matrix(opened: Opened, columns: Sequence[int]) -> Matrix:
    """Return the variable as a matrix, with nothing left out or scaled."""
    variable = opened.variable
    ndim = len(variable.dims)
    rows = [axis for axis in range(ndim) if axis not in columns]
    remedy = _convert_command(opened, columns)
    source = make_source(variable.data, rows, columns, opened.description, remedy)
    samples, features = split_axes(variable, columns)
    positions = tuple(axis - ndim for axis in columns)
    recipe = Recipe(features.loaded(), positions, variable=opened.name, dropped=variable.dropped)
    locations = () if opened.location is None else (opened.location,)
    origin = Origin(opened.description, locations, variable.geometry, opened.address)
    return Matrix(source, samples, recipe, origin)


def _position(axis: Any, opened: Opened) -> int:
    dims = opened.variable.dims
    if axis in dims:
        return dims.index(axis)
    if str(axis).removeprefix("-").isdecimal() and -len(dims) <= int(axis) < len(dims):
        return int(axis) % len(dims)
    named = "" if dims == unnamed_dims(len(dims)) else f", and its axes are {', '.join(dims)}"
    raise InputError(
        f"features names the axis {axis!r}, which {opened.description} does not have. "
        f"Its shape is {shape_text(opened.variable.shape)}{named}."
    )


def _axes(variable: Variable, positions: Sequence[int], role: str) -> Axes:
    axes = Axes.of(variable, positions)
    dims = axes.dims
    if variable.dims != unnamed_dims(len(variable.dims)):
        return axes
    names = [role] if len(dims) == 1 else [f"{role}_{i}" for i in range(len(dims))]
    return axes.renamed(dict(zip(dims, names, strict=True)))


def _convert_command(opened: Opened, columns: Sequence[int]) -> str:
    if opened.location is None:
        return ""
    words = ["mvca-dask", "convert", str(opened.location), "-o", "converted.zarr"]
    if opened.name is not None:
        words += ["--variable", opened.name]
    if tuple(columns) != feature_axes(opened, None):
        words += ["--features", ",".join(map(str, columns))]
    variable = opened.variable
    headings = list(variable.dropped)
    if opened.options != ReadOptions() and variable.dims[-1] in variable.coordinates:
        headings += list(read_all(variable.coordinates[variable.dims[-1]].values))
    return shlex.join(words + opened.options.flags(headings))

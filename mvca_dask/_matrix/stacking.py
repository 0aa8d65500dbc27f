"""One matrix from the files of a study."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import SUFFIXES, listing
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import (
    check_columns,
    index_of,
    is_named,
    listed,
    places_of,
    with_index,
)
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import File, Origin
from mvca_dask._matrix.recipe import CHOOSE_LAYER, LOGGED
from mvca_dask._sources.location import Location
from mvca_dask._sources.stack import Joined, Part, Stack
from mvca_dask._sources.variable import Coordinate, Spread, in_units_of, is_text

JOINS = ("exact", "inner", "outer")
#: The coordinate that says which file a row came from.
SOURCE = "source"


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Location)


def is_list_of_sources(source: Any) -> bool:
    """NumPy arrays of one shape are slices of one array, as NumPy has it."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if any(map(is_path, source)):
        return True
    shapes = {getattr(item, "shape", ()) for item in source}
    plain = all(isinstance(item, np.ndarray) for item in source) and len(shapes) == 1
    return not plain and min(map(len, shapes)) > 1


def sources_in(source: Any, storage_options: Mapping[str, Any] | None) -> list[Any] | None:
    """Return the members of a list, a glob or a folder on a disk, or None for a single source."""
    if is_list_of_sources(source):
        return [one for item in source for one in sources_in(item, storage_options) or [item]]
    if not is_path(source):
        return None
    location = source if isinstance(source, Location) else Location.of(source, storage_options)
    if location.local and location.path.is_dir():
        whole = location.url.lower().endswith((".parquet", ".pq", ".zarr"))
        return None if whole else listing.contents(location, SUFFIXES) or None
    return listing.matches(location)


def remote_sources_in(source: Any, storage_options: Mapping[str, Any] | None) -> list[Any]:
    """Return the members of a URL that has proved to be no single source."""
    if not is_path(source):
        return []
    location = source if isinstance(source, Location) else Location.of(source, storage_options)
    if location.local or location.url.startswith("http") or ".zarr" in str(location):
        return []
    try:
        return listing.contents(location, (".npy", ".parquet", ".pq"))
    except InputError:
        return []


def stack(
    sources: Sequence[Any], open_one: Callable[[int], Matrix], join: str, description: str
) -> Matrix:
    """Open each source in turn, and keep of it only what differs from the one before."""
    parts: list[tuple[Any, Any]] = []
    files: list[File] = []
    locations: list[Location] = []
    model, index = None, None
    for number in range(len(sources)):
        matrix = open_one(number)
        origin, columns = matrix._origin, matrix._recipe.raw
        name = origin.locations[0] if origin.address else f"source {number}"
        if 0 in matrix._dataset.source.shape:
            raise InputError(f"{name} is empty. Leave it out.")
        own = index_of(columns) if is_named(columns) or join != "exact" else None
        if own is None and join != "exact":
            raise InputError(f"join={join!r} matches columns by name, and {name} has no names.")
        if model is None or (own is not None and index is None):
            if model is not None:
                _check_like(columns, model._recipe.raw, str(name), files[0].name)
            model = matrix
        elif own is None:
            _check_like(model._recipe.raw, columns, str(name), files[0].name)
        if not np.array_equal(np.asarray(columns.keep), np.asarray(model._recipe.raw.keep)):
            raise InputError("A mask for each source chooses its rows, and cannot choose columns.")
        if {one._recipe.history.logged for one in (model, matrix)} == {True, False}:
            raise InputError(f"Of {files[0].name} and {name}, only one {LOGGED}. {CHOOSE_LAYER}")
        index = index if own is None or own.equals(index) else own
        parts.append((matrix._dataset.source, None if own is None else index))
        files.append(File(str(name), matrix._samples, origin.geometry))
        locations += origin.locations
    assert model is not None
    columns, maps = _joined(model._recipe.raw, [index for _, index in parts], files, join)
    stacked = [Part(source, own) for (source, _), own in zip(parts, maps, strict=True)]
    known = all(map(is_path, sources))
    address = "\n".join([str(model._origin.name), *(file.name for file in files)])
    return Matrix(
        Stack(stacked, columns.size, np.nan),
        _samples(files),
        replace(model._recipe, raw=columns, by_name=True),
        Origin(description, tuple(locations), None, address if known else None, files=tuple(files)),
    )


def _check_like(first: Axes, other: Axes, name: str, first_name: str) -> None:
    try:
        check_columns(first, other, first_name)
    except InputError as error:
        reason = str(error).replace(" was fitted to", " has").replace("the fit", "the first")
        raise InputError(f"{name} does not have the columns of {first_name}. {reason}") from None


def _joined(
    first: Axes, indexes: list[Any], files: list[File], join: str
) -> tuple[Axes, list[Array | None]]:
    """Return the stack's columns, and where each file has them."""
    named = {id(i): (i, file.name) for i, file in zip(indexes, files, strict=True) if i is not None}
    if len(named) <= 1:
        return first, [None] * len(files)
    if unnamed := [f.name for i, f in zip(indexes, files, strict=True) if i is None]:
        raise InputError(f"{unnamed[0]} has no names, and the others differ in their columns.")
    (wanted, first_name), *others = named.values()
    for own, name in others:
        if join == "inner" and not len(wanted := wanted[wanted.isin(own)]):
            raise InputError(f"{name} has none of the columns that the files before it share.")
        if join == "outer":
            wanted = wanted.append(own[~own.isin(wanted)])
        if join == "exact" and len(odd := wanted.symmetric_difference(own)):
            raise InputError(
                f"{name} does not have the columns of {first_name}: only one of them has "
                f"{listed(odd)}. join='inner' or 'outer' (--join) takes those of all or of any."
            )
    maps = {key: places_of(wanted, own, name) for key, (own, name) in named.items()}
    columns = first if wanted.equals(indexes[0]) else with_index(first, wanted)
    return columns, [maps[id(index)] for index in indexes]


def _samples(files: Sequence[File]) -> Axes:
    """Return one axis of all the rows, with the labels that every file has."""
    every, first = [file.samples for file in files], files[0].samples
    alike = all(axes.dims == first.dims for axes in every)
    dim = first.dims[0] if alike and len(first.dims) == 1 else "sample"
    names = [np.broadcast_to(np.array(f.name, object), f.samples.size) for f in files]
    coordinates = {SOURCE: Coordinate((dim,), Joined(names, object))}
    labels = [_flat_labels(axes, dim) for axes in every]
    for name, own in labels[0].items():
        if all(name in found for found in labels):
            vectors = [in_units_of(own, found[name]).values for found in labels]
            text = any(map(is_text, vectors))
            joined = Joined(
                vectors, object if text else np.result_type(*{v.dtype for v in vectors})
            )
            new = f"source_{name}" if name == SOURCE else name
            coordinates[new] = Coordinate((dim,), joined, own.attrs)
    keep = None
    if any(axes.keep is not None for axes in every):
        keep = np.concatenate([np.ones(a.size, bool) if a.keep is None else a.keep for a in every])
    return Axes((dim,), (sum(axes.size for axes in every),), coordinates, keep)


def _flat_labels(axes: Axes, dim: str) -> dict[str, Coordinate]:
    if len(axes.dims) == 1:
        return dict(axes.renamed({axes.dims[0]: dim}).coordinates)
    sizes = dict(zip(axes.dims, axes.shape, strict=True))
    own = {name: Coordinate((name,), np.arange(size)) for name, size in sizes.items()}
    return {
        name: Coordinate((dim,), Spread(coordinate, sizes), coordinate.attrs)
        for name, coordinate in {**own, **axes.coordinates}.items()
    }

"""Write a fitted model and its per-row results as a zarr group. docs/format.md has the layout."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._engine.mapping import write_chunks
from mvca_dask._formats.zarr_store import FORMAT_VERSION
from mvca_dask._matrix.axes import Axes, unflatten, unflatten_lazily
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import History, Recipe
from mvca_dask._matrix.steps import KINDS, Scaling
from mvca_dask._sources.location import Location
from mvca_dask._storage.group import GroupWriter, check_group, writing_group
from mvca_dask._storage.labels import write_array, write_axes
from mvca_dask._storage.result_reader import Result

__all__ = ["Result", "check_output", "read_result", "write_result"]

_MASKS = ("sample_mask", "feature_mask")
_SCALE = "feature_scale"
_GROUPS = ("parameters", "memory", "recipe", "pipeline")

PathLike = str | os.PathLike[str]


def check_output(
    path: PathLike,
    *,
    overwrite: bool = False,
    matrix: Matrix | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Refuse an output that exists, or that overlaps the files of the matrix."""
    inputs = () if matrix is None else matrix._origin.locations
    check_group(Location.of(path, storage_options), "result", overwrite=overwrite, inputs=inputs)


def write_result(
    result: Result,
    path: PathLike,
    *,
    matrix: Matrix | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a result, whole or not at all."""
    check_output(path, overwrite=overwrite, matrix=matrix, storage_options=storage_options)
    samples, origin = (
        (result.samples, result.origin) if matrix is None else (matrix._samples, matrix._origin)
    )
    if samples is None and result.rows:
        samples = Axes(("sample",), (len(next(iter(result.rows.values()))),))

    with writing_group(Location.of(path, storage_options), "result", overwrite=overwrite) as writer:
        model, taken = _write_model(writer, result)
        features = model["recipe"]["features"]
        attributes = {
            "format_version": FORMAT_VERSION,
            **model,
            "rows": list(result.rows),
            "source": _source_record(origin, samples, result.recipe),
            "samples": None,
        }
        if result.names:
            places = (writer.within(f"pipeline/{index}") for index in range(len(result.earlier)))
            earlier = [_write_model(*pair)[0] for pair in zip(places, result.earlier, strict=True)]
            attributes["pipeline"] = {"names": list(result.names), "earlier": earlier}
        coordinates = [*features["coordinates"], features["mask"]]
        if samples is not None and result.rows:
            record = write_axes(writer, samples, samples.avoiding(taken), "sample_mask")
            _write_rows(writer, result, samples, record["dims"])
            attributes["samples"] = record
            coordinates += [*record["coordinates"], record["mask"]]
        # CF's list of coordinates is separated by spaces, so a name with one stays a variable.
        if listed := [name for name in coordinates if name and len(name.split()) == 1]:
            attributes["coordinates"] = " ".join(listed)
        writer.group("", attributes)


def read_result(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Result:
    """Read a result. Its rows are lazy and flat, and are those that were kept."""
    from mvca_dask._storage.result_reader import ResultReader

    location = Location.of(path, storage_options)
    with location.explaining("read the result"):
        return ResultReader(location).result()


def _write_model(writer: GroupWriter, result: Result) -> tuple[dict[str, Any], set[str]]:
    """Return the model's record, and the names that it has taken."""
    taken = {"component", _SCALE, *_MASKS, *_GROUPS, *result.arrays, *result.rows}
    taken.update(dim for dims, _ in result.arrays.values() for dim in dims if dim != "feature")
    recipe = _write_recipe(writer, result.recipe, taken)
    features = recipe["features"]
    for name, (dims, values) in result.arrays.items():
        _write_fitted(writer, name, dims, np.asarray(values), result.recipe, features["dims"])
    record = {
        "method": result.method,
        "parameters": _write_values(writer, "parameters", result.parameters),
        "values": _to_json(result.values),
        "arrays": {name: list(dims) for name, (dims, _) in result.arrays.items()},
        "recipe": recipe,
        "memory": _write_values(writer, "memory", result.memory),
    }
    return record, {*taken, *features["dims"], *features["coordinates"]}


def _write_recipe(writer: GroupWriter, recipe: Recipe, taken: set[str]) -> dict[str, Any]:
    features, (first, *others) = recipe.features, recipe.steps or (Scaling(),)
    axes = write_axes(writer, features, features.avoiding(taken), "feature_mask")
    record = {
        "features": axes,
        "positions": list(recipe.positions),
        "variable": recipe.variable,
        "dropped": list(recipe.dropped),
        "by_name": recipe.by_name,
    }
    if recipe.history != History():
        record["history"] = asdict(recipe.history)
    if isinstance(first, Scaling) and not others:
        if first.feature_scale is not None:
            write_array(writer, _SCALE, unflatten(first.feature_scale, features), axes["dims"])
        return record | asdict(first) | {_SCALE: None if first.feature_scale is None else _SCALE}
    kinds, raw = {kind: name for name, kind in KINDS.items()}, recipe.raw
    steps = [
        {"kind": kinds[type(step)], **_write_values(writer, f"recipe/{index}", asdict(step))}
        for index, step in enumerate(recipe.steps)
    ]
    inner = writer.within("recipe/raw")
    return record | {"raw": write_axes(inner, raw, raw.avoiding(_MASKS), _MASKS[1]), "steps": steps}


def _write_fitted(
    writer: GroupWriter,
    name: str,
    dims: tuple[str, ...],
    values: Array,
    recipe: Recipe,
    own: list[str],
) -> None:
    if "feature" in dims:
        axis = dims.index("feature")
        values = unflatten(values, recipe.features, axis)
        dims = (*dims[:axis], *own, *dims[axis + 1 :])
    write_array(writer, name, values, dims)


def _write_values(writer: GroupWriter, group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as JSON, with arrays in a subgroup that xarray passes over."""
    record = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.ndim:
            dims = [f"{name}_{axis}" for axis in range(value.ndim)]
            write_array(writer, f"{group}/{name}", value, dims)
            record[name] = {"array": f"{group}/{name}"}
        else:
            record[name] = _to_json(value)
    return record


def _write_rows(writer: GroupWriter, result: Result, samples: Axes, dims: list[str]) -> None:
    sizes = {
        dim: size
        for fitted_dims, values in result.arrays.values()
        for dim, size in zip(fitted_dims, np.shape(values), strict=True)
    }
    lazy = []
    for name, rows in result.rows.items():
        if rows.shape[0] != samples.n_kept:
            raise InputError(f"{name} has {rows.shape[0]} rows, not {samples.n_kept}.")
        last = [
            "component" if sizes.setdefault("component", k) == k else f"{name}_column"
            for k in rows.shape[1:]
        ]
        if isinstance(rows, da.Array):
            folded: Any = unflatten_lazily(rows, samples)
            # The stored chunks are the folded array's own, so each has exactly one writer.
            target = writer.array(name, folded.shape, folded.dtype, folded.chunksize, dims + last)
            lazy.append((folded, target.write_chunk))
        else:
            write_array(writer, name, unflatten(np.asarray(rows), samples), dims + last)
    if lazy:
        write_chunks(lazy, result.method, samples.n_kept)


def _source_record(origin: Origin | None, samples: Axes | None, recipe: Recipe) -> Any:
    if origin is None:
        return None
    return {
        "description": origin.description,
        "shape": None if samples is None else [samples.n_kept, recipe.features.n_kept],
        "geometry": origin.geometry,
    }


def _to_json(value: Any) -> Any:
    """Return strict JSON, which has no NaN or infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"A {type(value).__name__} cannot be saved: a result holds only plain data.")

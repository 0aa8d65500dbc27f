"""Write a fitted model and its per-row results as a zarr group. docs/format.md has the layout."""

import json
import os
import uuid
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Needs, Reduction, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.mapping import PerRow, map_rows, write_chunks
from mvca_dask._formats import FORMAT_VERSION
from mvca_dask._matrix.axes import Axes, unflatten, unflatten_lazily
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import ChooseColumns, Recipe, ScaleColumns
from mvca_dask._sources.location import Location
from mvca_dask._storage.group import GroupWriter, cf_coordinates, check_group, writing_group

_MASKS = ("sample_mask", "feature_mask")
_SCALE = "feature_scale"
_GROUPS = ("parameters", "memory", "recipe", "pipeline")


@dataclass(frozen=True, eq=False)
class Result:
    """A fitted model as plain data."""

    #: The estimator's class name.
    method: str
    #: JSON values, or NumPy arrays.
    parameters: dict[str, Any]
    #: Each fitted array with the names of its dimensions. "feature" runs over kept columns.
    arrays: dict[str, tuple[tuple[str, ...], Array]]
    #: Fitted JSON scalars and lists.
    values: dict[str, Any]
    recipe: Recipe
    #: (n,) or (n, k) results for the kept rows, as NumPy or dask arrays.
    rows: dict[str, Any] = field(default_factory=dict)
    #: The axes of those rows, and where they came from. Writing takes both from its `matrix`
    #: if it is given one.
    samples: Axes | None = None
    origin: Origin | None = None
    #: The version of the package that wrote a result that was read.
    package_version: str | None = None
    #: What `partial_fit` needs of the rows so far.
    memory: dict[str, Array] = field(default_factory=dict)
    #: For the last model of a pipeline: the names of all its steps, and the models before it.
    names: tuple[str, ...] = ()
    earlier: tuple["Result", ...] = ()


def check_result(
    path: str | os.PathLike[str],
    origin: Origin | None,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Location:
    """Refuse a path that a result of this input may not take. Call it before any costly work."""
    location = Location.of(path, storage_options)
    check_group(location, "result", overwrite=overwrite, inputs=origin.locations if origin else ())
    return location


def write_result(
    result: Result,
    path: str | os.PathLike[str],
    *,
    matrix: Matrix | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a result, whole or not at all."""
    samples, origin = result.samples, result.origin
    if matrix is not None:
        samples, origin = matrix._samples, matrix._origin
    location = check_result(path, origin, overwrite=overwrite, storage_options=storage_options)
    if samples is None and result.rows:
        samples = Axes(("sample",), (len(next(iter(result.rows.values()))),))

    with writing_group(location, "result", overwrite=overwrite) as writer:
        model, taken = _write_model(writer, result)
        features = model["recipe"]["features"]
        attributes = {
            "format_version": FORMAT_VERSION,
            **model,
            "rows": list(result.rows),
            "source": None,
            "samples": None,
        }
        if origin is not None:
            shape = None if samples is None else [samples.n_kept, result.recipe.features.n_kept]
            source = {"description": origin.description, "geometry": origin.geometry}
            attributes["source"] = {**source, "shape": shape}
        if result.names:
            places = (writer.within(f"pipeline/{index}") for index in range(len(result.earlier)))
            earlier = [_write_model(*pair)[0] for pair in zip(places, result.earlier, strict=True)]
            attributes["pipeline"] = {"names": list(result.names), "earlier": earlier}
        coordinates = [*features["coordinates"], features["mask"]]
        if samples is not None and result.rows:
            record = _write_axes(writer, samples, taken, "sample_mask")
            _write_rows(writer, result, samples, record["dims"])
            attributes["samples"] = record
            coordinates += [*record["coordinates"], record["mask"]]
        writer.group("", attributes | cf_coordinates(coordinates))


def _write_model(writer: GroupWriter, result: Result) -> tuple[dict[str, Any], set[str]]:
    """Write a model's arrays. Return its attributes, and the names that are now in use."""
    taken = {"component", _SCALE, *_MASKS, *_GROUPS, *result.arrays, *result.rows}
    taken.update(dim for dims, _ in result.arrays.values() for dim in dims if dim != "feature")
    recipe = _write_recipe(writer, result.recipe, taken)
    features = recipe["features"]
    for name, (dims, values) in result.arrays.items():
        if "feature" in dims:  # It is folded into the source's own axes.
            axis = dims.index("feature")
            values = unflatten(np.asarray(values), result.recipe.features, axis)
            dims = (*dims[:axis], *features["dims"], *dims[axis + 1 :])
        writer.write(name, np.asarray(values), dims)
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
    features, raw = recipe.features, recipe.raw
    axes = _write_axes(writer, features, taken, "feature_mask")
    first = recipe.steps[0] if recipe.steps else None
    if isinstance(first, ScaleColumns) and not recipe.has(ChooseColumns):
        # A copy in the source's shape, for those who open the result with xarray.
        writer.write(_SCALE, unflatten(first.feature_scale, features), axes["dims"])
    steps = [
        _write_values(writer, f"recipe/{index}", step.to_record())
        for index, step in enumerate(recipe.steps)
    ]
    return {
        "features": axes,
        "positions": list(recipe.positions),
        "variable": recipe.variable,
        "dropped": list(recipe.dropped),
        "by_name": recipe.by_name,
        "history": asdict(recipe.history),
        "raw": _write_axes(writer.within("recipe/raw"), raw, set(_MASKS), "feature_mask"),
        "annotations": writer.within("recipe").write_annotations("columns", raw.annotations),
        "steps": steps,
    }


def _write_axes(writer: GroupWriter, axes: Axes, taken: set[str], mask: str) -> dict[str, Any]:
    """Write coordinates and a mask under names not `taken`. Return the record that finds them."""
    names = axes.avoiding(taken)
    stored = axes.renamed(names)
    for name, coordinate in stored.coordinates.items():
        writer.write(name, coordinate.values, coordinate.dims, coordinate.attrs)
    if axes.keep is not None:
        flags = axes.keep if len(axes.shape) == 1 else np.asarray(axes.keep).reshape(axes.shape)
        writer.write(mask, flags, stored.dims)
    return {
        "dims": list(stored.dims),
        "shape": list(axes.shape),
        "coordinates": list(stored.coordinates),
        "mask": None if axes.keep is None else mask,
        "affine": None if axes.affine is None else axes.affine.tolist(),
        "counted": axes.counted,
        **({} if axes.crs is None else {"crs": axes.crs}),
        "renamed": {new: old for old, new in names.items()},
    }


def _write_values(writer: GroupWriter, group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as JSON, with arrays written to a subgroup, which xarray ignores."""
    record = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.ndim:
            dims = [f"{name}_{axis}" for axis in range(value.ndim)]
            writer.write(f"{group}/{name}", value, dims)
            record[name] = {"array": f"{group}/{name}"}
        else:
            record[name] = _to_json(value)
    return record


def _write_rows(writer: GroupWriter, result: Result, samples: Axes, dims: list[str]) -> None:
    """Write the per-row results in the source's shape. Lazy ones are computed together."""
    lazy = []
    for name, rows in result.rows.items():
        own = dims if rows.ndim == 1 else [*dims, "component"]
        if isinstance(rows, da.Array):
            folded: Any = unflatten_lazily(rows, samples)
            # The stored chunks are the folded array's own, so each has exactly one writer.
            target = writer.array(name, folded.shape, folded.dtype, folded.chunksize, own)
            lazy.append((folded, partial(writer.permit.write_chunk, target)))
        else:
            writer.write(name, unflatten(np.asarray(rows), samples), own)
    if lazy:
        write_chunks(lazy, result.method, samples.n_kept)


def _to_json(value: Any) -> Any:
    """Return strict JSON, which has no NaN or infinity."""
    text = json.dumps(value, default=_as_builtin)
    return json.loads(text, parse_constant=lambda word: {"float": str(float(word))})


def _as_builtin(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | range):
        return np.asarray(value).tolist()
    raise InputError(f"A {type(value).__name__} cannot be saved: a result holds only plain data.")


@dataclass(frozen=True)
class RowResults:
    """How to find a model's named results for the rows of a block."""

    function: Callable[[Block], dict[str, Array]]
    #: Each result's type and number of columns, which is None for a vector.
    kinds: Mapping[str, tuple[DTypeLike, int | None]]


class LastPass:
    """Per-row results that a fit's last pass leaves in scratch files, so that saving needs no read.

    The files are only a cache. A task that lacks them, as on another machine, reads X again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model: State | None = None
        #: Lazy arrays that read the files. It is empty until a pass has written them.
        self.rows: dict[str, PerRow] = {}

    def finish(self, model: State, arrange: Callable[[PerRow], PerRow] | None) -> None:
        """Keep the results only if they are the final model's, and arrange their columns."""
        if model is not self._model:  # The last pass tried a model that turned out worse.
            self.rows = {}
        elif arrange is not None:
            self.rows = {name: arrange(rows) for name, rows in self.rows.items()}

    def record(
        self,
        dataset: Dataset,
        needs: Needs,
        results_of: Callable[[State], RowResults | None],
        model: State,
    ) -> Solver[None]:
        """Write a model's results in one pass, which the fit shares with its own last one."""
        if (results := results_of(model)) is None:
            return
        self._model, needs = model, replace(needs, driver=0, summary=0, peak=0)
        stops = yield Reduction(partial(_write_block, self._folder, results.function))
        self.rows = {
            name: map_rows(
                dataset,
                partial(_one_of, results.function, name),
                width,
                dtype,
                needs=needs,
                recall=partial(_recall, self._folder, name, stops),
            )
            for name, (dtype, width) in results.kinds.items()
        }


def _write_block(
    folder: Path, function: Callable[[Block], dict[str, Array]], block: Block
) -> list[int]:
    # A full disk, or a worker that lacks the folder, costs another read and not the fit.
    if folder.is_dir():
        with suppress(OSError):
            for name, values in function(block).items():
                unfinished = folder / f"{uuid.uuid4().hex}.npy"
                np.save(unfinished, values)
                unfinished.replace(folder / f"{name}-{block.start}-{block.stop}.npy")
    return [block.stop]


def _recall(folder: Path, name: str, stops: Sequence[int], start: int, stop: int) -> Array | None:
    """Return the results of rows start:stop, given where each block ended. None if any is lost."""
    parts = []
    for index in range(bisect_right(stops, start), bisect_right(stops, stop - 1) + 1):
        first = stops[index - 1] if index else 0
        try:
            values = np.load(folder / f"{name}-{first}-{stops[index]}.npy", mmap_mode="r")
        except OSError:
            return None
        parts.append(values[max(start - first, 0) : stop - first])
    return np.concatenate(parts)


def _one_of(function: Callable[[Block], dict[str, Array]], name: str, block: Block) -> Array:
    return function(block)[name]

"""Read a saved result back into plain data, whichever format version it has."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import zarr
from zarr.storage import StorePath

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import check_version
from mvca_dask._formats.annotations import stored_annotation
from mvca_dask._formats.zarr_array import ZarrArray
from mvca_dask._matrix import annotations
from mvca_dask._matrix.axes import Axes, flatten
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import History, Recipe, steps_from_records
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Box, Coordinate, FlatSource, attempt, read_all
from mvca_dask._storage.folder import Folder
from mvca_dask._storage.group import KIND, METADATA, UNFINISHED, arrays_of, read_root
from mvca_dask._storage.results import Result


def read_result(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Result:
    """Read a result. Its per-row results are lazy and flat, over the rows that were kept."""
    location = Location.of(path, storage_options)
    with location.explaining("read the result"):
        reader = _Reader(location)
        record = reader.record
        samples = record["samples"] and reader.axes(record["samples"])
        source, pipeline = record["source"], record.get("pipeline", {"names": [], "earlier": []})
        places = enumerate(pipeline["earlier"])
        return replace(
            reader.model(record),
            rows={name: _flat_rows(reader.member(name), samples) for name in record["rows"]},
            samples=samples,
            origin=source and Origin(source["description"], geometry=source["geometry"]),
            package_version=record["package_version"],
            names=tuple(pipeline["names"]),
            earlier=tuple(reader.within(f"pipeline/{at}").model(own) for at, own in places),
        )


class _Member(ZarrArray):
    """An array of a result. It refuses to be read once another result has replaced that one."""

    def __init__(self, array: "zarr.Array[Any]", location: Location, identifier: str) -> None:
        super().__init__(array, location)
        self.result, self.identifier = location, identifier

    def read(self, box: Box) -> Array:
        values = super().read(box)
        self.check_present()
        return values

    def check_present(self) -> None:
        root = read_root(self.result)
        if root is None or root["attributes"]["id"] != self.identifier:
            raise InputError(
                f"{self.result} has been replaced or removed since it was loaded, or this "
                "process cannot see it. Load it again."
            )


class _Reader:
    def __init__(self, location: Location) -> None:
        self.location = location
        # Read once, so that all the metadata is of one result even if it is replaced meanwhile.
        root = _finished_root(location)
        self.record, self.arrays = root["attributes"], arrays_of(root)
        self.store, self.prefix = location.store(read_only=True), ""

    def model(self, record: Mapping[str, Any]) -> Result:
        recipe = self._recipe(record["recipe"])
        arrays = {}
        for name, dims in record["arrays"].items():
            values = read_all(self.member(name))
            if "feature" in dims:
                values = flatten(values, recipe.features, dims.index("feature"))
            arrays[name] = (tuple(dims), values)
        parameters, values = (self._from_json(record[key]) for key in ("parameters", "values"))
        memory = {n: np.asarray(v) for n, v in self._from_json(record.get("memory", {})).items()}
        return Result(record["method"], parameters, arrays, values, recipe, memory=memory)

    def axes(self, record: Mapping[str, Any]) -> Axes:
        """Return the axes that a record describes. Their coordinates are not read yet."""
        members = {name: self.member(name) for name in record["coordinates"]}
        axes = Axes(
            tuple(record["dims"]),
            tuple(record["shape"]),
            {name: Coordinate(m.dims or (), m, m.attributes) for name, m in members.items()},
            None if record["mask"] is None else np.ravel(read_all(self.member(record["mask"]))),
            np.array(record["affine"]) if record.get("affine") else None,
            record.get("counted", False),
            record.get("crs"),
        )
        return axes.renamed(record["renamed"])

    def within(self, group: str) -> "_Reader":
        inner = copy.copy(self)
        inner.prefix = f"{self.prefix}{group}/"
        return inner

    def _recipe(self, record: Mapping[str, Any]) -> Recipe:
        if "steps" in record:
            raw = self.within("recipe/raw").axes(record["raw"]).loaded()
            paths = record.get("annotations", {}).items()
            members = {n: attempt(partial(self.member, f"recipe/{at}"), at) for n, at in paths}
            stored = {name: stored_annotation(member) for name, member in members.items()}
            raw = annotations.loaded(replace(raw, annotations=stored))
            steps = steps_from_records(self._from_json(record["steps"]))
        else:  # Earlier versions stored the scaling as four keys of the recipe.
            raw = self.axes(record["features"]).loaded()
            name = record["feature_scale"]
            scale = name and flatten(read_all(self.member(name)), raw)
            steps = steps_from_records([{**record, "kind": "scale", "feature_scale": scale}])
        positions, dropped = tuple(record["positions"]), tuple(record["dropped"])
        by_name = record.get("by_name", False)
        history = History(**{"reading": 1, **record.get("history", {})})
        variable = tuple(name) if isinstance(name := record["variable"], list) else name
        return Recipe(raw, positions, steps, variable, dropped, by_name, history)

    def member(self, name: str) -> _Member:
        if (name := self.prefix + name) not in self.arrays:
            raise InputError(f"{self.location} is damaged: {name} is not an array.")
        array = zarr.Array.from_dict(StorePath(self.store, name), self.arrays[name])
        member = _Member(array, self.location, self.record["id"])
        member.require_chunks()
        return member

    def _from_json(self, value: Any) -> Any:
        match value:
            case {"array": str(name)} if len(value) == 1:
                return read_all(self.member(name))
            case {"float": str(text)} if len(value) == 1:
                return float(text)
            case dict():
                return {key: self._from_json(item) for key, item in value.items()}
            case list():
                return [self._from_json(item) for item in value]
        return value


def _finished_root(location: Location) -> dict[str, Any]:
    root = read_root(location)
    if root is not None and root["attributes"][KIND] == "result":
        check_version(root["attributes"], location)
        return root
    folder = Folder(location)
    if root is None and folder.read(UNFINISHED) is not None:
        raise InputError(f"{location} is unfinished: its writing has not come to an end.")
    if root is None and KIND.encode() in (folder.read(METADATA) or b""):
        raise InputError(f"{location} is damaged: its {METADATA} cannot be read.")
    filesystem, path = location.filesystem()
    if not filesystem.exists(path):
        raise InputError(f"{location} does not exist.")
    advice = " If it holds one, unpack it first." if path.endswith(".zip") else ""
    raise InputError(f"{location} is not a result of mvca-dask.{advice}")


def _flat_rows(member: _Member, samples: Axes) -> da.Array:
    """Return a folded array's kept rows, lazily and in regular chunks."""
    n_axes = len(samples.shape)
    source = FlatSource(member, range(n_axes), range(n_axes, len(member.shape)))
    trailing = member.shape[n_axes:]
    step = math.prod((member.chunks or member.shape)[:n_axes])
    if samples.keep is None:
        places = da.arange(samples.size, chunks=step)
    else:
        places = da.from_array(np.flatnonzero(samples.keep), chunks=step)
    rows: da.Array = places.map_blocks(
        partial(_rows_at, source, trailing),
        new_axis=list(range(1, 1 + len(trailing))),
        chunks=(*places.chunks, *trailing),
        name=f"saved-{member.array.basename}-{member.identifier}",
        meta=np.empty((0,) * (1 + len(trailing)), member.dtype),
    )
    return rows


def _rows_at(source: FlatSource, trailing: tuple[int, ...], places: Array) -> Array:
    """Read one stored chunk at a time, since a sparse mask spreads a few rows over many."""
    rows = np.empty((len(places), source.shape[1]), source.dtype)
    step = source.grid[0]
    for chunk in np.unique(places // step):
        inside = places // step == chunk
        stored = source.read(slice(chunk * step, (chunk + 1) * step))
        rows[inside] = stored[places[inside] - chunk * step]
    return rows.reshape(len(places), *trailing)

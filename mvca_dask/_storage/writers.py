"""Tasks that write the chunks of an unfinished group, for as long as it is theirs."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box

if TYPE_CHECKING:
    import zarr

#: Present while a group is being written. It holds the writer's identifier.
UNFINISHED = ".mvca-unfinished"

# The identifier of each write that is under way in this process.
_WRITING: list[str] = []
_CHANGED = threading.Condition()


@dataclass(frozen=True)
class TaskTarget:
    """An array of a draft for tasks to write, which may run elsewhere or outlive their driver."""

    array: "zarr.Array[Any]"
    location: Location
    identifier: str

    def write_chunk(self, index: tuple[int, ...], values: Array) -> None:
        sides = zip(index, self.array.chunks, strict=True)
        box = tuple(slice(place * side, (place + 1) * side) for place, side in sides)
        with _CHANGED:
            _WRITING.append(self.identifier)
        try:
            # A local failure is explained by the driver, which knows the output's final name.
            with nullcontext() if self.location.local else self.location.explaining("write"):
                self._write(box, values)
        finally:
            with _CHANGED:
                _WRITING.remove(self.identifier)
                _CHANGED.notify_all()

    def _write(self, box: Box, values: Array) -> None:
        if not is_current(self.location, self.identifier):
            raise InputError(
                f"A worker cannot see the output {self.location}, or another process has begun "
                "to write it. On a cluster, write to a shared disk or to an object store."
            )
        self.array[box] = values


def chunk_writes(
    pairs: Sequence[tuple[da.Array, TaskTarget]],
) -> tuple[dict[Any, Any], list[Any]]:
    """Return a graph that writes each array to its target, and its keys in the order of the rows.

    So chunks of different arrays that come from one read are neighbours.
    """
    graph: dict[Any, Any] = {}
    places = {}
    for array, target in pairs:
        graph.update(array.__dask_graph__())
        name, write = f"write-{uuid.uuid4().hex}", target.write_chunk
        for number, index in enumerate(np.ndindex(array.numblocks)):
            key = (name, number)
            graph[key] = Task(key, write, index, TaskRef((array.name, *index)))
            places[key] = number / array.npartitions
    return graph, sorted(places, key=places.__getitem__)


def is_current(location: Location, identifier: str) -> bool:
    filesystem, path = location.filesystem()
    try:
        return bool(filesystem.cat_file(f"{path}/{UNFINISHED}") == identifier.encode())
    except FileNotFoundError:
        return False


def stop_writers(location: Location, identifier: str) -> None:
    """Let no task begin to write, and wait for those in this process that have.

    Dask raises at the first task that fails, while the others run on.
    """
    filesystem, path = location.filesystem()
    filesystem.pipe_file(f"{path}/{UNFINISHED}", b"")
    with _CHANGED:
        _CHANGED.wait_for(lambda: identifier not in _WRITING)

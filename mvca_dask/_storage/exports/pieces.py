"""Compute results a few pieces at a time, in order, for files that only one process can write."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.mapping import RowStream
from mvca_dask._matrix.axes import Axes, unflatten
from mvca_dask._matrix.matrix import labelled
from mvca_dask._sources.stored import Box, box_shape, chunk_boxes, contiguous_chunks, read_box
from mvca_dask._sources.variable import Coordinate

if TYPE_CHECKING:
    import pandas as pd

# A piece is copied a few times on its way to a file, while Dask's tasks need most of the budget.
_SHARE = 1 / 32
_LABEL_BYTES = 64


@dataclass(frozen=True)
class Fit:
    """What formats that can hold more than the rows' results take of the model."""

    #: Its name in an AnnData.
    key: str
    #: The components or centres, (k, d), if it has any, and their columns.
    vectors: Array | None
    features: Axes


@dataclass(frozen=True)
class Export:
    results: Mapping[str, Any]
    axes: Axes
    geometry: Mapping[str, Any] | None
    #: Where each result goes.
    files: Mapping[str, Path]
    fit: Fit | None = None

    @property
    def file(self) -> Path:
        """The one file of a format that holds all the results."""
        (path,) = set(self.files.values())
        return path


def pieces(results: Mapping[str, Any], axes: Axes) -> Iterator[tuple[Box, dict[str, Array]]]:
    """Yield consecutive boxes of the source's places, and each result's flat values there."""
    row_bytes = _LABEL_BYTES + sum(8 * math.prod(values.shape[1:]) for values in results.values())
    length = max(1, int(_SHARE * memory_budget() / row_bytes))
    stream, place = RowStream(results), 0
    for box in chunk_boxes(axes.shape, contiguous_chunks(axes.shape, length)):
        size = math.prod(box_shape(box))
        keep = None if axes.keep is None else axes.keep[place : place + size]
        part = Axes(("place",), (size,), keep=keep)
        yield box, {name: unflatten(rows, part) for name, rows in stream.take(part.n_kept).items()}
        place += size


def tables(results: Mapping[str, Any], axes: Axes) -> Iterator["pd.DataFrame"]:
    """Yield a table in pieces: a row for each place, with its labels and then its results."""
    import pandas as pd

    headings = {
        name: [name] if values.ndim == 1 else [f"{name}_{i}" for i in range(values.shape[1])]
        for name, values in results.items()
    }
    axes = axes.renamed(axes.avoiding({heading for own in headings.values() for heading in own}))
    for box, values in pieces(results, axes):
        columns = labels_in(axes, box)
        for name, own in headings.items():
            columns |= dict(zip(own, values[name].reshape(-1, len(own)).T, strict=True))
        yield pd.DataFrame(columns)


def labels_in(axes: Axes, box: Box) -> dict[str, Array]:
    """Return every coordinate at each place of a box. An axis with none gives its positions."""
    sides = dict(zip(axes.dims, box, strict=True))
    coordinates = {d: Coordinate((d,), np.arange(s.start, s.stop)) for d, s in sides.items()}
    for name, c in axes.coordinates.items():
        values = read_box(c.values, tuple(sides[dim] for dim in c.dims))
        coordinates[name] = Coordinate(c.dims, values, c.attrs)
    shape = box_shape(box)
    places = labelled(np.broadcast_to(False, shape), Axes(axes.dims, shape, coordinates))
    columns = {}
    for name in coordinates:
        spread = places[name].broadcast_like(places).transpose(*axes.dims)
        flat = spread.to_numpy().ravel()
        # Dates of other calendars are objects that only cftime knows.
        columns[name] = np.array(list(map(str, flat)), object) if flat.dtype == object else flat
    return columns

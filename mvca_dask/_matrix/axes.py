"""The shape and labels of the source's axes that became a matrix's rows, or its columns.

A *place* is an index into such axes once they are flattened. A mask keeps some of the places, and
`unflatten` puts results for those back in the source's shape.
"""

import itertools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from mvca_dask._core.block import Array
from mvca_dask._sources import variable as variables
from mvca_dask._sources.masks import Mask, Places, SparseMask, as_index, kept_places, n_kept, take
from mvca_dask._sources.stack import Picked
from mvca_dask._sources.variable import (
    Annotations,
    Coordinate,
    Counting,
    Unreadable,
    Variable,
    is_text,
    read_all,
)

if TYPE_CHECKING:
    import xarray as xr

SPACE = ("x", "y", "z")
# The range of sizes for the chunks of an array that is unflattened lazily.
SMALLEST_CHUNK_BYTES = 2**18
LARGEST_CHUNK_BYTES = 2**24
_MISFIT = "it is damaged, or in an unknown encoding, or its length is not that of its axis"


@dataclass(frozen=True, eq=False)
class Axes:
    """Axes that are flattened, in C order, into one side of a matrix."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    #: (size,) bool: the places that the matrix has. None is all of them.
    keep: Mask | None = None
    #: (4, 4): the map from voxels to space, if any of the axes is one of an image's `SPACE`.
    affine: Array | None = None
    #: Whether the places have a data frame's default labels, which `coordinates` leaves out.
    counted: bool = False
    #: With a scene's `affine`, its coordinate reference system as WKT, or "" if it names none.
    crs: str | None = None
    #: Vectors with a value for each place, kept or not. They are read only when they are used.
    annotations: Annotations = field(default_factory=dict)
    #: The annotations that are written to no file.
    withheld: frozenset[str] = frozenset()

    @classmethod
    def of(cls, variable: Variable, positions: Sequence[int]) -> "Axes":
        """Return some of a variable's axes, with the labels that lie along them."""
        dims = tuple(variable.dims[axis] for axis in positions)
        own = {n: c for n, c in variable.coordinates.items() if set(c.dims) <= set(dims)}
        own = {n: c for n, c in own.items() if c.dims or not dims}  # A scalar labels no axis.
        coordinates = {n: c for n, c in own.items() if not isinstance(c.values, Counting)}
        shape = tuple(variable.shape[axis] for axis in positions)
        counting = [c.values.shape for n, c in own.items() if n not in coordinates]
        geometry = variable.geometry if set(dims) & set(SPACE) else None
        affine = np.array(geometry["affine"]) if geometry else None
        crs, counted = (geometry or {}).get("crs"), (math.prod(shape),) in counting
        about = variable.annotations[positions[0] :][:1] if len(dims) == 1 else ()
        vectors = {n: v for own in about for n, v in own.items() if len(v.shape) < 2}
        annotations = {
            name: v if v.shape == shape else Unreadable(repr(name), _MISFIT, shape)
            for name, v in vectors.items()
        }
        withheld = variable.withheld
        return cls(dims, shape, coordinates, None, affine, counted, crs, annotations, withheld)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def n_kept(self) -> int:
        return self.size if self.keep is None else n_kept(self.keep)

    @property
    def own(self) -> Coordinate | None:
        """The coordinate that has the name of the axis, if there is only one axis."""
        return self.coordinates.get(self.dims[0]) if len(self.dims) == 1 else None

    @property
    def names(self) -> Array | None:
        """The text that names each kept place of a single axis, as an object array."""
        own = self.own
        if own is None or not (is_text(own.values) or own.attrs == variables.IDENTIFIERS):
            return None
        labels = np.asarray(self.labels(self.dims[0]))
        return (labels if is_text(labels) else labels.astype(str)).astype(object)

    @property
    def headings(self) -> list[str]:
        """The labels of every place of a single axis, as a table would spell them."""
        return [] if self.own is None else list(map(str, read_all(self.own.values)))

    def labels(self, name: str) -> Array | None:
        """Return a coordinate's value at each kept place, or None if there is no such one."""
        if name not in self.coordinates:
            return None
        alone = replace(self, coordinates={name: self.coordinates[name]})
        return read_all(alone.kept().spread(name).values)

    def spread(self, name: str) -> Coordinate:
        """Return a coordinate with a value for each place, whether it is kept or not."""
        coordinate = self.coordinates[name]
        if coordinate.dims == self.dims[:1] == self.dims:
            return coordinate
        order = [coordinate.dims.index(dim) for dim in self.dims if dim in coordinate.dims]
        spread = tuple(slice(None) if dim in coordinate.dims else None for dim in self.dims)
        values = np.broadcast_to(read_all(coordinate.values).transpose(order)[spread], self.shape)
        return Coordinate(("_".join(self.dims),), values.reshape(-1), coordinate.attrs)

    def keeps_same(self, other: "Axes") -> bool:
        return np.array_equal(np.asarray(self.keep), np.asarray(other.keep))

    def narrowed(self, keep: Array) -> "Axes":
        """Keep only some of the places that are kept now: `keep` has a flag for each."""
        return self if keep.all() else replace(self, keep=unflatten(keep, self).ravel())

    def chosen(self, places: Places) -> "Axes":
        """Return some of the kept places. If they are in order, the source's shape is kept."""
        if not increasing(places):
            return self.kept().taken(places)
        return self.narrowed(np.asarray(SparseMask(places, self.n_kept)))

    def located(self, places: Places) -> Places:
        """Turn positions among the kept places into positions among all."""
        return places if self.keep is None else take(kept_places(self.keep), places)

    def kept(self) -> "Axes":
        """Return the kept places alone, as one axis."""
        return self if self.keep is None else self.taken(kept_places(self.keep))

    def taken(self, places: Places) -> "Axes":
        """Return any places, kept or not, as one axis."""
        dim = "_".join(self.dims)
        counts = Picked(Counting(self.size), places) if isinstance(places, range) else places
        coordinates = {dim: Coordinate((dim,), counts)} if self.counted else {}
        for name in self.coordinates:
            spread = self.spread(name)
            coordinates[name] = replace(spread, values=picked(spread.values, places))
        annotations = {name: picked(values, places) for name, values in self.annotations.items()}
        shape, withheld = (len(places),), self.withheld
        return Axes((dim,), shape, coordinates, annotations=annotations, withheld=withheld)

    def loaded(self) -> "Axes":
        return replace(self, coordinates={n: c.loaded() for n, c in self.coordinates.items()})

    def renamed(self, names: Mapping[str, str]) -> "Axes":
        def rename(dims: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(names.get(dim, dim) for dim in dims)

        coordinates = {
            names.get(name, name): replace(coordinate, dims=rename(coordinate.dims))
            for name, coordinate in self.coordinates.items()
        }
        return replace(self, dims=rename(self.dims), coordinates=coordinates)

    def avoiding(self, taken: Collection[str]) -> dict[str, str]:
        """Return new names for the dims and coordinates that are `taken`, or illegal in zarr."""
        own = dict.fromkeys((*self.dims, *self.coordinates))
        names: dict[str, str] = {}
        for name in own:
            new = name.replace("/", "_").replace("\\", "_")
            while (
                new in taken
                or new in names.values()
                or (new != name and new in own)
                or not new.strip(".")
                or new.startswith(("__", "zarr.json"))
            ):
                new = f"source_{new}"
            if new != name:
                names[name] = new
        return names


def picked(vector: Array | Variable, places: Places) -> Array | Variable:
    """Return ``vector[places]``. One that is still in its file stays there."""
    return Picked(vector, places) if isinstance(vector, Variable) else vector[as_index(places)]


def increasing(places: Places) -> bool:
    return bool((np.diff(places[:2] if isinstance(places, range) else places) > 0).all())


def missing_value(dtype: np.dtype[Any]) -> Any:
    """Return what stands in a masked place: NaN, the label -1, or False."""
    return {"f": np.nan, "b": False}.get(dtype.kind, -1)


def unflatten(values: Array, axes: Axes, axis: int = 0) -> Array:
    """Replace one axis, which runs over the kept places, by the source's axes."""
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    if axes.keep is not None:
        # An unsigned type cannot hold the label -1.
        dtype = np.result_type(values, np.int8) if values.dtype.kind == "u" else values.dtype
        spread = np.full((*before, axes.size, *after), missing_value(dtype), dtype)
        spread[(slice(None),) * axis + (np.asarray(axes.keep),)] = values
        values = spread
    return values.reshape(*before, *axes.shape, *after)


def flatten(values: Array, axes: Axes, axis: int = 0) -> Array:
    """Undo `unflatten`."""
    flat = values.reshape(*values.shape[:axis], axes.size, *values.shape[axis + len(axes.shape) :])
    return flat if axes.keep is None else flat.compress(axes.keep, axis)


def unflatten_lazily(rows: da.Array, axes: Axes) -> da.Array:
    """Unflatten a dask array's first axis. Each new chunk comes from one range of the rows.

    Dask's own reshape cannot skip masked rows, and may give irregular chunks, which zarr refuses.
    """
    # A chunk is a whole number of the rows' blocks, unless one block is too large.
    row_bytes = max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize)
    block = max(1, *rows.chunks[0])
    length = block * max(1, SMALLEST_CHUNK_BYTES // (block * row_bytes))
    length = int(min(length, max(1, LARGEST_CHUNK_BYTES // row_bytes)))
    chunks = da.core.normalize_chunks(variables.contiguous_chunks(axes.shape, length), axes.shape)
    parts, start = [], 0
    for shape in itertools.product(*chunks):
        keep = None if axes.keep is None else axes.keep[start : start + math.prod(shape)]
        parts.append(Axes(axes.dims, shape, keep=keep))
        start += math.prod(shape)
    rows = rows.rechunk((tuple(part.n_kept for part in parts), *rows.shape[1:]), method="tasks")

    name = f"fold-{tokenize(rows, axes.shape, axes.keep)}"
    zeros = (0,) * (rows.ndim - 1)
    graph: dict[Any, Any] = {
        (name, *index, *zeros): (partial(unflatten, axes=parts[i]), (rows.name, i, *zeros))
        for i, index in enumerate(np.ndindex(*map(len, chunks)))
    }
    layers = HighLevelGraph.from_collections(name, graph, [rows])  # type: ignore[list-item]
    meta = unflatten(np.empty((parts[0].n_kept, *zeros), rows.dtype), parts[0])
    return da.Array(layers, name, (*chunks, *rows.chunks[1:]), meta=meta)


def decoded(coordinate: Coordinate) -> "xr.Variable":
    """Return a coordinate with its times as dates, or as it is if they cannot be decoded.

    Months have no one length, some calendars have no year 0, and a calendar may be unknown.
    """
    import xarray as xr

    stored = xr.Variable(coordinate.dims, read_all(coordinate.values), dict(coordinate.attrs))
    # xarray warns when it turns to cftime's dates, which have no way to be missing.
    failures = (ValueError, OverflowError, TypeError, ImportError)
    with suppress(*failures), warnings.catch_warnings(action="ignore"):
        times = xr.coders.CFDatetimeCoder().decode(stored).load()
        if times.dtype.kind == "M" or not stored.isnull().any():
            return times
    return stored


def labelled(
    values: Any, axes: Axes, *, before: tuple[str, ...] = (), after: tuple[str, ...] = ()
) -> "xr.DataArray":
    """Label unflattened values. `before` and `after` name any other dimensions of theirs."""
    import xarray as xr

    axes = axes.loaded().renamed(axes.avoiding((*before, *after)))
    coordinates = {name: decoded(c) for name, c in axes.coordinates.items()}
    array = xr.DataArray(values, coordinates, (*before, *axes.dims, *after))
    array.name = None  # Otherwise a lazy array is named after its tasks.
    return array

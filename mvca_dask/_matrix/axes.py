"""The shape and labels of the axes that became a matrix's rows, or its columns."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.coordinates import Coordinate, is_text
from mvca_dask._sources.stored import read_all


@dataclass(frozen=True, eq=False)
class Axes:
    """Axes that are flattened, in C order, into one side of a matrix."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    #: (size,) bool: the places that the matrix has. None is all of them.
    keep: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def n_kept(self) -> int:
        return self.size if self.keep is None else int(np.count_nonzero(self.keep))

    @property
    def names(self) -> Array | None:
        """The text that names each kept place of a single axis, as an object array."""
        labels = self.labels(self.dims[0]) if len(self.dims) == 1 else None
        return labels.astype(object) if labels is not None and is_text(labels) else None

    def labels(self, name: str) -> Array | None:
        """Return a coordinate's value at each kept place, or None if there is no such one."""
        if name not in self.coordinates:
            return None
        coordinate = self.coordinates[name]
        order = [coordinate.dims.index(dim) for dim in self.dims if dim in coordinate.dims]
        spread = tuple(slice(None) if dim in coordinate.dims else None for dim in self.dims)
        values = read_all(coordinate.values).transpose(order)[spread]
        flat = np.broadcast_to(values, self.shape).reshape(-1)
        return flat if self.keep is None else flat[self.keep]

    def narrowed(self, keep: Array) -> "Axes":
        """Keep only some of the places that are kept now: `keep` has a flag for each."""
        if keep.all():
            return self
        if self.keep is None:
            return replace(self, keep=keep)
        combined = self.keep.copy()
        combined[self.keep] = keep
        return replace(self, keep=combined)

    def loaded(self) -> "Axes":
        if not self.coordinates:
            return self
        return replace(self, coordinates={n: c.loaded() for n, c in self.coordinates.items()})

    def renamed(self, names: Mapping[str, str]) -> "Axes":
        def rename(dims: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(names.get(dim, dim) for dim in dims)

        coordinates = {
            names.get(name, name): replace(coordinate, dims=rename(coordinate.dims))
            for name, coordinate in self.coordinates.items()
        }
        return Axes(rename(self.dims), self.shape, coordinates, self.keep)

    def avoiding(self, taken: Collection[str]) -> dict[str, str]:
        """Return new names for the dimensions and coordinates that are taken or unfit for zarr."""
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

"""What a reader finds in a source: arrays with their labels, and how one is chosen.

The labels along an array's axes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources.compressed import Compressed
from mvca_dask._sources.stored import Box, Stored, Unreadable, read_all

if TYPE_CHECKING:
    import xarray as xr

#: The attributes of labels that are names, even if they are numbers.
IDENTIFIERS = {"long_name": "identifier"}


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along some axes: numbers or text. Times are numbers with CF's `units`."""

    dims: tuple[str, ...]
    #: The labels of rows stay in their store until they are needed.
    values: Array | Stored
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def loaded(self) -> "Coordinate":
        return replace(self, values=read_all(self.values))


class Counting(Stored):
    """A data frame's default labels, 0, 1, 2 and so on, which may be no more than positions."""

    def __init__(self, length: int) -> None:
        self.shape, self.dtype = (length,), np.dtype(np.int64)

    def read(self, box: Box) -> Array:
        return np.arange(box[0].start, box[0].stop, dtype=self.dtype)


class Spread(Stored):
    """A coordinate's value at each place, in C order, of axes with these sizes."""

    def __init__(self, coordinate: Coordinate, sizes: Mapping[str, int]) -> None:
        self._coordinate, self._sizes = coordinate, sizes
        self.shape, self.dtype = (math.prod(sizes.values()),), coordinate.values.dtype

    def read(self, box: Box) -> Array:
        places = np.unravel_index(np.arange(box[0].start, box[0].stop), [*self._sizes.values()])
        along = dict(zip(self._sizes, places, strict=True))
        values = read_all(self._coordinate.values)[tuple(along[d] for d in self._coordinate.dims)]
        return np.broadcast_to(values, places[0].shape)


def in_units_of(first: Coordinate, other: Coordinate) -> Coordinate:
    """Count times from the same date as the first's, since each year's file may have its own."""
    units = [str(coordinate.attrs.get("units")) for coordinate in (first, other)]
    if units[0] == units[1] or not all(" since " in unit for unit in units):
        return other
    import xarray as xr

    coder = xr.coders.CFDatetimeCoder()
    times = coder.decode(xr.Variable(other.dims, read_all(other.values), dict(other.attrs)))
    encoding = {**times.encoding, "units": units[0], "dtype": np.dtype(np.float64)}
    numbers = coder.encode(xr.Variable(other.dims, times.to_numpy(), encoding=encoding))
    return replace(first, values=numbers.to_numpy())


def is_text(values: Array | Stored) -> bool:
    return values.dtype.kind in "OSTU"


def as_labels(values: Any) -> Array:
    """Return numbers as they are, and anything else as an object array of `str`."""
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def encoded_coordinate(variable: "xr.Variable") -> Coordinate:
    """Return one of xarray's coordinates, with its times as CF's numbers."""
    import xarray as xr

    for coder in (xr.coders.CFDatetimeCoder(), xr.coders.CFTimedeltaCoder()):
        variable = coder.encode(xr.Variable(variable.dims, variable.to_numpy(), variable.attrs))
    dims = tuple(map(str, variable.dims))
    return Coordinate(dims, as_labels(variable.to_numpy()), plain_attributes(variable.attrs))


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, str]:
    """Return the attributes that say what a coordinate's values mean."""
    meaningful = ["units", "calendar", "long_name", "standard_name", "axis", "positive"]
    meaningful += ["half_life", "activity_units"]  # Of a PET scan's frames.
    return {name: str(attributes[name]) for name in meaningful if name in attributes}


_LISTED = 12
_FEW_ENTRIES = 8


@dataclass(frozen=True, eq=False)
class Variable:
    """One array of a source, with whatever labels it."""

    #: A NumPy, SciPy or dask array, or a `Stored`, a `Compressed` or a `Whole`.
    data: Any
    #: The name of each axis. Axes with no name of their own have `unnamed_dims`.
    dims: tuple[str, ...]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    #: A coordinate, its bounds or the like: read only when asked for by name.
    auxiliary: bool = False
    #: The axes that become columns unless `features` says otherwise.
    feature_axes: tuple[int, ...] = (-1,)
    #: Whether its format keeps the samples in columns, as Cell Ranger's does. A study turns it.
    on_its_side: bool = False
    #: Where an image lies in space, as JSON values. It has at least an `affine`.
    geometry: Mapping[str, Any] | None = None
    #: The names of a table's columns that are not in `data`.
    dropped: tuple[str, ...] = ()
    #: Whether an AnnData says that this, its X, is logged. None for any other variable.
    logged: bool | None = None
    #: What its file says about it, until its packing is undone.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.data.shape)

    def absent_chunks(self) -> Iterator[str] | None:
        """Return the chunks that its store lacks, or None where they cannot be listed."""
        found = [array.absent_chunks() for array in self._stored]
        return None if not found or None in found else chain.from_iterable(filter(None, found))

    def check_chunks(self, strict: bool | None, columns: Sequence[int]) -> None:
        """Refuse every absent chunk, none, or by default those of a store that is unfinished."""
        if strict:
            for array in self._stored:
                array.be_strict()
        elif strict is None and isinstance(self.data, Stored):
            self.data.refuse_unfinished(tuple(columns))
        elif strict is None and isinstance(self.data, Compressed):
            lines = self.data.lines
            n_entries, (length,) = lines.data.shape[0], lines.indices.chunks or (1,)
            if n_entries:
                lines.data.refuse_unfinished(())
                lines.indptr.refuse_unfinished(())
            # A chunk of indices is all 0 only if each is a row's sole entry, as in one-hot data.
            if n_entries > 2 * lines.shape[0] and (n_entries % length or length) > _FEW_ENTRIES:
                lines.indices.refuse_unfinished(None)

    @property
    def _stored(self) -> list[Stored]:
        if isinstance(self.data, Compressed):
            return [self.data.lines.data, self.data.lines.indices, self.data.lines.indptr]
        return [self.data] if isinstance(self.data, Stored) else []


#: A source's variables by name. The only array of a file that names none is under "".
Catalog: TypeAlias = dict[str, Variable]


def unnamed_dims(ndim: int) -> tuple[str, ...]:
    return tuple(f"dim_{axis}" for axis in range(ndim))


def unlabelled(data: Any, dims: Sequence[str] = (), **fields: Any) -> Variable:
    """Return a variable whose axes have the given names only if each has one of its own."""
    ndim = len(data.shape)
    named = len(set(filter(None, dims))) == len(dims) == ndim
    return Variable(data, tuple(dims) if named else unnamed_dims(ndim), **fields)


def attempt(make: Callable[[], Variable], name: str, shape: tuple[int, ...] = ()) -> Variable:
    """Return a source's member, keeping any failure to open it for whoever needs it."""
    try:
        return make()
    except Exception as error:  # noqa: BLE001  (the libraries share no base class)
        return unlabelled(Unreadable(name, error, shape))


def candidates(catalog: Catalog) -> list[str]:
    """Return the variables that could be meant when none is named: matrices before vectors."""
    main = [name for name, variable in catalog.items() if not variable.auxiliary] or list(catalog)
    return [name for name in main if may_be_matrix(catalog[name])] or main


def may_be_matrix(variable: Variable) -> bool:
    unknown = isinstance(variable.data, Unreadable) and not variable.shape
    return unknown or sum(size > 1 for size in variable.shape) > 1


def choose(catalog: Catalog, wanted: str | None, source: str) -> str:
    """Return the name of the variable to read."""
    name = _named(catalog, wanted, source)
    if isinstance(catalog[name].data, Unreadable):
        read_all(catalog[name].data)
    return name


def _named(catalog: Catalog, wanted: str | None, source: str) -> str:
    if not catalog:
        raise InputError(f"{source} holds no array of numbers.")
    if wanted is None:
        names = candidates(catalog)
        if len(names) > 1:
            raise InputError(
                f"{source} holds several arrays: {_listing(catalog, names)}. "
                "Choose one with `variable` (--variable)."
            )
        return names[0]
    if wanted.strip("/") in catalog:
        return wanted.strip("/")
    if "" in catalog:
        raise InputError(f"{source} is a single array, with no variable {wanted!r} to choose.")
    raise InputError(
        f"{source} has no numeric variable {wanted!r}. It has {_listing(catalog, list(catalog))}."
    )


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _listing(catalog: Catalog, names: Sequence[str]) -> str:
    def note(variable: Variable) -> str:
        return "unreadable" if isinstance(variable.data, Unreadable) else shape_text(variable.shape)

    shown = ", ".join(f"{name} ({note(catalog[name])})" for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED} more"

"""Where a matrix came from: a file, an object, or the results of a model."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.array as da
from dask.base import tokenize

from mvca_dask._formats import ReadOptions, choose, read_source
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.location import Location
from mvca_dask._sources.masks import Places
from mvca_dask._sources.variable import Variable

T = TypeVar("T")

# A model's results are plain arrays, so what the next step needs to know about them is kept here
# while they live, by the array's id, or for its rows by a dask array's name. A NumPy array can be
# shuffled in place, so its rows are kept with a hash of its first column.
_ROWS: dict[str | int, tuple[Axes, int]] = {}
_MODELS: dict[int, tuple[str, Any]] = {}
# For rows that were chosen from a matrix: its own rows, and a digest of each reordering since.
_CHOICES: weakref.WeakKeyDictionary[Axes, tuple[Axes, str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class File:
    """One source of a stack."""

    name: str
    #: The axes of its own rows, and where they lie in space.
    samples: Axes
    geometry: Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class Origin:
    #: Its name in a message or a report, with any storage key removed.
    description: str
    #: The files and stores that are read, which no output may replace. The source's is the first.
    locations: tuple[Location, ...] = ()
    geometry: Mapping[str, Any] | None = None
    #: The path and variable, which identify the data. None if an object was given, not a path.
    address: str | None = None
    #: The variable's name, or None if the source is a single array.
    name: str | None = None
    #: Empty unless the source is a stack.
    files: tuple[File, ...] = ()


def open_variable(
    source: Any,
    name: str | None = None,
    options: ReadOptions | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    preferred: str | None = None,
) -> tuple[Variable, Origin]:
    """Open a path or an object. If no variable is named, `preferred` is tried first."""
    catalog, location = read_source(source, options or ReadOptions(), storage_options)
    is_path = isinstance(source, str | os.PathLike | Location)
    described = str(location) if is_path else f"the {type(source).__name__}"
    name = choose(catalog, preferred if name is None and preferred in catalog else name, described)
    variable, description = catalog[name], f"{described} ({name})" if name else described
    locations, address = (location,) if location else (), description if is_path else None
    return variable, Origin(description, locations, variable.geometry, address, name or None)


def note_rows(results: T, samples: Axes) -> T:
    """Note which rows results are for, and return them."""
    _ROWS[key := _key_of(results)] = samples, _order_of(results)
    weakref.finalize(results, _ROWS.pop, key, None)
    return results


def rows_of(results: Any) -> Axes | None:
    samples, order = _ROWS.get(_key_of(results), (None, 0))
    return samples if samples is not None and order == _order_of(results) else None


def _key_of(results: Any) -> str | int:
    return results.name if isinstance(results, da.Array) else id(results)


def _order_of(results: Any) -> int:
    if isinstance(results, da.Array):
        return 0
    return hash((results[:, :1] if results.ndim > 1 else results).tobytes())


def note_choice(chosen: Axes, among: Axes, order: Places | None) -> None:
    """Note which rows others were chosen from, and in what order if it is a new one."""
    first, digest = _CHOICES.get(among, (among, ""))
    if chosen is not among:
        _CHOICES[chosen] = first, digest if order is None else tokenize(digest, order)


def chosen_differently(one: Axes, other: Axes) -> bool:
    """Return whether these are known to be other rows of one source, or in another order."""
    (first, order), (other_first, other_order) = (_CHOICES.get(x, (x, "")) for x in (one, other))
    if first is other_first and order != other_order:
        return True
    return one.size == other.size and not one.keeps_same(other)


def note_model(results: Any, digest: str, model: Any) -> None:
    _MODELS[id(results)] = digest, model
    weakref.finalize(results, _MODELS.pop, id(results), None)


def model_of(results: Any) -> tuple[str | None, Any]:
    """Return the digest of the model that gave this very array, and that model, if one did."""
    return _MODELS.get(id(results), (None, None))

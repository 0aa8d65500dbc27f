"""Open one variable of a source, and remember where it came from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mvca_dask._formats import read_source
from mvca_dask._formats.options import ReadOptions
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Variable, choose


@dataclass(frozen=True, eq=False)
class File:
    """One source of a stack."""

    name: str
    #: The axes of its own rows, and where they lie in space.
    samples: Axes
    geometry: Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class Origin:
    #: Words for a message or a report. They hold no key.
    description: str
    #: The files and stores that are read, which no output may replace. The source's is the first.
    locations: tuple[Location, ...] = ()
    #: Where an image lies in space.
    geometry: Mapping[str, Any] | None = None
    #: The path and variable that were asked for. An object in hand may be any part of its file.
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

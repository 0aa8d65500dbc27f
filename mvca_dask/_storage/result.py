"""A fitted model as plain data, between an estimator and its store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import Recipe

#: Of results and of converted matrices alike. docs/format.md describes it.
FORMAT_VERSION = 1


def check_version(attributes: Mapping[str, Any], store: object) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{store} has format version {attributes['format_version']}, and this mvca-dask "
            f"reads up to version {FORMAT_VERSION}. Upgrade mvca-dask to open it."
        )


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

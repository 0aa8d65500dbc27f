"""The version of the stores that this package writes."""

from collections.abc import Mapping
from typing import Any

from mvca_dask._core.errors import InputError

#: The version of results, and the newest that is read. docs/format.md describes them all.
FORMAT_VERSION = 3
#: Converted matrices have not changed since the first.
MATRIX_VERSION = 1


def check_version(attributes: Mapping[str, Any], store: object) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{store} has format version {attributes['format_version']}, and this mvca-dask "
            f"reads up to version {FORMAT_VERSION}. Upgrade mvca-dask to open it."
        )

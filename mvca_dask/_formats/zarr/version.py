"""The version of the stores that this package writes."""

from collections.abc import Mapping
from typing import Any

from mvca_dask._core.errors import InputError

#: The newest, of results and of converted matrices alike. docs/format.md describes them.
FORMAT_VERSION = 2
#: What an older release would read rightly is written in the version that it knows.
FIRST_VERSION = 1


def check_version(attributes: Mapping[str, Any], store: object) -> None:
    if attributes["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{store} has format version {attributes['format_version']}, and this mvca-dask "
            f"reads up to version {FORMAT_VERSION}. Upgrade mvca-dask to open it."
        )

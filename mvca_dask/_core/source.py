"""TEMPORARY: import from block."""

from collections.abc import Mapping
from dataclasses import dataclass

from mvca_dask._core.block import EVERY, INDEX_BYTES, OFFSETS_AT_ONCE, Array, Cuts, Source

__all__ = ["EVERY", "INDEX_BYTES", "OFFSETS_AT_ONCE", "Cuts", "Source", "StoredRows"]


@dataclass(frozen=True)
class StoredRows:
    rows: Source
    weights: Array | None
    sides: Mapping[str, Source]

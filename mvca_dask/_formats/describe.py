"""What a source holds, found without loading it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._formats import read_source
from mvca_dask._formats.options import ReadOptions
from mvca_dask._sources.compressed import Compressed
from mvca_dask._sources.stored import Unreadable
from mvca_dask._sources.variable import Variable, candidates, choose
from mvca_dask._sources.whole import Whole


@dataclass(frozen=True)
class VariableInfo:
    #: "" for the only array of a file that names none.
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    #: The type of its values once they are unpacked.
    dtype: np.dtype[Any]
    #: The shape of a stored chunk, or for a sparse matrix its count of entries.
    chunks: tuple[int, ...] | None
    #: Its size once decoded.
    nbytes: int
    #: None if it is dense.
    n_entries: int | None
    #: False if it must be loaded whole to be read by rows.
    lazy: bool
    #: How many chunks or shards a zarr store lacks. None for other formats, and for too many.
    absent_chunks: int | None
    #: Whether `open_matrix` reads this one.
    chosen: bool
    #: Whether its size is a guess, because counting it would take long.
    estimated: bool = False


def describe(
    source: Any,
    *,
    variable: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **table: Any,
) -> list[VariableInfo]:
    """Describe every variable of a source, or the one that is named."""
    catalog, location = read_source(source, ReadOptions(**table), storage_options)
    chosen = None
    if variable is not None or len(candidates(catalog)) <= 1:
        chosen = choose(catalog, variable, str(location or "The source"))
    return [
        _describe(name, found, chosen=name == chosen)
        for name, found in catalog.items()
        if name == chosen or (variable is None and not isinstance(found.data, Unreadable))
    ]


def _describe(name: str, variable: Variable, *, chosen: bool) -> VariableInfo:
    data = variable.data
    n_entries = data.nnz if sp.issparse(data) else getattr(data, "n_entries", None)
    chunked = data.lines.data if isinstance(data, Compressed) else data
    nbytes = math.prod(variable.shape) * data.dtype.itemsize
    if n_entries is not None:
        nbytes = n_entries * (data.dtype.itemsize + 4) + 4 * variable.shape[0]
    absent = variable.absent_chunks()
    return VariableInfo(
        name=name,
        dims=variable.dims,
        shape=variable.shape,
        dtype=data.dtype,
        chunks=getattr(chunked, "chunksize", getattr(chunked, "chunks", None)),
        nbytes=nbytes,
        n_entries=n_entries,
        lazy=data.by_rows if isinstance(data, Compressed) else not isinstance(data, Whole),
        absent_chunks=None if absent is None else sum(1 for _ in absent),
        chosen=chosen,
        estimated=isinstance(data, Whole) and data.estimated,
    )

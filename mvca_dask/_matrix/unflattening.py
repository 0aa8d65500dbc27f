"""Put results for the kept rows or columns back in the shape that the source had."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from mvca_dask._core.block import Array
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.stored import contiguous_chunks

SMALLEST_CHUNK_BYTES = 2**18
LARGEST_CHUNK_BYTES = 2**24


def missing_value(dtype: np.dtype[Any]) -> Any:
    """Return what stands in a masked place: NaN, the label -1, or False."""
    return {"f": np.nan, "b": False}.get(dtype.kind, -1)


def folded_dtype(dtype: np.dtype[Any], axes: Axes) -> np.dtype[Any]:
    """Return a type that holds both the values and their `missing_value`."""
    needs_sign = dtype.kind == "u" and axes.keep is not None
    return np.promote_types(dtype, np.int8) if needs_sign else dtype


def unflatten(values: Array, axes: Axes, axis: int = 0) -> Array:
    """Replace one axis, which runs over the kept places, by the source's axes."""
    if axes.keep is not None:
        dtype = folded_dtype(values.dtype, axes)
        shape = (*values.shape[:axis], axes.size, *values.shape[axis + 1 :])
        spread = np.full(shape, missing_value(dtype), dtype)
        spread[(slice(None),) * axis + (axes.keep,)] = values
        values = spread
    return values.reshape(*values.shape[:axis], *axes.shape, *values.shape[axis + 1 :])


def flatten(values: Array, axes: Axes, axis: int = 0) -> Array:
    """Undo `fold`."""
    flat = values.reshape(*values.shape[:axis], axes.size, *values.shape[axis + len(axes.shape) :])
    return flat if axes.keep is None else flat.compress(axes.keep, axis)


def unflatten_lazily(rows: da.Array, axes: Axes) -> da.Array:
    """Fold per-row results into regular chunks, each of which is one range of the rows.

    Dask's own reshape cannot skip masked rows, and its chunks need not be regular.
    """
    rows = rows.rechunk(dict.fromkeys(range(1, rows.ndim), -1))
    trailing = rows.shape[1:]
    dtype = folded_dtype(rows.dtype, axes)
    chunk_shape = contiguous_chunks(axes.shape, _chunk_length(rows))
    chunks = da.core.normalize_chunks(chunk_shape, axes.shape)
    edges = np.cumsum((0, *rows.chunks[0]))
    name = f"fold-{tokenize(rows, axes.shape, axes.keep)}"
    zeros = (0,) * len(trailing)

    graph: dict[Any, Any] = {}
    place = kept = 0
    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        shape = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True))
        keep = None if axes.keep is None else axes.keep[place : place + math.prod(shape)]
        part = Axes(axes.dims, shape, keep=keep)
        first = int(np.searchsorted(edges, kept, side="right")) - 1
        last = int(np.searchsorted(edges, kept + part.n_kept)) if part.n_kept else first
        assemble = partial(_assemble, part, kept - int(edges[first]), trailing, dtype)
        blocks = [(rows.name, block, *zeros) for block in range(first, last)]
        graph[(name, *index, *zeros)] = (assemble, blocks)
        place += part.size
        kept += part.n_kept

    layers = HighLevelGraph.from_collections(name, graph, [rows])  # type: ignore[list-item]
    meta = np.empty((0,) * (len(axes.shape) + len(trailing)), dtype)
    return da.Array(layers, name, (*chunks, *rows.chunks[1:]), meta=meta)


def _chunk_length(rows: da.Array) -> int:
    """Return a chunk's rows: a whole number of blocks, unless one block is too large."""
    row_bytes = max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize)
    block = max(1, *rows.chunks[0])
    length = block * max(1, SMALLEST_CHUNK_BYTES // (block * row_bytes))
    return int(min(length, max(1, LARGEST_CHUNK_BYTES // row_bytes)))


def _assemble(
    part: Axes, skip: int, trailing: tuple[int, ...], dtype: np.dtype[Any], blocks: Sequence[Array]
) -> Array:
    if not blocks:
        return unflatten(np.empty((0, *trailing), dtype), part)
    rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return unflatten(np.asarray(rows[skip : skip + part.n_kept], dtype), part)

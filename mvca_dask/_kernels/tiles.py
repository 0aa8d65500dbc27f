"""Tiles: the rows of a block that fit the CPU's cache together."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows

MiB = 2**20
TILE_BYTES = MiB
#: Bounds what the tiles of one task and their temporaries hold.
SCRATCH_BYTES = 6 * MiB
# Below this many values, float32 products would save milliseconds.
LARGE_MATRIX = 2**21


def tile_rows(row_bytes: float, least: int = 16, most: int = 8192) -> int:
    return int(min(max(TILE_BYTES // row_bytes, least), most))


def tiles(n_rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def runs(ends: Array, n_entries: int) -> Iterator[slice]:
    """Cut sparse rows into runs of at most so many entries, or of one row, given their `indptr`."""
    start = 0
    while start < len(ends) - 1:
        limit = min(int(ends[start]) + n_entries, int(ends[-1]))
        stop = max(int(ends.searchsorted(ends.dtype.type(limit), "right")) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.__array_interface__["data"][0] % 64
    return np.ndarray(shape, dtype, memory, start)


def least_precision(shape: tuple[int, int]) -> np.dtype[Any]:
    """Return the narrowest type in which the products of a matrix of this shape may be taken."""
    return np.dtype(np.float32 if shape[0] * shape[1] > LARGE_MATRIX else np.float64)


def dense(rows: Rows) -> Array:
    """Return a few rows as a float64 array."""
    return np.asarray(rows.toarray() if sp.issparse(rows) else rows, dtype=np.float64)


def with_values(rows: Rows, values: Array) -> Rows:
    """Return a CSR array with the pattern of another."""
    return sp.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def squared_lengths(rows: Rows) -> Array:
    if sp.issparse(rows):
        # A last zero gives the empty rows at the end a place to start.
        squares = np.zeros(rows.nnz + 1)
        np.square(rows.data, out=squares[:-1], dtype=np.float64)
        return np.asarray(np.add.reduceat(squares, rows.indptr[:-1]) * (np.diff(rows.indptr) > 0))
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def unit_rows(rows: Rows) -> Rows:
    """Scale rows to unit length. A row of zeros stays."""
    lengths = np.sqrt(squared_lengths(rows))
    factors = (1 / np.where(lengths > 0, lengths, 1)).astype(rows.dtype)
    if sp.issparse(rows):
        return with_values(rows, rows.data * np.repeat(factors, np.diff(rows.indptr)))
    return rows * factors[:, None]

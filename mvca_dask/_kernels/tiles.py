"""Cutting rows into tiles, and small operations that work alike on dense and sparse rows.

A tile is as many rows as fit the CPU's cache together. This module does not import numba.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows

MiB = 2**20
TILE_BYTES = MiB
#: The most memory that one task's tiles and their temporary arrays take.
SCRATCH_BYTES = 6 * MiB
#: A matrix with more values than this may be multiplied in float32. Below it, that would save only
#: milliseconds.
LARGE_MATRIX = 2**21
#: The kernels handle values in groups of 8, so the widths of their arrays are multiples of this.
WIDTH_MULTIPLE = 8
#: A column's weight of zero is replaced by this share of the largest weight. It then changes no
#: result, but its own centres and means can still be found, and divided by its scale.
LEAST_WEIGHT = 1e-100


class Csr(NamedTuple):
    """The three arrays of a CSR matrix, in a form that a compiled kernel can take."""

    indptr: Array
    indices: Array
    data: Array


#: Rows as a compiled kernel takes them: a 2-D array or a `Csr`.
KernelRows = Any


def tile_rows(row_bytes: float, least: int = 16, most: int = 8192) -> int:
    return int(min(max(TILE_BYTES // row_bytes, least), most))


def tiles(n_rows: int, size: int) -> Iterator[slice]:
    """Cut range(n_rows) into slices of `size` rows. The last may be shorter."""
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def runs(indptr: Array, n_entries: int) -> Iterator[slice]:
    """Cut CSR rows into slices of at most `n_entries` entries. A longer row is a slice alone."""
    start = 0
    while start < len(indptr) - 1:
        limit = min(int(indptr[start]) + n_entries, int(indptr[-1]))
        stop = max(int(indptr.searchsorted(indptr.dtype.type(limit), "right")) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def padded(size: int, multiple: int = WIDTH_MULTIPLE) -> int:
    return size + -size % multiple


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no SIMD load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.__array_interface__["data"][0] % 64
    return np.ndarray(shape, dtype, memory, start)


def for_kernel(rows: Rows) -> KernelRows:
    """Return a read-only view of dense or CSR rows that a compiled kernel can take."""
    if sp.issparse(rows):
        return Csr(*map(read_only, (rows.indptr, rows.indices, rows.data)))
    return read_only(rows)


def read_only(array: Array) -> Array:
    """Return a read-only view. numba would compile a kernel anew for each mix of writable ones."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def least_precision(shape: tuple[int, int]) -> np.dtype[Any]:
    """Return the narrowest type in which the products of a matrix of this shape may be taken."""
    return np.dtype(np.float32 if shape[0] * shape[1] > LARGE_MATRIX else np.float64)


def dense(rows: Rows) -> Array:
    return np.asarray(rows.toarray() if sp.issparse(rows) else rows, dtype=np.float64)


def with_values(rows: Rows, values: Array) -> Rows:
    """Return a CSR array with the nonzero pattern of `rows`, and these stored values."""
    return sp.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def squared_lengths(rows: Rows) -> Array:
    """Return ‖x‖² for each row, in float64."""
    if sp.issparse(rows):
        # reduceat needs a valid index even for an empty last row, so append a zero.
        squares = np.zeros(rows.nnz + 1)
        np.square(rows.data, out=squares[:-1], dtype=np.float64)
        return np.asarray(np.add.reduceat(squares, rows.indptr[:-1]) * (np.diff(rows.indptr) > 0))
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def pairwise_squares(rows: Rows, others: Rows) -> Array:
    """Return ‖x − y‖² for all pairs. This cancels unless both have been shifted near the origin."""
    squares = squared_lengths(rows)[:, None] + squared_lengths(others) - 2 * dense(rows @ others.T)
    return np.asarray(np.maximum(squares, 0))


def column_scales(weights: Array, least: float = LEAST_WEIGHT) -> Array | None:
    """Return the factors that give the columns' squares these weights, or None if all are 1."""
    return None if (weights == 1).all() else np.sqrt(np.maximum(weights, least * weights.max()))


def scaled_columns(rows: Rows, scales: Array | None) -> Rows:
    """Return rows of the same type with each column multiplied by its scale, if there are any."""
    if scales is None:
        return rows
    scales = scales.astype(rows.dtype, copy=False)
    if sp.issparse(rows):
        return with_values(rows, rows.data * scales[rows.indices])
    return rows * scales


def unit_rows(rows: Rows) -> Rows:
    """Scale rows to unit length. A row of zeros stays zero."""
    lengths = np.sqrt(squared_lengths(rows))
    factors = (1 / np.where(lengths > 0, lengths, 1)).astype(rows.dtype)
    if sp.issparse(rows):
        return with_values(rows, rows.data * np.repeat(factors, np.diff(rows.indptr)))
    return rows * factors[:, None]

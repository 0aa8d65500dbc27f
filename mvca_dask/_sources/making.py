"""Turn a variable into the source that the engine reads, with some of its axes as columns."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.delayed import delayed
from dask.utils import format_bytes

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._core.source import EVERY, Source
from mvca_dask._sources.arrays import DaskSource, MemorySource
from mvca_dask._sources.compressed import Compressed, canonical
from mvca_dask._sources.stored import FlatSource
from mvca_dask._sources.whole import LoadedArray, LoadedCsr, Whole


def make_source(
    data: Any, rows: Sequence[int], columns: Sequence[int], name: str, remedy: str = ""
) -> Source:
    """Return data with the given axes as its rows and columns.

    `remedy` is the command that converts it, in case it is too large to load.
    """
    check_real(data, name)
    order = (*rows, *columns)
    shape = tuple(math.prod(data.shape[axis] for axis in axes) for axes in (rows, columns))
    transpose = order == (1, 0)
    if isinstance(data, np.ndarray):
        plain = order == (0, 1) and data.shape == shape
        return MemorySource(data if plain else data.transpose(order).reshape(shape))
    if sp.issparse(data):
        return MemorySource(canonical(data.T if transpose else data))
    if isinstance(data, da.Array):
        return _dask_source(data, order, shape)
    if isinstance(data, Compressed):
        if data.by_rows != transpose:
            return data.lines
        data = as_whole(data)
    if isinstance(data, Whole):
        check_loadable(data.nbytes, name, remedy)
        if data.n_entries is not None:
            return LoadedCsr(data, name, transpose=transpose)
        source = FlatSource(LoadedArray(data, name), rows, columns)
        source.loaded_bytes = data.nbytes
        return source
    return FlatSource(data, rows, columns)


def check_real(data: Any, name: str) -> None:
    if data.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} holds {data.dtype}.")
    if data.dtype.kind not in "biuf":
        raise InputError(f"Expected numbers, but {name} holds values of type {data.dtype}.")


def check_loadable(nbytes: int, name: str, remedy: str) -> None:
    if nbytes > (budget := memory_budget()):
        advice = f"Convert it once: {remedy}" if remedy else "Raise mvca.memory (--memory)."
        raise BudgetError(
            f"{name} has to be loaded whole, which takes about {format_bytes(nbytes)}, "
            f"where mvca.memory is {format_bytes(budget)}. {advice}"
        )


def as_whole(matrix: Compressed) -> Whole:
    """Return a stored sparse matrix as one to be loaded or streamed, for use across its grain."""
    load, entries = partial(_load, matrix), partial(_entries, matrix)
    return Whole(matrix.shape, matrix.dtype, load, matrix.n_entries, entries)


def _load(matrix: Compressed) -> Rows:
    lines = matrix.lines.read(EVERY)
    return lines if matrix.by_rows else lines.T


def _entries(matrix: Compressed) -> Iterator[tuple[Array, Array, Array]]:
    first = 0
    for strip in matrix.lines.strips(0, matrix.lines.shape[0]):
        along, across = strip.tocoo().coords
        along = along.astype(np.int64) + first
        yield (along, across, strip.data) if matrix.by_rows else (across, along, strip.data)
        first += strip.shape[0]


def _dask_source(array: da.Array, order: tuple[int, ...], shape: tuple[int, ...]) -> DaskSource:
    density = _density(array) if array.ndim == 2 and array.size else None
    if density is None:
        return DaskSource(array.transpose(order).reshape(shape))
    meta = sp.csr_array((0, 0), dtype=array.dtype)
    transpose = order == (1, 0)
    to_rows = partial(_sparse_block, transpose=transpose)
    blocks = da.blockwise(to_rows, "ji" if transpose else "ij", array, "ij", meta=meta)
    return DaskSource(blocks, entries_per_row=density * shape[1])


def _density(array: da.Array) -> float | None:
    """Compute one block where it lies, since `meta` often calls sparse blocks dense."""
    largest = tuple(int(np.argmax(sizes)) for sizes in array.chunks)
    density: float | None = delayed(_block_density)(array.to_delayed()[largest]).compute()
    return density


def _block_density(block: Any) -> float | None:
    return float(block.nnz / math.prod(block.shape)) if hasattr(block, "nnz") else None


def _sparse_block(block: Any, *, transpose: bool) -> Rows:
    if hasattr(block, "to_scipy_sparse"):
        block = block.to_scipy_sparse()
    return canonical(block.T if transpose else block)

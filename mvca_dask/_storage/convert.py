"""Copy any source into a zarr store that is read well by rows, within the memory budget."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import Rows
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.zarr.version import MATRIX_VERSION
from mvca_dask._matrix.origin import open_variable
from mvca_dask._matrix.splitting import Features, feature_axes, split_axes
from mvca_dask._sources.compressed import Compressed, CsrSource, canonical
from mvca_dask._sources.location import Location
from mvca_dask._sources.making import as_whole, check_real, make_source
from mvca_dask._sources.stored import Stored, chunk_boxes, contiguous_chunks, read_box
from mvca_dask._sources.variable import Variable
from mvca_dask._sources.whole import Whole
from mvca_dask._storage.group import GroupWriter, check_group, writing_group
from mvca_dask._storage.labels import write_array
from mvca_dask._storage.sorting import sorted_strips, write_csr
from mvca_dask._storage.staging import scratch_folder

_LARGEST_CHUNK_BYTES = 2**23


def convert(
    source: Any,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    variable: str | None = None,
    features: Features = None,
    storage_options: Mapping[str, Any] | None = None,
    strict: bool | None = None,
    **table: Any,
) -> None:
    """Write a source's values, labels and geometry as zarr, with the feature axes last.

    Sparse stays sparse. The options are those of `open_matrix` that say how to read.
    """
    target = Location.of(output, storage_options)
    options = ReadOptions(**table, streamed=True)
    found, origin = open_variable(source, variable, options, storage_options)
    check_group(target, "matrix", overwrite=overwrite, inputs=origin.locations)
    check_real(found.data, origin.description)
    columns = feature_axes(found, origin, features)
    found.check_chunks(strict, columns)
    budget = memory_budget()
    _check_chunks(found.data, origin.description, budget)

    with (
        scratch_folder() as scratch,
        writing_group(target, "matrix", overwrite=overwrite) as writer,
        origin.locations[0].explaining("convert") if origin.locations else nullcontext(),
    ):
        readable = _readable(found, scratch)
        if 0 in readable.shape:
            raise InputError(f"{origin.description} is empty: its shape is {readable.shape}.")
        dims = _write_labels(writer, readable, columns)
        order = [*(axis for axis in range(len(dims)) if axis not in columns), *columns]
        # Small enough for a later fit under the same budget, on many threads.
        chunk_bytes = min(_LARGEST_CHUNK_BYTES, budget // 64)
        strips = _sparse_strips(readable.data, order, scratch, budget)
        if strips is None:
            _write_dense(writer, readable.data, order, dims, chunk_bytes, budget // 8)
        else:
            shape = [readable.shape[axis] for axis in order]
            write_csr(writer, "X", strips, shape, readable.data.dtype, dims, chunk_bytes)


def _check_chunks(data: Any, name: str, budget: int) -> None:
    chunk = getattr(data.lines if isinstance(data, Compressed) else data, "chunk_bytes", 0)
    if 2 * chunk > budget:
        raise BudgetError(
            f"One chunk of {name} decodes to {format_bytes(chunk)}, and reading it "
            f"takes twice that, but mvca.memory is {format_bytes(budget)}. Raise it (--memory)."
        )


def _readable(variable: Variable, scratch: Path) -> Variable:
    """Return the variable with data that can be read in parts, or streamed."""
    data = variable.data
    if not isinstance(data, Whole) or data.entries is not None:
        return variable
    if data.unpack is not None:
        unpacked = data.unpack(scratch)
        return replace(unpacked, coordinates={**variable.coordinates, **unpacked.coordinates})
    return replace(variable, data=data.load().astype(data.dtype, copy=False))


def _write_labels(writer: GroupWriter, variable: Variable, columns: Sequence[int]) -> list[str]:
    """Write the coordinates and the root's attributes, and return the dimensions' names."""
    dims: list[str] = []
    listed: list[str] = []
    for axes in split_axes(variable, columns):
        axes = axes.renamed(axes.avoiding({"X"}))
        dims += axes.dims
        for name, coordinate in axes.coordinates.items():
            write_array(writer, name, coordinate.values, coordinate.dims, coordinate.attrs)
            listed += [name] if name not in axes.dims and len(name.split()) == 1 else []
    layout = {
        "format_version": MATRIX_VERSION,
        "n_feature_axes": len(columns),
        "geometry": variable.geometry,
    }
    writer.group("", layout | ({"coordinates": " ".join(listed)} if listed else {}))
    return dims


def _write_dense(
    writer: GroupWriter,
    data: Any,
    order: list[int],
    dims: list[str],
    chunk_bytes: int,
    band_bytes: int,
) -> None:
    shape = tuple(int(data.shape[axis]) for axis in order)
    chunks = contiguous_chunks(shape, chunk_bytes // data.dtype.itemsize)
    largest = contiguous_chunks(shape, band_bytes // data.dtype.itemsize)
    # Whole chunks, so that none is written twice.
    band = [n if n == s else n // c * c for n, c, s in zip(largest, chunks, shape, strict=True)]
    target = writer.array("X", shape, data.dtype, chunks, dims)
    for box in chunk_boxes(shape, band):
        stored_box = tuple(box[order.index(axis)] for axis in range(len(box)))
        target.write(box, np.asarray(read_box(data, stored_box)).transpose(order))


def _sparse_strips(
    data: Any, order: list[int], scratch: Path, budget: int
) -> Iterator[Rows] | None:
    """Return a sparse matrix's rows in consecutive pieces, or None if it is dense."""
    transpose = order == [1, 0]
    if isinstance(data, Compressed) and data.by_rows == transpose:
        data = as_whole(data)
    if isinstance(data, Whole):
        return sorted_strips(data, scratch, budget, transpose=transpose)
    if isinstance(data, Stored | np.ndarray):
        return None
    source = make_source(data, order[:-1], order[-1:], "The source")
    if isinstance(source, CsrSource):
        return source.strips(0, source.shape[0])
    if not source.sparse:
        return None
    bounds = [*source.cuts(1 if source.computed else source.shape[0]).starts, source.shape[0]]
    return (canonical(source.read(slice(*span))) for span in pairwise(bounds))

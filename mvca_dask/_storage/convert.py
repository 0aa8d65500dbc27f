"""Copy any source into a zarr store that is quick to read by rows, within the memory budget."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from dask.utils import format_bytes

from mvca_dask._core.block import Array, Rows, canonical
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.settings import memory_budget, scratch_folder
from mvca_dask._formats import MATRIX_VERSION, ReadOptions
from mvca_dask._matrix import annotations
from mvca_dask._matrix.layout import Features, feature_axes, split_axes
from mvca_dask._matrix.origin import open_variable
from mvca_dask._sources.compressed import CsrSource, summable
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Variable, check_real, chunk_boxes, contiguous_chunks
from mvca_dask._storage.group import GroupWriter, cf_coordinates, check_group, writing_group

#: A sort counts entries in this many ranges of rows, so its memory does not grow with the rows.
_BINS = 2**16
#: The memory that sorting takes for each entry, with room for what the allocator keeps.
_ENTRY_BYTES = 256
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
    check_real(found, origin.description)
    columns = feature_axes(found, origin, features)
    found.check_chunks(strict, columns)
    budget = memory_budget()
    if 2 * found.chunk_bytes > budget:
        raise BudgetError(
            f"One chunk of {origin.description} decodes to {format_bytes(found.chunk_bytes)}, and "
            f"reading it takes twice that, but mvca.memory is {format_bytes(budget)}. "
            "Raise it (--memory)."
        )

    with (
        scratch_folder() as scratch,
        writing_group(target, "matrix", overwrite=overwrite) as writer,
        origin.locations[0].explaining("convert") if origin.locations else nullcontext(),
    ):
        readable = found.in_parts(scratch)
        if 0 in readable.shape:
            raise InputError(f"{origin.description} is empty: its shape is {readable.shape}.")
        dims = _write_labels(writer, readable, columns)
        order = [*(axis for axis in range(len(dims)) if axis not in columns), *columns]
        # Small enough for a later fit under the same budget, on many threads.
        chunk_bytes = min(_LARGEST_CHUNK_BYTES, budget // 64)
        if readable.sparse:
            strips = _sparse_strips(readable, order, scratch, budget)
            shape = [readable.shape[axis] for axis in order]
            _write_csr(writer, strips, shape, readable.dtype, dims, chunk_bytes)
        else:
            _write_dense(writer, readable, order, dims, chunk_bytes)


def _write_labels(writer: GroupWriter, variable: Variable, columns: Sequence[int]) -> list[str]:
    """Write the coordinates and the root's attributes, and return the dimensions' names."""
    dims: list[str] = []
    listed: list[str] = []
    paths = []
    for side, axes in zip(("rows", "columns"), split_axes(variable, columns), strict=True):
        paths.append(writer.write_annotations(side, annotations.to_write(axes)))
        axes = axes.renamed(axes.avoiding({"X"}))
        dims += axes.dims
        for name, coordinate in axes.coordinates.items():
            writer.write(name, coordinate.values, coordinate.dims, coordinate.attrs)
        listed += [name for name in axes.coordinates if name not in axes.dims]
    layout = {
        "format_version": MATRIX_VERSION,
        "n_feature_axes": len(columns),
        "geometry": variable.geometry,
        "declared": {name: getattr(variable, name) for name in ("units", "logged", "log_base")},
        "annotations": paths,
    }
    writer.group("", layout | cf_coordinates(listed))
    return dims


def _write_dense(
    writer: GroupWriter, data: Variable, order: list[int], dims: list[str], chunk_bytes: int
) -> None:
    """Copy the values with their axes in `order`, an eighth of the budget at a time."""
    shape = tuple(int(data.shape[axis]) for axis in order)
    chunks = contiguous_chunks(shape, chunk_bytes // data.dtype.itemsize)
    largest = contiguous_chunks(shape, memory_budget() // 8 // data.dtype.itemsize)
    # Whole chunks, so that none is written twice.
    band = [n if n == s else n // c * c for n, c, s in zip(largest, chunks, shape, strict=True)]
    target = writer.array("X", shape, data.dtype, chunks, dims)
    for box in chunk_boxes(shape, band):
        stored_box = tuple(box[order.index(axis)] for axis in range(len(box)))
        writer.permit.write(target, box, data.read(stored_box).transpose(order))


def _sparse_strips(data: Variable, order: list[int], scratch: Path, budget: int) -> Iterator[Rows]:
    """Return a sparse matrix's rows as consecutive CSR strips."""
    transpose = order == [1, 0]
    if data.needs_loading(transpose):
        return _sorted_strips(data, scratch, budget, transpose=transpose)
    source = data.source(order[:-1], order[-1:], "The source")
    if isinstance(source, CsrSource):
        return source.strips(0, source.shape[0])
    bounds = [*source.cuts(1 if source.computed else source.shape[0]).starts, source.shape[0]]
    return (canonical(source.read(slice(*span))) for span in pairwise(bounds))


def _sorted_strips(
    matrix: Variable, scratch: Path, budget: int, *, transpose: bool
) -> Iterator[Rows]:
    """Yield all the rows, in order, from entries that come in any order.

    An external bucket sort: the entries are copied to a file and counted by row. They are
    then distributed into buckets of consecutive rows, and each bucket is sorted in memory.
    """
    n_rows, n_columns = matrix.shape[::-1] if transpose else matrix.shape
    index = sp.get_index_dtype(maxval=max(n_rows, n_columns))
    record = np.dtype([("row", index), ("column", index), ("value", matrix.dtype)])
    bin_rows = -(-n_rows // _BINS)
    counts = np.zeros(-(-n_rows // bin_rows), np.int64)
    with (
        (scratch / "entries").open("w+b") as unsorted,
        (scratch / "buckets").open("w+b") as buckets,
    ):
        for rows, columns, values in matrix.entries():
            rows, columns = (columns, rows) if transpose else (rows, columns)
            unsorted.write(np.rec.fromarrays([rows, columns, values], dtype=record).tobytes())
            counts += np.bincount(rows // bin_rows, minlength=len(counts))

        most = max(1, budget // _ENTRY_BYTES)
        # A row counts as an entry, so that a bucket of empty rows is bounded too.
        load = np.cumsum(counts + bin_rows) // most
        bins = np.r_[0, np.flatnonzero(np.diff(load)) + 1, len(counts)]
        edges = np.minimum(bins * bin_rows, n_rows)
        starts = np.r_[0, np.cumsum(counts)][bins] * record.itemsize

        unsorted.seek(0)
        ends = starts[:-1].copy()
        while raw := unsorted.read(most * record.itemsize):
            entries = np.frombuffer(raw, record)
            entries = entries[np.argsort(entries["row"], kind="stable")]
            cuts = np.searchsorted(entries["row"], edges)
            for bucket in np.flatnonzero(np.diff(cuts)):
                buckets.seek(ends[bucket])
                ends[bucket] += buckets.write(entries[cuts[bucket] : cuts[bucket + 1]].tobytes())

        buckets.seek(0)
        for (top, bottom), size in zip(pairwise(edges), np.diff(starts), strict=True):
            entries = np.frombuffer(buckets.read(size), record)
            places = (entries["row"] - index(top), entries["column"])
            yield canonical(sp.csr_array((entries["value"], places), (bottom - top, n_columns)))


def _write_csr(
    writer: GroupWriter,
    strips: Iterable[Rows],
    shape: Sequence[int],
    dtype: Any,
    dims: Sequence[str],
    chunk_bytes: int,
) -> None:
    """Write consecutive strips of rows as a CSR group in anndata's layout."""
    encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
    writer.group("X", {**encoding, "shape": list(shape), "dimension_names": list(dims)})
    length = max(1, chunk_bytes // 16)
    data = _Appender(writer, "X/data", summable(np.empty(0, dtype)).dtype, length)
    indices = _Appender(writer, "X/indices", sp.get_index_dtype(maxval=shape[1]), length)
    indptr = _Appender(writer, "X/indptr", np.int64, length)
    indptr.append(np.zeros(1, np.int64))
    for strip in strips:
        indptr.append(strip.indptr[1:].astype(np.int64) + data.length)
        data.append(strip.data)
        indices.append(strip.indices)
    for array in (data, indices, indptr):
        array.flush()


class _Appender:
    """A 1-D array of unknown length that is written in whole chunks."""

    def __init__(self, writer: GroupWriter, name: str, dtype: Any, length: int) -> None:
        self.writer, self.name = writer, name
        self.buffer = np.zeros(length, dtype)
        self.length = 0

    def append(self, values: Array) -> None:
        while len(values):
            place = self.length % len(self.buffer)
            if self.length and not place:
                self.flush()
            piece, values = np.split(values, [len(self.buffer) - place])
            self.buffer[place : place + len(piece)] = piece
            self.length += len(piece)

    def flush(self) -> None:
        """Declare the array at its present length, and write its last chunk."""
        size = len(self.buffer)
        chunks = (min(size, self.length),)
        target = self.writer.array(self.name, (self.length,), self.buffer.dtype, chunks)
        start = max(0, self.length - 1) // size * size
        self.writer.permit.write(target, (slice(start, None),), self.buffer[: self.length - start])

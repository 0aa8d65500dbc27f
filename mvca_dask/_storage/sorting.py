"""Sort a sparse matrix's entries by row through scratch files, and write them as CSR."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._sources.compressed import canonical, index_dtype, summable
from mvca_dask._sources.whole import Whole
from mvca_dask._storage.group import GroupWriter

# Entries are counted in this many ranges of rows, so the counts do not grow with the rows.
_BINS = 2**16
# What sorting a bucket takes for each entry, with room for what the allocator keeps.
_ENTRY_BYTES = 256


def sorted_strips(matrix: Whole, scratch: Path, budget: int, *, transpose: bool) -> Iterator[Rows]:
    """Yield all the rows, in order, from entries that come in any order.

    The entries are copied to a file and counted, dealt from there into buckets of consecutive
    rows that each fit in memory, and sorted a bucket at a time.
    """
    assert matrix.entries is not None
    n_rows, n_columns = matrix.shape[::-1] if transpose else matrix.shape
    index = index_dtype(max(n_rows, n_columns))
    record = np.dtype([("row", index), ("column", index), ("value", matrix.dtype)])
    bin_rows = -(-n_rows // _BINS)
    counts = np.zeros(-(-n_rows // bin_rows), np.int64)
    with (scratch / "entries").open("w+b") as unsorted, (scratch / "buckets").open("w+b") as dealt:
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
                dealt.seek(ends[bucket])
                ends[bucket] += dealt.write(entries[cuts[bucket] : cuts[bucket + 1]].tobytes())

        dealt.seek(0)
        for (top, bottom), size in zip(pairwise(edges), np.diff(starts), strict=True):
            entries = np.frombuffer(dealt.read(size), record)
            places = (entries["row"] - index(top), entries["column"])
            yield canonical(sp.coo_array((entries["value"], places), (bottom - top, n_columns)))


class _Appender:
    """A 1-D array of unknown length that is written in whole chunks."""

    def __init__(self, writer: GroupWriter, name: str, dtype: Any, length: int) -> None:
        self.writer, self.name = writer, name
        self.buffer = np.zeros(length, dtype)
        self.length = 0

    def append(self, values: Array) -> None:
        while len(values):
            place = self.length % len(self.buffer)
            piece, values = np.split(values, [len(self.buffer) - place])
            self.buffer[place : place + len(piece)] = piece
            self.length += len(piece)
            if self.length % len(self.buffer) == 0:
                self.flush()

    def flush(self) -> None:
        """Declare the array at its present length, and write its last chunk."""
        size = len(self.buffer)
        chunks = (min(size, self.length),)
        target = self.writer.array(self.name, (self.length,), self.buffer.dtype, chunks)
        start = max(0, self.length - 1) // size * size
        target.write((slice(start, None),), self.buffer[: self.length - start])

    def close(self) -> None:
        if self.length % len(self.buffer) or not self.length:
            self.flush()


def write_csr(
    writer: GroupWriter,
    name: str,
    strips: Iterable[Rows],
    shape: Sequence[int],
    dtype: Any,
    dims: Sequence[str],
    chunk_bytes: int,
) -> None:
    """Write consecutive strips of rows as a CSR group in anndata's layout."""
    encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
    writer.group(name, {**encoding, "shape": list(shape), "dimension_names": list(dims)})
    length = max(1, chunk_bytes // 16)
    data = _Appender(writer, f"{name}/data", summable(np.empty(0, dtype)).dtype, length)
    indices = _Appender(writer, f"{name}/indices", index_dtype(shape[1]), length)
    indptr = _Appender(writer, f"{name}/indptr", np.int64, length)
    indptr.append(np.zeros(1, np.int64))
    for strip in strips:
        indptr.append(strip.indptr[1:].astype(np.int64) + data.length)
        data.append(strip.data)
        indices.append(strip.indices)
    for array in (data, indices, indptr):
        array.close()

"""From a span of source rows to checked blocks. This runs inside tasks."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, size_of, stack_rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import Source
from mvca_dask._engine.cache import BlockMemo, Shelf, scratch_root
from mvca_dask._engine.checks import Rule, checked
from mvca_dask._engine.dataset import MAIN, WEIGHTS

KEEP = "keep"
RETRY_DELAYS = (0.1, 0.4, 1.6)
# The rest of a shelf is left for what methods keep about the blocks.
BLOCK_SHARE = 0.9


@dataclass(frozen=True)
class Carried:
    """Where a part's rows are among the inputs of a task: a grid of chunks, row by row."""

    first_input: int
    #: The source rows at which the chunks start and stop.
    edges: tuple[int, ...]
    chunks_across: int = 1


@dataclass(frozen=True)
class Span:
    """Source rows that are read together."""

    start: int
    stop: int
    #: The index in the matrix of the first kept row, and how many are kept.
    first_kept: int
    n_kept: int
    carried: Mapping[str, Carried]


@dataclass(frozen=True)
class Part:
    """How to get one matrix of a dataset."""

    #: None if the rows come as inputs of the task.
    source: Source | None
    sparse: bool
    dtype: np.dtype[Any]
    columns: Array | None
    prepare: Callable[[Rows], Rows] | None
    rule: Rule


@dataclass(frozen=True)
class Reader:
    """Everything about a dataset that its tasks share. It holds no rows."""

    parts: Mapping[str, Part]
    block_rows: int
    stage_columns: int | None
    temporary_directory: str | None

    def blocks(
        self,
        span: Span,
        inputs: Sequence[Rows],
        *,
        shelf: Shelf | None = None,
        pin: bool = False,
        columns: slice = EVERY,
    ) -> Iterator[Block]:
        """Yield the blocks of a span that have rows, from the shelf where they are on it."""
        main = self.parts[MAIN]
        # A row that is scaled as a whole must be read as a whole.
        narrow = columns != EVERY and main.source is not None and not main.sparse
        narrow = narrow and main.prepare is None and main.columns is None
        first_kept = span.first_kept
        with ExitStack() as files:
            reading = _SpanReading(self, span, inputs, columns if narrow else EVERY, files)
            for start in range(span.start, span.stop, self.block_rows):
                block = None if shelf is None else shelf.get(start)
                cut = columns != EVERY and (block is not None or not narrow)
                if block is None:
                    block, nbytes = reading.block(start, min(start + self.block_rows, span.stop))
                    if block is None:
                        continue
                    memo = None if shelf is None else BlockMemo(shelf, start)
                    block = replace(block, start=first_kept, memo=memo)
                    if shelf is not None and pin and not narrow:
                        shelf.put(start, block, nbytes, share=BLOCK_SHARE)
                first_kept += len(block)
                yield replace(block, rows=block.rows[:, columns]) if cut else block
                del block


class _SpanReading:
    def __init__(
        self, reader: Reader, span: Span, inputs: Sequence[Rows], columns: slice, files: ExitStack
    ) -> None:
        self._reader = reader
        self._span = span
        self._inputs = inputs
        self._columns = columns
        self._files = files
        self._stage: _Stage | None = None

    def block(self, start: int, stop: int) -> tuple[Block | None, int]:
        """Return a block, and the bytes that keeping it would take."""
        kept = None
        if KEEP in self._span.carried:
            mask = self._carried(KEEP, start, stop, sparse=False)[:, 0]
            if not mask.any():
                return None, 0
            kept = None if mask.all() else np.flatnonzero(mask)
        parts, nbytes = {}, 0
        for name, part in self._reader.parts.items():
            stored = self._stored(name, part, start, stop)
            parts[name] = rows = self._prepared(stored, name, part, start, kept)
            if part.source is not None or not self._is_view(rows, name):
                nbytes += size_of(rows)
        weights = parts.pop(WEIGHTS)[:, 0].astype(np.float64) if WEIGHTS in parts else None
        if not self._reader.parts[MAIN].rule.empty_rows:
            rows = parts[MAIN]
            filled = rows.count_nonzero(axis=1) > 0 if sp.issparse(rows) else rows.any(axis=1)
            if not filled.all():
                weights = filled * (1.0 if weights is None else weights)
        nbytes += 0 if weights is None else weights.nbytes
        return Block(parts.pop(MAIN), weights=weights, sides=parts), nbytes

    def _is_view(self, rows: Rows, name: str) -> bool:
        given = self._inputs[self._span.carried[name].first_input]
        if sp.issparse(rows):
            return getattr(given, "format", "") == "csr" and np.may_share_memory(
                rows.data, given.data
            )
        return isinstance(given, np.ndarray) and np.may_share_memory(rows, given)

    def _stored(self, name: str, part: Part, start: int, stop: int) -> Rows:
        if part.source is None:
            return self._carried(name, start, stop, sparse=part.sparse)
        if name != MAIN:
            return _read(part.source, slice(start, stop), EVERY)
        if self._reader.stage_columns is None:
            return _read(part.source, slice(start, stop), self._columns)
        if self._stage is None:
            root = scratch_root(self._reader.temporary_directory)
            file = self._files.enter_context(tempfile.TemporaryFile(dir=root))  # noqa: SIM115
            rows = slice(self._span.start, self._span.stop)
            self._stage = _Stage(file, part.source, rows, self._columns, self._reader.stage_columns)
        return self._stage.read(start - self._span.start, stop - self._span.start)

    def _carried(self, name: str, start: int, stop: int, *, sparse: bool) -> Rows:
        carried = self._span.carried[name]
        bands = []
        for index, (top, bottom) in enumerate(pairwise(carried.edges)):
            if max(top, start) >= min(bottom, stop):
                continue
            first = carried.first_input + index * carried.chunks_across
            chunks = self._inputs[first : first + carried.chunks_across]
            chunks = [_as_csr(chunk) if sparse else _as_dense(chunk) for chunk in chunks]
            if start > top or stop < bottom:
                chunks = [chunk[max(start - top, 0) : stop - top] for chunk in chunks]
            if len(chunks) > 1:
                chunks = [sp.hstack(chunks, format="csr") if sparse else np.hstack(chunks)]
            bands += chunks
        return stack_rows(bands)

    def _prepared(self, rows: Rows, name: str, part: Part, start: int, kept: Array | None) -> Rows:
        if kept is not None:
            rows = rows[kept]
        if part.columns is not None:
            rows = rows[:, part.columns]
        if part.sparse:
            rows = _canonical(rows, part.dtype)
        else:
            rows = np.ascontiguousarray(rows, dtype=part.dtype)

        def locate(row: int, column: int) -> tuple[int, int]:
            if part.columns is not None:
                column = int(part.columns[column])
            offset = (self._columns.start or 0) if name == MAIN else 0
            return start + (row if kept is None else int(kept[row])), column + offset

        if part.prepare is None:
            return checked(rows, name, part.rule, locate)
        # Scaling a row would smear its one bad value over all its columns.
        rows = checked(rows, name, replace(part.rule, negative=True), locate)
        rows = part.prepare(rows)
        rows = _canonical(rows, rows.dtype) if part.sparse else np.ascontiguousarray(rows)
        return checked(rows, f"{name}, once scaled,", part.rule, locate)


class _Stage:
    """A span whose chunks do not fit in memory together, decoded once into a scratch file."""

    def __init__(
        self, file: IO[bytes], source: Source, rows: slice, columns: slice, step: int
    ) -> None:
        first, last, _ = columns.indices(source.shape[1])
        edges = [first, *range((first // step + 1) * step, last, step), last]
        self._file = file
        self._n_rows = rows.stop - rows.start
        self._edges = [edge - first for edge in edges]
        self._dtype = source.dtype
        for left, right in pairwise(edges):
            piece = _read(source, rows, slice(left, right))
            file.write(np.ascontiguousarray(piece, dtype=self._dtype).data)
            del piece

    def read(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, self._edges[-1]), self._dtype)
        for left, right in pairwise(self._edges):
            width = right - left
            self._file.seek((left * self._n_rows + start * width) * self._dtype.itemsize)
            raw = self._file.read(len(rows) * width * self._dtype.itemsize)
            rows[:, left:right] = np.frombuffer(raw, self._dtype).reshape(-1, width)
        return rows


def _as_csr(chunk: Rows) -> Rows:
    return chunk if isinstance(chunk, sp.csr_array) else sp.csr_array(chunk)


def _as_dense(chunk: Rows) -> Array:
    if isinstance(chunk, np.ma.MaskedArray):
        return np.ma.filled(chunk.astype(np.result_type(chunk, np.float32)), np.nan)
    return np.asarray(chunk)


def _canonical(rows: Rows, dtype: np.dtype[Any]) -> Rows:
    """Return CSR as the kernels take it, leaving the caller's arrays alone."""
    if not rows.has_canonical_format:
        rows = rows.astype(dtype, copy=True)
        rows.sum_duplicates()
    if rows.dtype == dtype and rows.indices.dtype == rows.indptr.dtype == np.int32:
        return _as_csr(rows)
    indices, indptr = sp.safely_cast_index_arrays(rows, np.int32)
    return sp.csr_array((rows.data.astype(dtype, copy=False), indices, indptr), shape=rows.shape)


def _read(source: Source, rows: slice, columns: slice) -> Rows:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return source.read(rows, columns)
        except OSError as error:
            delay = next(delays, None)
            if delay is None:
                raise InputError(
                    f"Rows {rows.start} to {rows.stop} could not be read in "
                    f"{len(RETRY_DELAYS) + 1} tries: {error}"
                ) from error
            time.sleep(delay)

"""From a batch of source rows to checked blocks. This runs inside tasks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, Source, canonical, size_of
from mvca_dask._core.process import Memo
from mvca_dask._core.settings import scratch_file
from mvca_dask._engine.cache import FitCache
from mvca_dask._engine.dataset import MAIN, WEIGHTS, Dataset, checked
from mvca_dask._engine.plan import Batch
from mvca_dask._sources.location import retrying

# The rest of a cache is left for what methods keep about the blocks.
BLOCK_SHARE = 0.9
# What Python takes for a block besides its values, which tells where blocks are tiny.
BLOCK_OBJECTS = 2048


@dataclass(frozen=True)
class Reader:
    """Everything about a dataset that its tasks share. It holds no rows."""

    dataset: Dataset
    block_rows: int
    stage_columns: int | None
    temporary_directory: str | None

    def blocks(
        self,
        batch: Batch,
        inputs: Sequence[Any],
        cache: FitCache | None = None,
        columns: slice | None = None,
    ) -> Iterator[Block]:
        """Yield the blocks of a batch that have rows, from the cache where they are in it."""
        main = self.dataset
        # A row that is scaled as a whole must be read as a whole.
        narrow = columns is not None and not (main.source.sparse or main.in_memory)
        narrow = narrow and main.columns is None and not (main.prepare or self.dataset.adapt)
        reading = _Reading(self, batch, inputs, cache, (narrow and columns) or EVERY)
        first_kept = batch.first_kept
        for span in pairwise(batch.bounds):
            with reading.of_span(*span):
                for start in range(*span, self.block_rows):
                    place = start, min(start + self.block_rows, span[1])
                    block = None if cache is None else cache.get(place)
                    cut = columns is not None and (block is not None or not narrow)
                    if block is None and (block := reading.block(*place, first_kept)) is None:
                        continue
                    first_kept += len(block)
                    yield replace(block, rows=block.rows[:, columns]) if cut else block
                    del block


class _Reading:
    """One task's reading of its batch."""

    def __init__(
        self,
        reader: Reader,
        batch: Batch,
        inputs: Sequence[Any],
        cache: FitCache | None,
        columns: slice,
    ) -> None:
        self._reader, self._cache, self._columns = reader, cache, columns
        self._first, self._mask, rest = batch.bounds[0], inputs[0], iter(inputs[1:])
        self._sources = {
            name: part.source.attached(self._first, batch.bounds[-1], list(islice(rest, count)))
            for (name, part), count in zip(
                reader.dataset.parts.items(), batch.n_inputs, strict=True
            )
        }

    def of_span(self, start: int, stop: int) -> ExitStack:
        self._span, self._files = slice(start, stop), ExitStack()
        self._stage: _Stage | None = None
        return self._files

    def block(self, start: int, stop: int, first_kept: int) -> Block | None:
        """Read a block, and offer it to the cache."""
        dataset, cache, kept = self._reader.dataset, self._cache, None
        if self._mask is not None:
            mask = self._mask[start - self._first : stop - self._first]
            if not mask.any():
                return None
            kept = None if mask.all() else np.flatnonzero(mask)
        parts, views = {}, []
        for name, part in dataset.parts.items():
            stored = self._stored(name, slice(start, stop))
            if part.in_memory:
                views.append(_values(stored))
            # Steps may drop most entries, so those of a stack's rows are sorted after them.
            stored = _chosen(stored, part, kept, dataset.ordered and part.prepare is None)
            parts[name] = self._prepared(stored, name, part, (start, stop), kept)
        weights = parts.pop(WEIGHTS)[:, 0].astype(np.float64) if WEIGHTS in parts else None
        memo = None if cache is None else Memo(cache, f"{start}-{stop}")
        block = Block(parts.pop(MAIN), first_kept, weights, parts, memo)
        block = block if dataset.adapt is None else dataset.adapt(block)
        if cache is not None and cache.key.keeps_blocks and self._columns == EVERY:
            nbytes = sum(
                size_of(rows)
                for rows in (block.rows, block.weights, *block.sides.values())
                if rows is not None
                and not any(np.may_share_memory(_values(rows), view) for view in views)
            )
            cache.put((start, stop), block, nbytes + BLOCK_OBJECTS, share=BLOCK_SHARE)
        return block

    def _stored(self, name: str, rows: slice) -> Rows:
        source, reader = self._sources[name], self._reader
        if name != MAIN or reader.stage_columns is None:
            return _read(source, rows, self._columns if name == MAIN else EVERY)
        if self._stage is None:
            file = self._files.enter_context(scratch_file(reader.temporary_directory))
            self._stage = _Stage(file, source, self._span, self._columns, reader.stage_columns)
        return self._stage.read(rows.start - self._span.start, rows.stop - self._span.start)

    def _prepared(
        self, rows: Rows, name: str, part: Dataset, place: tuple[int, int], kept: Array | None
    ) -> Rows:
        offset = (self._columns.start or 0) if name == MAIN else 0

        def locate(row: int, column: int) -> tuple[int, int]:
            column = column if part.columns is None else int(part.columns[column])
            return place[0] + (row if kept is None else int(kept[row])), column + offset

        rule = self._reader.dataset.rule(name)
        # Scaling a row would smear its one bad value over all its columns.
        first_rule = rule if part.prepare is None else replace(rule, negative=True)
        check = partial(checked, name=name, rule=first_rule, locate=locate)
        if self._cache is None or not self._cache.key.rereads or part.in_memory:
            rows = check(rows)
        else:
            rows = self._cache.check_once((name, *place, offset, rows.shape[1]), rows, check)
        if part.prepare is None:
            return rows
        rows = canonical(part.prepare(rows), rows.dtype, ordered=self._reader.dataset.ordered)
        part = part if part.n_prepared is None else replace(part, columns=None)
        return checked(rows, f"{name}, once scaled,", rule, locate)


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


def _read(source: Source, rows: slice, columns: slice) -> Rows:
    return retrying(partial(source.read, rows, columns), f"Rows {rows.start} to {rows.stop}")


def _values(rows: Rows) -> Array:
    return np.asarray(rows.data if sp.issparse(rows) else rows)


def _chosen(rows: Rows, part: Dataset, kept: Array | None, ordered: bool) -> Rows:
    if kept is not None:
        rows = rows[kept]
    if part.columns is not None:
        rows = rows[:, part.columns]
    return canonical(rows, part.dtype, ordered=ordered)

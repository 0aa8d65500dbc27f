"""Inside a task: read a batch of a source's rows, check and scale them, and give them as blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, Source, canonical, size_of
from mvca_dask._core.process import Memo, one_blas_thread, tasks
from mvca_dask._core.settings import scratch_file, temporary_directory
from mvca_dask._engine.cache import FitCache
from mvca_dask._engine.dataset import MAIN, WEIGHTS, Dataset, checked
from mvca_dask._engine.executors import reusing_memory
from mvca_dask._engine.plan import Batch, Plan
from mvca_dask._sources.location import retrying

#: The share of a cache that blocks may fill. The rest is for their memos.
BLOCK_SHARE = 0.9
#: The bytes of a block's Python objects, which matter where blocks are tiny.
BLOCK_OBJECTS = 2048

#: Reads a range of rows and a range of columns.
Read = Callable[[slice, slice], Rows]


@dataclass(frozen=True)
class _Window:
    """The part of a source that one block is read from."""

    start: int
    stop: int
    #: The rows that are kept, counted from `start`. None keeps all.
    kept: Array | None
    columns: slice

    def locate(self, kept_columns: Array | None, row: int, column: int) -> tuple[int, int]:
        """Return the source's row and column for an entry of the block."""
        row = row if self.kept is None else int(self.kept[row])
        column = column if kept_columns is None else int(kept_columns[column])
        return self.start + row, (self.columns.start or 0) + column


class Reader:
    """What all the tasks over a dataset share. It holds no rows, so it is cheap to send."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        self.dataset, self._scratch = dataset.detached(), temporary_directory()
        self._block_rows, self._stage_columns = plan.block_rows, plan.stage_columns
        self._task_bytes, self._work_bytes = plan.task_bytes, plan.work_bytes

    @contextmanager
    def task_memory(self) -> Iterator[None]:
        """Wait until the process has room for one more task, and hold that room."""
        reserved = tasks.holding(self._task_bytes, lambda: self._work_bytes)
        with reserved, one_blas_thread(), reusing_memory:
            yield

    def blocks(
        self,
        batch: Batch,
        inputs: Sequence[Any],
        cache: FitCache | None = None,
        columns: slice | None = None,
    ) -> Iterator[Block]:
        """Yield the blocks of a batch that have kept rows, from the cache where they are in it."""
        dataset, first, first_kept = self.dataset, batch.bounds[0], batch.first_kept
        keep, rest = inputs[0], iter(inputs[1:])
        sources = {
            name: part.source.attached(first, batch.bounds[-1], list(islice(rest, count)))
            for (name, part), count in zip(dataset.parts.items(), batch.n_inputs, strict=True)
        }
        to_read = columns if columns is not None and dataset.reads_columns_alone else EVERY
        for span in pairwise(batch.bounds):
            with ExitStack() as files:
                reads: dict[str, Read] = {
                    name: partial(_read, source) for name, source in sources.items()
                }
                if self._stage_columns is not None:
                    file = files.enter_context(scratch_file(self._scratch))
                    staged = _StagedSpan(sources[MAIN], file, slice(*span), self._stage_columns)
                    reads[MAIN] = staged.read
                for start in range(*span, self._block_rows):
                    stop = min(start + self._block_rows, span[1])
                    mask = None if keep is None else keep[start - first : stop - first]
                    if mask is not None and not mask.any():
                        continue
                    block = None if cache is None else cache.get((start, stop))
                    has_all_columns = block is not None or to_read == EVERY
                    if block is None:
                        kept = None if mask is None or mask.all() else np.flatnonzero(mask)
                        window = _Window(start, stop, kept, to_read)
                        block = self._read_block(reads, window, first_kept, cache)
                    if columns is not None and has_all_columns:
                        block = replace(block, rows=block.rows[:, columns])
                    first_kept += len(block)
                    yield block
                    del block  # Before the next is read.

    def _read_block(
        self, reads: dict[str, Read], window: _Window, first_kept: int, cache: FitCache | None
    ) -> Block:
        """Read the same rows of each part of the dataset, and offer their block to the cache."""
        dataset, start, stop = self.dataset, window.start, window.stop
        parts, callers_arrays = {}, []
        for name, part in dataset.parts.items():
            own = window if name == MAIN else replace(window, columns=EVERY)
            rows = reads[name](slice(start, stop), own.columns)
            if part.in_memory:
                callers_arrays.append(_values(rows))
            if window.kept is not None:
                rows = rows[window.kept]
            if part.columns is not None:
                rows = rows[:, part.columns]
            # `prepare` may drop most of the sparse entries, so they are sorted after it.
            rows = canonical(rows, part.dtype, ordered=dataset.ordered and part.prepare is None)
            parts[name] = self._checked_and_prepared(rows, name, own, cache)
        weights = parts.pop(WEIGHTS)[:, 0].astype(np.float64) if WEIGHTS in parts else None
        memo = None if cache is None else Memo(cache, f"{start}-{stop}")
        block = Block(parts.pop(MAIN), first_kept, weights, parts, memo)
        block = block if dataset.adapt is None else dataset.adapt(block)
        if cache is not None and cache.key.keeps_blocks and window.columns == EVERY:
            # A view of the caller's array takes no memory of its own.
            nbytes = sum(
                size_of(rows)
                for rows in (block.rows, block.weights, *block.sides.values())
                if rows is not None
                and not any(np.may_share_memory(_values(rows), array) for array in callers_arrays)
            )
            cache.put((start, stop), block, nbytes + BLOCK_OBJECTS, share=BLOCK_SHARE)
        return block

    def _checked_and_prepared(
        self, rows: Rows, name: str, window: _Window, cache: FitCache | None
    ) -> Rows:
        part, rule = self.dataset.parts[name], self.dataset.rule(name)
        # Check before scaling too, since scaling a row would spread one NaN over all its columns.
        raw_rule = rule if part.prepare is None else replace(rule, negative=True)
        check = partial(
            checked, name=name, rule=raw_rule, locate=partial(window.locate, part.columns)
        )
        if cache is None or not cache.key.rereads or part.in_memory:
            rows = check(rows)
        else:
            place = (name, window.start, window.stop, window.columns.start or 0, rows.shape[1])
            rows = cache.check_once(place, rows, check)
        if part.prepare is None:
            return rows
        rows = canonical(part.prepare(rows), rows.dtype, ordered=self.dataset.ordered)
        locate = partial(window.locate, part.columns if part.n_prepared is None else None)
        return checked(rows, f"{name}, once scaled,", rule, locate)


class _StagedSpan:
    """A span whose chunks do not fit in memory together.

    The first read decodes it into a scratch file, in strips of `step` columns. Every read must ask
    for the same columns.
    """

    def __init__(self, source: Source, file: IO[bytes], span: slice, step: int) -> None:
        self._source, self._file, self._span, self._step = source, file, span, step
        self._written = False

    def read(self, rows: slice, columns: slice) -> Rows:
        span, step, dtype = self._span, self._step, self._source.dtype
        first, last, _ = columns.indices(self._source.shape[1])
        strips = list(pairwise([first, *range((first // step + 1) * step, last, step), last]))
        if not self._written:
            for left, right in strips:
                strip = _read(self._source, span, slice(left, right))
                self._file.write(np.ascontiguousarray(strip, dtype=dtype).data)
                del strip  # Before the next is decoded.
            self._written = True
        result = np.empty((rows.stop - rows.start, last - first), dtype)
        for left, right in strips:
            width, strip_start = right - left, (left - first) * (span.stop - span.start)
            self._file.seek((strip_start + (rows.start - span.start) * width) * dtype.itemsize)
            values = np.frombuffer(self._file.read(len(result) * width * dtype.itemsize), dtype)
            result[:, left - first : right - first] = values.reshape(-1, width)
        return result


def _read(source: Source, rows: slice, columns: slice) -> Rows:
    return retrying(partial(source.read, rows, columns), f"Rows {rows.start} to {rows.stop}")


def _values(rows: Rows) -> Array:
    return np.asarray(rows.data if sp.issparse(rows) else rows)

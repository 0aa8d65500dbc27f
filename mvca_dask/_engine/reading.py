"""Inside a task: read a batch of a source's rows, check and scale them, and give them as blocks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from time import perf_counter
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, Source, canonical, cut_block, size_of
from mvca_dask._core.passes import StoredSample
from mvca_dask._core.process import Memo, one_blas_thread, tasks
from mvca_dask._core.settings import disk_budget, scratch_file, temporary_directory
from mvca_dask._engine.cache import BLOCK_OBJECTS, FitCache
from mvca_dask._engine.dataset import MAIN, WEIGHTS, Dataset, checked
from mvca_dask._engine.executors import reusing_memory
from mvca_dask._engine.plan import Batch, Plan
from mvca_dask._kernels.tiles import scaled_columns
from mvca_dask._sources.location import retrying

#: The share of a cache that blocks may fill. The rest is for their memos.
BLOCK_SHARE = 0.9

#: Reads a range of rows and a range of columns.
Read = Callable[[slice, slice], Rows]


class RowsNotSent(Exception):
    """A task must read the matrix after all, and was not given its inputs."""


@dataclass(frozen=True)
class _Window:
    """The part of a source that one block is read from."""

    start: int
    stop: int
    #: The rows that are kept, counted from `start`. None keeps all.
    kept: Array | None
    columns: slice

    @property
    def name(self) -> tuple[int, int]:
        return self.start, self.stop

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
        self._reads_ahead, self._disk = plan.reads_ahead, disk_budget()
        self._remote = any(part.source.remote for part in dataset.parts.values())
        # Where a chunk spans all columns, a strip of them would be a download of all, and not kept.
        whole = self._remote and dataset.source.grid[1] >= dataset.shape[1]
        self._reads_strips = dataset.reads_columns_alone and not whole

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
        if not inputs:
            raise RowsNotSent("This host lacks its part of a sample, which is now drawn again.")
        dataset, first_kept, width = self.dataset, batch.first_kept, self.dataset.shape[1]
        keep, rest = inputs[0], iter(inputs[1:])
        ends = batch.bounds[0], batch.bounds[-1]
        attach = {
            name: partial(part.source.attached, *ends, list(islice(rest, count)))
            for (name, part), count in zip(dataset.parts.items(), batch.n_inputs, strict=True)
        }
        sources = {name: attached() for name, attached in attach.items()}
        reads: dict[str, Read] = {name: partial(_read, source) for name, source in sources.items()}
        to_read = columns if columns is not None and self._reads_strips else EVERY
        windows = partial(self._windows, keep, batch.bounds[0], to_read)
        if self._reads_ahead:
            coming = (window for span in pairwise(batch.bounds) for window in windows(span))
            missing = (one for one in coming if not (cache and cache.has_block(one.name, width)))
            # An attached source keeps what it has decoded, so reads at once each need their own.
            source = attach[MAIN] if self._reads_ahead > 1 else lambda: sources[MAIN]
            reads[MAIN] = _ReadAhead(source, missing, self._reads_ahead).read
        for span in pairwise(batch.bounds):
            with ExitStack() as files:
                if self._stage_columns is not None:
                    file = files.enter_context(scratch_file(self._scratch))
                    staged = _StagedSpan(sources[MAIN], file, slice(*span), self._stage_columns)
                    reads[MAIN] = staged.read
                for window in windows(span):
                    block = None
                    if cache is not None and cache.has_block(window.name, width):
                        block = cache.get(window.name) or cache.disk.get(window.name)
                    has_all_columns = block is not None or to_read == EVERY
                    if block is None:
                        block = self._read_block(reads, window, first_kept, cache)
                    if cache is not None:
                        block = replace(block, memo=Memo(cache, f"{window.start}-{window.stop}"))
                    if columns is not None and has_all_columns:
                        block = replace(block, rows=block.rows[:, columns])
                    first_kept += len(block)
                    yield block
                    del block  # Before the next is read.

    def sample_blocks(
        self, sample: StoredSample, batch: Batch, inputs: Sequence[Any], cache: FitCache
    ) -> Iterator[Block]:
        """Yield a batch's part of a sample on disk, in blocks no larger than the matrix's."""
        rows = range(batch.first_kept, batch.first_kept + batch.n_kept)
        for piece in sample.pieces(rows, self.blocks(batch, inputs, cache), cache):
            memo = Memo(cache.of_sample, f"{sample.name}-{piece.start}-{piece.stop}")
            yield from cut_block(replace(piece, memo=memo), self._block_rows)

    def _windows(
        self, keep: Array | None, first: int, columns: slice, span: tuple[int, int]
    ) -> Iterator[_Window]:
        """Yield a span's windows that have kept rows. `keep` begins at the source's row `first`."""
        for start in range(*span, self._block_rows):
            stop = min(start + self._block_rows, span[1])
            mask = None if keep is None else keep[start - first : stop - first]
            if mask is None or mask.all():
                yield _Window(start, stop, None, columns)
            elif mask.any():
                yield _Window(start, stop, np.flatnonzero(mask), columns)

    def _read_block(
        self, reads: dict[str, Read], window: _Window, first_kept: int, cache: FitCache | None
    ) -> Block:
        """Read the same rows of each part of the dataset, and offer their block to the cache."""
        dataset, began = self.dataset, perf_counter()
        parts, callers_arrays, decoded = {}, [], 0
        for name, part in dataset.parts.items():
            own = window if name == MAIN else replace(window, columns=EVERY)
            rows = reads[name](slice(window.start, window.stop), own.columns)
            if part.in_memory:
                callers_arrays.append(_values(rows))
            else:
                decoded += size_of(rows)
            if window.kept is not None:
                rows = rows[window.kept]
            if part.columns is not None:
                rows = rows[:, part.columns]
            # `prepare` may drop most of the sparse entries, so they are sorted after it.
            rows = canonical(rows, part.dtype, ordered=dataset.ordered and part.prepare is None)
            parts[name] = self._checked_and_prepared(rows, name, own, cache)
        weights = parts.pop(WEIGHTS)[:, 0].astype(np.float64) if WEIGHTS in parts else None
        block = Block(
            scaled_columns(parts.pop(MAIN), dataset.column_scales), first_kept, weights, parts
        )
        block = block if dataset.adapt is None else dataset.adapt(block)
        if cache is None or not cache.key.keeps_blocks:
            return block
        # A view of the caller's array takes no memory of its own.
        nbytes = BLOCK_OBJECTS + sum(
            size_of(rows)
            for rows in (block.rows, block.weights, *block.sides.values())
            if rows is not None
            and not any(np.may_share_memory(_values(rows), array) for array in callers_arrays)
        )
        slow = decoded > 0 and cache.reads_slowly(perf_counter() - began, block.nbytes)
        whole = window.columns == EVERY
        in_memory = whole and cache.put(window.name, block, nbytes, share=BLOCK_SHARE)
        # A local store that is quick to decode is as good as a copy of it.
        if not in_memory and (self._remote or (whole and (slow or 2 * nbytes < decoded))):
            cache.disk.put(window.name, block, window.columns.start or 0, self._disk)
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


class _ReadAhead:
    """Reads the `depth` windows that come next on other threads, while the task computes.

    The threads end when this is dropped.
    """

    def __init__(self, source: Callable[[], Source], coming: Iterator[_Window], depth: int) -> None:
        self._source, self._coming, self._depth = source, coming, depth
        self._pool = ThreadPoolExecutor(depth)
        self._started: dict[int, Future[Rows]] = {}

    def read(self, rows: slice, columns: slice) -> Rows:
        for window in islice(self._coming, self._depth + 1 - len(self._started)):
            self._started[window.start] = self._start(slice(*window.name), window.columns)
        # A block that the cache had a moment ago, and has lost, was not asked for.
        return (self._started.pop(rows.start, None) or self._start(rows, columns)).result()

    def _start(self, rows: slice, columns: slice) -> Future[Rows]:
        return self._pool.submit(_read, self._source(), rows, columns)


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

"""A sample that a cluster's workers keep, in the scratch folders of the fit's caches.

A pass over it has the tasks of a pass over the matrix. A task takes its rows from the files on its
host. If they are not all there, because the task has moved, it reads the matrix and writes them.
"""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core import passes
from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Accumulator, Reduction, Selecting, Solver, T
from mvca_dask._core.process import Cache, Memo, workspace
from mvca_dask._solvers.sampling import no_weight, pick

# A task writes the rows that it has gathered once they take this many bytes.
LARGEST_PIECE = 2**22


@contextmanager
def writing_sample() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep a sample in a scratch file: {error}. Set Dask's temporary-directory "
            "to a folder with more room."
        ) from error


@dataclass(frozen=True)
class KeptSample:
    name: str
    #: The steps between the rows' indices, which take a byte or two each. Every pass sends them.
    gaps: Array
    least_weight: float
    #: The rows from which on a piece is written.
    most_rows: int
    adapt: Callable[[Block], Block] | None
    #: (n,) factors for the rows' weights, or None.
    importance: Array | None = None

    @classmethod
    def of(cls, index: Array, least_weight: float, most_rows: int) -> "KeptSample":
        gaps = np.diff(index, prepend=0)
        gaps = gaps.astype(np.min_scalar_type(gaps.max()))
        return cls(uuid.uuid4().hex, gaps, least_weight, most_rows, passes.adapter.get())

    @cached_property
    def index(self) -> Array:
        return np.cumsum(self.gaps, dtype=np.int64)

    def draw(self) -> Solver[int]:
        """Have the workers write the rows, in one pass. Return their stored entries."""
        n_values, n_counted = yield Reduction(accumulator=partial(_Pieces, self), phase="sampling")
        if not n_counted:
            raise no_weight()
        return int(n_values)

    def solve(self, solver: Solver[T]) -> T:
        """Like `solve_on`."""
        run_pass = workspace.get().run_pass
        assert run_pass is not None

        def run(wanted: Reduction) -> Any:
            accumulator = partial(_OverSample, self, wanted.new_accumulator)
            merge = partial(_merge_any, wanted.merge)
            return run_pass(replace(wanted, accumulator=accumulator, merge=merge, absorb=None))

        return passes.drive(solver, run)

    def blocks(self, source: Iterable[Block], rows: range, cache: Cache) -> Iterator[Block]:
        """Yield the sample's part of these rows of the matrix, numbered as in the sample."""
        assert cache.folder is not None
        start, stop = self.index.searchsorted([rows.start, rows.stop]).tolist()
        folder = cache.folder / self.name
        if (pieces := _covering(folder, start, stop)) is None:
            writer = _Pieces(self)
            for block in source:
                writer.add(block if self.adapt is None else self.adapt(block))
            writer.summary()
            pieces = _covering(folder, start, stop)
        # There are none only if the fit has ended meanwhile.
        for path, wanted in pieces or []:
            with path.open("rb") as file:
                block = pickle.load(file)
            if len(wanted) < len(block):
                block = block.take(slice(wanted.start - block.start, wanted.stop - block.start))
            if self.importance is not None:
                factors = self.importance[block.start : block.stop]
                block = replace(block, weights=block.counts * factors)
            yield replace(block, memo=Memo(cache, f"{self.name}-{block.start}-{block.stop}"))


def _covering(folder: Path, start: int, stop: int) -> list[tuple[Path, range]] | None:
    """Return the files that hold these rows of the sample, each with its rows, or None."""
    pieces = []
    for first, last in sorted(tuple(map(int, p.stem.split("-"))) for p in folder.glob("*.rows")):
        if first <= start < min(last, stop):
            pieces.append((folder / f"{first}-{last}.rows", range(start, min(last, stop))))
            start = last
    return pieces if start >= stop else None


class _Pieces:
    """Writes a task's part of the sample. Its summary is the entries, and the rows that count."""

    def __init__(self, sample: KeptSample) -> None:
        self._sample, self._sizes = sample, np.zeros(2, np.int64)
        self._waiting: list[Block] = []

    def add(self, block: Block) -> None:
        sample = self._sample
        assert block.memo is not None
        self._cache, self._stop = block.memo.cache, int(sample.index.searchsorted(block.stop))
        self._waiting += filter(len, pick(sample.index, sample.least_weight, block))
        n_rows, nbytes = sum(map(len, self._waiting)), sum(b.nbytes for b in self._waiting)
        if n_rows >= sample.most_rows or nbytes >= LARGEST_PIECE:
            self.summary()

    def summary(self) -> Array:
        if self._waiting and not self._cache.cleared:
            block, self._waiting = stack_blocks(self._waiting), []
            block = replace(block, start=self._stop - len(block))
            self._sizes += block.rows.size, np.count_nonzero(block.counts)
            assert self._cache.folder is not None
            path = self._cache.folder / self._sample.name / f"{block.start}-{block.stop}.rows"
            with writing_sample():
                self._cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.parent.mkdir(exist_ok=True)
                # Other workers on this host must not find half a file.
                with (unfinished := path.with_name(uuid.uuid4().hex)).open("wb") as file:
                    pickle.dump(block, file, protocol=5)
                unfinished.replace(path)
            if self._cache.cleared:  # The fit ended during the write.
                self._cache.clear()
        return self._sizes


class _OverSample(Selecting):
    """Gives an accumulator its task's part of the sample. With no such rows, gives None."""

    def __init__(self, sample: KeptSample, new: Callable[[], Accumulator]) -> None:
        self._sample, self._new = sample, new
        self._accumulator: Accumulator | None = None

    def select(self, blocks: Iterable[Block], rows: range, cache: Cache) -> Iterator[Block]:
        return self._sample.blocks(blocks, rows, cache)

    def add(self, block: Block) -> None:
        self._accumulator = self._accumulator or self._new()
        self._accumulator.add(block)

    def summary(self) -> Any:
        return self._accumulator and self._accumulator.summary()


def _merge_any(merge: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return merge(first, second)

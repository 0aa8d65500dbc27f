"""A sample that is kept in scratch files, so that its size does not depend on the budget.

How close a sample's model comes to the best depends mostly on the sample's size, and iterating
over a local file with no compression costs no pass over the matrix.

Each task of the pass that draws the sample writes its own rows to a file. A pass over the sample
has the same tasks. One that has moved to a host without its file reads the matrix, and writes it.
"""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.passes import Context, Reduction, Solver, T, adapter, drive
from mvca_dask._core.process import Cache, release_memory, workspace
from mvca_dask._solvers.sampling import Sample, choose_rows, draw, no_weight, pick

# A task writes the rows that it has gathered once they take this many bytes.
LARGEST_PIECE = 2**22


@dataclass(frozen=True)
class SpilledSample:
    name: str
    #: The shape of the sample, and whether it was drawn by weight.
    context: Context
    #: The steps between the rows' indices, which take a byte or two each. Every pass sends them.
    gaps: Array
    least_weight: float
    #: A task also writes the rows that it has gathered once they are so many.
    piece_rows: int
    #: How `together` changed the blocks that it was drawn from.
    adapt: Callable[[Block], Block] | None
    #: Its stored entries.
    n_values: int = 0
    #: (n,) factors for the rows' weights, or None.
    importance: Array | None = None

    @cached_property
    def index(self) -> Array:
        return np.cumsum(self.gaps, dtype=np.int64)

    def solve(self, solver: Solver[T], importance: Array | None = None) -> T:
        """Run a solver over the sample, with the rows' weights multiplied by any `importance`."""
        sample, run_pass = replace(self, importance=importance), workspace.get().run_pass
        assert run_pass is not None
        # The allocator would keep the freed pieces, both before and after.
        release_memory()
        result = drive(solver, lambda wanted: run_pass(replace(wanted, sample=sample)))
        release_memory()
        return result

    def subsample(self, size: int, seed: int, importance: Array | None = None) -> Sample:
        """Draw some of the rows into memory. A seed gives the same ones every time.

        A row's chance is in proportion to its `importance`, and its weight makes up for that.
        """
        context = self.context if importance is None else replace(self.context, weighted=True)
        sample = self.solve(draw(context, size, np.random.default_rng(seed)), importance)
        block = sample.block
        if importance is not None:
            block = replace(block, weights=block.counts / importance[sample.index])
        return Sample(block, sample.index, whole=False)

    def pieces(self, rows: range, source: Iterable[Block], cache: Cache) -> Iterator[Block]:
        """Yield the sample's part of these rows of the matrix, numbered as in the sample."""
        assert cache.folder is not None
        path = cache.folder / f"{self.name}-{rows.start}-{rows.stop}.rows"
        if not path.exists():
            writer = _Writer(self)
            for block in source:
                writer.add(block if self.adapt is None else self.adapt(block))
            writer.summary()
        start, stop = self.index.searchsorted([rows.start, rows.stop]).tolist()
        with path.open("rb") as file:
            while start < stop:
                piece = replace(pickle.load(file), start=start)
                if self.importance is not None:
                    factors = self.importance[piece.start : piece.stop]
                    piece = replace(piece, weights=piece.counts * factors)
                start = piece.stop
                yield piece


def spill(
    context: Context, size: int, n_held: int, rng: np.random.Generator
) -> Solver[SpilledSample]:
    """Draw `size` rows into files, with at most about `n_held` of them in memory at a time."""
    index, least_weight = yield from choose_rows(context, size, rng)
    gaps = np.diff(index, prepend=0)
    gaps = gaps.astype(np.min_scalar_type(gaps.max()))
    del index
    own, piece_rows = Context((len(gaps), context.shape[1]), context.weighted), n_held // 16
    sample = SpilledSample(uuid.uuid4().hex, own, gaps, least_weight, piece_rows, adapter.get())
    n_values, n_counted = yield Reduction(accumulator=partial(_Writer, sample), phase="sampling")
    if not n_counted:
        raise no_weight()
    return replace(sample, n_values=int(n_values))


class _Writer:
    """Writes a task's part of the sample. Its summary is the entries, and the rows that count."""

    def __init__(self, sample: SpilledSample) -> None:
        self._sample, self._sizes = sample, np.zeros(2, np.int64)
        self._waiting: list[Block] = []
        self._rows = range(0)
        # Other workers on this host must not find half a file, so it gets its name last.
        self._unfinished = uuid.uuid4().hex

    def add(self, block: Block) -> None:
        assert block.memo is not None
        self._cache, sample = block.memo.cache, self._sample
        self._rows = range(self._rows.start if self._rows else block.start, block.stop)
        self._waiting += filter(len, pick(sample.index, sample.least_weight, block))
        n_rows, nbytes = sum(map(len, self._waiting)), sum(b.nbytes for b in self._waiting)
        if n_rows > sample.piece_rows or nbytes >= LARGEST_PIECE:
            self._write_waiting()

    def summary(self) -> Array:
        self._write_waiting()
        name = f"{self._sample.name}-{self._rows.start}-{self._rows.stop}.rows"
        with self._cache.writing() as folder:
            (folder / self._unfinished).replace(folder / name)
        return self._sizes

    def _write_waiting(self) -> None:
        with self._cache.writing() as folder, (folder / self._unfinished).open("ab") as file:
            if self._waiting:
                piece, self._waiting = stack_blocks(self._waiting), []
                self._sizes += piece.rows.size, np.count_nonzero(piece.counts)
                pickle.dump(piece, file, protocol=5)

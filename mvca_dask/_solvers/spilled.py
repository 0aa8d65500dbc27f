"""A sample that is kept in scratch files, so that its size does not depend on the budget.

How close a sample's model comes to the best depends mostly on the sample's size, and iterating
over a local file with no compression costs no pass over the matrix.

On a cluster each worker keeps the rows that it drew, and draws any that it lacks again. The
exception is a dask array, whose chunks would be computed for every task. Its sample goes to the
driver.
"""

import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import IO

import numpy as np

from mvca_dask._core.block import Array, Block, size_of, stack_blocks
from mvca_dask._core.passes import Context, Reduction, Solver, SpilledBlock, T, solve_on
from mvca_dask._core.process import workspace
from mvca_dask._solvers.kept import LARGEST_PIECE, KeptSample, writing_sample
from mvca_dask._solvers.sampling import Sample, choose_rows, draw, no_weight, pick


@dataclass(frozen=True)
class SpilledSample:
    blocks: list[SpilledBlock] | KeptSample
    #: The shape of the sample, and whether it was drawn by weight.
    context: Context
    #: Its stored entries.
    n_values: int

    def solve(self, solver: Solver[T], importance: Array | None = None) -> T:
        """Run a solver over the sample, with the rows' weights multiplied by any `importance`."""
        if isinstance(blocks := self.blocks, KeptSample):
            return replace(blocks, importance=importance).solve(solver)
        if importance is not None:
            parts = np.split(importance, list(accumulate(map(len, blocks)))[:-1])
            blocks = [
                replace(block, weights=part if block.weights is None else part * block.weights)
                for block, part in zip(blocks, parts, strict=True)
            ]
        return solve_on(blocks, solver)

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


def spill(
    context: Context, file: IO[bytes], size: int, n_held: int, rng: np.random.Generator
) -> Solver[SpilledSample]:
    """Draw `size` rows into files, with at most about `n_held` of them in memory at a time."""
    n_rows, n_columns = context.shape
    index, least_weight = yield from choose_rows(context, size, rng)
    own, most_rows = Context((len(index), n_columns), context.weighted), max(n_held // 16, 1)
    if workspace.get().run_pass is not None:
        kept = KeptSample.of(index, least_weight, most_rows)
        return SpilledSample(kept, own, (yield from kept.draw()))
    picking, store = partial(pick, index, least_weight), _BlockFile(file)
    writer = partial(_Writer, store, most_rows)
    if context.cuts is None:
        blocks = yield Reduction(accumulator=partial(writer, picking), phase="sampling")
    else:
        # Workers cannot write to this file, so they send their rows back, a range at a time.
        starts = context.cuts(max(n_rows * n_held // len(index), 1))
        here = writer(lambda block: [block])
        for rows in pairwise([*starts, n_rows]):
            picked = yield Reduction(picking, phase="sampling", rows=range(*rows))
            while picked:
                here.add(picked.pop(0))
        blocks = here.summary()
    if not any(block.weights is None or block.weights.any() for block in blocks):
        raise no_weight()
    return SpilledSample(blocks, own, store.n_values)


class _BlockFile:
    """Pickled blocks, one after another, in a file that threads share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self.n_values = file, threading.Lock(), 0

    def write(self, block: Block) -> SpilledBlock:
        with writing_sample(), self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(block, self._file, protocol=5)
            self._file.flush()
            self.n_values += block.rows.size
        return SpilledBlock(len(block), block.nbytes, block.weights, partial(self._read, offset))

    def _read(self, offset: int) -> Block:
        with self._lock:
            self._file.seek(offset)
            block: Block = pickle.load(self._file)
        return block


class _Writer:
    """An accumulator that gathers the picked rows, and writes them whenever there are enough."""

    def __init__(
        self, store: _BlockFile, most_rows: int, picking: Callable[[Block], list[Block]]
    ) -> None:
        self._store, self._most_rows, self._pick = store, most_rows, picking
        self._waiting: list[Block] = []
        self._n_rows = self._nbytes = 0
        self._written: list[SpilledBlock] = []

    def add(self, block: Block) -> None:
        for picked in self._pick(block):
            self._waiting.append(picked)
            self._n_rows += len(picked)
            self._nbytes += size_of(picked.rows)
        if self._n_rows >= self._most_rows or self._nbytes >= LARGEST_PIECE:
            self.summary()

    def summary(self) -> list[SpilledBlock]:
        """Write the rows that are waiting, and return all that have been written."""
        if self._n_rows:
            self._written.append(self._store.write(stack_blocks(self._waiting)))
        self._waiting, self._n_rows, self._nbytes = [], 0, 0
        return self._written

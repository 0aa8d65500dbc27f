# TEMPORARY
"""A sample that is kept in a scratch file, so that its size does not depend on the budget.

How close a sample's model comes to the best depends on the sample's size far more than on what is
done with it, and iterating over a local file with no compression costs no pass over the matrix.
"""

import os
import pickle
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import EVERY, Array, Block, Rows, size_of, stack_blocks, stack_rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Context, Reduction, Solver, on
from mvca_dask._core.source import Cuts, Source, StoredRows
from mvca_dask._solvers.sampling import Sample, choose_rows, draw, no_weight, pick

LARGEST_PIECE = 2**22


class _Entry(NamedTuple):
    """Where a piece of one matrix lies in the file, and what it holds."""

    offset: int
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    n_values: int
    sparse: bool


class _Piece(NamedTuple):
    rows: _Entry
    sides: dict[str, _Entry]
    #: One number a row is little enough to stay in memory.
    weights: Array | None


class SpilledSample(closing["SpilledSample"]):
    """Its file has no name, so that nothing is left if the process is killed."""

    #: The rows, once they have been drawn, and where they are in the matrix.
    stored: StoredRows
    index: Array

    def __init__(self, context: Context) -> None:
        super().__init__(self)
        self._context = context
        if context.scratch is not None:
            os.makedirs(context.scratch, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=context.scratch)  # noqa: SIM115
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def fill(self, size: int, n_held: int, rng: np.random.Generator) -> Solver[None]:
        """Draw `size` rows, with at most about `n_held` of them in memory at a time."""
        context, n_rows = self._context, self._context.shape[0]
        self.index, least_weight = yield from choose_rows(context, size, rng)
        picking = partial(pick, self.index, least_weight)
        writer = partial(_Writer, self._write, max(n_held // 16, 1))
        pieces: list[_Piece]
        if context.cuts is None:
            pieces = yield Reduction(accumulator=partial(writer, picking), phase="sampling")
        else:
            # Workers cannot write here, so their rows come back a range at a time.
            starts = context.cuts(max(n_rows * n_held // len(self.index), 1))
            here = writer(lambda block: [block])
            for rows in pairwise([*starts, n_rows]):
                blocks = yield Reduction(picking, phase="sampling", rows=range(*rows))
                while blocks:
                    here.add(blocks.pop(0))
            pieces = here.summary()
        weights = None
        if any(piece.weights is not None for piece in pieces):
            weights = np.concatenate(
                [np.ones(p.rows.shape[0]) if p.weights is None else p.weights for p in pieces]
            )
            if not weights.any():
                raise no_weight()
        source = partial(_FileRows, self._read)
        sides = {name: source([p.sides[name] for p in pieces]) for name in pieces[0].sides}
        self.stored = StoredRows(source([piece.rows for piece in pieces]), weights, sides)

    def subsample(self, size: int, seed: int, importance: Array | None = None) -> Solver[Sample]:
        """Return some of the rows in memory. A seed gives the same ones every time.

        A row's chance is in proportion to its `importance`, and its weight makes up for that.
        """
        stored, weighted = self.stored, self._context.weighted
        if importance is not None:
            weights = importance if stored.weights is None else importance * stored.weights
            stored, weighted = replace(stored, weights=weights), True
        drawing = draw(Context(stored.rows.shape, weighted), size, np.random.default_rng(seed))
        sample = yield from on(stored, drawing)
        block = sample.block
        if importance is not None:
            block = replace(block, weights=block.counts / importance[sample.index])
        return Sample(block, self.index[sample.index], whole=False)

    def _write(self, block: Block) -> _Piece:
        sides = {name: self._append(side) for name, side in block.sides.items()}
        return _Piece(self._append(block.rows), sides, block.weights)

    def _append(self, rows: Rows) -> _Entry:
        try:
            with self._lock:
                offset = self._file.seek(0, os.SEEK_END)
                pickle.dump(rows, self._file, protocol=5)
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep a sample in a scratch file: {error}. Set Dask's temporary-directory "
                "to a folder with more room."
            ) from error
        return _Entry(offset, rows.shape, rows.dtype, rows.size, sp.issparse(rows))

    def _read(self, entry: _Entry) -> Rows:
        with self._lock:
            self._file.seek(entry.offset)
            return pickle.load(self._file)


class _Writer:
    """Gathers the rows that a task picks, and writes them whenever they make a piece."""

    def __init__(
        self, write: Callable[[Block], _Piece], most: int, picking: Callable[[Block], list[Block]]
    ) -> None:
        self._pick, self._write, self._most_rows = picking, write, most
        self._waiting: list[Block] = []
        self._n_rows = self._nbytes = 0
        self._pieces: list[_Piece] = []

    def add(self, block: Block) -> None:
        for picked in self._pick(block):
            self._waiting.append(picked)
            self._n_rows += len(picked)
            self._nbytes += size_of(picked.rows)
        if self._n_rows >= self._most_rows or self._nbytes >= LARGEST_PIECE:
            self._flush()

    def summary(self) -> list[_Piece]:
        self._flush()
        return self._pieces

    def _flush(self) -> None:
        if self._n_rows:
            self._pieces.append(self._write(stack_blocks(self._waiting)))
        self._waiting, self._n_rows, self._nbytes = [], 0, 0


class _FileRows(Source):
    """One matrix of the sample. A piece is loaded whole, so blocks are cut where pieces end."""

    def __init__(self, load: Callable[[_Entry], Rows], entries: list[_Entry]) -> None:
        self._load, self._entries = load, entries
        self._edges = [0, *accumulate(entry.shape[0] for entry in entries)]
        self.shape, self.sparse = (self._edges[-1], entries[0].shape[1]), entries[0].sparse
        self.dtype = np.result_type(*{entry.dtype for entry in entries})

    @property
    def entries_per_row(self) -> float:
        return sum(entry.n_values for entry in self._entries) / self.shape[0]

    def cuts(self, n_rows: int) -> Cuts:
        starts = [at for piece in pairwise(self._edges) for at in range(*piece, n_rows)]
        return Cuts.at(starts, self.shape[0])

    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        edges, parts = self._edges, []
        for index in range(bisect_right(edges, rows.start) - 1, bisect_left(edges, rows.stop)):
            piece, top = self._load(self._entries[index]), edges[index]
            if top < rows.start or rows.stop < edges[index + 1]:
                piece = piece[max(rows.start - top, 0) : rows.stop - top].copy()
            parts.append(piece)
        return stack_rows(parts) if columns == EVERY else stack_rows(parts)[:, columns]

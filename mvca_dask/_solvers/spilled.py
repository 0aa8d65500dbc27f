"""A sample too large for the budget, kept in a scratch file.

How close a sample's model comes to the best depends on the sample's size far more than on what is
done with it, and iterating over a bounded local file costs no pass over the matrix.
"""

import os
import pickle
import tempfile
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, stack_blocks
from mvca_dask._core.combining import amended
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Context, Reduction, Solver, T
from mvca_dask._kernels.tiles import runs
from mvca_dask._solvers.sampling import pick

PIECE_BYTES = 2**21


class SpilledSample(closing["SpilledSample"]):
    """Its file has no name, so that nothing is left if the process is killed."""

    def __init__(self, context: Context) -> None:
        super().__init__(self)
        self._context = context
        if context.scratch is not None:
            os.makedirs(context.scratch, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=context.scratch)  # noqa: SIM115
        self._lock = threading.Lock()
        self._offsets: list[int] = []

    def close(self) -> None:
        self._file.close()

    def fill(self, index: Array, n_held: int) -> Solver[None]:
        """Copy the rows at `index`, in one pass, holding about `n_held` of them at a time."""
        n_rows, cuts = self._context.shape[0], self._context.cuts
        step = max(n_rows * n_held // len(index), 1)
        for start, stop in pairwise([*(cuts(step) if cuts else range(0, n_rows, step)), n_rows]):
            rows = range(start, stop)
            self._append((yield Reduction(partial(pick, index), phase="sampling", rows=rows)))

    def running(self, solver: Solver[T]) -> Solver[T]:
        """Run a solver over these rows."""

        def moved(wanted: Reduction) -> Reduction:
            def summarise(offset: int) -> object:
                accumulator = wanted.new_accumulator()
                accumulator.add(self._piece(offset))
                return accumulator.summary()

            if not wanted.reads:
                return wanted
            return replace(wanted, summarise=summarise, items=self._offsets)  # type: ignore[arg-type]

        return amended(solver, moved)

    def _append(self, blocks: list[Block]) -> None:
        block = stack_blocks(blocks)
        blocks.clear()
        rows, places = block.rows, np.arange(len(block) + 1)
        ends = 12 * rows.indptr.astype(np.int64) if sp.issparse(rows) else rows[:1].nbytes * places
        try:
            for place in runs(ends + 16 * places, PIECE_BYTES):
                self._offsets.append(self._file.tell())
                pickle.dump(block.take(place), self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep a sample in a scratch file: {error}. Set Dask's temporary-directory "
                "to a folder with more room."
            ) from error

    def _piece(self, offset: int) -> Block:
        with self._lock:
            self._file.seek(offset)
            piece: Block = pickle.load(self._file)
        return piece

"""Resuming from a checkpoint, which knows its data by values alone, however they are stored."""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State
from mvca_dask._core.reduction import Context, Reduction, Solver

VALUES_AT_ONCE = 2**16
ODD = np.uint64(0x9E3779B97F4A7C15)


def resume(context: Context) -> Solver[State | None]:
    """Return the state of an interrupted run of this fit, if there is one."""
    if context.checkpoint is None:
        return None
    digest = yield Reduction(digest_block, add_digests, phase="identifying the data")
    return context.checkpoint.open(f"{context.shape[0]}x{context.shape[1]}-{digest:016x}")


def digest_block(block: Block) -> int:
    weights = [] if block.weights is None else [block.weights[:, None]]
    parts = [block.rows, *weights, *(block.sides[name] for name in sorted(block.sides))]
    total = sum((2 * index + 1) * _digest(rows, block.start) for index, rows in enumerate(parts))
    return total % 2**64


def add_digests(first: int, second: int) -> int:
    return (first + second) % 2**64


def _digest(rows: Rows, first_row: int) -> int:
    """Sum a hash of each value times a hash of its place. Zeros add nothing."""
    values = rows.data if sp.issparse(rows) else rows.reshape(-1)
    total = 0
    for start in range(0, len(values), VALUES_AT_ONCE):
        some = values[start : start + VALUES_AT_ONCE].astype(np.float64)
        places = np.arange(start, start + len(some))
        if sp.issparse(rows):
            row = rows.indptr.searchsorted(places, "right") - 1
            places = row * rows.shape[1] + rows.indices[places]
        places = (places + first_row * rows.shape[1] + 1).astype(np.uint64)
        total += int(np.dot(_mixed(some.view(np.uint64)), _mixed(places) | np.uint64(1)))
    return total


def _mixed(bits: Array) -> Array:
    half = np.uint64(32)
    bits = (bits ^ (bits >> half)) * ODD
    return np.asarray(bits ^ (bits >> half))

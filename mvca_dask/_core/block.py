"""Blocks of rows, which the engine gives to the methods.

Telling a column that varies from one that is constant but for rounding.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
#: A 2-D NumPy array or a SciPy CSR array. SciPy ships no types to make a union with.
Rows: TypeAlias = Any
#: A model, or whatever else a checkpoint holds.
State: TypeAlias = dict[str, Array]

EVERY = slice(None)


class Memo(Protocol):
    """Where a method may leave per-row state for its next pass over the same block.

    The state can be lost at any time, so the method must be able to do without it.
    """

    def take(self, key: str) -> Any:
        """Remove and return what was left under the key, or None."""

    def put(self, key: str, state: Any, nbytes: int) -> None:
        """Keep the state if there is room in memory."""

    def get_step(self, step: int) -> Array | None:
        """Return the array saved for an iteration, or None."""

    def put_step(self, step: int, state: Array) -> None:
        """Save an array that is costly to lose, on disk if need be. Two iterations are kept."""

    def scoped(self, name: str) -> "Memo":
        """Return a memo apart from this one, for one of the solvers that share a read."""


@dataclass(frozen=True)
class Block:
    """The rows that a task holds."""

    #: (n, d) float32 or float64, in C order or CSR. Never to be changed.
    rows: Rows
    #: The index of the first row in the matrix.
    start: int = 0
    #: (n,) float64 sample weights, or None if every row counts once.
    weights: Array | None = None
    #: Side information: other matrices with the same rows, such as entry weights, by name.
    sides: Mapping[str, Rows] = field(default_factory=dict)
    memo: Memo | None = None

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    @property
    def stop(self) -> int:
        return self.start + len(self)

    @property
    def counts(self) -> Array:
        """(n,) how often each row counts: the weights, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, index: Array | slice) -> "Block":
        """Return some of the rows, with their weights and sides."""
        return Block(
            self.rows[index],
            self.start + (index.start or 0) if isinstance(index, slice) else 0,
            None if self.weights is None else self.weights[index],
            {name: side[index] for name, side in self.sides.items()},
        )


def view_rows(rows: Rows, place: slice) -> Rows:
    """Return a range of dense or sparse rows without copying their values."""
    if not sp.issparse(rows):
        return rows[place]
    # SciPy's own slicing and its constructor both copy the entries.
    entries = slice(rows.indptr[place.start], rows.indptr[place.stop])
    view = sp.csr_array((place.stop - place.start, rows.shape[1]), dtype=rows.dtype)
    view.data, view.indices = rows.data[entries], rows.indices[entries]
    view.indptr = rows.indptr[place.start : place.stop + 1] - entries.start
    return view


def stack_rows(parts: Sequence[Rows]) -> Rows:
    """Stack dense or sparse rows."""
    if len(parts) == 1:
        return parts[0]
    return sp.vstack(parts, format="csr") if sp.issparse(parts[0]) else np.concatenate(parts)


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Stack blocks into one."""
    weighted = any(block.weights is not None for block in blocks)
    return Block(
        stack_rows([block.rows for block in blocks]),
        weights=np.concatenate([block.counts for block in blocks]) if weighted else None,
        sides={name: stack_rows([b.sides[name] for b in blocks]) for name in blocks[0].sides},
    )


def size_of(rows: Rows) -> int:
    """Return the bytes that dense or sparse rows hold."""
    if sp.issparse(rows):
        return int(rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes)
    return int(rows.nbytes)


def resolution_of(*dtypes: DTypeLike) -> float:
    """Return the relative rounding of values that have been held in each of these types."""
    coarse = any(np.dtype(dtype).kind == "f" and np.dtype(dtype).itemsize < 8 for dtype in dtypes)
    return float(np.finfo(np.float32 if coarse else np.float64).eps)


def rounding_of(sizes: Array, resolution: float) -> Array:
    """Return the deviation that some arithmetic can leave in values of these sizes."""
    return np.asarray(max(4 * resolution, 1e-14) * np.abs(sizes))


def standard_divisors(mean: Array, variance: Array, resolution: float) -> Array:
    """Return each column's standard deviation, or 1 if it is constant but for rounding.

    The rounding of a large constant would show beside columns of unit variance. Such a column is
    divided by its size.
    """
    deviation = np.sqrt(variance)
    if_constant = np.where(deviation > 1e-3, np.abs(mean), 1.0)
    return np.where(deviation > rounding_of(mean, resolution), deviation, if_constant)

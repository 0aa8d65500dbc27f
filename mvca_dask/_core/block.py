"""What the methods and the engine share: blocks of rows, and passes over them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A 2-D NumPy array or a SciPy CSR array. SciPy ships no types to make a union with.
Rows: TypeAlias = Any
Summary = TypeVar("Summary")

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


@dataclass(frozen=True)
class Block:
    """The rows that a task holds."""

    #: (n, d) float32 or float64, in C order or CSR. Never to be changed.
    rows: Rows
    #: The index of the first row in the matrix.
    start: int = 0
    #: (n,) float64 sample weights, or None if every row counts once.
    weights: Array | None = None
    #: Other matrices with the same rows, by name.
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


@dataclass(frozen=True)
class Needs:
    """The memory that a method takes besides its blocks, in bytes."""

    #: Held while one block is summarised: its summary, copies of the model, and scratch.
    task: int = 0
    #: One summary.
    summary: int = 0
    #: For each row of a block at work: its results and temporaries.
    row: int = 0
    #: Held by the driver: the model, a sample, a basis.
    driver: int = 0
    #: What takes this memory, and how to take less, for the message that refuses a job.
    advice: str = ""
    #: Whether rows leave state behind that is costly to lose, so that tasks should not move.
    sticky: bool = False


State: TypeAlias = dict[str, Array]


class Passes(Protocol):
    """A matrix as a method sees it. The engine provides this."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

    @property
    def weighted(self) -> bool:
        """Whether the rows have sample weights."""

    @property
    def checkpointed(self) -> bool:
        """Whether `save` keeps anything."""

    def fold(
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary],
        *,
        phase: str,
        finish: Callable[[Summary], Any] | None = None,
        columns: slice = EVERY,
    ) -> Any:
        """Make one pass: summarise every block, and merge the summaries in row order.

        Both functions must pickle and leave their arguments alone. `finish`, if given, is applied
        to the last summary where it lies, and its result is returned instead. `columns` narrows
        the blocks to a range of columns.
        """

    def over(self, sample: Block) -> AbstractContextManager["Passes"]:
        """Return passes over rows that the driver holds."""

    def report(self, objective: float) -> None:
        """Show the objective beside the progress."""

    def resume(self) -> State | None:
        """Return the state of an interrupted run of this fit, if there is one."""

    def save(self, state: Callable[[], State], *, force: bool = False) -> None:
        """Checkpoint the state, unless that was done a moment ago or no folder was given."""

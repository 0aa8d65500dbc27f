"""The rows of a matrix: a `Source` reads any range of them, and a `Block` holds some in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike, NDArray

from mvca_dask._core.process import Memo

Array: TypeAlias = NDArray[Any]
#: A 2-D NumPy array or a SciPy CSR array. SciPy ships no types to make a union with.
Rows: TypeAlias = Any
#: A model, or whatever else a checkpoint holds.
State: TypeAlias = dict[str, Array]

EVERY = slice(None)
#: The size of a sparse entry's column index.
INDEX_BYTES = 4
#: How much of a sparse source's ``indptr`` is read at a time.
OFFSETS_AT_ONCE = 2**18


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
    #: Where a method may leave state about these rows for its next pass.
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

    @property
    def nbytes(self) -> int:
        weights = 0 if self.weights is None else self.weights.nbytes
        return size_of(self.rows) + weights + sum(map(size_of, self.sides.values()))

    def take(self, index: Array | slice) -> "Block":
        return Block(
            self.rows[index],
            self.start + (index.start or 0) if isinstance(index, slice) else 0,
            None if self.weights is None else self.weights[index],
            {name: side[index] for name, side in self.sides.items()},
        )


@dataclass(frozen=True)
class Cuts:
    """Where a source's rows are cut into *spans*: ranges of rows that are read together."""

    #: The first row of each span, and the number of rows in the longest.
    starts: Sequence[int]
    longest: int

    @classmethod
    def every(cls, step: int, n_rows: int) -> "Cuts":
        return cls(range(0, n_rows, step), min(step, n_rows))

    @classmethod
    def at(cls, starts: Sequence[int], n_rows: int) -> "Cuts":
        return cls(starts, int(np.diff([*starts, n_rows]).max()))


class Source(ABC):
    """A matrix that says where its rows may be cut, and gives any range of them.

    Threads may read it at once. A stored one pickles as a small reference.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    #: Whether `read` returns CSR arrays.
    sparse: bool = False
    #: Whether the rows are an array in the caller's memory, and whether they are a dask array.
    in_memory: bool = False
    computed: bool = False
    #: Whether its rows come over a network.
    remote: bool = False
    #: Reads that start and stop on multiples of (rows, columns) decode no chunk twice.
    grid: tuple[int, int] = (1, 1)
    #: The decoded size of one chunk: what even the smallest read must hold.
    chunk_bytes: int = 0
    #: The memory that loading its file takes, if the file can only be read whole.
    loaded_bytes: int = 0

    @abstractmethod
    def read(self, rows: slice, columns: slice = EVERY) -> Rows:
        """Return any range of rows and columns, holding at most three times the result.

        Raises `InputError` where the data is corrupt or this process cannot see it, even for
        an empty range, which is how workers are checked before a fit.
        """

    def entry_offsets(self, start: int, stop: int) -> Array:
        """Return ``indptr[start : stop + 1]`` of a sparse source."""
        raise NotImplementedError

    @cached_property
    def entries_per_row(self) -> float:
        n_rows, n_columns = self.shape
        if not self.sparse:
            return n_columns
        return int(self.entry_offsets(n_rows, n_rows)[0]) / max(n_rows, 1)

    def cuts(self, n_rows: int) -> Cuts:
        """Cut into spans no larger than `n_rows` average rows, unless one chunk is larger."""
        if not self.sparse:
            return Cuts.every(max(n_rows // self.grid[0], 1) * self.grid[0], self.shape[0])
        most_entries = int(n_rows * (self.entries_per_row + 0.25))
        starts, start = [], 0
        loaded, offsets = 0, np.zeros(1, np.int64)
        while start < self.shape[0]:
            starts.append(start)
            stop = min(start + n_rows, self.shape[0])
            if stop >= loaded + len(offsets):
                end = min(max(stop, start + OFFSETS_AT_ONCE), self.shape[0])
                loaded, offsets = start, self.entry_offsets(start, end).astype(np.int64)
            fitting = offsets.searchsorted(offsets[start - loaded] + most_entries, "right") - 1
            start = max(start + 1, min(stop, loaded + int(fitting)))
        return Cuts.at(starts, self.shape[0])

    # A task can open a file, but rows in the caller's memory or in a dask array must be passed to
    # it as arguments. So all tasks get the `detached` source, which holds no rows, each gets the
    # `inputs` for its own rows, and `attached` joins the two inside the task.

    def graph(self) -> dict[Any, Any]:
        """Return the tasks that `inputs` refers to."""
        return {}

    def inputs(self, start: int, stop: int) -> tuple[Any, ...]:
        """Return what a task must be given to read these rows: arrays, or references to tasks."""
        return ()

    def detached(self) -> "Source":
        return self

    def attached(self, start: int, stop: int, inputs: Sequence[Rows]) -> "Source":
        """Return the source as one task reads it, in order. That may keep what it has decoded."""
        return self


def canonical(rows: Rows, dtype: DTypeLike | None = None, *, ordered: bool = True) -> Rows:
    """Return rows as the kernels take them: in C order, or CSR with 32-bit indices if they fit.

    With `ordered`, a sparse row's entries are sorted and unique. The argument is never changed.
    """
    dtype = rows.dtype if dtype is None else dtype
    if not sp.issparse(rows):
        return np.ascontiguousarray(rows, dtype=dtype)
    if ordered and not rows.has_canonical_format:
        rows = rows.astype(dtype, copy=True)
        rows.sum_duplicates()
    index = sp.get_index_dtype(maxval=max(rows.nnz, *rows.shape))
    narrow = rows.indices.dtype == rows.indptr.dtype == index
    if narrow and rows.dtype == dtype and isinstance(rows, sp.csr_array):
        return rows
    indices, indptr = sp.safely_cast_index_arrays(rows, index)
    return sp.csr_array((rows.data.astype(dtype, copy=False), indices, indptr), shape=rows.shape)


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


def cut_block(block: Block, n_rows: int) -> Iterator[Block]:
    """Yield views of a block, of at most `n_rows` average rows, each with a memo of its own."""
    rows, start = block.rows, 0
    while start < len(block):
        stop = min(start + n_rows, len(block))
        if sp.issparse(rows):
            last_entry = int(rows.indptr[start]) + int(n_rows * (rows.nnz / len(block) + 0.25))
            fitting = int(rows.indptr.searchsorted(min(last_entry, rows.nnz), "right")) - 1
            stop = max(start + 1, min(stop, fitting))
        place = slice(start, stop)
        yield Block(
            canonical(view_rows(rows, place)),
            block.start + start,
            None if block.weights is None else np.asarray(block.weights[place], np.float64),
            {name: canonical(view_rows(side, place)) for name, side in block.sides.items()},
            block.memo and block.memo.scoped(str(start)),
        )
        start = stop


def stack_rows(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return sp.vstack(parts, format="csr") if sp.issparse(parts[0]) else np.concatenate(parts)


def stack_blocks(blocks: Sequence[Block]) -> Block:
    weighted = any(block.weights is not None for block in blocks)
    return Block(
        stack_rows([block.rows for block in blocks]),
        weights=np.concatenate([block.counts for block in blocks]) if weighted else None,
        sides={name: stack_rows([b.sides[name] for b in blocks]) for name in blocks[0].sides},
    )


def size_of(rows: Rows) -> int:
    if sp.issparse(rows):
        return int(rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes)
    return int(rows.nbytes)


def resolution_of(*dtypes: DTypeLike) -> float:
    """Return the machine epsilon of values that have been stored in each of these types."""
    coarse = any(np.dtype(dtype).kind == "f" and np.dtype(dtype).itemsize < 8 for dtype in dtypes)
    return float(np.finfo(np.float32 if coarse else np.float64).eps)


def rounding_of(sizes: Array, resolution: float) -> Array:
    """Return the standard deviation that rounding alone can give values of these magnitudes."""
    return np.asarray(max(4 * resolution, 1e-14) * np.abs(sizes))


def standard_divisors(mean: Array, variance: Array, resolution: float) -> Array:
    """Return each column's standard deviation, or 1 if it is constant but for rounding.

    If a constant is so large that its rounding errors exceed 1e-3, they would matter beside
    columns of unit variance. That column's divisor is the constant's magnitude.
    """
    deviation = np.sqrt(variance)
    if_constant = np.where(deviation > 1e-3, np.abs(mean), 1.0)
    return np.where(deviation > rounding_of(mean, resolution), deviation, if_constant)

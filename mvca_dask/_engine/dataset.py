"""What a pass runs over: a matrix, and whatever goes with its rows.

The check of a block's values, made as it is read.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import INDEX_BYTES, Array, Block, Rows, Source
from mvca_dask._core.errors import InputError

LARGEST = 1e150
# Outside this range, products of float32 values overflow or lose their digits.
SAFE_FLOAT32_SQUARES = (1e-20, 1e30)


@dataclass(frozen=True)
class Rule:
    """The values that a matrix may hold besides finite, non-negative ones."""

    negative: bool = True
    missing: bool = False
    negative_advice: str = ""
    missing_advice: str = ""

    def __add__(self, other: "Rule") -> "Rule":
        """Return the rule that allows only what both do."""
        signs, gaps = (other if self.negative else self), (other if self.missing else self)
        return Rule(signs.negative, gaps.missing, signs.negative_advice, gaps.missing_advice)


def checked(
    rows: Rows, name: str, rule: Rule, locate: Callable[[int, int], tuple[int, int]]
) -> Rows:
    """Return the rows, widened if float32 cannot square them, or name the first bad value.

    `locate` turns a place in the rows into a place in their source.
    """
    values = rows.data if sp.issparse(rows) else rows.reshape(-1)
    if not values.size:
        return rows

    def refuse(bad: Array, advice: str) -> None:
        if not bad.any():
            return
        position = int(bad.argmax())
        row, column = locate(*_place(rows, position))
        value = values[position]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        if np.isfinite(value) and value < 0 and not rule.negative:
            lead = f"Negative values in data are not allowed here: {name} has {what}"
        else:
            lead = f"{name} contains {what}"
        raise InputError(f"{lead} at row {row}, column {column} (counted from 0). {advice}".strip())

    with np.errstate(all="ignore"):
        # One touch finds NaN, infinity and extreme magnitudes alike.
        squares = float(np.dot(values, values))
        if not squares < LARGEST:
            if not rule.missing:
                refuse(np.isnan(values), rule.missing_advice)
            refuse(np.isinf(values), "")
            largest = float(max(np.fmax.reduce(values), -np.fmin.reduce(values)))
            if largest > LARGEST:
                refuse(np.abs(values) > LARGEST, "That is too large to square; scale the data.")
            squares = min(largest, LARGEST) ** 2 * values.size
        if not rule.negative and not values.min() >= 0:
            refuse(values < 0, rule.negative_advice)
    smallest, greatest = SAFE_FLOAT32_SQUARES
    if squares > greatest or (squares < smallest * values.size and values.any()):
        return rows.astype(np.float64, copy=False)
    return rows


def _place(rows: Rows, position: int) -> tuple[int, int]:
    if sp.issparse(rows):
        return int(rows.indptr.searchsorted(position, "right")) - 1, int(rows.indices[position])
    return divmod(position, int(rows.shape[1]))


MAIN = "X"
WEIGHTS = "sample_weight"
LEAVE_OUT = (
    "open_matrix leaves such places out with `mask` or `dropna` (--dropna rows or columns). PCA "
    "and NMF can fit around scattered gaps, with missing='ignore'."
)


@dataclass(frozen=True)
class Dataset:
    """A matrix, with weights and other matrices that index the rows of its source."""

    source: Source
    #: (source rows,) bool: the rows that are kept. None keeps all.
    keep: Array | None = None
    #: The source's columns that are kept, in order. None keeps all.
    columns: Array | None = None
    #: Scales float rows once rows and columns are chosen. It never changes its argument.
    prepare: Callable[[Rows], Rows] | None = None
    #: The path and variable that the source was opened by, which identify it when opened again.
    address: str | None = None
    #: How many columns `prepare` leaves if it drops some, and whether it makes sparse rows dense.
    n_prepared: int | None = None
    fills: bool = False
    weights: "Dataset | None" = None
    aligned: Mapping[str, "Dataset"] = field(default_factory=dict)
    #: What values each part may hold, by name. By default, any finite number.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    #: A method's own view of each checked block, such as rows of unit length.
    adapt: Callable[[Block], Block] | None = None
    #: Whether the entries of a sparse row must be in order.
    ordered: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_columns = self.source.shape
        return (
            n_rows if self.keep is None else int(np.count_nonzero(self.keep)),
            self.n_prepared or (n_columns if self.columns is None else len(self.columns)),
        )

    @property
    def sparse(self) -> bool:
        return self.source.sparse and not self.fills

    @property
    def entries_per_row(self) -> float:
        """An estimate of the values that a method is given for a row."""
        share = self.shape[1] / max(self.source.shape[1], 1)
        return self.source.entries_per_row * share if self.sparse else self.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of blocks: float32 for floats that narrow, otherwise float64."""
        stored = self.source.dtype
        return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)

    @property
    def in_memory(self) -> bool:
        return self.source.in_memory

    def starts(self, n_rows: int) -> Sequence[int]:
        """Cut the kept rows into ranges no larger than twice so many average ones."""
        source = self.source
        if not source.sparse and (self.keep is not None or source.grid[0] > 2 * n_rows):
            return range(0, self.shape[0], n_rows)
        starts = source.cuts(n_rows).starts
        if self.keep is None:
            return starts
        kept = np.flatnonzero(self.keep)
        return sorted(set(kept.searchsorted(starts).tolist()) - {len(kept)})

    @property
    def own_row_bytes(self) -> float:
        """The mean size of a decoded row, as stored or as computed, whichever is more."""
        source = self.source
        index = INDEX_BYTES * source.sparse
        value = max(self.dtype.itemsize, source.dtype.itemsize)
        stored = source.entries_per_row * (value + index) + index
        return max(stored, self.fills * value * self.shape[1])

    @property
    def parts(self) -> dict[str, "Dataset"]:
        weights = {} if self.weights is None else {WEIGHTS: self.weights}
        return {MAIN: self, **weights, **self.aligned}

    @property
    def row_bytes(self) -> float:
        return sum(part.own_row_bytes for part in self.parts.values())

    def rule(self, name: str) -> Rule:
        usual = Rule(negative=name != WEIGHTS, missing_advice=LEAVE_OUT if name == MAIN else "")
        return self.rules.get(name, usual)

    def detached(self) -> "Dataset":
        """Return this with nothing of any row in it, for all the tasks to share."""
        return replace(
            self,
            source=self.source.detached(),
            keep=None,
            weights=self.weights and self.weights.detached(),
            aligned={name: part.detached() for name, part in self.aligned.items()},
        )

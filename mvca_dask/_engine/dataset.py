"""What a pass runs over: a matrix, what goes with its rows, and which values they may hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import INDEX_BYTES, Array, Block, Rows, Source
from mvca_dask._core.errors import InputError
from mvca_dask._sources.masks import Mask, n_kept

#: The names of a dataset's matrix and of its sample weights, in `Dataset.parts` and in messages.
MAIN, WEIGHTS = "X", "sample_weight"
LEAVE_OUT = (
    "open_matrix leaves such places out with `mask` or `dropna` (--dropna rows or columns, or "
    "empty for both where they are wholly missing). PCA and NMF can fit around scattered gaps, "
    "with missing='ignore'."
)
#: Sums of squares of larger values could overflow float64.
LARGEST = 1e150
#: If squares are outside this range, products of float32 values overflow or lose their digits.
SAFE_FLOAT32_SQUARES = (1e-20, 1e30)


@dataclass(frozen=True)
class Rule:
    """Whether a matrix may hold negative values and NaN, and what to advise if it may not."""

    negative: bool = True
    missing: bool = False
    negative_advice: str = ""
    missing_advice: str = ""

    def __add__(self, other: "Rule") -> "Rule":
        """Return the rule that allows only what both do."""
        signs, gaps = (other if self.negative else self), (other if self.missing else self)
        return Rule(signs.negative, gaps.missing, signs.negative_advice, gaps.missing_advice)


@dataclass(frozen=True)
class Dataset:
    """The chosen rows and columns of a source, with weights and other matrices for those rows."""

    source: Source
    #: (source rows,) bool: the rows that are kept. None keeps all.
    keep: Mask | None = None
    #: The source's columns that are kept, in order. None keeps all.
    columns: Array | None = None
    #: Scales float rows once rows and columns are chosen. It never changes its argument.
    prepare: Callable[[Rows], Rows] | None = None
    #: The path and variable that the source was opened by, which identify it when opened again.
    address: str | None = None
    #: How many columns `prepare` leaves if it drops some, and whether it makes sparse rows dense.
    n_prepared: int | None = None
    fills: bool = False
    #: How many columns the rows have when they are made dense, if some are dropped after that.
    n_filled: int = 0
    #: The sample weights, as one column, and the matrices that become a block's `sides`. Each has
    #: a row for every row of `source`, kept or not.
    weights: "Dataset | None" = None
    aligned: Mapping[str, "Dataset"] = field(default_factory=dict)
    #: What values each part may hold, by name. By default, any finite number.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    #: (d,) what the columns of each checked block are multiplied by: the roots of their weights.
    column_scales: Array | None = None
    #: A method's own change to each checked block, such as scaling its rows to unit length.
    adapt: Callable[[Block], Block] | None = None
    #: Whether the entries of a sparse row must be sorted by column.
    ordered: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_columns = self.source.shape
        return (
            n_rows if self.keep is None else n_kept(self.keep),
            self.n_prepared or (n_columns if self.columns is None else len(self.columns)),
        )

    @property
    def sparse(self) -> bool:
        return self.source.sparse and not self.fills

    @property
    def entries_per_row(self) -> float:
        """The mean number of stored values in a row of a block. If sparse, it is an estimate."""
        share = self.shape[1] / max(self.source.shape[1], 1)
        return self.source.entries_per_row * share if self.sparse else self.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of blocks: float32 for floats of at most 32 bits, otherwise float64."""
        stored, scales = self.source.dtype, self.column_scales
        is_narrow = stored.kind == "f" and stored.itemsize <= 4
        if is_narrow and scales is not None:  # Extreme scales would leave float32's range.
            is_narrow = scales[scales > 0].min() > 1e-12 and 1e-4 < scales.max() < 1e4
        return np.dtype(np.float32 if is_narrow else np.float64)

    @property
    def in_memory(self) -> bool:
        return self.source.in_memory

    @property
    def reads_columns_alone(self) -> bool:
        """Whether a pass over some of the columns can leave the others unread."""
        # Scaling a row needs all of it, and sparse rows are stored whole.
        changes = self.columns, self.prepare, self.column_scales, self.adapt
        return all(one is None for one in changes) and not (self.source.sparse or self.in_memory)

    @property
    def own_row_bytes(self) -> float:
        """The mean bytes of a row of this matrix alone, before or after `prepare`: the larger."""
        source = self.source
        index = INDEX_BYTES if source.sparse else 0
        value = max(self.dtype.itemsize, source.dtype.itemsize)
        stored = source.entries_per_row * (value + index) + index
        return max(stored, value * max(self.shape[1], self.n_filled)) if self.fills else stored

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
        """Return this without its rows and its mask, which each task is given separately."""
        return replace(
            self,
            source=self.source.detached(),
            keep=None,
            weights=self.weights and self.weights.detached(),
            aligned={name: part.detached() for name, part in self.aligned.items()},
        )


def checked(
    rows: Rows, name: str, rule: Rule, locate: Callable[[int, int], tuple[int, int]]
) -> Rows:
    """Return the rows, as float64 if float32 cannot square them, or raise at the first bad value.

    `locate` turns a row and column of `rows` into those of their source.
    """
    values = rows.data if sp.issparse(rows) else rows.reshape(-1)
    if not values.size:
        return rows

    def refuse(bad: Array, advice: str) -> None:
        if not bad.any():
            return
        position = int(bad.argmax())
        if sp.issparse(rows):
            row = int(rows.indptr.searchsorted(position, "right")) - 1
            row, column = locate(row, int(rows.indices[position]))
        else:
            row, column = locate(*divmod(position, rows.shape[1]))
        value = values[position]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        if np.isfinite(value) and value < 0 and not rule.negative:
            lead = f"Negative values in data are not allowed here: {name} has {what}"
        else:
            lead = f"{name} contains {what}"
        raise InputError(f"{lead} at row {row}, column {column} (counted from 0). {advice}".strip())

    with np.errstate(all="ignore"):
        # The sum of squares is one quick test for NaN, infinity and extreme magnitudes.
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

"""The check of a block's values, made as it is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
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

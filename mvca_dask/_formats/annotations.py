"""Annotations as formats hold them. Each is read only when its values are asked for."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources import variable as variables
from mvca_dask._sources.variable import Box, Variable, is_text, read_all, read_box


class Categorical(Variable):
    """Categories that are stored as their numbers, with −1 for a missing one."""

    def __init__(self, codes: Variable, categories: Variable) -> None:
        self._codes, self._categories = codes, categories
        self.shape, self.dtype = codes.shape, np.dtype(object)

    def read(self, box: Box) -> Array:
        codes, categories = self._codes.read(box), read_all(self._categories).astype(object)
        if codes.dtype.kind not in "iu" or ((codes < -1) | (codes >= categories.size)).any():
            raise InputError("A categorical column has codes of no category. Save the file again.")
        return np.append(categories, [None])[codes]


class Nullable(Variable):
    """Values with flags for the missing ones. Without flags, an empty text is missing."""

    def __init__(self, values: Variable, mask: Variable | None = None) -> None:
        self._values, self._mask = values, mask
        self.shape, self.dtype = values.shape, np.dtype(object)

    def read(self, box: Box) -> Array:
        values = self._values.read(box).astype(object)
        values[values == "" if self._mask is None else self._mask.read(box).astype(bool)] = None
        return values


class TableColumn(Variable):
    """A column that `load` gives whole, as a pandas series. It is kept once it has been read."""

    def __init__(self, load: Callable[[], Any], length: int, dtype: Any = None) -> None:
        self._load, self._series, self.shape = load, None, (length,)
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        self.dtype = np.dtype(dtype if is_plain else object)

    def read(self, box: Box) -> Array:
        self._series = self._load() if self._series is None else self._series
        return np.asarray(self._series.iloc[box[0]].astype(self.dtype))


class _Typed(Variable):
    """Objects as numbers with NaN for what is missing, or as text with None."""

    def __init__(self, objects: Array | Variable, dtype: Any) -> None:
        self._objects, self.shape, self.dtype = objects, objects.shape, np.dtype(dtype)

    def read(self, box: Box) -> Array:
        import pandas as pd

        values = read_box(self._objects, box).astype(object)
        missing = pd.isna(values)
        if is_text(self) and pd.api.types.infer_dtype(values) != "string":
            # The label 1.0 of a file with gaps is the label "1" of a file with text.
            whole = np.array([isinstance(v, float) and v.is_integer() for v in values], bool)
            values[whole] = list(map(int, values[whole]))
            values = variables.as_labels(values)
        values[missing] = None if is_text(self) else np.nan
        return values.astype(self.dtype, copy=False)


def typed(values: Array | Variable) -> Array | Variable:
    """Return an annotation as numbers if all its known values are numbers, and otherwise as text.

    The type must be found by reading: a table does not declare it, and stacked files may disagree.
    """
    import pandas as pd

    if values.dtype.kind in "biuf":
        return values
    kinds, has_gaps, largest = set(), False, 0
    for piece in pieces(values):
        known = piece[pd.notna(piece)]
        found = set(map(type, known))
        if not all(issubclass(kind, Real | Decimal | np.bool_) for kind in found):
            return _Typed(values, object)
        kinds |= {np.float64 if kind is Decimal else kind for kind in found}
        has_gaps |= len(known) < len(piece)
        largest = max([largest, *(abs(int(v)) for v in known if isinstance(v, Integral))])
    dtype = np.result_type(*kinds, np.float64 if has_gaps else bool)
    # Identifiers that the type would round stay exact as text.
    is_exact = largest < (2**53 if dtype.kind == "f" else 2**63)
    return _Typed(values, dtype if kinds and is_exact else object)


def pieces(values: Array | Variable) -> Iterator[Array]:
    boxes = variables.chunk_boxes(values.shape, variables.label_chunks(values))
    return (read_box(values, box) for box in boxes)


def stored_annotation(array: Variable) -> Variable:
    """Return an annotation that this package wrote to zarr, where missing text is empty."""
    return Nullable(array) if is_text(array) else array


def withheld(about: variables.Annotations) -> dict[str, Any]:
    """Return the labels that make a table's dropped columns annotations of its rows."""
    return {"annotations": [about], "withheld": frozenset(about)}


def of_frame(frame: Any, positions: Any = None) -> dict[str, Variable]:
    """Return some or all of the columns of a pandas data frame."""
    positions = range(frame.shape[1]) if positions is None else positions
    columns = {str(frame.columns[position]): frame.iloc[:, position] for position in positions}
    return {name: TableColumn(c.copy, len(c), c.dtype) for name, c in columns.items()}

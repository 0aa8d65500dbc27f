"""Annotations as formats hold them. Each is read only when its values are asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.variable import Box, Variable, is_text, read_all


class Categorical(Variable):
    """Categories that are stored as their numbers, with −1 for a missing one."""

    def __init__(self, codes: Variable, categories: Variable) -> None:
        self._codes, self._categories = codes, categories
        self.shape, self.dtype = codes.shape, np.dtype(object)

    def read(self, box: Box) -> Array:
        return np.append(read_all(self._categories).astype(object), [None])[self._codes.read(box)]


class Nullable(Variable):
    """Values with flags for the missing ones. Without flags, an empty text is missing."""

    def __init__(self, values: Variable, mask: Variable | None = None) -> None:
        self._values, self._mask = values, mask
        self.shape, self.dtype = values.shape, np.dtype(object if is_text(values) else float)

    def read(self, box: Box) -> Array:
        values = self._values.read(box).astype(self.dtype)
        missing = values == "" if self._mask is None else self._mask.read(box).astype(bool)
        values[missing] = None if is_text(values) else np.nan
        return values


class TableColumn(Variable):
    """A column that `load` gives whole, as a pandas series. It is kept once it has been read."""

    def __init__(self, load: Callable[[], Any], length: int, dtype: Any) -> None:
        self._load, self._series, self.shape = load, None, (length,)
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            self.dtype = dtype
        else:  # The numbers of pandas's own types may be missing, and so need NaN.
            self.dtype = np.dtype(float if dtype.kind in "iuf" else object)

    def read(self, box: Box) -> Array:
        self._series = self._load() if self._series is None else self._series
        some = self._series.iloc[box[0]]
        if not some.hasnans:
            return np.asarray(some.to_numpy(self.dtype))
        values: Array = some.astype(object).to_numpy(copy=True)
        values[some.isna()] = None if is_text(self) else np.nan
        return values.astype(self.dtype)


def stored_annotation(array: Variable) -> Variable:
    """Return an annotation that this package wrote to zarr, where missing text is empty."""
    return Nullable(array) if is_text(array) else array


def of_frame(frame: Any, positions: Any = None) -> dict[str, Variable]:
    """Return some or all of the columns of a pandas data frame."""
    positions = range(frame.shape[1]) if positions is None else positions
    columns = {str(frame.columns[position]): frame.iloc[:, position] for position in positions}
    return {name: TableColumn(c.copy, len(c), c.dtype) for name, c in columns.items()}

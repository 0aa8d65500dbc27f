"""pandas and dask data frames."""

from typing import Any

import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.table_columns import HEAD_ROWS, assign_roles
from mvca_dask._sources.variable import (
    Coordinate,
    Counting,
    Variable,
    as_labels,
    encoded_coordinate,
    unnamed_dims,
)

ROWS, COLUMNS = unnamed_dims(2)
#: What pandas infers of a column of Python objects that are all numbers, or missing.
_NUMBERS = (
    "integer",
    "floating",
    "mixed-integer-float",
    "integer-na",
    "decimal",
    "boolean",
    "empty",
)


def read_frame(frame: Any, options: ReadOptions) -> Variable:
    options.refuse_table_options("a data frame", has_columns=True)
    frame = frame.to_frame() if frame.ndim == 1 else frame
    lazy = not isinstance(frame, pd.DataFrame)
    frame = frame if lazy else _without_objects(frame)
    first_rows = frame.partitions[0].map_partitions(_top).compute() if lazy else _top(frame)
    # A dask frame's `meta` cannot say what kind of objects a column holds.
    seen = _without_objects(first_rows) if lazy and len(first_rows) else frame
    roles = assign_roles(
        [str(column) for column in frame.columns],
        [_is_number(dtype) for dtype in seen.dtypes],
        lambda position: first_rows.iloc[:, position].tolist(),
        options,
        "The data frame",
    )
    numbers = frame.iloc[:, list(roles.numbers)] if roles.dropped else frame
    index = frame.index if roles.names is None else frame.iloc[:, roles.names]

    if lazy:
        data = _lazy_values(numbers)
        # Numbers in a dask index are most often each partition's own count from 0.
        positional = roles.names is None and index.name is None and index.dtype.kind in "iu"
        index = None if positional else index.compute()
    elif all(isinstance(kind, pd.SparseDtype) and kind.fill_value == 0 for kind in numbers.dtypes):
        data = numbers.sparse.to_coo()
    else:
        data = _to_numpy(numbers, _common_dtype(numbers.dtypes))

    if roles.names is not None and index.dtype.kind in "iu":
        index = index.astype(str)  # As in a file, so that they are the matrix's `row_names`.
    axes = {ROWS: index, COLUMNS: numbers.columns}
    coordinates = {dim: _coordinate(dim, pd.Index(i)) for dim, i in axes.items() if i is not None}
    return Variable(data, (ROWS, COLUMNS), coordinates, dropped=roles.dropped)


def _coordinate(dim: str, index: Any) -> Coordinate:
    if index.equals(pd.RangeIndex(len(index))):
        return Coordinate((dim,), Counting(len(index)))
    if not isinstance(index, pd.DatetimeIndex) or index.hasnans:
        return Coordinate((dim,), as_labels(index.to_numpy()))
    import xarray as xr

    times = index if index.tz is None else index.tz_convert(None)
    return encoded_coordinate(xr.Variable(dim, times.to_numpy()))


def _without_objects(frame: Any) -> Any:
    """Return the frame with floats for columns of Python's numbers, such as decimals and None."""
    positions = np.flatnonzero(frame.dtypes == np.dtype(object))
    frame = frame.infer_objects() if len(positions) else frame
    for position in positions:
        column = frame.iloc[:, position]
        if column.dtype == object and pd.api.types.infer_dtype(column.dropna()) in _NUMBERS:
            frame.isetitem(position, column.to_numpy(np.float64, na_value=np.nan))
    return frame


def _is_number(dtype: Any) -> bool:
    return dtype.kind in "biuf" or (dtype.kind == "O" and pd.api.types.is_numeric_dtype(dtype))


def _lazy_values(frame: Any) -> Any:
    """Return a dask frame's array. Each partition is asked its type, as `meta` may be wrong."""
    meta = {"length": "i8", "dtype": object, "columns": object}
    parts = frame.map_partitions(_describe, meta=meta, enforce_metadata=False).compute()
    if (odd := np.flatnonzero([names != list(frame.columns) for names in parts["columns"]])).size:
        raise InputError(
            f"Partition {odd[0]} of the data frame has other columns than its `meta`, or has them "
            "in another order. Choose them by name first, as in frame[list(frame.columns)]."
        )
    filled = parts["dtype"][parts["length"] > 0]
    if filled.isna().any():
        raise InputError(
            "A column of the data frame starts with numbers and goes on with something else. "
            "Convert it, or leave it out with `drop_columns`."
        )
    dtype = np.result_type(_common_dtype(frame.dtypes), *set(filled))
    blocks = frame.map_partitions(_to_numpy, dtype, meta=np.empty((0, 0), dtype))
    chunks = (tuple(parts["length"].tolist()), (len(frame.columns),))
    return blocks.map_blocks(np.asarray, chunks=chunks, dtype=dtype)


def _top(part: Any) -> Any:
    return part.iloc[:HEAD_ROWS]


def _describe(part: Any) -> Any:
    dtypes = _without_objects(part).dtypes
    dtype = _common_dtype(dtypes) if all(map(_is_number, dtypes)) else None
    return pd.DataFrame([{"length": len(part), "dtype": dtype, "columns": [*part.columns]}])


def _common_dtype(dtypes: Any) -> np.dtype[Any]:
    """Return one type for all the columns. pandas's own types can be missing, so need NaN."""
    kinds = {kind if _is_plain(kind) else np.dtype(np.float64) for kind in set(dtypes)}
    return np.result_type(*kinds)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _to_numpy(frame: Any, dtype: np.dtype[Any]) -> Array:
    plain = all(map(_is_plain, frame.dtypes))
    return np.asarray(frame.to_numpy(dtype) if plain else frame.to_numpy(dtype, na_value=np.nan))

"""pandas and dask data frames."""

from typing import Any

import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.tables.columns import assign_roles
from mvca_dask._sources.coordinates import Coordinate, as_labels
from mvca_dask._sources.variable import Variable, unnamed_dims

ROWS, COLUMNS = unnamed_dims(2)


def read_frame(frame: Any, options: ReadOptions) -> Variable:
    options.refuse_table_options("a data frame", has_columns=True)
    frame = frame.to_frame() if frame.ndim == 1 else frame
    lazy = not isinstance(frame, pd.DataFrame)
    frame = frame if lazy or not any(frame.dtypes == np.dtype(object)) else frame.infer_objects()
    labels = [str(column) for column in frame.columns]
    numeric = [dtype.kind in "biuf" for dtype in frame.dtypes]
    roles = assign_roles(labels, numeric, options, "The data frame")
    numbers = frame.iloc[:, list(roles.numbers)] if roles.dropped else frame
    index = frame.index if roles.names is None else frame.iloc[:, roles.names]

    dtype = _common_dtype(numbers.dtypes)
    if lazy:
        blocks = numbers.map_partitions(_to_numpy, dtype, meta=np.empty((0, 0), dtype))
        lengths = tuple(map(int, numbers.map_partitions(len).compute()))
        data = blocks.map_blocks(np.asarray, chunks=(lengths, (len(roles.numbers),)), dtype=dtype)
        # Numbers in a dask index are most often each partition's own count from 0.
        positional = roles.names is None and index.name is None and index.dtype.kind in "iu"
        index = pd.RangeIndex(0) if positional else index.compute()
    elif all(isinstance(kind, pd.SparseDtype) and kind.fill_value == 0 for kind in numbers.dtypes):
        data = numbers.sparse.to_coo()
    else:
        data = _to_numpy(numbers, dtype)

    axes = {ROWS: pd.Index(index), COLUMNS: numbers.columns}
    coordinates = {
        dim: index_coordinate(dim, index)
        for dim, index in axes.items()
        if not index.equals(pd.RangeIndex(len(index)))
    }
    return Variable(data, (ROWS, COLUMNS), coordinates, dropped=roles.dropped)


def index_coordinate(dim: str, index: Any) -> Coordinate:
    """Return a pandas index as a coordinate, with times as CF's numbers."""
    if not isinstance(index, pd.DatetimeIndex) or index.hasnans:
        return Coordinate((dim,), as_labels(index.to_numpy()))
    import xarray as xr

    from mvca_dask._formats.objects.xarray import encoded_coordinate

    times = index if index.tz is None else index.tz_convert(None)
    return encoded_coordinate(xr.Variable(dim, times.to_numpy()))


def _common_dtype(dtypes: Any) -> np.dtype[Any]:
    """Return one type for all the columns. pandas's own types can be missing, so need NaN."""
    kinds = {kind if isinstance(kind, np.dtype) else np.dtype(np.float64) for kind in dtypes}
    return np.result_type(*kinds)


def _to_numpy(frame: Any, dtype: np.dtype[Any]) -> Array:
    plain = all(isinstance(kind, np.dtype) for kind in frame.dtypes)
    return np.asarray(frame.to_numpy(dtype) if plain else frame.to_numpy(dtype, na_value=np.nan))

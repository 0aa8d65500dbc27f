"""Parquet files, and folders of them, read by row groups."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import check_visible
from mvca_dask._formats.tables.columns import assign_roles
from mvca_dask._sources.coordinates import Coordinate, as_labels
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored, box_shape
from mvca_dask._sources.variable import Catalog, Variable, unnamed_dims

#: A file, the index of one of its row groups, and that group's length.
Group = tuple[str, int, int]
_DECODED_BYTES = 2**21


class ParquetArray(Stored):
    """Some columns as a matrix, or one column as a vector. A chunk is one column of one group."""

    def __init__(self, groups: Sequence[Group], columns: str | Sequence[str], dtype: Any) -> None:
        self.groups = groups
        self.edges = np.cumsum([0, *(length for _, _, length in groups)])
        vector = isinstance(columns, str)
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        longest = max((length for _, _, length in groups), default=1)
        self.shape = (int(self.edges[-1]),) if vector else (int(self.edges[-1]), len(columns))
        self.chunks = (longest,) if vector else (longest, 1)
        self.dtype = np.dtype(dtype)

    def read(self, box: Box) -> Array:
        start, stop = box[0].start, box[0].stop
        columns = self.columns[box[1]] if len(box) == 2 else self.columns
        values = np.empty((stop - start, len(columns)), self.dtype)
        for path, _, _ in self.groups[:1]:
            check_visible(path)
        for index in np.flatnonzero((self.edges[1:] > start) & (self.edges[:-1] < stop)).tolist():
            top = int(self.edges[index])
            first, last = max(start, top), min(stop, int(self.edges[index + 1]))
            self._copy(
                self.groups[index], columns, first - top, values[first - start : last - start]
            )
        return values.reshape(box_shape(box))

    def _copy(self, group: Group, columns: Sequence[str], skip: int, target: Array) -> None:
        path, index, length = group
        check_visible(path)
        step = max(1, _DECODED_BYTES // (8 * length))
        try:
            with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
                for left in range(0, len(columns), step):
                    names = columns[left : left + step]
                    table = file.read_row_group(index, names, use_threads=False)
                    for place, name in enumerate(names, left):
                        target[:, place] = self._values(table[name].slice(skip, len(target)))
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) is not None:  # The disk's failure, which may pass.
                raise
            raise InputError(f"Row group {index} of {path} is corrupt: {error}") from None

    def _values(self, column: Any) -> Array:
        if self.dtype.kind == "O":
            return as_labels(np.array(column.to_pylist(), object))
        return np.asarray(column.cast(pa.from_numpy_dtype(self.dtype), safe=False).to_numpy())


def read(location: Location, options: ReadOptions) -> Catalog:
    options.refuse_table_options(str(location), has_columns=True)
    dataset = pyarrow.dataset.dataset(location.url, format="parquet", partitioning="hive")
    if not dataset.files:
        raise InputError(f"{location} holds no Parquet file.")
    groups: list[Group] = []
    schema = None
    for path in sorted(dataset.files, key=_in_natural_order):
        with pyarrow.parquet.ParquetFile(path) as file:
            schema = file.schema_arrow if schema is None else schema
            if set(file.schema_arrow.names) != set(schema.names):
                raise InputError(f"{path} has other columns than the files before it.")
            lengths = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        groups += [(path, index, length) for index, length in enumerate(lengths) if length]
    assert schema is not None

    # pandas saves its index as columns. A folder's keys are not in its files, so count as text.
    saved = (schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in saved if isinstance(name, str)]
    labels = [name for name in dataset.schema.names if name not in index]
    numeric = [name in schema.names and _is_number(schema.field(name).type) for name in labels]
    roles = assign_roles(labels, numeric, options, str(location))
    columns = [labels[position] for position in roles.numbers]
    single = all(schema.field(name).type in (pa.float32(), pa.float16()) for name in columns)

    row_dim, column_dim = dims = unnamed_dims(2)
    coordinates = {column_dim: Coordinate((column_dim,), np.array(columns, object))}
    naming = index if roles.names is None else [labels[roles.names], *index]
    for name in naming:
        if name not in schema.names:
            raise InputError(f"{name!r} names the folders of {location}, and cannot name rows.")
        kind = schema.field(name).type
        dtype = np.int64 if pa.types.is_signed_integer(kind) and name in index else object
        coordinates[row_dim if name == naming[0] else name] = Coordinate(
            (row_dim,), ParquetArray(groups, name, dtype)
        )
    values = ParquetArray(groups, columns, np.float32 if single else np.float64)
    return {"": Variable(values, dims, coordinates, dropped=roles.dropped)}


def _is_number(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _in_natural_order(path: str) -> list[Any]:
    """Put part.2 before part.10, as the programs that number their parts mean."""
    pieces = re.split(r"(\d+)", Path(path).as_posix())
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]

"""Parquet files, and folders of them, read by row groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.dataset
import pyarrow.parquet

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.listing import in_natural_order
from mvca_dask._formats.table_columns import (
    HEAD_ROWS,
    assign_roles,
    dropped_positions,
    is_key,
    position_of,
)
from mvca_dask._sources.location import FileStamp, Location, stamp_of
from mvca_dask._sources.variable import (
    IDENTIFIERS,
    Box,
    Catalog,
    Coordinate,
    Unreadable,
    Variable,
    as_labels,
    box_shape,
    unnamed_dims,
)

#: A file, the index of one of its row groups, and that group's length.
Group = tuple[FileStamp, int, int]
# Columns are decoded this many bytes at a time.
_DECODED_BYTES = 2**21
# The types of a pandas index that cannot have a missing value.
_NUMPY_INTEGERS = ("int8", "int16", "int32", "int64")


class _Columns(Variable):
    """Some columns as a matrix, or one column as a vector. A chunk is one column of one group."""

    def __init__(self, groups: Sequence[Group], columns: str | Sequence[str], dtype: Any) -> None:
        self.groups = groups
        self.edges = np.cumsum([0, *(length for _, _, length in groups)])
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        longest = max((length for _, _, length in groups), default=1)
        ndim = 1 if isinstance(columns, str) else 2
        self.shape, self.chunks = (int(self.edges[-1]), len(columns))[:ndim], (longest, 1)[:ndim]
        self.dtype = np.dtype(dtype)

    def read(self, box: Box) -> Array:
        start, stop = box[0].start, box[0].stop
        columns = self.columns[box[1]] if len(box) == 2 else self.columns
        values = np.empty((stop - start, len(columns)), self.dtype)
        for group, skip, place in self._pieces(box[0]):
            self._copy(group, columns, skip, values[place])
        return values.reshape(box_shape(box))

    def _pieces(self, rows: slice) -> Iterator[tuple[Group, int, slice]]:
        """Yield each row group in a range, how many of its rows to skip, and where the rest go."""
        start, stop = rows.start, rows.stop
        if start == stop and self.groups:  # An empty read only checks that the file is unchanged.
            self.groups[0][0].check()
        for index in np.flatnonzero((self.edges[1:] > start) & (self.edges[:-1] < stop)).tolist():
            top = int(self.edges[index])
            first, last = max(start, top), min(stop, int(self.edges[index + 1]))
            if first < last:
                yield self.groups[index], first - top, slice(first - start, last - start)

    def _copy(self, group: Group, columns: Sequence[str], skip: int, target: Array) -> None:
        stamp, index, length = group
        step = max(1, _DECODED_BYTES // (8 * length))
        with _opened(stamp) as file:
            for left in range(0, len(columns), step):
                names = columns[left : left + step]
                table = file.read_row_group(index, names, use_threads=False)
                if table.num_rows != length:
                    raise ValueError(f"row group {index} has {table.num_rows} of {length} rows")
                for place, name in enumerate(names, left):
                    target[:, place] = self._values(table[name].slice(skip, len(target)))

    def _values(self, column: Any) -> Array:
        if self.dtype.kind == "O":
            return as_labels(np.array(column.to_pylist(), object))
        if pa.types.is_decimal(column.type):
            column = column.cast(pa.string())  # Arrow's direct cast is not correctly rounded.
        return np.asarray(column.cast(pa.from_numpy_dtype(self.dtype), safe=False).to_numpy())


class _Lists(_Columns):
    """A column of lists of one length, as a matrix. A chunk is one row group."""

    def __init__(self, groups: Sequence[Group], column: str, dtype: Any) -> None:
        super().__init__(groups, column, dtype)
        width = len(next(filter(None, _head(groups[:1], [column], 0, 2)), ()))
        longest = max((length for _, _, length in groups), default=1)
        self.shape, self.chunks = (self.shape[0], width), (longest, width)

    def read(self, box: Box) -> Array:
        values, name = np.empty(box_shape(box), self.dtype), self.columns[0]
        for group, skip, place in self._pieces(box[0]):
            with _opened(group[0]) as file:
                lists = file.read_row_group(group[1], [name], use_threads=False)[name]
            lists = lists.slice(skip, place.stop - place.start)
            lengths = pa.compute.list_value_length(lists).fill_null(0).to_numpy()
            if len(odd := np.flatnonzero(lengths != self.shape[1])):
                raise InputError(
                    f"In {group[0].path}, row {skip + odd[0]} of row group {group[1]} has "
                    f"{lengths[odd[0]]} values in {name!r}, where others have {self.shape[1]}."
                )
            flat = pa.compute.list_flatten(lists).to_numpy()
            values[place] = flat.reshape(len(lengths), -1)[:, box[1]]
        return values


class _Ranges(Variable):
    """The index of files for which pandas has saved only its start and step."""

    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges, self.edges = ranges, np.cumsum([0, *map(len, ranges)])
        self.shape, self.dtype = (int(self.edges[-1]),), np.dtype(np.int64)

    def read(self, box: Box) -> Array:
        rows = np.arange(box[0].start, box[0].stop)
        file = self.edges.searchsorted(rows, "right") - 1
        start, step = np.array([(r.start, r.step) for r in self.ranges])[file].T
        return np.asarray(start + step * (rows - self.edges[file]))


@dataclass
class _Footers:
    """What the footers of all the files say."""

    groups: list[Group] = field(default_factory=list)
    #: The types of each column that every file has.
    types: dict[str, set[Any]] = field(default_factory=dict)
    #: The columns that are pandas's index, each with whether it can have gaps.
    index: dict[str, bool] = field(default_factory=dict)
    ranges: list[range] = field(default_factory=list)

    def add(self, path: Location) -> None:
        with _opened(stamp := stamp_of(path)) as file:
            schema = file.schema_arrow
            lengths = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            own = dict(zip(schema.names, schema.types, strict=True))
            saved = schema.pandas_metadata or {}
        if len(own) < len(schema):
            raise InputError(f"{path} has two columns of one name. Rename one of them.")
        self.groups += [(stamp, i, length) for i, length in enumerate(lengths) if length]
        dtypes = {
            column.get("field_name"): column["numpy_type"] for column in saved.get("columns", [])
        }
        for level in saved.get("index_columns", []):
            if isinstance(level, str):
                self.index[level] = dtypes.get(level) not in _NUMPY_INTEGERS
            else:
                self.ranges.append(range(level["start"], level["stop"], level["step"]))
        known = self.types or {name: set() for name in own}
        # An index that is a range has no column, so only some files may have one.
        if odd := (own.keys() ^ known.keys()) - self.index.keys():
            raise InputError(
                f"{path} has other columns than the files before it, such as {min(odd)!r}. "
                "Save every file with the same columns."
            )
        self.types = {name: kinds | {own[name]} for name, kinds in known.items() if name in own}


def read(location: Location, options: ReadOptions) -> Catalog:
    options.refuse_table_options(str(location), has_columns=True)
    # Given a schema, Arrow only lists the files.
    filesystem, root = (None, location.url) if location.local else location.filesystem()
    paths = pyarrow.dataset.dataset(root, pa.schema([]), "parquet", filesystem).files
    if not paths:
        raise InputError(f"{location} holds no Parquet file.")
    footers = _Footers()
    for path in sorted(paths, key=in_natural_order):
        footers.add(location.sibling(path))
    folders = {part for path in paths for part in path[len(root) :].split("/")[:-1]}
    if not (lists := _list_columns(footers, options, str(location))):
        return {"": _table(footers, folders, options, location)}
    named = {*footers.index, options.row_names}
    others = [n for n, kinds in footers.types.items() if _are_numbers(kinds) and n not in named]
    if all(map(is_key, others)):
        return lists
    reason = (
        f"it has columns that are not numbers: {', '.join(map(repr, lists))}. Choose one of "
        "these as the matrix with `variable` (--variable), or leave them out with `drop_columns`"
    )
    aside = {name: variable.labelled(auxiliary=True) for name, variable in lists.items()}
    return {"": Unreadable(str(location), reason), **aside}


def _table(
    footers: _Footers, folders: set[str], options: ReadOptions, location: Location
) -> Variable:
    """Return the columns of numbers as a matrix."""
    groups, types = footers.groups, footers.types
    index = [name for name in footers.index if name in types]
    keys = sorted({folder.split("=")[0] for folder in folders if "=" in folder} - types.keys())
    # Partition keys, as in year=2020/, are in no file, so they count as text.
    labels = [name for name in (*types, *keys) if name not in index]
    numeric = [name in types and _are_numbers(types[name]) for name in labels]
    head = partial(_head, groups, labels)
    roles = assign_roles(labels, numeric, head, options, str(location))
    columns = [labels[position] for position in roles.numbers]
    single = all(types[name] <= {pa.float32(), pa.float16(), pa.null()} for name in columns)

    row_dim, column_dim = dims = unnamed_dims(2)
    coordinates = {column_dim: Coordinate((column_dim,), np.array(columns, object))}
    naming = index if roles.names is None else [labels[roles.names], *index]
    for name in naming:
        if name not in types:
            raise InputError(f"{name!r} names the folders of {location}, and cannot name rows.")
        whole = not footers.index.get(name, True) and all(map(pa.types.is_integer, types[name]))
        coordinates[row_dim if name == naming[0] else name] = Coordinate(
            (row_dim,), _Columns(groups, name, np.int64 if whole else object)
        )
    values = _Columns(groups, columns, np.float32 if single else np.float64)
    ranges = _Ranges(footers.ranges)
    renumbered = any(rows != range(len(rows)) for rows in footers.ranges)
    if renumbered and not naming and ranges.shape == values.shape[:1]:
        coordinates[row_dim] = Coordinate((row_dim,), ranges)
    return values.labelled(dims=dims, coordinates=coordinates, dropped=roles.dropped)


def _list_columns(footers: _Footers, options: ReadOptions, source: str) -> Catalog:
    """Return each column of lists of numbers as a matrix, named by the table's identifiers."""
    groups, types, labels = footers.groups, footers.types, list(footers.types)
    nested = {name for name in labels if any(map(pa.types.is_nested, types[name]))}
    values = {
        name: {getattr(kind, "value_type", pa.string()) for kind in types[name]} for name in nested
    }
    lists = [name for name in labels if name in nested and _are_numbers(values[name])]
    if lists:
        dropped = {labels[place] for place in dropped_positions(labels, options, source)}
        lists = [name for name in lists if name not in {*dropped, *options.dropped_before}]
    if not lists:
        return {}
    keys = [name for name in labels if name not in nested and is_key(name)]
    key = next(iter(sorted(keys, key=len) or footers.index), None)
    if options.row_names is not None:
        given = 0 if options.row_names is True else options.row_names
        key = None if given is False else labels[position_of(given, labels, source)]
    rows, coordinates = key or "sample", {}
    if key is not None:
        dtype = np.int64 if all(map(pa.types.is_signed_integer, types[key])) else object
        coordinates[rows] = Coordinate((rows,), _Columns(groups, key, dtype), IDENTIFIERS)
    single = {name: values[name] <= {pa.float32(), pa.float16()} for name in lists}
    arrays = {n: _Lists(groups, n, np.float32 if single[n] else np.float64) for n in lists}
    return {
        name: array.labelled(dims=(rows, "feature"), coordinates=coordinates)
        for name, array in arrays.items()
    }


@contextmanager
def _opened(stamp: FileStamp) -> Iterator[Any]:
    stamp.check()
    try:
        with (
            stamp.open() as stream,
            pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True) as file,
        ):
            yield file
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        if getattr(error, "errno", None) is not None:  # An I/O error says nothing of the file.
            raise
        raise InputError(f"{stamp.path} is corrupt: {error}") from None
    stamp.check()


def _head(
    groups: Sequence[Group], labels: Sequence[str], position: int, count: int = HEAD_ROWS
) -> list[Any]:
    """Return up to `count` of the first cells of a column."""
    cells: list[Any] = []
    for stamp, index, _ in groups:
        with _opened(stamp) as file:
            batch = next(file.iter_batches(count, [index], [labels[position]], False))
            cells += batch.to_pydict().get(labels[position], [])
        # Each small group costs a request, so fewer rows will do.
        if len(cells) >= min(count, 200):
            break
    return cells[:count]


def _are_numbers(kinds: set[Any]) -> bool:
    """Return whether all the types are numeric, or null, which a column of missing values has."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return all(kind == pa.null() or any(test(kind) for test in tests) for kind in kinds)

"""Parquet files, and folders of them, read by row groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.dataset
import pyarrow.parquet

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError, NoRowsError
from mvca_dask._formats import ReadOptions, table_columns
from mvca_dask._formats.annotations import withheld
from mvca_dask._formats.listing import in_natural_order, live_files
from mvca_dask._formats.table_columns import HEAD_ROWS, assign_roles
from mvca_dask._sources import variable
from mvca_dask._sources.location import FileStamp, Location, many_at_once, stamp_of
from mvca_dask._sources.stack import Joined
from mvca_dask._sources.variable import Box, Catalog, Coordinate, Counting, Variable

#: A file, the index of one of its row groups, and that group's length.
Group = tuple[FileStamp, int, int]
# Columns are decoded this many bytes at a time.
_DECODED_BYTES = 2**21
# The types of a pandas index that cannot have a missing value.
_NUMPY_INTEGERS = ("int8", "int16", "int32", "int64")
# What stands for a missing partition key in the name of a folder.
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


class _Columns(Variable):
    """Some columns as a matrix, or one column as a vector. A chunk is one column of one group."""

    #: Whether what is not a number comes as it is, with None for a null, and not as text.
    keeps_objects = False

    def __init__(self, groups: Sequence[Group], columns: str | Sequence[str], dtype: Any) -> None:
        self.groups = groups
        self.edges = np.cumsum([0, *(length for _, _, length in groups)])
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        self.longest = max((length for _, _, length in groups), default=1)
        ndim = 1 if isinstance(columns, str) else 2
        self.shape = (int(self.edges[-1]), len(columns))[:ndim]
        self.chunks = (self.longest, 1)[:ndim]
        self.dtype = np.dtype(dtype)
        self.remote = any(stamp.remote for stamp, _, _ in groups[:1])

    def read(self, box: Box) -> Array:
        start, stop = box[0].start, box[0].stop
        values = np.empty(variable.box_shape(box), self.dtype)
        if start == stop and self.groups:  # An empty read only checks that the file is unchanged.
            self.groups[0][0].check()
        edges = self.edges.clip(start, stop)
        columns, rows = (box[1], values) if len(box) == 2 else (slice(0, 1), values[:, None])
        names = self.columns if len(self.columns) == 1 else self.columns[columns]

        def copy(places: list[int]) -> None:
            """Copy some row groups of one file."""
            groups = [self.groups[place] for place in places]
            with _opened(groups[0][0], [index for _, index, _ in groups], names) as file:
                for place, group in zip(places, groups, strict=True):
                    target = rows[edges[place] - start : edges[place + 1] - start]
                    self._copy(file, group, int(edges[place] - self.edges[place]), columns, target)

        files = groupby(np.flatnonzero(np.diff(edges)).tolist(), lambda i: self.groups[i][0])
        list(many_at_once(copy, [list(places) for _, places in files], self.remote))
        return values

    def _copy(self, file: Any, group: Group, skip: int, columns: slice, target: Array) -> None:
        """Fill `target` with the rows of a group that follow its first `skip`."""
        _, index, length = group
        step = max(1, _DECODED_BYTES // (8 * length))
        for left in range(0, target.shape[1], step):
            names = self.columns[columns][left : left + step]
            table = file.read_row_group(index, names, use_threads=False)
            if table.num_rows != length:
                raise ValueError(f"row group {index} has {table.num_rows} of {length} rows")
            for place, name in enumerate(names, left):
                column = table[name].slice(skip, len(target))
                if self.dtype.kind == "O":
                    cells = np.array(column.to_pylist(), object)
                    target[:, place] = cells if self.keeps_objects else variable.as_labels(cells)
                else:
                    target[:, place] = _numbers(column, self.dtype)


class _Annotation(_Columns):
    keeps_objects = True


class _Lists(_Columns):
    """A column of lists of one length, or of tensors, as a matrix. A chunk is one row group."""

    def __init__(self, groups: Sequence[Group], column: str, kinds: set[Any]) -> None:
        super().__init__(groups, column, _float_type({kind.value_type for kind in kinds}))
        # Only if the type does not give the length is it read, from the first list that is there.
        sizes = (getattr(kind, "storage_type", kind) for kind in kinds)
        width = max(getattr(kind, "list_size", 0) for kind in sizes)
        width = width or next(filter(None, self._widths()), 0)
        self.shape, self.chunks = (self.shape[0], width), (self.longest, width)

    def _widths(self) -> Iterator[int | None]:
        for stamp, index, length in self.groups:
            # Without nulls the footer tells the width, which saves a download.
            for chunk in _column_chunks(stamp, [index], self.columns):
                whole = chunk.is_stats_set and chunk.statistics.null_count == 0
                if whole and chunk.num_values % length == 0:
                    yield chunk.num_values // length
            with _opened(stamp) as file:
                for batch in file.iter_batches(16, [index], self.columns, False):
                    yield from (len(cell or ()) for cell in batch[0].to_pylist())

    def _copy(self, file: Any, group: Group, skip: int, columns: slice, target: Array) -> None:
        (stamp, index, _), (name,) = group, self.columns
        lists = file.read_row_group(index, [name], use_threads=False)[name]
        where = f"the column {name!r} in row group {index} of {stamp.path}"
        lists = lists.slice(skip, len(target))
        target[:] = as_rows(lists, self.shape[1], self.dtype, where, skip)[:, columns]


def as_rows(lists: Any, width: int, dtype: Any, where: str, first_row: int = 0) -> Array:
    """Return Arrow's lists or tensors as (rows, width) values, with NaN for what is null."""
    if lists.null_count == len(lists):
        return np.full((len(lists), width), np.nan, dtype)
    kind = lists.type
    if isinstance(kind, pa.FixedShapeTensorType):
        lists = lists.cast(kind.storage_type)
    lengths = pa.compute.list_value_length(lists).fill_null(width).to_numpy()
    if len(odd := np.flatnonzero(lengths != width)):
        raise InputError(
            f"In {where}, row {first_row + odd[0]} has {lengths[odd[0]]} values, where others have "
            f"{width}. Give every list the same length, or make it null if it is missing."
        )
    values = _numbers(pa.compute.list_flatten(lists), dtype).reshape(-1, width)
    if axes := getattr(kind, "permutation", None):  # A tensor's axes are stored in another order.
        values = values[:, np.arange(width).reshape(kind.shape).transpose(axes).ravel()]
    if not lists.null_count:
        return values
    rows = np.full((len(lists), width), np.nan, dtype)
    rows[np.asarray(lists.is_valid())] = values
    return rows


def _numbers(column: Any, dtype: Any) -> Array:
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # Arrow's direct cast is not correctly rounded.
    return np.asarray(column.cast(pa.from_numpy_dtype(dtype), safe=False))


def _holds_vectors(kind: Any) -> bool:
    nested = pa.types.is_nested(kind) or isinstance(kind, pa.FixedShapeTensorType)
    return nested and _are_numbers({getattr(kind, "value_type", pa.string())})


@dataclass
class _Footers:
    """What the footers of all the files say."""

    groups: list[Group] = field(default_factory=list)
    #: The types of each column that every file has.
    types: dict[str, set[Any]] = field(default_factory=dict)
    #: The columns that are pandas's index, each with whether it can have gaps.
    index: dict[str, bool] = field(default_factory=dict)
    #: The indexes of which pandas has saved only the start, stop and step.
    ranges: list[range] = field(default_factory=list)

    def add(self, stamp: FileStamp, footer: Any, schema: Any) -> None:
        lengths = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
        own = dict(zip(schema.names, schema.types, strict=True))
        path, saved = stamp.path, schema.pandas_metadata or {}
        if not any(lengths):  # Its types may be null, or its columns absent.
            return
        if len(own) < len(schema):
            raise InputError(f"{path} has two columns of one name. Rename one of them.")
        self.groups += [(stamp, i, length) for i, length in enumerate(lengths) if length]
        dtypes = {c.get("field_name"): c["numpy_type"] for c in saved.get("columns", [])}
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
    filesystem, root = (None, location.url) if location.local else location.filesystem()
    # A web server calls a folder a page. Arrow would download a file to see whether it is one.
    facts = {} if location.local else location.info()
    if facts.get("type") == "file" and facts.get("mimetype") != "text/html":
        paths = [root]
    else:  # Given a schema, Arrow only lists the files.
        paths = pyarrow.dataset.dataset(root, pa.schema([]), "parquet", filesystem).files
        paths = live_files(location, paths)
    if not paths:
        raise InputError(f"{location} holds no Parquet file.")
    footers = _Footers()

    def described(path: str) -> tuple[FileStamp, Any, Any]:
        with _opened(stamp := stamp_of(location.sibling(path))) as file:
            return stamp, file.metadata, file.schema_arrow

    for found in many_at_once(described, sorted(paths, key=in_natural_order), not location.local):
        footers.add(*found)
    if not footers.groups:
        raise NoRowsError(f"{location} is empty: it has no rows.")
    folders = {part for path in paths for part in path[len(root) :].split("/")[:-1]}
    if not (lists := _list_columns(footers, options, str(location))):
        return {"": _table(footers, folders, options, str(location))}
    named = {*footers.index, options.row_names}
    others = [n for n, kinds in footers.types.items() if _are_numbers(kinds) and n not in named]
    return table_columns.with_vectors(lists, others, str(location))


def _table(footers: _Footers, folders: set[str], options: ReadOptions, source: str) -> Variable:
    groups, types = footers.groups, footers.types
    index = [name for name in footers.index if name in types]
    keys = sorted({folder.split("=")[0] for folder in folders if "=" in folder} - types.keys())
    # Partition keys, as in year=2020/, are in no file, so they count as text.
    labels = [name for name in (*types, *keys) if name not in index]
    numeric = [name in types and _are_numbers(types[name]) for name in labels]
    roles = assign_roles(labels, numeric, _head_reader(groups, labels), options, source)
    columns = [labels[position] for position in roles.numbers]

    row_dim, column_dim = dims = variable.unnamed_dims(2)
    coordinates = {column_dim: Coordinate((column_dim,), np.array(columns, object))}
    naming = index if roles.names is None else [labels[roles.names], *index]
    for name in naming:
        if name not in types:
            raise InputError(f"{name!r} names the folders of {source}, and cannot name rows.")
        whole = not footers.index.get(name, True) and all(map(pa.types.is_integer, types[name]))
        coordinates[row_dim if name == naming[0] else name] = Coordinate(
            (row_dim,),
            _Columns(groups, name, np.int64 if whole else object),
            variable.headed(None if name.startswith("__index_level_") else name),
        )
    values = _Columns(groups, columns, _float_type({kind for n in columns for kind in types[n]}))
    renumbered = any(rows != range(len(rows)) for rows in footers.ranges)
    if renumbered and not naming and sum(map(len, footers.ranges)) == values.shape[0]:
        ranges = [Counting(len(rows), rows.start, rows.step) for rows in footers.ranges]
        coordinates[row_dim] = Coordinate((row_dim,), Joined(ranges, np.int64))
    about = _annotations(footers, [name for name in roles.dropped if name not in naming])
    return values.labelled(
        dims=dims, coordinates=coordinates, dropped=roles.dropped, **withheld(about)
    )


def _annotations(footers: _Footers, names: Sequence[str]) -> variable.Annotations:
    """Return these columns as annotations of the rows. Integers may be null, and so are objects."""
    found: dict[str, Variable] = {}
    for name in names:
        if (kinds := footers.types.get(name)) is None:
            found[name] = Joined([_partition_key(name, group) for group in footers.groups])
        elif not any(map(pa.types.is_nested, kinds)):
            is_float = all(map(pa.types.is_floating, kinds))
            found[name] = _Annotation(footers.groups, name, np.float64 if is_float else object)
    return found


def _partition_key(name: str, group: Group) -> Array:
    """Return, for each row of a group, the text in its folder's name, as in year=2020/."""
    stamp, _, length = group
    keys = dict(folder.partition("=")[::2] for folder in str(stamp.path).split("/")[:-1])
    text = unquote(keys.get(name, _NULL_KEY))
    return np.broadcast_to(np.array(None if text == _NULL_KEY else text, object), length)


def _list_columns(footers: _Footers, options: ReadOptions, source: str) -> Catalog:
    """Return each column of lists of numbers as a matrix, named by the table's identifiers."""
    groups, types, labels = footers.groups, footers.types, list(footers.types)
    # A file in which every vector is missing may have the type null.
    kinds = {name: types[name] - {pa.null()} for name in labels}
    lists = [name for name in labels if kinds[name] and all(map(_holds_vectors, kinds[name]))]
    flat = [n for n in labels if n in lists or not any(map(pa.types.is_nested, kinds[n]))]
    lists, key, dropped = table_columns.vectors_and_key(labels, lists, options, source)
    if key not in flat and options.row_names is None:
        key = next(iter(footers.index), None)
    rows, coordinates = key or "sample", {}
    if key is not None:
        dtype = np.int64 if all(map(pa.types.is_signed_integer, types[key])) else object
        coordinates[rows] = Coordinate((rows,), _Columns(groups, key, dtype), variable.IDENTIFIERS)
    arrays = {name: _Lists(groups, name, kinds[name]) for name in lists}
    about = _annotations(footers, [name for name in labels if name not in (key, *lists)])
    known = {"coordinates": coordinates, "annotations": [about], "withheld": dropped}
    return {name: array.labelled(dims=(rows, "feature"), **known) for name, array in arrays.items()}


def _float_type(kinds: set[Any]) -> Any:
    return np.float32 if kinds <= {pa.float32(), pa.float16(), pa.null()} else np.float64


@contextmanager
def _opened(
    stamp: FileStamp, groups: Sequence[int] = (), names: Sequence[str] = ()
) -> Iterator[Any]:
    """Open a file. If it is remote, these columns of these row groups are fetched together."""
    with stamp.unchanged():
        try:
            ranges = []
            for chunk in _column_chunks(stamp, groups, names):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                ranges.append((start, start + chunk.total_compressed_size))
            options = {"metadata": _footer(stamp), "pre_buffer": False} if stamp.remote else {}
            with (
                stamp.open(ranges) as stream,
                pyarrow.parquet.ParquetFile(
                    stream, page_checksum_verification=True, **options
                ) as file,
            ):
                yield file
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            # An I/O error says nothing of the file.
            if isinstance(error, InputError) or getattr(error, "errno", None) is not None:
                raise
            if "Expected all lists to be of size" in str(error):
                raise InputError(
                    f"{stamp.path} has null vectors of a fixed size, or vectors of another size. "
                    "To read the nulls, upgrade pyarrow to version 26 or later."
                ) from None
            raise InputError(f"{stamp.path} is corrupt: {error}") from None


@lru_cache(maxsize=64)
def _footer(stamp: FileStamp) -> Any:
    with stamp.open() as stream:
        return pyarrow.parquet.read_metadata(stream)


def _column_chunks(stamp: FileStamp, groups: Sequence[int], names: Sequence[str]) -> list[Any]:
    """Return a remote footer's entries for some columns of some row groups."""
    if not (stamp.remote and groups):
        return []
    footer, wanted = _footer(stamp), set(names)
    # The values of a list are under a path such as name.list.element.
    paths = enumerate(footer.schema.column(i).path for i in range(footer.num_columns))
    places = [i for i, path in paths if wanted & {path, path.rsplit(".", 2)[0]}]
    return [footer.row_group(group).column(place) for group in groups for place in places]


def _head_reader(groups: Sequence[Group], names: Sequence[str]) -> Callable[[int], list[Any]]:
    """Return a function that gives a column's first cells, to judge whether it names the rows."""
    stamp, first, _ = groups[0]
    # A column with a fraction is data. A remote footer shows that, which saves a download.
    cells: dict[str, list[Any]] = {}
    for chunk in _column_chunks(stamp, [first], names):
        extremes = (chunk.statistics.min, chunk.statistics.max) if chunk.is_stats_set else ()
        if any(isinstance(extreme, float) and extreme % 1 for extreme in extremes):
            cells[chunk.path_in_schema] = []

    def head(place: int) -> list[Any]:
        if names[place] not in cells:
            # The next columns are asked for next, and in a remote file they share the request.
            stop = place + (33 if stamp.remote else 1)
            wanted = [name for name in names[place:stop] if name not in cells]
            found: dict[str, list[Any]] = {name: [] for name in wanted}
            for own, index, _ in groups:
                with _opened(own, [index], wanted) as file:
                    batch = next(file.iter_batches(HEAD_ROWS, [index], wanted, False)).to_pydict()
                found = {name: found[name] + batch.get(name, []) for name in wanted}
                # Each small group costs a request, so fewer rows will do.
                if len(found[wanted[0]]) >= 200:
                    break
            cells.update(found)
        return cells[names[place]][:HEAD_ROWS]

    return head


def _are_numbers(kinds: set[Any]) -> bool:
    """Return whether all the types are numeric, or null, which a column of missing values has."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return all(kind == pa.null() or any(test(kind) for test in tests) for kind in kinds)

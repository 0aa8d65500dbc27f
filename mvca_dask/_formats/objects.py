"""Objects that the caller holds: arrays, data frames, and those of xarray, anndata and others.

A library is imported here only once an object of it has been passed.
"""

import sys
import warnings
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import is_dask_collection
from dask.delayed import delayed

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError, NoRowsError
from mvca_dask._formats import ReadOptions, annotations, table_columns
from mvca_dask._formats.labelled import PACKING_ATTRIBUTES, numbers_in, plain_attributes
from mvca_dask._formats.single_cell import frames_of, with_logs, with_names
from mvca_dask._sources import variable as variables
from mvca_dask._sources.arrays import as_dense, as_variable, with_checked_indices
from mvca_dask._sources.location import redact, retrying
from mvca_dask._sources.variable import Annotations, Box, Catalog, Coordinate, Counting, Variable

# What pandas infers of a column of Python objects that are all numbers, or missing.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
# The types of columns that cannot hold vectors.
_TEXT = ("string", "str", "category")


def read_object(source: Any, options: ReadOptions) -> tuple[Catalog, Any]:
    """Return the variables of an object, and the path of the file behind it or None."""
    if any(_is_instance(source, m, "DataFrame", "Series") for m in ("pandas", "dask.dataframe")):
        return _read_frame(source, options), None
    options.refuse_table_options(f"a {type(source).__name__}")
    if _is_instance(source, "xarray", "DataArray"):
        return {"": _read_data_array(source, options)}, source.encoding.get("source")
    if _is_instance(source, "xarray", "Dataset"):
        return _read_dataset(source, options), source.encoding.get("source")
    if _is_instance(source, "anndata", "AnnData"):
        return _read_anndata(source), source.filename
    if _is_instance(source, "anndata.abc", "CSRDataset", "CSCDataset"):
        return read_object(source.group, options)
    is_node = _is_instance(source, "zarr", "Array", "Group")
    if is_node or _is_instance(source, "zarr.abc.store", "Store"):
        from mvca_dask._formats.zarr_store import open_node, read_node

        node = source if is_node else retrying(partial(open_node, source), "The zarr store")
        if node is None:
            raise InputError("The zarr store holds no array or group.")
        store: Any = source.store if is_node else source
        catalog = read_node(node, options)
        if hasattr(store, "fs"):
            return catalog, store.fs.unstrip_protocol(store.path)
        return catalog, getattr(store, "root", None) or getattr(store, "path", None)
    if _is_instance(source, "h5py", "Dataset", "Group"):
        from mvca_dask._formats import hdf5

        return hdf5.read_node(source), source.file.filename
    if _is_instance(source, "nibabel", "AnalyzeImage"):
        from mvca_dask._formats import nifti

        return {"": nifti.read_image(source)}, source.get_filename()
    path = source.filename if isinstance(source, np.memmap) else None
    return {"": as_variable(_as_array(source))}, path


def _is_instance(source: Any, module: str, *classes: str) -> bool:
    """Like `isinstance`, but without importing the module."""
    library = sys.modules.get(module)
    return isinstance(source, tuple(getattr(library, c) for c in classes if hasattr(library, c)))


def _as_array(source: Any) -> Any:
    """Return a NumPy, SciPy or dask array of known shape, copying only what must change."""
    if sp.issparse(source):
        try:
            return with_checked_indices(source) if source.ndim == 2 else source.toarray()
        except ValueError as error:
            raise InputError(f"The sparse matrix is corrupt: {error}.") from None
    if _is_instance(source, "sparse", "SparseArray"):
        if source.ndim != 2 or source.fill_value != 0:
            raise InputError("A sparse array needs 2 axes and a fill value of 0. Use todense().")
        return source.asformat("coo").tocsr()
    if isinstance(source, da.Array):
        # On a copy, because it changes the array that it is called on.
        return source.copy().compute_chunk_sizes() if np.isnan(source.size) else source
    if is_dask_collection(source):
        raise InputError(f"A {type(source).__name__} is not an array. Make a dask array of it.")
    # NumPy would index such an object row by row, and never finish if its rows keep both axes.
    first = source[0] if isinstance(source, list | tuple) and source else source
    if len(getattr(first, "shape", ())) > 1 and not hasattr(first, "__array__"):
        raise InputError(
            f"This {type(source).__name__} is not an array, or its items are not rows of numbers. "
            "Join its parts or convert it, and pass one array, file or store."
        )
    try:
        # netCDF4's variables, and lists of rows, may hold masks that `asarray` would drop.
        masked = isinstance(source, list | tuple) and any(map(np.ma.isMaskedArray, source))
        array = np.ma.asarray(source) if masked else np.asanyarray(source)
        array = array.astype(np.float64) if array.dtype == object and array.ndim else array
        array = as_dense(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"The input is not an array of numbers: {error}") from error
    if array.ndim < 2 and array.dtype.kind in "OSUV":
        raise InputError(
            f"Expected an array of numbers, or the path of a file or store, but this "
            f"{type(source).__name__} is neither."
        )
    return array


def _read_anndata(annotated: Any) -> Catalog:
    if annotated.isbacked and annotated.is_view:
        raise InputError(
            "A view of a backed AnnData would be loaded whole. Pass the AnnData itself, and "
            "choose its rows with `mask`."
        )
    absent = annotated.isbacked and "X" not in annotated.file
    elements = {"X": None if absent else annotated.X}
    frames = {"obs": annotated.obs, "var": annotated.var}
    for kind in ("layers", "obsm", "obsp", "varm", "varp"):
        elements |= {f"{kind}/{name}": value for name, value in getattr(annotated, kind).items()}
    if annotated.raw is not None:
        elements["raw/X"], frames["raw/var"] = annotated.raw.X, annotated.raw.var
    names = {name: variables.as_labels(frame.index) for name, frame in frames.items()}
    about = {name: _annotations_of(frame) for name, frame in frames.items()}

    catalog = {}
    for path, element in elements.items():
        # X may be None, and the others data frames or ragged arrays.
        if not hasattr(element, "dtype"):
            continue
        variable = variables.attempt(partial(_read_element, element), f"the AnnData's {path}")
        variable = with_names(variable, *(names[frame] for frame in frames_of(path)))
        if path == "X":
            base = (annotated.uns.get("log1p") or {}).get("base")
            variable = with_logs(variable, base, logged="log1p" in annotated.uns)
        own = [about[frame] for frame in frames_of(path)]
        catalog[path] = variable.labelled(auxiliary=path != "X", annotations=own)
    return catalog


def _annotations_of(frame: Any) -> Annotations:
    """Return the columns of an AnnData's `obs` or `var`, which `read_lazy` leaves on disk."""
    if _is_instance(frame, "pandas", "DataFrame"):
        return annotations.of_frame(frame)

    def load(name: str) -> Any:
        return frame[[name]].to_memory()[name]

    return {
        name: annotations.TableColumn(partial(load, name), frame.shape[0], dtype)
        for name, dtype in frame.dtypes.items()
        if name in frame.columns
    }


def _read_element(element: Any) -> Variable:
    return read_object(element, ReadOptions())[0][""]


def _read_dataset(dataset: Any, options: ReadOptions) -> Catalog:
    bounds = {str((v.encoding | v.attrs).get("bounds")) for v in dataset.variables.values()}
    catalog = {}
    for name, array in dataset.data_vars.items():
        if array.dtype.kind in "biufc":
            make = partial(_read_data_array, array, options)
            found = variables.attempt(make, f"the Dataset's {name}", array.shape)
            catalog[str(name)] = found.labelled(auxiliary=str(name) in bounds)
    return catalog


def _read_data_array(array: Any, options: ReadOptions) -> Variable:
    # The tuples of a stacked axis only repeat its levels, which are coordinates too.
    stacked = [dim for dim in array.dims if dim in array.xindexes and array.xindexes.is_multi(dim)]
    coordinates = {
        str(name): _encoded(coordinate.dims, coordinate.to_numpy(), coordinate.attrs)
        for name, coordinate in array.coords.items()
        if coordinate.ndim and name not in stacked
    }
    data = array.variable if options.earlier else _unpacked(array.variable)
    values = _UnreadXarray(data) if _is_unread(data) else as_variable(_as_array(data.data))
    units = plain_attributes(array.attrs).get("units")
    return values.labelled(dims=[*map(str, array.dims)], coordinates=coordinates, units=units)


def _unpacked(variable: Any) -> Any:
    """Lazily apply any packing that xarray was told to leave, as with `mask_and_scale=False`."""
    import xarray as xr

    # Arithmetic keeps attributes and drops the encoding, so such floats may be scaled already.
    as_stored = variable.dtype.kind in "iu" or variable.encoding
    names = PACKING_ATTRIBUTES if as_stored else ("_FillValue", "missing_value")
    given = {name: variable.attrs.get(name) for name in names if name not in variable.encoding}
    numbers = {name: numbers_in(value).squeeze()[()] for name, value in given.items()}
    packing: dict[str, Any] = {name: v for name, v in numbers.items() if np.isfinite(v).any()}
    if str(given.get("_Unsigned")).lower() == "true":
        packing["_Unsigned"] = "true"
    if not packing or variable.dtype.kind not in "iuf":
        return variable
    packed = variable.copy(deep=False)
    packed.attrs = packing
    with warnings.catch_warnings(action="ignore"):  # That it has several markers, for one.
        return xr.decode_cf(xr.Dataset({"": packed}))[""].variable


def _encoded(dims: tuple[Any, ...], values: Any, attributes: dict[str, Any]) -> Coordinate:
    """Return a coordinate, with any dates or durations as numbers in CF's units."""
    import xarray as xr

    if values.dtype.kind in "mMO":  # xarray refuses to encode times that already claim units.
        stale = ("units", "calendar", "dtype")
        attributes = {name: value for name, value in attributes.items() if name not in stale}
    for coder in (xr.coders.CFDatetimeCoder(), xr.coders.CFTimedeltaCoder()):
        encoded = coder.encode(xr.Variable(dims, values, attributes))
        values, attributes = encoded.to_numpy(), encoded.attrs
    labels = variables.as_labels(values)
    return Coordinate(tuple(map(str, dims)), labels, plain_attributes(attributes))


def _is_unread(variable: Any) -> bool:
    """Return whether the values are still in a file, so that each read makes a new array."""
    if variable.chunks is not None or not variable.encoding or not variable.ndim:
        return False
    corner = (slice(0, 1),) * variable.ndim
    return not np.shares_memory(variable[corner].to_numpy(), variable[corner].to_numpy())


class _UnreadXarray(Variable):
    """A variable that xarray has opened without dask, and has not loaded."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable
        self.shape, self.dtype = variable.shape, variable.dtype
        if chunks := variable.encoding.get("preferred_chunks"):
            self.chunks = tuple(int(np.max(chunks.get(dim, 1))) for dim in variable.dims)

    def read(self, box: Box) -> Array:
        try:
            return np.asarray(self.variable[box].to_numpy())
        except (RuntimeError, ValueError) as error:
            source = redact(str(self.variable.encoding.get("source", "xarray's file")))
            raise InputError(f"Cannot read {source}: {redact(str(error))}") from None


def _read_frame(frame: Any, options: ReadOptions) -> Catalog:
    """Return a data frame's numbers as one matrix, or else each of its columns of vectors."""
    options.refuse_table_options("a data frame", has_columns=True)
    frame, source = frame.to_frame() if frame.ndim == 1 else frame, "The data frame"
    lazy, labels = is_dask_collection(frame), [str(column) for column in frame.columns]
    if not lazy and not len(frame):
        raise NoRowsError("The data frame is empty: it has no rows.")
    firsts: dict[str, Any] = {}
    if places := [i for i, t in enumerate(frame.dtypes) if t.kind == "O" and t.name not in _TEXT]:
        others = frame.iloc[:, places]
        for part in others.partitions if lazy else [others]:
            firsts = _first_cells(part.compute() if lazy else part) | firsts
            if len(firsts) == len(others.columns):
                break
    vectors = [name for name in labels if _is_vector(firsts.get(name))]
    vectors, key, dropped = table_columns.vectors_and_key(labels, vectors, options, source)
    if not vectors:
        return {"": _frame_as_matrix(frame, options)}
    catalog = {}
    for name in vectors:
        at = (labels.index(name), None if key is None else labels.index(key))
        single = getattr(firsts[name], "dtype", None) in (np.float32, np.float16)
        spread = partial(_spread, *at, np.size(firsts[name]), "f4" if single else "f8")
        wide = frame.map_partitions(spread, meta=spread(frame.head(0))) if lazy else spread(frame)
        found = _frame_as_matrix(wide, ReadOptions(row_names=False))
        flat = [position for position, label in enumerate(labels) if label not in vectors]
        about = _annotations(frame, flat, found.shape[0])
        catalog[name] = found.labelled(annotations=[about], withheld=dropped)
    numbers = [n for n, dtype in zip(labels, frame.dtypes, strict=True) if _is_numeric_type(dtype)]
    return table_columns.with_vectors(catalog, set(numbers) - {key}, source.lower())


def _first_cells(frame: Any) -> dict[str, Any]:
    """Return each column's first cell that is not missing, if it has one."""
    present = ((str(name), column.dropna()) for name, column in frame.items())
    return {name: column.iloc[0] for name, column in present if len(column)}


def _is_vector(cell: Any) -> bool:
    items = cell.ravel() if isinstance(cell, np.ndarray) else cell
    listed = isinstance(items, list | tuple | np.ndarray) and len(items) > 0
    return listed and all(item is None or isinstance(item, Real | np.bool_) for item in items)


def _spread(position: int, key: int | None, width: int, dtype: str, frame: Any) -> Any:
    """Return one column of vectors as a frame of numbers, indexed by the column `key` if any."""
    import pandas as pd
    import pyarrow as pa

    from mvca_dask._formats.parquet import as_rows

    column = frame.iloc[:, position]
    where = f"the column {column.name!r} of the data frame"
    try:
        if column.dtype == object:
            cells = [cell.ravel() if isinstance(cell, np.ndarray) else cell for cell in column]
            column = pa.array(cells, pa.large_list(pa.float64()), from_pandas=True)
        values = as_rows(pa.array(column), width, np.dtype(dtype), where)
    except pa.ArrowException:
        raise InputError(f"Some cells of {where} are not lists of numbers. Mend them.") from None
    index = frame.index if key is None else pd.Index(frame.iloc[:, key].astype(str))
    return pd.DataFrame(values, index, copy=False)


def _frame_as_matrix(frame: Any, options: ReadOptions) -> Variable:
    import pandas as pd

    lazy = not isinstance(frame, pd.DataFrame)
    frame = frame if lazy else _without_objects(frame)
    top = partial(pd.DataFrame.head, n=table_columns.HEAD_ROWS)
    first_rows = frame.partitions[0].map_partitions(top).compute() if lazy else top(frame)
    # A dask frame's `meta` cannot say what kind of objects a column holds.
    seen = _without_objects(first_rows) if lazy and len(first_rows) else frame
    roles = table_columns.assign_roles(
        [str(column) for column in frame.columns],
        [_is_numeric_type(dtype) for dtype in seen.dtypes],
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
    coordinates = {}
    for dim, names in zip(variables.unnamed_dims(2), (index, numbers.columns), strict=True):
        if names is None:
            continue
        names = pd.Index(names)
        heading = variables.headed(names.name)
        if names.equals(pd.RangeIndex(len(names))):
            coordinates[dim] = Coordinate((dim,), Counting(len(names)))
        elif isinstance(names, pd.DatetimeIndex) and not names.hasnans:
            times = names if names.tz is None else names.tz_convert(None)
            coordinates[dim] = _encoded((dim,), times.to_numpy(), heading)
        else:
            coordinates[dim] = Coordinate((dim,), variables.as_labels(names.to_numpy()), heading)
    others = sorted({*range(len(frame.columns))} - {*roles.numbers, roles.names})
    about = _annotations(frame, others, data.shape[0])
    return as_variable(data).labelled(
        coordinates=coordinates, dropped=roles.dropped, **annotations.withheld(about)
    )


def _annotations(frame: Any, positions: list[int], n_rows: int) -> Annotations:
    if not is_dask_collection(frame):
        return annotations.of_frame(frame, positions)
    columns = {str(frame.columns[position]): frame.iloc[:, position] for position in positions}
    return {n: annotations.TableColumn(c.compute, n_rows, c.dtype) for n, c in columns.items()}


def _without_objects(frame: Any) -> Any:
    """Return the frame with floats for columns of Python's numbers, such as decimals and None."""
    import pandas as pd

    positions = np.flatnonzero(frame.dtypes == np.dtype(object))
    frame = frame.infer_objects() if len(positions) else frame
    for position in positions:
        column = frame.iloc[:, position]
        if column.dtype == object and pd.api.types.infer_dtype(column.dropna()) in _NUMBERS:
            frame.isetitem(position, column.to_numpy(np.float64, na_value=np.nan))
    return frame


def _is_numeric_type(dtype: Any) -> bool:
    import pandas as pd

    other = dtype.kind == "O" and not dtype.name.startswith("extension<")  # pandas fails on those.
    return dtype.kind in "biuf" or (other and pd.api.types.is_numeric_dtype(dtype))


def _lazy_values(frame: Any) -> Any:
    """Return a dask frame's array. Each partition is asked its type, as `meta` may be wrong."""
    parts = delayed([delayed(_describe_partition)(part) for part in frame.to_delayed()]).compute()
    lengths, dtypes, columns = zip(*parts, strict=True)
    if odd := [i for i, names in enumerate(columns) if names != list(frame.columns)]:
        raise InputError(
            f"Partition {odd[0]} of the data frame has other columns than its `meta`, or has them "
            "in another order. Choose them by name first, as in frame[list(frame.columns)]."
        )
    filled = set(compress(dtypes, lengths))
    if None in filled:
        raise InputError(
            "A column of the data frame starts with numbers and goes on with something else. "
            "Convert it, or leave it out with `drop_columns`."
        )
    dtype = np.result_type(_common_dtype(frame.dtypes), *filled)
    blocks = frame.map_partitions(_to_numpy, dtype, meta=np.empty((0, 0), dtype))
    return blocks.map_blocks(np.asarray, chunks=(lengths, (len(frame.columns),)), dtype=dtype)


def _describe_partition(part: Any) -> tuple[int, Any, list[Any]]:
    """Return its length, the type that holds all its columns or None, and their names."""
    dtypes = _without_objects(part).dtypes
    dtype = _common_dtype(dtypes) if all(map(_is_numeric_type, dtypes)) else None
    return len(part), dtype, list(part.columns)


def _common_dtype(dtypes: Any) -> np.dtype[Any]:
    """Return one type for all the columns. pandas's nullable types need a float's NaN."""
    kinds = {kind if _is_plain(kind) else np.dtype(np.float64) for kind in set(dtypes)}
    return np.result_type(*kinds)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _to_numpy(frame: Any, dtype: np.dtype[Any]) -> Array:
    plain = all(map(_is_plain, frame.dtypes))
    return np.asarray(frame.to_numpy(dtype) if plain else frame.to_numpy(dtype, na_value=np.nan))

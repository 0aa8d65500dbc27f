"""Open any source as a matrix: afresh, or with the columns and steps of a fitted model."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.errors import InputError, NoRowsError
from mvca_dask._formats import SUFFIXES, ReadOptions, listing
from mvca_dask._formats.labelled import as_first_read
from mvca_dask._matrix import recipe as recipes
from mvca_dask._matrix import statistics
from mvca_dask._matrix.aligned import apply_mask, column_values
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import index_of, is_named, listed
from mvca_dask._matrix.matrix import Matrix, Origin, open_variable, revised, with_notes, with_steps
from mvca_dask._matrix.recipe import Log1p, Normalize, Recipe, ScaleColumns
from mvca_dask._matrix.stacking import in_columns_of, stack
from mvca_dask._sources.location import Location, redact
from mvca_dask._sources.variable import LEFT_OUT, Variable, shape_text, unnamed_dims

Features: TypeAlias = int | str | Sequence[int | str] | None
_PATH = (str, os.PathLike, Location)
#: What may be done about the columns that new data lacks.
MISSING = ("raise", "zero", "always-zero")


def open_matrix(
    source: Any,
    *,
    join: str = "exact",
    variable: str | None = None,
    features: Features = None,
    mask: Any = None,
    dropna: str | None = None,
    feature_scale: Any = None,
    normalize: str | None = None,
    row_total: float | None = None,
    log1p: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    strict: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    row_names: str | int | bool | None = None,
    drop_columns: Sequence[str | int] | None = None,
) -> Matrix:
    """Open a store, a file or an array as a lazy matrix whose rows are samples.

    The options apply in this order: `mask`, `dropna`, `feature_scale`, `normalize`, `log1p`. The
    last two are shorthand for :meth:`Matrix.normalize` and :meth:`Matrix.log1p`. A model that is
    fitted to the matrix chooses and scales the columns of a raw source in the same way.

    Parameters
    ----------
    source : path, URL or array, or several
        A zarr store, a file in one of the manual's formats, or an object of NumPy, SciPy, dask,
        zarr, pandas, xarray, anndata, h5py or nibabel. A list, a glob or a folder of them is
        stacked by rows, and never copied.
    join : {"exact", "inner", "outer"}, default "exact"
        How several sources' named columns are joined. "exact" needs the same names, in any order.
        "inner" keeps those that every source has. "outer" keeps all, and fills an absent column
        with 0 in sparse data and NaN in dense.
    variable : str, optional
        The array to read, where the source holds several.
    features : int, str or a sequence of them, optional
        The axes that become columns, by position or name. By default the last, so 0 transposes a
        table. The other axes become rows, in C order.
    mask : array or path, optional
        True, or non-zero, for what is kept. It has the shape of the rows or of the columns.
        Several sources may have a list or a glob of masks, one each.
    dropna : {"rows", "columns"}, optional
        Leave out the rows, or the columns, that have a missing value. This reads the data once.
    feature_scale : array or path, optional
        A factor for each column.
    normalize : {"l1", "l2"}, optional
        Scale each row so that this norm equals `row_total`. A row of zeros stays as it is.
    row_total : float, optional
        The norm of a normalized row, which is 1 by default.
    log1p : bool, default False
        Take log(1 + x) of every value.
    storage_options : dict, optional
        What fsspec needs to open a URL, such as keys. They are never saved or shown.
    strict : bool, optional
        Whether to refuse a zarr store with an absent chunk, or to read that as the fill value.
        By default such a store is taken to be unfinished, and refused, unless some stored row
        consists of the fill value too.
    delimiter : str, optional
        What separates the cells of a CSV file. This and the next three are inferred by default.
    decimal : {".", ","}, optional
        Its decimal mark. The other mark may then group thousands.
    header : bool, optional
        Whether its first row names the columns.
    skip_rows : int, optional
        The number of its lines that come before the header, or before the first row.
    encoding : str, optional
        Its text encoding, which is UTF-8 by default.
    row_names : str, int or bool, optional
        The column of a table that names the rows. By default the first, if it holds text.
    drop_columns : sequence of str or int, optional
        The columns of a table to leave out, by name or position.

    Examples
    --------
    >>> import numpy as np
    >>> scan = np.ones((4, 4, 3, 10))
    >>> open_matrix(scan).shape
    (48, 10)
    >>> open_matrix(scan, features=(0, 1, 2)).shape
    (10, 48)
    """
    if join not in ("exact", "inner", "outer"):
        raise InputError(f"join must be 'exact', 'inner' or 'outer', not {join!r}.")
    if dropna not in (None, "rows", "columns"):
        raise InputError(f"dropna must be 'rows' or 'columns', not {dropna!r}.")
    steps: list[recipes.Step] = []
    if normalize is not None:
        steps.append(Normalize(normalize, 1.0 if row_total is None else float(row_total)))
    elif row_total is not None:
        raise InputError("row_total has no effect without normalize='l1' or 'l2'.")
    if log1p:
        steps.append(Log1p())
    options = ReadOptions(delimiter, decimal, header, skip_rows, encoding, row_names, drop_columns)
    if isinstance(source, Matrix):
        others = (variable, features, mask, dropna, feature_scale, storage_options, strict)
        if steps or options.given() or join != "exact" or any(o is not None for o in others):
            raise InputError("This Matrix is open already. Give every option with its source.")
        return source

    def open_one(one: Any) -> Matrix:
        found, origin = open_variable(one, variable, options, storage_options)
        matrix = _raw_matrix(found, origin, features, options, strict)
        if found.logged is not None and not variable:
            logged = found.logged and not _holds_counts(matrix)
            facts = {"logged": logged, "log_base": found.log_base if logged else None}
            matrix = revised(matrix, history=matrix._recipe.noting(**facts).history)
        return with_notes(matrix, one)

    matrix = _without_missing(_open_all(source, open_one, join, mask, storage_options), dropna)
    if feature_scale is not None:
        factors = column_values(feature_scale, matrix, "feature_scale", storage_options)
        steps.insert(0, ScaleColumns(factors))
    return with_steps(matrix, *steps) if steps else matrix


def as_matrix(X: Any, recipe: Recipe | None = None, *, owner: str = "the model") -> Matrix:
    """Return a matrix for whatever an estimator is given. `owner` is its name in messages.

    With a fit's recipe, a raw source is prepared by it, and a `Matrix` must already be.
    """
    if recipe is None:
        return X if isinstance(X, Matrix) else open_matrix(X)
    if isinstance(X, Matrix) and not (
        _is_raw(X) and (recipe.by_name or X._recipe.usual is not None)
    ):
        recipe.check_prepared(X._recipe, owner)
        return X
    return open_like(X, recipe, owner=owner)


def open_like(
    source: Any,
    recipe: Recipe,
    *,
    owner: str = "the model",
    variable: str | None = None,
    features: Features = None,
    mask: Any = None,
    dropna: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    strict: bool | None = None,
    missing: str | None = None,
    **table: Any,
) -> Matrix:
    """Open a raw source with a fit's columns and steps. The options are `open_matrix`'s.

    With `missing`, columns are matched by name even if the recipe would take them by position.
    """
    if missing not in (None, *MISSING):
        raise InputError(f"missing must be one of {listed(MISSING)}, not {missing!r}.")
    if isinstance(source, Matrix) and not _is_raw(source):
        return as_matrix(source, recipe, owner=owner)
    recipe = recipe if missing is None else replace(recipe, by_name=True)
    if dropna not in (None, "rows"):
        raise InputError("The columns are those of the fit, so dropna can only be 'rows'.")
    options = ReadOptions(
        **table,
        dropped_before=recipe.dropped,
        kept_before=recipe.raw.headings,
        width_before=recipe.raw.size,
        earlier=recipe.history.reading == 1,
    )

    def in_columns(matrix: Matrix) -> Matrix:
        # The fit's choice of columns stands in for the one that the source declares.
        whole = revised(matrix, raw=replace(matrix._recipe.raw, keep=None), usual=None)
        return in_columns_of(recipe, whole, owner, missing)

    def open_one(one: Any) -> Matrix:
        # By the first rules a Cell Ranger folder gave every type of feature, as "matrix" does.
        preferred = recipe.variable or ("matrix" if options.earlier else None)
        found, origin = open_variable(one, variable, options, storage_options, preferred=preferred)
        found = as_first_read(found) if options.earlier else found
        wanted = _features_like(found, recipe) if features is None else features
        matrix = _raw_matrix(found, origin, wanted, options, strict)
        if found.logged is not None and variable is None:
            _check_logs(recipe, found, matrix, owner)
        return in_columns(with_notes(matrix, one))

    if isinstance(source, Matrix):
        matrix = in_columns(source)
    else:
        matrix = _open_all(source, open_one, "exact", mask, storage_options)
    columns = matrix._recipe.raw
    if columns.keep is not None and not columns.keeps_same(recipe.raw):
        raise InputError("The columns are those of the fit, so a mask can only choose rows.")
    matrix = _without_missing(revised(matrix, raw=replace(columns, keep=recipe.raw.keep)), dropna)
    history = replace(matrix._recipe.history, reading=recipe.history.reading)
    return revised(matrix, steps=recipe.steps, by_name=recipe.by_name, history=history)


def _is_raw(matrix: Matrix) -> bool:
    return not matrix._recipe.steps and matrix._recipe.raw.keep is matrix._recipe.usual


def _without_missing(matrix: Matrix, side: str | None) -> Matrix:
    if side is None or matrix._dataset.source.dtype.kind != "f":
        return matrix
    keep = statistics.complete(matrix._dataset, side)
    if side == "rows":
        return revised(matrix, matrix._samples.narrowed(keep))
    return revised(matrix, raw=matrix._recipe.raw.narrowed(keep))


def _open_all(
    source: Any,
    open_one: Callable[[Any], Matrix],
    join: str,
    mask: Any,
    storage_options: Mapping[str, Any] | None,
) -> Matrix:
    if (sources := sources_in(source, storage_options)) is None:
        try:
            matrix = open_one(source)
        except InputError:
            if not (sources := _remote_folder(source, storage_options)):
                raise
        else:
            return matrix if mask is None else apply_mask(matrix, mask, storage_options)
    masks = sources_in(mask, storage_options)
    if masks is None and isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
        masks = list(mask)
    if masks is not None and len(masks) != len(sources):
        raise InputError(f"There are {len(sources)} sources, but {len(masks)} masks.")

    def masked(part: Matrix, its_mask: Any) -> Matrix:
        try:
            return apply_mask(part, its_mask, storage_options)
        except InputError as error:
            raise InputError(f"{part._origin.description}: {error}") from None

    def filled() -> Iterator[tuple[int, Matrix]]:
        for number, one in enumerate(sources):
            with suppress(NoRowsError):  # Spark and Dask write shards that have no rows.
                yield number, open_one(one)

    rest = filled()
    number, first = next(rest, None) or (0, open_one(sources[0]))
    parts = chain([(number, first)], rest)
    if mask is not None and masks is None and len(first._samples.dims) > 1:
        masks = [mask] * len(sources)  # Images on one grid share a mask.
    named = redact(str(source)) if isinstance(source, _PATH) else "a list"
    description = f"{named} of {len(sources):,} sources"
    matrix = stack(
        (m if masks is None else masked(m, masks[i]) for i, m in parts), join, description
    )
    return matrix if masks or mask is None else apply_mask(matrix, mask, storage_options)


def is_list_of_sources(source: Any) -> bool:
    """Return whether a list is to be stacked. NumPy arrays of one shape make one array instead."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if any(isinstance(item, _PATH) for item in source):
        return True
    shapes = {getattr(item, "shape", ()) for item in source}
    plain = all(isinstance(item, np.ndarray) for item in source) and len(shapes) == 1
    return not plain and min(map(len, shapes)) > 1


def sources_in(source: Any, storage_options: Mapping[str, Any] | None) -> list[Any] | None:
    """Return the members of a list, a glob or a folder on a disk, or None for a single source."""
    if is_list_of_sources(source):
        return [one for item in source for one in sources_in(item, storage_options) or [item]]
    if not isinstance(source, _PATH):
        return None
    location = source if isinstance(source, Location) else Location.of(source, storage_options)
    if location.local and location.path.is_dir():
        whole = location.url.lower().endswith((".parquet", ".pq", ".zarr"))
        return None if whole else listing.contents(location, SUFFIXES) or None
    return listing.matches(location)


def _remote_folder(source: Any, storage_options: Mapping[str, Any] | None) -> list[Any]:
    """Return the files under a URL that could not be opened as a single source."""
    if isinstance(source, _PATH):
        location = source if isinstance(source, Location) else Location.of(source, storage_options)
        if not (location.local or location.url.startswith("http") or ".zarr" in str(location)):
            with suppress(InputError):
                return listing.contents(location, (".npy", ".parquet", ".pq"))
    return []


def _raw_matrix(
    variable: Variable, origin: Origin, wanted: Features, options: ReadOptions, strict: bool | None
) -> Matrix:
    """Return a variable as a matrix with the `wanted` axes as columns."""
    columns = feature_axes(variable, origin, wanted)
    variable.check_chunks(strict, columns)
    ndim = len(variable.dims)
    remedy = ""
    if origin.locations:
        chosen = None if columns == feature_axes(variable, origin, None) else columns
        given = {"variable": origin.name, "features": chosen, **options.given()}
        headings = Axes.of(variable, [ndim - 1]).headings if options.given() else []
        remedy = _convert_command(str(origin.locations[0]), given, [*headings, *variable.dropped])
    rows = [axis for axis in range(ndim) if axis not in columns]
    source = variable.source(rows, columns, origin.description, remedy)
    samples, features = split_axes(variable, columns)
    samples, features = _usual(samples, not options.earlier), _usual(features.loaded(), True)
    positions = tuple(axis - ndim for axis in columns)
    recipe = Recipe(
        features,
        # Other sources of the same cells will not have them in columns.
        (-1,) if variable.samples_in_columns and wanted is None else positions,
        variable=origin.name,
        dropped=variable.dropped,
        history=recipes.History(log_base=variable.log_base, units=variable.units),
        usual=features.keep,
    )
    return Matrix(source, samples, recipe, origin)


def _usual(axes: Axes, leave_out: bool) -> Axes:
    """Turn the flags of the places that a source leaves out by default into a mask."""
    if (flags := axes.labels(LEFT_OUT)) is None:
        return axes
    axes = replace(axes, coordinates={n: c for n, c in axes.coordinates.items() if n != LEFT_OUT})
    return axes.narrowed(flags == 0) if leave_out and not flags.all() else axes


def _convert_command(path: str, options: Mapping[str, Any], headings: list[str]) -> str:
    """Return the command that converts a file, with `open_matrix`'s options as its flags."""

    def column(value: Any) -> str:
        # In a flag, 2 means the column headed "2" if there is one, but 02 is always a position.
        value = {True: 0, False: "none"}[value] if isinstance(value, bool) else value
        return f"0{value}" if isinstance(value, int) and str(value) in headings else str(value)

    words = ["mvca-dask", "convert", path, "-o", "converted.zarr"]
    for name, value in options.items():
        if name == "header":
            words.append("--header" if value else "--no-header")
        elif value is not None:
            values = [value] if isinstance(value, str | int) else value
            text = ",".join(map(column if name in ("row_names", "drop_columns") else str, values))
            if text:
                words += [f"--{name.replace('_', '-')}", "tab" if text == "\t" else text]
    return shlex.join(words)


def _holds_counts(matrix: Matrix) -> bool:
    """Look at a few rows, since an AnnData's uns['log1p'] stays when counts are put back in X."""
    rows = matrix._dataset.source.read(slice(0, min(16, matrix.shape[0])))
    values = statistics.stored_values(rows)
    return not np.any(np.floor(values) < values)


def _check_logs(recipe: Recipe, variable: Variable, matrix: Matrix, owner: str) -> None:
    """Refuse an AnnData whose values are logged where the fit's were not, or the reverse."""
    expects_logs = False if recipe.has(Log1p) else recipe.history.logged
    source = matrix._origin.description
    if variable.logged and expects_logs is False and not _holds_counts(matrix):
        reason = f"{source} {recipes.LOGGED}, but {owner} takes raw values."
        raise InputError(f"{reason} {recipes.CHOOSE_LAYER}")
    # Logged values that were copied to another AnnData have no uns['log1p'], so look at them.
    if expects_logs and _holds_counts(matrix):
        raise InputError(
            f"{source} holds counts, but {owner} was fitted to logged values. Prepare it as the "
            "fit's source was, or give variable='X' (--variable X) to take it as it is."
        )
    if expects_logs:
        recipes.check_bases({owner: recipe.history.log_base, source: variable.log_base})


def feature_axes(variable: Variable, origin: Origin, features: Features) -> tuple[int, ...]:
    """Return the positions of the axes that become columns."""
    ndim = len(variable.shape)
    if ndim < 2:
        raise InputError(
            f"Expected at least 2 dimensions, but {origin.description} has the shape "
            f"{variable.shape}. Reshape your data to have a row for each sample."
        )
    if features is None:
        usual = (0,) if variable.samples_in_columns else variable.feature_axes
        return tuple(axis % ndim for axis in usual)
    dims, axes = variable.dims, []
    for axis in [features] if isinstance(features, Integral | int | str) else features:
        if axis in dims:
            axes.append(dims.index(axis))
        elif str(axis).removeprefix("-").isdecimal() and -ndim <= int(axis) < ndim:
            axes.append(int(axis) % ndim)
        else:
            named = "" if dims == unnamed_dims(ndim) else f", and its axes are {', '.join(dims)}"
            raise InputError(
                f"features names the axis {axis!r}, which {origin.description} does not have. "
                f"Its shape is {shape_text(variable.shape)}{named}."
            )
    if not 0 < len(set(axes)) == len(axes) < ndim:
        raise InputError(
            f"features must name some of the {ndim} axes, each once, and leave at least one "
            f"for the rows, which {features!r} does not."
        )
    return tuple(axes)


def _features_like(variable: Variable, recipe: Recipe) -> Features:
    """Return the axes of a new source that correspond to a fit's columns.

    They are found by the axes' names, or else by the labels along them, or else by position.
    """
    dims = variable.dims
    if set(recipe.raw.dims) < set(dims):
        return recipe.raw.dims
    turned = variable.samples_in_columns and recipe.history.reading > 1
    if (recipe.by_name or turned) and len(dims) == 2 and is_named(recipe.raw):
        sides = [Axes.of(variable, [axis]) for axis in (0, 1)]
        shared = [index_of(s).isin(index_of(recipe.raw)).sum() if is_named(s) else 0 for s in sides]
        if shared[0] != shared[1]:
            return int(shared[1] > shared[0])
    if turned and variable.shape[0] == recipe.raw.size:
        return 0
    if len(dims) > len(recipe.positions) and -min(recipe.positions) <= len(dims):
        return recipe.positions
    return -1


def split_axes(variable: Variable, columns: Sequence[int]) -> tuple[Axes, Axes]:
    """Return the axes of the rows and of the columns. Unnamed ones are named for their role."""

    def side(positions: Sequence[int], role: str) -> Axes:
        axes = Axes.of(variable, positions)
        if variable.dims != unnamed_dims(len(variable.dims)):
            return axes
        names = [role] if len(positions) == 1 else [f"{role}_{i}" for i in range(len(positions))]
        return axes.renamed(dict(zip(axes.dims, names, strict=True)))

    rows = [axis for axis in range(len(variable.dims)) if axis not in columns]
    return side(rows, "sample"), side(columns, "feature")

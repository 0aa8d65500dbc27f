"""Open any source as a matrix: afresh, or with the columns and steps of a fitted model."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.errors import FitWarning, InputError, NoRowsError
from mvca_dask._core.limits import check_limit
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats import ReadOptions, listing
from mvca_dask._formats.labelled import as_first_read
from mvca_dask._matrix import recipe as recipes
from mvca_dask._matrix import statistics
from mvca_dask._matrix.aligned import apply_mask, column_values
from mvca_dask._matrix.layout import (
    FRAME,
    Features,
    as_one_row,
    asks_for_frames,
    features_like,
    grid_axes,
    raw_matrix,
)
from mvca_dask._matrix.matching import is_named, listed
from mvca_dask._matrix.matrix import Matrix, revised, with_notes, with_steps
from mvca_dask._matrix.origin import Origin, open_variable
from mvca_dask._matrix.recipe import Log1p, Normalize, Recipe, ScaleColumns
from mvca_dask._matrix.stacking import as_frames, in_columns_of, side_by_side, stack
from mvca_dask._sources.location import Location, many_at_once, redact
from mvca_dask._sources.variable import Coordinate, Variable, as_labels

_PATH = (str, os.PathLike, Location)
#: What may be done about the columns that new data lacks.
MISSING = ("raise", "zero", "always-zero")
#: What a source is taken to need while it waits to be stacked: the names of 30,000 columns.
_OPENED_BYTES = 2**22


def open_matrix(
    source: Any,
    *,
    join: str = "exact",
    variable: str | Sequence[str] | None = None,
    features: Features = None,
    feature_names: Any = None,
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
    variable : str or a sequence of them, optional
        The array to read, where the source holds several. Several that have the same rows are set
        side by side.
    features : int, str or a sequence of them, optional
        The axes that become columns, by position or name. By default the last, so 0 transposes a
        table. The other axes become rows, in C order. Of several files, all the axes give a row
        for each file, and "frame" gives a column for each.
    feature_names : sequence of str, or path, optional
        A name for each of the source's columns, or a text file with one on each line.
    mask : array or path, optional
        True, or non-zero, for what is kept. It has the shape of the rows or of the columns.
        Several sources may have a list or a glob of masks, one each.
    dropna : {"rows", "columns", "empty"}, optional
        Leave out the rows, or the columns, that have a missing value. "empty" leaves out the rows
        and the columns that have no value at all. Either reads the data once.
    feature_scale : array or path, optional
        A factor for each column, which changes its units. To weigh columns, give `fit` a
        `feature_weight`.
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
        The columns of a table to leave out, by name or position. `Matrix.row_annotation` still
        reads them, but no copy, export or model has them.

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
    if dropna not in (None, "rows", "columns", "empty"):
        raise InputError(f"dropna must be 'rows', 'columns' or 'empty', not {dropna!r}.")
    steps: list[recipes.Step] = []
    if normalize is not None:
        steps.append(Normalize(normalize, 1.0 if row_total is None else float(row_total)))
    elif row_total is not None:
        raise InputError("row_total has no effect without normalize='l1' or 'l2'.")
    if log1p:
        steps.append(Log1p())
    options = ReadOptions(delimiter, decimal, header, skip_rows, encoding, row_names, drop_columns)
    if isinstance(source, Matrix):
        others = [variable, features, feature_names, mask, dropna, feature_scale]
        others += [storage_options, strict]
        if steps or options.given() or join != "exact" or any(o is not None for o in others):
            raise InputError("This Matrix is open already. Give every option with its source.")
        return source

    if isinstance(feature_names, str | os.PathLike):
        with Location.of(feature_names).explaining("read"):
            feature_names = Path(feature_names).read_text("utf-8-sig").rstrip("\n").split("\n")

    def open_one(one: Any, n_sources: int) -> Matrix:
        opening = partial(open_variable, one, options=options, storage_options=storage_options)
        if not isinstance(variable, str | None):
            matrix = _of_variables(opening, variable, features, options, strict, n_sources)
            return _with_names(matrix, feature_names)
        found, origin = opening(variable)
        by_default = features is None and n_sources > 1 and bool(grid_axes(found, origin))
        if by_default or (n_sources and asks_for_frames(found, features)):
            # Volumes and pictures become the frames of one image, and maps of a day its rows.
            is_map = "time" in found.coordinates or not {"x", "y"} <= set(found.dims)
            is_frame = not (by_default and is_map)
            matrix = as_one_row(found, origin, options, strict, is_frame=is_frame)
        else:
            matrix = raw_matrix(found, origin, features, options, strict, one_row=n_sources > 0)
        if found.logged is not None and not variable:
            logged = found.logged and not _holds_counts(matrix)
            facts = {"logged": logged, "log_base": found.log_base if logged else None}
            matrix = revised(matrix, history=matrix._recipe.noting(**facts).history)
        return _with_names(with_notes(matrix, one), feature_names)

    matrix = _without_missing(_open_all(source, open_one, join, mask, storage_options), dropna)
    if feature_scale is not None:
        factors = column_values(feature_scale, matrix, "feature_scale", storage_options)
        steps.insert(0, ScaleColumns(factors))
        matrix = revised(matrix, scaled_unevenly=len(np.unique(abs(factors[factors != 0]))) > 1)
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
    variable: str | Sequence[str] | None = None,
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
    if dropna not in (None, "rows", "empty"):
        raise InputError("The columns are those of the fit, so dropna must be 'rows' or 'empty'.")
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
        whole = in_columns_of(recipe, whole, owner, missing)
        # The first rules saw no names in the files of anndata 0.14, and stacked them by position.
        if options.earlier and recipe.variable == "X" and not is_named(recipe.raw):
            return revised(whole, raw=replace(recipe.raw, keep=None))
        return whole

    def open_one(one: Any, n_sources: int) -> Matrix:
        opening = partial(open_variable, one, options=options, storage_options=storage_options)
        # By the first rules a Cell Ranger folder gave every type of feature, as "matrix" does.
        names = (
            (recipe.variable or ("matrix" if options.earlier else None))
            if variable is None
            else variable
        )
        first = names if isinstance(names, str | None) else next(iter(names), None)
        found, origin = opening(None, preferred=first) if variable is None else opening(first)
        # A single array may stand for a fit's variables, with their columns side by side already.
        if not isinstance(names, str | None) and origin.name is not None:
            known = dict.fromkeys((*recipe.raw.dims, *recipe.raw.coordinates))
            dims = [dim for dim in known if dim in found.dims]
            usual = dims if len(dims) == len(recipe.positions) else recipe.positions
            axes = usual if features is None else features
            return in_columns(_of_variables(opening, names, axes, options, strict, 1))
        found = as_first_read(found) if options.earlier else found
        is_frame = n_sources > 0 and asks_for_frames(found, features)
        if features is None and n_sources and recipe.raw.dims == (FRAME,):
            like_fit = recipe.history.file_per_frame and n_sources == recipe.raw.size
            is_frame = like_fit or bool(grid_axes(found, origin))
        if is_frame:
            return as_one_row(found, origin, options, strict, is_frame=True)
        wanted = features_like(found, recipe, n_sources > 0) if features is None else features
        matrix = raw_matrix(found, origin, wanted, options, strict, one_row=True)
        if found.logged is not None and variable is None:
            _check_logs(recipe, found, matrix, owner)
        return in_columns(with_notes(matrix, one))

    if isinstance(source, Matrix):
        matrix = in_columns(source)
    else:
        matrix = _open_all(source, open_one, "exact", mask, storage_options)
        if matrix._recipe.raw.keep is not None and not matrix._recipe.raw.keeps_same(recipe.raw):
            raise InputError("The columns are those of the fit, so a mask can only choose rows.")
        if matrix._recipe.history.file_per_frame:  # Only the whole stack has its columns.
            matrix = in_columns(matrix)
    matrix = revised(matrix, raw=replace(matrix._recipe.raw, keep=recipe.raw.keep))
    matrix = _without_missing(matrix, dropna, keep_columns=True)
    history = replace(matrix._recipe.history, reading=recipe.history.reading)
    return revised(matrix, steps=recipe.steps, by_name=recipe.by_name, history=history)


def _of_variables(
    opening: Callable[[str], tuple[Variable, Origin]],
    names: Sequence[str],
    features: Features,
    options: ReadOptions,
    strict: bool | None,
    n_sources: int,
) -> Matrix:
    """Open variables side by side. `features` may name axes that only some of them have."""
    names = np.ravel(names).tolist()
    if not 0 < len(set(names)) == len(names):
        raise InputError(f"variable must name different arrays, which {names} does not.")
    found = {name: opening(name) for name in names}
    if features is None and n_sources > 1:  # As with one variable, each file's map is a row.
        grid = [v.dims[axis] for v, origin in found.values() for axis in grid_axes(v, origin)]
        features = list(dict.fromkeys(grid)) or None
    every_dim = {dim for variable, _ in found.values() for dim in variable.dims}
    matrices: dict[str, Matrix] = {}
    for name, (variable, origin) in found.items():
        dims, own = variable.dims, features
        if matrices and set(rows := matrices[names[0]]._samples.dims) < set(dims):
            # The same axes as in the first variable come in the same order.
            first = [dim for dim in matrices[names[0]]._recipe.raw.dims if dim in dims]
            own = [*(dim for dim in dims if dim not in (*rows, *first)), *first]
        elif isinstance(features, list | tuple):
            own = [axis for axis in features if axis in dims or axis not in every_dim]
        matrices[name] = raw_matrix(variable, origin, own, options, strict, one_row=n_sources > 0)
    described = origin.description.removesuffix(f" ({origin.name})")
    return side_by_side(matrices, f"{described} ({', '.join(names)})")


def _with_names(matrix: Matrix, names: Any) -> Matrix:
    if names is None:
        return matrix
    columns, labels = matrix._recipe.raw, np.asarray(names, object)
    if labels.shape != columns.shape or labels.ndim != 1:
        raise InputError(
            f"feature_names must list a name for each column of one axis. It has the shape "
            f"{labels.shape}, and the columns have {columns.shape}."
        )
    named = {**columns.coordinates, columns.dims[0]: Coordinate(columns.dims, as_labels(labels))}
    return revised(matrix, raw=replace(columns, coordinates=named, counted=False), by_name=True)


def _is_raw(matrix: Matrix) -> bool:
    return not matrix._recipe.steps and matrix._recipe.raw.keep is matrix._recipe.usual


def _without_missing(matrix: Matrix, dropna: str | None, *, keep_columns: bool = False) -> Matrix:
    if dropna is None or matrix._dataset.source.dtype.kind != "f":
        return matrix
    rows, columns = statistics.complete(matrix._dataset, dropna, keep_columns=keep_columns)
    return revised(matrix, matrix._samples.narrowed(rows), raw=matrix._recipe.raw.narrowed(columns))


def _open_all(
    source: Any,
    open_one: Callable[[Any, int], Matrix],
    join: str,
    mask: Any,
    storage_options: Mapping[str, Any] | None,
) -> Matrix:
    """Open one source or a stack. `open_one` is told how many are stacked, which may be 0."""
    found = sources_in(source, storage_options)
    if not found.sources:
        try:
            matrix = open_one(source, 0)
        except InputError:
            if not (found := remote_folder(source, storage_options)).sources:
                raise
    if found.unread:
        warnings.warn(
            f"{listed(found.unread)} may hold data, but will not be read. `mvca-dask info` says "
            "why. Name the sources that are wanted with a glob or a list.",
            FitWarning,
            stacklevel=3,
        )
    if not (sources := found.sources):
        return matrix if mask is None else apply_mask(matrix, mask, storage_options)
    check_limit("files", len(sources), "The stack")
    masks = sources_in(mask, storage_options).sources or None
    if masks is None and isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
        masks = list(mask)
    if masks is not None and len(masks) != len(sources):
        raise InputError(f"There are {len(sources)} sources, but {len(masks)} masks.")

    def masked(part: Matrix, its_mask: Any) -> Matrix:
        try:
            return apply_mask(part, its_mask, storage_options)
        except InputError as error:
            raise InputError(f"{part._origin.description}: {error}") from None

    def open_with_rows(number: int) -> tuple[int, Matrix] | None:
        with suppress(NoRowsError):  # Spark and Dask write shards that have no rows.
            return number, open_one(sources[number], len(sources))
        return None

    # Sources are opened in groups that fit the budget, and only as the stack asks for them.
    remote = all(isinstance(one, Location) and not one.local for one in sources)
    numbers, size = range(len(sources)), memory_budget() // _OPENED_BYTES + 1
    groups = (numbers[start : start + size] for start in numbers[::size])
    rest = (part for some in groups for part in many_at_once(open_with_rows, some, remote) if part)
    # If no source has rows, opening the first again raises the error that says so.
    number, first = next(rest, None) or (0, open_one(sources[0], len(sources)))
    parts = chain([(number, first)], rest)
    if mask is not None and masks is None and len(first._samples.dims) > 1 and first.shape[0] > 1:
        masks = [mask] * len(sources)  # Images on one grid share a mask.
    named = redact(str(source)) if isinstance(source, _PATH) else "a list"
    description = f"{named} of {len(sources):,} sources"
    matrices = (part if masks is None else masked(part, masks[i]) for i, part in parts)
    matrix = stack(matrices, join, description)
    if first._recipe.history.file_per_frame:
        matrix = as_frames(matrix)
    return matrix if masks or mask is None else apply_mask(matrix, mask, storage_options)


def is_list_of_sources(source: Any) -> bool:
    """Return whether a list is to be stacked. NumPy arrays of one shape make one array instead."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if any(isinstance(item, _PATH) or hasattr(item, "data_vars") for item in source):
        return True
    shapes = {getattr(item, "shape", ()) for item in source}
    plain = all(isinstance(item, np.ndarray) for item in source) and len(shapes) == 1
    return not plain and min(map(len, shapes)) > 1


def sources_in(source: Any, storage_options: Mapping[str, Any] | None) -> listing.Listing:
    """List a list, a glob or a folder on a disk. The listing of a single source has no sources."""

    def items_of(item: Any) -> list[Any]:
        if is_list_of_sources(item):
            return [one for inner in item for one in items_of(inner)]
        return [Location.of(item, storage_options) if isinstance(item, str | os.PathLike) else item]

    if not (isinstance(source, _PATH) or is_list_of_sources(source)):
        return listing.Listing()
    check_limit("files", 1 if isinstance(source, _PATH) else len(source), "The list")
    found = listing.find(items := items_of(source))
    if isinstance(source, _PATH) and found.sources == items:
        return replace(found, sources=[])
    # A folder without any data may be an unfinished store, which zarr's reader explains.
    if not found.sources and (found.unread or len(items) > 1 or not items[0].path.is_dir()):
        names = (found.unread or list(found.reasons))[:3]
        reasons = "".join(f" {name} is passed over: {found.reasons[name]}." for name in names)
        raise InputError(
            f"{items[0]} holds nothing that is read.{reasons} Name the sources with a list or a "
            "glob, such as 'study/*/*.csv'."
        )
    return found


def remote_folder(source: Any, storage_options: Mapping[str, Any] | None) -> listing.Listing:
    """List the files under a URL, unless it is a single source."""
    if isinstance(source, _PATH):
        location = source if isinstance(source, Location) else Location.of(source, storage_options)
        if not (location.local or location.url.startswith("http") or ".zarr" in str(location)):
            with suppress(InputError):
                if (found := listing.find([location], remote_folder=True)).sources != [location]:
                    return found
    return listing.Listing()


def _holds_counts(matrix: Matrix) -> bool:
    """Look at a few rows, since an AnnData's uns['log1p'] stays when counts are put back in X."""
    rows = matrix._dataset.source.read(slice(0, min(16, matrix.shape[0])))
    values = statistics.stored_values(rows)
    return not np.any(np.floor(values) < values)


def _check_logs(recipe: Recipe, variable: Variable, matrix: Matrix, owner: str) -> None:
    """Refuse an AnnData whose values are logged where the fit's were not, or the reverse."""
    expects_logs = False if recipe.takes_counts else recipe.history.logged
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
        recipes.check_bases({recipe.history.log_base: owner, variable.log_base: source})

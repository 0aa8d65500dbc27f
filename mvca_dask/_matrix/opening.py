"""Open any source as a matrix, and prepare it in the way that a fit's was.

Leaving out the rows, or the columns, that have a missing value.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import MAIN, Rule
from mvca_dask._engine.session import reduce_rows
from mvca_dask._formats.options import ReadOptions
from mvca_dask._matrix import stacking
from mvca_dask._matrix.aligned import apply_mask, column_values
from mvca_dask._matrix.lineage import with_lineage
from mvca_dask._matrix.matching import check_columns, index_of, is_named, listed, places_of
from mvca_dask._matrix.matrix import Matrix, revised
from mvca_dask._matrix.origin import Origin, open_variable
from mvca_dask._matrix.recipe import CHOOSE_LAYER, LOGGED, Recipe
from mvca_dask._matrix.splitting import as_raw_matrix, feature_axes, feature_axes_like
from mvca_dask._matrix.steps import Scaling
from mvca_dask._sources.location import redact
from mvca_dask._sources.stack import Part, Stack
from mvca_dask._sources.variable import Variable

KEEP_GAPS = "PCA and NMF can fit around gaps, with missing='ignore'."


def without_missing(matrix: Matrix, side: str) -> Matrix:
    if matrix._dataset.source.dtype.kind != "f":
        return matrix
    n_rows, n_columns = matrix.shape
    dataset = replace(matrix._dataset, rules={MAIN: Rule(missing=True)})
    needs = Needs(summary=8 * n_columns, row=1 if matrix._dataset.source.sparse else n_columns)
    phase = "finding missing values"
    if side == "columns":
        gaps = reduce_rows(dataset, Reduction(_gaps_by_column, phase=phase), needs)
        keep, n_gaps = gaps == 0, gaps.sum()
    else:
        packed = reduce_rows(dataset, Reduction(_rows_with_nan, phase=phase), needs)
        keep = ~np.concatenate([np.unpackbits(bits, count=n).view(bool) for bits, n, _ in packed])
        n_gaps = sum(count for _, _, count in packed)
    if not keep.any():
        other = "columns" if side == "rows" else "rows"
        raise InputError(
            f"All {n_rows if side == 'rows' else n_columns} {side} have a missing value, so "
            f"dropna={side!r} leaves none. Try dropna={other!r}, or a mask. {KEEP_GAPS}"
        )
    # Land in a map of the sea is no loss, however much of it there is.
    if 2 * keep.mean() * n_rows * n_columns < n_rows * n_columns - n_gaps:
        warnings.warn(
            f"dropna={side!r} keeps only {keep.sum():,} of {len(keep):,} {side}, and so drops most "
            f"of the values that are known. {KEEP_GAPS}",
            FitWarning,
            stacklevel=3,
        )
    if side == "rows":
        return revised(matrix, matrix._samples.narrowed(keep))
    return revised(matrix, raw=matrix._recipe.raw.narrowed(keep))


def _gaps_by_column(block: Block) -> Array:
    rows = block.rows
    if sp.issparse(rows):
        return np.bincount(rows.indices[np.isnan(rows.data)], minlength=rows.shape[1])
    return np.asarray(np.isnan(rows).sum(axis=0))


def _rows_with_nan(block: Block) -> list[tuple[Array, int, int]]:
    """Return a bit for each row, the count of them, and that of the gaps."""
    rows = block.rows
    gaps = np.isnan(rows.data if sp.issparse(rows) else rows)
    missing = np.isnan(rows.sum(axis=1)) if sp.issparse(rows) else gaps.any(axis=1)
    return [(np.packbits(missing), len(block), int(gaps.sum()))]


#: What may be done about the columns that new data lacks.
MISSING = ("raise", "zero", "always-zero")
# Logged values of a few cells are never all whole numbers.
_ROWS_LOOKED_AT = 16


def open_matrix(
    source: Any,
    *,
    join: str = "exact",
    variable: str | None = None,
    features: int | str | Sequence[int | str] | None = None,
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

    The steps run in this order: `mask`, `dropna`, `feature_scale`, `normalize`, `log1p`. A model
    that is fitted to the matrix chooses and scales the columns of a raw source in the same way.

    Parameters
    ----------
    source : path, URL or array, or several
        A zarr store, a file in one of the manual's formats, or an object of NumPy, SciPy, dask,
        zarr, pandas, xarray, anndata, h5py or nibabel. A list, a glob or a folder of them is
        stacked by rows, and never copied.
    join : {"exact", "inner", "outer"}, default "exact"
        The named columns of several sources must be the same, in any order; or are those of all;
        or of any, where an absent one is 0 in sparse data and NaN in dense.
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
        By default it is refused where no stored row is all fill, as the store is then unfinished.
    delimiter : str, optional
        What separates the cells of a CSV file. This and the next three are found out by default.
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

    Returns
    -------
    Matrix

    Examples
    --------
    >>> import numpy as np
    >>> scan = np.ones((4, 4, 3, 10))
    >>> open_matrix(scan).shape
    (48, 10)
    >>> open_matrix(scan, features=(0, 1, 2)).shape
    (10, 48)
    """
    if dropna not in (None, "rows", "columns"):
        raise InputError(f"dropna must be 'rows' or 'columns', not {dropna!r}.")
    if row_total is not None and normalize is None:
        raise InputError("row_total has no effect without normalize='l1' or 'l2'.")
    scaling = Scaling(None, normalize, 1.0 if row_total is None else float(row_total), bool(log1p))
    options = ReadOptions(delimiter, decimal, header, skip_rows, encoding, row_names, drop_columns)
    if isinstance(source, Matrix):
        steps = (variable, features, mask, dropna, feature_scale, storage_options)
        unchanged = all(step is None for step in steps) and (options, join) == (
            ReadOptions(),
            "exact",
        )
        if unchanged and strict is None and not scaling.changes_values:
            return source
        raise InputError("This Matrix is open already. Give every option with its source.")

    def open_one(one: Any, stacked: bool) -> Matrix:
        found, origin = open_variable(one, variable, options, storage_options)
        turned = stacked and found.on_its_side and features is None
        columns = feature_axes(found, origin, 0 if turned else features)
        found.check_chunks(strict, columns)
        matrix = as_raw_matrix(found, origin, columns, options)
        return with_lineage(matrix if variable else _noting_logs(matrix, found), one)

    matrix = _opened(source, open_one, join, mask, storage_options)
    if dropna is not None:
        matrix = without_missing(matrix, dropna)
    if feature_scale is not None:
        factors = column_values(feature_scale, matrix, "feature_scale", storage_options)
        scaling = replace(scaling, feature_scale=factors)
    return revised(matrix, steps=(scaling,)) if scaling.changes_values else matrix


def _opened(
    source: Any,
    open_one: Callable[[Any, bool], Matrix],
    join: str,
    mask: Any,
    storage_options: Mapping[str, Any] | None,
    finish: Callable[[Matrix], Matrix] = lambda matrix: matrix,
) -> Matrix:
    """Open one source or a stack, and mask it. Each source goes through `finish`."""
    if join not in stacking.JOINS:
        raise InputError(f"join must be 'exact', 'inner' or 'outer', not {join!r}.")
    if (sources := stacking.sources_in(source, storage_options)) is None:
        try:
            matrix = open_one(source, False)
        except InputError:
            if not (sources := stacking.remote_sources_in(source, storage_options)):
                raise
        else:
            matrix = finish(matrix)
            return matrix if mask is None else apply_mask(matrix, mask, storage_options)
    masks = stacking.sources_in(mask, storage_options)
    if masks is None and isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
        masks = list(mask)
    if masks is not None and len(masks) != len(sources):
        raise InputError(f"There are {len(sources)} sources, but {len(masks)} masks.")
    shared = mask is not None and masks is None

    def open_part(number: int) -> Matrix:
        nonlocal shared, masks
        part = finish(open_one(sources[number], True))
        if shared and len(part._samples.dims) > 1:  # One mask for images on one grid.
            shared, masks = False, [mask] * len(sources)
        try:
            return part if masks is None else apply_mask(part, masks[number], storage_options)
        except InputError as error:
            raise InputError(f"{part._origin.description}: {error}") from None

    named = redact(str(source)) if stacking.is_path(source) else "a list"
    matrix = stacking.stack(sources, open_part, join, f"{named} of {len(sources):,} sources")
    return apply_mask(matrix, mask, storage_options) if shared else matrix


def as_matrix(X: Any, recipe: Recipe | None = None, *, owner: str = "the model") -> Matrix:
    """Return a matrix for whatever an estimator is given. `owner` is its name in messages.

    With a fit's recipe, a raw source is prepared by it, and a `Matrix` must already be.
    """
    if recipe is None:
        return X if isinstance(X, Matrix) else open_matrix(X)
    if isinstance(X, Matrix) and not (recipe.by_name and _is_raw(X)):
        recipe.check_prepared(X._recipe, owner)
        return X
    return open_like(X, recipe, owner=owner)


def open_like(
    source: Any,
    recipe: Recipe,
    *,
    owner: str = "the model",
    variable: str | None = None,
    features: int | str | Sequence[int | str] | None = None,
    mask: Any = None,
    dropna: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    strict: bool | None = None,
    missing: str | None = None,
    **table: Any,
) -> Matrix:
    """Open a raw source with a fit's columns and steps. The options are `open_matrix`'s.

    With `missing`, names are matched even if the recipe does not ask for that.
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
    )

    def open_one(one: Any, stacked: bool) -> Matrix:
        found, origin = open_variable(
            one, variable, options, storage_options, preferred=recipe.variable
        )
        columns = columns_of(found, origin)
        found.check_chunks(strict, columns)
        matrix = as_raw_matrix(found, origin, columns, options)
        if variable is None:
            _check_logs(recipe, _noting_logs(matrix, found), owner)
        return with_lineage(matrix, one)

    def columns_of(found: Variable, origin: Origin) -> tuple[int, ...]:
        if features is None:
            return feature_axes_like(found, origin, recipe)
        return feature_axes(found, origin, features)

    def matched(matrix: Matrix) -> Matrix:
        return _in_columns_of(recipe, matrix, owner, missing)

    if isinstance(source, Matrix):
        matrix = matched(source)
    else:
        matrix = _opened(source, open_one, "exact", mask, storage_options, matched)
    masked = matrix._recipe.raw.keep
    if masked is not None and not np.array_equal(masked, np.asarray(recipe.raw.keep)):
        raise InputError("The columns are those of the fit, so a mask can only choose rows.")
    matrix = revised(matrix, raw=replace(matrix._recipe.raw, keep=recipe.raw.keep))
    if dropna is not None:
        matrix = without_missing(matrix, dropna)
    return revised(matrix, steps=recipe.steps, by_name=recipe.by_name)


def _is_raw(matrix: Matrix) -> bool:
    return not matrix._recipe.steps and matrix._recipe.raw.keep is None


def _in_columns_of(recipe: Recipe, matrix: Matrix, owner: str, missing: str | None) -> Matrix:
    """Return a raw matrix in the columns that a fit's source had, or refuse it."""
    fitted, given, origin = recipe.raw, matrix._recipe.raw, matrix._origin
    if not (recipe.by_name and is_named(fitted) and is_named(given)):
        if origin.locations and matrix.shape[0] == fitted.size != matrix.shape[1]:
            raise InputError(
                f"{origin.description} has {matrix.shape[1]} features, but {owner} is expecting "
                f"{matrix.shape[0]}, as many as it has rows. If it lies the other way round, "
                "choose the columns' axes with `features` (--features 0 transposes a table)."
            )
        check_columns(fitted, given, owner)
        return matrix
    wanted = index_of(fitted)
    places = places_of(wanted, index_of(given), origin.description, fitted.keep)
    if places is None:
        return matrix
    absent = wanted[(places < 0) & (True if fitted.keep is None else fitted.keep)]
    if len(absent) == fitted.n_kept:
        raise InputError(f"{origin.description} has none of the columns of {owner}.")
    if len(absent) and missing in (None, "raise"):
        raise InputError(
            f"{origin.description} lacks {len(absent):,} of the columns of {owner}: "
            f"{listed(absent)}. align(X, missing='zero') (--missing zero) fills them with zeros."
        )
    if missing == "zero" and (share := _absent_share(recipe, absent)) > 0.5:
        raise InputError(
            f"{origin.description} lacks {share:.0%} of the columns that {owner} uses, such as "
            f"{listed(absent)}, so zeros would decide the result. Check that the names are of one "
            "kind, or fit to the shared columns. If what is absent really is zero, as words that "
            "never occur are, give missing='always-zero' (--missing always-zero)."
        )
    source = Stack([Part(matrix._dataset.source, places)], fitted.size)
    own = replace(matrix._recipe, raw=replace(fitted, keep=None))
    return Matrix(source, matrix._samples, own, origin)


def _absent_share(recipe: Recipe, absent: Any) -> float:
    """Return the share of a model's columns that is absent, or of those behind its rows' norms."""
    used = float(index_of(recipe.features.kept()).isin(absent).mean())
    normalized = any(step.normalize for step in recipe.scalings)
    return max(used, len(absent) / recipe.raw.n_kept) if normalized else used


def _noting_logs(matrix: Matrix, found: Variable) -> Matrix:
    """Note whether an AnnData's X is logged. What `uns` says outlives counts that are put back."""
    if found.logged is None:
        return matrix
    logged = found.logged and not _holds_counts(matrix)
    return revised(matrix, history=replace(matrix._recipe.history, logged=logged))


def _holds_counts(matrix: Matrix) -> bool:
    rows = matrix._dataset.source.read(slice(0, min(_ROWS_LOOKED_AT, matrix.shape[0])))
    values = rows.data if sp.issparse(rows) else rows
    return not np.any(np.floor(values) < values)


def _check_logs(recipe: Recipe, matrix: Matrix, owner: str) -> None:
    """Refuse an AnnData whose values are logged where the fit's were not, or the reverse."""
    takes_logs = False if any(step.log1p for step in recipe.scalings) else recipe.history.logged
    logged, source = matrix._recipe.history.logged, matrix._origin.description
    if logged and takes_logs is False:
        raise InputError(f"{source} {LOGGED}, but {owner} takes raw values. {CHOOSE_LAYER}")
    # Logged values lose their note when they are copied to another AnnData.
    if takes_logs and logged is False and _holds_counts(matrix):
        raise InputError(
            f"{source} holds counts, but {owner} was fitted to logged values. Prepare it as the "
            "fit's source was, or give variable='X' (--variable X) to take it as it is."
        )

"""Joining sources below or beside each other, and giving new data a fit's columns by name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Source
from mvca_dask._core.errors import InputError
from mvca_dask._core.limits import check_limit
from mvca_dask._matrix import annotations
from mvca_dask._matrix.annotations import SOURCE
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.layout import FRAME
from mvca_dask._matrix.matching import (
    check_aligned,
    check_columns,
    index_of,
    is_named,
    listed,
    places_of,
)
from mvca_dask._matrix.matrix import Matrix, revised
from mvca_dask._matrix.origin import File, Origin
from mvca_dask._matrix.recipe import CHOOSE_LAYER, LOGGED, History, Normalize, Recipe, check_bases
from mvca_dask._matrix.units import each_unit, in_common_units, value_factors
from mvca_dask._sources.stack import Joined, Part, SideBySide, Spread, Stack
from mvca_dask._sources.variable import Box, Coordinate, Variable, is_text, read_all, shape_text


def stack(matrices: Iterable[Matrix], join: str, description: str) -> Matrix:
    """Stack raw matrices by rows. They are taken one at a time, to bound their labels' memory."""
    files: list[File] = []
    # The matrices without the labels of their columns. `codes` has each one's column names, as
    # positions among the distinct names in `known`. Consecutive files with equal names share them.
    parts: list[Matrix] = []
    codes: list[Array | None] = []
    known = coded = last_names = None
    # The first matrix whose columns have names, or else the first of all.
    reference = None
    for number, matrix in enumerate(matrices):
        origin, columns = matrix._origin, matrix._recipe.raw
        name = str(origin.locations[0]) if origin.address else f"source {number}"
        if 0 in matrix._dataset.source.shape:
            raise InputError(f"{name} is empty. Leave it out.")
        own = index_of(columns) if is_named(columns) or join != "exact" else None
        if own is None and join != "exact":
            raise InputError(f"join={join!r} matches columns by name, and {name} has no names.")
        if reference is None:
            reference = matrix
        elif own is None:
            _check_like(reference._recipe.raw, columns, name, files[0].name)
        elif known is None:
            _check_like(columns, reference._recipe.raw, name, files[0].name)
            reference = matrix
        masked = any(one._recipe.raw.keep is not one._recipe.usual for one in (reference, matrix))
        if masked and not columns.keeps_same(reference._recipe.raw):
            raise InputError("A mask for each source chooses its rows, and cannot choose columns.")
        if own is not None and not own.equals(last_names):
            last_names, known = own, (own if known is None else known.append(own)).unique()
            coded = known.get_indexer(own).astype(np.int32)
        codes.append(None if own is None else coded)
        bare = Axes(
            columns.dims, columns.shape, annotations=columns.annotations, withheld=columns.withheld
        )
        parts.append(revised(matrix, raw=bare))
        files.append(File(name, matrix._samples, origin.geometry))
    assert reference is not None
    units, owner = _common_units([part._recipe.history for part in parts], files)
    check_limit("rows", sum(part._dataset.source.shape[0] for part in parts), description)
    columns, places = _joined_columns(reference._recipe.raw, known, codes, files, join)
    columns = annotations.of_joined_columns(columns, [p._recipe.raw for p in parts], places)
    keep = np.ones(columns.size, bool)
    for part, at in zip(parts, places, strict=True):
        if (flags := part._recipe.usual) is not None:  # Keep what every file that has it keeps.
            keep &= flags if at is None else np.asarray(flags)[at] | (at < 0)
    columns, usual = (columns, None) if keep.all() else (replace(columns, keep=keep), keep)
    recipe = replace(reference._recipe.noting(units=units), raw=columns, by_name=True, usual=usual)
    names = [str(reference._origin.name), *(file.name for file in files)]
    address = "\n".join(names) if all(part._origin.address for part in parts) else None
    locations = tuple(location for part in parts for location in part._origin.locations)
    origin = Origin(description, locations, address=address, files=tuple(files))
    stacked = [
        replace(_in_units(part, units, file.name, owner), columns=at)
        for part, file, at in zip(parts, files, places, strict=True)
    ]
    source = Stack(stacked, columns.size, np.nan)
    return Matrix(source, _joined_rows(files), recipe, origin)


def _common_units(histories: list[History], files: list[File]) -> tuple[str | None, str]:
    """Return the first units that are declared, and their file. Refuse unlike logarithms."""
    named = [(file.name, history) for file, history in zip(files, histories, strict=True)]
    kinds = {history.logged: name for name, history in named if history.logged is not None}
    if len(kinds) > 1:
        raise InputError(f"Of {' and '.join(kinds.values())}, only one {LOGGED}. {CHOOSE_LAYER}")
    check_bases({history.log_base: name for name, history in named if history.logged})
    every = {name: each_unit(history.units) for name, history in named}
    firsts = [next(filter(None, units), None) for units in zip_longest(*every.values())]
    return _as_lines(firsts), next((name for name, units in every.items() if any(units)), "")


def _as_lines(units: Sequence[str | None]) -> str | None:
    return "\n".join(unit or "-" for unit in units) if any(units) else None


def _in_units(matrix: Matrix, units: str | None, name: str, owner: str) -> Part:
    """Return a matrix's source with what converts its values to the `units` of `owner`."""
    source, own = matrix._dataset.source, matrix._recipe.history.units
    if len(set(factors := value_factors(own, units, name, owner))) == 1:
        return Part(source, factor=factors[0])
    if not isinstance(source, SideBySide):
        raise InputError(
            f"The values of {name} are in {each_unit(own)} and those of {owner} in "
            f"{each_unit(units)}. Pass the source of the variables, which are then converted."
        )
    return Part(source.scaled(factors))


class _Stacked(Variable):
    """A dense stack as a variable, so that it can be read by columns."""

    def __init__(self, source: Source) -> None:
        self._source, self.shape, self.dtype = source, source.shape, source.dtype
        self.chunks, self.chunk_bytes = source.grid, source.chunk_bytes

    def read(self, box: Box) -> Array:
        return np.asarray(self._source.read(*box))


def as_frames(matrix: Matrix) -> Matrix:
    """Transpose a stack that has a row for each file, as if the files were one image's frames."""
    source, rows, origin = matrix._dataset.source, matrix._samples, matrix._origin
    if source.sparse or source.shape[0] != len(origin.files):
        raise InputError(f"In {origin.description}, only some are a dense frame. Give `features`.")
    # New data has other files, so their names and dates cannot label the columns.
    labels = {name: c for name, c in rows.coordinates.items() if name not in (SOURCE, *rows.dims)}
    frames = replace(rows, coordinates=labels).renamed({rows.dims[0]: FRAME}).loaded()
    return Matrix(
        _Stacked(source).source([1], [0], origin.description),
        matrix._recipe.raw,
        replace(matrix._recipe, raw=frames, positions=(-1,), by_name=False, usual=None),
        replace(origin, geometry=origin.files[0].geometry, files=()),
    )


def _check_like(first: Axes, other: Axes, name: str, first_name: str) -> None:
    try:
        check_columns(first, other, first_name)
    except InputError as error:
        reason = str(error).replace(" was fitted to", " has").replace("the fit", "the first")
        raise InputError(f"{name} does not have the columns of {first_name}. {reason}") from None


def _joined_columns(
    first: Axes, known: Any, codes: list[Any], files: list[File], join: str
) -> tuple[Axes, list[Array | None]]:
    """Return the stack's columns, and their positions in each file (None if they are its own)."""
    named = {id(i): (i, file.name) for i, file in zip(codes, files, strict=True) if i is not None}
    if len(named) <= 1:
        return first, [None] * len(files)
    if unnamed := [f.name for i, f in zip(codes, files, strict=True) if i is None]:
        raise InputError(f"{unnamed[0]} has no names, and the others differ in their columns.")
    wanted, first_name = known[codes[0]], files[0].name
    for coded, name in list(named.values())[1:]:
        own = known[coded]
        if join == "inner" and not len(wanted := wanted[wanted.isin(own)]):
            raise InputError(f"{name} has none of the columns that the files before it share.")
        if join == "outer":
            wanted = wanted.append(own[~own.isin(wanted)])
        if join == "exact" and len(odd := wanted.symmetric_difference(own)):
            raise InputError(
                f"{name} does not have the columns of {first_name}: only one of them has "
                f"{listed(odd)}. join='inner' or 'outer' (--join) keeps the shared ones, or all."
            )
    maps = {key: places_of(wanted, known[own], name) for key, (own, name) in named.items()}
    places = [maps[id(coded)] for coded in codes]
    if wanted.equals(known[codes[0]]):
        return first, places
    (dim,) = first.dims
    labels = replace(first.coordinates[dim], values=wanted.to_numpy())
    return Axes((dim,), (len(wanted),), {dim: labels}), places


def _joined_rows(files: Sequence[File]) -> Axes:
    """Return one axis of all the rows, with the labels that every file has."""
    every, first = [file.samples for file in files], files[0].samples
    alike = all(axes.dims == first.dims for axes in every)
    dim = first.dims[0] if alike and len(first.dims) == 1 else "sample"
    names = [np.broadcast_to(np.array(f.name, object), f.samples.size) for f in files]
    coordinates = {SOURCE: Coordinate((dim,), Joined(names, object))}
    labels = [_flat_labels(axes, dim) for axes in every]
    for name in labels[0]:
        if all(name in own for own in labels):
            coordinates[_renamed(name)] = _end_to_end([own[name] for own in labels])
    size = sum(axes.size for axes in every)
    rows = annotations.joined(Axes((dim,), (size,), coordinates, _joined_masks(every)), every)
    about = {_renamed(name): values for name, values in rows.annotations.items()}
    return replace(rows, annotations=about, withheld=frozenset(map(_renamed, rows.withheld)))


def _renamed(name: str) -> str:
    return f"source_{name}" if name == SOURCE else name


def _joined_masks(every: Sequence[Axes]) -> Array | None:
    if all(axes.keep is None for axes in every):
        return None
    return np.concatenate([np.ones(a.size, bool) if a.keep is None else a.keep for a in every])


def _end_to_end(coordinates: Sequence[Coordinate]) -> Coordinate:
    common = in_common_units(coordinates)
    return replace(common[0], values=Joined([labels.values for labels in common]))


def side_by_side(matrices: Mapping[str, Matrix], description: str) -> Matrix:
    """Join raw matrices of the same rows, which are given by the names of their variables."""
    (first_name, first), *others = matrices.items()
    for name, other in others:
        ours, theirs = first._samples, other._samples
        reordered = ours.dims != theirs.dims and set(ours.dims) == set(theirs.dims)
        if reordered or ours.shape != theirs.shape:
            rows = [f"{shape_text(axes.shape)} ({', '.join(axes.dims)})" for axes in (ours, theirs)]
            raise InputError(
                f"In {description}, {first_name} has {rows[0]} rows and {name} has {rows[1]}, so "
                "they cannot be joined. Name all their other axes in `features` (--features)."
            )
        check_aligned(ours, theirs, name, strict=True)
    every = {name: matrix._recipe.raw for name, matrix in matrices.items()}
    columns = _columns_side_by_side(every)
    history = History(units=_as_lines([m._recipe.history.units for m in matrices.values()]))
    recipe = replace(
        first._recipe, raw=columns, variable=tuple(matrices), history=history, usual=columns.keep
    )
    address = description if first._origin.address else None
    origin = replace(first._origin, description=description, address=address, name=" ".join(every))
    source = SideBySide([matrix._dataset.source for matrix in matrices.values()])
    return Matrix(source, first._samples, recipe, origin)


def _columns_side_by_side(named: Mapping[str, Axes]) -> Axes:
    """Variables on one grid gain an axis, "variable". Any others share one flat axis."""
    every, names = list(named.values()), np.array(list(named), object)
    first, keep, has_names = every[0], _joined_masks(every), any(map(is_named, every))
    if not has_names and all(_same_grid(first, axes) for axes in every[1:]):
        coordinates = {"variable": Coordinate(("variable",), names), **first.coordinates}
        dims, shape = ("variable", *first.dims), (len(names), *first.shape)
        return Axes(dims, shape, coordinates, keep, first.affine, crs=first.crs)
    dim, sizes = "feature", [axes.size for axes in every]
    coordinates = {"variable": Coordinate((dim,), names.repeat(sizes))}
    # Every variable's labels are kept, so that new data is checked against all of them.
    labels = [_spread_labels(axes, dim) for axes in every]
    for name, one in {n: c for own in labels for n, c in own.items() if n != dim}.items():
        gap = np.array("", object) if is_text(one.values) else np.float32(np.nan)
        gaps = [replace(one, values=np.broadcast_to(gap, size)) for size in sizes]
        pairs = zip(labels, gaps, strict=True)
        coordinates.setdefault(name, _end_to_end([own.get(name, empty) for own, empty in pairs]))
    if has_names:
        texts = [
            f"{n} {one}" for n, axes in named.items() for one in axes.headings or range(axes.size)
        ]
        coordinates[dim] = Coordinate((dim,), np.array(texts, object))
    return annotations.joined(Axes((dim,), (sum(sizes),), coordinates, keep), every).loaded()


def _same_grid(first: Axes, other: Axes) -> bool:
    ours, theirs = (
        {n: read_all(c.values) for n, c in a.coordinates.items()} for a in (first, other)
    )
    alike = (first.dims, first.shape, ours.keys()) == (other.dims, other.shape, theirs.keys())
    return alike and all(np.array_equal(v, theirs[n], v.dtype.kind == "f") for n, v in ours.items())


def _flat_labels(axes: Axes, dim: str) -> dict[str, Coordinate]:
    """Return labels along one flat axis, `dim`. An image's rows get their voxel indices too."""
    if len(axes.dims) == 1:
        return dict(axes.renamed({axes.dims[0]: dim}).coordinates)
    return _spread_labels(axes, dim)


def _spread_labels(axes: Axes, dim: str) -> dict[str, Coordinate]:
    """Return every coordinate, and the index of each axis that has none, along the flat `dim`."""
    sizes = dict(zip(axes.dims, axes.shape, strict=True))
    own = {name: Coordinate((name,), np.arange(size)) for name, size in sizes.items()}
    return {
        name: Coordinate((dim,), Spread(coordinate, sizes), coordinate.attrs)
        for name, coordinate in {**own, **axes.coordinates}.items()
    }


def in_columns_of(recipe: Recipe, matrix: Matrix, owner: str, missing: str | None) -> Matrix:
    """Return a raw matrix in the columns that a fit's source had, or refuse it."""
    fitted, given, origin = recipe.raw, matrix._recipe.raw, matrix._origin
    part = _in_units(matrix, units := recipe.history.units, origin.description, owner)
    if part.factor != 1 or part.source is not matrix._dataset.source:
        source: Source = Stack([part], given.size)
        matrix = Matrix(source, matrix._samples, matrix._recipe.noting(units=units), origin)
    if not (recipe.by_name and is_named(fitted) and is_named(given)):
        if origin.locations and matrix.shape[0] == fitted.size != matrix.shape[1]:
            raise InputError(
                f"{origin.description} has {matrix.shape[1]} features, but {owner} is expecting "
                f"{matrix.shape[0]}, as many as it has rows. If it is transposed, "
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
    """Return the share of the columns that a model uses that is absent.

    A model that normalizes rows uses every column for the norms, even those that it drops later.
    """
    used = float(index_of(recipe.features.kept()).isin(absent).mean())
    return max(used, len(absent) / recipe.raw.n_kept) if recipe.has(Normalize) else used

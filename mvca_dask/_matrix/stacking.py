"""Joining sources below or beside each other, and giving new data a fit's columns by name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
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
from mvca_dask._matrix.units import declared, in_common_units, value_factor
from mvca_dask._sources.stack import Joined, Part, SideBySide, Spread, Stack
from mvca_dask._sources.variable import Box, Coordinate, Variable, shape_text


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
        bare = Axes(columns.dims, columns.shape, annotations=columns.annotations)
        parts.append(revised(matrix, raw=bare))
        files.append(File(name, matrix._samples, origin.geometry))
    assert reference is not None
    units, factors = _common_units([part._recipe.history for part in parts], files)
    sources = [part._dataset.source for part in parts]
    check_limit("rows", sum(source.shape[0] for source in sources), description)
    columns, places = _joined_columns(reference._recipe.raw, known, codes, files, join)
    about = annotations.of_joined_columns([p._recipe.raw for p in parts], places, columns.size)
    columns, keep = replace(columns, annotations=about), np.ones(columns.size, bool)
    for part, at in zip(parts, places, strict=True):
        if (flags := part._recipe.usual) is not None:  # Keep what every file that has it keeps.
            keep &= flags if at is None else np.asarray(flags)[at] | (at < 0)
    columns, usual = (columns, None) if keep.all() else (replace(columns, keep=keep), keep)
    recipe = replace(reference._recipe.noting(units=units), raw=columns, by_name=True, usual=usual)
    names = [str(reference._origin.name), *(file.name for file in files)]
    address = "\n".join(names) if all(part._origin.address for part in parts) else None
    locations = tuple(location for part in parts for location in part._origin.locations)
    origin = Origin(description, locations, address=address, files=tuple(files))
    source = Stack(list(map(Part, sources, places, factors)), columns.size, np.nan)
    return Matrix(source, _joined_rows(files), recipe, origin)


def _common_units(histories: list[History], files: list[File]) -> tuple[str | None, list[float]]:
    """Return the first units that are declared and each file's factor to them, or refuse."""
    named = [(file.name, history) for file, history in zip(files, histories, strict=True)]
    kinds = {history.logged: name for name, history in named if history.logged is not None}
    if len(kinds) > 1:
        raise InputError(f"Of {' and '.join(kinds.values())}, only one {LOGGED}. {CHOOSE_LAYER}")
    check_bases({history.log_base: name for name, history in named if history.logged})
    owner, units = next(((name, h.units) for name, h in named if declared(h.units)), ("", None))
    return units, [value_factor(history.units, units, name, owner) for name, history in named]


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
    about = annotations.joined([axes.annotations for axes in every])
    coordinates |= {_renamed(name): labels for name, labels in _shared_labels(every, dim).items()}
    about = {_renamed(name): values for name, values in about.items()}
    size = sum(axes.size for axes in every)
    return Axes((dim,), (size,), coordinates, _joined_masks(every), annotations=about)


def _renamed(name: str) -> str:
    return f"source_{name}" if name == SOURCE else name


def _joined_masks(every: Sequence[Axes]) -> Array | None:
    if all(axes.keep is None for axes in every):
        return None
    return np.concatenate([np.ones(a.size, bool) if a.keep is None else a.keep for a in every])


def _shared_labels(every: Sequence[Axes], dim: str) -> dict[str, Coordinate]:
    """Return, end to end along `dim`, the coordinates that all these axes have."""
    labels, shared = [_flat_labels(axes, dim) for axes in every], {}
    for name in labels[0]:
        if all(name in found for found in labels):
            common = in_common_units([found[name] for found in labels])
            shared[name] = Coordinate((dim,), Joined([c.values for c in common]), common[0].attrs)
    return shared


def side_by_side(matrices: Mapping[str, Matrix], description: str) -> Matrix:
    """Join raw matrices of the same rows, which are given by the names of their variables."""
    (first_name, first), *others = matrices.items()
    for name, other in others:
        if other._samples.shape != first._samples.shape:
            raise InputError(
                f"In {description}, {name} has {shape_text(other._samples.shape)} rows and "
                f"{first_name} has {shape_text(first._samples.shape)}, so they cannot be joined."
            )
        check_aligned(first._samples, other._samples, name, strict=True)
    every = {name: matrix._recipe.raw for name, matrix in matrices.items()}
    columns = _columns_side_by_side(every)
    # The first word is no unit, so new data in other units is refused, and never rescaled as one.
    units = [declared(matrix._recipe.history.units) for matrix in matrices.values()]
    history = History(units=f"variously {', '.join(map(str, units))}" if all(units) else None)
    recipe = replace(
        first._recipe, raw=columns, variable=tuple(matrices), history=history, usual=columns.keep
    )
    address = description if first._origin.address else None
    origin = replace(first._origin, description=description, address=address, name=" ".join(every))
    source = SideBySide([matrix._dataset.source for matrix in matrices.values()])
    return Matrix(source, first._samples, recipe, origin)


def _columns_side_by_side(named: Mapping[str, Axes]) -> Axes:
    """Variables on one grid gain an axis, "variable". Others share one flat axis."""
    every, names = list(named.values()), np.array(list(named), object)
    first, keep = every[0], _joined_masks(every)
    if len(first.dims) > 1 and all((a.dims, a.shape) == (first.dims, first.shape) for a in every):
        coordinates = {"variable": Coordinate(("variable",), names), **first.coordinates}
        dims, shape = ("variable", *first.dims), (len(names), *first.shape)
        return replace(first, dims=dims, shape=shape, coordinates=coordinates, keep=keep)
    dim, sizes = "feature", [axes.size for axes in every]
    coordinates = {
        "variable": Coordinate((dim,), names.repeat(sizes)),
        **_shared_labels(every, dim),
    }
    if all(axes.own is not None for axes in every):
        labels = [f"{name} {label}" for name, axes in named.items() for label in axes.headings]
        coordinates[dim] = Coordinate((dim,), np.array(labels, object))
    about = annotations.joined([axes.annotations for axes in every])
    return Axes((dim,), (sum(sizes),), coordinates, keep, annotations=about).loaded()


def _flat_labels(axes: Axes, dim: str) -> dict[str, Coordinate]:
    """Return labels along one flat axis, `dim`. An image's rows get their voxel indices too."""
    if len(axes.dims) == 1:
        return dict(axes.renamed({axes.dims[0]: dim}).coordinates)
    sizes = dict(zip(axes.dims, axes.shape, strict=True))
    own = {name: Coordinate((name,), np.arange(size)) for name, size in sizes.items()}
    return {
        name: Coordinate((dim,), Spread(coordinate, sizes), coordinate.attrs)
        for name, coordinate in {**own, **axes.coordinates}.items()
    }


def in_columns_of(recipe: Recipe, matrix: Matrix, owner: str, missing: str | None) -> Matrix:
    """Return a raw matrix in the columns that a fit's source had, or refuse it."""
    fitted, given, origin = recipe.raw, matrix._recipe.raw, matrix._origin
    units, own_units = recipe.history.units, matrix._recipe.history.units
    if (factor := value_factor(own_units, units, origin.description, owner)) != 1:
        source = Stack([Part(matrix._dataset.source, factor=factor)], given.size)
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

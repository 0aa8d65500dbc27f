"""The one place where labels decide whether values may be taken by position.

New data must have the fit's labels. An array that goes with a matrix, such as a mask or weights,
may instead have labels that are wholly unrelated, since they contradict nothing.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._matrix.axes import SPACE, Axes
from mvca_dask._matrix.comparing import Difference, are_positions, first_difference, overlap
from mvca_dask._sources.coordinates import Coordinate, Counting, is_text
from mvca_dask._sources.variable import shape_text

# In millimetres: far below a voxel, and above the rounding of a header's single precision.
_AFFINE_TOLERANCE = 1e-3
_LISTED = 5


class _Pair(NamedTuple):
    """Two runs of labels for the same places."""

    name: str
    expected: Coordinate
    found: Coordinate
    #: Whether they claim to be the same labels, so that any difference is a contradiction.
    binding: bool


def check_columns(fitted: Axes, given: Axes, owner: str) -> None:
    """Refuse new data whose columns, before any are left out, are not the fit's."""
    _check_names(fitted, given)
    if given.size != fitted.size:
        raise InputError(
            f"X has {given.size} features, but {owner} is expecting {fitted.size} features "
            "as input."
        )
    if len(given.shape) == len(fitted.shape) and given.shape != fitted.shape:
        raise InputError(
            f"X's features have the shape {shape_text(given.shape)}, but {owner} was fitted to "
            f"{shape_text(fitted.shape)}."
        )
    if given.dims != fitted.dims and set(given.dims) == set(fitted.dims):
        raise InputError(
            f"X's features are the axes {', '.join(given.dims)}, but {owner} was fitted to "
            f"{', '.join(fitted.dims)}. Give `features` (--features) in that order."
        )
    # Where the rows run through space too, the image may lie anywhere along them.
    spatial = [axis for axis, dim in enumerate(SPACE) if dim in fitted.dims]
    if not _overlay(fitted, given, spatial + [3] * (len(spatial) == len(SPACE))):
        raise InputError(
            f"X's voxels do not overlay those that {owner} was fitted to: their affines differ. "
            "Reorient or resample X to the fit's grid."
        )
    for pair in _pairs(fitted, given, same_source=True):
        if (difference := _contradiction(pair)) is None:
            continue
        found = (
            f"The coordinate {pair.name!r} differs from the fit's: its label {difference.place} "
            f"is {difference.found!r}, where the fit had {difference.expected!r}."
        )
        if difference.comparable:
            raise InputError(
                f"{found} Give X the fit's columns in their order, or pass bare values."
            )
        warnings.warn(f"{found} The columns are taken by position.", FitWarning, stacklevel=2)


def check_aligned(own: Axes, given: Axes, name: str, across: Axes | None = None) -> None:
    """Refuse values for a matrix's rows or columns that would land in the wrong places.

    `across` is the matrix's other side, whose values fit by their shape if the matrix is square.
    """
    if not _overlay(own, given, [0, 1, 2, 3]):
        raise InputError(
            f"{name} does not overlay the image: their affines differ. Resample it to the "
            "image's grid."
        )
    for pair in _pairs(own, given, same_source=False):
        if (difference := _contradiction(pair)) and difference.comparable:
            raise InputError(
                f"{name} is not in the matrix's order: at place {difference.place} of "
                f"{pair.name!r} it has {difference.found!r}, where the matrix has "
                f"{difference.expected!r}. Reorder it, or pass bare values."
            )
    if across and not given.counted and kinship(across, given) and not kinship(own, given):
        raise InputError(
            f"{name} has the labels of {', '.join(across.dims)}, where it needs values along "
            f"{', '.join(own.dims)}. Transpose it, or pass bare values."
        )


def kinship(own: Axes, given: Axes) -> int:
    """Return how surely values were meant for some axes: 0 if nothing says so, and up to 3."""
    if own.size != given.size:
        return 0
    if set(own.dims) == set(given.dims):
        return 3
    pairs = list(_pairs(own, given, same_source=False))
    if pairs and not any(first_difference(pair.expected, pair.found) for pair in pairs):
        return 2
    return int(any(map(_related, pairs)))


def _contradiction(pair: _Pair) -> Difference | None:
    difference = first_difference(pair.expected, pair.found)
    return difference if difference and (pair.binding or _related(pair)) else None


def _related(pair: _Pair) -> bool:
    """Default labels overlap many others by chance, so only a reordering of them counts."""
    for one, other in ((pair.expected, pair.found), (pair.found, pair.expected)):
        if isinstance(one.values, Counting):
            return are_positions(other)
    return overlap(pair.expected, pair.found)


def _pairs(own: Axes, given: Axes, *, same_source: bool) -> Iterator[_Pair]:
    """Yield the labels that answer to each other: by their axis's place, and by their name."""
    ours, theirs = (
        [(d, n) for d, n in zip(axes.dims, axes.shape, strict=True) if n > 1 or same_source]
        for axes in (own, given)
    )
    compared = set()
    if [size for _, size in ours] == [size for _, size in theirs]:
        for (dim, _), (other, _) in zip(ours, theirs, strict=True):
            expected, found = _index(own, dim), _index(given, other)
            if expected is None or found is None:
                continue
            indexes = dim in own.coordinates and other in given.coordinates
            binding = indexes and (same_source or dim == other)
            # The columns 4, 5, 6 of a frame are not the columns 0, 1, 2 that were fitted.
            binding |= same_source and own.counted and found.values.dtype.kind in "iu"
            yield _Pair(dim, expected, found, binding)
            compared |= {dim} if indexes and dim == other else set()
            # Names identify their places, whatever else is said of them.
            if binding and is_text(expected.values) and is_text(found.values):
                compared |= {n for n, c in own.coordinates.items() if c.dims == (dim,)}
    for name, expected in own.coordinates.items():
        if name in given.coordinates and name not in compared and own.size == given.size:
            found = given.coordinates[name]
            if (own.dims, own.shape, expected.dims) != (given.dims, given.shape, found.dims):
                expected, found = own.spread(name), given.spread(name)
            yield _Pair(name, expected, found, binding=True)


def _index(axes: Axes, dim: str) -> Coordinate | None:
    """Return what labels an axis: its own coordinate, or else any names along it."""
    if axes.counted:
        return Coordinate((dim,), Counting(axes.size))
    names = (c for c in axes.coordinates.values() if c.dims == (dim,) and is_text(c.values))
    own = axes.coordinates.get(dim)
    return own if own is not None and own.dims == (dim,) else next(names, None)


def _overlay(own: Axes, given: Axes, columns: list[int]) -> bool:
    if own.affine is None or given.affine is None:
        return True
    return np.allclose(own.affine[:, columns], given.affine[:, columns], 0, _AFFINE_TOLERANCE)


def _check_names(fitted: Axes, given: Axes) -> None:
    """Refuse other names in scikit-learn's words, which its estimator checks look for."""
    labels = [axes.coordinates.get(axes.dims[0]) for axes in (fitted, given) if len(axes.dims) == 1]
    if sum(c is not None and is_text(c.values) for c in labels) < 2:
        return
    if (expected := fitted.headings) == (found := given.headings):
        return
    lines = ["The feature names should match those that were passed during fit."]
    for title, names in (
        ("Feature names unseen at fit time:", set(found) - set(expected)),
        ("Feature names seen at fit time, yet now missing:", set(expected) - set(found)),
    ):
        if names:
            lines += [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
            lines += ["- ..."] * (len(names) > _LISTED)
    if len(lines) == 1:
        lines.append("Feature names must be in the same order as they were in fit.")
    raise InputError("\n".join(lines) + "\n")

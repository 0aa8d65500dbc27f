"""Compare labels, to decide whether values may be taken by position, and find columns by name.

New data must have the fit's labels. An array that goes with a matrix, such as a mask or weights,
may instead have wholly unrelated labels, but not the matrix's own in another order.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._formats.rasters import same_crs
from mvca_dask._matrix.axes import SPACE, Axes, decoded
from mvca_dask._matrix.units import in_common_units, spelled_out
from mvca_dask._sources import variable
from mvca_dask._sources.masks import Mask, Places
from mvca_dask._sources.variable import (
    Coordinate,
    Counting,
    Variable,
    as_labels,
    is_text,
    shape_text,
)

_LABELS_AT_ONCE = 2**16
# In millimetres: far below a voxel, and above the rounding of a header's single precision.
_AFFINE_TOLERANCE = 1e-3
# How many names a message lists.
_LISTED = 5


class _Difference(NamedTuple):
    """The first place, in C order, at which two coordinates differ."""

    name: str
    place: int
    expected: Any
    found: Any
    #: False if one is words and the other numbers, which cannot show whether they agree.
    comparable: bool = True


class _Pair(NamedTuple):
    """Two coordinates that label the same places."""

    name: str
    expected: Coordinate
    found: Coordinate
    #: If True, any difference is an error. If False, unrelated labels are allowed.
    must_agree: bool


def check_columns(fitted: Axes, given: Axes, owner: str) -> None:
    """Refuse new data whose columns, before any are left out, are not the fit's."""
    if is_named(fitted) and is_named(given) and fitted.headings != given.headings:
        raise InputError(_other_names(fitted.headings, given.headings))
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
    # Compare the directions of the spatial axes that are columns. The affine's translation, its
    # column 3, must agree only if all are: three in a scan, and two in a scene.
    spatial = [axis for axis, dim in enumerate(SPACE) if dim in fitted.dims]
    is_whole_grid = len(spatial) == (3 if fitted.crs is None else 2)
    if not _overlay(fitted, given, [*spatial, 3] if is_whole_grid else spatial):
        raise InputError(
            f"X's voxels do not overlay those that {owner} was fitted to: their affines differ, or "
            "their coordinate systems. Reorient or resample X to the fit's grid."
        )
    for clash in _contradictions(fitted, given, same_source=True):
        text = (
            f"The coordinate {clash.name!r} differs from the fit's: its label {clash.place} "
            f"is {_quoted(clash.found)}, where the fit had {_quoted(clash.expected)}."
        )
        if clash.comparable:
            raise InputError(f"{text} Give X the fit's columns in order, or pass bare values.")
        warnings.warn(f"{text} The columns are taken by position.", FitWarning, stacklevel=2)


def check_aligned(
    own: Axes, given: Axes, name: str, across: Axes | None = None, *, strict: bool = False
) -> None:
    """Refuse values for a matrix's rows or columns that would land in the wrong places.

    `across` is the matrix's other side: in a square matrix, values for it have the right shape too.
    With `strict`, labels that are wholly unrelated are refused as well.
    """
    if not _overlay(own, given, [0, 1, 2, 3]):
        raise InputError(
            f"{name} does not overlay the image: their affines differ, or their coordinate "
            "systems. Resample it to the image's grid."
        )
    for clash in _contradictions(own, given, same_source=strict):
        if clash.comparable:
            raise InputError(
                f"{name} is not in the matrix's order: at place {clash.place} of {clash.name!r} "
                f"it has {_quoted(clash.found)}, where the matrix has {_quoted(clash.expected)}. "
                "Reorder it, or pass bare values."
            )
    if across and not given.counted and label_match(across, given) and not label_match(own, given):
        raise InputError(
            f"{name} has the labels of {', '.join(across.dims)}, where it needs values along "
            f"{', '.join(own.dims)}. Transpose it, or pass bare values."
        )


def axes_over(variable: Variable, axes: Axes, *guesses: list[int]) -> list[int] | None:
    """Return which of an array's axes run over the rows or columns `axes`, or None if none do.

    They are found by name, or else are the first of the guesses that fits: it has the same shape,
    or is flat, once axes of length 1 are dropped.
    """
    if set(axes.dims) <= set(variable.dims):
        guesses = ([variable.dims.index(dim) for dim in axes.dims],)
    fitting = [size for size in axes.shape if size != 1], [axes.size]
    for guess in filter(None, guesses):
        if [variable.shape[axis] for axis in guess if variable.shape[axis] != 1] in fitting:
            return guess
    return None


def label_match(own: Axes, given: Axes) -> int:
    """Score the evidence that `given` are the axes `own`.

    It is 3 for the same names of dimensions, 2 for equal labels, 1 for some shared labels, or 0.
    """
    if own.size != given.size:
        return 0
    if set(own.dims) == set(given.dims):
        return 3
    pairs = list(_pairs(own, given, same_source=False))
    if pairs and not any(map(_first_difference, pairs)):
        return 2
    return int(any(map(_related, pairs)))


def _contradictions(own: Axes, given: Axes, *, same_source: bool) -> Iterator[_Difference]:
    for pair in _pairs(own, given, same_source=same_source):
        if (difference := _first_difference(pair)) and (pair.must_agree or _related(pair)):
            yield difference


def _pairs(own: Axes, given: Axes, *, same_source: bool) -> Iterator[_Pair]:
    """Yield the coordinates to compare: those of corresponding axes, then those of one name.

    `same_source` says that `given` are the columns of new data, not the axes of a mask or weights.
    """
    ours, theirs = (
        [(d, n) for d, n in zip(axes.dims, axes.shape, strict=True) if n > 1 or same_source]
        for axes in (own, given)
    )
    compared = set()
    if [size for _, size in ours] == [size for _, size in theirs]:
        for (dim, _), (other, _) in zip(ours, theirs, strict=True):
            expected, found = _axis_labels(own, dim), _axis_labels(given, other)
            if expected is None or found is None:
                continue
            indexes = dim in own.coordinates and other in given.coordinates
            must_agree = indexes and (same_source or dim == other)
            # The columns 4, 5, 6 of a frame are not the columns 0, 1, 2 that were fitted.
            must_agree |= same_source and own.counted and found.values.dtype.kind in "iu"
            yield _pair(dim, expected, found, must_agree)
            if indexes and dim == other:
                compared.add(dim)
            # Where names agree, other coordinates along the axis need not.
            if must_agree and is_text(expected.values) and is_text(found.values):
                compared |= {n for n, c in own.coordinates.items() if c.dims == (dim,)}
    for name, expected in own.coordinates.items():
        if name in given.coordinates and name not in compared and own.size == given.size:
            found = given.coordinates[name]
            if (own.dims, own.shape, expected.dims) != (given.dims, given.shape, found.dims):
                expected, found = own.spread(name), given.spread(name)
            yield _pair(name, expected, found, must_agree=True)


def _pair(name: str, expected: Coordinate, found: Coordinate, must_agree: bool) -> _Pair:
    if not (_time_units(expected) or _time_units(found)):  # Times are compared as dates.
        expected, found = in_common_units([expected, found])
    return _Pair(name, expected, found, must_agree)


def _axis_labels(axes: Axes, dim: str) -> Coordinate | None:
    """Return what labels an axis: its own coordinate, or else any names along it."""
    if axes.counted:
        return Coordinate((dim,), Counting(axes.size))
    names = (c for c in axes.coordinates.values() if c.dims == (dim,) and is_text(c.values))
    own = axes.coordinates.get(dim)
    return own if own is not None and own.dims == (dim,) else next(names, None)


def _overlay(own: Axes, given: Axes, columns: list[int]) -> bool:
    """Return whether two images' affines agree in these columns."""
    if own.affine is None or given.affine is None:
        return True
    if own.crs and given.crs and 3 in columns and not same_crs(own.crs, given.crs):
        return False
    # A scene's unit may be the degree, so its tolerance is a share of a pixel.
    tolerance = _AFFINE_TOLERANCE * (1 if own.crs is None else np.linalg.norm(own.affine[:2, 0]))
    return np.allclose(own.affine[:, columns], given.affine[:, columns], rtol=0, atol=tolerance)


def _other_names(expected: list[str], found: list[str]) -> str:
    """Describe the difference in scikit-learn's words, which its estimator checks look for."""
    lines = ["The feature names should match those that were passed during fit."]
    for title, names in (
        ("Feature names unseen at fit time:", set(found) - set(expected)),
        ("Feature names seen at fit time, yet now missing:", set(expected) - set(found)),
    ):
        if names:
            lines += [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
        if len(names) > _LISTED:
            lines.append("- ...")
    if len(lines) == 1:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join(lines) + "\n"


def _first_difference(pair: _Pair) -> _Difference | None:
    """Compare coordinates of one shape, in bounded memory."""
    # Times in the same units are compared as they are stored.
    decode = _time_units(pair.expected) != _time_units(pair.found)
    start = 0
    for ours, theirs in zip(_runs(pair.expected, decode), _runs(pair.found, decode), strict=True):
        if (converted := _of_one_kind(ours, theirs)) is None:
            return _Difference(pair.name, start, ours[0], theirs[0], comparable=False)
        if not (same := _equal_labels(*converted)).all():
            place = int(same.argmin())
            return _Difference(pair.name, start + place, ours[place], theirs[place])
        start += len(ours)
    return None


def _related(pair: _Pair) -> bool:
    """Return whether any of the first labels that were found is among the expected ones."""
    import pandas as pd

    # The default labels 0, 1, 2... overlap many others by chance, so only their permutation counts.
    for one, other in ((pair.expected, pair.found), (pair.found, pair.expected)):
        if isinstance(one.values, Counting):
            return _are_positions(other)
    theirs = next(_runs(pair.found, decode=True))
    for ours in _runs(pair.expected, decode=True):
        if (both := _of_one_kind(ours, theirs)) is None:
            return False
        if any(side.dtype == np.float32 for side in both):
            both = both[0].astype(np.float32), both[1].astype(np.float32)
        if pd.Index(both[0]).dropna().isin(both[1]).any():
            return True
    return False


def _are_positions(labels: Coordinate) -> bool:
    """Return whether n labels are whole numbers from 0 to n − 1, in whatever order."""
    least, most = np.inf, -np.inf
    for run in _runs(labels, decode=True):
        pair = _of_one_kind(run, np.zeros(1))
        if pair is None or (pair[0] != np.round(pair[0])).any():
            return False
        least, most = min(least, pair[0].min()), max(most, pair[0].max())
    return (least, most) == (0, labels.values.shape[0] - 1)


def _time_units(coordinate: Coordinate) -> tuple[str, str] | None:
    units = str(coordinate.attrs.get("units"))
    timed = " since " in units and not is_text(coordinate.values)
    return (units, str(coordinate.attrs.get("calendar", "standard"))) if timed else None


def _runs(coordinate: Coordinate, decode: bool) -> Iterator[Array]:
    """Yield the labels in C order, some at a time."""
    shape = coordinate.values.shape
    for box in variable.chunk_boxes(shape, variable.contiguous_chunks(shape, _LABELS_AT_ONCE)):
        run = as_labels(variable.read_box(coordinate.values, box)).ravel()
        if decode and _time_units(coordinate):
            times = Coordinate(("time",), run, coordinate.attrs)
            dates = decoded(times).to_numpy()
            run = dates if dates.dtype.kind == "M" else variable.read_all(spelled_out(times).values)
        yield run


def _of_one_kind(first: Array, second: Array) -> tuple[Array, Array] | None:
    """Return both as text or both as numbers, or None. Text is parsed, as a CSV header must be."""
    if is_text(first) != is_text(second):
        import pandas as pd

        text, other = (first, second) if is_text(first) else (second, first)
        if other.dtype.kind == "M":
            read = pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True)
            read = read.tz_convert(None)
        else:
            read = pd.to_numeric(text, errors="coerce")
        if pd.isna(read).all():
            return None
        first, second = (np.asarray(read), other) if text is first else (other, np.asarray(read))
    if first.dtype.kind == second.dtype.kind == "M":
        epoch, unit = np.datetime64(0, "s"), np.timedelta64(1, "s")
        return (first - epoch) / unit, (second - epoch) / unit
    return None if "M" in (first.dtype.kind, second.dtype.kind) else (first, second)


def _equal_labels(ours: Array, theirs: Array) -> Array:
    """Compare labels. Floats may differ by single-precision rounding.

    The tolerance is at most a tenth of the gap to the next label, so that a shift is still seen.
    """
    if "f" not in (ours.dtype.kind, theirs.dtype.kind):
        return np.asarray(ours == theirs)
    with np.errstate(all="ignore"):
        finite = np.nan_to_num(ours.astype(np.float64), posinf=0, neginf=0)
        gaps = abs(np.diff(finite, prepend=np.inf, append=np.inf))
        gaps[gaps == 0] = np.inf
        slack = np.minimum(1e-6 * abs(finite).max(), np.minimum(gaps[:-1], gaps[1:]) / 10)
        same = np.isclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)
        if np.float32 in (ours.dtype, theirs.dtype):
            same |= ours.astype(np.float32) == theirs.astype(np.float32)
    return same


def _quoted(label: Any) -> str:
    return repr(str(label)) if isinstance(label, str) else str(label)


def index_of(axes: Axes) -> Any:
    """Return the labels of every place of a single axis as a pandas index, or None."""
    import pandas as pd

    return None if axes.own is None else pd.Index(variable.read_all(axes.own.values))


def feature_labels(features: Axes) -> Any:
    """Return what tables call the kept columns: their labels, or their places in the source."""
    import pandas as pd

    labels = index_of(features.kept()) if len(features.dims) == 1 else None
    return pd.Index(features.located(range(features.n_kept))) if labels is None else labels


def is_named(axes: Axes) -> bool:
    return axes.own is not None and is_text(axes.own.values)


def places_of(wanted: Any, own: Any, source: str, needed: Mask | None = None) -> Array | None:
    """Return where each wanted name is among a source's own, or −1. None if they are the same.

    Only the `needed` ones are looked for.
    """
    if wanted.equals(own):
        return None
    needed = np.ones(len(wanted), bool) if needed is None else np.asarray(needed)
    twice = own.duplicated(keep=False)
    doubtful = wanted.isin(own[twice]) | (wanted.duplicated(keep=False) & wanted.isin(own))
    if (doubtful := doubtful & needed).any():
        raise InputError(
            f"The columns of {source} cannot be matched by name, since several are called "
            f"{listed(wanted[doubtful].unique())}. Make the names unique."
        )
    found = own[~twice].get_indexer(wanted)
    places = np.append(np.flatnonzero(~twice), -1)[found]
    return np.where(needed, places, -1).astype(np.int32)


def listed(names: Iterable[Any], most: int = _LISTED) -> str:
    names = list(names)
    shown = ", ".join(map(_quoted, names[:most]))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def chosen_places(key: Any, axes: Axes, side: str) -> Places:
    """Return places among the kept ones, given a slice, positions, flags or names."""
    size = axes.n_kept
    if isinstance(key, slice):
        try:
            return range(size)[key]
        except TypeError:
            raise InputError(f"A slice of {side} takes positions. Give names in a list.") from None
    given = np.atleast_1d(key)
    if given.ndim > 1:
        raise InputError(f"The choice of {side} must be flat, not of the shape {given.shape}.")
    if given.dtype.kind == "b":
        if len(given) != size:
            raise InputError(f"There are {size} {side}, but {len(given)} flags to choose them by.")
        return np.flatnonzero(given)
    if given.dtype.kind in "iu" or not len(given):
        if ((given < -size) | (given >= size)).any():
            raise InputError(f"A position is outside the {size} {side}.")
        return np.asarray(given.astype(np.int64) % size)
    if not is_text(given) or axes.names is None:
        kinds = "position, flag or name" if axes.names is not None else "position or flag"
        raise InputError(f"These {side} are chosen by {kinds}, not by {listed(given[:1])}.")
    import pandas as pd

    distinct, order = np.unique(given.astype(object), return_inverse=True)
    places = places_of(pd.Index(distinct), pd.Index(axes.names), "the matrix")
    places = np.arange(size) if places is None else places
    if (places < 0).any():
        raise InputError(f"None of the {side} is called {listed(distinct[places < 0])}.")
    return np.asarray(places[order].astype(np.int64))

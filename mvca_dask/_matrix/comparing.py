"""Compare two runs of labels, which may be numbers, text or times, and stored in other ways."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.coordinates import Coordinate, as_labels, is_text
from mvca_dask._sources.stored import chunk_boxes, contiguous_chunks, read_box

_LABELS_AT_ONCE = 2**16
_DURATIONS = ("days", "hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds")


@dataclass(frozen=True)
class Difference:
    """The first place, in C order, at which two runs of labels differ."""

    place: int
    expected: Any
    found: Any
    #: False if one run is words and the other numbers, which cannot show whether they agree.
    comparable: bool = True


def first_difference(expected: Coordinate, found: Coordinate) -> Difference | None:
    """Compare coordinates of one shape, in bounded memory."""
    # Times in the same units are compared as they are stored.
    decode = _time_units(expected) != _time_units(found)
    start = 0
    for ours, theirs in zip(_runs(expected, decode), _runs(found, decode), strict=True):
        if (pair := _of_one_kind(ours, theirs)) is None:
            return Difference(start, _shown(ours[0]), _shown(theirs[0]), comparable=False)
        if not (same := _same(*pair)).all():
            place = int(same.argmin())
            return Difference(start + place, _shown(ours[place]), _shown(theirs[place]))
        start += len(ours)
    return None


def overlap(expected: Coordinate, found: Coordinate) -> bool:
    """Return whether any of the first labels that were found is among the expected ones."""
    import pandas as pd

    theirs = next(_runs(found, decode=True))
    for ours in _runs(expected, decode=True):
        if (pair := _of_one_kind(ours, theirs)) is None:
            return False
        if any(side.dtype == np.float32 for side in pair):
            pair = pair[0].astype(np.float32), pair[1].astype(np.float32)
        if pd.Index(pair[0]).dropna().isin(pair[1]).any():
            return True
    return False


def are_positions(labels: Coordinate) -> bool:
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
    timed = (" since " in units or units in _DURATIONS) and not is_text(coordinate.values)
    return (units, str(coordinate.attrs.get("calendar", "standard"))) if timed else None


def _runs(coordinate: Coordinate, decode: bool) -> Iterator[Array]:
    """Yield the labels in C order, some at a time."""
    shape, units = coordinate.values.shape, _time_units(coordinate) if decode else None
    for box in chunk_boxes(shape, contiguous_chunks(shape, _LABELS_AT_ONCE)):
        run = as_labels(read_box(coordinate.values, box)).ravel()
        yield run if units is None else _decoded(run, *units)


def _decoded(numbers: Array, units: str, calendar: str) -> Array:
    import pandas as pd
    import xarray as xr

    if units in _DURATIONS:
        return np.asarray(pd.to_timedelta(numbers, units))
    encoded = xr.Variable("time", numbers, {"units": units, "calendar": calendar})
    try:
        times = xr.coders.CFDatetimeCoder(time_unit="s").decode(encoded).to_numpy()
    except (ValueError, OverflowError):  # Such as months, which have no one length.
        times = np.array([f"{number:g} {units}" for number in numbers], object)
    return times if times.dtype.kind == "M" else as_labels(times)


def _of_one_kind(first: Array, second: Array) -> tuple[Array, Array] | None:
    """Return both as text or both as numbers, or None. A file spells every heading as text."""
    if is_text(first) != is_text(second):
        import pandas as pd

        text, other = (first, second) if is_text(first) else (second, first)
        if other.dtype.kind == "M":
            read = pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True).tz_convert(
                None
            )
        else:
            read = pd.to_numeric(text, errors="coerce")
        if pd.isna(read).all():
            return None
        first, second = (np.asarray(read), other) if text is first else (other, np.asarray(read))
    if any((first.dtype.kind == time) != (second.dtype.kind == time) for time in "Mm"):
        return None
    return _as_numbers(first), _as_numbers(second)


def _as_numbers(labels: Array) -> Array:
    if labels.dtype.kind == "M":
        labels = labels - np.datetime64(0, "s")
    return labels / np.timedelta64(1, "s") if labels.dtype.kind == "m" else labels


def _same(ours: Array, theirs: Array) -> Array:
    """Floats may have been saved in single precision, but never reach a neighbouring label."""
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


def _shown(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return str(label)
    return label.item() if isinstance(label, np.generic) else label

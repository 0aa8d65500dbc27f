"""Read units as CF and BIDS spell them, to tell when two are the same or a factor apart."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import decoded
from mvca_dask._sources.variable import Coordinate, as_labels, is_text, read_all

# The spellings of each prefix, by its power of ten.
_PREFIXES = {0: "", 9: "G", 6: "M mega", 3: "k K kilo", 2: "h H hecto", -1: "d deci", -2: "c centi"}
_PREFIXES |= {-3: "m milli", -6: "u μ micro", -9: "n nano", -12: "p pico"}
# The spellings of each unit, and its size as a multiple of a power of a base unit. Some prefixed
# ones are listed, so that their capitals (ML, MM) are not read as mega.
_DEFINED = {
    "m meter metre": ("1", "m", 1),
    "mm": ("1e-3", "m", 1),
    "micron": ("1e-6", "m", 1),
    "nm": ("1e-9", "m", 1),
    "angstrom å": ("1e-10", "m", 1),
    "l liter litre": ("1e-3", "m", 3),
    "ml cc ccm": ("1e-6", "m", 3),
    "s sec second": ("1", "s", 1),
    "min minute": ("60", "s", 1),
    "h hr hour": ("3600", "s", 1),
    "d day": ("86400", "s", 1),
    "hz hertz": ("1", "s", -1),
    "g gram": ("1", "g", 1),
    "pa pascal": ("1", "Pa", 1),
    "mb": ("100", "Pa", 1),
    "bar": ("1e5", "Pa", 1),
    "bq becquerel": ("1", "Bq", 1),
    "ci curie": ("3.7e10", "Bq", 1),
    "w watt": ("1", "W", 1),
    "v volt": ("1", "V", 1),
    "k kelvin": ("1", "K", 1),
    "c celsius centigrade": ("1", "°C", 1),
    "f fahrenheit": ("1", "°F", 1),
    "% percent": ("1e-2", "m", 0),
    "1 fraction dimensionless unitless": ("1", "m", 0),
    "psu pss 1e-3 0.001": ("1", "salinity", 1),
}
_UNITS = {word: unit for words, unit in _DEFINED.items() for word in words.split()}
_TERM = re.compile(r"([\d.]+(?:e-?\d+)?|[^\W\d_]+|%)(?:\^|\*\*)?([-+]?\d)?")
_UNDECLARED = ("", "-", "n/a", "none", "unknown")
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


def _in_base_units(units: str) -> tuple[Fraction, Counter[str]]:
    """Return a size, and the powers of base units. An unknown word is a base, marked with "?"."""
    text = unicodedata.normalize("NFKC", units).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?i)(degrees?|deg|°)[ _]*(?=[ckf])", "", text).replace(" per ", "/")
    size, powers = Fraction(1), Counter[str]()
    for sign, part in zip((1, -1), text.partition("/")[::2], strict=True):
        for term, exponent in _TERM.findall(part):
            word = term.removesuffix("s") if len(term) > 2 and term.lower() not in _UNITS else term
            word = word.lower() if len(word) > 5 else word  # Micrometers, as ENVI has it.
            splits = [
                (n, word.removeprefix(p)) for n, ps in _PREFIXES.items() for p in ps.split(" ")
            ]
            known = ((n, _UNITS[rest.lower()]) for n, rest in splits if rest.lower() in _UNITS)
            tens, (multiple, base, power) = next(known, (0, ("1", f"?{word.lower()}", 1)))
            times = sign * int(exponent or 1)
            size *= (Fraction(multiple) * Fraction(10) ** tens) ** times
            powers[base] += power * times
    return size, powers


def _known(units: str) -> bool:
    return not any(base.startswith("?") for base in _in_base_units(units)[1])


def ratio(units: str, to: str) -> Fraction | None:
    """Return the factor that converts values from `units`, or None if no factor is known to."""
    if re.sub(r"[\s_*^]", "", units) == re.sub(r"[\s_*^]", "", to):
        return Fraction(1)
    (size, powers), (to_size, to_powers) = _in_base_units(units), _in_base_units(to)
    # An unknown word may be a function, as in log(mg), under which no factor converts.
    return size / to_size if powers == to_powers and (size == to_size or _known(to)) else None


def declared(units: str | None) -> str | None:
    return None if units is None or units.strip().lower() in _UNDECLARED else units


def value_factor(units: str | None, to: str | None, source: object, owner: object) -> float:
    """Return what puts a source's values in the units of `owner`: 1 if either declares none.

    Temperatures are never shifted, since units do not tell a temperature from an anomaly.
    """
    if not (units and to and declared(units) and declared(to)):
        return 1.0
    if (factor := ratio(units, to)) is None:
        raise InputError(
            f"The values of {source} are in {units!r} and those of {owner} in {to!r}, and no known "
            "factor converts them. Convert one, or declare the same units in both if they are so."
        )
    return float(factor)


def each_unit(units: str | None) -> list[str | None]:
    """Split a matrix's units, which have a line for each of the variables that are side by side."""
    return [declared(line) for line in (units or "-").splitlines()]


def value_factors(units: str | None, to: str | None, source: object, owner: object) -> list[float]:
    """Return `value_factor` for each variable. A single unit stands for all of them."""
    own, wanted = each_unit(units), each_unit(to)
    pairs = zip(own, wanted, strict=True) if len(own) == len(wanted) else product(own, wanted)
    return [value_factor(*pair, source, owner) for pair in pairs]


def in_common_units(coordinates: Sequence[Coordinate]) -> list[Coordinate]:
    """Return labels in the first one's units, or else all as text: dates, or numbers with units."""
    first = next((c for c in coordinates if declared(c.attrs.get("units"))), coordinates[0])
    converted = [found for c in coordinates if (found := _converted(c, first)) is not None]
    return converted if len(converted) == len(coordinates) else list(map(spelled_out, coordinates))


def spelled_out(coordinate: Coordinate) -> Coordinate:
    """Return the coordinate as text that needs no attributes: dates, or numbers with units."""
    distinct, places = np.unique(read_all(coordinate.values), return_inverse=True)
    labels = decoded(Coordinate(("label",), distinct, coordinate.attrs))
    # Dates have no units left.
    units = labels.attrs.get("units", "")
    texts = [f"{label} {units}".strip() for label in labels.to_index_variable().to_index()]
    return Coordinate(coordinate.dims, as_labels(texts)[places].reshape(coordinate.values.shape))


def _calendar(coordinate: Coordinate) -> str:
    name = str(coordinate.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


def _converted(other: Coordinate, first: Coordinate) -> Coordinate | None:
    """Return labels in the units and the calendar of `first`, or None if they cannot be."""
    units, to = (declared(c.attrs.get("units")) for c in (other, first))
    calendars = {_calendar(other), _calendar(first)}
    if not (units and to) or is_text(other.values) or (units == to and len(calendars) == 1):
        return other
    if " since " not in units + to:
        if (factor := ratio(units, to)) is None:  # Such as degrees and degrees_north.
            return None if _known(units) and _known(to) else other
        numbers = read_all(other.values) * np.float64(factor.numerator) / factor.denominator
        single = other.values.dtype == np.float32  # Labels are compared to their own precision.
        return replace(other, values=numbers.astype("f4" if single else "f8"), attrs=first.attrs)
    import xarray as xr

    times = decoded(other)
    # The two Gregorian calendars agree over all of NumPy's dates in nanoseconds.
    alike = times.dtype.kind == "M" and calendars == {"standard", "proleptic_gregorian"}
    origin = decoded(replace(first, dims=("time",), values=np.zeros(1)))
    if "units" in times.attrs | origin.attrs or not (alike or len(calendars) == 1):
        return None
    times.encoding = {"units": to, "calendar": _calendar(first), "dtype": np.dtype(np.float64)}
    with warnings.catch_warnings(action="ignore"):
        return replace(first, values=xr.coders.CFDatetimeCoder().encode(times).to_numpy())

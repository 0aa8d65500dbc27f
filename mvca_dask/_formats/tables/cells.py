"""The numbers in a table's cells, as people write them."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from mvca_dask._core.block import Array

MISSING = frozenset(("", "na", "n/a", "nan", "null", "none", "<na>", "#n/a", "?"))
_TRUTH = {"false": 0.0, "true": 1.0}


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{grouping} '’\u00a0\u202f])\d{{3}}(?:(?P=mark)\d{{3}})*"
    digits = rf"(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+−]?(?:(?:{digits})(?:e[-+−]?\d+)?|inf(?:inity)?)", re.I | re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
# Such as 12%, $5, (3.2), <0.1, 7 kg, a dash or #DIV/0!: no number, but no name either.
_QUANTITY = re.compile(r"[-+−<>(~'$€£¥\s]*\d[\d.,\s]*(?:[-%)$€£¥]|\s[^\W\d]{1,3})?|\W+|#\S+[!?]")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark, or a truth value."""
    cell = cell.strip()
    return cell.lower() in _TRUTH or any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def is_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell.strip())) and not _DOTTED_DATE.fullmatch(cell.strip())


def to_number(cell: str, decimal: str) -> float | None:
    """Return a cell's value, NaN if it is missing, and None if it is not a number."""
    if is_missing(cell):
        return math.nan
    if (match := _NUMBER[decimal].fullmatch(cell.strip())) is None:
        return _TRUTH.get(cell.strip().lower())
    plain = match[0].replace(match["mark"], "") if match["mark"] else match[0]
    return float(plain.replace(decimal, ".").replace("−", "-"))


def plain_numbers(cells: Sequence[str], decimal: str) -> Array | None:
    """Convert cells at once, or return None if any needs `to_number`."""
    text = "\n".join(cells)
    # Python would read the name 1_2 as twelve.
    if "_" in text or (decimal == "," and "." in text):
        return None
    plain = cells if decimal == "." else text.replace(",", ".").split("\n")
    try:
        return np.array(plain, np.float64) if len(plain) == len(cells) else None
    except ValueError:
        return None


def proven_decimal(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that is a number with only one of the two."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip())]
            if len(marks) == 1:
                return marks[0]
    return None

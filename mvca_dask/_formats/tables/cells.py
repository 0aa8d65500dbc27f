"""The numbers in a table's cells, as people write them."""

import math
import re

MISSING = frozenset(("", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "?"))
TRUTH = {"false": 0.0, "true": 1.0}


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{grouping} '’\u00a0\u202f])\d{{3}}(?:(?P=mark)\d{{3}})*"
    digits = rf"(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+−]?(?:(?:{digits})(?:e[-+−]?\d+)?|inf(?:inity)?)", re.I)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
# Such as 12%, $5, (3.2), <0.1, 7 kg, a dash or #DIV/0!: no number, but no name either.
_QUANTITY = re.compile(r"[-+−<>(~'$€£¥\s]*\d[\d.,\s]*(?:[-%)$€£¥]|\s[^\W\d]{1,3})?|\W+|#\S+[!?]")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark, or a truth value."""
    cell = cell.strip()
    return (
        bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell)) or cell.lower() in TRUTH
    )


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def is_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell.strip())) and not _DOTTED_DATE.fullmatch(cell.strip())


def to_number(cell: str, decimal: str) -> float | None:
    """Return a cell's value, NaN if it is missing, and None if it is not a number."""
    if is_missing(cell):
        return math.nan
    if (match := _NUMBER[decimal].fullmatch(cell.strip())) is None:
        return TRUTH.get(cell.strip().lower())
    plain = match[0].replace(match["mark"], "") if match["mark"] else match[0]
    return float(plain.replace(decimal, ".").replace("−", "-"))


def decimal_marks(cell: str) -> str:
    """Return the decimal marks with which a cell is a number, if it has a point or a comma."""
    if "." not in cell and "," not in cell:
        return ""
    return "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip()))

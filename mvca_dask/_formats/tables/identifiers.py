"""Columns of numbers that name a table's rows, and would swamp its measurements as features."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._formats.tables.cells import is_missing

#: Gives the cells of the column at a position, in the first `HEAD_ROWS` rows or fewer.
Head = Callable[[int], Iterable[Any]]
HEAD_ROWS = 200

# Headings are matched as lower-case words. ID1 and BID are genes, and stay one word.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*|\d+|[^\W\d_]+")
_PERSON = "sample|subject|patient|participant|respondent|specimen"
_THING = f"{_PERSON}|row|case|record|obs|observation|serial|s|sl|sr"
_NUMBER = "no|nr|num|number|idx|index|key"
_ID = re.compile(rf"(.* )?(ids?|uu?id|identifier)( ({_NUMBER}|code))?|id [a-z ]+")
_NAME = re.compile(rf"({_THING}) ?(id|{_NUMBER}|names?|code)|(unnamed|level|index level) \d+")
_FIRST = re.compile(rf"index|date|{_PERSON}")
_COUNTER = re.compile(rf"{_PERSON}|{_NUMBER}|row|case|record|obs|observation|serial|s ?n|")
_CLOCK = re.compile("time|year|sec|min|hour|day", re.I)
# Any column of so narrow a table is looked at. In a wider one, a heading must draw attention.
_NARROW = 32


def check_identifiers(labels: Mapping[int, str], head: Head, source: str, *, refuse: bool) -> None:
    """Refuse columns that are identifiers, and warn of serial numbers that may be measurements."""
    last = max(labels, default=0)
    for place, (position, label) in enumerate(labels.items()):
        if not (place < _NARROW or position == last or _may_identify(label)):
            continue
        cells = list(head(position))
        identifier = is_identifier(label, cells, first=place == 0)
        if identifier and refuse:
            raise InputError(
                f"A column of {source}, {label!r}, may name the rows or be data. Say which with "
                "`row_names` (--row-names): its heading, or False (none) if every column is data. "
                "Or leave it out with `drop_columns` (--drop-columns)."
            )
        if identifier or (refuse and _may_be_serial(label, _whole_numbers(cells))):
            warnings.warn(
                f"The column {label!r} of {source} looks like serial numbers, and is used as data. "
                "If it is none, give it as `row_names` (--row-names) or in `drop_columns` "
                "(--drop-columns). row_names=False (--row-names none) confirms it.",
                FitWarning,
                stacklevel=2,
            )


def is_identifier(label: str, cells: Iterable[Any], *, first: bool) -> bool:
    numbers, words = _whole_numbers(cells), _words(label)
    if len(numbers) < 3:
        return False
    distinct = len(set(numbers)) == len(numbers)
    if _ID.fullmatch(words) or _NAME.fullmatch(words):
        # A subject may have many rows. A flag, or the counts of the word "id", are mostly 0 or 1.
        return distinct or 2 * sum(number > 1 for number in numbers) > len(numbers)
    if first and distinct and _FIRST.fullmatch(words):
        return True
    return _is_serial(numbers) and bool(_COUNTER.fullmatch(words))


def is_key(label: str) -> bool:
    """Return whether a heading says that its column identifies the rows."""
    return any(pattern.fullmatch(_words(label)) for pattern in (_ID, _NAME))


def _may_be_serial(label: str, numbers: list[int]) -> bool:
    """Times, years and short series often step by one too, but seldom from 1."""
    from_one = len(numbers) >= 8 and min(numbers) == 1
    return (from_one or (len(numbers) >= 20 and not _CLOCK.search(label))) and _is_serial(numbers)


def _may_identify(label: str) -> bool:
    words = _words(label)
    return any(pattern.fullmatch(words) for pattern in (_ID, _NAME, _COUNTER))


def _words(label: str) -> str:
    return " ".join(_WORD.findall(label)).lower()


def _whole_numbers(cells: Iterable[Any]) -> list[int]:
    """Return the cells that are not missing, or none if any is not a whole number."""
    texts = [text.removesuffix(".0") for text in map(str, cells) if not is_missing(text)]
    return list(map(int, texts)) if all(map(str.isdecimal, texts)) else []


def _is_serial(numbers: list[int]) -> bool:
    """Return whether numbers are consecutive, in any order."""
    return all(after == before + 1 for before, after in pairwise(sorted(numbers)))

"""Columns of numbers that name a table's rows, and would swamp its measurements as features."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from statistics import median
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._formats.tables.cells import is_missing

#: Gives the cells of the column at a position, in the first `HEAD_ROWS` rows or fewer.
Head = Callable[[int], Iterable[Any]]
HEAD_ROWS = 2000

# Headings are matched as lower-case words. ID1 and BID are genes, and stay one word.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*|\d+|[^\W\d_]+")
_PERSON = "sample|subject|patient|participant|respondent|specimen"
_THING = f"{_PERSON}|row|case|record|obs|observation|serial|s|sl|sr"
_NUMBER = "no|nr|num|number|idx|index|key"
_ID = re.compile(rf"(.* )?(ids?|uu?id|identifier)( ({_NUMBER}|code))?|id [a-z ]+")
_NAME = re.compile(rf"({_THING}) ?(id|{_NUMBER}|names?|code)|(unnamed|level|index level) \d+")
_FIRST = re.compile(rf"index|date|{_PERSON}")
_COUNTER = re.compile(rf"{_PERSON}|{_NUMBER}|row|case|record|obs|observation|serial|s ?n|")
_CLOCK = re.compile(r"(.* )?(time\w*|(year|yr|sec|second|min|minute|hour|day)s?)( .*)?")
# Any column of so narrow a table is looked at. In a wider one, a heading must draw attention.
_NARROW = 32


def check_identifiers(labels: Mapping[int, str], head: Head, source: str) -> None:
    """Refuse columns that are identifiers or serial numbers."""
    last = max(labels, default=0)
    for place, (position, label) in enumerate(labels.items()):
        looked_at = place < _NARROW or position == last or _may_identify(label)
        if looked_at and is_identifier(label, head(position), first=place == 0):
            raise InputError(
                f"A column of {source}, {label!r}, may name the rows or be data. Say which with "
                "`row_names` (--row-names): its heading, or False (none) if every column is data. "
                "Or leave it out with `drop_columns` (--drop-columns)."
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
    if _COUNTER.fullmatch(words) and set(_steps(sorted(numbers))) == {1}:
        return True
    # A later column under a number is a channel, such as a wavelength.
    if label.isdecimal() and not first:
        return False
    # Times and years often step by one too, but seldom from 1.
    if _CLOCK.fullmatch(words) and min(numbers) != 1:
        return False
    return _is_serial(numbers) or (first and _is_thinned_serial(numbers))


def is_key(label: str) -> bool:
    """Return whether a heading says that its column identifies the rows."""
    return any(pattern.fullmatch(_words(label)) for pattern in (_ID, _NAME))


def _may_identify(label: str) -> bool:
    words = _words(label)
    return any(pattern.fullmatch(words) for pattern in (_ID, _NAME, _COUNTER))


def _words(label: str) -> str:
    return " ".join(_WORD.findall(label)).lower()


def _whole_numbers(cells: Iterable[Any]) -> list[int]:
    """Return the cells that are not missing, or none if any is not a whole number."""
    numbers = []
    for text in map(str, cells):
        if (digits := text.removesuffix(".0")).isdecimal():
            numbers.append(int(digits))
        elif not is_missing(text):
            return []
    return numbers


def _is_serial(numbers: list[int]) -> bool:
    """Return whether numbers lie too close together to be measurements that never repeat.

    Measurements tie about once for every two pairs that differ by 1, whatever their distribution.
    So 30 such pairs with no tie have a chance of about (2/3)^30, or 5e-6.
    """
    steps = _steps(sorted(numbers))
    neighbours, ties = steps.count(1), steps.count(0)
    if neighbours >= 30 * (1 + ties):
        return True
    # A short series needs more evidence: it is mostly consecutive, and in order or from 1.
    if ties or len(numbers) < 8 or 4 * neighbours < 3 * len(steps):
        return False
    in_order = numbers in (sorted(numbers), sorted(numbers, reverse=True))
    # A few steps from 0 are more often levels or doses.
    return len(numbers) >= 20 or min(numbers) == 1 or (in_order and min(numbers) > 0)


def _is_thinned_serial(numbers: list[int]) -> bool:
    """Return whether numbers rise in uneven steps so small that sorted measurements would tie."""
    steps = _steps(numbers)
    rising = len(numbers) >= 20 and min(steps) > 0 and len(set(steps)) > 1
    return rising and 10 * median(steps) <= min(len(numbers), 200)


def _steps(numbers: list[int]) -> list[int]:
    return [after - before for before, after in pairwise(numbers)]

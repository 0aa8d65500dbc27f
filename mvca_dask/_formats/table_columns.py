"""The numbers in a table's cells, as people write them.

Columns of numbers that name a table's rows, and would swamp its measurements as features.

Which columns of a table hold its numbers, and which one names its rows.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions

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


#: Gives the cells of the column at a position, in the first `HEAD_ROWS` rows or fewer.
Head = Callable[[int], Iterable[Any]]
HEAD_ROWS = 2000

# Headings are matched as lower-case words. ID1 and BID are genes, and stay one word.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*|\d+|[^\W\d_]+")
_PERSON = "sample|subject|patient|participant|respondent|specimen"
_THING = f"{_PERSON}|row|case|record|obs|observation|serial|s|sl|sr"
_NUMBER_WORD = "no|nr|num|number|idx|index|key"
_ID = re.compile(rf"(.* )?(ids?|uu?id|identifier)( ({_NUMBER_WORD}|code))?|id [a-z ]+")
_NAME = re.compile(rf"({_THING}) ?(id|{_NUMBER_WORD}|names?|code)|(unnamed|level|index level) \d+")
_FIRST = re.compile(rf"index|date|{_PERSON}")
_COUNTER = re.compile(rf"{_PERSON}|{_NUMBER_WORD}|row|case|record|obs|observation|serial|s ?n|")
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


@dataclass(frozen=True)
class Roles:
    """Positions among a table's columns."""

    numbers: tuple[int, ...]
    names: int | None
    #: The names of the columns that were left out.
    dropped: tuple[str, ...]


def assign_roles(
    labels: Sequence[str],
    numeric: Sequence[bool],
    head: Head,
    options: ReadOptions,
    source: str,
    names: int | None = None,
) -> Roles:
    """Choose the columns. Text and identifiers are errors, unless the options name them.

    `names` is the column that names the rows if the options choose none.
    """
    dropped = dropped_positions(labels, options, source)
    dropped_before = set(options.dropped_before)
    before = {i for i, label in enumerate(labels) if label in dropped_before}

    if options.row_names is True:
        names = 0
    elif options.row_names is not None and options.row_names is not False:
        names = position_of(options.row_names, labels, source)
    elif options.row_names is None and names is None and 0 in before - dropped:
        names = 0 if is_identifier(labels[0], head(0), first=True) else None
    left_out = dropped | before | (set() if names is None else {names})
    numbers = tuple(i for i in range(len(labels)) if i not in left_out)

    if text := [repr(labels[i]) for i in numbers if not numeric[i]]:
        shown = ", ".join(text[:5]) + (f" and {len(text) - 5} more" if len(text) > 5 else "")
        raise InputError(
            f"{source} has columns that are not numbers: {shown}. Leave them out with "
            "`drop_columns` (--drop-columns), or name the rows by one with `row_names` "
            "(--row-names)."
        )
    if not numbers:
        raise InputError(f"{source} has no column of numbers.")
    if options.row_names is not False and len(numbers) not in (1, options.width_before):
        vouched = set(options.kept_before)
        doubtful = {
            position: labels[position] for position in numbers if labels[position] not in vouched
        }
        check_identifiers(doubtful, head, source)
    return Roles(numbers, names, tuple(labels[i] for i in sorted(left_out)))


def dropped_positions(labels: Sequence[str], options: ReadOptions, source: str) -> set[int]:
    given = () if options.drop_columns is None else options.drop_columns
    given = [given] if isinstance(given, str | int) else given
    return {position_of(column, labels, source) for column in given}


def position_of(column: str | int, labels: Sequence[str], source: str) -> int:
    """Return where a column is, given its name or its position from 0."""
    if isinstance(column, str) and column in labels:
        return labels.index(column)
    if str(column).removeprefix("-").isdecimal() and -len(labels) <= int(column) < len(labels):
        return int(column) % len(labels)
    if str(column) in labels:
        return labels.index(str(column))
    shown = ", ".join(labels[:12]) + (", ..." if len(labels) > 12 else "")
    raise InputError(f"{source} has no column {column!r}. Its columns are {shown}.")

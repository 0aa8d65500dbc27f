"""Which columns of a table hold its numbers, and which one names its rows.

Text tables, Parquet files and data frames share these rules. Numbers that identify the rows would
swamp the measurements if they became features, so such a column is refused until an option says
what it is.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._sources.variable import Catalog, Unreadable

#: The cells that stand for a missing value, in lower case.
MISSING = frozenset(("", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "?"))
#: The most rows that are looked at to tell identifiers from measurements.
HEAD_ROWS = 2000
# Only this many columns, the last one, and those with a telling heading are looked at.
_HEAD_COLUMNS = 32

# Headings are matched as lower-case words. ID1 and BID are genes, and stay one word.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*|\d+|[^\W\d_]+")
_PERSON = "sample|subject|patient|participant|respondent|specimen"
_THING = f"{_PERSON}|row|case|record|obs|observation|serial|s|sl|sr"
_GENE = "gene|probe|probe ?set|entrez|entrez ?gene|ncbi|hgnc|transcript|taxon|otu|accession"
_NUMBER_WORD = "no|nr|num|number|idx|index|key"
_ID = re.compile(rf"(.* )?(ids?|uu?id|identifier)( ({_NUMBER_WORD}|code))?|id [a-z ]+")
_NAME = re.compile(rf"({_THING}) ?(id|{_NUMBER_WORD}|names?|code)|(unnamed|level|index level) \d+")
_ASSAYED = re.compile(rf"({_GENE}|tax(?=id)) ?(id|{_NUMBER_WORD}|names?|code)?")
_FIRST = re.compile(rf"index|date|{_PERSON}")
_COUNTER = re.compile(rf"{_PERSON}|{_NUMBER_WORD}|row|case|record|obs|observation|serial|s ?n|")
_CLOCK = re.compile(r"(.* )?(time\w*|(year|yr|sec|second|min|minute|hour|day)s?)( .*)?")


class Roles(NamedTuple):
    #: The positions of the features, and of the column that names the rows.
    numbers: tuple[int, ...]
    names: int | None
    #: The headings of all the columns that are not features.
    dropped: tuple[str, ...]


def assign_roles(
    labels: Sequence[str],
    numeric: Sequence[bool],
    head: Callable[[int], Iterable[Any]],
    options: ReadOptions,
    source: str,
    names: int | None = None,
) -> Roles:
    """Choose the columns. Text and identifiers are errors, unless the options name them.

    `head(i)` gives up to `HEAD_ROWS` cells of column i. `names` is the column that names the rows
    if the options choose none.
    """
    dropped = dropped_positions(labels, options, source)
    dropped_before, kept_before = set(options.dropped_before), set(options.kept_before)
    before = {i for i, label in enumerate(labels) if label in dropped_before}
    if (given := options.row_names) is not None:
        names = None if given is False else position_of(given, labels, source)
    elif names is None and 0 in before - dropped:
        names = 0 if _is_identifier(labels[0], head(0), first=True) else None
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
        doubtful = [i for i in numbers if labels[i] not in kept_before]
        for rank, i in enumerate(doubtful):
            label = labels[i]
            words = _words(label)
            telling = is_key(label) or _COUNTER.fullmatch(words) or _ASSAYED.fullmatch(words)
            looked_at = rank < _HEAD_COLUMNS or i == doubtful[-1] or telling
            if looked_at and _is_identifier(label, head(i), first=rank == 0):
                raise InputError(
                    f"A column of {source}, {label!r}, may name the rows or be data. Say which "
                    "with `row_names` (--row-names): its heading, or False (none) if every column "
                    "is data. Or leave it out with `drop_columns` (--drop-columns)."
                )
    return Roles(numbers, names, tuple(labels[i] for i in sorted(left_out)))


def with_vectors(vectors: Catalog, numbers: Iterable[str], source: str) -> Catalog:
    """Return a table's columns of vectors. One must be chosen if `numbers` are measurements too."""
    if all(map(is_key, numbers)):
        return vectors
    reason = (
        f"it has columns that are not numbers: {', '.join(map(repr, vectors))}. Choose one of "
        "these as the matrix with `variable` (--variable), or leave them out with `drop_columns`"
    )
    aside = {name: array.labelled(auxiliary=True) for name, array in vectors.items()}
    return {"": Unreadable(source, reason), **aside}


def vectors_and_key(
    labels: Sequence[str], vectors: Sequence[str], options: ReadOptions, source: str
) -> tuple[list[str], str | None, frozenset[str]]:
    """Return the columns of vectors that are kept, the one that names the rows, and the dropped."""
    positions = dropped_positions(labels, options, source) if vectors else ()
    dropped = frozenset({labels[i] for i in positions}).union(options.dropped_before)
    keys = [name for name in labels if name not in {*vectors, *dropped} and is_key(name)]
    key = min(keys, key=len, default=None)
    if vectors and (given := options.row_names) is not None:
        key = None if given is False else labels[position_of(given, labels, source)]
    return [name for name in vectors if name not in dropped], key, dropped


def dropped_positions(labels: Sequence[str], options: ReadOptions, source: str) -> set[int]:
    given = () if options.drop_columns is None else options.drop_columns
    given = [given] if isinstance(given, str | int) else given
    return {position_of(column, labels, source) for column in given}


def position_of(column: str | int, labels: Sequence[str], source: str) -> int:
    """Return where a column is, given its name or its position from 0. True is the first."""
    column = 0 if column is True else column
    if isinstance(column, str) and column in labels:
        return labels.index(column)
    if str(column).removeprefix("-").isdecimal() and -len(labels) <= int(column) < len(labels):
        return int(column) % len(labels)
    if str(column) in labels:
        return labels.index(str(column))
    shown = ", ".join(labels[:12]) + (", ..." if len(labels) > 12 else "")
    raise InputError(f"{source} has no column {column!r}. Its columns are {shown}.")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_key(label: str) -> bool:
    """Return whether a heading says that its column identifies the rows."""
    words = _words(label)
    return bool(_ID.fullmatch(words) or _NAME.fullmatch(words))


def _is_identifier(label: str, cells: Iterable[Any], *, first: bool) -> bool:
    """Judge a column by its heading, its first cells, and whether it is the table's first."""
    numbers, words = _whole_numbers(cells), _words(label)
    if len(numbers) < 3:
        return False
    distinct = len(set(numbers)) == len(numbers)
    if is_key(label):
        # A subject may have many rows. A flag, or the counts of the word "id", are mostly 0 or 1.
        return distinct or 2 * sum(number > 1 for number in numbers) > len(numbers)
    if first and distinct and _FIRST.fullmatch(words):
        return True
    # Several probes may measure one gene. The counts of the word "gene" are small.
    if _ASSAYED.fullmatch(words) and (distinct or median(numbers) > 1000):
        return True
    # Excel stores the dates since 1955 as numbers above 20,000, which the days of a trial are not.
    if first and words == "day" and min(numbers) > 20_000:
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


def _words(label: str) -> str:
    return " ".join(_WORD.findall(label)).lower()


def _whole_numbers(cells: Iterable[Any]) -> list[int]:
    """Return the cells that are not missing, or none if any is not a whole number."""
    texts = [text.removesuffix(".0") for text in map(str, cells) if not is_missing(text)]
    return list(map(int, texts)) if all(map(str.isdecimal, texts)) else []


def _is_serial(numbers: list[int]) -> bool:
    """Return whether numbers lie too close together to be measurements that never repeat.

    Among measurements, two values are equal about half as often as they differ by 1. So 30 pairs
    that differ by 1, with no equal pair, have a chance of about (2/3)^30, or 5e-6.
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

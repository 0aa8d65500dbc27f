"""Which columns of a table hold its numbers, and which one names its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.tables.identifiers import Head, check_identifiers, is_identifier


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

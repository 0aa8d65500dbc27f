"""Where the header, the names and the numbers of a text table are, judged from its first rows.

`csv.Sniffer.has_header` takes a vote, and so can lose a row of data. Here a row is a header only
if it cannot be data, and where it could be either, the error names the option that decides.
"""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions, table_columns
from mvca_dask._formats.table_columns import HEAD_ROWS, Roles, is_missing

TRUTH = {"false": 0.0, "true": 1.0}
# The layout is judged from 200 rows, or from as few as 16 if they hold this many cells.
_FEWEST_ROWS, _LAYOUT_ROWS, _HEAD_CELLS = 16, 200, 2**15
# For each decimal mark, a number whose thousands may be grouped by the other, a space or a quote.
_NUMBER = {
    decimal: re.compile(
        r"[-+−]?(?:(?:"
        rf"(?:\d+|[1-9]\d{{0,2}}(?P<mark>[{other} '’\u00a0\u202f])\d{{3}}(?:(?P=mark)\d{{3}})*)"
        rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+−]?\d+)?|inf(?:inity)?)",
        re.I,
    )
    for decimal, other in ((".", ","), (",", "."))
}
# Such as 12%, $5, (3.2), <0.1, 7 kg, a dash or #DIV/0!: no number, but no name either.
_QUANTITY = re.compile(r"[-+−<>(~'$€£¥\s]*\d[\d.,\s]*(?:[-%)$€£¥]|\s[^\W\d]{1,3})?|\W+|#\S+[!?]")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
# The name of a row that may label the columns.
_AXIS = re.compile(r"wave|lambda|freq|band|channel|shift|time|year|m/z|\b(nm|ppm|mz)\b", re.I)
_SKIP = "count the lines above the table with `skip_rows` (--skip-rows)"


class Row(NamedTuple):
    #: The line on which it starts, counted from 1 as an editor does.
    line: int
    cells: list[str]


class TableLayout(NamedTuple):
    first_row: Row
    #: The header's cells, or the columns' positions if there is none.
    labels: list[str]
    has_header: bool
    roles: Roles
    #: How many unnamed, empty columns there are at the left.
    margin: int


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
    marks = ".," if "." in cell or "," in cell else ""
    return "".join(mark for mark in marks if _NUMBER[mark].fullmatch(cell.strip()))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark, or a truth value."""
    cell = cell.strip()
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values()) or cell.lower() in TRUTH


def _is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def _is_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell.strip())) and not _DOTTED_DATE.fullmatch(cell.strip())


def find_layout(
    table: Iterable[Row], delimiter: str, options: ReadOptions, source: str
) -> TableLayout:
    """Judge a table from its first rows that are not empty. `source` names it in messages."""
    head, n_cells = [], 0
    for row in itertools.islice(table, _LAYOUT_ROWS + HEAD_ROWS):
        head.append(row)
        n_cells += len(row.cells)
        if n_cells > _HEAD_CELLS and len(head) >= _FEWEST_ROWS:
            break
    rows = head[:_LAYOUT_ROWS]
    if not any(any(row.cells) for row in rows):
        raise InputError(f"{source} has no rows.")
    later = rows[len(rows) // 2 :]
    width = statistics.mode(len(row.cells) for row in later)
    top = 0 if options.skip_rows is not None else _top(rows, later, width, delimiter)
    first, *rest = rows[top:]
    if len(first.cells) == width - 1 and any(width - 1 in _filled([row]) for row in rest):
        # R leaves out the header's cell above the row names.
        first = Row(first.line, ["", *first.cells]) if _is_text(first) else first
    filled = _filled([first, *rest])
    margin, width = filled[0], min(filled[-1] + 1, max(width, len(first.cells)))

    above = rows[top - 1] if top else None
    if above and above.line + 1 == first.line and _is_text(first):
        headed = _filled([first])
        if len(headed) > 1 and _filled([above])[-1:] == headed[-1:]:
            raise InputError(
                f"Either of lines {above.line} and {first.line} of {source} may be the header. "
                f"Remove the other, or {_SKIP}."
            )
    has_header = options.header
    if has_header is None:
        has_header = _is_header(source, first, rest, range(margin, width))
    body = rest if has_header else [first, *rest]
    if not body:
        raise InputError(f"{source} has a header but no rows.")
    if not has_header and options.skip_rows is None:
        _check_first_row(source, delimiter, above, first)

    headings = [_cell(first, p).removeprefix("# ") if has_header else "" for p in range(width)]
    labels = [heading or str(position) for position, heading in enumerate(headings)]
    numeric = _numeric(body, width)
    names, dropped = None, table_columns.dropped_positions(labels, options, source)
    if options.row_names is None and margin not in dropped:
        cells = _column(body, margin)
        unnamed = has_header and headings[margin] in ("", "Unnamed: 0")
        if _holds_names(source, cells, numeric=numeric[margin], unnamed=unnamed):
            names = margin
    options = replace(options, dropped_before=(*options.dropped_before, *labels[:margin]))
    if not any(numeric[:width]):
        raise InputError(
            f"{source} has only columns that are not numbers, such as {_cell(body[0], margin)!r}. "
            f"If {delimiter!r} does not separate its cells, give `delimiter` (--delimiter)."
        )
    # Shuffled serial numbers show only among many rows.
    cells_of = partial(_column, [*body, *head[_LAYOUT_ROWS:]][:HEAD_ROWS])
    roles = table_columns.assign_roles(labels, numeric, cells_of, options, source, names)
    if options.header is not False and None in (options.header, options.skip_rows):
        _check_no_labels(source, body, roles)
    if not has_header:
        # Without names, a position would pick out some other column of another table.
        roles = roles._replace(dropped=())
    return TableLayout(body[0], labels, has_header, roles, margin)


def _cell(row: Row, position: int) -> str:
    return row.cells[position].strip() if position < len(row.cells) else ""


def _column(rows: Sequence[Row], position: int) -> list[str]:
    return [_cell(row, position) for row in rows]


def _filled(rows: Sequence[Row]) -> list[int]:
    """Return the positions at which some row has something."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    return [position for position, cells in enumerate(columns) if any(map(str.strip, cells))]


def _numeric(rows: Sequence[Row], width: int) -> list[bool]:
    """Flag each column that has any number, so that a stray word in it is later reported."""
    columns = itertools.zip_longest(*(row.cells for row in rows), [""] * width, fillvalue="")
    return [any(map(is_number, cells)) or all(map(is_missing, cells)) for cells in columns]


def _is_text(row: Row) -> bool:
    return any(map(_is_word, row.cells)) and not any(map(is_number, row.cells))


def _top(rows: Sequence[Row], later: Sequence[Row], width: int, delimiter: str) -> int:
    """Return where the table starts: go up from its first full row of numbers to any title."""
    columns = _filled(later) or [0]
    numeric = _numeric(later, width)
    full = (i for i, row in enumerate(rows) if len(row.cells) == width and not _is_text(row))
    top = next(full, 0)
    while top:
        row = rows[top - 1]
        words = any(_is_word(_cell(row, position)) for position in columns if numeric[position])
        only_first = len(columns) > 1 and _filled([row])[-1:] <= columns[:1]
        # A name with no values beside it may be a row of data.
        not_data = words or len(row.cells) < width
        title = (only_first and not_data) or abs(len(row.cells) - width) > 1
        remark = row.cells[0] == "#" and (delimiter == " " or len(row.cells) != width)
        if (title and _is_text(row)) or remark:
            break
        top -= 1
        if _is_text(row) and not_data:  # The header.
            break
    return top


def _check_first_row(source: str, delimiter: str, title: Row | None, first: Row) -> None:
    """Refuse a first row of data that may be a title, or a title that may be a header."""
    if _is_text(first):
        raise InputError(
            f"Line {first.line} of {source} may be a title, or a row whose values are missing. "
            f"To say which, {_SKIP}."
        )
    halves = len(first.cells) == 2 and all(cell.lstrip("-").isdigit() for cell in first.cells)
    if halves and title and len(title.cells) == 1 and delimiter == ",":
        raise InputError(
            f"{source} may be one column with decimal commas, or two columns under a title. "
            f"Give `decimal` (--decimal ,), or {_SKIP}."
        )


def _check_no_labels(source: str, body: Sequence[Row], roles: Roles) -> None:
    """Refuse a further header of numbers, such as wavelengths under the bands' names."""
    n_suspects = min(3, (len(body) + 1) // 2, len(body) - 1) if len(roles.numbers) > 2 else 0
    names = [] if roles.names is None else _column(body, roles.names)
    named = [bool(_AXIS.search(name)) for name in names] or [False] * len(body)
    for index in reversed(range(n_suspects)):
        values = _values([body[index]], roles.numbers)[0]
        if not _monotonic(values):
            continue
        signs = _signs_of_labels(values, _values(body[n_suspects:], roles.numbers), 0.1)
        # Real samples show one sign by chance, so two are needed.
        if sum(signs) + (named[index] and not any(named[n_suspects:])) > 1:
            line = body[index].line
            raise InputError(
                f"Line {line} of {source} counts up or down as the rows below do not, so it may "
                "label the columns. Say where the table starts with both `skip_rows` and `header`: "
                f"--skip-rows {line - 1} --header takes that line as the header. If it is a "
                "sample, skip only the lines above the real header, or give --no-header."
            )


def _is_header(source: str, first: Row, rest: Sequence[Row], columns: range) -> bool:
    corner, *others = (_cell(first, position) for position in columns)
    if not corner and others == [str(count) for count in range(len(others))] != []:
        return True  # As pandas saves an array.
    flags = _numeric(rest or [first], columns.stop)
    numeric = [position for position in columns if flags[position]] or list(columns)
    cells = [_cell(first, position) for position in numeric]
    words, numbers = list(filter(_is_word, cells)), list(filter(is_number, cells))
    markers = all(map(_is_quantity, words)) or len(set(words)) == 1 < len(words)
    if words and numbers:
        doubt = f"has both numbers and text, such as {words[0]!r}"
    elif words and (markers or 2 * len(words) < len(cells)):
        doubt = f"has {words[0]!r} and little else above the numbers"
    elif numbers and not corner and rest and all(_column(rest, columns[0])):
        doubt = "has numbers after an empty corner"
    elif numbers and _stands_out(first, rest, numeric):
        doubt = "counts up or down as no other row does"
    else:
        return bool(words)
    raise InputError(
        f"Line {first.line} of {source} {doubt}, so it may be a header or a row of data. "
        f"Say which with `header` (--header or --no-header). If it is neither, {_SKIP}."
    )


def _stands_out(first: Row, rest: Sequence[Row], numeric: Sequence[int]) -> bool:
    """Return whether the first row alone looks like years, wavenumbers or 0, 1, 2."""
    values = _values([first, *rest], numeric)
    if not rest or not _monotonic(values[0]):
        return False
    whole = [all(_cell(row, p).isdigit() for p in numeric) for row in (first, *rest)]
    return any(_signs_of_labels(values[0], values[1:], 1e-5)) or (whole[0] and not any(whole[1:]))


def _signs_of_labels(values: Array, others: Array, unevenness: float) -> tuple[bool, ...]:
    """Return three signs that a monotonic row labels the columns, unlike the `others`.

    It alone has even steps; it alone is monotonic, over 8 or more values; it is 10 times larger.
    """

    def even(row: Array) -> bool:
        return len(row) > 2 and np.allclose(np.diff(row), row[1] - row[0], rtol=unevenness)

    ordered = list(filter(_monotonic, others))
    return (
        even(values) and not any(map(even, ordered)),
        len(values) > 7 and not ordered,
        0 < abs(others).max() < values.min() / 10,
    )


def _monotonic(values: Array) -> bool:
    steps = np.diff(values)
    return bool((len(steps) > 0 and steps.min() > 0) or (len(steps) > 2 and steps.max() < 0))


def _values(rows: Sequence[Row], positions: Sequence[int]) -> Array:
    """Return the rows' numbers, or zeros for a row that holds anything else."""
    values = np.zeros((len(rows), len(positions)))
    for target, row in zip(values, rows, strict=True):
        with suppress(ValueError, IndexError):
            target[:] = [float(row.cells[position].replace(",", ".")) for position in positions]
    return np.nan_to_num(values, posinf=0, neginf=0)


def _holds_names(source: str, cells: Sequence[str], *, numeric: bool, unnamed: bool) -> bool:
    """Return whether a first column names the rows, and holds no categories or measurements."""
    if not numeric:
        repeats = len(cells) > 3 and 2 * len(set(cells)) <= len(cells)
        return not (repeats or all(_is_quantity(cell) or is_missing(cell) for cell in cells))
    if unnamed and not (all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)):
        raise InputError(
            f"The first column of {source} has numbers but no heading, so it may name the rows "
            "or be data. Say which with `row_names`, 0 or False (--row-names 0 or none)."
        )
    return unnamed

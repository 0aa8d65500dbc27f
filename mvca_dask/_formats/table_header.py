"""A delimited text file, as pieces of whole lines and as rows of cells.

Where the header, the names and the numbers of a text table are, judged from its first rows.

`csv.Sniffer.has_header` takes a vote, and so can lose a row of data. Here a row is a header only
if it cannot be data, and where it could be either, the error names the option that decides.
"""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import open_unpacked
from mvca_dask._formats.table_columns import (
    HEAD_ROWS,
    Roles,
    assign_roles,
    dropped_positions,
    is_missing,
    is_number,
    is_quantity,
    is_word,
)

# Commas and spaces come last, because they also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_LINES_IN_A_CELL = 100
_SAMPLED_LINES = 40


class Piece(NamedTuple):
    #: The number of its first line, counted from 1 as an editor does.
    line: int
    text: str


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    first_line: int
    #: A space stands for any run of white space.
    delimiter: str = ","

    def pieces(self, n_characters: int = 2**14) -> Iterator[Piece]:
        """Yield the text in pieces that end with a line, and outside quotes."""
        line = self.first_line
        try:
            with (
                open_unpacked(self.path) as stream,
                io.TextIOWrapper(stream, self.encoding) as file,
            ):
                next(itertools.islice(file, line - 1, line - 1), None)
                while text := file.read(n_characters) + file.readline():
                    if '"' in text and text.count('"') % 2:
                        text += _rest_of_cell(file)
                    if self.delimiter == " ":
                        text = "\n".join(" ".join(row.split()) for row in text.split("\n"))
                    yield Piece(line, text)
                    line += text.count("\n")
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.encoding.removesuffix('-sig')} text. Give its "
                "`encoding` (--encoding): spreadsheets often save cp1252 or utf-16."
            ) from None

    def rows(self, piece: Piece | None = None) -> Iterator[Row]:
        """Yield the rows that are not empty, of one piece or of the whole file."""
        for first, text in [piece] if piece else self.pieces():
            lines = (f"{line}\n" if line.strip() else "\n" for line in text.split("\n"))
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
            line = first
            for cells in reader:
                if first + reader.line_num > line + 1:
                    self._check_quotes(cells, line)
                # A lone pair of quotes is how a missing value is saved in a single column.
                if any(map(str.strip, cells)) or cells == [""]:
                    yield Row(line, cells)
                line = first + reader.line_num

    def _check_quotes(self, cells: list[str], line: int) -> None:
        """Refuse a cell over several lines that has swallowed rows, as after a stray quote."""
        for start, newline, _ in (cell.partition("\n") for cell in cells):
            if newline and start.count(self.delimiter) >= max(1, len(cells) - 1):
                raise InputError(
                    f"A quote on line {line} of {self.path} is not closed on that line, and "
                    "takes the rows below into one cell. Close it or remove it."
                )


def open_text(path: Path, options: ReadOptions) -> TextFile:
    if (options.skip_rows or 0) < 0:
        raise InputError(f"skip_rows must not be negative, as {options.skip_rows} is.")
    file = TextFile(path, options.encoding or "utf-8-sig", 1 + (options.skip_rows or 0))
    if options.delimiter is None:
        delimiter = _delimiter(file, _DELIMITERS.replace(options.decimal or "\0", ""))
    elif len(delimiter := _SPELLINGS.get(options.delimiter, options.delimiter)) != 1:
        raise InputError(f"delimiter must be one character, 'tab' or 'space', not {delimiter!r}.")
    return replace(file, delimiter=delimiter)


def _delimiter(file: TextFile, marks: str) -> str:
    """Return the first mark that most lines hold, preferring one that they hold equally often."""
    lines = (line for piece in file.pieces() for line in piece.text.split("\n"))
    filled = (line.strip(" ")[: 2**16] for line in lines if line.strip(_DELIMITERS))
    head = list(itertools.islice(filled, _SAMPLED_LINES))
    if any("\0" in line for line in head):
        raise InputError(
            f"{file.path} holds NUL bytes, so is not {file.encoding.removesuffix('-sig')} text. "
            "If it is utf-16, say so with `encoding` (--encoding)."
        )
    # The later lines are past any title, and what is inside quotes separates nothing.
    body = [re.sub(r'"[^"]*"', "text", line) for line in head[len(head) // 2 :]]

    def uneven(mark: str) -> bool:
        counts = [len(line.split()) if mark == " " else line.count(mark) for line in body]
        return counts.count(statistics.mode(counts)) < 0.9 * len(counts)

    common = [mark for mark in marks if 2 * sum(mark in line for line in body) > len(body)]
    return min(common, key=uneven, default="\t")


def _rest_of_cell(file: Iterator[str]) -> str:
    """Return the lines up to a closing quote. A stray quote has none, so the search is short."""
    lines = []
    for line in itertools.islice(file, _LINES_IN_A_CELL):
        lines.append(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


_HEAD_CELLS = 2**15
_HEAD_ROWS = range(16, 200)
_AXIS = re.compile(r"wave|lambda|freq|band|channel|shift|time|year|m/z|\b(nm|ppm|mz)\b", re.I)
_SKIP = "count the lines above the table with `skip_rows` (--skip-rows)"


@dataclass(frozen=True)
class Structure:
    first_row: Row
    width: int
    #: The header's cells, or the columns' positions if there is none.
    labels: tuple[str, ...]
    has_header: bool
    roles: Roles
    #: Unnamed columns at the left that hold nothing.
    margin: int


def find_structure(file: TextFile, options: ReadOptions) -> Structure:
    rows = _head(file)
    later = rows[len(rows) // 2 :]
    width = statistics.mode(len(row.cells) for row in later)
    top = 0 if options.skip_rows is not None else _top(rows, later, width, file.delimiter)
    first, *rest = rows[top:]
    if len(first.cells) == width - 1 and any(width - 1 in _filled([row]) for row in rest):
        # R leaves out the header's cell above the row names.
        first = Row(first.line, ["", *first.cells]) if _is_text(first) else first
    filled = _filled([first, *rest])
    margin, width = filled[0], min(filled[-1] + 1, max(width, len(first.cells)))

    above = rows[top - 1] if top else None
    _check_one_header(file, above, first)
    has_header = options.header
    if has_header is None:
        has_header = _is_header(file, first, rest, range(margin, width))
    body = rest if has_header else [first, *rest]
    if not body:
        raise InputError(f"{file.path} has a header but no rows.")
    if not has_header and options.skip_rows is None:
        _check_first_row(file, above, first)

    headings = [_cell(first, p).removeprefix("# ") if has_header else "" for p in range(width)]
    labels = [heading or str(position) for position, heading in enumerate(headings)]
    numeric = _numeric(body, width)
    source, names = str(file.path), None
    if options.row_names is None and margin not in dropped_positions(labels, options, source):
        cells = _column(body, margin)
        unnamed = has_header and headings[margin] in ("", "Unnamed: 0")
        if _holds_names(file, cells, numeric=numeric[margin], unnamed=unnamed):
            names = margin
    options = replace(options, dropped_before=(*options.dropped_before, *labels[:margin]))
    if not any(numeric[:width]):
        raise InputError(
            f"{source} has only columns that are not numbers, such as {_cell(body[0], margin)!r}. "
            f"If {file.delimiter!r} does not separate its cells, give `delimiter` (--delimiter)."
        )
    sample = _lengthened(file, body)
    roles = assign_roles(labels, numeric, partial(_column, sample), options, source, names)
    if options.header is not False and None in (options.header, options.skip_rows):
        _check_no_labels(file, body, roles)
    if not has_header:
        # Without names, a position would pick out some other column of another table.
        roles = replace(roles, dropped=())
    return Structure(body[0], width, tuple(labels), has_header, roles, margin)


def _head(file: TextFile) -> list[Row]:
    head, n_cells = [], 0
    for row in itertools.islice(file.rows(), _HEAD_ROWS.stop):
        head.append(row)
        n_cells += len(row.cells)
        if n_cells > _HEAD_CELLS and len(head) in _HEAD_ROWS:
            break
    if not any(any(row.cells) for row in head):
        raise InputError(f"{file.path} has no rows.")
    return head


def _lengthened(file: TextFile, body: list[Row]) -> list[Row]:
    """Return more rows of a narrow table, since shuffled serial numbers show only among many."""
    count = min(HEAD_ROWS, _HEAD_CELLS // max(1, len(body[0].cells)))
    if not _HEAD_ROWS.stop // 2 < len(body) < count:
        return body
    return list(itertools.islice((row for row in file.rows() if row.line >= body[0].line), count))


def _cell(row: Row, position: int) -> str:
    return row.cells[position].strip() if position < len(row.cells) else ""


def _column(rows: Sequence[Row], position: int) -> list[str]:
    return [_cell(row, position) for row in rows]


def _filled(rows: Sequence[Row]) -> list[int]:
    """Return the positions at which some row has something."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    return [position for position, cells in enumerate(columns) if any(map(str.strip, cells))]


def _numeric(rows: Sequence[Row], width: int) -> list[bool]:
    """A column with any number is numeric, so that a stray word in it is reported."""
    columns = itertools.zip_longest(*(row.cells for row in rows), [""] * width, fillvalue="")
    return [any(map(is_number, cells)) or all(map(is_missing, cells)) for cells in columns]


def _is_text(row: Row) -> bool:
    return any(map(is_word, row.cells)) and not any(map(is_number, row.cells))


def _top(rows: Sequence[Row], later: Sequence[Row], width: int, delimiter: str) -> int:
    """Climb from the first full row of numbers, up to a header or to just below a title."""
    columns = _filled(later) or [0]
    numeric = _numeric(later, width)
    full = (i for i, row in enumerate(rows) if len(row.cells) == width and not _is_text(row))
    top = next(full, 0)
    while top:
        row = rows[top - 1]
        words = any(is_word(_cell(row, position)) for position in columns if numeric[position])
        lone = len(columns) > 1 and _filled([row])[-1:] <= columns[:1]
        # A name with no values beside it may be a row of data.
        title = (lone and (words or len(row.cells) < width)) or abs(len(row.cells) - width) > 1
        remark = row.cells[0] == "#" and (delimiter == " " or len(row.cells) != width)
        if (title and _is_text(row)) or remark:
            break
        top -= 1
        if _is_text(row) and (words or len(row.cells) < width):
            break
    return top


def _check_one_header(file: TextFile, above: Row | None, first: Row) -> None:
    filled = _filled([first])
    touching = above is not None and above.line + 1 == first.line and _is_text(first)
    if above and touching and len(filled) > 1 and _filled([above])[-1:] == filled[-1:]:
        raise InputError(
            f"Either of lines {above.line} and {first.line} of {file.path} may be the header. "
            f"Remove the other, or {_SKIP}."
        )


def _check_first_row(file: TextFile, title: Row | None, first: Row) -> None:
    """Refuse a first row of data that may be a title, or a title that may be a header."""
    if _is_text(first):
        raise InputError(
            f"Line {first.line} of {file.path} may be a title, or a row whose values are missing. "
            f"To say which, {_SKIP}."
        )
    halves = len(first.cells) == 2 and all(cell.lstrip("-").isdigit() for cell in first.cells)
    if halves and title and len(title.cells) == 1 and file.delimiter == ",":
        raise InputError(
            f"{file.path} may be one column with decimal commas, or two columns under a title. "
            f"Give `decimal` (--decimal ,), or {_SKIP}."
        )


def _check_no_labels(file: TextFile, body: Sequence[Row], roles: Roles) -> None:
    """Refuse a further header of numbers, such as wavelengths under the bands' names."""
    n_suspects = min(3, (len(body) + 1) // 2, len(body) - 1) if len(roles.numbers) > 2 else 0
    names = [] if roles.names is None else _column(body, roles.names)
    named = [bool(_AXIS.search(name)) for name in names] or [False] * len(body)
    for index in reversed(range(n_suspects)):
        values = _values([body[index]], roles.numbers)[0]
        if not _ordered(values):
            continue
        signs = _signs_of_labels(values, _values(body[n_suspects:], roles.numbers), 0.1)
        # Any one sign is met by chance in real samples.
        if sum(signs) + (named[index] and not any(named[n_suspects:])) > 1:
            line = body[index].line
            raise InputError(
                f"Line {line} of {file.path} counts up or down as the rows below do not, so it may "
                "label the columns. Say where the table starts with both `skip_rows` and `header`: "
                f"--skip-rows {line - 1} --header takes that line as the header. If it is a "
                "sample, skip only the lines above the real header, or give --no-header."
            )


def _is_header(file: TextFile, first: Row, rest: Sequence[Row], columns: range) -> bool:
    corner, *others = (_cell(first, position) for position in columns)
    if not corner and others == [str(count) for count in range(len(others))] != []:
        return True  # As pandas saves an array.
    flags = _numeric(rest or [first], columns.stop)
    numeric = [position for position in columns if flags[position]] or list(columns)
    cells = [_cell(first, position) for position in numeric]
    words, numbers = list(filter(is_word, cells)), list(filter(is_number, cells))
    markers = all(map(is_quantity, words)) or len(set(words)) == 1 < len(words)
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
        f"Line {first.line} of {file.path} {doubt}, so it may be a header or a row of data. "
        f"Say which with `header` (--header or --no-header). If it is neither, {_SKIP}."
    )


def _stands_out(first: Row, rest: Sequence[Row], numeric: Sequence[int]) -> bool:
    """Return whether the first row alone looks like years, wavenumbers or 0, 1, 2."""
    values = _values([first], numeric)[0]
    if not rest or not _ordered(values):
        return False
    others = _values(rest, numeric)
    whole = [all(_cell(row, p).isdigit() for p in numeric) for row in (first, *rest)]
    return any(_signs_of_labels(values, others, 1e-5)) or (whole[0] and not any(whole[1:]))


def _signs_of_labels(values: Array, others: Array, unevenness: float) -> tuple[bool, ...]:
    """Whether only this ordered row steps evenly; is in order for so long; is so large."""

    def even(row: Array) -> bool:
        return len(row) > 2 and np.allclose(np.diff(row), row[1] - row[0], rtol=unevenness)

    ordered = list(filter(_ordered, others))
    return (
        even(values) and not any(map(even, ordered)),
        len(values) > 7 and not ordered,
        0 < abs(others).max() < values.min() / 10,
    )


def _ordered(values: Array) -> bool:
    steps = np.diff(values)
    return bool((len(steps) > 0 and steps.min() > 0) or (len(steps) > 2 and steps.max() < 0))


def _values(rows: Sequence[Row], positions: Sequence[int]) -> Array:
    """Return the rows' numbers, or zeros for a row that holds anything else."""
    values = np.zeros((len(rows), len(positions)))
    for target, row in zip(values, rows, strict=True):
        with suppress(ValueError, IndexError):
            target[:] = [float(row.cells[position].replace(",", ".")) for position in positions]
    return np.nan_to_num(values, posinf=0, neginf=0)


def _holds_names(file: TextFile, cells: Sequence[str], *, numeric: bool, unnamed: bool) -> bool:
    """Return whether a first column names the rows, and holds no categories or measurements."""
    if not numeric:
        repeats = len(cells) > 3 and 2 * len(set(cells)) <= len(cells)
        return not (repeats or all(is_quantity(cell) or is_missing(cell) for cell in cells))
    if unnamed and not (all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)):
        raise InputError(
            f"The first column of {file.path} has numbers but no heading, so it may name the rows "
            "or be data. Say which with `row_names`, 0 or False (--row-names 0 or none)."
        )
    return unnamed

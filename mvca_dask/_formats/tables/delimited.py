"""A delimited text file, as pieces of whole lines and as rows of cells."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.streams import open_unpacked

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

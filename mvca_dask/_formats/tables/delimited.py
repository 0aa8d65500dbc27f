"""The rows of a delimited text file, split by the standard library's reader and sniffer."""

import csv
import io
import itertools
import re
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mvca_dask._core.errors import InputError
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import open_unpacked

# Commas and spaces come last, because they also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SNIFFED_LINES = 40


class Row(NamedTuple):
    #: Counted from 1, as an editor does.
    line: int
    cells: list[str]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    skip_rows: int
    #: A space stands for any run of white space.
    delimiter: str = ","

    def lines(self) -> Generator[str, None, None]:
        with open_unpacked(self.path) as stream:
            try:
                text = io.TextIOWrapper(stream, self.encoding, newline="")
                yield from itertools.islice(text, self.skip_rows, None)
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not {self.encoding.removesuffix('-sig')} text. Give its "
                    "`encoding` (--encoding): spreadsheets often save cp1252 or utf-16."
                ) from None

    def rows(self) -> Generator[Row, None, None]:
        """Yield the rows that are not empty."""
        lines = (line if line.strip() else "\n" for line in self.lines())
        if self.delimiter == " ":
            lines = (" ".join(line.split()) for line in lines)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        end = 0
        try:
            for cells in reader:
                start, end = end + 1, reader.line_num
                if end > start:
                    self._check_quotes(cells, start + self.skip_rows)
                # A lone pair of quotes is how a missing value is saved in a single column.
                if any(map(str.strip, cells)) or cells == [""]:
                    yield Row(reader.line_num + self.skip_rows, cells)
        except csv.Error as error:
            line = reader.line_num + self.skip_rows
            raise InputError(f"{self.path} cannot be split at line {line}: {error}.") from None

    def _check_quotes(self, cells: list[str], line: int) -> None:
        """Refuse a cell over several lines that has swallowed rows, as after a stray quote."""
        for cell in cells:
            lines = cell.splitlines()
            if len(lines) > 1 and lines[0].count(self.delimiter) >= max(1, len(cells) - 1):
                raise InputError(
                    f"A quote on line {line} of {self.path} is not closed on that line, and "
                    "takes the rows below into one cell. Close it or remove it."
                )


def open_text(path: Path, options: ReadOptions) -> TextFile:
    if (options.skip_rows or 0) < 0:
        raise InputError(f"skip_rows must not be negative, as {options.skip_rows} is.")
    file = TextFile(path, options.encoding or "utf-8-sig", options.skip_rows or 0)
    if options.delimiter is None:
        delimiter = _sniff(file, _DELIMITERS.replace(options.decimal or "\0", ""))
    elif len(delimiter := _SPELLINGS.get(options.delimiter, options.delimiter)) != 1:
        raise InputError(f"delimiter must be one character, 'tab' or 'space', not {delimiter!r}.")
    return TextFile(path, file.encoding, file.skip_rows, delimiter)


def _sniff(file: TextFile, delimiters: str) -> str:
    with closing(file.lines()) as lines:
        filled = (line.strip(" \r\n") for line in lines if line.strip(f"{_DELIMITERS}\r\n"))
        head = [line[: 2**16] for line in itertools.islice(filled, _SNIFFED_LINES)]
    if any("\0" in line for line in head):
        raise InputError(
            f"{file.path} holds NUL bytes, so is not {file.encoding.removesuffix('-sig')} text. "
            "If it is utf-16, say so with `encoding` (--encoding)."
        )
    # The later lines are past any title, and what is inside quotes separates nothing.
    body = [re.sub(r'"[^"]*"', "text", line) for line in head[len(head) // 2 :]]
    common = [mark for mark in delimiters if 2 * sum(mark in line for line in body) > len(body)]
    for mark in common:
        sample = [" ".join(line.split()) for line in body] if mark == " " else body
        with suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(sample), mark).delimiter
    # Uneven rows defeat the sniffer. The reader will name the line that is at fault.
    return common[0] if common else "\t"

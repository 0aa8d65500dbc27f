"""CSV and TSV files, and Excel sheets, which are read as if they had been saved as TSV.

A file is read in pieces of whole lines, so that memory is bounded. Arrow parses each piece. The
`csv` module splits the first rows, which give the layout, and any piece that Arrow cannot take:
one with grouped thousands, with padding, or with a fault whose line must be named.
"""

import csv
import io
import itertools
import json
import math
import re
import statistics
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, read_csv
from pyarrow.csv import ReadOptions as ArrowOptions

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget, scratch_folder
from mvca_dask._formats import ReadOptions, table_header
from mvca_dask._formats.annotations import TableColumn, pieces, withheld
from mvca_dask._formats.raw import RawArray, open_unpacked
from mvca_dask._formats.table_columns import MISSING, is_missing
from mvca_dask._formats.table_header import Row, decimal_marks, is_number, to_number
from mvca_dask._sources.arrays import as_variable
from mvca_dask._sources.loaded import LoadedVariable, check_loadable
from mvca_dask._sources.location import FileStamp, Location
from mvca_dask._sources.stack import Joined
from mvca_dask._sources.variable import (
    Box,
    Catalog,
    Coordinate,
    Unreadable,
    Variable,
    attempt,
    headed,
    read_all,
    unnamed_dims,
)

# Commas and spaces come last, because they also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_MISSING = ["NaN", *(spell(word) for word in MISSING for spell in (str, str.upper, str.title))]
# A missing annotation. Fewer words than in `MISSING`, since "None" and "Na" may be labels.
_NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
# Digits that are text: with a leading zero, or more than a float holds.
_CODE = re.compile(r"0\d|-?\d{16,}$")
_TOTALS = ("total", "totals", "grand total", "sum")
# The most that is read to find the delimiter, the decimal mark, and a quoted cell's end.
_DELIMITER_LINES, _DECIMAL_CELLS, _CELL_LINES = 40, 2**20, 100


def read(location: Location, options: ReadOptions) -> Catalog:
    if not location.url.lower().endswith((".xlsx", ".xlsm")):
        return {"": _read_text(location.path, str(location.path), options)}
    import openpyxl  # An optional dependency.

    if unused := {"delimiter", "decimal", "encoding"} & options.given().keys():
        raise InputError(f"{min(unused)} is for CSV and TSV files, and not for {location}.")
    with zipfile.ZipFile(location.url) as archive:
        # A number takes some thirty bytes of XML.
        check_loadable(sum(item.file_size for item in archive.infolist()) // 3, str(location), "")
        # openpyxl reports this attribute as set where it is absent.
        books = (archive.read(n) for n in archive.namelist() if n.endswith("workbook.xml"))
        pending = any(re.search(rb'fullCalcOnLoad="(1|true)"', xml) for xml in books)
    options = replace(options, delimiter="\t", decimal=".", streamed=False)
    # openpyxl would leave a file of its own open until every unfinished iterator was collected.
    with location.path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            written = openpyxl.load_workbook(file, read_only=True)  # With its formulas.
        catalog = {}
        for sheet, formulas in zip(book.worksheets, written.worksheets, strict=True):
            sheet.reset_dimensions()  # Some programs record them wrongly.
            formulas.reset_dimensions()
            if any(cell is not None for row in sheet.values for cell in row):
                name = f"{location} ({sheet.title})"
                stale = () if options.earlier else _uncomputed(sheet, formulas, pending=pending)
                table = attempt(partial(_read_sheet, sheet, stale, name, options), name)
                # Notes have no two rows of several numbers. A faulty table has, and is not hidden.
                rows = (row for row in sheet.values if sum(is_number(str(c)) for c in row) > 1)
                notes = isinstance(table, Unreadable) and len([*itertools.islice(rows, 2)]) < 2
                catalog[sheet.title] = table.labelled(auxiliary=notes)
        return catalog


def _uncomputed(sheet: Any, formulas: Any, *, pending: bool) -> list[Any]:
    """Return, for each column, the last cell whose formula has no result.

    openpyxl saves none. XlsxWriter saves 0, and marks the workbook's calculation as `pending`.
    """
    cells, computed = {}, set()
    for values, written in zip(sheet.rows, formulas.rows, strict=True):
        for cell, formula in zip(values, written, strict=True):
            if formula.data_type == "f" and cell.data_type == "n":
                if cell.value is None or (pending and cell.value == 0):
                    cells[cell.column] = cell
                else:
                    computed.add(cell.column)
    # A 0 among other results is a result.
    return [c for c in cells.values() if c.value is None or c.column not in computed]


def _read_sheet(sheet: Any, stale: Iterable[Any], name: str, options: ReadOptions) -> Variable:
    used = {i for row in sheet.values for i, cell in enumerate(row) if cell is not None}
    left, right = min(used), max(used) + 1
    with scratch_folder() as folder:
        path = folder / "sheet.tsv"
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = ([*row, *[None] * (right - len(row))][left:right] for row in sheet.values)
            filled = (row if any(cell is not None for cell in row) else [] for row in rows)
            csv.writer(file, delimiter="\t").writerows(filled)
        table = _read_text(path, name, options)
        for cell in stale:
            headed = 0 <= (position := cell.column - 1 - left) < len(table.layout.labels)
            if cell.row >= table.file.first_line and (
                position in table.roles.numbers or not headed
            ):
                raise InputError(
                    f"The formula in {cell.coordinate} was never computed. Open the workbook in "
                    "Excel and save it, or leave the column out with `drop_columns`."
                )
        # The scratch file will be gone when an annotation is asked for.
        about = [{name: read_all(column) for name, column in table.annotations[0].items()}]
        return as_variable(table.load()).labelled(**table.labels).labelled(annotations=about)


def _read_text(path: Path, name: str, options: ReadOptions) -> "_TextTable":
    if options.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    if (options.skip_rows or 0) < 0:
        raise InputError(f"skip_rows must not be negative, as {options.skip_rows} is.")
    file = _TextFile(path, name, options.encoding or "utf-8-sig", 1 + (options.skip_rows or 0))
    if options.delimiter is None:
        delimiter = file.likely_delimiter([m for m in _DELIMITERS if m != options.decimal])
    elif len(delimiter := _SPELLINGS.get(options.delimiter, options.delimiter)) != 1:
        raise InputError(f"delimiter must be one character, 'tab' or 'space', not {delimiter!r}.")
    table = _TextTable(replace(file, delimiter=delimiter), options)
    row_bytes = 8 * table.shape[1] + table.bytes_per_name
    names = table.gather(0 if options.streamed else memory_budget() // row_bytes)
    # These must not refer to the table, whose values a stack has to free.
    column = partial(_cells_of, table.file, FileStamp(str(path)))
    cells = {i: TableColumn(partial(column, i), table.shape[0]) for i in table.others}
    return table.labelled(**table.labels_with(names, cells))


def _cells_of(file: "_TextFile", stamp: FileStamp, position: int) -> Any:
    import pandas as pd

    with stamp.unchanged():
        return pd.Series([row.cells[position].strip() for row in file.rows()], dtype=object)


@dataclass(frozen=True)
class _TextFile:
    path: Path
    #: What messages call it.
    name: str
    encoding: str
    #: The line at which reading starts, counted from 1.
    first_line: int
    #: A space stands for any run of white space.
    delimiter: str = ","

    def pieces(self, n_characters: int = 2**14) -> Iterator[tuple[int, str]]:
        """Yield pieces that end with a line and outside quotes, each with its first line number."""
        line = self.first_line
        with open_unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding) as file:
            try:
                next(itertools.islice(file, line - 1, line - 1), None)  # Skips the lines above.
                while text := file.read(n_characters) + file.readline():
                    if '"' in text and text.count('"') % 2:
                        for more in itertools.islice(file, _CELL_LINES):
                            text += more
                            if more.count('"') % 2:
                                break
                    if self.delimiter == " ":
                        text = "\n".join(" ".join(row.split()) for row in text.split("\n"))
                    yield line, text
                    line += text.count("\n")
            except UnicodeError:
                raise self._other_encoding() from None

    def rows(self, piece: tuple[int, str] | None = None) -> Iterator[Row]:
        """Yield the rows that are not empty, of one piece or of the whole file."""
        for first, text in [piece] if piece else self.pieces():
            lines = (f"{line}\n" if line.strip() else "\n" for line in text.split("\n"))
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
            line = first
            for cells in reader:
                # After a stray quote, one cell takes in the rest of its row and the rows below.
                n_marks = max(1, len(cells) - 1)
                broken = (cell.partition("\n")[0] for cell in cells if "\n" in cell)
                if any(start.count(self.delimiter) >= n_marks for start in broken):
                    raise InputError(
                        f"A quote on line {line} of {self.name} is not closed on that line, and "
                        "takes the rows below into one cell. Close it or remove it."
                    )
                # A lone pair of quotes is how a missing value is saved in a single column.
                if any(map(str.strip, cells)) or cells == [""]:
                    yield Row(line, cells)
                line = first + reader.line_num

    def likely_delimiter(self, marks: list[str]) -> str:
        """Return the first mark that most lines hold, preferring one with a constant count."""
        lines = (line for _, text in self.pieces() for line in text.split("\n"))
        filled = (line.strip(" ")[: 2**16] for line in lines if line.strip(_DELIMITERS))
        head = list(itertools.islice(filled, _DELIMITER_LINES))
        if any("\0" in line for line in head):
            raise self._other_encoding()
        # The later lines are past any title, and what is inside quotes separates nothing.
        body = [re.sub(r'"[^"]*"', "text", line) for line in head[len(head) // 2 :]]

        def uneven(mark: str) -> bool:
            counts = [len(line.split()) if mark == " " else line.count(mark) for line in body]
            return counts.count(statistics.mode(counts)) < 0.9 * len(counts)

        common = [mark for mark in marks if 2 * sum(mark in line for line in body) > len(body)]
        return min(common, key=uneven, default="\t")

    def _other_encoding(self) -> InputError:
        return InputError(
            f"{self.name} is not {self.encoding.removesuffix('-sig')} text, or holds NUL bytes. "
            "Give its `encoding` (--encoding): spreadsheets often save cp1252 or utf-16."
        )


class _TextTable(LoadedVariable):
    """The numbers of a text table. Its number of rows is 0 until `gather` is called."""

    def __init__(self, file: _TextFile, options: ReadOptions) -> None:
        self.layout = table_header.find_layout(file.rows(), file.delimiter, options, file.name)
        self.file = replace(file, first_line=self.layout.first_row.line)
        self.options, self.roles = options, self.layout.roles
        super().__init__((0, len(self.roles.numbers)), np.float64)
        #: The positions of the columns that annotate the rows.
        used = {*self.roles.numbers, self.roles.names}
        self.others = [i for i, label in enumerate(self.layout.labels) if label and i not in used]
        #: What a short name takes as a Python string in an array.
        self.bytes_per_name = 0 if self.roles.names is None else 72
        #: None until a cell shows the decimal mark.
        self.decimal = options.decimal
        #: Counting the rows parses them, so they are kept. Another process parses them again.
        self.values: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "values": None}

    def load(self) -> Array | None:
        if self.values is None:
            self.gather(math.inf)
        return self.values

    def in_parts(self, scratch: Path) -> Variable:
        """Copy the numbers and the names to scratch files, in one pass."""
        path, names, n_rows = scratch / "values", [], 0
        with path.open("wb") as file:
            for rows, its_names, _ in self._parsed():
                file.write(rows.tobytes())
                if its_names:
                    names.append(_SavedNames(scratch / f"names-{n_rows}", its_names))
                n_rows += len(rows)
        values = RawArray(path, 0, (n_rows, self.shape[1]), "f8", fortran=False)
        return values.labelled(**self.labels_with(Joined(names, object), {}))

    def labels_with(
        self, names: Array | Variable | None, cells: Mapping[int, Variable]
    ) -> dict[str, Any]:
        (rows, columns), coordinates, labels = unnamed_dims(2), {}, self.layout.labels
        if self.roles.names is not None and names is not None:
            heading = labels[self.roles.names] if self.layout.has_header else None
            coordinates[rows] = Coordinate((rows,), names, headed(heading))
        if self.layout.has_header:
            headings = [labels[position] for position in self.roles.numbers]
            coordinates[columns] = Coordinate((columns,), np.array(headings, object))
        marks = self.decimal or ("." if self.file.delimiter == "," else ".,")
        about = {labels[position]: _Annotation(own, marks) for position, own in cells.items()}
        return {"coordinates": coordinates, "dropped": self.roles.dropped, **withheld(about)}

    def gather(self, most: float) -> Array | None:
        """Keep the values and return the rows' names. Past `most` rows, only estimate the shape."""
        size = self.file.path.stat().st_size
        values, names, n_rows, n_characters = bytearray(), [], 0, 0
        for rows, its_names, length in self._parsed():
            values += rows.tobytes()
            names += its_names
            n_rows, n_characters = n_rows + len(rows), n_characters + length
            # This is too low for a compressed file, which is then read up to the budget.
            projected = n_rows * max(size, n_characters) // n_characters
            if n_rows > most or (n_characters > 2**20 and projected > 2 * most):
                n_rows, self.estimated = projected, True
                break
        else:
            self.values = np.frombuffer(values).reshape(n_rows, self.shape[1])
        self.shape, self.name_bytes = (n_rows, self.shape[1]), n_rows * self.bytes_per_name
        return None if self.values is None else np.array(names, object)

    def _parsed(self) -> Iterator[tuple[Array, list[str], int]]:
        """Yield each piece's (rows, columns) values, its rows' names and its length as text."""
        # Arrow has a fixed cost for each column, so a wide table gets long pieces. Parsing takes up
        # to 20 times the memory of the text.
        size = min(max(2**20, 2**11 * len(self.layout.labels)), max(2**12, memory_budget() // 64))
        sums, n_rows = np.zeros(self.shape[1]), 0
        types = self._arrow_types()
        for piece in self.file.pieces(size):
            parsed = self._by_arrow(piece[1], types)
            if parsed is None and self.decimal is None:
                self.decimal = self._decimal_mark(self.file.rows(piece))
                parsed = self._by_arrow(piece[1], types)
            values, names = parsed or self._by_rows(piece)
            if len(values):
                with np.errstate(all="ignore"):
                    sums += np.nansum(values, axis=0)
                n_rows += len(values)
                last_piece, last, name = piece, values[-1].copy(), "".join(names[-1:])
                yield values, names, len(piece[1])
        # Refuse a last row of totals, unless the caller has given `row_names`.
        if not n_rows or self.options.row_names is not None:
            return
        named = name.lower().rstrip(":") in _TOTALS
        # A few small counts can add up by chance.
        telling = n_rows > 3 and np.isfinite(sums).all() and np.ptp(last) > 0
        if named or (telling and np.allclose(last, sums / 2, rtol=1e-6, atol=0)):
            column = self.roles.names
            raise InputError(
                f"Line {list(self.file.rows(last_piece))[-1].line} of {self.file.name} "
                f"{f'is named {name!r}' if named else 'adds up the rows above'}. Remove it if it "
                "is a total. If it is a sample, confirm the layout with `row_names` "
                f"(--row-names {'none' if column is None else column})."
            )

    def _arrow_types(self) -> dict[str, Any]:
        """Return the type of each column that Arrow reads, by its position. Numbers come first."""
        first, layout = self.layout.first_row.cells, self.layout
        truths = {p for p, cell in enumerate(first) if cell.lower() in table_header.TRUTH}
        types = {p: pa.bool_() if p in truths else pa.float64() for p in self.roles.numbers}
        for position in (*range(layout.margin), *range(len(layout.labels), len(first))):
            types[position] = pa.null()  # Cells beside the table must be empty.
        if self.roles.names is not None:
            types[self.roles.names] = pa.string()
        return {str(position): kind for position, kind in types.items()}

    def _by_arrow(self, text: str, types: dict[str, Any]) -> tuple[Array, list[str]] | None:
        """Return a piece's values and names, or None if it needs `_by_rows`, at 9× the time."""
        # Arrow's default pool keeps what it has freed, which would exceed the budget.
        pool, data = pa.system_memory_pool(), text.encode()
        width = max(len(self.layout.labels), len(self.layout.first_row.cells))
        columns = list(map(str, range(width)))
        reading = ArrowOptions(use_threads=False, block_size=len(data) + 1, column_names=columns)
        converting = ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=_MISSING,
            decimal_point=self.decimal or "\x01",  # Until it is known, no fraction may be parsed.
        )
        splitting = ParseOptions(delimiter=self.file.delimiter)
        try:
            table = read_csv(pa.BufferReader(data), reading, splitting, converting, pool)
            (numbers,) = table.select(range(self.shape[1])).combine_chunks(pool).to_batches()
        except ValueError:
            return None
        if pa.bool_() in types.values():
            numbers = numbers.cast(pa.schema(dict.fromkeys(numbers.column_names, pa.float64())))
        values = numbers.to_tensor(null_to_nan=True, memory_pool=pool).to_numpy()
        named = self.roles.names is not None
        names = list(map(str.strip, table[str(self.roles.names)].to_numpy())) if named else []
        # Arrow accepts a row of bare delimiters, a quote after a space, and an unclosed quote.
        empty = any(not named or not names[i] for i in np.flatnonzero(np.isnan(values).all(axis=1)))
        misquoted = '"' in text and (
            len(values) <= text.count("\n", 0, -1) or any(name[:1] == '"' for name in names)
        )
        return None if empty or misquoted else (values, names)

    def _by_rows(self, piece: tuple[int, str]) -> tuple[Array, list[str]]:
        values, names = bytearray(), []
        for row in self.file.rows(piece):
            numbers = [to_number(cell, self.decimal or ".") for cell in self._number_cells(row)]
            if None in numbers:
                raise self._not_a_number(row, self.roles.numbers[numbers.index(None)])
            values += np.array(numbers, np.float64).tobytes()
            if self.roles.names is not None:
                names.append(row.cells[self.roles.names].strip())
        return np.frombuffer(values).reshape(-1, self.shape[1]), names

    def _number_cells(self, row: Row) -> list[str]:
        (line, cells), margin, width = row, self.layout.margin, len(self.layout.labels)
        if len(cells) < width or any(map(str.strip, cells[:margin] + cells[width:])):
            raise InputError(
                f"Line {line} of {self.file.name} has {len(cells)} cell(s), where the table has "
                f"{width}. Correct or remove it, or if the table was misjudged, give `delimiter` "
                "(--delimiter) or `skip_rows` (--skip-rows)."
            )
        return [cells[position] for position in self.roles.numbers]

    def _decimal_mark(self, rows: Iterable[Row]) -> str | None:
        """Return the decimal mark, or None if no number in these rows has a point or a comma.

        1,234 is a number with either mark, so the search goes on below it for one that is not.
        """
        cells = ((row.line, cell) for row in rows for cell in self._number_cells(row))
        line, doubt = next((found for found in cells if decimal_marks(found[1])), (0, ""))
        if not doubt:
            return None
        whole_numbers = line > self.file.first_line
        below = map(self._number_cells, replace(self.file, first_line=line).rows())
        for cell in itertools.islice(itertools.chain.from_iterable(below), _DECIMAL_CELLS):
            if len(marks := decimal_marks(cell)) == 1:
                return marks
            whole_numbers = whole_numbers or cell.lstrip("-").isdigit()
        # A point groups thousands only between semicolons, or between tabs beside whole numbers.
        delimiter = self.file.delimiter
        if "." in doubt and delimiter != ";" and not (delimiter == "\t" and whole_numbers):
            return "."
        raise InputError(
            f"Line {line} of {self.file.name} has {doubt!r}, and the other cells do not show "
            "whether such a mark is the decimal one. Give `decimal` (--decimal . or --decimal ,)."
        )

    def _not_a_number(self, row: Row, position: int) -> InputError:
        cell = row.cells[position]
        advice = (
            f"The decimal mark was taken to be {self.decimal!r}; `decimal` (--decimal) sets it."
            if is_number(cell)
            else "Correct it, leave it empty if it is missing, or leave the column out with "
            "`drop_columns` (--drop-columns) or `row_names` (--row-names). If the table starts "
            "below it, give `skip_rows` (--skip-rows)."
        )
        return InputError(
            f"Line {row.line} of {self.file.name} has {cell[:60]!r} in the column "
            f"{self.layout.labels[position]!r}, which is not a number. {advice}"
        )


class _Annotation(Variable):
    """Cells as numbers if they all are, with one of the decimal `marks`, and otherwise as text."""

    def __init__(self, cells: Variable, marks: str) -> None:
        self._cells, self._marks, self.shape, self.dtype = cells, marks, cells.shape, cells.dtype

    @cached_property
    def _decimal(self) -> str | None:
        """The one mark with which the cells are numbers. None if they are text, or in doubt."""
        marks, in_doubt = set(self._marks), False
        for cell in (cell for piece in pieces(self._cells) for cell in set(piece) - _NO_LABEL):
            numbers = {mark: to_number(cell, mark) for mark in marks}
            marks = {mark for mark, number in numbers.items() if number is not None}
            if not marks or is_missing(cell) or _CODE.match(cell):
                return None
            in_doubt |= len(set(numbers.values())) > 1
        return None if in_doubt and len(marks) > 1 else min(marks)

    def _value(self, cell: str) -> object:
        if cell in _NO_LABEL or self._decimal is None:
            return None if cell in _NO_LABEL else cell
        number = to_number(cell, self._decimal) or 0.0
        if cell.lower() in table_header.TRUTH:
            return bool(number)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number

    def read(self, box: Box) -> Array:
        return np.array(list(map(self._value, self._cells.read(box))), object)


class _SavedNames(Variable):
    def __init__(self, path: Path, names: list[str]) -> None:
        path.write_text(json.dumps(names))
        self.path, self.shape, self.dtype = path, (len(names),), np.dtype(object)

    def read(self, box: Box) -> Array:
        return np.array(json.loads(self.path.read_text()), object)[box]

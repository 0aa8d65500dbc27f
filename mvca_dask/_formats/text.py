"""The numbers and row names in the pieces of a text table.

CSV and TSV files.
"""

import itertools
import json
import math
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import RawArray
from mvca_dask._formats.table_columns import MISSING, TRUTH, decimal_marks, is_number, to_number
from mvca_dask._formats.table_header import (
    Piece,
    Row,
    Structure,
    TextFile,
    find_structure,
    open_text,
)
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box
from mvca_dask._sources.variable import Catalog, Coordinate, Variable, unnamed_dims

#: (rows, columns) float64, and a name for each row or none at all.
Parsed = tuple[Array, list[str]]

_MISSING = ["NaN", *(spell(word) for word in MISSING for spell in (str, str.upper, str.title))]
# Until the decimal mark is known, no number with a point or a comma may be parsed.
_NO_MARK = "\x01"
_DECIDING_CELLS = 2**20


class Parser:
    """Arrow parses each piece. One that it cannot, for a `1 234,5` or a fault, is read by rows."""

    def __init__(self, file: TextFile, structure: Structure, decimal: str | None) -> None:
        self.file, self.structure, self.roles = file, structure, structure.roles
        self.decimal = decimal or self._decimal_mark([structure.first_row])
        first = structure.first_row.cells
        # Columns are named by their positions. Those beside the table must be empty.
        self.columns = list(map(str, range(max(len(first), structure.width))))
        self.truths = [p for p in self.roles.numbers if "".join(first[p : p + 1]).lower() in TRUTH]
        types = dict.fromkeys(self.roles.numbers, pa.float64())
        types |= dict.fromkeys(self.truths, pa.bool_())
        beside = (*range(structure.margin), *range(structure.width, len(first)))
        types |= dict.fromkeys(beside, pa.null())
        types |= {} if self.roles.names is None else {self.roles.names: pa.string()}
        self.types = {str(position): kind for position, kind in types.items()}

    def parse(self, piece: Piece) -> Parsed:
        parsed = self._at_once(piece.text)
        if parsed is None and self.decimal is None:
            self.decimal = self._decimal_mark(self.file.rows(piece))
            parsed = self._at_once(piece.text)
        return parsed or self._by_rows(piece)

    def _at_once(self, text: str) -> Parsed | None:
        # Arrow's own pool keeps what it has freed, which the budget cannot spare.
        pool, data = pa.system_memory_pool(), text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=self.columns
                ),
                pyarrow.csv.ParseOptions(delimiter=self.file.delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types=self.types,
                    include_columns=list(self.types),
                    null_values=_MISSING,
                    decimal_point=self.decimal or _NO_MARK,
                ),
                pool,
            )
        except ValueError:
            return None
        if not table.num_rows:
            return None
        numbers = table.select(range(len(self.roles.numbers))).combine_chunks(pool)
        if self.truths:
            numbers = numbers.cast(pa.schema(dict.fromkeys(numbers.column_names, pa.float64())))
        values = numbers.to_batches()[0].to_tensor(null_to_nan=True, memory_pool=pool).to_numpy()
        named = self.roles.names is not None
        names = list(map(str.strip, table[str(self.roles.names)].to_numpy())) if named else []
        # Arrow keeps a row of bare delimiters, a quote after a space, and a runaway quote.
        empty = any(not named or not names[i] for i in np.flatnonzero(np.isnan(values).all(axis=1)))
        misquoted = '"' in text and (
            len(values) <= text.count("\n", 0, -1) or any(name[:1] == '"' for name in names)
        )
        return None if empty or misquoted else (values, names)

    def _by_rows(self, piece: Piece) -> Parsed:
        values, names = bytearray(), []
        for row in self.file.rows(piece):
            numbers = [to_number(cell, self.decimal or ".") for cell in self._number_cells(row)]
            if None in numbers:
                raise self._not_a_number(row, self.roles.numbers[numbers.index(None)])
            values += np.array(numbers, np.float64).tobytes()
            names += [] if self.roles.names is None else [row.cells[self.roles.names].strip()]
        return np.frombuffer(values).reshape(-1, len(self.roles.numbers)), names

    def _number_cells(self, row: Row) -> list[str]:
        (line, cells), margin, width = row, self.structure.margin, self.structure.width
        if len(cells) < width or any(map(str.strip, cells[:margin] + cells[width:])):
            raise InputError(
                f"Line {line} of {self.file.path} has {len(cells)} cell(s), where the table has "
                f"{width}. Mend or remove it, or if the table was misjudged, give `delimiter` "
                "(--delimiter) or `skip_rows` (--skip-rows)."
            )
        return [cells[position] for position in self.roles.numbers]

    def _cells(self, rows: Iterable[Row]) -> Iterator[tuple[int, str]]:
        return ((row.line, cell) for row in rows for cell in self._number_cells(row))

    def _decimal_mark(self, rows: Iterable[Row]) -> str | None:
        """Return the mark that some cell proves, or None if these rows need none.

        A number such as 1,234 proves neither, so the rows below it are asked.
        """
        line, doubt = next((c for c in self._cells(rows) if decimal_marks(c[1])), (0, ""))
        if not doubt:
            return None
        whole_numbers = False
        below = replace(self.file, first_line=line).rows()
        for _, cell in itertools.islice(self._cells(below), _DECIDING_CELLS):
            if len(marks := decimal_marks(cell)) == 1:
                return marks
            whole_numbers = whole_numbers or cell.lstrip("-").isdigit()
        # Those who group thousands with a point save with semicolons or tabs, and group only some.
        whole_numbers = whole_numbers or line > self.file.first_line
        delimiter = self.file.delimiter
        if "." in doubt and delimiter != ";" and not (delimiter == "\t" and whole_numbers):
            return "."
        raise InputError(
            f"Line {line} of {self.file.path} has {doubt!r}, and the other cells do not show "
            "whether such a mark is the decimal one. Give `decimal` (--decimal . or --decimal ,)."
        )

    def _not_a_number(self, row: Row, position: int) -> InputError:
        cell = row.cells[position]
        advice = (
            f"The decimal mark was taken to be {self.decimal!r}; `decimal` (--decimal) sets it."
            if is_number(cell)
            else "Mend it, leave it empty if it is missing, or leave the column out with "
            "`drop_columns` (--drop-columns) or `row_names` (--row-names). If the table starts "
            "below it, give `skip_rows` (--skip-rows)."
        )
        return InputError(
            f"Line {row.line} of {self.file.path} has {cell[:60]!r} in the column "
            f"{self.structure.labels[position]!r}, which is not a number. {advice}"
        )


ROWS, COLUMNS = unnamed_dims(2)
# What a short name takes as a Python string in an array.
_NAME_BYTES = 72
_TOTALS = ("total", "totals", "grand total", "sum")


def read(location: Location, options: ReadOptions) -> Catalog:
    if options.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    file = open_text(location.path, options)
    structure = find_structure(file, options)
    table = Table(replace(file, first_line=structure.first_row.line), structure, options)

    n_columns = len(structure.roles.numbers)
    name_bytes = 0 if structure.roles.names is None else _NAME_BYTES
    most = 0 if options.streamed else memory_budget() // (8 * n_columns + name_bytes)
    n_rows, names = table.gather(most)
    table.shape, table.estimated = (n_rows, n_columns), names is None
    table.name_bytes = n_rows * name_bytes
    return {"": table.with_labels(table, names)}


class Table(LoadedVariable):
    def __init__(self, file: TextFile, structure: Structure, options: ReadOptions) -> None:
        """`file` starts at the first row of data."""
        super().__init__((0, len(structure.roles.numbers)), np.float64)
        self.file, self.structure, self.options = file, structure, options
        #: Counting the rows parses them, so they are kept. Another process parses them again.
        self.values: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "values": None}

    def gather(self, most: float) -> tuple[int, Array | None]:
        """Keep the values, and return their count and names; or past `most` rows, an estimate."""
        size = self.file.path.stat().st_size
        values, names, n_rows, n_characters = bytearray(), [], 0, 0
        for rows, its_names, length in self._parsed():
            values += rows.tobytes()
            names += its_names
            n_rows, n_characters = n_rows + len(rows), n_characters + length
            # For a compressed file this is too low, and the count goes on up to the budget.
            projected = n_rows * max(size, n_characters) // n_characters
            if n_rows > most or (n_characters > 2**20 and projected > 2 * most):
                return projected, None
        self.values = np.frombuffer(values).reshape(n_rows, len(self.structure.roles.numbers))
        return n_rows, np.array(names, object)

    def load(self) -> Array | None:
        if self.values is None:
            self.gather(math.inf)
        return self.values

    def in_parts(self, scratch: Path) -> Variable:
        """Copy the numbers and the names to scratch files, in one pass."""
        names = _SpilledNames(scratch / "names")
        with (scratch / "values").open("wb") as file:
            for rows, its_names, _ in self._parsed():
                file.write(rows.tobytes())
                names.append(its_names, len(rows))
        shape = (*names.shape, len(self.structure.roles.numbers))
        return self.with_labels(RawArray(scratch / "values", 0, shape, "f8", fortran=False), names)

    def with_labels(self, data: Variable, names: Array | Variable | None) -> Variable:
        structure, coordinates = self.structure, {}
        if structure.roles.names is not None and names is not None:
            coordinates[ROWS] = Coordinate((ROWS,), names)
        if structure.has_header:
            labels = [structure.labels[position] for position in structure.roles.numbers]
            coordinates[COLUMNS] = Coordinate((COLUMNS,), np.array(labels, object))
        return data.labelled(coordinates=coordinates, dropped=structure.roles.dropped)

    def _parsed(self) -> Iterator[tuple[Array, list[str], int]]:
        """Yield each piece's values, names and length of text, then refuse a row of totals."""
        parser = Parser(self.file, self.structure, self.options.decimal)
        # Arrow's cost for each column wants many rows. Short numbers take 20 times their text.
        size = min(max(2**20, 2**11 * self.structure.width), max(2**12, memory_budget() // 64))
        sums, n_rows = np.zeros(len(self.structure.roles.numbers)), 0
        for piece in self.file.pieces(size):
            values, names = parser.parse(piece)
            if len(values):
                with np.errstate(all="ignore"):
                    sums += np.nansum(values, axis=0)
                n_rows += len(values)
                last_piece, last, name = piece, values[-1].copy(), "".join(names[-1:])
                yield values, names, len(piece.text)
        # Giving `row_names` vouches for the last row.
        if not n_rows or self.options.row_names is not None:
            return
        named = name.lower().rstrip(":") in _TOTALS
        # A few small counts can add up by chance.
        telling = n_rows > 3 and np.isfinite(sums).all() and np.ptp(last) > 0
        if named or (telling and np.allclose(last, sums / 2, rtol=1e-6, atol=0)):
            column = self.structure.roles.names
            raise InputError(
                f"Line {deque(self.file.rows(last_piece), 1)[0].line} of {self.file.path} "
                f"{f'is named {name!r}' if named else 'adds up the rows above'}. Remove it if it "
                "is a total. If it is a sample, confirm the layout with `row_names` "
                f"(--row-names {'none' if column is None else column})."
            )


class _SpilledNames(Variable):
    """Names in a scratch file, with those of each piece on a line."""

    def __init__(self, path: Path) -> None:
        self.path, self.shape, self.dtype = path, (0,), np.dtype(object)
        #: The row and the byte at which each line starts.
        self.starts: list[tuple[int, int]] = []

    def append(self, names: list[str], n_rows: int) -> None:
        with self.path.open("ab") as file:
            self.starts.append((self.shape[0], file.tell()))
            file.write(json.dumps(names).encode() + b"\n")
        self.shape = (self.shape[0] + n_rows,)

    def read(self, box: Box) -> Array:
        row, offset = self.starts[bisect(self.starts, (box[0].start, math.inf)) - 1]
        names: list[str] = []
        with self.path.open("rb") as file:
            file.seek(offset)
            while row + len(names) < box[0].stop:
                names += json.loads(file.readline())
        return np.array(names[box[0].start - row : box[0].stop - row], object)

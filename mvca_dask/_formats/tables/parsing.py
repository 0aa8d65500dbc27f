"""The numbers and row names in the pieces of a text table."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.tables.cells import MISSING, TRUTH, decimal_marks, is_number, to_number
from mvca_dask._formats.tables.delimited import Piece, Row, TextFile
from mvca_dask._formats.tables.header import Structure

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

"""CSV and TSV files."""

import itertools
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import RawArray
from mvca_dask._formats.tables.cells import is_number, plain_numbers, proven_decimal, to_number
from mvca_dask._formats.tables.delimited import Row, TextFile, open_text
from mvca_dask._formats.tables.header import Layout, find_layout
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Catalog, Variable, unnamed_dims
from mvca_dask._sources.whole import Whole

ROWS, COLUMNS = unnamed_dims(2)
_BATCH_CELLS = 2**14
_DECIDING_BATCHES = 64
_NAMES_A_MARK = 2**13
# What a short name takes as a Python string in an array.
_NAME_BYTES = 72
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    file: TextFile
    layout: Layout
    #: None if the first rows held only whole numbers, and later ones could have either mark.
    decimal: str | None = None
    #: Whether the caller has vouched for a last row that looks like the others' total.
    trusted: bool = False

    def batches(self) -> Iterator[list[Row]]:
        """Yield the rows of data, a few at a time, each with the cells that it should have."""
        layout = self.layout
        rows = (row for row in self.file.rows() if row.line >= layout.first_line)
        while batch := list(itertools.islice(rows, max(1, _BATCH_CELLS // layout.width))):
            for line, cells in batch:
                outside = cells[: layout.margin] + cells[layout.width :]
                if len(cells) < layout.width or any(map(str.strip, outside)):
                    raise InputError(
                        f"Line {line} of {self.file.path} has {len(cells)} cell(s), where the "
                        f"table has {layout.width}. Mend or remove it, or if the table was "
                        "misjudged, give `delimiter` (--delimiter) or `skip_rows` (--skip-rows)."
                    )
            yield batch

    def number_cells(self, batch: Sequence[Row]) -> list[str]:
        positions = self.layout.roles.numbers
        return [cells[position] for _, cells in batch for position in positions]

    def names(self, batch: Sequence[Row]) -> list[str]:
        position = self.layout.roles.names
        return [] if position is None else [cells[position].strip() for _, cells in batch]

    def values(self, batch: Sequence[Row]) -> Array:
        cells = self.number_cells(batch)
        if self.decimal is None:
            marks = ".," if self.file.delimiter == ";" else ","
            if (doubt := _first_marked(batch, cells, marks)) is not None:
                raise _doubtful_mark(self.file, *doubt)
        values = plain_numbers(cells, self.decimal or ".")
        if values is None:
            numbers = [to_number(cell, self.decimal or ".") for cell in cells]
            if None in numbers:
                raise self._not_a_number(batch, numbers.index(None))
            values = np.array(numbers, np.float64)
        return values.reshape(len(batch), -1)

    def parsed(self) -> Iterator[tuple[Array, list[str]]]:
        """Yield the values and names of every batch, then refuse a last row of totals."""
        sums, n_rows = np.zeros(len(self.layout.roles.numbers)), 0
        for batch in self.batches():
            values, names = self.values(batch), self.names(batch)
            with np.errstate(all="ignore"):
                sums += np.nansum(values, axis=0)
            n_rows += len(batch)
            yield values, names
        if not n_rows or self.trusted:
            return
        last = values[-1]
        named = bool(names) and names[-1].lower().rstrip(":") in _TOTALS
        # A few small counts can add up by chance.
        telling = n_rows > 3 and len(set(last)) > 1 and np.isfinite(sums).all()
        if named or (telling and np.allclose(last, sums / 2, rtol=1e-6, atol=0)):
            raise InputError(
                f"Line {batch[-1].line} of {self.file.path} "
                f"{f'is named {names[-1]!r}' if named else 'adds up the rows above'}. Remove it "
                "if it is a total. If it is a sample, confirm the layout with `row_names` "
                f"(--row-names {self.layout.roles.names if names else 'none'})."
            )

    def load(self, n_rows: int) -> Array:
        values = np.empty((n_rows, len(self.layout.roles.numbers)))
        start = 0
        for batch, _ in self.parsed():
            if (stop := start + len(batch)) <= n_rows:
                values[start:stop] = batch
            start = stop
        if start != n_rows:
            raise InputError(f"{self.file.path} has changed since it was opened.")
        return values

    def unpack(self, scratch: Path) -> Variable:
        """Copy the numbers and the names to scratch files, in one pass."""
        n_rows = 0
        names = _SpilledNames(scratch / "names")
        with (scratch / "values").open("wb") as file:
            for batch, its_names in self.parsed():
                file.write(batch.tobytes())
                names.append(its_names)
                n_rows += len(batch)
        shape = (n_rows, len(self.layout.roles.numbers))
        values = RawArray(scratch / "values", 0, shape, np.float64, fortran=False)
        return self.variable(values, names)

    def variable(self, data: Stored | Whole, names: Array | Stored | None) -> Variable:
        layout, coordinates = self.layout, {}
        if layout.roles.names is not None and names is not None:
            coordinates[ROWS] = Coordinate((ROWS,), names)
        if layout.has_header:
            labels = [layout.labels[position] for position in layout.roles.numbers]
            coordinates[COLUMNS] = Coordinate((COLUMNS,), np.array(labels, object))
        return Variable(data, (ROWS, COLUMNS), coordinates, dropped=layout.roles.dropped)

    def _not_a_number(self, batch: Sequence[Row], index: int) -> InputError:
        row, column = divmod(index, len(self.layout.roles.numbers))
        position = self.layout.roles.numbers[column]
        line, cell = batch[row].line, batch[row].cells[position]
        advice = (
            f"The decimal mark was taken to be {self.decimal!r}; `decimal` (--decimal) sets it."
            if is_number(cell)
            else "Mend it, leave it empty if it is missing, or leave the column out with "
            "`drop_columns` (--drop-columns) or `row_names` (--row-names). If the table starts "
            "below it, give `skip_rows` (--skip-rows)."
        )
        return InputError(
            f"Line {line} of {self.file.path} has {cell[:60]!r} in the column "
            f"{self.layout.labels[position]!r}, which is not a number. {advice}"
        )


class _SpilledNames(Stored):
    """Names in a scratch file, one to a line."""

    def __init__(self, path: Path) -> None:
        self.path, self.shape, self.dtype = path, (0,), np.dtype(object)
        #: The row and the byte at which some batches start, so that a read need not scan the file.
        self.starts: list[tuple[int, int]] = []

    def append(self, names: Sequence[str]) -> None:
        with self.path.open("ab") as file:
            if not self.starts or self.shape[0] >= self.starts[-1][0] + _NAMES_A_MARK:
                self.starts.append((self.shape[0], file.tell()))
            file.writelines(name.encode("unicode_escape") + b"\n" for name in names)
        self.shape = (self.shape[0] + len(names),)

    def read(self, box: Box) -> Array:
        row, offset = self.starts[bisect(self.starts, box[0].start, key=itemgetter(0)) - 1]
        with self.path.open("rb") as file:
            file.seek(offset)
            lines = itertools.islice(file, box[0].start - row, box[0].stop - row)
            return np.array([line[:-1].decode("unicode_escape") for line in lines], object)


def read(location: Location, options: ReadOptions) -> Catalog:
    if options.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    file = open_text(location.path, options)
    table = Table(file, find_layout(file, options), trusted=options.row_names is not None)
    table = replace(table, decimal=options.decimal or _decimal_mark(table))

    name_bytes = 0 if table.layout.roles.names is None else _NAME_BYTES
    row_bytes = 8 * len(table.layout.roles.numbers) + name_bytes
    n_rows, names = _count(table, 0 if options.streamed else memory_budget() // row_bytes)
    whole = Whole(
        (n_rows, len(table.layout.roles.numbers)),
        np.dtype(np.float64),
        partial(table.load, n_rows),
        unpack=table.unpack,
        estimated=names is None,
        name_bytes=n_rows * name_bytes,
    )
    return {"": table.variable(whole, None if names is None else np.array(names, object))}


def _count(table: Table, most: int) -> tuple[int, list[str] | None]:
    """Count the rows and gather their names, or only estimate them if there are over `most`."""
    size = table.file.path.stat().st_size
    n_rows, n_characters, names = 0, 0, []
    for batch in table.batches():
        n_rows += len(batch)
        names += table.names(batch)
        n_characters += sum(len(cells) + sum(map(len, cells)) for _, cells in batch)
        # For a compressed file this is too low, and the count goes on up to the budget.
        projected = n_rows * max(size, n_characters) // n_characters
        if n_rows > most or (n_characters > 2**20 and projected > 2 * most):
            return projected, None
    return n_rows, names


def _decimal_mark(table: Table) -> str | None:
    """Return the mark that some cell proves. A number such as 1,234 proves neither."""
    doubt, whole_numbers = None, False
    for batch in itertools.islice(table.batches(), _DECIDING_BATCHES):
        cells = table.number_cells(batch)
        if (mark := proven_decimal(cells)) is not None:
            return mark
        whole_numbers = whole_numbers or any(cell.lstrip("-").isdigit() for cell in cells)
        doubt = doubt or _first_marked(batch, cells, ".,")
    delimiter = table.file.delimiter
    if doubt is None:
        return None
    # Those who group thousands with a point save with semicolons or tabs, and group only some.
    if "." in doubt[1] and delimiter != ";" and not (delimiter == "\t" and whole_numbers):
        return "."
    raise _doubtful_mark(table.file, *doubt)


def _first_marked(batch: Sequence[Row], cells: Sequence[str], marks: str) -> tuple[int, str] | None:
    """Return the line and text of the first number that has one of the marks."""
    if any(map("".join(cells).__contains__, marks)):
        for index, cell in enumerate(cells):
            if any(mark in cell for mark in marks) and is_number(cell):
                return batch[index * len(batch) // len(cells)].line, cell
    return None


def _doubtful_mark(file: TextFile, line: int, cell: str) -> InputError:
    return InputError(
        f"Line {line} of {file.path} has {cell!r}, and the other cells do not show whether such "
        "a mark is the decimal one. Give `decimal` (--decimal . or --decimal ,)."
    )

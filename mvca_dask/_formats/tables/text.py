"""CSV and TSV files."""

import json
import math
from bisect import bisect
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._formats.options import ReadOptions
from mvca_dask._formats.raw import RawArray
from mvca_dask._formats.tables.delimited import TextFile, open_text
from mvca_dask._formats.tables.header import Structure, find_structure
from mvca_dask._formats.tables.parsing import Parser
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Catalog, Variable, unnamed_dims
from mvca_dask._sources.whole import Whole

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
    whole = Whole(
        (n_rows, n_columns),
        np.dtype(np.float64),
        table.load,
        unpack=table.unpack,
        estimated=names is None,
        name_bytes=n_rows * name_bytes,
    )
    return {"": table.variable(whole, names)}


@dataclass
class Table:
    #: It starts at the first row of data.
    file: TextFile
    structure: Structure
    options: ReadOptions
    #: Counting the rows parses them, so they are kept. Another process parses them again.
    values: Array | None = None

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

    def unpack(self, scratch: Path) -> Variable:
        """Copy the numbers and the names to scratch files, in one pass."""
        names = _SpilledNames(scratch / "names")
        with (scratch / "values").open("wb") as file:
            for rows, its_names, _ in self._parsed():
                file.write(rows.tobytes())
                names.append(its_names, len(rows))
        shape = (*names.shape, len(self.structure.roles.numbers))
        return self.variable(RawArray(scratch / "values", 0, shape, "f8", fortran=False), names)

    def variable(self, data: Stored | Whole, names: Array | Stored | None) -> Variable:
        structure, coordinates = self.structure, {}
        if structure.roles.names is not None and names is not None:
            coordinates[ROWS] = Coordinate((ROWS,), names)
        if structure.has_header:
            labels = [structure.labels[position] for position in structure.roles.numbers]
            coordinates[COLUMNS] = Coordinate((COLUMNS,), np.array(labels, object))
        return Variable(data, (ROWS, COLUMNS), coordinates, dropped=structure.roles.dropped)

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


class _SpilledNames(Stored):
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

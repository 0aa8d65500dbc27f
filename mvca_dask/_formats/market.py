"""Matrix Market files, with the names that lie beside them."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.raw import RawArray, open_unpacked
from mvca_dask._formats.single_cell import with_names
from mvca_dask._sources.compressed import index_dtype
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import Box, Stored
from mvca_dask._sources.variable import Catalog, Variable, unlabelled
from mvca_dask._sources.whole import Whole

_BYTES_AT_ONCE = 2**19
_PLAIN = b"0123456789.eE+- \t\r\n"


class _Names(Stored):
    """The first field of each line of a file."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.shape, self.dtype = path, (length,), np.dtype(object)

    def read(self, box: Box) -> Array:
        with open_unpacked(self.path) as stream:
            lines = itertools.islice(filter(bytes.strip, stream), box[0].start, box[0].stop)
            names = [line.decode("utf-8-sig", "replace").split("\t")[0].strip() for line in lines]
            return np.array(names, object)


@dataclass(frozen=True)
class _File:
    """A file that is parsed a few lines at a time, with every kind of value as a real number.

    SciPy's reader takes of each value only as much as fits the header's type, so 1e+05 as an
    integer is 1, and it crashes on a file that ends inside a value.
    """

    path: Path
    shape: tuple[int, int]
    #: How many lines of values the file must have.
    count: int
    sparse: bool
    pattern: bool
    #: The sign with which values are mirrored across the diagonal, or 0.
    mirror: int

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        for rows, columns, values in self._batches():
            yield rows, columns, values
            if self.mirror:
                off = rows != columns
                yield columns[off], rows[off], self.mirror * values[off]

    def load_sparse(self) -> Any:
        index, room, end = index_dtype(max(self.shape)), self.count * (1 + abs(self.mirror)), 0
        arrays = np.empty(room, index), np.empty(room, index), np.empty(room)
        for batch in self.entries():
            start, end = end, end + len(batch[0])
            for array, part in zip(arrays, batch, strict=True):
                array[start:end] = part
        rows, columns, values = (array[:end] for array in arrays)
        return sp.coo_array((values, (rows, columns)), self.shape)

    def load_dense(self) -> Array:
        values, end = np.empty(self.count), 0
        for (batch,) in self._batches():
            start, end = end, end + len(batch)
            values[start:end] = batch
        if not self.mirror:
            return values.reshape(self.shape, order="F")
        matrix, end = np.zeros(self.shape), 0
        for column in range(self.shape[1]):
            top = column + (self.mirror < 0)
            start, end = end, end + self.shape[0] - top
            matrix[top:, column] = values[start:end]
            matrix[column, top:] = self.mirror * values[start:end]
        return matrix

    def unpack(self, scratch: Path) -> Variable:
        with (scratch / "values").open("wb") as file:
            file.writelines(values.tobytes() for (values,) in self._batches())
        return unlabelled(RawArray(scratch / "values", 0, self.shape, np.float64, fortran=True))

    def _batches(self) -> Iterator[tuple[Array, ...]]:
        seen = 0
        with open_unpacked(self.path) as stream:
            _header(stream)
            while text := stream.read(_BYTES_AT_ONCE) + stream.readline():
                batch = self._parse_plain(text) or self._parse(text)
                if (seen := seen + len(batch[0])) <= self.count:
                    yield batch
        if seen != self.count:
            raise InputError(f"{self.path} has {seen} entries, but its header says {self.count}.")

    def _parse_plain(self, text: bytes) -> tuple[Array, ...] | None:
        """Give SciPy, which is six times as fast, whole lines that hold only decimal numbers."""
        if not text.endswith(b"\n") or text.translate(None, _PLAIN):
            return None
        count, field = text.count(b"\n"), "pattern" if self.pattern else "real"
        sizes = f"{self.shape[0]} {self.shape[1]} {count}" if self.sparse else f"{count} 1"
        layout = "coordinate" if self.sparse else "array"
        header = f"%%MatrixMarket matrix {layout} {field} general\n{sizes}\n".encode()
        try:
            parsed = scipy.io.mmread(io.BytesIO(header + text), spmatrix=False)
        except (ValueError, OverflowError):
            return None
        return (*parsed.coords, parsed.data) if self.sparse else (parsed[:, 0],)

    def _parse(self, text: bytes) -> tuple[Array, ...]:
        # Fortran writes its exponents with a D.
        lines = filter(_is_content, text.translate(bytes.maketrans(b"Dd", b"ee")).splitlines())
        width = 3 - self.pattern if self.sparse else 1
        # The line of ones spares NumPy's warning where there is no other.
        table = np.loadtxt([b"1 1 1", *lines], comments="%", usecols=range(width), ndmin=2)[1:]
        if not self.sparse:
            return (table[:, 0],)
        places = table[:, :2]
        if not ((places >= 1) & (places <= self.shape) & (places == places.round())).all():
            raise InputError(f"{self.path} has an entry whose place is not within its shape.")
        rows, columns = places.T.astype(np.int64) - 1
        return rows, columns, np.ones(len(table)) if self.pattern else table[:, 2]


def read(location: Location) -> Catalog:
    path = min(location.path.glob("matrix.mtx*")) if location.path.is_dir() else location.path
    with open_unpacked(path) as stream:
        header = io.BytesIO(_header(stream))
    n_rows, n_columns, count, layout, field, symmetry = scipy.io.mminfo(header)
    mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)
    shape, sparse = (n_rows, n_columns), layout == "coordinate"
    count = n_rows * (n_rows + mirror) // 2 if mirror and not sparse else count
    file = _File(path, shape, count, sparse, field == "pattern", mirror)
    dtype = np.dtype(np.complex128 if field == "complex" else np.float64)
    if sparse:
        whole = Whole(shape, dtype, file.load_sparse, count * (1 + abs(mirror)), file.entries)
    else:
        whole = Whole(shape, dtype, file.load_dense, unpack=None if mirror else file.unpack)
    rows = _beside(path, "rows", ["features", "genes"], n_rows)
    columns = _beside(path, "columns", ["barcodes"], n_columns)
    of_cells = columns is not None and "barcodes" in columns.path.name
    return {"": with_names(unlabelled(whole, on_its_side=of_cells), rows, columns)}


def _header(stream: IO[bytes]) -> bytes:
    """Read up to the values, and return the banner and the line of sizes."""
    return b"%s\n%s\n" % (stream.readline().strip(), next(filter(_is_content, stream), b"").strip())


def _is_content(line: bytes) -> bool:
    return line.strip()[:1] not in (b"", b"%")


def _beside(path: Path, side: str, stems: list[str], size: int) -> _Names | None:
    """Find one side's names: in NAME.rows.txt or NAME.columns.txt, or in 10x Genomics' files."""
    files = [f"{Path(path.name.removesuffix('.gz')).stem}.{side}.txt"]
    prefix, found, _ = path.name.rpartition("matrix.mtx")
    files += [prefix + stem + end for stem in stems if found for end in (".tsv.gz", ".tsv")]
    for names in map(path.with_name, files):
        if names.is_file():
            with Location.of(names).explaining("read"), open_unpacked(names) as stream:
                count = sum(1 for line in stream if line.strip())
            if count != size:
                raise InputError(f"{names} has {count} names, where {path.name} needs {size}.")
            return _Names(names, size)
    return None

"""Matrix Market files, with the names that lie beside them."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse as sp

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.raw import RawArray, open_unpacked
from mvca_dask._formats.single_cell import by_feature_type, with_names
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Box, Catalog, Variable

# How much text is parsed at once.
_BYTES_AT_ONCE = 2**19
# The characters of lines that SciPy parses correctly.
_PLAIN = b"0123456789.eE+- \t\r\n"


def read(location: Location, _options: ReadOptions) -> Catalog:
    path = min(location.path.glob("matrix.mtx*")) if location.path.is_dir() else location.path
    matrix = _MarketFile(path)
    rows = _beside(path, "rows", ["features", "genes"], matrix.shape[0])
    columns = _beside(path, "columns", ["barcodes"], matrix.shape[1])
    of_cells = columns is not None and "barcodes" in columns.path.name.lower()
    counts = with_names(matrix.labelled(samples_in_columns=of_cells), rows, columns)
    if rows is not None and of_cells and matrix.sparse:
        symbols, typed = (_Names(rows.path, matrix.shape[0], field) for field in (1, 2))
        about, types = (
            {"gene_symbols": symbols} if symbols.read((slice(0, 1),))[0] else {},
            typed.load(),
        )
        counts = counts.labelled(annotations=[about])
        # Other programs use these file names too, with something else in the third field.
        if all(types) and any(kind.endswith((" Expression", " Capture")) for kind in set(types)):
            counts = counts.labelled(annotations=[{**about, "feature_types": typed}])
            return by_feature_type(counts, "matrix", types)
    return {"": counts}


class _Names(Variable):
    """One field of each line of a file, or "" where a line has too few."""

    def __init__(self, path: Path, length: int, field: int = 0) -> None:
        self.path, self.field, self.shape, self.dtype = path, field, (length,), np.dtype(object)

    def read(self, box: Box) -> Array:
        with open_unpacked(self.path) as stream:
            lines = itertools.islice(filter(bytes.strip, stream), box[0].start, box[0].stop)
            rows = (f"{line.decode('utf-8-sig', 'replace')}\t\t".split("\t") for line in lines)
            return np.array([fields[self.field].strip() for fields in rows], object)


class _MarketFile(LoadedVariable):
    """A file that is parsed a few lines at a time, with every value as a float.

    SciPy's reader stops at the first character that does not fit the header's type, so it reads
    1e+05 in a file of integers as 1. It also crashes on a file that ends inside a value.
    """

    def __init__(self, path: Path) -> None:
        with open_unpacked(path) as stream:
            header = io.BytesIO(_read_header(stream))
        n_rows, n_columns, count, layout, field, symmetry = scipy.io.mminfo(header)
        super().__init__((n_rows, n_columns), np.complex128 if field == "complex" else np.float64)
        self.path, self.pattern, self.stored_shape = path, field == "pattern", self.shape
        #: The stored rows that are read.
        self.kept: Array | slice = slice(None)
        #: The sign with which values are mirrored across the diagonal, or 0.
        self.mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)
        #: How many lines of values the file must have.
        self.count = count
        if layout == "coordinate":
            self.n_entries = 2 * count if self.mirror else count
        elif self.mirror:
            self.count = n_rows * (n_rows + self.mirror) // 2

    def with_rows(self, kept: Array | slice) -> "_MarketFile":
        """Return some rows of a sparse matrix. `n_entries` is then an upper bound."""
        other = self.unlabelled()
        other.kept, other.shape = kept, (len(np.arange(self.shape[0])[kept]), self.shape[1])
        return other

    def load(self) -> Any:
        if self.n_entries is not None:
            index = sp.get_index_dtype(maxval=max(self.shape))
            dtypes = [index, index, float]
            rows, columns, values = _concatenated(self.entries(), self.n_entries, dtypes)
            return sp.coo_array((values, (rows, columns)), self.shape)
        (values,) = _concatenated(self._batches(), self.count, [float])
        if not self.mirror:
            return values.reshape(self.shape, order="F")
        # The lower triangle is stored column by column, without the diagonal if it is skew.
        upper = np.triu(np.ones(self.shape, bool), 1 if self.mirror < 0 else 0)
        matrix = np.zeros(self.shape)
        matrix.T[upper] = values
        values *= self.mirror
        matrix[upper] = values
        return matrix

    def in_parts(self, scratch: Path) -> Variable:
        if self.sparse:
            return self
        if self.mirror:
            return super().in_parts(scratch)
        with (scratch / "values").open("wb") as file:
            file.writelines(values.tobytes() for (values,) in self._batches())
        values = RawArray(scratch / "values", 0, self.shape, np.float64, fortran=True)
        return values.labelled(**self.labels)

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        if self.shape == self.stored_shape:
            yield from self._stored_entries()
            return
        places = np.full(self.stored_shape[0], -1)
        places[self.kept] = np.arange(self.shape[0])
        for rows, columns, values in self._stored_entries():
            read = places[rows] >= 0
            yield places[rows[read]], columns[read], values[read]

    def _stored_entries(self) -> Iterator[tuple[Array, Array, Array]]:
        for rows, columns, values in self._batches():
            yield rows, columns, values
            if self.mirror:
                off = rows != columns
                yield columns[off], rows[off], self.mirror * values[off]

    def _batches(self) -> Iterator[tuple[Array, ...]]:
        """Yield (rows, columns, values) of a sparse file, or (values,) of a dense one."""
        seen = 0
        with open_unpacked(self.path) as stream:
            _read_header(stream)
            while text := stream.read(_BYTES_AT_ONCE) + stream.readline():
                batch = self._parse_plain(text) or self._parse(text)
                if (seen := seen + len(batch[0])) <= self.count:
                    yield batch
        if seen != self.count:
            raise InputError(f"{self.path} has {seen} entries, but its header says {self.count}.")

    def _parse_plain(self, text: bytes) -> tuple[Array, ...] | None:
        """Parse with SciPy, which is six times as fast, or return None if that may be unsafe."""
        if not text.endswith(b"\n") or text.translate(None, _PLAIN):
            return None
        count, field = text.count(b"\n"), "pattern" if self.pattern else "real"
        sizes = f"{self.stored_shape[0]} {self.shape[1]} {count}" if self.sparse else f"{count} 1"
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
        width = (2 if self.pattern else 3) if self.sparse else 1
        # NumPy warns if there is no line at all, so one is added and then dropped.
        table = np.loadtxt([b"1 1 1", *lines], comments="%", usecols=range(width), ndmin=2)[1:]
        if not self.sparse:
            return (table[:, 0],)
        places = table[:, :2]
        if not ((places >= 1) & (places <= self.stored_shape) & (places == places.round())).all():
            raise InputError(f"{self.path} has an entry whose place is not within its shape.")
        rows, columns = places.T.astype(np.int64) - 1
        return rows, columns, np.ones(len(table)) if self.pattern else table[:, 2]


def _concatenated(batches: Iterator[Any], room: int, dtypes: list[Any]) -> list[Array]:
    """Concatenate each field of the batches, without holding them all twice."""
    arrays, end = [np.empty(room, dtype) for dtype in dtypes], 0
    for batch in batches:
        start, end = end, end + len(batch[0])
        for array, part in zip(arrays, batch, strict=True):
            array[start:end] = part
    return [array[:end] for array in arrays]


def _read_header(stream: IO[bytes]) -> bytes:
    """Read up to the values, and return the banner and the line of sizes."""
    return b"%s\n%s\n" % (stream.readline().strip(), next(filter(_is_content, stream), b"").strip())


def _is_content(line: bytes) -> bool:
    return line.strip()[:1] not in (b"", b"%")


def _beside(path: Path, side: str, stems: list[str], size: int) -> _Names | None:
    """Find one side's names: in NAME.rows.txt or NAME.columns.txt, or in 10x Genomics' files."""
    files = [f"{Path(path.name.removesuffix('.gz')).stem}.{side}.txt"]
    prefix, found, _ = path.name.lower().rpartition("matrix.mtx")
    files += [prefix + stem + end for stem in stems if found for end in (".tsv.gz", ".tsv")]
    there = {file.name.lower(): file for file in path.parent.iterdir()}
    for name in files:
        exact = path.with_name(name)
        names = exact if exact.exists() else there.get(name.lower(), exact)
        if names.is_file():
            with Location.of(names).explaining("read"), open_unpacked(names) as stream:
                count = sum(1 for line in stream if line.strip())
            if count != size:
                raise InputError(f"{names} has {count} names, where {path.name} needs {size}.")
            return _Names(names, size)
    return None

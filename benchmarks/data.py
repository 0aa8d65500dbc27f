"""The matrices and stores of the benchmarks, kept in one folder from run to run."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import zarr

from benchmarks import real, simulated
from benchmarks.racing import Unavailable

CHUNK_BYTES = 2**22
CHUNK_ENTRIES = 2**19


@dataclass(frozen=True)
class Data:
    #: What `python -m benchmarks.real` wrote. What is made from it goes to a subfolder.
    folder: Path
    #: A factor for the rows, below 1 only to try the benchmarks out.
    scale: float = 1.0

    def rows(self, count: int) -> int:
        return max(int(count * self.scale), min(count, 300))

    def clusters(self, count: int) -> int:
        return max(int(count * self.scale), min(count, 8))

    def real(self, name: str) -> Any:
        X = _load(self.folder / name)
        if self.scale < 1:
            X = X[: self.rows(X.shape[0])]
            X = X[:, np.unique(X.indices)] if sp.issparse(X) else X
        return X

    def simulated(self, name: str, make: Callable[[], Any]) -> Any:
        return _load(self.kept(name, lambda path: _save_in(path, make())) / "matrix")

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the path of a file or store, which `write` makes the first time."""
        path = self.folder / f"made-{self.scale:g}" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                write(Path(folder, name))
                Path(folder, name).rename(path)
        return path

    def store(self, name: str, order: Callable[[Any], Any] | None = None) -> Path:
        """Return a store of a dense real matrix, with its rows in the order that `order` gives."""

        def write(path: Path) -> None:
            X = self.real(name)
            chunks = (max(CHUNK_BYTES // X[0].nbytes, 1), X.shape[1])
            rows = X if order is None else X[order(X)]
            zarr.create_array(path, data=rows, chunks=chunks, compressors=zarr.codecs.ZstdCodec())

        return self.kept(f"{name}-{order.__name__}.zarr" if order else f"{name}.zarr", write)

    def mixture_store(self, n_rows: int, chunk_rows: int) -> Path:
        def write(path: Path) -> None:
            simulated.mixture_store(path, self.rows(n_rows), chunk_rows=chunk_rows)

        return self.kept(f"mixtures-{n_rows}.zarr", write)

    def topics(self) -> sp.csr_array:
        shape = self.rows(1_000_000), self.rows(100_000)
        return self.simulated("topics", lambda: simulated.topics(*shape))


def csr_store(path: Path, matrix: sp.csr_array, copies: int = 1) -> Path:
    """Write a CSR array's rows `copies` times over, in anndata's layout."""
    shape = (copies * matrix.shape[0], matrix.shape[1])
    layout = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
    group = zarr.create_group(path, attributes=layout)
    for name in ("data", "indices"):
        values = getattr(matrix, name)
        length = copies * matrix.nnz
        array = group.create_array(name, shape=length, dtype=values.dtype, chunks=CHUNK_ENTRIES)
        for start in range(0, length, 16 * CHUNK_ENTRIES):
            stop = min(start + 16 * CHUNK_ENTRIES, length)
            array[start:stop] = np.resize(np.roll(values, -start), stop - start)
    ends = np.cumsum(np.tile(np.diff(matrix.indptr), copies), dtype=np.int64)
    group.create_array("indptr", data=np.append(0, ends), chunks=(CHUNK_ENTRIES,))
    return path


def some_rows(X: Any, k: int) -> Any:
    rows = X[np.random.default_rng(0).choice(X.shape[0], k, replace=False)]
    return rows.toarray() if sp.issparse(rows) else rows


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the flags of every benchmark that reads the folder."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--matrices",
        type=Path,
        default=Path("build/matrices"),
        help="the folder that benchmarks.real wrote; stores of some gigabytes are kept in it",
    )
    parser.add_argument("-o", "--output", type=Path, help="the folder for the tables")
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to measure")
    parser.add_argument("--list", action="store_true", help="only name those rows")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the rows")
    return parser


def _save_in(folder: Path, matrix: Any) -> None:
    folder.mkdir()
    real.save(matrix, folder / "matrix")


@lru_cache(maxsize=2)
def _load(stem: Path) -> Any:
    if Path(f"{stem}.npz").exists():
        return sp.csr_array(sp.load_npz(f"{stem}.npz"))
    if Path(f"{stem}.npy").exists():
        return np.load(f"{stem}.npy")
    raise Unavailable(f"{stem.name} in {stem.parent}, which `python -m benchmarks.real` builds")

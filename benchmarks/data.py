"""The matrices and stores of the benchmarks, kept in one folder from run to run."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import zarr

from benchmarks import real
from benchmarks.builders.writing import csr_store
from benchmarks.racing import Unavailable

# The rows of a fit that only loads the kernels.
FEW_ROWS = 30_000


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
            real.write_whole(path, write)
        return path

    def store(self, name: str) -> Path:
        """Return the path of `code` or `patches`."""
        path = self.folder / f"{name}.zarr"
        if not path.exists():
            raise _unbuilt(path)
        if self.scale < 1:
            return self.first_rows(path, self.rows(shape_of(path)[0]))
        return path

    def first_rows(self, store: Path, count: int = FEW_ROWS) -> Path:
        """Return a store of another's first rows."""

        def write(path: Path) -> None:
            X = read_rows(store, count)
            if sp.issparse(X):
                csr_store(path, X)
            else:
                zarr.create_array(path, data=X, chunks=zarr.open_array(store).chunks)

        return self.kept(f"{store.stem}-{count}.zarr", write)


def shape_of(store: Path) -> tuple[int, int]:
    node = zarr.open(store, mode="r")
    return node.shape if isinstance(node, zarr.Array) else tuple(node.attrs["shape"])


def read_rows(store: Path, count: int | None = None) -> Any:
    """Return the first `count` rows of a dense or sparse store, or all of them."""
    node = zarr.open(store, mode="r")
    if isinstance(node, zarr.Array):
        return node[:count]
    indptr = node["indptr"][: None if count is None else count + 1]
    data, indices = (node[name][: indptr[-1]] for name in ("data", "indices"))
    # SciPy would widen the indices to the type of indptr.
    indptr = indptr.astype(sp.get_index_dtype(maxval=indptr[-1]))
    return sp.csr_array((data, indices, indptr), (len(indptr) - 1, shape_of(store)[1]))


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
    raise _unbuilt(stem)


def _unbuilt(path: Path) -> Unavailable:
    return Unavailable(f"{path.name} in {path.parent}, which `python -m benchmarks.real` builds")

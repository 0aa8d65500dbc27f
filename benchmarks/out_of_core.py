"""Race the peers that work out of core, on the large stores. Linux only.

    python -m benchmarks.out_of_core -o docs/benchmarks [--only PATTERN] [--list]

A row is one entrant, in a fresh process that has first fitted a few rows. Writing a peer's own
format is not timed. Every result is judged here, in float64.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import mvca_dask as md
from benchmarks import blas, isolated, quality, racing, stores, tables
from benchmarks.builders.writing import csr_store
from benchmarks.data import Data, parser_for, read_rows
from benchmarks.races import stored
from benchmarks.racing import OURS, Fit, Unavailable
from benchmarks.stores import BUDGETS, MB

N_COMMONEST = 2000
HEADER = ("Work and entrant", "Seconds", "Peak, MB", "Quality")


@dataclass(frozen=True)
class Entrant:
    #: Takes a path and k, and returns a fit of what is there.
    fit_of: Callable[[Path, int], Fit]
    #: The module that it needs.
    module: str
    #: Writes a matrix in the entrant's own format, if it cannot read the store.
    write: Callable[[Any, Path], None] | None = None


@dataclass(frozen=True)
class Contest:
    store: Callable[[Data], Path]
    k: int
    entrants: dict[str, Entrant]
    #: Takes the data, the store and an entrant's result.
    judge: Callable[[Data, Path, Any], str]


def commonest_columns(data: Data) -> Path:
    """Return a store of the columns of `code` that have most entries."""

    def write(path: Path) -> None:
        X = read_rows(data.store("code"))
        order = np.argsort(-np.bincount(X.indices, minlength=X.shape[1]), kind="stable")
        csr_store(path, X[:, np.sort(order[:N_COMMONEST])])

    return data.kept("commonest.zarr", write)


def our_pca(store: Path, k: int) -> Fit:
    def fit(seed: int) -> Any:
        with stores.within(BUDGETS["code"]):
            return md.PCA(k, random_state=seed).fit(store).explained_variance_

    return fit


def our_nmf(store: Path, k: int) -> Fit:
    def fit(seed: int) -> Any:
        model = md.NMF(k, random_state=seed)
        with stores.within(BUDGETS["code"]):
            return np.asarray(model.fit_transform(store)), model.components_

    return fit


def our_kmeans(store: Path, k: int) -> Fit:
    def fit(seed: int) -> Any:
        with stores.within(BUDGETS["patches"]):
            return md.KMeans(k, random_state=seed).fit(store).cluster_centers_

    return fit


def variance_error(data: Data, store: Path, found: Any) -> str:
    def write(path: Path) -> None:
        X = read_rows(store).astype(np.float64)
        n_rows, mean = X.shape[0], X.mean(axis=0)
        pieces = (X[start : start + 2**17] for start in range(0, n_rows, 2**17))
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            gram = sum(pool.map(lambda rows: (rows.T @ rows).toarray(), pieces))
        scatter = gram - n_rows * np.outer(mean, mean)
        np.save(path, np.linalg.eigvalsh(scatter)[::-1] / (n_rows - 1))

    exact = np.load(data.kept(f"{store.stem}-variances.npy", write))[: len(found)]
    return f"variances within {np.abs(found / exact - 1).max():.1g}"


def factor_error(_: Data, store: Path, factors: Any) -> str:
    return f"error {np.sqrt(quality.squared_error(read_rows(store), *factors)):.6g}"


def inertia(_: Data, store: Path, centres: Any) -> str:
    X = zarr.open_array(store)

    def of_chunk(index: int) -> float:
        return quality.inertia(X.blocks[index], centres)

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return f"inertia {sum(pool.map(of_chunk, range(X.nchunks))):.5g}"


def contests(data: Data) -> Iterator[tuple[str, Contest]]:
    commonest = f"code's {N_COMMONEST:,} commonest columns"
    entrants = {
        OURS: Entrant(our_pca, "mvca_dask"),
        "scanpy with Dask": Entrant(stored.scanpy_pca, "scanpy"),
        "crest-sc": Entrant(stored.crest_pca, "crest", stored.write_for_crest),
    }
    yield f"PCA(50), {commonest}", Contest(commonest_columns, 50, entrants, variance_error)
    entrants = {
        OURS: Entrant(our_nmf, "mvca_dask"),
        "pyplanc, one epoch": Entrant(stored.planc_nmf, "pyplanc", stored.write_for_planc),
    }
    yield f"NMF(20), {commonest}", Contest(commonest_columns, 20, entrants, factor_error)
    entrants = {
        OURS: Entrant(our_kmeans, "mvca_dask"),
        "faiss, its default sample": Entrant(stored.faiss_kmeans, "faiss"),
        "MiniBatchKMeans, one pass": Entrant(stored.minibatch_kmeans, "sklearn"),
    }
    patches = partial(Data.store, name="patches")
    yield "KMeans(100), patches", Contest(patches, data.clusters(100), entrants, inertia)


def prepared(entrant: Entrant, few: Path, whole: Path, k: int) -> Fit:
    racing.timed(entrant.fit_of(few, k), 0)
    return entrant.fit_of(whole, k)


def measure(data: Data, contest: Contest, entrant: Entrant, limit: float) -> list[object]:
    if find_spec(entrant.module) is None:
        raise Unavailable(f"the module {entrant.module}, of the peers or store-peers extra")

    def in_its_format(store: Path) -> Path:
        if entrant.write is None:
            return store
        name = f"{store.stem}.{entrant.module}"
        return data.kept(name, lambda path: entrant.write(read_rows(store), path))

    store = contest.store(data)
    few, whole = in_its_format(data.first_rows(store)), in_its_format(store)
    done = isolated.measure(partial(prepared, entrant, few, whole, contest.k), limit)
    if done is None:
        return [f"unfinished after {limit:g}", "", ""]
    return [done.time(), f"{done.peak // MB:,}", contest.judge(data, store, done.result)]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--limit", type=float, default=120, help="the most seconds for an entrant")
    options = parser.parse_args(arguments)
    data = Data(options.matrices, options.scale)
    if find_spec("faiss") is not None:
        blas.import_faiss()  # The table's footer names the kernels of this process.
    entries = {
        f"{work}: {name}": partial(measure, data, contest, entrant, options.limit)
        for work, contest in contests(data)
        for name, entrant in contest.entrants.items()
    }
    tables.measure_rows(entries, HEADER, options, "out_of_core.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

"""Default fits of real stores larger than their budget, beside a bare read. Linux only.

    python -m benchmarks.stores -o docs/benchmarks [--only PATTERN] [--list]

Each fit has a fresh process, in which a small fit of the same kind has loaded the kernels.
With --converge, the rows' reference figures are computed again and no table is written.
"""

import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask
import numcodecs
import numpy as np
import psutil
import scipy.sparse as sp
from dask.system import CPU_COUNT
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer

import mvca_dask as md
from benchmarks import blas, isolated, quality, racing, references, tables
from benchmarks.data import Data, parser_for, shape_of
from benchmarks.racing import Fit

MB = 10**6
BUDGETS = {"code": 512 * MB, "patches": 1000 * MB}
HEADER = ("Work", "Seconds", "Reads", "Passes", "Peak, MB", "Quality")
# The tolerances of --converge: of the eigenpairs, and of an objective's change in a pass.
SPECTRAL_TOL, OBJECTIVE_TOL = 1e-8, 1e-6


@dataclass(frozen=True)
class Job:
    work: str
    model: Any
    store: str
    budget: int

    @property
    def name(self) -> str:
        return f"{self.reference} in {self.budget // MB:,} MB"

    @property
    def reference(self) -> str:
        return f"{self.work}, {self.store}"


def jobs(data: Data) -> Iterator[Job]:
    both = {"PCA(50)": md.PCA(50), "MVCA(10)": md.MVCA(10), "NMF(20)": md.NMF(20)}
    models = {
        "code": {
            **both,
            "KL NMF(20)": md.NMF(20, beta_loss="kullback-leibler"),
            "Cosine KMeans(100)": md.KMeans(data.clusters(100), metric="cosine"),
        },
        "patches": {**both, **{f"KMeans({k})": md.KMeans(data.clusters(k)) for k in (100, 1024)}},
    }
    for store, budget in BUDGETS.items():
        for work, model in models[store].items():
            yield Job(work, model, store, budget)
    for budget in (256 * MB, 2000 * MB):
        yield Job("PCA(50)", both["PCA(50)"], "code", budget)


@cache
def read_seconds(store: Path) -> float:
    """Time fetching and decompressing a store's chunk files on every core, without zarr."""
    files = [path for path in sorted(store.rglob("*")) if path.is_file() and not path.suffix]
    codec = numcodecs.Zstd()
    # Every chunk of an array decodes to one size, so one file of each top folder gives the largest.
    examples = {path.relative_to(store).parts[0]: path for path in files}
    size = max(len(codec.decode(path.read_bytes())) for path in examples.values())

    def decode(first: int) -> None:
        buffer = np.empty(size, np.uint8)
        for path in files[first::CPU_COUNT]:
            codec.decode(path.read_bytes(), buffer)

    def read(_: int) -> None:
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(decode, range(CPU_COUNT)))

    # The first read also brings the files into the page cache.
    seconds = min(racing.timed(read, 0).seconds for _ in range(2))
    print(f"A read of {store.stem} takes {seconds:.2f} s.", flush=True)
    return seconds


def within(budget: int | None) -> AbstractContextManager[Any]:
    return dask.config.set({"mvca.memory": budget, "mvca.progress": False})


def prepared(model: Any, rows: Any, few: Any, budget: int | None) -> Fit:
    """Load the kernels by a short fit of `few`, and return the fit of `rows` within the budget."""

    def fit(estimator: Any, X: Any, seed: int) -> Any:
        with within(budget):
            return estimator.set_params(random_state=seed).fit(X)

    short = clone(model).set_params(max_iter=3)
    if isinstance(model, md.KMeans):
        # As on the large store, the sample must leave rows for the passes.
        short.set_params(sample_size=8 * model.n_clusters)
    racing.timed(partial(fit, short, few), 0)
    return partial(fit, model, rows)


def measure(data: Data, job: Job, options: Namespace) -> list[object]:
    store = data.store(job.store)
    read = read_seconds(store)
    fit = partial(prepared, job.model, store, data.first_rows(store), job.budget)
    done = isolated.measure(fit, options.limit)
    if done is None:
        return [
            f"unfinished after {options.limit:g}",
            f"over {options.limit / read:.0f}",
            *3 * [""],
        ]
    known = references.look_up(options.references, job.reference, shape_of(store))
    said = references.verdict(references.figures_of(done.result), known)
    return [done.time(), f"{done.seconds / read:.1f}", done.result.n_passes_, done.peak // MB, said]


def many_axes(data: Data, options: Namespace) -> list[object]:
    """MVCA of a matrix in memory, whose reference is a dense eigh that is timed here."""
    X = sp.csr_array(TfidfTransformer().fit_transform(data.real("Reuters").astype(np.float64)))
    fit = partial(prepared, md.MVCA(100), X, X[: X.shape[0] // 2], None)
    done = isolated.measure(fit, options.limit)
    if done is None:
        return [f"unfinished after {options.limit:g}", *4 * [""]]
    start = time.perf_counter()
    known = {"ranks": quality.dense_mvca_ranks(X, 100)}
    dense = f"a dense `eigh`, which takes {time.perf_counter() - start:.1f} s"
    said = f"{references.verdict(references.figures_of(done.result), known)}, {dense}"
    return [done.time(), "", done.result.n_passes_, done.peak // MB, said]


def converge(data: Data, job: Job, options: Namespace) -> list[object]:
    """Fit with a strict tolerance and half of the machine's memory, and record the figures."""
    store = data.store(job.store)
    tol = SPECTRAL_TOL if isinstance(job.model, md.PCA | md.MVCA) else OBJECTIVE_TOL
    model = clone(job.model).set_params(tol=tol, random_state=0)
    with within(psutil.virtual_memory().total // 2):
        model.fit(store)
    found, shape = references.figures_of(model), shape_of(store)
    said = references.verdict(found, references.look_up(options.references, job.reference, shape))
    source = f"A fit by mvca-dask {md.__version__} with tol={tol:g}, in {model.n_passes_} passes."
    references.record(options.references, job.reference, shape, found, source)
    return [model.n_passes_, said]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--limit", type=float, default=300, help="the most seconds for a fit")
    parser.add_argument("--references", type=Path, default=references.FILE, help="their file")
    parser.add_argument("--converge", action="store_true", help="compute the references again")
    options = parser.parse_args(arguments)
    data = Data(options.matrices, options.scale)
    if options.converge:
        options.output = None
        entries = {job.reference: partial(converge, data, job, options) for job in jobs(data)}
        header = ("Work", "Passes", "Beside the earlier reference")
    else:
        entries = {job.name: partial(measure, data, job, options) for job in jobs(data)}
        entries["MVCA(100), Reuters' tf-idf in memory"] = partial(many_axes, data, options)
        header = HEADER
    tables.measure_rows(entries, header, options, "stores.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

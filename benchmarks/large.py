"""The largest jobs: sparse stores far over their budget, and 16,384 clusters. Linux only.

python -m benchmarks.large -o docs/benchmarks

A job is one command in a fresh process. Its peak is the resident memory over that of the same
command on a tiny store.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from sklearn.base import clone

import mvca_dask as md
from benchmarks import quality, racing, simulated, tables
from benchmarks.cluster import workers
from benchmarks.data import Data, csr_store, parser_for
from benchmarks.racing import Fit
from benchmarks.resident import peak_of

MB = 10**6
SPARSE_BUDGET, CLUSTERS_BUDGET, TOPICS_BUDGET = 512 * MB, 256 * MB, 1000 * MB
MOST_PASSES = 12
HEADER = ("Work", "Budget, MB", "Peak, MB", "Seconds", "Passes", "Result", "Aim")


@dataclass(frozen=True)
class Job:
    output: Path
    model: Any
    budget: int
    peak: int
    seconds: float

    def row(self, result: str, aim: str, met: bool) -> list[object]:
        figures = (self.budget // MB, self.peak // MB, f"{self.seconds:.0f}", self.model.n_passes_)
        return [*figures, result, tables.aim(aim, met and self.peak <= self.budget)]


@contextmanager
def job(command: list[object], k: int, store: Path, tiny: Path, budget: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(dir=store.parent) as folder:
        output = Path(folder, "out.zarr")
        flags = ["--seed", 0, "--memory", budget, "-o", output, "--overwrite", "--no-progress"]
        for _ in range(2):  # The compiler's own memory must not flatter the baseline.
            base = peak_of(*command, tiny, "-k", min(k, 8), *flags)
        start = time.perf_counter()
        peak = peak_of(*command, store, "-k", k, *flags)
        seconds = time.perf_counter() - start
        yield Job(output, md.load(output), budget, peak - base, seconds)


def gcide_store(data: Data, times: float) -> tuple[Path, int]:
    """Return gcide's rows repeated to `times` the budget, and the number of copies."""
    X = data.real("gcide")
    size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    copies = math.ceil(times * SPARSE_BUDGET * data.scale**2 / size)
    return data.kept(f"gcide-{copies}.zarr", partial(csr_store, matrix=X, copies=copies)), copies


def spectral_job(data: Data, method: str, k: int, store: Path, budget: int) -> Any:
    tiny = data.kept("few.zarr", lambda path: csr_store(path, simulated.topics(500, 200)))
    return job([method, "--model-only"], k, store, tiny, budget)


def repeated_mvca(data: Data, times: float) -> list[object]:
    with spectral_job(data, "mvca", 10, gcide_store(data, times)[0], SPARSE_BUDGET) as done:
        right = (done.model.eigenvalue_ranks_ == quality.mvca_ranks(data.real("gcide"), 10)).sum()
        met = done.model.n_proved_ == right == 10 and done.model.n_passes_ <= MOST_PASSES
        result = f"{done.model.n_proved_} proved, {right} of float64's ranks"
        return done.row(result, f"all 10 in {MOST_PASSES} passes", met)


def repeated_pca(data: Data, times: float) -> list[object]:
    X, (store, copies) = data.real("gcide"), gcide_store(data, times)
    n_rows = X.shape[0]
    exact = quality.variances(X, 50) * copies * (n_rows - 1) / (copies * n_rows - 1)
    with spectral_job(data, "pca", 50, store, SPARSE_BUDGET) as done:
        error = np.abs(done.model.explained_variance_ / exact - 1).max()
        met = error <= 1e-5 and done.model.n_passes_ <= MOST_PASSES
        return done.row(f"variances within {error:.1g}", f"1e-5 in {MOST_PASSES} passes", met)


def topics_mvca(data: Data) -> list[object]:
    store = data.kept("topics.zarr", lambda path: csr_store(path, data.topics()))
    with spectral_job(data, "mvca", simulated.K, store, TOPICS_BUDGET) as done:
        model = done.model
        result = " ".join([f"{model.n_proved_} proved.", *model.warnings_])
        met = model.n_proved_ == simulated.K or model.n_iter_ < model.max_iter
        return done.row(result, "all 16, or an early stop", met)


def second_worker(model: Any, store: Path, tiny: Any, budget: int, most: float) -> list[object]:
    seconds = []
    for count in (1, 2):
        with (
            workers(count) as client,
            dask.config.set({"scheduler": client, "mvca.memory": budget}),
        ):
            racing.timed(lambda _: clone(model).fit(tiny), 0)
            done = racing.timed(lambda _: clone(model).fit(store), 0)
        seconds.append(done.seconds)
    one, two = seconds
    result = f"{two / one:.2f} of one worker's {one:.0f} s"
    aim = tables.aim(f"at most {most:.2g}", two / one <= most)
    return [budget // MB, "", f"{two:.0f}", done.result.n_passes_, result, aim]


def repeated_workers(data: Data, times: float, steps: int) -> list[object]:
    model = md.MVCA(10, solver="krylov", max_iter=steps, random_state=0)
    store, once = gcide_store(data, times)[0], gcide_store(data, 0.05)[0]
    return second_worker(model, store, once, SPARSE_BUDGET, 0.6)


def embedding_workers(data: Data) -> list[object]:
    model = md.KMeans(data.clusters(1024), random_state=0)
    return second_worker(model, data.store("minilm"), few_tokens(data), CLUSTERS_BUDGET, 1 / 1.7)


def few_tokens(data: Data) -> Path:
    return data.store("minilm", first_rows)


def first_rows(X: Any) -> slice:
    return slice(min(len(X), 2048))


def faiss_fit(data: Data, k: int) -> Fit:
    import faiss

    X = data.real("minilm")
    model = faiss.Kmeans(X.shape[1], k, max_points_per_centroid=len(X), min_points_per_centroid=1)
    return lambda _: model.train(X)


def many_clusters(data: Data) -> list[object]:
    """faiss takes its default 25 steps in memory, and is stopped at the time of our command."""
    k = data.clusters(16_384)
    with job(["kmeans"], k, data.store("minilm"), few_tokens(data), CLUSTERS_BUDGET) as done:
        labels = zarr.open_array(done.output / "labels")[:]
    n_empty = k - len(np.unique(labels))
    theirs = racing.within(done.seconds, partial(faiss_fit, data, k))
    peer = f"unfinished after {done.seconds:.0f} s" if theirs is None else f"took {theirs:.0f} s"
    result = f"{n_empty} empty, inertia {done.model.inertia_:,.0f}; faiss {peer}"
    return done.row(result, "none empty, before faiss", n_empty == 0 and theirs is None)


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--times", type=float, default=10, help="gcide's store over its budget")
    parser.add_argument("--steps", type=int, default=2, help="of MVCA, on one and two workers")
    options = parser.parse_args(arguments)
    data, times, steps = Data(options.matrices, options.scale), options.times, options.steps
    repeated = f"gcide repeated to {times:g}× the budget"
    entries = {
        f"MVCA(10), {repeated}": partial(repeated_mvca, data, times),
        f"PCA(50), {repeated}": partial(repeated_pca, data, times),
        f"Two workers: MVCA's first {steps} steps, {repeated}": partial(
            repeated_workers, data, times, steps
        ),
        "MVCA(16), simulated 1,000,000×100,000": partial(topics_mvca, data),
        "KMeans(16384) with labels, minilm's store": partial(many_clusters, data),
        "Two workers: KMeans(1024), minilm's store": partial(embedding_workers, data),
    }
    tables.measure_rows(entries, HEADER, options, "large.md")


if __name__ == "__main__":
    main()

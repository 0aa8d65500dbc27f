"""The memory that a fit takes, with its per-row output, for stores larger than its budget.

    python -m benchmarks.memory -o docs/benchmarks

Each figure is the peak resident memory of the command, over that of a tiny fit of the same kind.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mvca_dask as md
from benchmarks import simulated, tables
from benchmarks.data import csr_store
from benchmarks.resident import peak_of

MB = 10**6
ROW_BYTES = 512
DENSE = {
    "MVCA": ["mvca"],
    "PCA": ["pca"],
    "k-means": ["kmeans"],
    "FCM": ["fcm", "--m", "1.3"],
    "NMF": ["nmf"],
    "NMF, 5 mu steps": ["nmf", "--solver", "mu", "--tol", "0", "--max-iter", "5"],
}
SPARSE = {
    "MVCA": ["mvca"],
    "PCA": ["pca"],
    "cosine k-means": ["kmeans", "--metric", "cosine"],
    "NMF": ["nmf"],
}


def measure(command: list[str], store: Path, tiny: Path, budget: int) -> list[object]:
    """Return the share of the budget, the seconds, the passes and the axes proved."""
    output = store.with_name("out.zarr")

    def peak(source: Path) -> int:
        flags = [source if flag == "ITSELF" else flag for flag in command]
        common = ["-k", simulated.K, "--seed", 0, "--memory", budget, "-o", output, "--overwrite"]
        return peak_of(*flags, source, *common, "--no-progress")

    peak(tiny)  # The compiler's own memory must not flatter the baseline.
    base, start = peak(tiny), time.perf_counter()
    used, seconds = peak(store) - base, time.perf_counter() - start
    model = md.load(output)
    proved = getattr(model, "n_proved_", "")
    return [f"{used / MB:.0f}", f"{used / budget:.0%}", f"{seconds:.1f}", model.n_passes_, proved]


def dense_rows(folder: Path, budget: int, times: list[float], only: str) -> Iterator[list[object]]:
    def store(name: str, n_rows: int, gaps: float = 0) -> Path:
        return simulated.mixture_store(folder / name, n_rows, chunk_rows=8192, gaps=gaps)

    tiny = store("tiny.zarr", 2000)
    for factor in times:
        n_rows = int(factor * budget / ROW_BYTES)
        large = store(f"{n_rows}.zarr", n_rows)
        cases = {name: (command, large, tiny) for name, command in DENSE.items()}
        if factor == times[0]:
            cases["NMF, entry weights"] = ["nmf", "--entry-weight", "ITSELF"], large, tiny
            holed = store("holed.zarr", n_rows, 0.3), store("tiny-holed.zarr", 2000, 0.3)
            cases["NMF, 30% gaps"] = ["nmf", "--missing", "ignore"], *holed
        for name, case in cases.items():
            if only in name:
                yield [name, f"{n_rows:,}×128", budget // MB, *measure(*case, budget)]


def sparse_rows(folder: Path, n_rows: int, only: str) -> Iterator[list[object]]:
    large = csr_store(folder / "topics.zarr", simulated.topics(n_rows, n_rows // 10))
    tiny = csr_store(folder / "few.zarr", simulated.topics(500, 200))
    for name, command in SPARSE.items():
        if only in name:
            shape = f"sparse {n_rows:,}×{n_rows // 10:,}"
            yield [name, shape, 1000, *measure(command, large, tiny, 1000 * MB)]


def main(arguments: list[str] | None = None) -> list[list[object]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the folder for memory.md")
    parser.add_argument("--budget", type=int, default=64, help="in MB, for the dense stores")
    parser.add_argument("--times", type=float, nargs="*", default=[10, 100], help="store ÷ budget")
    parser.add_argument("--sparse-rows", type=int, default=1_000_000)
    parser.add_argument("--only", default="", help="part of the names of the methods to run")
    options = parser.parse_args(arguments)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        parts = [dense_rows(Path(folder), options.budget * MB, options.times, options.only)]
        if options.sparse_rows:
            parts.append(sparse_rows(Path(folder), options.sparse_rows, options.only))
        for row in (row for part in parts for row in part):
            print(*row, sep="\t", flush=True)
            rows.append(row)
    header = ["Method", "Store", "Budget, MB", "Peak, MB", "Share", "Seconds", "Passes", "Proved"]
    text = f"{tables.markdown(header, rows)}\n{tables.machine()}\n"
    tables.publish(text, options.output, "memory.md")
    return rows


if __name__ == "__main__":
    main()

"""What a cluster costs: its speed beside threads, its traffic and tasks, and its memory.

python -m benchmarks.cluster -o docs/benchmarks
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed import Client, LocalCluster

import mvca_dask as md
from benchmarks import blas, simulated, tables
from benchmarks.resident import peak_in
from benchmarks.simulated import K

ROW_BYTES = 512
MODELS = {
    "MVCA": md.MVCA(K),
    "k-means": md.KMeans(K, random_state=0),
    "FCM": md.FuzzyCMeans(K, m=1.3, random_state=0),
    "NMF": md.NMF(K, random_state=0),
}


@contextmanager
def workers(count: int, memory_limit: str | None = None) -> Iterator[Client]:
    loopback = "127.0.0.1:0"
    with (
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            memory_limit=memory_limit or "auto",
            host="127.0.0.1",
            dashboard_address=loopback,
            worker_dashboard_address=loopback,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def timed(model: Any, store: Path, scheduler: Any) -> float:
    with dask.config.set(scheduler=scheduler, num_workers=2):
        start = time.perf_counter()
        model.fit(store)
        return time.perf_counter() - start


def speeds(store: Path, tiny: Path, repeats: int) -> str:
    rows = []
    with ExitStack() as stack, dask.config.set({"mvca.memory": "256MB"}):
        places = [*(stack.enter_context(workers(count)) for count in (1, 2)), "threads"]
        for name, model in MODELS.items():
            for place in places:  # Imports and compilation are not timed.
                timed(model, tiny, place)
            rounds = [[timed(model, store, place) for place in places] for _ in range(repeats)]
            one, two, threads = map(statistics.median, zip(*rounds, strict=True))
            figures = (one, two, threads, one / two, two / threads)
            rows.append([name, model.n_passes_, *(f"{figure:.2f}" for figure in figures)])
    header = ["Method", "Passes", "1 worker, s", "2 workers, s", "2 threads, s"]
    return tables.markdown([*header, "1 worker ÷ 2", "2 workers ÷ threads"], rows)


def traffic(stores: dict[int, Path]) -> str:
    """A pass's share is the difference between fits of 2 and of 6 steps, over 4."""
    rows, start = [], simulated.mixtures(K)
    models = {
        "k-means": md.KMeans(K, init=start, tol=0),
        "NMF": md.NMF(K, init="custom", tol=0),
        "NMF, mu": md.NMF(K, solver="mu", init="custom", tol=0),
    }
    with workers(2) as client, dask.config.set({"scheduler": client, "mvca.memory": "256MB"}):
        for (name, model), n_rows in ((m, n) for m in models.items() for n in stores):
            counts = []
            for steps in (2, 6):
                given = {"H": start} if "NMF" in name else {}
                before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
                tasks = client.cluster.scheduler.n_tasks
                model.set_params(max_iter=steps).fit(stores[n_rows], **given)
                sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
                counts.append((model.n_passes_, sent, client.cluster.scheduler.n_tasks - tasks))
            passes, sent, tasks = (many - few for few, many in zip(*counts, strict=True))
            size = f"{n_rows * ROW_BYTES / 1e6:,.0f}"
            rows.append([name, f"{n_rows:,}", size, f"{sent / passes / 1e6:.2f}", tasks // passes])
    header = ["Method", "Rows", "Matrix, MB", "Moved in a pass, MB", "Tasks in a pass"]
    return tables.markdown(header, rows)


def limited(store: Path) -> str:
    rows = []
    for name, model in MODELS.items():
        with workers(2, "1GB") as client:
            first = set(client.nthreads())
            seconds = timed(model, store, client)
            with dask.config.set(scheduler=client):
                model.save(store.with_name("out.zarr"), store, overwrite=True)
            events = [event for log in client.get_events().values() for _, event in log]
            paused = sum(isinstance(e, dict) and e.get("status") == "paused" for e in events)
            statuses = client.run(Path("/proc/self/status").read_text).values()
            peak = max(map(peak_in, statuses))
            lost = len(first - set(client.nthreads()))
            rows.append([name, model.n_passes_, f"{seconds:.1f}", peak // 10**6, paused, lost])
    return tables.markdown(["Method", "Passes", "Fit, s", "Peak, MB", "Paused", "Killed"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the folder for the three tables")
    parser.add_argument("--rows", type=int, default=400_000, help="of the smallest store")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="*", default=["speeds", "traffic", "limited"])
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"mvca.progress": False}):

        @cache
        def store(factor: int) -> Path:
            path = Path(folder, f"{factor}.zarr")
            return simulated.mixture_store(path, factor * options.rows, chunk_rows=16_384)

        parts = {
            "speeds": lambda: speeds(store(10), store(1), options.repeats),
            "traffic": lambda: traffic({n * options.rows: store(n) for n in (1, 10)}),
            "limited": lambda: limited(store(50)),
        }
        for part in options.parts:
            tables.publish(parts[part](), options.output, f"cluster_{part}.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

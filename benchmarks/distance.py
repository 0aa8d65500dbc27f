"""Read simulated matrices from a web server on loopback, with and without a delay on each request.

python -m benchmarks.distance -o docs/benchmarks
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp
import zarr

import mvca_dask as md
from benchmarks import tables

DELAY = 0.04
N_COLUMNS = 128
HEADER = ("Layout", "Pass, s", "At 40 ms, s", "Ratio", "Requests", "Five passes fetch, in stores")


class Counters:
    """The server's delay in seconds, and what it has been asked for. Processes share them."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.delay, self.requests, self.bytes = (spawn.Value(kind, 0) for kind in "dqq")

    def reset(self, delay: float = 0.0) -> None:
        self.delay.value, self.requests.value, self.bytes.value = delay, 0, 0


class Handler(BaseHTTPRequestHandler):
    """Serves the files in its server's `folder`, and ranges of them."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def do_GET(self) -> None:
        counters, path = self.server.counters, self.server.folder / self.path.lstrip("/")
        time.sleep(counters.delay.value)
        found = ".." not in path.parts and path.is_file()
        start, stop = 0, path.stat().st_size if found else 0
        if ranged := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = min(int(ranged[1]), stop), min(int(ranged[2]) + 1, stop)
        elif ranged := re.fullmatch(r"bytes=-(\d+)", self.headers.get("Range", "")):
            start = max(stop - int(ranged[1]), 0)
        n_bytes = stop - start if self.command == "GET" else 0
        with counters.requests.get_lock():
            counters.requests.value += 1
            counters.bytes.value += n_bytes
        self.send_response((206 if ranged else 200) if found else 404)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns if found else 0}"')
        self.end_headers()
        if n_bytes:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, n_bytes)

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may hang up.
            super().handle()

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, counters: Counters, handler: Any = Handler) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.counters = folder, counters
        self.url = f"http://127.0.0.1:{self.server_port}"


def _serve(folder: Path, counters: Counters, urls: Any) -> None:
    with Server(folder, counters) as server:
        urls.put(server.url)
        server.serve_forever()


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, Counters]]:
    spawn, counters = multiprocessing.get_context("spawn"), Counters()
    urls = spawn.Queue()
    process = spawn.Process(target=_serve, args=(folder, counters, urls), daemon=True)
    process.start()
    try:
        yield urls.get(timeout=60), counters
    finally:
        process.terminate()
        process.join()


def write_dense(path: Path, X: Any, rows: int, shard: int | None = None) -> None:
    shards = None if shard is None else (shard, X.shape[1])
    zarr.create_array(path, data=X, chunks=(rows, X.shape[1]), shards=shards)


def write_csr(path: Path, X: Any) -> None:
    rows = sp.csr_array(np.where(X > 0.5, X, 0))
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": X.shape}
    group = zarr.create_group(path).create_group("X", attributes=attributes)
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=getattr(rows, name), chunks=(2**17,))
    # Over HTTP this is the only list of a group's members.
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


def write_columns(path: Path, X: Any, rows: int = 16_384) -> None:
    table = pa.table({f"c{i}": column for i, column in enumerate(X.T)})
    pq.write_table(table, path, row_group_size=rows, use_dictionary=False)


def write_lists(path: Path, X: Any) -> None:
    offsets = np.arange(0, X.size + 1, X.shape[1], dtype=np.int32)
    pq.write_table(pa.table({"embedding": pa.ListArray.from_arrays(offsets, X.ravel())}), path)


LAYOUTS = {
    "zarr, chunks of 8 MB": ("large.zarr", partial(write_dense, rows=16_384)),
    "zarr, chunks of 128 kB": ("small.zarr", partial(write_dense, rows=256)),
    "zarr, shards of those": ("shards.zarr", partial(write_dense, rows=256, shard=65_536)),
    "zarr, CSR": ("csr.zarr", write_csr),
    ".npy": ("x.npy", np.save),
    "Parquet, 128 columns": ("x.parquet", write_columns),
}


def measure(url: str, counters: Counters, n_bytes: int, centres: Any) -> list[object]:
    """Time one pass of k-means, and count the bytes of five, in less memory than the matrix."""
    matrix, seconds = md.open_matrix(url), []
    fitted = md.KMeans(len(centres), init=centres, max_iter=1).fit(centres)
    for delay in (0.0, 0.0, DELAY):  # The first warms the kernels and the connections.
        counters.reset(delay)
        start = time.perf_counter()
        fitted.score(matrix)
        seconds.append(time.perf_counter() - start)
    requests = counters.requests.value
    counters.reset()
    md.KMeans(8, init=centres[:8], max_iter=5, tol=0).fit(matrix)
    _, near, far = seconds
    figures = (near, far, far / near, counters.bytes.value / n_bytes)
    *times, fetched = (f"{figure:.2f}" for figure in figures)
    return [*times, requests, fetched]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the folder for the table")
    parser.add_argument("--rows", type=int, default=2**20)
    parser.add_argument("--shards", type=int, default=1000)
    options = parser.parse_args(arguments)
    X = np.random.default_rng(0).standard_normal((options.rows, N_COLUMNS), np.float32)
    rows, settings = [], {"mvca.progress": False, "mvca.memory": "256MB"}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as (url, counters),
        dask.config.set(settings),
    ):
        for layout, (name, write) in LAYOUTS.items():
            write(path := Path(folder, name), X)
            n_bytes = sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file())
            rows.append([layout, *measure(f"{url}/{name}", counters, n_bytes, X[:1024])])
        write_lists(first := Path(folder, "0.parquet"), X[:4096])
        for number in range(1, options.shards):
            Path(folder, f"{number}.parquet").hardlink_to(first)
        counters.reset(DELAY)
        start = time.perf_counter()
        md.open_matrix([f"{url}/{number}.parquet" for number in range(options.shards)])
        seconds = time.perf_counter() - start
        share = counters.bytes.value / (options.shards * first.stat().st_size)
    text = (
        f"Simulated: {options.rows:,} rows of {N_COLUMNS} float32 values, with mvca.memory at "
        f"256 MB. A pass assigns the rows to 1,024 centres.\n\n{tables.markdown(HEADER, rows)}\n"
        f"Opening {options.shards:,} Parquet shards at 40 ms takes {seconds:.1f} s and "
        f"{counters.requests.value:,} requests, and fetches {share:.1%} of their bytes.\n\n"
        f"{tables.machine()}\n"
    )
    tables.publish(text, options.output, "distance.md")


if __name__ == "__main__":
    main()

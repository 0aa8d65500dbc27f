"""What a cluster costs: default fits of real stores on worker processes, and a pass's traffic.

    python -m benchmarks.cluster -o docs/benchmarks [--only PATTERN] [--list]

Every worker has one thread, and so has the driver, whose CPU time includes the scheduler's.
Traffic is of simulated rows, on workers in this process that talk over TCP. It omits heartbeats.
"""

import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import numpy as np
from distributed import Client, LocalCluster
from distributed.comm.tcp import TCP
from threadpoolctl import threadpool_limits

import mvca_dask as md
from benchmarks import blas, racing, simulated, stores, tables
from benchmarks.data import Data, parser_for
from mvca_dask._engine.session import Session

SPEEDS = ("Work", "1 worker, s", "2 workers, s", "2 workers ÷ 1", "Driver's share of CPU on 2")
TRAFFIC = ("Cluster", "Model, MB", "Through the scheduler, MB", "Between workers, MB", "Tasks")
N_ROWS, N_COLUMNS = 4096, 4096
# Dozens of workers in one process would spend most of its time in watching themselves.
UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def workers(count: int, *, processes: bool) -> Iterator[Client]:
    loopback = "127.0.0.1:0"
    with (
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            processes=processes,
            memory_limit=0,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=loopback,
            worker_dashboard_address=loopback,
        ) as cluster,
        Client(cluster) as client,
        dask.config.set(num_workers=1),
        threadpool_limits(1),
    ):
        yield client


def speed(data: Data, job: stores.Job) -> list[str]:
    store, seconds = data.store(job.store), []
    for count in (1, 2):
        with workers(count, processes=True) as client:
            fit = stores.prepared(job.model, store, data.first_rows(store), job.budget)
            before = [time.process_time(), *client.run(time.process_time).values()]
            seconds.append(racing.timed(fit, 0).seconds)
            after = [time.process_time(), *client.run(time.process_time).values()]
    (one, two), cpu = seconds, np.subtract(after, before)
    return [f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}", f"{cpu[0] / cpu.sum():.0%}"]


def traffic(count: int) -> list[str]:
    """Count the median pass of fuzzy c-means, whose summary is as large as its model."""
    written, passes, start = [], [], simulated.mixtures(simulated.K, N_COLUMNS).astype(float)

    async def write(
        comm: TCP, message: Any, *more: Any, real: Any = TCP.write, **named: Any
    ) -> Any:
        nbytes = await real(comm, message, *more, **named)
        if not (isinstance(message, dict) and message.get("op") == "heartbeat_worker"):
            written.append(nbytes)
        return nbytes

    def totals() -> list[int]:
        logs = [worker.transfer_outgoing_log for worker in client.cluster.workers.values()]
        between = sum(sent["compressed"] for log in logs for sent in log if sent["who"])
        return [sum(written) - between, between, client.cluster.scheduler.n_tasks]

    def run(session: Session, reduction: Any, real: Any = Session.run) -> Any:
        before, summary = totals(), real(session, reduction)
        passes.append(np.subtract(totals(), before))
        return summary

    with (
        tempfile.TemporaryDirectory() as folder,
        dask.config.set(UNWATCHED),
        workers(count, processes=False) as client,
        mock.patch.object(TCP, "write", write),
        mock.patch.object(Session, "run", run),
    ):
        store = simulated.mixture_store(Path(folder, "x.zarr"), N_ROWS, N_COLUMNS, chunk_rows=32)
        model = md.FuzzyCMeans(len(start), m=1.3, init=start, tol=0, max_iter=3)
        racing.timed(lambda _: model.fit(store), 0)
    scheduler, between, tasks = np.median(passes[-3:], axis=0)
    return [*(f"{size / 1e6:.2f}" for size in (start.nbytes, scheduler, between)), f"{tasks:.0f}"]


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    data = Data(options.matrices, options.scale)
    jobs = [job for job in stores.jobs(data) if job.budget == stores.BUDGETS[job.store]]
    consensus = md.ConsensusNMF(10)
    jobs.append(stores.Job("ConsensusNMF(10)", consensus, "patches", stores.BUDGETS["patches"]))
    parts = [
        ({job.name: partial(speed, data, job) for job in jobs}, SPEEDS, "speeds"),
        ({f"{n} workers": partial(traffic, n) for n in (4, 16, 32)}, TRAFFIC, "traffic"),
    ]
    chosen = [part for part in parts if any(re.search(options.only, name) for name in part[0])]
    if not chosen:
        sys.exit(f"No row's name matches {options.only!r}.")
    for entries, header, name in chosen:
        tables.measure_rows(entries, header, options, f"cluster_{name}.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

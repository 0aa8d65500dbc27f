"""Where a graph runs: on the current client's workers, or on this process's threads."""

import ctypes
import os
import platform
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import cloudpickle
import dask
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.utils import format_time, parse_timedelta
from distributed import Client, Future, KilledWorker, Worker, worker_client
from distributed.comm.core import CommClosedError
from distributed.system import MEMORY_LIMIT

from mvca_dask._core import process
from mvca_dask._core.block import Source
from mvca_dask._core.errors import ClusterError, FitWarning
from mvca_dask._core.settings import clear_dead_scratch, current_worker, memory_budget, scratch_root
from mvca_dask._engine.cache import CacheKey, clear_abandoned, clear_cache
from mvca_dask._version import __version__

Graph = dict[Any, Any]
#: Anything larger goes straight to the workers, not through the scheduler with every task. Rows
#: are used in many passes, so their limit is lower.
LARGEST_IN_GRAPH, LARGEST_ROWS_IN_GRAPH = 2**20, 2**12
#: The setting for how long a fit waits when it has no worker at all.
WORKER_WAIT = "mvca.worker-wait"
#: How often the driver checks that a pass still has its workers.
WATCH_SECONDS = 1.0
SERIAL = ("sync", "synchronous", "single-threaded", get_sync)
# From glibc's malloc.h and mallopt(3). The largest is where its own adaptive threshold stops.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
USUAL_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD = 2**17, 2**25


class InputsLost(Exception):
    """A pass lost what it needs with its workers, and must be sent again."""


def worker_wait() -> float:
    return float(parse_timedelta(dask.config.get(WORKER_WAIT, "10 minutes")))


@dataclass(frozen=True)
class Capacity:
    """The threads that run tasks, and the memory budget of each of their processes."""

    budget: int
    threads_per_process: int
    processes: int = 1
    #: Whether the tasks share the driver's process.
    local: bool = True

    @property
    def threads(self) -> int:
        return self.threads_per_process * self.processes


class Threads:
    """Runs graphs with Dask's threaded scheduler. `Cluster` describes the methods."""

    client_id: str | None = None
    shares_process = True

    def __init__(self) -> None:
        # A fit inside a task has only the one thread that the task was given.
        serial = (
            process.tasks.inside.get()
            or current_worker() is not None
            or threading.current_thread().name.startswith(process.THREAD_NAME)
            or dask.config.get("scheduler", None) in SERIAL
        )
        self.count: int = 1 if serial else dask.config.get("num_workers", None) or CPU_COUNT
        self._pool = dask.config.get("pool", None) or process.thread_pool(self.count, os.getpid())

    def driving(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def capacity(self) -> Capacity:
        return Capacity(memory_budget(), self.count)

    def check(self, sources: Sequence[Source], scratch: str | None) -> None:
        clear_dead_scratch(scratch_root(scratch))

    def send(self, item: Any, slot: int | None = None) -> Any:
        return item

    def hold(self, graph: Graph, keys: list[Any]) -> list[Any]:
        return list(self._get(graph, keys, lambda _: None))

    def run(
        self, graph: Graph, result: Any, batches: Mapping[Any, int], advance: Callable[[int], None]
    ) -> Any:
        with process.one_blas_thread():
            return self._get(graph, result, lambda key: advance(batches.get(key, 0)))

    def get(self, graph: Graph, keys: list[Any], finished: Callable[[], None]) -> Any:
        wanted = set(keys)
        return self._get(graph, keys, lambda key: finished() if key in wanted else None)

    def clear(self, key: CacheKey) -> None:
        clear_cache(key)

    def _get(self, graph: Graph, keys: Any, done: Callable[[Any], None]) -> Any:
        # Dask's callbacks are (start, start_state, pretask, posttask, finish).
        callbacks = [(None, None, None, lambda key, *_: done(key), None)]
        if self.count == 1:
            return get_sync(graph, keys, callbacks=callbacks)
        return dask.threaded.get(graph, keys, pool=self._pool, callbacks=callbacks)


class Cluster:
    """Runs graphs on a client's workers.

    Each batch has a *home*: the worker that ran it last, and so has its blocks in its cache.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.client_id: str | None = client.id
        #: Whether the driver is itself a task on one of the workers.
        self.shares_process = current_worker() is not None
        self._homes: dict[int, str] = {}
        self._held: list[Future[Any]] = []
        # A traceback keeps the futures of a failed pass alive, and so their data.
        self._sent: WeakSet[Future[Any]] = WeakSet()

    def driving(self) -> AbstractContextManager[Any]:
        """Return the context of a fit. A driver that is a task gives up its thread in it."""
        return worker_client() if self.shares_process else nullcontext()

    def capacity(self) -> Capacity:
        self._workers()
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        limit = min((worker["memory_limit"] or MEMORY_LIMIT for worker in workers), default=None)
        threads = max((worker["nthreads"] for worker in workers), default=1)
        budget = memory_budget(limit or MEMORY_LIMIT)
        return Capacity(budget, threads, max(len(workers), 1), local=False)

    def check(self, sources: Sequence[Source], scratch: str | None) -> None:
        """Raise if a worker lacks this version of the package, or cannot open the input."""

        def version() -> str | None:
            # A nested function is pickled by value, so it runs even without the package.
            with suppress(ImportError):
                from mvca_dask._version import __version__ as found

                return found
            return None

        for address, found in self._run(version).items():
            if found != __version__:
                has = "does not have mvca-dask" if found is None else f"has mvca-dask {found}"
                raise ClusterError(
                    f"The worker at {address} {has}. Install version {__version__} on every worker."
                )
        clients = self._client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients))
        problems = self._run(_prepare_worker, cloudpickle.dumps(sources), clients, scratch)
        for address, problem in problems.items():
            if problem is not None:
                raise ClusterError(
                    f"The worker at {address} cannot read the input: {problem} Put the input "
                    "where every worker sees it, such as a shared file system or an object store."
                )

    def send(self, item: Any, slot: int | None = None) -> Any:
        """Return the item, or a future if it is large. Rows go to the home of batch `slot`."""
        buffers: list[Any] = []
        size = len(cloudpickle.dumps(item, protocol=5, buffer_callback=buffers.append))
        size += sum(buffer.raw().nbytes for buffer in buffers)
        if size <= (LARGEST_IN_GRAPH if slot is None else LARGEST_ROWS_IN_GRAPH):
            return item
        workers = list(self._workers())
        home = None if slot is None else self._homes.setdefault(slot, workers[slot % len(workers)])
        try:
            (future,) = self._client.scatter(
                [item], workers=[home] if home in workers else None, hash=False
            )
        except OSError as error:
            raise InputsLost from error
        self._sent.add(future)
        return future

    def hold(self, graph: Graph, keys: list[Any]) -> list[Any]:
        """Compute the keys, keep them until `clear`, and return their futures."""
        futures: list[Future[Any]] = self._client.get(graph, keys, sync=False)
        self._held += futures
        return futures

    def run(
        self, graph: Graph, result: Any, batches: Mapping[Any, int], advance: Callable[[int], None]
    ) -> Any:
        """Compute a pass's result. `batches` gives each batch's key and its number of rows."""
        homes = dict(zip(batches, self._place(len(batches)), strict=True))
        placed = {key: graph[key] for key in batches}
        others = {key: task for key, task in graph.items() if key not in batches}
        # Only a preference, so that another worker can take over from one that is dead or slow.
        annotations = {"workers": lambda key: [homes[key]], "allow_other_workers": True}
        layers = {
            "others": MaterializedLayer(others),
            "batches": MaterializedLayer(placed, annotations),
        }
        layered = HighLevelGraph(layers, {"others": set(), "batches": set()})
        futures: list[Future[Any]] = []
        try:
            futures += self._client.get(layered, [result, *batches], sync=False)
            for future in futures[1:]:
                future.add_done_callback(lambda done: advance(batches[done.key]))
            self._wait(futures[0], homes)
            return futures[0].result()
        except BaseException as error:
            if self._client.status == "running":
                with suppress(OSError):  # The client has yet to notice that its scheduler is gone.
                    self._client.cancel(futures)
            if isinstance(error, KilledWorker):
                raise ClusterError(
                    "The same task killed several workers, most likely by running out of memory. "
                    "Lower mvca.memory, or give the workers more."
                ) from error
            if isinstance(error, CancelledError | CommClosedError):
                raise InputsLost from error
            raise
        finally:
            for future in futures:
                future.release()

    def get(self, graph: Graph, keys: list[Any], finished: Callable[[], None]) -> Any:
        """Compute the keys, and call `finished` as each is done."""
        futures = self._client.get(graph, keys, sync=False)
        try:
            for future in futures:
                future.add_done_callback(lambda _: finished())
            with self.driving():
                return self._client.gather(futures)
        finally:
            for future in futures:
                future.release()

    def clear(self, key: CacheKey) -> None:
        for future in [*self._held, *self._sent]:
            future.release()
        if self._client.status == "running":
            with suppress(OSError):  # The scheduler has gone, and its workers go with it.
                self._client.run(clear_cache, key, on_error="ignore")
        clear_cache(key)

    def _wait(self, result: Future[Any], homes: Mapping[Any, str]) -> None:
        """Wait for a pass, or raise `InputsLost` if it can never end.

        If a task has ever found no worker at all, Dask holds it for its preferred worker, even
        when that one is dead and others have arrived.
        """
        while not result.done():
            with suppress(TimeoutError):
                # `distributed.wait` would look for a default client, which this need not be.
                result.exception(timeout=WATCH_SECONDS)
                return
            workers = self._workers()
            orphans = [key for key, home in homes.items() if home not in workers]
            if orphans and self._client.run_on_scheduler(_any_unplaced, orphans):
                raise InputsLost

    def _run(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Call a function on every worker that is still there to answer."""
        answers = self._client.run(function, *arguments, on_error="return")
        return {at: answer for at, answer in answers.items() if not isinstance(answer, OSError)}

    def _workers(self) -> dict[str, int]:
        """Return each worker's number of threads, waiting until there is at least one worker."""
        while self._client.status == "running":
            try:
                workers = self._client.nthreads()
            except OSError:
                break
            if workers:
                return dict(sorted(workers.items()))
            # An adaptive cluster starts workers only for the tasks that it knows of.
            demand = self._client.submit(int, key=f"mvca-waiting-{uuid.uuid4().hex}")
            try:
                self._client.wait_for_workers(1, timeout=worker_wait())
            except TimeoutError:
                raise ClusterError(
                    f"The cluster has had no worker for {format_time(worker_wait())}. "
                    f"To wait longer, set {WORKER_WAIT}."
                ) from None
            finally:
                demand.release()
        raise ClusterError("The connection to the scheduler was lost, or the client was closed.")

    def _place(self, n_batches: int) -> list[str]:
        """Return each batch's home, so that the load is even and as few as possible move."""
        threads = self._workers()
        total = sum(threads.values())
        load: Counter[str] = Counter()
        homeless = []
        for slot in range(n_batches):
            home = self._homes.get(slot, "")
            if load[home] < n_batches * threads.get(home, 0) / total:
                load[home] += 1
            else:
                homeless.append(slot)
        for slot in homeless:
            self._homes[slot] = home = min(threads, key=lambda at: (load[at] + 1) / threads[at])
            load[home] += 1
        return [self._homes[slot] for slot in range(n_batches)]


def _any_unplaced(keys: list[Any], dask_scheduler: Any) -> bool:
    tasks = dask_scheduler.tasks
    return any(tasks[key].state == "no-worker" for key in keys if key in tasks)


def _prepare_worker(
    pickled_sources: bytes, clients: list[str], scratch: str | None, dask_worker: Worker
) -> str | None:
    """Clear what dead drivers left, and return why a source cannot be read, if one cannot."""
    clear_dead_scratch(scratch_root(scratch, dask_worker))
    clear_abandoned(clients)
    try:
        for source in cloudpickle.loads(pickled_sources):
            source.read(slice(0, 0))
    except (OSError, ValueError, ImportError) as error:
        return str(error)
    return None


Executor = Threads | Cluster


def current_executor(in_memory: bool = False) -> Executor:
    """Return where to work. A task keeps to its own thread for rows that it already holds."""
    scheduler = get_scheduler()
    if isinstance(client := getattr(scheduler, "__self__", None), Client):
        return Threads() if in_memory and current_worker() is not None else Cluster(client)
    if scheduler not in (None, get_sync, dask.threaded.get):
        setting = dask.config.get("scheduler", None)
        warnings.warn(
            f"Dask's setting scheduler={setting!r} is not honoured: passes run on this "
            "process's threads, which share a cache. For processes, start a distributed Client.",
            FitWarning,
            stacklevel=2,
        )
    return Threads()


@process.SharedSetting
@contextmanager
def reusing_memory() -> Iterator[None]:
    """Let a worker reuse the memory of one block for the next, and restore its settings after.

    Dask starts its workers with glibc set to return freed memory at once. Every block and every
    temporary array then causes new page faults, which makes a pass take about half as long again.
    """
    worker, trim = current_worker(), os.environ.get("MALLOC_TRIM_THRESHOLD_")
    if not (worker and worker.nanny and trim and platform.libc_ver()[0] == "glibc"):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)
    try:
        yield
    finally:
        mapped = os.environ.get("MALLOC_MMAP_THRESHOLD_", USUAL_MMAP_THRESHOLD)
        libc.mallopt(M_MMAP_THRESHOLD, int(mapped))
        libc.mallopt(M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)

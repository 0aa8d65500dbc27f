"""Where a graph runs: on the current client's workers, or on this process's threads."""

import asyncio
import os
import sys
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import Any
from weakref import WeakSet

import cloudpickle
import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import DataNode
from dask.utils import format_bytes, format_time, parse_timedelta
from distributed import Client, Future, KilledWorker, Reschedule, Worker, worker_client
from distributed.comm.core import CommClosedError
from distributed.system import MEMORY_LIMIT

from mvca_dask._core import process, settings
from mvca_dask._core.block import Source
from mvca_dask._core.errors import BudgetError, ClusterError, FitWarning
from mvca_dask._core.settings import clear_dead_scratch, current_worker, memory_budget, scratch_root
from mvca_dask._engine.cache import CacheKey, clear_abandoned, clear_cache
from mvca_dask._version import __version__

Graph = dict[Any, Any]
#: A task's worker, the seconds that it took, and the bytes of its blocks.
Timing = tuple[str, float, int]
#: The scheduler keeps a smaller model, and can send it again. Smaller rows go with every task.
LARGEST_IN_GRAPH, LARGEST_ROWS_IN_GRAPH = 2**20, 2**12
#: Dask pauses a worker at this share of its limit, and the libraries take this much of it.
PAUSE_SHARE, LIBRARY_BYTES = 0.8, 250 * 10**6
#: A worker is slow if it takes so many times the median for each byte, and so many seconds more.
SLOW_FACTOR, SLOW_SECONDS = 4, 0.1
#: The setting for how long a fit waits when it has no worker at all.
WORKER_WAIT = "mvca.worker-wait"
#: How often the driver checks that a pass still has its workers, and waits if all are paused.
WATCH_SECONDS, PAUSED_SECONDS = 1.0, 30.0
SERIAL = ("sync", "synchronous", "single-threaded", get_sync)
# From glibc's malloc.h and mallopt(3). The largest is where its own adaptive threshold stops.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
USUAL_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD = 2**17, 2**25


class InputsLost(ClusterError):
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

    def place(self, n_batches: int) -> list[str]:
        return n_batches * [""]

    def send(self, item: Any, home: str | None = None) -> Any:
        return item

    def hold(self, graph: Graph, keys: list[Any]) -> list[Any]:
        return list(self._get(graph, keys, lambda _: None))

    def gather(self, held: list[Any]) -> list[Any]:
        return held

    def run(
        self,
        graph: Graph,
        keys: list[Any],
        n_rows: Mapping[Any, int],
        advance: Callable[[int], None],
        homes: Mapping[Any, str],
        *,
        pinned: bool = False,
    ) -> list[Any]:
        def done(key: Any) -> None:
            if key in n_rows:
                advance(n_rows[key])

        with process.one_blas_thread():
            return list(self._get(graph, keys, done))

    def clear(self, key: CacheKey) -> None:
        clear_cache(key)

    def _get(self, graph: Graph, keys: Any, done: Callable[[Any], None]) -> Any:
        # Dask's callbacks are (start, start_state, pretask, posttask, finish).
        callbacks = [(None, None, None, lambda key, *_: done(key), None)]
        if self.count == 1:
            return get_sync(graph, keys, callbacks=callbacks)
        return dask.threaded.get(graph, keys, pool=self._pool, callbacks=callbacks)


class Parcel:
    """An object that travels as bytes, and is unpickled by the first task that needs it.

    A fault in unpickling is then that task's error. If Dask met it while moving the object between
    workers, the task would wait for ever.
    """

    def __init__(self, item: Any) -> None:
        buffers: list[Any] = []
        self._pickle = cloudpickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        self._buffers = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickle": self._pickle, "_buffers": self._buffers}

    def __sizeof__(self) -> int:
        return len(self._pickle) + sum(map(len, self._buffers))

    @cached_property
    def item(self) -> Any:
        return cloudpickle.loads(self._pickle, buffers=self._buffers)


def opened(sent: Any) -> Any:
    """Return what a task was given through `send`."""
    return sent.item if isinstance(sent, Parcel) else sent


class Cluster:
    """Runs graphs on a client's workers.

    Each batch has a *home*: the worker that it is sent to, and so has its blocks in its cache.
    The smallest worker at the start sets the budget. Workers that cannot hold that are not used,
    nor are those that are paused or slow.
    """

    def __init__(self, client: Client) -> None:
        self._client: Any = client
        self.client_id: str | None = client.id
        #: Whether the driver is itself a task on one of the workers.
        self.shares_process = current_worker() is not None
        self._budget = 0
        #: The homes of the batches, for each number of batches that a pass has had.
        self._homes: dict[int, list[str]] = {}
        #: The workers ever listed, those that lagged in the last pass, and those that did so twice.
        self._seen: set[str] = set()
        self._lagging: set[str] = set()
        self._slow: set[str] = set()
        # A traceback keeps the futures of a failed pass alive, and so their data.
        self._sent: WeakSet[Future[Any]] = WeakSet()

    def driving(self) -> AbstractContextManager[Any]:
        """Return the context of a fit. A driver that is a task gives up its thread in it."""
        return worker_client() if self.shares_process else nullcontext()

    def capacity(self) -> Capacity:
        threads = self._workers()
        return Capacity(self._budget, max(threads.values()), len(threads), local=False)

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

    def place(self, n_batches: int) -> list[str]:
        """Return each batch's home, so that the load is even and as few as possible move."""
        threads = self._workers()
        homes = self._homes.setdefault(n_batches, n_batches * [""])
        total = sum(threads.values())
        load: Counter[str] = Counter()
        homeless, takers = [], []
        for slot, home in enumerate(homes):
            if load[home] < n_batches * threads.get(home, 0) / total:
                load[home] += 1
            else:
                homeless.append(slot)
        for _ in homeless:
            takers.append(min(threads, key=lambda at: (load[at] + 1) / threads[at]))
            load[takers[-1]] += 1
        # Neighbours share a home, where their summaries can be merged before they travel.
        for slot, home in zip(homeless, sorted(takers), strict=True):
            homes[slot] = home
        return list(homes)

    def note_speeds(self, timings: Sequence[Timing]) -> None:
        """Stop using workers that lag in two passes running. One may be spent compiling kernels."""
        totals: dict[str, tuple[float, int]] = {}
        for at, seconds, nbytes in timings:
            before = totals.get(at, (0.0, 1))
            totals[at] = before[0] + seconds, before[1] + nbytes
        most = SLOW_FACTOR * median_low(seconds / nbytes for seconds, nbytes in totals.values())
        lagging = {at for at, (spent, size) in totals.items() if spent > most * size + SLOW_SECONDS}
        # If the cause is in the rows, it moves with them. So about half of the workers always stay.
        if len(self._slow) < len(totals) - 1:
            self._slow |= lagging & self._lagging
        self._lagging = lagging

    def send(self, item: Any, home: str | None = None) -> Any:
        """Return a future of what all tasks share, or of rows for the tasks at one `home`."""
        parcel = Parcel(item)
        if home and sys.getsizeof(parcel) <= LARGEST_ROWS_IN_GRAPH:
            return item
        item = item if home else parcel
        if not home and sys.getsizeof(parcel) <= LARGEST_IN_GRAPH:
            key = f"mvca-shared-{uuid.uuid4().hex}"
            return self.hold({key: DataNode(key, item)}, [key])[0]
        try:
            workers = [home] if home else list(self._workers())
            (future,) = self._client.scatter([item], workers=workers, hash=False)
        except (OSError, KeyError) as error:  # The scheduler's KeyError is for a worker that left.
            raise InputsLost(f"A worker was lost while it was sent data: {error}") from error
        self._sent.add(future)
        return future

    def hold(self, graph: Graph, keys: list[Any]) -> list[Any]:
        """Start computing the keys, and return their futures, which last until `clear` at most."""
        try:
            futures: list[Future[Any]] = self._client.get(graph, keys, sync=False)
        except CancelledError as error:
            raise InputsLost("Data was lost with its worker.") from error
        self._sent.update(futures)
        return futures

    def gather(self, futures: list[Any]) -> list[Any]:
        """Return the futures' values. Meanwhile, move their tasks off workers that are not used."""
        # It ends when the futures are released. If cancelled, it would log an error of its own.
        fetching = self._client.gather(futures, asynchronous=True)
        values = asyncio.run_coroutine_threadsafe(fetching, self._client.loop.asyncio_loop)
        try:
            while not (wait([values], WATCH_SECONDS).done or values.cancelled()):
                if (usable := set(self._workers())) != self._seen:
                    keys = [future.key for future in futures]
                    self._client.run_on_scheduler(_move_stranded, keys, usable)
            return list(values.result())
        except KilledWorker as error:
            raise ClusterError(
                "The same task killed several workers, most likely by running out of memory. "
                "Lower mvca.memory, or give the workers more."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise InputsLost("Data was lost with its worker, or with the scheduler.") from error

    def run(
        self,
        graph: Graph,
        keys: list[Any],
        n_rows: Mapping[Any, int],
        advance: Callable[[int], None],
        homes: Mapping[Any, str],
        *,
        pinned: bool = False,
    ) -> list[Any]:
        """Return the keys' values. As each task in `n_rows` ends, `advance` is told of its rows.

        An idle worker may take over a task from its home, unless `pinned` or some worker is slow.
        """
        may_move = not (pinned or self._slow)
        annotations = {"workers": lambda key: [homes[key]], "allow_other_workers": may_move}
        layers = {
            "others": MaterializedLayer({key: graph[key] for key in graph if key not in homes}),
            "placed": MaterializedLayer({key: graph[key] for key in homes}, annotations),
        }
        layered: Any = HighLevelGraph(layers, {"others": set(), "placed": set()})
        futures = self.hold(layered, [*keys, *n_rows])
        try:
            for future in futures[len(keys) :]:
                future.add_done_callback(lambda done: advance(n_rows[done.key]))
            return self.gather(futures[: len(keys)])
        finally:
            # This also stops what is unfinished. `Client.cancel` can fail on a tree of merges.
            for future in futures:
                future.release()

    def clear(self, key: CacheKey) -> None:
        for future in list(self._sent):
            future.release()
        if self._client.status == "running":
            with suppress(OSError):  # The scheduler has gone, and its workers go with it.
                self._client.run(clear_cache, key, on_error="ignore")
        clear_cache(key)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Call a function on every worker that is still there to answer."""
        answers = self._client.run(function, *arguments, on_error="return")
        return {at: answer for at, answer in answers.items() if not isinstance(answer, OSError)}

    def _workers(self) -> dict[str, int]:
        """Return the threads of each worker that can be used, waiting until there is one."""
        started, demand = time.monotonic(), None
        try:
            while self._client.status == "running":
                listed = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
                self._seen.update(listed)
                if listed and not self._budget:
                    self._budget = _budget_for([one["memory_limit"] for one in listed.values()])
                fit = {a: w for a, w in listed.items() if _room(w["memory_limit"]) >= self._budget}
                running = {a: w["nthreads"] for a, w in fit.items() if w["status"] == "running"}
                if running:
                    return {a: n for a, n in running.items() if a not in self._slow} or running
                waited, states = time.monotonic() - started, [w["status"] for w in fit.values()]
                if "paused" in states and waited > min(worker_wait(), PAUSED_SECONDS):
                    raise ClusterError(
                        "Dask has paused every worker for lack of memory. Lower mvca.memory, give "
                        "the workers more, or free what else they hold."
                    )
                if waited > worker_wait():
                    raise ClusterError(
                        f"The cluster has had no worker for {format_time(worker_wait())}"
                        f"{', or none with enough memory' if listed else ''}. "
                        f"To wait longer, set {WORKER_WAIT}."
                    )
                # An adaptive cluster starts workers only for the tasks that it knows of.
                demand = demand or self._client.submit(int, key=f"mvca-waiting-{uuid.uuid4().hex}")
                time.sleep(WATCH_SECONDS / 10)
        except OSError:
            pass
        finally:
            if demand is not None:
                demand.release()
        raise ClusterError("The connection to the scheduler was lost, or the client was closed.")


def _room(limit: int | None) -> float:
    """Return the largest budget with which a worker of this memory limit is not paused."""
    return int(PAUSE_SHARE * limit) - LIBRARY_BYTES if limit else float("inf")


def _budget_for(limits: Sequence[int | None]) -> int:
    """Return the smallest of the workers' budgets, among those workers that can hold theirs."""
    budgets = {
        limit: memory_budget(int(min(limit or MEMORY_LIMIT, _room(limit) / settings.DEFAULT_SHARE)))
        for limit in limits
    }
    if held := [budget for limit, budget in budgets.items() if 0 < budget <= _room(limit)]:
        return min(held)
    largest = max(filter(None, limits))
    raise BudgetError(
        f"The workers' memory limit of {format_bytes(largest)} leaves "
        f"{format_bytes(int(max(_room(largest), 0)))} for mvca.memory, and with more Dask would "
        "pause them. Give the workers more, or lower mvca.memory (--memory on the command line)."
    )


def decline_without_room(budget: int) -> str:
    """Return this task's worker's address, or hand the task back if that worker is too small."""
    worker = current_worker()
    assert worker is not None
    if _room(worker.memory_manager.memory_limit) < budget:
        raise Reschedule
    return str(worker.address)


def _move_stranded(keys: list[Any], usable: set[str], dask_scheduler: Any) -> None:
    """Have the scheduler place anew the tasks that these keys await, if they could wait for ever.

    Dask leaves a task with a paused worker, and may hold one for a preferred worker that is dead.
    """
    tasks = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
    seen, stranded = set(tasks), {}
    for task in tasks:
        tasks += (awaited := set(task.waiting_on or ()) - seen)
        seen |= awaited
        worker = task.processing_on
        stuck = worker and worker.address not in usable and task not in worker.executing
        if stuck or task.state == "no-worker":
            stranded[task.key] = "released"
        if task.key in stranded or usable.isdisjoint(task.worker_restrictions or usable):
            dask_scheduler.set_restrictions({task.key: usable})
    dask_scheduler.transitions(stranded, stimulus_id=f"mvca-move-{uuid.uuid4().hex}")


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
    """Have glibc keep the memory of one block for the next.

    Otherwise every block and every temporary array causes new page faults, which makes a pass take
    about half as long again.
    """
    libc, worker = process.glibc(), current_worker()
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_")
    if not (libc and worker and worker.nanny and trim):
        if libc:
            # Left to itself, glibc keeps up to twice the largest allocation under 32 MiB that was
            # ever freed. In a new process that is less than a block's arrays, so free a larger one.
            libc.free(libc.malloc(min(memory_budget() // 16, 31 * 2**20)))
        yield
        return
    # Dask starts its workers with glibc set to return freed memory at once. Lift that for a while.
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)
    try:
        yield
    finally:
        mapped = os.environ.get("MALLOC_MMAP_THRESHOLD_", USUAL_MMAP_THRESHOLD)
        libc.mallopt(M_MMAP_THRESHOLD, int(mapped))
        libc.mallopt(M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)

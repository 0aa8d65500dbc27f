"""A fit in a fresh process: its time and the memory that it adds, within a time limit.

It needs Linux with glibc.
"""

import ctypes
import gc
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numba.core import event

from benchmarks import racing
from benchmarks.racing import Fit
from benchmarks.resident import peak_in


@dataclass(frozen=True)
class Measured:
    seconds: float
    #: The peak of resident memory, in bytes, over that just before the fit.
    peak: int
    #: Whether numba compiled a kernel while the clock ran.
    compiled: bool
    result: Any = None

    def time(self) -> str:
        return f"{self.seconds:.1f}" + (", with compiling" if self.compiled else "")


def measure(prepare: Callable[[], Fit], limit: float | None) -> Measured | None:
    """Measure a fit, or stop it and return None if it is still running after `limit` seconds.

    The new process calls `prepare`, which must pickle, before the clock starts.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sklearn.base", "dask.array", "numba", "xarray"])
    receiver, sender = context.Pipe(duplex=False)

    def receive() -> Any:
        message = receiver.recv()
        if isinstance(message, Exception):
            raise message
        return message

    child = context.Process(target=_prepare_and_measure, args=(prepare, sender))
    with receiver:
        with sender:
            child.start()
        try:
            receive()  # The fit is starting.
            if not receiver.poll(limit):
                return None
            measured = receive()
            return replace(measured, result=receive())
        finally:
            child.kill()
            child.join()


def _prepare_and_measure(prepare: Callable[[], Fit], sender: Connection) -> None:
    status = Path("/proc/self/status")
    try:
        fit = prepare()
        # Memory that the preparation freed would otherwise serve the fit, and go uncounted.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to what is resident.
        before = peak_in(status.read_text())
        sender.send(None)
        with event.install_recorder("numba:compile") as compilations:
            done = racing.timed(fit, 0)
        peak = peak_in(status.read_text()) - before
        sender.send(Measured(done.seconds, peak, bool(compilations.buffer)))
        # A large result follows the figures, so that sending it does not count against the limit.
        sender.send(done.result)
    except Exception as error:  # noqa: BLE001 - the parent raises it.
        sender.send(error)

"""Starting the Dask cluster that a YAML file describes, and checking that it can do the work."""

import asyncio
import glob
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any
from uuid import uuid4

import dask
from dask.utils import format_time
from distributed import Client, Security
from distributed.comm.core import connect

from mvca_dask._cluster.launchers import LAUNCHERS, security_from
from mvca_dask._cluster.settings import Settings, read_settings
from mvca_dask._core.errors import ClusterError
from mvca_dask._core.settings import progress_wanted
from mvca_dask._engine.executors import WORKER_WAIT, worker_wait
from mvca_dask._sources.location import Location

_logger = logging.getLogger(__name__)
# A scheduler's HTTP port asks for no key, so it serves only these pages, which change nothing.
# Dask's configuration may add others, such as `scheduler.api`, with which anyone retires workers.
_READ_ONLY = ("scheduler.prometheus", "scheduler.info", "scheduler.json", "health", "statics")


def start_cluster(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, **overrides: Any
) -> Client:
    """Start the cluster that a YAML file describes, and wait for its workers.

    A wrong key or value raises `InputError`, and a cluster that is not up in time `ClusterError`.

    Parameters
    ----------
    config : path or mapping, optional
        A file like those in ``cluster_configs/``, or its keys and values. The default is a
        cluster on this machine, which listens on loopback and admits only the client returned.
    **overrides
        Keys that replace the file's.

    Returns
    -------
    distributed.Client
        The current client, which fits then use. Closing it, or leaving its ``with`` block,
        shuts down whatever was started. A scheduler that was already running is left running.

    Examples
    --------
    >>> with start_cluster("slurm.yaml", workers=20):  # doctest: +SKIP
    ...     model = MVCA(n_components=3).fit("counts.zarr")
    """
    settings = read_settings({"kind": "local"} if config is None else config, overrides)
    with ExitStack() as resources:
        try:
            client = _connect(settings, resources)
        except ImportError as error:
            extra = "ssh" if settings.kind == "ssh" else "jobqueue"
            raise ClusterError(
                f"A cluster of kind {settings.kind!r} needs mvca-dask's {extra!r} extra: {error}"
            ) from error
        except ClusterError:
            raise
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"The cluster did not start. {str(error).strip()}") from error
        resources.callback(Client.close, client)
        _wait_for_workers(client, settings)
        # If a fit loses all its workers, new batch jobs may queue as long as the first ones did.
        wait = max(worker_wait(), settings.timeout)
        resources.enter_context(dask.config.set({WORKER_WAIT: wait}))
        client.resources = resources.pop_all()
    return client


class _OwningClient(Client):
    """A client that, when closed, also shuts down the cluster that was started for it."""

    def __init__(self, target: Any, **options: Any) -> None:
        self.resources = ExitStack()
        Client.__init__(self, target, **options)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        with self.resources:
            return Client.close(self, *args, **kwargs)


def _connect(settings: Settings, resources: ExitStack) -> _OwningClient:
    if settings.kind != "scheduler":
        routes = [f"distributed.http.{name}" for name in _READ_ONLY]
        with dask.config.set({"distributed.scheduler.http.routes": routes}):
            cluster = LAUNCHERS[settings.kind](settings, resources)
        return _OwningClient(cluster)
    security = None
    if settings.tls_key:
        security = security_from(settings.tls_ca_file, settings.tls_cert, settings.tls_key)
    _announce(settings, f"the scheduler at {settings.address}")
    try:
        # On a new thread, because a notebook's own already runs an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _probe(settings, security or Security())).result()
        return _OwningClient(settings.address, security=security, timeout=settings.timeout)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ClusterError(
            f"Cannot connect to the scheduler at {settings.address}. "
            + f"{str(error).rstrip('.') or 'It did not answer'}."
            + ("" if security else " If it uses TLS, give tls_ca_file, tls_cert and tls_key.")
        ) from error


async def _probe(settings: Settings, security: Security) -> None:
    """Test the connection with a time limit. A `Client` without TLS would hang on a TLS port."""
    options = security.get_connection_args("client")
    connecting = connect(settings.address, settings.timeout, **options)
    await (await asyncio.wait_for(connecting, settings.timeout)).close()


def _wait_for_workers(client: Client, settings: Settings) -> None:
    wanted = settings.min_workers or 1
    if len(client.nthreads()) < wanted:
        _announce(settings, "1 worker" if wanted == 1 else f"{wanted} workers")
    try:
        client.wait_for_workers(wanted, timeout=settings.timeout)
    except TimeoutError:
        advice = (
            " If the jobs are still queued, raise `timeout`. If they ran, read their logs: they"
            " may need `prologue`, `python` or `interface`."
        )
        raise ClusterError(
            f"{len(client.nthreads())} of {wanted} workers arrived in "
            f"{format_time(settings.timeout)}.{advice if settings.kind in ('slurm', 'pbs') else ''}"
        ) from None


def _announce(settings: Settings, awaited: str) -> None:
    if progress_wanted():
        _logger.warning("Waiting up to %s for %s.", format_time(settings.timeout), awaited)


def check_shared_output(client: Client, output: Location) -> None:
    """Raise unless every worker can read and write a trial folder beside the output."""
    with ExitStack() as cleanup:
        with output.explaining("write"):
            files, path = output.filesystem()
            if output.local:  # The output's own folder may not exist yet.
                path = str(next(p for p in output.path.parents if p.exists()) / ".mvca-dask")
            folder = f"{path}.check-{uuid4().hex}"
            files.pipe_file(f"{folder}/driver", b"")
        cleanup.callback(files.rm, folder if output.local else glob.escape(folder), recursive=True)
        faults = client.run(_try_folder, files, folder, on_error="ignore")
    for worker, fault in faults.items():
        if fault:
            raise ClusterError(
                f"Worker {worker} cannot write the output ({fault}). Workers write their own "
                "rows: choose a shared file system or an object store that they may write to."
            )


def _try_folder(files: Any, folder: str) -> str:
    """Run on each worker. Return the name of the error, or "" if there is none."""
    try:
        files.cat_file(f"{folder}/driver")
        files.pipe_file(f"{folder}/{uuid4().hex}", b"")
    except Exception as error:  # noqa: BLE001  Each file system has errors of its own.
        return type(error).__name__
    return ""

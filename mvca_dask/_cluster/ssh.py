"""A scheduler and workers on machines that we log in to."""

import shlex
import sys
from contextlib import ExitStack
from typing import Any

import dask
from distributed import SSHCluster

from mvca_dask._cluster.security import ROLES
from mvca_dask._cluster.settings import Settings
from mvca_dask._core.errors import ClusterError


def start_over_ssh(settings: Settings, resources: ExitStack) -> Any:
    """Start one worker on each host."""
    import asyncssh

    # The remote processes take their options as JSON, which cannot carry a `Security`, but
    # they inherit Dask's configuration.
    tls = {
        "distributed.comm.require-encryption": True,
        "distributed.comm.tls.ca-file": str(settings.tls_ca_file),
        **{f"distributed.comm.tls.{role}.cert": str(settings.tls_cert) for role in ROLES},
        **{f"distributed.comm.tls.{role}.key": str(settings.tls_key) for role in ROLES},
    }
    listen = {"protocol": "tls", "dashboard_address": "127.0.0.1:0"}
    connect: dict[str, Any] = {"connect_timeout": settings.timeout}
    if settings.ssh_config:
        connect["config"] = [settings.ssh_config]
    try:
        with dask.config.set(tls):
            cluster = SSHCluster(
                [settings.scheduler_host, *settings.hosts],
                connect_options=connect,
                scheduler_options={**listen, "host": settings.scheduler_host, "port": 0},
                worker_options={
                    **listen,
                    "nthreads": settings.threads,
                    "memory_limit": settings.memory or "auto",
                    "local_directory": settings.scratch,
                    "death_timeout": 60,
                },
                remote_python=shlex.quote(settings.python or sys.executable),
            )
    except Exception as error:  # Dask raises a bare Exception when a remote process fails.
        advice = "" if isinstance(error, asyncssh.Error) else _ADVICE
        raise ClusterError(f"The SSH cluster did not start: {error}.{advice}") from error
    resources.callback(cluster.close)
    return cluster


_ADVICE = " Each host must let you log in, and have `python` and the TLS files at the paths given."

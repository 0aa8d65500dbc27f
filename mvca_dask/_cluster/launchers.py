"""Starting each kind of cluster: on this machine, as SLURM or PBS jobs, or over SSH.

A launcher returns Dask's cluster object, and adds whatever must be shut down to `resources`.
Every kind uses TLS, with one certificate for client, scheduler and workers.
"""

import logging
import shlex
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
from distributed import LocalCluster, Security, SSHCluster
from distributed.deploy.spec import ProcessInterface

from mvca_dask._cluster.settings import Settings
from mvca_dask._core.errors import ClusterError, InputError
from mvca_dask._core.private_scratch import private_scratch

ROLES = ("client", "scheduler", "worker")
# A batch job's worker retires after 85 ± 5% of the walltime, which leaves at least a tenth to start
# up and to hand its results over. The ± keeps jobs that began together from ending together.
LIFETIME, STAGGER = 0.85, 0.05
# Run by local workers, which share the user's terminal.
LOCAL_PRELOAD = """
import logging, signal

# Ctrl-C reaches the whole process group, but only the fit should stop.
signal.signal(signal.SIGINT, signal.SIG_IGN)

def dask_teardown(worker):
    # A worker that closes cuts off any heartbeat under way, which Dask would print as an error.
    logger = logging.getLogger("distributed.worker")
    logger.addFilter(lambda record: record.funcName != "heartbeat")
"""


def security_from(ca_file: Path, cert: Path, key: Path) -> Security:
    """Return TLS settings under which both ends of a connection must show a certificate."""
    return Security(
        require_encryption=True,
        tls_ca_file=str(ca_file),
        **{f"tls_{role}_cert": str(cert) for role in ROLES},
        **{f"tls_{role}_key": str(key) for role in ROLES},
    )


def temporary_security(folder: Path) -> Security:
    """Write a new self-signed certificate and its key to a private folder."""
    made = Security.temporary().get_tls_config_for_role("client")
    cert, key = folder / "cert.pem", folder / "key.pem"
    cert.write_text(made["cert"])
    key.touch(mode=0o600)
    key.write_text(made["key"])
    return security_from(cert, cert, key)


def remote_python(settings: Settings) -> str:
    """Return the command that stands for Python on another host. It chooses a private folder."""
    return shlex.join([settings.python or sys.executable, "-m", private_scratch.__module__])


def start_local(settings: Settings, resources: ExitStack) -> LocalCluster:
    # Dask gives up on a worker that is not back in 15 seconds, as on a busy machine it may not be.
    resources.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"}))
    scratch = resources.enter_context(private_scratch(settings.scratch))
    cluster = LocalCluster(
        n_workers=settings.workers,
        threads_per_worker=settings.threads,
        local_directory=scratch,
        scheduler_kwargs={"local_directory": scratch},
        host="127.0.0.1",
        # Other users of this machine can reach loopback too. The key reaches workers by a pipe.
        security=Security.temporary(),
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
        preload=[LOCAL_PRELOAD],
        **({"memory_limit": settings.memory} if settings.memory else {}),
    )
    resources.callback(cluster.close)
    return cluster


def start_jobs(settings: Settings, resources: ExitStack) -> Any:
    """Submit the jobs, and keep submitting one for each that ends."""
    cluster = empty_cluster(settings, resources)

    async def submit() -> None:
        # Unlike `scale`, this raises the queue's refusal where the caller can see it.
        cluster.worker_spec.update(cluster.new_worker_spec())
        await cluster

    cluster.sync(submit)
    cluster.adapt(minimum_jobs=settings.workers, maximum_jobs=settings.workers)
    return cluster


def empty_cluster(settings: Settings, resources: ExitStack) -> Any:
    """Start a scheduler with no jobs. It listens on the network, so it requires a new TLS key."""
    from dask_jobqueue.pbs import PBSCluster
    from dask_jobqueue.slurm import SLURMCluster

    shared = settings.shared_directory or Path.home()
    for folder in filter(None, (shared, settings.log_directory)):
        if shlex.quote(str(folder)) != str(folder):  # dask-jobqueue writes these unquoted.
            raise InputError(
                f"A job script cannot name the folder {str(folder)!r}. Choose a shared_directory "
                "and a log_directory with no spaces or special characters."
            )
    keys = resources.enter_context(TemporaryDirectory(prefix=".mvca-dask-", dir=shared))
    cluster_class: Any = SLURMCluster if settings.kind == "slurm" else PBSCluster

    class BatchJob(cluster_class.job_cls):  # type: ignore[misc]
        async def close(self) -> None:
            # dask-jobqueue never marks a job as closed, which its cluster asserts on closing.
            await super().close()
            await ProcessInterface.close(self)

    minutes, seconds = divmod(round(settings.walltime), 60)
    listen = {} if settings.interface else {"host": socket.gethostname()}
    scratch = resources.enter_context(private_scratch())
    cluster = cluster_class(
        job_cls=BatchJob,
        job_name="mvca-dask",
        cores=settings.threads,
        memory=settings.memory,
        # Dask notices that a job has ended only if the job is a single worker.
        processes=1,
        walltime=f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
        queue=settings.queue,
        account=settings.account,
        job_extra_directives=list(settings.directives),
        job_script_prologue=list(settings.prologue),
        python=remote_python(settings),
        # Double quotes, so that the node expands a variable such as $TMPDIR.
        local_directory=settings.scratch and f'"{settings.scratch}"',
        log_directory=settings.log_directory and str(settings.log_directory),
        interface=settings.interface,
        security=temporary_security(Path(keys)),
        scheduler_options={
            "dashboard_address": "127.0.0.1:0",
            "local_directory": scratch,
            **listen,
        },
        worker_extra_args=[
            f"--lifetime={LIFETIME * settings.walltime:.0f}s",
            f"--lifetime-stagger={STAGGER * settings.walltime:.0f}s",
            "--dashboard-address=127.0.0.1:0",
        ],
    )
    resources.callback(cluster.close)
    return cluster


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
    connect = {"connect_timeout": settings.timeout}
    if settings.ssh_config:
        connect["config"] = [settings.ssh_config]
    python = remote_python(settings)
    on_workers = f"{python} --local-directory={shlex.quote(settings.scratch or '')}"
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
                    "death_timeout": 60,
                },
                remote_python=[python, *len(settings.hosts) * [on_workers]],
            )
    except Exception as error:  # Dask raises a bare Exception when a remote process fails.
        message = f"The SSH cluster did not start: {error}."
        if not isinstance(error, asyncssh.Error):
            message += (
                " Each host must let you log in, and have `python` and the TLS files at the paths"
                " given. That Python needs this version of mvca-dask."
            )
        raise ClusterError(message) from error
    resources.callback(cluster.close)
    return cluster


LAUNCHERS = {"local": start_local, "slurm": start_jobs, "pbs": start_jobs, "ssh": start_over_ssh}

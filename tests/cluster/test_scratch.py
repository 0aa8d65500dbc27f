"""No process of a cluster that we start imports from the folder that Dask's users share."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest
from distributed import Client

import mvca_dask as md
from mvca_dask._cluster.launchers import empty_cluster, temporary_security
from mvca_dask._cluster.settings import read_settings
from mvca_dask._core.private_scratch import private_scratch


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine's /tmp and its /scratch, each with Dask's usual folder open to all."""
    for name in ("tmp", "my scratch"):
        (tmp_path / name / "dask-scratch-space").mkdir(parents=True)
        (tmp_path / name / "dask-scratch-space").chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path


@pytest.fixture
def shell():
    """Starts a command as a queue or an SSH server would, and ends it after the test."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def start(command, **options):
        process = subprocess.Popen(["bash", "-c", command], start_new_session=True, **options)
        processes.enter_context(process)
        processes.callback(end, process)
        return process

    with ExitStack() as processes:
        yield start


def assert_imports_are_private(client, machine, workers_folder):
    def import_path():
        return sys.path

    (worker,) = client.run(import_path).values()
    (nanny,) = client.run(import_path, nanny=True).values()
    for path in (worker, nanny, client.run_on_scheduler(import_path)):
        inside = [Path(at).relative_to(machine) for at in path if at.startswith(str(machine))]
        assert inside
        for folder in inside:
            assert machine.joinpath(*folder.parts[:2]).stat().st_mode & 0o077 == 0
    assert any(at.startswith(str(machine / workers_folder)) for at in worker)
    assert not list(machine.glob("*/dask-scratch-space/*"))


def test_a_local_cluster(machine):
    with md.start_cluster(workers=1) as client:
        assert_imports_are_private(client, machine, "tmp")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "own", "site", "folder"),
    [
        ("slurm", None, None, "tmp"),
        ("pbs", "$DISK/my scratch", None, "my scratch"),
        ("slurm", None, "$DISK/tmp", "tmp"),
    ],
)
def test_a_batch_job(kind, own, site, folder, machine, shell, monkeypatch):
    monkeypatch.setenv("DISK", str(machine))
    keys = {"kind": kind, "workers": 1, "threads": 1, "memory": "1GB", "walltime": "1 hour"}
    places = {"interface": socket.if_indextoname(1), "shared_directory": machine, "scratch": own}
    with ExitStack() as resources:
        cluster = empty_cluster(read_settings(keys, places), resources)
        with dask.config.set({f"jobqueue.{kind}.local-directory": site}):
            shell(cluster.job_script())
        with Client(cluster) as client:
            client.wait_for_workers(1, timeout=80)
            assert_imports_are_private(client, machine, folder)


@pytest.mark.slow
def test_hosts_over_ssh(machine, shell, monkeypatch):
    class Connection:
        """Stands in for SSH: it runs Dask's commands on this machine."""

        async def run(self, _):
            return SimpleNamespace(exit_status=0)

        async def create_process(self, command):
            process = shell(command, stderr=subprocess.PIPE, text=True)
            log = SimpleNamespace(readline=lambda: asyncio.to_thread(process.stderr.readline))
            return SimpleNamespace(stderr=log, kill=process.kill, close=process.kill)

        def close(self):
            pass

    async def connect(*_, **__):
        return Connection()

    monkeypatch.setattr("asyncssh.connect", connect)
    temporary_security(machine)
    cert, key = machine / "cert.pem", machine / "key.pem"
    keys = {"kind": "ssh", "scheduler_host": "127.0.0.1", "hosts": ["127.0.0.1"], "threads": 1}
    tls = {"tls_ca_file": cert, "tls_cert": cert, "tls_key": key}
    with md.start_cluster(keys, scratch=machine / "my scratch", **tls) as client:
        assert_imports_are_private(client, machine, "my scratch")


def test_a_folder_that_another_user_made_is_not_used(tmp_path, monkeypatch):
    user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: user)
    taken = tmp_path / f"dask-scratch-space-{user}"
    taken.mkdir()
    with private_scratch(str(tmp_path)) as folder:
        assert not taken.samefile(folder)
        assert os.stat(folder).st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [taken]

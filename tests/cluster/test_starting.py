import asyncio
import json
import os
import re
import socket
import ssl
import sys
import tempfile
import types
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, Security, default_client, rpc

import mvca_dask as md
from mvca_dask._cluster import check_shared_output
from mvca_dask._cluster.launchers import empty_cluster, security_from, temporary_security
from mvca_dask._cluster.settings import read_settings
from mvca_dask._engine.executors import worker_wait
from mvca_dask._sources.location import Location

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}


def listening(*pids):
    found = [socket for pid in pids for socket in psutil.Process(pid).net_connections()]
    return {socket.laddr for socket in found if socket.status == psutil.CONN_LISTEN}


class Outsider(Security):
    """Trusts any server, so that only the server can refuse. It shows the files given, if any."""

    def __init__(self, *files):
        super().__init__()
        self.files = files

    def get_connection_args(self, role):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.files:
            context.load_cert_chain(*self.files)
        return {"ssl_context": context}


def assert_admits_only_its_key(client, folder):
    """Ask the scheduler, a worker and its nanny who they are, with three kinds of certificate."""

    async def ask(address, security):
        async with rpc(address, connection_args=security.get_connection_args("client")) as server:
            return await server.identity()

    temporary_security(folder)
    worker, details = client.scheduler_info()["workers"].popitem()
    for address in (client.scheduler.address, worker, details["nanny"]):
        assert client.sync(ask, address, client.security)["type"]
        for outsider in (Outsider(), Outsider(folder / "cert.pem", folder / "key.pem")):
            with pytest.raises(OSError, match="before comm was established") as refusal:
                client.sync(ask, address, outsider)
            assert re.search(
                "certificate|unknown ca|EOF|reset|pipe|closed", str(refusal.value.__cause__)
            )


def request(port, method, path):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, json.dumps({"n": 1}) if method == "POST" else None)
        return connection.getresponse().status


def assert_http_only_shows(client):
    details = client.scheduler_info()
    for server in (details, *details["workers"].values()):
        port = server["services"]["dashboard"]
        assert request(port, "GET", "/health") == 200
        assert request(port, "POST", "/api/v1/retire_workers") == 404
    assert request(details["services"]["dashboard"], "GET", "/info/main/workers.html") == 200


def test_a_local_cluster_is_private_and_ends_with_its_block(shipped, tmp_path, monkeypatch):
    before, scratch = listening(os.getpid()), tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    # A site's own configuration may switch on the routes that retire workers.
    site = dask.config.set(
        {"distributed.scheduler.http.routes": ["distributed.http.scheduler.api"]}
    )
    with site, pytest.raises(KeyboardInterrupt), md.start_cluster(shipped / "local.yaml") as client:  # noqa: PT012
        workers = list(client.run(os.getpid).values())
        assert len(workers) == 2
        assert default_client() is client
        assert {address.ip for address in listening(os.getpid(), *workers)} == {"127.0.0.1"}
        assert_admits_only_its_key(client, tmp_path)
        assert_http_only_shows(client)

        shown = [str(file.read_bytes()) for file in scratch.rglob("*") if file.is_file()]
        shown += [str((p.cmdline(), p.environ())) for p in map(psutil.Process, workers)]
        assert not [text for text in shown if "PRIVATE KEY" in text]
        for folder in client.run(lambda dask_worker: dask_worker.local_directory).values():
            assert os.stat(os.path.dirname(folder)).st_mode & 0o077 == 0
        raise KeyboardInterrupt
    assert not any(map(psutil.pid_exists, workers))
    assert listening(os.getpid()) <= before


@pytest.fixture
def tls_cluster(tmp_path):
    temporary_security(tmp_path)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    security = security_from(cert, cert, key)
    with LocalCluster(n_workers=1, security=security, **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        yield {"address": address, "tls_ca_file": cert, "tls_cert": cert, "tls_key": key}


def test_a_tls_scheduler_is_used_and_left_running(shipped, tls_cluster):
    for _ in range(2):
        with md.start_cluster(shipped / "scheduler-tls.yaml", **tls_cluster) as client:
            assert client.submit(sum, [1, 2]).result() == 3


def test_a_tls_scheduler_refuses_a_strangers_certificate(tls_cluster, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    temporary_security(other)
    stranger = {**tls_cluster, "tls_cert": other / "cert.pem", "tls_key": other / "key.pem"}
    with pytest.raises(md.ClusterError, match="Cannot connect"):
        md.start_cluster({"kind": "scheduler", "timeout": "1s", **stranger})


def test_a_tls_scheduler_refuses_a_client_with_no_certificate(tls_cluster):
    address = tls_cluster["address"]
    for spelling in (address, address.replace("tls://", "tcp://")):
        with pytest.raises(md.ClusterError, match="give tls_ca_file"):
            md.start_cluster({"kind": "scheduler", "address": spelling, "timeout": "1s"})

    # Those stop before the handshake. This one trusts the scheduler and offers nothing.
    with pytest.raises(OSError, match=r"certificate required|EOF occurred|reset|Broken pipe"):
        Client(address, security=Outsider(), timeout=1)


def test_the_wait_for_workers_is_announced_and_ends(caplog):
    with (
        LocalCluster(n_workers=0, protocol="tcp", **LOOPBACK) as cluster,
        dask.config.set({"mvca.progress": True}),
        pytest.raises(md.ClusterError, match=r"0 of 1 workers arrived in 2\.00 s"),
    ):
        md.start_cluster({"kind": "scheduler", "address": cluster.scheduler_address}, timeout="2s")
    assert "Waiting up to 2.00 s for 1 worker" in caplog.text


def test_a_fit_waits_for_replacements_as_long_as_for_the_first_workers(two_workers):
    running = {"kind": "scheduler", "address": two_workers.scheduler_address}
    with md.start_cluster(running, timeout="3 hours"):
        assert worker_wait() == 3 * 3600
    assert worker_wait() == 600


def test_an_output_that_workers_cannot_see_is_refused(client, tmp_path):
    check_shared_output(client, Location.of(tmp_path / "new" / "out.zarr"))
    assert not list(tmp_path.iterdir())
    # Each process has a memory file system of its own, as each node has a /tmp.
    with pytest.raises(md.ClusterError, match="cannot write the output"):
        check_shared_output(client, Location.of("memory://results/out.zarr"))


@pytest.fixture
def on_loopback(tmp_path):
    loopback = socket.if_indextoname(1)
    return {"interface": loopback, "shared_directory": tmp_path, "log_directory": tmp_path}


@pytest.mark.parametrize(
    ("name", "walltime"), [("slurm", "#SBATCH -t 01:00:00"), ("pbs", "#PBS -l walltime=01:00:00")]
)
def test_a_job_retires_before_its_walltime_and_uses_tls(
    name, walltime, shipped, on_loopback, tmp_path
):
    with ExitStack() as resources:
        settings = read_settings(shipped / f"{name}.yaml", on_loopback)
        script = empty_cluster(settings, resources).job_script()
        (key,) = tmp_path.glob("*/key.pem")
        assert key.stat().st_mode & 0o077 == 0
    assert walltime in script
    assert "--lifetime=3060s --lifetime-stagger=180s" in script
    assert " tls://127.0.0.1:" in script
    assert f"--tls-key {key}" in script
    assert not list(tmp_path.iterdir())


def test_a_machine_with_no_queue_gets_a_plain_error(shipped, on_loopback, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(md.ClusterError, match="qsub"):
        md.start_cluster(shipped / "pbs.yaml", **on_loopback)
    assert not list(tmp_path.iterdir())


def test_a_fit_runs_over_tls(shipped, tls_cluster):
    X = np.random.default_rng(0).normal(size=(1000, 5))
    with md.start_cluster(shipped / "scheduler-tls.yaml", **tls_cluster) as client:
        model = md.PCA(5).fit(X)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > 0
    np.testing.assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[::-1])


@pytest.mark.parametrize("version", ["99.0", None])
def test_a_worker_with_another_version_or_none_is_named(version):
    def pretend():
        sys.modules["mvca_dask._version"] = version and types.SimpleNamespace(__version__=version)

    with md.start_cluster(workers=1) as client:
        client.run(pretend)
        has = "has mvca-dask 99.0" if version else "does not have mvca-dask"
        with pytest.raises(md.ClusterError, match=f"worker at tls.* {has}"):
            md.PCA(1).fit(np.eye(3))


@pytest.mark.slow
def test_a_local_cluster_closes_quietly_during_a_heartbeat(capfd):
    async def hold_a_heartbeat(dask_scheduler):
        arrived = asyncio.Event()

        async def unanswered(**_):
            arrived.set()
            await asyncio.sleep(60)

        dask_scheduler.handlers["heartbeat_worker"] = unanswered
        await arrived.wait()

    with md.start_cluster(workers=1) as client:
        client.run_on_scheduler(hold_a_heartbeat)
    assert "Traceback" not in capfd.readouterr().err

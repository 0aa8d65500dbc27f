import os
import time

import psutil
import pytest

import mvca_dask as md
from mvca_dask._cluster.launchers import temporary_security
from tests.faults.harness import FITS, assert_same_fit

pytestmark = pytest.mark.integration


@pytest.fixture
def start(service, shipped, tmp_path, monkeypatch):
    keys = {"ssh_config": service("SSH"), "scheduler_host": "127.0.0.1", "hosts": ["127.0.0.1"] * 2}
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".mvca-dask").mkdir()
    temporary_security(tmp_path / ".mvca-dask")
    return lambda **more: md.start_cluster(shipped / "ssh.yaml", **keys, **more)


def test_a_fit_runs_over_ssh_and_leaves_no_process(start, store, undisturbed):
    with start(min_workers=2) as client:
        assert all(address.startswith("tls://127.0.0.1:") for address in client.nthreads())
        remote = [*client.run(os.getpid).values(), client.run_on_scheduler(os.getpid)]
        assert_same_fit(FITS["kmeans"]().fit(store), undisturbed("kmeans"))
    while any(map(psutil.pid_exists, remote)):
        time.sleep(0.1)


def test_a_host_without_python_gets_a_plain_error(start):
    with pytest.raises(md.ClusterError, match="`python`"):
        start(python="/absent/python")

"""A real API server validates the manifest. It has no nodes, so no pod runs."""

import base64
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import dask
import numpy as np
import pytest
import yaml

import mvca_dask as md
from tests.faults.harness import wait_until

pytestmark = pytest.mark.integration


@pytest.fixture
def job(shipped):
    return yaml.safe_load((shipped / "kubernetes" / "daskjob.yaml").read_text())


@pytest.fixture
def kubectl(service):
    command = ["kubectl", f"--kubeconfig={service('KUBECONFIG')}", "apply", "--dry-run=server"]

    def apply(manifest):
        """Return the server's objections."""
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        done = subprocess.run([*command, "-f-"], input=text, capture_output=True, text=True)
        assert done.stdout or done.stderr
        return done.stderr

    return apply


def test_the_job_is_accepted_and_a_misspelt_one_is_not(kubectl, shipped):
    text = (shipped / "kubernetes" / "daskjob.yaml").read_text()
    assert kubectl(text) == ""
    assert "replicsa" in kubectl(text.replace("replicas", "replicsa"))


def test_what_the_operator_makes_of_the_job_is_accepted(kubectl, job):
    cluster = job["spec"]["cluster"]["spec"]
    parts = [
        ("Pod", job["spec"]["job"]["spec"]),
        ("Pod", cluster["worker"]["spec"]),
        ("Pod", cluster["scheduler"]["spec"]),
        ("Service", cluster["scheduler"]["service"]),
    ]
    for kind, spec in parts:
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "part"}, "spec": spec}
        assert kubectl(manifest) == ""


@pytest.fixture
def secret(service, shipped, job):
    """Run the manifest's command that makes the key, and return the files of that Secret."""
    lines = (shipped / "kubernetes" / "daskjob.yaml").read_text().splitlines()
    (command,) = (line.lstrip("# ") for line in lines if "openssl" in line)
    name = job["spec"]["job"]["spec"]["volumes"][0]["secret"]["secretName"]
    variables = {**os.environ, "KUBECONFIG": service("KUBECONFIG")}
    subprocess.run(command, shell=True, check=True, env=variables)
    stored = subprocess.check_output(["kubectl", "get", "secret", name, "-ojson"], env=variables)
    subprocess.run(["kubectl", "delete", "secret", name], check=True, env=variables)
    return {file: base64.b64decode(text) for file, text in json.loads(stored)["data"].items()}


def test_the_pods_commands_make_a_cluster_that_needs_the_secret(secret, job, tmp_path):
    """The commands run on loopback, with the manifest's variables and the Secret in a folder."""
    for name, content in secret.items():
        (tmp_path / name).write_bytes(content)

    def variables(part):
        entries = part["spec"]["containers"][0]["env"]
        return {e["name"]: e["value"].replace("/tls/", f"{tmp_path}/") for e in entries}

    def start(part, *flags, **more):
        command = [sys.executable, "-m", *part["spec"]["containers"][0]["args"], *flags]
        command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
        process = subprocess.Popen(command, env={**os.environ, **variables(part), **more})
        running.enter_context(process)
        running.callback(process.kill)
        return process

    cluster, details = job["spec"]["cluster"]["spec"], tmp_path / "scheduler.json"
    X = np.random.default_rng(0).normal(size=(1000, 5))
    with ExitStack() as running:
        scheduler = start(cluster["scheduler"], "--port=0", f"--scheduler-file={details}")
        wait_until(lambda: scheduler.poll() or (details.exists() and details.read_text()))
        address = json.loads(details.read_text())["address"]
        assert address.startswith("tls://")
        flags = "--no-nanny", f"--local-directory={tmp_path}"
        start(cluster["worker"], *flags, DASK_SCHEDULER_ADDRESS=address)

        target = {"kind": "scheduler", "address": address}
        with pytest.raises(md.ClusterError, match="Cannot connect"):
            md.start_cluster(target, timeout="1s", address=address.replace("tls:", "tcp:"))
        settings = dask.config.collect_env(variables(job["spec"]["job"]))["distributed"]["comm"]
        merged = dask.config.merge(dask.config.get("distributed.comm"), settings)
        with dask.config.set({"distributed.comm": merged}), md.start_cluster(target):
            model = md.PCA(5).fit(X)
    np.testing.assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[::-1])

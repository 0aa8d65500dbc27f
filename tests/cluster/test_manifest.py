"""What no Kubernetes server checks: the commands, and the names that the operator looks for."""

import pytest
import yaml
from distributed.cli import dask_worker

from mvca_dask._cli import main


@pytest.fixture
def job(shipped):
    return yaml.safe_load((shipped / "kubernetes" / "daskjob.yaml").read_text())


def test_the_commands_parse(job):
    _, name, *arguments = job["spec"]["job"]["spec"]["containers"][0]["args"]
    assert main.commands[name].make_context(name, arguments).params["checkpoint"]
    (worker,) = job["spec"]["cluster"]["spec"]["worker"]["spec"]["containers"]
    options = dask_worker.main.make_context("worker", worker["args"][2:]).params
    assert options["memory_limit"] == worker["resources"]["limits"]["memory"] + "B"


def test_the_service_finds_the_scheduler(job):
    service = job["spec"]["cluster"]["spec"]["scheduler"]["service"]
    assert service["selector"]["dask.org/cluster-name"] == job["metadata"]["name"]
    ports = {port["name"]: port["port"] for port in service["ports"]}
    assert ports == {"tcp-comm": 8786, "http-dashboard": 8787}


def test_every_pod_has_the_key_and_the_schedulers_tls_address(job):
    cluster = job["spec"]["cluster"]["spec"]
    for part in (job["spec"]["job"], cluster["worker"], cluster["scheduler"]):
        (container,) = part["spec"]["containers"]
        variables = {entry["name"]: entry["value"] for entry in container["env"]}
        address = f"tls://{job['metadata']['name']}-scheduler:8786"
        assert variables["DASK_SCHEDULER_ADDRESS"] == address
        assert variables["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] == "True"
        (volume,) = (volume for volume in part["spec"]["volumes"] if "secret" in volume)
        (mount,) = (m for m in container["volumeMounts"] if m["name"] == volume["name"])
        assert variables["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"].startswith(mount["mountPath"])

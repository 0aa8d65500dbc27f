import os
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=15,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# These make many fits each, and together take half of the time of the tests that are not slow.
THOROUGH = {
    "test_containers.py",
    "test_contract.py",
    "test_default_choice.py",
    "test_default_clusters.py",
    "test_disk.py",
    "test_distance.py",
    "test_few_passes.py",
    "test_hard_sparse.py",
    "test_many.py",
    "test_many_clusters.py",
    "test_nmf_large.py",
    "test_proof.py",
    "test_rasters.py",
    "test_sources.py",
    "test_sweep.py",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Killing processes and running whole examples take a third of the time of all the tests."""
    for item in items:
        if item.path.parent.name in ("examples", "faults"):
            item.add_marker(pytest.mark.slow)
        elif item.path.name in THOROUGH and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True, scope="session")
def no_progress():
    with dask.config.set({"mvca.progress": False}):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which cannot be shipped with the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MVCA_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set MVCA_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def two_workers():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield cluster


@pytest.fixture
def client(two_workers):
    """The current client, on a two-process cluster that tests share and must not harm."""
    with Client(two_workers) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    """Run a test on threads and on the cluster."""
    return request.getfixturevalue("client") if request.param == "cluster" else None

"""The driver, the scheduler, the workers and the store are each on a host of their own.

Each test calls the function above it on the driver's host, and fails if that does not return.
"""

import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import mvca_dask as md
from mvca_dask._cluster.launchers import temporary_security
from tests.faults.harness import (
    FITS,
    Tripwire,
    assert_same_fit,
    between_iterations,
    wait_until,
    write_mixtures,
)
from tests.integration.hosts import Hosts

pytestmark = pytest.mark.integration

STORE, LARGE, OUTPUT = (f"s3://hosts/{name}.zarr" for name in ("x", "large", "out"))


def fill_the_store(client):
    fsspec.filesystem("s3").makedirs("hosts", exist_ok=True)
    write_mixtures(STORE)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers. The host `worker3` is left for a test's own worker."""
    if "MVCA_TEST_HOSTS" not in os.environ:
        pytest.skip("there are no network namespaces; .ci/services makes them if root may do so")
    folder = tmp_path_factory.mktemp("hosts")
    temporary_security(folder)
    hosts = Hosts(os.environ["MVCA_TEST_HOSTS"], os.environ["MVCA_TEST_HOSTS_S3"], folder)
    with hosts.scheduler(), hosts.worker("worker1"), hosts.worker("worker2"):
        hosts.drive(fill_the_store)
        yield hosts


def workers(client):
    """Return what the scheduler knows of each worker, by the name of its host."""
    known = client.scheduler_info(n_workers=-1)["workers"]
    return {details["name"]: {**details, "address": at} for at, details in known.items()}


def outcome(fit, source):
    """Return the model, or the message with which it is refused."""
    try:
        return fit(source)
    except (md.ClusterError, md.InputError) as error:
        return str(error)


def fit_and_save(client):
    def place():
        network, scratch = os.readlink("/proc/self/ns/net"), os.stat(tempfile.gettempdir()).st_ino
        return socket.gethostname(), network, scratch

    places = [place(), client.run_on_scheduler(place), *client.run(place).values()]
    models = {name: FITS[name]().fit(STORE) for name in ("krylov", "kmeans-sampled", "mu", "fcm")}
    models["fcm"].save(OUTPUT, STORE, overwrite=True)
    return places, models, md.load(OUTPUT), xr.open_zarr(OUTPUT, chunks=None).memberships.values


def test_fits_and_a_save_equal_those_on_threads(cluster, store, undisturbed):
    places, models, loaded, saved = cluster.drive(fit_and_save)
    assert [len(set(values)) for values in zip(*places, strict=True)] == [4, 4, 4]
    for name, model in [*models.items(), ("fcm", loaded)]:
        assert_same_fit(model, undisturbed(name))
    np.testing.assert_allclose(saved, undisturbed("fcm").transform(store), atol=1e-8)


def lose_a_host(client, hosts):
    def pull_the_cable(worker):
        hosts.set_link(worker.name, "down")

    with hosts.worker("worker3"):
        client.wait_for_workers(3)
        victim = client.run(os.getpid)[workers(client)["worker3"]["address"]]
        client.register_plugin(Tripwire(hosts.folder, 30, [victim], pull_the_cable))
        model = FITS["mu"]().fit(STORE)
        client.unregister_worker_plugin(Tripwire.name)
        return model, set(workers(client))


def test_a_host_that_falls_silent_costs_only_time(cluster, undisturbed):
    try:
        model, left = cluster.drive(lose_a_host, cluster)
    finally:
        cluster.set_link("worker3", "up")
    assert left == {"worker1", "worker2"}
    assert_same_fit(model, undisturbed("mu"))


def fit_each(client, paths):
    return [outcome(FITS["pca"]().fit, path) for path in paths]


def test_a_stale_copy_at_the_same_path_is_refused(cluster, store, undisturbed):
    X = zarr.open_array(store)[:]
    stale = cluster.disk("worker2")
    np.save(stale / "old.npy", X + 100)
    write_mixtures(stale / "old.zarr", seed=1)
    shutil.copytree(store, stale / "half.zarr")
    for chunk in sorted((stale / "half.zarr" / "c").iterdir())[::2]:
        shutil.rmtree(chunk)
    np.save(cluster.folder / "shared.npy", X)
    for disk in map(cluster.disk, ("driver", "worker1")):
        shutil.copy2(cluster.folder / "shared.npy", disk / "old.npy")
        shutil.copytree(store, disk / "old.zarr")
        shutil.copytree(store, disk / "half.zarr")

    names = ["old.npy", "old.zarr", "half.zarr"]
    paths = [cluster.folder / "shared.npy", store, *(cluster.local / name for name in names)]
    shared_file, shared_store, *refusals = cluster.drive(fit_each, paths)
    for model in (shared_file, shared_store):
        assert_same_fit(model, undisturbed("pca"))
    refused = [name for name, said in zip(names, refusals, strict=True) if name in str(said)]
    assert refused == names, refusals


def fit_while_a_small_worker_joins(client, hosts):
    """A third of these 640 MB, kept beside the libraries, would be too much for the newcomer."""
    rows = np.random.default_rng(0).uniform(size=(100, 100))
    layout = {"shape": (800_000, 100), "chunks": (10_000, 100), "dtype": "f8"}
    large = zarr.create_array(LARGE, overwrite=True, **layout)
    for start in range(0, 800_000, 10_000):
        large[start : start + 10_000] = np.tile(rows, (100, 1)) + start * 1e-7
    estimator = partial(md.FuzzyCMeans, 4, m=1.1, init=rows[:4], tol=0, max_iter=4)
    with dask.config.set(scheduler="threads"):
        expected = estimator().fit(LARGE)

    def join():
        running.enter_context(hosts.worker("worker3", memory="450MB"))
        client.wait_for_workers(3)
        joined.update(workers(client)["worker3"])

    joined = {}
    with ExitStack() as running:
        between_iterations(pytest.MonkeyPatch(), {1: join})
        model = estimator().fit(LARGE)
        afterwards = workers(client)["worker3"]
    wait_until(lambda: "worker3" not in workers(client))
    return model, expected, joined, afterwards


def test_a_small_worker_that_joins_large_ones_keeps_to_its_own_memory(cluster):
    model, expected, joined, afterwards = cluster.drive(fit_while_a_small_worker_joins, cluster)
    assert_same_fit(model, expected)
    assert model.n_iter_ == 4
    assert (afterwards["id"], afterwards["status"]) == (joined["id"], "running")


@contextmanager
def paused(client, name):
    """Have Dask pause a worker, as it does when the process holds too much memory."""

    def pause_at(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    def become(status, fraction):
        client.run(pause_at, fraction, workers=[workers(client)[name]["address"]])
        wait_until(lambda: workers(client)[name]["status"] == status)

    become("paused", 0.001)
    try:
        yield
    finally:
        become("running", 0.8)


def fit_with_paused_workers(client):
    with ExitStack() as pauses:
        pause = partial(pauses.enter_context, paused(client, "worker2"))
        between_iterations(pytest.MonkeyPatch(), {3: pause})
        midway = FITS["mu"]().fit(STORE)
        from_the_start = FITS["kmeans-sampled"]().fit(STORE)
        with paused(client, "worker1"), dask.config.set({"mvca.worker-wait": "3s"}):
            return midway, from_the_start, outcome(FITS["pca"]().fit, STORE)


def test_a_paused_worker_is_passed_over_and_a_paused_cluster_is_refused(cluster, undisturbed):
    midway, from_the_start, refusal = cluster.drive(fit_with_paused_workers)
    assert_same_fit(midway, undisturbed("mu"))
    assert_same_fit(from_the_start, undisturbed("kmeans-sampled"))
    assert "paused" in refusal

import os
import shutil
from functools import partial

import dask
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from distributed.comm.core import CommClosedError
from numpy.testing import assert_allclose

import mvca_dask as md
from tests.faults.harness import (
    FITS,
    Tripwire,
    assert_same_fit,
    between_iterations,
    kill,
    retire,
    wait_until,
)


def process_ids(client):
    return set(client.run(os.getpid, on_error="ignore").values())


@pytest.fixture
def disturb(expendable, tmp_path):
    """Do some work twice: in peace, then with workers struck halfway. Return the second result."""

    def count(work, *fault):
        tripwire = Tripwire(tmp_path, *fault)
        expendable.register_plugin(tripwire)
        try:
            return work(), tripwire.count
        finally:
            wait_until(lambda: len(process_ids(expendable) - tripwire.victims) == 2)
            expendable.unregister_worker_plugin(tripwire.name)

    def disturb(work, strike, n_victims=1):
        _, in_peace = count(work)
        victims = sorted(process_ids(expendable))[:n_victims]
        result, struck = count(work, in_peace // 2, victims, strike)
        # The pass that was under way may be made again, but none before it.
        per_pass = in_peace / getattr(result, "n_passes_", 1)
        assert struck <= in_peace + 2 * per_pass
        return result

    return disturb


@pytest.mark.parametrize("name", FITS)
def test_a_killed_worker_changes_nothing(name, disturb, store, undisturbed):
    model = disturb(lambda: FITS[name]().fit(store), kill)
    assert_same_fit(model, undisturbed(name))
    # For `mu` this shows that W was found in scratch, and not computed again.
    assert model.n_passes_ == FITS[name]().fit(store).n_passes_


@pytest.mark.parametrize("strike", [retire, kill])
def test_every_worker_leaves_and_newcomers_finish(strike, disturb, store, undisturbed):
    model = disturb(lambda: FITS["mu"]().fit(store), strike, n_victims=2)
    assert_same_fit(model, undisturbed("mu"))


@pytest.mark.parametrize("name", ["kmeans", "mu"])
def test_rows_go_to_newcomers_and_come_back(name, expendable, store, undisturbed, monkeypatch):
    """What their first worker kept about them is by then out of date."""
    first = set(expendable.nthreads())

    def scale(n_workers):
        expendable.cluster.scale(n_workers)
        # A worker is listed some time before it takes tasks.
        scheduler = expendable.cluster.scheduler
        wait_until(lambda: len(scheduler.running) == len(scheduler.workers) == n_workers)

    def retire_the_newcomers():
        counts = expendable.run(lambda dask_worker: dask_worker.state.executed_count)
        scale(2)
        assert [counts[newcomer] >= 4 for newcomer in set(counts) - first] == [True, True]

    # Two join, since a third worker would not shorten a pass of four batches and gets none.
    between_iterations(monkeypatch, {2: partial(scale, 4), 7: retire_the_newcomers})
    model = FITS[name]().fit(store)
    monkeypatch.undo()
    assert set(expendable.nthreads()) == first
    assert_same_fit(model, undisturbed(name))


def lose_the_node(scratch, worker):
    for folder in scratch.glob("mvca-*"):
        shutil.rmtree(folder, ignore_errors=True)
    kill()


def test_mu_survives_losing_its_scratch_disk_too(disturb, store, scratch, undisturbed):
    model = disturb(lambda: FITS["mu"]().fit(store), partial(lose_the_node, scratch))
    assert_same_fit(model, undisturbed("mu"))


def test_rows_held_in_memory_are_sent_again(disturb, store, undisturbed):
    X = zarr.open_array(store)[:]
    assert_same_fit(disturb(lambda: FITS["fcm"]().fit(X), kill), undisturbed("fcm"))


def test_a_worker_killed_during_the_write_loses_no_rows(disturb, store, undisturbed, tmp_path):
    model, output = undisturbed("mvca"), tmp_path / "out.zarr"
    disturb(lambda: model.save(output, store, overwrite=True), kill)
    expected = zarr.open_array(store)[:] @ model.components_.T
    assert_allclose(np.asarray(zarr.open_group(output)["scores"]), expected, atol=1e-12)
    assert isinstance(md.load(output), md.MVCA)


def test_a_task_that_keeps_killing_workers_ends_the_fit(expendable, store, tmp_path, monkeypatch):
    monkeypatch.setattr(expendable.cluster.scheduler, "allowed_failures", 0)
    victim = min(process_ids(expendable))
    expendable.register_plugin(Tripwire(tmp_path, 20, [victim], kill))
    with pytest.raises(md.ClusterError, match="killed several workers"):
        FITS["fcm"]().fit(store)
    wait_until(lambda: len(process_ids(expendable) - {victim}) == 2)
    expendable.unregister_worker_plugin(Tripwire.name)


@pytest.fixture
def small_cluster():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        LocalCluster(n_workers=1, processes=False, **loopback) as cluster,
    ):
        yield cluster


def test_a_cluster_that_stays_empty_ends_the_fit(small_cluster, store, monkeypatch):
    (worker,) = small_cluster.workers.values()
    with Client(small_cluster), dask.config.set({"mvca.worker-wait": "2s"}):
        # Dask would refuse to retire the last worker while it still held a summary.
        between_iterations(monkeypatch, {2: partial(small_cluster.sync, worker.close)})
        with pytest.raises(md.ClusterError, match=r"no worker for 2\.00 s"):
            FITS["fcm"]().fit(store)


def test_a_pass_whose_summary_is_lost_on_its_way_is_made_again(
    expendable, store, undisturbed, monkeypatch
):
    gather, expected = Client.gather, undisturbed("fcm")

    async def fail_once(*_, **__):
        monkeypatch.setattr(Client, "gather", gather)
        raise CommClosedError

    monkeypatch.setattr(Client, "gather", fail_once)
    assert_same_fit(FITS["fcm"]().fit(store), expected)
    assert Client.gather is gather


def test_a_lost_scheduler_ends_the_fit(small_cluster, store, tmp_path):
    def close_the_scheduler(worker):
        worker.loop.add_callback(small_cluster.scheduler.close)

    with Client(small_cluster.scheduler_address) as client:
        (worker,) = small_cluster.workers.values()
        small_cluster.sync(
            worker.plugin_add, Tripwire(tmp_path, 20, [os.getpid()], close_the_scheduler)
        )
        with pytest.raises(md.ClusterError, match="scheduler was lost"):
            FITS["fcm"]().set_params(max_iter=10_000).fit(store)
        wait_until(lambda: client.status == "closed")

"""Workers that are paused, small or slow, and what travels to and between workers."""

import time
from collections import Counter
from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster, Status, Worker, get_task_stream, get_worker
from numpy.testing import assert_allclose

import mvca_dask as md
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine import executors
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.session import Session
from mvca_dask._sources.arrays import MemorySource
from tests.engine.test_passes import CountingSource
from tests.estimators.simulated import store
from tests.faults.harness import wait_until

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).random((64_000, 32))


class Ramp(CountingSource):
    """A source that pickles small, as a stored one does. Each row holds its own number."""

    def __init__(self):
        super().__init__(X, (1000, 32))
        self.array = None

    def read(self, rows, columns=None):
        return np.arange(*rows.indices(len(X)), dtype=float)[:, None] * np.ones(32)


@pytest.fixture
def cluster(monkeypatch):
    """Four workers in this process, whose memory Dask therefore must not judge."""
    monkeypatch.setattr(executors, "WATCH_SECONDS", 0.1)
    unjudged = {f"distributed.worker.memory.{what}": False for what in ("pause", "spill", "target")}
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    sizes = {"n_workers": 4, "threads_per_worker": 1, "memory_limit": "1GB"}
    with (
        dask.config.set(unjudged),
        LocalCluster(processes=False, **sizes, **places) as cluster,
        Client(cluster),
    ):
        yield cluster


def pause(worker):
    worker.loop.add_callback(setattr, worker, "status", Status.paused)


def visit(act, block):
    act(worker := get_worker())
    return [(block.start, block.stop, worker.address)]


def visitors(session, act=lambda _: None):
    """Make a pass, check that it has every row once and in order, and count each worker's rows."""
    starts, stops, workers = zip(*session.run(Reduction(partial(visit, act))), strict=True)
    assert (0, *stops) == (*starts, len(X))
    return Counter(np.repeat(workers, np.subtract(stops, starts)).tolist())


@pytest.mark.parametrize("make", [Ramp, partial(MemorySource, X)])
def test_rows_leave_a_worker_that_is_paused_during_a_pass(cluster, make):
    victim = cluster.workers[0].address
    with Session(Dataset(make()), Needs()) as session:
        visitors(session, lambda worker: worker.address == victim and pause(worker))
        assert cluster.workers[0].status == Status.paused
        assert victim not in visitors(session)


def test_a_save_survives_a_pause(cluster, tmp_path):
    path, worker = store(tmp_path, X, (1000, 32)), cluster.workers[0]
    model = md.PCA(2).fit(path)

    class Pausing:
        def transition(self, key, start, finish, **_):
            if finish == "executing":
                pause(worker)

    worker.plugins["pausing"] = Pausing()
    model.save(tmp_path / "out.zarr", path)
    assert worker.status == Status.paused
    scores = zarr.open_group(tmp_path / "out.zarr")["scores"][:]
    assert_allclose(scores, (X - X.mean(axis=0)) @ model.components_.T, atol=1e-10)


def test_a_fit_is_refused_once_every_worker_stays_paused(cluster, monkeypatch):
    monkeypatch.setattr(executors, "PAUSED_SECONDS", 0.3)
    with Session(Dataset(Ramp()), Needs()) as session:
        with pytest.raises(md.ClusterError, match="paused every worker"):
            visitors(session, pause)


def test_a_budget_that_no_worker_can_hold_is_refused(cluster):
    with dask.config.set({"mvca.memory": "1GB"}):
        with pytest.raises(md.BudgetError, match=r"limit of 0.93 GiB leaves 524.52 MiB"):
            md.PCA(2).fit(X)


def test_a_small_worker_sets_the_budget_only_if_it_was_there_first(cluster):
    async def join():
        return await Worker(cluster.scheduler_address, nthreads=1, memory_limit="450MB", host=host)

    host = "127.0.0.1"
    with Session(Dataset(Ramp()), Needs()) as session:
        small = cluster.sync(join)
        wait_until(lambda: len(cluster.scheduler.running) == 5)
        # Long enough for the idle newcomer to be offered the others' tasks.
        assert small.address not in visitors(session, lambda _: time.sleep(0.25))
    assert executors.current_executor().capacity() == executors.Capacity(110 * 10**6, 1, 5, False)
    with dask.config.set({"mvca.memory": "200MB"}):
        assert executors.current_executor().capacity().processes == 4
    cluster.sync(small.close)


@pytest.mark.parametrize("summary", [0, 2**22])
def test_rows_leave_a_slow_worker(cluster, summary):
    slow = cluster.workers[1].address

    def act(worker):
        time.sleep(0.4 if worker.address == slow else 0.01)

    with Session(Dataset(Ramp()), Needs(summary=summary, accumulates=True)) as session:
        first, _, third = (visitors(session, act) for _ in range(3))
    assert slow in first
    assert slow not in third
    assert max(third.values()) <= 0.4 * len(X)


def test_a_model_and_a_summary_travel_once_for_each_worker(cluster):
    def weigh(model, block):
        return model * block.rows[:, 0].sum()

    model = np.random.default_rng(0).random(100_000)
    with Session(Dataset(Ramp()), Needs(summary=model.nbytes)) as session:
        total = session.run(Reduction(partial(weigh, model)))
    assert_allclose(total, model * np.arange(len(X)).sum())
    keys = [
        key for w in cluster.workers.values() for e in w.transfer_incoming_log for key in e["keys"]
    ]
    # The reader and the model reach three more workers, and three summaries reach the fourth.
    assert sum(isinstance(key, str) for key in keys) == 6
    assert sum(isinstance(key, tuple) for key in keys) == 3


@pytest.mark.parametrize(("how", "name"), [("export", "out.parquet"), ("save", "out.zarr")])
def test_an_output_uses_every_worker(cluster, tmp_path, how, name):
    path, out = store(tmp_path, X, (1000, 32)), tmp_path / name
    model = md.PCA(8).fit(path)
    with dask.config.set({"mvca.memory": "8MB"}), get_task_stream() as tasks:
        getattr(model, how)(out, path)
    readers = Counter(task["worker"] for task in tasks.data)
    assert len(readers) == 4
    assert max(readers.values()) <= readers.total() / 2
    if how == "save":
        scores = zarr.open_group(out)["scores"][:]
    else:
        scores = pd.read_parquet(out).filter(like="scores")
    assert_allclose(scores, (X - X.mean(axis=0)) @ model.components_.T, atol=1e-10)

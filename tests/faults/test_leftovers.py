"""What a fit leaves on a cluster, however it ends."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from distributed import Client, SchedulerPlugin

import mvca_dask as md
from mvca_dask._engine import cache
from tests.faults.harness import (
    FITS,
    START,
    Tripwire,
    assert_same_fit,
    between_iterations,
    in_a_process,
    kill,
    wait_until,
)


def held_on_worker(dask_worker):
    return len(dask_worker.data) + len(cache._caches)


@pytest.fixture
def assert_nothing_left(expendable, scratch):
    def check():
        wait_until(lambda: not expendable.cluster.scheduler.tasks)
        wait_until(lambda: not any(expendable.run(held_on_worker).values()))
        assert not expendable.futures
        assert not cache._caches
        assert not list(scratch.rglob("mvca-*"))

    return check


@pytest.mark.parametrize("kind", ["store", "array", "dask array"])
def test_nothing_is_left_after_a_fit(kind, store, assert_nothing_left):
    X = {"store": store, "array": zarr.open_array(store)[:], "dask array": da.from_zarr(store)}
    model = FITS["mu"]().fit(X[kind])
    assert_nothing_left()
    assert model.n_iter_ == 12


@pytest.mark.parametrize("in_memory", [False, True])
def test_nothing_is_left_after_a_failure(in_memory, store, tmp_path, assert_nothing_left):
    copy = zarr.open_array(shutil.copytree(store, tmp_path / "x.zarr"))
    copy[30_000, 3] = np.nan
    with pytest.raises(md.InputError, match=r"row 30,?000") as failure:
        FITS["mu"]().fit(copy[:] if in_memory else copy)
    # As in a notebook, the traceback still holds the fit's frames.
    assert failure.tb
    assert_nothing_left()


def press_ctrl_c(driver, worker):
    os.kill(driver, signal.SIGINT)


def test_nothing_is_left_after_ctrl_c(
    store, tmp_path, expendable, assert_nothing_left, undisturbed
):
    witness = [min(expendable.run(os.getpid).values())]
    expendable.register_plugin(Tripwire(tmp_path, 20, witness, partial(press_ctrl_c, os.getpid())))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            FITS["mu"]().set_params(max_iter=10_000).fit(store)
    finally:
        signal.signal(signal.SIGINT, previous)
        expendable.unregister_worker_plugin(Tripwire.name)
    assert_nothing_left()
    assert_same_fit(FITS["mu"]().fit(store), undisturbed("mu"))


def fit_and_die(address, security, store):
    between_iterations(pytest.MonkeyPatch(), {3: kill})
    with Client(address, security=security):
        FITS["mu"]().fit(store)


def test_the_next_fit_clears_what_a_killed_driver_left(
    store, scratch, expendable, assert_nothing_left
):
    scheduler = expendable.cluster.scheduler
    clients = set(scheduler.clients)
    ended = in_a_process(fit_and_die, scheduler.address, expendable.security, store)
    assert ended == -signal.SIGKILL
    wait_until(lambda: set(scheduler.clients) <= clients)
    assert list(scratch.rglob("mvca-*"))
    FITS["pca"]().fit(store)
    assert_nothing_left()


def test_fits_share_a_client_even_when_they_are_equal(store, undisturbed, assert_nothing_left):
    names = ["mu", "mu", "kmeans", "kmeans"]
    with ThreadPoolExecutor(len(names)) as threads:
        models = list(threads.map(lambda name: FITS[name]().fit(store), names))
    for name, model in zip(names, models, strict=True):
        assert_same_fit(model, undisturbed(name))
    assert_nothing_left()


@pytest.mark.slow
def test_five_hundred_iterations_of_a_settled_model_pile_nothing_up(
    store, expendable, assert_nothing_left
):
    scheduler, sizes = expendable.cluster.scheduler, []

    class Watcher(SchedulerPlugin):
        name = "watcher"

        def update_graph(self, *_, **__):
            resident = [worker.memory.process for worker in scheduler.workers.values()]
            sizes.append((len(scheduler.tasks), max(resident)))

    X = da.from_zarr(store)[:3000]
    scheduler.add_plugin(Watcher())
    try:
        model = md.FuzzyCMeans(4, m=1.5, init=START, tol=0, max_iter=500).fit(X)
    finally:
        scheduler.remove_plugin(Watcher.name)
    assert model.n_iter_ == 500
    assert model.history_[300] == pytest.approx(model.history_[-1], rel=1e-12)
    tasks, resident = np.transpose(sizes)
    assert len(tasks) >= 500
    assert tasks.max() < 30
    assert resident[-1] - resident[250] < 10 * 2**20
    assert_nothing_left()


@pytest.mark.parametrize(
    ("number", "send", "message"),
    [(signal.SIGINT, os.killpg, "Interrupted."), (signal.SIGTERM, os.kill, "Terminated.")],
    ids=["Ctrl-C", "SIGTERM"],
)
@pytest.mark.slow
def test_a_signal_to_the_command_shuts_its_cluster_down(number, send, message, store, tmp_path):
    (tmp_path / "local.yaml").write_text("kind: local\nworkers: 2\nscratch: scratch\n")
    endless = "-k 4 --solver mu --tol 0 --max-iter 1000000 -o out.zarr --cluster local.yaml"
    command = subprocess.Popen(
        [sys.executable, "-m", "mvca_dask", "nmf", store, *endless.split(), "--no-progress"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: command.poll() is not None or list(tmp_path.glob("scratch/*/mvca-*/*")))
        children = psutil.Process(command.pid).children(recursive=True)
        send(command.pid, number)
        # The workers hold the same pipe, so it closes only once they have all gone.
        printed = command.communicate()[1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)
    assert (command.returncode, printed.strip()) == (128 + number, message)
    assert len(children) >= 2
    assert not list(tmp_path.rglob("mvca-*"))
    assert not (tmp_path / "out.zarr").exists()

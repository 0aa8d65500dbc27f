"""Real processes that write to one place at once."""

import multiprocessing
import os
import signal
from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mvca_dask as md
from mvca_dask._report import write_report
from mvca_dask._storage.convert import convert
from tests.faults.harness import (
    FITS,
    assert_same_fit,
    between_iterations,
    in_a_process,
    kill,
    start_forkserver,
)

PROCESSES = multiprocessing.get_context("forkserver")
ROWS = np.random.default_rng(0).random((50, 3))
NAMES = {"result": "out.zarr", "matrix": "out.zarr", "export": "out.csv", "report": "out.html"}


def write(kind, output, author, overwrite=True, **storage):
    """Write something from which `author_of` can tell who wrote it, and that it is whole."""
    rows = author * ROWS
    model = md.PCA(1).fit(rows)
    if kind == "result":
        model.save(output, rows, overwrite=overwrite, **storage)
    elif kind == "matrix":
        convert(rows, output, overwrite=overwrite, **storage)
    elif kind == "export":
        model.export(output, rows, overwrite=overwrite)
    else:
        model.save(saved := f"memory://author-{author}/model.zarr", overwrite=True)
        write_report(saved, output, overwrite=overwrite)


def author_of(kind, output, **storage):
    if kind == "report":
        page = output.read_text()
        assert page.rstrip().endswith("</html>")
        return int(page.partition("memory://author-")[2][0])
    unit = ROWS if kind == "matrix" else md.PCA(1).fit_transform(ROWS)
    if kind == "export":
        values = pd.read_csv(output)[["scores_0"]].to_numpy()
    else:
        values = xr.open_zarr(output, **storage)["X" if kind == "matrix" else "scores"].to_numpy()
    author = round(values[0, 0] / unit[0, 0])
    assert_allclose(values, author * unit)
    if kind == "result":
        assert_allclose(md.load(output, **storage).transform(author * ROWS), values)
    return author


@contextmanager
def running(function, *argument_lists):
    start_forkserver()
    processes = [PROCESSES.Process(target=function, args=each) for each in argument_lists]
    for process in processes:
        process.start()
    try:
        yield
        for process in processes:
            process.join()
        assert {process.exitcode for process in processes} == {0}
    finally:
        for process in processes:
            process.kill()


def compete(kind, author, rounds, together, outcomes, storage, environment):
    os.environ.update(environment)
    dask.config.set({"mvca.progress": False})
    for output, overwrite in rounds:
        together.wait()
        try:
            write(kind, output, author, overwrite, **storage)
            outcomes.put((author, None))
        except md.InputError as error:
            outcomes.put((author, str(error)))


def race(kind, outputs, **storage):
    """Have three processes write each new output at once, and then replace it at once."""
    rounds = [(output, overwrite) for output in outputs for overwrite in (False, True)]
    together, outcomes, authors = PROCESSES.Barrier(4), PROCESSES.Queue(), (1, 2, 3)
    shared = (rounds, together, outcomes, storage, dict(os.environ))
    with running(compete, *((kind, author, *shared) for author in authors)):
        for output, overwrite in rounds:
            together.wait(120)
            told = dict(outcomes.get(timeout=120) for _ in authors)
            winners = [author for author in authors if told[author] is None]
            assert overwrite or len(winners) == 1, told
            assert author_of(kind, output, **storage) in winners, told
            for refusal in filter(None, told.values()):
                assert "is being written by" in refusal or "Pass overwrite" in refusal


@pytest.mark.parametrize(
    ("kind", "n_outputs"),
    [
        *((kind, 3) for kind in ("result", "matrix", "export")),
        *(pytest.param(kind, 60, marks=pytest.mark.slow) for kind in ("result", "export")),
        pytest.param("report", 2, marks=pytest.mark.slow),
    ],
)
def test_racing_processes_leave_the_whole_output_of_a_winner(kind, n_outputs, tmp_path):
    outputs = [tmp_path / f"{number}-{NAMES[kind]}" for number in range(n_outputs)]
    race(kind, outputs)
    assert set(tmp_path.iterdir()) == set(outputs)
    assert not list(tmp_path.rglob(".*"))


def write_until_killed(kind, output):
    dask.config.set({"temporary-directory": output.parent})
    patch = pytest.MonkeyPatch()
    patch.setattr("mvca_dask._storage.folder.put_in_place", lambda *_: kill())
    patch.setattr("mvca_dask._storage.group.GroupWriter.commit", kill)
    write(kind, output, 1)


@pytest.mark.parametrize("kind", ["result", "matrix", "export"])
def test_a_dead_writer_bars_nobody_and_its_leftovers_are_cleared(kind, tmp_path):
    output = tmp_path / NAMES[kind]
    for author in (2, 3):
        assert in_a_process(write_until_killed, kind, output) == -signal.SIGKILL
        assert list(tmp_path.rglob(".mvca-lock-*"))
        with dask.config.set({"temporary-directory": tmp_path}):
            write(kind, output, author)
        assert author_of(kind, output) == author
        assert list(tmp_path.iterdir()) == [output]
        assert not [*tmp_path.rglob(".*"), *tmp_path.rglob("*.partial")]


def fit_with_a_pause(store, folder, meeting):
    pause = {3: lambda: (meeting.wait(120), meeting.wait(120))}
    between_iterations(pytest.MonkeyPatch(), pause)
    FITS["fcm"](checkpoint=folder).fit(store)


def test_a_second_fit_in_a_checkpoint_folder_is_refused(store, undisturbed, tmp_path):
    meeting = PROCESSES.Barrier(2)
    with running(fit_with_a_pause, (store, tmp_path, meeting)):
        meeting.wait(120)
        with pytest.raises(md.InputError, match=r"checkpoint in .* is being written by process \d"):
            FITS["fcm"](checkpoint=tmp_path).fit(store)
        meeting.wait(120)
    assert_same_fit(FITS["fcm"](checkpoint=tmp_path).fit(store), undisturbed("fcm"))
    assert {path.suffix for path in tmp_path.iterdir()} == {".npz"}

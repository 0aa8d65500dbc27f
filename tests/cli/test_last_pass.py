"""With --max-passes, the rows' results come from the fit's last read."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose

import mvca_dask as md
from mvca_dask._engine import reading
from mvca_dask._storage import results
from tests.estimators.simulated import mixtures

N_ROWS = 40_000


@pytest.fixture
def rows(tmp_path):
    rows = mixtures(N_ROWS, 12, 5)[0]
    zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(3000, 12))
    np.save(tmp_path / "mask.npy", np.arange(N_ROWS) % 11 > 0)
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield rows[np.arange(N_ROWS) % 11 > 0]
    assert not list(tmp_path.glob("scratch/*"))


@pytest.fixture
def n_read(monkeypatch):
    counts, read = [], reading._read

    def counting(source, rows, columns):
        counts.append((rows.stop - rows.start) * (not source.in_memory))
        return read(source, rows, columns)

    monkeypatch.setattr(reading, "_read", counting)
    return counts


def fit_and_check(run, command, name, rows):
    flags = "--mask mask.npy -k 4 --seed 0 --tol 0 --max-passes 3 -o out.zarr --export out.parquet"
    run(f"{command} x.zarr {flags}")
    model = md.load("out.zarr")
    bare = np.zeros((N_ROWS, 12))
    bare[np.load("mask.npy")] = rows
    expected = (model.predict if name == "labels" else model.transform)(bare)[np.load("mask.npy")]
    assert model.n_passes_ == 3
    assert_allclose(xr.open_zarr("out.zarr")[name][np.load("mask.npy")], expected, atol=1e-8)
    assert len(pd.read_parquet("out.parquet")) == N_ROWS


@pytest.mark.parametrize(
    ("command", "name"), [("kmeans", "labels"), ("fcm --m 1.5", "memberships"), ("nmf", "scores")]
)
def test_saving_reads_nothing(run, rows, n_read, command, name):
    fit_and_check(run, command, name, rows)
    # The matrix fits the cache, so the fit decodes it once.
    assert sum(n_read) == N_ROWS


def test_results_that_are_lost_are_found_again(run, rows, n_read, monkeypatch):
    monkeypatch.setattr(results, "_write_block", lambda folder, function, block: [block.stop])
    fit_and_check(run, "kmeans", "labels", rows)
    assert sum(n_read) == 3 * N_ROWS


def test_workers_leave_them_too(run, rows, two_workers):
    fit_and_check(run, f"kmeans --scheduler {two_workers.scheduler_address}", "labels", rows)

"""The report's scores against time. All the data is simulated."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._storage.result_reader import read_result
from mvca_dask.plot._scores import N_STEPS, over_time
from tests.report.test_report import ROWS, figures, report_on

DAYS = pd.date_range("2001-01-15", periods=60)


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def drawn(X, folder):
    """Return the panels for a saved PCA of X, and its scores."""
    md.PCA(2).fit(X).save(folder / "out.zarr", X)
    result = read_result(folder / "out.zarr")
    scores = result.rows["scores"]
    return over_time(scores, result.samples, "component"), scores.compute()


def ticks(axes):
    return {label.get_text(): label.get_position()[0] for label in axes[-1].get_xticklabels()}


def field(rows, times, **attributes):
    return xr.DataArray(rows, {"time": ("time", times, attributes)}, ("time", "place"), "t")


@pytest.mark.parametrize(
    ("calendar", "year", "length"), [("360_day", 2001, 360), ("noleap", 0, 365)]
)
def test_years_begin_where_their_calendar_says(tmp_path, calendar, year, length):
    days = 15.0 + 30 * np.arange(60)
    X = field(ROWS, days, units=f"days since {year:04}-01-01", calendar=calendar)
    axes, scores = drawn(X, tmp_path)
    assert_allclose(axes[1].lines[0].get_xydata(), np.c_[days, scores[:, 1]])
    expected = {f"{year + n:04}": n * length for n in range(1, 5)}
    assert ticks(axes) == pytest.approx(expected, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [None, ".csv", ".parquet"])
def test_a_frames_dates_are_put_in_order(tmp_path, suffix):
    order = np.random.default_rng(0).permutation(60)
    X = pd.DataFrame(ROWS, DAYS[order], list("abcdef"))
    if suffix:
        getattr(X, f"to_{suffix[1:]}")(X := tmp_path / f"table{suffix}")
    axes, scores = drawn(X, tmp_path)
    x, y = axes[0].lines[0].get_data()
    assert_allclose(y[order], scores[:, 0])
    assert ticks(axes) == pytest.approx({"2001-02": x[17], "2001-03": x[45]}, abs=(x[1] - x[0]) / 9)


@pytest.mark.slow
def test_a_stack_has_one_axis_of_time_and_masked_rows_are_gaps(tmp_path):
    field(ROWS[:30], np.arange(30), units="days since 2001-01-15").to_netcdf(tmp_path / "a.nc")
    field(ROWS[30:], 24 * np.arange(30), units="hours since 2001-02-14").to_netcdf(
        tmp_path / "b.nc"
    )
    keep = np.arange(60) // 10 != 2
    axes, scores = drawn(md.open_matrix(tmp_path / "*.nc")[keep], tmp_path)
    x, y = axes[0].lines[0].get_data()
    assert_array_equal(x, np.arange(60))
    assert_array_equal(np.isnan(y), ~keep)
    assert_allclose(y[keep], scores[:, 0])


@pytest.mark.slow
def test_many_rows_become_a_mean_and_a_range_within_the_budget():
    n = 2_000_000
    scores = da.random.default_rng(0).normal(size=(n, 3), chunks=(50_000, 3))
    X = field(np.broadcast_to(0.0, (n, 1)), np.arange(n), units="seconds since 2001-01-01")
    with dask.config.set({"mvca.memory": "40MB"}):
        ax = over_time(scores, md.open_matrix(X)._samples, "component")[2]
    steps = pd.Series(scores[:, 2].compute()).groupby((np.arange(n) / (n - 1) * N_STEPS).round())
    assert_allclose(ax.lines[0].get_ydata(), steps.mean(), atol=1e-12)
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {*steps.min(), *steps.max()}


@pytest.mark.slow
def test_the_members_of_an_ensemble_share_their_times(tmp_path):
    X = xr.DataArray(ROWS.reshape(3, 20, 6), {"time": DAYS[:20]}, ("member", "time", "place"))
    axes, scores = drawn(X, tmp_path)
    assert_allclose(axes[0].lines[0].get_ydata(), scores[:, 0].reshape(3, 20).mean(axis=0))


@pytest.mark.slow
def test_times_that_are_no_dates_keep_their_units(tmp_path):
    axes, _ = drawn(field(ROWS, np.arange(60), units="months since 1960-01-01"), tmp_path)
    assert axes[-1].get_xlabel() == "time (months since 1960-01-01)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [range(5, 65), DAYS[[0] * 60], [f"{1000 + i}-01" for i in range(60)], ["9999-99-99"] * 60],
)
def test_rows_without_a_span_of_time_get_no_figure(tmp_path, names):
    assert drawn(pd.DataFrame(ROWS, names), tmp_path)[0] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "title"), [(md.PCA(1), "Scores"), (md.FuzzyCMeans(2, random_state=0), "Memberships")]
)
def test_the_report_has_the_figure(tmp_path, model, title):
    page = report_on(model, pd.DataFrame(ROWS, DAYS), tmp_path)
    assert "2001-02" in figures(page)[f"{title} over time"]

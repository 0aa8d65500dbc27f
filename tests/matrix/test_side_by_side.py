"""Several variables as one matrix, against NumPy's `hstack` of them. The data is simulated."""

import tracemalloc

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md

pytestmark = pytest.mark.filterwarnings("ignore:.*([Zz]arr|Consolidated)")
slow = pytest.mark.slow
GRID = ("lat", "lon")


def weather(n_times=12, size=3):
    rng, dims = np.random.default_rng(0), ("time", *GRID)
    fields = {
        "u": (dims, rng.normal(size=(n_times, size, size)), {"units": "m/s"}),
        "p": (dims, rng.normal(size=(n_times, size, size)), {"units": "hPa"}),
        "q": (("time", "level", *GRID), rng.normal(size=(n_times, 2, size, size))),
    }
    coordinates = {"lat": np.arange(size) * 2.0, "lon": np.arange(size) + 0.5, "level": [850, 500]}
    return xr.Dataset(fields, {"time": pd.date_range("2001", periods=n_times), **coordinates})


def joined(data, names):
    return np.hstack([data[name].to_numpy().reshape(data.sizes["time"], -1) for name in names])


def assert_variances(matrix, expected):
    singular = np.linalg.svd(expected - expected.mean(axis=0), compute_uv=False)
    assert_allclose(md.PCA(2).fit(matrix).singular_values_, singular[:2])


@slow
@pytest.mark.parametrize("form", ["memory", "dask", "mixed", "netcdf", "zarr", "files"])
def test_every_kind_of_source(tmp_path, values_of, scheduler, form):
    source = data = weather()
    if form == "dask":
        source = data.assign(u=data.u.chunk(time=5), q=data.q.chunk(time=3, level=1))
    elif form == "mixed":
        source = data.assign(q=data.q.chunk(time=5))
    elif form == "netcdf":
        data.to_netcdf(source := tmp_path / "weather.nc")
    elif form == "zarr":
        data.to_zarr(source := tmp_path / "weather.zarr", encoding={"q": {"chunks": (12, 1, 1, 3)}})
    elif form == "files":
        data.isel(time=slice(5)).to_netcdf(path := tmp_path / "first.nc")
        source = [path, data.isel(time=slice(5, 8)), data.isel(time=slice(8, 12)).chunk(time=3)]
    matrix = md.open_matrix(source, variable=["u", "q"], features=GRID)
    assert_array_equal(values_of(matrix[::-2, 4:]), joined(data, "uq")[::-2, 4:])
    assert_array_equal(matrix.row_annotation("time"), data.time)
    assert_variances(matrix, joined(data, "uq"))


@slow
def test_the_columns_are_labelled():
    data = weather()
    matrix = md.open_matrix(data.assign(p=data.p.T), variable=["u", "p"], features=GRID)
    maps = matrix.unflatten_features(joined(data, "up")[0])
    xr.testing.assert_equal(maps, data[["u", "p"]].isel(time=0, drop=True).to_dataarray())
    about = md.open_matrix(data, variable=["u", "q"], features=GRID).feature_annotations
    assert list(about["variable"]) == ["u"] * 9 + ["q"] * 18
    assert_array_equal(about["level"], np.repeat([np.nan, 850, 500], 9))
    assert_array_equal(about["lat"], np.tile(np.repeat([0, 2, 4], 3), 3))


@slow
def test_masks_and_missing_values(values_of):
    data = weather()
    data.p[:, 0, 1], sea = np.nan, data.u[0].drop_vars("time") > 0
    expected, options = joined(data, "up"), {"variable": ["u", "p"], "features": GRID}
    matrix = md.open_matrix(data, dropna="columns", **options)
    assert_array_equal(values_of(matrix), np.delete(expected, 10, axis=1))
    matrix = md.open_matrix(data, mask=sea, **options)
    assert_array_equal(values_of(matrix), expected[:, np.tile(sea.to_numpy().ravel(), 2)])


@slow
def test_sparse_layers_beside_dense_scores(tmp_path, counts, values_of):
    cells = anndata.AnnData(sp.csr_matrix(counts), layers={"new": sp.csc_matrix(2 * counts)})
    cells.obsm["scores"], cells.obs["depth"] = counts[:, :2] - 1, counts.sum(axis=1)
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    expected = np.hstack([counts, 2 * counts, counts[:, :2] - 1])
    for source in (cells, path):
        matrix = md.open_matrix(source, variable=["X", "layers/new", "obsm/scores"])
        assert_array_equal(values_of(matrix), expected)
        assert list(matrix.feature_names[[0, 13, 25]]) == ["X 0", "layers/new 1", "obsm/scores 1"]
        assert_array_equal(matrix.row_annotation("depth"), counts.sum(axis=1))
        assert_variances(matrix, expected)


@slow
def test_a_file_of_maps_for_each_day_gives_a_row(tmp_path, values_of):
    data = weather(3)
    for day in range(3):
        data.isel(time=day).to_netcdf(tmp_path / f"{day}.nc")
    matrix = md.open_matrix(tmp_path, variable=["u", "p"])
    assert_array_equal(values_of(matrix), joined(data, "up"))
    model = md.PCA(1).fit(matrix)
    assert_allclose(model.transform(tmp_path), model.transform(joined(data, "up")))


@slow
@pytest.mark.parametrize("along_time", ["u", "p", "up"])
def test_stores_that_are_chunked_along_time_hold_a_small_budget(tmp_path, along_time):
    data = weather(1000, 32)[["u", "p"]]
    chunks = {n: {"chunks": (1000, 1, 32) if n in along_time else (25, 32, 32)} for n in "up"}
    data.to_zarr(path := tmp_path / "weather.zarr", encoding=chunks)
    matrix = md.open_matrix(path, variable=["u", "p"], features=GRID)
    matrix[:2].column_stats()  # Compiles the kernels.
    with dask.config.set({"mvca.memory": 12 * 2**20}):
        tracemalloc.start()
        means = matrix.column_stats()["mean"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_allclose(means, joined(data, "up").mean(axis=0))
    assert peak < 12 * 2**20


def in_pascals(data):
    return data.assign(p=(100 * data.p).assign_attrs(units="Pa"))


@slow
def test_each_variable_of_a_stack_is_put_in_the_first_units(values_of):
    data = weather()
    parts = [data.assign(p=data.p.drop_attrs()), data, in_pascals(data)]
    matrix = md.open_matrix(parts, variable=["u", "p"], features=GRID)
    assert_allclose(values_of(matrix), np.tile(joined(data, "up"), (3, 1)))


@slow
@pytest.mark.parametrize("names", ["up", "upq"])
def test_new_data_for_a_saved_model(tmp_path, names):
    data, options = weather(), {"variable": list(names), "features": GRID}
    md.PCA(2).fit(md.open_matrix(data, **options)).save(path := tmp_path / "model.zarr")
    model, values = md.load(path), joined(data, names)
    expected = (values - values.mean(axis=0)) @ model.components_.T
    for new in (data, values, data.transpose("lon", "time", ...), in_pascals(data)):
        assert_allclose(model.transform(new), expected)
    swapped = data.assign(u=data.u.assign_attrs(units="hPa"), p=data.p.assign_attrs(units="m/s"))
    refused = {
        "no known factor": swapped,
        "their units": md.open_matrix(in_pascals(data), **options),
        "'lat' differs": data.isel(lat=[2, 1, 0]),
        "no numeric variable 'p'": data.drop_vars("p"),
    }
    if "q" in names:
        refused["'level' differs"] = data.isel(level=[1, 0])
    for reason, new in refused.items():
        with pytest.raises(md.InputError, match=reason):
            model.transform(new)


def test_variables_that_cannot_be_joined():
    data = weather(3).drop_vars(["time", "lat"])
    for names, reason in {(): "different arrays", ("u", "u"): "different", 3: "must name"}.items():
        with pytest.raises(md.InputError, match=reason):
            md.open_matrix(data, variable=names)
    with pytest.raises(md.InputError, match=r"\(time, lat\) rows and p has 3×3 \(lat, time\)"):
        md.open_matrix(data.assign(p=data.p.transpose("lat", ...)), variable=["u", "p"])

"""Climate modes of real fields, against xeofs."""

import netCDF4  # noqa: F401  (it warns if it is first imported inside a test)
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import mvca_dask as md

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::xeofs")]
GRID = ("latitude", "longitude")


def field_of(path, name):
    with xr.open_dataset(path, decode_times=False) as file:
        return file[name].squeeze(drop=True).load()


def area_of(field):
    return np.cos(np.deg2rad(field.latitude)).clip(0)


def eofs(fields, scale):
    xeofs = pytest.importorskip("xeofs")
    peer = xeofs.single.EOF(n_modes=3, use_coslat=True, standardize=scale, solver="full")
    return peer.fit(fields, "time")


def assert_same_modes(model, matrix, peer, tol=1e-6):
    """Return the signs that turn the peer's modes into the model's."""
    assert_allclose(model.explained_variance_ratio_, peer.explained_variance_ratio(), rtol=tol)
    assert_allclose(model.explained_variance_, peer.explained_variance(), rtol=tol)
    scores, theirs = np.asarray(model.transform(matrix)), peer.scores().values.T
    signs = np.sign(np.vecdot(scores.T, theirs.T))
    assert_allclose(scores, theirs * signs, atol=tol * np.abs(theirs).max())
    return signs[:, None, None]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("file", "name"), [("hgt_djf.nc", "z"), ("sst_ndjfm_anom.nc", "sst")])
def test_area_weights_are_xeofs(real_data, file, name, scale):
    field = field_of(path := real_data / "climate" / file, name)
    matrix = md.open_matrix(path, variable=name, features=GRID, dropna="columns")
    model = md.PCA(3, scale=scale).fit(matrix, feature_weight=area_of(field))
    signs = assert_same_modes(model, matrix, peer := eofs(field, scale))
    maps = matrix.unflatten_features(model.components_)
    assert_allclose(maps, peer.components().transpose("mode", *GRID) * signs, atol=1e-6)


@pytest.mark.parametrize("solver", ["tall", "wide", "krylov"])
@pytest.mark.parametrize("latitudes", ["float32", "float64"])
def test_a_pole_is_reconstructed_in_metres(real_data, solver, latitudes):
    field = field_of(real_data / "climate/hgt_djf.nc", "z").sortby("latitude", ascending=False)
    field = field.astype("float32").assign_coords(latitude=field.latitude.astype(latitudes))
    assert field.latitude[0] == 90
    matrix = md.open_matrix(field, features=GRID)
    model = md.PCA(3, scale=True, solver=solver, random_state=0)
    scores = model.fit_transform(matrix, feature_weight=area_of(field))
    assert_allclose(model.explained_variance_ratio_, [0.296, 0.234, 0.102], atol=5e-4)
    rows, terms = field.values.reshape(65, -1).astype(float), np.column_stack([scores, [1] * 65])
    expected = terms @ np.linalg.lstsq(terms, rows)[0]
    assert_allclose(model.inverse_transform(scores), expected, atol=2e-3)


def test_a_negative_cosine_at_the_pole_is_refused_with_its_remedy(real_data):
    field = field_of(real_data / "climate/hgt_djf.nc", "z")
    with pytest.raises(md.InputError, match=r"clip\(0\)"):
        md.PCA(3).fit(
            md.open_matrix(field, features=GRID), feature_weight=np.cos(np.deg2rad(field.latitude))
        )


def test_two_variables_and_their_maps(real_data, scheduler, tmp_path):
    z = field_of(real_data / "climate/hgt_djf.nc", "z")
    # The zonal wind follows the heights' gradient, and is in other units.
    fields = xr.Dataset({"z": z, "u": -z.differentiate("latitude") / 50})
    fields.drop_encoding().to_netcdf(tmp_path / "both.nc")

    both = md.open_matrix(tmp_path / "both.nc", variable=["z", "u"], features=GRID)
    model = md.PCA(3, scale=True).fit(both, feature_weight=area_of(fields))
    scores = model.transform(both)
    slopes = both.unflatten_features(both.regress(scores))
    correlations = both.unflatten_features(both.correlate(scores))

    signs = assert_same_modes(model, both, peer := eofs([fields.z, fields.u], scale=True))
    series = peer.scores().drop_vars("time")
    for name, field in fields.drop_vars("time").items():
        slope = xr.cov(series, field, "time") / series.var("time", ddof=1)
        assert_allclose(
            slopes.sel(variable=name), slope * signs, atol=1e-6 * abs(slope).max().item()
        )
        correlation = xr.corr(series, field, "time")
        assert_allclose(correlations.sel(variable=name), correlation * signs, atol=1e-6)

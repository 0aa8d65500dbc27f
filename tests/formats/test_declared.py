"""Units, calendars, valid ranges and axes mean what a file declares, in every format."""

import json
import warnings

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask import InputError, open_matrix
from mvca_dask._formats.netcdf import netCDF4
from mvca_dask._matrix.units import ratio
from mvca_dask._storage.convert import convert

VALUES = np.random.default_rng(0).random((4, 3))


def field(values=VALUES, units=None, time=(0, 31, 59, 90), clock=None, level=(1, 2, 3), of=None):
    coordinates = {
        "time": ("time", list(time), clock or {}),
        "level": ("level", np.asarray(level), {"units": of} if of else {}),
    }
    return xr.DataArray(values, coordinates, name="v", attrs={"units": units} if units else {})


def written(folder, *fields):
    for number, one in enumerate(fields):
        one.to_netcdf(folder / f"{number}.nc")
    return [folder / f"{number}.nc" for number in range(len(fields))]


def as_earlier(model):
    model._recipe = model._recipe.noting(reading=1, units=None)
    return model


@pytest.mark.parametrize(
    ("units", "to", "factor"),
    [
        ("degrees_Celsius", "°C", 1),
        ("deg C", "degC", 1),
        ("Kelvin", "degK", 1),
        ("kg m-2 s-1", "kg/m^2/s", 1),
        ("kg/(m² s)", "kg m**-2 s**-1", 1),
        ("ms-1", "m s-1", 1),
        ("PSU", "1e-3", 1),
        ("Counts", "count", 1),
        ("kBq/cc", "Bq/ML", 1000),
        ("Micrometers", "nm", 1000),
        ("µm", "Nanometers", 1000),
        ("millibars", "Pa", 100),
        ("days", "hours", 24),
        ("mm/s", "mm d-1", 86400),
        ("1", "%", 100),
        ("kg/kg", "g/kg", 1000),
        ("K", "degC", None),
        ("mm/day", "kg m-2 s-1", None),
        ("log10(g)", "log10(mg)", None),
        ("1e-3", "1", None),
    ],
)
def test_units_are_read_in_their_usual_spellings(units, to, factor):
    assert ratio(units, to) == factor


def test_values_are_converted_in_a_stack_and_for_a_saved_model(tmp_path, stored):
    paths = written(tmp_path, field(units="hPa"), field(100 * VALUES, "Pa"), field())
    assert_allclose(stored(paths), np.vstack([VALUES] * 3))
    md.PCA(2).fit(paths[0]).save(tmp_path / "model.zarr")
    model = md.load(tmp_path / "model.zarr")
    convert(paths[1], tmp_path / "converted.zarr")
    pascals = field(100 * VALUES, "Pa")
    pascals.to_zarr(tmp_path / "x.zarr", consolidated=False)
    pascals.to_netcdf(tmp_path / "x.h5", engine="netcdf4")
    for source in (
        paths[1],
        pascals,
        *(tmp_path / n for n in ("converted.zarr", "x.zarr", "x.h5")),
    ):
        assert_allclose(model.transform(source), model.transform(VALUES))
    with pytest.raises(InputError, match="their units, 'Pa' and 'hPa'"):
        model.transform(open_matrix(paths[1]))
    assert_allclose(as_earlier(model).transform(paths[:2])[4:], model.transform(100 * VALUES))


def test_kelvins_and_degrees_celsius_are_not_mixed(tmp_path):
    paths = written(tmp_path, field(), field(units="K"), field(units="degC"))
    with pytest.raises(InputError, match=r"2\.nc are in 'degC' and those of .*1\.nc in 'K'"):
        open_matrix(paths)
    with pytest.raises(InputError, match=r"'degC' .* 'K'"):
        md.PCA(2).fit(paths[1]).transform(paths[2])


def test_coordinates_are_compared_and_joined_in_one_unit(tmp_path):
    model = md.PCA(2).fit(first := field(level=[410, 550, 670], of="nm", clock={"units": "days"}))
    same = field(level=np.float32([0.41, 0.55, 0.67]), of="µm", clock={"units": "hours"})
    assert_allclose(model.transform(same), model.transform(VALUES))
    for units in ("µm", "hPa"):
        with pytest.raises(InputError, match="'level' differs"):
            model.transform(field(level=[410, 550, 670], of=units))
    times = open_matrix(written(tmp_path, first, same)).unflatten(np.zeros(8)).time
    assert_allclose(times, np.r_[first.time, first.time / 24])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("days since 1850-01-01", "noleap"), ("days since 2015-01-01", "360_day")),
        (("days since 2015-01-01", "noleap"), ("days since 2015-01-01", "360_day")),
        (("days since 2015-01-01", "standard"), ("days since 2016-01-01", "noleap")),
        (("days since 1850-01-01", "noleap"), ("hours since 2015-01-01", "365_day")),
        (("days since 0001-01-01", "standard"), ("days since 2015-01-01", "gregorian")),
        (("days since 2001-01-01", "gregorian"), ("days since 2015-01-01", "proleptic_gregorian")),
    ],
)
def test_each_file_of_a_stack_keeps_its_dates(tmp_path, first, second):
    paths = written(
        tmp_path, *(field(clock={"units": u, "calendar": c}) for u, c in (first, second))
    )
    with warnings.catch_warnings(action="ignore"):
        dates = [
            str(d) for clock in (first, second) for d in netCDF4.num2date([0, 31, 59, 90], *clock)
        ]
    model = md.PCA(2).fit(paths)
    model.export(tmp_path / "out.parquet", paths)
    assert list(map(str, pd.read_parquet(tmp_path / "out.parquet").time)) == dates


@pytest.mark.parametrize(
    "clock",
    [
        {"units": "months since 1960-01-01"},
        {"units": "days since 0000-01-01"},
        {"units": "days since 2000-01-01", "calendar": "martian"},
        {"units": "days since the start"},
    ],
)
def test_times_that_cannot_be_decoded_bar_nothing(tmp_path, clock):
    paths = written(tmp_path, field(clock=clock), field(clock={"units": "days since 2001-01-01"}))
    model = md.PCA(2).fit(paths[0])
    assert_array_equal(open_matrix(paths[0]).unflatten(np.zeros(4)).time, [0, 31, 59, 90])
    model.save(tmp_path / "model.zarr", paths[0])
    for suffix in ("csv", "nc", "h5ad"):
        model.export(tmp_path / f"out.{suffix}", paths[0])
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert {name: file["time"].getncattr(name) for name in clock} == clock
    times = open_matrix(paths).unflatten(np.zeros(8)).time.values
    assert list(times[[1, 5]]) == [f"31 {clock['units']}", "2001-02-01 00:00:00"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"valid_range": [1, 9], "scale_factor": 0.5},
        {"valid_min": 2, "missing_value": [5, 7]},
        {"valid_max": 8, "_Unsigned": "true", "add_offset": 3.0},
    ],
)
def test_zarr_and_hdf5_are_masked_as_netcdf4_masks(tmp_path, stored, attributes):
    packed = np.arange(-1, 11, dtype="i2").reshape(4, 3)
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension(*dim) for dim in (("a", 4), ("b", 3))]
        file.createVariable("v", "i2", dims)[:] = packed
        file["v"].setncatts(attributes)
        expected = file["v"][:].astype(float).filled(np.nan)
    zarr.create_array(tmp_path / "x.zarr", data=packed, attributes=attributes)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("v", data=packed).attrs.update(attributes)
    for name in ("x.nc", "x.zarr", "x.h5"):
        assert_array_equal(stored(tmp_path / name), expected)


def test_an_earlier_model_ignores_a_range_as_its_fit_did(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, attributes={"valid_max": 0.5})
    model = as_earlier(md.PCA(2).fit(VALUES))
    assert_allclose(model.transform(tmp_path / "x.zarr"), model.transform(VALUES))


@pytest.mark.parametrize("chunks", [None, {}])
def test_an_undecoded_xarray_is_read_as_the_decoded_one(tmp_path, stored, chunks):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 1.0, "_FillValue": -99}
    field().where(VALUES > 0.1).to_netcdf(path := tmp_path / "x.nc", encoding={"v": packing})
    with xr.open_dataset(path, mask_and_scale=False, chunks=chunks) as raw:
        assert_array_equal(stored(raw), expected := xr.load_dataarray(path))
        scaled = (raw.v * 0.01 + 1).where(raw.v != -99).assign_attrs(raw.v.attrs)
        assert_allclose(stored(scaled), expected)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_level_may_lie_deep_in_its_image(real_data, stored, version):
    image = np.load(real_data / "written/ngff.npy")
    path = real_data / f"written/ngff{version}.ome.zarr"
    for source in (path, path / "scale0/image"):
        assert_array_equal(stored(source), image.reshape(len(image), -1).T)


def add_image(group, values, version="0.4"):
    levels = {"full/data": values, "half/data": values[..., ::2]}
    datasets = [{"path": f"./{path}"} for path in levels]
    pyramid = {"version": version, "axes": list("cyx"), "datasets": datasets}
    group.attrs["multiscales"] = [pyramid]
    for path, level in levels.items():
        group.create_array(path, data=level)


def test_a_series_is_read_without_its_segmentations(tmp_path, rng, stored):
    root = zarr.create_group(tmp_path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    add_image(root.create_group("0"), image := rng.random((3, 4, 6)))
    add_image(root.create_group("0/labels/cells"), np.ones((1, 4, 6), int))
    for source in (tmp_path, tmp_path / "0", tmp_path / "0/full/data"):
        assert_array_equal(stored(source), image.reshape(3, -1).T)
    assert open_matrix(tmp_path / "0/labels/cells").shape == (24, 1)


def test_an_unknown_version_of_ome_zarr_is_refused(tmp_path, rng):
    add_image(zarr.create_group(tmp_path), image := rng.random((3, 4, 6)), "0.10")
    for source in (tmp_path, tmp_path / "full/data"):
        with pytest.raises(InputError, match=r"OME-Zarr 0\.10"):
            open_matrix(source)
    model = as_earlier(md.PCA(2).fit(image))
    assert_allclose(model.transform(tmp_path), model.transform(image))


def scan(path, step=1, unit="sec", **sidecar):
    image = nibabel.Nifti1Image(np.arange(24, dtype="i2").reshape(2, 2, 2, 3) ** 2, np.eye(4))
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = step
    nibabel.save(image, path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


@pytest.mark.parametrize("slope", [0, np.nan, np.inf, -2])
def test_any_slope_is_read_as_nibabel_reads_it(tmp_path, stored, slope):
    with scan(path := tmp_path / "x.nii").open("r+b") as file:
        file.seek(nibabel.Nifti1Header.template_dtype.fields["scl_slope"][1])
        file.write(np.float32([slope, 5]).tobytes())
    assert_array_equal(stored(path), nibabel.load(path).get_fdata().reshape(8, 3))


def test_scans_are_stacked_by_their_units_of_time_and_activity(tmp_path, stored):
    first = scan(tmp_path / "a.nii", 0.8, Units="Bq/mL")
    values = stored([first, scan(tmp_path / "b.nii", 800, "msec", Units="kBq/mL")])
    assert_allclose(values[8:], 1000 * values[:8])
    assert open_matrix([first, scan(tmp_path / "no_step.nii")]).shape == (16, 3)
    with pytest.raises(InputError, match="'frame_time' differs"):
        open_matrix([first, scan(tmp_path / "c.nii", 3)])

"""netCDF files read as the netCDF4 library reads them."""

import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import InputError, open_matrix
from mvca_dask._formats.netcdf import netCDF4

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def create(file, dtype, shape=(4, 3), name="v", **options):
    for dim, size in zip("ab", shape, strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    variable = file.createVariable(name, dtype, ("a", "b"), **options)
    variable.set_auto_maskandscale(False)
    return variable


def as_netcdf4_reads(path):
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset(path) as file:
        return np.ma.filled(file["v"][:].astype(float), np.nan)


@settings(max_examples=80)
@given(data=st.data())
def test_any_packing_and_masking(tmp_path_factory, stored, data):
    form = data.draw(st.sampled_from(["NETCDF4", *CLASSIC]))
    kinds = ["i2", "i4", "f4", "f8", *(["u2", "u4", "i8", ">i2", ">f4"] * (form == "NETCDF4"))]
    dtype = np.dtype(data.draw(st.sampled_from(kinds)))
    native = dtype.newbyteorder("=")
    unsigned = dtype.kind == "i" and dtype.itemsize < 8 and data.draw(st.booleans())
    values = (np.arange(12).reshape(4, 3) - 3 * (dtype.kind != "u")).astype(native)
    optional = {
        "scale_factor": st.sampled_from([np.float32(0.5), 0.01, np.int64(2)]),
        "add_offset": st.sampled_from([np.float32(3), -273.15]),
        "missing_value": st.sampled_from([native.type(2), np.array([1, 4], native), "none"]),
        "valid_range": st.sampled_from([np.array([1, 5], native), [0.1, 3.3], np.int16([1, 2, 3])]),
        "valid_min": st.just(native.type(2)),
        "valid_max": st.sampled_from([native.type(4), "large"]),
    }
    attributes = data.draw(st.fixed_dictionaries({}, optional=optional))
    path = tmp_path_factory.mktemp("nc") / "x.nc"
    with netCDF4.Dataset(path, "w", format=form) as file:
        fill = data.draw(st.sampled_from([None, 3, -2 if dtype.kind != "u" else 0]))
        endian = "big" if dtype.byteorder == ">" else "native"
        variable = create(file, dtype, fill_value=fill, endian=endian)
        variable.setncatts(attributes | ({"_Unsigned": "true"} if unsigned else {}))
        # The last row is never written, but for `_Unsigned`, on which netCDF4's versions differ.
        variable[: 3 + unsigned] = values[: 3 + unsigned]
    try:
        expected = as_netcdf4_reads(path)
    except (TypeError, OverflowError):  # It cannot always make a fill value for `_Unsigned`.
        assert unsigned
        reject()
    assert_allclose(stored(path), expected, rtol=1e-6)


def test_cells_never_written_are_missing_but_every_byte_is_a_value(tmp_path, stored):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        create(file, "i2")[0] = [1, 2, 3]
        create(file, "u1", name="image")[:] = 255
    assert_array_equal(stored(path, variable="v"), [[1, 2, 3]] + [[np.nan] * 3] * 3)
    assert (stored(path, variable="image") == 255).all()


def test_odd_members_and_attributes_bar_nothing(tmp_path, stored):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        create(file, "f8")[:] = 1
        file["v"].setncatts({"coordinates": np.int32([1, 2]), "bounds": 3, "scale_factor": "n/a"})
        ragged = create(file, file.createVLType("i4", "ragged_t"), name="ragged")
        ragged[0, 0] = np.int32([1, 2])
        create(file, file.createCompoundType(np.dtype("f4,i4"), "pair_t"), name="pairs")
        file.createVariable("title", "S1", ("b",))[:] = list("abc")
        file.createVariable("gains", "i2", ("b",)).scale_factor = [1.0, 2.0, 3.0]
        labels = file.createVariable("b", "i4", ("b",))
        labels[:] = [0, 180, 270]
        labels.valid_range = [-180, 180]
    assert (stored(path) == 1).all()
    assert open_matrix(path).unflatten_features([1, 2, 3]).b.values.tolist() == [0, 180, 270]
    with pytest.raises(InputError, match=r"\(gains\): its scale_factor .* several numbers"):
        open_matrix(path, variable="gains")


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_names_are_given_though_netcdf_3_spells_them_in_characters(tmp_path, form):
    names = ["Oslo", "Tromsø", "A"]
    field = xr.DataArray(np.ones((2, 3)), {"station": names}, ("time", "station"), "v")
    field.to_netcdf(tmp_path / "x.nc", format=form)
    assert list(open_matrix(tmp_path / "x.nc").feature_names) == names


def test_a_groups_own_coordinate_hides_its_parents(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        for group, start in ((file, 0), (file.createGroup("a1"), 10)):
            create(group, "f4")[:] = 1
            group.createVariable("b", "f4", ("b",))[:] = start + np.arange(3)
    assert open_matrix(path, variable="a1/v").unflatten_features([1, 2, 3]).b[0] == 10


@pytest.mark.parametrize("form", CLASSIC)
@pytest.mark.parametrize(("rows", "others"), [(4, 0), (4, 1), (None, 0), (None, 1)])
def test_a_classic_file_that_lacks_any_of_its_values_is_refused(
    tmp_path, stored, form, rows, others
):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=form) as file:
        file.history = "a long header " * 9
        for name in ["w"] * others + ["v"]:
            create(file, "i2", (rows, 3), name)[:] = np.full((4, 3), 0x0101)
    assert (stored(path, variable="v") == 0x0101).all()
    content = path.read_bytes()
    end = content.rindex(b"\1\1") + 2
    path.write_bytes(content[:end])
    assert (stored(path, variable="v") == 0x0101).all()
    path.write_bytes(content[: end - 1])
    with pytest.raises(InputError, match="cut short"):
        open_matrix(path, variable="v")


def test_a_variable_in_hand_keeps_its_mask(tmp_path, stored):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        create(file, "i2")[:2] = 7
    with netCDF4.Dataset(path) as file:
        assert_array_equal(stored(file["v"]), as_netcdf4_reads(path))

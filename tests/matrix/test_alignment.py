"""Masks and weights are taken by position, so labels that contradict it are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.opening import as_matrix

FRAME = pd.DataFrame(np.arange(12.0).reshape(4, 3), list("pqrs"), list("abc"))
FIELD = xr.DataArray(
    np.arange(24.0).reshape(2, 3, 4),
    {"time": [0, 1], "lat": [-0.1, 0, 0.1], "lon": [0, 90, 180, 270]},
)
MAPS = ("lat", "lon")
SEA = FIELD.isel(time=0, drop=True) > 2


def test_a_mask_whose_latitudes_run_the_other_way():
    with pytest.raises(InputError, match=r"place 0 of 'lat' it has 0\.1, .* has -0\.1"):
        open_matrix(FIELD, features=MAPS, mask=SEA[::-1])


def test_a_mask_on_another_grid():
    with pytest.raises(InputError, match="'lon' it has -180"):
        open_matrix(FIELD, features=MAPS, mask=SEA.assign_coords(lon=SEA.lon - 180))


def test_a_mask_in_single_precision_and_transposed(values_of):
    mask = SEA.assign_coords(lat=SEA.lat.astype(np.float32) + 1e-12).T
    assert_array_equal(values_of(open_matrix(FIELD, features=MAPS, mask=mask))[0], range(3, 12))


def test_a_file_that_lies_the_other_way_round(tmp_path):
    np.save(path := tmp_path / "genes_by_cells.npy", FRAME.T)
    with pytest.raises(InputError, match=r"4 features.*expecting 3.*--features 0"):
        as_matrix(path, open_matrix(FRAME)._recipe)


def test_rows_in_another_order():
    with pytest.raises(InputError, match=r"The mask .* 's', where the matrix has 'p'"):
        open_matrix(FRAME, mask=FRAME.a[::-1] > 1)
    with pytest.raises(InputError, match="weights is not in the matrix's order"):
        open_aligned(FRAME.a[::-1], open_matrix(FRAME), "weights", n_columns=1)


def test_columns_in_another_order(tmp_path):
    (path := tmp_path / "scale.csv").write_text("c,b,a\n7,1,2\n")
    with pytest.raises(InputError, match=r"feature_scale .* 'c', where the matrix has 'a'"):
        open_matrix(FRAME, feature_scale=path)
    with pytest.raises(InputError, match="feature_scale"):
        open_matrix(FRAME, mask=[1, 0, 1], feature_scale=pd.Series({"c": 1, "a": 2}))
    with pytest.raises(InputError, match="weights"):
        open_aligned(FRAME[["b", "a", "c"]], open_matrix(FRAME), "weights", n_columns=3)


@pytest.mark.parametrize("names", [list("abc"), list("xyz"), None])
def test_the_same_names_or_unrelated_ones_go_by_position(names, values_of):
    matrix = open_matrix(FRAME, feature_scale=pd.Series([1, 2, 3], names))
    assert_array_equal(values_of(matrix), FRAME * [1, 2, 3])

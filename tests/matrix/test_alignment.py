"""Masks and weights are taken by position, so labels that contradict it are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix
from mvca_dask._matrix.aligned import match_columns, open_aligned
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


SQUARE = FRAME[:3]


@pytest.mark.parametrize("labels", [list("abc"), [400, 410, 420], pd.RangeIndex(3)])
def test_the_labels_of_a_mask_choose_the_side_of_a_square_matrix(labels, values_of):
    frame = SQUARE.set_axis(labels, axis=1)
    by_columns, by_rows = frame.iloc[0] > 0, frame.iloc[:, 0] > 0
    assert_array_equal(values_of(open_matrix(frame, mask=by_columns)), frame.iloc[:, 1:])
    for mask in (by_rows, by_columns.to_numpy()):
        assert_array_equal(values_of(open_matrix(frame, mask=mask)), frame[1:])
    with pytest.raises(InputError, match="not in the matrix's order"):
        open_matrix(frame, mask=by_columns[::-1])


def test_values_for_the_other_side_of_a_square_matrix():
    with pytest.raises(InputError, match="feature_scale has the labels of sample"):
        open_matrix(SQUARE, feature_scale=SQUARE.a)
    for weights, width in ((SQUARE.mean(), 1), (SQUARE.T, 3)):
        with pytest.raises(InputError, match="has the labels of feature"):
            open_aligned(weights, open_matrix(SQUARE), "weights", n_columns=width)


def test_default_labels_contradict_only_a_reordering_of_themselves():
    frame = FRAME.reset_index(drop=True)
    for rows, weights in ((frame, frame.a[::-1]), (frame[::-1], frame.a)):
        with pytest.raises(InputError, match="not in the matrix's order"):
            open_aligned(weights, open_matrix(rows), "weights", n_columns=1)
    for rows, weights in ((frame[1:], pd.Series([1, 2, 3])), (frame[:0:-1].values, frame.a[:0:-1])):
        assert open_aligned(weights, open_matrix(rows), "weights", n_columns=1).shape == (3, 1)


def test_names_that_agree_only_in_part():
    with pytest.raises(InputError, match="'z', where the matrix has 'c'"):
        open_matrix(FRAME, feature_scale=pd.Series([1, 2, 3], list("abz")))


def test_weights_for_the_kept_columns_or_in_a_matrix_of_their_own():
    matrix = open_matrix(FRAME, mask=[1, 0, 1])
    for weights in (FRAME[["c", "a"]], open_matrix(FRAME[::-1])):
        with pytest.raises(InputError, match="not in the matrix's order"):
            open_aligned(weights, matrix, "entry_weight", n_columns=2)


def test_given_components_are_checked_and_lose_the_masked_columns():
    features = open_matrix(FRAME, mask=[1, 0, 1])._recipe.features
    for start in (FRAME[:2], FRAME.loc[:"q", ["a", "c"]], [FRAME.iloc[0], FRAME.iloc[1]]):
        assert_array_equal(match_columns(start, features, "init"), [[0, 2], [3, 5]])
    for start in (FRAME.iloc[:2, ::-1], FRAME.iloc[0, ::-1], FRAME[["c", "a"]]):
        with pytest.raises(InputError, match="init is not in the matrix's order"):
            match_columns(start, features, "init")


def test_given_maps_are_flattened_by_the_names_of_their_axes():
    features = open_matrix(FIELD, features=MAPS)._recipe.features
    assert_array_equal(match_columns(FIELD.T, features, "H"), FIELD.values.reshape(2, 12))
    with pytest.raises(InputError, match="'lat'"):
        match_columns(FIELD[:, ::-1], features, "H")

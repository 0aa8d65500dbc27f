import pickle
from itertools import permutations

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import normalize

from mvca_dask import InputError, open_matrix
from mvca_dask._matrix.aligned import column_values, open_aligned
from mvca_dask._matrix.opening import as_matrix, open_like
from mvca_dask._matrix.recipe import (
    ChooseColumns,
    Log1p,
    Normalize,
    Preparation,
    ScaleColumns,
    steps_from_records,
)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scaling_equals_scikit_learns(counts, kind, norm, dtype):
    factors = np.arange(1.0, 13)
    steps = ScaleColumns(factors), Normalize(norm, 100.0), Log1p()
    scaling = pickle.loads(pickle.dumps(Preparation(steps)))
    given = kind(counts.astype(dtype))
    scaled = scaling(given)
    assert (type(scaled), scaled.dtype) == (type(given), given.dtype)
    expected = np.log1p(100 * normalize(counts * factors, norm))
    assert_allclose(sp.csr_array(scaled).toarray(), expected, rtol=4 * np.finfo(dtype).eps)
    assert_array_equal(sp.csr_array(given).toarray(), counts)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_a_bad_value_stays_in_its_place(kind):
    scaled = Normalize("l1")(kind(np.array([[1, np.nan, 3], [np.inf, 0, 2]])))
    assert_array_equal(sp.csr_array(scaled).toarray(), [[0.25, np.nan, 0.75], [np.inf, 0, 1]])


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_steps_in_any_order_equal_numpys(counts, kind):
    order = np.array([7, 2, 9, 0])
    counts[[0, 5, -1]] = 0
    for names in permutations(["scale", "normalize", "log", "choose"], 3):
        steps, expected = [], counts
        for name in names:
            factors = np.arange(1.0, expected.shape[1] + 1)
            step, expected = {
                "scale": (ScaleColumns(factors), expected * factors),
                "normalize": (Normalize("l2", 3.0), 3 * normalize(expected)),
                "log": (Log1p(), np.log1p(expected)),
                "choose": (ChooseColumns(order), expected.take(order, axis=1, mode="clip")),
            }[name]
            steps.append(step)
        prepare = Preparation(steps_from_records(step.to_record() for step in steps))
        assert_allclose(sp.csr_array(prepare(kind(counts))).toarray(), expected, rtol=1e-14)


def test_options_match_columns_as_the_methods_do(counts, values_of):
    frame = pd.DataFrame(counts).add_prefix("gene")
    by_option = open_matrix(frame, normalize="l1", log1p=True)
    by_method = open_matrix(frame).normalize("l1").log1p()
    for matrix, other in permutations([by_option, by_method]):
        reordered = as_matrix(frame.iloc[:, ::-1], matrix._recipe)
        assert_allclose(values_of(reordered), np.log1p(normalize(counts, "l1")))
        assert as_matrix(other, matrix._recipe) is other


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_the_steps_run_in_order(counts, values_of, scheduler, kind):
    counts[0, 3] = counts[9, 7] = np.nan
    keep = np.arange(31) > 0
    options = {"mask": keep, "feature_scale": np.arange(1, 13), "normalize": "l1", "log1p": True}
    scaled = (counts * np.arange(1, 13))[keep]
    by_rows = open_matrix(kind(counts), dropna="rows", **options)
    assert_allclose(values_of(by_rows), np.log1p(normalize(np.delete(scaled, 8, 0), "l1")))
    by_columns = open_matrix(kind(counts), dropna="columns", **options)
    assert_allclose(values_of(by_columns), np.log1p(normalize(np.delete(scaled, 7, 1), "l1")))


@pytest.mark.parametrize("lazy", [False, True])
def test_results_fold_back_with_masked_places_missing(rng, values_of, lazy):
    scan, mask = rng.random((4, 5, 3, 6)), rng.random((4, 5, 3)) > 0.5
    matrix = open_matrix(scan, mask=mask)
    rows, labels = values_of(matrix), np.arange(mask.sum(), dtype=np.uint8)
    if lazy:
        rows, labels = da.from_array(rows, (7, 2)), da.from_array(labels, 4)
    assert_array_equal(matrix.unflatten(rows), np.where(mask[..., None], scan, np.nan))
    folded = matrix.unflatten(labels)
    assert isinstance(folded.data, da.Array) == lazy
    assert_array_equal(folded.values[mask], np.arange(mask.sum()))
    assert set(folded.values[~mask]) == {-1}


def test_a_mask_finds_its_axes_by_name_or_shape(tmp_path, rng, values_of):
    field = xr.DataArray(rng.random((9, 3, 3)), dims=("time", "y", "x"))
    sea = xr.DataArray(np.triu(np.ones((3, 3))), dims=("y", "x"))
    np.save(tmp_path / "sea.npy", np.where(sea, 1, np.nan))
    for mask in (sea.T, tmp_path / "sea.npy"):
        matrix = open_matrix(field, features=("y", "x"), mask=mask)
        assert_array_equal(values_of(matrix), field.values[:, sea.values > 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": np.ones(5)}, r"shape 5, .*\(23\).*\(7\)"),
        ({"mask": np.zeros(23)}, "keeps nothing"),
        ({"features": 2}, "axis 2"),
        ({"features": (0, 1)}, "leave at least one"),
        ({"dropna": True}, "dropna must"),
        ({"dropna": "rows"}, "leaves none"),
        ({"normalize": "max"}, "normalize must"),
        ({"row_total": 5}, "no effect"),
        ({"normalize": "l1", "row_total": 0}, "positive"),
        ({"feature_scale": [1, 2]}, "each of the 7 columns"),
        ({"feature_scale": [np.nan] * 7}, "not finite"),
        ({"feature_scale": "duration"}, "BIDS sidecar"),
    ],
)
def test_bad_options(X, options, cause):
    X[:, 0] = np.nan
    with pytest.raises(InputError, match=cause):
        open_matrix(X, **options)


def test_a_recipe_prepares_a_raw_source_but_masks_no_rows(counts, values_of):
    counts[3, 2] = np.nan
    options = {"features": 0, "dropna": "columns", "normalize": "l2"}
    recipe = open_matrix(counts, mask=np.arange(12) < 6, **options)._recipe
    expected = normalize(np.delete(counts, 3, 0).T)
    assert_allclose(values_of(as_matrix(counts, recipe)), expected)
    assert_allclose(values_of(open_like(counts, recipe, mask=np.arange(12) > 9)), expected[10:])
    same = open_matrix(counts, **options)
    assert as_matrix(same, recipe) is same
    with pytest.raises(InputError, match="differ in the step 'normalize"):
        as_matrix(open_matrix(counts, features=0, dropna="columns"), recipe)
    with pytest.raises(InputError, match="X has 5 features, but PCA is expecting 31"):
        as_matrix(counts[:5], recipe, owner="PCA")


def test_a_recipe_finds_its_variable_and_axes_by_name(rng, values_of):
    field = xr.DataArray(rng.random((5, 2, 3)), {"x": [1, 2, 3]}, ("time", "y", "x"))
    dataset = xr.Dataset({"a": 2 * field, "b": field})
    recipe = open_matrix(dataset, variable="b", features=("y", "x"))._recipe
    flat = field.values.reshape(5, 6)
    for source in (dataset, field.transpose("x", "time", "y"), field.values, flat):
        assert_array_equal(values_of(as_matrix(source, recipe)), flat)
    with pytest.raises(InputError, match="coordinate 'x' differs"):
        as_matrix(field.isel(x=slice(None, None, -1)), recipe)
    with pytest.raises(InputError, match="shape 3×2"):
        as_matrix(field.values.transpose(0, 2, 1), recipe)


def test_named_columns_must_be_the_fits(X):
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    recipe = open_matrix(frame.assign(kind="t"), drop_columns=["kind"])._recipe
    for source in (frame, frame.assign(kind="u"), X[:, :2]):
        assert as_matrix(source, recipe).shape == (23, 2)
    with pytest.raises(InputError, match="same order"):
        as_matrix(frame[["b", "a"]], recipe)
    with pytest.raises(InputError, match="unseen at fit time:\n- c\n"):
        as_matrix(frame.rename(columns={"b": "c"}), recipe)


def test_sides_index_the_sources_rows(tmp_path, rng, values_of):
    scan, mask = rng.random((4, 5, 6)), rng.random((4, 5)) > 0.5
    scan[..., 2] = np.nan
    matrix = open_matrix(scan, mask=mask, dropna="columns", log1p=True)
    weights, entries = rng.random((4, 5)), rng.random((4, 5, 6))
    zarr.create_array(tmp_path / "w", data=weights.ravel(), chunks=(3,))
    for given in (weights, weights.ravel(), da.from_array(weights, 2), tmp_path / "w"):
        assert_array_equal(
            values_of(open_aligned(given, matrix, "w", n_columns=1))[:, 0], weights[mask]
        )
    for given in (entries, sp.csr_array(entries.reshape(20, 6)), np.delete(entries, 2, 2)):
        side = open_aligned(given, matrix, "entry_weight", n_columns=5)
        assert_array_equal(values_of(side), np.delete(entries[mask], 2, 1))
    kept = open_aligned(weights[mask], matrix, "w", n_columns=1)
    assert_array_equal(values_of(kept)[:, 0], weights[mask])
    with pytest.raises(InputError, match="source's 20 rows, those that are left out included"):
        open_aligned(weights[mask][1:], matrix, "w", n_columns=1)
    with pytest.raises(InputError, match="W must have 3 column"):
        open_aligned(np.ones((20, 2)), matrix, "W", n_columns=3)


def test_entry_weights_are_transposed_with_their_matrix(X, values_of):
    matrix = open_matrix(X, features=0)
    assert_array_equal(values_of(open_aligned(2 * X, matrix, "w", n_columns=23)), 2 * X.T)


def test_column_values_come_from_a_file_for_all_columns_or_the_kept(tmp_path, X):
    matrix = open_matrix(X[:, :3], mask=[True, False, True])
    (tmp_path / "w.txt").write_text("weight\n0.5\n9\n2\n")
    for given in (tmp_path / "w.txt", [0.5, 2]):
        assert column_values(given, matrix, "feature_weight").tolist() == [0.5, 2]

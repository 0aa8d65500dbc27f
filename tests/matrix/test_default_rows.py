"""A default fit uses the rows and columns that were meant, or is refused. Data is simulated."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md

LAYOUTS = {
    "v2": {"zarr_format": 2},
    "v3": {},
    "shards": {"shards": (40, 8)},
    "another fill": {"fill_value": 7},
}


def read(source, **options):
    return md.open_matrix(source, **options).to_dask().compute()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("unwritten", [np.s_[60:], np.s_[20:40], np.s_[60:, 4:], np.s_[:, 4:]])
def test_an_unfinished_store_is_refused(tmp_path, rng, layout, unwritten):
    X = rng.normal(100, 1, (80, 8))
    X[unwritten] = LAYOUTS[layout].get("fill_value", 0)
    zarr.create_array(path := tmp_path / "x", data=X, chunks=(20, 4), **LAYOUTS[layout])
    with pytest.raises(md.InputError, match=r"unfinished.* absent.*strict=False"):
        md.PCA(2).fit(path)
    assert_array_equal(read(path, strict=False), X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("empty", [np.s_[55:], np.s_[:21], np.s_[:, 3:], np.s_[35:, 4:]])
def test_empty_background_is_read(tmp_path, rng, layout, empty):
    X = rng.normal(100, 1, (80, 8))
    X[empty] = LAYOUTS[layout].get("fill_value", 0)
    zarr.create_array(path := tmp_path / "x", data=X, chunks=(20, 4), **LAYOUTS[layout])
    assert_array_equal(read(path), X)


def test_scattered_zeros_do_not_excuse_absent_rows(tmp_path, rng):
    X = rng.poisson(0.3, (80, 8))
    X[:, 0], X[60:] = 1, 0
    zarr.create_array(tmp_path / "x", data=X, chunks=(20, 4))
    with pytest.raises(md.InputError, match="unfinished"):
        read(tmp_path / "x")


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
def test_an_unfinished_sparse_store_is_refused(tmp_path, rng, part):
    X = sp.csr_matrix(rng.poisson(2, (80, 8)))
    anndata.io.write_elem(zarr.create_group(tmp_path / "x"), "X", X)
    assert_array_equal(read(tmp_path / "x").toarray(), X.toarray())
    zarr.open_array(tmp_path / "x/X" / part)[:] = 0  # Zarr then stores no chunk.
    with pytest.raises(md.InputError, match=f"{part}.* absent"):
        read(tmp_path / "x")


def test_what_a_row_is_follows_the_features(tmp_path, rng):
    field = rng.normal(100, 1, (12, 5, 6))
    field[:, 0], field[8:] = 0, 0  # Land, and months that were never written.
    zarr.create_array(tmp_path / "x", data=field, chunks=(4, 5, 6))
    with pytest.raises(md.InputError, match="unfinished"):
        read(tmp_path / "x", features=(1, 2))


def test_chunks_that_are_stored_or_read_as_missing_need_no_excuse(tmp_path, rng):
    X = rng.normal(100, 1, (80, 8))
    X[60:] = 0
    options = {"chunks": (20, 4), "shards": (40, 8), "config": {"write_empty_chunks": True}}
    zarr.create_array(tmp_path / "full", shape=X.shape, dtype="f8", **options)[:] = X
    assert_array_equal(read(tmp_path / "full"), X)
    X[60:] = np.nan
    zarr.create_array(tmp_path / "gaps", data=X, chunks=(20, 4), fill_value=np.nan)
    assert_array_equal(read(tmp_path / "gaps", dropna="rows"), X[:60])


SERIALS = {
    "one missing": lambda rng: np.delete(np.arange(1, 502), 17),
    "one blank": lambda rng: np.where(np.arange(500) == 9, np.nan, np.arange(500)),
    "one twice": lambda rng: np.r_[1:100, 99:400],
    "a tenth kept": lambda rng: np.sort(rng.choice(5000, 500, replace=False)),
    "shuffled": lambda rng: rng.permutation(5000) + 70_000,
    "by site": lambda rng: (1000 * np.arange(1, 9)[:, None] + np.arange(12)).ravel(),
    "short": lambda rng: np.delete(np.arange(101, 114), 4),
}


@pytest.mark.parametrize("heading", ["plot", "transect"])
@pytest.mark.parametrize("kind", SERIALS)
def test_serial_numbers_are_refused_under_any_name(tmp_path, rng, kind, heading):
    numbers = SERIALS[kind](rng)
    frame = pd.DataFrame(rng.normal(size=(len(numbers), 2)), columns=["a", "b"])
    frame.insert(0, heading, numbers)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.csv", tmp_path / "t.parquet"):
        with pytest.raises(md.InputError, match=f"'{heading}', may name the rows.*drop_columns"):
            md.open_matrix(source)
        assert_allclose(read(source, drop_columns=[heading]), frame[["a", "b"]])


@pytest.mark.parametrize("n", [8, 20, 60, 500, 3000])
def test_whole_measurements_are_data(rng, n):
    for spread in (2, 10, 100, 1000, 10**4, 10**6):
        draws = rng.normal(10 * spread, spread, (n, 10)), rng.exponential(spread, (n, 10))
        frame = pd.DataFrame(np.hstack(draws).astype(int)).add_prefix("m")
        assert md.open_matrix(frame).shape == md.open_matrix(frame.sort_values("m0")).shape


def test_a_model_still_takes_the_unnamed_serial_numbers_of_its_fit(rng):
    X = np.c_[np.arange(50), rng.normal(size=(50, 2))]
    model = md.PCA(2).fit(X)
    assert_allclose(model.transform(pd.DataFrame(X)), model.transform(X))


INDEXES = {
    "levels": pd.MultiIndex.from_product([["a", "b", "c"], range(4)], names=["site", "visit"]),
    "time zone": pd.date_range("2020-03-28", periods=12, tz="Europe/Oslo", name="when"),
    "named": pd.RangeIndex(12, name="visit"),
    "periods": pd.period_range("2020-01", periods=12, freq="M"),
    "categories": pd.CategoricalIndex(list("abc") * 4),
}


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("method", [md.PCA, md.KMeans, md.NMF])
def test_pandas_output_has_the_frames_index(rng, method, index):
    frame = pd.DataFrame(rng.uniform(size=(12, 2)) @ [[1, 2, 0], [0, 1, 3]], INDEXES[index])
    model = method(2, random_state=0).set_output(transform="pandas")
    for scores in (model.fit_transform(frame), model.transform(frame)):
        pd.testing.assert_index_equal(scores.index, frame.index, exact=True)

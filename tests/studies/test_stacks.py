"""Many sources as one matrix. The data is simulated."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import GridSearchCV

import mvca_dask as md
from tests.estimators.simulated import counts, csr_store

X = counts(90, 8)
NAMES = list("abcdefgh")


def values(matrix):
    rows = matrix.to_dask().compute()
    return rows.toarray() if sp.issparse(rows) else rows


def test_a_list_of_any_formats_keeps_its_order(tmp_path, scheduler):
    np.save(tmp_path / "b.npy", X[:10].astype("i2"))
    np.savez(tmp_path / "a.npz", X[10:30])
    stored = zarr.create_array(tmp_path / "c.zarr", data=X[30:50], chunks=(7, 8))
    sources = [tmp_path / "b.npy", tmp_path / "a.npz", stored, X[50:60], da.from_array(X[60:], 11)]
    matrix = md.open_matrix(sources)
    assert_array_equal(values(matrix), X)
    assert matrix.parts["stop"].tolist() == [10, 30, 50, 60, 90]
    assert_allclose(md.PCA(2).fit(sources).components_, md.PCA(2).fit(X).components_, atol=1e-9)
    assert_array_equal(values(md.open_matrix([csr_store(tmp_path, X[:40]), X[40:]])), X)


def test_a_glob_or_a_folder_sorts_naturally_and_exports_say_whence(tmp_path):
    (folder := tmp_path / "study [1]").mkdir()
    (folder / "README.txt").write_text("Not data.")
    for number, rows in zip((1, 2, 10), np.split(X, 3), strict=True):
        np.save(folder / f"part{number}.npy", rows)
    for source in (folder, folder / "part*.npy"):
        assert_array_equal(values(md.open_matrix(source)), X)
    md.KMeans(2).fit(folder).export(tmp_path / "out.parquet", folder)
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert table["source"][[0, 30, 60]].tolist() == [
        str(folder / f"part{n}.npy") for n in (1, 2, 10)
    ]


def test_many_files_share_blocks_and_none_stays_open(tmp_path):
    rows = np.random.default_rng(0).random((1500, 4))
    for number, part in enumerate(np.split(rows, 500)):
        np.save(tmp_path / f"{number}.npy", part)
    before = psutil.Process().open_files()
    matrix = md.open_matrix(tmp_path)
    assert matrix.to_dask().npartitions == 1
    assert_allclose(md.PCA(1).fit(matrix).mean_, rows.mean(axis=0))
    assert len(psutil.Process().open_files()) <= len(before)


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_joins_are_pandas(join):
    frame = pd.DataFrame(X, columns=NAMES)
    parts = [frame.loc[:29, list("cabd")], frame.loc[30:59, list("edca")], frame.loc[60:, NAMES]]
    expected = pd.concat(parts, join=join)
    matrix = md.open_matrix(parts, join=join)
    assert list(matrix.feature_names) == list(expected.columns)
    assert_array_equal(values(matrix), expected)
    sparse = [part.astype(pd.SparseDtype(float, 0)) for part in parts]
    assert_array_equal(values(md.open_matrix(sparse, join=join)), expected.fillna(0))


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: path.write_text("a,z\n1,2\n3,4\n"), "only one of them has"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "does not have the columns"),
        (lambda path: path.write_text(""), "2.csv"),
    ],
)
def test_a_file_that_does_not_belong_is_named(tmp_path, write, complaint):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n3,4\n")
    write(tmp_path / "2.csv")
    with pytest.raises(md.InputError, match=complaint) as refusal:
        md.open_matrix(tmp_path)
    assert "2.csv" in str(refusal.value)


def test_nothing_is_guessed(tmp_path):
    with pytest.raises(md.InputError, match="No file matches"):
        md.open_matrix(tmp_path / "*.npy")
    twice = pd.DataFrame(X[:, :3], columns=list("aab"))
    assert md.open_matrix([twice, twice]).shape == (180, 3)
    with pytest.raises(md.InputError, match="several are called 'a'"):
        md.open_matrix([twice, twice.iloc[:, ::-1]])
    assert md.open_matrix([X, X], features=(1, 2)).shape == (2, 720)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "rows", [slice(5, 60, 2), slice(None, None, -1), [7, 3, 3, -1], X[:, 0] > 1, 4], ids=str
)
def test_a_choice_is_numpys(tmp_path, sparse, rows):
    np.save(tmp_path / "x.npy", X)
    matrix = md.open_matrix(csr_store(tmp_path, X) if sparse else tmp_path / "x.npy").log1p()
    for columns in (slice(None), [6, 1], slice(2, 5)):
        expected = np.atleast_2d(np.log1p(X)[rows])[:, columns]
        assert_allclose(values(matrix[rows, columns]), expected)
        assert_allclose(values(matrix[rows][:, columns][:1, -1]), expected[:1, -1:])


def test_a_choice_by_name_and_weights_for_the_chosen_rows():
    frame = pd.DataFrame(X, [f"r{i}" for i in range(90)], NAMES)
    chosen = md.open_matrix(frame)[["r9", "r2"], ["c", "a"]]
    assert_array_equal(values(chosen), frame.loc[["r9", "r2"], ["c", "a"]])
    assert (list(chosen.row_names), list(chosen.feature_names)) == (["r9", "r2"], ["c", "a"])
    model = md.PCA(1).fit(md.open_matrix(frame)[10:20], sample_weight=np.arange(10))
    assert_allclose(model.mean_, np.average(X[10:20], axis=0, weights=np.arange(10)))
    for key in (["r1", "nobody"], [90], np.ones(5, bool), slice(0, 0), (frame["a"] > 0)[::-1]):
        with pytest.raises(md.InputError):
            md.open_matrix(frame)[key]


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_statistics_and_steps(kind):
    gappy = X + 1e9 * (np.arange(8) == 2)
    gappy[::7, 1] = np.nan
    with dask.config.set({"mvca.memory": "8MB"}):
        stats = md.open_matrix([kind(gappy[:40]), kind(gappy[40:])]).column_stats()
    expected = pd.DataFrame(gappy).agg(["count", "mean", "var", "min", "max"]).T
    assert_allclose(stats[expected.columns], expected, rtol=1e-6)
    assert_array_equal(stats["nonzero"], (gappy > 0).sum(axis=0))
    matrix, totals = md.open_matrix(kind(X)), X.sum(axis=1, keepdims=True)
    assert_allclose(values(matrix.tfidf()), TfidfTransformer().fit_transform(X).toarray())
    shares = X / np.maximum(totals, 1) * np.median(totals[totals > 0])
    assert_allclose(values(matrix.normalize("l1", "median").log1p()), np.log1p(shares))
    logs = np.log1p(X)
    assert_allclose(values(matrix.log1p().normalize("l1")) * logs.sum(axis=1)[:, None], logs)


@pytest.mark.parametrize("model", [md.PCA(2), md.MVCA(2), md.KMeans(3, random_state=0)], ids=repr)
def test_steps_are_repeated_unchanged_by_a_saved_model(tmp_path, model):
    frame = pd.DataFrame(X, columns=NAMES).astype(pd.SparseDtype(float, 0))
    matrix = md.open_matrix(frame).log1p()[:, ["g", "a", "b", "f"]].standardize(1.5)
    logs = np.log1p(X)[:, [6, 0, 1, 5]]
    spreads = logs.std(axis=0, ddof=1)
    expected = ((logs - logs.mean(axis=0)) / np.where(spreads > 0, spreads, 1)).clip(-1.5, 1.5)
    assert_allclose(values(matrix), expected, atol=1e-12)
    scores = model.fit(expected).transform(expected)
    model.fit(matrix).save(tmp_path / "m.zarr", matrix)
    loaded, new = md.load(tmp_path / "m.zarr"), frame.iloc[:5, ::-1]
    assert zarr.open_group(tmp_path / "m.zarr").attrs["format_version"] == 3
    assert_allclose(loaded.transform(new), scores[:5], atol=1e-9)
    with pytest.raises(md.InputError, match="lacks 1 of the columns"):
        loaded.transform(new.drop(columns="c"))
    aligned = loaded.align(new.drop(columns="c"), missing="zero")
    assert_allclose(loaded.transform(aligned), scores[:5], atol=1e-9)


def test_a_search_cuts_a_stored_matrix_into_folds(tmp_path):
    np.save(tmp_path / "x.npy", X)
    search = GridSearchCV(md.PCA(), {"n_components": [1, 3]}, cv=3)
    expected = search.fit(X).cv_results_["mean_test_score"]
    found = search.fit(md.open_matrix(tmp_path / "x.npy")).cv_results_["mean_test_score"]
    assert_allclose(found, expected)


def test_methods_that_share_standardized_rows_each_get_them_right():
    matrix = md.open_matrix(sp.csr_array(X)).standardize()
    pca, kmeans = md.fit_many([md.PCA(2), md.KMeans(1)], matrix)
    assert_allclose([pca.mean_, kmeans.cluster_centers_[0]], 0, atol=1e-12)

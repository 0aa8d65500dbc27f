"""Statistics by group against pandas's, and correlation and regression against scikit-learn's."""

import tracemalloc
from contextlib import suppress

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ttest_ind
from sklearn.linear_model import LinearRegression

import mvca_dask as md
from mvca_dask._matrix import groups


def check_stats(found, X, labels):
    by = pd.DataFrame(X).astype(float).groupby(pd.Series(labels))
    assert list(found.index.unique("group")) == list(by.size().index)
    for name in ("count", "mean", "var", "min", "max"):
        assert_allclose(found[name], by.agg(name).to_numpy().ravel(), rtol=1e-9, atol=1e-14)
    assert_array_equal(found["nonzero"], by.agg(lambda x: (abs(x) > 0).sum()).to_numpy().ravel())


def check_scores(matrix, given, X, Y, atol=1e-10):
    k = Y.shape[1]
    assert_allclose(matrix.correlate(given), np.corrcoef(Y.T, X.T)[:k, k:], atol=atol)
    assert_allclose(matrix.regress(given), LinearRegression().fit(Y, X).coef_.T, atol=atol)


def in_chunks(X, layout=np.asarray, size=70):
    return da.from_array(X, (size, -1)).map_blocks(layout)


@pytest.fixture
def Y(rng):
    return rng.normal(size=(23, 3))


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_statistics_by_group_equal_pandas(rng, layout, dtype):
    X = rng.normal(size=(300, 6)) * (rng.random((300, 6)) < 0.4)
    labels = rng.choice(np.array(["b", "a", "c", None]), 300)
    labels[7], X[:, 1], X[:, 2], X[:, 3] = "alone", 0.1, X[:, 2] + 1e5, 0
    X[::5, 0] = X[labels == "a", 4] = np.nan
    X = X.astype(dtype)
    check_stats(md.open_matrix(layout(X)).column_stats(by=labels), X, labels)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_many_blocks_and_groups_on_threads_and_on_a_cluster(rng, layout, scheduler, monkeypatch):
    monkeypatch.setattr(groups, "_LABELS_AT_ONCE", 250)
    X = rng.poisson(0.3, (6000, 60)).astype(float)
    labels, keep = rng.integers(300, size=6000), rng.random(6000) < 0.8
    Y = X[:, :3] + rng.normal(size=(6000, 3))
    with dask.config.set({"mvca.memory": "16MB"}):
        matrix = md.open_matrix(in_chunks(X, layout, 1500))[keep]
        found = matrix.column_stats(by=da.from_array(labels[keep], 700))
        expected = pd.DataFrame(X[keep]).groupby(labels[keep]).agg(["mean", "var", "max"])
        assert_allclose(found[["mean", "var", "max"]], expected.to_numpy().reshape(-1, 3))
        check_scores(matrix, da.from_array(Y[keep], (900, 2)), X[keep], Y[keep])
        here = md.open_matrix(layout(X[keep]))
        chosen = matrix.highly_variable(9, "pearson_residuals", labels % 3).to_dask().compute()
    with dask.config.set(scheduler="sync"):
        expected = here.highly_variable(9, "pearson_residuals", labels[keep] % 3).to_dask()
        assert (chosen != expected.compute()).sum() == 0


DATES = pd.to_datetime(["2020-03-01", "2019-01-01", None] * 8)[:23]
TEXT = np.array(["y", "x", None] * 8)[:23]
NUMBERS = np.array([7, -2, np.nan] * 8)[:23]
MASKED = np.ma.masked_array(np.array([7, -2, 7] * 8)[:23], np.isnan(NUMBERS))


def stored(labels):
    array = zarr.create_array({}, shape=(23,), chunks=(5,), dtype=str)
    array[:] = labels
    return array


def lazy_series(labels):
    return pytest.importorskip("dask.dataframe").from_pandas(pd.Series(labels), 3)


@pytest.mark.parametrize(
    ("contain", "labels"),
    [
        (list, TEXT),
        (lambda _: (["y", "x", np.nan] * 8)[:23], TEXT),
        (tuple, NUMBERS),
        (np.asarray, np.arange(23) > 9),
        (np.asarray, 2**62 + np.arange(23) % 2),
        (pd.Series, TEXT),
        (pd.DataFrame, TEXT),
        (pd.Categorical, TEXT),
        (lambda x: pd.Series(x, dtype="string"), TEXT),
        (lambda x: pd.Series(x, dtype="Int64"), NUMBERS),
        (np.asarray, DATES),
        (pd.Series, DATES.tz_localize("Europe/Oslo")),
        (lambda x: xr.DataArray(x, dims="cell", attrs={"_FillValue": 0}), NUMBERS),
        (lambda x: xr.DataArray(np.asarray(x)).chunk(4), DATES),
        (lambda x: da.from_array(x, 4), TEXT),
        (lambda x: da.from_array(x, 4)[da.ones(23, dtype=bool, chunks=4)], NUMBERS),
        (lambda _: MASKED, NUMBERS),
        (lambda _: da.from_array(MASKED, 4), NUMBERS),
        (stored, TEXT.astype(str)),
        pytest.param(lazy_series, TEXT, marks=pytest.mark.slow),
        pytest.param(lambda x: lazy_series(pd.Categorical(x)), TEXT, marks=pytest.mark.slow),
    ],
)
def test_labels_in_any_container(X, contain, labels, monkeypatch):
    monkeypatch.setattr(groups, "_LABELS_AT_ONCE", 10)
    X = X[:, :2]
    check_stats(md.open_matrix(X).column_stats(by=contain(labels)), X, labels)


def test_an_annotation_follows_chosen_rows(X):
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=TEXT, age=np.arange(23.0) ** 2)
    matrix = md.open_matrix(frame, drop_columns=["kind", "age"])
    for rows in (np.s_[3:], np.s_[::-1], X[:, 0] > 0):
        check_stats(matrix[rows].column_stats(by="kind"), X[rows], TEXT[rows])
        check_scores(matrix[rows], "age", X[rows], frame[["age"]].to_numpy()[rows])


def test_labels_and_scores_of_a_masked_image(rng):
    image, labels = rng.random((5, 5, 3)), rng.integers(2, size=(5, 5))
    Y = rng.random((5, 5, 2))
    for keep in (rng.random((5, 5)) < 0.7, np.eye(5, dtype=bool)):
        matrix = md.open_matrix(xr.DataArray(image, dims=("y", "x", "band")), mask=keep)
        for given in (
            labels,
            labels.ravel(),
            labels[keep],
            xr.DataArray(labels.T, dims=("x", "y")),
        ):
            check_stats(matrix.column_stats(by=given), image[keep], labels[keep])
        for given in (Y, Y.reshape(25, 2), Y[keep], sp.csr_array(Y[keep])):
            check_scores(matrix, given, image[keep], Y[keep])


def test_scores_of_a_transposed_matrix(rng, X, Y):
    for scores in (Y, rng.normal(size=(23, 23))):
        found = md.open_matrix(X.T, features=0).correlate(scores)
        assert_allclose(found, np.corrcoef(scores.T, X.T)[:-7, -7:])


def test_what_is_not_for_these_rows_is_refused(X, Y):
    names, labels = np.array([f"cell{i}" for i in range(23)]), np.arange(23) % 2
    matrix = md.open_matrix(pd.DataFrame(X, names))
    check_scores(matrix, pd.DataFrame(Y, names), X, Y)
    check_stats(matrix[4:].column_stats(by=pd.Series(labels, names)[4:]), X[4:], labels[4:])
    for call in (matrix.column_stats, matrix.markers, matrix.correlate, matrix.regress):
        for given, cause in [
            (labels[1:], r"shape \(22,\), but the matrix has 23 rows"),
            (pd.Series(labels, names[::-1]), "not in the matrix's order"),
            (pd.DataFrame(labels, names[::-1]), "not in the matrix's order"),
            (pd.Series(labels, np.char.upper(names)), "'CELL0', where the matrix has 'cell0'"),
            (xr.DataArray(labels, {"cell": names[::-1]}), "not in the matrix's order"),
            ("donor", "no annotation 'donor'"),
        ]:
            with pytest.raises(md.InputError, match=cause):
                call(given)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [md.KMeans, md.FuzzyCMeans])
def test_lazy_results_for_other_rows_are_refused_even_without_names(X, estimator):
    matrix = md.open_matrix(in_chunks(X, size=9))
    model = estimator(2, random_state=0).fit(X)
    flags, order = np.arange(23) < 20, np.roll(np.arange(23), 1)
    for one, other in [
        (np.s_[:20], np.s_[3:]),
        (flags, flags[::-1]),
        (np.s_[:], np.s_[::-1]),
        (order, np.s_[:]),
        (order, order[::-1]),
        (order[:9], np.sort(order[:9])),
    ]:
        labels, scores = model.predict(matrix[one]), model.transform(matrix[one])
        check_stats(matrix[one].column_stats(by=labels), X[one], model.predict(X[one]))
        with pytest.raises(md.InputError, match="another choice or order"):
            matrix[other].column_stats(by=labels)
        with pytest.raises(md.InputError, match="another choice or order"):
            matrix[other].regress(scores)
    check_stats(matrix[3:].column_stats(by=model.predict(matrix)), X[3:], model.predict(X[3:]))
    with pytest.raises(md.InputError, match="another choice or order"):
        matrix[::-1].markers(estimator(2, random_state=0).fit(matrix).labels_)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda M: M.column_stats(by=[None] * 23), "no group"),
        (lambda M: M.highly_variable(2, by=[None] * 23), "no group"),
        (lambda M: M.column_stats(by=[{}] * 23), "cannot be labels"),
        (lambda M: M.column_stats(by=np.arange(23)), "measurements"),
        (lambda M: M.column_stats(by=3), r"shape \(\)"),
        (lambda M: M[:22][:1].column_stats(by=np.ones((1, 23))), "shape"),
        (lambda M: M.markers(None), "needs `by`"),
        (lambda M: M.markers(np.ones(23)), "two rows outside"),
        (lambda M: M.markers(TEXT, 0), "n must be"),
        (lambda M: M.regress(NUMBERS), "scores contains NaN at row 2"),
        (lambda M: M.regress(MASKED), "scores contains NaN at row 2"),
        (lambda M: M.correlate(TEXT.astype(str)), "Expected an array of numbers"),
        (lambda M: M.highly_variable(2, "seurat_v3"), "flavor must be"),
        (lambda M: M.pearson_residuals(0), "theta must be"),
        (lambda M: M.log1p().pearson_residuals(), "not of logarithms"),
        (lambda M: M.standardize().pearson_residuals(), "negative"),
    ],
)
def test_bad_input(X, call, cause, monkeypatch):
    monkeypatch.setattr(groups, "_MOST_GROUPS", 20)
    with pytest.raises(md.InputError, match=cause):
        call(md.open_matrix(abs(X)))


def test_markers_are_welchs_t_with_gaps_and_unlabelled_rows(X):
    X[::4, 2], labels = np.nan, np.where(np.arange(23) == 5, "z", TEXT)
    with pytest.warns(md.FitWarning, match="'z' have no markers"):
        found = md.open_matrix(X + 1e6).markers(labels, 99)
    assert list(found.group.unique()) == ["x", "y"]
    for label, own in found.groupby("group"):
        t = ttest_ind(X[labels == label], X[labels != label], equal_var=False, nan_policy="omit")[0]
        assert_array_equal(own.feature, np.argsort(-t))
        assert_allclose(own.score, t[own.feature], atol=1e-8)


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_large_offsets_change_no_correlation_or_coefficient(X, Y, layout):
    far_X, far_Y = X + 1e7, Y * [1, 1e3, 1] + [1e9, 0, -1e8]
    X, Y = far_X - 1e7, far_Y - [1e9, 0, -1e8]
    check_scores(md.open_matrix(layout(far_X)), far_Y, X, Y, atol=1e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_shares_that_sum_to_one_take_the_columns_mean_as_the_intercept(rng, X, dtype):
    shares = rng.dirichlet([1, 2, 5], 23)
    expected = np.linalg.lstsq(shares, X - X.mean(axis=0), rcond=None)[0]
    found = md.open_matrix(X + 50).regress(shares.astype(dtype))
    assert_allclose(found, expected, atol=1e-5 if dtype == "f4" else 1e-11)


def test_constant_and_repeated_scores(X, Y):
    X[:, 0] = 0.1
    matrix, scores = md.open_matrix(X), np.c_[Y + 1000, np.full(23, 0.3), Y[:, 0] + 1000]
    each = LinearRegression().fit(Y, X).coef_.T
    expected = [each[0] / 2, each[1], each[2], np.zeros(7), each[0] / 2]
    assert_allclose(matrix.regress(scores), expected, atol=1e-10)
    undefined = (np.arange(5) == 3)[:, None] | (np.arange(7) == 0)
    assert_array_equal(np.isnan(matrix.correlate(scores)), undefined)
    rounded = np.float32(1) + np.finfo("f4").eps * (Y[:, :1] > 0).astype("f4")
    assert np.isnan(matrix.correlate(rounded)).all()
    assert not matrix.regress(rounded).any()
    assert np.isnan(md.open_matrix(rounded).correlate(Y)).all()


@pytest.mark.slow
def test_lazy_scores_of_filtered_rows(rng):
    X = rng.poisson(1.0, (300, 8)).astype(float)
    keep = X[:, 0] > 0
    matrix = md.open_matrix(in_chunks(X, sp.csr_array))[keep].standardize(2)
    scores, Z = md.PCA(2).fit_transform(matrix), matrix.to_dask().compute()
    for given in (scores, md.open_matrix(scores)):
        check_scores(matrix, given, Z, scores.compute())
    check_scores(matrix, matrix[:, :2], Z, Z[:, :2])


@pytest.mark.slow
@pytest.mark.parametrize("n_groups", [2, 100])
def test_any_number_of_groups_takes_one_pass(rng, n_groups):
    X, labels, reads = rng.poisson(2.0, (280, 5)), np.arange(280) % n_groups, []
    counted = in_chunks(X).map_blocks(lambda rows: reads.append(len(rows)) or rows, meta=X[:0])
    matrix = md.open_matrix(counted)
    for call, n_passes in [
        (lambda: matrix.column_stats(by=labels), 1),
        (lambda: matrix.markers(labels), 1),
        (lambda: matrix.correlate(np.eye(n_groups)[labels]), 1),
        (lambda: matrix.regress(np.eye(n_groups)[labels]), 1),
        (lambda: matrix.highly_variable(2, by=labels), 1),
        (lambda: matrix.highly_variable(2, "pearson_residuals", labels), 2),
    ]:
        reads.clear()
        call()
        assert reads == [70] * 4 * n_passes


def traced_peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda M, by: M.column_stats(by=by),
        lambda M, by: M.markers(by),
        lambda M, by: M.standardize().markers(by),
        lambda M, by: M.highly_variable(50, by=by),
        lambda M, by: M.highly_variable(50, "pearson_residuals", by),
        lambda M, by: M.standardize().regress(np.eye(4)[by]),
        lambda M, by: M.pearson_residuals()[:, :9].column_stats(),
    ],
)
def test_sparse_rows_of_320_mb_if_dense_hold_a_budget_of_24(rng, call):
    X, labels = sp.random_array((4000, 10_000), density=0.01, rng=rng).tocsr(), np.arange(4000) % 4
    call(md.open_matrix(X[:40]), labels[:40])  # Loads the libraries.
    with dask.config.set({"mvca.memory": "24MB", "num_workers": 2}):
        assert traced_peak(lambda: call(md.open_matrix(X), labels)) < 24e6


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("method", ["column_stats", "markers"])
def test_many_groups_ask_for_about_the_memory_that_they_take(rng, method, lazy):
    X = sp.random_array((8000, 2000), density=0.1, rng=rng).tocsr()
    source = da.from_array(X, (500, -1), asarray=False) if lazy else X
    call, labels = getattr(md.open_matrix(source), method), np.arange(8000) % 300
    call(labels % 2)  # Loads the libraries.
    with (
        dask.config.set({"mvca.memory": "40MB"}),
        pytest.raises(md.BudgetError, match="301 groups"),
    ):
        call(labels)
    for budget in (1.03 ** np.arange(50) * 60e6).astype(int).tolist():
        with dask.config.set({"mvca.memory": budget, "num_workers": 2}), suppress(md.BudgetError):
            peak = traced_peak(lambda: call(labels))
            break
    assert 0.7 * budget < peak < budget

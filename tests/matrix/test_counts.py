"""Markers, variable genes, Pearson residuals and scaling of simulated counts, against scanpy's."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md

pytestmark = pytest.mark.slow


@pytest.fixture
def sc():
    return pytest.importorskip("scanpy")


@pytest.fixture(params=[np.asarray, sp.csr_matrix])
def cells(request, rng, sc):
    """Three donors of unequal size. One gene has no counts, and ten have none in one donor."""
    donor = rng.choice(3, 400, p=[0.1, 0.6, 0.3])
    rates = rng.lognormal(0, 1.2, 300) * rng.lognormal(0, 0.4, (3, 300))
    shapes = rng.uniform(0.3, 5, 300)
    X = rng.poisson(rates[donor] * rng.gamma(shapes, 1 / shapes, (400, 300))).astype(float)
    X[:, 5] = X[donor == 2, 10:20] = 0
    obs = pd.DataFrame({"donor": pd.Categorical.from_codes(donor, list("abc"))})
    var = pd.DataFrame(index=[f"gene{i:03}" for i in range(300)])
    return sc.AnnData(request.param(X), obs.rename("cell{}".format), var)


def logged(sc, cells, base=None):
    cells = sc.pp.normalize_total(cells, target_sum=1e3, copy=True)
    return sc.pp.log1p(cells, base=base, copy=True)


def dense(X):
    return X.toarray() if sp.issparse(X) else X


@pytest.mark.parametrize("base", [None, 2])
def test_markers(sc, cells, base):
    cells = logged(sc, cells, base)
    found = md.open_matrix(cells).markers("donor", 25)
    sc.tl.rank_genes_groups(cells, "donor", method="t-test", n_genes=25)
    expected = sc.get.rank_genes_groups_df(cells, None)
    assert_array_equal(found[["group", "feature"]], expected[["group", "names"]])
    assert_allclose(found.score, expected.scores, rtol=1e-6)
    assert_allclose(found.log_fold_change, expected.logfoldchanges, rtol=1e-6)


@pytest.mark.parametrize("by", [None, "donor"])
@pytest.mark.parametrize("base", [None, 2])
def test_seurats_variable_genes(sc, cells, by, base):
    cells = logged(sc, cells, base)
    found = md.open_matrix(cells).highly_variable(40, by=by)
    sc.pp.highly_variable_genes(cells, n_top_genes=40, batch_key=by, subset=True)
    assert_array_equal(found.feature_names, cells.var_names)


@pytest.mark.parametrize("by", [None, "donor"])
def test_variable_genes_by_pearson_residuals(sc, cells, by):
    found = md.open_matrix(cells).highly_variable(40, "pearson_residuals", by)
    expected = sc.experimental.pp.highly_variable_genes(
        cells, n_top_genes=40, batch_key=by, inplace=False
    )
    assert_array_equal(found.feature_names, cells.var_names[expected.highly_variable])


def check_replay(matrix, expected, new, expected_new, path):
    assert_allclose(dense(matrix.to_dask().compute()), expected, atol=1e-12)
    md.PCA(3, random_state=0).fit(matrix).save(path)
    model = md.load(path)
    scores = (expected_new - expected.mean(axis=0)) @ model.components_.T
    assert_allclose(model.transform(new[:, ::-1].copy()), scores, atol=1e-9)


@pytest.mark.parametrize("theta", [100, np.inf])
def test_pearson_residuals_and_their_replay(sc, cells, theta, tmp_path):
    cells = cells[:, np.arange(300) != 5].copy()  # scanpy gives NaN for a gene with no counts.
    matrix = md.open_matrix(cells).pearson_residuals(theta)
    residuals = sc.experimental.pp.normalize_pearson_residuals(cells, theta=theta, copy=True).X
    check_replay(matrix, residuals, cells[:30], residuals[:30], tmp_path / "model.zarr")


def test_scaling_without_centring_and_its_replay(sc, cells, tmp_path):
    matrix = md.open_matrix(cells).standardize(4, center=False)
    assert sp.issparse(matrix.to_dask().compute()) == sp.issparse(cells.X)
    scaled = dense(sc.pp.scale(cells, zero_center=False, max_value=4, copy=True).X)
    check_replay(matrix, scaled, cells[:30], scaled[:30], tmp_path / "model.zarr")


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_residuals_without_counts_are_zero_and_gaps_are_refused(counts, layout):
    matrix = md.open_matrix(layout(counts)).pearson_residuals()
    residuals = matrix.to_dask().compute()
    assert not residuals[4].any()
    assert not residuals[:, 5].any()
    model = md.KMeans(2, random_state=0).fit(matrix)
    unseen = layout(np.eye(12)[[5]])
    # A row whose one count is in that column has the residuals of an unlucky row, and a 0 there.
    shares = counts.sum(axis=0) / counts.sum()
    row = -np.sqrt(shares / (1 + shares / 100))
    assert_allclose(
        model.transform(unseen)[0], np.linalg.norm(model.cluster_centers_ - row, axis=1)
    )
    counts[0, 0] = np.nan
    with pytest.raises(md.InputError, match="negative or missing"):
        md.open_matrix(layout(counts)).pearson_residuals().column_stats()

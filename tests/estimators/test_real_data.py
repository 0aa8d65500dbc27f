"""Published and independently computed figures, on data that cannot be shipped."""

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer

import mvca_dask as md
from tests.estimators.simulated import csr_store, store


@pytest.mark.parametrize(
    ("name", "ranks"), [("frey_faces", [1, 4, 5, 2, 6]), ("mnist012", [1, 2, 5, 3, 6, 4])]
)
def test_mvca_on_images(name, ranks, real_data, tmp_path, scheduler):
    path = store(tmp_path, np.load(real_data / "paper" / f"{name}.npz")["X"], (300, 200))
    assert md.MVCA(len(ranks)).fit(path).eigenvalue_ranks_.tolist() == ranks


def test_nmf_on_samson(real_data, tmp_path, scheduler):
    X = scipy.io.loadmat(real_data / "hyperspectral" / "samson_1.mat")["V"].T
    path, model = store(tmp_path, X, (1000, 156)), md.NMF(3, random_state=0)
    W = model.fit_transform(path).compute()
    assert np.linalg.norm(X - W @ model.components_) / np.linalg.norm(X) < 0.0252


@pytest.fixture
def reuters(real_data):
    file = scipy.io.loadmat(real_data / "paper" / "Reuters21578.mat")
    return sp.csr_array(file["fea"]), file["gnd"].ravel()


@pytest.mark.parametrize("solver", ["wide", "krylov"])
def test_the_papers_reuters_subset(solver, reuters, tmp_path):
    X, classes = reuters
    path = csr_store(tmp_path, X[np.isin(classes, [3, 4, 5])])
    with dask.config.set({"mvca.memory": "256MB"}):
        model = md.MVCA(10, solver=solver, random_state=0).fit(path)
    assert model.eigenvalue_ranks_.tolist() == [1, 3, 9, 6, 11, 14, 2, 15, 24, 36]
    assert model.mean_vector_values_[:3] == pytest.approx([18.9425, 0.24264, 0.095308], rel=2e-5)


def test_all_of_reuters(reuters, tmp_path):
    with dask.config.set({"mvca.memory": "256MB"}):
        model = md.MVCA(10, random_state=0).fit(csr_store(tmp_path, reuters[0]))
    assert model.eigenvalue_ranks_.tolist() == [1, 2, 3, 5, 6, 7, 4, 16, 20, 12]
    assert (model.solver_, model.n_proved_) == ("krylov", 10)


@pytest.mark.slow
def test_a_hundred_axes_of_reuters(reuters):
    with dask.config.set({"mvca.memory": "1GB"}):
        model = md.MVCA(100, random_state=0).fit(TfidfTransformer().fit_transform(reuters[0]))
    assert model.n_proved_ == 100
    # From a dense eigh of the 8293×8293 matrix.
    ranks = model.eigenvalue_ranks_
    assert ranks[-10:].tolist() == [83, 53, 61, 215, 150, 45, 23, 154, 35, 74]
    assert (ranks.max(), ranks.sum()) == (314, 7619)
    assert model.mean_vector_values_[-1] == pytest.approx(7.928123e-08, rel=1e-5)


@pytest.mark.parametrize(
    ("sizes", "error", "n_right"), [([27, 11], 0.55637, 36), ([19, 8, 11], 0.50270, 37)]
)
def test_nmf_on_golub(sizes, error, n_right, real_data):
    X = pd.read_csv(real_data / "golub" / "ALL_AML_data.txt", sep="\t", header=None).to_numpy().T
    model = md.NMF(len(sizes), random_state=0)
    W = model.fit_transform(X)
    found = np.linalg.norm(X - W @ model.components_) / np.linalg.norm(X)
    assert found == pytest.approx(error, abs=1e-5)
    classes = np.repeat(range(len(sizes)), sizes)
    assert round(38 * (1 - md.metrics.clustering_error(classes, W.argmax(axis=1)))) == n_right

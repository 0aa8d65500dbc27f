"""What a fit allocates, as tracemalloc counts it. Resident memory is a benchmark's matter."""

import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import mvca_dask as md
from tests.estimators.simulated import store

MB = 10**6
pytestmark = pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")


def peak(estimator, X, smaller=None):
    clone(estimator).fit(X if smaller is None else smaller)  # imports and compiles
    tracemalloc.start()
    try:
        clone(estimator).fit(X)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_of_pca(path):
    with dask.config.set({"mvca.memory": "12MB", "mvca.progress": False, "num_workers": 1}):
        return peak(md.PCA(3), path)


@pytest.mark.slow
def test_pca_of_four_times_the_rows_takes_the_same(tmp_path):
    rows = np.random.default_rng(0).random((400_000, 32), "float32")
    stores = [store(tmp_path, rows[:n], (4000, 32)) for n in (100_000, None)]
    # Here tracemalloc would also count the threads of the scheduler that other tests share.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        few, many = process.map(peak_of_pca, stores)
    assert many < 1.1 * few < 12 * MB


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans])
def test_many_clusters_take_no_matrix_of_distances(kind):
    X = np.random.default_rng(0).random((100_000, 2))
    assert peak(kind(1000, init=X[:1000], tol=0, max_iter=1), X) < 40 * MB


def test_the_divergence_takes_no_array_of_entries_by_components():
    X = sp.random_array((5000, 2000), density=0.05, rng=0, format="csr")
    model = md.NMF(200, solver="mu", beta_loss="kullback-leibler", init="random", tol=0, max_iter=1)
    assert peak(model, X) < 8 * X.nnz * 200 / 5


@pytest.mark.parametrize(
    "estimator",
    [
        md.MVCA(2, max_iter=2),
        md.PCA(2, scale=True, max_iter=2),
        md.KMeans(2, metric="cosine", n_init=1, max_iter=2),
        md.FuzzyCMeans(2, n_init=1, max_iter=2),
        md.NMF(2, max_iter=2),
    ],
    ids=repr,
)
def test_sparse_input_is_never_made_dense(estimator):
    X = sp.random_array((20_000, 20_000), density=2e-4, rng=0, format="csr")
    with dask.config.set({"mvca.memory": "64MB"}):
        assert peak(estimator, X) < 64 * MB

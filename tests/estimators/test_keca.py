import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel

import mvca_dask as md
from tests.estimators.simulated import blobs, graded, store


def exact(kernel, k):
    """Return the N×N method's scores, entropy values and ranks."""
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(kernel))
    sums = vectors.sum(axis=0)
    entropies = values * sums**2 / len(kernel) ** 2
    kept = np.argsort(-entropies)[:k]
    return vectors[:, kept] * np.sign(sums[kept]) * np.sqrt(values[kept]), entropies[kept], kept + 1


@pytest.mark.parametrize("kernel", ["rbf", "cosine", "precomputed"])
def test_with_every_row_a_landmark_it_is_exact(kernel):
    X = blobs(120, 8, 4)[0]
    gamma = 1 / np.quantile(pdist(X / 3, "sqeuclidean"), 0.5, method="lower")
    among = cosine_similarity(X) if kernel == "cosine" else rbf_kernel(X / 3, gamma=gamma)
    data = among if kernel == "precomputed" else X / 3
    model = md.KernelECA(3, kernel=kernel).fit(data)
    scores, entropies, ranks = exact(among, 3)
    assert_array_equal(model.eigenvalue_ranks_, ranks)
    assert_allclose(model.entropy_values_, entropies, rtol=1e-8)
    assert_allclose(model.transform(data), scores, atol=1e-8)


def test_a_linear_kernel_gives_mvca():
    X = graded(500, 12)
    ours, mvca = md.KernelECA(4, kernel="linear", n_landmarks=30).fit(X), md.MVCA(4).fit(X)
    assert_array_equal(ours.eigenvalue_ranks_, mvca.eigenvalue_ranks_)
    assert_allclose(ours.transform(X), mvca.transform(X), atol=1e-8)


def test_a_few_landmarks_come_close_out_of_core(tmp_path, scheduler):
    X = blobs(800, 3, 3)[0]
    model = md.KernelECA(3, gamma=0.05, n_landmarks=150, random_state=0)
    model.fit(store(tmp_path, X, (90, 3)))
    entropies = exact(rbf_kernel(X, gamma=0.05), 3)[1]
    assert_allclose(model.entropy_values_, entropies, rtol=1e-4)
    assert model.n_passes_ == 2

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import mvca_dask as md
from tests.estimators import oracles
from tests.estimators.simulated import blobs


def scikit_fuzzy(X, centres, m, n_steps):
    """Return its centres, memberships and partition coefficient, from the same centres."""
    skfuzzy = pytest.importorskip("skfuzzy")
    start = skfuzzy.cmeans_predict(X.T, centres, m, 0, 1, seed=0)[0]
    # It counts one step fewer than `maxiter` in some releases, so take them one by one.
    for _ in range(n_steps):
        centres, start, *_, coefficient = skfuzzy.cmeans(
            X.T, len(centres), m, np.inf, 2, init=start
        )
    return centres, start.T, coefficient


@pytest.mark.slow
@pytest.mark.parametrize("m", [1.1, 1.3, 2.0, 3.5])
@pytest.mark.parametrize("n_steps", [1, 5])
def test_from_one_start_it_takes_scikit_fuzzys_steps(m, n_steps):
    X = blobs(1000, 4, 4, spread=2)[0]
    start = X[:4] + 0.5
    model = md.FuzzyCMeans(4, m=m, init=start, tol=0, max_iter=n_steps).fit(X)
    centres, memberships, coefficient = scikit_fuzzy(X, start, m, n_steps)
    assert_allclose(model.cluster_centers_, centres, atol=1e-9)
    assert_allclose(model.transform(X), memberships, atol=1e-9)
    assert_array_equal(model.labels_, memberships.argmax(axis=1))
    assert model.partition_coefficient_ == pytest.approx(coefficient)
    objective = (memberships**m * oracles.squared_distances(X, centres)).sum()
    assert model.objective_ == pytest.approx(objective, rel=1e-10)
    assert model.score(X) == pytest.approx(-objective, rel=1e-10)
    assert model.n_iter_ == n_steps


@pytest.mark.slow
@pytest.mark.parametrize("m", [1.05, 1.3, 2.0, 3.0])
def test_large_float32_input_takes_the_same_steps(m):
    X = blobs(70_001, 64, 5, spread=2)[0].astype("float32") + 100
    start = X[[0, 1, 3, 5, 9]].astype(float) + 0.5
    model = md.FuzzyCMeans(5, m=m, init=start, tol=0, max_iter=1)
    centres, memberships, _ = scikit_fuzzy(X.astype(float), start, m, 1)
    assert_allclose(model.fit(X).cluster_centers_, centres, atol=1e-4)
    objective = (memberships**m * oracles.squared_distances(X, centres)).sum()
    assert model.objective_ == pytest.approx(objective, rel=1e-6)


def test_it_can_stop_on_the_memberships():
    X = blobs(500, 3, 3, spread=3)[0]
    model = md.FuzzyCMeans(3, init=X[:3], membership_tol=1e-4).fit(X)
    last = [
        md.FuzzyCMeans(3, init=X[:3], tol=0, max_iter=model.n_iter_ - back).fit(X).transform(X)
        for back in (2, 1, 0)
    ]
    earlier, latest = np.abs(np.diff(last, axis=0)).max(axis=(1, 2))
    assert latest <= 1e-4 < earlier


def test_twenty_blobs_are_found():
    X, labels = blobs(2000, 12, 20, spread=0.3)
    assert adjusted_rand_score(labels, md.FuzzyCMeans(20, random_state=0).fit(X).labels_) == 1


def test_centres_that_coincide_warn():
    noise = np.random.default_rng(0).standard_normal((500, 200))
    with pytest.warns(md.FitWarning, match="coincide.*lower m"):
        md.FuzzyCMeans(4, m=2, random_state=0).fit(noise)


def test_a_row_on_centres_is_shared_among_them():
    X = np.array([[0.0, 0.0], [0.0, 0.0], [4.0, 1.0]])
    with pytest.warns(md.FitWarning, match="coincide"):
        model = md.FuzzyCMeans(3, init=X).fit(X)
    assert_array_equal(model.transform(X), [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]])

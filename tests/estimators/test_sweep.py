import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import silhouette_score

import mvca_dask as md
from tests.estimators import oracles
from tests.estimators.simulated import blobs, mixtures, store


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans, md.NMF])
@pytest.mark.parametrize(("n_rows", "planted"), [(600, 3), (40_000, 5)])
def test_the_planted_k_for_two_more_passes_at_most(kind, n_rows, planted, tmp_path):
    X = (mixtures if kind is md.NMF else blobs)(n_rows, 20, planted)[0]
    path = store(tmp_path, X, (5000, 20))
    result = md.sweep(kind(random_state=0), path, range(2, 8))
    alone = kind(planted, random_state=0).fit(path)
    assert result.best_k == planted
    assert list(result.table.index) == list(range(2, 8))
    assert result.best_estimator.n_passes_ <= alone.n_passes_ + 2
    assert result.best_estimator.history_[-1] == pytest.approx(alone.history_[-1], rel=2e-3)


def test_the_tables_hold_the_textbook_figures(scheduler):
    X = blobs(600, 4, 3)[0]
    crisp = md.sweep(md.KMeans(random_state=0), X, [2, 3, 4])
    row, model = crisp.table.loc[3], crisp.best_estimator
    assert row["within_variance"] == pytest.approx(oracles.inertia(X, model.cluster_centers_) / 600)
    assert row["silhouette"] == pytest.approx(silhouette_score(X, model.labels_))

    fuzzy = md.sweep(md.FuzzyCMeans(random_state=0), X, [2, 3, 4])
    centres, u = fuzzy.best_estimator.cluster_centers_, fuzzy.best_estimator.transform(X)
    separation = np.sort(oracles.squared_distances(centres, centres))[:, 1].min()
    spread = (u**2 * oracles.squared_distances(X, centres)).sum() / 600
    assert fuzzy.table.loc[3, "xie_beni"] == pytest.approx(spread / separation)
    assert fuzzy.table.loc[3, "partition_coefficient"] == pytest.approx((u**2).sum() / 600)


@pytest.mark.parametrize(("estimator", "planted"), [(md.PCA(), 4), (md.MVCA(), 5)])
def test_spectral_methods_need_one_fit(estimator, planted):
    # Mixtures of five sources sum to one, so they vary in four directions about their mean.
    X = mixtures(2000, 30, 5, noise=0.001)[0]
    result = md.sweep(estimator, X, range(1, 10))
    alone = clone(estimator).set_params(n_components=planted).fit(X)
    assert (result.best_k, result.best_estimator.n_passes_) == (planted, 1)
    assert_allclose(result.best_estimator.transform(X), alone.transform(X), atol=1e-9)


def test_weights_reach_every_candidate():
    X = mixtures(800, 20, 3)[0]
    X[:, :4] = 20 * np.random.default_rng(0).random((800, 4)) ** 4
    weights = np.arange(20) >= 4
    assert md.sweep(md.NMF(random_state=0), X, range(2, 7), feature_weight=weights).best_k == 3


@pytest.mark.parametrize(("ks", "message"), [([], "empty"), ([0, 2], "at least 1"), ([99], "99")])
def test_bad_candidates(ks, message):
    with pytest.raises(md.InputError, match=message):
        md.sweep(md.KMeans(), np.eye(9), ks)


@pytest.mark.parametrize(
    ("ks", "given", "message"),
    [(5, {}, "ks must list"), ([2, 3], {"entry_weight": 1}, "KMeans.fit takes no entry")],
)
def test_bad_arguments_are_named(ks, given, message):
    with pytest.raises(md.InputError, match=message):
        md.sweep(md.KMeans(), np.eye(6, 2), ks, **given)

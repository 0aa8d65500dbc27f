import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import mvca_dask as md
from tests.estimators.simulated import essence, every_estimator, mixtures, store


def test_each_is_the_model_that_it_would_be_alone(tmp_path, scheduler):
    X = mixtures(900, 12, 4)[0]
    weights = np.arange(len(X)) % 3 + 0.5
    models = every_estimator()
    assert md.fit_many(models, store(tmp_path, X, (250, 12)), sample_weight=weights) == models
    with dask.config.set(scheduler="threads"):
        for model in models:
            alone = clone(model).fit(X, sample_weight=weights)
            assert_allclose(essence(model), essence(alone), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("memory", ["16MB", "64MB"])
def test_three_methods_cost_at_most_one_read_more_than_the_dearest(memory):
    X, taken = mixtures(300_000, 32, 6)[0], []

    def counting(block):
        taken.append(len(block))
        return block

    def reads(models):
        taken.clear()
        md.fit_many(models, da.from_array(X, (5000, 32)).map_blocks(counting, meta=X[:0]))
        return sum(taken) / len(X)

    models = [md.PCA(3), md.KMeans(4, random_state=0), md.NMF(3, random_state=0)]
    with dask.config.set({"mvca.memory": memory}):
        alone = [reads([model]) for model in models]
        assert reads(models) <= max(alone) + 1 < sum(alone)


def test_one_that_fails_leaves_all_unfitted():
    pca = md.PCA(1)
    with pytest.raises(md.InputError, match=r"(?i)negative"):
        md.fit_many([pca, md.NMF(1)], -mixtures(50, 4, 2)[0])
    assert not hasattr(pca, "components_")


@pytest.mark.parametrize("given", [md.PCA(1), [md.PCA], [md.PCA(1)] * 2])
def test_anything_but_a_list_of_distinct_estimators_is_refused(given):
    with pytest.raises(md.InputError, match="estimator"):
        md.fit_many(given, np.eye(3))

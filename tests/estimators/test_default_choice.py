"""A choice of k, and a component's stability, are judged against noise. Simulated unless named."""

import dask
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfTransformer

import mvca_dask as md
from mvca_dask._core.block import Block
from mvca_dask._methods import agreement, selection
from tests.estimators.simulated import blobs, counts, mixtures

slow = pytest.mark.slow


def low_rank(deviations, n_rows, n_columns, seed=0, aligned=False):
    """Unit noise about a few axes, with a mean in their span."""
    rng, k = np.random.default_rng(seed), len(deviations)
    axes = np.eye(k, n_columns) if aligned else np.linalg.qr(rng.normal(size=(n_columns, k)))[0].T
    return rng.normal(5, deviations, (n_rows, k)) @ axes + rng.normal(size=(n_rows, n_columns))


def structureless(kind, n_rows, n_columns, seed=0):
    rng, shape = np.random.default_rng(seed), (n_rows, n_columns)
    return {
        "gaussian": lambda: rng.normal(3, 1, shape),
        "cube": lambda: rng.random(shape),
        "correlated": lambda: rng.normal(size=shape) @ rng.normal(size=(n_columns, n_columns)),
        "unequal": lambda: rng.normal(size=shape) * np.linspace(1, 4, n_columns),
        "poisson": lambda: rng.poisson(1.0, shape).astype(float),
        "uneven poisson": lambda: rng.poisson(rng.gamma(2, 1, n_columns), shape).astype(float),
        "sparse": lambda: sp.csr_array(rng.poisson(0.1, shape).astype(float)),
    }[kind]()


def assert_no_k(model, X, ks):
    with pytest.warns(md.FitWarning, match="No k stands out, so no model"):
        result = md.sweep(model.set_params(random_state=0), X, ks)
    assert (result.best_k, result.best_estimator) == (None, None)
    assert list(result.table.index) == list(ks)
    return result


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_a_shuffled_copy_keeps_each_column_and_no_correlation(container):
    X = np.repeat(np.random.default_rng(0).poisson(0.5, (2000, 1)), 4, axis=1).astype(float)
    given = container(X.copy())
    copy = agreement.shuffled(Block(given), np.random.default_rng(1)).rows
    assert type(copy) is type(given)
    copy = sp.csr_array(copy).toarray()
    assert_array_equal(np.sort(copy, axis=0), np.sort(X, axis=0))
    assert_allclose(np.corrcoef(copy.T), np.eye(4), atol=0.08)
    assert_array_equal(sp.csr_array(given).toarray(), X)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    "model", [md.PCA(), md.MVCA(), md.KernelECA(kernel="linear", n_landmarks=80)], ids=repr
)
def test_a_dominant_axis_does_not_hide_the_rest(model, aligned):
    X = low_rank([30, 9, 6, 4, 3], 1000, 50, aligned=aligned)
    result = md.sweep(model.set_params(random_state=0), X, range(1, 10))
    assert (result.best_k, result.best_estimator.n_components_, result.warnings) == (5, 5, ())
    assert list(result.table["above_noise"]) == [True] * 5 + [False] * 4


@pytest.mark.parametrize("seed", range(8))
def test_the_planted_rank_with_any_shape_weights_and_container(seed):
    rng = np.random.default_rng(seed)
    k, shape = rng.integers(1, 6), [(900, 14), (120, 300), (400, 280), (300, 40)][seed % 4]
    X = low_rank(np.geomspace(10 ** rng.uniform(1, 3), 5, k), *shape, seed)
    weights = rng.integers(0, 4, len(X)).astype(float)
    X[weights == 0] = 1e3 * rng.normal(size=X[weights == 0].shape)
    rows = sp.csr_array(X) if seed % 3 == 0 else X.astype(np.float32)
    assert selection.rank_above_noise(Block(rows, weights=weights), 9, rng)[0] == k


@pytest.mark.parametrize("shape", [(40, 3), (60, 200), (1500, 12)])
@pytest.mark.parametrize("kind", ["gaussian", "cube", "unequal", "uneven poisson", "sparse"])
def test_noise_has_no_axes(kind, shape):
    result = assert_no_k(md.PCA(), structureless(kind, *shape), range(1, 3))
    assert not result.table["above_noise"].any()


def test_a_kernel_finds_groups_and_none_in_noise():
    model = md.KernelECA(n_landmarks=80, random_state=0)
    assert md.sweep(model, blobs(400, 8, 4)[0], range(2, 8)).best_k == 4
    # The kernel of three Gaussian columns has a step after its fourth eigenvalue.
    assert_no_k(model, structureless("gaussian", 400, 3), range(2, 8))


@pytest.mark.parametrize(
    ("model", "kind", "n_columns"),
    [
        (md.KMeans(), "cube", 2),
        pytest.param(md.KMeans(), "gaussian", 10, marks=slow),
        pytest.param(md.KMeans(), "correlated", 6, marks=slow),
        pytest.param(md.FuzzyCMeans(), "cube", 2, marks=slow),
        pytest.param(md.FuzzyCMeans(), "correlated", 3, marks=slow),
    ],
)
def test_one_cloud_has_no_clusters(model, kind, n_columns):
    result = assert_no_k(model, structureless(kind, 400, n_columns), range(2, 5))
    assert not result.table["above_noise"].any()


@slow
@pytest.mark.filterwarnings("ignore:The best k")
def test_a_rare_far_group_is_a_cluster():
    X = structureless("gaussian", 12_000, 3)
    X[:3] += 300
    assert md.sweep(md.KMeans(random_state=0), X, [2, 3]).best_k == 2


@slow
def test_fuzzy_clusters_that_overlap_are_compared_under_one_m():
    X = blobs(600, 20, 5, spread=6)[0]
    result = md.sweep(md.FuzzyCMeans(random_state=0), X, range(3, 7))
    assert result.best_k == 5
    m = result.best_estimator.m_
    assert m < 2
    fewer = md.FuzzyCMeans(3, m=m, random_state=0).fit(X)
    assert result.table["objective"][3] == pytest.approx(fewer.objective_, rel=5e-3)


@pytest.mark.parametrize("model", [md.Unmixing(), pytest.param(md.NMF(), marks=slow)], ids=repr)
def test_noise_has_no_sources(model):
    assert_no_k(model, structureless("poisson", 300, 20), [2, 3])


@slow
def test_topics_in_sparse_counts():
    assert md.sweep(md.NMF(random_state=0), sp.csr_array(counts(1000, 100)), [3, 4, 5]).best_k == 4


@slow
def test_sources_stand_out_from_faint_structure_beyond_them():
    X, rng = mixtures(400, 40, 4, noise=0.001)[0], np.random.default_rng(1)
    X += 0.01 * rng.random((400, 15)) @ rng.random((15, 40))
    result = md.sweep(md.NMF(tol=1e-4, random_state=0), X, [3, 4, 5])
    assert result.best_k == 4
    assert result.table["above_noise"].all()


def test_the_best_unmixing_is_a_plain_fit():
    X = mixtures(500, 20, 3, noise=0.01)[0]
    best = md.sweep(md.Unmixing(random_state=0), X, [2, 3, 4]).best_estimator
    assert_array_equal(best.components_, md.Unmixing(3, random_state=0).fit(X).components_)


@slow
@pytest.mark.filterwarnings("ignore:No k stands out")
def test_samson_is_given_no_more_than_its_three_sources(real_data):
    X = scipy.io.loadmat(real_data / "hyperspectral/samson_1.mat")["V"].T[::4]
    assert md.sweep(md.Unmixing(random_state=0), X, range(2, 7)).best_k in (3, None)


@slow
def test_tf_idf_of_reuters_has_no_last_topic(real_data):
    words = sp.csr_array(scipy.io.loadmat(real_data / "paper/Reuters21578.mat")["fea"])
    result = assert_no_k(md.NMF(), TfidfTransformer().fit_transform(words[::8, :1000]), range(2, 6))
    assert result.table["above_noise"].all()


def test_a_sample_that_the_budget_cannot_hold_is_refused():
    X = np.zeros((200_000, 20), np.float32)
    with (
        dask.config.set({"mvca.memory": "64MB"}),
        pytest.raises(md.BudgetError, match=r"room for [\d,]+ rows. sample_size=150,000 needs"),
    ):
        md.sweep(md.KMeans(sample_size=150_000), X, [2, 3])


@slow
@pytest.mark.parametrize(
    ("kind", "n_init"), [("poisson", 20), ("uneven poisson", 6), ("sparse", 4)]
)
def test_components_of_noise_are_not_stable(kind, n_init):
    model = md.ConsensusNMF(4, n_init, tol=1e-4, random_state=0).fit(structureless(kind, 500, 60))
    assert model.stability_.max() < 0.5


def test_planted_topics_are_stable():
    model = md.ConsensusNMF(4, 4, tol=1e-4, random_state=0).fit(counts(500, 60))
    assert model.stability_.min() > 0.75

"""However a matrix is held, cut or weighted, every estimator finds the same model."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

import mvca_dask as md
from tests.estimators import simulated
from tests.estimators.simulated import essence, every_estimator

X = simulated.counts(300, 40)
estimators = pytest.mark.parametrize("estimator", every_estimator(), ids=repr)


def assert_same_model(estimator, source, plain=X):
    expected, found = clone(estimator).fit(plain), clone(estimator).fit(source)
    assert_allclose(essence(found), essence(expected), atol=1e-7)
    assert_allclose(found.transform(source), expected.transform(plain), atol=1e-6)


def cuts(length):
    """Chunk sizes that add up to a length, empty chunks among them."""
    edges = st.lists(st.integers(0, length), max_size=4)
    return edges.map(lambda inner: tuple(np.diff([0, *sorted(inner), length]).tolist()))


@estimators
@settings(max_examples=4)
@given(chunks=st.tuples(cuts(300), cuts(40)))
def test_chunks_do_not_matter(estimator, chunks):
    assert_same_model(estimator, da.from_array(X, chunks))


@estimators
@pytest.mark.slow
def test_many_blocks_of_a_sharded_integer_store(estimator, tmp_path, scheduler, monkeypatch):
    monkeypatch.setattr("mvca_dask._core.passes.SMALLEST_BLOCK", 1)
    path = simulated.store(tmp_path, X.astype("uint8"), (20, 8), shards=(60, 16))
    assert_same_model(estimator, path)


@estimators
@pytest.mark.parametrize(
    "form", ["csr", "coo matrix", "blocks", "blocks under a dense meta", "store"]
)
def test_sparse_input_gives_the_dense_answer(estimator, form, tmp_path, monkeypatch):
    monkeypatch.setattr("mvca_dask._core.passes.SMALLEST_BLOCK", 1)
    forms = {
        "csr": lambda: sp.csr_array(X),
        "coo matrix": lambda: sp.coo_matrix(X.astype("int16")),
        "blocks": lambda: simulated.sparse_blocks(X, (70, 25)),
        "blocks under a dense meta": lambda: simulated.sparse_blocks(X, (70, 40), False),
        "store": lambda: simulated.csr_store(tmp_path, X),
    }
    assert_same_model(estimator, forms[form]())


@estimators
def test_a_block_that_is_wholly_masked(estimator, tmp_path, monkeypatch):
    monkeypatch.setattr("mvca_dask._core.passes.SMALLEST_BLOCK", 1)
    kept = (np.arange(300) // 100 != 1) & (np.arange(300) % 7 > 0)
    matrix = md.open_matrix(simulated.store(tmp_path, X, (20, 40)), mask=kept)
    assert_same_model(estimator, matrix, X[kept])


@pytest.mark.parametrize("chunks", [(30, 40), (7, 33)])
@pytest.mark.parametrize("kind", [md.MVCA, md.PCA])
def test_wide_chunks_keep_the_signs(kind, chunks):
    wide = simulated.graded(30, 200)
    assert_same_model(kind(5), da.from_array(wide, chunks), wide)


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans, md.NMF])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_seed_draws_the_same_sample_under_any_chunks_and_threads(kind, weighted):
    rows = np.abs(simulated.blobs(40_000, 5, 3, spread=2)[0])
    weights = np.random.default_rng(0).gamma(1, size=len(rows)) if weighted else None
    found = []
    for chunk, n_threads in ((40_000, 1), (2570, 3)):
        with dask.config.set(num_workers=n_threads):
            lazy = da.from_array(rows, (chunk, 5))
            found.append(essence(kind(3, random_state=0).fit(lazy, sample_weight=weights)))
    assert_allclose(*found, atol=1e-8)


STEPS = {"tol": 0, "max_iter": 5}
START = X[10:13] + 0.1


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "estimator",
    [
        *(model for model in every_estimator() if isinstance(model, md.MVCA | md.PCA)),
        md.KernelECA(3, n_landmarks=1000),
        md.KMeans(3, init=START, **STEPS),
        md.FuzzyCMeans(3, m=1.3, init=START, **STEPS),
        md.NMF(3, init="custom", alpha_H=0.01, **STEPS),
        md.NMF(3, init="custom", solver="mu", **STEPS),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_weight_counts_repeats(estimator, container):
    repeats = np.random.default_rng(0).integers(3, size=len(X))
    start = {"H": START} if isinstance(estimator, md.NMF) else {}
    weighted = clone(estimator).fit(container(X), sample_weight=repeats, **start)
    repeated = clone(estimator).fit(X.repeat(repeats, axis=0), **start)
    assert_allclose(weighted.transform(X), repeated.transform(X), atol=1e-6)


@estimators
def test_lazy_input_gives_lazy_output_in_regular_chunks(estimator, monkeypatch):
    monkeypatch.setattr("mvca_dask._core.passes.SMALLEST_BLOCK", 1)
    result = clone(estimator).fit_transform(da.from_array(X, ((110, 20, 169, 1), 40)))
    assert isinstance(result, da.Array)
    *whole, last = result.chunks[0]
    assert set(whole) <= {result.chunksize[0]}
    assert last <= result.chunksize[0]
    assert_allclose(result, clone(estimator).fit_transform(X), atol=1e-6)


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans])
def test_fit_predict_stays_lazy(kind):
    rows = simulated.blobs(200, 3, 3)[0]
    labels = kind(3, random_state=0).fit_predict(da.from_array(rows, (50, 3)))
    assert isinstance(labels, da.Array)
    assert_allclose(labels, kind(3, random_state=0).fit(rows).predict(rows))


@pytest.mark.parametrize(
    "estimator", [m for m in every_estimator(5) if getattr(m, "solver", "") != "mu"], ids=repr
)
@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
def test_fit_transform_is_fit_and_then_transform(estimator):
    rows = simulated.mixtures(400, 300, 5)[0]
    assert_allclose(
        clone(estimator).fit_transform(rows), clone(estimator).fit(rows).transform(rows)
    )


def test_a_client_that_is_not_the_default_serves_when_it_is_named(two_workers):
    X = np.random.default_rng(0).random((300, 5))
    with Client(two_workers, set_as_default=False) as client, dask.config.set(scheduler=client):
        before = two_workers.scheduler.n_tasks
        model = md.PCA(2).fit(X)
        assert two_workers.scheduler.n_tasks > before
    assert_allclose(model.components_, md.PCA(2).fit(X).components_)

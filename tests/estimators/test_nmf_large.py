"""The ways of a large NMF, on small simulated matrices: rough passes, and a sample by length."""

import pickle
from functools import reduce

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mvca_dask as md
from mvca_dask._core.block import Block
from mvca_dask._core.passes import Context, drive
from mvca_dask._estimators import factors
from mvca_dask._methods import nmf
from mvca_dask._methods.nmf import Objective, scoring
from mvca_dask._solvers.sampling import draw_by_length
from mvca_dask._storage.checkpoint import CheckpointFiles
from tests.estimators import oracles
from tests.estimators.simulated import counts, sparse_blocks

KL = {"beta_loss": "kullback-leibler"}


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(nmf, "LARGE_FIT", 0)
    monkeypatch.setattr(nmf, "SAMPLE_SIZE", 400)
    monkeypatch.setattr(factors, "cheap_rows", lambda _: 0)
    monkeypatch.setattr(factors, "least_precision", lambda _: np.dtype("f4"))


def objective(divergence, feature_weight=None):
    return Objective(divergence, np.dtype("f4"), feature_weight)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize(("loss", "sparse"), [({}, True), ({}, False), (KL, True)])
def test_rough_passes_report_the_exact_objective_in_any_chunks(loss, sparse):
    X = counts(8000, 40).astype("f4")
    rows = sp.csr_array(X) if sparse else X
    model = md.NMF(4, **loss, random_state=0).fit(rows)
    fitted = model.transform(rows).astype(float) @ model.components_
    exact = oracles.divergence(X, fitted) if loss else np.square(X - fitted).sum() / 2
    assert_allclose(model.reconstruction_err_**2 / 2, exact, rtol=2e-4)
    tight = md.NMF(4, **loss, init="custom", tol=1e-6).fit(rows, H=model.components_)
    assert model.reconstruction_err_ < 1.001 * tight.reconstruction_err_
    chunked = sparse_blocks(X, (1700, 40)) if sparse else da.from_array(X, (1700, 40))
    with dask.config.set({"num_workers": 1}):
        again = md.NMF(4, **loss, random_state=0).fit(chunked)
    assert_allclose(again.components_, model.components_, atol=1e-4)


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize(("loss", "sparse"), [({}, True), ({}, False), (KL, True)])
def test_float32_passes_resume_to_the_uninterrupted_result(loss, sparse, tmp_path, monkeypatch):
    X = counts(8000, 40).astype("f4")
    rows = sp.csr_array(X) if sparse else X
    model = md.NMF(4, **loss, tol=1e-5, random_state=0)
    expected = clone(model).fit(rows)
    save, saved = CheckpointFiles.save, []

    def save_twice(checkpoint, state):
        save(checkpoint, state)
        saved.append(state)
        if len(saved) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFiles, "due", lambda _: True)
        patch.setattr(CheckpointFiles, "save", save_twice)
        with pytest.raises(KeyboardInterrupt):
            model.set_params(checkpoint=tmp_path).fit(rows)
    assert saved[-1]["model_rough_steps"] > 0
    assert len(saved[-1]["history"]) == 1 < expected.n_iter_
    model.fit(rows)
    assert model.n_passes_ < expected.n_passes_
    assert_allclose(model.history_, expected.history_, rtol=1e-9)
    assert_allclose(model.components_, expected.components_, atol=1e-7)


@pytest.mark.usefixtures("small_is_large")
def test_a_few_heavy_rows_get_their_component_with_no_pass_more():
    X = counts(8000, 40).astype("f4")
    X[[100, 4000, 7000], 5] = 400
    model = md.NMF(5, max_passes=2, random_state=0).fit(sp.csr_array(X))
    assert model.components_[:, 5].max() > 0.99


def test_rough_steps_honour_weights_and_give_the_exact_sums():
    rng = np.random.default_rng(0)
    X, H, by_column = counts(300, 40), rng.gamma(0.3, size=(5, 40)) + 0.01, rng.integers(3, size=40)
    block = Block(sp.csr_array(X), weights=rng.random(300))
    weighted = objective(True, by_column.astype(float))
    W = scoring.Scorer(weighted, H)(block)
    ratios = np.divide(X, W @ H, where=(X > 0) & W.any(axis=1)[:, None], out=np.zeros(X.shape))
    accumulator = scoring.FactorSums(weighted, H, rough_steps=200)
    accumulator.add(block)
    sums, counted = accumulator.summary().sums, W * block.weights[:, None]
    assert_allclose(sums["below"][0], counted.sum(axis=0), atol=1e-4 * counted.sum())
    assert_allclose(sums["above"][by_column > 0], (ratios.T @ counted)[by_column > 0], 1e-2, 1e-2)


def test_less_slack_takes_more_steps_and_at_last_exact_passes():
    H = np.random.default_rng(0).gamma(0.3, size=(5, 40)) + 0.01
    block = Block(sp.csr_array(counts(300, 40)))
    few, more, exact = (
        scoring.rough_steps(objective(True), H, block, s) for s in (1e-2, 1e-5, 1e-13)
    )
    assert exact == 0 < few < more


def test_a_scorer_travels_without_what_it_has_made():
    scorer = scoring.Scorer(objective(False), np.random.default_rng(0).random((3, 40)))
    size, block = len(pickle.dumps(scorer)), Block(sp.csr_array(counts(20, 40)))
    W = scorer(block)
    assert len(pickle.dumps(scorer)) == size
    assert_array_equal(pickle.loads(pickle.dumps(scorer))(block), W)


def drawn(block, n_parts, seed):
    def run(reduction):
        summaries = []
        for part in np.array_split(np.arange(len(block)), n_parts):
            accumulator = reduction.new_accumulator()
            accumulator.add(block.take(slice(part[0], part[-1] + 1)))
            summaries.append(accumulator.summary())
        return reduce(reduction.merge, summaries)

    context, per_row = Context.of(block), block.rows.nnz / len(block)
    return drive(draw_by_length(context, 50, per_row, np.random.default_rng(seed)), run)


def test_a_sample_by_length_is_unbiased_and_ignores_the_chunks():
    rng = np.random.default_rng(0)
    X = counts(1000, 20) * rng.pareto(2, (1000, 1))
    block = Block(sp.csr_array(X), weights=rng.integers(3, size=1000).astype(float))
    assert_array_equal(drawn(block, 1, 0).index, drawn(block, 7, 0).index)
    samples = [drawn(block, 1, seed).block for seed in range(200)]
    means = [each.counts @ each.rows.power(2) / len(each) for each in samples]
    assert_allclose(np.mean(means, axis=0), block.counts @ X**2 / 1000, rtol=0.1, atol=0.01)
    assert len(drawn(Block(sp.csr_array((1000, 20))), 2, 0).block) == 50

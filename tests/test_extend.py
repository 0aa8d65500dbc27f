"""The manual's example of a new method."""

import re
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from tests.estimators.simulated import store

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def test_a_new_method_runs_on_the_engine(tmp_path, scheduler):
    source = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert len(source.splitlines()) < 60
    names = {"__name__": "__main__"}
    exec(source, names)
    rng = np.random.default_rng(0)
    X, weights = rng.exponential(size=(60_000, 3)), rng.random(60_000)
    path = store(tmp_path, X, (7000, 3))

    model = names["GeometricMedian"]().fit(path, sample_weight=weights)

    best = minimize(
        lambda centre: np.average(np.linalg.norm(X - centre, axis=1), weights=weights),
        np.ones(3),
        tol=1e-8,
    )
    assert_allclose(model.median_, best.x, atol=1e-5)
    expected = -np.linalg.norm(X - model.median_, axis=1)
    assert_allclose(model.score_samples(path).compute(), expected)
    assert_allclose(model.score_samples(X), expected)


def test_a_method_in_the_package_gets_restarts_and_checkpoints(tmp_path, scheduler):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (source,) = (block for block in blocks if "class KLines" in block)
    assert len(source.splitlines()) < 60
    names = {"__name__": "__main__"}
    exec(source, names)
    rng = np.random.default_rng(0)
    lines = np.linalg.qr(rng.normal(size=(5, 3)))[0].T
    X = lines[rng.integers(3, size=40_000)] * rng.normal(size=(40_000, 1))
    path = store(tmp_path, X + 0.01 * rng.normal(size=X.shape), (7000, 5))

    model = names["KLines"](3, checkpoint=tmp_path / "state", random_state=0).fit(path)

    assert_allclose(np.abs(model.components_ @ lines.T).max(axis=0), 1, atol=1e-4)
    assert list((tmp_path / "state").glob("checkpoint-*"))
    found, n_passes = model.components_, model.n_passes_
    assert_allclose(model.fit(path).components_, found)
    assert model.n_passes_ < n_passes

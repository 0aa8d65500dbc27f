"""Unmixing under its defaults, against the sources that simulated rows were mixed from."""

import dask
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mvca_dask as md
from examples.pet.phantom import Phantom, frame_weights
from examples.pet.scoring import angles, matching
from tests.estimators.simulated import store

NOISE = 0.01


def worst_angle(truth, model):
    found = model.components_
    return angles(truth, found[matching(truth, found)]).diagonal().max()


def scene(rng, k=3, shape=(3000, 40), concentration=0.3, most=1.0, n_pure=0):
    H, W = rng.random((k, shape[1])), rng.dirichlet([concentration] * k, 2 * shape[0])
    W = W[W.max(axis=1) <= most][: shape[0]]
    W[rng.choice(len(W), k * n_pure, replace=False)] = np.repeat(np.eye(k), n_pure, axis=0)
    return W @ H + rng.normal(0, NOISE, shape), H


def spoilt(X, kind, share, rng):
    X, top = X.copy(), X.max()
    places = rng.choice(len(X), int(share * len(X)), replace=False)
    rows = X[places]
    noise, columns = rng.normal(0, NOISE, (2, *rows.shape)), np.arange(X.shape[1])
    X[places] = {
        "noise": noise[0],
        "magnitudes": np.hypot(*noise),
        "zero": 0,
        "shade": rows * rng.random((len(rows), 1)) + noise[0],
        "hot": rows + top * (columns == rng.choice(columns, (len(rows), 1))),
        "stuck": np.where(columns == 7, 20 * top, rows),
        "saturated": top,
        "clipped": np.minimum(3 * rows, top),
        "fill": 1e20,
        "gain": 10 * rows,
        "junk": 5 * top * rng.random(rows.shape),
    }[kind]
    return X


FLAWS = [
    *(("noise", share) for share in (0.05, 0.2, 0.5)),
    *((kind, 0.3) for kind in ("magnitudes", "zero", "shade")),
    *((kind, 0.002) for kind in ("hot", "fill", "gain")),
    *((kind, 0.04) for kind in ("hot", "stuck", "saturated", "clipped", "junk")),
]


def in_budget(memory, model, X, **fit_params):
    with dask.config.set({"mvca.memory": memory}):
        return model.fit(X, **fit_params)


def left_over(model, X):
    return np.linalg.norm(X - model.transform(X) @ model.components_) / np.linalg.norm(X)


def muufl(real_data):
    Y = scipy.io.loadmat(real_data / "hyperspectral/muufl.mat")["Y"]
    return Y[:, :70].reshape(-1, 64).astype(float)


@pytest.mark.parametrize(("kind", "share"), FLAWS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=pytest.mark.slow)
            for o in ({"k": 5}, {"concentration": 1, "most": 0.8})
        ),
    ],
    ids=str,
)
def test_background_and_bad_pixels_leave_the_sources_alone(kind, share, options):
    rng = np.random.default_rng(0)
    X, H = scene(rng, **options)
    model = md.Unmixing(len(H)).fit(spoilt(X, kind, share, rng))
    assert worst_angle(H, model) < 1
    assert not model.warnings_


def test_flawed_rows_give_one_answer_however_they_are_stored():
    rng = np.random.default_rng(1)
    X = spoilt(spoilt(scene(rng)[0], "zero", 0.3, rng), "saturated", 0.1, rng)
    expected = md.Unmixing(3).fit(X).components_
    for same in (sp.csr_array(X), X.astype(np.float32)):
        assert_allclose(md.Unmixing(3).fit(same).components_, expected, atol=1e-4)


def test_weights_count_as_repeated_rows():
    rng = np.random.default_rng(2)
    X = spoilt(spoilt(scene(rng)[0], "noise", 0.3, rng), "hot", 0.01, rng)
    repeats = rng.integers(0, 4, len(X))
    weighted = md.Unmixing(3).fit(X, sample_weight=repeats)
    repeated = md.Unmixing(3).fit(np.repeat(X, repeats, axis=0))
    assert_allclose(weighted.components_, repeated.components_, atol=1e-6)


def test_a_group_of_outliers_is_a_source_only_if_one_is_lacking():
    rng = np.random.default_rng(3)
    (X, H), rare = scene(rng), rng.random(40)
    X = spoilt(X, "hot", 0.005, rng)
    X[:12] = rare + rng.normal(0, NOISE, (12, 40))
    assert worst_angle(H, md.Unmixing(3).fit(X)) < 1
    assert worst_angle(np.vstack([H, rare]), md.Unmixing(4).fit(X)) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_pure", "limit", "weighted"), [(60, 0.06, False), (60, 0.08, True), (0, 0.15, False)]
)
def test_a_small_budget_gives_the_sources_of_a_large_one(n_pure, limit, weighted):
    rng = np.random.default_rng(0)
    X, H = scene(rng, 4, (60_000, 100), 5 if n_pure else 1, 0.8, n_pure)
    weights = rng.exponential(size=len(X)) if weighted else None
    small, large = (
        in_budget(memory, md.Unmixing(4, random_state=0), X, sample_weight=weights)
        for memory in ("32MB", "2GB")
    )
    assert large.n_passes_ == 1 < small.n_passes_ <= 6
    assert small.method_ == large.method_
    assert max(worst_angle(H, small), worst_angle(H, large)) < limit
    residuals = small.residual_norms(X)
    error = np.sqrt(residuals**2 @ (weights if weighted else np.ones(len(X))))
    assert small.reconstruction_err_ == pytest.approx(error, rel=1e-3)


@pytest.mark.slow
def test_a_flawed_store_is_settled_on_all_its_rows_and_resumes(tmp_path):
    rng = np.random.default_rng(4)
    X, H = scene(rng, 3, (30_000, 40), 5, 0.8, n_pure=40)
    path = store(tmp_path, spoilt(spoilt(X, "noise", 0.4, rng), "hot", 0.01, rng), (2000, 40))
    model = md.Unmixing(3, checkpoint=tmp_path / "state", random_state=0)
    first = in_budget("24MB", model, path).components_
    assert worst_angle(H, model) < 0.2
    assert_allclose(in_budget("24MB", model, path).components_, first, atol=1e-9)


@pytest.mark.slow
def test_the_simulated_phantoms_curves_do_not_depend_on_the_budget():
    phantom = Phantom()
    X = phantom.activity().compute()[phantom.mask().compute()]
    small, large = (
        in_budget(memory, md.Unmixing(4, random_state=0), X, feature_weight=frame_weights())
        for memory in ("24MB", "2GB")
    )
    assert worst_angle(large.components_, small) < 0.3


def test_too_few_sources_are_reported():
    with pytest.warns(md.FitWarning, match="Try more"):
        md.Unmixing(3, "anchors").fit(scene(np.random.default_rng(0), k=5, concentration=0.1)[0])


@pytest.mark.parametrize(
    ("k", "half"),
    [(5, None), *(pytest.param(k, k, marks=pytest.mark.slow) for k in (3, 4, 5, 6))],
)
def test_auto_fits_muufl_about_as_well_as_any_method(real_data, k, half):
    X = muufl(real_data)
    X = X if half is None else X[np.random.default_rng(half).random(len(X)) < 0.5]
    error = left_over(md.Unmixing(k).fit(X), X)
    assert error < 0.045
    assert error < 1.3 * left_over(md.Unmixing(k, "anchors").fit(X), X)


@pytest.mark.slow
def test_a_method_that_fails_says_so(real_data):
    with pytest.warns(md.FitWarning) as caught:
        md.Unmixing(5, "min-volume").fit(muufl(real_data))
    assert any("three times the error" in str(warning.message) for warning in caught)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("noise", 0.3), ("hot", 0.04), ("saturated", 0.04)])
def test_samson_with_flaws(real_data, kind, share):
    X = scipy.io.loadmat(real_data / "hyperspectral/samson_1.mat")["V"].T
    truth = scipy.io.loadmat(real_data / "hyperspectral/samson_end3.mat")["M"].T
    X = spoilt(X, kind, share, np.random.default_rng(0))
    found = in_budget("32MB", md.Unmixing(3, random_state=0), X).components_
    assert np.radians(angles(truth, found[matching(truth, found)]).diagonal()).mean() <= 0.027


@pytest.mark.parametrize("k", [2, 3])
def test_a_real_scan_with_background_uses_every_source(real_data, k):
    X = scipy.io.loadmat(real_data / "mri/dce_invivo.mat")["DCEdata"].reshape(25, -1).T[::3]
    values = np.linalg.svd(X, compute_uv=False)
    least = np.linalg.norm(values[k:]) / np.linalg.norm(values)
    model = md.Unmixing(k).fit(X)
    assert left_over(model, X) < 1.1 * least
    assert not model.warnings_

"""Column weights f, against fits to X·√f and against scikit-learn. All the data is simulated."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition
from sklearn.base import clone
from sklearn.preprocessing import normalize

import mvca_dask as md
from mvca_dask._storage.checkpoint import CheckpointFiles
from tests.estimators import oracles
from tests.estimators.simulated import blobs, counts, graded, store

slow = pytest.mark.slow
F = np.random.default_rng(1).gamma(1, size=12) + 0.01
ROOTS = np.sqrt(F)
X = blobs(240, 12, 4, spread=2)[0] + 3
#: X with two columns of junk, where a QR decomposition is least exact and elsewhere.
JUNK = [0, 6]
SPOILT = np.insert(X, [0, 5], np.random.default_rng(2).normal(1e9, 1e8, (240, 2)), axis=1)
ZEROED = np.insert(F, [0, 5], 0)
SOLVERS = ["tall", "wide", "krylov"]
MODELS = [
    md.PCA(3),
    md.PCA(3, solver="wide", whiten=True),
    md.PCA(3, solver="krylov", center=False, random_state=0),
    md.PCA(3, rotation="varimax"),
    md.PCA(3, rotation="promax", whiten=True),
    md.MVCA(3),
    md.MVCA(3, solver="wide"),
    md.MVCA(3, solver="krylov", random_state=0),
    md.KernelECA(3, n_landmarks=40, random_state=0),
    md.KernelECA(3, kernel="cosine", n_landmarks=40, random_state=0),
    md.KMeans(4, random_state=0),
    md.KMeans(4, metric="cosine", random_state=0),
    md.FuzzyCMeans(4, random_state=0),
]
ONE_OF_EACH = [MODELS[i] for i in (2, 5, 8, 10, 11, 12)]


def assert_close(found, expected, tol=1e-7):
    assert_allclose(found, expected, rtol=0, atol=tol * np.abs(np.asarray(expected)).max())


def in_units(model, rows):
    """Return the centres or the reconstructed rows, or None if the model has neither."""
    if hasattr(model, "inverse_transform"):
        return np.asarray(model.inverse_transform(model.transform(rows)))
    return getattr(model, "cluster_centers_", None)


def regression(scores, columns):
    return scores @ np.linalg.lstsq(scores, columns)[0]


def with_gaps(rows):
    return np.where(np.random.default_rng(3).random(rows.shape) < 0.1, np.nan, rows)


@pytest.mark.parametrize("form", [np.asarray, pytest.param(sp.csr_array, marks=slow)])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_weights_equal_scaled_columns(model, form):
    weighted, plain = clone(model).fit(form(X), feature_weight=F), clone(model).fit(X * ROOTS)
    assert_close(weighted.transform(form(X)), plain.transform(X * ROOTS), 1e-6)
    assert_allclose(weighted.relative_error_, plain.relative_error_, rtol=1e-6)
    if (found := in_units(weighted, X)) is not None:
        assert_close(found, in_units(plain, X * ROOTS) / ROOTS, 1e-6)


@slow
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_junk_of_weight_zero_changes_nothing(model, form):
    spoilt = clone(model).fit(form(SPOILT), feature_weight=ZEROED)
    clean = clone(model).fit(X, feature_weight=F)
    assert_close(spoilt.transform(form(SPOILT)), clean.transform(X), 1e-6)
    assert_allclose(spoilt.relative_error_, clean.relative_error_, rtol=1e-6)
    if hasattr(model, "score"):
        assert_allclose(spoilt.score(form(SPOILT)), clean.score(X), rtol=1e-6)
    if (found := in_units(spoilt, SPOILT)) is None:
        return
    assert_close(np.delete(found, JUNK, axis=1), in_units(clean, X), 1e-6)
    scores, junk = clean.transform(X), SPOILT[:, JUNK]
    if isinstance(model, md.FuzzyCMeans):
        expected = normalize(scores.T**clean.m_, "l1") @ junk
    elif getattr(model, "metric", "") == "cosine":
        sums = np.eye(4)[clean.labels_].T @ (SPOILT / np.sqrt(X**2 @ F)[:, None])
        expected = sums[:, JUNK] / np.sqrt(sums**2 @ ZEROED)[:, None]
    elif isinstance(model, md.KMeans):
        expected = normalize(np.eye(4)[clean.labels_].T, "l1") @ junk
    else:
        mean = junk.mean(axis=0) * getattr(model, "center", False)
        expected = mean + regression(scores, junk - mean)
    assert_close(found[:, JUNK], expected, 1e-4 if isinstance(model, md.FuzzyCMeans) else 1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_apply_after_scaling(solver):
    model = md.PCA(3, scale=True, solver=solver, random_state=0).fit(X, feature_weight=F)
    spreads = model.scale_ / ROOTS
    peer = decomposition.PCA(3).fit(X / spreads)
    assert_allclose(model.scale_, X.std(axis=0))
    assert_allclose(model.mean_, X.mean(axis=0))
    assert_close(model.components_, peer.components_)
    assert_close(model.get_covariance(), peer.get_covariance() * np.outer(spreads, spreads))
    assert_close(model.get_precision(), peer.get_precision() / np.outer(spreads, spreads))
    assert_allclose(model.score(X), peer.score(X / spreads) - np.log(spreads).sum())
    fitted = peer.inverse_transform(peer.transform(X / spreads)) * spreads
    assert_close(model.residual_norms(X), np.linalg.norm(X - fitted, axis=1))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_column_of_weight_zero_adds_no_axis(solver):
    model = md.PCA(solver=solver, random_state=0).fit(SPOILT, feature_weight=ZEROED)
    assert_close(model.components_ @ model.components_.T, np.eye(12))
    assert_close(np.delete(in_units(model, SPOILT), JUNK, axis=1), X)


@slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_standardized_sparse_rows(solver):
    rows = np.delete(counts(200, 13), 5, axis=1)
    matrix = md.open_matrix(sp.csr_array(rows)).standardize()
    model = md.PCA(3, solver=solver, random_state=0).fit(matrix, feature_weight=F)
    weighted = (rows - rows.mean(axis=0)) / rows.std(axis=0, ddof=1) * ROOTS
    assert_close(model.transform(matrix), weighted @ oracles.pca(weighted, 3)[0].T)


@slow
@pytest.mark.parametrize("shape", [(400, 300), (40, 600)])
@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_of_any_size_keep_the_reconstruction(solver, shape, tmp_path):
    rows = graded(*shape)
    weights = np.resize([0, 1e-60, 1e-17, 1e-9, 1, 2, 0.5], shape[1])
    model = md.PCA(20, solver=solver, random_state=0)
    with dask.config.set({"mvca.memory": "96MiB"}):
        model.fit(store(tmp_path, rows, (50, 100)), feature_weight=weights)
    centred = rows - rows.mean(axis=0)
    scores = centred * np.sqrt(weights) @ oracles.pca(rows * np.sqrt(weights), 20)[0].T
    assert_close(in_units(model, rows), rows.mean(axis=0) + regression(scores, centred), 1e-6)


@slow
@pytest.mark.parametrize("factor", [1e-45, 1e-7, 1e7, 1e45])
@pytest.mark.parametrize("model", ONE_OF_EACH, ids=repr)
def test_float32_rows_under_weights_of_any_size(model, factor):
    rows = X.astype(np.float32)
    scaled = clone(model).fit(rows, feature_weight=F * factor)
    plain = clone(model).fit(X, feature_weight=F)
    assert_allclose(scaled.relative_error_, plain.relative_error_, rtol=1e-4)
    assert scaled.transform(rows).dtype == np.float32
    if hasattr(plain, "labels_"):
        assert_array_equal(scaled.predict(rows), plain.labels_)


@slow
@pytest.mark.parametrize("weights", [F, F * np.resize([1, 1, 1, 1e3], 12)])
def test_gaps_are_filled_as_in_scaled_columns(weights):
    rows, roots = with_gaps(X), np.sqrt(weights)
    model = md.PCA(3, missing="ignore", random_state=0)
    expected = in_units(clone(model).fit(rows * roots), rows * roots) / roots
    assert_close(in_units(model.fit(rows, feature_weight=weights), rows), expected, 1e-6)


@slow
@pytest.mark.parametrize("scale", [False, True])
def test_junk_does_not_change_how_gaps_are_filled(scale):
    rows = with_gaps(SPOILT)
    rows[:, 0] = 1e9 * X[:, 1]
    others = np.delete(rows, JUNK, axis=1)
    model = md.PCA(3, missing="ignore", scale=scale, tol=1e-13, random_state=0)
    clean = in_units(clone(model).fit(others, feature_weight=F), others)
    found = in_units(model.fit(rows, feature_weight=ZEROED), rows)
    assert_close(np.delete(found, JUNK, axis=1), clean, 1e-6)
    centred = rows[:, 0] - rows[:, 0].mean()
    assert_close(found[:, 0], rows[:, 0].mean() + regression(model.transform(rows), centred), 0.01)


def test_kmeans_from_given_centres_is_scikit_learns(tmp_path):
    model = md.KMeans(4, init=X[:4]).fit(X, feature_weight=F)
    peer = cluster.KMeans(4, init=X[:4] * ROOTS, tol=0).fit(X * ROOTS)
    assert_close(model.cluster_centers_, peer.cluster_centers_ / ROOTS)
    assert_allclose([model.inertia_, -model.score(X)], peer.inertia_)
    distances = peer.transform(X * ROOTS)
    assert_array_equal(model.nearest(X, 2)[1], distances.argsort(axis=0)[:2].T)
    model.export(tmp_path / "rows.csv", X, distances=True)
    exported = np.genfromtxt(tmp_path / "rows.csv", delimiter=",", names=True)
    assert_close(exported["distance"], distances.min(axis=1))


@pytest.mark.parametrize("form", [np.asarray, pytest.param(sp.csr_array, marks=slow)])
def test_a_row_of_nothing_but_junk_has_no_angle(form):
    rows = np.vstack([SPOILT, SPOILT[:60] * (ZEROED == 0)])
    model = md.KMeans(4, metric="cosine", init=SPOILT[:4])
    found = clone(model).fit(form(rows), feature_weight=ZEROED)
    expected = model.fit(SPOILT, feature_weight=ZEROED)
    assert_allclose(found.cluster_centers_, expected.cluster_centers_)
    assert_allclose(found.inertia_, expected.inertia_)


@slow
@pytest.mark.filterwarnings("ignore:With max_passes=1")
@pytest.mark.parametrize(
    "model",
    [
        md.KMeans(40, random_state=0),
        md.KMeans(40, metric="cosine", random_state=0),
        md.KMeans(4, max_passes=1, sample_size=2000, random_state=0),
        md.FuzzyCMeans(4, max_passes=2, sample_size=2000, random_state=0),
    ],
    ids=repr,
)
def test_grown_starts_and_samples_on_disk(model, tmp_path):
    rows = blobs(30_000, 14, model.n_clusters, spread=0.05)[0].astype(np.float32)
    roots = np.sqrt(ZEROED)
    with dask.config.set({"mvca.memory": "48MiB"}):
        found = clone(model).fit(store(tmp_path, rows, (3000, 14)), feature_weight=ZEROED)
        labels = np.asarray(found.labels_)
    if getattr(model, "metric", "") == "cosine":
        rows = rows / np.sqrt(rows**2 @ ZEROED)[:, None]
    distances = oracles.squared_distances(rows * roots, found.cluster_centers_ * roots)
    assert_array_equal(labels, distances.argmin(axis=1))
    means = normalize(np.eye(model.n_clusters)[labels].T, "l1") @ rows
    assert_close(found.cluster_centers_, means, 2e-3)


@slow
@pytest.mark.parametrize("model", [md.PCA(3, scale=True), *ONE_OF_EACH[1:2], *ONE_OF_EACH[3:]])
def test_partial_fit_keeps_the_weights_through_saving(model, tmp_path):
    clone(model).partial_fit(SPOILT[:120], feature_weight=ZEROED).save(tmp_path / "m.zarr")
    found = md.load(tmp_path / "m.zarr")
    with pytest.raises(md.InputError, match="feature_weight differs"):
        found.partial_fit(SPOILT[120:], feature_weight=ZEROED + 1)
    found.partial_fit(SPOILT[120:])
    expected = clone(model).partial_fit(X[:120], feature_weight=F)
    expected.partial_fit(X[120:], feature_weight=F)
    assert_close(found.transform(SPOILT), expected.transform(X), 1e-6)
    if hasattr(model, "solver"):
        assert_close(found.transform(SPOILT), clone(model).fit_transform(X, feature_weight=F))


@slow
def test_fit_many_on_a_masked_store_and_saving(scheduler, tmp_path):
    kept = np.arange(14) != 3
    matrix = md.open_matrix(store(tmp_path, SPOILT, (50, 14)), mask=kept)
    models = md.fit_many(map(clone, ONE_OF_EACH), matrix, feature_weight=ZEROED)
    rows = (SPOILT * np.sqrt(ZEROED))[:, kept & (ZEROED > 0)]
    for number, model in enumerate(models):
        model.save(tmp_path / f"{number}.zarr")
        loaded = md.load(tmp_path / f"{number}.zarr")
        assert_array_equal(loaded.feature_weight_, ZEROED[kept])
        assert_close(loaded.transform(SPOILT), clone(model).fit_transform(rows), 1e-6)


@slow
@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize("model", ONE_OF_EACH, ids=repr)
def test_sweep(model):
    found = md.sweep(model, X, range(2, 6), feature_weight=F)
    expected = md.sweep(model, X * ROOTS, range(2, 6))
    assert found.best_k == expected.best_k is not None
    assert_allclose(found.table.astype(float), expected.table.astype(float), rtol=1e-5)
    assert_close(found.best_estimator.transform(X), expected.best_estimator.transform(X * ROOTS))


@slow
@pytest.mark.parametrize(
    "model", [*ONE_OF_EACH[3:], ONE_OF_EACH[0], md.PCA(3, missing="ignore", random_state=0)]
)
@pytest.mark.parametrize(("first", "other"), [(None, F), (F, None), (F, F[::-1])])
def test_a_checkpoint_resumes_only_under_its_own_weights(model, first, other, tmp_path):
    model = clone(model).set_params(checkpoint=tmp_path)
    scores = model.fit_transform(X, feature_weight=first)
    with pytest.raises(md.InputError, match="is of a fit"):
        model.fit(X, feature_weight=other)
    assert_close(model.fit_transform(X, feature_weight=first), scores)


def test_a_checkpoint_that_names_no_weights_had_none(tmp_path):
    with CheckpointFiles(tmp_path, {}) as old:
        old.open("data")
        old.save({"step": np.array(1)})
    assert CheckpointFiles(tmp_path, {"feature_weight": "None"}).open("data") == {"step": 1}
    with pytest.raises(md.InputError, match="feature_weight was None"):
        CheckpointFiles(tmp_path, {"feature_weight": "an array"}).open("data")


@pytest.mark.parametrize("model", ONE_OF_EACH, ids=repr)
def test_bad_weights_are_refused(model):
    for weights, message in [
        (F - 1, "not negative"),
        (np.append(F[1:], np.nan), "is nan for column 11"),
        (np.append(F[1:], np.inf), "is inf for column 11"),
        (F * 0, "is zero"),
        (F * 1e200, "Divide"),
        (F * 1e-200, "Divide"),
        (F[1:], "each of the 12 columns"),
        ("decay", "BIDS sidecar"),
    ]:
        with pytest.raises(md.InputError, match=message):
            clone(model).fit(X, feature_weight=weights)


def test_factors_that_scaling_would_cancel_are_refused():
    matrix = md.open_matrix(X, feature_scale=ROOTS)
    model = md.PCA(2, scale=True)
    for call in (model.fit, model.partial_fit, md.Matrix.standardize):
        for given in (matrix, matrix[:, 1:]):
            with pytest.raises(md.InputError, match=r"cancel .* feature_weight"):
                call(given)


def test_factors_that_lose_nothing_to_scaling_are_taken():
    model, expected = md.PCA(2, scale=True), oracles.pca(X / X.std(axis=0), 2)[0]
    assert_close(model.fit(md.open_matrix(X, feature_scale=np.full(12, 1e3))).components_, expected)
    assert_close(model.fit(md.open_matrix(X).standardize(center=False)).components_, expected)
    rows = normalize(X * ROOTS)
    model.fit(md.open_matrix(X, feature_scale=ROOTS, normalize="l2"))
    assert_close(model.components_, oracles.pca(rows / rows.std(axis=0), 2)[0])

"""Unmixing, consensus and the choice of k. The data is simulated unless a test takes real_data."""

import json

import dask
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment

import mvca_dask as md
from examples.pet import phantom as pet
from examples.pet.scoring import angles, matching
from tests.estimators import oracles
from tests.estimators.simulated import blobs, counts, mixtures, store
from tests.studies.test_jobs import in_a_folder, run  # noqa: F401


def degrees_off(truth, found):
    return angles(truth, found[matching(truth, found)]).diagonal()


def mixed(k, concentration, most, noise, seed, n_rows=4000):
    rng = np.random.default_rng(seed)
    W, H = rng.dirichlet([concentration] * k, 3 * n_rows), rng.random((k, 50))
    W = W[W.max(axis=1) <= most][:n_rows]
    return W @ H + noise * rng.standard_normal((len(W), 50)), W, H


def scan(phantom):
    return phantom.activity().compute()[phantom.mask().compute()]


@pytest.mark.parametrize(
    ("k", "concentration", "most", "noise", "method"),
    [
        (3, 1, 0.8, 0.02, "min-volume"),
        (6, 0.5, 0.7, 0.01, "min-volume"),
        (4, 1, 0.75, 0, "min-volume"),
        (4, 0.2, 1, 0.02, "anchors"),
    ],
)
def test_sources_come_in_the_datas_units(k, concentration, most, noise, method):
    X, W, H = mixed(k, concentration, most, noise, seed=k + 10)
    model = md.Unmixing(k).fit(X)
    order = matching(H, model.components_)
    assert model.method_ == method
    assert np.radians(degrees_off(H, model.components_)).max() < 0.05
    assert_allclose(model.components_[order], H, atol=0.05)
    assert np.sqrt(np.mean((model.transform(X)[:, order] - W) ** 2)) < 0.03
    assert_allclose(md.Unmixing(k).fit(sp.csr_array(X)).components_, model.components_, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "X", "doubt"),
    [
        (md.Unmixing(3), mixed(3, 8, 1, 0.002, 0)[0], "few lack any one source"),
        (md.Unmixing(3, "anchors"), mixed(3, 1, 0.7, 0.01, 0)[0], "outside the purest"),
        (md.Unmixing(4), mixed(3, 0.3, 1, 0.02, 0)[0], "no stronger than the noise"),
    ],
)
def test_rows_that_cannot_tell_say_so(model, X, doubt):
    with pytest.warns(md.FitWarning) as caught:
        model.fit(X)
    assert any(doubt in str(warning.message) for warning in caught)


def test_a_rare_source_is_found_out_of_core(tmp_path, scheduler):
    X, _, H = mixed(3, 0.2, 1, 0.01, 0, n_rows=100_000)
    rare = np.random.default_rng(1).random(50)
    X[5000:5030] = rare
    with dask.config.set({"mvca.memory": "24MB"}):
        model = md.Unmixing(4, random_state=0).fit(store(tmp_path, X, (2000, 50)))
    assert model.n_passes_ <= 12
    assert degrees_off(np.vstack([H, rare]), model.components_).max() < 2


def test_samson(real_data):
    X = scipy.io.loadmat(real_data / "hyperspectral/samson_1.mat")["V"].T
    truth = scipy.io.loadmat(real_data / "hyperspectral/samson_end3.mat")["M"].T
    assert np.radians(degrees_off(truth, md.Unmixing(3).fit(X).components_)).mean() <= 0.027


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 10))]
)
def test_the_phantoms_curves(seed):
    model = md.Unmixing(4).fit(scan(pet.Phantom(seed=seed)), feature_weight=pet.frame_weights())
    assert degrees_off(pet.tissue_curves(), model.components_).max() < 5


def test_a_scan_its_sidecar_and_its_blood_give_maps_and_curves(tmp_path):
    phantom, blood = pet.Phantom(), pet.tissue_curves()[0]
    nibabel.Nifti1Image(phantom.activity().compute(), np.eye(4)).to_filename("s_pet.nii")
    nibabel.Nifti1Image(phantom.mask().compute().astype("u1"), np.eye(4)).to_filename("head.nii")
    timing = {"FrameTimesStart": [*pet.FRAME_STARTS], "FrameDuration": [*pet.FRAME_DURATIONS]}
    (tmp_path / "s_pet.json").write_text(json.dumps({**timing, "TracerRadionuclide": "C11"}))
    samples = {"time": pet.FRAME_STARTS + 10, "whole_blood_radioactivity": phantom.sampled_blood()}
    pd.DataFrame(samples).to_csv("blood.tsv", sep="\t", na_rep="n/a", index=False)
    said = run(
        "unmix s_pet.nii --mask head.nii -k 4 --feature-weight decay --blood blood.tsv -o m.zarr "
        "--export maps.nii --export-components curves.csv"
    )
    model = md.load("m.zarr")
    own = matching(pet.tissue_curves(), model.components_)[0]
    assert f"Scaled component {own}" in said
    assert_allclose(model.feature_weight_, pet.frame_weights())
    area = pd.read_csv("curves.csv")[f"components_{own}"] @ pet.FRAME_DURATIONS
    assert area == pytest.approx(blood @ pet.FRAME_DURATIONS, rel=0.1)
    found, true = (
        nibabel.load("maps.nii").get_fdata()[..., own],
        phantom.fractions().compute()[..., 0],
    )
    assert np.sqrt(np.nanmean((found - true) ** 2)) < 0.06
    run("report m.zarr -o m.html")


@pytest.mark.slow
def test_twenty_starts_cost_the_passes_of_one_and_tell_stable_from_spurious(tmp_path, scheduler):
    X, _, H = mixtures(20_000, 20, 3)
    path = store(tmp_path, X, (5000, 20))
    one, many = (
        md.ConsensusNMF(3, n, random_state=0).fit(path) for n in (1, 20 if not scheduler else 3)
    )
    assert many.n_passes_ <= one.n_passes_ + 2
    assert degrees_off(H, many.components_).max() < 8
    assert many.stability_.min() > 0.8
    assert md.ConsensusNMF(7, 5, tol=1e-3, random_state=0).fit(X[:500]).stability_.min() < 0.6


def test_golubs_three_classes(real_data):
    X = pd.read_csv(real_data / "golub/ALL_AML_data.txt", sep="\t", header=None).to_numpy().T
    labels = md.ConsensusNMF(3, random_state=0).fit_transform(X).argmax(axis=1)
    assert md.metrics.clustering_error(np.repeat(range(3), [19, 8, 11]), labels) <= 2 / 38


@pytest.mark.slow
def test_gene_programmes_agree_between_seeds(real_data):
    path = real_data / "singlecell/pbmc_facs.h5ad"
    first, second = (md.ConsensusNMF(10, random_state=n).fit(path) for n in (0, 1))
    assert np.median(first.stability_) > 0.6
    cosines = first.components_ @ second.components_.T
    assert np.median(cosines[linear_sum_assignment(-cosines)]) > 0.99


@pytest.mark.parametrize("model", [md.Unmixing(3), md.ConsensusNMF(3, 3)], ids=repr)
def test_a_checkpoint_gives_the_same_model_again(model, tmp_path):
    X = mixed(3, 0.2, 1, 0, 0, n_rows=300)[0]
    model.set_params(checkpoint=tmp_path / "state")
    first = dict(vars(model.fit(X)))
    for name in first.keys() & {"components_", "stability_"}:
        assert_allclose(getattr(model.fit(X), name), first[name])


@pytest.mark.parametrize("kind", [md.Unmixing, md.ConsensusNMF])
@pytest.mark.filterwarnings("ignore:These rows may not")
def test_a_sweep_takes_the_new_estimators(kind):
    model = (
        kind(random_state=0) if kind is md.Unmixing else kind(n_init=2, tol=1e-4, random_state=0)
    )
    result = md.sweep(model, np.abs(mixed(3, 0.2, 1, 0.02, 0, n_rows=400)[0]), [2, 3, 4])
    assert (result.best_k, result.warnings) == (3, ())
    assert result.table["stability"][3] > 0.9


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.slow
def test_the_choice_on_the_phantom_does_not_move_with_the_seed():
    X = scan(pet.Phantom()) * np.sqrt(pet.frame_weights())
    found = {md.sweep(md.FuzzyCMeans(random_state=n), X, range(2, 8)).best_k for n in range(4)}
    assert len(found) == 1


@pytest.mark.parametrize("model", [md.KMeans(), md.FuzzyCMeans(m=1.5), md.PCA()], ids=repr)
def test_a_sweep_says_when_it_is_in_doubt(model):
    model.set_params(random_state=0)
    with pytest.warns(md.FitWarning) as caught:
        result = md.sweep(model, np.random.default_rng(0).normal(size=(500, 12)), range(2, 7))
    assert "No k stands out" in result.warnings[0]
    assert {*result.warnings} <= {str(warning.message) for warning in caught}
    with pytest.warns(md.FitWarning) as caught:
        result = md.sweep(
            model, blobs(500, 12, 5)[0], range(2, 5 + (not isinstance(model, md.PCA)))
        )
    assert "edge of the range" in result.warnings[-1]
    assert result.table["stability"].iloc[-1] > 0.9


def test_the_fuzziness_that_keeps_centres_apart():
    X = blobs(600, 200, 4, spread=14)[0]
    with pytest.warns(md.FitWarning, match="coincide"):
        md.FuzzyCMeans(4, m=2, random_state=0).fit(X)
    model = md.FuzzyCMeans(4, m="auto", random_state=0).fit(X)
    assert 1 < model.m_ < 1.5
    assert md.metrics.clustering_error(blobs(600, 200, 4, spread=14)[1], model.labels_) == 0
    same = md.FuzzyCMeans(4, m=model.m_, init=model.cluster_centers_).fit(X)
    assert_allclose(model.transform(X), same.transform(X), atol=1e-3)
    assert md.FuzzyCMeans(3, m="auto").fit(blobs(300, 2, 3, spread=0.3)[0]).m_ == 2


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "model", [md.MVCA(3), md.PCA(3, scale=True, whiten=True), md.PCA(30), md.NMF(3)], ids=repr
)
def test_residual_norms(model, kind):
    X = counts(200, 30)
    rebuilt = model.fit(X).inverse_transform(model.transform(X))
    assert_allclose(model.residual_norms(kind(X)), np.linalg.norm(X - rebuilt, axis=1), atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": True}], ids=str)
def test_gaps_are_filled_as_dense_em_fills_them(options, tmp_path, scheduler):
    rng = np.random.default_rng(0)
    whole = mixtures(200, 8, 4, noise=0.2)[0]
    whole *= np.arange(1, 9) ** 0.3 / whole.std(axis=0)
    gaps = rng.random(whole.shape) < 0.15
    X = np.where(gaps, np.nan, whole)
    scales = np.nanstd(X, axis=0) if options.get("scale") else 1
    centred = "center" not in options
    filled, mean = oracles.filled_by_ppca(X / scales, 2, centred)
    axes = oracles.pca(filled - mean, 2, False)[0]
    roots = np.where(gaps, np.sqrt(1 + 10 * (2 / 8) ** 2), 1)
    rows = zip(roots, filled - mean, strict=True)
    fits = np.array([np.linalg.lstsq((axes * r).T, x * r)[0] for r, x in rows]) @ axes
    model = md.PCA(2, missing="ignore", random_state=0, **options).fit(store(tmp_path, X, (90, 8)))
    variances = np.linalg.svd(fits, compute_uv=False)[:2] ** 2
    total = variances.sum() + np.square(filled - mean - fits).sum()
    assert_allclose(model.components_, oracles.pca(fits, 2, False)[0], atol=1e-4)
    assert_allclose(model.explained_variance_ratio_, variances / total, rtol=1e-3)
    rebuilt = (fits + mean) * scales
    assert_allclose(model.inverse_transform(model.transform(X)), rebuilt, atol=2e-3)
    expected = np.sqrt(np.nansum((X - rebuilt) ** 2, axis=1))
    assert_allclose(model.residual_norms(X), expected, atol=1e-3)


def test_dropping_most_of_the_data_warns_but_land_does_not():
    X = np.random.default_rng(0).random((50, 450))
    with pytest.warns(md.FitWarning, match="keeps only .* missing='ignore'"):
        md.open_matrix(np.where(X < 0.05, np.nan, X), dropna="columns")
    assert (
        md.open_matrix(np.where(np.arange(450) < 400, np.nan, X), dropna="columns").shape[1] == 50
    )


@pytest.mark.parametrize("rotation", ["varimax", "promax"])
def test_a_rotation_changes_the_axes_and_not_the_fit(rotation):
    X = mixtures(300, 20, 5)[0]
    plain, turned = md.PCA(3).fit(X), md.PCA(3, rotation=rotation).fit(X)
    scores = turned.transform(X)
    assert_allclose(turned.inverse_transform(scores), plain.inverse_transform(plain.transform(X)))
    assert_allclose(scores.var(axis=0, ddof=1), turned.explained_variance_)
    assert_allclose(turned.score(X), plain.score(X))
    assert (turned.components_**4).sum() > (plain.components_**4).sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rotation", "power"), [("varimax", 1), ("promax", 4)])
def test_a_rotation_is_xeofs(rotation, power):
    import xarray as xr
    import xeofs

    X = mixtures(300, 20, 5)[0]
    field = xr.DataArray(X, {"time": range(300), "x": range(20)})
    rotator = xeofs.single.EOFRotator(n_modes=3, power=power, rtol=1e-14)
    rotator.fit(xeofs.single.EOF(n_modes=3, solver="full").fit(field, "time"))
    model = md.PCA(3, rotation=rotation).fit(X)
    assert_allclose(model.explained_variance_, rotator.explained_variance(), rtol=1e-5)
    assert_allclose(np.abs(model.components_), np.abs(rotator.components()), atol=1e-5)

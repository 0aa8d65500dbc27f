"""A result says how good it is, and its scale means what it seems to. Inputs are simulated."""

import base64
import json
import re
import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import kl_div
from sklearn.metrics.pairwise import rbf_kernel

import mvca_dask as md
from mvca_dask._cli import main

KL = {"beta_loss": "kullback-leibler", "random_state": 0}
SHARE = "error as a share of the data"
FORMS = pytest.mark.parametrize("form", [np.asarray, sp.csr_array])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, status=0):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def documents():
    """The first has 60 words of a flat topic and 40 of a peaked one, which has fewer in all."""
    rng = np.random.default_rng(0)
    counts = rng.integers(10, [100, 50], (60, 2)) * np.tile([[1, 1], [1, 0], [0, 1]], (20, 1))
    counts[0] = 60, 40
    flat = rng.multinomial(counts[:, 0], np.full(40, 1 / 40))
    peaked = rng.multinomial(counts[:, 1], [0.9, 0.1])
    X = np.hstack([flat, peaked]).astype(float)
    totals = X.sum(axis=0) * [np.arange(42) < 40, np.arange(42) >= 40]
    return X, counts, totals / totals.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X: md.NMF(2, **KL).fit(X),
        lambda X: md.NMF(2, **KL).fit(sp.csr_array(X)),
        lambda X: md.NMF(2, missing="ignore", **KL).fit(X),
        lambda X: md.NMF(2, solver="mu", **KL).fit(X),
        lambda X: md.NMF(2, **KL).fit(X[:30]).partial_fit(X[30:]),
        lambda X: md.ConsensusNMF(2, 3, **KL).fit(X),
    ],
)
def test_under_the_divergence_scores_are_counts(fit):
    X, _, topics = documents()
    model = fit(X)
    assert_allclose(model.components_.sum(axis=1), 1)
    assert_allclose(model.components_, topics, atol=1e-3)
    assert_allclose(model.transform(X)[0], [60, 40], atol=0.1)


def test_the_scores_of_multiplicative_steps_and_of_the_last_pass_are_counts():
    X, counts, _ = documents()
    assert_allclose(md.NMF(2, solver="mu", **KL).fit_transform(X), counts, atol=0.1)
    np.save("x.npy", X)
    run("nmf x.npy -k 2 --beta-loss kullback-leibler --seed 0 --max-passes 40 --tol 0 -o m.zarr")
    scores = xr.open_zarr("m.zarr").scores
    assert_allclose(scores, md.load("m.zarr").transform(X), atol=1e-5)
    assert_allclose(scores, counts, atol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_an_exact_fit_under_the_divergence_has_converged(seed):
    topics = scipy.linalg.block_diag(np.full(100, 0.01), 1)
    counts = np.random.default_rng(seed).uniform(0, [100, 50], (60, 2))
    counts[:3] = [60, 40], [80, 0], [0, 30]
    model = md.NMF(2, **KL)
    assert_allclose(model.fit_transform(counts @ topics), counts, atol=1e-3)
    assert model.converged_


def counts_and_weights(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.poisson(rng.gamma(1, 2, (80, 3)) @ rng.gamma(0.5, 1, (3, 9))).astype(float)
    X[:, 0] += 1
    return X, rng.integers(0, 4, 80), rng.uniform(0.5, 2, 9), rng.uniform(0.5, 2, X.shape)


def share_left(X, fitted, weights=1.0, loss="frobenius"):
    weights, X = np.where(np.isnan(X), 0, weights), np.nan_to_num(X)
    if loss == "frobenius":
        return np.sqrt((weights * (X - fitted) ** 2).sum() / (weights * X**2).sum())
    costs = np.where(weights > 0, kl_div(X, fitted), 0)
    blank = kl_div(X, np.average(X, weights=weights))
    return np.sqrt((weights * costs).sum() / (weights * blank).sum())


@FORMS
@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
@pytest.mark.parametrize("case", ["plain", "mu", "weights", "gaps", "entries", "penalty"])
def test_nmfs_error_is_a_share_of_the_weighted_data(form, loss, case):
    X, rows, columns, entries = counts_and_weights()
    options = {"mu": {"solver": "mu"}, "gaps": {"missing": "ignore"}, "penalty": {"alpha_W": 0.01}}
    given, weights = {}, 1.0
    if case in ("weights", "gaps", "entries"):
        given, weights = {"sample_weight": rows, "feature_weight": columns}, np.outer(rows, columns)
    if case in ("gaps", "entries"):
        gaps = entries < 0.6
    if case == "gaps":
        X[gaps] = np.nan
    if case == "entries":
        given["entry_weight"], weights = form(entries * ~gaps), weights * entries * ~gaps
    model = md.NMF(2, beta_loss=loss, tol=0, max_iter=4, random_state=0, **options.get(case, {}))
    W = model.fit_transform(form(X), **given)
    assert_allclose(
        model.relative_error_, share_left(X, W @ model.components_, weights, loss), 1e-6
    )


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_rough_passes_give_the_same_share(form, loss, monkeypatch):
    monkeypatch.setattr("mvca_dask._methods.nmf.LARGE_FIT", 0)
    monkeypatch.setattr("mvca_dask._methods.nmf.SAMPLE_SIZE", 1000)
    monkeypatch.setattr("mvca_dask._estimators.iterative.SPARSE_SAMPLE_BYTES", 0)
    rng = np.random.default_rng(0)
    X = rng.poisson(rng.gamma(1, 1, (5000, 3)) @ rng.gamma(0.5, 1, (3, 30))).astype(np.float32)
    model = md.NMF(3, beta_loss=loss, random_state=0).fit(form(X))
    fitted = model.transform(form(X)) @ model.components_
    assert_allclose(model.relative_error_, share_left(X, fitted, loss=loss), 1e-3)


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize("model", [md.Unmixing(3), md.ConsensusNMF(2, 3, random_state=0)])
def test_so_is_that_of_nmfs_kin(model):
    X, rows, columns, _ = counts_and_weights()
    W = model.fit(X, sample_weight=rows, feature_weight=columns).transform(X)
    expected = share_left(X, W @ model.components_, np.outer(rows, columns))
    assert_allclose(model.relative_error_, expected, 1e-6)


@FORMS
@pytest.mark.parametrize("kind", ["euclidean", "cosine", "fuzzy"])
def test_a_clusterings_error_is_a_share_of_the_spread(form, kind):
    X, rows, *_ = counts_and_weights()
    common = {"tol": 0, "max_iter": 1, "random_state": 0}
    model = (
        md.FuzzyCMeans(3, m=1.5, **common)
        if kind == "fuzzy"
        else md.KMeans(3, metric=kind, **common)
    )
    model.fit(form(X), sample_weight=rows)
    shares = model.transform(X) ** 1.5 if kind == "fuzzy" else np.eye(3)[model.labels_]
    weights = shares * rows[:, None]
    if kind == "cosine":
        X /= np.linalg.norm(X, axis=1, keepdims=True)
    mean = np.average(X, 0, weights.sum(axis=1))
    mean /= np.linalg.norm(mean) if kind == "cosine" else 1
    within = (weights * np.square(X[:, None] - model.cluster_centers_).sum(axis=2)).sum()
    spread = weights.sum(axis=1) @ np.square(X - mean).sum(axis=1)
    assert_allclose(model.relative_error_, np.sqrt(within / spread), 1e-6)


@FORMS
@pytest.mark.parametrize(
    "model",
    [
        *(md.MVCA(2, solver=solver) for solver in ("tall", "wide", "krylov")),
        md.PCA(2, solver="krylov"),
        md.PCA(2, scale=True),
        md.PCA(2, center=False),
        md.PCA(3, rotation="promax"),
    ],
)
def test_the_error_of_axes_is_a_share_of_the_data_that_they_were_fitted_to(form, model):
    X, rows, *_ = counts_and_weights()
    fitted = model.inverse_transform(model.fit(form(X), sample_weight=rows).transform(X))
    if isinstance(model, md.PCA):
        X, fitted = ((values - model.mean_) / model.scale_ for values in (X, fitted))
    assert_allclose(model.relative_error_, share_left(X, fitted, rows[:, None]), 1e-6)


def test_kernel_ecas_is_a_share_of_the_rows_in_the_kernels_space():
    X = counts_and_weights()[0]
    model = md.KernelECA(3, gamma=0.01).fit(X)
    kept = np.square(model.transform(X)).sum() / np.trace(rbf_kernel(X, gamma=0.01))
    assert_allclose(model.relative_error_, np.sqrt(1 - kept), 1e-6)


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize("kind", [md.PCA, md.MVCA])
def test_a_sweeps_model_has_the_error_of_its_own_size(kind):
    X = counts_and_weights()[0]
    best = md.sweep(kind(), X, range(1, 7)).best_estimator
    assert_allclose(best.relative_error_, kind(best.n_components_).fit(X).relative_error_)


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_added_rows_count_with_the_old_ones(loss):
    X = counts_and_weights()[0]
    model = md.NMF(2, beta_loss=loss, random_state=0).fit(X[:40]).partial_fit(X[40:])
    blank = np.square(X).sum() if loss == "frobenius" else 2 * kl_div(X, X.mean()).sum()
    assert_allclose(model.relative_error_, model.reconstruction_err_ / np.sqrt(blank))
    del model._memory["sum_data"]  # As an earlier release saved it.
    assert not hasattr(model.partial_fit(X), "relative_error_")


@pytest.mark.slow
def test_the_share_is_printed_saved_shown_and_reported():
    X = counts_and_weights()[0]
    np.save("x.npy", X)
    said = run("nmf x.npy -k 2 --seed 0 --model-only -o m.zarr")
    model = md.load("m.zarr")
    share = f"{100 * share_left(X, model.transform(X) @ model.components_):.4g}%"
    assert f"{SHARE} {share}" in said
    assert share in model._repr_html_()
    run("report m.zarr -o m.html")
    assert f"<dt>{SHARE}</dt><dd>{share}</dd>" in Path("m.html").read_text("utf-8")


@pytest.mark.slow
def test_an_earlier_result_is_shown_and_saved_again_without_it():
    zipfile.ZipFile(Path(__file__).parents[1] / "storage/saved/version-1.zip").extractall()
    model = md.load("nmf")
    assert SHARE not in model._repr_html_()
    model.save("again.zarr")
    run("report again.zarr -o m.html")
    assert SHARE not in Path("m.html").read_text("utf-8")


STARTS = 60.0 * np.arange(8)
CURVES = np.array([[9.0, 30, 12, 6, 4, 3, 2.5, 2], [0.5, 3, 6, 8, 9, 9.5, 9.7, 9.8]])


def write_study(scan_units, blood_units, factor, clock="s", blood=CURVES[0]):
    """Write a scan whose first voxel is pure blood, and samples that are `factor` times it."""
    shares = np.linspace([1, 0], [0, 1], 24)
    nibabel.Nifti1Image((shares @ CURVES).reshape(2, 3, 4, 8), np.eye(4)).to_filename("s_pet.nii")
    timing = {"FrameTimesStart": [*STARTS], "FrameDuration": [60] * 8, "Units": scan_units}
    Path("s_pet.json").write_text(json.dumps(timing))
    times = (STARTS + 30) / (60 if clock == "min" else 1)
    samples = pd.DataFrame({"time": times, "whole_blood_radioactivity": factor * blood})
    samples.to_csv("blood.tsv", sep="\t", index=False)
    units = {"time": {"Units": clock}, "whole_blood_radioactivity": {"Units": blood_units}}
    Path("blood.json").write_text(json.dumps(units))


@pytest.mark.parametrize(
    "study",
    [
        ("Bq/mL", "kBq/ml", 1e-3),
        ("kBq/cc", "Bq/mL", 1e3, "min"),
        ("kBq/mL", "nCi/cc", 1e3 / 37),
        ("MBq/L", "kBq/mL", 1),
        ("SUV", "SUV", 1),
        (None, "kBq/mL", 1),
    ],
)
def test_blood_comes_in_the_scans_units(study):
    write_study(*study)
    assert_allclose(md.open_matrix("s_pet.nii").sampled_blood("blood.tsv"), CURVES[0])


def test_blood_follows_the_frames_that_are_scaled_chosen_or_converted():
    write_study("Bq/mL", "kBq/mL", 1e-3)
    run("convert s_pet.nii -o s.zarr")
    scan = md.open_matrix("s.zarr", feature_scale=np.arange(1, 9))[:, 2:]
    assert_allclose(scan.sampled_blood("blood.tsv"), (CURVES[0] * np.arange(1, 9))[2:])


@pytest.mark.parametrize(
    ("study", "named"),
    [(("SUV", "kBq/mL", 1), "SUV"), (("Bq/mL", "cps", 1), "cps"), (("SUV", "SUV", 1, "d"), "d")],
)
def test_unknown_units_are_refused(study, named):
    write_study(*study)
    with pytest.raises(md.InputError, match=f"'{named}'"):
        md.open_matrix("s_pet.nii").sampled_blood("blood.tsv")


@pytest.mark.slow
def test_the_misfit_is_stated_saved_and_drawn():
    blood = CURVES[0] * [1, 1.05, 0.9, 1, 1.1, 1, np.nan, 1]
    write_study("Bq/mL", "kBq/mL", 1e-3, blood=blood)
    said = run("unmix s_pet.nii -k 2 --blood blood.tsv -o m.zarr --export maps.nii")
    model = md.load("m.zarr")
    own = model.components_[:, 1].argmax()
    misfit = share_left(blood, model.components_[own])
    assert_allclose(model.misfits_, np.where(np.arange(2) == own, misfit, np.nan))
    assert_allclose(model.reference_curves_[own], blood)
    assert f"{misfit:.1%} off" in said
    assert nibabel.load("maps.nii").get_fdata()[0, 0, 0, own] == pytest.approx(1, abs=0.05)
    run("report m.zarr -o m.html")
    page = Path("m.html").read_text("utf-8")
    assert f"is {misfit:.1%} off them" in page
    images = [base64.b64decode(text).decode() for text in re.findall(r'base64,([^"]+)', page)]
    assert any(f"{misfit:.1%} off" in image for image in images)
    drawn = md.plot.components(model, which=[own])
    assert_array_equal(drawn.lines[-1].get_ydata(), model.reference_curves_[own])
    plt.close(drawn.figure)
    assert not hasattr(model.fit("s_pet.nii"), "misfits_")


def test_a_curve_that_is_far_off_is_not_called_blood():
    write_study("kBq/mL", "kBq/mL", 1, blood=CURVES[0, ::-1])
    assert "% off" in run("unmix s_pet.nii -k 2 --blood blood.tsv -o m.zarr", status=2)
    with pytest.warns(md.FitWarning, match="% off"):
        model = md.Unmixing(2).fit("s_pet.nii").rescale(0, CURVES[0, ::-1])
    assert "% off" in model.warnings_[-1]
    assert model.rescale(0, model.components_[0]).warnings_ == model.warnings_[:-1]


def test_samples_that_suit_any_component_single_out_none():
    write_study("kBq/mL", "kBq/mL", 1)
    with pytest.raises(md.InputError, match="about as close"):
        md.Unmixing(2).fit("s_pet.nii").rescale("closest", np.where(STARTS > 400, 2, np.nan))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize("k", [3, 4])
def test_real_series_without_pure_blood_are_refused(real_data, k):
    series = scipy.io.loadmat(real_data / "mri/dce_invivo.mat")
    frames = series["DCEdata"].reshape(25, -1).T.astype(float)
    with pytest.raises(md.InputError, match="No component is this curve"):
        md.Unmixing(k).fit(frames - frames[:, :1]).rescale("closest", series["Cp"].ravel())

    stem = real_data / "pet/ds004869/sub-01_ses-baseline"
    regions = pd.read_csv(f"{stem}_desc-preproc_seg-gtm_tacs.tsv", sep="\t").to_numpy()[:, 2:].T
    nibabel.Nifti1Image(regions[:, None, None], np.eye(4)).to_filename("s_pet.nii")
    Path("s_pet.json").write_bytes(Path(f"{stem}_pet.json").read_bytes())
    scan = md.open_matrix("s_pet.nii")
    blood = scan.sampled_blood(f"{stem}_recording-manual_blood.tsv")
    assert 0.1 < np.nanmax(blood) / regions.max() < 10
    with pytest.raises(md.InputError, match="No component is this curve"):
        md.Unmixing(k).fit(scan, feature_weight="decay").rescale("closest", blood)

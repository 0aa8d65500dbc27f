"""Decay weights on real regional curves (OpenNeuro's ds004869), against scikit-learn."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from sklearn import cluster, decomposition
from sklearn.preprocessing import normalize

import mvca_dask as md

pytestmark = pytest.mark.slow


@pytest.fixture
def study(real_data, tmp_path):
    """The regions as the voxels of a BIDS image, their curves in Bq/mL, and the frames' weights."""
    stem = real_data / "pet/ds004869/sub-01_ses-baseline"
    table = pd.read_csv(f"{stem}_desc-preproc_seg-gtm_tacs.tsv", sep="\t")
    curves = table.to_numpy()[:, 2:].T
    nibabel.Nifti1Image(curves.reshape(6, 6, 3, -1), np.eye(4)).to_filename(tmp_path / "s_pet.nii")
    sidecar = json.loads(shutil.copy(f"{stem}_pet.json", tmp_path / "s_pet.json").read_bytes())
    half_life = sidecar["RadionuclideHalfLife"]
    frames = zip(sidecar["FrameTimesStart"], sidecar["FrameDuration"], strict=True)
    weights = [quad(lambda t: 0.5 ** (t / half_life), at, at + length)[0] for at, length in frames]
    return md.open_matrix(tmp_path / "s_pet.nii"), curves, np.array(weights)


def test_pca_denoises_in_the_scans_units(study, scheduler):
    scan, curves, weights = study
    model = md.PCA(3).fit(scan, feature_weight="decay")
    peer, roots = decomposition.PCA(3, svd_solver="full"), np.sqrt(weights)
    expected = peer.inverse_transform(peer.fit_transform(curves * roots)) / roots
    assert_allclose(model.feature_weight_, weights)
    assert_allclose(model.explained_variance_, peer.explained_variance_)
    assert_allclose(model.mean_, curves.mean(axis=0))
    assert_allclose(model.inverse_transform(model.transform(scan)), expected, atol=1e-6)


def test_centres_are_curves_in_the_scans_units(study, scheduler):
    scan, curves, weights = study
    model = md.KMeans(3, n_init=10, random_state=0).fit(scan, feature_weight="decay")
    peer = cluster.KMeans(3, n_init=10, random_state=0).fit(curves * np.sqrt(weights))
    assert model.inertia_ <= peer.inertia_ * (1 + 1e-9)
    labels = np.asarray(model.labels_)
    assert_array_equal(
        labels, ((curves[:, None] - model.cluster_centers_) ** 2 @ weights).argmin(1)
    )
    assert_allclose(model.cluster_centers_, [curves[labels == c].mean(axis=0) for c in range(3)])


def test_fuzzy_centres_are_curves_in_the_scans_units(study):
    scan, curves, weights = study
    model = md.FuzzyCMeans(3, m=2, tol=1e-14, random_state=0).fit(scan, feature_weight="decay")
    memberships = normalize(1 / ((curves[:, None] - model.cluster_centers_) ** 2 @ weights), "l1")
    assert_allclose(model.transform(scan), memberships, atol=1e-9)
    expected = normalize(memberships.T**2, "l1") @ curves
    assert_allclose(model.cluster_centers_, expected, atol=1e-6 * curves.max())

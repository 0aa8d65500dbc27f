"""Results come back in the shape of their source."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md

AFFINE = np.array([[-2, 0, 0, 90], [0, 2.5, 0, -126], [0, 0, 3, -72], [0, 0, 0, 1]])
DURATIONS = [10, 10, 30, 60, 300]


@pytest.fixture
def tissues(run):
    """A simulated scan of two tissues, with its mask and sidecar. Outside the mask is -1."""
    tissues = np.full((7, 6, 5), -1)
    tissues[1:3, 1:5, 1:], tissues[3:6, 2:5, :3] = 0, 1
    curves = np.array([[9, 7, 4, 2, 1], [1, 3, 5, 7, 8], [np.nan] * 5])
    scan = curves[tissues] + np.random.default_rng(0).uniform(0, 0.1, (*tissues.shape, 5))
    nib.save(nib.Nifti1Image(scan.astype("f4"), AFFINE), "sub-01_pet.nii.gz")
    nib.save(nib.Nifti1Image((tissues >= 0).astype("u1"), AFFINE), "mask.nii.gz")
    timing = {"FrameDuration": DURATIONS, "FrameTimesStart": [0, 10, 20, 50, 110]}
    Path("sub-01_pet.json").write_text(json.dumps(timing))
    return tissues


def test_a_masked_scan_gives_images_that_overlay_it(run, tissues):
    command = "fcm sub-01_pet.nii.gz --mask mask.nii.gz -k 2 -o out.zarr --export out.nii.gz"
    printed = run(command).stdout
    images = [nib.load(f"out_{name}.nii.gz") for name in ("labels", "memberships")]
    for image in images:
        assert_allclose(image.affine, AFFINE)
        assert image.get_filename() in printed
    labels, memberships = (image.get_fdata() for image in images)
    first = int(labels[1, 1, 1])
    assert_array_equal(labels, np.array([first, 1 - first, -1])[tissues])
    assert memberships.shape == (*tissues.shape, 2)
    assert (memberships[tissues == 0, first] > 0.99).all()
    assert np.isnan(memberships[tissues < 0]).all()


def test_an_image_of_distances_is_checked_before_the_fit(run, tissues):
    Path("out_distance.nii").write_text("mine")
    # Without its mask the scan has NaN, which only the fit would find.
    command = "kmeans sub-01_pet.nii.gz -k 2 --distances --export out.nii"
    assert "out_distance.nii exists" in run(command, status=2).stderr


def test_frame_durations_weigh_the_columns(run, tissues):
    run("nmf sub-01_pet.nii.gz --mask mask.nii.gz --feature-weight duration -k 1 -o out.zarr")
    scaled = nib.load("sub-01_pet.nii.gz").get_fdata()[tissues >= 0] * np.sqrt(DURATIONS)
    expected = np.abs(np.linalg.svd(scaled)[2][0]) / np.sqrt(DURATIONS)
    (found,) = md.load("out.zarr").components_
    assert_allclose(found / found.sum(), expected / expected.sum(), rtol=1e-2)


def test_components_over_voxels_export_as_an_image(run, tissues):
    run(
        "pca sub-01_pet.nii.gz --features x,y,z --mask mask.nii.gz -k 2 -o out.zarr",
        "--export-components=maps.nii",
    )
    maps = nib.load("maps.nii").get_fdata()
    assert_allclose(maps[tissues >= 0].T, md.load("out.zarr").components_, atol=1e-6)


def test_sea_temperature_gives_maps_with_land_missing(run, real_data):
    path = real_data / "climate" / "tos_O1_2001-2002.nc"
    run("pca --variable tos --features lat,lon --dropna columns -k 3 -o out.zarr", path)
    maps = xr.open_zarr("out.zarr").components
    with xr.open_dataset(path, decode_times=False) as source:
        tos = source.tos.load()
    land = tos.isnull().any("time").values
    assert maps.dims == ("component", "lat", "lon")
    assert_array_equal(maps.lat, tos.lat)
    assert_array_equal(maps.isnull(), np.broadcast_to(land, maps.shape))
    sea = tos.values[:, ~land].astype(np.float64)
    axes = np.linalg.svd(sea - sea.mean(axis=0), full_matrices=False)[2][:3]
    assert_allclose(np.abs((maps.values[:, ~land] * axes).sum(axis=1)), 1, atol=1e-5)


def test_a_european_table_keeps_its_names(run, X):
    table = pd.DataFrame(X, [f"site {i}" for i in range(300)], list("abcdef")).assign(note="é")
    table.to_csv("table.csv", sep=";", decimal=",", encoding="cp1252")
    reading = "--encoding cp1252 --drop-columns note"
    run(f"kmeans table.csv {reading} -k 3 -o out.zarr --export labels.csv")
    labels = pd.read_csv("labels.csv", index_col=0)
    assert labels.index.tolist() == table.index.tolist()
    assert md.metrics.clustering_error(np.arange(300) // 100, labels.iloc[:, 0].to_numpy()) == 0

    run(f"convert table.csv {reading} -o table.zarr")
    (converted,) = xr.open_zarr("table.zarr").data_vars.values()
    assert_allclose(converted, X)

"""The ways in which particular programs lay out a matrix inside a general format."""

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import mvca_dask as md


@pytest.mark.parametrize("genes", ["features/id", "genes"])
def test_cell_rangers_hdf5(tmp_path, counts, values_of, genes):
    stored = sp.csc_array(counts.T)
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{name}"] = getattr(stored, name)
        file["matrix/barcodes"] = np.array([b"cell%d" % i for i in range(31)])
        file[f"matrix/{genes}"] = np.array([b"gene%d" % i for i in range(12)])
    matrix = md.open_matrix(tmp_path / "counts.h5", features=0)
    assert_array_equal(values_of(matrix), counts)
    assert (matrix.row_names[30], matrix.feature_names[11]) == ("cell30", "gene11")


def test_cell_rangers_folder(tmp_path, counts, values_of):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", sp.coo_array(counts.T))
    (tmp_path / "barcodes.tsv").write_text("".join(f"cell{i}\n" for i in range(31)))
    matrix = md.open_matrix(tmp_path, features=0)
    assert_array_equal(values_of(matrix), counts)
    assert matrix.row_names[30] == "cell30"


def test_names_beside_any_matrix_market_file(tmp_path):
    scipy.io.mmwrite(tmp_path / "news.mtx", sp.coo_array(np.eye(2, 3)))
    (tmp_path / "news.columns.txt").write_bytes("\ufeffcafé\r\n\r\nnew york\r\nzoo".encode())
    assert list(md.open_matrix(tmp_path / "news.mtx").feature_names) == ["café", "new york", "zoo"]
    (tmp_path / "news.rows.txt").write_text("a\nb\nc\n")
    with pytest.raises(md.InputError, match=r"3 names, where news\.mtx needs 2"):
        md.open_matrix(tmp_path / "news.mtx")


def test_the_fields_of_a_matlab_struct(tmp_path, X, counts, values_of):
    study = {"title": "text", "X": X, "inner": {"counts": sp.csc_array(counts)}}
    scipy.io.savemat(path := tmp_path / "study.mat", {"study": study})
    with pytest.raises(md.InputError, match=r"study/X \(23×7\), study/inner/counts \(31×12\)"):
        md.open_matrix(path)
    assert_array_equal(values_of(md.open_matrix(path, variable="study/X")), X)
    assert_array_equal(values_of(md.open_matrix(path, variable="study/inner/counts")), counts)


def test_every_level_of_a_parquet_index_survives(tmp_path):
    index = pd.MultiIndex.from_product([["x", "y"], [3, 4]], names=["site", "visit"])
    pd.DataFrame(np.eye(4), index, list("abcd")).to_parquet(tmp_path / "t.parquet")
    folded = md.open_matrix(tmp_path / "t.parquet").unflatten(np.zeros(4))
    assert list(zip(folded["sample"].values, folded["visit"].values, strict=True)) == list(index)


def test_a_stacked_xarray_unstacks_again(rng):
    field = xr.DataArray(rng.random((5, 2, 3)), {"t": range(5), "y": [7, 8], "x": [1, 2, 3]})
    matrix = md.open_matrix(field.stack(place=("y", "x")))
    mean = matrix.unflatten_features(md.PCA(1).fit(matrix).mean_)
    xr.testing.assert_allclose(mean.set_index(place=("y", "x")).unstack(), field.mean("t"))


def test_a_zarr_store_in_hand(X, values_of):
    zarr.create_array(store := zarr.storage.MemoryStore(), data=X)
    assert_array_equal(values_of(md.open_matrix(store)), X)


def test_an_images_saved_scores_are_an_image(tmp_path, rng):
    affine, brain = np.diag([-2.0, 2, 3, 1]), rng.random((5, 4, 3)) < 0.6
    scan = md.open_matrix(nibabel.Nifti1Image(rng.random((5, 4, 3, 6)), affine), mask=brain)
    md.PCA(2).fit(scan).save(tmp_path / "pca.zarr", scan)
    scores = md.open_matrix(tmp_path / "pca.zarr", variable="scores", dropna="rows")
    md.KMeans(2, random_state=0).fit(scores).export(tmp_path / "labels.nii", scores)
    labels = nibabel.load(tmp_path / "labels.nii")
    assert_array_equal(labels.affine, affine)
    assert_array_equal(labels.get_fdata() >= 0, brain)


@pytest.mark.parametrize("source", [None, {"X": [[1]]}, b"a.csv"], ids=repr)
def test_what_is_neither_an_array_nor_a_path(source):
    with pytest.raises(md.InputError, match="or the path of a file"):
        md.open_matrix(source)

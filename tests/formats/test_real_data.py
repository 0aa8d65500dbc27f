"""Every real file gives the values, and the model, of the array that its own library loads."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


def matlab(path, variable, features=None):
    array = scipy.io.loadmat(path, spmatrix=False)[variable]
    return array.T if features == 0 else array


def matlab73(path, variable):
    with h5py.File(path) as file:
        return file[variable][()].T


def netcdf(path, variable, features, dropna):
    with xr.open_dataset(path, decode_times=False) as dataset:
        stacked = dataset[variable].stack(column=features).dropna("column")
        return stacked.values.reshape(-1, stacked.sizes["column"])


def sea_surface(path, variable, features, dropna):
    """Missing values as NaN, with the rows that have any left out."""
    with xr.open_dataset(path) as dataset:
        column = dataset[variable].values.reshape(-1, 1)
    return column[~np.isnan(column[:, 0])]


def sea_ice(path, features, dropna):
    with zarr.storage.ZipStore(path) as store:
        dataset = xr.open_zarr(store, group="sic_daily_sample.zarr", consolidated=False)
        column = dataset.siconc.values.reshape(-1, 1)
    return column[~np.isnan(column[:, 0])]


def table(path, **_):
    named = path.suffix != ".txt"
    sep = "," if path.suffix == ".csv" else "\t"
    frame = pd.read_csv(path, sep=sep, header=0 if named else None, float_precision="round_trip")
    return frame.select_dtypes("number").to_numpy()


MAPS = {"features": ("lat", "lon"), "dropna": "columns"}
CASES = [
    ("paper/Reuters21578.mat", {}, lambda path: matlab(path, "fea")),
    ("paper/20news_w100.mat", {"variable": "documents", "features": 0}, matlab),
    ("paper/frey_faces.npz", {}, lambda path: np.load(path)["X"]),
    ("paper/mnist012.npz", {}, lambda path: np.load(path)["X"]),
    ("hyperspectral/samson_1.mat", {"variable": "V", "features": 0}, matlab),
    ("hyperspectral/samson_end3.mat", {"variable": "M"}, matlab),
    ("hyperspectral/samson_end3.mat", {"variable": "A", "features": 0}, matlab),
    ("matlab73/hrv_testfile4.mat", {"variable": "Res/HRV/TimeVar/tvPSD"}, matlab73),
    ("golub/ALL_AML_data.txt", {}, table),
    ("pet/pbr28_tacs.csv", {"row_names": "PET"}, table),
    ("pet/pbr28_blood.csv", {"drop_columns": ["PET"]}, table),
    ("pet/ds004869/sub-01_ses-baseline_desc-preproc_seg-gtm_tacs.tsv", {}, table),
    ("pet/ds004869/sub-01_ses-baseline_recording-manual_blood.tsv", {}, table),
    ("pet/bids_pet001/sub-01_ses-01_trc-CIMBI36_recording-manual_blood.tsv", {}, table),
    ("pet/bids_pet001/sub-01_ses-01_trc-CIMBI36_recording-autosampler_blood.tsv", {}, table),
    ("singlecell/pbmc68k_reduced_csr.h5ad", {}, lambda path: anndata.read_h5ad(path).X),
    ("singlecell/pbmc-small-x-csc.h5ad", {}, lambda path: anndata.read_h5ad(path).X),
    (
        "singlecell/10x_v3/matrix.mtx.gz",
        {"features": 0},
        lambda path, features: scipy.io.mmread(path, spmatrix=False).T,
    ),
    ("climate/tos_O1_2001-2002.nc", MAPS, lambda path, **options: netcdf(path, "tos", **options)),
    (
        "climate/sst_ndjfm_anom.nc",
        {"variable": "sst", "features": ("latitude", "longitude"), "dropna": "columns"},
        netcdf,
    ),
    *(
        (
            "climate/reduced.nc",
            {"variable": name, "features": "time", "dropna": "rows"},
            sea_surface,
        )
        for name in ("sst", "anom", "err", "ice")
    ),
    *(
        (f"zarr/frey300_{name}.zarr", {}, lambda path: zarr.open_array(path, mode="r")[:])
        for name in (
            "v2_F_blosc",
            "v2_bigendian_gzip_nested",
            "v3_sharded_zstd",
            "v3_transpose_gzip",
        )
    ),
    ("zarr/sic_daily_sample.zarr.zip", {"features": "time", "dropna": "rows"}, sea_ice),
]


@pytest.mark.parametrize(("name", "options", "load"), CASES, ids=[case[0] for case in CASES])
def test_a_real_file(real_data, name, options, load):
    expected = load(real_data / name, **options)
    expected = sp.csr_array(expected) if sp.issparse(expected) else expected
    matrix = md.open_matrix(real_data / name, **options)
    selection = matrix._dataset
    values = selection.source.read(slice(None))
    values = values if selection.keep is None else values[selection.keep]
    values = values if selection.columns is None else values[:, selection.columns]
    if sp.issparse(expected):
        assert (values != expected).nnz == 0
    else:
        assert_array_equal(values, expected)

    if not np.isnan(expected.sum()):
        from_file, from_array = (md.PCA(1, random_state=0).fit(X) for X in (matrix, expected))
        assert_allclose(from_file.explained_variance_, from_array.explained_variance_, rtol=1e-5)
        assert_allclose(from_file.components_, from_array.components_, atol=1e-5)


def test_the_image_whose_sidecar_disagrees(real_data):
    with pytest.raises(md.InputError, match=r"21 frames.*45"):
        md.open_matrix(real_data / "pet/bids_pet001/sub-01_ses-01_trc-CIMBI36_pet.nii.gz")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("paper/house-votes-84.data", "not numbers"),
        ("golub/ALL_AML_genes.txt", "not numbers"),
        ("golub/ALL_AML_samples.txt", "NUL bytes"),
    ],
)
def test_tables_of_text(real_data, name, cause):
    with pytest.raises(md.InputError, match=cause):
        md.open_matrix(real_data / name)

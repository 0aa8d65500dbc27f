import csv
from collections import Counter

import anndata
import dask
import dask.array as da
import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import InputError, KMeans, open_matrix
from mvca_dask._estimators.tracing import components_of
from mvca_dask._storage.convert import convert
from mvca_dask._storage.exports import export_rows

AFFINE = np.array([[0, -2, 0, 10], [2, 0, 0, -5], [0, 0, 3, 1], [0, 0, 0, 1.0]])


@pytest.fixture(params=["5kB", "1GB"])
def _many_pieces_or_one(request):
    with dask.config.set({"mvca.memory": request.param}):
        yield


@pytest.fixture
def scan(tmp_path, rng):
    image = nibabel.Nifti1Image(rng.random((4, 5, 3, 6)), AFFINE)
    image.header.set_xyzt_units("mm")
    image.set_qform(AFFINE, "scanner")
    nibabel.save(image, tmp_path / "scan.nii")
    return tmp_path / "scan.nii"


@pytest.mark.usefixtures("_many_pieces_or_one")
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_images_overlay_the_input(tmp_path, scan, rng, suffix):
    mask = rng.random((4, 5, 3)) > 0.5
    memberships = rng.random((mask.sum(), 3), np.float32)
    lazy = da.from_array(memberships, (7, 3))
    rows = {"labels": lazy.argmax(axis=1), "memberships": lazy}
    files = export_rows(rows, open_matrix(scan, mask=mask), tmp_path / f"out{suffix}")
    assert [file.name for file in files] == [f"out_labels{suffix}", f"out_memberships{suffix}"]
    assert len(list(tmp_path.iterdir())) == 3

    labels, maps = map(nibabel.load, files)
    for image in (labels, maps):
        assert_array_equal(image.affine, AFFINE)
        assert_allclose(image.get_qform(), AFFINE, atol=1e-6)
        assert (image.header["qform_code"], image.header.get_xyzt_units()[0]) == (1, "mm")
    assert_array_equal(labels.get_fdata()[mask], memberships.argmax(axis=1))
    assert set(labels.get_fdata()[~mask]) == {-1}
    assert_array_equal(maps.get_fdata()[mask], memberships)
    assert np.isnan(maps.get_fdata()[~mask]).all()


def test_components_are_images_where_voxels_are_the_columns(tmp_path, scan, values_of):
    matrix = open_matrix(scan, features=("x", "y", "z"))
    export_rows({"components": values_of(matrix).T}, matrix, tmp_path / "maps.nii")
    assert_array_equal(nibabel.load(tmp_path / "maps.nii").dataobj, nibabel.load(scan).dataobj)


@pytest.mark.usefixtures("_many_pieces_or_one")
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_equals_xarrays(tmp_path, rng, suffix):
    coordinates = {"time": pd.date_range("2000", periods=4), "site": ("x", list("pqrst"))}
    cube = xr.DataArray(rng.random((4, 5, 3)), coordinates, ("time", "x", "band"))
    matrix = open_matrix(cube, mask=cube[..., 0] > 0.4)
    scores = rng.integers(99, size=(matrix.shape[0], 2)) / 4
    computed = Counter()
    lazy = da.from_array(scores, (3, 2)).map_blocks(
        lambda block, block_id: computed.update([block_id]) or block, meta=scores[:0]
    )
    (file,) = export_rows(
        {"labels": lazy[:, 0].astype(int), "scores": lazy}, matrix, tmp_path / f"t{suffix}"
    )
    assert set(computed.values()) == {1}

    table = pd.read_csv(file, parse_dates=["time"]) if suffix == ".csv" else pd.read_parquet(file)
    expected = matrix.unflatten(scores[:, 0].astype(int)).to_dataframe("labels").reset_index()
    expected[["scores_0", "scores_1"]] = matrix.unflatten(scores).values.reshape(-1, 2)
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)


@pytest.mark.parametrize("shape", [(3000,), (60, 50)])
def test_an_anndata_is_written_in_pieces(tmp_path, rng, shape):
    dims = ("y", "x")[: len(shape)]
    cube = xr.DataArray(rng.random((*shape, 3)), {"band": list("abc")}, (*dims, "band"))
    model = KMeans(2, random_state=0).fit(cube)
    rows = {"labels": model.predict(cube), "scores": model.transform(cube)}
    with dask.config.set({"mvca.memory": "2MB"}):
        export_rows(rows, open_matrix(cube), tmp_path / "t.h5ad", model=components_of(model))
    found = anndata.read_h5ad(tmp_path / "t.h5ad")
    assert list(found.obs_names) == ["_".join(map(str, place)) for place in np.ndindex(shape)]
    assert set(found.obs) == {"kmeans", *(dims if len(dims) > 1 else ())}
    assert list(found.var_names) == list("abc")
    assert_array_equal(found.obs["kmeans"].cat.codes, rows["labels"])
    assert_array_equal(found.obsm["X_kmeans"], rows["scores"])
    assert_array_equal(found.varm["kmeans"], model.cluster_centers_.T)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+A1", "-x", "@cmd", " =A1", "007", "1e5", "3-4", "SEPT2", "MARCH1", "TRUE"]
    plain = ["CD4", 'a,"b"\nc', "12", "Zoë"]
    frame = pd.DataFrame({"a": 1.0}, risky + plain)
    export_rows({"=score": -np.ones(len(frame))}, open_matrix(frame), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["sample", "'=score"]
    assert rows == [[name, "-1.0"] for name in [f"'{name}" for name in risky] + plain]


def test_an_export_damages_nothing(tmp_path, scan, X):
    def fail(block):
        raise InputError("a bad row")

    matrix, rows = open_matrix(scan), {"labels": np.zeros(60, int)}
    (tmp_path / "t.csv").write_text("earlier")
    failing = {"labels": da.zeros(60).map_blocks(fail, meta=np.zeros(0))}
    with pytest.raises(InputError, match="overwrite"):
        export_rows(rows, matrix, tmp_path / "t.csv")
    with pytest.raises(InputError, match="a bad row"):
        export_rows(failing, matrix, tmp_path / "t.csv", overwrite=True)
    with pytest.raises(InputError, match="the input"):
        export_rows(rows, matrix, scan, overwrite=True)
    with pytest.raises(InputError, match="ends in"):
        export_rows(rows, matrix, tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="voxels"):
        export_rows({"scores": X}, open_matrix(X), tmp_path / "t.nii")
    assert (tmp_path / "t.csv").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"scan.nii", "t.csv"}


@pytest.mark.parametrize("name", ["out.zarr.zip", "out.npy", "out.CSV"])
def test_a_store_never_takes_the_name_of_another_format(tmp_path, X, name):
    with pytest.raises(InputError, match=r"End it in \.zarr"):
        convert(X, tmp_path / name)
    assert not list(tmp_path.iterdir())

"""Which files make a source, and a frame or a day to a file. The data is simulated."""

import gzip
import json
import pickle

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._cli import main
from mvca_dask._matrix.opening import open_like, sources_in
from mvca_dask._sources.variable import LEFT_OUT

SCAN = np.random.default_rng(0).random((5, 6, 4, 7))
X = SCAN[:, 0, :, 0]


def values(matrix):
    rows = matrix.to_dask().compute()
    return rows.toarray() if sp.issparse(rows) else rows


@pytest.mark.parametrize(
    ("files", "read", "unread"),
    [
        ("s.img s.img.hdr", "s.img.hdr", ""),
        ("S.IMG s.HDR s.img.aux.xml README.TXT", "s.HDR", ""),
        ("s.img s.hdr s.img.hdr", "s.img.hdr", ""),
        ("s s.hdr t.dat t.hdr u.dat", "s.hdr t.hdr u.dat", ""),
        ("s.hdr.gz s.img.gz", "s.hdr.gz", ""),
        ("s.hdr s.bil s.raw", "s.bil", "s.raw"),
        ("s.hdr s.img s.csv", "s.hdr", "s.csv"),
        ("a_Matrix.mtx a_genes.tsv A_BARCODES.tsv.gz b_genes.tsv", "a_Matrix.mtx b_genes.tsv", ""),
        ("a.mtx a.rows.txt b.rows.txt", "a.mtx b.rows.txt", ""),
        ("changes-2020.tsv day2_features.tsv top_genes.tsv", None, ""),
        ("a.nii a.nii.gz a.json b.feather ~$c.xlsx _SUCCESS", "a.nii", "a.nii.gz b.feather"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_one_rule_for_folders_and_globs(tmp_path, files, read, unread, pattern):
    for name in files.split():
        (tmp_path / name).touch()
    found = sources_in(tmp_path / pattern, None)
    assert [one.path.name for one in found.sources] == (read or files).split()
    assert found.unread == [str(tmp_path / name) for name in unread.split()]
    assert len(found.sources) + len(found.reasons) == len(files.split())


@pytest.mark.parametrize("source", ["addsuffix", "pair/scene*", "pair/scene.hdr pair/scene.img"])
def test_a_scene_is_counted_once(real_data, source):
    paths = [real_data / "written" / name for name in source.split()]
    scene = np.load(real_data / "written" / "scene.npy")
    assert md.open_matrix(paths).shape == (scene[0].size, len(scene))


@pytest.mark.parametrize("pattern", ["", "*", "*.parquet"])
def test_a_delta_table_gives_its_live_file(real_data, pattern):
    found = sources_in(real_data / "written/delta" / pattern, None)
    assert [one.path.name[:19] for one in found.sources] == ["part-00000-5a663380"]
    assert not found.unread


def test_overlapping_globs_and_the_insides_of_a_store_count_once(tmp_path):
    (tmp_path / "sub").mkdir()
    np.save(tmp_path / "a.npy", X)
    scipy.io.mmwrite(tmp_path / "sub/matrix.mtx", sp.coo_array(2 * X))
    for source in (tmp_path / "**/*", [tmp_path / "*.npy", tmp_path]):
        assert_allclose(values(md.open_matrix(source)), np.r_[X, 2 * X])


def test_data_that_is_passed_over_is_named(tmp_path):
    for folder in ("day1", "day2"):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", X)
    with pytest.raises(md.InputError, match=r"day\d is passed over: it is a subfolder"):
        md.open_matrix(tmp_path)
    assert md.open_matrix(tmp_path / "day*").shape == (10, 4)
    np.savetxt(tmp_path / "a.txt", X)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((tmp_path / "a.txt").read_bytes()))
    with pytest.warns(md.FitWarning, match="day1.*may hold data"):
        assert_allclose(md.PCA(1).fit(tmp_path).mean_, X.mean(axis=0))
    said = CliRunner().invoke(main, ["info", str(tmp_path)]).output
    assert "day2: it is a subfolder" in said
    assert "a.txt.gz: it looks like a copy" in said


def test_info_lists_a_folder_at_a_url(tmp_path):
    files, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    with files.open(f"{root}/a.npy", "wb") as file:
        np.save(file, X)
    files.pipe(f"{root}/b.csv", b"1,2")
    said = CliRunner().invoke(main, ["info", root]).output
    files.rm(root, recursive=True)
    assert "b.csv: it is not read from a URL" in said
    assert "5 rows × 4 columns" in said


def test_an_ome_tiff_set_is_one_source(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    planes = SCAN[:, :, :2, 0].astype("f4")
    pointers = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    for c in range(2):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{c}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="float" '
            'DimensionOrder="XYCZT" SizeX="6" SizeY="5" SizeC="2" SizeZ="1" SizeT="1">'
            f"{pointers}</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", planes[..., c], description=xml, metadata=None)
    for source in (tmp_path, tmp_path / "*.tif", sorted(tmp_path.iterdir())):
        assert_array_equal(values(md.open_matrix(source)), planes.reshape(30, 2))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_volumes_are_the_frames_of_one_image(tmp_path, suffix, scheduler):
    nibabel = pytest.importorskip("nibabel")
    affine, mask = np.diag([2.0, 3, 4, 1]), SCAN[..., 0] > 0.3
    nibabel.save(nibabel.Nifti1Image(SCAN, affine), whole := tmp_path / "whole.nii")
    for t in range(7):
        nibabel.save(nibabel.Nifti1Image(SCAN[..., t], affine), tmp_path / f"f{t}{suffix}")
    matrix = md.open_matrix(frames := tmp_path / "f*", mask=mask)
    assert_array_equal(values(matrix), SCAN[mask])
    assert len(pickle.dumps(matrix._dataset.source)) < SCAN.nbytes
    md.PCA(2).fit(matrix).save(tmp_path / "m.zarr")
    model, expected = md.load(tmp_path / "m.zarr"), md.PCA(2).fit(md.open_matrix(whole, mask=mask))
    for scores in (model.transform(frames), model.transform(whole), expected.transform(frames)):
        assert_allclose(scores, expected.transform(whole), atol=1e-12)
    with pytest.raises(md.InputError, match="4 features"):
        model.transform(tmp_path / "f[0-3]*")
    model.export(tmp_path / "scores.nii", matrix)
    image = nibabel.load(tmp_path / "scores.nii")
    assert_array_equal(image.affine, affine)
    assert_allclose(image.get_fdata()[mask], expected.transform(SCAN[mask]), atol=1e-12)

    by_rows = md.open_matrix(frames, features=("x", "y", "z"), mask=mask)
    assert_array_equal(values(by_rows), SCAN[mask].T)
    model = md.PCA(2).fit(by_rows)
    assert_allclose(model.transform(tmp_path / f"f3{suffix}"), model.transform(whole)[3:4])


def test_a_day_to_a_file_is_a_row(tmp_path):
    pytest.importorskip("netCDF4")
    coords = {"time": pd.date_range("2020-01-01", periods=7), "lat": np.arange(5.0)}
    field = xr.DataArray(SCAN[:, :, 0], coords, ("lat", "lon", "time"), "sst").T
    for t in range(7):
        field[t].to_netcdf(tmp_path / f"scalar{t}.nc")
        field[[t]].to_netcdf(tmp_path / f"axis{t}.nc")
    for days in (tmp_path / "scalar*", tmp_path / "axis*"):
        for features in (None, ("lon", "lat")):
            matrix = md.open_matrix(days, features=features)
            assert_array_equal(values(matrix), field.to_numpy().reshape(7, 30))
            assert_array_equal(matrix.unflatten(np.arange(7))["time"], coords["time"])
        model = md.PCA(2).fit(matrix)
        assert_allclose(model.transform(days), model.transform(field))


def test_pictures_and_bare_arrays_as_frames(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    for t in range(4):  # As many files as the last axis is long.
        tifffile.imwrite(tmp_path / f"{t}.tif", SCAN[:, :, 0, t])
        np.save(tmp_path / f"{t}.npy", SCAN[..., t])
    assert_array_equal(values(md.open_matrix(tmp_path / "*.tif")), SCAN[:, :, 0, :4].reshape(30, 4))
    expected = SCAN[..., :4].reshape(120, 4)
    for features, rows in (("frame", expected), ((0, 1, 2), expected.T)):
        matrix = md.open_matrix(tmp_path / "*.npy", features=features)
        assert_array_equal(values(matrix), rows)
        model = md.PCA(2).fit(matrix)
        assert_allclose(model.transform(tmp_path / "*.npy"), model.transform(matrix))


@pytest.mark.parametrize("dropna", ["empty", "rows", "columns"])
def test_land_and_an_empty_month_both_go(dropna):
    field = SCAN[0, :, :, 0].copy()
    field[2], field[:, 1] = np.nan, np.nan
    matrix = md.open_matrix(field, dropna=dropna)
    assert_array_equal(values(matrix), np.delete(np.delete(field, 2, 0), 1, 1))
    assert open_like(field, md.PCA(1).fit(matrix)._recipe, dropna="empty").shape == (5, 3)
    with pytest.raises(md.InputError, match="Every value is missing"):
        md.open_matrix(field * np.nan, dropna=dropna)


@pytest.mark.parametrize("name", ["x.NPY", "x.Npz", "x.MAT", "x.MTX.GZ"])
def test_a_bad_file_gets_a_remedy(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(md.InputError, match=f"{name}.*Copy or write it again"):
        md.open_matrix(tmp_path / name)


def test_a_record_without_a_revision_keeps_the_first_rules(tmp_path):
    md.PCA(1).fit(X).save(tmp_path / "m.zarr")
    assert md.load(tmp_path / "m.zarr")._recipe.history.reading == 2
    root = json.loads((path := tmp_path / "m.zarr/zarr.json").read_text())
    del root["attributes"]["recipe"]["history"]["reading"]
    path.write_text(json.dumps(root))
    md.load(tmp_path / "m.zarr").save(tmp_path / "again.zarr")
    assert md.load(tmp_path / "again.zarr")._recipe.history.reading == 1


def test_flagged_columns_are_left_out_unless_chosen():
    def flagged(column):
        return xr.DataArray(X, {LEFT_OUT: ("band", np.arange(4) == column)}, ("pixel", "band"))

    assert_array_equal(values(md.open_matrix([flagged(1), flagged(3)])), np.r_[X, X][:, [0, 2]])
    assert_array_equal(values(md.open_matrix(flagged(1), mask=np.ones(4))), X)
    model = md.PCA(2).fit(X)
    for source in (flagged(1), md.open_matrix(flagged(1))):
        assert_allclose(model.transform(source), model.transform(X))

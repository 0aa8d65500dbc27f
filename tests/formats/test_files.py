import gzip
import json
import pickle
import sys

import dask
import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_array_equal

from mvca_dask import BudgetError, InputError, open_matrix
from mvca_dask._formats import describe, raw
from mvca_dask._storage.convert import convert


def write_hdf5(path, X):
    with h5py.File(path, "w") as file:
        file.create_dataset("deep/x", data=X.astype(">f8"), chunks=(5, 3), compression="gzip")
        file["note"] = "text"


def write_matlab73(path, X):
    with h5py.File(path, "w", userblock_size=512) as file:
        if sp.issparse(X):
            node = file.create_group("x")
            node["data"], node["ir"], node["jc"] = X.data, np.uint64(X.indices), np.uint64(X.indptr)
            node.attrs["MATLAB_sparse"] = np.uint64(X.shape[0])
        else:
            node = file.create_dataset("x", data=X.T)
        node.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_netcdf(form):
    return lambda path, X: xr.Dataset({"x": (("a", "b"), X)}).to_netcdf(path, format=form)


def gzipped(write):
    def write_packed(path, X):
        write(path.with_suffix(""), X)
        path.write_bytes(gzip.compress(path.with_suffix("").read_bytes()))

    return write_packed


def write_nifti(path, X):
    nibabel.save(nibabel.Nifti1Image(X.reshape(len(X), 1, 1, -1), np.eye(4)), path)


def write_parquet(path, X):
    pd.DataFrame(X).rename(columns=str).to_parquet(path, row_group_size=7)


# Each file's writer, and whether it is read lazily.
FORMATS = {
    "x.npy": (np.save, True),
    "fortran.npy": (lambda path, X: np.save(path, np.asfortranarray(X, ">f8")), True),
    "x.npy.gz": (gzipped(np.save), False),
    "x.npz": (lambda path, X: np.savez_compressed(path, X=X, y=X[:, 0]), False),
    "sparse.npz": (lambda path, X: sp.save_npz(path, sp.csc_array(X)), False),
    "x.h5": (write_hdf5, True),
    "3.nc": (write_netcdf("NETCDF3_CLASSIC"), True),
    "4.nc": (write_netcdf("NETCDF4"), True),
    "5.mat": (lambda path, X: scipy.io.savemat(path, {"x": X, "n": 3, "s": "text"}), False),
    "sparse5.mat": (lambda path, X: scipy.io.savemat(path, {"x": sp.csc_array(X)}), False),
    "73.mat": (write_matlab73, True),
    "sparse73.mat": (lambda path, X: write_matlab73(path, sp.csc_array(X)), False),
    "x.nii": (write_nifti, True),
    "x.nii.gz": (write_nifti, False),
    "x.mtx": (scipy.io.mmwrite, False),
    "sparse.mtx.gz": (gzipped(lambda path, X: scipy.io.mmwrite(path, sp.coo_array(X))), False),
    "x.parquet": (write_parquet, True),
    "x.csv.gz": (lambda path, X: pd.DataFrame(X).add_prefix("c").to_csv(path), False),
}


@pytest.fixture(params=FORMATS)
def path(request, tmp_path, counts):
    import mvca_dask._formats.netcdf  # noqa: F401  (it quietens netCDF4's import)

    FORMATS[request.param][0](tmp_path / request.param, counts)
    return tmp_path / request.param


def test_every_format_gives_the_values_written(path, counts, values_of, scheduler):
    matrix = open_matrix(path)
    assert_array_equal(values_of(matrix), counts)
    assert matrix._dataset.source.sparse == path.name.startswith("sparse")
    assert not matrix._dataset.in_memory


def test_a_source_reads_any_range_and_pickles_without_its_values(path, counts):
    source = open_matrix(path)._dataset.source
    unread = len(pickle.dumps(source))
    part = source.read(slice(5, 19), slice(2, 9))
    assert_array_equal(part.toarray() if source.sparse else part, counts[5:19, 2:9])
    assert len(pickle.dumps(source)) == unread


def test_a_process_that_cannot_see_the_file_says_so(path):
    sent = pickle.dumps(open_matrix(path)._dataset.source)
    path.unlink()
    with pytest.raises(InputError, match=path.name):
        pickle.loads(sent).read(slice(0, 0))


@pytest.mark.parametrize("name", ["x.parquet", "x.csv.gz", "73.mat", "sparse73.mat"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, counts, stored, name):
    FORMATS[name][0](path := tmp_path / name, counts)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=name):
        stored(path)


def test_only_what_must_be_loaded_is_held_to_the_budget(path, counts):
    lazy = FORMATS[path.name][1]
    variables, chosen = describe(path)
    variable = variables[chosen]
    assert (not variable.needs_loading(), np.prod(variable.shape)) == (lazy, counts.size)
    with dask.config.set({"mvca.memory": 2000}):
        if lazy:
            assert open_matrix(path).shape == counts.shape
        else:
            with pytest.raises(BudgetError, match=f"mvca-dask convert {path} -o"):
                open_matrix(path)


@pytest.mark.parametrize("features", [None, 0])
def test_converting_changes_no_value(path, tmp_path, values_of, features):
    with dask.config.set({"mvca.memory": "20kB"}):
        convert(path, tmp_path / "out.zarr", features=features)
    before, after = (
        open_matrix(path, features=features),
        open_matrix(tmp_path / "out.zarr", strict=True),
    )
    assert_array_equal(values_of(after), values_of(before))
    assert_array_equal(after.feature_names, before.feature_names)
    assert after._dataset.source.sparse == before._dataset.source.sparse


@pytest.mark.parametrize("order", "CF")
def test_a_raw_file_is_read_through_small_windows(tmp_path, rng, monkeypatch, order):
    monkeypatch.setattr(raw, "_WINDOW_BYTES", 100)
    monkeypatch.setattr(raw, "_SLAB_BYTES", 30)
    cube = rng.normal(size=(4, 5, 6, 3))
    np.save(tmp_path / "x.npy", np.asarray(cube, order=order))
    source = open_matrix(tmp_path / "x.npy")._dataset.source
    assert_array_equal(source.read(slice(7, 101), slice(1, 3)), cube.reshape(-1, 3)[7:101, 1:])


def test_pickled_arrays_are_never_loaded(tmp_path, monkeypatch):
    objects = np.array([[{}, {}], [{}, {}]])
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", objects=objects)
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(InputError, match="pickled"):
        open_matrix(tmp_path / "x.npy")
    with pytest.raises(InputError, match="no array of numbers"):
        open_matrix(tmp_path / "x.npz")


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    (tmp_path / "x.nii").touch()
    monkeypatch.setitem(sys.modules, "nibabel", None)
    monkeypatch.delitem(sys.modules, "mvca_dask._formats.nifti", raising=False)
    with pytest.raises(InputError, match=r"needs nibabel.*\[nifti\]"):
        open_matrix(tmp_path / "x.nii")


def test_an_hdf5_dataset_in_hand_and_its_corrupt_chunk(tmp_path, X, values_of):
    write_hdf5(tmp_path / "x.h5", X)
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        assert_array_equal(values_of(open_matrix(file["deep/x"])), X)
        file["deep/x"].id.write_direct_chunk((5, 3), b"not gzip")
    with pytest.raises(InputError, match=r"chunk \(1, 1\) of /deep/x"):
        values_of(open_matrix(tmp_path / "x.h5"))


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_packing_coordinates_and_bounds(tmp_path, rng, values_of):
    field = np.round(rng.normal(size=(4, 3, 5)), 2)
    field[:, 1, 2] = np.nan
    coordinates = {
        "time": pd.date_range("2000", periods=4),
        "lat": ("lat", [-5.0, 0, 5], {"bounds": "lat_edges", "units": "degrees_north"}),
        "depth": (("lat", "lon"), rng.random((3, 5))),
    }
    variables = {"t": (("time", "lat", "lon"), field), "lat_edges": (("lat", "n"), np.ones((3, 2)))}
    dataset = xr.Dataset(variables, coordinates)
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 5, "_FillValue": -999}
    dataset.to_netcdf(tmp_path / "x.nc", encoding={"t": packing})

    matrix = open_matrix(tmp_path / "x.nc", features=("lat", "lon"), dropna="columns")
    assert matrix.shape == (4, 14)
    first = dataset.t.isel(time=0, drop=True)
    xr.testing.assert_allclose(matrix.unflatten_features(values_of(matrix)[0]), first)
    assert_array_equal(matrix.unflatten(np.arange(4)).time, dataset.time)


def test_a_sidecar_gives_frame_times_and_must_agree(tmp_path):
    write_nifti(tmp_path / "sub-1_pet.nii.gz", np.ones((4, 3)))
    timing = {"FrameTimesStart": [0, 10, 30], "FrameDuration": [10, 20, 60]}
    (tmp_path / "sub-1_pet.json").write_text(json.dumps(timing), "utf-8-sig")
    convert(tmp_path / "sub-1_pet.nii.gz", tmp_path / "out.zarr")
    for source in ("sub-1_pet.nii.gz", "out.zarr"):
        matrix = open_matrix(tmp_path / source, mask=[True, False, True])
        assert (list(matrix.frame_times), list(matrix.frame_durations)) == ([0, 30], [10, 60])
        assert_array_equal(matrix.affine, np.eye(4))
    (tmp_path / "sub-1_pet.json").write_text(json.dumps({"FrameDuration": [1] * 5}))
    with pytest.raises(InputError, match=r"has 3 frames.*lists 5"):
        open_matrix(tmp_path / "sub-1_pet.nii.gz")


def test_a_mask_must_overlay_its_image(tmp_path):
    write_nifti(tmp_path / "x.nii", np.ones((4, 3)))
    flipped = nibabel.Nifti1Image(np.ones((4, 1, 1), "u1"), np.diag([-1, 1, 1, 1]))
    nibabel.save(flipped, tmp_path / "mask.nii")
    with pytest.raises(InputError, match="does not overlay"):
        open_matrix(tmp_path / "x.nii", mask=tmp_path / "mask.nii")


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("real symmetric", "2 1 1.5\n3 3 2"),
        ("integer skew-symmetric", "2 1 4\n3 2 -1"),
        ("pattern general", "1 3\n\n2 2"),
        ("real general", "1 3 1e-3\n1 3 2"),
    ],
)
def test_streamed_matrix_market_equals_scipys(tmp_path, values_of, kind, entries):
    path = tmp_path / "x.mtx"
    path.write_text(f"%%MatrixMarket matrix coordinate {kind}\n% note\n3 3 2\n{entries}\n")
    convert(path, tmp_path / "out.zarr")
    expected = scipy.io.mmread(path, spmatrix=False).toarray()
    assert_array_equal(values_of(open_matrix(tmp_path / "out.zarr")), expected)


def test_10x_names_are_read_from_beside_the_matrix(tmp_path):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", sp.coo_array(np.ones((2, 3))))
    (tmp_path / "features.tsv").write_text("g1\tA\ng2\tB\n")
    (tmp_path / "barcodes.tsv.gz").write_bytes(gzip.compress(b"c1\nc2\nc3\n"))
    convert(tmp_path / "matrix.mtx", tmp_path / "out.zarr", features=0)
    for cells in (
        open_matrix(tmp_path / "matrix.mtx", features=0),
        open_matrix(tmp_path / "out.zarr"),
    ):
        assert (list(cells.row_names), list(cells.feature_names)) == (
            ["c1", "c2", "c3"],
            ["g1", "g2"],
        )


def test_a_folder_of_parquet_parts_is_read_in_their_order(tmp_path, values_of):
    (folder := tmp_path / "x.parquet").mkdir()
    for part in range(12):
        frame = pd.DataFrame(
            {"a": [part], "b": pd.array([None], "Int8"), "kind": "t"}, [f"r{part}"]
        )
        frame.to_parquet(folder / f"part.{part}.parquet")
    with pytest.raises(InputError, match="'kind'"):
        open_matrix(folder)
    matrix = open_matrix(folder, drop_columns=["kind"])
    assert_array_equal(values_of(matrix), [[part, np.nan] for part in range(12)])
    assert list(matrix.row_names) == [f"r{part}" for part in range(12)]


def test_a_source_reaches_a_worker_without_its_labels_or_loaded_values(tmp_path):
    values = np.random.default_rng(0).integers(0, 9, (5000, 2))
    lines = [f"cell{row},{a},{b}\n" for row, (a, b) in enumerate(values)]
    (tmp_path / "x.csv").write_text("name,a,b\n" + "".join(lines))
    source = open_matrix(tmp_path / "x.csv")._dataset.source
    assert_array_equal(source.read(slice(None)), values)
    sent = pickle.dumps(source)
    assert len(sent) < 5000
    del source
    assert_array_equal(pickle.loads(sent).read(slice(None)), values)

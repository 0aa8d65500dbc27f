"""NumPy's, MATLAB's and NIfTI's files, read as NumPy, SciPy and nibabel read them."""

import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask import open_matrix


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "u8", "f2", ">f8", "g"])
@pytest.mark.parametrize(("order", "version"), [("C", (1, 0)), ("F", (2, 0)), ("F", (3, 0))])
def test_any_npy(tmp_path, counts, stored, dtype, order, version):
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, counts.astype(dtype, order), version)
    assert_array_equal(stored(tmp_path / "x.npy"), np.load(tmp_path / "x.npy"))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("dtype", ["?", "u1", "f4"])
def test_any_sparse_npz(tmp_path, counts, stored, form, dtype):
    sp.save_npz(tmp_path / "x.npz", sp.coo_array(counts.astype(dtype)).asformat(form))
    assert_array_equal(stored(tmp_path / "x.npz"), sp.load_npz(tmp_path / "x.npz").toarray())


def test_an_npz_with_odd_members_and_the_names_of_a_sparse_one(tmp_path, X, stored):
    odd = {"records": np.zeros(2, [("größe", "f4"), ("名", "i2")]), "objects": np.array([{}])}
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "x.npz", data=X, shape=X.shape, format="rows", **odd)
    assert_array_equal(stored(tmp_path / "x.npz"), X)


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}], ids=str)
def test_what_scipy_writes_for_matlab(tmp_path, counts, stored, options):
    arrays = {kind: counts.astype(kind) for kind in ("float32", "int16", "uint8", "bool")}
    arrays |= {"thin": sp.csc_array(counts), "flags": sp.csc_array(counts > 0)}
    odd = {"text": "abc", "complex": 1j * counts, "empty": np.zeros((0, 0))}
    odd |= {} if "format" in options else {"cells": np.array([1, "a"], object), "s": {"none": {}}}
    scipy.io.savemat(path := tmp_path / "x.mat", odd | arrays, **options)
    for name in arrays:
        expected = scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]
        assert_array_equal(stored(path, variable=name), sp.coo_array(expected).toarray())


@pytest.mark.filterwarnings("ignore")
def test_the_files_that_matlab_wrote_for_scipys_tests(stored):
    folder = Path(scipy.io.matlab.__file__).parent / "tests/data"
    paths = [path for path in sorted(folder.glob("*.mat")) if "hdf5" not in path.name]
    if not paths:
        pytest.skip("this SciPy was installed without its tests")
    compared = 0
    for path in paths:
        try:
            variables = scipy.io.loadmat(path, spmatrix=False)
        except Exception:  # noqa: BLE001  (some are corrupt on purpose)
            continue
        for name, value in variables.items():
            value = value.toarray() if sp.issparse(value) else np.asarray(value)
            if value.dtype.kind in "biuf" and value.size and not name.startswith("__"):
                assert_array_equal(stored(path, variable=name), value.reshape(-1, value.shape[-1]))
                compared += 1
    assert compared > 30


def test_an_object_such_as_a_table_bars_no_matlab_matrix(tmp_path, X, stored):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content.ljust(
            -(-len(content) // 8) * 8, b"\0"
        )

    scipy.io.savemat(path := tmp_path / "x.mat", {"x": X})
    names = b"".join(element(1, name) for name in (b"t", b"MCOS", b"table"))
    opaque = element(14, element(6, struct.pack("<II", 17, 0)) + names + element(14, b""))
    path.write_bytes(path.read_bytes()[:128] + opaque + path.read_bytes()[128:])
    assert_array_equal(stored(path), X)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
@pytest.mark.parametrize(
    ("dtype", "scaling"),
    [("u1", None), (">i2", (0.5, -3)), ("i4", (1e-3, 0)), (">f4", (2, 1)), ("f8", None)],
)
def test_any_image(tmp_path, rng, stored, kind, name, dtype, scaling):
    header = kind.header_class(endianness=">" if ">" in dtype else "<")
    image = kind(
        rng.integers(99, size=(3, 4, 2, 1, 5)).astype(dtype), np.eye(4), header, dtype=dtype
    )
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"an extension"))
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(path := tmp_path / name)
    loaded = nibabel.load(path)
    for source in (path, loaded, kind(loaded.dataobj, loaded.affine)):
        assert_allclose(stored(source), loaded.get_fdata().reshape(-1, 5), rtol=1e-14)


def test_unused_fields_of_an_images_header_bar_nothing(tmp_path):
    nibabel.Nifti1Image(np.ones((2, 2, 2, 3)), np.diag([2, 2, 3, 1])).to_filename(
        tmp_path / "x.nii"
    )
    with (tmp_path / "x.nii").open("r+b") as file:
        header = nibabel.Nifti1Header.from_fileobj(file)
        header["xyzt_units"], header["quatern_b"] = 63, 5
        file.seek(0)
        file.write(header.binaryblock)
    assert_array_equal(open_matrix(tmp_path / "x.nii").affine, np.diag([2, 2, 3, 1]))

"""Matrix Market files read as SciPy reads them, but for the values that it cuts short."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from mvca_dask import InputError
from mvca_dask._formats import market
from mvca_dask._storage.convert import convert


@pytest.mark.parametrize("layout", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("spaced", [False, True])
def test_what_scipy_writes(tmp_path, rng, stored, monkeypatch, layout, symmetry, dtype, spaced):
    monkeypatch.setattr(market, "_BYTES_AT_ONCE", 50)
    square = (rng.normal(size=(6, 6)) * 1e3 * (rng.random((6, 6)) < 0.5)).astype(dtype)
    values = {"general": square[:4], "symmetric": square + square.T}.get(
        symmetry, square - square.T
    )
    scipy.io.mmwrite(path := tmp_path / "x.mtx", layout(values), symmetry=symmetry)
    expected = sp.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray()
    if spaced:
        path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n\n").rstrip())
    assert_array_equal(stored(path), expected)


def write(path, kind, body):
    path.write_text(f"%%MatrixMarket matrix {kind} general\n{body}")
    return path


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("integer", "1e+05", 1e5),
        ("integer", "2.5", 2.5),
        ("real", "1.5D+02", 150),
        ("real", "+7", 7),
        ("real", "-Inf", -np.inf),
    ],
)
def test_a_value_is_read_whole(tmp_path, stored, field, text, value):
    sparse = write(tmp_path / "sparse.mtx", f"coordinate {field}", f"1 2 1\n1 2 {text}\n")
    dense = write(tmp_path / "dense.mtx", f"array {field}", f"1 2\n0\n{text}\n")
    for path in (sparse, dense):
        convert(path, converted := path.with_suffix(".zarr"))
        assert stored(path).tolist() == stored(converted).tolist() == [[0, value]]


def test_a_place_as_r_writes_it(tmp_path, stored):
    path = write(tmp_path / "x.mtx", "coordinate pattern", "100000 2 1\n1e+05 2\n")
    assert np.argwhere(stored(path)).tolist() == [[99999, 1]]


@pytest.mark.parametrize(
    "entries",
    [
        "1 1 1,5\n",
        "1 1 1e",
        "1 1 2x\n",
        "1 1\n",
        "3 1 1\n",
        "0 1 1\n",
        "1.5 1 1\n",
        "",
        "1 1 1\n" * 2,
    ],
)
def test_what_is_no_entry_is_refused(tmp_path, stored, entries):
    with pytest.raises(InputError, match=r"x\.mtx"):
        stored(write(tmp_path / "x.mtx", "coordinate real", f"2 2 1\n{entries}"))

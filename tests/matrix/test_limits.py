"""Choosing and preparing rows takes no memory that grows with them, and limits refuse at once."""

import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr

import mvca_dask as md
from mvca_dask._core.limits import LIMITS
from mvca_dask._matrix import statistics

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
import dask, numpy as np, pytest, zarr
import mvca_dask as md
dask.config.set({"mvca.memory": "64MB", "num_workers": 2})

def stored(name, shape):
    chunks = (min(shape[0], 2**16), 2)
    array = zarr.create_array(name, shape=shape, chunks=chunks, dtype="f4", fill_value=1)
    return array, md.open_matrix(name, strict=False)

def resident(field):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))

def within_budget(function):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before, result = resident("VmRSS"), function()
    assert (added := resident("VmHWM") - before) < 64e6, added
    return result
"""


def run_capped(code, folder):
    if sys.platform != "linux":
        pytest.skip("The peak of memory is read from /proc.")
    command = [sys.executable, "-c", CAPPED + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_huge_sizes_are_chosen_from_or_refused_under_a_cap(tmp_path):
    code = """
    array, M = stored("tall.zarr", (2 * 10**10, 2))
    X, weights = np.random.default_rng(0).random((1000, 2), "f4"), np.arange(1000.0)
    array[:1000] = X
    choices = [np.s_[1000:], np.s_[::7], np.s_[::-1], np.s_[:], [5, 10**10]]
    sizes = within_budget(lambda: [M[key][1:].shape[0] for key in choices])
    assert sizes == [2 * 10**10 - 1001, 2857142857, 2 * 10**10 - 1, 2 * 10**10 - 1, 1]
    md.PCA(1).fit(M[:9]).transform(M[:9]).compute()  # Loads the libraries.
    model = within_budget(lambda: md.PCA(1).fit(M[:1000], sample_weight=weights))
    np.testing.assert_allclose(model.mean_, np.average(X, 0, weights), rtol=1e-5)
    scores = within_budget(lambda: model.transform(M[:1000]).compute())
    np.testing.assert_allclose(scores, model.transform(X), atol=1e-5)
    for limit, call in [
        ("1,000,000,000", lambda: md.KMeans(2, sample_size=10**10).fit(M)),
        ("1,000,000,000", lambda: md.FuzzyCMeans(2, sample_size=10**10).fit(M)),
        ("10,000", lambda: md.KMeans(2, n_init=10**9).fit(X)),
        ("10,000", lambda: md.ConsensusNMF(2, n_init=10**9).fit(X)),
        ("10,000,000", lambda: md.FuzzyCMeans(10**9).fit(M)),
        ("1,000,000", lambda: md.NMF(10**9).fit(X)),
        ("1,000,000", lambda: md.KernelECA(2, n_landmarks=10**9).fit(M)),
        ("1,000", lambda: md.sweep(md.KMeans(), X, range(2, 10**9))),
        ("1,000,000,000,000", lambda: stored("rows.zarr", (10**15, 2))),
        ("1,000,000,000", lambda: stored("columns.zarr", (2, 10**12))),
        ("1,000,000", lambda: md.open_matrix(["x.npy"] * (10**6 + 1))),
    ]:
        with pytest.raises(ValueError, match=f"the limit is {limit}[.]"):
            call()
    """
    run_capped(code, tmp_path)


@pytest.mark.slow
def test_a_median_and_a_stack_of_many_genes_hold_the_budget(tmp_path):
    anndata, rng = pytest.importorskip("anndata"), np.random.default_rng(0)
    np.save(tmp_path / "x.npy", X := rng.random((5_000_000, 2)))
    genes = np.array([f"gene{i}" for i in range(30_000)], object)
    for i in range(6):
        var = pd.DataFrame(index=rng.permutation(genes)[:29_000])
        anndata.AnnData(sp.eye(2, 29_000, format="csr"), var=var).write_h5ad(tmp_path / f"{i}.h5ad")
    code = f"""
    files = [f"{{i}}.h5ad" for i in range(6)] * 10
    md.open_matrix(files[:2], join="outer")  # Loads the libraries.
    assert within_budget(lambda: md.open_matrix(files, join="outer")).shape == (120, 30_000)
    M = within_budget(lambda: md.open_matrix("x.npy").normalize("l1", "median"))
    assert M._recipe.steps[0].row_total == {float(np.median(X.sum(axis=1)))!r}
    """
    run_capped(code, tmp_path)


@pytest.mark.parametrize("n_rows", [1, 2, 301, 302])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_the_median_norm_is_exact_however_few_the_bins(n_rows, norm, monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_BINS", 16)
    X = np.random.default_rng(0).lognormal(0, 9, (n_rows + 3, 1))
    X[:3] = 0
    assert md.open_matrix(X).normalize(norm, "median")._recipe.steps[0].row_total == np.median(
        X[3:]
    )


@pytest.mark.parametrize(
    "keys",
    [[np.s_[7:]], [np.s_[3:150:4], np.s_[2::3]], [np.s_[5:], np.s_[::-2]], [np.s_[9:], [1, 4, 8]]],
)
def test_slices_keep_their_labels_weights_and_exports(keys, tmp_path):
    X, names = np.random.default_rng(0).random((200, 3)), [f"row{i}" for i in range(200)]
    pd.DataFrame(X, names, list("abc")).to_csv(tmp_path / "x.csv")
    matrix, rows, weights = md.open_matrix(tmp_path / "x.csv"), np.arange(200), np.arange(1.0, 201)
    for key in keys:
        matrix, rows = matrix[key], rows[key]
    assert list(matrix.row_names) == [names[row] for row in rows]
    np.save(tmp_path / "w.npy", weights[rows])
    # Rows that are reordered make a new source, which the old one's weights do not fit.
    for_all = [weights] if rows[0] < rows[1] else []
    for given in (*for_all, weights[rows], da.from_array(weights[rows], 9), tmp_path / "w.npy"):
        model = md.PCA(1).fit(matrix, sample_weight=given)
        np.testing.assert_allclose(model.mean_, np.average(X[rows], 0, weights[rows]))
    expected = (X[rows] - model.mean_) @ model.components_[0]
    model.export(tmp_path / "out.csv", matrix)
    table = pd.read_csv(tmp_path / "out.csv", index_col=0).dropna()
    assert list(table.index) == list(matrix.row_names)
    np.testing.assert_allclose(table.iloc[:, -1], expected)
    model.save(tmp_path / "out.zarr", matrix)
    scores = xr.open_zarr(tmp_path / "out.zarr")["scores"].to_numpy()
    np.testing.assert_allclose(scores[~np.isnan(scores)], expected)


def test_a_task_is_told_only_of_its_own_files(tmp_path):
    def sent(n_files):
        source = md.open_matrix([tmp_path / "x.npy"] * n_files)._dataset.source
        message = pickle.dumps((source.detached(), source.inputs(5, 10)))
        shared, inputs = pickle.loads(message)
        np.testing.assert_array_equal(
            shared.attached(5, 10, inputs).read(slice(5, 9)), X[[1, 2, 3, 0]]
        )
        return len(message)

    np.save(tmp_path / "x.npy", X := np.arange(8.0).reshape(4, 2))
    assert sent(60) <= sent(3) + 8


def test_compressed_images_are_not_unpacked_for_every_task(tmp_path, monkeypatch):
    nibabel = pytest.importorskip("nibabel")
    from mvca_dask._formats.nifti import _CompressedImage

    scans = np.random.default_rng(0).random((3, 40, 40, 40, 8), "f4")
    for number, scan in enumerate(scans):
        nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), tmp_path / f"{number}.nii.gz")
    loads, load = [], _CompressedImage.load
    monkeypatch.setattr(_CompressedImage, "load", lambda self: loads.append(1) or load(self))
    with dask.config.set(num_workers=2):
        matrix = md.open_matrix(str(tmp_path / "*.nii.gz"))
        model = md.PCA(2).fit(matrix)
        assert len(loads) == 3
        model.transform(matrix).compute()
    assert len(loads) == 6


def test_the_manual_lists_every_limit():
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\| `?([\w ]+)`? \| ([\d,]+) \|", manual, re.M)
    assert {name.lower(): int(most.replace(",", "")) for name, most in rows} == LIMITS

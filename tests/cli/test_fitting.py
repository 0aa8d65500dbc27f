from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md


@pytest.mark.parametrize(
    ("command", "name", "parameters", "rows"),
    [
        ("mvca", "MVCA", {}, "scores"),
        ("pca --no-center --whiten", "PCA", {"center": False, "whiten": True}, "scores"),
        ("keca --gamma 0.1", "KernelECA", {"gamma": 0.1}, "scores"),
        ("nmf --alpha-W 0.01 --alpha-H 0", "NMF", {"alpha_W": 0.01, "alpha_H": 0}, "scores"),
        ("kmeans --metric cosine", "KMeans", {"metric": "cosine"}, "labels"),
        ("fcm --m 1.5", "FuzzyCMeans", {"m": 1.5}, "memberships"),
    ],
)
def test_a_command_gives_the_librarys_result(run, X, command, name, parameters, rows):
    printed = run(f"{command} x.zarr -k 3 --seed 1 -o out.zarr").stdout
    model = getattr(md, name)(3, random_state=1, **parameters).fit(X)
    assert md.load("out.zarr").get_params() == model.get_params()
    expected = model.predict(X) if rows == "labels" else model.transform(X)
    assert_allclose(xr.open_zarr("out.zarr")[rows], expected, atol=1e-8)
    assert f"{name} of 300 rows × 6 columns" in printed


def test_weights_count_repeats(run, X):
    counts = np.arange(len(X)) % 3
    np.save("weights.npy", counts)
    run("pca x.zarr -k 2 --sample-weight weights.npy --model-only -o out.zarr")
    expected = np.linalg.eigvalsh(np.cov(X.repeat(counts, axis=0).T))[::-1][:2]
    assert_allclose(md.load("out.zarr").explained_variance_, expected)
    assert "scores" not in xr.open_zarr("out.zarr")


def test_centres_start_from_a_file(run, X):
    np.savetxt("centres.csv", X[[200, 0, 100]], delimiter=",")
    run("kmeans x.zarr -k 3 --init centres.csv -o out.zarr")
    assert_array_equal(xr.open_zarr("out.zarr").labels, np.repeat([1, 2, 0], 100))


def test_nmf_takes_priors_and_weights_from_files(run, X):
    rng = np.random.default_rng(1)
    given = {
        "W": rng.uniform(size=(300, 3)),
        "H": X[:1],
        "feature_weight": rng.uniform(size=6),
        "entry_weight": rng.uniform(size=X.shape),
    }
    for name, array in given.items():
        np.save(name, array)
    files = [f"--{name.replace('_', '-')}={name}.npy" for name in given]
    run("nmf x.zarr -k 3 --seed 0 --fixed-components 0 -o out.zarr", *files)
    model = md.NMF(3, init="custom", fixed_components=[0], random_state=0).fit(X, **given)
    saved = xr.open_zarr("out.zarr")
    assert_array_equal(saved.components[0], X[0])
    assert_allclose(saved.components, model.components_, atol=1e-8)
    assert_allclose(saved.scores, model.transform(X, entry_weight=given["entry_weight"]), atol=1e-8)


def test_a_component_is_rescaled_to_a_curve(run, X):
    run("nmf x.zarr -k 3 --seed 0 -o plain.zarr")
    plain = xr.open_zarr("plain.zarr")
    curve = 7 * plain.components.values[1]
    np.save("curve.npy", np.where(np.arange(6) == 5, np.nan, curve))
    run("apply plain.zarr x.zarr --rescale 1 curve.npy -o later.zarr")
    scaled = xr.open_zarr("later.zarr")
    assert_allclose(scaled.components[1], curve)
    assert_allclose(scaled.scores[:, 1], plain.scores[:, 1] / 7, atol=1e-6)


def test_apply_prepares_new_rows_as_the_fit_did(run, X):
    np.save("new.npy", 3 * X[:10])
    run("mvca x.zarr -k 2 --normalize l1 --row-total 100 --log1p -o model.zarr")
    run("apply model.zarr new.npy -o new.zarr --export new.parquet")
    prepared = np.log1p(100 * X[:10] / X[:10].sum(axis=1, keepdims=True))
    expected = prepared @ md.load("model.zarr").components_.T
    assert_allclose(xr.open_zarr("new.zarr").scores, expected, atol=1e-12)
    assert_allclose(pd.read_parquet("new.parquet").iloc[:, -2:], expected, atol=1e-12)


@pytest.mark.parametrize("method", ["kmeans", "fcm", "nmf"])
def test_sweep_recommends_and_saves_the_planted_k(run, X, method):
    printed = run(f"sweep {method} x.zarr -k 2-5 --seed 0 -o best.zarr").stdout
    assert "Recommended: k = 3" in printed
    assert xr.open_zarr("best.zarr").sizes["component"] == 3


def test_sweep_of_noise_recommends_and_writes_nothing(run, tmp_path):
    np.save("noise.npy", np.random.default_rng(0).normal(size=(200, 6)))
    printed = run("sweep pca noise.npy -k 1-3 --seed 0 -o best.zarr --export best.csv").stdout
    assert "No k is recommended" in printed
    assert not list(tmp_path.glob("best*"))


def test_a_running_scheduler_does_the_work(run, X, two_workers):
    X[5, 2] = np.nan
    zarr.create_array("gaps.zarr", data=X, chunks=(64, 6))
    before = two_workers.scheduler.n_tasks
    run("pca gaps.zarr -k 2 --dropna rows -o out.zarr --scheduler", two_workers.scheduler_address)
    assert two_workers.scheduler.n_tasks > before
    assert np.isnan(xr.open_zarr("out.zarr").scores[:, 0].values).nonzero()[0].tolist() == [5]
    assert sorted(path.name for path in Path().iterdir()) == ["gaps.zarr", "out.zarr", "x.zarr"]


def test_a_fit_warning_is_one_plain_line_and_is_kept(run):
    np.save("noise.npy", np.random.default_rng(0).normal(size=(500, 200)))
    (line,) = run("fcm noise.npy -k 4 --m 2 --seed 0 -o out.zarr").stderr.splitlines()
    assert line.startswith("Warning: ")
    assert "coincide" in line
    assert line in run("info out.zarr").stdout


def test_names_from_the_data_stay_text(run, X):
    names = ["[bold]a[/bold]", "[/x] :smile:", "\x1b[2Jc"]
    pd.DataFrame(X[:, :3], columns=names).to_parquet("table.parquet")
    printed = run("kmeans table.parquet -k 3 -o out.zarr").stdout
    for name in (*names[:2], r"\x1b[2Jc"):
        assert name in printed

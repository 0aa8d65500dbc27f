"""Whole studies by commands alone, on simulated data, against the library and against NumPy."""

import csv
import json
from pathlib import Path

import anndata
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import mvca_dask as md
from tests.cli.test_bad_input import contents
from tests.report.test_report import figures

slow = pytest.mark.slow
SYMBOLS = np.array(["MT-CO1", "MT-ND1", *(f"G{i}" for i in range(2, 30))])
TYPES = np.arange(120) % 3


@pytest.fixture
def counts(run):
    """Three types of cell, which genes 2-6, 7-11 and 12-16 mark, in the files of two donors."""
    rng = np.random.default_rng(0)
    rates = np.ones((120, 30))
    rates[:, 2:17] += 8 * np.eye(3)[TYPES].repeat(5, axis=1)
    rates[::10, :2] = 20
    counts = rng.poisson(rates).astype(float)
    var = pd.DataFrame({"symbol": SYMBOLS, "length": 7}, [f"E{i}" for i in range(30)])
    obs = pd.DataFrame({"type": np.array(list("abc"))[TYPES]}, [f"c{i}" for i in range(120)])
    for name, rows in (("donor1", slice(60)), ("donor2", slice(60, None))):
        anndata.AnnData(sp.csr_matrix(counts[rows]), obs[rows], var).write_h5ad(f"{name}.h5ad")
    return counts


@pytest.fixture
def winds(run):
    rng, dims = np.random.default_rng(0), ("time", "lat", "lon")
    grid = {"time": pd.date_range("2001", periods=40), "lat": [0.0, 40, 80], "lon": [0, 9, 18, 27]}
    winds = xr.Dataset({name: (dims, rng.normal(size=(40, 3, 4))) for name in "uv"}, grid)
    winds.to_netcdf("winds.nc")
    np.cos(np.deg2rad(winds.lat)).rename("area").to_netcdf("area.nc")
    return winds


@slow
@pytest.mark.parametrize("logs", [False, True])
def test_an_atlas_reaches_its_markers(run, counts, logs):
    logging = "--normalize l1 --row-total 100 --log1p"
    steps = f"{logging} --max-value 10" if logs else "--pearson-residuals"
    filters = "--min-nonzero 19 --max-share symbol MT- 0.1"
    run(f"pca donor*.h5ad {filters} --highly-variable 20 --batch source {steps} -k 3 -o pca.zarr")
    run("kmeans donor*.h5ad --after pca.zarr -k 3 --seed 0 -o atlas.zarr --export atlas.h5ad")
    run(f"markers donor*.h5ad {logging} --by atlas.zarr -n 2 -o markers.csv")

    keep = (counts[:, :2].sum(axis=1) <= 0.1 * counts.sum(axis=1)) & ((counts > 0).sum(1) >= 19)
    cells = md.open_matrix("donor*.h5ad")[keep]
    logged = cells.normalize("l1", 100).log1p()
    if logs:
        genes = logged.highly_variable(20, by="source").standardize(10)
    else:
        genes = cells.highly_variable(20, "pearson_residuals", "source").pearson_residuals()
    atlas = anndata.read_h5ad("atlas.h5ad")
    assert_allclose(atlas.obsm["X_pca"], md.PCA(3).fit_transform(genes), atol=1e-8)
    labels = atlas.obs["kmeans"].astype(int).to_numpy()
    assert md.metrics.clustering_error(TYPES[keep], labels) == 0
    table, expected = pd.read_csv("markers.csv"), logged.markers(labels, 2)
    assert_frame_equal(table[expected.columns], expected, check_dtype=False)
    assert_array_equal(table.symbol, SYMBOLS[table.feature.str[1:].astype(int)])
    run(f"apply atlas.zarr donor2.h5ad {filters} -o second.zarr")
    assert_array_equal(md.load("second.zarr")[-1].labels_, labels[keep[:60].sum() :])


@slow
def test_programmes_are_scored_over_all_the_genes(run, counts):
    steps = "--highly-variable 20 --flavor pearson_residuals --keep-zeros"
    run(f"cnmf donor*.h5ad {steps} -k 3 --n-init 4 --seed 0 --shares -o out.zarr")
    run("regress donor*.h5ad --normalize l1 --standardize --scores out.zarr -o genes.csv")
    run("top out.zarr --contrast -n 4 -o top.tsv")

    cells = md.open_matrix("donor*.h5ad")
    genes = cells.highly_variable(20, "pearson_residuals").standardize(center=False)
    model = md.ConsensusNMF(3, n_init=4, random_state=0).fit(genes)
    shares = np.asarray(model.shares(genes))
    assert_allclose(xr.open_zarr("out.zarr").shares, shares, atol=1e-8)
    expected = np.linalg.lstsq(shares, scipy.stats.zscore(counts.T / counts.sum(1), 1, 1).T)[0]
    assert_allclose(pd.read_csv("genes.csv").filter(like="components").T, expected, atol=1e-6)
    top = model.top_features(4, contrast=True)
    assert_frame_equal(pd.read_csv("top.tsv", sep="\t")[top.columns], top, check_dtype=False)


@slow
def test_a_pipelines_topics_have_their_words(run, counts):
    scipy.io.mmwrite("posts.mtx", sp.coo_array(counts))
    Path("words.txt").write_text("\n".join(SYMBOLS))
    run("pca posts.mtx --feature-names words.txt --tfidf -k 5 -o axes.zarr")
    run("kmeans posts.mtx --after axes.zarr --metric cosine -k 4 --seed 0 -o topics.zarr")
    run("top topics.zarr --contrast -n 5 -o top.csv")
    found = pd.read_csv("top.csv").groupby("component").feature.agg(frozenset)
    assert set(found) > set(map(frozenset, SYMBOLS[2:17].reshape(3, 5)))
    run("report topics.zarr -o page.html")
    assert set(SYMBOLS[2:17]) < set(figures(Path("page.html"))["Centres"])


@slow
def test_climate_modes_give_maps_in_physical_units(run, winds):
    opening = "winds.nc --variable u --variable v --features lat,lon"
    run(f"pca {opening} --feature-weight area.nc --scale --whiten -k 2 -o modes.zarr")
    X = winds.to_dataarray().transpose("time", ...).values.reshape(40, -1)
    weighted = scipy.stats.zscore(X) * np.tile(np.cos(np.deg2rad([0, 40, 80])).repeat(4), 2) ** 0.5
    scores = xr.open_zarr("modes.zarr").scores.values
    assert_allclose(abs(scores), abs(np.linalg.svd(weighted)[0][:, :2]) * 39**0.5, atol=1e-8)
    maps = {"regress": np.cov(scores.T, X.T), "correlate": np.corrcoef(scores.T, X.T)}
    for command, expected in maps.items():
        run(f"{command} {opening} --scores modes.zarr -o {command}.nc")
        found = xr.load_dataset(f"{command}.nc").components.sel(variable="v")
        assert_allclose(found, expected[:2, 14:].reshape(2, 3, 4), atol=1e-8)
    run("report modes.zarr -o page.html")
    assert "component 1, v" in figures(Path("page.html"))["Components"]
    assert "Scores over time" in figures(Path("page.html"))
    run("apply modes.zarr winds.nc -o again.zarr")
    assert_allclose(xr.open_zarr("again.zarr").scores, scores, atol=1e-8)


@slow
@pytest.mark.parametrize(("command", "kind"), [("pca", md.PCA), ("kmeans", md.KMeans)])
def test_a_scans_frames_are_weighed_by_decay(run, X, command, kind):
    nib.save(nib.Nifti1Image(X.reshape(10, 6, 5, 6), np.eye(4)), "sub_pet.nii")
    timing = {"FrameDuration": [60] * 6, "FrameTimesStart": list(range(0, 3600, 600))}
    Path("sub_pet.json").write_text(json.dumps({**timing, "TracerRadionuclide": "C11"}))
    run(f"{command} sub_pet.nii --feature-weight decay -k 2 --seed 0 --export-components c.csv")
    model = kind(2, random_state=0).fit("sub_pet.nii", feature_weight="decay")
    assert np.ptp(model.feature_weight_) > 0
    expected = model.components_ if command == "pca" else model.cluster_centers_
    assert_allclose(pd.read_csv("c.csv").filter(like="components").T, expected)


@slow
def test_groups_are_an_annotation_or_a_results_labels_less_any_rows_left_out(run, counts):
    Path("type").mkdir()
    run("stats donor*.h5ad --by type -o types.csv")
    assert_allclose(pd.read_csv("types.csv")["mean"], counts.reshape(40, 90).mean(axis=0))
    run("stats donor*.h5ad -o all.csv")
    assert_allclose(pd.read_csv("all.csv", index_col="symbol")["max"][SYMBOLS], counts.max(axis=0))
    np.save("first.npy", first := np.arange(120) % 4 > 0)
    np.save("second.npy", second := np.arange(120) % 5 > 0)
    run("kmeans donor*.h5ad --mask first.npy -k 3 --seed 0 -o out.zarr")
    run("stats donor*.h5ad --mask second.npy --by out.zarr -o clusters.csv")
    labels, both = xr.open_zarr("out.zarr").labels.values, first & second
    expected = pd.DataFrame(counts[both]).groupby(labels[both]).var()
    assert_allclose(pd.read_csv("clusters.csv")["var"], expected.to_numpy().ravel())


@slow
def test_a_scheduler_finds_the_markers(run, counts, two_workers):
    run("kmeans donor*.h5ad -k 3 --seed 0 -o out.zarr")
    command, before = "markers donor*.h5ad --log1p --by out.zarr", two_workers.scheduler.n_tasks
    assert run(command, "--scheduler", two_workers.scheduler_address).stdout == run(command).stdout
    assert two_workers.scheduler.n_tasks > before


def test_names_stay_text_in_a_terminal_and_a_spreadsheet(run):
    texts = ["=1+1", "SEPT2", "[bold]a\x1b[2J"]
    obs = pd.DataFrame({"kind": texts * 2}, list("abcdef"))
    var = pd.DataFrame({"@symbol": texts}, texts)
    anndata.AnnData(np.arange(18.0).reshape(6, 3), obs, var).write_h5ad("cells.h5ad")
    printed = run("markers cells.h5ad --by kind").stdout
    assert printed.count(r"[bold]a\x1b[2J") == 9
    assert "\x1b" not in printed
    run("markers cells.h5ad --by kind -o out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header[-1] == "'@symbol"
    for column in (0, 1, -1):
        assert {row[column] for row in rows} == {"'=1+1", "'SEPT2", texts[2]}


def test_info_lists_annotations_and_takes_several_variables(run, counts, winds):
    printed = run("info donor*.h5ad").stdout
    assert "Annotations of the rows: 'type', 'source'" in printed
    assert "'symbol'" in printed.partition("Annotations of the columns:")[2]
    printed = run("info winds.nc --variable u --variable v --features lat,lon").stdout
    assert printed.count("time, lat, lon") == 2
    assert "40 rows × 24 columns" in printed


@slow
def test_bad_commands_are_refused_and_harm_nothing(run, counts, winds):
    run("kmeans donor1.h5ad --highly-variable 9 --pearson-residuals -k 3 --seed 0 -o one.zarr")
    run("pca winds.nc --variable u --features lat,lon -k 2 -o modes.zarr")
    winds.u.assign_coords(time=winds.time + np.timedelta64(1, "D")).to_netcdf("later.nc")
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("1,2\n3,4\n5,7\n")
    before = contents()
    for command, cause in {
        "markers donor2.h5ad --by one.zarr": "'c60'",
        "markers donor*.h5ad --by one.zarr": "of 60 rows, but INPUT has 120",
        "regress later.nc --features lat,lon --scores modes.zarr -o out.nc": "'time'",
        "regress donor1.h5ad --scores one.zarr -o out.csv": "holds no shares or scores",
        "stats donor1.h5ad --by kind": "'type'",
        "stats donor1.h5ad --batch type": "without --highly-variable",
        "stats donor1.h5ad --max-share symbols MT- 0.1": "'symbol'",
        "stats donor1.h5ad --max-share symbol MT- 10": "0 to 1",
        "stats donor1.h5ad --max-share feature MT- 0.1": "starts with 'MT-'",
        "apply one.zarr donor2.h5ad --max-share symbol G 0.9 -o out.zarr": "too few columns",
        "stats donor1.h5ad --variable=": "--variable is empty",
        "convert winds.nc --variable u --variable v -o out.zarr": "one array",
        "stats *.csv -o a.csv --overwrite": "the input",
        "stats b.csv --feature-names a.csv -o a.csv --overwrite": "the input",
        "markers donor1.h5ad --by one.zarr -o one.zarr/a.csv": "the input",
        "correlate later.nc --scores modes.zarr -o later.nc --overwrite": "the input",
        "top one.zarr -o one.zarr/a.csv": "the input",
        # The input is absent too, so the output was checked first.
        "top absent.zarr -o a.csv": "--overwrite",
        "stats absent.zarr -o a.csv": "--overwrite",
        "regress absent.zarr --scores modes.zarr -o a.csv": "--overwrite",
        "markers absent.zarr --by type -o a.xlsx": ".csv or .tsv",
    }.items():
        assert cause in run(command, status=2).stderr, command
    assert contents() == before

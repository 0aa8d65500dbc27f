"""Whole jobs, each against its field's own tool. The data is simulated unless a test says not."""

import gzip
import warnings

import anndata
import fsspec
import netCDF4  # noqa: F401  (it warns if it is first imported inside a test)
import nibabel
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse as sp
import tifffile
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from spectral.io import envi

import mvca_dask as md
from mvca_dask._cli import main
from tests.estimators import oracles
from tests.estimators.simulated import blobs, counts
from tests.studies.test_stacks import values

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def cells(X):
    obs, var = (
        pd.DataFrame(index=[f"{p}{i}" for i in range(n)])
        for p, n in zip("cg", X.shape, strict=True)
    )
    return anndata.AnnData(sp.csr_matrix(X, dtype=np.float32), obs, var)


def cut_into_donors(whole):
    """Each has its own order of genes, and lacks some."""
    rng, parts = np.random.default_rng(0), []
    for number, rows in enumerate(np.array_split(np.arange(whole.n_obs), 3)):
        parts.append(whole[rows, rng.permutation(whole.n_vars)[5:]].copy())
        parts[-1].write_h5ad(f"donor{number}.h5ad")
    return anndata.concat(parts)


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_an_atlas_is_scanpys(real, request, scheduler):
    with warnings.catch_warnings(action="ignore"):
        import scanpy as sc

        if real:
            whole = sc.read_h5ad(request.getfixturevalue("real_data") / "singlecell/pbmc_facs.h5ad")
        raw = cut_into_donors(whole if real else cells(counts(600, 400)))
        n_top, least, theirs = *((2000, 300) if real else (100, 10)), raw.copy()
        sc.pp.filter_cells(theirs, min_genes=least)
        theirs.X = theirs.X.astype(np.float64)
        sc.pp.normalize_total(theirs, target_sum=1e4)
        sc.pp.log1p(theirs)
        sc.pp.highly_variable_genes(theirs, n_top_genes=n_top, flavor="seurat", subset=True)
        sc.pp.scale(theirs, max_value=10)
        sc.pp.pca(theirs, 10, svd_solver="arpack", dtype="float64")

    matrix = md.open_matrix("donor*.h5ad", join="inner")
    matrix = matrix[matrix.row_stats()["nonzero"] >= least]
    genes = matrix.normalize("l1", 1e4).log1p().highly_variable(n_top).standardize(10)
    pca = md.PCA(10).fit(genes)
    assert sorted(genes.feature_names) == sorted(theirs.var_names)
    assert list(genes.row_names) == list(theirs.obs_names)
    assert_allclose(pca.transform(genes), theirs.obsm["X_pca"], atol=2e-3)


def test_an_atlas_reaches_anndata_by_either_way():
    raw = cut_into_donors(cells(counts(300, 120)))
    matrix = md.open_matrix("donor*.h5ad", join="inner")
    genes = matrix.normalize("l1", 1e4).log1p().highly_variable(40).standardize(10)
    pca = md.PCA(5).fit(genes)
    kmeans = md.KMeans(3, random_state=0).fit(pca.transform(genes))
    pca.annotate(raw)
    kmeans.annotate(raw)
    assert_allclose(raw.obsm["X_pca"], decomposition.PCA(5).fit_transform(values(genes)), atol=1e-3)
    assert_array_equal(raw.obs["kmeans"].astype(int), kmeans.labels_)
    assert_allclose(raw[:, genes.feature_names].varm["PCs"], pca.components_.T)

    steps = (
        "--join inner --normalize l1 --row-total 1e4 --log1p --highly-variable 40 --max-value 10"
    )
    run(f"pca donor*.h5ad {steps} -k 5 -o pca.zarr --export pca.h5ad")
    run("kmeans donor*.h5ad --after pca.zarr -k 3 --seed 0 --distances --export km.h5ad")
    scores, labels = anndata.read_h5ad("pca.h5ad"), anndata.read_h5ad("km.h5ad")
    assert list(scores.obs_names) == list(raw.obs_names)
    assert_allclose(scores.obsm["X_pca"], raw.obsm["X_pca"], atol=1e-4)
    assert list(labels.obs["kmeans"]) == list(raw.obs["kmeans"])
    assert labels.obs["source"].iloc[-1].endswith("donor2.h5ad")


def test_cell_rangers_folders_lie_with_the_cells_as_rows(tmp_path):
    X = counts(40, 12)
    for name, rows, order in (("a", range(25), range(12)), ("b", range(25, 40), range(11, -1, -1))):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        with gzip.open(folder / "matrix.mtx.gz", "wb") as file:
            scipy.io.mmwrite(file, sp.coo_array(X[np.ix_(rows, order)].T))
        (folder / "features.tsv").write_text("".join(f"g{i}\tG{i}\n" for i in order))
        (folder / "barcodes.tsv").write_text("".join(f"c{i}\n" for i in rows))
    assert_array_equal(values(md.open_matrix("runs")), X)
    model = md.MVCA(2).fit("runs")
    assert_allclose(model.transform("runs/b"), model.transform(cells(X))[25:], rtol=1e-5, atol=1e-5)


def test_text_is_one_saved_pipeline(scheduler):
    X, words = counts(200, 40)[4:], [f"w{i}" for i in range(40)]
    for name, columns in (("old", range(40)), ("new", range(39, 2, -1))):
        scipy.io.mmwrite(f"{name}.mtx", sp.coo_array(X[:, columns]))
        with open(f"{name}.columns.txt", "w") as file:
            file.write("\n".join(words[i] for i in columns))
    pipeline = make_pipeline(md.MVCA(4), md.KMeans(4, metric="cosine", random_state=0))
    md.save(pipeline.fit(md.open_matrix("old.mtx").tfidf()), "text.zarr", "old.mtx")

    loaded, weighing = md.load("text.zarr"), TfidfTransformer().fit(X)
    axes = oracles.mvca(weighing.transform(X).toarray(), 4)[0]
    scores = weighing.transform(X * (np.arange(40) > 2)) @ axes.T
    expected = cdist(scores, loaded[-1].cluster_centers_, "cosine").argmin(axis=1)
    assert_array_equal(loaded.predict(loaded[0].align("new.mtx", missing="zero")), expected)
    assert loaded[0].top_features(2)["feature"][0] == words[axes[0].argmax()]
    if scheduler is None:
        run("apply text.zarr new.mtx --missing zero --export new.csv -o new.zarr")
        assert_array_equal(pd.read_csv("new.csv")["labels"], expected)
        assert "mvca, then kmeans" in run("info new.zarr").replace("\n", "")
        run("report text.zarr -o text.html")
        with pytest.raises(md.InputError, match="StandardScaler"):
            md.save(make_pipeline(StandardScaler(), md.PCA(1)).fit(X), "other.zarr")


@pytest.mark.parametrize("root", ["shards", "memory://shards"])
def test_embeddings_keep_their_ids(root):
    X, ids = blobs(300, 8, 3)[0].astype(np.float32), [f"doc-{i}" for i in range(300)]
    for number in range(3):
        rows = slice(100 * number, 100 * number + 100)
        table = pa.table({"text": ["..."] * 100, "id": ids[rows], "embedding": list(X[rows])})
        with fsspec.open(f"{root}/data/train-0000{number}-of-00003.parquet", "wb") as file:
            pyarrow.parquet.write_table(table, file, row_group_size=40)
        with fsspec.open(f"{root}-npy/{number}.npy", "wb") as file:
            np.save(file, X[rows])
    assert_array_equal(values(md.open_matrix(f"{root}-npy/*.npy")), X)
    matrix = md.open_matrix(root, variable="embedding")
    model = md.KMeans(3, random_state=0).fit(matrix)
    model.export("labels.parquet", root, distances=True)
    table, distances = pd.read_parquet("labels.parquet"), cdist(X, model.cluster_centers_)
    assert table["id"].tolist() == ids
    assert_array_equal(table["labels"], distances.argmin(axis=1))
    assert_allclose(table["distance"], distances.min(axis=1), rtol=1e-5)
    near, rows = model.nearest(matrix, 4)
    assert_array_equal(rows, distances.argsort(axis=0)[:4].T)
    assert_allclose(near, np.sort(distances, axis=0)[:4].T)

    chain = make_pipeline(md.PCA(2), md.KMeans(3)).fit(matrix)
    chain[-1].export("chained.parquet", chain[0].transform(matrix))
    assert pd.read_parquet("chained.parquet")["id"].tolist() == ids
    assert list(chain.set_output(transform="pandas").fit_transform(matrix).index) == ids
    model.save("model.zarr")
    assert ids[rows[0, 0]] in run(f"nearest model.zarr {root} -n 1")


def test_lists_of_two_lengths_are_refused():
    pyarrow.parquet.write_table(pa.table({"v": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}), "x.parquet")
    with pytest.raises(md.InputError, match=r"x\.parquet, row 1 has 1 values"):
        md.PCA(1).fit("x.parquet")


def test_years_of_climate_give_weighted_maps(scheduler):
    times = pd.date_range("2001-01-01", periods=36, freq="MS")
    grid = {"time": times, "lat": [-60.0, 0, 30, 75], "lon": [0.0, 120, 240]}
    field = xr.DataArray(RNG.normal(size=(36, 4, 3)), grid, name="sst")
    field[:, 0, 0] = np.nan
    for year, part in field.groupby("time.year"):
        part.to_netcdf(f"sst{year}.nc")
    roots = np.sqrt(np.cos(np.deg2rad(field.lat)))
    matrix = md.open_matrix(
        "sst*.nc", features=("lat", "lon"), dropna="columns", feature_scale=roots
    )
    md.PCA(2).fit(matrix).export("eofs.nc", matrix)
    axes = oracles.pca((field * roots).values.reshape(36, -1)[:, 1:], 2)[0]
    with xr.open_dataset("eofs.nc") as result:
        assert_array_equal(result["time"], times)
        assert result["components"].dims == ("component", "lat", "lon")
        assert_allclose(result["components"].values.reshape(2, -1)[:, 1:], axes, atol=1e-9)
    with pytest.raises(md.InputError, match="order"):
        md.open_matrix("sst*.nc", features=("lat", "lon"), feature_scale=roots[::-1])
    field.assign_coords(lon=[0.0, 100, 200]).to_netcdf("sst2004.nc")
    with pytest.raises(md.InputError, match=r"sst2004\.nc does not have the columns"):
        md.open_matrix("sst*.nc", features=("lat", "lon"))


def test_each_scan_has_its_own_mask_and_image(scheduler):
    scans = [RNG.random((4, 5, 3, 6)), RNG.random((3, 3, 4, 6))]
    masks = [scan[..., 0] > 0.3 for scan in scans]
    for number, (scan, mask) in enumerate(zip(scans, masks, strict=True)):
        affine = np.diag([number + 1.0, 2, 2, 1])
        nibabel.Nifti1Image(scan, affine).to_filename(f"sub{number}_pet.nii.gz")
        nibabel.Nifti1Image(mask.astype("u1"), affine).to_filename(f"sub{number}_mask.nii")
    voxels = md.open_matrix("sub*_pet.nii.gz", mask="sub*_mask.nii")
    model = md.PCA(2).fit(voxels)
    model.export("maps.nii.gz", voxels)
    peer = decomposition.PCA(2).fit(np.vstack([s[m] for s, m in zip(scans, masks, strict=True)]))
    for number, (scan, mask) in enumerate(zip(scans, masks, strict=True)):
        image = nibabel.load(f"maps_sub{number}_pet.nii.gz")
        assert image.affine[0, 0] == number + 1
        assert_allclose(image.get_fdata()[mask], peer.transform(scan[mask]), atol=1e-9)
        assert np.isnan(image.get_fdata()[~mask]).all()


CUBE = RNG.integers(1, 900, (5, 7, 6)).astype(np.int16)
WRITERS = {
    **{
        f"{kind}.hdr": lambda path, kind=kind: envi.save_image(
            path, CUBE, interleave=kind, byteorder=1
        )
        for kind in ("bsq", "bil", "bip")
    },
    "pages.tif": lambda path: tifffile.imwrite(path, CUBE.transpose(2, 0, 1)),
    "packed.tif": lambda path: tifffile.imwrite(path, CUBE.transpose(2, 0, 1), compression="zlib"),
    "samples.tif": lambda path: tifffile.imwrite(
        path, CUBE, photometric="minisblack", planarconfig="contig", compression="zlib"
    ),
    "analyze.hdr": lambda path: nibabel.AnalyzeImage(CUBE[:, :, None], np.eye(4)).to_filename(path),
    "pair.img": lambda path: nibabel.Nifti1Pair(CUBE[:, :, None], np.eye(4)).to_filename(path),
    "table.xlsx": lambda path: pd.DataFrame(
        CUBE.reshape(-1, 6), [f"p{i}" for i in range(35)], list("abcdef")
    ).to_excel(path, startrow=2, startcol=1),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:line buffering")
@pytest.mark.parametrize("name", WRITERS)
def test_a_format_reads_as_its_library_wrote_it_and_not_once_cut(name, tmp_path):
    WRITERS[name](name)
    assert_array_equal(values(md.open_matrix(name)), CUBE.reshape(-1, 6))
    data = next(tmp_path.glob("*.img"), tmp_path / name)
    data.write_bytes(data.read_bytes()[: data.stat().st_size * 2 // 5])
    with pytest.raises(md.InputError, match=data.stem):
        md.PCA(1).fit(name)


def test_each_scene_gets_a_tiff():
    for name, scene in (("east", CUBE), ("west", CUBE[:3, :4])):
        tifffile.imwrite(f"{name}.tif", scene.transpose(2, 0, 1), photometric="minisblack")
    model = md.PCA(2).fit(["east.tif", "west.tif"])
    model.export("maps.tif", ["east.tif", "west.tif"])
    assert_allclose(tifffile.imread("maps_west.tif").reshape(-1, 2), model.transform("west.tif"))

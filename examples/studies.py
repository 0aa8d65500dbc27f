"""The jobs of docs/studies.md on real data, which each first cuts into the files of a study."""

import argparse
import contextlib
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import tifffile
import xarray as xr
from sklearn.pipeline import make_pipeline

import mvca_dask as md
from examples.output import publish, quiet


def atlas(data):
    whole, rng = anndata.read_h5ad(data / "singlecell/pbmc_facs.h5ad"), np.random.default_rng(0)
    *donors, new = np.array_split(rng.permutation(whole.n_obs), 4)
    for number, rows in enumerate(donors):
        whole[rows, rng.permutation(whole.n_vars)[50:]].copy().write_h5ad(f"donor{number}.h5ad")

    cells = md.open_matrix("donor*.h5ad", join="inner")
    cells = cells[cells.row_stats()["nonzero"] >= 200]
    genes = cells.normalize("l1", 1e4).log1p().highly_variable(2000).standardize(10)
    steps = make_pipeline(md.PCA(10), md.KMeans(8, random_state=0)).fit(genes)
    steps[1].export("atlas.h5ad", steps[0].transform(genes), overwrite=True)
    md.save(steps, "atlas.zarr", overwrite=True)

    donor = whole[new].copy()
    for model in md.load("atlas.zarr"):
        model.annotate(donor)
    table = pd.crosstab(donor.obs["kmeans"], donor.obs["subpop"])
    purity = table.max(axis=1).sum() / donor.n_obs
    return {"a new donor's clusters and sorted types": table, "purity": purity}


def text(data):
    news = scipy.io.loadmat(data / "paper/20news_w100.mat", squeeze_me=True)
    X, words = sp.csr_array(news["documents"].T, dtype=float), news["wordlist"]
    for name, rows, columns in (("old", np.s_[::2], np.s_[:]), ("new", np.s_[1::2], np.s_[:9:-1])):
        scipy.io.mmwrite(f"{name}.mtx", X[rows][:, columns])
        Path(f"{name}.columns.txt").write_text("\n".join(words[columns]), encoding="utf-8")

    topics = make_pipeline(md.MVCA(20), md.KMeans(4, metric="cosine", random_state=0))
    md.save(topics.fit(md.open_matrix("old.mtx").tfidf()), "topics.zarr", overwrite=True)
    topics = md.load("topics.zarr")
    labels = topics.predict(topics[0].align("new.mtx", missing="zero"))
    top = topics[0].top_features(5).groupby("component")["feature"].agg(" ".join)
    error = md.metrics.clustering_error(news["newsgroups"][1::2], labels)
    return {"top words": top.head(4), "error on the new documents": error}


def vectors(data):
    digits = np.load(data / "paper/mnist012.npz")
    ids = [f"{digit}-{number}" for number, digit in enumerate(digits["y"])]
    table = pd.DataFrame({"id": ids, "embedding": list(digits["X"].astype(np.float32))})
    Path("shards").mkdir(exist_ok=True)
    for number in range(5):
        table[1000 * number :][:1000].to_parquet(f"shards/{number}.parquet", index=False)

    rows = md.open_matrix("shards", variable="embedding")
    model = md.KMeans(6, random_state=0).fit(rows)
    model.export("labels.parquet", rows, distances=True, overwrite=True)
    nearest = pd.DataFrame(rows.row_names[model.nearest(rows, 3)[1]])
    return {"nearest ids": nearest, "exported": pd.read_parquet("labels.parquet").head(2)}


def climate(data):
    with xr.open_dataset(data / "climate/tos_O1_2001-2002.nc") as both:
        for year, part in both["tos"].groupby("time.year"):
            part.drop_encoding().to_netcdf(f"tos{year}.nc")
        roots = np.sqrt(np.cos(np.deg2rad(both["lat"])))

    sea = md.open_matrix("tos*.nc", features=("lat", "lon"), dropna="columns", feature_scale=roots)
    model = md.PCA(3).fit(sea)
    model.export("modes.nc", sea, overwrite=True)
    return {"shape": sea.shape, "shares of the variance": model.explained_variance_ratio_}


def scenes(data):
    cube = scipy.io.loadmat(data / "hyperspectral/samson_1.mat")["V"].reshape(-1, 95, 95)
    for name, half in zip(("north", "south"), np.split(cube, [50], axis=1), strict=True):
        tifffile.imwrite(f"scene_{name}.tif", half)

    pixels = md.open_matrix("scene_*.tif")
    md.Unmixing(3).fit(pixels).export("shares.tif", pixels, overwrite=True)
    return {"written": tifffile.imread("shares_scene_south.tif").shape}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m examples.studies", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data sets")
    parser.add_argument("out", type=Path, help="a folder for the studies' files and findings")
    args = parser.parse_args(arguments)
    data = args.data.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    with quiet(), contextlib.chdir(args.out):
        for job in (atlas, text, vectors, climate, scenes):
            publish(Path(job.__name__), None, job(data))


if __name__ == "__main__":
    main()

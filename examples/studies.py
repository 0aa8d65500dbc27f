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


def write_donors(data):
    """Cut pbmc_facs into three files whose genes differ, and return a fourth part as an AnnData."""
    whole, rng = anndata.read_h5ad(data / "singlecell/pbmc_facs.h5ad"), np.random.default_rng(0)
    *donors, new = np.array_split(rng.permutation(whole.n_obs), 4)
    for number, rows in enumerate(donors):
        whole[rows, rng.permutation(whole.n_vars)[50:]].copy().write_h5ad(f"donor{number}.h5ad")
    return whole[new].copy()


def words_of(table, group, word):
    return table.groupby(group)[word].agg(" ".join)


def atlas(data):
    donor = write_donors(data)

    cells = md.open_matrix("donor*.h5ad", join="inner")
    mito = cells.feature_annotations["symbol"].str.startswith("MT-")
    cells = cells[cells[:, mito].row_stats()["sum"] < 0.05 * cells.row_stats()["sum"]]
    genes = cells.highly_variable(2000, "pearson_residuals", by="source").pearson_residuals()
    steps = make_pipeline(md.PCA(10), md.KMeans(8, random_state=0)).fit(genes)
    markers = cells.normalize("l1", 1e4).log1p().markers(steps.predict(genes), 5)
    markers = markers.join(cells.feature_annotations, on="feature")
    steps[1].export("atlas.h5ad", steps[0].transform(genes), overwrite=True)

    md.save(steps, "atlas.zarr", overwrite=True)
    for model in md.load("atlas.zarr"):
        model.annotate(donor)
    table = pd.crosstab(donor.obs["kmeans"], donor.obs["subpop"])
    return {
        "cells and genes": genes.shape,
        "markers": words_of(markers, "group", "symbol"),
        "a new donor's clusters and sorted types": table,
        "purity": table.max(axis=1).sum() / donor.n_obs,
    }


def programmes(data):
    write_donors(data)

    cells = md.open_matrix("donor*.h5ad", join="inner")
    genes = cells.highly_variable(2000, "pearson_residuals", by="source").standardize(center=False)
    model = md.ConsensusNMF(6, random_state=0).fit(genes)
    scores = cells.normalize("l1", 1e6).standardize().regress(model.shares(genes))
    top = cells.feature_annotations["symbol"].to_numpy()[np.argsort(-scores)[:, :20]]
    model.export("programmes.h5ad", genes, shares=True, overwrite=True)

    table = pd.DataFrame({"stability": model.stability_, "genes": map(" ".join, top[:, :6])})
    housekeeping = pd.Series(top.ravel()).str.match(r"RP[LS]\d|RPLP|RPSA|MT-")
    return {"programmes": table, "ribosomal or mitochondrial among the top 20": housekeeping.mean()}


def text(data):
    news = scipy.io.loadmat(data / "paper/20news_w100.mat", squeeze_me=True)
    counts, words = sp.csr_array(news["documents"].T, dtype=float), news["wordlist"]
    X = counts[::2]
    scipy.io.mmwrite("new.mtx", counts[1::2][:, :9:-1])
    Path("new.columns.txt").write_text("\n".join(words[:9:-1]), encoding="utf-8")

    posts = md.open_matrix(X, feature_names=words).tfidf()
    topics = md.NMF(6, random_state=0).fit(posts).top_features(5, contrast=True)
    steps = make_pipeline(md.MVCA(20), md.KMeans(4, metric="cosine", random_state=0)).fit(posts)
    clusters = steps[-1].top_features(5, contrast=True)
    md.save(steps, "posts.zarr", overwrite=True)
    steps = md.load("posts.zarr")
    labels = steps.predict(steps[0].align("new.mtx", missing="zero"))

    return {
        "topics": words_of(topics, "component", "feature"),
        "clusters": words_of(clusters, "component", "feature"),
        "error on the new documents": md.metrics.clustering_error(news["newsgroups"][1::2], labels),
    }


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
        area = np.cos(np.deg2rad(both["lat"])).clip(0)

    sea = md.open_matrix("tos*.nc", features=("lat", "lon"), dropna="columns")
    model = md.PCA(3, whiten=True).fit(sea, feature_weight=area)
    maps = sea.unflatten_features(sea.regress(model.transform(sea)))
    model.export("modes.nc", sea, overwrite=True)

    return {
        "shape": sea.shape,
        "shares of the variance": model.explained_variance_ratio_,
        "largest change, in kelvin for a standard deviation": abs(maps).max(["lat", "lon"]),
    }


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
        for job in (atlas, programmes, text, vectors, climate, scenes):
            publish(Path(job.__name__), None, job(data))


if __name__ == "__main__":
    main()

"""A whole single-cell job beside scanpy's in memory. Linux only.

python -m benchmarks.atlas -o docs/benchmarks

The atlas is pbmc_facs's rows repeated, with their counts thinned, in files whose genes differ in
order and number. Each side is a fresh process, timed from its first file to its written labels.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.cluster import KMeans

import mvca_dask as md
from benchmarks import blas, tables
from benchmarks.data import Data, parser_for
from benchmarks.resident import peak_in

BUDGET = 512 * 10**6
N_FILES, N_GENES, N_AXES, N_CLUSTERS, LEAST_GENES = 20, 2000, 50, 20, 200
#: The size of the atlas that only loads the libraries and their kernels.
FEW_CELLS = 50 * N_FILES
HEADER = ("Work", "Ours, s", "scanpy, s", "Ratio", "Added MB, ours and scanpy's", "Result")


def write_atlas(counts: Any, n_cells: int, folder: Path) -> None:
    folder.mkdir()
    rng, size = np.random.default_rng(0), n_cells // N_FILES
    for number in range(N_FILES):
        genes = rng.permutation(counts.shape[1])[counts.shape[1] // 1000 :]
        ordered = sp.csr_matrix(counts[:, genes]).sorted_indices()
        X = ordered[np.arange(number * size, number * size + size) % counts.shape[0]]
        X.data = rng.binomial(X.data.astype(int), 0.8).astype(np.float32)
        X.eliminate_zeros()
        obs = pd.DataFrame(index=[f"{number}-{cell}" for cell in range(size)])
        var = pd.DataFrame(index=[f"gene{gene}" for gene in genes])
        anndata.AnnData(X, obs, var).write_h5ad(folder / f"{number}.h5ad")


def folder_of(data: Data, n_cells: int) -> Path:
    return data.kept(f"atlas-{n_cells}", partial(write_atlas, data.real("pbmc_facs"), n_cells))


def ours(folder: Path, out: Path, least: int) -> tuple[Any, Any, float]:
    with dask.config.set({"mvca.memory": BUDGET, "mvca.progress": False}):
        cells = md.open_matrix(folder, join="inner")
        cells = cells[cells.row_stats()["nonzero"] >= least]
        genes = cells.normalize("l1", 1e4).log1p().highly_variable(N_GENES).standardize(10)
        pca = md.PCA(N_AXES).fit(genes)
        pca.save(out / "pca.zarr", genes)
        scores = md.open_matrix(out / "pca.zarr", variable="scores", dropna="rows")
        kmeans = md.KMeans(N_CLUSTERS, random_state=0).fit(scores)
        kmeans.export(out / "labels.h5ad", scores)
    return set(genes.feature_names), pca.explained_variance_, kmeans.inertia_


def theirs(folder: Path, out: Path, least: int) -> tuple[Any, Any, float]:
    import scanpy as sc

    cells = anndata.concat([sc.read_h5ad(folder / f"{n}.h5ad") for n in range(N_FILES)])
    sc.pp.filter_cells(cells, min_genes=least)
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=N_GENES, flavor="seurat", subset=True)
    sc.pp.scale(cells, max_value=10)
    sc.pp.pca(cells, N_AXES, svd_solver="covariance_eigh")
    kmeans = KMeans(N_CLUSTERS, random_state=0).fit(cells.obsm["X_pca"])
    obs = cells.obs.assign(kmeans=kmeans.labels_)
    anndata.AnnData(obs=obs, obsm=dict(cells.obsm)).write_h5ad(out / "labels.h5ad")
    return set(cells.var_names), cells.uns["pca"]["variance"], kmeans.inertia_


def timed(job: Any, small: Path, folder: Path, least: int) -> tuple[Any, float, int]:
    """A small atlas goes first, to load the libraries and their kernels."""
    status, peaks = Path("/proc/self/status"), []
    for atlas in (small, folder):
        with tempfile.TemporaryDirectory() as out:
            Path("/proc/self/clear_refs").write_text("5")
            peaks.append(peak_in(status.read_text()))
            start = time.perf_counter()
            result = job(atlas, Path(out), least)
    return result, time.perf_counter() - start, peak_in(status.read_text()) - peaks[-1]


def measure(data: Data, options: argparse.Namespace) -> list[object]:
    folders = [folder_of(data, n) for n in (FEW_CELLS, options.cells)]
    found, spawn = [], multiprocessing.get_context("spawn")
    for job in (ours, theirs):
        with ProcessPoolExecutor(1, spawn) as process:
            found.append(process.submit(timed, job, *folders, options.least_genes).result())
    (own, seconds, peak), (peer, peer_seconds, peer_peak) = found
    result = (
        f"{len(own[0] & peer[0]):,} of {len(peer[0]):,} genes alike; variances within "
        f"{np.abs(own[1] / peer[1] - 1).max():.1g}; inertia {own[2] / peer[2] - 1:+.1%}"
    )
    times = f"{seconds:.1f}", f"{peer_seconds:.1f}", f"{peer_seconds / seconds:.1f}×"
    return [*times, f"{peak // 10**6:,} and {peer_peak // 10**6:,}", result]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cells", type=int, default=500_000)
    parser.add_argument("--least-genes", type=int, default=LEAST_GENES)
    options = parser.parse_args(arguments)
    row = partial(measure, Data(options.matrices, options.scale), options)
    tables.measure_rows({f"An atlas of {options.cells:,} cells": row}, HEADER, options, "atlas.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

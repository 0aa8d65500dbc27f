"""The peers that work out of core, each on the format that it reads best.

A function here that takes a path first returns a fit of it. It runs in the entrant's own process,
and imports its peer there, before the clock starts.
"""

import os
from pathlib import Path
from typing import Any
from unittest import mock

import anndata
import dask.array as da
import h5py
import numpy as np
import scipy.sparse as sp
import zarr
from dask.system import CPU_COUNT
from sklearn.cluster import MiniBatchKMeans

from benchmarks import blas
from benchmarks.racing import Fit

# scanpy's tutorial on Dask reads this many rows at a time.
SCANPY_ROWS = 100_000
# faiss draws this many rows for each centre from a matrix that has more.
FAISS_SAMPLE = 256
# A store's neighbouring rows are alike, so a mini-batch mixes rows of this many random chunks.
MIXED_CHUNKS = 16
BATCH_ROWS = 4096


def scanpy_pca(store: Path, k: int) -> Fit:
    """The variances. scanpy leaves the scores lazy, so it does not compute them."""
    import scanpy

    def fit(_: int) -> Any:
        group = zarr.open_group(store, mode="r")
        X = anndata.experimental.read_elem_lazy(group, chunks=(SCANPY_ROWS, -1))
        cells = anndata.AnnData(X)
        scanpy.pp.pca(cells, k, svd_solver="covariance_eigh")
        # With Dask it divides by N, where the others divide by N − 1.
        return cells.uns["pca"]["variance"] * cells.n_obs / (cells.n_obs - 1)

    return fit


def write_for_crest(X: sp.csr_array, folder: Path) -> None:
    import crest

    crest.BioFrame.from_scipy(X).write_parquet(folder)


def crest_pca(folder: Path, k: int) -> Fit:
    """The variances. crest-sc always computes the scores too."""
    import crest

    def fit(_: int) -> Any:
        cells = crest.read_parquet(folder)
        crest.tl.pca(cells, k)
        return cells.uns["pca"]["variance"]

    return fit


def write_for_planc(X: sp.csr_array, path: Path) -> None:
    """The arrays of a CSR matrix are those of its transpose in the CSC that pyplanc reads."""
    with h5py.File(path, "w") as file:
        file.attrs["shape"] = X.shape
        arrays = {"data": X.data.astype(np.float64), "indices": X.indices, "indptr": X.indptr}
        for name, values in arrays.items():
            # pyplanc refuses a dataset that is not chunked.
            file.create_dataset(name, data=values, chunks=(min(len(values), 2**16),))


def planc_nmf(path: Path, k: int) -> Fit:
    """W and H by one epoch of online iNMF, which with one matrix and no penalty is plain NMF."""
    # It runs its own threads, and its OpenBLAS warns at every product unless that has only one.
    with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
        import pyplanc

    with h5py.File(path) as file:
        n_rows, n_columns = map(int, file.attrs["shape"])

    def fit(_: int) -> Any:
        # It takes the transpose's shape in the usual order, though it names the two ncol and nrow.
        transposed = pyplanc.H5SpMat(str(path), "indices", "indptr", "data", n_columns, n_rows)
        settings = {"lambda": 0.0, "maxEpoch": 1, "minibatchSize": min(5000, n_rows // 2)}
        found = pyplanc.oinmf([transposed], k, nCores=CPU_COUNT, **settings)
        return np.array(found.HList[0]), (found.W + found.VList[0]).T

    return fit


def faiss_kmeans(store: Path, k: int) -> Fit:
    """faiss takes only an array, so the sample that it would draw is read from the store for it."""
    faiss = blas.import_faiss()

    def fit(seed: int) -> Any:
        X = da.from_zarr(store)
        size = min(FAISS_SAMPLE * k, len(X))
        drawn = np.sort(np.random.default_rng(seed).choice(len(X), size, replace=False))
        model = faiss.Kmeans(X.shape[1], k, seed=seed)
        model.train(X[drawn].compute())
        return model.centroids

    return fit


def minibatch_kmeans(store: Path, k: int) -> Fit:
    """One pass of `partial_fit`."""

    def fit(seed: int) -> Any:
        X, rng = da.from_zarr(store), np.random.default_rng(seed)
        model = MiniBatchKMeans(k, random_state=seed, compute_labels=False)
        order = rng.permutation(X.numblocks[0])
        for start in range(0, len(order), MIXED_CHUNKS):
            rows = X.blocks[order[start : start + MIXED_CHUNKS]].compute()
            n_batches = max(len(rows) // BATCH_ROWS, 1)
            for batch in np.array_split(rng.permutation(len(rows)), n_batches):
                model.partial_fit(rows[batch])
        return model.cluster_centers_

    return fit

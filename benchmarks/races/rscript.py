"""R's specialists, each run by Rscript and timed inside R."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse as sp
from dask.system import CPU_COUNT

from benchmarks.racing import Timed, Unavailable

# The arrays of a CSR matrix are those of its transpose in R's compressed columns.
READ_TRANSPOSE = """
suppressPackageStartupMessages(library(Matrix))
read <- function(name, what) readBin(name, what, file.size(name))
transposed <- sparseMatrix(
  i = read("indices", "integer"), p = read("indptr", "integer"), x = read("data", "double"),
  dims = read("shape", "integer"), index1 = FALSE
)
elapsed <- function(work) system.time(work)[["elapsed"]]
"""
IRLBA = """
A <- t(transposed)
invisible(loadNamespace("irlba"))
set.seed({seed})
seconds <- elapsed(fit <- irlba::irlba(A, nv = {k}, center = colMeans(A), tol = {tol}))
writeBin(c(seconds, fit$d^2 / (nrow(A) - 1)), "result")
"""
RCPPML = """
RcppML::setRcppMLthreads({threads})
seconds <- elapsed(
  fit <- RcppML::nmf(transposed, {k}, tol = {tol}, seed = {seed}, verbose = FALSE)
)
writeBin(c(seconds, fit$w, fit$d * fit$h), "result")
"""
PBMC_FACS = """
data("pbmc_facs", package = "fastTopics")
invisible(Matrix::writeMM(pbmc_facs$counts, "counts.mtx"))
"""


@cache
def require(package: str) -> None:
    found = f'quit(status = !nzchar(system.file(package = "{package}")))'
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", found]).returncode:
        raise Unavailable(f"Rscript on PATH, with the R package {package}")


def pca_variances(X: sp.csr_array, k: int, tol: float, seed: int) -> Timed:
    """Return irlba's variances of the first k principal components."""
    result = _run_on(X, IRLBA.format(k=k, tol=tol, seed=seed))
    return Timed(result[0], result[1:])


def nmf_factors(X: sp.csr_array, k: int, tol: float, seed: int) -> Timed:
    """Return RcppML's W and H."""
    # Its seed of 0 means none.
    result = _run_on(X, RCPPML.format(k=k, tol=tol, seed=seed + 1, threads=CPU_COUNT))
    seconds, H, W = np.split(result, [1, 1 + k * X.shape[1]])
    return Timed(seconds[0], (W.reshape(-1, k), H.reshape(k, -1)))


def pbmc_facs() -> sp.csr_array:
    require("fastTopics")
    with tempfile.TemporaryDirectory() as folder:
        _run(PBMC_FACS, folder)
        return scipy.io.mmread(Path(folder, "counts.mtx"), spmatrix=False).tocsr()


def _run_on(X: sp.csr_array, script: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        X.data.astype(np.float64).tofile(Path(folder, "data"))
        integers = {"indices": X.indices, "indptr": X.indptr, "shape": X.shape[::-1]}
        for name, values in integers.items():
            np.asarray(values, np.int32).tofile(Path(folder, name))
        _run(READ_TRANSPOSE + script, folder)
        return np.fromfile(Path(folder, "result"))


def _run(script: str, folder: str) -> None:
    Path(folder, "script.R").write_text(script)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(CPU_COUNT))
    subprocess.run(["Rscript", "script.R"], cwd=folder, env=os.environ | threads, check=True)

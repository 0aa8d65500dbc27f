"""Gene programmes: a race with the cnmf package, and the job on an atlas in 512 MB. Linux only.

python -m benchmarks.programmes -o docs/benchmarks

The race is on pbmc_facs, from its file to usages and to scores for all the genes. Each side has
every core. The atlas is the simulated one of benchmarks.atlas.
"""

import contextlib
import io
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.system import CPU_COUNT
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

import mvca_dask as md
from benchmarks import atlas, blas, tables
from benchmarks.data import Data, parser_for

#: The programmes, the starts, and whether both sides get the genes that cnmf chooses.
RACES = ((5, 20, True), (6, 20, True), (6, 100, True), (10, 20, True), (6, 20, False))
RACE_HEADER = (
    "Work", "Ours, s", "cnmf, s", "Ratio", "Spectra over 0.9", "cnmf's own, by another seed",
    "Spectra: least, median r", "Gene scores", "Usages",
)  # fmt: skip
LARGE_HEADER = ("Work", "Seconds", "Added MB", "Budget, MB", "Result")
N_GENES, N_PROGRAMMES, ROUNDS = 2000, 12, 3


class Programmes(NamedTuple):
    #: Over the chosen genes, (k, genes).
    spectra: pd.DataFrame
    #: Over all the genes, (k, d).
    scores: np.ndarray
    #: Each cell's shares, (n, k).
    usages: np.ndarray


def ours(path: Path, k: int, n_starts: int, names: Any = None) -> Programmes:
    cells = md.open_matrix(path)
    genes = (
        cells.highly_variable(N_GENES, "pearson_residuals") if names is None else cells[:, names]
    )
    genes = genes.standardize(center=False)
    model = md.ConsensusNMF(k, n_starts, random_state=0).fit(genes)
    usages = np.asarray(model.shares(genes))
    scores = cells.normalize("l1", 1e6).standardize().regress(usages)
    return Programmes(pd.DataFrame(model.components_, columns=genes.feature_names), scores, usages)


def theirs(
    path: Path, k: int, n_starts: int, names: Any = None, seed: int = 0, n_workers: int = CPU_COUNT
) -> Programmes:
    import cnmf

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        peer, listed = cnmf.cNMF(out, "peer"), None
        if names is not None:
            (listed := Path(out, "genes.txt")).write_text("\n".join(names), "utf-8")
        peer.prepare(str(path), [k], n_starts, seed=seed, genes_file=listed)
        with threadpool_limits(1):
            peer.factorize_multi_process(n_workers) if n_workers > 1 else peer.factorize()
        peer.combine()
        peer.consensus(k, show_clustering=False, build_ref=False)
        spectra, scores, usages = (
            cnmf.load_df_from_npz(peer.paths[name] % (k, "0_5"))
            for name in ("consensus_spectra", "gene_spectra_score", "consensus_usages")
        )
    return Programmes(spectra, scores.to_numpy(), usages.div(usages.sum(axis=1), axis=0).to_numpy())


def matched(first: Any, second: Any) -> np.ndarray:
    """Pair the rows of two arrays, and return the correlation of each of the first's."""
    correlations = np.corrcoef(first, second)[: len(first), len(first) :]
    return correlations[linear_sum_assignment(correlations, maximize=True)]


def write_cells(counts: Any, path: Path) -> None:
    obs = pd.DataFrame(index=[f"cell{cell}" for cell in range(counts.shape[0])])
    var = pd.DataFrame(index=[f"gene{gene}" for gene in range(counts.shape[1])])
    anndata.AnnData(sp.csr_matrix(counts), obs, var).write_h5ad(path)


def race(data: Data, k: int, n_starts: int, same_genes: bool) -> list[object]:
    path = data.kept("pbmc_facs.h5ad", partial(write_cells, data.real("pbmc_facs")))
    # These two runs also load each side's libraries and kernels.
    again = theirs(path, k, n_starts, seed=1)
    names = list(again.spectra.columns) if same_genes else None
    ours(path, k, 2, names)
    found, best = {}, {ours: np.inf, theirs: np.inf}
    for job in [ours, theirs] * ROUNDS:
        start = time.perf_counter()
        found[job] = job(path, k, n_starts, names)
        best[job] = min(best[job], time.perf_counter() - start)
    own, peer = found[ours], found[theirs]
    shared = peer.spectra.columns.intersection(own.spectra.columns)
    spectra = matched(peer.spectra[shared], own.spectra[shared])
    each = spectra, matched(peer.scores, own.scores), matched(peer.usages.T, own.usages.T)
    return [
        *(f"{value:.1f}" for value in best.values()),
        f"{best[theirs] / best[ours]:.1f}×",
        *(f"{(r > 0.9).sum()} of {k}" for r in (spectra, matched(peer.spectra, again.spectra))),
        *(f"{r.min():.3f}, {np.median(r):.3f}" for r in each),
    ]


def out_of_core(folder: Path, out: Path, _: int) -> str:
    with dask.config.set({"mvca.memory": atlas.BUDGET, "mvca.progress": False}):
        cells = md.open_matrix(folder, join="inner")
        genes = cells.highly_variable(N_GENES, "pearson_residuals", by="source")
        genes = genes.standardize(center=False)
        model = md.ConsensusNMF(N_PROGRAMMES, random_state=0).fit(genes)
        scores = cells.normalize("l1", 1e6).standardize().regress(model.shares(genes))
        model.export(out / "programmes.h5ad", genes, shares=True)
    return (
        f"{len(scores)} programmes in {model.n_passes_} passes, "
        f"{(model.stability_ > 0.5).sum()} of them stable; scores for {scores.shape[1]:,} genes"
    )


def large(data: Data, n_cells: int) -> list[object]:
    folders = [atlas.folder_of(data, n) for n in (atlas.FEW_CELLS, n_cells)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result, seconds, peak = process.submit(atlas.timed, out_of_core, *folders, 0).result()
    return [f"{seconds:.1f}", peak // 10**6, atlas.BUDGET // 10**6, result]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cells", type=int, default=500_000)
    options = parser.parse_args(arguments)
    data, races = Data(options.matrices, options.scale), {}
    for k, n_starts, same_genes in RACES:
        genes = "cnmf's genes" if same_genes else "each side's own genes"
        name = f"{k} programmes, {n_starts} starts, {genes}"
        races[name] = partial(race, data, k, n_starts, same_genes)
    whole = {f"An atlas of {options.cells:,} cells": partial(large, data, options.cells)}
    both = (races, RACE_HEADER, "programmes.md"), (whole, LARGE_HEADER, "programmes_large.md")
    chosen = [one for one in both if any(re.search(options.only, name) for name in one[0])]
    for entries, header, file_name in chosen or both:  # With none, measure_rows says so.
        tables.measure_rows(entries, header, options, file_name)


if __name__ == "__main__":
    blas.restart_unpinned()
    main()

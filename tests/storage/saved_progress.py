"""Save unfinished fits and converted matrices, for later releases to resume and to read.

    python -m tests.storage.saved_progress tests/storage/saved/progress-N.zip

Run it before the state that a fit saves is changed. It never replaces an archive.
The data is simulated.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse as sp
import xarray as xr

import mvca_dask as md

#: The first was written by commit 8c1c843 (release 0.1.0), and the second by ac3f43c.
ARCHIVES = [Path(__file__).with_name("saved") / f"progress-{number}.zip" for number in (1, 2)]
STEPS = {"tol": 0, "max_iter": 12, "random_state": 0}
#: Each fit's input, estimator and the fitted array to compare.
FITS = {
    "kmeans": ("narrow", md.KMeans(6, n_init=1, **STEPS), "cluster_centers_"),
    "kmeans-default": ("narrow", md.KMeans(6, random_state=0), "cluster_centers_"),
    "fcm": ("narrow", md.FuzzyCMeans(4, m=1.5, **STEPS), "cluster_centers_"),
    "nmf": ("narrow", md.NMF(3, **STEPS), "components_"),
    "nmf-mu": ("narrow", md.NMF(3, solver="mu", init="random", **STEPS), "components_"),
    "nmf-kl": ("sparse", md.NMF(3, beta_loss="kullback-leibler", **STEPS), "components_"),
    "pca-krylov": ("sparse", md.PCA(3, solver="krylov", random_state=0), "components_"),
    "mvca-krylov": ("sparse", md.MVCA(3, solver="krylov", random_state=0), "components_"),
}


def inputs(folder):
    return {"narrow": np.load(folder / "narrow.npy"), "sparse": sp.load_npz(folder / "sparse.npz")}


def write_inputs(folder):
    rng = np.random.default_rng(0)
    mixed = rng.dirichlet(np.ones(5), 300) @ rng.gamma(0.6, size=(5, 8))
    np.save(folder / "narrow.npy", np.round(256 * mixed + rng.uniform(0, 25, mixed.shape)))
    rates = rng.gamma(0.3, size=(150, 3)) @ rng.gamma(0.3, size=(3, 120))
    sp.save_npz(folder / "sparse.npz", sp.csr_array(rng.poisson(rates).astype(float)))
    cube = np.load(folder / "narrow.npy").reshape(15, 20, 8).transpose(2, 0, 1)
    labelled = xr.DataArray(cube, {"band": list("abcdefgh")}, ("band", "y", "x"), name="scene")
    labelled.to_netcdf(folder / "scene.nc")


def fit_until_saved(estimator, X, folder, n_saves):
    """Interrupt a fit as it puts one more checkpoint in place."""
    outcomes = [*[mock.DEFAULT] * n_saves, KeyboardInterrupt]
    with (
        mock.patch("time.monotonic", return_value=0.0),  # So that every state is due.
        mock.patch("os.replace", wraps=os.replace, side_effect=outcomes),
        suppress(KeyboardInterrupt),
    ):
        estimator.set_params(checkpoint=folder).fit(X)
        raise AssertionError(f"{estimator} ended before it was interrupted.")


def main(output):
    with tempfile.TemporaryDirectory() as scratch:
        folder, finished = Path(scratch), {}
        write_inputs(folder)
        for name, (source, estimator, fitted) in FITS.items():
            X = inputs(folder)[source]
            estimator.fit(X)  # Compiles the kernels, which also replaces files.
            # The default k-means converges on its sample, which is all of X, before it first saves.
            n_saves = 1 if "krylov" in name or name == "kmeans-default" else 4
            fit_until_saved(estimator, X, folder / name, n_saves)
            with tempfile.TemporaryDirectory() as other:
                estimator.set_params(checkpoint=other).fit(X)
            finished[name] = getattr(estimator, fitted)
            finished[f"{name}-history"] = getattr(estimator, "history_", [])
        np.savez(folder / "finished.npz", **finished)
        for command in ("scene.nc --features band -o dense.zarr", "sparse.npz -o sparse.zarr"):
            convert = [sys.executable, "-m", "mvca_dask", "convert", *command.split()]
            subprocess.run(convert, cwd=folder, check=True)
        (folder / "scene.nc").unlink()
        with zipfile.ZipFile(output, "x", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(folder.rglob("*")):
                if path.is_file() and path.suffix != ".partial":
                    archive.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main(sys.argv[1])

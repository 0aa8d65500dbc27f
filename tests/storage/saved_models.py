"""Save a model of each estimator, for later releases to open.

    python -m tests.storage.saved_models

Run it once for each new format version. It never replaces an archive. The data is simulated.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import xarray as xr
from sklearn.pipeline import make_pipeline

import mvca_dask as md
from mvca_dask._formats import FORMAT_VERSION

FOLDER = Path(__file__).with_name("saved")
RAYS = np.array([[9, 1, 1, 4, 2], [1, 8, 2, 4, 1], [1, 1, 7, 4, 6]])


def cube(values):
    return xr.DataArray(values, {"band": list("vwxyz")}, ("y", "x", "band"))


def fits(rng):
    """Yield a name, an estimator and its matrix, with each step that a model remembers."""
    scene = cube(rng.poisson(10 * RAYS[np.arange(24) % 3]).reshape(4, 6, 5))
    plain = md.open_matrix(scene)
    masked = md.open_matrix(scene, mask=rng.random((4, 6)) < 0.8, normalize="l1", row_total=50)
    scaled = md.open_matrix(scene, mask=[1, 1, 1, 0, 1], feature_scale=[1, 2, 3, 4, 5], log1p=True)
    sparse = md.open_matrix(sp.csr_array(scene.values.reshape(24, 5)))
    yield "mvca", md.MVCA(2), scaled
    yield "pca", md.PCA(2, scale=True, whiten=True), masked
    yield "keca", md.KernelECA(2, gamma=1e-4, n_landmarks=8), plain
    yield "keca-sparse", md.KernelECA(2, gamma=1e-4), sparse
    yield "kmeans", md.KMeans(3, init=5.0 * RAYS), masked
    yield "kmeans-cosine", md.KMeans(3, metric="cosine"), plain
    yield "fcm", md.FuzzyCMeans(3, m=1.5), scaled
    yield "nmf", md.NMF(3), masked
    stepped = plain.normalize("l1", "median").log1p()[:, ["z", "v", "w"]]
    yield "cnmf", md.ConsensusNMF(2, 3), stepped
    yield "unmix", md.Unmixing(3), masked
    yield "rotated", md.PCA(2, rotation="promax", missing="ignore"), stepped.standardize(2)
    yield "gaps", md.PCA(2, missing="ignore", scale=True, whiten=True), plain
    yield "fcm-auto", md.FuzzyCMeans(3, m="auto"), plain
    yield "pipeline", make_pipeline(md.MVCA(2), md.KMeans(3, metric="cosine")), plain.tfidf()


def main():
    rng = np.random.default_rng(0)
    new = cube(rng.poisson(10 * RAYS[[0, 1, 2, 1]]).reshape(2, 2, 5))
    expected = {"input": new.values.tolist(), "models": {}}
    FOLDER.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(FOLDER / f"version-{FORMAT_VERSION}.zip", "x", zipfile.ZIP_DEFLATED) as out,
    ):
        for name, estimator, matrix in fits(rng):
            seeds = {key: 0 for key in estimator.get_params() if key.endswith("random_state")}
            model = estimator.set_params(**seeds).fit(matrix)
            md.save(model, Path(scratch, name), matrix)
            record = {"class": type(model).__name__, "transform": model.transform(new).tolist()}
            if hasattr(model, "labels_"):
                record |= {"predict": model.predict(new).tolist(), "labels": model.labels_.tolist()}
            expected["models"][name] = record
        for path in sorted(Path(scratch).rglob("*")):
            if path.is_file():
                out.write(path, path.relative_to(scratch))
        out.writestr("expected.json", json.dumps(expected))


if __name__ == "__main__":
    main()

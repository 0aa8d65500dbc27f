"""`partial_fit` on saved models. The data is simulated."""

import shutil

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.base import clone

import mvca_dask as md
from mvca_dask._cli import main
from tests.estimators.simulated import counts, graded, mixtures
from tests.storage.saved_models import FOLDER


def in_parts(model, parts, tmp_path):
    model = clone(model).fit(parts[0])
    for part in parts[1:]:
        model.save(tmp_path / "model.zarr", overwrite=True)
        model = md.load(tmp_path / "model.zarr").partial_fit(part)
    return model


@pytest.mark.parametrize("model", [md.MVCA(3), md.PCA(3, scale=True), md.PCA(0.8)], ids=repr)
@pytest.mark.parametrize("shape", [(300, 12), (40, 90)])
def test_axes_are_those_of_all_the_rows(model, shape, tmp_path):
    X = graded(*shape)
    updated, whole = in_parts(model, np.split(X, [20, 21]), tmp_path), clone(model).fit(X)
    assert updated.n_passes_ == 1
    assert_allclose(updated.transform(X), whole.transform(X), atol=1e-8)
    assert getattr(updated, "n_samples_", len(X)) == len(X)


@pytest.mark.parametrize(
    "model",
    [
        md.KMeans(4),
        md.KMeans(4, metric="cosine"),
        md.FuzzyCMeans(4, m=1.3),
        md.NMF(4),
        md.NMF(4, beta_loss="kullback-leibler"),
    ],
    ids=repr,
)
def test_an_objective_comes_near_a_refits_and_is_never_understated(model, tmp_path):
    X = mixtures(2001, 20, 4, noise=0.3)[0]
    model.set_params(random_state=0)
    updated = in_parts(model, np.split(X, [500, 1000, 1500, 2000]), tmp_path)
    names = ("inertia_", "objective_", "reconstruction_err_")
    claimed = next(getattr(updated, name) for name in names if hasattr(updated, name))
    assert -updated.score(X) <= claimed * (1 + 1e-9) <= -1.02 * updated.score(X)
    assert -updated.score(X) <= -1.01 * clone(model).fit(X).score(X)


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans])
def test_only_the_first_call_uses_the_checkpoint(kind, tmp_path):
    X, folder = mixtures(200, 5, 3)[0], tmp_path / "state"
    model = kind(3, checkpoint=folder, random_state=0).partial_fit(X[:100])
    saved = {path: path.read_bytes() for path in folder.glob("*.npz")}
    model.partial_fit(X[100:])
    assert saved
    assert {path: path.read_bytes() for path in folder.glob("*.npz")} == saved


def test_a_word_first_seen_in_the_new_rows_is_fitted():
    old = counts(200, 20)
    new = old[:50] + 3 * (np.arange(20) == 5)
    model = md.NMF(3, beta_loss="kullback-leibler", random_state=0).fit(old).partial_fit(new)
    assert model.inverse_transform(model.transform(np.vstack([old, new])))[:, 5].sum() > 100


def test_a_model_that_lacks_the_sums_says_so(tmp_path):
    shutil.unpack_archive(FOLDER / "version-1.zip", tmp_path)
    for name in ("pca", "kmeans", "nmf"):
        with pytest.raises(md.InputError, match="did not keep the sums"):
            md.load(tmp_path / name).partial_fit(np.ones((4, 5)))
    with dask.config.set({"mvca.memory": "64MB"}), pytest.raises(md.BudgetError, match="partial"):
        md.PCA(2).partial_fit(sp.eye_array(50, 20_000, format="csr"))


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = graded(100, 5)
    np.save("old.npy", X[:60])
    np.save("new.npy", X[60:])
    for command in ("pca old.npy -k 2 -o a.zarr", "update a.zarr new.npy -o b.zarr"):
        assert CliRunner().invoke(main, command.split(), catch_exceptions=False).exit_code == 0
    assert_allclose(md.load("b.zarr").components_, md.PCA(2).fit(X).components_)

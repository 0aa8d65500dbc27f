"""Checkpoints and converted matrices that earlier versions wrote still resume and open."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mvca_dask as md
from tests.storage.saved_progress import ARCHIVES, FITS, inputs


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def saved(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def resume(saved, name):
    """Return the resumed model, the state that it began with, and what its writer ended with."""
    source, estimator, _ = FITS[name]
    with np.load(max((saved / name).iterdir())) as state, np.load(saved / "finished.npz") as then:
        state, then = dict(state), dict(then)
    model = clone(estimator).set_params(checkpoint=saved / name).fit(inputs(saved)[source])
    return model, state, then[name], then[f"{name}-history"]


#: The default k-means of the second archive had converged when it first saved.
CONVERGED = (ARCHIVES[1], "kmeans-default")
UNFINISHED = [
    pytest.param(archive, name, id=f"{archive.stem}-{name}")
    for archive in ARCHIVES
    for name in FITS
    if "krylov" not in name and (archive, name) != CONVERGED
]


@pytest.mark.parametrize(("saved", "name"), [CONVERGED], indirect=["saved"])
def test_a_fit_that_had_converged_stays_as_it_was(saved, name):
    model, state, finished, _ = resume(saved, name)
    assert_array_equal(model.history_, state["history"])
    assert_allclose(model.cluster_centers_, finished, rtol=1e-12)


@pytest.mark.parametrize(("saved", "name"), UNFINISHED, indirect=["saved"])
def test_an_iterative_fit_goes_on_from_where_it_stopped(saved, name):
    model, state, _, history = resume(saved, name)
    n_done = len(state["history"])
    assert 0 < n_done < model.n_iter_
    assert_array_equal(model.history_[:n_done], state["history"])
    assert model.history_[n_done] <= model.history_[n_done - 1]
    assert model.history_[-1] <= history[-1] * (1 + 1e-3)


@pytest.mark.parametrize("name", ["kmeans", "nmf-mu"])
def test_textbook_steps_end_where_they_would_have(saved, name):
    model, _, finished, _ = resume(saved, name)
    assert_allclose(getattr(model, FITS[name][2]), finished, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", ["pca-krylov", "mvca-krylov"])
def test_a_krylov_fit_ends_with_the_same_axes(saved, name):
    model, _, finished, _ = resume(saved, name)
    assert_allclose(model.components_, finished, atol=1e-5)


@pytest.mark.parametrize("name", ["kmeans", "nmf", "pca-krylov"])
def test_other_data_is_still_told_apart(saved, name):
    source, estimator, _ = FITS[name]
    with pytest.raises(md.InputError, match="other data"):
        clone(estimator).set_params(checkpoint=saved / name).fit(2 * inputs(saved)[source])


def test_converted_matrices_open(saved, values_of):
    given = inputs(saved)
    dense, sparse = md.open_matrix(saved / "dense.zarr"), md.open_matrix(saved / "sparse.zarr")
    assert_array_equal(values_of(dense), given["narrow"])
    assert dense.unflatten(np.arange(300)).sizes == {"y": 15, "x": 20}
    assert list(md.PCA(1).fit(dense).feature_names_in_) == list("abcdefgh")
    assert_array_equal(values_of(sparse), given["sparse"].toarray())

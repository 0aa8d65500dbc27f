"""A start from a sample must not cost quality."""

import numpy as np
import pytest
from sklearn.preprocessing import normalize

import mvca_dask as md
from tests.estimators.simulated import blobs, mixtures, store

N_ROWS = 200_000
# One row in ten thousand, side by side.
RARE = slice(123_000, 123_020)


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans])
@pytest.mark.parametrize("seed", range(4))
def test_a_rare_cluster_is_found(kind, seed, monkeypatch):
    # A sample this small nearly always misses the rare rows.
    monkeypatch.setattr("mvca_dask._estimators.clustering.SAMPLE_SIZE", 1024)
    X = blobs(N_ROWS, 8, 4, spread=0.2)[0]
    X[RARE] += 30 - X[RARE].round()
    labels = kind(5, random_state=seed).fit(X).labels_
    assert np.flatnonzero(labels == labels[RARE.start]).tolist() == list(range(N_ROWS))[RARE]


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_component_is_found(seed, monkeypatch):
    monkeypatch.setattr("mvca_dask._methods.nmf.SAMPLE_SIZE", 1024)
    X = mixtures(N_ROWS, 20, 3, noise=0.02)[0]
    source = np.zeros(20)
    source[[2, 11, 17]] = [3, 2, 4]
    X[RARE] = np.outer(np.linspace(0.5, 1.5, 20), source)
    found = md.NMF(4, random_state=seed).fit(X).components_
    assert (found @ normalize([source])[0]).max() > 0.99


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans, md.NMF])
def test_a_sorted_store_does_as_well_as_a_shuffled_one(kind, tmp_path):
    X, labels = blobs(100_000, 12, 6, spread=0.5)
    X = np.abs(X)
    shuffled, in_order = (
        kind(6, random_state=0).fit(store(tmp_path, rows, (5000, 12))).history_[-1]
        for rows in (X, X[np.argsort(labels)])
    )
    assert in_order == pytest.approx(shuffled, rel=1e-3)

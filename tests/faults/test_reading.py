import shutil

import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, WrapperStore

import mvca_dask as md
from tests.faults.harness import FITS, assert_same_fit, write_mixtures


class Flaky(WrapperStore):
    """A store that drops the connection the first few times that one chunk is asked for."""

    failures = asked = 0

    async def get(self, key, prototype, byte_range=None):
        if key == "c/5/0":
            self.asked += 1
            if self.asked <= self.failures:
                raise ConnectionResetError("connection reset")
        return await super().get(key, prototype, byte_range)


def flaky(store, failures):
    array = zarr.open_array(Flaky(LocalStore(store, read_only=True)), mode="r")
    array.store.failures = failures
    return array


def test_a_passing_read_error_is_retried(store, undisturbed):
    array = flaky(store, 2)
    assert_same_fit(FITS["pca"]().fit(array), undisturbed("pca"))
    assert array.store.asked == 3


def test_a_lasting_read_error_is_given_up_on(store, monkeypatch):
    monkeypatch.setattr("mvca_dask._sources.location.PAUSES", (0, 0, 0))
    array = flaky(store, 100)
    with pytest.raises(md.InputError, match="connection reset"):
        FITS["pca"]().fit(array)
    assert array.store.asked == 4


def test_a_corrupt_chunk_is_named(store, tmp_path, scheduler):
    copy = shutil.copytree(store, tmp_path / "x.zarr")
    (copy / "c/7/0").write_bytes(b"not zstd")
    with pytest.raises(md.InputError, match="c/7/0"):
        FITS["kmeans"]().fit(copy)


def test_a_rewritten_store_is_read_afresh(tmp_path, scheduler):
    path, model = tmp_path / "x.zarr", FITS["fcm"]()
    for seed in (0, 1):
        X = write_mixtures(path, seed)
        assert_same_fit(model.fit(path), FITS["fcm"]().fit(X))
        np.testing.assert_allclose(model.transform(path), model.transform(X), atol=1e-12)


def test_a_worker_that_cannot_see_the_input_is_named(client):
    # Each process has a memory file system of its own, as each node has a /tmp.
    write_mixtures("memory://private/x.zarr")
    with pytest.raises(md.ClusterError, match=r"worker at tcp.* cannot read the input"):
        FITS["pca"]().fit("memory://private/x.zarr")

"""Outputs on a store whose listing shows folders that hold no object."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose

from mvca_dask import PCA, InputError, load


@pytest.fixture
def out(tmp_path):
    return f"memory://{tmp_path.name}/o.zarr"


@pytest.fixture
def files():
    return fsspec.filesystem("memory")


def test_empty_folders_are_no_obstacle(out, files, X):
    files.mkdir(f"{out}/scores/c")
    model = PCA(2).fit(X)
    model.save(out, X)
    assert_allclose(load(out).components_, model.components_)


@pytest.mark.parametrize("key", ["", "/mine", "/scores/c/0"])
def test_an_object_at_any_depth_is_never_replaced(out, files, X, key):
    files.pipe_file(out + key, b"mine")
    with pytest.raises(InputError, match="never replaced"):
        PCA(2).fit(X).save(out, overwrite=True)
    assert [files.cat_file(name) for name in files.find(out)] == [b"mine"]


def test_a_folder_that_is_swept_up_after_its_listing_fails_no_save(out, files, X, monkeypatch):
    model = PCA(2).fit(X)
    model.save(out)
    ls = MemoryFileSystem.ls

    def with_a_departed_folder(self, path, detail=True, **options):
        entries = ls(self, path, detail=detail, **options)
        if detail and path.endswith("o.zarr"):
            entries.append({"name": f"{path}/labels", "type": "directory", "size": 0})
        return entries

    monkeypatch.setattr(MemoryFileSystem, "ls", with_a_departed_folder)
    model.save(out, X, overwrite=True)
    assert files.find(f"{out}/scores/zarr.json")

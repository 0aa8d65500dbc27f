"""Models that earlier releases saved give the answers that they gave then."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._estimators.loading import ESTIMATORS
from mvca_dask._formats import FORMAT_VERSION
from mvca_dask._storage.convert import convert
from tests.storage.saved_models import FOLDER, cube


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_estimator_of_every_version_opens(tmp_path, version):
    shutil.unpack_archive(FOLDER / f"version-{version}.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    rows = cube(np.array(expected["input"]))
    for name, then in expected["models"].items():
        model = md.load(tmp_path / name)
        assert type(model).__name__ == then["class"]
        assert_allclose(model.transform(rows), then["transform"], 1e-6, 1e-9, err_msg=name)
        if "predict" in then:
            assert_array_equal(model.predict(rows), then["predict"], name)
            assert_array_equal(model.labels_, then["labels"], name)
        assert xr.open_zarr(tmp_path / name).attrs["format_version"] <= version
    if version == FORMAT_VERSION:
        assert {then["class"] for then in expected["models"].values()} == {*ESTIMATORS, "Pipeline"}


def test_a_newer_version_asks_for_an_upgrade(tmp_path, X):
    md.PCA(1).fit(X).save(model := tmp_path / "model.zarr", X)
    convert(X, matrix := tmp_path / "matrix.zarr")
    for store in (model, matrix):
        root = json.loads((store / "zarr.json").read_text())
        root["attributes"] = {"mvca_dask": root["attributes"]["mvca_dask"], "format_version": 99}
        (store / "zarr.json").write_text(json.dumps(root))
    for read, store in ((md.load, model), (md.open_matrix, model), (md.open_matrix, matrix)):
        with pytest.raises(md.InputError, match=r"format version 99.*Upgrade"):
            read(store)

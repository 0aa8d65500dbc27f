from functools import partial

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from fsspec import register_implementation
from fsspec.config import conf
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal
from sklearn.base import clone

import mvca_dask as md
from mvca_dask._cli import main


class Seeded(md.KMeans):
    def __init__(self, k=2, note="mine", checkpoint=None):
        super().__init__(k, random_state=3, checkpoint=checkpoint)
        self.k, self.note = k, note


class Doubled(md.PCA):
    def transform(self, X):
        return 2 * super().transform(X)


def test_a_subclass_loads_as_the_estimator_that_it_derives_from(tmp_path, X):
    model = Seeded(3, checkpoint=tmp_path / "progress").fit(X)
    model.save(tmp_path / "out.zarr", X)
    loaded = md.load(tmp_path / "out.zarr")
    assert (type(loaded), loaded.n_clusters, loaded.random_state) == (md.KMeans, 3, 3)
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(md.InputError, match="note was 'mine'"):
        model.set_params(note="other").fit(X)


def test_a_subclass_that_would_answer_otherwise_once_loaded_is_refused(tmp_path, X):
    with pytest.raises(md.InputError, match=r"Doubled redefines transform.*Pickle"):
        Doubled(2).fit(X).save(tmp_path / "out.zarr")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("estimator", [md.MVCA(2), md.FuzzyCMeans(2, m=1.2)], ids=repr)
def test_a_result_goes_to_netcdf_as_the_manual_says(estimator, tmp_path, rng):
    pytest.importorskip("xarray", "2026.4", "an older xarray cannot write NumPy's strings")
    coordinates = {"time": xr.date_range("2000", periods=4), "band": list("abc")}
    cube = xr.DataArray(rng.random((4, 5, 3)), coordinates, ("time", "x", "band"))
    matrix = md.open_matrix(cube, mask=rng.random((4, 5)) > 0.3)
    clone(estimator).set_params(random_state=0).fit(matrix).save(tmp_path / "out.zarr", matrix)
    result = xr.open_zarr(tmp_path / "out.zarr")
    result.drop_attrs(deep=False).to_netcdf(tmp_path / "out.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.nc"), result)


@pytest.mark.parametrize("estimator", [md.PCA(2), md.KMeans(2), md.FuzzyCMeans(2, m=1.2)], ids=repr)
def test_an_existing_output_is_refused_before_any_row_is_scored(estimator, tmp_path, rng):
    image = rng.random((6, 5, 3))
    model = clone(estimator).set_params(random_state=0).fit(image)
    writers = [(model.save, "a.zarr"), (partial(md.save, model), "b.zarr"), (model.export, "c.tif")]
    for write, name in writers:
        write(tmp_path / name, image)
        with pytest.raises(md.InputError, match="Pass overwrite"):
            write(tmp_path / name, image * np.nan)  # Scoring would refuse the NaN.


class Guarded(MemoryFileSystem):
    """A store that opens only to a key."""

    protocol = "guarded"

    def __init__(self, key=None, **options):
        if key not in ("hunter2", "rotated"):
            raise PermissionError(f"{key} is not the key")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("guarded://"))


register_implementation("guarded", Guarded, clobber=True)


def test_a_checkpoints_keys_open_it_and_are_kept_nowhere(tmp_path, X):
    def fit(key):
        folder = md.CheckpointFolder(f"guarded://{tmp_path.name}/c", storage_options={"key": key})
        return clone(md.KMeans(2, init=X[:2], checkpoint=folder)).fit(X)

    first, resumed = fit("hunter2"), fit("rotated")
    assert resumed.n_passes_ < first.n_passes_
    first.save(f"memory://{tmp_path.name}/out.zarr")
    written = MemoryFileSystem().cat(f"/{tmp_path.name}", recursive=True, on_error="omit")
    assert b"hunter2" not in b"".join([*written.values(), repr(first).encode()])
    with pytest.raises(md.InputError, match=r"checkpoint in guarded://.*: \*\*\* is not the key"):
        fit("wrong")


def test_the_command_line_gives_a_checkpoint_its_keys_and_nobody_else(tmp_path, X):
    np.save(tmp_path / "x.npy", X)
    command = f"kmeans {tmp_path}/x.npy -k 2 -o {tmp_path}/o --checkpoint guarded://{tmp_path.name}"
    run = CliRunner().invoke(main, command, env={"MVCA_STORAGE_OPTIONS": '{"key": "hunter2"}'})
    assert run.exit_code == 0, run.output
    assert MemoryFileSystem().glob(f"/{tmp_path.name}/*.npz")
    assert "guarded" not in conf

import itertools
import resource
import signal

import dask
import numpy as np
import pytest
import xarray as xr
import zarr

import mvca_dask as md
from mvca_dask._cli import main
from tests.faults.harness import at_file_event, in_a_process


@pytest.fixture(scope="module")
def models(store):
    """An earlier model and a later one whose results have the same shapes."""
    return md.PCA(3).fit(store), md.PCA(3, center=False).fit(store)


@pytest.fixture
def which_is_in(models, store):
    """Return the index of the model whose result is at a path, whole by both ways of opening."""
    scores = [model.transform(zarr.open_array(store)[:]) for model in models]

    def which_is_in(path):
        index = int(not md.load(path).center)
        np.testing.assert_array_equal(md.load(path).components_, models[index].components_)
        np.testing.assert_allclose(xr.open_zarr(path).scores, scores[index], atol=1e-12)
        return index

    return which_is_in


def save_until_killed(model, store, output, event):
    at_file_event(output.parent, event)
    with dask.config.set({"mvca.progress": False}):
        model.save(output, store, overwrite=True)


def kills(model, store, output):
    """Kill a save at ever later file operations, until it gets through."""
    for event in itertools.count(1, 11):
        status = in_a_process(save_until_killed, model, store, output, event)
        assert status in (0, -signal.SIGKILL)
        yield
        if status == 0:
            return


def test_a_new_result_appears_whole_or_not_at_all(models, store, which_is_in, tmp_path):
    output = tmp_path / "out.zarr"
    found = [
        which_is_in(output) if output.exists() else None for _ in kills(models[1], store, output)
    ]
    assert found[:5] == [None] * 5
    assert found[-1] == 1
    assert list(tmp_path.iterdir()) == [output]


def test_a_kill_while_overwriting_leaves_one_result_or_the_other(
    models, store, which_is_in, tmp_path
):
    output = tmp_path / "out.zarr"
    models[0].save(output, store)
    found = []
    for _ in kills(models[1], store, output):
        found.append(which_is_in(output))
        models[0].save(output, store, overwrite=True)
    assert found == sorted(found)
    assert (found[:3], found[-1]) == ([0, 0, 0], 1)


def run_with_no_room(arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    main(arguments)


def test_a_full_disk_leaves_the_earlier_result(models, store, which_is_in, tmp_path):
    output = tmp_path / "out.zarr"
    models[0].save(output, store)
    before = set(output.rglob("*"))
    arguments = ["pca", str(store), "-k3", "--no-center", f"--output={output}", "--overwrite"]
    assert in_a_process(run_with_no_room, arguments) == 2
    assert which_is_in(output) == 0
    assert set(output.rglob("*")) == before

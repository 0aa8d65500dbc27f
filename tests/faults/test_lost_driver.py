import random
import resource
import signal

import dask
import numpy as np
import pytest

import mvca_dask as md
from mvca_dask._storage import checkpoint
from tests.faults.harness import (
    FITS,
    assert_same_fit,
    at_file_event,
    in_a_process,
    write_mixtures,
)

RESUMABLE = [name for name in FITS if name not in ("mvca", "pca", "keca")]


def fit_until_killed(name, store, folder, event):
    # Every state is saved, so that an event means the same moment on a machine of any speed.
    checkpoint.WORK_PER_SAVE = 0
    at_file_event(folder, event)
    with dask.config.set({"mvca.progress": False}):
        FITS[name](checkpoint=folder).fit(store)


def interrupt(name, store, folder, event):
    return in_a_process(fit_until_killed, name, store, folder, event) == -signal.SIGKILL


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_driver_killed_again_and_again_ends_with_the_same_fit(name, store, undisturbed, tmp_path):
    moments = random.Random(name)
    killed = [interrupt(name, store, tmp_path, moments.randint(2, 9)) for _ in range(3)]
    assert killed[0]
    assert_same_fit(FITS[name](checkpoint=tmp_path).fit(store), undisturbed(name))


@pytest.mark.parametrize("name", ["kmeans", "mu"])
def test_a_fit_resumes_on_other_workers_where_it_stopped(
    name, store, undisturbed, tmp_path, client
):
    assert interrupt(name, store, tmp_path, 20)
    model = FITS[name](checkpoint=tmp_path).fit(store)
    assert_same_fit(model, undisturbed(name))
    assert model.n_passes_ < undisturbed(name).n_passes_


@pytest.mark.parametrize("damage", ["cut", "emptied", "flipped"])
def test_a_torn_checkpoint_gives_way_to_the_one_before(damage, store, undisturbed, tmp_path):
    assert interrupt("fcm", store, tmp_path, 20)
    newest = max(tmp_path.glob("*.npz"))
    content = bytearray(newest.read_bytes())
    if damage == "flipped":
        content[len(content) // 2] ^= 0xFF
    newest.write_bytes({"cut": content[:-40], "emptied": b""}.get(damage, content))
    model = FITS["fcm"](checkpoint=tmp_path).fit(store)
    assert_same_fit(model, undisturbed("fcm"))
    assert model.n_passes_ < undisturbed("fcm").n_passes_


def test_a_checkpoint_of_another_fit_is_refused_and_kept(store, tmp_path):
    folder = tmp_path / "checkpoint"
    assert interrupt("fcm", store, folder, 12)
    before = {path: path.read_bytes() for path in folder.glob("*.npz")}
    with pytest.raises(md.InputError, match="other parameters"):
        FITS["fcm"](checkpoint=folder).set_params(m=1.6).fit(store)
    with pytest.raises(md.InputError, match="checkpoint"):
        FITS["kmeans"](checkpoint=folder).fit(store)
    X = write_mixtures(tmp_path / "copy.zarr")
    X[-1, -1] += 1e-6
    with pytest.raises(md.InputError, match="other data"):
        FITS["fcm"](checkpoint=folder).fit(X)
    assert {path: path.read_bytes() for path in folder.glob("*.npz")} == before


def test_a_checkpoint_with_other_weights_is_refused(store, tmp_path):
    FITS["nmf"](checkpoint=tmp_path).set_params(max_iter=1).fit(store)
    for weights in ({"feature_weight": np.arange(1, 13)}, {"sample_weight": 2.0}):
        with pytest.raises(md.InputError, match="of a fit"):
            FITS["nmf"](checkpoint=tmp_path).set_params(max_iter=1).fit(store, **weights)


def resumed(folder):
    with checkpoint.CheckpointFiles(folder, {}) as progress:
        return progress.open("data")


def test_no_damaged_byte_goes_unnoticed(tmp_path, caplog):
    with checkpoint.CheckpointFiles(tmp_path, {}) as saving:
        saving.open("data")
        for step in (1, 2):
            saving.save({"step": np.array(step)})
    older, newest = sorted(tmp_path.iterdir())
    whole = newest.read_bytes()
    for place in range(0, len(whole), 3):
        newest.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert resumed(tmp_path) == {"step": 1}
    assert f"{newest} is damaged" in caplog.text
    older.write_bytes(older.read_bytes()[:-1])
    with pytest.raises(md.InputError, match=f"{newest.name} is damaged, and no earlier one"):
        resumed(tmp_path)


def save_with_no_room(folder):
    with checkpoint.CheckpointFiles(folder, {}) as saving:
        saving.open("data")
        saving.save({"step": np.array(1)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(md.InputError, match="Cannot write a checkpoint"):
            saving.save({"step": np.array(2)})


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    assert in_a_process(save_with_no_room, tmp_path) == 0
    assert resumed(tmp_path) == {"step": 1}


def test_a_key_in_a_checkpoints_url_is_not_shown(store):
    with pytest.raises(md.InputError, match="Cannot write a checkpoint") as failure:
        FITS["fcm"](checkpoint="nothing://me:hunter2@bucket/progress").fit(store)
    assert "hunter2" not in str(failure.value)

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from mvca_dask import InputError
from mvca_dask._sources.location import Location
from mvca_dask._storage.folder import LOCK_FILE, Folder, Lock


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return Folder(Location.of(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}"))


def from_another_machine(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        return Lock(folder, "out")


def test_a_second_writer_is_refused_until_the_first_is_done(folder):
    with Lock(folder, "out") as first:
        with pytest.raises(InputError, match="out is being written by this process"):
            Lock(folder, "out").__enter__()
        first.check()
    with Lock(folder, "out"):
        assert len(folder.entries()) == 1
    assert not folder.entries()


def test_of_threads_that_arrive_together_exactly_one_gets_in(folder):
    together = threading.Barrier(4, timeout=60)

    def gets_in(_):
        together.wait()
        with suppress(InputError), Lock(folder, "out"):
            together.wait()
            return True
        together.wait()
        return False

    with ThreadPoolExecutor(4) as threads:
        assert [sum(threads.map(gets_in, range(4))) for _ in range(20)] == [1] * 20
    assert not folder.entries()


def test_a_writer_on_another_machine_is_known_by_its_heartbeat(folder, monkeypatch):
    monkeypatch.setattr("mvca_dask._storage.folder.HEARTBEAT_SECONDS", 0.02)
    with from_another_machine(folder):
        with pytest.raises(InputError, match="on another machine"):
            Lock(folder, "out").__enter__()


def test_a_silent_writer_on_another_machine_gives_way_and_is_told(folder, monkeypatch):
    monkeypatch.setattr(Lock, "_beat", lambda _: None)
    monkeypatch.setattr("mvca_dask._storage.folder.HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr("mvca_dask._storage.folder.SILENCE_SECONDS", 0.05)
    with from_another_machine(folder) as frozen, Lock(folder, "out") as later:
        later.check()
        with pytest.raises(InputError, match="Another process began to write out"):
            frozen.check()


def test_a_later_process_with_a_dead_writers_number_does_not_hold_its_lock(folder):
    with Lock(folder, "out"):
        (name,) = folder.entries()
    machine = LOCK_FILE.fullmatch(name)["machine"]
    folder.write(f".mvca-lock-{machine}-{psutil.Process().ppid()}-1-0", b"0")
    with Lock(folder, "out"):
        assert len(folder.entries()) == 1

"""Writing safely on any file system: one writer at a time, and outputs that appear only whole."""

import glob
import hashlib
import logging
import os
import random
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location, retrying

T = TypeVar("T")

#: How often a writer rewrites its lock file, to show other machines that it is alive.
HEARTBEAT_SECONDS = 2.0
#: A writer on another machine that has been silent for so long is taken to be dead.
SILENCE_SECONDS = 30.0
LOCK_FILE = re.compile(r"\.mvca-lock-(?P<machine>\w+)-(?P<pid>\d+)-(?P<born>\d+)-\w+")
_TRIES = 20
_BUFFER_BYTES = 2**23

_logger = logging.getLogger(__name__)
# The lock files that this process holds.
_own: set[str] = set()


def put_in_place(finished: Path, target: Path) -> None:
    """Rename a file or a folder. A file reaches the disk first, or a power cut could empty it."""
    if finished.is_file():
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
    os.replace(finished, target)


@dataclass(frozen=True)
class Folder:
    """Names are relative to the folder. An object store's transient failures are retried."""

    location: Location

    def entries(self, name: str = "") -> dict[str, bool]:
        """Return the names in a subfolder, each with whether it is a folder itself."""
        files, path = self._find(name)
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: entry["type"] == "directory"
            for entry in self._if_present(lambda: files.ls(path, detail=True)) or ()
            # Some object stores list a folder within itself.
            if entry["type"] != "directory" or entry["name"].rstrip("/") != path
        }

    def files(self, name: str = "") -> Iterator[str]:
        """Yield the name of every file below. Unlike `find`, it lists no more than is asked for."""
        for leaf, is_folder in self.entries(name).items():
            yield from self.files(f"{name}/{leaf}".lstrip("/")) if is_folder else [leaf]

    def read(self, name: str) -> bytes | None:
        files, path = self._find(name)
        return self._if_present(lambda: bytes(files.cat_file(path)), "read")

    def write(self, name: str, content: bytes) -> None:
        """Write a file. If the process dies meanwhile, part of it may be left."""
        files, path = self._find(name)
        self.with_retries(lambda: files.pipe_file(path, content))

    def open(self, name: str, mode: str) -> Any:
        """Open a file that is too large to hold. The caller retries the whole of its use."""
        files, path = self._find(name)
        return files.open(path, mode, block_size=_BUFFER_BYTES)

    def size(self, name: str) -> int:
        files, path = self._find(name)
        return int(self.with_retries(lambda: files.size(path), "read"))

    @contextmanager
    def replacing(self, name: str) -> Iterator[str]:
        """Yield the name to write a file under, so that nobody sees it while it is written."""
        if self.location.local:
            yield f"{name}.partial"
            put_in_place(self.location.path / f"{name}.partial", self.location.path / name)
        else:
            yield name  # An object appears only once its upload has ended.

    def remove(self, name: str) -> None:
        files, path = self._find(name)
        self._if_present(lambda: files.rm_file(path))

    def remove_folder(self, name: str) -> None:
        files, path = self._find(name)
        # fsspec would read brackets and stars in a remote name as a pattern.
        pattern = path if self.location.local else glob.escape(path)
        self._if_present(lambda: files.rm(pattern, recursive=True))

    def with_retries(self, action: Callable[[], T], done: str = "written") -> T:
        """Run an operation, and retry it on an object store. A disk's failures are lasting."""
        if self.location.local:
            return action()
        try:
            return retrying(action, str(self.location), self.location.scrub)
        except InputError as error:
            raise InputError(str(error).replace("not be read", f"not be {done}", 1)) from None

    def _if_present(self, action: Callable[[], T], done: str = "written") -> T | None:
        def attempt() -> T | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return action()
            return None

        return self.with_retries(attempt, done)

    def _find(self, name: str) -> tuple[Any, str]:
        files, path = self.location.filesystem()
        return files, f"{path}/{name}".rstrip("/")


class Lock:
    """Entering it raises `InputError` while another writer is alive. Messages name `shown`.

    An object store has no file locks, and those of a cluster's file system may hold on one node
    only. So a writer puts a file with a unique name in the folder and then lists the folder: it
    holds the lock if it finds no other. The name says which process wrote the file, so its own
    machine can check that the process is alive. Other machines watch whether the file changes.
    """

    def __init__(self, folder: Folder, shown: object) -> None:
        self._folder, self._shown = folder, shown
        process = psutil.Process()
        holder = f"{_machine()}-{process.pid}-{_start_time(process)}"
        self._name = f".mvca-lock-{holder}-{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="mvca-lock", daemon=True)

    def __enter__(self) -> Self:
        _own.add(self._name)
        try:
            for _ in range(_TRIES):
                if self._try():
                    self._heartbeat.start()
                    return self
                # Two writers tried at once. A random wait keeps them from doing so again.
                time.sleep(random.SystemRandom().uniform(0, 0.1))
            raise self._refusal("another process")
        except BaseException:
            self._give_up()
            raise

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        self._give_up()

    def check(self) -> None:
        """Raise if another writer has taken this one to be dead, and removed its lock file."""
        if self._folder.read(self._name) is None:
            raise InputError(
                f"Another process began to write {self._shown} meanwhile, or it was deleted."
            )

    def _try(self) -> bool:
        for name in self._lock_files():
            if holder := self._living_holder(name):
                raise self._refusal(holder)
            self._folder.remove(name)
        try:
            self._folder.write(self._name, b"0")
        except (FileNotFoundError, FileExistsError):
            return False  # The last writer removed the empty folder just as this one made it.
        if self._lock_files() == [self._name]:
            return True
        self._folder.remove(self._name)
        return False

    def _lock_files(self) -> list[str]:
        return list(filter(LOCK_FILE.fullmatch, self._folder.entries()))

    def _living_holder(self, name: str) -> str | None:
        """Say who holds a lock file, or return None if nobody does any longer."""
        holder = LOCK_FILE.fullmatch(name)
        assert holder is not None
        if holder["machine"] != _machine():
            return "a process on another machine" if self._is_beating(name) else None
        if int(holder["pid"]) == os.getpid():
            return "this process" if name in _own else None
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(holder["pid"]))
            if _start_time(process) == holder["born"] and process.status() != psutil.STATUS_ZOMBIE:
                return f"process {process.pid}"
        return None

    def _is_beating(self, name: str) -> bool:
        """Watch the lock file for a change. Its date is no use, since clocks need not agree."""
        _logger.warning(
            "Waiting up to %g s to see if the writer of %s lives.", SILENCE_SECONDS, self._shown
        )
        first = now = self._folder.read(name)
        deadline = time.monotonic() + SILENCE_SECONDS
        while now is not None and now == first and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            now = self._folder.read(name)
        return now not in (None, first)

    def _beat(self) -> None:
        beats = count(1)
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(InputError, OSError):  # The writer meets the same fault, and reports it.
                self.check()
                self._folder.write(self._name, b"%d" % next(beats))

    def _give_up(self) -> None:
        with suppress(InputError, OSError):  # What stays is cleared as a dead writer's.
            self._folder.remove(self._name)
        _own.discard(self._name)

    def _refusal(self, holder: str) -> InputError:
        return InputError(
            f"{self._shown} is being written by {holder}. Wait for that to end, or choose another "
            "place."
        )


def _machine() -> str:
    """Name the set of processes that this one can see. Containers and users have their own."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    user = psutil.Process().username()
    identity = f"{socket.gethostname()} {psutil.boot_time()} {namespace} {user}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _start_time(process: psutil.Process) -> str:
    """Return when a process started, which tells it from a later one with the same id."""
    return str(round(100 * process.create_time()))


def check_apart(output: Location, inputs: Iterable[Location]) -> None:
    for source in inputs:
        if output.contains(source) or source.contains(output):
            raise InputError(
                f"The output {output} would replace or alter the input {source}. "
                "Choose another output."
            )


def check_absent(output: object, *, exists: bool, overwrite: bool) -> None:
    if exists and not overwrite:
        raise InputError(f"{output} exists. Pass overwrite (--overwrite) to replace it.")


def check_file(target: Path, *, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    """Refuse to write a file over an input or a folder, or unasked over another file."""
    check_apart(Location(str(target)), inputs)
    if target.is_dir():
        raise InputError(f"{target} is a folder, which a file never replaces.")
    check_absent(target, exists=target.exists(), overwrite=overwrite)


@contextmanager
def writing_file(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield where to write a file, which takes the target's place as the block ends."""
    with staged(target) as path:
        check_file(target, overwrite=overwrite)
        yield path


def staging_folder(target: Path) -> Path:
    """Return the hidden folder. It is beside the target, as a rename cannot cross file systems."""
    return target.with_name(f".{target.name}.unfinished")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give one writer at a time a path in an empty folder. What it puts there becomes `target`."""
    folder = staging_folder(target)
    try:
        with Lock(Folder(Location(str(folder))), target) as lock:
            for abandoned in folder.glob("writer-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # A new name, since the tasks of a dead writer may still be writing to the old one.
            own = folder / f"writer-{uuid.uuid4().hex[:8]}"
            own.mkdir()
            try:
                yield own / target.name
                lock.check()
                if (own / target.name).exists():
                    put_in_place(own / target.name, target)
            finally:
                shutil.rmtree(own, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}.") from error
    finally:
        with suppress(OSError):  # Another writer is in it.
            folder.rmdir()

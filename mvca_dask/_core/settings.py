"""The package's settings, which are in Dask's configuration, and its scratch files.

Scratch files go in Dask's ``temporary-directory``. Only their owner can read them. A single file
has no name, so it vanishes with its process. A folder's name gives the host and the process that
made it, so that a later run can remove it if that process was killed.
"""

import os
import shutil
import socket
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import dask
import psutil
from dask.utils import parse_bytes
from distributed import Worker, get_worker
from distributed.system import MEMORY_LIMIT

from mvca_dask._core.errors import InputError

#: The default budget, as a share of a process's limit. A worker starts to spill at 70% of its
#: limit, and the libraries themselves take some of that.
DEFAULT_SHARE = 0.4
#: The share of free scratch that cached blocks may fill by default, and whatever the setting.
DEFAULT_DISK_SHARE, MOST_DISK_SHARE = 0.5, 0.9
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"


def memory_budget(process_limit: int = MEMORY_LIMIT) -> int:
    """Return ``mvca.memory`` in bytes: by default a share of the process's limit."""
    return _size("mvca.memory", 1, "a positive size") or int(DEFAULT_SHARE * process_limit)


def disk_budget() -> int | None:
    """Return ``mvca.disk`` in bytes, or None if each process is to choose with `scratch_room`."""
    return _size("mvca.disk", 0, "0 or a size")


def _size(name: str, least: int, wanted: str) -> int | None:
    if (setting := dask.config.get(name, None)) is None:
        return None
    with suppress(ValueError, AttributeError, OverflowError):
        if (size := parse_bytes(setting)) >= least:
            return size
    raise InputError(f"{name} must be {wanted} such as '2GB', not {setting!r}.")


def progress_wanted() -> bool:
    return bool(dask.config.get("mvca.progress", True))


def temporary_directory() -> str | None:
    folder = dask.config.get("temporary-directory", None)
    return None if folder is None else str(folder)


def current_worker() -> Worker | None:
    with suppress(ValueError):
        return get_worker()
    return None


def scratch_root(configured: str | None = None, worker: Worker | None = None) -> Path:
    """Return where scratch files go. A task passes its driver's setting as `configured`."""
    if configured:
        return Path(configured)
    if worker := worker or current_worker():
        # The worker's own folder is deleted when it dies, and its successor may want the files.
        return Path(worker.local_directory).parent
    return Path(temporary_directory() or tempfile.gettempdir())


def scratch_room(root: Path, budget: int | None, held: int) -> int:
    """Return the bytes that this process may cache in a folder, where it has `held` already."""
    # Dask gives each of a machine's workers a folder, side by side.
    worker = current_worker()
    n_workers = len([*Path(worker.local_directory).parent.glob("worker-*/")]) if worker else 1
    share = (shutil.disk_usage(root).free + held) / max(n_workers, 1)
    if budget is not None:
        return min(budget, int(MOST_DISK_SHARE * share))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[at] for at in (root.resolve(), *root.resolve().parents) if at in kinds), "")
    return 0 if kind in ("tmpfs", "ramfs", "devtmpfs") else int(DEFAULT_DISK_SHARE * share)


def scratch_name() -> str:
    return f"mvca-{_HOST}-{os.getpid()}-{uuid.uuid4().hex}"


def clear_dead_scratch(root: Path) -> None:
    """Remove the scratch folders of processes that were killed on this machine."""
    for folder in root.glob(f"mvca-{_HOST}-*-*"):
        process_id = folder.name.split("-")[2]
        if process_id.isdigit() and not psutil.pid_exists(int(process_id)):
            shutil.rmtree(folder, ignore_errors=True)


def scratch_file(configured: str | None = None) -> IO[bytes]:
    """Open a scratch file, which is deleted when it is closed."""
    root = scratch_root(configured or temporary_directory())
    root.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=root)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new scratch folder, and delete it afterwards."""
    root = scratch_root(temporary_directory())
    clear_dead_scratch(root)
    folder = root / scratch_name()
    folder.mkdir(mode=0o700, parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)

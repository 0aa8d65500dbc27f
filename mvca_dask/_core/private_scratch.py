"""A folder for Dask's processes that no other user can write to.

A scheduler, a nanny and a worker each put their folder on the import path as they start, and by
default Dask makes every user's in one place. So the folder must be chosen first, on the process's
own host. Remote processes are started through this module for that, as in

    python -m mvca_dask._core.private_scratch [--local-directory ROOT] -m MODULE ARGUMENTS

It is outside `_cluster` so that a nanny need not load the engine.
"""

import os
import runpy
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import dask


@contextmanager
def private_scratch(root: str | None = None) -> Iterator[str]:
    """Yield the folder. Its name is the same in each run, which clears what a killed one left."""
    parent = Path(root or dask.config.get("temporary-directory", None) or gettempdir())
    user = os.getuid() if os.name == "posix" else 0
    folder = parent / f"dask-scratch-space-{user}"  # Dask adds no subfolder to such a name.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid == user:
        folder.chmod(0o700)
        yield str(folder)
    else:
        with TemporaryDirectory(prefix=f"{folder.name}-", dir=parent) as own:
            yield own


if __name__ == "__main__":
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("--local-directory")
    parser.add_argument("-m", dest="module")
    options, sys.argv[1:] = parser.parse_known_args()
    with private_scratch(options.local_directory) as scratch:
        dask.config.set({"temporary-directory": scratch})
        runpy.run_module(options.module, run_name="__main__", alter_sys=True)

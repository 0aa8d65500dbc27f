"""A fit's state, saved as it goes in a folder on any file system."""

import hashlib
import io
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from mvca_dask._core.block import State
from mvca_dask._core.errors import InputError

FORMAT_VERSION = 1
HEADER = "checkpoint_header"
FILE_NAME = re.compile(r"checkpoint-(\d+)\.npz$")
# A file is NumPy's archive and then its SHA-256: a zip's own checks leave out its directory.
SEAL_BYTES = 32
# Saving takes at most a tenth of the time.
WORK_PER_SAVE = 9


class Checkpoint:
    """The last two states of the fit that has these parameters."""

    def __init__(self, folder: str | os.PathLike[str], parameters: Mapping[str, str]) -> None:
        path = os.fspath(folder)
        # A URL may hold a key, and so may the errors of its file system.
        self._remote = "://" in path
        self._name = f"{path.partition('://')[0]}://…" if self._remote else path
        self._header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "parameters": dict(parameters),
        }
        self._number = 0
        self._next_due = 0.0
        with self._explaining("write"):
            self._files, self._folder = fsspec.url_to_fs(path)
            self._files.makedirs(self._folder, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def open(self, data: str) -> State | None:
        """Return the newest whole state, provided that it is of this fit to the same data."""
        self._header["data"] = data
        with self._explaining("read"):
            numbers = self._numbers()
        for number in reversed(numbers):
            with self._explaining("read"):
                content = self._files.cat_file(self._path(number))
            content, seal = content[:-SEAL_BYTES], content[-SEAL_BYTES:]
            if hashlib.sha256(content).digest() != seal:
                continue
            with np.load(io.BytesIO(content)) as arrays:
                state = dict(arrays)
            self._refuse_another(json.loads(str(state.pop(HEADER))))
            self._number = number
            return state
        return None

    def due(self) -> bool:
        return time.monotonic() >= self._next_due

    def save(self, state: State) -> None:
        started = time.monotonic()
        content = io.BytesIO()
        arrays: dict[str, Any] = {**state, HEADER: json.dumps(self._header)}
        np.savez(content, **arrays)
        content.write(hashlib.sha256(content.getbuffer()).digest())
        self._number += 1
        with self._explaining("write"):
            self._write(self._path(self._number), content.getvalue())
            for number in self._numbers():
                if number not in (self._number, self._number - 1):
                    self._files.rm_file(self._path(number))
        now = time.monotonic()
        self._next_due = now + WORK_PER_SAVE * (now - started)

    def _write(self, path: str, content: bytes) -> None:
        if not isinstance(self._files, LocalFileSystem):
            self._files.pipe_file(path, content)  # an object appears whole or not at all
            return
        partial = f"{self._folder}/checkpoint.partial"
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)

    def _refuse_another(self, header: Mapping[str, Any]) -> None:
        ours, theirs = self._header["parameters"], header.get("parameters", {})
        changed = [name for name in theirs if ours.get(name) != theirs[name]]
        if header["format_version"] > FORMAT_VERSION:
            cause = "was written by a later version of mvca-dask"
        elif changed:
            name = changed[0]
            cause = f"is of a fit with other parameters ({name} was {theirs[name]})"
        elif header["data"] != self._header["data"]:
            cause = "is of a fit to other data"
        else:
            return
        raise InputError(
            f"The checkpoint in {self._name} {cause}. Use another folder, or empty this one."
        )

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  Each file system has errors of its own.
            safe = not self._remote or isinstance(error, ImportError)
            reason = error if safe else type(error).__name__
            raise InputError(f"Cannot {action} a checkpoint in {self._name}: {reason}.") from None

    def _numbers(self) -> list[int]:
        self._files.invalidate_cache(self._folder)
        names = self._files.find(self._folder, maxdepth=1)
        return sorted(int(found[1]) for name in names if (found := FILE_NAME.search(name)))

    def _path(self, number: int) -> str:
        return f"{self._folder}/checkpoint-{number:06d}.npz"

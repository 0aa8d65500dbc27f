"""A fit's state, saved as it goes in a folder on any file system."""

import hashlib
import io
import json
import logging
import os
import re
import time
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import IO, Any, Self

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import Array, State
from mvca_dask._core.errors import BudgetError, InputError
from mvca_dask._core.passes import Needs
from mvca_dask._core.process import workspace
from mvca_dask._sources.location import Location, redact
from mvca_dask._storage.folder import Folder, Lock

FORMAT_VERSION = 1
HEADER = "checkpoint_header"
FILE_NAME = re.compile(r"checkpoint-(\d+)\.npz")
#: A file is an .npz archive followed by its SHA-256, since a zip's checksums omit its directory.
DIGEST_BYTES = 32
#: After a save, the fit works this many times as long before the next: saving takes at most 10%.
WORK_PER_SAVE = 9
#: Files are read in pieces, since a Krylov basis may take most of the budget.
_PIECE_BYTES = 2**20

_logger = logging.getLogger(__name__)


class CheckpointFolder:
    """A folder for an estimator's `checkpoint`, with the credentials that open it.

    They are never shown, nor written to a checkpoint or a result, and they may change
    between a fit and its resumption. A pickle of the estimator does hold them.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        What fsspec needs to write to a URL.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.path = path
        self.storage_options = storage_options

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"CheckpointFolder({redact(os.fspath(self))!r})"


class CheckpointFiles:
    """The last two states of the fit with these parameters. Entering it locks the folder."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        parameters: dict[str, str],
        former: Mapping[str, str] | None = None,
    ) -> None:
        """`former` has other values that some of the parameters may have been saved with."""
        self._former = former or {}
        keys = folder.storage_options if isinstance(folder, CheckpointFolder) else None
        self._location = Location.of(folder, keys)
        self._folder = Folder(self._location)
        self._lock = Lock(self._folder, f"The checkpoint in {self._location}")
        self._header: dict[str, Any] = {"format_version": FORMAT_VERSION, "parameters": parameters}
        self._number = 0
        self._next_due = 0.0

    def __enter__(self) -> Self:
        with self._location.explaining("write a checkpoint in"):
            files, path = self._location.filesystem()
            self._folder.with_retries(lambda: files.makedirs(path, exist_ok=True))
            self._lock.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__()

    def open(self, data: str) -> State | None:
        """Return the newest undamaged state, if any. `data` is a fingerprint of the matrix."""
        self._header["data"] = data
        damaged: list[str] = []
        with self._location.explaining("read a checkpoint in"):
            for number in self._numbers():
                size = self._folder.size(_name(number))
                self._refuse_too_large(size)
                if state := self._folder.with_retries(partial(self._read, number, size), "read"):
                    break
                damaged.append(f"{self._location}/{_name(number)}")
            else:
                if damaged:
                    raise InputError(
                        f"The checkpoint {damaged[0]} is damaged, and no earlier one is whole. "
                        "Empty the folder to start again."
                    )
                return None
        self._refuse_another(json.loads(str(state.pop(HEADER))))
        for path in damaged:
            _logger.warning("The checkpoint %s is damaged. Resuming from the one before.", path)
        self._number = number
        return state

    def due(self) -> bool:
        return time.monotonic() >= self._next_due

    def save(self, state: State) -> None:
        started = time.monotonic()
        self._number += 1
        with self._location.explaining("write a checkpoint in"):
            self._lock.check()
            with self._folder.replacing(_name(self._number)) as name:
                self._folder.with_retries(lambda: self._write(name, state))
            for number in set(self._numbers()) - {self._number, self._number - 1}:
                self._folder.remove(_name(number))
        now = time.monotonic()
        self._next_due = now + WORK_PER_SAVE * (now - started)

    def _write(self, name: str, state: State) -> None:
        arrays: dict[str, Any] = {**state, HEADER: json.dumps(self._header)}
        with self._folder.open(name, "wb") as file:
            hashing = _Hashing(file)
            np.savez(hashing, **arrays)
            file.write(hashing.sha256.digest())

    def _read(self, number: int, size: int) -> State | None:
        """Return a file's arrays, or None if it is damaged."""
        with self._folder.open(_name(number), "rb") as file:
            sha256 = hashlib.sha256()
            for n_left in range(size - DIGEST_BYTES, 0, -_PIECE_BYTES):
                sha256.update(file.read(min(n_left, _PIECE_BYTES)))
            if sha256.digest() != file.read():
                return None
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                return {n.removesuffix(".npy"): _read_array(archive.open(n)) for n in names}

    def _refuse_too_large(self, size: int) -> None:
        """Refuse a state that is larger than this fit has planned for, before it is read."""
        space = workspace.get()
        needs = space.needs or Needs()
        if size > max(needs.driver, needs.peak, space.budget // 8):
            raise BudgetError(
                f"The checkpoint in {self._location} takes {format_bytes(size)}, which is too much "
                f"for an mvca.memory of {format_bytes(space.budget)}. Resume with the budget that "
                "it was made in, or empty the folder to start again."
            )

    def _refuse_another(self, header: Mapping[str, Any]) -> None:
        ours, theirs = self._header["parameters"], header.get("parameters", {})
        if "feature_weight" in ours:  # A checkpoint that does not name any weights had none.
            theirs = {"feature_weight": "None", **theirs}
        changed = [n for n in theirs if theirs[n] not in (ours.get(n), self._former.get(n))]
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
            f"The checkpoint in {self._location} {cause}. Use another folder, or empty this one."
        )

    def _numbers(self) -> list[int]:
        """Return the numbers of the saved states, the newest first."""
        matches = map(FILE_NAME.fullmatch, self._folder.entries())
        return sorted((int(found[1]) for found in matches if found), reverse=True)


class _Hashing(io.RawIOBase):
    """Hashes what is written through it to a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.sha256 = file, hashlib.sha256()

    def write(self, content: Any) -> int:
        self.sha256.update(content)
        return self.file.write(content)


def _read_array(file: Any) -> Array:
    """Read an .npy file. Unlike `np.load`'s, the array owns its memory and can grow in place."""
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    array = np.empty(shape, dtype, order="F" if is_fortran else "C")
    content = array.ravel("K").view(np.uint8)
    for start in range(0, len(content), _PIECE_BYTES):
        file.readinto(content[start : start + _PIECE_BYTES])
    return array


def _name(number: int) -> str:
    return f"checkpoint-{number:06d}.npz"

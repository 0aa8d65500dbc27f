"""A fit's state, saved as it goes in a folder on any file system."""

import hashlib
import io
import json
import logging
import os
import re
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from dask.utils import format_bytes

from mvca_dask._core.block import State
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
                self._refuse_too_large(_name(number))
                content = self._folder.read(_name(number)) or b""
                digest = hashlib.sha256(memoryview(content)[:-DIGEST_BYTES]).digest()
                if digest == content[-DIGEST_BYTES:]:
                    break
                damaged.append(f"{self._location}/{_name(number)}")
            else:
                if damaged:
                    raise InputError(
                        f"The checkpoint {damaged[0]} is damaged, and no earlier one is whole. "
                        "Empty the folder to start again."
                    )
                return None
        with np.load(io.BytesIO(content)) as arrays:
            state = dict(arrays)
        self._refuse_another(json.loads(str(state.pop(HEADER))))
        for path in damaged:
            _logger.warning("The checkpoint %s is damaged. Resuming from the one before.", path)
        self._number = number
        return state

    def due(self) -> bool:
        return time.monotonic() >= self._next_due

    def save(self, state: State) -> None:
        started = time.monotonic()
        content = io.BytesIO()
        arrays: dict[str, Any] = {**state, HEADER: json.dumps(self._header)}
        np.savez(content, **arrays)
        content.write(hashlib.sha256(content.getbuffer()).digest())
        self._number += 1
        with self._location.explaining("write a checkpoint in"):
            self._lock.check()
            self._folder.replace(_name(self._number), content.getvalue())
            for number in set(self._numbers()) - {self._number, self._number - 1}:
                self._folder.remove(_name(number))
        now = time.monotonic()
        self._next_due = now + WORK_PER_SAVE * (now - started)

    def _refuse_too_large(self, name: str) -> None:
        """Refuse a state that is larger than this fit has planned for, before it is read."""
        space, (files, path) = workspace.get(), self._location.filesystem()
        size = self._folder.with_retries(lambda: files.size(f"{path}/{name}"), "read")
        needs = space.needs or Needs()
        if size > max(needs.driver, needs.peak, space.budget // 8):
            raise BudgetError(
                f"The checkpoint in {self._location} takes {format_bytes(size)}, which is too much "
                f"for an mvca.memory of {format_bytes(space.budget)}. Resume with the budget that "
                "it was made in, or empty the folder to start again."
            )

    def _refuse_another(self, header: Mapping[str, Any]) -> None:
        ours, theirs = self._header["parameters"], header.get("parameters", {})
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


def _name(number: int) -> str:
    return f"checkpoint-{number:06d}.npz"

"""Files in a folder on any file system, and the one step by which a file takes its place whole."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location
from mvca_dask._sources.retrying import retrying

T = TypeVar("T")


def put_in_place(finished: Path, target: Path) -> None:
    """Rename a file or a folder. A file reaches the disk first, or a power cut could empty it."""
    if finished.is_file():
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
    os.replace(finished, target)


@dataclass(frozen=True)
class Folder:
    """Names are relative to the folder. An object store's passing failures are retried."""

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
        """Write a file whose content does not matter if it is torn."""
        files, path = self._find(name)
        self.insist(lambda: files.pipe_file(path, content))

    def replace(self, name: str, content: bytes) -> None:
        """Write a file whole or not at all, as an object store always does."""
        if not self.location.local:
            return self.write(name, content)
        self.write(f"{name}.partial", content)
        put_in_place(self.location.path / f"{name}.partial", self.location.path / name)

    def remove(self, name: str) -> None:
        files, path = self._find(name)
        self._if_present(lambda: files.rm_file(path))

    def remove_folder(self, name: str) -> None:
        files, path = self._find(name)
        # fsspec would read brackets and stars in a remote name as a pattern.
        pattern = path if self.location.local else glob.escape(path)
        self._if_present(lambda: files.rm(pattern, recursive=True))

    def insist(self, action: Callable[[], T], done: str = "written") -> T:
        """Do something to this folder's storage. A disk's failures, such as being full, last."""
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

        return self.insist(attempt, done)

    def _find(self, name: str) -> tuple[Any, str]:
        files, path = self.location.filesystem()
        return files, f"{path}/{name}".rstrip("/")

"""What a file was like when it was opened, so that another is never read in its place."""

import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location
from mvca_dask._sources.retrying import retrying

T = TypeVar("T")


class FileStamp:
    """A file's identity, size and date.

    A file of many members, such as HDF5, may be edited in place, as when results are written into
    it. Its reader checks the member, and gives the `least_size` that the file must keep.
    """

    def __init__(self, path: str | Path, *, least_size: int | None = None) -> None:
        self.path, self.least_size = os.path.abspath(path), least_size
        self.host, self.status = platform.node(), os.stat(path)

    @property
    def size(self) -> int:
        return self.status.st_size

    def open(self) -> Any:
        return open(self.path, "rb")

    def check(self) -> None:
        try:
            now, then = os.stat(self.path), self.status
        except FileNotFoundError:
            raise InputError(f"{self.path} is missing, or this process cannot see it.") from None
        if self.least_size is None:
            resized, rewritten = now.st_size != then.st_size, now.st_mtime_ns != then.st_mtime_ns
        else:
            resized, rewritten = now.st_size < self.least_size, False
        # Another machine may have a copy of its own at the same path.
        if resized or (platform.node() == self.host and (rewritten or now.st_ino != then.st_ino)):
            raise changed(self.path)

    def guard(self, read: Callable[[], T]) -> T:
        """Return what was read, unless the file changed before or during the reading."""
        self.check()
        try:
            return read()
        finally:
            self.check()


class RemoteStamp(FileStamp):
    """The same for a file behind a URL."""

    def __init__(self, location: Location) -> None:
        self.path, self._location = str(location), location
        self._version = self._look()

    @property
    def size(self) -> int:
        return int(self._version[0])

    def open(self) -> Any:
        filesystem, path = self._location.filesystem()
        return filesystem.open(path, "rb", cache_type="none")

    def check(self) -> None:
        if self._look() != self._version:
            raise changed(self.path)

    def _look(self) -> list[Any]:
        filesystem, path = self._location.filesystem()
        facts = retrying(lambda: filesystem.info(path), self.path, self._location.scrub)
        return [facts.get(key) for key in ("size", "ETag", "etag", "mtime")]


def stamp_of(location: Location) -> FileStamp:
    return FileStamp(location.url) if location.local else RemoteStamp(location)


def changed(name: object) -> InputError:
    return InputError(
        f"{name} has changed: it was rewritten after it was opened. Open it again once nothing "
        "writes to it."
    )

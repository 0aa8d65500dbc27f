"""Reach files and URLs safely.

`Location` keeps keys out of messages, `retrying` tries again after a temporary failure, and
`FileStamp` notices a file that has changed since it was opened.
"""

import os
import platform
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from mvca_dask._core.errors import InputError

_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:[^@\s]*)@")
_QUERY = re.compile(r"(://[^?\s'\"]*)\?[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection|cookie", re.I)

T = TypeVar("T")

#: The longest pause before each further try, in seconds.
PAUSES = (0.1, 0.4, 1.6, 4.0)

_RETRIED_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
# Failures on the way to a server, of which most are no `OSError`.
_TRANSPORT = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": (
        "ConnectionError",
        "HTTPClientError",
        "IncompleteReadError",
        "ResponseStreamingError",
    ),
}


def redact(text: str) -> str:
    """Return the text without the user names, passwords and queries of its URLs."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


@dataclass(frozen=True)
class Location:
    """Where data is. Its `str` and `repr` are safe to show and to store."""

    #: An absolute path, or an fsspec URL.
    url: str = field(repr=False)
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> "Location":
        url = os.fspath(path)
        if not url:
            raise InputError("The path is empty.")
        url = url.removeprefix("file://").removeprefix("local://")
        if "://" in url:
            return cls(url.rstrip("/"), dict(storage_options or {}))
        # Absolute, because a worker's current folder may be another.
        return cls(os.path.abspath(os.path.expanduser(url)))

    def __str__(self) -> str:
        return self.url if self.local else redact(self.url)

    @property
    def local(self) -> bool:
        return "://" not in self.url

    @property
    def path(self) -> Path:
        return Path(self.url)

    def filesystem(self) -> tuple[Any, str]:
        """Return fsspec's file system, and the path within it."""
        if self.local:
            return fsspec.filesystem("file", auto_mkdir=True), self.path.as_posix()
        filesystem, path = fsspec.url_to_fs(self.url, **self.storage_options)
        filesystem.invalidate_cache()
        return filesystem, path

    def sibling(self, path: str) -> "Location":
        """Return another path of this one's file system, with the same keys."""
        if self.local:
            return Location(os.path.abspath(path))
        own = self.filesystem()[1].strip("/")
        head, _, tail = self.url.rpartition(own)
        return Location(head + path.strip("/") + tail, self.storage_options)

    def store(self, *, read_only: bool) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.local:
            return LocalStore(self.url, read_only=read_only)
        # A cached listing would hide what has been written since.
        options = {"use_listings_cache": False, **self.storage_options}
        return FsspecStore.from_url(self.url, storage_options=options, read_only=read_only)

    def contains(self, other: "Location") -> bool:
        """Return whether the other location is this one, or lies inside it."""
        if self.local and other.local:
            return other.path.resolve().is_relative_to(self.path.resolve())
        inner = str(other).rpartition("::")[2]
        return f"{inner}/".startswith(f"{self}/")

    def scrub(self, text: str) -> str:
        """Return a library's message without any of this location's keys."""
        in_url = [part for user in _USER.findall(self.url) for part in user[:-1].split(":", 1)]
        text = redact(text)
        for secret in (*in_url, *map(unquote, in_url), *_secrets(self.storage_options)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text) if secret else text
        return text

    @contextmanager
    def explaining(self, action: str, remedy: str = "") -> Iterator[None]:
        """Turn a library's failure here into an `InputError` that shows no key.

        Parsers and storage services share no base class for their errors.
        """
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            reason = self.scrub(str(error)).strip().rstrip(".") or type(error).__name__
            if isinstance(error, ImportError) and self.url.startswith("s3"):
                reason = "s3fs is needed. Install the package's extra 's3'"
            failure = InputError(f"Cannot {action} {self}: {reason}.{remedy}")
            if self.local:
                raise failure from error
            raise failure from None


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            yield value


def retrying(action: Callable[[], T], what: str, scrub: Callable[[str], str] = redact) -> T:
    """Return what the action does, trying again after a pause if it fails temporarily.

    A lasting failure of storage becomes an `InputError` that names `what`. `scrub` removes keys
    from its message.
    """
    tries = 0
    while True:
        try:
            return action()
        except Exception as error:
            tries += 1
            if (pause := pause_after(error, tries, what, scrub)) is None:
                raise
        time.sleep(pause)


def pause_after(
    error: Exception, tries: int, what: str, scrub: Callable[[str], str]
) -> float | None:
    """Return how long to wait for the next try, or raise `InputError` if there is to be none.

    None means that storage is not what failed.
    """
    temporary = _is_temporary(error)
    if temporary is None:
        return None
    if temporary and tries <= len(PAUSES):
        # Random, so that tasks which failed together do not all retry together.
        return PAUSES[tries - 1] * random.SystemRandom().uniform(0.5, 1)
    reason = scrub(str(error)).strip().rstrip(".") or type(error).__name__
    effort = f" in {tries} tries" if tries > 1 else ""
    # The cause is left out, since its text may hold a key.
    raise InputError(f"{what} could not be read{effort}: {reason}.") from None


def _is_temporary(error: BaseException) -> bool | None:
    """Return whether a failure of storage may go away, or None for any other error."""
    if isinstance(error, InputError):
        return None
    # s3fs and fsspec raise their own error from the one that has the server's answer.
    if (status := _status(error) or _status(error.__cause__)) is not None:
        return status in _RETRIED_STATUSES
    if isinstance(error, OSError):
        return not isinstance(error, _PERMANENT)
    for module, names in _TRANSPORT.items():
        library = sys.modules.get(module)
        if library and isinstance(error, tuple(getattr(library, name) for name in names)):
            return True
    return None


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status in an error of botocore or aiohttp."""
    response = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    status = metadata.get("HTTPStatusCode", getattr(error, "status", None))
    return status if isinstance(status, int) and 400 <= status < 600 else None


class FileStamp:
    """A file's inode, size and modification time when it was opened, to `check` it against.

    A file of many members, such as HDF5, may be edited in place, as when results are written into
    it. Its reader checks the member, and gives the `least_size` that the file must keep.
    """

    def __init__(self, path: str | Path, *, least_size: int | None = None) -> None:
        self.path, self.least_size = os.path.abspath(path), least_size
        self.host, self.status = platform.node(), os.stat(path)
        self.size = self.status.st_size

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
        self.size = int(self._version[0])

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


def cut_short(name: object, size: int, needed: int) -> InputError:
    return InputError(f"{name} is cut short: it has {size} of {needed} bytes. Copy it again.")

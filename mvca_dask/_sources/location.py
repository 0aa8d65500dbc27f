"""Reach files and URLs safely.

`Location` keeps keys out of messages, `retrying` tries again after a temporary failure, and
`FileStamp` notices a file that has changed since it was opened, or a stale copy of it.
"""

import io
import os
import platform
import random
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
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
#: A web server that sends nothing for this many seconds is asked again. s3fs has its own limit.
STALL_SECONDS = 20.0

_THREADS = 32
# Ranges that are closer than this are one request. The gap takes under 1 ms at 100 MB/s.
_GAP_BYTES = 2**16
_PAGE_BYTES = 2**12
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
        filesystem, path = fsspec.url_to_fs(self.url, **self._options())
        filesystem.invalidate_cache()
        return filesystem, path

    def _options(self) -> dict[str, Any]:
        """Return the caller's options, over defaults that suit a distant server."""
        own = dict(self.storage_options)
        if self.url.startswith(("http://", "https://")):
            from aiohttp import ClientTimeout

            limit = ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            client = {"timeout": limit, "raise_for_status": _refuse_whole_file}
            own["client_kwargs"] = {**client, **own.get("client_kwargs", {})}
        elif self.url.startswith("s3://"):
            own["config_kwargs"] = {"max_pool_connections": 100, **own.get("config_kwargs", {})}
        return own

    def info(self) -> dict[str, Any]:
        filesystem, path = self.filesystem()
        return dict(retrying(lambda: filesystem.info(path), str(self), self.scrub))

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
        options = {"use_listings_cache": False, **self._options()}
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


async def _refuse_whole_file(response: Any) -> None:
    """Stop before downloading a whole file in answer to a request for a range of it."""
    asked = response.request_info.headers.get("Range")
    if (
        asked
        and response.status == 200
        and asked != f"bytes=0-{(response.content_length or 0) - 1}"
    ):
        response.close()
        raise InputError(
            f"The server of {redact(str(response.url))} ignores requests for a range of bytes. "
            "Use a server that supports ranges, or copy the data to a disk."
        )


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
    error: BaseException, tries: int, what: str, scrub: Callable[[str], str]
) -> float | None:
    """Return how long to wait for the next try, or raise `InputError` if there is to be none.

    None means that storage is not what failed.
    """
    # fsspec reports any failure to ask a web server about a file as "not found".
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause:
        error = cause if _is_temporary(cause) or hasattr(cause, "status") else error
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


def many_at_once(action: Callable[[Any], T], items: Iterable[Any], remote: bool) -> Iterator[T]:
    """Map in order. Requests to a `remote` store wait together, in threads."""
    if not remote or len(items := list(items)) < 2:
        yield from map(action, items)
        return
    with ThreadPoolExecutor(_THREADS) as threads:
        yield from threads.map(action, items)


def merged(ranges: Iterable[Sequence[int]]) -> list[list[int]]:
    """Join the (start, stop) ranges of bytes that are neighbours."""
    joined: list[list[int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if joined and start <= joined[-1][1] + _GAP_BYTES:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined


def sampled_checksum(path: str | Path, n_pages: int = 256) -> int | None:
    """Return a checksum of a file's size and of evenly spread pages, or None if it is absent."""
    try:
        now = os.stat(path)
    except FileNotFoundError:
        return None
    return _checksum(path, n_pages, now.st_size, (now.st_ino, now.st_mtime_ns, now.st_ctime_ns))


@lru_cache(maxsize=1024)
def _checksum(path: str | Path, n_pages: int, size: int, _version: object) -> int:
    checksum, n_pages = size % 2**32, min(n_pages, size // _PAGE_BYTES + 2)
    with open(path, "rb", buffering=0) as file:
        for page in range(n_pages):
            file.seek(max(size - _PAGE_BYTES, 0) * page // (n_pages - 1))
            checksum = zlib.crc32(file.read(_PAGE_BYTES), checksum)
    return checksum


class FileStamp:
    """A file's inode, size, modification time and checksum when it was opened, to `check`.

    A file of many members, such as HDF5, may be edited in place, as when results are written into
    it. Its reader checks the member, and gives the `least_size` that the file must keep.
    """

    remote = False

    def __init__(self, path: str | Path, *, least_size: int | None = None) -> None:
        self.path, self.least_size = os.path.abspath(path), least_size
        self.host, self.status = platform.node(), os.stat(path)
        self.size, self.checksum = self.status.st_size, sampled_checksum(self.path)

    def __getstate__(self) -> dict[str, Any]:
        # Only the host that opened the file can see an edit that the checksum misses.
        if not self.remote and platform.node() == self.host:
            try:
                self.check()
            except InputError:
                return {**vars(self), "checksum": None}
            if self.least_size is not None:  # Other hosts must see any edit that was allowed.
                return {**vars(self), "checksum": sampled_checksum(self.path)}
        return vars(self)

    def open(self, ranges: Iterable[Sequence[int]] = ()) -> Any:
        """Open the file. A remote one fetches these (start, stop) ranges of bytes in advance."""
        return open(self.path, "rb")

    def check(self) -> None:
        try:
            now, then = os.stat(self.path), self.status
        except FileNotFoundError:
            raise InputError(f"{self.path} is missing, or this process cannot see it.") from None
        replaced = now.st_ino != then.st_ino
        if self.least_size is None:
            resized, rewritten = now.st_size != then.st_size, now.st_mtime_ns != then.st_mtime_ns
        else:
            resized, rewritten = now.st_size < self.least_size, False
        if platform.node() == self.host:
            if resized or rewritten or replaced:
                raise changed(self.path)
        # Another host may have a copy of its own at the same path, so only the contents count.
        elif resized or sampled_checksum(self.path) != self.checksum:
            raise stale(self.path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse what is read inside, if the file changed before or during the reading."""
        if not self.remote:  # The check afterwards is enough, and each costs a request.
            self.check()
        try:
            yield
        finally:
            self.check()


class RemoteStamp(FileStamp):
    """The same for a file behind a URL."""

    remote = True

    def __init__(self, location: Location) -> None:
        self.path, self._location = str(location), location
        self._version = self._look()
        self.size = int(self._version[0])

    def open(self, ranges: Iterable[Sequence[int]] = ()) -> Any:
        return _RemoteFile(self, merged(ranges))

    def check(self) -> None:
        if self._look() != self._version:
            raise changed(self.path)

    def fetch(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self.size)):
            return b""
        filesystem, path = self._location.filesystem()

        def request() -> bytes:
            data: bytes = filesystem.cat_file(path, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"{len(data)} of {stop - start} bytes arrived")
            return data

        return retrying(request, self.path, self._location.scrub)

    def _look(self) -> list[Any]:
        facts = self._location.info()
        return [facts.get(key) for key in ("size", "ETag", "etag", "mtime", "Last-Modified")]


class _RemoteFile(io.BytesIO):
    """Reads from the ranges that were fetched in advance, and makes a request for any other."""

    def __init__(self, stamp: RemoteStamp, ranges: Sequence[Sequence[int]]) -> None:
        self._stamp = stamp
        self._held = list(many_at_once(lambda r: (r[0], stamp.fetch(*r)), ranges, remote=True))

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek(offset + (0, self.tell(), self._stamp.size)[whence])

    def read(self, size: int | None = -1) -> bytes:
        start, end = self.tell(), self._stamp.size
        stop = self.seek(end if size is None or size < 0 else min(start + size, end))
        for first, data in self._held:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return self._stamp.fetch(start, stop)

    def readinto(self, buffer: Any) -> int:
        buffer[:] = self.read(len(buffer))
        return len(buffer)


def stamp_of(location: Location) -> FileStamp:
    return FileStamp(location.url) if location.local else RemoteStamp(location)


def changed(name: object) -> InputError:
    return InputError(
        f"{name} has changed: it was rewritten after it was opened. Open it again once nothing "
        "writes to it."
    )


def stale(name: object) -> InputError:
    return InputError(
        f"{name} has changed, or {platform.node()} has a stale or partial copy of it. Give every "
        "host the same copy, and open it again."
    )


def cut_short(name: object, size: int, needed: int) -> InputError:
    return InputError(f"{name} is cut short: it has {size} of {needed} bytes. Copy it again.")

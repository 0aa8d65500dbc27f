"""A path or URL, kept apart from the keys that open it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec

from mvca_dask._core.errors import InputError

_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:[^@\s]*)@")
_QUERY = re.compile(r"(://[^?\s'\"]*)\?[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection|cookie", re.I)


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
        """Return the zarr store here."""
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
    def explaining(self, action: str) -> Iterator[None]:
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
            failure = InputError(f"Cannot {action} {self}: {reason}.")
            if self.local:
                raise failure from error
            raise failure from None


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            yield value

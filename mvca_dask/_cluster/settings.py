"""What a cluster file may say, and reading it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm.addressing import get_address_host_port

from mvca_dask._core.errors import InputError


@dataclass(frozen=True)
class Settings:
    """A cluster file's values. Sizes are in bytes and times in seconds."""

    kind: str
    timeout: float = 120.0
    min_workers: int | None = None
    workers: int | None = None
    threads: int | None = None
    memory: int | None = None
    scratch: str | None = None
    python: str | None = None
    interface: str | None = None
    # Batch queues.
    walltime: float = 0.0
    queue: str | None = None
    account: str | None = None
    directives: tuple[str, ...] = ()
    prologue: tuple[str, ...] = ()
    log_directory: Path | None = None
    shared_directory: Path | None = None
    # SSH.
    scheduler_host: str = ""
    hosts: tuple[str, ...] = ()
    ssh_config: Path | None = None
    # A running scheduler.
    address: str = ""
    tls_ca_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError
    return str(value)


def _lines(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list | tuple) else [value]))


def _positive(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        number = parse(_text(value))
        if not 0 < number < float("inf"):
            raise ValueError
        return number

    return read


def _seconds(text: str) -> float:
    if ":" in text:
        hours, minutes, seconds = map(int, text.split(":"))
        return 3600 * hours + 60 * minutes + seconds
    if not text[-1].isalpha():  # A bare number means minutes to SLURM and seconds to PBS.
        raise ValueError
    return float(parse_timedelta(text))


def _bytes(text: str) -> int:
    if not text[-1].isalpha():
        raise ValueError
    return parse_bytes(text)


def _address(value: Any) -> str:
    get_address_host_port(_text(value))
    return _text(value)


def _path(value: Any) -> Path:
    return Path(_text(value)).expanduser().absolute()


def _file(value: Any) -> Path:
    if not _path(value).is_file():
        raise ValueError
    return _path(value)


#: How each key is read, and what it must be. Any other key is one piece of text.
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("workers", "min_workers", "threads"), (_positive(int), "a count from 1 up")),
    **dict.fromkeys(
        ("timeout", "walltime"), (_positive(_seconds), "a time such as '30 minutes' or '04:00:00'")
    ),
    **dict.fromkeys(("directives", "prologue", "hosts"), (_lines, "a list of lines")),
    **dict.fromkeys(("log_directory", "shared_directory"), (_path, "a folder")),
    **dict.fromkeys(
        ("ssh_config", "tls_ca_file", "tls_cert", "tls_key"), (_file, "a file that exists")
    ),
    "address": (_address, "a host and a port, such as 'tcp://node1:8786'"),
    "memory": (_positive(_bytes), "a size such as '8GB'"),
}

_TLS = ("tls_ca_file", "tls_cert", "tls_key")
_BATCH = (
    ("workers", "threads", "memory", "walltime"),
    (
        *("queue", "account", "directives", "prologue", "interface", "python"),
        *("scratch", "log_directory", "shared_directory"),
    ),
)
#: Each kind's required and optional keys, besides `timeout` and `min_workers`.
KINDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "local": ((), ("workers", "threads", "memory", "scratch")),
    "slurm": _BATCH,
    "pbs": _BATCH,
    "ssh": (
        ("scheduler_host", "hosts", *_TLS),
        ("threads", "memory", "scratch", "python", "ssh_config"),
    ),
    "scheduler": (("address",), _TLS),
}


def read_settings(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> Settings:
    """Read a cluster file or a mapping, refusing whatever would have no effect."""
    entries = {**(config if isinstance(config, Mapping) else _load(Path(config))), **overrides}
    kind = entries.pop("kind", None)
    if not isinstance(kind, str) or kind not in KINDS:
        advice = " Submit a DaskJob with `kubectl apply -f`." if kind == "DaskJob" else ""
        raise InputError(f"A cluster's kind is one of {', '.join(KINDS)}, not {kind!r}.{advice}")
    required, optional = KINDS[kind]
    known = (*required, *optional, "min_workers", "timeout")
    for key in entries:
        if key not in known:
            close = get_close_matches(key, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(known)}."
            raise InputError(f"A cluster of kind {kind!r} has no key {key!r}. {advice}")
    entries = {key: value for key, value in entries.items() if value not in (None, "")}
    if any(key in entries for key in _TLS):
        required = (*required, *_TLS)
    if missing := [key for key in dict.fromkeys(required) if key not in entries]:
        raise InputError(f"This cluster of kind {kind!r} also needs {', '.join(missing)}.")
    settings = Settings(kind, **{key: _read(key, value) for key, value in entries.items()})
    most = settings.workers or len(settings.hosts)
    if most and (settings.min_workers or 0) > most:
        raise InputError(f"min_workers is {settings.min_workers}, but the cluster has {most}.")
    return settings


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # This loader leaves every value as text: others read a walltime of 4:00:00 as 14400.
            entries = yaml.load(file, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the cluster file {path}: {error}") from error
    if not isinstance(entries, dict):
        raise InputError(f"The cluster file {path} must hold lines of the form `key: value`.")
    return entries


def _read(key: str, value: Any) -> Any:
    read, expected = _READERS.get(key, (_text, "one value"))
    try:
        return read(value)
    except (ValueError, KeyError, OverflowError):
        raise InputError(f"The cluster's {key} must be {expected}, not {value!r}.") from None

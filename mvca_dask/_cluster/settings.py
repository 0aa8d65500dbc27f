"""The keys of a cluster file: which each kind of cluster takes, and how values are parsed."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm.addressing import get_address_host_port

from mvca_dask._core.errors import InputError

_TLS = ("tls_ca_file", "tls_cert", "tls_key")
_JOB_SCRIPT = ("queue", "account", "directives", "prologue", "interface", "python")
_FOLDERS = ("scratch", "log_directory", "shared_directory")
_BATCH = ("workers", "threads", "memory", "walltime"), (*_JOB_SCRIPT, *_FOLDERS)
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
#: Any other key that is left out is None.
_DEFAULTS = {"timeout": 120.0, "directives": (), "prologue": (), "hosts": ()}


class Settings(SimpleNamespace):
    """The `kind` and a value for each of its keys. Sizes are in bytes and times in seconds."""


def read_settings(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> Settings:
    """Read a cluster file or a mapping, refusing whatever would have no effect."""
    if not isinstance(config, Mapping):
        path = Path(config)
        try:
            # This loader leaves every value as text: others read a walltime of 4:00:00 as 14400.
            config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read the cluster file {path}: {error}") from error
        if not isinstance(config, dict):
            raise InputError(f"The cluster file {path} must hold lines of the form `key: value`.")
    entries = {**config, **overrides}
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
    values = {key: _read(key, value) for key, value in entries.items()}
    settings = Settings(kind=kind, **(dict.fromkeys(known) | _DEFAULTS | values))
    most = values.get("workers") or len(settings.hosts)
    if most and (settings.min_workers or 0) > most:
        raise InputError(f"min_workers is {settings.min_workers}, but the cluster has {most}.")
    return settings


def _read(key: str, value: Any) -> Any:
    expected = "one value"
    try:
        match key:
            case "workers" | "min_workers" | "threads":
                expected = "a count from 1 up"
                return _positive(int(_text(value)))
            case "timeout" | "walltime":
                expected = "a time such as '30 minutes' or '04:00:00'"
                return _positive(_seconds(_text(value)))
            case "memory":
                expected = "a size such as '8GB'"
                return _positive(parse_bytes(_with_unit(_text(value))))
            case "directives" | "prologue" | "hosts":
                expected = "a list of lines"
                return tuple(map(_text, value if isinstance(value, list | tuple) else [value]))
            case "log_directory" | "shared_directory":
                expected = "a folder"
                return Path(_text(value)).expanduser().absolute()
            case "ssh_config" | "tls_ca_file" | "tls_cert" | "tls_key":
                expected = "a file that exists"
                if not (path := Path(_text(value)).expanduser().absolute()).is_file():
                    raise ValueError
                return path
            case "address":
                expected = "a host and a port, such as 'tcp://node1:8786'"
                get_address_host_port(_text(value))
        return _text(value)
    except (ValueError, KeyError, OverflowError):
        raise InputError(f"The cluster's {key} must be {expected}, not {value!r}.") from None


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError
    return str(value)


def _positive(number: float) -> float:
    if not 0 < number < float("inf"):
        raise ValueError
    return number


def _with_unit(text: str) -> str:
    """Refuse a bare number: as a time, it means minutes to SLURM and seconds to PBS."""
    if not text[-1].isalpha():
        raise ValueError
    return text


def _seconds(text: str) -> float:
    if ":" in text:
        hours, minutes, seconds = map(int, text.split(":"))
        return 3600 * hours + 60 * minutes + seconds
    return float(parse_timedelta(_with_unit(text)))

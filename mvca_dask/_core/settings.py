"""The package's settings, which live in Dask's configuration under ``mvca``."""

import dask
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from mvca_dask._core.errors import InputError

# A worker starts to spill at 70% of its limit, and the libraries themselves take some of that.
DEFAULT_SHARE = 0.4


def memory_budget(process_limit: int = MEMORY_LIMIT) -> int:
    """Return ``mvca.memory`` in bytes: by default a share of the process's limit."""
    setting = dask.config.get("mvca.memory", None)
    if setting is None:
        return int(DEFAULT_SHARE * process_limit)
    try:
        budget = parse_bytes(setting)
    except (ValueError, AttributeError, OverflowError):
        budget = 0
    if budget <= 0:
        raise InputError(f"mvca.memory must be a positive size such as '2GB', not {setting!r}.")
    return budget


def progress_wanted() -> bool:
    """Return ``mvca.progress``, which is on by default."""
    return bool(dask.config.get("mvca.progress", True))


def temporary_directory() -> str | None:
    """Return Dask's folder for scratch files, if one is set."""
    folder = dask.config.get("temporary-directory", None)
    return None if folder is None else str(folder)

"""Ask a disk, a server or an object store again, where its failure may pass."""

import random
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import redact

T = TypeVar("T")

#: The longest pause before each further try, in seconds.
PAUSES = (0.1, 0.4, 1.6, 4.0)

_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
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


def retrying(action: Callable[[], T], what: str, scrub: Callable[[str], str] = redact) -> T:
    """Return what the action does, trying again after a pause while its failure may pass.

    A failure of storage ends as an `InputError`, whose sentence begins with `what`.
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
    passing = _may_pass(error)
    if passing is None:
        return None
    if passing and tries <= len(PAUSES):
        # Tasks that were turned away together should not come back together.
        return PAUSES[tries - 1] * random.SystemRandom().uniform(0.5, 1)
    reason = scrub(str(error)).strip().rstrip(".") or type(error).__name__
    effort = f" in {tries} tries" if tries > 1 else ""
    # The cause is left out, since its text may hold a key.
    raise InputError(f"{what} could not be read{effort}: {reason}.") from None


def _may_pass(error: BaseException) -> bool | None:
    if isinstance(error, InputError):
        return None
    # s3fs and fsspec raise their own error from the one that has the server's answer.
    if (status := _status(error) or _status(error.__cause__)) is not None:
        return status in _PASSING_STATUSES
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING)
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

"""From the text of a flag to the value that the library takes. A `ValueError` refuses it."""

import json
import re
from typing import Any

MOST_CANDIDATES = 1000


def count_or_share(text: str) -> int | float:
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a count such as 3 nor a share such as 0.9") from None


def integers(text: str) -> list[int]:
    """Read a list such as ``2,3,8`` or ``2-10``, whose ranges include both ends."""
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise ValueError(f"{text!r} is not a list such as 2,3,8 or a range such as 2-10")
        if span[MOST_CANDIDATES - len(numbers) :]:
            raise ValueError(f"{text!r} lists more than {MOST_CANDIDATES} numbers")
        numbers += span
    return numbers


def places(text: str) -> list[str]:
    """Read axes or columns by position or by name, such as ``-1`` or ``lat,lon``."""
    return [name.strip() for name in text.split(",")]


def column_or_none(text: str) -> str | bool:
    return False if text.lower() == "none" else text


def json_object(text: str) -> dict[str, Any]:
    # The message leaves the text out, since it may hold a key.
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError('it must be a JSON object, such as {"anon": true}')
    return value


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else float(text)


def number_or_same(text: str) -> float | str:
    return text if text == "same" else float(text)

"""Noticing that a source has changed between two passes, by a checksum of each block."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._engine.dataset import Dataset

#: The part of a dataset, the first and last row, and the first column and the width.
Place: TypeAlias = tuple[str, int, int, int, int]

# A prime, so that rows of any width move their values to other places if they are reordered.
WORDS = 2039
_FACTORS = np.random.default_rng(0).integers(2**64, size=WORDS, dtype=np.uint64) | np.uint64(1)


def checksum(rows: Rows) -> int:
    """Return 64 bits that depend on every value, at the speed of memory."""
    arrays = (rows.data, rows.indices, rows.indptr) if sp.issparse(rows) else (rows,)
    return hash(tuple(map(_weighted_sum, arrays)))


def _weighted_sum(array: Array) -> int:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = len(raw) - len(raw) % (8 * WORDS)
    sums = raw[:whole].view(np.uint64).reshape(-1, WORDS).sum(axis=0)
    rest = np.zeros(8 * WORDS, np.uint8)
    rest[: len(raw) - whole] = raw[whole:]
    sums += rest.view(np.uint64)
    # A change in the high bits alone, as of signs, must not be multiplied away.
    return int((sums ^ (sums >> np.uint64(32))) @ _FACTORS)


class Readings:
    """The blocks that one process has read, and those that the driver has yet to hear of."""

    def __init__(self) -> None:
        self._known: dict[Place, tuple[int, Any]] = {}
        self._news: list[tuple[Place, int]] = []

    def compare(self, place: Place, found: int, examine: Callable[[], Any]) -> Any:
        """Return what `examine` says of a block, asking again only if its checksum is new."""
        known = self._known.get(place)
        if known is None or known[0] != found:
            known = self._known[place] = found, examine()
            self._news.append((place, found))
        return known[1]

    def news(self) -> list[tuple[Place, int]]:
        news, self._news = self._news, []
        return news


def refuse_changes(dataset: Dataset, first: dict[Place, int], news: Iterable[Any]) -> None:
    """Compare checksums with the first that any process found."""
    for place, found in news:
        if first.setdefault(place, found) != found:
            name, start, stop = place[:3]
            part = dataset.parts[name]
            cause = (
                f"The source of {name} changed during the fit: rows {start} to {stop} are not as "
                "an earlier pass read them."
            )
            if not part.source.computed:
                raise InputError(f"{cause} Let whatever writes to it finish, or fit to a copy.")
            # A graph may round differently each time that it is computed.
            warnings.warn(f"{cause} Persist or store the dask array.", FitWarning, stacklevel=2)
            return

"""Matrix products of a tile with a few vectors, cut into pieces that BLAS need not repack.

With so few vectors, repacking the tile takes longer than multiplying it. OpenBLAS skips that step
for products of up to a million multiplications, and NumPy runs a whole stack of them in one call.
"""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array

SMALL_PRODUCT = 10**6
# OpenBLAS's further limit, on the size of the result, where both factors are in C order.
SMALL_RESULT = 1200
STRIP = 16


def along_vectors(k: int, n_columns: int) -> bool:
    """Whether BLAS's registers are better filled with the k vectors than with the columns."""
    return k >= STRIP or n_columns < 2 * STRIP


class Factors:
    """(k, d) vectors to multiply tiles by."""

    def __init__(self, vectors: Array, dtype: np.dtype[Any]) -> None:
        k, n_columns = vectors.shape
        self._step = min(SMALL_PRODUCT // vectors.size, 256)
        if along_vectors(k, n_columns):
            self._vectors = np.asfortranarray(vectors, dtype)
        else:
            self._vectors = np.ascontiguousarray(vectors, dtype)
            self._step = min(self._step, SMALL_RESULT // k)
        self._step -= self._step % 8

    def times(self, tile: Array, out: Array) -> Array:
        """Fill `out`, (k, t) in either order, with the products of the vectors and the rows."""
        pieces, whole = _pieces(tile, self._step)
        if whole:
            stacked = out[:, :whole].reshape(len(out), -1, self._step).transpose(1, 0, 2)
            np.matmul(self._vectors, pieces.mT, out=stacked)
        if whole < len(tile):
            np.matmul(self._vectors, tile[whole:].T, out=out[:, whole:])
        return out


def weighted_sums(weights: Array, tile: Array) -> Array:
    """Return weights @ tile, for (k, t) weights in either order."""
    step = min(SMALL_PRODUCT // (len(weights) * tile.shape[1]), len(tile))
    pieces, whole = _pieces(tile, step if step >= 24 else 0)
    sums: Array = weights[:, whole:] @ tile[whole:]
    if whole:
        stacked = weights[:, :whole].reshape(len(weights), -1, step).transpose(1, 0, 2)
        sums += np.matmul(stacked, pieces).sum(axis=0)
    return sums


def _pieces(tile: Array, step: int) -> tuple[Array, int]:
    """Return a stack of pieces of `step` rows, and how many rows they cover."""
    whole = len(tile) // step * step if step else 0
    return tile[:whole].reshape(-1, step or 1, tile.shape[1]), whole

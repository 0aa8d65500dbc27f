"""Varimax and promax, both with Kaiser's normalisation."""

import numpy as np

from mvca_dask._core.block import Array

ROTATIONS = ("varimax", "promax")
PROMAX_POWER = 4
MOST_STEPS = 5000


def rotation(loadings: Array, kind: str) -> Array:
    """Return the (k, k) matrix that turns (d, k) loadings, with the longest result first."""
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    # A column that no axis touches has no direction, but rounding's.
    units = loadings / np.where(lengths > 1e-12 * lengths.max(), lengths, np.inf)
    turn = np.eye(loadings.shape[1])
    for _ in range(MOST_STEPS):
        turned = units @ turn
        squares = turned**2
        left, _, right = np.linalg.svd(units.T @ (turned * (squares - squares.mean(axis=0))))
        before, turn = turn, left @ right
        if np.abs(turn - before).max() < 1e-10:
            break
    if kind == "promax":
        turned = units @ turn
        target = turned * np.abs(turned) ** (PROMAX_POWER - 1)
        oblique = np.linalg.lstsq(turned, target)[0]
        # Scaled so that the factors keep a variance of 1.
        turn = turn @ (oblique * np.linalg.norm(np.linalg.pinv(oblique), axis=1))
    turned = loadings @ turn
    largest = turned[np.abs(turned).argmax(axis=0), np.arange(len(turn))]
    order = np.argsort(-np.linalg.norm(turned, axis=0), kind="stable")
    return np.asarray((turn * np.where(largest < 0, -1, 1))[:, order])

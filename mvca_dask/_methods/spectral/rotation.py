"""Varimax and promax, both with Kaiser's normalisation."""

import numpy as np

from mvca_dask._core.block import Array

ROTATIONS = ("varimax", "promax")
PROMAX_POWER = 4
MOST_STEPS = 2000
# Varimax has local optima, so small problems get several starts. One sweep of a start takes d·k²
# operations, and all the starts together may take this many: about a hundredth of a second.
MOST_STARTS = 16
SWEEP_OPERATIONS = 10**6


def rotation(loadings: Array, kind: str) -> tuple[Array, bool]:
    """Return the (k, k) matrix that rotates (d, k) loadings, and whether it has converged.

    The rotated loadings are in order of length, and the largest entry of each is positive.
    """
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    # A row of loadings that is zero but for rounding has no direction, so it is left out.
    units = loadings / np.where(lengths > 1e-12 * lengths.max(), lengths, np.inf)
    turn, converged = _varimax(units)
    if kind == "promax":
        turned = units @ turn
        target = turned * np.abs(turned) ** (PROMAX_POWER - 1)
        oblique = np.linalg.lstsq(turned, target)[0]
        # Scaled so that the factors keep a variance of 1.
        turn = turn @ (oblique * np.linalg.norm(np.linalg.pinv(oblique), axis=1))
    turned = loadings @ turn
    largest = turned[np.abs(turned).argmax(axis=0), np.arange(len(turn))]
    order = np.argsort(-np.linalg.norm(turned, axis=0), kind="stable")
    return np.asarray((turn * np.where(largest < 0, -1, 1))[:, order]), converged


def variance_shares(variances: Array, turn: Array) -> Array:
    """Divide the principal axes' variances among the rotated factors.

    Correlated factors overlap, so their own variances need not add up to the total. Each gets that
    of its counterpart in the nearest orthogonal rotation.
    """
    left, _, right = np.linalg.svd(turn)
    return np.asarray(variances @ np.square(left @ right))


def _varimax(units: Array) -> tuple[Array, bool]:
    """Maximise the variance of the squared loadings, whose rows have unit length."""
    n_columns, k = units.shape
    n_starts = min(SWEEP_OPERATIONS // (n_columns * k * k), MOST_STARTS)
    turns = np.eye(k)[None]
    if k > 2 and n_starts > 1:
        others = np.linalg.qr(np.random.default_rng(0).standard_normal((n_starts - 1, k, k)))[0]
        turns, _ = _pairwise_sweeps(units, np.concatenate([turns, others]), 1e-4)
        criteria = np.square(turns @ units.T).var(axis=2).sum(axis=1)
        turns = turns[[criteria.argmax()]]
    turns, converged = _pairwise_sweeps(units, turns, 1e-10)
    return turns[0].T, converged


def _gradient_steps(units: Array, turns: Array, tol: float) -> Array:
    """Step to the rotation nearest the gradient, until the steps converge or oscillate.

    This usual iteration costs far less than Kaiser's sweeps, but can overshoot for ever.
    """
    before = np.full(turns.shape, np.inf)
    for _ in range(MOST_STEPS):
        factors = turns @ units.T
        squares = factors**2
        gradient = (factors * (squares - squares.mean(axis=2, keepdims=True))) @ units
        left, _, right = np.linalg.svd(gradient)
        earlier, before, turns = before, turns, left @ right
        if not tol / 10 < np.abs(turns - before).max() < np.abs(turns - earlier).max():
            break
    return turns


def _pairwise_sweeps(units: Array, turns: Array, tol: float) -> tuple[Array, bool]:
    """Kaiser's method, from (s, k, k) starts with a factor in each row.

    It turns each pair of factors by the angle that is best for that pair, so the criterion never
    falls. It stops once no angle exceeds `tol`.
    """
    n_columns, k = units.shape
    turns = _gradient_steps(units, turns, tol)
    # The rotation matrix is appended as k more columns, so that it is updated with the factors.
    factors = np.concatenate([turns @ units.T, turns], axis=2)
    for _ in range(MOST_STEPS):
        largest = 0.0
        for total in range(k):
            # The pairs whose indices have one sum, modulo k, share no factor.
            first = np.flatnonzero(np.arange(k) < (total - np.arange(k)) % k)
            second = (total - first) % k
            pairs = factors[:, first] + 1j * factors[:, second]
            squares = np.square(pairs[..., :n_columns])
            # Turning by φ makes the criterion a constant plus the real part of swing·e^(−4iφ).
            swing = np.square(squares).mean(axis=2) - np.square(squares.mean(axis=2))
            # A slope that is only rounding would turn a pair with a flat criterion for ever.
            is_best = (np.abs(swing.imag) < 1e-15) & (swing.real > -1e-15)
            angles = np.where(is_best, 0, np.angle(swing) / 4)
            pairs *= np.exp(-1j * angles)[..., None]
            factors[:, first], factors[:, second] = pairs.real, pairs.imag
            largest = max(largest, np.abs(angles).max(initial=0))
        if largest <= tol:
            break
    return factors[..., n_columns:], bool(largest <= tol)

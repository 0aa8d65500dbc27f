"""How many of the axes that the Krylov solver chose for MVCA are certain to be the right ones.

The solver finds the eigenpairs of a matrix C from the largest down, but MVCA ranks them by |u·m|,
so an eigenvector that has not been found might beat those chosen. For a unit eigenvector u with
eigenvalue λ and any vector y, |u·m| = |u·(m − (C − λ)y)| ≤ ‖m − (C − λ)y‖. That length can be
computed and minimised for y in the Krylov basis. docs/proof.md has the derivation.
"""

from dataclasses import dataclass

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.tiles import tile_rows, tiles
from mvca_dask._methods.spectral import TIE

# Bounds the error of the Lanczos relation, as a share of the variance.
ROUNDING = 1e-13
# Lengths that differ by less than this share are equal.
EQUAL = 1e-9
# The search for a tighter bound ends after this many rounds, or this many intervals a Ritz value.
MOST_ROUNDS = 200
MOST_INTERVALS = 16


@dataclass(frozen=True)
class Unresolved:
    """The p Ritz pairs that have not converged. They span the rest of the mean."""

    values: Array
    #: (b, p) each pair's residual, in the coordinates of the basis's waiting rows.
    residuals: Array
    #: (p,) each pair's product with the vector that the basis began with.
    weights: Array
    #: The sum of all the eigenvalues, and the part of that which is not ‖m‖².
    trace: float
    variance: float
    #: Whether C is the N×N matrix. An axis's u·m is then its weight times √λ.
    over_rows: bool = False
    #: What float32 adds to the error of the Lanczos relation.
    rounding: float = 0.0

    def between(self, lows: Array, highs: Array) -> Array:
        """Bound |u·m| for all unit eigenvectors u whose eigenvalues are in each interval."""
        places = tiles(len(lows), tile_rows(self.residuals.nbytes + 64 * len(self.values), 1))
        lengths = [self._lengths(lows[place, None], highs[place, None]) for place in places]
        return np.asarray(np.concatenate(lengths) * (np.sqrt(highs) if self.over_rows else 1))

    def largest(self, levels: Array) -> float:
        """Bound |u·m| for all eigenvalues, tightly enough to tell which of the levels it is below.

        The intervals always cover the whole spectrum. Those that exceed a level are cut in two.
        """
        along_mean = np.abs(self.weights) * (np.sqrt(self.values) if self.over_rows else 1)
        # No bound can be less than `least`, and y = 0 gives the bound `most`.
        least, most = float(along_mean.max(initial=0)), float(np.linalg.norm(along_mean))
        if levels[levels >= least].min(initial=np.inf) >= most:
            return most
        # The bound peaks at the Ritz values, and is tightest on intervals that end there.
        edges = np.unique([0, *self.values, max(self.trace, self.values[0]) * (1 + EQUAL)])
        lows, highs, settled = edges[:-1], edges[1:], 0.0
        for _ in range(MOST_ROUNDS):
            bounds, middles = self.between(lows, highs), (lows + highs) / 2
            worst = middles[np.argsort(bounds)[-16:]]
            least = max(least, self.between(worst, worst).max())
            cut = bounds > levels[levels >= least].min(initial=np.inf)
            if not 0 < cut.sum() <= MOST_INTERVALS * len(edges):
                break
            settled = bounds[~cut].max(initial=settled)
            lows, highs = np.append(lows[cut], middles[cut]), np.append(middles[cut], highs[cut])
        return min(float(bounds.max(initial=settled)), most)

    def _lengths(self, lows: Array, highs: Array) -> Array:
        """Bound ‖m − (C − λ)y‖ over each interval, for a y of its own.

        The length is convex in λ, so it is largest at an end. Each y minimises the sum of its
        squares at the two ends. Any other would give a bound too, however inexact this solve.
        """
        values, residuals = self.values, self.residuals
        gaps = values - (lows + highs) / 2
        noise = TIE * values + ROUNDING * self.variance + self.rounding
        diagonal = gaps**2 + ((highs - lows) / 2) ** 2 + noise**2 + np.finfo(float).tiny ** 0.5
        # Woodbury's identity solves (diagonal + RᵀR)y = gaps·weights with a b×b matrix.
        y, scaled = gaps * self.weights / diagonal, residuals / diagonal[:, None]
        inner = (scaled.reshape(-1, len(values)) @ residuals.T).reshape(len(y), len(residuals), -1)
        ridge = 1 + np.finfo(float).eps * np.trace(inner, axis1=1, axis2=2)
        inner += ridge[:, None, None] * np.eye(len(residuals))
        y -= (np.linalg.solve(inner, (y @ residuals.T)[..., None]).mT @ scaled)[:, 0]
        ends = (np.linalg.norm(self.weights - (values - end) * y, axis=1) for end in (lows, highs))
        lengths = np.hypot(np.maximum(*ends), np.linalg.norm(y @ residuals.T, axis=1))
        return np.asarray(lengths + np.linalg.norm(noise * y, axis=1))


def doubts(values: Array, along_mean: Array, residuals: Array) -> Array:
    """Return how far the leading pairs' products with the mean may yet move, given their residuals.

    A Ritz vector can turn towards another by the ratio of its residual to their gap.
    """
    n_known = len(residuals)
    gaps = np.abs(values[:n_known, None] - values)
    angles = residuals[:, None] / np.maximum(gaps, residuals[:, None] + np.finfo(float).tiny)
    np.fill_diagonal(angles, 0)
    moves = angles * np.hypot(along_mean, angles * along_mean[:n_known, None])
    return np.asarray(np.linalg.norm(moves, axis=1))


def unbeaten(known: Array, doubt: Array, chosen: Array) -> Array:
    """Return lower bounds on |u·m| for the chosen axes, as far as each beats all later known ones.

    `known` is |u·m| for the converged pairs, give or take `doubt`.
    """
    levels = (known - doubt)[chosen] * (1 + EQUAL)
    highest = known + doubt
    others = np.delete(highest, chosen).max(initial=0)
    rivals = np.maximum.accumulate(np.append(highest[chosen], others)[::-1])[-2::-1]
    return np.asarray(levels[np.logical_and.accumulate(levels >= rivals)])


def count_proved(
    known: Array, doubt: Array, chosen: Array, rest: Unresolved, *, quick: bool
) -> int:
    """Return how many of the chosen axes, from the first, beat all the axes not before them.

    A `quick` count tries only to prove all the axes. If that fails, it may be too low.
    """
    levels = unbeaten(known, doubt, chosen)
    asked = levels[len(chosen) - 1 :] if quick else levels
    return int(np.logical_and.accumulate(levels >= rest.largest(asked)).sum())

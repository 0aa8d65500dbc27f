"""What a spectral solver is asked for, what it returns, and how the axes are chosen."""

from dataclasses import dataclass, field

import numpy as np

from mvca_dask._core.block import Array, State
from mvca_dask._core.rounding import standard_divisors

# By chance alone, the mean of N rows is about a standard error, σ/√N, from zero. One within this
# share of that was made so, by centring.
CENTRED = 0.01


@dataclass(frozen=True)
class Columns:
    """The total weight of the rows, and each column's mean and variance (divisor: that weight)."""

    weight: float
    mean: Array
    variance: Array
    #: The sum of the squares of the rows' weights.
    squared_weight: float

    @property
    def n_effective(self) -> float:
        """How many rows these count as: the total weight, or Kish's (Σw)²/Σw² if that is more.

        Whole weights are thus repeats, and small ones are shares, whose scale does not matter.
        """
        return self.weight * max(1.0, self.weight / (self.squared_weight or self.weight))


@dataclass(frozen=True)
class Eigenpairs:
    """Leading eigenpairs, largest first, in whatever basis the solver works in."""

    values: Array
    #: (p, basis size), one vector a row.
    vectors: Array
    #: (p,) each axis's product with the mean row. Zero for a centred problem.
    along_mean: Array

    def leading(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:count], self.along_mean[:count])


@dataclass(frozen=True)
class Problem:
    #: A count, or a share of the variance or of ‖m‖².
    n_components: int | float
    #: The most axes that the matrix has.
    most: int
    centred: bool
    scaled: bool = False
    #: Choose by mean vector value (MVCA), not by eigenvalue (PCA).
    by_mean: bool = False
    #: The relative rounding of the stored values.
    resolution: float = float(np.finfo(np.float64).eps)

    @property
    def count(self) -> int | None:
        return self.n_components if isinstance(self.n_components, int) else None

    @property
    def n_pairs(self) -> int:
        """About how many leading eigenpairs it takes. MVCA's k are commonly among the first 4k."""
        if self.count is None:
            return min(self.most // 4 + 1, 200)
        return min(self.count * (4 if self.by_mean else 1), self.most)

    def spreads(self, columns: Columns) -> Array:
        """Return the divisors of the columns: if scaled, to unit variance or unit mean square."""
        if not self.scaled:
            return np.ones(len(columns.mean))
        if self.centred:
            return standard_divisors(columns.mean, columns.variance, self.resolution)
        sizes = np.sqrt(columns.variance + columns.mean**2)
        return np.where(sizes > 0, sizes, 1.0)

    def origin_to_mean(self, columns: Columns) -> Array:
        """Return the mean row as the problem sees it: zero once centred."""
        return columns.mean / self.spreads(columns) * (not self.centred)

    def trace(self, columns: Columns) -> float:
        """Return the sum of all the eigenvalues."""
        mean = self.origin_to_mean(columns)
        return float(np.sum(columns.variance / self.spreads(columns) ** 2) + mean @ mean)

    def follows_mean(self, columns: Columns) -> bool:
        """Whether the mean chooses the axes. What rounding leaves of centred data's does not."""
        squares, total = columns.mean**2, columns.variance.sum()
        noise = max(16 * self.resolution, 1e-12) ** 2 * total
        if not self.by_mean or squares.sum() <= noise:
            return False
        # Values that were written to a few decimals are rounded far more than their type shows.
        is_small = squares.sum() <= max(CENTRED**2 / columns.n_effective, 1e-12) * total
        # Columns of a large scale must not hide another's mean.
        return bool(not is_small or (squares > 0.01 * columns.variance + noise).any())

    def choose(self, pairs: Eigenpairs, columns: Columns) -> tuple[Array, bool]:
        """Return the places of the axes to keep, and whether the pairs were enough to fill it."""
        merits, total = pairs.values[: self.most], self.trace(columns)
        order = np.arange(len(merits))
        if self.follows_mean(columns):
            merits, total = pairs.along_mean[: self.most] ** 2, float(columns.mean @ columns.mean)
            # Values that are equal but for rounding keep the order of their eigenvalues.
            order = np.argsort(-_rounded(merits), kind="stable")
        count = self.count
        if count is None:
            reached = np.cumsum(merits[order]).searchsorted(self.n_components * total * (1 - 1e-12))
            count = min(int(reached) + 1, self.most)
        return order[:count], count <= len(order)


@dataclass(frozen=True)
class Solution:
    solver: str
    columns: Columns
    #: Every eigenvalue that was computed, and the square of its axis's product with the mean.
    values: Array
    mean_values: Array
    #: The places among them of the axes kept, and those axes, (k, d).
    chosen: Array
    axes: Array
    #: (k,) ‖Av − λv‖ as a share of the largest eigenvalue.
    residuals: Array
    #: How many of the axes are known to be the right ones, and why no more are.
    n_proved: int
    shortfall: str = ""
    n_steps: int = 1
    #: The rows' weight, mean and scatter, where the solver formed them.
    memory: State = field(default_factory=dict)


def signed(axes: Array, along_mean: Array | None) -> Array:
    """Turn each axis towards the mean, or else so that its largest entry is positive."""
    sizes = np.abs(axes)
    # The first of the entries that are largest but for rounding.
    largest = (sizes >= (1 - 1e-9) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    signs = np.sign(axes[np.arange(len(axes)), largest])
    if along_mean is not None:
        signs = np.where(along_mean != 0, np.sign(along_mean), signs)
    return np.asarray(axes * signs[:, None])


def _rounded(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fractions * 2.0**30), exponents))

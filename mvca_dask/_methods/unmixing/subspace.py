"""The subspace that the mixed rows lie in, found so that background and bad pixels cannot tilt it.

Lengths and angles are those of the rows times `roots`, the square roots of the feature weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.tiles import tile_rows, tiles
from mvca_dask._methods.linear import project, randomized_svd

#: So many axes are kept past the k-th. Their eigenvalues describe the noise.
N_NOISE_AXES = 5
# A row is an outlier if it is this many times as far from the subspace as 90% of the rows are.
# The simulated PET phantom's noise grows with its signal, and stays within that.
OUTLIER_RATIO = 3.0
# A row is dim below this share of the length that 90% of the rows stay within.
DIM = 0.25
# A squared distance below this share of the row's squared length may be float32's rounding.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Subspace:
    #: The number of sources.
    k: int
    #: (d,)
    roots: Array
    #: (d, m) orthonormal. The first k span the sources.
    axes: Array
    #: A row is background if its squared length within the first k axes is no more than this,
    floor: float = 0.0
    #: and an outlier if its squared distance from them is more than this.
    ceiling: float = np.inf

    @property
    def projection(self) -> Array:
        """(d, m) the matrix that takes rows in the data's units to their scores."""
        return np.asarray(self.roots[:, None] * self.axes)

    def scores(self, rows: Rows) -> Array:
        return self.times(rows, self.axes)

    def times(self, rows: Rows, axes: Array) -> Array:
        return project(None, self.roots[:, None] * axes, Block(rows))

    def transpose_times(self, rows: Rows, scores: Array) -> Array:
        return np.asarray((weighted_sums(rows, scores) * self.roots).T)

    def squares(self, rows: Rows) -> Array:
        """Return the rows' squared lengths."""
        return np.concatenate([(tile * tile) @ self.roots**2 for _, tile in _tiles(rows)])

    def classify(self, scores: Array, squares: Array) -> tuple[Array, Array]:
        """Return which rows are mixtures, and which are outliers. The others are background."""
        within = _within(scores, self.k)
        is_outlier = squares - within > self.ceiling + ROUNDING * squares
        return (within > self.floor) & ~is_outlier, is_outlier

    def widened(self, n_kept: int, outliers: Block) -> "Subspace | None":
        """Replace the axes from `n_kept` to k by those of groups of outliers, if there are any."""
        kept = self.axes[:, :n_kept]
        squares = self.squares(outliers.rows)
        before = squares - _within(self.scores(outliers.rows), n_kept)
        # Each outlier counts by its direction alone, so the largest group wins, not the brightest.
        weights = outliers.counts / before

        def outside(vectors: Array) -> Array:
            return np.asarray(vectors - kept @ (kept.T @ vectors))

        def times(axes: Array) -> Array:
            return self.times(outliers.rows, outside(axes))

        def transpose_times(scores: Array) -> Array:
            return outside(self.transpose_times(outliers.rows, scores))

        start = times(_random_axes(self.k, self.roots).axes)
        _, added = randomized_svd(times, transpose_times, weights, start, n_iter=6)
        added = added[:, : self.k - n_kept]
        axes = np.linalg.qr(np.hstack([kept, added, self.axes[:, self.k :]]))[0]
        wider = replace(self, axes=axes)
        after = squares - _within(wider.scores(outliers.rows), self.k)
        members = after < before / OUTLIER_RATIO**2
        if members.sum() <= self.k - n_kept:
            return None
        ceiling = max(self.ceiling, OUTLIER_RATIO**2 * float(np.median(after[members])))
        return replace(wider, ceiling=ceiling)


def robust_subspace(sample: Block, k: int, roots: Array) -> Subspace:
    """Find the leading axes by subspace iteration, in which no row may count for too much.

    Step j weights down the rows that are far from the first j axes. So an outlier loses its weight
    before the step at which it could get an axis of its own, after which it would seem to fit.
    """
    rows, space = sample.rows, _random_axes(k, roots)
    squares, scores = space.squares(rows), space.scores(rows)
    counts = sample.counts * (squares > 0)
    if counts @ (saturated := _is_saturated(rows)) < counts.sum() / 2:
        counts = counts * ~saturated
    n_axes = max(k, min(k + N_NOISE_AXES, int(np.count_nonzero(roots))))
    if not counts.any():
        return replace(space, axes=space.axes[:, :n_axes])
    typical = weighted_quantile(squares, 0.9, counts)
    # Rows far brighter than the rest do not help to find the axes, but are kept if they fit them.
    counts = counts * (squares <= OUTLIER_RATIO**2 * typical)
    # Dim rows count less in the quantiles of distance, since they say little about the others.
    votes = counts * np.minimum(squares / (DIM**2 * typical), 1)
    times, transpose_times = partial(space.times, rows), partial(space.transpose_times, rows)
    for step in range(k + 4):
        distances = np.maximum(squares - _within(scores, min(step, k)), 0)
        usual = weighted_quantile(distances, 0.9, votes)
        ceiling = OUTLIER_RATIO**2 * usual + ROUNDING**2 * typical
        excess = np.maximum(distances / (ceiling + ROUNDING * squares), 1)
        weights = counts / excess if step <= k else counts * (excess == 1)
        scores, axes = randomized_svd(times, transpose_times, weights, scores, n_iter=1)
    noise = weighted_quantile(distances, 0.5, votes)
    per_axis = noise / max(int(np.count_nonzero(roots)) - k, 1)
    # Rows of pure noise are background. With a mean of zero they stay within the first bound. The
    # magnitude of noise, as in MRI, has a positive mean and needs the second. Only dim rows count.
    centred = min((np.sqrt(k) + 4) ** 2 * per_axis, (2 * DIM) ** 2 * typical)
    floor = max(centred, min(OUTLIER_RATIO**2 * noise, DIM**2 * typical))
    return Subspace(k, roots, axes[:, :n_axes], floor, ceiling)


def weighted_sums(rows: Rows, weights: Array) -> Array:
    """Return weightsᵀ @ rows in float64."""
    return np.asarray(sum(tile.T @ weights[place] for place, tile in _tiles(rows))).T


def _random_axes(k: int, roots: Array) -> Subspace:
    size = min(2 * (k + N_NOISE_AXES), len(roots))
    vectors = np.random.default_rng(0).standard_normal((len(roots), size))
    return Subspace(k, roots, np.linalg.qr(vectors)[0])


def _is_saturated(rows: Rows) -> Array:
    """Return which rows are at their own maximum in a quarter of the columns, and at least 3."""
    if sp.issparse(rows):
        owners = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
        at_top = rows.data == rows.max(axis=1).toarray().ravel()[owners]
        n_at_top = np.bincount(owners[at_top], minlength=rows.shape[0])
    else:
        n_at_top = (rows == rows.max(axis=1, keepdims=True)).sum(axis=1)
    return np.asarray(n_at_top >= max(rows.shape[1] / 4, 3))


def _within(scores: Array, n_axes: int) -> Array:
    """Return the rows' squared lengths within the first axes."""
    return np.asarray(np.vecdot(scores[:, :n_axes], scores[:, :n_axes]))


def weighted_quantile(values: Array, share: float, weights: Array) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _tiles(rows: Rows) -> Iterator[tuple[slice, Any]]:
    """Tiles keep the float64 copies of float32 rows small."""
    for place in tiles(rows.shape[0], tile_rows(8 * rows.size / rows.shape[0] + 1, most=2**16)):
        yield place, view_rows(rows, place).astype(np.float64, copy=False)

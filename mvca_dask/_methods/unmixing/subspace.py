"""The subspace that the mixed rows lie in, found so that background and bad pixels cannot turn it.

Lengths and angles are those of the rows times `roots`, the square roots of the feature weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._kernels.tiles import tile_rows, tiles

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
        """(d, m) what takes rows in the data's units to their scores."""
        return np.asarray(self.roots[:, None] * self.axes)

    def scores(self, rows: Rows) -> Array:
        vectors = self.projection
        return np.concatenate([tile @ vectors for _, tile in _tiles(rows)])

    def squares(self, rows: Rows) -> Array:
        """Return the rows' squared lengths."""
        return np.concatenate([(tile * tile) @ self.roots**2 for _, tile in _tiles(rows)])

    def classify(self, scores: Array, squares: Array) -> tuple[Array, Array]:
        """Return which rows are mixtures, and which are outliers. The others are background."""
        within = _within(scores, self.k)
        is_outlier = squares - within > self.ceiling + ROUNDING * squares
        return (within > self.floor) & ~is_outlier, is_outlier

    def spanning(self, vectors: Array) -> "Subspace":
        """Return the subspace of (m, d) vectors in the data's units, taken in their order."""
        return replace(self, axes=np.linalg.qr((vectors * self.roots).T)[0])

    def widened(self, n_kept: int, outliers: Block) -> "Subspace | None":
        """Replace the axes from `n_kept` to k by those of groups of outliers, if there are any."""
        kept = self.axes[:, :n_kept]
        squares = self.squares(outliers.rows)
        before = squares - _within(self.scores(outliers.rows), n_kept)
        # Each outlier counts by its direction alone, so the largest group wins, not the brightest.
        weights = outliers.counts / before
        own = _random_axes(self.k, self.roots)
        for _ in range(6):
            images = sums(outliers.rows, own.scores(outliers.rows) * weights[:, None]) * self.roots
            own = replace(own, axes=np.linalg.qr(np.hstack([kept, images.T]))[0][:, n_kept:])
        if not own.axes.size:
            return None
        added = _ordered(own, outliers.rows, weights)[0].axes[:, : self.k - n_kept]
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

    Step j limits each row's pull by its distance from the first j axes. So an outlier is held
    back before the step at which it could take an axis, after which it would seem to fit.
    """
    rows, space = sample.rows, _random_axes(k, roots)
    squares, scores = space.squares(rows), space.scores(rows)
    counts = sample.counts * (squares > 0)
    if counts @ (saturated := _is_saturated(rows)) < counts.sum() / 2:
        counts = counts * ~saturated
    n_axes = max(k, min(k + N_NOISE_AXES, int(np.count_nonzero(roots))))
    if not counts.any():
        return replace(space, axes=space.axes[:, :n_axes])
    typical = _quantile(squares, 0.9, counts)
    # Rows far brighter than the rest do not help to find the axes, but are kept if they fit them.
    counts = counts * (squares <= OUTLIER_RATIO**2 * typical)
    # Background says nothing of how far the other rows stray.
    votes = counts * np.minimum(squares / (DIM**2 * typical), 1)
    for step in range(k + 4):
        distances = np.maximum(squares - _within(scores, min(step, k)), 0)
        ceiling = OUTLIER_RATIO**2 * _quantile(distances, 0.9, votes) + ROUNDING**2 * typical
        excess = np.maximum(distances / (ceiling + ROUNDING * squares), 1)
        weights = counts / excess if step <= k else counts * (excess == 1)
        space = space.spanning(sums(rows, scores * weights[:, None]))
        space, scores = _ordered(space, rows, weights)
    noise = _quantile(distances, 0.5, votes)
    per_axis = noise / max(int(np.count_nonzero(roots)) - k, 1)
    # Noise of mean zero stays within the first bound. Magnitudes of noise, as in MRI, lie along a
    # flat curve, and need the second. Neither may take rows that are not dim.
    centred = min((np.sqrt(k) + 4) ** 2 * per_axis, (2 * DIM) ** 2 * typical)
    floor = max(centred, min(OUTLIER_RATIO**2 * noise, DIM**2 * typical))
    return Subspace(k, roots, space.axes[:, :n_axes], floor, ceiling)


def sums(rows: Rows, weights: Array) -> Array:
    """Return weightsᵀ @ rows in float64."""
    return np.asarray(sum(tile.T @ weights[place] for place, tile in _tiles(rows))).T


def _random_axes(k: int, roots: Array) -> Subspace:
    size = min(2 * (k + N_NOISE_AXES), len(roots))
    vectors = np.random.default_rng(0).standard_normal((len(roots), size))
    return Subspace(k, roots, np.linalg.qr(vectors)[0])


def _ordered(space: Subspace, rows: Rows, weights: Array) -> tuple[Subspace, Array]:
    """Turn the axes into the rows' principal ones, and return the scores on those too."""
    scores = space.scores(rows)
    turn = np.linalg.eigh(scores.T @ (scores * weights[:, None]))[1][:, ::-1]
    return replace(space, axes=space.axes @ turn), scores @ turn


def _is_saturated(rows: Rows) -> Array:
    """Return which rows are at their own maximum in a quarter of the columns, and in three."""
    if sp.issparse(rows):
        owners = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
        at_top = rows.data == rows.max(axis=1).toarray().ravel()[owners]
        n_at_top = np.bincount(owners[at_top], minlength=rows.shape[0])
    else:
        n_at_top = (rows == rows.max(axis=1, keepdims=True)).sum(axis=1)
    return np.asarray(n_at_top >= max(rows.shape[1] / 4, 3))


def _within(scores: Array, n_axes: int) -> Array:
    return np.asarray(np.vecdot(scores[:, :n_axes], scores[:, :n_axes]))


def _quantile(values: Array, share: float, weights: Array) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _tiles(rows: Rows) -> Iterator[tuple[slice, Any]]:
    """Tiles keep the float64 copies of float32 rows small."""
    for place in tiles(rows.shape[0], tile_rows(8 * rows.size / rows.shape[0] + 1, most=2**16)):
        yield place, view_rows(rows, place).astype(np.float64, copy=False)

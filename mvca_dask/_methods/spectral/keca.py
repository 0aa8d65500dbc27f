"""Kernel ECA: MVCA on Nyström's features, whose inner products approximate the kernel.

Let k(x) be a row's kernel values with l landmark rows, and K those among the landmarks. The row's
features are k(x)ᵀK^(−½).
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.passes import Needs
from mvca_dask._kernels.columns import Moments
from mvca_dask._kernels.tiles import (
    column_scales,
    dense,
    pairwise_squares,
    scaled_columns,
    tiles,
    unit_rows,
)
from mvca_dask._methods.linear import Centring
from mvca_dask._methods.spectral.exact import ScatterSums, tall_needs
from mvca_dask._solvers.sampling import Sample

KERNELS = ("rbf", "linear", "cosine", "precomputed")
TILE_ROWS = 512


@dataclass(frozen=True)
class Kernel:
    """A kernel between any rows and the landmarks."""

    name: str
    gamma: float
    #: (l, d) float64, dense or sparse. For a precomputed kernel, their (l,) column indices.
    landmarks: Rows
    #: (d,) the columns' weights.
    column_weights: Array

    @classmethod
    def on(
        cls, sample: Sample, name: str, gamma: float | None, column_weights: Array
    ) -> tuple["Kernel", Array]:
        """Return the kernel whose landmarks are a sample's rows, and its values among them."""
        counted = sample.block.counts > 0
        rows, weights = sample.block.rows[counted], sample.block.counts[counted]
        landmarks = sample.index[counted] if name == "precomputed" else rows.astype(np.float64)
        kernel = cls(name, gamma or 1 / rows.shape[1], landmarks, column_weights)
        if gamma is None and name == "rbf":
            kernel = replace(kernel, gamma=median_gamma(kernel._weighted(landmarks), weights))
        return kernel, kernel(rows)

    def _weighted(self, rows: Rows) -> Rows:
        return scaled_columns(rows, column_scales(self.column_weights, least=0))

    def __call__(self, rows: Rows) -> Array:
        if self.name == "precomputed":
            return dense(rows[:, self.landmarks])
        rows, landmarks = self._weighted(rows.astype(np.float64)), self._weighted(self.landmarks)
        if self.name == "rbf":
            return np.asarray(np.exp(-self.gamma * _squared_distances(rows, landmarks)))
        if self.name == "cosine":
            rows, landmarks = unit_rows(rows), unit_rows(landmarks)
        return dense(rows @ landmarks.T)

    def scores(self, coefficients: Array, block: Block) -> Array:
        """Return the kernel's values times (l, k) coefficients."""
        places = tiles(len(block), TILE_ROWS)
        return np.concatenate([self(block.rows[at]) @ coefficients for at in places])


def median_gamma(landmarks: Rows, weights: Array) -> float:
    """Return 1 over the weighted median of the squared distances between rows that differ."""
    distances = _squared_distances(landmarks, landmarks)
    # Rounding gives equal rows a small distance, in proportion to their distance from the mean.
    apart = np.triu(distances > 1e-13 * distances.mean(axis=1), 1)
    if not apart.any():
        return 1.0
    distances, shares = distances[apart], weights / weights.max()
    order = distances.argsort()
    below = np.cumsum(np.outer(shares, shares)[apart][order])
    return float(1 / distances[order[below.searchsorted((0.5 - 1e-9) * below[-1])]])


def _squared_distances(rows: Rows, landmarks: Rows) -> Array:
    # Distances are the same from any origin, and cancel least from the landmarks' mean.
    centre = landmarks.mean(axis=0)
    if not (sp.issparse(rows) or sp.issparse(landmarks)):
        return pairwise_squares(rows - centre, landmarks - centre)
    rows, landmarks = sp.csr_array(rows), sp.csr_array(landmarks)
    origin = Centring.at(centre, landmarks.power(2).mean(axis=0) - centre**2)
    return pairwise_squares(origin.shifted_whole(rows), origin.shifted_whole(landmarks))


def whitening(among_landmarks: Array) -> tuple[Array, float]:
    """Return K^(−½) on K's positive range, (l, r), and the share of K's spectrum below zero."""
    values, vectors = scipy.linalg.eigh((among_landmarks + among_landmarks.T) / 2, driver="evd")
    positive = values > len(values) * np.finfo(float).eps * np.abs(values).max()
    negative_share = -values[values < 0].sum() / (np.abs(values).sum() or 1)
    return vectors[:, positive] / np.sqrt(values[positive]), float(negative_share)


def feature_moments(kernel: Kernel, whitener: Array, block: Block) -> Moments:
    """Return the mean and the whole scatter matrix of the rows' features."""
    sums = ScatterSums(whitener.shape[1])
    for place in tiles(len(block), 2 * TILE_ROWS):
        part = block.take(place)
        sums.add(replace(part, rows=kernel.scores(whitener, part)))
    return sums.summary()


def kernel_bytes(n_rows: int, row_bytes: float, n_landmarks: int) -> int:
    """Return the memory that `Kernel.scores` takes: copies of rows, and a tile's kernel values."""
    tile = min(TILE_ROWS, n_rows)
    return int(4 * (n_landmarks + tile) * row_bytes) + 40 * tile * n_landmarks


def fit_needs(n_rows: int, row_bytes: float, n_landmarks: int) -> Needs:
    needs, kernel = tall_needs(n_landmarks), kernel_bytes(n_rows, row_bytes, n_landmarks)
    return replace(
        needs,
        task=needs.task + needs.summary + kernel,
        accumulates=False,
        driver=needs.driver + needs.summary + kernel,
        advice=f"Kernel ECA holds a few {n_landmarks}×{n_landmarks} matrices; lower n_landmarks.",
    )

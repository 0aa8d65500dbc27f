"""What a sample holds beyond noise, judged against structureless copies of it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._core.passes import Solver
from mvca_dask._methods.cluster.kmeans import KMeansMethod
from mvca_dask._methods.cluster.packed import two_nearest
from mvca_dask._solvers.old_fitting import rehearse
from mvca_dask._solvers.old_method import Schedule
from mvca_dask._solvers.sampling import Sample

# A sample must beat its copy by this factor, and by what chance adds in few rows. Set on simulated
# Gaussian, uniform, Poisson and log-normal noise of 40 to 5,000 rows and 1 to 500 columns.
MARGIN = 1.05
# An eigenvalue this many times the next one is a step in the spectrum.
STEP = 2.0
# Eigenvalues below this share of the first are rounding.
ROUNDING = 1e-12
# Up to this size, a Gram matrix is decomposed whole.
SMALL_GRAM = 256
# Clusters are judged on about so many rows, along at most so many axes.
CLUSTER_ROWS, CLUSTER_AXES = 2048, 64


class Rank(NamedTuple):
    #: How many axes about the mean stand above noise.
    centred: int
    #: The same about the origin: one more if the mean lies off those axes, but 0 if there are none.
    uncentred: int


def shuffled(block: Block, rng: np.random.Generator) -> Block:
    """Return the rows with each column permuted on its own. Sparse rows stay sparse."""
    rows = block.rows
    if not sp.issparse(rows):
        return replace(block, rows=np.ascontiguousarray(rng.permuted(rows, axis=0)), memo=None)
    columns = sp.csc_array(rows)
    sizes = np.diff(columns.indptr)
    for start, size in zip(columns.indptr[:-1][sizes > 0], sizes[sizes > 0], strict=True):
        columns.indices[start : start + size] = rng.choice(len(block), size, replace=False)
    return replace(block, rows=columns.tocsr(), memo=None)


def rank(block: Block, most: int, rng: np.random.Generator) -> Rank:
    """Count the axes that stand above noise, up to `most`, by deflated parallel analysis.

    An axis counts if its variance exceeds that of the first axis of a shuffled copy. The copy's
    columns are scaled to what the earlier axes leave, or a dominant axis would pass for noise and
    hide the rest (Dobriban and Owen, 2019).
    """
    block = block.take(np.flatnonzero(block.counts))
    (n_rows, n_columns), data = block.rows.shape, _Centred(block)
    values, axes = data.axes(most + 3, rng)
    copy = _Centred(shuffled(Block(data.rows), rng))
    own, copied = data.variances(), copy.variances()
    margin = MARGIN + 3 / np.sqrt(max(_effective_rows(block.counts), n_columns))

    def noise_after(j: int) -> float:
        squares = axes[:, :j] ** 2
        # The j axes took a share of the noise too: each column's leverage, and j of the rows.
        kept = (1 - squares.sum(axis=1)) * (1 - j / (n_rows - 1))
        left = np.maximum(own - squares @ values[:j], 0) / np.maximum(kept, 1e-9)
        scales = np.sqrt(left / np.where(copied > 0, copied, np.inf))
        return float(copy.axes(1, rng, scales)[0].max(initial=0))

    noise = ROUNDING * values.max(initial=0)
    for j in reversed(range(min(most, len(values)))):
        if _steps_down_to_floor(values, j, margin) and j < n_columns / 2:
            break  # Shuffling would not show these axes if each were a single column.
        # The noise only grows as j falls, so most axes are ruled out by its last value.
        if values[j] > margin * noise:
            noise = noise_after(j)
            if values[j] > margin * noise:
                break
    else:
        return Rank(0, 0)
    off_axes = data.mean - axes[:, : j + 1] @ (data.mean @ axes[:, : j + 1])
    next_value = values[j + 1] if j + 1 < len(values) else 0
    is_off = off_axes @ off_axes > max(STEP * next_value, ROUNDING * data.mean @ data.mean)
    return Rank(j + 1, j + 1 + bool(is_off))


def _steps_down_to_floor(values: Array, j: int, margin: float) -> bool:
    floor = values[j + 1 : j + 4]
    if len(floor) < 2 or floor[-1] <= ROUNDING * values[0]:
        return False
    return bool(values[j] > STEP * margin * floor[0] and floor[0] < margin**2 * floor[-1])


def steps(eigenvalues: Array, count: int) -> Array:
    """Return the logarithm of the ratio of each of the leading eigenvalues to the next."""
    leading = np.zeros(count + 1)
    leading[: len(eigenvalues)] = np.sort(eigenvalues)[::-1][: count + 1]
    return -np.diff(np.log(np.maximum(leading, ROUNDING * (leading[0] or 1))))


def are_clusters(sample: Block, models: list[Array], rng: np.random.Generator) -> Solver[Array]:
    """Return whether each set of centres divides the rows more tightly than it would divide noise.

    This is the gap statistic (Tibshirani, Walther and Hastie, 2001), along the k leading axes. The
    copy is uniform, which of all shapes with one mode is the easiest to divide. It has the sample's
    variance along each axis, so that correlation alone does not pass for clusters.
    """
    some = _of_every_cluster(sample, max(models, key=len), rng)
    data = _Centred(some)
    variances, axes = data.axes(min(max(map(len, models)), CLUSTER_AXES), rng)
    scores = some.rows @ axes - data.mean @ axes
    shares, n_rows = data.roots**2, _effective_rows(some.counts)
    found = np.zeros(len(models), bool)
    for place, centres in enumerate(models):
        if (k := len(centres)) == 1 or not variances.any():
            continue
        labels, leading = two_nearest(some.rows, centres)[0], scores[:, :k]
        members = sp.csr_array((shares, (labels, np.arange(len(some)))), (k, len(some)))
        means = members @ leading / np.maximum(members.sum(axis=1), 1e-300)[:, None]
        within = shares @ np.square(leading - means[labels]).sum(axis=1)
        copy = rng.random((max(round(n_rows), 2 * k), leading.shape[1]))
        copy *= np.sqrt(variances[:k]) / copy.std(axis=0)
        by_chance = yield from within_variance(Block(copy), k, rng)
        found[place] = within * MARGIN * np.exp(2 / np.sqrt(n_rows)) < by_chance
    return found


def within_variance(block: Block, k: int, rng: np.random.Generator) -> Solver[float]:
    """Return the mean squared distance to the centres of a quick k-means."""
    method, schedule = KMeansMethod(k, "k-means++"), Schedule(2, 1e-3, 20, len(block))
    sample = Sample(block, np.arange(len(block)), whole=True)
    best = yield from rehearse(method, schedule, sample, method.starts(block, rng, schedule.n_init))
    assert best.run is not None
    return best.run.totals.objective / best.run.totals.weight


def _of_every_cluster(sample: Block, centres: Array, rng: np.random.Generator) -> Block:
    """Return fewer rows, weighted to stand for the sample, that leave no rare cluster out."""
    labels, counts = two_nearest(sample.rows, centres)[0], sample.counts
    sizes = np.bincount(labels, counts > 0)[labels]
    chances = np.maximum(CLUSTER_ROWS / np.count_nonzero(counts), 16 / np.maximum(sizes, 1))
    kept = np.flatnonzero((rng.random(len(sample)) < chances) & (counts > 0))
    return Block(sample.rows[kept], weights=counts[kept] / np.minimum(chances[kept], 1))


def _effective_rows(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


class _Centred:
    """The matrix diag(roots)·(X − mean), whose Gram matrix is the covariance. Sparse X stays so."""

    def __init__(self, block: Block) -> None:
        shares = block.counts / block.counts.sum()
        self.roots, self.mean = np.sqrt(shares), shares @ block.rows
        # The matrix is rows − outer(roots, offset).
        if sp.issparse(block.rows):
            self.rows: Rows = sp.csr_array(sp.diags_array(self.roots) @ block.rows)
            self.offset = self.mean
        else:
            self.rows = block.rows - self.mean
            self.rows[:, np.ptp(block.rows, axis=0) == 0] = 0
            self.rows *= self.roots[:, None]
            self.offset = np.zeros_like(self.mean)

    def variances(self) -> Array:
        return np.asarray(np.maximum((self.rows**2).sum(axis=0) - self.offset**2, 0))

    def axes(
        self, count: int, rng: np.random.Generator, scales: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the leading variances and their (d, count) axes, with the columns scaled."""
        (n_rows, n_columns), rows, roots = self.rows.shape, self.rows, self.roots
        factors = np.ones(n_columns) if scales is None else scales
        count = min(count, n_rows - 1, n_columns)
        if not count or not (self.variances() * factors).any():
            return np.zeros(0), np.zeros((n_columns, 0))

        def forward(V: Array) -> Array:
            V = factors[:, None] * V
            return np.asarray(rows @ V - np.outer(roots, self.offset @ V))

        def back(U: Array) -> Array:
            return np.asarray(factors[:, None] * (rows.T @ U - np.outer(self.offset, roots @ U)))

        size, wide = min(n_rows, n_columns), n_rows < n_columns

        def gram(V: Array) -> Array:
            V = V.reshape(size, -1)
            return forward(back(V)) if wide else back(forward(V))

        if size <= max(SMALL_GRAM, 3 * count):
            parts = np.array_split(np.eye(size), size // 16 + 1, axis=1)
            values, vectors = np.linalg.eigh(np.hstack([gram(part) for part in parts]))
        else:
            operator = LinearOperator((size, size), gram, dtype=np.float64)
            values, vectors = eigsh(operator, count, v0=rng.standard_normal(size), tol=1e-3)
        order = np.argsort(-values)[:count]
        axes = np.linalg.qr(back(vectors[:, order]))[0] if wide else vectors[:, order]
        return np.maximum(values[order], 0), axes

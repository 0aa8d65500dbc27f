"""Choosing the number of clusters or components, k: criteria, elbows, and tests against noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator, eigsh

from mvca_dask._core.block import Array, Block, Rows, State
from mvca_dask._kernels.columns import column_moments
from mvca_dask._kernels.tiles import dense, tiles
from mvca_dask._methods.agreement import shuffled
from mvca_dask._methods.cluster.kmeans import KMeansMethod
from mvca_dask._methods.cluster.packed import squared_distances, two_nearest
from mvca_dask._methods.nmf import Objective
from mvca_dask._methods.nmf.scoring import FactorSums, Scorer
from mvca_dask._solvers.fitting import fit_sample
from mvca_dask._solvers.method import Method, Schedule
from mvca_dask._solvers.sampling import Sample, uniform_by_index

# Tests against noise, and the fits that measure stability, use about so many rows.
SUBSAMPLE_ROWS = 4096
SILHOUETTE_ROWS = 2000
# The gap statistic uses about so many rows, along at most so many axes.
GAP_ROWS, GAP_AXES = 2048, 64
# A Xie–Beni index within this factor of the least is tied with it.
TIED = 1.1
# Above this, the index is no guide. In many columns even distinct clusters spread as far as they
# lie apart, and it favours too few: five simulated blobs in 20 columns score 0.9 at k=4.
COMPACT = 0.5
# Cross-validation holds out this share of the rows, and splits the columns into so many folds.
HELD_OUT_ROWS, N_FOLDS = 0.25, 5
# With more held-out rows than this, each hides one fold of its columns, not each fold in turn.
MANY_ROWS = 20_000
# Of the held-out errors within this factor of the least, the one with the fewest components wins.
CLOSE_ENOUGH = 1.01
# The least of `bends` that counts as an elbow: of any curve, and of the held-out error. On the
# Samson and Reuters data, the held-out error bends by under 0.15.
LEAST_BEND, CLEAR_BEND = 0.05, 0.3
# A factorisation looks so far past the largest k for axes above noise: in real data they go on.
AXES_BEYOND = 12
# A sample must beat its noise copy by this factor, plus a term that shrinks as the sample grows.
# Set on simulated Gaussian, uniform, Poisson and log-normal noise of 40 to 5,000 rows and 1 to 500
# columns.
MARGIN = 1.05
# An eigenvalue this many times the next one is a step in the spectrum.
STEP = 2.0
# Eigenvalues below this share of the first are rounding error.
ROUNDING = 1e-12
# Up to this size a Gram matrix is formed and decomposed. Beyond it, ARPACK finds the leading part.
SMALL_GRAM = 256


def subsample(sample: Block, k: int, rng: np.random.Generator) -> Block:
    """Return enough rows of non-zero weight to judge k components by."""
    usable = np.flatnonzero(sample.counts)
    return sample.take(np.sort(rng.permutation(usable)[: max(SUBSAMPLE_ROWS, 4 * k)]))


def halves(sample: Sample, least: int, rng: np.random.Generator) -> list[Sample]:
    """Return two pairs of disjoint random subsets of at least `least` rows, or else none."""
    usable = np.flatnonzero(sample.block.counts)
    size = min(len(usable) // 2, max(SUBSAMPLE_ROWS, 32 * least))
    if size < least:
        return []
    pairs = [np.sort(rng.permutation(usable)[: 2 * size].reshape(2, size)) for _ in range(2)]
    return [Sample(sample.block.take(i), sample.index[i], whole=False) for i in np.vstack(pairs)]


def with_neighbours(ks: list[int], most: int) -> list[int]:
    """Add the k beyond each end of the range, without which an elbow at that end cannot show."""
    return sorted({*ks, *(k for k in (ks[0] - 1, ks[-1] + 1) if 1 <= k <= most)})


def cluster_sums(method: Method, model: State, block: Block) -> Array:
    """Return the rows' weight, the objective and the sum of squared memberships (0 for k-means)."""
    totals = method.summarise(model, replace(block, memo=None))
    return np.array([block.counts.sum(), totals.objective, totals.sums.get("sharpness", 0.0)])


def is_held_out(index: Array, seed: int) -> Array:
    """Choose rows by their index in the matrix, so that chunking does not change the choice."""
    return uniform_by_index(index, seed) <= HELD_OUT_ROWS


def held_out_sums(seed: int, n_rows: int, objective: Objective, H: Array, block: Block) -> Array:
    """Return the weight of the held-out rows, and the loss on entries that no fit has seen.

    This is Owen and Perry's bi-cross-validation. H was fitted without these rows, and each row's
    W is solved without the columns on which it is then judged.
    """
    weights = objective.column_weights(H.shape[1])
    counted = np.flatnonzero(weights)
    folds = np.full(len(weights), -1)
    folds[counted] = np.random.default_rng(seed).permutation(len(counted)) % N_FOLDS
    index = np.arange(block.start, block.stop)
    held = is_held_out(index, seed)
    one_fold_each = n_rows * HELD_OUT_ROWS > MANY_ROWS
    loss = 0.0
    for fold in range(min(N_FOLDS, len(counted))):
        rows = block.take(np.flatnonzero(held & ((index % N_FOLDS == fold) | (not one_fold_each))))
        if len(rows):
            seen = replace(objective, feature_weight=weights * (folds != fold))
            hidden = replace(objective, feature_weight=weights * (folds == fold))
            sums = FactorSums(hidden, H)
            sums.add(rows, given=Scorer(seen, H)(rows))
            loss += sums.summary().sums["error"]
    return np.array([block.counts[held].sum(), loss * (N_FOLDS if one_fold_each else 1)])


def silhouette(sample: Block, centres: Array, rng: np.random.Generator) -> float:
    """Return the mean silhouette of some rows of the sample, or NaN for a single cluster.

    A row's is (b − a)/max(a, b), where a is its mean distance to the other rows of its cluster and
    b its mean distance to the rows of the nearest other cluster.
    """
    some = sample.take(np.sort(rng.permutation(len(sample))[:SILHOUETTE_ROWS]))
    labels, counts = two_nearest(some.rows, centres)[0], some.counts
    # Renumber the clusters, leaving out those with none of these rows.
    labels = np.unique(labels, return_inverse=True)[1]
    members = sp.csr_array((counts, (np.arange(len(some)), labels)))
    sizes = members.sum(axis=0)
    if np.count_nonzero(sizes) < 2:
        return float("nan")
    sums = np.zeros(members.shape)
    for place in tiles(len(some), max(1, min(128, 2**18 // centres.shape[1]))):
        sums += np.sqrt(squared_distances(some.rows, dense(some.rows[place]))) @ members[place]
    own = np.arange(len(some)), labels
    others = sizes[labels] - counts
    inside = sums[own] / np.where(others > 0, others, 1)
    means = np.where(sizes > 0, sums / np.where(sizes > 0, sizes, 1), np.inf)
    means[own] = np.inf
    outside = means.min(axis=1)
    widths = (outside - inside) / np.maximum(np.maximum(inside, outside), np.finfo(float).tiny)
    return float(np.average(widths * (others > 0), weights=counts))


def xie_beni(mean_objective: float, centres: Array) -> float:
    """Return the objective per row over the least squared distance between centres."""
    separation = float(two_nearest(centres, centres)[2].min())
    if len(centres) == 1:
        return float("nan")
    return mean_objective / separation if separation else float("inf")


def are_clusters(sample: Block, models: list[Array], rng: np.random.Generator) -> Array:
    """Return whether each set of centres divides the rows more tightly than it would divide noise.

    This is the gap statistic (Tibshirani, Walther and Hastie, 2001), along the k leading axes. The
    noise is uniform, which of all unimodal shapes is the easiest to divide. It has the sample's
    variance along each axis, so that correlation alone does not pass for clusters.
    """
    # Take a reweighted subsample with about 16 rows or more of every cluster, however rare.
    labels, counts = two_nearest(sample.rows, max(models, key=len))[0], sample.counts
    sizes = np.bincount(labels, counts > 0)[labels]
    chances = np.maximum(GAP_ROWS / np.count_nonzero(counts), 16 / np.maximum(sizes, 1))
    kept = np.flatnonzero((rng.random(len(sample)) < chances) & (counts > 0))
    some = Block(sample.rows[kept], weights=counts[kept] / np.minimum(chances[kept], 1))

    data = _Centred(some)
    variances, axes = data.axes(min(max(map(len, models)), GAP_AXES), rng)
    scores = some.rows @ axes - data.mean @ axes
    shares, n_rows = some.counts / some.counts.sum(), _effective_rows(some.counts)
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
        by_chance = _within_variance(Block(copy), k, rng)
        found[place] = within * MARGIN * np.exp(2 / np.sqrt(n_rows)) < by_chance
    return found


def kmeans_elbow(
    ks: list[int], sample: Block, rng: np.random.Generator
) -> tuple[list[float], Array]:
    """Return the within-cluster variance of a quick k-means at each k, and its `bends`."""
    rows = subsample(sample, ks[-1], rng)
    variances = {k: _within_variance(rows, k, rng) for k in with_neighbours(ks, len(rows))}
    return [variances[k] for k in ks], bends(list(variances), np.array([*variances.values()]), ks)


def _within_variance(block: Block, k: int, rng: np.random.Generator) -> float:
    """Return the mean squared distance to the centres of a quick k-means."""
    method, schedule = KMeansMethod(k, "k-means++"), Schedule(2, 1e-3, 20, len(block))
    sample = Sample(block, np.arange(len(block)), whole=True)
    starts = [method.seeded(block, rng) for _ in range(schedule.n_init)]
    best = fit_sample(method, schedule, sample, starts)
    assert best.run is not None
    return best.run.totals.objective / best.run.totals.weight


def bends(ks: Sequence[int], errors: Array, eligible: Sequence[int]) -> Array:
    """Return the increase in the slope of log(errors) at each eligible k, or −inf at an end.

    The elbow of the curve is where this is largest.
    """
    floor = max(1e-12 * errors.max(), np.finfo(float).tiny)
    slopes = np.diff(np.log(np.maximum(errors, floor))) / np.diff(ks)
    found = dict(zip(ks[1:-1], np.diff(slopes), strict=True))
    return np.array([found.get(k, -np.inf) for k in eligible])


def is_sharp(bends: Array) -> bool:
    """Whether the largest bend counts as an elbow, and is well ahead of the next."""
    *_, second, first = np.sort(np.append(bends, 0))
    return bool(first > max(LEAST_BEND, 1.5 * second))


def enough_factors(ks: list[int], errors: Array, rank: int) -> int | None:
    """Choose k from the held-out errors and the number of centred axes above noise, `rank`.

    Mixtures of k sources have the rank k, or k − 1 if their shares sum to 1. If every k leaves more
    than noise, as on most real data, choose a clear elbow or else None.
    """
    # The second term is for data without noise, where the least errors are only the solver's.
    enough = int((errors <= CLOSE_ENOUGH * errors.min() + 1e-3 * errors.max()).argmax())
    if ks[enough] >= rank:
        return ks[enough]
    # Where noise is most of the error, as in sparse counts, a real source gains less than 1%.
    if (least := ks[errors.argmin()]) in (rank, rank + 1):
        return int(least)
    found = bends(ks, np.minimum.accumulate(errors), ks)
    k = ks[found.argmax()]
    # An elbow at 2 shows only that the first centred axis dominates, as it usually does.
    return int(k) if k > 2 and found.max() > CLEAR_BEND and is_sharp(found) else None


def shared_span(first: Array, second: Array) -> float:
    """Return the mean squared cosine of the angles between the spans of two sets of columns."""
    bases = [np.linalg.qr(scores)[0] for scores in (first, second)]
    return float(np.square(bases[0].T @ bases[1]).sum() / first.shape[1])


def rank_above_noise(block: Block, most: int, rng: np.random.Generator) -> tuple[int, int]:
    """Count the axes that stand above noise, up to `most`, about the mean and about the origin.

    An axis counts if its variance exceeds that of the first axis of a shuffled copy. The copy's
    columns are scaled to what the earlier axes leave, or a dominant axis would pass for noise and
    hide the rest (deflated parallel analysis: Dobriban and Owen, 2019). The second count is one
    more if the mean lies off those axes.
    """
    block = block.take(np.flatnonzero(block.counts))
    (n_rows, n_columns), data = block.rows.shape, _Centred(block)
    values, axes = data.axes(most + 3, rng)
    copy = _Centred(shuffled(Block(data.rows), rng))
    own, copied = data.variances, copy.variances
    margin = MARGIN + 3 / np.sqrt(max(_effective_rows(block.counts), n_columns))

    def noise_after(j: int) -> float:
        """Return the largest eigenvalue of noise with the variances that the first j axes leave."""
        squares = axes[:, :j] ** 2
        # Removing j axes also removes noise: from each column a share equal to its leverage, and
        # j of the n − 1 degrees of freedom. Dividing by what is kept undoes that.
        kept = (1 - squares.sum(axis=1)) * (1 - j / (n_rows - 1))
        left = np.maximum(own - squares @ values[:j], 0) / np.maximum(kept, 1e-9)
        scales = np.sqrt(left / np.where(copied > 0, copied, np.inf))
        return float(copy.axes(1, rng, scales)[0].max(initial=0))

    noise = ROUNDING * values.max(initial=0)
    # Find the last axis that stands above noise.
    for j in reversed(range(min(most, len(values)))):
        # Shuffling cannot show axes that are single columns, but a step down to a level floor does.
        floor = values[j + 1 : j + 4]
        if len(floor) > 1 and floor[-1] > ROUNDING * values[0] and j < n_columns / 2:
            is_level = floor[0] < margin**2 * floor[-1]
            if is_level and values[j] > STEP * margin * floor[0]:
                break
        # The noise level only grows as j falls, so compute it anew only if the last one is beaten.
        if values[j] > margin * noise:
            noise = noise_after(j)
            if values[j] > margin * noise:
                break
    else:
        return 0, 0
    off_axes = data.mean - axes[:, : j + 1] @ (data.mean @ axes[:, : j + 1])
    next_value = values[j + 1] if j + 1 < len(values) else 0
    is_off = off_axes @ off_axes > max(STEP * next_value, ROUNDING * data.mean @ data.mean)
    return j + 1, j + 1 + bool(is_off)


def log_steps(eigenvalues: Array, count: int) -> Array:
    """Return the logarithm of the ratio of each of the leading eigenvalues to the next."""
    leading = np.zeros(count + 1)
    leading[: len(eigenvalues)] = np.sort(eigenvalues)[::-1][: count + 1]
    return -np.diff(np.log(np.maximum(leading, ROUNDING * (leading[0] or 1))))


def count_before_step(log_ratios: Array) -> int:
    """Return how many eigenvalues precede the largest of their `log_steps`, or 0 if none is a STEP.

    The first step is ignored, because a kernel's first eigenvalue always stands alone.
    """
    later = log_ratios[1:]
    return int(later.argmax()) + 2 if later.max(initial=0) > np.log(STEP) else 0


def _effective_rows(weights: Array) -> float:
    """Return Kish's effective sample size, (Σw)²/Σw²."""
    return float(weights.sum() ** 2 / (weights @ weights))


class _Centred:
    """A = diag(√w)·(X − mean), with weights w that sum to 1, so that AᵀA is the covariance.

    It is an operator, so that sparse rows stay sparse.
    """

    def __init__(self, block: Block) -> None:
        moments = column_moments(block)
        self.mean, self.variances = moments.mean, moments.variance
        roots = np.sqrt(block.counts / moments.weight)[:, None]
        if sp.issparse(block.rows):
            self.rows: Rows = sp.csr_array(block.rows * roots)
            offset = aslinearoperator(roots) @ aslinearoperator(self.mean[None])
            self.operator = aslinearoperator(self.rows) - offset
        else:
            self.rows = block.rows - self.mean
            self.rows *= roots
            self.operator = aslinearoperator(self.rows)

    def axes(self, count: int, rng: np.random.Generator, scales: Any = 1.0) -> tuple[Array, Array]:
        """Return the leading eigenvalues and (d, count) eigenvectors of BᵀB, B = A·diag(scales)."""
        n_rows, n_columns = self.rows.shape
        count = min(count, n_rows - 1, n_columns)
        if not count or not (self.variances * scales).any():
            return np.zeros(0), np.zeros((n_columns, 0))
        B = self.operator @ aslinearoperator(sp.diags_array(scales * np.ones(n_columns)))
        size, wide = min(n_rows, n_columns), n_rows < n_columns
        gram = B @ B.T if wide else B.T @ B
        if size <= max(SMALL_GRAM, 3 * count):
            parts = np.array_split(np.eye(size), size // 16 + 1, axis=1)
            values, vectors = np.linalg.eigh(np.hstack([gram @ part for part in parts]))
        else:
            values, vectors = eigsh(gram, count, v0=rng.standard_normal(size), tol=1e-3)
        order = np.argsort(-values)[:count]
        axes = np.linalg.qr(B.T @ vectors[:, order])[0] if wide else vectors[:, order]
        return np.maximum(values[order], 0), axes

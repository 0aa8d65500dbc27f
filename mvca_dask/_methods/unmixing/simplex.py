"""The sources as the corners of the cloud of rows, once those are projected on k axes.

There are three estimates. An *anchor* is the mean of a few extreme rows, a *purified* source the
mean of all the nearly pure rows, and `least_simplex` gives the smallest simplex around the cloud.
A `Survey` is what one pass keeps of the rows for these, in memory that does not grow with them.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from mvca_dask._core.block import Array, Block, State
from mvca_dask._methods import nnls
from mvca_dask._methods.unmixing.subspace import Subspace, weighted_quantile, weighted_sums
from mvca_dask._solvers.sampling import WorstRows, largest, uniform_by_index

# An anchor is the mean of this share of the rows, and of at least so many where noise calls for it.
ANCHOR_SHARE, FEWEST_AVERAGED = 1e-3, 8
# A row counts as pure if it is this much of one source.
PURITY = 0.85
# The most rounds of purifying, and the most points that `least_simplex` uses.
MOST_ROUNDS, MOST_POINTS = 50, 20_000
# Only rows near a face decide the smallest simplex, and only those at a tip of the cloud an anchor.
# So a survey draws them this much more often.
FACE_ODDS, TIP_ODDS = 8.0, 128.0


class Cloud(NamedTuple):
    #: (n, k) the rows, and (n,) their weights.
    points: Array
    counts: Array
    #: The rows' RMS along the first axis that was left out.
    noise: float


class Purest(NamedTuple):
    #: (k, k) the sources, as anchors and purified.
    anchors: Array
    purified: Array
    #: (k, k) in each column, the direction in which an anchor's rows are the most extreme.
    directions: Array


def shares_of(points: Array, sources: Array) -> Array:
    """Return each point's shares of the sources, once those have unit length."""
    units = sources / np.maximum(np.linalg.norm(sources, axis=1, keepdims=True), 1e-300)
    amounts = nnls.solve(nnls.pack(units @ units.T), points @ units.T)
    return np.asarray(amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1e-300))


def is_pure(points: Array, sources: Array) -> Array:
    return shares_of(points, sources) >= PURITY


def lifted(cloud: Cloud) -> Array:
    """Return the points with a constant column beside them, projected anew on k axes.

    A dark source, which is near the origin among the points, stands out there.
    """
    shares = cloud.counts / cloud.counts.sum()
    size = np.sqrt(shares @ np.vecdot(cloud.points, cloud.points))
    points = np.column_stack([cloud.points, np.full(len(shares), size)])
    return np.asarray(points @ np.linalg.eigh(points.T @ (points * shares[:, None]))[1][:, 1:])


def purest(cloud: Cloud, coordinates: Array) -> Purest:
    """Return the anchors that are extreme in these coordinates, and the sources purified."""
    weights, reaches = anchors(cloud, coordinates)
    extreme = weights.T @ cloud.points
    # Make each source the mean of its nearly pure rows, and repeat.
    for _ in range(MOST_ROUNDS):
        members = is_pure(cloud.points, weights.T @ cloud.points) * cloud.counts[:, None]
        sizes = members.sum(axis=0)
        before, weights = weights, np.where(sizes > 0, members / np.maximum(sizes, 1e-300), weights)
        if np.array_equal(before, weights):
            break
    pure = weights.T @ cloud.points
    # An anchor that is a mixture of the purified sources is extreme only in being dim: replace it.
    extreme = np.where(shares_of(extreme, pure).diagonal()[:, None] > 0.7, extreme, pure)
    # The coordinates are an affine function of the points, so this regression is exact.
    directions = np.linalg.lstsq(cloud.points - cloud.points.mean(axis=0), reaches)[0]
    return Purest(extreme, pure, directions)


def anchors(cloud: Cloud, coordinates: Array) -> tuple[Array, Array]:
    """Smoothed successive projection (Nadisic, Gillis and Kervazo).

    Return each row's weight in each anchor, and its score in that anchor's direction, both (n, k).
    """
    left, counts = coordinates.copy(), cloud.counts
    weights, reaches = np.zeros((2, *left.shape))
    wanted = max(ANCHOR_SHARE * counts.sum(), FEWEST_AVERAGED * min(counts[counts > 0].min(), 1))
    for source in range(left.shape[1]):
        lengths = np.vecdot(left, left) * (counts > 0)
        farthest = lengths.argmax()
        along = left @ left[farthest] / (np.sqrt(lengths.max()) or 1)
        # Averaging is for noise, so rows that are plainly less pure take no part.
        near = counts * (along >= along[farthest] - 6 * cloud.noise - 1e-9 * np.abs(along).max())
        order = np.argsort(-along, kind="stable")
        taken = np.diff(np.minimum(np.cumsum(near[order]), wanted), prepend=0)
        weights[order, source], reaches[:, source] = taken / taken.sum(), along
        direction = weights[:, source] @ left
        left -= np.outer(left @ direction, direction / (direction @ direction or 1))
    return weights, reaches


def outside(cloud: Cloud, sources: Array) -> float:
    """Return how far 2% of the rows lie outside the sources, beyond noise, as a share of a row."""
    inverse = np.linalg.pinv(sources)
    amounts = cloud.points @ inverse
    beyond = (-amounts - 3 * cloud.noise * np.linalg.norm(inverse, axis=0)).max(axis=1)
    beyond /= np.maximum(np.abs(amounts).sum(axis=1), 1e-300)
    return weighted_quantile(beyond, 0.98, cloud.counts)


def is_near_face(points: Array, sources: Array) -> Array:
    """Return which points have almost none of each source, as 5% would in an even spread."""
    amounts = points @ np.linalg.pinv(sources)
    return np.asarray(amounts < 0.05 / len(sources) * amounts.sum(axis=1, keepdims=True))


def least_simplex(cloud: Cloud, start: Array) -> Array:
    """Return the likeliest sources for rows that fill their simplex evenly, and then get noise.

    A row's density is the inverse of the volume, times the chance for each face that noise took it
    no farther out. So the noise sets how tightly the simplex fits, and no penalty has to be chosen.
    """
    k, step = len(start), len(cloud.points) // MOST_POINTS + 1
    points, counts = cloud.points[::step], cloud.counts[::step]
    # Rows are brought to one plane, since their brightness says nothing of their mixture.
    normal = np.linalg.lstsq(points * np.sqrt(counts)[:, None], np.sqrt(counts))[0]
    sizes, heights = points @ normal, start @ normal
    usable = (sizes > 0.05) & (counts > 0)
    if k == 1 or (heights <= 0).any() or np.linalg.cond(start) > 1e10:
        return start
    # In these coordinates the start is the identity, and a row's shares sum to 1.
    basis = np.linalg.inv(start / heights[:, None])
    shares, sizes = points[usable] @ basis / sizes[usable, None], sizes[usable, None]
    counts = counts[usable] / counts[usable].sum()

    def completed(free: Array) -> Array:
        """Return the change of coordinates, whose rows sum to 1, from its free entries."""
        columns = free.reshape(k, k - 1)
        return np.column_stack([columns, 1 - columns.sum(axis=1)])

    def cost(free: Array, noise: float) -> tuple[float, Array]:
        """Return the negative log-likelihood, and its gradient."""
        change = completed(free)
        faces = basis @ change
        lengths = np.linalg.norm(faces, axis=0)
        depths = shares @ change * sizes / (noise * lengths)
        near = depths < 6
        logs, slopes = np.zeros((2, *depths.shape))
        logs[near] = scipy.special.log_ndtr(depths[near])
        slopes[near] = np.sqrt(2 / np.pi) / scipy.special.erfcx(-depths[near] / np.sqrt(2))
        slopes *= counts[:, None]
        gradient = np.linalg.inv(change).T + shares.T @ (slopes * sizes) / (noise * lengths)
        gradient -= basis.T @ faces * ((slopes * depths).sum(axis=0) / lengths**2)
        value = np.linalg.slogdet(change)[1] + (counts @ logs).sum()
        return -value, (gradient[:, -1:] - gradient[:, :-1]).ravel()

    # A sharp boundary has many optima, so start with more noise, and lower it in steps.
    scale, free = 1 / np.linalg.norm(basis, axis=0).max(), np.eye(k, k - 1).ravel()
    least = max(cloud.noise, 1e-4 * scale)
    for noise in np.geomspace(max(0.03 * scale, least), least, 4):
        free = scipy.optimize.minimize(cost, free, (noise,), "L-BFGS-B", jac=True).x
    return np.asarray(np.linalg.inv(basis @ completed(free)))


def n_extreme(n_random: int, k: int) -> int:
    """Return how many of the most extreme rows are kept at either end of each direction."""
    return min(max(n_random // (2 * k), 16), 128)


@dataclass(frozen=True)
class PointSample:
    """Projected rows: a random sample by priority, and the most extreme in some directions."""

    #: (n, m) the scores, and (n,) the rows' weights.
    scores: Array
    counts: Array
    #: (n,) how much more often a row is drawn than by its weight, and weight × odds / uniform.
    odds: Array
    priorities: Array
    #: (k, k) a direction in each column.
    directions: Array
    n_random: int

    def __add__(self, other: "PointSample") -> "PointSample":
        names = "scores", "counts", "odds", "priorities"
        joined: Any = {n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in names}
        return replace(self, **joined).thinned()

    def thinned(self) -> "PointSample":
        if len(self.counts) <= self.n_random:
            return self
        keep = self._is_extreme()
        keep[largest(self.priorities, self.n_random + 1)] = True
        kept = self.scores[keep], self.counts[keep], self.odds[keep], self.priorities[keep]
        return PointSample(*kept, self.directions, self.n_random)

    def weights(self) -> Array:
        """Return weights by which the points stand for all the rows, as in priority sampling."""
        if len(self.counts) <= self.n_random:
            return self.counts
        least = self.priorities[largest(self.priorities, self.n_random + 1)[-1]]
        drawn = np.maximum(self.counts, least / self.odds) * (self.priorities > least)
        return np.where(self._is_extreme(), self.counts, drawn)

    def _is_extreme(self) -> Array:
        found = np.zeros(len(self.counts), bool)
        count = n_extreme(self.n_random, len(self.directions))
        for direction in self.directions.T:
            along = self.scores[:, : len(direction)] @ direction
            found[largest(along, count)] = found[largest(-along, count)] = True
        return found


@dataclass(frozen=True)
class Survey:
    """Sums over the rows X that are mixtures, with weights C and scores P."""

    weight: float
    #: The weighted sum of their squared lengths.
    squares: float
    #: (m, m) PᵀCP and (m, d) PᵀCX.
    gram: Array
    products: Array
    #: (k, d) the sum of each source's nearly pure rows, and (k,) their weight.
    pure_sums: Array
    pure_weights: Array
    points: PointSample
    #: A random few of the outliers, among which there may be a rare source.
    outliers: WorstRows

    @classmethod
    def of(
        cls, block: Block, space: Subspace, model: State | None, n_points: int, n_outliers: int
    ) -> "Survey":
        """Survey a block. The model so far, if any, says which rows to draw more often."""
        k, scores, squares = space.k, space.scores(block.rows), space.squares(block.rows)
        is_mixture, is_outlier = space.classify(scores, squares)
        counts = block.counts * is_mixture
        priorities = block.counts / uniform_by_index(np.arange(block.start, block.stop), 0)
        directions, pure, odds = np.eye(k), np.zeros((len(block), k)), np.ones(len(block))
        if model is not None:
            sources = model["H"] @ space.projection[:, :k]
            # A row's amount of a source is largest at that corner, and negative outside a face.
            directions = np.linalg.pinv(sources)
            pure = is_pure(scores[:, :k], sources) * counts[:, None]
            odds[is_near_face(scores[:, :k], sources).any(axis=1)] = FACE_ODDS
            alongs = scores @ (model["directions"] @ space.axes).T
            odds[(alongs > model["cuts"]).any(axis=1)] = TIP_ODDS
        weighted, used = scores * counts[:, None], counts > 0
        kept = scores[used], counts[used], odds[used], (odds * priorities)[used]
        return cls(
            float(counts.sum()),
            float(counts @ squares),
            weighted.T @ scores,
            weighted_sums(block.rows, weighted),
            weighted_sums(block.rows, pure),
            pure.sum(axis=0),
            PointSample(*kept, directions, n_points).thinned(),
            WorstRows.among(block, priorities * is_outlier, n_outliers, floor=0),
        )

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(*(own + vars(other)[name] for name, own in vars(self).items()))

    def spectrum(self) -> tuple[Array, Array]:
        """Return the mean square along each principal axis, largest first, and those axes."""
        values, axes = np.linalg.eigh(self.gram / (self.weight or 1))
        return np.maximum(values[::-1], 0), axes[:, ::-1]

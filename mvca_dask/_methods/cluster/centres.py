"""What k-means and fuzzy c-means share: how their centres start, and how one is moved."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State
from mvca_dask._kernels.products import Factors
from mvca_dask._kernels.tiles import dense, squared_lengths
from mvca_dask._methods.cluster.distances import squared_distances, two_nearest
from mvca_dask._solvers.method import Method


@dataclass(frozen=True)
class CentreMethod(Method):
    """A method whose model is ``centres``, (k, d) float64."""

    n_clusters: int
    #: "k-means++" or "random".
    seeding: str

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        seed = _spread_rows if self.seeding == "k-means++" else _random_rows
        chosen = seed(sample, self.n_clusters, rng, count)
        return [{"centres": dense(sample.rows[index])} for index in chosen]

    def repair(self, model: State, sample: Block, misfits: Block) -> State | None:
        centres = model["centres"].copy()
        if len(centres) == 1:
            return None
        labels, first, second = two_nearest(sample.rows, centres)
        losses = np.bincount(labels, sample.counts * (second - first), len(centres))
        candidates = dense(misfits.rows[: 4 * len(centres)])
        now = two_nearest(misfits.rows, centres)[1]
        then = squared_distances(misfits.rows, candidates)
        gains = misfits.counts @ np.maximum(now[:, None] - then, 0)
        centres[losses.argmin()] = candidates[gains.argmax()]
        return {"centres": centres}


def _random_rows(sample: Block, k: int, rng: np.random.Generator, count: int) -> list[Array]:
    # The smallest of exponential/weight are a weighted draw without replacement.
    with np.errstate(divide="ignore"):
        keys = (rng.exponential(size=len(sample)) / sample.counts for _ in range(count))
        return [np.argsort(key, kind="stable")[:k] for key in keys]


def _spread_rows(sample: Block, k: int, rng: np.random.Generator, count: int) -> list[Array]:
    """Greedy k-means++: of a few rows drawn by their cost, take the one that saves the most.

    The starts advance together, so that a step reads the sample once.
    """
    rows, counts = sample.rows, sample.counts
    if not sp.issparse(rows):
        rows = rows - rows.mean(axis=0)
    squares = squared_lengths(rows).astype(rows.dtype)
    generators = rng.spawn(count)
    chosen = np.empty((count, k), np.intp)
    nearest = np.full((count, len(sample)), np.inf, rows.dtype)
    for step in range(k):
        n_trials = 2 + int(math.log(k)) if step else 1
        trials = np.empty((count, n_trials), np.intp)
        for start, own in enumerate(nearest):
            chances = np.cumsum(counts * own if step and counts @ own > 0 else counts)
            draws = generators[start].random(n_trials) * chances[-1]
            trials[start] = np.minimum(chances.searchsorted(draws, "right"), len(sample) - 1)
        products = _products(-2 * rows[trials.ravel()], rows).reshape(count, n_trials, -1)
        for start, costs in enumerate(products):
            costs += squares
            costs += squares[trials[start], None]
            np.clip(costs, 0, nearest[start], out=costs)
            best = (costs @ counts).argmin()
            chosen[start, step], nearest[start] = trials[start, best], costs[best]
            nearest[start, trials[start, best]] = 0
    return list(chosen)


def _products(few: Rows, rows: Rows) -> Array:
    if sp.issparse(rows):
        return np.ascontiguousarray((rows @ few.T.toarray()).T)
    return Factors(few, rows.dtype).times(rows, np.empty((len(few), len(rows)), rows.dtype))

"""What one pass learns of the cloud of rows, in memory that does not grow with their number."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mvca_dask._core.block import Array, Block
from mvca_dask._methods.unmixing import simplex
from mvca_dask._methods.unmixing.subspace import Subspace, sums
from mvca_dask._solvers.sampling import Misfits, largest, uniform_by_index

# Only the rows near a face decide the smallest simplex, and only those at a tip of the cloud an
# anchor, so they are drawn this much more often.
FACE_ODDS, TIP_ODDS = 8.0, 128.0


class Found(NamedTuple):
    """What is known of the sources so far, which tells a survey where to look."""

    #: (k, d)
    H: Array
    #: (k, d) and (k,). A row is at a tip of the cloud if it passes the cut in that direction.
    directions: Array
    cuts: Array


def n_extreme(n_random: int, k: int) -> int:
    """Return how many of the most extreme rows are kept at either end of each direction."""
    return min(max(n_random // (2 * k), 16), 128)


@dataclass(frozen=True)
class Points:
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

    def __add__(self, other: "Points") -> "Points":
        return Points(
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.odds, other.odds]),
            np.concatenate([self.priorities, other.priorities]),
            self.directions,
            self.n_random,
        ).thinned()

    def thinned(self) -> "Points":
        if len(self.counts) <= self.n_random:
            return self
        keep = self._is_extreme()
        keep[largest(self.priorities, self.n_random + 1)] = True
        kept = self.scores[keep], self.counts[keep], self.odds[keep], self.priorities[keep]
        return Points(*kept, self.directions, self.n_random)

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
    #: The sum of their squared lengths.
    energy: float
    #: (m, m) PᵀCP and (m, d) PᵀCX.
    gram: Array
    products: Array
    #: (k, d) the sum of each source's nearly pure rows, and (k,) their weight.
    pure_sums: Array
    pure_weights: Array
    points: Points
    #: A random few of the outliers, among which there may be a rare source.
    outliers: Misfits

    @classmethod
    def of(
        cls, block: Block, space: Subspace, found: Found | None, n_points: int, n_outliers: int
    ) -> "Survey":
        k, scores, squares = space.k, space.scores(block.rows), space.squares(block.rows)
        is_mixture, is_outlier = space.classify(scores, squares)
        counts = block.counts * is_mixture
        priorities = block.counts / uniform_by_index(np.arange(block.start, block.stop), 0)
        directions, pure, odds = np.eye(k), np.zeros((len(block), k)), np.ones(len(block))
        if found is not None:
            sources = found.H @ space.projection[:, :k]
            # A row's amount of a source is largest at that corner, and negative outside a face.
            directions = np.linalg.pinv(sources)
            pure = simplex.is_pure(scores[:, :k], sources) * counts[:, None]
            odds[simplex.is_near_face(scores[:, :k], sources).any(axis=1)] = FACE_ODDS
            odds[(scores @ (found.directions @ space.axes).T > found.cuts).any(axis=1)] = TIP_ODDS
        weighted, used = scores * counts[:, None], counts > 0
        kept = scores[used], counts[used], odds[used], (odds * priorities)[used]
        return cls(
            float(counts.sum()),
            float(counts @ squares),
            weighted.T @ scores,
            sums(block.rows, weighted),
            sums(block.rows, pure),
            pure.sum(axis=0),
            Points(*kept, directions, n_points).thinned(),
            Misfits.among(block, priorities * is_outlier, n_outliers, floor=0),
        )

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(*(own + vars(other)[name] for name, own in vars(self).items()))

    def spectrum(self) -> tuple[Array, Array]:
        """Return the mean square along each principal axis, largest first, and those axes."""
        values, turn = np.linalg.eigh(self.gram / (self.weight or 1))
        return np.maximum(values[::-1], 0), turn[:, ::-1]

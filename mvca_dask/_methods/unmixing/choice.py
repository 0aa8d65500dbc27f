"""Choosing among the ways to find corners, by the rows' spectrum and by how well each fits."""

from dataclasses import dataclass

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._methods.nmf import nnls
from mvca_dask._methods.unmixing import simplex
from mvca_dask._methods.unmixing.subspace import Subspace
from mvca_dask._methods.unmixing.survey import Found, Survey

METHODS = ("auto", "anchors", "purified", "min-volume")
#: What may keep the rows from identifying the sources, in the order of a model's `doubts`.
DOUBTS = ("faint", "no pure rows", "no faces", "poor fit", "more sources")
# Past the sources, the eigenvalues of noise are level. If they fall this much over the next few,
# the sources themselves vary from row to row.
STEEP = 3.0
# How far beyond the purest rows others must reach to show that those are not pure, where the
# spectrum is level and where it is steep.
REACH = 0.02, 0.1
# The last source must stand this far above the noise.
LEAST_GAP = 1.5
# A fall this large between two eigenvalues is the step from sources to noise.
CLIFF = 10.0
# Ratios between errors. On Samson "purified" is nearest the truth, with 1.16 times the error of
# "anchors", so only a far worse fit overrules the spectrum. Sound fits of Samson and MUUFL leave up
# to 1.7 times the error of as many principal axes, and failed ones over 10 times.
WORSE, FAR_WORSE, POOR = 1.1, 1.3, 3.0
# Errors below this share of the data are as good as none.
NEGLIGIBLE = 0.005


@dataclass(frozen=True)
class Choice:
    found: Found
    method: str
    doubts: list[bool]
    #: How far the rows spread along the first axis that was left out.
    noise: float


def n_strong(values: Array, k: int) -> int:
    """Return how many of the first k eigenvalues stand above a level floor of noise."""
    if len(values) == k:
        return int((values > 1e-12 * values[0]).sum())
    noise = min(LEAST_GAP * values[k], STEEP * values[-1])
    return int((values[:k] > max(noise, 1e-12 * values[0])).sum())


def choose(survey: Survey, space: Subspace, method: str) -> Choice:
    """Find the sources by the method named, or by the one that suits the rows."""
    k = space.k
    if not survey.weight:
        method = "anchors" if method == "auto" else method
        zeros = np.zeros((k, len(space.roots)))
        return Choice(Found(zeros, zeros, np.zeros(k)), method, [d == "faint" for d in DOUBTS], 0.0)
    fits = _Fits(survey, space)
    values, cloud = fits.values, fits.cloud
    beyond = values[k:] if len(values) > k else np.zeros(1)
    level = beyond[0] <= max(STEEP * beyond[-1], 1e-10 * values[0])
    is_mixed = min(simplex.outside(cloud, each) for each in fits.purest[:2]) > REACH[not level]
    if method == "auto":
        method = "min-volume" if is_mixed else "anchors" if level else "purified"
        if fits.error(method) > FAR_WORSE * fits.least_error:
            best = min(METHODS[1:], key=fits.error)
            method = best if fits.error(method) > FAR_WORSE * fits.error(best) else method
    error = fits.error(method)
    doubts = [
        n_strong(values, k) < k,
        is_mixed and error > WORSE * fits.error("min-volume"),
        method == "min-volume" and not simplex.has_faces(cloud, fits.sources(method)),
        error > POOR * fits.least_error,
        bool((beyond[:-1] > CLIFF * beyond[1:] + NEGLIGIBLE**2 * values.sum()).any()),
    ]
    return Choice(Found(fits.components(method), *fits.tips()), method, doubts, cloud.noise)


class _Fits:
    """Each method's sources, found when first asked for, and the RMS residual that they leave."""

    def __init__(self, survey: Survey, space: Subspace) -> None:
        self._survey, self._roots, k = survey, space.roots, space.k
        self.values, turn = survey.spectrum()
        self._axes = space.axes @ turn[:, :k]
        self._scores, self._to_scores = survey.points.scores @ turn, space.projection @ turn
        noise = float(np.sqrt(self.values[k:].max(initial=0)))
        self.cloud = simplex.Cloud(self._scores[:, :k], survey.points.weights(), noise)
        # The regression of all the rows on their scores takes a point back to the columns. Unlike
        # the mean of a few rows, it has next to no noise outside the axes.
        inverse = np.linalg.pinv(np.diag(survey.weight * self.values))
        self._to_columns = inverse @ turn.T @ survey.products
        mean_square = survey.energy / survey.weight
        left = max(mean_square - self.values[:k].sum(), 0)
        #: The error of the first k axes, which no k sources can beat.
        self.least_error = float(np.sqrt(left + NEGLIGIBLE**2 * mean_square))
        self.purest = self._purest()
        self._sources = {"anchors": self.purest.anchors}

    def sources(self, method: str) -> Array:
        """Return the sources' scores: on k axes, or on all the survey's if they are purified."""
        if method == "min-volume" and method not in self._sources:
            self._sources[method] = simplex.least_simplex(self.cloud, self.purest.anchors)
        elif method not in self._sources:
            pure = (
                simplex.is_pure(self.cloud.points, self.purest.purified)
                * self.cloud.counts[:, None]
            )
            means = pure.T @ self._scores / np.maximum(pure.sum(axis=0), 1e-300)[:, None]
            self._sources[method] = np.hstack([self.purest.purified, means[:, len(means) :]])
        return self._sources[method]

    def error(self, method: str) -> float:
        return self._error_of(self.sources(method))

    def components(self, method: str) -> Array:
        sources, survey = self.sources(method), self._survey
        H = sources @ self._to_columns[: sources.shape[1]]
        if method == "purified":
            # Sources that vary differ outside the axes too, and their rows are enough to show it.
            means = survey.pure_sums / np.maximum(survey.pure_weights, 1e-300)[:, None]
            H += means - means @ self._to_scores @ self._to_columns
        return np.maximum(H, 0)

    def tips(self) -> tuple[Array, Array]:
        """Return the anchors' directions, and cuts beyond which lie twice the rows averaged."""
        cloud, directions = self.cloud, self.purest.directions
        share = 1 - 2 * simplex.ANCHOR_SHARE
        cuts = [
            np.quantile(along, share, weights=cloud.counts, method="inverted_cdf")
            for along in (cloud.points @ directions).T
        ]
        return (self._axes @ directions).T, np.array(cuts)

    def _error_of(self, sources: Array) -> float:
        H = np.maximum(sources @ self._to_columns[: sources.shape[1]], 0)
        gram, targets = (H * self._roots**2) @ H.T, self._scores @ (H @ self._to_scores).T
        fitted = np.vecdot(nnls.solve(nnls.pack(gram), targets), targets)
        # What is lost beyond the least error is estimated from the points, and the rest is known.
        points = self.cloud.points
        lost = np.average(np.vecdot(points, points) - fitted, weights=self.cloud.counts)
        return float(np.sqrt(self.least_error**2 + max(lost, 0)))

    def _purest(self) -> simplex.Purest:
        """Return the anchors and the purified sources.

        The corners of the lifted rows include a dark source, but may include a mere shadow or
        edge. Those of the rows as they are include neither, and are taken if they fit better.
        """
        lifted = simplex.purest(self.cloud, simplex.lifted(self.cloud))
        if (error := self._error_of(lifted.anchors)) <= WORSE * self.least_error:
            return lifted
        plain = simplex.purest(self.cloud, self.cloud.points)
        return plain if error > WORSE * self._error_of(plain.anchors) else lifted

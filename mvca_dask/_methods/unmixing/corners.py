"""Unmixing as a method of the engine: sources are found on a sample, and settled on all rows.

Choosing among the ways to find corners, by the rows' spectrum and by how well each fits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Context, Needs, Solver, immediately
from mvca_dask._methods.nmf import nnls
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.unmixing import simplex
from mvca_dask._methods.unmixing.simplex import Found, Survey, n_extreme
from mvca_dask._methods.unmixing.subspace import N_NOISE_AXES, Subspace, robust_subspace
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.old_method import Stopping, Summing, Totals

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


#: A model with this key has not seen all the rows, so a pass that scores it surveys them too.
PROVISIONAL = "provisional"
#: A model with this key has axes for rare sources that its H still lacks.
WIDENED = "widened"
MOST_SURVEYS = 8
# The sources have settled when none moves by more than this share of the noise along an axis.
SETTLED = 0.1


@dataclass(frozen=True)
class Corners(Alternating):
    """No step lowers the error: H is where the corners are, and only `settle` moves it."""

    method: str = "auto"
    #: How many projected rows, and how many whole outliers, a pass may keep.
    n_points: int = 2**14
    n_outliers: int = 256

    @property
    def spills(self) -> bool:
        return False

    @property
    def repairs(self) -> bool:
        return False

    def needs(self, scoring: Needs, shape: tuple[int, int], row_bytes: float) -> Needs:
        """Return the memory that a pass takes, given what it takes to score the rows alone."""
        k, (n_rows, n_columns) = self.n_components, shape
        n_axes = min(k + N_NOISE_AXES, n_columns)
        axes = 8 * n_axes * n_columns
        points = 8 * (n_axes + 3) * min(self.n_points + 2 * k * n_extreme(self.n_points, k), n_rows)
        sums = axes + 8 * k * n_columns
        rows = points + int(min(self.n_outliers, n_rows) * row_bytes)
        # A task holds up to three surveys, and eight more may wait to be merged. Their rows do not
        # count as `summary`, of which a sweep holds one for every k, though it surveys for one.
        return replace(
            scoring,
            task=scoring.task + 2 * axes + 3 * sums + 11 * rows,
            summary=scoring.summary + sums,
            row=scoring.row + 32 * (n_axes + k),
            driver=scoring.driver + 2 * axes,
            peak=scoring.peak + 8 * axes + sums + rows,
        )

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        surveyed = partial(Survey.of, sample, n_points=len(sample), n_outliers=self.n_outliers)
        space = robust_subspace(sample, self.n_components, self._roots(sample.rows.shape[1]))
        survey = surveyed(space, None)
        if (wider := _with_rare_sources(space, survey)) is not None:
            space, survey = wider, surveyed(wider, None)
        choice = choose(survey, space, self.method)
        if choice.method == "purified":
            # Only now is it known which rows are pure.
            survey = surveyed(space, choice.found)
            choice = choose(survey, space, self.method)
        return [_model(choice, space)]

    def approach(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        return immediately((model, [], True))

    def generalise(self, model: State, n_values: int) -> State:
        return model | {PROVISIONAL: np.array(True)}

    def summing(self, model: State) -> Summing:
        if PROVISIONAL not in model:
            return super().summing(model)
        space = self._subspace(model)
        found = None if WIDENED in model else Found(*(model[name] for name in Found._fields))
        return _Surveying(
            super().summing(model),
            lambda block: Survey.of(block, space, found, self.n_points, self.n_outliers),
        )

    def update(self, model: State, totals: Totals) -> State:
        return model

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        return immediately(model)

    def settle(self, run: Run) -> Solver[Run]:
        """Find the sources anew from each pass's survey of all the rows, until they stay put."""
        for _ in range(MOST_SURVEYS * (PROVISIONAL in run.model)):
            if (model := self._revised(run.model, run.totals.sums.pop("survey"))) is None:
                break
            run = Run(model, (yield from self.evaluate(model, "checking the sources")))
        return run

    def _revised(self, model: State, survey: Survey) -> State | None:
        """Return the model that a survey calls for, or None if that is the one which it scored."""
        space = self._subspace(model)
        if WIDENED not in model and (wider := _with_rare_sources(space, survey)) is not None:
            # The rare rows have yet to be projected, so there are no sources to find in this pass.
            return model | _state(wider) | {WIDENED: np.array(True)}
        choice = choose(survey, space, self.method)
        # Each survey is also a step of subspace iteration on all the rows.
        space = space.spanning(survey.spectrum()[1].T @ survey.products)
        revised = _model(choice, space) | {PROVISIONAL: np.array(True)}
        old, new = model["H"] * space.roots, choice.found.H * space.roots
        moves = np.array([np.linalg.norm(old - source, axis=1).min() for source in new])
        still = (moves <= SETTLED * choice.noise + 1e-4 * np.linalg.norm(new, axis=1)).all()
        if still and all(np.array_equal(model[n], revised[n]) for n in ("method", "doubts")):
            return None
        return revised

    def _subspace(self, model: State) -> Subspace:
        axes = model["axes"]
        return Subspace(self.n_components, self._roots(len(axes)), axes, *model["limits"])

    def _roots(self, n_columns: int) -> Array:
        weights = self.objective.feature_weight
        return np.ones(n_columns) if weights is None else np.sqrt(weights)


def _with_rare_sources(space: Subspace, survey: Survey) -> Subspace | None:
    """Where the other rows hold fewer than k sources, a group of outliers is a source too."""
    (values, turn), outliers = survey.spectrum(), survey.outliers.block
    if (n_found := n_strong(values, space.k)) == space.k or not len(outliers):
        return None
    return replace(space, axes=space.axes @ turn).widened(n_found, outliers)


def _state(space: Subspace) -> State:
    return {"axes": space.axes, "limits": np.array([space.floor, space.ceiling])}


def _model(choice: Choice, space: Subspace) -> State:
    verdict = {"method": np.array(METHODS.index(choice.method)), "doubts": np.array(choice.doubts)}
    return choice.found._asdict() | verdict | _state(space)


class _Surveying:
    """A task's totals, with a survey of its rows among the sums."""

    def __init__(self, scoring: Summing, surveyed: Callable[[Block], Survey]) -> None:
        self._scoring, self._surveyed = scoring, surveyed
        self._survey: Survey | None = None

    def add(self, block: Block, costs: Array | None) -> None:
        self._scoring.add(block, costs)
        survey = self._surveyed(block)
        self._survey = survey if self._survey is None else self._survey + survey

    def totals(self) -> Totals:
        totals = self._scoring.totals()
        return replace(totals, sums=totals.sums | {"survey": self._survey})

"""Unmixing: the sources are found on a sample, and then checked against surveys of all the rows.

The model holds "H", the subspace's "axes" and "limits", and the "method" with its "doubts". A row
is at a tip of the cloud if it passes one of the k "cuts" along that one's "directions", (k, d).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Context, Needs, Reduction, Solver, once, solve_on, together
from mvca_dask._core.process import on_worker
from mvca_dask._methods import nnls
from mvca_dask._methods.nmf import Objective
from mvca_dask._methods.nmf.scoring import FactorSums, pass_needs
from mvca_dask._methods.unmixing import simplex
from mvca_dask._methods.unmixing.simplex import Survey, n_extreme
from mvca_dask._methods.unmixing.subspace import N_NOISE_AXES, Subspace, robust_subspace
from mvca_dask._solvers.fitting import Run, resume
from mvca_dask._solvers.method import Totals, part_of
from mvca_dask._solvers.sampling import draw

METHODS = ("auto", "anchors", "purified", "min-volume")
#: What may keep the rows from identifying the sources, in the order of a model's `doubts`.
DOUBTS = ("faint", "no pure rows", "no faces", "poor fit", "more sources")
# Past the sources, the eigenvalues of noise are level. If they fall this much over the next few,
# the sources themselves vary from row to row.
STEEP = 3.0
# How far beyond the purest rows others must reach to show that those are not pure, where the
# spectrum is level and where it is steep.
LEVEL_REACH, STEEP_REACH = 0.02, 0.1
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
#: The rows of the sample, and the most projected rows and whole outliers that a survey keeps.
SAMPLE_SIZE, MOST_POINTS, MOST_OUTLIERS = 2**17, 2**14, 1024
#: The sources have settled when none moves by more than this share of the noise along an axis.
SETTLED, MOST_SURVEYS = 0.1, 8

#: The keys that mark a model which has not been found from all the rows, and one whose axes include
#: rare sources that its H still lacks.
PROVISIONAL, WIDENED = "provisional", "widened"


@dataclass(frozen=True)
class CornerSearch:
    """Unmixing's solver. The objective only scores the sources: no step is taken to lower it."""

    objective: Objective
    n_components: int
    method: str
    #: How many projected rows, and how many whole outliers, a survey may keep.
    n_points: int
    n_outliers: int

    def needs(self, shape: tuple[int, int], row_bytes: float) -> Needs:
        """Return the memory that a pass takes to score the rows and to survey them."""
        k, (n_rows, n_columns) = self.n_components, shape
        scoring = pass_needs(self.objective, k, n_columns, entry_weights=False)
        n_axes = min(k + N_NOISE_AXES, n_columns)
        axes = 8 * n_axes * n_columns
        points = 8 * (n_axes + 3) * min(self.n_points + 2 * k * n_extreme(self.n_points, k), n_rows)
        sums = axes + 8 * k * n_columns
        rows = points + int(min(self.n_outliers, n_rows) * row_bytes)
        # A task holds up to three surveys, and eight more may wait to be merged. Their rows are
        # counted in `task`, since `sweep` reserves a `summary` for every k but surveys for none.
        return replace(
            scoring,
            task=scoring.task + 2 * axes + 3 * sums + 11 * rows,
            summary=scoring.summary + sums,
            row=scoring.row + 32 * (n_axes + k),
            driver=scoring.driver + 2 * axes,
            peak=scoring.peak + 8 * axes + sums + rows,
        )

    def fit(self, context: Context, sample_size: int, rng: np.random.Generator) -> Solver[Run]:
        """Return the sources with their totals on all the rows. A checkpoint holds the sample's."""
        first: list[Solver[Any]] = [resume(context), draw(context, sample_size, rng)]
        saved, sample = yield from together(first)
        if saved is None:
            model = on_worker(self.fit_sample, sample.block)
            if not sample.whole:
                model[PROVISIONAL] = np.array(True)
            context.save(lambda: {f"model_{name}": a for name, a in model.items()}, force=True)
        else:
            model = part_of(saved, "model_")
        if PROVISIONAL not in model and sample.whole:
            return Run(model, solve_on(sample.block, self._scored(model)))
        del sample
        if PROVISIONAL not in model:  # The checkpoint is of a fit whose sample held every row.
            return Run(model, (yield from self._scored(model)))
        roots = np.sqrt(self.objective.column_weights(context.shape[1]))
        sizes: Any = {"n_points": self.n_points, "n_outliers": self.n_outliers}
        for n_left in range(MOST_SURVEYS, -1, -1):
            space = Subspace(self.n_components, roots, model["axes"], *model["limits"])
            known = None if WIDENED in model else model
            surveying = Reduction(partial(Survey.of, space=space, model=known, **sizes))
            totals, survey = yield from together([self._scored(model), once(surveying)])
            revised = self._revised(model, space, survey) if n_left else None
            del survey
            if revised is None:
                break
            model = revised
        return Run(model, totals)

    def fit_sample(self, sample: Block) -> State:
        """Return the model for rows that are in memory."""
        surveyed = partial(Survey.of, sample, n_points=len(sample), n_outliers=self.n_outliers)
        roots = np.sqrt(self.objective.column_weights(sample.rows.shape[1]))
        space = robust_subspace(sample, self.n_components, roots)
        survey = surveyed(space, None)
        if (wider := _with_rare_sources(space, survey)) is not None:
            space, survey = wider, surveyed(wider, None)
        model = find_sources(survey, space, self.method)
        if METHODS[int(model["method"])] == "purified":
            # Only now is it known which rows are pure.
            model = find_sources(surveyed(space, model), space, self.method)
        return model | _state(space)

    def _scored(self, model: State) -> Solver[Any]:
        sums = partial(FactorSums, self.objective, model["H"])
        return once(Reduction(accumulator=sums, absorb=Totals.absorb, phase="checking the sources"))

    def _revised(self, model: State, space: Subspace, survey: Survey) -> State | None:
        """Return the model that a survey of all the rows gives, or None if it is the same."""
        if WIDENED not in model and (wider := _with_rare_sources(space, survey)) is not None:
            # The rare rows have yet to be projected, so their sources need another survey.
            return model | _state(wider) | {WIDENED: np.array(True)}
        revised, (values, axes) = find_sources(survey, space, self.method), survey.spectrum()
        old, new = model["H"] * space.roots, revised["H"] * space.roots
        moves = np.array([np.linalg.norm(old - source, axis=1).min() for source in new])
        noise = np.sqrt(values[space.k :].max(initial=0))
        still = (moves <= SETTLED * noise + 1e-4 * np.linalg.norm(new, axis=1)).all()
        if still and all(np.array_equal(model[n], revised[n]) for n in ("method", "doubts")):
            return None
        # The survey's PᵀCX spans better axes than its scores P did, and has seen all the rows.
        better = np.linalg.qr((axes.T @ survey.products * space.roots).T)[0]
        return revised | _state(replace(space, axes=better))


def _with_rare_sources(space: Subspace, survey: Survey) -> Subspace | None:
    """Where the other rows hold fewer than k sources, a group of outliers is a source too."""
    (values, rotation), outliers = survey.spectrum(), survey.outliers.block
    if (n_found := n_strong(values, space.k)) == space.k or not len(outliers):
        return None
    return replace(space, axes=space.axes @ rotation).widened(n_found, outliers)


def _state(space: Subspace) -> State:
    return {"axes": space.axes, "limits": np.array([space.floor, space.ceiling])}


def n_strong(values: Array, k: int) -> int:
    """Return how many of the first k eigenvalues stand above a level floor of noise."""
    if len(values) == k:
        return int((values > 1e-12 * values[0]).sum())
    noise = min(LEAST_GAP * values[k], STEEP * values[-1])
    return int((values[:k] > max(noise, 1e-12 * values[0])).sum())


def find_sources(survey: Survey, space: Subspace, method: str) -> State:
    """Return a model, without its subspace, by the method named or the one that suits the rows."""
    k = space.k
    if not survey.weight:
        zeros, doubts = np.zeros((k, len(space.roots))), [doubt == "faint" for doubt in DOUBTS]
        index = METHODS.index("anchors" if method == "auto" else method)
        found = {"H": zeros, "directions": zeros, "cuts": np.zeros(k)}
        return found | {"method": np.array(index), "doubts": np.array(doubts)}
    fits = _Estimates(survey, space)
    values, cloud = fits.values, fits.cloud
    beyond = values[k:] if len(values) > k else np.zeros(1)
    level = beyond[0] <= max(STEEP * beyond[-1], 1e-10 * values[0])
    purest = fits.purest.anchors, fits.purest.purified
    reach = min(simplex.outside(cloud, sources) for sources in purest)
    is_mixed = reach > (LEVEL_REACH if level else STEEP_REACH)
    if method == "auto":
        method = "min-volume" if is_mixed else "anchors" if level else "purified"
        if fits.error(method) > FAR_WORSE * fits.least_error:
            best = min(METHODS[1:], key=fits.error)
            method = best if fits.error(method) > FAR_WORSE * fits.error(best) else method
    error = fits.error(method)
    # Unless enough rows lie near every face, many simplices fit about as well.
    near_faces = cloud.counts @ simplex.is_near_face(cloud.points, fits.sources(method)[:, :k])
    doubts = [
        n_strong(values, k) < k,
        is_mixed and error > WORSE * fits.error("min-volume"),
        method == "min-volume" and k > 1 and near_faces.min() <= 0.015 * cloud.counts.sum(),
        error > POOR * fits.least_error,
        bool((beyond[:-1] > CLIFF * beyond[1:] + NEGLIGIBLE**2 * values.sum()).any()),
    ]
    found = {"H": fits.components(method)} | fits.tips()
    return found | {"method": np.array(METHODS.index(method)), "doubts": np.array(doubts)}


class _Estimates:
    """Each method's sources, found when first asked for, and the RMS residual that they leave."""

    def __init__(self, survey: Survey, space: Subspace) -> None:
        self._survey, self._roots, k = survey, space.roots, space.k
        self.values, rotation = survey.spectrum()
        self._axes = space.axes @ rotation[:, :k]
        self._scores, self._to_scores = survey.points.scores @ rotation, space.projection @ rotation
        noise = float(np.sqrt(self.values[k:].max(initial=0)))
        self.cloud = simplex.Cloud(self._scores[:, :k], survey.points.weights(), noise)
        # The regression of all the rows on their scores takes a point back to the columns. Unlike
        # the mean of a few rows, it has next to no noise outside the axes.
        inverse = np.linalg.pinv(np.diag(survey.weight * self.values))
        self._to_columns = inverse @ rotation.T @ survey.products
        mean_square = survey.squares / survey.weight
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
            counts = self.cloud.counts[:, None]
            pure = simplex.is_pure(self.cloud.points, self.purest.purified) * counts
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

    def tips(self) -> State:
        """Return the anchors' directions, and the scores that twice an anchor's rows exceed."""
        cloud, directions = self.cloud, self.purest.directions
        share, alongs = 1 - 2 * simplex.ANCHOR_SHARE, cloud.points @ directions
        cuts = np.quantile(alongs, share, axis=0, weights=cloud.counts, method="inverted_cdf")
        return {"directions": (self._axes @ directions).T, "cuts": cuts}

    def _error_of(self, sources: Array) -> float:
        H = np.maximum(sources @ self._to_columns[: sources.shape[1]], 0)
        gram, targets = (H * self._roots**2) @ H.T, self._scores @ (H @ self._to_scores).T
        fitted = np.vecdot(nnls.solve(nnls.pack(gram), targets), targets)
        # The least error is known exactly. Only the excess over it is estimated from the points.
        points = self.cloud.points
        lost = np.average(np.vecdot(points, points) - fitted, weights=self.cloud.counts)
        return float(np.sqrt(self.least_error**2 + max(lost, 0)))

    def _purest(self) -> simplex.Purest:
        """Return the anchors and the purified sources.

        With `lifted` rows a dark source is found, but a shadow may be taken for one. The rows as
        they are give neither, and their corners are used if they fit much better.
        """
        lifted = simplex.purest(self.cloud, simplex.lifted(self.cloud))
        if (error := self._error_of(lifted.anchors)) <= WORSE * self.least_error:
            return lifted
        plain = simplex.purest(self.cloud, self.cloud.points)
        return plain if error > WORSE * self._error_of(plain.anchors) else lifted

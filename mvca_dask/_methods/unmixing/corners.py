"""Unmixing as a method of the engine: sources are found on a sample, and settled on all rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.combining import immediately
from mvca_dask._core.reduction import Context, Needs, Solver
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.unmixing.choice import METHODS, Choice, choose, n_strong
from mvca_dask._methods.unmixing.subspace import N_NOISE_AXES, Subspace, robust_subspace
from mvca_dask._methods.unmixing.survey import Found, Survey, n_extreme
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.method import Summing, Totals
from mvca_dask._solvers.schedule import Stopping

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

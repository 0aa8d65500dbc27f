"""What every factorisation X ≈ WH shares, once it has its components H."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.combining import counted
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.reduction import Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PerRow
from mvca_dask._estimators.factors import curves, options
from mvca_dask._estimators.iterative import IterativeEstimator, RowResults, Setup, cheap_rows
from mvca_dask._matrix.lineage import labelled_like
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods import linear
from mvca_dask._methods.nmf.alternating import MANY_ENTRIES, Alternating
from mvca_dask._methods.nmf.multiplicative import Multiplicative
from mvca_dask._methods.nmf.objective import Objective
from mvca_dask._methods.nmf.sweeps import Scorer, relative_error
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.schedule import Schedule

SAMPLE_SIZE = 2**14
# From this many entries on, a pass takes long enough to be worth making roughly.
LARGE_FIT = 2**23
MOST_SLACK = 1e-4
# A matrix that is so many times its sample gets a larger one too, with so many entries for each of
# H's. That leaves little to the passes, so they stop sooner. On 3 million rows of word counts and
# 2 million image patches, they then ended within 0.2% of the error that many more would reach.
PASS_RATIO, ENTRIES_PER_PARAMETER, LARGE_TOL = 16, 10, 1e-3

Kind = TypeVar("Kind", bound=Alternating)


class Factorisation(IterativeEstimator):
    # NMF's parameters, for the estimators that do not take them all.
    solver: str = "auto"
    beta_loss: Any = "frobenius"
    init: str | None = None
    alpha_W: float = 0.0
    alpha_H: float | str = "same"
    l1_ratio: float = 0.0
    fixed_components: Sequence[int] | None = None
    missing: str = "raise"
    negative: str = "raise"
    sum_to_one: bool = False

    def fit(
        self, X: Any, y: None = None, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Self:
        """Fit to X. The arguments are those of :meth:`NMF.fit`."""
        return self._fit(X, sample_weight=sample_weight, feature_weight=feature_weight)

    def transform(self, X: Any, *, entry_weight: Any = None) -> PerRow:
        """Return the best W for X, (n, k), under the fit's column weights and penalties."""
        return self._solved(self._matrix_like_fit(X), entry_weight)

    def inverse_transform(self, X: Any) -> PerRow:
        """Return WH, (n, d), for the scores W = X. It has no gaps."""
        return self._expand(self._scores(X), self.components_)

    def residual_norms(self, X: Any) -> PerRow:
        """Return each row's Euclidean distance from its reconstruction, over its known entries."""
        matrix = self._matrix_like_fit(X)
        dataset = options.dataset_of(self, matrix, None, None)
        method, H = self._exact_method(matrix), self.components_
        needs = options.row_needs(len(H), method.objective, dataset)
        norms = partial(linear.residual_norms, method.scorer(H), H, None)
        return self._per_row(dataset, norms, None, needs=needs)

    def score(
        self, X: Any, y: None = None, *, sample_weight: Any = None, entry_weight: Any = None
    ) -> float:
        """Return the negative of the reconstruction error on X."""
        matrix = self._matrix_like_fit(X)
        dataset = options.dataset_of(self, matrix, sample_weight, entry_weight)
        method = self._exact_method(matrix)
        needs = options.needs_of(self._width, method.objective, dataset)
        totals = self._totals(dataset, method, {"H": self.components_}, needs)
        return -float(np.sqrt(2 * totals.sums["error"]))

    def rescale(self, component: int | str, curve: Any) -> Self:
        """Return a copy in which one component has the scale of an outside curve.

        The factor is that of least squares. The component's scores take its inverse, so that WH
        does not change. `misfits_` says how far the component then lies from the curve.

        Parameters
        ----------
        component : int or "closest"
            "closest" is the one at the least angle to the curve. It is refused if that is over 25%
            off, or if another is as close. One that is named by its number warns instead.
        curve : array of shape (d,)
            NaN where it was not sampled. It may include columns that `dropna` left out.
        """
        check_is_fitted(self)
        if self.sum_to_one or self.alpha_W or self.alpha_H not in (0, "same"):
            raise InputError("rescale would change a fit with sum_to_one or penalties.")
        curve, H = curves.over_columns(curve, self._recipe.features), self.components_
        factors, misfits = curves.compare(H, curve)
        if component == "closest":
            component = curves.closest(misfits, curve)
        if (index := parameters.count("component", component, 0)) >= self._width:
            raise InputError(f"There is no component {index}: the model has {self._width}.")
        if not factors[index] > 0:
            raise InputError(
                f"No positive factor takes component {index} to the curve, at the "
                f"{np.isfinite(curve).sum()} places where that is sampled."
            )
        model = copy.deepcopy(self)
        model.components_ = H * np.where(np.arange(len(H)) == index, factors, 1)[:, None]
        model.reference_curves_ = getattr(model, "reference_curves_", np.full(H.shape, np.nan))
        model.misfits_ = getattr(model, "misfits_", np.full(len(H), np.nan))
        model.reference_curves_[index], model.misfits_[index] = curve, misfits[index]
        opening = f"Component {index} is not the curve that it was scaled to"
        model.warnings_ = tuple(note for note in self.warnings_ if not note.startswith(opening))
        if misfits[index] > curves.MOST_MISFIT:
            note = f"{opening}: it is {misfits[index]:.0%} off, so its scale means little."
            model.warnings_ += (note,)
            warnings.warn(note, FitWarning, stacklevel=2)
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.negative != "allow"
        tags.input_tags.allow_nan = self.missing == "ignore"
        return tags

    def _planned(
        self, method: Kind, dataset: Dataset, entry_weights: bool
    ) -> tuple[Kind, Schedule]:
        """Size the samples. Large sparse rows, and counts, settle for a looser tolerance."""
        selection, objective, k = dataset.selection, method.objective, method.n_components
        n_rows, n_columns = selection.shape
        per_row, per_entry = selection.entries_per_row, objective.gaps or entry_weights
        at_hand = method.works_at_hand(selection.sparse, per_entry)
        extra = (12 * k + per_row * (4 if selection.sparse else 16)) * at_hand
        tols, size = method.default_tols, max(SAMPLE_SIZE, cheap_rows(dataset))
        if at_hand and per_row * n_rows >= MANY_ENTRIES:
            tol = tols.passes if objective.divergence else tols.sample
            tols = tols._replace(whole=tol, sample=tol)
        large = method.learns_from_sample and n_rows > size and per_row * n_rows >= LARGE_FIT
        by_length, n_larger = large and at_hand and not objective.divergence, 0
        if large and n_rows >= PASS_RATIO * size:
            # Under the divergence the larger sample is soon overfitted, and dearer to go over.
            tols = tols._replace(passes=LARGE_TOL, spilled=2.5e-4 if objective.divergence else 3e-5)
            n_larger = max(int(ENTRIES_PER_PARAMETER * k * n_columns / per_row), 4 * size)
        if by_length:
            # Such a sample says more than a uniform one of many times its size.
            method, size, n_larger = replace(method, entries_per_row=per_row), size // 2, 0
        schedule = self._schedule(dataset, k, size, extra=extra, n_larger=n_larger)
        if large and not per_entry and (at_hand or not objective.divergence):
            tol = tols.passes if schedule.tol is None else schedule.tol
            method = replace(method, slack=min(tol / 4, MOST_SLACK))
        return replace(method, default_tols=tols), schedule

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        method, usage = setup.method, run.totals.sums["usage"]
        assert isinstance(method, Alternating)
        refit = method.with_unweighted_columns(run.model, run.totals)
        H, n_passes = yield from counted(refit, setup.matrix.shape[0])
        uses = run.totals.sums["below"] if method.objective.divergence else usage
        order, factors = self._arrangement(H, uses, method.objective)
        weights = method.objective.feature_weight
        fitted: dict[str, Any] = {
            "components": (H / factors[:, None])[order],
            "n_components": len(H),
            "feature_weight": np.ones(H.shape[1]) if weights is None else weights,
            "reconstruction_err": float(np.sqrt(2 * run.totals.sums["error"])),
        }
        if (share := relative_error(method.objective, run.totals)) is not None:
            fitted["relative_error"] = share
        if "stability" in run.model:
            fitted["stability"] = run.model["stability"][order]
        notes = []
        if n_idle := np.count_nonzero((usage * H.any(axis=1) == 0) & method.free):
            notes.append(f"{n_idle} of the {len(H)} components are zero, or are used by no row.")
        if run.totals.sums.get("unexplained"):
            fitted["converged"] = False
            notes.append(
                "Some counts lie where every component is zero, so the divergence is infinite and "
                "reconstruction_err_ understates it. Give H no column of zeros."
            )

        def arrange(W: PerRow) -> PerRow:
            arranged: PerRow = (W * factors.astype(W.dtype))[:, order]
            return arranged

        return Fitted(fitted, n_passes, [FitWarning(note) for note in notes], arrange)

    def _row_results(self, setup: Setup, model: State) -> RowResults | None:
        method, H = setup.method, model["H"]
        if not isinstance(method, Alternating) or isinstance(method, Multiplicative):
            return None
        return RowResults(
            partial(_named_scores, method.scorer(H)), {"scores": (setup.matrix.dtype, len(H))}
        )

    def _arrangement(self, H: Array, usage: Array, objective: Objective) -> tuple[Array, Array]:
        """Return the order of the components, and what each is divided by.

        `usage` is Σw² over the rows. Under the divergence it is Σw, in a row for each column or
        one for all, and a component is a distribution over the columns.
        """
        if self.init == "custom" or objective.penalised:
            return np.arange(len(H)), np.ones(len(H))
        if objective.divergence:
            sizes, contributions = H.sum(axis=1), (usage.T * H).sum(axis=1)
        else:
            sizes = np.linalg.norm(H, axis=1)
            contributions = usage * sizes**2
        order = np.argsort(-contributions, kind="stable")
        return order, np.where((sizes > 0) & (not objective.sum_to_one), sizes, 1)

    def _exact_method(self, matrix: Matrix) -> Alternating:
        return Alternating(
            options.objective_of(self, matrix.shape, self.feature_weight_), self._width
        )

    def _solved(self, matrix: Matrix, entry_weight: Any) -> PerRow:
        dataset = options.dataset_of(self, matrix, None, entry_weight)
        method, H = self._exact_method(matrix), self.components_
        needs = options.row_needs(len(H), method.objective, dataset)
        scores = self._per_row(dataset, method.scorer(H), len(H), needs=needs)
        return labelled_like(matrix, scores)

    def _results_for(self, matrix: Matrix, entry_weight: Any = None) -> dict[str, PerRow]:
        return {"scores": self._solved(matrix, entry_weight)}


def _named_scores(scorer: Scorer, block: Block) -> dict[str, Array]:
    return {"scores": scorer(block)}

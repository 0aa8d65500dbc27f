"""Comparing components with an outside curve, such as sampled blood.

From NMF's parameters to its objective and method, refusing what a solver cannot honour.

What every factorisation X ≈ WH shares, once it has its components H.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, Solver, counted
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PerRow, weighted
from mvca_dask._estimators.old_iterative import IterativeEstimator, RowResults, Setup, cheap_rows
from mvca_dask._kernels.tiles import SCRATCH_BYTES, least_precision
from mvca_dask._matrix.aligned import column_values, match_columns, open_aligned
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.lineage import labelled_like
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods import linear
from mvca_dask._methods.nmf.alternating import MANY_ENTRIES, Alternating
from mvca_dask._methods.nmf.multiplicative import LONG_TRAIL, Multiplicative
from mvca_dask._methods.nmf.objective import ENTRY_WEIGHT, GIVEN_W, Objective
from mvca_dask._methods.nmf.sweeps import Scorer, relative_error
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.old_method import Schedule

# On the simulated PET phantom, Unmixing's blood is 2 to 4% off its samples, and NMF's 9 to 19%. In
# a real scan's regions and a real DCE series, which have no pure blood, it is over 40% off.
MOST_MISFIT = 0.25
# Misfits that differ by less than the noise of samples drawn by hand cannot be told apart.
LEAST_LEAD = 0.03


def over_columns(curve: Any, features: Axes) -> Array:
    """Return a curve's values for the columns that were fitted."""
    values = np.asarray(match_columns(curve, features, "The curve"), dtype=np.float64)
    if features.keep is not None and values.shape == (features.size,):
        values = values[features.keep]
    if values.shape != (features.n_kept,) or np.isinf(values).any():
        raise InputError(
            f"The curve must be {features.n_kept} finite values, NaN where not sampled; it has "
            f"the shape {values.shape}."
        )
    return values


def compare(H: Array, curve: Array) -> tuple[Array, Array]:
    """Return each component's best factor f ≥ 0, and ‖f·h − curve‖/‖curve‖ over the samples."""
    sampled = ~np.isnan(curve)
    H, curve = H[:, sampled], curve[sampled]
    if not curve.any():
        raise InputError("The curve has no sample other than zero, so it gives no scale.")
    squares = np.vecdot(H, H)
    factors = np.maximum(H @ curve, 0) / np.where(squares > 0, squares, 1)
    return factors, np.linalg.norm(factors[:, None] * H - curve, axis=1) / np.linalg.norm(curve)


def closest(misfits: Array, curve: Array) -> int:
    """Return the component that is the curve, or refuse if the samples single out none."""
    best, *others = np.argsort(misfits, kind="stable").tolist()
    samples = f"the curve's samples ({np.isfinite(curve).sum()} of {len(curve)} columns)"
    by_number = "To scale one anyway, give its number to rescale, or to --rescale."
    if misfits[best] > MOST_MISFIT:
        raise InputError(
            f"No component is this curve: the closest, {best}, is {misfits[best]:.0%} off "
            f"{samples}, where {MOST_MISFIT:.0%} is the limit. Fit rows that are nearly pure in "
            "it, as a large vessel's voxels are in blood, or hold the curve as a component with "
            f"NMF's fixed_components. {by_number}"
        )
    if others and misfits[others[0]] < misfits[best] + LEAST_LEAD:
        raise InputError(
            f"Components {best} and {others[0]} are about as close to {samples}: "
            f"{misfits[best]:.1%} and {misfits[others[0]]:.1%} off. Give samples where they "
            f"differ, as at blood's early peak. {by_number}"
        )
    return int(best)


INITS = ("nndsvd", "nndsvda", "random", "rows", "custom")
LOSSES = ("frobenius", "kullback-leibler")


class Options(Protocol):
    """NMF's parameters as the user set them, unchecked."""

    solver: str
    beta_loss: Any
    init: str | None
    alpha_W: float
    alpha_H: float | str
    l1_ratio: float
    fixed_components: Sequence[int] | None
    missing: str
    negative: str
    sum_to_one: bool


def objective_of(model: Options, shape: tuple[int, int], feature_weight: Array) -> Objective:
    loss = model.beta_loss
    if isinstance(loss, Real) and loss in (1, 2):
        loss = LOSSES[loss == 1]
    divergence = parameters.choice("beta_loss", loss, LOSSES) == LOSSES[1]
    multiplicative = parameters.choice("solver", model.solver, ("auto", "mu")) == "mu"
    needs_exact = {
        "negative='allow'": parameters.choice("negative", model.negative, ("raise", "allow"))
        == "allow",
        "sum_to_one": parameters.flag("sum_to_one", model.sum_to_one),
    }
    for option, wanted in needs_exact.items():
        if wanted and (multiplicative or divergence):
            unable = "The Kullback–Leibler loss" if divergence else "solver='mu'"
            raise InputError(
                f"{unable} cannot honour {option}; solver='auto' with beta_loss='frobenius' can."
            )
    ratio = parameters.number("l1_ratio", model.l1_ratio, most=1)
    alpha_w = parameters.number("alpha_W", model.alpha_W)
    alpha_h = alpha_w if model.alpha_H == "same" else parameters.number("alpha_H", model.alpha_H)
    return Objective(
        divergence,
        None if (feature_weight == 1).all() else feature_weight,
        (shape[1] * alpha_w * ratio, shape[1] * alpha_w * (1 - ratio)),
        (alpha_h * ratio, alpha_h * (1 - ratio)),
        parameters.choice("missing", model.missing, ("raise", "ignore")) == "ignore",
        bool(model.sum_to_one),
        np.dtype(np.float64) if divergence else least_precision(shape),
    )


def dataset_of(
    model: Options, matrix: Matrix, sample_weight: Any, entry_weight: Any, W: Any = None, k: int = 0
) -> Dataset:
    given = {ENTRY_WEIGHT: (entry_weight, matrix.shape[1]), GIVEN_W: (W, k)}
    sides = {
        name: open_aligned(values, matrix, name, n_columns=width)
        for name, (values, width) in given.items()
        if values is not None
    }
    rule = Rule(
        negative=model.negative == "allow",
        missing=model.missing == "ignore",
        negative_advice="If they are noise, negative='allow' fits them as they are.",
        missing_advice="missing='ignore' leaves such entries out of the cost.",
    )
    rules = {MAIN: rule} | dict.fromkeys(sides, Rule(negative=False))
    return weighted(matrix, sample_weight, aligned=sides, rules=rules)


def feature_weights(values: Any, matrix: Matrix) -> Array:
    if values is None:
        return np.ones(matrix.shape[1])
    weights = column_values(values, matrix, "feature_weight")
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(
            f"feature_weight must be finite and not negative, but is {weights[bad[0]]} for "
            f"column {bad[0]}."
        )
    if not weights.any():
        raise InputError("Every feature weight is zero; at least one column must count.")
    return weights


def prior_of(
    model: Options, W: Any, H: Any, matrix: Matrix
) -> tuple[Array | None, tuple[int, ...]]:
    """Return the given rows of H, and which of them are fixed."""
    if model.init is not None:
        parameters.choice("init", model.init, INITS)
    if model.init == "custom" and W is None and H is None:
        raise InputError("init='custom' needs W or H, or both, in the call to fit.")
    if model.init != "custom" and (W is not None or H is not None):
        raise InputError("W and H are used only with init='custom'.")
    H = match_columns(H, matrix._recipe.features, "H")
    prior = None if H is None else parameters.finite_rows("H", H, matrix.shape[1])
    if prior is not None and (prior < 0).any():
        row, column = np.argwhere(prior < 0)[0]
        raise InputError(f"H is negative at row {row}, column {column}.")
    fixed = fixed_rows(model)
    n_given = 0 if prior is None else len(prior)
    if fixed and fixed[-1] >= n_given:
        raise InputError(
            f"fixed_components lists row {fixed[-1]}, but {n_given} rows of H were given. Pass "
            "them as fit(X, H=...), with init='custom'."
        )
    return prior, fixed


def fixed_rows(model: Options) -> tuple[int, ...]:
    listed = model.fixed_components
    listed = [] if listed is None else list(listed) if np.iterable(listed) else [listed]
    return tuple(sorted({parameters.count("fixed_components", row, 0) for row in listed}))


def needs_of(k: int, objective: Objective, dataset: Dataset) -> Needs:
    n_columns = dataset.shape[1]
    components = summary = 8 * k * n_columns
    # A task holds H in the kernels' layout, its sums, and a copy of either while it makes them.
    task = SCRATCH_BYTES + 8 * n_columns * (3 * k + 14) + 300 * k * k
    advice = f"The {k}×{n_columns} components are held several times over; try fewer."
    if objective.gaps or ENTRY_WEIGHT in dataset.aligned:
        summary *= 2 if objective.divergence else (k + 3) // 2
        task += 3 * summary
        advice = f"Gaps and entry weights take a {k}×{k} matrix a column; try fewer components."
    return Needs(
        task=task,
        summary=summary,
        row=16 * k + 24,
        driver=4 * components + summary,
        peak=8 * components + 2 * summary,
        accumulates=True,
        advice=advice,
    )


def row_needs(k: int, objective: Objective, dataset: Dataset) -> Needs:
    """Return what it takes to find W alone."""
    return replace(needs_of(k, objective, dataset), driver=0, summary=0, peak=0)


def with_trail(needs: Needs, k: int, shape: tuple[int, int], max_iter: int) -> Needs:
    """Add what multiplicative updates keep: every H so far, or W itself where that is less."""
    trail = 8 * k * min(max_iter * shape[1], max(shape[0], LONG_TRAIL // (8 * k)))
    advice = needs.advice
    if 2 * trail > needs.peak:
        advice = (
            f"solver='mu' keeps the components of all max_iter={max_iter} iterations. Lower "
            "max_iter, or use solver='auto'."
        )
    task, driver = needs.task + 2 * needs.summary, needs.peak + 2 * trail
    return replace(needs, task=task, driver=driver, sticky=True, advice=advice)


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
        dataset = dataset_of(self, matrix, None, None)
        method, H = self._exact_method(matrix), self.components_
        needs = row_needs(len(H), method.objective, dataset)
        norms = partial(linear.residual_norms, method.scorer(H), H, None)
        return self._per_row(dataset, norms, None, needs=needs)

    def score(
        self, X: Any, y: None = None, *, sample_weight: Any = None, entry_weight: Any = None
    ) -> float:
        """Return the negative of the reconstruction error on X."""
        matrix = self._matrix_like_fit(X)
        dataset = dataset_of(self, matrix, sample_weight, entry_weight)
        method = self._exact_method(matrix)
        needs = needs_of(self._width, method.objective, dataset)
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
        curve, H = over_columns(curve, self._recipe.features), self.components_
        factors, misfits = compare(H, curve)
        if component == "closest":
            component = closest(misfits, curve)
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
        if misfits[index] > MOST_MISFIT:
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
        selection, objective, k = dataset, method.objective, method.n_components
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
        return Alternating(objective_of(self, matrix.shape, self.feature_weight_), self._width)

    def _solved(self, matrix: Matrix, entry_weight: Any) -> PerRow:
        dataset = dataset_of(self, matrix, None, entry_weight)
        method, H = self._exact_method(matrix), self.components_
        needs = row_needs(len(H), method.objective, dataset)
        scores = self._per_row(dataset, method.scorer(H), len(H), needs=needs)
        return labelled_like(matrix, scores)

    def _results_for(self, matrix: Matrix, entry_weight: Any = None) -> dict[str, PerRow]:
        return {"scores": self._solved(matrix, entry_weight)}


def _named_scores(scorer: Scorer, block: Block) -> dict[str, Array]:
    return {"scores": scorer(block)}

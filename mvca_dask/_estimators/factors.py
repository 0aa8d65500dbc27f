"""What NMF, ConsensusNMF and Unmixing share, as factorisations X ≈ WH.

The functions that take a `model` are public methods of all three. They use its `components_`, its
`feature_weight_`, and `_objective`, which is `checked_objective` with any penalties.
"""

import copy
import warnings
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs, PassCounter, Solver
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._estimators import base, parameters
from mvca_dask._estimators.base import Estimator, Fitted, Model, PerRow, apply_to_rows
from mvca_dask._estimators.iterative import Setup, cheap_rows, make_schedule, score_rows
from mvca_dask._kernels.tiles import least_precision
from mvca_dask._matrix.aligned import match_columns, open_aligned
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import note_rows
from mvca_dask._methods import linear, nmf
from mvca_dask._methods.nmf import ENTRY_WEIGHT, Objective
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.scoring import Scorer, pass_needs, relative_error
from mvca_dask._methods.nmf.starts import FactorMethod
from mvca_dask._solvers.fitting import Run
from mvca_dask._solvers.method import Schedule
from mvca_dask._storage.results import RowResults

LOSSES = ("frobenius", "kullback-leibler")
#: The arrays that all three save. Only `rescale` gives the last two.
ARRAYS: dict[str, tuple[str, ...]] = {
    "components": ("component", "feature"),
    "reference_curves": ("component", "feature"),
    "misfits": ("component",),
}
#: How far a component may be from a curve and still be that curve. On the simulated PET phantom,
#: Unmixing's blood is 2 to 4% off its samples, and NMF's 9 to 19%. In a real scan's regions and a
#: real DCE series, which have no pure blood, it is over 40% off.
MOST_MISFIT = 0.25
#: Misfits that differ by less than this, the noise of blood samples, cannot be told apart.
LEAST_LEAD = 0.03


def checked_objective(model: Estimator, shape: tuple[int, int], feature_weight: Array) -> Objective:
    """Check those of the loss's parameters that the model has, and return it without penalties."""
    loss, missing = getattr(model, "beta_loss", "frobenius"), getattr(model, "missing", "raise")
    if isinstance(loss, Real) and loss in (1, 2):
        loss = "kullback-leibler" if loss == 1 else "frobenius"
    divergence = parameters.choice("beta_loss", loss, LOSSES) == "kullback-leibler"
    objective = Objective(
        divergence,
        np.dtype(np.float64) if divergence else least_precision(shape),
        None if (feature_weight == 1).all() else feature_weight,
        gaps=parameters.choice("missing", missing, ("raise", "ignore")) == "ignore",
        negatives=parameters.choice("negative", model.negative, ("raise", "allow")) == "allow",
        sum_to_one=parameters.flag("sum_to_one", getattr(model, "sum_to_one", False)),
    )
    is_multiplicative = getattr(model, "solver", None) == "mu"
    if (divergence or is_multiplicative) and (objective.negatives or objective.sum_to_one):
        unable = "The Kullback–Leibler loss" if divergence else "solver='mu'"
        option = "negative='allow'" if objective.negatives else "sum_to_one"
        raise InputError(
            f"{unable} cannot honour {option}; solver='auto' with beta_loss='frobenius' can."
        )
    return objective


def dataset_of(objective: Objective, matrix: Matrix, sample_weight: Any, **sides: Any) -> Dataset:
    """Return X with the values that it may hold. `sides` are the entry weights, and an opened W."""
    if (weights := sides.pop(ENTRY_WEIGHT, None)) is not None:
        sides[ENTRY_WEIGHT] = open_aligned(weights, matrix, ENTRY_WEIGHT, n_columns=matrix.shape[1])
    rule = Rule(
        negative=objective.negatives,
        missing=objective.gaps,
        negative_advice="If they are noise, negative='allow' fits them as they are.",
        missing_advice="missing='ignore' leaves such entries out of the cost.",
    )
    rules = {MAIN: rule} | dict.fromkeys(sides, Rule(negative=False))
    return base.weighted(matrix, sample_weight, aligned=sides, rules=rules)


def scheduled(model: Any, method: Alternating, dataset: Dataset) -> tuple[Alternating, Schedule]:
    """Choose the samples, the default tolerances, and how rough the passes may be."""
    objective, k = method.objective, method.n_components
    (n_rows, n_columns), per_row = dataset.shape, dataset.entries_per_row
    per_entry = objective.gaps or ENTRY_WEIGHT in dataset.aligned
    sparse_solver = method.suits_sparse_solver(dataset.sparse, per_entry)
    # That solver holds W, and float32 copies of the rows and of their transpose.
    extra = 12 * k + per_row * (4 if dataset.sparse else 16) if sparse_solver else 0
    tols, size, n_larger = nmf.TOLERANCES, max(nmf.SAMPLE_SIZE, cheap_rows(dataset)), 0
    if sparse_solver and per_row * n_rows >= nmf.MANY_ENTRIES:
        tol = tols.passes if objective.divergence else tols.sample
        tols = tols._replace(whole=tol, sample=tol)
    large = n_rows > size and per_row * n_rows >= nmf.LARGE_FIT
    if large and n_rows >= nmf.PASS_RATIO * size:
        spilled = nmf.DIVERGENCE_SPILLED_TOL if objective.divergence else nmf.SQUARES_SPILLED_TOL
        tols = tols._replace(passes=nmf.LARGE_TOL, spilled=spilled)
        n_larger = max(int(nmf.ENTRIES_PER_PARAMETER * k * n_columns / per_row), 4 * size)
    if large and sparse_solver and not objective.divergence:
        # Draw rows by their length. Such a sample says more than a far larger uniform one, and
        # misses no row that would be worth a component, so its model needs no mending.
        schedule = make_schedule(model, dataset, k, size // 2, extra=extra)
        schedule = replace(schedule, entries_per_row=per_row, mends_on_sample=False)
    else:
        schedule = make_schedule(model, dataset, k, size, extra=extra, n_larger=n_larger)
        schedule = replace(schedule, n_worst=nmf.N_WORST)
    if large and not per_entry and (sparse_solver or not objective.divergence):
        tol = tols.passes if schedule.tol is None else schedule.tol
        method = replace(method, slack=min(tol / 4, nmf.MOST_SLACK))
    return method, replace(schedule, default_tols=tols)


def finish(setup: Setup, run: Run, as_given: bool = False) -> Solver[Fitted]:
    """Return the fitted values. The order and scale of H stay if `as_given`, or with penalties."""
    method, passes = setup.method, PassCounter()
    assert isinstance(method, FactorMethod)
    H = yield from method.final_components(run.model, run.totals)
    sort = not (as_given or method.objective.penalised)
    normalise = sort and not method.objective.sum_to_one
    fitted = fitted_factors(method.objective, run, H, method.free, sort=sort, normalise=normalise)
    return replace(fitted, n_passes=passes.spent)


def row_results(setup: Setup, model: State) -> RowResults:
    """Say how the last pass can find W, so that saving it needs no further read."""
    assert isinstance(setup.method, Alternating)
    scorer, kind = Scorer(setup.method.objective, model["H"]), (setup.matrix.dtype, len(model["H"]))
    return RowResults(lambda block: {"scores": scorer(block)}, {"scores": kind})


def fitted_factors(
    objective: Objective, run: Run, H: Array, free: Array, *, sort: bool, normalise: bool
) -> Fitted:
    """Return the fitted values that all three have.

    With `sort`, the largest contribution comes first. With `normalise`, components have unit
    length, or sum to 1 under the divergence. Only the `free` ones are reported if unused.
    """
    sums, k = run.totals.sums, len(H)
    if objective.divergence:
        sizes, contributions = H.sum(axis=1), (sums["below"].T * H).sum(axis=1)
    else:
        sizes = np.linalg.norm(H, axis=1)
        contributions = sums["usage"] * sizes**2
    order = np.argsort(-contributions, kind="stable") if sort else np.arange(k)
    scales = np.where(sizes > 0, sizes, 1) if normalise else np.ones(k)
    values: dict[str, Any] = {
        "components": (H / scales[:, None])[order],
        "n_components": k,
        "feature_weight": objective.column_weights(H.shape[1]),
        "reconstruction_err": float(np.sqrt(2 * sums["error"])),
    }
    if (share := relative_error(objective, run.totals)) is not None:
        values["relative_error"] = share
    if "stability" in run.model:
        values["stability"] = run.model["stability"][order]
    notes = []
    if n_unused := np.count_nonzero((sums["usage"] * H.any(axis=1) == 0) & free):
        notes.append(f"{n_unused} of the {k} components are zero, or are used by no row.")
    if sums.get("unexplained"):
        values["converged"] = False
        notes.append(
            "Some counts lie where every component is zero, so the divergence is infinite and "
            "reconstruction_err_ understates it. Give H no column of zeros."
        )

    def arrange(W: PerRow) -> Any:
        return (W * scales.astype(W.dtype))[:, order]

    return Fitted(values, 0, [FitWarning(note) for note in notes], arrange)


# The estimators take the next functions as their methods.


def tags(self: Estimator) -> Any:
    found = Estimator.__sklearn_tags__(self)
    found.input_tags.positive_only = self.negative != "allow"
    found.input_tags.allow_nan = getattr(self, "missing", None) == "ignore"
    return found


def transform(self: Estimator, X: Any, *, entry_weight: Any = None) -> PerRow:
    """Return the best W for X, (n, k), under the fit's column weights and penalties."""
    return results_for(self, self._matrix_like_fit(X), entry_weight)["scores"]


def shares(self: Estimator, X: Any, *, entry_weight: Any = None) -> PerRow:
    """Return each component's share of each row's fitted total, (n, k).

    Unlike the scores, they do not depend on the components' scales. A row's shares sum to 1, and
    an empty row's are equal.
    """
    return results_for(self, self._matrix_like_fit(X), entry_weight, shares=True)["shares"]


def inverse_transform(self: Estimator, X: Any) -> PerRow:
    """Return the rows, (n, d), that have the scores X. They have no gaps."""
    check_is_fitted(self)
    return base.reconstruct(self, X, self.components_)


def results_for(
    self: Estimator, matrix: Matrix, entry_weight: Any = None, shares: bool = False
) -> dict[str, PerRow]:
    objective, dataset, needs = _prepared(self, matrix, None, entry_weight)
    scorer, needs = Scorer(objective, self.components_), replace(needs, summary=0)
    W = apply_to_rows(self, dataset, scorer, self.n_components_, needs=needs)
    return with_shares(self, W, matrix, shares)


def with_shares(model: Estimator, W: Any, matrix: Matrix, shares: bool) -> dict[str, PerRow]:
    results = {"scores": W}
    if shares:
        parts = W * model.components_.sum(axis=1).astype(W.dtype)
        # A row that is fitted by zeros has equal shares. Shares of 0 would not sum to 1, and such
        # rows alone would then set the intercept of a regression on the shares.
        parts = parts + (parts.sum(axis=1, keepdims=True) == 0)
        results["shares"] = parts / parts.sum(axis=1, keepdims=True)
    return {name: note_rows(rows, matrix._samples) for name, rows in results.items()}


def residual_norms(self: Estimator, X: Any) -> PerRow:
    """Return each row's Euclidean distance from its reconstruction, over its known entries."""
    objective, dataset, needs = _prepared(self, self._matrix_like_fit(X), None, None)
    H = self.components_
    norms = partial(linear.residual_norms, Scorer(objective, H), H, None)
    return apply_to_rows(self, dataset, norms, None, needs=replace(needs, summary=0))


def score(
    self: Estimator, X: Any, y: None = None, *, sample_weight: Any = None, entry_weight: Any = None
) -> float:
    """Return the negative of the reconstruction error on X."""
    matrix = self._matrix_like_fit(X)
    objective, dataset, needs = _prepared(self, matrix, sample_weight, entry_weight)
    method = Alternating(objective, self.n_components_)
    totals = score_rows(type(self).__name__, dataset, method, {"H": self.components_}, needs)
    return -float(np.sqrt(2 * totals.sums["error"]))


def rescale(self: Model, component: int | str, curve: Any) -> Model:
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
    H = self.components_
    objective = self._objective(H.shape, self.feature_weight_)
    if objective.sum_to_one or objective.penalised:
        raise InputError("rescale would change a fit with sum_to_one or penalties.")
    curve = _checked_curve(curve, self._recipe.features)
    sampled = ~np.isnan(curve)
    samples, parts = curve[sampled], H[:, sampled]
    squares = np.vecdot(parts, parts)
    factors = np.maximum(parts @ samples, 0) / np.where(squares > 0, squares, 1)
    misfits = np.linalg.norm(factors[:, None] * parts - samples, axis=1) / np.linalg.norm(samples)
    if component == "closest":
        component = _closest(misfits, curve)
    if (index := parameters.count("component", component, 0)) >= len(H):
        raise InputError(f"There is no component {index}: the model has {len(H)}.")
    if not factors[index] > 0:
        raise InputError(
            f"No positive factor takes component {index} to the curve, at the "
            f"{len(samples)} places where that is sampled."
        )
    scaled = copy.deepcopy(self)
    scaled.components_ = H * np.where(np.arange(len(H)) == index, factors, 1)[:, None]
    scaled.reference_curves_ = getattr(self, "reference_curves_", np.full(H.shape, np.nan))
    scaled.misfits_ = getattr(self, "misfits_", np.full(len(H), np.nan))
    scaled.reference_curves_[index], scaled.misfits_[index] = curve, misfits[index]
    opening = f"Component {index} is not the curve that it was scaled to"
    scaled.warnings_ = tuple(note for note in self.warnings_ if not note.startswith(opening))
    if misfits[index] > MOST_MISFIT:
        note = f"{opening}: it is {misfits[index]:.0%} off, so its scale means little."
        scaled.warnings_ += (note,)
        warnings.warn(note, FitWarning, stacklevel=2)
    return scaled


def _prepared(
    model: Estimator, matrix: Matrix, sample_weight: Any, entry_weight: Any
) -> tuple[Objective, Dataset, Needs]:
    """Return the objective, the rows and the memory for one pass under the fitted components."""
    objective = model._objective(matrix.shape, model.feature_weight_)
    needs = pass_needs(objective, model.n_components_, matrix.shape[1], entry_weight is not None)
    dataset = dataset_of(objective, matrix, sample_weight, entry_weight=entry_weight)
    return objective, dataset, replace(needs, driver=0, peak=0)


def _checked_curve(curve: Any, features: Axes) -> Array:
    """Return a curve's values for the columns that were fitted."""
    values = np.asarray(match_columns(curve, features, "The curve"), dtype=np.float64)
    if features.keep is not None and values.shape == (features.size,):
        values = values[features.keep]
    if values.shape != (features.n_kept,) or np.isinf(values).any():
        raise InputError(
            f"The curve must be {features.n_kept} finite values, NaN where not sampled; it has "
            f"the shape {values.shape}."
        )
    if not np.nan_to_num(values).any():
        raise InputError("The curve has no sample other than zero, so it gives no scale.")
    return values


def _closest(misfits: Array, curve: Array) -> int:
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

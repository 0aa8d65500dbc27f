"""From NMF's parameters to its objective and method, refusing what a solver cannot honour."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Protocol

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Needs
from mvca_dask._engine.checks import Rule
from mvca_dask._engine.dataset import MAIN, Dataset
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import weighted
from mvca_dask._kernels.tiles import SCRATCH_BYTES, least_precision
from mvca_dask._matrix.aligned import column_values, match_columns, open_aligned
from mvca_dask._matrix.matrix import Matrix, recipe_of
from mvca_dask._methods.nmf.multiplicative import LONG_TRAIL
from mvca_dask._methods.nmf.objective import ENTRY_WEIGHT, GIVEN_W, Objective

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
    H = match_columns(H, recipe_of(matrix).features, "H")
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
    n_columns = dataset.selection.shape[1]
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

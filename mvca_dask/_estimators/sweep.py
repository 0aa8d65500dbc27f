"""Compare numbers of components or clusters, for little more than the cost of one fit."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvca_dask._core.block import Array, Block
from mvca_dask._core.combining import counted, on, once, together
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.reduction import Context, Needs, Reduction, Solver
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.sharing import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import (
    Estimator,
    Fitted,
    conclude,
    left_over_by,
    numeric,
    truncate,
    weighted,
)
from mvca_dask._estimators.factors.base import Factorisation
from mvca_dask._estimators.fcm import FuzzyCMeans
from mvca_dask._estimators.iterative import (
    IterativeEstimator,
    Setup,
    finished,
    holding_sample,
    setup_of,
)
from mvca_dask._estimators.keca import KernelECA
from mvca_dask._estimators.kmeans import KMeans
from mvca_dask._estimators.mvca import MVCA
from mvca_dask._estimators.pca import PCA
from mvca_dask._kernels.tiles import unit_rows
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods import agreement, selection
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._solvers import fitting
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.rehearsal import Rehearsal, rehearse
from mvca_dask._solvers.sampling import Sample, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Of held-out errors this close to the least, the one with the fewest components wins.
CLOSE_ENOUGH = 1.01
# A Xie–Beni index this close to the least is as good as it.
TIED = 1.1
# Each k is also fitted to so many random halves of the sample, of at most so many rows.
N_HALVES, HALF_ROWS = 4, 4096


class _Verdict(NamedTuple):
    table: pd.DataFrame
    criterion: str
    best_k: int
    stands_out: bool


@dataclass(frozen=True)
class SweepResult:
    """What :func:`sweep` found."""

    #: A row for each k, which is its index.
    table: pd.DataFrame
    #: The column of the table that decided.
    criterion: str
    best_k: int
    #: Fitted to all the rows, with `best_k` components or clusters.
    best_estimator: Estimator
    #: Why the best k may not be the right one.
    warnings: tuple[str, ...] = ()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the criterion against k, with the best k marked."""
        from mvca_dask import plot

        return plot.sweep(self, ax=ax)


def sweep(estimator: Estimator, X: Any, ks: Iterable[int], **fit_params: Any) -> SweepResult:
    """Compare every k, and fit the best.

    The iterative methods converge each k on a sample, score them all in one shared pass, and
    finish only the winner. The others need a single fit. The table's ``stability``, from 0 to 1,
    says how well fits to random halves of a sample agree. A warning says if no k stands out, or if
    the best is at an end of the range.

    ===========  ====================  ======================================================
    Estimator    Criterion             Best k
    ===========  ====================  ======================================================
    KMeans       within_variance       its elbow; a sampled ``silhouette`` stands beside it
    FuzzyCMeans  xie_beni              the least; ``partition_coefficient`` stands beside it
    NMF and kin  held_out_error        the smallest k within 1% of the least
    PCA, MVCA    retained              the elbow of the rest; for MVCA, after the first axis
    ===========  ====================  ======================================================

    Parameters
    ----------
    estimator : estimator
        It is cloned, and supplies every other parameter.
    X : matrix
        Whatever :func:`open_matrix` takes, or its result.
    ks : iterable of int
    **fit_params
        Passed on as to `fit`.

    Returns
    -------
    SweepResult
    """
    if not isinstance(estimator, IterativeEstimator | PCA | MVCA | KernelECA):
        raise InputError(f"sweep takes this package's estimators, not {estimator!r}.")
    if not isinstance(ks, Iterable):
        raise InputError(f"ks must list the numbers to compare, such as range(2, 10), not {ks!r}.")
    if unknown := set(fit_params) - (set(signature(estimator.fit).parameters) - {"X", "y"}):
        raise InputError(f"{type(estimator).__name__}.fit takes no {', '.join(sorted(unknown))}.")
    candidates = sorted({parameters.count("Each k", k) for k in ks})
    if not candidates:
        raise InputError("ks is empty; give the numbers to compare, such as range(2, 10).")
    matrix = as_matrix(numeric(X))
    compare = _sweep_iterative if isinstance(estimator, IterativeEstimator) else _sweep_spectral
    verdict, model = compare(estimator, matrix, candidates, fit_params)
    doubts = _doubts(verdict, min(matrix.shape), 1 + isinstance(estimator, KMeans | FuzzyCMeans))
    for doubt in doubts:
        warnings.warn(doubt, FitWarning, stacklevel=2)
    return SweepResult(verdict.table, verdict.criterion, verdict.best_k, model, doubts)


def _doubts(verdict: _Verdict, most: int, fewest: int) -> tuple[str, ...]:
    ks, k, doubts = verdict.table.index, verdict.best_k, []
    if len(ks) > 1 and not verdict.stands_out:
        doubts.append(f"No k stands out by {verdict.criterion}, so {k} is a weak choice.")
    if len(ks) > 1 and (k == ks[-1] != most or k == ks[0] > fewest):
        doubts.append(f"The best k, {k}, is at the edge of the range. Try a wider one.")
    return tuple(doubts)


def _halves(sample: Sample, least: int, rng: np.random.Generator) -> list[Sample]:
    """Return pairs of halves that share no row, or none if the rows are too few."""
    usable = np.flatnonzero(sample.block.counts)
    size, halves = min(len(usable) // 2, max(HALF_ROWS, 32 * least)), []
    for _ in range(N_HALVES // 2 * (size >= least)):
        for some in np.sort(rng.permutation(usable)[: 2 * size].reshape(2, size)):
            halves.append(Sample(sample.block.take(some), sample.index[some], whole=False))
    return halves


def _with_neighbours(ks: list[int], most: int) -> list[int]:
    """An elbow at either end shows only beside the k beyond it."""
    return sorted({*ks, *(k for k in (ks[0] - 1, ks[-1] + 1) if 1 <= k <= most)})


def _sweep_spectral(
    estimator: Estimator, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> tuple[_Verdict, Estimator]:
    if getattr(estimator, "rotation", None) or getattr(estimator, "missing", "raise") != "raise":
        raise InputError(
            "sweep needs axes that do not change with k; leave rotation and missing out."
        )
    tried = _with_neighbours(ks, min(matrix.shape))
    model = clone(estimator).set_params(n_components=tried[-1]).fit(matrix, **fit_params)
    left_over = left_over_by(model)
    if isinstance(estimator, PCA):
        tried = [0, *tried] if ks[0] == 1 else tried
    bends = selection.bends(tried, left_over[tried], ks)
    table = pd.DataFrame(
        {"retained": 1 - left_over[ks] / (left_over[0] or 1)}, pd.Index(ks, name="k")
    )
    if isinstance(estimator, PCA):
        table["truncation_error"] = left_over[ks]
    table["stability"] = _stability_of_axes(estimator, matrix, ks, fit_params.get("sample_weight"))
    truncate(model, best_k := ks[bends.argmax()])
    return _Verdict(table, "retained", best_k, selection.is_sharp(bends)), model


def _stability_of_axes(
    estimator: Estimator, matrix: Matrix, ks: list[int], sample_weight: Any
) -> Array | float:
    """Return how far the scores of fits to two halves of a sample span the same space."""
    if getattr(estimator, "kernel", None) == "precomputed":
        return np.nan
    dataset = weighted(matrix, sample_weight)
    size = int(min(HALF_ROWS, memory_budget() / 16 // dataset.row_bytes)) + 1
    rng = np.random.default_rng(parameters.seed_from(estimator.random_state))
    drawing = draw(Context(matrix.shape, dataset.weights is not None), size, rng)
    needs = Needs(driver=int(2 * size * dataset.row_bytes))
    sample = run_job(Job("sweep", dataset, needs, drawing, rereads=False))
    model = clone(estimator).set_params(n_components=ks[-1])
    model.set_params(**dict.fromkeys(model.get_params().keys() & {"checkpoint"}))
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fits = (
            model.fit(half.block.rows, sample_weight=half.block.weights)
            for half in _halves(sample, ks[-1] + 1, rng)
        )
        scores = [np.asarray(fit.transform(sample.block.rows)) for fit in fits]
    pairs = zip(scores[::2], scores[1::2], strict=True)
    found = [[selection.shared_span(a[:, :k], b[:, :k]) for k in ks] for a, b in pairs]
    return np.mean(found, axis=0) if found else np.nan


def _sweep_iterative(
    estimator: Estimator, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> tuple[_Verdict, Estimator]:
    if estimator.checkpoint is not None:
        raise InputError("sweep makes too few passes to checkpoint; leave checkpoint out.")
    if getattr(estimator, "max_passes", None) is not None:
        raise InputError("sweep sets its own passes; leave max_passes out.")
    if fit_params.get("W") is not None or not isinstance(estimator.init, str | None):
        raise InputError("A given start has one k, so sweep cannot use it.")
    if isinstance(estimator, FuzzyCMeans) and ks == [1]:
        raise InputError("The Xie–Beni index needs at least two clusters.")
    tried = _with_neighbours(ks, matrix.shape[0]) if isinstance(estimator, KMeans) else ks
    size = "n_clusters" if hasattr(estimator, "n_clusters") else "n_components"
    models = {k: clone(estimator).set_params(**{size: k}) for k in tried}
    setups = {k: setup_of(model, matrix, **fit_params) for k, model in models.items()}
    setups = {k: holding_sample(setup) for k, setup in setups.items()}
    largest = replace(setups[tried[-1]], start=None)
    held = len(tried) * largest.needs.summary
    needs = largest.total_needs
    needs = replace(needs, task=needs.task + held, driver=needs.driver + 4 * held)
    seed = parameters.seed_from(estimator.random_state)

    def solver() -> Solver[tuple[_Verdict, Fitted]]:
        comparing = _compare(setups, ks, seed, hold_out=isinstance(estimator, Factorisation))
        (verdict, run), n_passes = yield from counted(comparing, matrix.shape[0])
        k = verdict.best_k
        return verdict, (yield from finished(models[k], setups[k], run, n_passes))

    verdict, fitted = run_job(Job("sweep", largest.dataset, needs, solver()))
    conclude(models[verdict.best_k], matrix, fitted)
    return verdict, models[verdict.best_k]


def _rehearsed(setup: Setup, sample: Sample, rng: np.random.Generator) -> Solver[Rehearsal]:
    starts = yield from on(sample.block, setup.method.find_starts(sample, rng, setup.schedule))
    return (yield from rehearse(setup.method, setup.schedule, sample, starts))


def _replicated(
    setup: Setup, sample: Sample, halves: list[Sample], rng: np.random.Generator
) -> Solver[tuple[Rehearsal, float]]:
    """Return the best model for a sample, and how well those for its halves agree with it."""
    method, schedule, others = setup.method, setup.schedule, []
    for half in halves:
        others.append((yield from _rehearsed(setup, half, rng)).model)
    starts = yield from on(sample.block, method.find_starts(sample, rng, schedule))
    if isinstance(method, Alternating):
        best = yield from rehearse(method, schedule, sample, starts)
        own, *theirs = (unit_rows(model["H"]) for model in (best.model, *others))
    else:
        # More starts make the optimum, and so the choice of k, depend less on the seed.
        alike = [starts[0] | {"centres": model["centres"]} for model in others]
        best = yield from rehearse(method, schedule, sample, starts + alike)
        own, *theirs = (model["centres"] for model in (best.model, *others))
    return best, float(agreement.stability(own, theirs).mean()) if theirs else np.nan


def _compare(
    setups: dict[int, Setup], ks: list[int], seed: int, *, hold_out: bool
) -> Solver[tuple[_Verdict, Run]]:
    """Return the verdict, and the best k's finished run."""
    rng, largest = np.random.default_rng(seed), setups[max(setups)]
    context = largest.context
    seen = sample = yield from largest.method.draw(context, largest.schedule.sample_size, rng)
    if hold_out:
        kept = np.flatnonzero(~selection.is_held_out(sample.index, seed))
        if not max(setups) <= len(kept) < len(sample.index):
            raise InputError(f"X has too few rows ({context.shape[0]}) to hold some out.")
        seen = Sample(sample.block.take(kept), sample.index[kept], whole=False)
    rehearsals, stability, halves = {}, {}, _halves(seen, 2 * max(setups), rng)
    for k, setup in setups.items():
        rehearsals[k], stability[k] = yield from _replicated(setup, seen, halves, rng)
    del halves
    found = [rehearsal.model for rehearsal in rehearsals.values()]
    table = pd.DataFrame({"stability": stability}).rename_axis("k")
    verdict = yield from (
        _compare_factors(setups, found, table, seed, context.shape)
        if hold_out
        else _compare_clusters(setups, found, table, sample, ks, seed)
    )
    setup, best = setups[verdict.best_k], rehearsals[verdict.best_k]
    if hold_out and not setup.schedule.max_iter:
        best = yield from _rehearsed(setup, sample, rng)
    elif hold_out and setup.method.learns_from_sample:
        best = yield from rehearse(setup.method, setup.schedule, sample, [best.model])
    loop = fitting.loop_of(context, setup.method, setup.schedule)
    run = yield from loop.iterate((yield from fitting.checked(loop, setup.schedule, sample, best)))
    table = verdict.table[[*verdict.table.columns[1:], "stability"]]
    return verdict._replace(table=table), run


def _sums(scorers: Iterable[Callable[[Block], Array]], n_rows: int) -> Solver[Array]:
    """Return a column of sums for each candidate, from one read."""
    solvers = (once(Reduction(scorer, phase="comparing")) for scorer in scorers)
    return np.column_stack((yield from together(solvers, n_rows)))


def _compare_factors(
    setups: dict[int, Setup],
    models: list[Any],
    table: pd.DataFrame,
    seed: int,
    shape: tuple[int, int],
) -> Solver[_Verdict]:
    scorers = []
    for setup, model in zip(setups.values(), models, strict=True):
        assert isinstance(setup.method, Alternating)
        score = partial(selection.held_out_sums, setup.method, model["H"], seed, shape[0])
        scorers.append(score)
    weights, losses = yield from _sums(scorers, shape[0])
    errors = np.sqrt(2 * losses / np.maximum(weights * shape[1], np.finfo(float).tiny))
    table["held_out_error"] = errors
    # On data with no noise, every k that is large enough errs by what the solver leaves.
    close = errors <= CLOSE_ENOUGH * errors.min() + 1e-3 * errors.max()
    return _Verdict(table, "held_out_error", int(table.index[close.argmax()]), not close.all())


def _compare_clusters(
    setups: dict[int, Setup],
    models: list[Any],
    table: pd.DataFrame,
    sample: Sample,
    ks: list[int],
    seed: int,
) -> Solver[_Verdict]:
    methods = [setup.method for setup in setups.values()]
    centres = [model["centres"] for model in models]
    scorers = [partial(selection.cluster_sums, *pair) for pair in zip(methods, models, strict=True)]
    weights, objectives, sharpness = yield from _sums(scorers, setups[ks[0]].matrix.shape[0])
    if not sharpness.any():
        table["inertia"], table["within_variance"] = objectives, objectives / weights
        table["silhouette"] = [
            selection.silhouette(sample.block, c, np.random.default_rng(seed)) for c in centres
        ]
        bends = selection.bends(list(setups), objectives, ks)
        return _Verdict(
            table.loc[ks], "within_variance", ks[bends.argmax()], selection.is_sharp(bends)
        )
    table["objective"], table["partition_coefficient"] = objectives, sharpness / weights
    table["xie_beni"] = list(map(selection.xie_beni, objectives / weights, centres))

    index = table["xie_beni"]
    # Above 1, the clusters' spread is more than their separation.
    stands_out = index.min() < 1 and (index <= TIED * index.min()).sum() == 1
    return _Verdict(table, "xie_beni", int(index.idxmin()), stands_out)

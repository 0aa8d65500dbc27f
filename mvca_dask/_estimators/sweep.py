"""Several fits in the same reads: any estimators, or one with several values of k to compare."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.utils import format_bytes
from sklearn.base import clone

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import BudgetError, FitWarning, InputError
from mvca_dask._core.limits import LIMITS, check_limit
from mvca_dask._core.passes import Context, Needs, PassCounter, Reduction, Solver, once, together
from mvca_dask._core.process import map_workers
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.session import Job, run_job, run_jobs
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, numeric, weighted
from mvca_dask._estimators.clustering import FuzzyCMeans, KMeans
from mvca_dask._estimators.iterative import Setup, finished, with_sample_in_memory
from mvca_dask._estimators.mvca import MVCA, KernelECA
from mvca_dask._estimators.nmf import NMF, ConsensusNMF
from mvca_dask._estimators.pca import PCA
from mvca_dask._estimators.unmixing import Unmixing
from mvca_dask._kernels.tiles import column_scales, scaled_columns, unit_rows
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods import agreement, selection
from mvca_dask._methods.nmf import Objective
from mvca_dask._methods.nmf.starts import filled_and_scaled
from mvca_dask._methods.unmixing import CornerSearch
from mvca_dask._solvers.fitting import SampleFit, draw_sample, fit_from_sample, fit_sample
from mvca_dask._solvers.method import Method, Schedule
from mvca_dask._solvers.sampling import Sample, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Spectral = PCA | MVCA | KernelECA
Clustering = KMeans | FuzzyCMeans
Factoring = NMF | ConsensusNMF | Unmixing


def fit_many(
    estimators: Iterable[Estimator],
    X: Any,
    *,
    sample_weight: Any = None,
    feature_weight: Any = None,
) -> list[Any]:
    """Fit several estimators to one matrix, in about as many reads as the slowest needs alone.

    Each becomes the model that its own `fit` gives. Those that the memory budget cannot hold
    together take turns, and with `feature_weight` the clusterings have a turn of their own. If one
    fails, none is changed. `X` and the weights are as in `fit`. The estimators are returned in a
    list. The ``n_passes_`` of each counts the reads that it used.

    Examples
    --------
    >>> import mvca_dask as md
    >>> X = [[0.0, 1.0], [1.0, 1.0], [10.0, 1.0], [11.0, 1.0]]
    >>> pca, kmeans = fit_many([md.PCA(1), md.KMeans(2)], X)
    >>> round(kmeans.inertia_, 6)
    1.0
    """
    if not isinstance(estimators, Iterable):
        raise InputError(f"fit_many takes a list of estimators, not {estimators!r}.")
    models = list(estimators)
    for model in models:
        if not isinstance(model, Estimator):
            raise InputError(f"fit_many takes this package's estimators, not {model!r}.")
    if len(set(map(id, models))) < len(models):
        raise InputError("An estimator is listed twice. Clone it to fit it twice.")
    matrix = as_matrix(numeric(X))
    weights = {"sample_weight": sample_weight, "feature_weight": feature_weight}
    jobs = [model._plan(matrix, **weights) for model in models]
    for model, fitted in zip(models, run_jobs(jobs), strict=True):
        model._set_fitted(fitted, matrix)
    return models


@dataclass(frozen=True)
class SweepResult:
    """What :func:`sweep` found."""

    #: A row for each k, which is its index.
    table: pd.DataFrame
    #: The column of the table that decided.
    criterion: str
    #: None if the data supports no k.
    best_k: int | None
    #: Fitted to all the rows, with `best_k` components or clusters, or None.
    best_estimator: Estimator | None
    #: Why there is no best k, or why it may not be the right one.
    warnings: tuple[str, ...] = ()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the criterion against k, with the best k marked."""
        from mvca_dask import plot

        return plot.sweep(self, ax=ax)


def sweep(estimator: Estimator, X: Any, ks: Iterable[int], **fit_params: Any) -> SweepResult:
    """Compare every k with the others and with noise, and fit the best.

    The iterative methods converge each k on a sample, score them all in one shared pass, and
    finish only the winner. The others need a single fit. :doc:`methods` gives each method's
    criterion, and explains the table. A warning says if the data supports no k, or if the best is
    barely ahead or at an end of the range.

    `estimator` is cloned, and supplies every parameter but k. `X` and `fit_params` are as in its
    `fit`.
    """
    if not isinstance(estimator, Spectral | Clustering | Factoring):
        raise InputError(f"sweep takes this package's estimators, not {estimator!r}.")
    if not isinstance(ks, Iterable):
        raise InputError(f"ks must list the numbers to compare, such as range(2, 10), not {ks!r}.")
    if unknown := set(fit_params) - (set(signature(estimator.fit).parameters) - {"X", "y"}):
        raise InputError(f"{type(estimator).__name__}.fit takes no {', '.join(sorted(unknown))}.")
    ks = list(islice(ks, LIMITS["values of k"] + 1))
    check_limit("values of k", len(ks), "ks")
    candidates = sorted({parameters.count("Each k", k) for k in ks})
    if not candidates:
        raise InputError("ks is empty; give the numbers to compare, such as range(2, 10).")
    matrix = as_matrix(numeric(X))
    if isinstance(estimator, Spectral):
        result = _sweep_spectral(estimator, matrix, candidates, fit_params)
    else:
        result = _sweep_iterative(estimator, matrix, candidates, fit_params)
    k, doubts = result.best_k, list(result.warnings)
    fewest, most = 2 if isinstance(estimator, Clustering) else 1, min(matrix.shape)
    if k is None:
        reason = "none describes the data better than it would describe noise"
        if result.table["above_noise"].any():
            reason = "every one leaves more than noise, and the error has no clear elbow"
        doubts.append(f"No k stands out, so no model was fitted: {reason}.")
    elif len(candidates) > 1 and (k == candidates[-1] != most or k == candidates[0] > fewest):
        doubts.append(f"The best k, {k}, is at the edge of the range. Try a wider one.")
    for doubt in doubts:
        warnings.warn(doubt, FitWarning, stacklevel=2)
    return replace(result, warnings=tuple(doubts))


def _sweep_spectral(
    estimator: Spectral, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> SweepResult:
    """Fit the largest k. The fit for any smaller k is its leading axes."""
    if isinstance(estimator, PCA) and (estimator.rotation or estimator.missing != "raise"):
        raise InputError("sweep needs the same axes for every k; leave rotation and missing out.")
    model = clone(estimator).set_params(n_components=ks[-1]).fit(matrix, **fit_params)
    left_over = _left_over(model)
    table = pd.DataFrame(index=pd.Index(ks, name="k"))
    table["retained"] = 1 - left_over[ks] / (left_over[0] or 1)
    if isinstance(model, PCA):
        table["truncation_error"] = left_over[ks]
    # These fits are repeatable without a seed, so the choice of k should be too.
    seed = 0 if estimator.random_state is None else parameters.seed_from(estimator.random_state)
    rng = np.random.default_rng(seed)
    stability: Array | float = np.nan
    if isinstance(model, KernelECA) and model.kernel == "precomputed":
        # A kernel matrix has no columns to shuffle, nor rows to halve.
        n_axes = selection.count_before_step(selection.log_steps(model.spectrum_[:, 0], ks[-1]))
    else:
        dataset = weighted(matrix, fit_params.get("sample_weight"))
        # Leave room for the sample's centred and shuffled copies, which are in float64.
        affordable = memory_budget() / 2 // (8 * dataset.row_bytes)
        size = int(min(max(selection.SUBSAMPLE_ROWS, 4 * ks[-1]), affordable)) + 1
        drawing = draw(Context(matrix.shape, dataset.weights is not None), size, rng)
        needs = Needs(driver=int(2 * size * dataset.row_bytes))
        sample = run_job(Job("sweep", dataset, needs, drawing, rereads=False))
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            n_axes = _axes_above_noise(model, sample.block, ks[-1], rng)
            stability = _stability_of_axes(estimator, sample, model.feature_weight_, ks, rng)
    table["above_noise"], table["stability"] = table.index <= n_axes, stability
    if not n_axes:
        return SweepResult(table, "retained", None, None)
    best_k = min(ks, key=lambda k: abs(k - n_axes))
    _truncate(model, best_k)
    return SweepResult(table, "retained", best_k, model)


def _left_over(model: Spectral) -> Array:
    """Return what the first 0, 1, …, k axes leave of the total, with no cancellation."""
    if isinstance(model, PCA):
        kept, rest = model.explained_variance_, model.truncation_error_
    elif isinstance(model, MVCA):
        kept = model.mean_vector_values_
        rest = model.feature_weight_ @ model.mean_**2 - kept.sum()
    else:
        kept = model.entropy_values_
        rest = model.spectrum_[:, 1].sum() - kept.sum()
    return np.cumsum(np.append(kept, max(rest, 0.0))[::-1])[::-1]


def _truncate(model: Estimator, k: int) -> None:
    """Keep only a fitted model's first k axes."""
    eigenvalues = model.explained_variance_ if isinstance(model, PCA) else model.eigenvalues_
    left, dropped = model.relative_error_**2, eigenvalues[k:].sum() / (eigenvalues.sum() or 1)
    model.relative_error_ = float(np.sqrt(left + (1 - left) * dropped))
    if isinstance(model, PCA):
        model.truncation_error_ += float(eigenvalues[k:].sum())
        n_left = min(model.n_samples_, np.count_nonzero(model.feature_weight_)) - k
        model.noise_variance_ = model.truncation_error_ / max(n_left, 1)
    elif isinstance(model, MVCA):
        model.n_proved_ = min(model.n_proved_, k)
    for name, dims in model._ARRAYS.items():
        if "component" in dims and hasattr(model, f"{name}_"):
            kept = getattr(model, f"{name}_").take(range(k), axis=dims.index("component"))
            setattr(model, f"{name}_", kept)
    model.n_components = model.n_components_ = k


def _axes_above_noise(model: Spectral, sample: Block, most: int, rng: np.random.Generator) -> int:
    if isinstance(model, KernelECA) and model.kernel == "rbf":
        # The kernel of pure noise has steps in its spectrum too, so only the excess counts.
        copy = agreement.shuffled(sample, rng)
        of_noise = clone(model).set_params(n_components=1, gamma=model.gamma_)
        of_noise.fit(copy.rows, sample_weight=copy.weights, feature_weight=model.feature_weight_)
        own = selection.log_steps(model.spectrum_[:, 0], most)
        by_chance = selection.log_steps(of_noise.spectrum_[:, 0], most)
        return selection.count_before_step(own - by_chance)
    rows = scaled_columns(sample.rows, column_scales(model.feature_weight_, least=0))
    if isinstance(model, PCA):
        rows = rows * (1 / model.scale_)
    elif isinstance(model, KernelECA) and model.kernel == "cosine":
        rows = unit_rows(rows)
    rows = rows.tocsr() if sp.issparse(rows) else rows
    centred, uncentred = selection.rank_above_noise(Block(rows, weights=sample.weights), most, rng)
    return centred if isinstance(model, PCA) and model.center else uncentred


def _stability_of_axes(
    estimator: Spectral, sample: Sample, weights: Array, ks: list[int], rng: np.random.Generator
) -> Array | float:
    """Return, for each k, how nearly fits to two halves of a sample span the same scores."""
    model = clone(estimator).set_params(n_components=ks[-1])
    if hasattr(model, "checkpoint"):
        model.set_params(checkpoint=None)
    scores = []
    for half in selection.halves(sample, ks[-1] + 1, rng):
        model.fit(half.block.rows, sample_weight=half.block.weights, feature_weight=weights)
        scores.append(np.asarray(model.transform(sample.block.rows)))
    pairs = zip(scores[::2], scores[1::2], strict=True)
    found = [[selection.shared_span(a[:, :k], b[:, :k]) for k in ks] for a, b in pairs]
    return np.mean(found, axis=0) if found else np.nan


def _sweep_iterative(
    estimator: Clustering | Factoring, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> SweepResult:
    """Fit every k to one sample, score them all in one pass, and finish only the best."""
    given, n_rows = estimator.get_params(), matrix.shape[0]
    for name in ("checkpoint", "max_passes"):
        if given.get(name) is not None:
            raise InputError(f"sweep makes only a few passes, and plans them; leave {name} out.")
    if fit_params.get("W") is not None or not isinstance(given.get("init"), str | None):
        raise InputError("A given start has one k, so sweep cannot use it.")
    if isinstance(estimator, FuzzyCMeans) and ks == [1]:
        raise InputError("The Xie–Beni index needs at least two clusters.")
    tried = selection.with_neighbours(ks, n_rows) if isinstance(estimator, KMeans) else ks
    size = "n_clusters" if isinstance(estimator, Clustering) else "n_components"
    models = {k: clone(estimator).set_params(**{size: k}) for k in tried}
    setups = {k: with_sample_in_memory(models[k]._setup(matrix, **fit_params)) for k in tried}
    largest = replace(setups[tried[-1]], start=None)
    asked, room = min(given.get("sample_size") or 0, n_rows), largest.schedule.sample_size
    if asked > room:
        budget = int(4 * asked * largest.schedule.row_bytes)
        raise BudgetError(
            f"sweep holds its sample in a quarter of mvca.memory, which is room for {room:,} rows. "
            f"sample_size={asked:,} needs a budget of {format_bytes(budget)}. "
            "Raise mvca.memory, or lower sample_size."
        )
    # The shared pass holds a summary for every k.
    needs, summaries = largest.total_needs, len(tried) * largest.needs.summary
    needs = replace(needs, task=needs.task + summaries, driver=needs.driver + 4 * summaries)
    seed = parameters.seed_from(estimator.random_state)

    def solver() -> Solver[tuple[SweepResult, Fitted | None, int]]:
        passes, rng = PassCounter(), np.random.default_rng(seed)
        sample = yield from draw_sample(largest.context, largest.schedule, rng)
        if isinstance(estimator, Clustering):
            if isinstance(estimator, FuzzyCMeans) and estimator.m == "auto":
                setups.update(_with_one_fuzziness(setups, sample, rng))
            fits, stability = _fit_each(setups, sample, rng)
            result = yield from _compare_clusters(setups, fits, sample.block, ks, seed)
        else:
            kept = np.flatnonzero(~selection.is_held_out(sample.index, seed))
            if not ks[-1] <= len(kept) < len(sample.index):
                raise InputError(f"X has too few rows ({n_rows}) to hold some out.")
            training = Sample(sample.block.take(kept), sample.index[kept], whole=False)
            fits, stability = _fit_each(setups, training, rng)
            result = yield from _compare_factors(setups, fits, sample.block, seed)
        result.table["stability"] = pd.Series(stability)
        if (k := result.best_k) is None or isinstance(estimator, Unmixing):
            return result, None, passes.spent
        setup, best = setups[k], fits[k]
        if isinstance(estimator, Factoring) and not setup.schedule.from_start:
            # Take back the rows that were held out.
            best = fit_sample(setup.method, setup.schedule, sample, [best.model])
        run = yield from fit_from_sample(setup.context, setup.method, setup.schedule, sample, best)
        return result, (yield from finished(models[k], setup, run, passes.spent)), passes.spent

    result, fitted, n_passes = run_job(Job("sweep", largest.dataset, needs, solver()))
    if result.best_k is None:
        return result
    best = models[result.best_k]
    if fitted is None:  # Unmixing does not iterate, so it cannot go on from a sample's model.
        best.fit(matrix, **fit_params).n_passes_ += n_passes
    else:
        best._set_fitted(fitted, matrix)
    return replace(result, best_estimator=best)


def _with_one_fuzziness(
    setups: dict[int, Setup], sample: Sample, rng: np.random.Generator
) -> dict[int, Setup]:
    """Give every k the m chosen at k-means' elbow. Xie–Beni indices compare only for equal m."""
    ks = list(setups)
    at_elbow = setups[ks[selection.kmeans_elbow(ks, sample.block, rng)[1].argmax()]]
    m = float(at_elbow.method.starts(sample.block, rng, at_elbow.schedule)[0]["m"])
    return {k: replace(own, method=replace(own.method, m=m)) for k, own in setups.items()}  # type: ignore[type-var]


def _fit_each(
    setups: dict[int, Setup], sample: Sample, rng: np.random.Generator
) -> tuple[dict[int, SampleFit], dict[int, float]]:
    """Return each k's fit to a sample, and how well fits to halves of the sample agree with it."""
    halves = selection.halves(sample, 2 * max(setups), rng)

    def fit_one(plan: tuple[Method, Schedule, np.random.Generator]) -> tuple[SampleFit, float]:
        others = [_fit_to(half, *plan).model for half in halves]
        fit = _fit_to(sample, *plan, others)
        models = [fit.model, *others]
        own, *theirs = (m["centres"] if "centres" in m else unit_rows(m["H"]) for m in models)
        return fit, float(agreement.stability(own, theirs).mean()) if theirs else np.nan

    # A setup holds the matrix, which must not be sent to a worker.
    plans = [(setup.method, setup.schedule, rng.spawn(1)[0]) for setup in setups.values()]
    fits, stability = zip(*map_workers(fit_one, plans), strict=True)
    return dict(zip(setups, fits, strict=True)), dict(zip(setups, stability, strict=True))


def _fit_to(
    sample: Sample,
    method: Method | CornerSearch,
    schedule: Schedule,
    rng: np.random.Generator,
    others: Iterable[State] = (),
) -> SampleFit:
    """Fit one k to a sample. A clustering also starts from the centres of the `others`."""
    if isinstance(method, CornerSearch):
        model = method.fit_sample(sample.block)
        return SampleFit(model, model, None)
    starts = method.starts(sample.block, rng, schedule)
    # More starts make the optimum, and so the choice of k, depend less on the seed.
    starts += [starts[0] | {"centres": other["centres"]} for other in others if "centres" in other]
    return fit_sample(method, schedule, sample, starts)


def _sums(scorers: Iterable[Callable[[Block], Array]]) -> Solver[Array]:
    """Sum each scorer over all the blocks in one pass, and return a column for each."""
    solvers = (once(Reduction(scorer, phase="comparing")) for scorer in scorers)
    return np.column_stack((yield from together(solvers)))


def _compare_factors(
    setups: dict[int, Setup], fits: dict[int, SampleFit], sample: Block, seed: int
) -> Solver[SweepResult]:
    """Choose k by the RMS error on held-out entries."""
    ks = list(setups)
    n_rows, n_columns = setups[ks[0]].matrix.shape
    objectives: dict[int, Objective] = {k: setups[k].method.objective for k in ks}  # type: ignore[attr-defined]
    held_out_sums = partial(selection.held_out_sums, seed, n_rows)
    scorers = (partial(held_out_sums, objectives[k], fits[k].model["H"]) for k in ks)
    weights, losses = yield from _sums(scorers)
    errors = np.sqrt(2 * losses / np.maximum(weights * n_columns, np.finfo(float).tiny))
    rng = np.random.default_rng(seed)
    some = selection.subsample(sample, ks[-1], rng)
    some = Block(filled_and_scaled(some, objectives[ks[0]]), weights=some.weights)
    most = max(ks[-1], 8) + selection.AXES_BEYOND
    centred, uncentred = selection.rank_above_noise(some, most, rng)
    table = pd.DataFrame({"held_out_error": errors}, pd.Index(ks, name="k"))
    table["above_noise"] = table.index <= uncentred
    best_k = selection.enough_factors(ks, errors, centred) if centred else None
    return SweepResult(table, "held_out_error", best_k, None)


def _compare_clusters(
    setups: dict[int, Setup], fits: dict[int, SampleFit], sample: Block, ks: list[int], seed: int
) -> Solver[SweepResult]:
    """Choose among those of `ks` whose clusters beat noise. `fits` may also have k beyond them."""
    tried, centres = list(fits), {k: fit.model["centres"] for k, fit in fits.items()}
    scorers = (partial(selection.cluster_sums, setups[k].method, fits[k].model) for k in tried)
    weights, objectives, sharpness = yield from _sums(scorers)
    table = pd.DataFrame(index=pd.Index(tried, name="k"))
    if is_fuzzy := sharpness.any():
        table["objective"], table["partition_coefficient"] = objectives, sharpness / weights
        table["xie_beni"] = list(map(selection.xie_beni, objectives / weights, centres.values()))
    else:
        table["inertia"], table["within_variance"] = objectives, objectives / weights
        table["silhouette"] = [
            selection.silhouette(sample, centres[k], np.random.default_rng(seed)) for k in tried
        ]
    real = selection.are_clusters(sample, [centres[k] for k in ks], np.random.default_rng(seed))
    table = table.loc[ks].assign(above_noise=real)
    eligible = table.index[real].tolist()
    criterion = "xie_beni" if is_fuzzy else "within_variance"
    if not eligible:
        return SweepResult(table, criterion, None, None)
    if is_fuzzy and (index := table.loc[eligible, criterion]).min() < selection.COMPACT:
        best_k, stands_out = int(index.idxmin()), (index <= selection.TIED * index.min()).sum() == 1
    else:
        if is_fuzzy:
            variances, bends = selection.kmeans_elbow(ks, sample, np.random.default_rng(seed))
            criterion, bends = "within_variance", bends[real]
            table.insert(len(table.columns) - 1, criterion, variances)
        else:
            bends = selection.bends(tried, objectives, eligible)
        best_k, stands_out = eligible[bends.argmax()], selection.is_sharp(bends)
    weak = f"No k stands out by {criterion}, so {best_k} is a weak choice."
    return SweepResult(table, criterion, best_k, None, () if stands_out or len(ks) < 2 else (weak,))

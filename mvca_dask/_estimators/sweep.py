"""Compare numbers of components or clusters, for little more than the cost of one fit."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.utils import format_bytes
from sklearn.base import clone

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import BudgetError, FitWarning, InputError
from mvca_dask._core.passes import Context, Needs, Reduction, Solver, counted, on, once, together
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.session import Job, run_job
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
from mvca_dask._estimators.clustering import FuzzyCMeans, KMeans
from mvca_dask._estimators.old_iterative import (
    IterativeEstimator,
    Setup,
    finished,
    holding_sample,
    setup_of,
)
from mvca_dask._estimators.keca import KernelECA
from mvca_dask._estimators.mvca import MVCA
from mvca_dask._estimators.pca import PCA
from mvca_dask._kernels.tiles import unit_rows
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods import agreement, noise, selection
from mvca_dask._methods.cluster.fcm import FuzzyMethod
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.starts import filled_and_scaled
from mvca_dask._solvers import old_fitting as fitting
from mvca_dask._solvers.old_fitting import Rehearsal, rehearse
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.sampling import Sample, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A Xie–Beni index this close to the least is as good as it.
TIED = 1.1
# Above this, the index is no guide. In many columns even distinct clusters spread as far as they
# lie apart, and it favours too few: five simulated blobs in 20 columns score 0.9 at k=4.
COMPACT = 0.5
# Each k is also fitted to so many random halves of the sample, of at most so many rows.
N_HALVES, HALF_ROWS = 4, 4096
# A factorisation looks so far past the largest k for axes above noise: in real data they go on.
AXES_BEYOND = 12

_ONLY_NOISE = "none describes the data better than it would describe noise"
_NO_END = "every one leaves more than noise, and the error has no clear elbow"


class _Verdict(NamedTuple):
    table: pd.DataFrame
    criterion: str
    best_k: int | None
    #: Whether the best k is well ahead of the others.
    stands_out: bool = True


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
    finish only the winner. The others need a single fit. The table's ``above_noise`` says whether
    a k finds more in a sample than in a structureless copy of it. Its ``stability``, from 0 to 1,
    says how well fits to random halves of the sample agree. Where the data supports no k, `best_k`
    and `best_estimator` are None. A warning says so, or that the best k is barely ahead or at an
    end of the range.

    ===========  ====================  ======================================================
    Estimator    Criterion             Best k
    ===========  ====================  ======================================================
    KMeans       within_variance       its elbow; a sampled ``silhouette`` stands beside it
    FuzzyCMeans  xie_beni              the least, or k-means' elbow if none is below 0.5
    NMF and kin  held_out_error        the smallest that leaves only noise, or a clear elbow
    PCA, MVCA    retained              the number of axes above noise
    KernelECA    retained              the largest step in the eigenvalues that noise lacks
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
    if k is None:
        reason = _NO_END if verdict.table["above_noise"].any() else _ONLY_NOISE
        return (f"No k stands out, so no model was fitted: {reason}.",)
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
) -> tuple[_Verdict, Estimator | None]:
    if getattr(estimator, "rotation", None) or getattr(estimator, "missing", "raise") != "raise":
        raise InputError(
            "sweep needs axes that do not change with k; leave rotation and missing out."
        )
    model = clone(estimator).set_params(n_components=ks[-1]).fit(matrix, **fit_params)
    left_over = left_over_by(model)
    table = pd.DataFrame(
        {"retained": 1 - left_over[ks] / (left_over[0] or 1)}, pd.Index(ks, name="k")
    )
    if isinstance(estimator, PCA):
        table["truncation_error"] = left_over[ks]
    # The axes need no seed to be repeatable, so neither must the choice among them.
    seed = 0 if estimator.random_state is None else parameters.seed_from(estimator.random_state)
    rng = np.random.default_rng(seed)
    stability: Array | float
    if getattr(estimator, "kernel", None) == "precomputed":
        # A kernel matrix has no columns to shuffle, nor rows to halve.
        n_axes, stability = _largest_step(noise.steps(model.spectrum_[:, 0], ks[-1])), np.nan
    else:
        sample = _sample_of(matrix, fit_params.get("sample_weight"), ks[-1], rng)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            n_axes = _axes_above_noise(model, sample.block, ks[-1], rng)
            stability = _stability_of_axes(estimator, sample, ks, rng)
    table["above_noise"], table["stability"] = table.index <= n_axes, stability
    if not n_axes:
        return _Verdict(table, "retained", None), None
    truncate(model, best_k := min(ks, key=lambda k: abs(k - n_axes)))
    return _Verdict(table, "retained", best_k), model


def _sample_of(matrix: Matrix, sample_weight: Any, k: int, rng: np.random.Generator) -> Sample:
    dataset = weighted(matrix, sample_weight)
    # The sample, and in float64 its centred and its shuffled copies.
    row_bytes = 8 * dataset.row_bytes
    size = int(min(max(HALF_ROWS, 4 * k), memory_budget() / 2 // row_bytes)) + 1
    drawing = draw(Context(matrix.shape, dataset.weights is not None), size, rng)
    needs = Needs(driver=int(2 * size * dataset.row_bytes))
    return run_job(Job("sweep", dataset, needs, drawing, rereads=False))


def _axes_above_noise(model: Estimator, sample: Block, most: int, rng: np.random.Generator) -> int:
    if isinstance(model, KernelECA) and model.kernel == "rbf":
        # The kernel of noise has steps in its spectrum too, so only the excess counts.
        copy = noise.shuffled(sample, rng)
        blank = clone(model).set_params(n_components=1, gamma=model.gamma_)
        blank.fit(copy.rows, sample_weight=copy.weights)
        own, by_chance = (noise.steps(fit.spectrum_[:, 0], most) for fit in (model, blank))
        return _largest_step(own - by_chance)
    rows = sample.rows
    if isinstance(model, PCA):
        rows = rows * (1 / model.scale_)
    elif getattr(model, "kernel", None) == "cosine":
        rows = unit_rows(rows)
    rank = noise.rank(
        Block(rows.tocsr() if sp.issparse(rows) else rows, 0, sample.weights), most, rng
    )
    return rank.centred if getattr(model, "center", False) else rank.uncentred


def _largest_step(steps: Array) -> int:
    """Return how many eigenvalues precede it, or 0. A kernel's first always stands alone."""
    later = steps[1:]
    return int(later.argmax()) + 2 if later.max(initial=0) > np.log(noise.STEP) else 0


def _stability_of_axes(
    estimator: Estimator, sample: Sample, ks: list[int], rng: np.random.Generator
) -> Array | float:
    """Return how far the scores of fits to two halves of a sample span the same space."""
    model = clone(estimator).set_params(n_components=ks[-1])
    model.set_params(**dict.fromkeys(model.get_params().keys() & {"checkpoint"}))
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
) -> tuple[_Verdict, Estimator | None]:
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
    _check_sample_size(getattr(estimator, "sample_size", None), largest)
    held = len(tried) * largest.needs.summary
    needs = largest.total_needs
    needs = replace(needs, task=needs.task + held, driver=needs.driver + 4 * held)
    seed = parameters.seed_from(estimator.random_state)

    def solver() -> Solver[tuple[_Verdict, Fitted | None, int]]:
        comparing = _compare(setups, ks, seed, hold_out=hasattr(estimator, "rescale"))
        (verdict, run), n_passes = yield from counted(comparing, matrix.shape[0])
        if run is None or (k := verdict.best_k) is None:
            return verdict, None, n_passes
        return verdict, (yield from finished(models[k], setups[k], run, n_passes)), n_passes

    verdict, fitted, n_passes = run_job(Job("sweep", largest.dataset, needs, solver()))
    if verdict.best_k is None:
        return verdict, None
    best = models[verdict.best_k]
    if fitted is None:
        best.fit(matrix, **fit_params).n_passes_ += n_passes
    else:
        conclude(best, matrix, fitted)
    return verdict, best


def _check_sample_size(asked: int | None, setup: Setup) -> None:
    schedule = setup.schedule
    if asked is not None and (wanted := min(asked, setup.matrix.shape[0])) > schedule.sample_size:
        raise BudgetError(
            f"sweep holds its sample in a quarter of mvca.memory, {format_bytes(memory_budget())}, "
            f"which is room for {schedule.sample_size:,} rows. sample_size={asked:,} needs a "
            f"budget of {format_bytes(int(4 * wanted * schedule.row_bytes))}. Raise mvca.memory, "
            "or lower sample_size."
        )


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
) -> Solver[tuple[_Verdict, Run | None]]:
    """Return the verdict, and the best k's finished run if its method iterates."""
    rng, largest = np.random.default_rng(seed), setups[max(setups)]
    context = largest.context
    seen = sample = yield from largest.method.draw(context, largest.schedule.sample_size, rng)
    if hold_out:
        kept = np.flatnonzero(~selection.is_held_out(sample.index, seed))
        if not max(setups) <= len(kept) < len(sample.index):
            raise InputError(f"X has too few rows ({context.shape[0]}) to hold some out.")
        seen = Sample(sample.block.take(kept), sample.index[kept], whole=False)
    if isinstance(largest.method, FuzzyMethod) and largest.method.m is None:
        setups |= yield from _with_one_fuzziness(setups, sample, rng)
    rehearsals, stability, halves = {}, {}, _halves(seen, 2 * max(setups), rng)
    for k, setup in setups.items():
        rehearsals[k], stability[k] = yield from _replicated(setup, seen, halves, rng)
    del halves
    found = [rehearsal.model for rehearsal in rehearsals.values()]
    table = pd.DataFrame({"stability": stability}).rename_axis("k")
    verdict = yield from (
        _compare_factors(setups, found, table, sample, seed)
        if hold_out
        else _compare_clusters(setups, found, table, sample, ks, seed)
    )
    verdict = verdict._replace(table=verdict.table[[*verdict.table.columns[1:], "stability"]])
    if verdict.best_k is None or not largest.schedule.max_iter:
        return verdict, None
    setup, best = setups[verdict.best_k], rehearsals[verdict.best_k]
    if hold_out and setup.method.learns_from_sample:
        best = yield from rehearse(setup.method, setup.schedule, sample, [best.model])
    loop = fitting.loop_of(context, setup.method, setup.schedule)
    run = yield from loop.iterate((yield from fitting.checked(loop, setup.schedule, sample, best)))
    return verdict, run


def _with_one_fuzziness(
    setups: dict[int, Setup], sample: Sample, rng: np.random.Generator
) -> Solver[dict[int, Setup]]:
    """Give every k the m that suits the k at k-means' elbow: indices under two m do not compare."""
    ks = list(setups)
    _, bends = yield from _crisp_elbow(ks, sample, rng)
    pilot = setups[ks[bends.argmax()]]
    starts = yield from on(sample.block, pilot.method.find_starts(sample, rng, pilot.schedule))
    fixed: dict[str, Any] = {"m": float(starts[0]["m"])}
    return {k: replace(own, method=replace(own.method, **fixed)) for k, own in setups.items()}  # type: ignore[type-var]


def _crisp_elbow(
    ks: list[int], sample: Sample, rng: np.random.Generator
) -> Solver[tuple[list[float], Array]]:
    """Return the within-cluster variance of a quick k-means at each k, and its bend there."""
    few, variances = _few(sample, ks[-1], rng), {}
    for k in _with_neighbours(ks, len(few)):
        variances[k] = yield from noise.within_variance(few, k, rng)
    bends = selection.bends(list(variances), np.array(list(variances.values())), ks)
    return [variances[k] for k in ks], bends


def _few(sample: Sample, k: int, rng: np.random.Generator) -> Block:
    """Return enough of the rows that count to judge k components by."""
    usable = np.flatnonzero(sample.block.counts)
    return sample.block.take(np.sort(rng.permutation(usable)[: max(HALF_ROWS, 4 * k)]))


def _sums(scorers: Iterable[Callable[[Block], Array]], n_rows: int) -> Solver[Array]:
    """Return a column of sums for each candidate, from one read."""
    solvers = (once(Reduction(scorer, phase="comparing")) for scorer in scorers)
    return np.column_stack((yield from together(solvers, n_rows)))


def _compare_factors(
    setups: dict[int, Setup],
    models: list[Any],
    table: pd.DataFrame,
    sample: Sample,
    seed: int,
) -> Solver[_Verdict]:
    ks, scorers = list(setups), []
    shape, method = setups[ks[0]].matrix.shape, setups[ks[0]].method
    assert isinstance(method, Alternating)
    for setup, model in zip(setups.values(), models, strict=True):
        assert isinstance(setup.method, Alternating)
        score = partial(selection.held_out_sums, setup.method, model["H"], seed, shape[0])
        scorers.append(score)
    weights, losses = yield from _sums(scorers, shape[0])
    errors = np.sqrt(2 * losses / np.maximum(weights * shape[1], np.finfo(float).tiny))
    table["held_out_error"] = errors
    rng = np.random.default_rng(seed)
    few = _few(sample, ks[-1], rng)
    few = Block(filled_and_scaled(few, method.objective), weights=few.weights)
    rank = noise.rank(few, max(ks[-1], 8) + AXES_BEYOND, rng)
    table["above_noise"] = table.index <= rank.uncentred
    best_k = selection.enough_factors(ks, errors, rank.centred) if rank.centred else None
    return _Verdict(table, "held_out_error", best_k)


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
    if sharpness.any():
        table["objective"], table["partition_coefficient"] = objectives, sharpness / weights
        table["xie_beni"] = list(map(selection.xie_beni, objectives / weights, centres))
    else:
        table["inertia"], table["within_variance"] = objectives, objectives / weights
        table["silhouette"] = [
            selection.silhouette(sample.block, c, np.random.default_rng(seed)) for c in centres
        ]
    table, asked = table.loc[ks], [own for own in centres if len(own) in ks]
    real = yield from noise.are_clusters(sample.block, asked, np.random.default_rng(seed))
    table = table.assign(above_noise=real)
    criterion = "xie_beni" if sharpness.any() else "within_variance"
    if not (eligible := table.index[real].tolist()):
        return _Verdict(table, criterion, None)
    if criterion == "within_variance":
        bends = selection.bends(list(setups), objectives, eligible)
        return _Verdict(table, criterion, eligible[bends.argmax()], selection.is_sharp(bends))
    index = table.loc[eligible, criterion]
    if index.min() < COMPACT:
        stands_out = (index <= TIED * index.min()).sum() == 1
        return _Verdict(table, criterion, int(index.idxmin()), stands_out)
    variances, bends = yield from _crisp_elbow(ks, sample, np.random.default_rng(seed))
    table.insert(len(table.columns) - 1, "within_variance", variances)
    bends = bends[real]
    return _Verdict(table, "within_variance", eligible[bends.argmax()], selection.is_sharp(bends))

"""Compare numbers of components or clusters, for little more than the cost of one fit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvca_dask._core.block import Array, Block
from mvca_dask._core.combining import counted, on, once, together
from mvca_dask._core.errors import InputError
from mvca_dask._core.reduction import Reduction, Solver
from mvca_dask._engine.sharing import Job, run_job
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Estimator, Fitted, conclude, left_over_by, numeric, truncate
from mvca_dask._estimators.factors.nmf import NMF
from mvca_dask._estimators.fcm import FuzzyCMeans
from mvca_dask._estimators.iterative import IterativeEstimator, Setup, finished, setup_of
from mvca_dask._estimators.keca import KernelECA
from mvca_dask._estimators.kmeans import KMeans
from mvca_dask._estimators.mvca import MVCA
from mvca_dask._estimators.pca import PCA
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods import selection
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._solvers import fitting
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.rehearsal import rehearse
from mvca_dask._solvers.sampling import Sample, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Of held-out errors this close to the least, the one with the fewest components wins.
CLOSE_ENOUGH = 1.01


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

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the criterion against k, with the best k marked."""
        from mvca_dask import plot

        return plot.sweep(self, ax=ax)


def sweep(estimator: Estimator, X: Any, ks: Iterable[int], **fit_params: Any) -> SweepResult:
    """Compare every k, and fit the best.

    The iterative methods converge each k on a sample, score them all in one shared pass, and
    finish only the winner. The others need a single fit.

    ===========  ====================  ======================================================
    Estimator    Criterion             Best k
    ===========  ====================  ======================================================
    KMeans       within_variance       its elbow; a sampled ``silhouette`` stands beside it
    FuzzyCMeans  xie_beni              the least; ``partition_coefficient`` stands beside it
    NMF          held_out_error        the smallest k within 1% of the least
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
    if isinstance(estimator, IterativeEstimator):
        return _sweep_iterative(estimator, matrix, candidates, fit_params)
    return _sweep_spectral(estimator, matrix, candidates, fit_params)


def _with_neighbours(ks: list[int], most: int) -> list[int]:
    """An elbow at either end shows only beside the k beyond it."""
    return sorted({*ks, *(k for k in (ks[0] - 1, ks[-1] + 1) if 1 <= k <= most)})


def _sweep_spectral(
    estimator: Estimator, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> SweepResult:
    tried = _with_neighbours(ks, min(matrix.shape))
    model = clone(estimator).set_params(n_components=tried[-1]).fit(matrix, **fit_params)
    left_over = left_over_by(model)
    if isinstance(estimator, PCA):
        tried = [0, *tried] if ks[0] == 1 else tried
    best_k = selection.elbow(tried, left_over[tried], ks)
    table = pd.DataFrame(
        {"retained": 1 - left_over[ks] / (left_over[0] or 1)}, pd.Index(ks, name="k")
    )
    if isinstance(estimator, PCA):
        table["truncation_error"] = left_over[ks]
    truncate(model, best_k)
    return SweepResult(table, "retained", best_k, model)


def _sweep_iterative(
    estimator: IterativeEstimator, matrix: Matrix, ks: list[int], fit_params: dict[str, Any]
) -> SweepResult:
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
    largest = replace(setups[tried[-1]], start=None)
    held = len(tried) * largest.needs.summary
    needs = largest.total_needs
    needs = replace(needs, task=needs.task + held, driver=needs.driver + 4 * held)
    seed = parameters.seed_from(estimator.random_state)

    def solver() -> Solver[tuple[SweepResult, Fitted]]:
        comparing = _compare(setups, ks, seed, hold_out=isinstance(estimator, NMF))
        (table, criterion, k, run), n_passes = yield from counted(comparing, matrix.shape[0])
        fitted = yield from finished(models[k], setups[k], run, n_passes)
        return SweepResult(table, criterion, k, models[k]), fitted

    result, fitted = run_job(Job("sweep", largest.dataset, needs, solver()))
    conclude(result.best_estimator, matrix, fitted)
    return result


def _compare(
    setups: dict[int, Setup], ks: list[int], seed: int, *, hold_out: bool
) -> Solver[tuple[pd.DataFrame, str, int, Run]]:
    """Return the table, its criterion, the best k, and that k's finished run."""
    rng, largest = np.random.default_rng(seed), setups[max(setups)]
    context = largest.context
    seen = sample = yield from draw(context, largest.schedule.sample_size, rng)
    if hold_out:
        kept = np.flatnonzero(~selection.is_held_out(sample.index, seed))
        if not max(setups) <= len(kept) < len(sample.index):
            raise InputError(f"X has too few rows ({context.shape[0]}) to hold some out.")
        seen = Sample(sample.block.take(kept), sample.index[kept], whole=False)
    rehearsals = {}
    for k, setup in setups.items():
        starts = yield from on(seen.block, setup.method.find_starts(seen, rng, setup.schedule))
        rehearsals[k] = yield from rehearse(setup.method, setup.schedule, seen, starts)
    found = [rehearsal.model for rehearsal in rehearsals.values()]
    table, criterion, best_k = yield from (
        _compare_factors(setups, found, seed, context.shape)
        if hold_out
        else _compare_clusters(setups, found, sample, ks, seed)
    )
    setup, best = setups[best_k], rehearsals[best_k]
    if hold_out and setup.method.learns_from_sample:
        best = yield from rehearse(setup.method, setup.schedule, sample, [best.model])
    loop = fitting.loop_of(context, setup.method, setup.schedule)
    run = yield from loop.iterate((yield from fitting.checked(loop, setup.schedule, sample, best)))
    return table, criterion, best_k, run


def _sums(scorers: Iterable[Callable[[Block], Array]], n_rows: int) -> Solver[Array]:
    """Return a column of sums for each candidate, from one read."""
    solvers = (once(Reduction(scorer, phase="comparing")) for scorer in scorers)
    return np.column_stack((yield from together(solvers, n_rows)))


def _compare_factors(
    setups: dict[int, Setup], models: list[Any], seed: int, shape: tuple[int, int]
) -> Solver[tuple[pd.DataFrame, str, int]]:
    scorers = []
    for setup, model in zip(setups.values(), models, strict=True):
        assert isinstance(setup.method, Alternating)
        score = partial(selection.held_out_sums, setup.method, model["H"], seed, shape[0])
        scorers.append(score)
    weights, losses = yield from _sums(scorers, shape[0])
    errors = np.sqrt(2 * losses / np.maximum(weights * shape[1], np.finfo(float).tiny))
    table = pd.DataFrame({"held_out_error": errors}, pd.Index(setups, name="k"))
    # On data with no noise, every k that is large enough errs by what the solver leaves.
    close = errors <= CLOSE_ENOUGH * errors.min() + 1e-3 * errors.max()
    return table, "held_out_error", int(table.index[close.argmax()])


def _compare_clusters(
    setups: dict[int, Setup],
    models: list[Any],
    sample: Sample,
    ks: list[int],
    seed: int,
) -> Solver[tuple[pd.DataFrame, str, int]]:
    methods = [setup.method for setup in setups.values()]
    centres = [model["centres"] for model in models]
    pairs = zip(methods, centres, strict=True)
    scorers = [partial(selection.cluster_sums, method, {"centres": c}) for method, c in pairs]
    weights, objectives, sharpness = yield from _sums(scorers, setups[ks[0]].matrix.shape[0])
    table = pd.DataFrame(index=pd.Index(setups, name="k"))
    if not sharpness.any():
        table["inertia"], table["within_variance"] = objectives, objectives / weights
        table["silhouette"] = [
            selection.silhouette(sample.block, c, np.random.default_rng(seed)) for c in centres
        ]
        return table.loc[ks], "within_variance", selection.elbow(list(setups), objectives, ks)
    table["objective"], table["partition_coefficient"] = objectives, sharpness / weights
    table["xie_beni"] = list(map(selection.xie_beni, objectives / weights, centres))
    return table, "xie_beni", int(table["xie_beni"].idxmin())

"""The W that multiplicative updates reached, and whether it belongs to the rows being saved.

Non-negative matrix factorisation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from dask.base import tokenize

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Solver
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.mapping import per_row
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike, PerRow, numeric
from mvca_dask._estimators.factors import (
    SAMPLE_SIZE,
    Factorisation,
    dataset_of,
    feature_weights,
    fixed_rows,
    needs_of,
    objective_of,
    prior_of,
    with_trail,
)
from mvca_dask._estimators.old_iterative import Setup, Updatable
from mvca_dask._kernels.tiles import with_values
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.multiplicative import Multiplicative, first_model
from mvca_dask._methods.nmf.objective import ENTRY_WEIGHT
from mvca_dask._solvers.old_iteration import Run
from mvca_dask._solvers.old_updating import memory_of


@dataclass(frozen=True)
class Iterated:
    W: PerRow
    #: What identifies X, and its entry weights if it had any.
    rows: Any
    entry_weight: Any

    @classmethod
    def of(cls, W: PerRow, matrix: Matrix, dataset: Dataset) -> "Iterated":
        weights = dataset.aligned.get(ENTRY_WEIGHT)
        return cls(W, _identity(matrix._dataset), weights and _identity(weights))

    def belongs_to(self, matrix: Matrix, dataset: Dataset) -> bool:
        """Whether these are the fitted rows, perhaps opened again, with no other weights."""
        given = Iterated.of(self.W, matrix, dataset)
        same_weights = given.entry_weight is None or _same(given.entry_weight, self.entry_weight)
        return same_weights and _same(given.rows, self.rows)


def _identity(selection: Dataset) -> Any:
    """Return a number for each row that is in memory, where it can be changed, or else a token."""
    if not selection.in_memory:
        source = selection.source
        data = getattr(source, "array", source)
        return tokenize(selection.address or data, source.shape, selection.keep)
    direction = 1 + np.random.default_rng(0).random(selection.shape[1], selection.dtype)
    dataset = replace(selection, rules={MAIN: Rule(missing=True)})
    return per_row(dataset, partial(_sketch, direction), None, selection.dtype)


def _sketch(direction: Array, block: Block) -> Array:
    rows = block.rows
    sums = rows @ direction
    if np.isnan(sums).any():
        filled = np.nan_to_num(rows.data if sp.issparse(rows) else rows)
        sums = (with_values(rows, filled) if sp.issparse(rows) else filled) @ direction
    return np.asarray(sums)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        close = 100 * np.finfo(first.dtype).eps
        return first.shape == second.shape and np.allclose(first, second, close, 0)
    return type(first) is type(second) and bool(first == second)


class NMF(Factorisation, Updatable):
    """Non-negative matrix factorisation X ≈ WH, with weights, gaps and priors.

    Without a prior or a penalty, the components have unit length (unless `sum_to_one` sets their
    scale) and come in the order of their contribution ‖Wⱼ‖‖Hⱼ‖, largest first. Under the
    Kullback–Leibler loss they sum to 1 instead, so that scores are counts, and come in the order of
    their share of the counts.

    Parameters
    ----------
    n_components : int, optional
        By default the columns of a given W, the rows of a given H, or else the smaller side of X.
    solver : {"auto", "mu"}, default "auto"
        "auto" solves each row of W afresh in every pass, and converges on a sample first. "mu"
        takes Lee and Seung's steps, W then H, over all the rows.
    beta_loss : {"frobenius", "kullback-leibler"}, default "frobenius"
    init : {"nndsvd", "nndsvda", "random", "rows", "custom"}, optional
        "rows" starts from the purest rows of X, and "custom" from the W or H given to `fit`. By
        default "rows" with `sum_to_one`, and otherwise "nndsvda".
    alpha_W, alpha_H, l1_ratio : float
        Penalties with scikit-learn's meaning and defaults.
    fixed_components : sequence of int, optional
        The rows of the given H to hold. They come back unchanged and in place.
    missing : {"raise", "ignore"}, default "raise"
        "ignore" leaves NaN out of the cost.
    negative : {"raise", "allow"}, default "raise"
        "allow" fits negative values as they are.
    sum_to_one : bool, default False
        Make each row of W sum to 1.
    n_init : int, default 1
        How many starts to try. Those after the first are random.
    tol : float, optional
        Stop once the objective changes by less than this share. By default 1e-6 (1e-5 for "mu")
        if the sample holds every row, and otherwise 1e-4, or 1e-3 if it holds under a sixteenth
        of a large matrix. With 0, make `max_iter` iterations.
    max_iter : int, default 1000
    max_passes : int, optional
        Bounds `n_passes_`: the fit is the best that so many reads of X can give.
    checkpoint, random_state
        As in :class:`KMeans`.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        H.
    reconstruction_err_ : float
        The root of twice the weighted loss: ‖X − WH‖ in the plain case.
    relative_error_ : float
        That as a share of the data: ‖X − WH‖/‖X‖, under the same weights. Under the
        Kullback–Leibler loss, it is relative to the error of the mean entry.
    reference_curves_, misfits_ : ndarray of shape (k, d) and (k,)
        After `rescale`: the curve that each component was scaled to, and its distance from that
        curve as a share of the curve's length. NaN where there is none.
    feature_weight_ : ndarray of shape (d,)
    history_ : ndarray of shape (n_iter_,)
        The objective after each iteration over all the rows: half the weighted squared error, or
        the divergence, plus the penalties.
    converged_ : bool
    n_components_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> import numpy as np
    >>> X = np.outer([1.0, 2.0, 3.0], [3.0, 4.0])
    >>> NMF(n_components=1).fit(X).components_.round(6)
    array([[0.6, 0.8]])
    """

    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "feature_weight": ("feature",),
        "history": ("iteration",),
    }
    _VALUES = ("n_components", "reconstruction_err", "n_iter", "converged")

    def __init__(
        self,
        n_components: int | None = None,
        *,
        solver: str = "auto",
        beta_loss: Any = "frobenius",
        init: str | None = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        fixed_components: Sequence[int] | None = None,
        missing: str = "raise",
        negative: str = "raise",
        sum_to_one: bool = False,
        n_init: int = 1,
        tol: float | None = None,
        max_iter: int = 1000,
        max_passes: int | None = None,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.solver = solver
        self.beta_loss = beta_loss
        self.init = init
        self.alpha_W = alpha_W
        self.alpha_H = alpha_H
        self.l1_ratio = l1_ratio
        self.fixed_components = fixed_components
        self.missing = missing
        self.negative = negative
        self.sum_to_one = sum_to_one
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.max_passes = max_passes
        self.checkpoint = checkpoint
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: None = None,
        *,
        sample_weight: Any = None,
        W: Any = None,
        H: Any = None,
        feature_weight: Any = None,
        entry_weight: Any = None,
    ) -> Self:
        """Factorise X, which is whatever :func:`open_matrix` takes, or its result.

        Parameters
        ----------
        X : matrix of shape (n, d)
        y : ignored
        sample_weight, feature_weight, entry_weight : of shape (n,), (d,) and (n, d), optional
            They multiply the loss of rows, columns and entries. Those with n rows may be lazy,
            and index the source's rows. "duration" gives a BIDS image's frames their durations,
            and "decay" those shortened by the tracer's decay.
        W : of shape (n, k), optional
            A start, which may be lazy.
        H : array of shape (at most k, d), optional
            A start for the leading components.
        """
        given = {"W": W, "H": H, "feature_weight": feature_weight, "entry_weight": entry_weight}
        return self._fit(X, sample_weight=sample_weight, **given)

    def fit_transform(self, X: Any, y: None = None, **fit_params: Any) -> PerRow:
        """Fit, and return W: the iterated one for "mu", and otherwise that of `transform`."""
        matrix = as_matrix(numeric(X))
        self.fit(matrix, **fit_params)
        if self.solver == "mu":
            scores: PerRow = self._iterated.W
            return scores
        return self._solved(matrix, fit_params.get("entry_weight"))

    def rescale(self, component: int | str, curve: Any) -> Self:
        model = super().rescale(component, curve)
        if iterated := getattr(self, "_iterated", None):
            now, before = (one.components_.sum(axis=1) for one in (model, self))
            factors = np.divide(before, now, out=np.ones(len(now)), where=now > 0)
            model._iterated = replace(iterated, W=iterated.W * factors.astype(iterated.W.dtype))
        return model

    def _setup(
        self,
        matrix: Matrix,
        *,
        sample_weight: Any = None,
        W: Any = None,
        H: Any = None,
        feature_weight: Any = None,
        entry_weight: Any = None,
    ) -> Setup:
        weights = feature_weights(feature_weight, matrix)
        objective = objective_of(self, matrix.shape, weights)
        prior, fixed = prior_of(self, W, H, matrix)
        k = min(matrix.shape) if prior is None else len(prior)
        if self.n_components is not None:
            k = parameters.count("n_components", self.n_components)
        elif W is not None:
            k = open_aligned(W, matrix, "W", n_columns=None).shape[1]
        if prior is not None and len(prior) > k:
            raise InputError(f"H has {len(prior)} rows, but n_components={k}.")
        if k - len(fixed) > min(matrix.shape):
            parameters.count_or_share(k, matrix.shape)
        dataset = dataset_of(self, matrix, sample_weight, entry_weight, W, k)
        needs, start = needs_of(k, objective, dataset), None
        kind = Multiplicative if self.solver == "mu" else Alternating
        method = kind(objective, k, self.init, prior, fixed, self.max_passes is not None)
        method, schedule = self._planned(method, dataset, entry_weight is not None)
        if kind is Multiplicative:
            needs = with_trail(needs, k, matrix.shape, schedule.max_iter)
            if prior is not None and len(prior) == k:
                start = first_model(prior, 0)
        return Setup(matrix, dataset, method, schedule, needs, start, {"H": prior, "f": weights})

    def _update_setup(self, matrix: Matrix, sample_weight: Any) -> Setup:
        dataset = dataset_of(self, matrix, sample_weight, None)
        method = replace(self._exact_method(matrix), fixed=fixed_rows(self), frugal=True)
        needs = needs_of(self._width, method.objective, dataset)
        schedule = self._schedule(dataset, self._width, SAMPLE_SIZE)
        return Setup(matrix, dataset, method, schedule, needs)

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        own, method = (yield from super()._fitted(setup, run)), setup.method
        fitted = {**own.values, "memory": memory_of({"H": run.model["H"]}, run.totals)}
        k, arrange = len(run.model["H"]), own.arrange
        assert arrange is not None
        if isinstance(method, Multiplicative):
            if setup.dataset.in_memory:
                W: PerRow = yield from method.gather(run.model)
            else:
                replay: Any = partial(method.iterated, run.model)
                W = self._per_row(
                    setup.dataset, replay, k, needs=replace(setup.needs, driver=0, peak=0)
                )
            if self.init != "custom":
                W = arrange(W)
            W = W.astype(setup.matrix.dtype, copy=False)
            fitted["iterated"] = Iterated.of(W, setup.matrix, setup.dataset)
        return replace(own, values=fitted)

    def _become(
        self, recipe: Any, fitted: Mapping[str, Any], n_passes: int, notes: list[str]
    ) -> None:
        values = dict(fitted)
        self._iterated: Any = values.pop("iterated", None)
        super()._become(recipe, values, n_passes, notes)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_iterated": None}

    def _results_for(self, matrix: Matrix, entry_weight: Any = None) -> dict[str, PerRow]:
        iterated = getattr(self, "_iterated", None)
        dataset = dataset_of(self, matrix, None, entry_weight)
        if iterated is not None and iterated.belongs_to(matrix, dataset):
            return {"scores": iterated.W}
        return {"scores": self._solved(matrix, entry_weight)}

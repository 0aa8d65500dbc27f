"""Non-negative matrix factorisation."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.combining import counted
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.reduction import Solver
from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import Fitted, PathLike, PerRow, numeric
from mvca_dask._estimators.factors import options
from mvca_dask._estimators.factors.iterated import Iterated
from mvca_dask._estimators.iterative import IterativeEstimator, RowResults, Setup, cheap_rows
from mvca_dask._matrix.aligned import match_columns, open_aligned
from mvca_dask._matrix.lineage import labelled_like
from mvca_dask._matrix.matrix import Matrix, selection_of
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods.nmf.alternating import MANY_ENTRIES, Alternating
from mvca_dask._methods.nmf.multiplicative import Multiplicative, first_model
from mvca_dask._methods.nmf.objective import Objective
from mvca_dask._solvers.iteration import Run
from mvca_dask._solvers.updating import memory_of

SAMPLE_SIZE = 2**14


class NMF(IterativeEstimator):
    """Non-negative matrix factorisation X ≈ WH, with weights, gaps and priors.

    Without a prior or a penalty, the components have unit length (unless `sum_to_one` sets their
    scale) and come in the order of their contribution ‖Wⱼ‖‖Hⱼ‖, largest first.

    Parameters
    ----------
    n_components : int, optional
        By default the columns of a given W, the rows of a given H, or else the smaller side of X.
    solver : {"auto", "mu"}, default "auto"
        "auto" solves each row of W exactly in every pass, and converges on a sample first. "mu"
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
        if the sample holds every row, and otherwise 1e-4. With 0, make `max_iter` iterations.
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
            and index the source's rows. "duration" gives a BIDS image's frames their durations.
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

    def transform(self, X: Any, *, entry_weight: Any = None) -> PerRow:
        """Return the best W for X, (n, k), under the fit's column weights and penalties."""
        return self._solved(self._matrix_like_fit(X), entry_weight)

    def inverse_transform(self, X: Any) -> PerRow:
        """Return WH, (n, d), for the scores W = X. It has no gaps."""
        return self._expand(self._scores(X), self.components_)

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

    def rescale(self, component: int, curve: Any) -> "NMF":
        """Return a copy in which one component has the scale of an outside curve.

        The factor is that of least squares. The component's scores take its inverse, so that WH
        does not change.

        Parameters
        ----------
        component : int
        curve : array of shape (d,)
            NaN where it was not sampled. It may include columns that `dropna` left out.
        """
        check_is_fitted(self)
        if self.sum_to_one or self.alpha_W or self.alpha_H not in (0, "same"):
            raise InputError("rescale would change a fit with sum_to_one or penalties.")
        if parameters.count("component", component, 0) >= self._width:
            raise InputError(f"There is no component {component}: the model has {self._width}.")
        features = self._recipe.features
        curve = np.asarray(match_columns(curve, features, "The curve"), dtype=np.float64)
        if features.keep is not None and curve.shape == (features.size,):
            curve = curve[features.keep]
        if curve.shape != (self.n_features_in_,) or np.isinf(curve).any():
            raise InputError(
                f"The curve must be {self.n_features_in_} finite values, NaN where not sampled; "
                f"it has the shape {curve.shape}."
            )
        sampled = ~np.isnan(curve)
        own = self.components_[component, sampled]
        if not own @ curve[sampled] > 0:
            raise InputError(
                f"No positive factor takes component {component} to the curve, at the "
                f"{sampled.sum()} places where that is sampled."
            )
        factors = np.ones(self._width)
        factors[component] = own @ curve[sampled] / (own @ own)
        model = copy.deepcopy(self)
        model.components_ = self.components_ * factors[:, None]
        if iterated := getattr(self, "_iterated", None):
            model._iterated = replace(iterated, W=iterated.W / factors.astype(iterated.W.dtype))
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.negative != "allow"
        tags.input_tags.allow_nan = self.missing == "ignore"
        return tags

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
        n_rows = matrix.shape[0]
        weights = options.feature_weights(feature_weight, matrix)
        objective = options.objective_of(self, matrix.shape, weights)
        prior, fixed = options.prior_of(self, W, H, matrix)
        k = min(matrix.shape) if prior is None else len(prior)
        if self.n_components is not None:
            k = parameters.count("n_components", self.n_components)
        elif W is not None:
            k = open_aligned(W, matrix, "W", n_columns=None).shape[1]
        if prior is not None and len(prior) > k:
            raise InputError(f"H has {len(prior)} rows, but n_components={k}.")
        if k - len(fixed) > min(matrix.shape):
            parameters.count_or_share(k, matrix.shape)
        dataset = options.dataset_of(self, matrix, sample_weight, entry_weight, W, k)
        needs, start = options.needs_of(k, objective, dataset), None
        kind = Multiplicative if self.solver == "mu" else Alternating
        method = kind(objective, k, self.init, prior, fixed, self.max_passes is not None)
        source, extra = selection_of(matrix), 0.0
        if method.works_at_hand(source.sparse, objective.gaps or entry_weight is not None):
            extra = 12 * k + source.entries_per_row * (4 if source.sparse else 16)
        schedule = self._schedule(dataset, k, max(SAMPLE_SIZE, cheap_rows(dataset)), extra=extra)
        if extra and source.entries_per_row * n_rows >= MANY_ENTRIES:
            tols = method.default_tols
            tol = tols.passes if objective.divergence else tols.sample
            method = replace(method, default_tols=tols._replace(whole=tol, sample=tol))
        if kind is Multiplicative:
            needs = options.with_trail(needs, k, matrix.shape, schedule.max_iter)
            if prior is not None and len(prior) == k:
                start = first_model(prior, 0)
        return Setup(matrix, dataset, method, schedule, needs, start, {"H": prior, "f": weights})

    def _update_setup(self, matrix: Matrix, sample_weight: Any) -> Setup:
        dataset = options.dataset_of(self, matrix, sample_weight, None)
        method = replace(self._exact_method(matrix), fixed=options.fixed_rows(self), frugal=True)
        needs = options.needs_of(self._width, method.objective, dataset)
        return Setup(matrix, dataset, method, self._schedule(dataset, self._width, 0), needs)

    def _fitted(self, setup: Setup, run: Run) -> Solver[Fitted]:
        method, usage = setup.method, run.totals.sums["usage"]
        assert isinstance(method, Alternating)
        objective = method.objective
        refit = method.with_unweighted_columns(run.model, run.totals)
        H, n_passes = yield from counted(refit, setup.matrix.shape[0])
        order, factors = self._arrangement(H, usage, objective)

        def arrange(W: PerRow) -> PerRow:
            return (W * factors.astype(W.dtype))[:, order]

        weights = objective.feature_weight
        fitted: dict[str, Any] = {
            "components": (H / factors[:, None])[order],
            "n_components": len(H),
            "feature_weight": np.ones(H.shape[1]) if weights is None else weights,
            "reconstruction_err": float(np.sqrt(2 * run.totals.sums["error"])),
            "memory": memory_of({"H": run.model["H"]}, run.totals),
        }
        if isinstance(method, Multiplicative):
            if setup.dataset.selection.in_memory:
                W: PerRow = yield from method.gather(run.model)
            else:
                replay: Any = partial(method.iterated, run.model)
                W = self._per_row(
                    setup.dataset, replay, len(H), needs=replace(setup.needs, driver=0)
                )
            if self.init != "custom":
                W = arrange(W)
            W = W.astype(setup.matrix.dtype, copy=False)
            fitted["iterated"] = Iterated.of(W, setup.matrix, setup.dataset)
        notes: list[Warning] = []
        if n_idle := np.count_nonzero((usage * H.any(axis=1) == 0) & method.free):
            notes.append(
                FitWarning(f"{n_idle} of the {len(H)} components are zero, or are used by no row.")
            )
        if run.totals.sums.get("unexplained"):
            fitted["converged"] = False
            notes.append(
                FitWarning(
                    "Some counts lie where every component is zero, so the divergence is infinite "
                    "and reconstruction_err_ understates it. Give H no column of zeros."
                )
            )
        return Fitted(fitted, n_passes, notes, arrange)

    def _row_results(self, setup: Setup, model: State) -> RowResults | None:
        method, H = setup.method, model["H"]
        if not isinstance(method, Alternating) or isinstance(method, Multiplicative):
            return None
        return RowResults(
            partial(_named_scores, method, H), {"scores": (setup.matrix.dtype, len(H))}
        )

    def _arrangement(self, H: Array, usage: Array, objective: Objective) -> tuple[Array, Array]:
        """Return the order of the components, and what each is divided by."""
        lengths = np.linalg.norm(H, axis=1)
        if self.init == "custom" or objective.penalised:
            return np.arange(len(H)), np.ones(len(H))
        order = np.argsort(-usage * lengths**2, kind="stable")
        return order, np.where((lengths > 0) & (not objective.sum_to_one), lengths, 1)

    def _become(
        self, recipe: Any, fitted: Mapping[str, Any], n_passes: int, notes: list[str]
    ) -> None:
        values = dict(fitted)
        self._iterated: Any = values.pop("iterated", None)
        super()._become(recipe, values, n_passes, notes)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_iterated": None}

    def _exact_method(self, matrix: Matrix) -> Alternating:
        return Alternating(
            options.objective_of(self, matrix.shape, self.feature_weight_), self._width
        )

    def _solved(self, matrix: Matrix, entry_weight: Any) -> PerRow:
        dataset = options.dataset_of(self, matrix, None, entry_weight)
        method, H = self._exact_method(matrix), self.components_
        needs = replace(options.needs_of(len(H), method.objective, dataset), driver=0, summary=0)
        scores = self._per_row(dataset, partial(method.scores, H), len(H), needs=needs)
        return labelled_like(matrix, scores)

    def _results_for(self, matrix: Matrix, entry_weight: Any = None) -> dict[str, PerRow]:
        iterated = getattr(self, "_iterated", None)
        dataset = options.dataset_of(self, matrix, None, entry_weight)
        if iterated is not None and iterated.belongs_to(matrix, dataset):
            return {"scores": iterated.W}
        return {"scores": self._solved(matrix, entry_weight)}


def _named_scores(method: Alternating, H: Array, block: Block) -> dict[str, Array]:
    return {"scores": method.scores(H, block)}

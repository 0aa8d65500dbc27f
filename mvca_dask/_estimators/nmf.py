"""NMF, and ConsensusNMF, which starts it from the components that recur in many fits."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import scipy.sparse as sp
from dask.base import tokenize

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Solver
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.mapping import per_row
from mvca_dask._engine.session import run_job
from mvca_dask._estimators import base, factors, parameters
from mvca_dask._estimators.base import Estimator, Fitted, PathLike, PerRow
from mvca_dask._estimators.iterative import Setup, cheap_rows, make_schedule, plan_fit, plan_update
from mvca_dask._kernels.tiles import with_values
from mvca_dask._matrix.aligned import column_weights, match_columns, open_aligned
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._methods import nmf
from mvca_dask._methods.nmf import ENTRY_WEIGHT, Objective
from mvca_dask._methods.nmf.alternating import Alternating, Consensus
from mvca_dask._methods.nmf.multiplicative import Multiplicative, first_model
from mvca_dask._methods.nmf.scoring import pass_needs
from mvca_dask._methods.nmf.starts import FactorMethod
from mvca_dask._solvers.fitting import Run

INITS = ("nndsvd", "nndsvda", "random", "rows", "custom")


@dataclass(eq=False, repr=False)
class NMF(Estimator):
    """Non-negative matrix factorisation X ≈ WH, with weights, gaps and priors.

    Components have unit length, or sum to 1 under the Kullback–Leibler loss, and the one that
    contributes most comes first. "Scale and order" in :doc:`methods` has the exceptions.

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
        Stop once the objective changes by less than this share. With 0, make `max_iter`
        iterations. The default is from 1e-6 to 1e-3: see "When a fit stops" in :doc:`methods`.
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
        That as a share of the data: see "How good a fit is" in :doc:`methods`.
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

    _ARRAYS = factors.ARRAYS | {"history": ("iteration",)}
    _VALUES = ("n_components", "reconstruction_err", "n_iter", "converged")
    #: The W that solver="mu" reached. It is neither a parameter, nor pickled or saved.
    _iterated = cast("_IteratedScores | None", None)

    n_components: int | None = None
    _: KW_ONLY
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
    n_init: int = 1
    tol: float | None = None
    max_iter: int = 1000
    max_passes: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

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
        sample_weight, feature_weight
            As in :meth:`PCA.fit`.
        entry_weight : of shape (n, d), optional
            It multiplies the loss of each entry. It may be lazy, and indexes the source's rows.
        W : of shape (n, k), optional
            A start, which may be lazy.
        H : array of shape (at most k, d), optional
            A start for the leading components.
        """
        given = {"W": W, "H": H, "feature_weight": feature_weight, "entry_weight": entry_weight}
        matrix = as_matrix(base.numeric(X))
        job = self._plan(matrix, sample_weight=sample_weight, **given)
        return self._set_fitted(run_job(job), matrix)

    def fit_transform(self, X: Any, y: None = None, **fit_params: Any) -> PerRow:
        """Fit, and return W: the iterated one for "mu", and otherwise that of `transform`."""
        matrix = as_matrix(base.numeric(X))
        self.fit(matrix, **fit_params)
        if self._iterated is not None:
            return self._iterated.W
        return factors.results_for(self, matrix, fit_params.get("entry_weight"))["scores"]

    def partial_fit(
        self, X: Any, y: None = None, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Self:
        """Add rows to the model, or fit it if it is new. No checkpoint is kept.

        The old rows count by their sums, with the scores that they had. So the objective, which is
        that of all the rows, is an upper bound. Where the new rows need components of their own,
        the most alike of the old ones are merged.
        """
        if not hasattr(self, "n_passes_"):
            return self.fit(X, sample_weight=sample_weight, feature_weight=feature_weight)
        memory, matrix, k = base.kept_sums(self), self._matrix_like_fit(X), self.n_components_
        objective = self._objective(matrix.shape, base.kept_weights(self, feature_weight, matrix))
        dataset = factors.dataset_of(objective, matrix, sample_weight)
        method = Alternating(objective, k, fixed=self._fixed_rows(), limited=True)
        schedule = make_schedule(self, dataset, k, nmf.SAMPLE_SIZE)
        schedule = replace(schedule, default_tols=nmf.TOLERANCES, n_worst=nmf.N_WORST)
        needs = pass_needs(objective, k, matrix.shape[1], entry_weights=False)
        setup = Setup(matrix, dataset, method, schedule, needs, self._finish)
        return self._set_fitted(run_job(plan_update(self, setup, memory)))

    transform = factors.transform
    shares = factors.shares
    inverse_transform = factors.inverse_transform
    residual_norms = factors.residual_norms
    score = factors.score
    __sklearn_tags__ = factors.tags
    _plan = plan_fit

    def rescale(self, component: int | str, curve: Any) -> Self:
        model = factors.rescale(self, component, curve)
        if (iterated := self._iterated) is not None:
            now, before = model.components_.sum(axis=1), self.components_.sum(axis=1)
            scales = np.divide(before, now, out=np.ones(len(now)), where=now > 0)
            model._iterated = replace(iterated, W=iterated.W * scales.astype(iterated.W.dtype))
        return model

    rescale.__doc__ = factors.rescale.__doc__

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_iterated": None}

    def _results_for(
        self, matrix: Matrix, entry_weight: Any = None, shares: bool = False
    ) -> dict[str, PerRow]:
        if self._iterated is not None and self._iterated.belongs_to(matrix, entry_weight):
            return factors.with_shares(self, self._iterated.W, matrix, shares)
        return factors.results_for(self, matrix, entry_weight, shares)

    def _objective(self, shape: tuple[int, int], feature_weight: Array) -> Objective:
        parameters.choice("solver", self.solver, ("auto", "mu"))
        objective = factors.checked_objective(self, shape, feature_weight)
        l1 = parameters.number("l1_ratio", self.l1_ratio, most=1)
        on_w = on_h = parameters.number("alpha_W", self.alpha_W)
        if self.alpha_H != "same":
            on_h = parameters.number("alpha_H", self.alpha_H)
        on_w *= shape[1]
        w_penalty, h_penalty = (on_w * l1, on_w * (1 - l1)), (on_h * l1, on_h * (1 - l1))
        return replace(objective, w_penalty=w_penalty, h_penalty=h_penalty)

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
        weights = column_weights(feature_weight, matrix)
        objective = self._objective(matrix.shape, weights)
        prior, fixed = self._checked_prior(matrix, W, H), self._fixed_rows()
        k = min(matrix.shape) if prior is None else len(prior)
        if self.n_components is not None:
            k = parameters.count("n_components", self.n_components)
        elif W is not None:
            k = open_aligned(W, matrix, "W", n_columns=None).shape[1]
        if prior is not None and len(prior) > k:
            raise InputError(f"H has {len(prior)} rows, but n_components={k}.")
        if k - len(fixed) > min(matrix.shape):
            parameters.count_or_share(k, matrix.shape)
        sides: Any = {} if W is None else {nmf.GIVEN_W: open_aligned(W, matrix, "W", n_columns=k)}
        sides[ENTRY_WEIGHT] = entry_weight
        dataset = factors.dataset_of(objective, matrix, sample_weight, **sides)
        needs = pass_needs(objective, k, matrix.shape[1], entry_weight is not None)
        options, start = (objective, k, self.init, prior, fixed, self.max_passes is not None), None
        method: FactorMethod
        if self.solver == "mu":
            schedule = make_schedule(self, dataset, k, max(nmf.SAMPLE_SIZE, cheap_rows(dataset)))
            schedule = replace(schedule, default_tols=nmf.MU_TOLERANCES, from_start=True)
            method = Multiplicative(*options)
            needs = method.needs(needs, matrix.shape, schedule.max_iter)
            if prior is not None and len(prior) == k:
                start = first_model(prior, 0)
        else:
            method, schedule = factors.scheduled(self, Alternating(*options), dataset)
        given = {"H": prior, "f": weights}
        rows = None if self.solver == "mu" else factors.row_results
        return Setup(matrix, dataset, method, schedule, needs, self._finish, start, given, rows)

    def _checked_prior(self, matrix: Matrix, W: Any, H: Any) -> Array | None:
        """Return the given rows of H, having checked them against the parameters."""
        if self.init is not None:
            parameters.choice("init", self.init, INITS)
        if self.init == "custom" and W is None and H is None:
            raise InputError("init='custom' needs W or H, or both, in the call to fit.")
        if self.init != "custom" and (W is not None or H is not None):
            raise InputError("W and H are used only with init='custom'.")
        H = match_columns(H, matrix._recipe.features, "H")
        prior = None if H is None else parameters.finite_rows("H", H, matrix.shape[1])
        if prior is not None and (prior < 0).any():
            row, column = np.argwhere(prior < 0)[0]
            raise InputError(f"H is negative at row {row}, column {column}.")
        fixed = self._fixed_rows()
        n_given = 0 if prior is None else len(prior)
        if fixed and fixed[-1] >= n_given:
            raise InputError(
                f"fixed_components lists row {fixed[-1]}, but {n_given} rows of H were given. "
                "Pass them as fit(X, H=...), with init='custom'."
            )
        return prior

    def _fixed_rows(self) -> tuple[int, ...]:
        given = () if self.fixed_components is None else self.fixed_components
        rows = given if np.iterable(given) else [given]
        return tuple(sorted({parameters.count("fixed_components", row, 0) for row in rows}))

    def _finish(self, setup: Setup, run: Run) -> Solver[Fitted]:
        method, dataset = setup.method, setup.dataset
        fitted = yield from factors.finish(setup, run, as_given=self.init == "custom")
        iterated = None
        if isinstance(method, Multiplicative):
            if dataset.in_memory:
                W: PerRow = yield from method.gather(run.model)
            else:
                replay: Any = partial(method.scores, run.model)
                needs = replace(setup.needs, driver=0, peak=0)
                W = base.apply_to_rows(self, dataset, replay, method.n_components, needs=needs)
            if fitted.arrange is not None and self.init != "custom":
                W = fitted.arrange(W)
            weights = dataset.aligned.get(ENTRY_WEIGHT)
            identities = _identity(setup.matrix._dataset), weights and _identity(weights)
            iterated = _IteratedScores(W.astype(setup.matrix.dtype, copy=False), *identities)
        memory = run.totals.to_state({"H": run.model["H"]})
        return replace(fitted, values={**fitted.values, "memory": memory, "_iterated": iterated})


@dataclass(eq=False, repr=False)
class ConsensusNMF(Estimator):
    """NMF that depends little on its seed, and says which of its components can be trusted.

    Each random start converges on its own half of one sample of the rows. Their components are
    matched, and the fit goes on over all the rows from the medians.

    Parameters
    ----------
    n_components : int, default 2
    n_init : int, default 20
        How many starts, of which there are at least two. They cost time, and no pass.
    beta_loss, missing, negative, tol, max_iter, max_passes, checkpoint, random_state
        As in :class:`NMF`.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        Scaled and ordered as in :class:`NMF`.
    stability_ : ndarray of shape (k,)
        1 for a component that every start finds, and 0 for one that is no nearer to its partners
        in the starts than to another component, or to one fitted to the same columns shuffled.
        Noise gives less than 0.5.
    reconstruction_err_, feature_weight_, history_, converged_, n_components_, n_iter_, n_passes_
        As in :class:`NMF`.

    Examples
    --------
    >>> X = [[3.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 2.0], [3.0, 1.0, 1.0, 2.0]] * 20
    >>> ConsensusNMF(2, random_state=0).fit(X).stability_.round(1)
    array([1., 1.])
    """

    _KEY = "cnmf"
    _ARRAYS = factors.ARRAYS | {"stability": ("component",), "history": ("iteration",)}
    _VALUES = ("n_components", "reconstruction_err", "n_iter", "converged")

    n_components: int = 2
    n_init: int = 20
    _: KW_ONLY
    beta_loss: Any = "frobenius"
    missing: str = "raise"
    negative: str = "raise"
    tol: float | None = None
    max_iter: int = 1000
    max_passes: int | None = None
    checkpoint: PathLike | None = None
    random_state: Any = None

    transform = factors.transform
    shares = factors.shares
    inverse_transform = factors.inverse_transform
    residual_norms = factors.residual_norms
    score = factors.score
    rescale = factors.rescale
    __sklearn_tags__ = factors.tags
    _results_for = factors.results_for
    _objective = factors.checked_objective
    _plan = plan_fit

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        k = parameters.count("n_components", self.n_components)
        parameters.count_or_share(k, matrix.shape)
        weights = column_weights(feature_weight, matrix)
        objective = self._objective(matrix.shape, weights)
        dataset = factors.dataset_of(objective, matrix, sample_weight)
        method = Consensus(objective, k, "random", limited=self.max_passes is not None)
        planned, schedule = factors.scheduled(self, method, dataset)
        # The starts need only find their optima, but seeds agree only if the last fit is tight.
        tols = schedule.default_tols._replace(whole=schedule.default_tols.whole / 100)
        schedule = replace(schedule, default_tols=tols, n_worst=0, mends_on_sample=False)
        needs = pass_needs(objective, k, matrix.shape[1], entry_weights=False)
        # Every start's components, and their matched copies.
        held = 24 * schedule.n_init * k * matrix.shape[1]
        advice = f"The components of all n_init={schedule.n_init} starts are held; try fewer."
        sample = int(min(schedule.sample_size, matrix.shape[0]) * schedule.row_bytes)
        needs = replace(needs, driver=needs.peak + held + sample, advice=advice)
        setup = Setup(matrix, dataset, planned, schedule, needs, factors.finish)
        return replace(setup, fit_arrays={"f": weights}, row_results=factors.row_results)


@dataclass(frozen=True)
class _IteratedScores:
    """The W that multiplicative updates reached, with the `_identity` of X and of its weights."""

    W: PerRow
    rows: Any
    entry_weight: Any

    def belongs_to(self, matrix: Matrix, entry_weight: Any) -> bool:
        """Whether these are the fitted rows, perhaps opened again, with no other weights."""
        if entry_weight is not None:
            weights = open_aligned(entry_weight, matrix, ENTRY_WEIGHT, n_columns=matrix.shape[1])
            if not _same(_identity(weights), self.entry_weight):
                return False
        return _same(_identity(matrix._dataset), self.rows)


def _identity(dataset: Dataset) -> Any:
    """Return a token for stored rows. Rows in memory can be changed, so each gets a checksum."""
    if not dataset.in_memory:
        source = dataset.source
        data = getattr(source, "array", source)
        return tokenize(dataset.address or data, source.shape, dataset.keep)
    direction = 1 + np.random.default_rng(0).random(dataset.shape[1], dataset.dtype)
    with_gaps = replace(dataset, rules={MAIN: Rule(missing=True)})
    return per_row(with_gaps, partial(_checksums, direction), None, dataset.dtype)


def _checksums(direction: Array, block: Block) -> Array:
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

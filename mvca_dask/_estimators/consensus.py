"""Consensus NMF."""

from dataclasses import replace
from typing import Any, ClassVar

from mvca_dask._estimators import parameters
from mvca_dask._estimators.base import PathLike
from mvca_dask._estimators.factors import (
    Factorisation,
    dataset_of,
    feature_weights,
    needs_of,
    objective_of,
)
from mvca_dask._estimators.old_iterative import Setup
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._methods.nmf.consensus import Consensus


class ConsensusNMF(Factorisation):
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
    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]] = {
        "components": ("component", "feature"),
        "stability": ("component",),
        "feature_weight": ("feature",),
        "history": ("iteration",),
    }
    _VALUES = ("n_components", "reconstruction_err", "n_iter", "converged")

    def __init__(
        self,
        n_components: int = 2,
        n_init: int = 20,
        *,
        beta_loss: Any = "frobenius",
        missing: str = "raise",
        negative: str = "raise",
        tol: float | None = None,
        max_iter: int = 1000,
        max_passes: int | None = None,
        checkpoint: PathLike | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_init = n_init
        self.beta_loss = beta_loss
        self.missing = missing
        self.negative = negative
        self.tol = tol
        self.max_iter = max_iter
        self.max_passes = max_passes
        self.checkpoint = checkpoint
        self.random_state = random_state

    def _setup(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Setup:
        k = parameters.count("n_components", self.n_components)
        parameters.count_or_share(k, matrix.shape)
        weights = feature_weights(feature_weight, matrix)
        objective = objective_of(self, matrix.shape, weights)
        dataset = dataset_of(self, matrix, sample_weight, None)
        method = Consensus(objective, k, "random", frugal=self.max_passes is not None)
        method, schedule = self._planned(method, dataset, False)
        # The starts need only find their optima. Seeds agree if the last fit reaches the bottom.
        tols = method.default_tols
        method = replace(method, default_tols=tols._replace(whole=tols.whole / 100))
        needs = needs_of(k, objective, dataset)
        # Every start's components, and their matched copies.
        held = 24 * schedule.n_init * k * matrix.shape[1]
        advice = f"The components of all n_init={schedule.n_init} starts are held; try fewer."
        sample = int(min(schedule.sample_size, matrix.shape[0]) * schedule.row_bytes)
        needs = replace(needs, driver=needs.peak + held + sample, advice=advice)
        return Setup(matrix, dataset, method, schedule, needs, None, {"f": weights})

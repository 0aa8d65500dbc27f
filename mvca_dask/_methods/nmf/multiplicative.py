"""Lee and Seung's multiplicative updates, which carry W from step to step.

A row of W depends only on its own row of X and on the *trail*: every H so far. So W stays beside
its block, as a cache. Where it is lost, that block alone is brought forward along the trail, and
the trail is also all that a checkpoint or a lazy W needs.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Context, Reduction, Solver
from mvca_dask._kernels.tiles import dense
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.objective import GIVEN_W
from mvca_dask._methods.nmf.sweeps import Sweep, exact_loss
from mvca_dask._solvers.old_method import Summing, Tolerances, Totals
from mvca_dask._solvers.sampling import uniform_by_index

# Past this size, a trail that is larger than W gives way to W itself, the *base* of a new trail.
LONG_TRAIL = 2**22
PAST = ("trail", "base")


def first_model(H: Array, seed: int) -> State:
    return {"H": H, "step": np.array(0), "seed": np.array(seed), "trail": np.empty((0, *H.shape))}


@dataclass(frozen=True)
class Multiplicative(Alternating):
    learns_from_sample: ClassVar[bool] = False
    default_tols: Tolerances = field(default=Tolerances(1e-5, 1e-4, 1e-4), kw_only=True)

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        if GIVEN_W in sample.sides:
            H = self._implied_by_w(sample, None)
            learnt = np.arange(len(H)) >= (0 if self.prior is None else len(self.prior))
            found = [np.where(learnt[:, None], np.maximum(H, 1e-3 * H.mean()), H)]
        else:
            found = [self._drawn(sample, rng, attempt) for attempt in range(count)]
        return [first_model(H, int(rng.integers(2**63))) for H in found]

    def evaluate(self, model: State, phase: str, n_misfits: int = 0) -> Solver[Totals]:
        if self.frugal:
            return (yield from super().evaluate(model, phase, n_misfits))
        present = {name: array for name, array in model.items() if name not in PAST}
        totals = yield from super().evaluate(present, phase, n_misfits)
        if math.isnan(totals.objective):
            totals = yield from super().evaluate(model, "recovering W", n_misfits)
        return totals

    def summing(self, model: State) -> Summing:
        return _Stepping(self, model)

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        trail = model["trail"]
        if trail.nbytes > max(LONG_TRAIL, 8 * context.shape[0] * self.n_components):
            model = {**model, "base": (yield from self.gather(model)), "trail": trail[:0]}
        return self.update(model, totals)

    def update(self, model: State, totals: Totals) -> State:
        H, trail = model["H"], model["trail"]
        return {
            **model,
            "H": self.next_components(H, totals, exact=False),
            "step": np.array(model["step"] + 1),
            "trail": np.concatenate([trail, H[None]]),
        }

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        return None

    def with_unweighted_columns(self, model: State, totals: Totals) -> Solver[Array]:
        weights = self.objective.feature_weight
        if weights is not None and not weights.all() and not self.frugal:
            # The sums at hand are those of the next W.
            model = {**model, "final": np.array(True)}
            totals = yield from self.evaluate(model, "columns of weight zero")
        return (yield from super().with_unweighted_columns(model, totals))

    def gather(self, model: State) -> Solver[Array]:
        """Return all of W."""
        parts = yield Reduction(partial(_listed, self, model), phase="gathering W")
        return np.concatenate(parts)

    def iterated(self, model: State, block: Block) -> Array | None:
        """Return a block's W at the model's step, or None if it is lost and there is no trail."""
        step = int(model["step"])
        if block.memo is not None and (W := block.memo.get_step(step)) is not None:
            return W
        if step and "trail" not in model:
            return None
        trail: Array = model["trail"] if step else np.empty(0)
        if "base" in model:
            W = model["base"][block.start : block.stop].copy()
        else:
            W = self._first_w(trail[0] if step else model["H"], int(model["seed"]), block)
        for H in trail:
            loss = exact_loss(self.objective, H, block)
            for place, tile in self.objective.observe(block, len(H)):
                loss.load(tile)
                W[place] = loss.multiply(W[place])
        return W

    def _first_w(self, H: Array, seed: int, block: Block) -> Array:
        dtype = np.result_type(block.rows.dtype, self.objective.precision)
        if GIVEN_W in block.sides:
            return dense(block.sides[GIVEN_W]).astype(dtype)
        k = len(H)
        if self.init == "random":
            draws = uniform_by_index(np.arange(block.start * k, block.stop * k), seed)
            return np.asarray(2 * H.mean() * draws.reshape(-1, k), dtype)
        squares = Alternating(replace(self.objective, divergence=False), k)
        W = squares.scorer(H)(block).astype(dtype, copy=False)
        # A zero would stay zero for ever, so every component gets a little of each row.
        lengths = np.linalg.norm(H, axis=1)
        lengths[lengths == 0] = np.inf
        little = np.outer(W @ np.where(np.isfinite(lengths), lengths, 0), 0.02 / (k * lengths))
        return np.asarray(np.maximum(W, little, dtype=dtype))


class _Stepping:
    """Running totals under the iterated W, which each block leaves one step further on."""

    def __init__(self, method: Multiplicative, model: State) -> None:
        self._method, self._model = method, model
        self._sweep, self._lost = Sweep(method.objective, model["H"]), False

    def add(self, block: Block, costs: Array | None) -> None:
        W = self._method.iterated(self._model, block)
        if W is None:
            self._lost = True
            return
        stepped = None if "final" in self._model else np.empty_like(W)
        self._sweep.add(block, costs, W, stepped)
        if block.memo is not None and stepped is not None:
            block.memo.put_step(int(self._model["step"]) + 1, stepped)

    def totals(self) -> Totals:
        return Totals(math.nan, {}) if self._lost else self._sweep.totals()


def _listed(method: Multiplicative, model: State, block: Block) -> list[Array | None]:
    return [method.iterated(model, block)]

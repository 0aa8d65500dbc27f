"""Lee and Seung's multiplicative updates, which carry W from one iteration to the next.

A row of W depends only on its own row of X and on every H so far. So each block's W is cached
beside the block, and if it is lost, that block's updates are replayed. The model holds:

    H, step   the components, and the number of iterations made
    trail     every earlier H, (step, k, d), or only those since "base"
    base      all of W at some step, once that is smaller than the list of H
    seed      for a random first W
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Accumulator, Context, Needs, Reduction, Solver
from mvca_dask._kernels.tiles import dense
from mvca_dask._methods.nmf import GIVEN_W
from mvca_dask._methods.nmf.scoring import FactorSums, Scorer, loss_for, next_components
from mvca_dask._methods.nmf.starts import FactorMethod
from mvca_dask._solvers.method import Schedule, Totals
from mvca_dask._solvers.sampling import uniform_by_index

#: The list of earlier H gives way to "base" once it exceeds both W and this many bytes.
MOST_REPLAY_BYTES = 2**22


def first_model(H: Array, seed: int) -> State:
    return {"H": H, "step": np.array(0), "seed": np.array(seed), "trail": np.empty((0, *H.shape))}


@dataclass(frozen=True)
class Multiplicative(FactorMethod):
    def needs(self, passes: Needs, shape: tuple[int, int], max_iter: int) -> Needs:
        """Add to a pass's memory that of every earlier H, or of W if that is less."""
        k, advice = self.n_components, passes.advice
        past = 8 * k * min(max_iter * shape[1], max(shape[0], MOST_REPLAY_BYTES // (8 * k)))
        if 2 * past > passes.peak:
            advice = (
                f"solver='mu' keeps the components of all max_iter={max_iter} iterations. Lower "
                "max_iter, or use solver='auto'."
            )
        task, driver = passes.task + 2 * passes.summary, passes.peak + 2 * past
        return replace(passes, task=task, driver=driver, sticky=True, advice=advice)

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        if GIVEN_W in sample.sides:
            H = self.components_for_w(sample)
            n_given = 0 if self.prior is None else len(self.prior)
            H[n_given:] = np.maximum(H[n_given:], 1e-3 * H.mean())
            found = [H]
        else:
            found = [self.initial_components(sample, rng, n) for n in range(schedule.n_init)]
        return [first_model(H, int(rng.integers(2**63))) for H in found]

    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        return _SteppingSums(self, model, FactorSums(self.objective, model["H"], costs))

    def evaluate(self, model: State, phase: str, n_worst: int = 0) -> Solver[Totals]:
        """Send the tasks what a replay needs only if a first pass finds some W to be lost."""
        if not self.limited:
            present = {name: a for name, a in model.items() if name not in ("trail", "base")}
            totals = yield from super().evaluate(present, phase, n_worst)
            if not math.isnan(totals.objective):
                return totals
            phase = "recovering W"
        return (yield from super().evaluate(model, phase, n_worst))

    def update(self, model: State, totals: Totals) -> State:
        H = model["H"]
        return model | {
            "H": next_components(self.objective, H, totals, self.free, multiplicative=True),
            "step": np.array(model["step"] + 1),
            "trail": np.concatenate([model["trail"], H[None]]),
        }

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        earlier = model["trail"]
        if earlier.nbytes > max(MOST_REPLAY_BYTES, 8 * context.shape[0] * self.n_components):
            model = model | {"base": (yield from self.gather(model)), "trail": earlier[:0]}
        return self.update(model, totals)

    def final_components(self, model: State, totals: Totals) -> Solver[Array]:
        weights = self.objective.feature_weight
        if weights is not None and not weights.all() and not self.limited:
            # A pass sums the next step's W. With "final", it sums this step's.
            model = model | {"final": np.array(True)}
            totals = yield from self.evaluate(model, "columns of weight zero")
        return (yield from super().final_components(model, totals))

    def gather(self, model: State) -> Solver[Array]:
        """Return all of W, in one pass."""
        parts = yield Reduction(lambda block: [self.scores(model, block)], phase="gathering W")
        return np.concatenate(parts)

    def scores(self, model: State, block: Block) -> Array | None:
        """Return a block's W at the model's step, or None if it is lost and cannot be replayed."""
        step = int(model["step"])
        if block.memo is not None and (W := block.memo.get_step(step)) is not None:
            return W
        if step and "trail" not in model:
            return None
        earlier: Array = model["trail"] if step else np.empty(0)
        if "base" in model:
            W = model["base"][block.start : block.stop].copy()
        else:
            W = self._first_scores(earlier[0] if step else model["H"], int(model["seed"]), block)
        for H in earlier:
            loss = loss_for(self.objective, H, block)
            for place, tile in self.objective.tiles(block, len(H)):
                loss.load(tile)
                W[place] = loss.multiply(W[place])
        return W

    def _first_scores(self, H: Array, seed: int, block: Block) -> Array:
        k, dtype = len(H), np.result_type(block.rows.dtype, self.objective.precision)
        if GIVEN_W in block.sides:
            return dense(block.sides[GIVEN_W]).astype(dtype)
        if self.init == "random":
            draws = uniform_by_index(np.arange(block.start * k, block.stop * k), seed)
            return np.asarray(2 * H.mean() * draws.reshape(-1, k), dtype)
        W = Scorer(replace(self.objective, divergence=False), H)(block).astype(dtype, copy=False)
        # A zero would stay zero for ever, so the components share at least 2% of each row.
        lengths = np.linalg.norm(H, axis=1)
        least = np.outer(W @ lengths, 0.02 / (k * np.where(lengths > 0, lengths, np.inf)))
        return np.asarray(np.maximum(W, least, dtype=dtype))


@dataclass
class _SteppingSums:
    """Sums under each block's current W, which it then updates. A lost W makes them NaN."""

    method: Multiplicative
    model: State
    sums: FactorSums
    lost: bool = False

    def add(self, block: Block) -> None:
        W = self.method.scores(self.model, block)
        if W is None:
            self.lost = True
            return
        stepped = None if "final" in self.model else np.empty_like(W)
        self.sums.add(block, W, stepped)
        if block.memo is not None and stepped is not None:
            block.memo.put_step(int(self.model["step"]) + 1, stepped)

    def summary(self) -> Totals:
        return Totals(math.nan, {}) if self.lost else self.sums.summary()

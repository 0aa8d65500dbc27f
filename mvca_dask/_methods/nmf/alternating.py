"""NMF's default solver. Each pass solves every row of W afresh, so the model is H alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, stack_blocks
from mvca_dask._core.passes import Accumulator, Context, Solver, solve_on
from mvca_dask._core.process import map_threads, map_workers, on_worker
from mvca_dask._kernels.tiles import LARGE_MATRIX, dense, squared_lengths, tiles, unit_rows
from mvca_dask._methods import agreement, nmf, nnls
from mvca_dask._methods.nmf import GIVEN_W, MANY_ENTRIES, penalty, sparse_sample
from mvca_dask._methods.nmf.scoring import FactorSums, Scorer, next_components, rough_steps
from mvca_dask._methods.nmf.starts import FactorMethod
from mvca_dask._solvers.fitting import Run, converge_on, fit_sample
from mvca_dask._solvers.method import Schedule, Stopping, Totals
from mvca_dask._solvers.sampling import Sample, WorstRows, random_rows

#: The rows fitted worst may show a component that the sample missed if they hold this share of the
#: objective, and the very worst costs this many times the mean.
WORST_SHARE, WORST_RATIO = 0.002, 10
#: With one pass left, mending takes the place of an iteration, so they must hold this share.
LAST_PASS_SHARE = 0.02
#: The most components that are replaced in one mending.
MOST_REPLACED = 8
#: How many fits ConsensusNMF makes to a shuffled copy of the sample.
NOISE_FITS = 4


@dataclass(frozen=True)
class Alternating(FactorMethod):
    """The model may also hold "rough_steps" for its passes and, under the divergence, "masses"."""

    #: The share by which a pass's objective may exceed that of the best W. At 0 it is exact.
    slack: float = 0.0

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        all_given = self.prior is not None and len(self.prior) == self.n_components
        found = [self.prior] if self.prior is not None and all_given else []
        if GIVEN_W in sample.sides and self.free.any():
            # W is not kept, so it acts through the H that it implies. If all of H is given too,
            # that is a second start, and the better one wins.
            found.append(self.components_for_w(sample, self.free if all_given else None))
        if not found:
            rows = sample if self.seeding == "rows" else self._subsample(sample)
            found = [self.initial_components(rows, rng, n) for n in range(schedule.n_init)]
        if self.objective.divergence:
            found = [np.where(self.free[:, None], np.maximum(H, 1e-6 * H.mean()), H) for H in found]
        return [{"H": H} for H in found]

    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        n_steps = int(model.get("rough_steps", 0)) if self.slack else 0
        return FactorSums(self.objective, model["H"], costs, n_steps)

    def update(self, model: State, totals: Totals) -> State:
        return model | {"H": next_components(self.objective, model["H"], totals, self.free)}

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        """Update, and restart the components that no row uses from the rows fitted worst."""
        H = self.update(model, totals)["H"]
        unused = np.flatnonzero((totals.sums["usage"] == 0) & self.free)
        if len(unused) and not self.objective.penalised:
            H[unused] = model["H"][unused]
            if totals.objective > totals.floor:
                found = yield from self.evaluate(model, "finding the worst rows", len(unused))
                assert found.worst is not None
                H[unused[: len(found.worst.block)]] = self._as_components(found.worst.block, H)
        if self.objective.divergence:
            return model | {"H": H, "masses": np.asarray(totals.sums["below"])}
        return model | {"H": H}

    def extrapolate(self, model: State, before: State, momentum: float) -> State | None:
        H, old = model["H"], before["H"]
        if not self.objective.divergence:
            return model | {"H": np.maximum(H + momentum * (H - old), 0)}
        # Extrapolate by factors, since an entry that reached zero could never leave it.
        factors = np.divide(H, old, out=np.ones(H.shape), where=old > 0)
        ahead = H * np.clip(factors, 0.25, 4) ** momentum
        if "masses" in model and self.free.all():
            # The update gave each column of WH the right sum, so keep those sums.
            wanted, found = np.vecdot(H.T, model["masses"]), np.vecdot(ahead.T, model["masses"])
            ahead *= np.divide(wanted, found, out=np.ones(len(found)), where=found > 0)
        return model | {"H": ahead}

    def suits_sparse_solver(self, sparse: bool, per_entry: bool) -> bool:
        """Whether the solver of sparse_sample.py can fit such rows under these options."""
        objective = self.objective
        if per_entry or objective.penalised or objective.sum_to_one or self.fixed:
            return False
        return (sparse or objective.divergence) and self.n_components <= nmf.MOST_SIMD_COMPONENTS

    def refine(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> tuple[State, list[float], bool]:
        objective, rows = self.objective, sample.rows
        history: list[float] = []
        converged = False
        suits = self.suits_sparse_solver(sp.issparse(rows), objective.per_entry(sample))
        if suits and rows.size >= MANY_ENTRIES:
            H, history, converged = sparse_sample.converge(objective, model["H"], sample, stopping)
            model = model | {"H": H}
        elif not objective.divergence and (few := self._subsample(sample)) is not sample:
            # Run the slow early iterations on a subsample. Few are then needed on the sample.
            model = converge_on(few, self, stopping, model).model
            if not whole:
                looser = replace(stopping, tol=10 * stopping.tol)
                model, converged = converge_on(sample, self, looser, model).model, True
        if self.slack:
            n_steps = 0 if whole else rough_steps(objective, model["H"], sample, self.slack)
            model = model | {"rough_steps": np.array(n_steps)}
        return model, history, converged

    def generalise(self, model: State, n_values: int) -> State:
        """Under the divergence, smooth H: other rows may have counts where the sample had none."""
        if not self.objective.divergence:
            return model
        H = model["H"]
        share = min(len(H) * nmf.PSEUDOCOUNT / max(n_values, 1), nmf.MOST_SMOOTHING / H.shape[1])
        return model | {"H": H + share * H.sum(axis=1, keepdims=True) * self.free[:, None]}

    def mend(
        self,
        model: State,
        totals: Totals,
        schedule: Schedule,
        get_sample: Callable[[], Block] | None,
        passes_left: float,
    ) -> State | None:
        """Refit on the sample and the worst rows, giving those the least useful components."""
        worst = totals.worst
        assert worst is not None
        assert get_sample is not None
        cost, mean_cost = worst.costs @ worst.block.counts, totals.objective / totals.weight
        share = WORST_SHARE if passes_left > 1 else LAST_PASS_SHARE
        if cost <= share * totals.objective or worst.costs.max() <= WORST_RATIO * mean_cost:
            return None
        rows = get_sample()
        rows = replace(rows, weights=rows.counts * (totals.weight / rows.counts.sum()))
        rows = stack_blocks([rows, worst.block])
        stopping = schedule.on_sample(whole=False)
        return on_worker(self._mended, model, rows, worst, stopping, passes_left)

    def _mended(
        self, model: State, rows: Block, worst: WorstRows, stopping: Stopping, passes_left: float
    ) -> State | None:
        def refitted(start: State) -> Run:
            return converge_on(rows, self, stopping, *self.refine(start, rows, False, stopping))

        best = unchanged = refitted(model)
        for _ in range(MOST_REPLACED if self.prior is None and self.n_components > 1 else 0):
            trial = refitted(self._with_worst_row(best.model, rows, worst.block))
            if trial.totals.objective > (1 - WORST_SHARE / 4) * best.totals.objective:
                break
            best = trial
        if best is unchanged:
            # Refitting on few rows loses what more rows taught, so it must halve the worst's cost.
            left = solve_on(worst.block, self.evaluate(best.model, "scoring the worst rows"))
            if passes_left <= 1 or left.objective > worst.costs @ worst.block.counts / 2:
                return None
        return self.generalise(best.model, rows.rows.size)

    def _with_worst_row(self, model: State, sample: Block, worst: Block) -> State:
        """Replace the least useful component by the row that is fitted worst."""
        H = model["H"].copy()
        # Dropping a component costs its Σw², times its squared distance from the others' span.
        gram = H @ self.objective.weighted(H).T
        gram += 1e-12 * np.trace(gram) * np.eye(len(H))
        losses = self.summarise(model, sample).sums["usage"] / np.linalg.inv(gram).diagonal()
        costs = np.empty(len(worst))
        self.summarise(model, worst, costs)
        H[losses.argmin()] = self._as_components(worst.take(np.array([costs.argmax()])), H)[0]
        return model | {"H": H}

    def _as_components(self, block: Block, H: Array) -> Array:
        """Return rows as positive components, as long as H's unless `sum_to_one` sets the scale."""
        rows = np.maximum(np.nan_to_num(dense(block.rows)), 0)
        rows = np.maximum(rows, 1e-6 * rows.mean())
        length = np.sqrt(squared_lengths(H).mean()) or 1
        return rows if self.objective.sum_to_one else np.asarray(unit_rows(rows) * length)

    def _subsample(self, sample: Block) -> Block:
        """Return evenly spaced rows of a large, dense, unweighted sample, or else the sample."""
        step = len(sample) // max(nmf.SUBSAMPLE_SIZE, 128 * self.n_components)
        plain = sample.weights is None and not sp.issparse(sample.rows)
        if step < 4 or not plain or sample.rows.size < LARGE_MATRIX:
            return sample
        return sample.take(np.arange(0, len(sample), step))

    # For partial_fit, where earlier rows are known only by their totals.

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
        """Return the totals that rows summed under `then` have under a new H, with the same W."""
        H, old, sums, objective = model["H"].T, then["H"].T, dict(totals.sums), self.objective
        if objective.divergence:
            # Each count stays shared among the components as it was, which bounds the loss.
            counts = sums["above"] * old
            ratios = np.divide(old, np.maximum(H, 1e-300), np.ones(counts.shape), where=counts > 0)
            sums["above"] = sums["above"] * ratios * (counts > 0)
            by_column = (counts * np.log(ratios) + sums["below"] * (H - old)).sum(axis=1)
        else:
            slopes = nnls.multiply(sums["grams"], (H + old) / 2) - sums["targets"]
            by_column = np.vecdot(H - old, slopes)
        rise = float(objective.weighted(by_column).sum())
        sums["error"] = max(float(sums["error"]) + rise, 0.0)
        now, before = (penalty(objective.h_penalty, each.T).sum() for each in (H, old))
        rise += totals.weight * (now - before)
        return replace(totals, objective=totals.objective + rise, sums=sums)

    def stand_ins(self, model: State, totals: Totals) -> Block | None:
        """Return k weighted rows that have about the effect on a fit of all the summed rows."""
        H, sums = model["H"], totals.sums
        if self.fixed or self.objective.penalised:
            return None
        if self.objective.divergence:
            # Each component's share of the counts, spread over as many rows as there were.
            weight = totals.weight / len(H)
            return Block(sums["above"].T * H / weight, weights=np.full(len(H), weight))
        # With R the square root of WᵀW, the rows RH have the Gram matrix of WH.
        values, vectors = np.linalg.eigh(nnls.unpack(sums["grams"].mean(axis=0)[None], len(H)))
        root = np.maximum(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T, 0)
        sizes = root.sum(axis=1)
        return Block(root / np.where(sizes > 0, sizes, 1)[:, None] @ H, weights=sizes**2)

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Like `restate`, for an unrelated H. The old H is written as MH, and W becomes WM."""
        mixing = Scorer(self.objective, model["H"])(Block(then["H"])).astype(np.float64)
        totals = self.restate(totals, then, {"H": mixing @ model["H"]})
        sums = {"usage": totals.sums["usage"] @ mixing**2}
        for name in totals.sums.keys() & {"above", "below", "targets"}:
            sums[name] = totals.sums[name] @ mixing
        if "grams" in totals.sums:
            grams = (nnls.unpack(gram[None], len(mixing)) for gram in totals.sums["grams"])
            sums["grams"] = np.vstack([nnls.pack(mixing.T @ gram @ mixing) for gram in grams])
        return model, replace(totals, sums=totals.sums | sums)


@dataclass(frozen=True)
class Consensus(Alternating):
    """Starts from the median components of many fits. The model also holds their "stability"."""

    shares_out_starts = True

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        rows, n_fits = sample.take(np.flatnonzero(sample.counts)), max(schedule.n_init, 2)
        fits = self._fit_to_halves(rows, schedule, rng.spawn(n_fits))
        H = unit_rows(agreement.consensus(fits))
        # Columns of large variance give components that recur in noise too.
        rows, rngs = agreement.shuffled(rows, rng), rng.spawn(min(n_fits, NOISE_FITS))
        by_chance = self._fit_to_halves(rows, schedule, rngs)
        # Fits lie nearer to their own median than to the truth, hence Bessel's correction.
        spread = (1 - agreement.stability(H, fits, by_chance)) * np.sqrt(n_fits / (n_fits - 1))
        # A median has zeros where most of the fits do, which multiplicative steps could not leave.
        return [{"H": H + 1e-4 * (H.mean() or 1), "stability": np.maximum(1 - spread, 0)}]

    def _fit_to_halves(
        self, rows: Block, schedule: Schedule, rngs: list[np.random.Generator]
    ) -> list[Array]:
        fit = partial(self._fit_to_half, rows, schedule)
        if not sp.issparse(rows.rows) or rows.rows.size >= 2 * sparse_sample.LEAST_TO_CUT:
            return list(map_workers(fit, rngs))
        # So small a fit uses one thread. Two halves at once take the memory of one whole sample.
        pairs = map_workers(partial(map_threads, fit), [rngs[at] for at in tiles(len(rngs), 2)])
        return [H for pair in pairs for H in pair]

    def _fit_to_half(self, rows: Block, schedule: Schedule, rng: np.random.Generator) -> Array:
        """Return unit components from one random start on a random half of the rows."""
        size = max(len(rows) // 2, min(len(rows), 2 * self.n_components))
        index = random_rows(len(rows), size, rng)
        half = Sample(rows.take(index), index, whole=False)
        starts = super().starts(half.block, rng, replace(schedule, n_init=1))
        return np.asarray(unit_rows(fit_sample(self, schedule, half, starts).model["H"]))

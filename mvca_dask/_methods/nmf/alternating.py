"""NMF's default solver: W is solved afresh for every row in every pass, so the model is H alone."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Context, Solver, on
from mvca_dask._kernels.tiles import LARGE_MATRIX, dense, squared_lengths, unit_rows
from mvca_dask._methods.nmf import nnls
from mvca_dask._methods.nmf.divergence import Divergence
from mvca_dask._methods.nmf.objective import (
    GIVEN_W,
    Objective,
    filled_and_scaled,
    nndsvd,
    penalty,
    pure_rows,
    random,
)
from mvca_dask._methods.nmf.sparse_sample import converge
from mvca_dask._methods.nmf.squares import Squares
from mvca_dask._methods.nmf.sweeps import Scorer, Sweep, rough_steps
from mvca_dask._solvers.old_iteration import Loop
from mvca_dask._solvers.old_method import Method, Stopping, Summing, Tolerances, Totals
from mvca_dask._solvers.sampling import Sample, draw_by_length

#: Where a model keeps the `rough_steps` of its passes.
ROUGH = "rough_steps"
MOST_REFITS = 100
FEW_ROWS = 2048
# With fewer entries than this, a fit takes less time than a kernel takes to compile.
MANY_ENTRIES = 2**17
# Beyond this, a row of a factor no longer fits the CPU's registers.
MOST_AT_HAND = 128
# Under the divergence an entry of H is at least this share of its row's mean, or it would be stuck.
LEAST_ENTRY = 1e-10
# A sample's component is given this many counts of each column, but at most this share in all.
UNSEEN_COUNT, UNSEEN_SHARE = 0.1, 0.02


@dataclass(frozen=True)
class Alternating(Method):
    objective: Objective
    n_components: int
    init: str | None = None
    #: The leading rows of H as given, and those of them that are not to be learnt.
    prior: Array | None = None
    fixed: tuple[int, ...] = ()
    #: Whether passes are limited, so that none may be made beyond those of the iterations.
    frugal: bool = False
    #: The share of the objective by which a pass may miss that of the best W. At 0 it is exact.
    slack: float = field(default=0.0, kw_only=True)
    #: If rows are sampled by their length, the entries in an average one.
    entries_per_row: float | None = field(default=None, kw_only=True)

    default_tols: Tolerances = field(default=Tolerances(1e-6, 1e-5, 1e-4), kw_only=True)

    @property
    def free(self) -> Array:
        return ~np.isin(np.arange(self.n_components), self.fixed)

    @property
    def spills(self) -> bool:
        return self.learns_from_sample and self.entries_per_row is None

    @property
    def repairs(self) -> bool:
        """A sample by length misses no row that would be worth a component."""
        return self.entries_per_row is None

    def draw(self, context: Context, size: int, rng: np.random.Generator) -> Solver[Sample]:
        if self.entries_per_row is None:
            return super().draw(context, size, rng)
        return draw_by_length(context, size, self.entries_per_row, rng)

    def scorer(self, H: Array) -> Scorer:
        """Return a function that gives the best W for a block."""
        return Scorer(self.objective, H)

    def summing(self, model: State) -> Summing:
        return Sweep(self.objective, model["H"], int(model.get(ROUGH, 0)) if self.slack else 0)

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
        summing = self.summing(model)
        summing.add(block, costs)
        return summing.totals()

    def works_at_hand(self, sparse: bool, per_entry: bool) -> bool:
        """Whether a sample is fitted with W kept from step to step."""
        objective = self.objective
        special = per_entry or objective.penalised or objective.sum_to_one or self.fixed
        suits = (sparse or objective.divergence) and self.n_components <= MOST_AT_HAND
        return suits and self.learns_from_sample and not special

    def approach(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        model, history, converged = yield from self._approached(model, sample, whole, stopping)
        if self.slack:
            n_steps = 0 if whole else rough_steps(self.objective, model["H"], sample, self.slack)
            model = model | {ROUGH: np.array(n_steps)}
        return model, history, converged

    def _approached(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> Solver[tuple[State, list[float], bool]]:
        rows, objective = sample.rows, self.objective
        at_all = self.works_at_hand(sp.issparse(rows), objective.per_entry(sample))
        if at_all and rows.size >= MANY_ENTRIES:
            found = yield from converge(objective, model["H"], sample, stopping)
            return model | {"H": found[0]}, found[1], found[2]
        few = self._few_of(sample)
        if few is sample or objective.divergence or not self.learns_from_sample:
            return model, [], False
        # Plateaus are crossed on the few. What is left for the rest is a short descent.
        stages = [(few, stopping), (sample, replace(stopping, tol=10 * stopping.tol))]
        for block, when in stages[: 1 if whole else 2]:
            loop = Loop(Context.of(block), self, when, "on a sample, iteration")
            model = (yield from on(block, loop.converge(model))).model
        return model, [], not whole

    def _few_of(self, sample: Block) -> Block:
        """Return enough of a large, dense sample to take most of the steps on."""
        step = len(sample) // max(FEW_ROWS, 128 * self.n_components)
        plain = sample.weights is None and not sp.issparse(sample.rows)
        if step < 4 or not plain or sample.rows.size < LARGE_MATRIX:
            return sample
        return sample.take(np.arange(0, len(sample), step))

    def generalise(self, model: State, n_values: int) -> State:
        if not (self.objective.divergence and self.learns_from_sample):
            return model
        H = model["H"]
        share = min(len(H) * UNSEEN_COUNT / max(n_values, 1), UNSEEN_SHARE / H.shape[1])
        return model | {"H": H + share * H.sum(axis=1, keepdims=True) * self.free[:, None]}

    def update(self, model: State, totals: Totals) -> State:
        return model | {"H": self.next_components(model["H"], totals, exact=True)}

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        H = self.update(model, totals)["H"]
        idle = np.flatnonzero((totals.sums["usage"] == 0) & self.free)
        if len(idle) and not self.objective.penalised:
            # No row uses these, so nothing is lost by trying them on the rows fitted worst.
            H[idle] = model["H"][idle]
            if totals.objective > totals.floor:
                worst = (yield from self.worst_rows(model, len(idle))).block
                H[idle[: len(worst)]] = self._from_rows(worst, H)
        masses = {"masses": np.asarray(totals.sums["below"])} if self.objective.divergence else {}
        return model | {"H": H, **masses}

    def restate(self, totals: Totals, then: State, model: State) -> Totals:
        H, old, sums, objective = model["H"], then["H"], dict(totals.sums), self.objective
        loss = Divergence if objective.divergence else Squares
        rise = float(objective.weighted(loss.restate(sums, old, H)).sum())
        sums["error"] = max(float(sums["error"]) + rise, 0.0)
        dearer = penalty(objective.h_penalty, H).sum() - penalty(objective.h_penalty, old).sum()
        return replace(
            totals, objective=totals.objective + rise + totals.weight * dearer, sums=sums
        )

    def stand_ins(self, model: State, totals: Totals) -> Block | None:
        H, sums = model["H"], totals.sums
        if self.fixed or self.objective.penalised:
            return None
        if self.objective.divergence:
            # Each component's share of the counts, spread over as many rows as there were.
            weight = totals.weight / len(H)
            return Block(sums["above"].T * H / weight, weights=np.full(len(H), weight))
        # With R the root of WᵀW, the rows RH have the Gram matrix of WH.
        values, vectors = np.linalg.eigh(nnls.unpack(sums["grams"].mean(axis=0)[None], len(H)))
        root = np.maximum(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T, 0)
        sizes = root.sum(axis=1)
        return Block(root / np.where(sizes > 0, sizes, 1)[:, None] @ H, weights=sizes**2)

    def regrouped(self, totals: Totals, then: State, model: State) -> tuple[State, Totals]:
        """Write each old component as a sum of the new, M·H. The old rows' scores become W·M."""
        mixing = self.scorer(model["H"])(Block(then["H"])).astype(np.float64)
        totals = self.restate(totals, then, {"H": mixing @ model["H"]})
        sums = {"usage": totals.sums["usage"] @ mixing**2}
        for name in totals.sums.keys() & {"above", "below", "targets"}:
            sums[name] = totals.sums[name] @ mixing
        if "grams" in totals.sums:
            grams = (nnls.unpack(gram[None], len(mixing)) for gram in totals.sums["grams"])
            sums["grams"] = np.vstack([nnls.pack(mixing.T @ gram @ mixing) for gram in grams])
        return model, replace(totals, sums=totals.sums | sums)

    def next_components(self, H: Array, totals: Totals, *, exact: bool) -> Array:
        l1, l2 = self.objective.column_penalties(totals.weight, H.shape[1])
        if not self.free.any():
            return H
        if exact and not self.objective.divergence:
            return Squares.solve_columns(H, totals.sums, l1, l2, self.free)
        loss = Divergence if self.objective.divergence else Squares
        stepped = loss.multiply_columns(H, totals.sums, l1, l2)
        if exact:
            # A column that these rows leave empty is lifted again by `generalise`.
            used = totals.sums["above"].any(axis=1)
            stepped = np.maximum(stepped, LEAST_ENTRY * stepped.mean(axis=1, keepdims=True) * used)
        return np.where(self.free[:, None], stepped, H)

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        H, old = model["H"], before["H"]
        if self.objective.divergence:
            # H moves by factors here, and an entry that reached zero could never leave it.
            factors = np.divide(H, old, out=np.ones(H.shape), where=old > 0)
            bold = H * np.clip(factors, 0.25, 4) ** stride
            if "masses" in model and self.free.all():
                # A step leaves each column's fitted total right, so only its shares go further.
                now, then = (np.vecdot(each.T, model["masses"]) for each in (bold, H))
                bold *= np.divide(then, now, out=np.ones(len(now)), where=now > 0)
            return model | {"H": bold}
        return model | {"H": np.maximum(H + stride * (H - old), 0)}

    def repair(self, model: State, sample: Block, misfits: Block) -> State | None:
        H = model["H"].copy()
        if self.prior is not None or len(H) == 1:
            return None
        # Dropping a component loses its use, times its distance from the span of the others.
        gram = H @ self.objective.weighted(H).T
        gram += 1e-12 * np.trace(gram) * np.eye(len(H))
        usage = self.summarise(model, sample).sums["usage"]
        costs = np.empty(len(misfits))
        self.summarise(model, misfits, costs)
        worst = misfits.take(np.array([costs.argmax()]))
        H[(usage / np.linalg.inv(gram).diagonal()).argmin()] = self._from_rows(worst, H)[0]
        return model | {"H": H}

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        has_w, prior = GIVEN_W in sample.sides, self.prior
        whole_prior = prior is not None and len(prior) == self.n_components
        found = [prior] if prior is not None and whole_prior else []
        if has_w and self.free.any():
            # W is not kept, so it acts through the H that it implies. With all of H given too,
            # that is a second start, and the better one wins.
            found.append(self._implied_by_w(sample, held=self.fixed if whole_prior else None))
        if not found:
            few = sample if (self.init or self.usual_init) == "rows" else self._few_of(sample)
            found = [self._drawn(few, rng, attempt) for attempt in range(count)]
        if self.objective.divergence:
            lifted = (np.maximum(H, 1e-6 * H.mean()) for H in found)
            found = [
                np.where(self.free[:, None], up, H) for up, H in zip(lifted, found, strict=True)
            ]
        return [{"H": H} for H in found]

    def with_unweighted_columns(self, model: State, totals: Totals) -> Solver[Array]:
        """Return H with its columns of weight zero, which W does not depend on, fitted to W."""
        H, weights = model["H"].copy(), self.objective.feature_weight
        if weights is None or weights.all() or not self.free.any():
            return H
        idle = np.ix_(self.free, weights == 0)
        if self.frugal or not self.objective.divergence:
            H[idle] = self.next_components(H, totals, exact=True)[idle]
            return H
        H[idle] = np.maximum(H[idle], 1e-3 * H.mean())
        for _ in range(MOST_REFITS):
            totals = yield from self.evaluate({**model, "H": H}, "columns of weight zero")
            before, H[idle] = H[idle], self.next_components(H, totals, exact=True)[idle]
            if np.abs(H[idle] - before).max() <= 1e-6 * before.max():
                break
        return H

    def _drawn(self, sample: Block, rng: np.random.Generator, attempt: int) -> Array:
        rows, counts = filled_and_scaled(sample, self.objective), sample.counts
        weights = self.objective.feature_weight
        roots = np.ones(rows.shape[1]) if weights is None else np.sqrt(weights)
        prior = np.empty((0, rows.shape[1])) if self.prior is None else self.prior
        k = self.n_components - len(prior)
        init = self.init if self.init not in (None, "custom") else self.usual_init
        if init == "rows" or len(prior):
            H = pure_rows(rows, counts, k, prior * roots, rng, greedy=attempt == 0)
        elif init == "random" or attempt:
            H = random(rows, k, rng)
        else:
            H = nndsvd(rows, counts, k, rng)
        H = np.where(H.any(axis=1, keepdims=True), H, random(rows, k, rng))
        if self.objective.sum_to_one and init != "rows" and not len(prior):
            H = unit_rows(H) * np.sqrt(np.average(squared_lengths(rows), weights=counts))
        if init != "nndsvd":
            # A multiplicative step cannot lift a zero.
            H = np.maximum(H, H.mean(axis=1, keepdims=True) * (0.1 if init == "nndsvda" else 1e-3))
        return np.vstack([prior, H / np.where(roots > 0, roots, 1)])

    @property
    def usual_init(self) -> str:
        return "rows" if self.objective.sum_to_one else "nndsvda"

    def _implied_by_w(self, sample: Block, held: tuple[int, ...] | None) -> Array:
        """Return the least-squares H for the given W. Held rows, by default the prior's, stay."""
        H = np.zeros((self.n_components, sample.rows.shape[1]))
        if self.prior is not None:
            H[: len(self.prior)] = self.prior
            held = tuple(range(len(self.prior))) if held is None else held
        squares = replace(self.objective, divergence=False, precision=np.dtype(np.float64))
        plain = Alternating(squares, self.n_components, fixed=held or ())
        sweep = Sweep(squares, H)
        sweep.add(sample, given=dense(sample.sides[GIVEN_W]))
        totals = sweep.totals()
        return plain.next_components(H, replace(totals, weight=sample.counts.sum()), exact=True)

    def _from_rows(self, block: Block, H: Array) -> Array:
        """Return rows as components, of the others' length unless the scale has a meaning."""
        rows = np.maximum(np.nan_to_num(dense(block.rows)), 0)
        rows = np.maximum(rows, 1e-6 * rows.mean())
        length = np.sqrt(squared_lengths(H).mean()) or 1
        return rows if self.objective.sum_to_one else np.asarray(unit_rows(rows) * length)

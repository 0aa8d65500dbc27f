"""Block Lanczos, for matrices with both sides large.

The basis begins with the mean and always spans it, so the Ritz pairs say where all of ‖m‖² lies.
`proof` turns that into a bound on the axes not yet found.

Where passes are dear, the other starting vectors are the axes of a sample, and the basis is
float32 unless the spectrum turns out to need more.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, State
from mvca_dask._core.passes import Context, Reduction, Solver, each, on, once, together
from mvca_dask._methods.spectral import proof
from mvca_dask._methods.spectral.moments import column_moments
from mvca_dask._methods.spectral.operators import Operator, OverColumns, OverRows
from mvca_dask._methods.spectral.problem import (
    Columns,
    Eigenpairs,
    Problem,
    Solution,
    descending,
    of_projection,
    signed,
)
from mvca_dask._solvers.fitting import resume
from mvca_dask._solvers.lanczos import KrylovBasis, combine
from mvca_dask._solvers.sampling import LengthSample, sample_by_length

# A residual below this share of its eigenvalue leaves no doubt that is worth another step.
EXACT = 1e-10
# Residuals are relative to their own eigenvalue, or to this share of the variance if that is more.
SMALL_EIGENVALUE = 1e-5
STRICT_TOL = 1e-8
# Bounds the error of the Lanczos relation in float32, as a share of the largest eigenvalue.
FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)
# The solver squares variances, so float32 serves only for spreads within this factor of 1.
FLOAT32_SPREADS = 1e6
# The products on the sample for each axis taken from it. Together they cost a third of a pass.
SAMPLE_STEPS = 5
# The least length of the random vector added to a starting axis, so that it lacks no eigenvector.
NOISE = 0.01
# A smaller eigenproblem runs as a task, on one thread: BLAS's own would spin through the next pass.
THREADED_SIZE = 800


@dataclass(frozen=True)
class Limits:
    #: The vectors multiplied in a step, and the most that the basis may hold.
    width: int
    capacity: int
    tol: float
    max_iter: int
    sparse: bool
    #: Work with the N×N matrix, not the d×d one.
    over_rows: bool = False
    #: Give up after so many steps that bring MVCA no nearer to its proof.
    patience: int | None = None
    #: The size of basis whose eigenproblem takes as long as a step does.
    cheap_size: int = 256
    #: The entries of the sample to start from, if any.
    sample_entries: int = 0
    #: Given only with limits for float32: those to go on with, should that not be enough.
    in_float64: "Limits | None" = None

    @property
    def dtype(self) -> type:
        return np.float64 if self.in_float64 is None else np.float32

    @property
    def rounding(self) -> float:
        return 0.0 if self.in_float64 is None else FLOAT32_ROUNDING


@dataclass(frozen=True)
class _Ritz:
    """What a basis shows so far."""

    pairs: Eigenpairs
    residuals: Array
    #: How many leading pairs have converged, and how many of the axes chosen from them are certain.
    n_converged: int
    n_proved: int
    done: bool
    #: How many random vectors must have started the basis for it to miss no copy of an eigenvalue.
    n_starts: int
    #: Whether float32's rounding hides what is asked for.
    needs_float64: bool
    #: The eigenvalues of the axes chosen from the converged pairs.
    chosen_values: Array


class _Search:
    """A basis on its way to the axes."""

    def __init__(self, problem: Problem, limits: Limits, columns: Columns, n_rows: int) -> None:
        self.problem, self.limits, self.columns = problem, limits, columns
        kind = OverRows if limits.over_rows else OverColumns
        self.operator: Operator = kind(problem, columns, n_rows, limits.sparse)
        self.by_mean = problem.follows_mean(columns)
        spreads = problem.spreads(columns)
        self.variance = float(np.sum(columns.variance / spreads**2))
        sizes = np.append(spreads, np.sqrt([self.variance, problem.trace(columns)]))
        if not 1 / FLOAT32_SPREADS < sizes.min() <= sizes.max() < FLOAT32_SPREADS:
            self.use_float64()
        self.basis = KrylovBasis(0, len(self.operator.lead))
        #: The coordinates of the operator's `lead` in the first rows of the basis.
        self.lead = np.zeros(0)
        self.n_starts = 0

    def use_float64(self) -> None:
        self.limits = self.limits.in_float64 or self.limits

    def start(
        self,
        rng: np.random.Generator,
        n_starts: int | None = None,
        guesses: Array | None = None,
        noise: float = NOISE,
    ) -> Solver[None]:
        """Begin afresh, from the mean and from random vectors, or guesses at the leading axes."""
        lead, limits = self.operator.lead, self.limits
        self.basis = KrylovBasis(limits.capacity, len(lead), limits.dtype)
        if lead.any():
            yield from self.basis.add(lead[None], rng)
        self.lead = np.einsum("ij,j->i", self.basis.rows, lead)
        self.n_starts = n_starts or limits.width - len(self.lead)
        starts = self.operator.random(self.n_starts, rng, limits.dtype)
        if guesses is not None:
            starts *= noise / np.sqrt(self.variance or 1)
            starts += guesses
        yield from self.basis.add(starts, rng)

    def start_from(self, sample: LengthSample, rng: np.random.Generator) -> Solver[None]:
        """Begin from the sample's leading axes."""
        limits = self.limits
        # The sample takes some of the basis's memory.
        self.limits = replace(limits, capacity=max(limits.capacity * 2 // 3, 3 * limits.width))
        n_guesses = min(self._n_guesses(), self.limits.capacity - 2 * limits.width)
        yield from self.start(rng)
        for _ in range(SAMPLE_STEPS * -(-n_guesses // limits.width)):
            if not self.basis.has_room(limits.width):
                yield from self.basis.restart(descending(self.basis.projected)[1][:n_guesses])
            if len(self.basis.waiting):
                yield from on(sample.block, self.step("solving on a sample", rng))
        values, vectors = descending(self.basis.projected)
        self.limits, smallest = limits, values[: min(self.problem.n_pairs, n_guesses)][-1]
        if smallest * limits.tol < limits.rounding * values[0]:
            self.use_float64()
        # About so many sampled rows carry the smallest eigenvalue wanted, and the chance that none
        # carries another as large is e to the minus that. The noise must make up for it.
        each_row = sample.most_stood_for
        n_rows = smallest * self.columns.weight / each_row if each_row else np.inf
        yield from self.start_again(vectors[:n_guesses], rng, max(NOISE, np.exp(-n_rows / 2)))

    def start_again(
        self, ritz: Array, rng: np.random.Generator, noise: float = NOISE
    ) -> Solver[None]:
        """Begin afresh from the leading Ritz vectors, given by their coordinates."""
        guesses = yield from self.vectors(ritz[: self._n_guesses()])
        yield from self.start(rng, len(guesses), guesses, noise)

    def _n_guesses(self) -> int:
        """A block, or all the pairs wanted and a few more if the basis has room for them."""
        limits, n_lead = self.limits, int(self.operator.lead.any())
        return max(limits.width, min(self.problem.n_pairs + 12, limits.capacity // 4)) - n_lead

    def vectors(self, coordinates: Array) -> Solver[Array]:
        basis = self.basis
        vectors = np.empty((len(coordinates), basis.dimension), basis.rows.dtype)
        yield from combine(coordinates, basis.rows[: len(basis)], vectors)
        return vectors

    def step(self, phase: str, rng: np.random.Generator) -> Solver[None]:
        first = not len(self.basis)
        block = self.basis.waiting[: self.limits.width]
        images, corner = yield from self.operator.times(block, phase, first=first)
        yield from self.basis.extend(images, rng)
        self.basis.projected[0, 0] += corner

    def ritz(self, quick: bool) -> _Ritz:
        problem, basis, tol = self.problem, self.basis, self.limits.tol
        pairs = of_projection(basis.projected, self.lead, rooted=self.operator.rooted)
        coupled = basis.coupling @ pairs.vectors.T
        residuals = np.linalg.norm(coupled, axis=0)
        floor, rounding = SMALL_EIGENVALUE * self.variance, self.limits.rounding * pairs.values[0]
        allowed = np.maximum(tol * pairs.values, max(min(tol, STRICT_TOL) * floor, rounding))
        n = int(np.append(residuals > allowed, True).argmax())
        chosen, enough = problem.choose(pairs.leading(n), self.columns)
        n_proved, is_blurred = len(chosen), tol * pairs.values[chosen] < rounding
        if self.by_mean and (n < problem.most or rounding):
            exact = residuals <= np.maximum(EXACT * pairs.values, STRICT_TOL * floor)
            doubt = proof.doubts(
                pairs.values, pairs.along_mean, (residuals * ~exact)[:n] + rounding
            )
            # In float32 the basis spans the mean only to its rounding.
            doubt += self.limits.rounding * np.linalg.norm(self.lead)
            weights = pairs.vectors[n:, : len(self.lead)] @ self.lead
            rest = proof.Unresolved(
                pairs.values[n:],
                coupled[:, n:],
                weights * (pairs.along_mean[n:] != 0),
                problem.trace(self.columns),
                self.variance,
                self.operator.rooted,
                rounding,
            )
            n_proved = proof.count_proved(
                np.abs(pairs.along_mean[:n]), doubt, chosen, rest, quick=quick
            )
            # Two eigenvalues this close may be one, whose axes share the mean at random.
            gaps = -np.diff(pairs.values, prepend=np.inf, append=-np.inf)
            is_blurred |= np.minimum(gaps[chosen], gaps[chosen + 1]) < 4 * rounding
        n_proved = min(n_proved, int(np.append(is_blurred, True).argmax()))
        done = (enough or n >= problem.most) and n_proved == len(chosen)
        needs_float64 = bool(is_blurred.any() or (rounding and not done and not len(basis.waiting)))
        n_needed, n_starts = int(chosen.max(initial=0)) + 1, self.n_starts
        tied = -np.diff(pairs.values[:n_needed]) <= 4 * allowed[: n_needed - 1]
        # So many random vectors find at most so many copies of an eigenvalue. A run that long may
        # be missing some, which matters unless it reaches to the last axis needed.
        runs = np.diff(np.flatnonzero(np.append(True, ~tied)))
        saturated = np.flatnonzero(runs >= n_starts)
        if len(saturated) and len(basis.waiting):
            n_certain = int(runs[: saturated[0] + 1].sum())
            if self.by_mean:
                # The last axis moves down with each copy found, so look for twice as many.
                n_starts = max(n_needed, 2 * n_starts)
            elif n_certain < n_needed:
                n_starts, n_proved = n_needed, min(n_proved, n_certain)
        return _Ritz(
            pairs, residuals, n, n_proved, done, n_starts, needs_float64, pairs.values[chosen]
        )

    def make_room(self, ritz: _Ritz) -> Solver[bool]:
        """Keep the better half of the Ritz vectors, unless that would leave no room to go on."""
        basis, width = self.basis, self.limits.width
        most = basis.capacity - len(basis.waiting) - width - self.by_mean
        if most <= max(ritz.n_converged, self.problem.count or 0):
            return False
        n_kept = min(max(ritz.n_converged + width, (most + ritz.n_converged) // 2), most)
        weights = ritz.pairs.vectors[:, : len(self.lead)] @ self.lead
        self.lead, spared = weights[:n_kept], None
        # The proof needs all of the mean in the basis.
        if self.by_mean and (length := np.linalg.norm(weights[n_kept:])):
            spared = weights[n_kept:] / length @ ritz.pairs.vectors[n_kept:]
            self.lead = np.append(self.lead, length)
        yield from basis.restart(ritz.pairs.vectors[:n_kept], spared)
        return True

    def close(self, ritz: _Ritz, shortfall: str) -> Solver[Solution]:
        """Return the axes of this basis, with what it proves of them, and free it."""
        problem = self.problem
        pairs = ritz.pairs.leading(min(max(ritz.n_converged, problem.count or 1), problem.most))
        chosen, _ = problem.choose(pairs, self.columns)
        vectors = yield from self.vectors(pairs.vectors[chosen])
        self.basis = KrylovBasis(0, self.basis.dimension)
        axes = yield from self.operator.axes(vectors, pairs.values[chosen])
        # The relation's own rounding is not in the residuals.
        least = self.limits.rounding or np.finfo(float).eps
        return Solution(
            "krylov",
            self.columns,
            pairs.values,
            np.square(pairs.along_mean),
            chosen,
            signed(axes, pairs.along_mean[chosen] if self.by_mean else None),
            np.maximum(ritz.residuals[chosen] / (pairs.values[0] or 1), least),
            ritz.n_proved,
            shortfall,
        )

    def state(self, step: int, seed: int) -> State:
        columns = self.columns
        scalars = {"weight": columns.weight, "step": step, "seed": seed, "n_starts": self.n_starts}
        scalars["squared_weight"] = columns.squared_weight
        arrays = {"mean": columns.mean, "variance": columns.variance, "lead": self.lead}
        arrays |= {"rows": self.basis.rows, "relation": self.basis.relation}
        return arrays | {name: np.array(value) for name, value in scalars.items()}

    def restore(self, state: State, rng: np.random.Generator) -> Solver[None]:
        if "images" in state:
            state = yield from self._from_images(state.pop("vectors"), state.pop("images"), rng)
        if state["rows"].dtype == np.float64:
            self.use_float64()
        self.basis = KrylovBasis.holding(state.pop("rows"), state["relation"], self.limits.capacity)
        self.lead, self.n_starts = state["lead"], int(state["n_starts"])
        if self.basis.rows.dtype != self.limits.dtype:
            # A float32 basis, where this budget calls for float64.
            yield from self.start_again(descending(self.basis.projected)[1], rng)

    def _from_images(
        self, vectors: Array, images: Array, rng: np.random.Generator
    ) -> Solver[State]:
        """Convert the state of release 0.1.0: a basis that begins with m, and its images."""
        lead = vectors[:1] @ self.operator.lead
        projected = images @ vectors.T
        images -= projected @ vectors
        projected = (projected + projected.T) / 2
        projected[0, 0] += lead @ lead
        _, lengths, directions = np.linalg.svd(images, full_matrices=False)
        rank = max(int(np.sum(lengths > proof.ROUNDING * self.variance)), self.limits.width)
        basis = KrylovBasis.holding(vectors, projected, len(vectors) + rank)
        yield from basis.add(directions[:rank], rng)
        relation = np.vstack([projected, basis.waiting @ images.T])
        n_starts = np.array(max(len(basis.waiting), self.limits.width) - 1)
        return {"rows": basis.rows, "relation": relation, "lead": lead, "n_starts": n_starts}


def solve(context: Context, problem: Problem, limits: Limits, seed: int) -> Solver[Solution]:
    n_rows, step, sample = context.shape[0], 0, None
    if (state := (yield from resume(context))) is not None:
        squared_weight = float(state.get("squared_weight", state["weight"]))
        columns = Columns(float(state["weight"]), state["mean"], state["variance"], squared_weight)
        step, seed = int(state["step"]), int(state["seed"])
    else:
        first: list[Solver[Any]] = [once(Reduction(column_moments, phase="column means"))]
        if limits.sample_entries:
            first.append(sample_by_length(limits.sample_entries, seed))
        found = yield from together(first, n_rows)
        columns, sample = found.pop(0).columns(), found.pop() if found else None
    search, rng = _Search(problem, limits, columns, n_rows), np.random.default_rng([seed, step, 1])
    if state is not None:
        yield from search.restore(state, rng)
    else:
        yield from search.start(rng) if sample is None else search.start_from(sample, rng)
    del sample

    # The result of a basis that was given up to count the copies of an eigenvalue.
    earlier: Solution | None = None
    while True:
        ritz, shortfall, step = yield from _iterate(context, search, step, seed)
        rng, limits = np.random.default_rng([seed, step, 2]), search.limits
        is_last = step >= limits.max_iter
        if ritz.needs_float64 and not is_last:
            search.use_float64()
            yield from search.start_again(ritz.pairs.vectors, rng)
            continue
        if ritz.needs_float64:
            shortfall = "max_iter"
        elif ritz.done and ritz.n_starts > search.n_starts:
            shortfall = "ties" if search.by_mean else "max_iter" if is_last else "basis"
            if not is_last and 2 * (ritz.n_starts + limits.width) < limits.capacity:
                earlier = yield from search.close(ritz, shortfall)
                yield from search.start(rng, ritz.n_starts)
                continue
        context.save(partial(search.state, step, seed), force=True)
        if earlier is not None and shortfall and ritz.n_proved < earlier.n_proved:
            return replace(earlier, n_steps=step)
        return replace((yield from search.close(ritz, shortfall)), n_steps=step)


def _iterate(
    context: Context, search: _Search, step: int, seed: int
) -> Solver[tuple[_Ritz, str, int]]:
    """Grow a basis until it is done or cannot go on. Return its pairs, why not, and the step."""
    basis, limits = search.basis, search.limits
    width, count = limits.width, search.problem.count or 1
    progress, last_gain, next_look, proved = 0, step, 0, np.zeros(0)
    while True:
        is_last = step >= limits.max_iter or not len(basis.waiting)
        is_full = not basis.has_room(width)
        if len(basis) and (is_last or is_full or (step >= next_look and len(basis) >= count)):
            quick = not (is_last or is_full or limits.patience)
            if len(basis) < THREADED_SIZE:
                (ritz,) = yield from each(search.ritz, [quick])
            else:
                ritz = search.ritz(quick)
            if ritz.done or ritz.needs_float64:
                return ritz, "", step
            # A restart weakens MVCA's bound, but a proved axis stays so while it is held.
            held = ritz.chosen_values[: len(proved)]
            if ritz.n_proved >= len(proved):
                proved = ritz.chosen_values[: ritz.n_proved]
            elif search.by_mean and len(held) == len(proved):
                is_same = np.abs(held - proved) <= limits.tol * proved
                n_held = int(np.append(is_same, False).argmin())
                ritz = replace(ritz, n_proved=max(ritz.n_proved, n_held))
            if (reached := ritz.n_proved + min(ritz.n_converged, count)) > progress:
                progress, last_gain = reached, step
            if is_last:
                return ritz, "max_iter", step
            if search.by_mean and limits.patience and step - last_gain >= limits.patience:
                return ritz, "stalled", step
            # Limit these checks to a quarter of the time, but let the basis grow by no more than
            # half between them.
            wait = min(3 * (len(basis) / limits.cheap_size) ** 2, len(basis) / (2 * width))
            next_look = step + 1 + int(wait)
            if is_full and not (yield from search.make_room(ritz)):
                return ritz, "basis", step
        step += 1
        yield from search.step(f"Krylov step {step}", np.random.default_rng([seed, step]))
        context.save(partial(search.state, step, seed))

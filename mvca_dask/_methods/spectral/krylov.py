"""The Krylov solver: block Lanczos with restarts, for matrices with many rows and many columns.

Each step multiplies a block of vectors by the matrix, and adds the images to a basis. The
eigenpairs of the matrix projected on that basis (the Ritz pairs) converge to the leading ones.

The basis begins with the mean m and always spans it, so the Ritz pairs account for all of ‖m‖².
From that, `proof` bounds (u·m)² for the axes that have not been found.

For a large store, the other starting vectors are the axes of a sample, and the basis is float32
unless the spectrum turns out to need float64.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mvca_dask._core.block import Array, State
from mvca_dask._core.passes import Context, Reduction, Solver, once, solve_on, together
from mvca_dask._core.process import map_threads, on_worker
from mvca_dask._kernels.columns import column_moments
from mvca_dask._kernels.tiles import tiles
from mvca_dask._methods import spectral
from mvca_dask._methods.spectral import Columns, Eigenpairs, Problem, Solution, descending, proof
from mvca_dask._methods.spectral.operators import OverColumns, OverRows
from mvca_dask._solvers.fitting import resume
from mvca_dask._solvers.lanczos import KrylovBasis
from mvca_dask._solvers.sampling import LengthSample, sample_by_length

#: The default `tol`, and that for a large stored matrix. An eigenvalue's relative error is about
#: tol² over its relative distance from the eigenvalues outside the basis.
STRICT_TOL = 1e-8
LOOSE_TOL = 1e-3
#: The strictest `tol` that is worth trying in float32.
FLOAT32_TOL = 1e-4
#: If every step must read a large store, MVCA gives up after this many that prove nothing more.
PATIENCE = 12
#: The proof treats a pair as exact if its residual is below this share of its eigenvalue.
EXACT = 1e-10
#: A residual is compared with its own eigenvalue, or with this share of the variance if larger.
SMALL_EIGENVALUE = 1e-5
#: Bounds the error of the Lanczos relation in float32, as a share of the largest eigenvalue.
FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)
#: The solver squares variances, so float32 serves only for spreads within this factor of 1.
FLOAT32_SPREADS = 1e6
#: The steps on the sample for each block of axes taken from it. They cost a third of a pass in all.
SAMPLE_STEPS = 5
#: A random vector at least this long is added to each starting axis, so that the start has some
#: part along every eigenvector.
NOISE = 0.01
#: Eigenproblems of this size or more use BLAS's threads. For smaller ones that gains less than is
#: lost while the threads go on spinning through the next pass.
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
    #: Give up after this many steps in a row in which no more axes converge or are proved.
    patience: int | None = None
    #: The size of basis at which a convergence check takes as long as a step.
    balanced_size: int = 256
    #: The entries of the sample to start from, if any.
    sample_entries: int = 0
    #: If set, the basis is float32, and these are the limits to switch to if that is too coarse.
    in_float64: "Limits | None" = None

    @property
    def dtype(self) -> type:
        return np.float64 if self.in_float64 is None else np.float32

    @property
    def rounding(self) -> float:
        return 0.0 if self.in_float64 is None else FLOAT32_ROUNDING


@dataclass(frozen=True)
class _Ritz:
    """The Ritz pairs of a basis, and how far they are from the answer."""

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
    def __init__(self, problem: Problem, limits: Limits, columns: Columns, n_rows: int) -> None:
        self.problem, self.limits, self.columns = problem, limits, columns
        kind = OverRows if limits.over_rows else OverColumns
        self.operator: OverColumns | OverRows = kind(problem, columns, n_rows, limits.sparse)
        self.by_mean = problem.follows_mean(columns)
        spreads = problem.spreads(columns)
        self.variance = float(np.sum(columns.variance / spreads**2))
        sizes = np.append(spreads, np.sqrt([self.variance, problem.trace(columns)]))
        if not 1 / FLOAT32_SPREADS < sizes.min() <= sizes.max() < FLOAT32_SPREADS:
            self.use_float64()
        #: The vector that the basis begins with: m, or over the rows the one that Aᵀ maps to m.
        self.first = self.operator.mean
        if limits.over_rows:
            self.first = np.eye(1, n_rows + 1)[0] * self.first.any()
        self.basis = KrylovBasis(0, len(self.first))
        #: The mean's coordinates in the first rows of the basis. Its others are zero.
        self.mean = np.zeros(0)
        self.n_starts = 0

    def use_float64(self) -> None:
        self.limits = self.limits.in_float64 or self.limits

    def start(
        self,
        rng: np.random.Generator,
        n_starts: int | None = None,
        guesses: Array | None = None,
        noise: float = NOISE,
    ) -> None:
        """Begin afresh, from the mean and from random vectors, or guesses at the leading axes."""
        mean, limits = self.first, self.limits
        self.basis = KrylovBasis(limits.capacity, len(mean), limits.dtype)
        if mean.any():
            self.basis.add(mean[None], rng)
        self.mean = np.einsum("ij,j->i", self.basis.rows, mean)
        self.n_starts = n_starts or limits.width - len(self.mean)
        starts = self.operator.random(self.n_starts, rng, limits.dtype)
        if guesses is not None:
            starts *= noise / np.sqrt(self.variance or 1)
            starts += guesses
        self.basis.add(starts, rng)

    def guess_from(
        self, sample: LengthSample, rng: np.random.Generator
    ) -> tuple[Array, float, Limits, np.random.Generator]:
        """Return the sample's leading axes, and the noise, limits and generator to start with."""
        limits = self.limits
        # The sample takes some of the basis's memory.
        self.limits = replace(limits, capacity=max(limits.capacity * 2 // 3, 3 * limits.width))
        n_guesses = min(self._n_guesses(), self.limits.capacity - 2 * limits.width)

        def steps() -> Solver[None]:
            for _ in range(SAMPLE_STEPS * -(-n_guesses // limits.width)):
                if not self.basis.has_room(limits.width):
                    self.basis.restart(descending(self.basis.projected)[1][:n_guesses])
                if len(self.basis.waiting):
                    yield from self.step("solving on a sample", rng)

        self.start(rng)
        solve_on(sample.block, steps())
        values, vectors = descending(self.basis.projected)
        self.limits, smallest = limits, values[: min(self.problem.n_pairs, n_guesses)][-1]
        if smallest * limits.tol < limits.rounding * values[0]:
            self.use_float64()
        # An eigenvalue as large as the smallest one wanted is made up of about n sampled rows, so
        # the sample misses its axis with probability exp(−n). Add more noise if that is likely.
        each_row = sample.most_stood_for
        n_rows = smallest * self.columns.weight / each_row if each_row else np.inf
        guesses = self.basis.vectors(vectors[: min(n_guesses, self._n_guesses())])
        return guesses, max(NOISE, np.exp(-n_rows / 2)), self.limits, rng

    def start_again(self, ritz: Array, rng: np.random.Generator) -> None:
        """Begin afresh from the leading Ritz vectors, given by their coordinates."""
        guesses = self.basis.vectors(ritz[: self._n_guesses()])
        self.start(rng, len(guesses), guesses)

    def _n_guesses(self) -> int:
        """A block, or all the pairs wanted and a few more if the basis has room for them."""
        limits, has_mean = self.limits, int(self.first.any())
        return max(limits.width, min(self.problem.n_pairs + 12, limits.capacity // 4)) - has_mean

    def step(self, phase: str, rng: np.random.Generator) -> Solver[None]:
        """Multiply one block of the waiting rows, and extend the basis by their images."""
        first = not len(self.basis)
        block = self.basis.waiting[: self.limits.width]
        images, corner = yield from self.operator.times(block, phase, first=first)
        self.basis.extend(images, rng)
        self.basis.projected[0, 0] += corner

    def ritz(self, quick: bool) -> _Ritz:
        """Solve the projected problem, and judge its pairs. `quick` is as in `count_proved`."""
        problem, basis, limits, tol = self.problem, self.basis, self.limits, self.limits.tol
        pairs = spectral.of_projection(basis.projected, self.mean, over_rows=limits.over_rows)
        coupled = basis.relation[len(basis) :] @ pairs.vectors.T
        residuals = np.linalg.norm(coupled, axis=0)
        floor, rounding = SMALL_EIGENVALUE * self.variance, limits.rounding * pairs.values[0]
        allowed = np.maximum(tol * pairs.values, max(min(tol, STRICT_TOL) * floor, rounding))
        n = _n_before(residuals > allowed)
        chosen, enough = problem.choose(pairs.leading(n), self.columns)
        n_proved, is_blurred = len(chosen), tol * pairs.values[chosen] < rounding
        if self.by_mean and (n < problem.most or rounding):
            exact = residuals <= np.maximum(EXACT * pairs.values, STRICT_TOL * floor)
            errors = (residuals * ~exact)[:n] + rounding
            doubt = proof.doubts(pairs.values, pairs.along_mean, errors)
            # In float32 the basis spans the mean only to its rounding.
            doubt += limits.rounding * np.linalg.norm(self.mean)
            weights = pairs.vectors[n:, : len(self.mean)] @ self.mean
            rest = proof.Unresolved(
                pairs.values[n:],
                coupled[:, n:],
                weights * (pairs.along_mean[n:] != 0),
                problem.trace(self.columns),
                self.variance,
                limits.over_rows,
                rounding,
            )
            known = np.abs(pairs.along_mean[:n])
            n_proved = proof.count_proved(known, doubt, chosen, rest, quick=quick)
            # Two eigenvalues this close may be one repeated, whose axes share the mean at random.
            gaps = -np.diff(pairs.values, prepend=np.inf, append=-np.inf)
            is_blurred |= np.minimum(gaps[chosen], gaps[chosen + 1]) < 4 * rounding
        n_proved = min(n_proved, _n_before(is_blurred))
        done = (enough or n >= problem.most) and n_proved == len(chosen)
        needs_float64 = bool(is_blurred.any() or (rounding and not done and not len(basis.waiting)))

        # A basis started from s random vectors finds at most s copies of a repeated eigenvalue.
        # So a run of s equal values may lack some, which matters unless it ends the axes needed.
        n_needed, n_starts = int(chosen.max(initial=0)) + 1, self.n_starts
        tied = -np.diff(pairs.values[:n_needed]) <= 4 * allowed[: n_needed - 1]
        runs = np.diff(np.flatnonzero(np.append(True, ~tied)))
        saturated = np.flatnonzero(runs >= n_starts)
        if len(saturated) and len(basis.waiting):
            n_certain = int(runs[: saturated[0] + 1].sum())
            if self.by_mean:
                # The last axis moves down with each copy found, so look for twice as many.
                n_starts = max(n_needed, 2 * n_starts)
            elif n_certain < n_needed:
                n_starts, n_proved = n_needed, min(n_proved, n_certain)
        values = pairs.values[chosen]
        return _Ritz(pairs, residuals, n, n_proved, done, n_starts, needs_float64, values)

    def make_room(self, ritz: _Ritz) -> bool:
        """Keep the better half of the Ritz vectors, unless that would leave no room to go on."""
        basis, width = self.basis, self.limits.width
        most = basis.capacity - len(basis.waiting) - width - self.by_mean
        if most <= max(ritz.n_converged, self.problem.count or 0):
            return False
        n_kept = min(max(ritz.n_converged + width, (most + ritz.n_converged) // 2), most)
        weights = ritz.pairs.vectors[:, : len(self.mean)] @ self.mean
        self.mean, spared = weights[:n_kept], None
        # The proof needs all of the mean in the basis.
        if self.by_mean and (length := np.linalg.norm(weights[n_kept:])):
            spared = weights[n_kept:] / length @ ritz.pairs.vectors[n_kept:]
            self.mean = np.append(self.mean, length)
        basis.restart(ritz.pairs.vectors[:n_kept], spared)
        return True

    def close(self, ritz: _Ritz, shortfall: str) -> Solver[Solution]:
        """Return the axes of this basis, with what it proves of them, and free it."""
        problem = self.problem
        pairs = ritz.pairs.leading(min(max(ritz.n_converged, problem.count or 1), problem.most))
        chosen, _ = problem.choose(pairs, self.columns)
        axes = self.basis.vectors(pairs.vectors[chosen])
        self.basis = KrylovBasis(0, self.basis.dimension)
        if isinstance(self.operator, OverRows):
            axes = yield from self.operator.axes(axes, pairs.values[chosen])
        elif (weightless := self.operator.weightless).any():
            images = np.empty(axes.shape)
            for some in tiles(len(axes), self.limits.width):
                product = self.operator.times(axes[some], "weightless columns", first=False)
                images[some], _ = yield from product
            axes = spectral.with_weightless(axes, images, weightless)
        axes = axes.astype(np.float64, copy=False)
        # The residuals come from the Lanczos relation, so they leave out its own rounding error.
        least = (self.limits.rounding or np.finfo(float).eps) * (pairs.values[0] or 1)
        residuals = np.maximum(ritz.residuals[chosen], least)
        solution = problem.solution("krylov", self.columns, pairs, chosen, axes, residuals)
        return replace(solution, n_proved=ritz.n_proved, shortfall=shortfall)

    def state(self, step: int, seed: int) -> State:
        state = vars(self.columns) | {"step": step, "seed": seed, "n_starts": self.n_starts}
        state |= {"lead": self.mean, "rows": self.basis.rows, "relation": self.basis.relation}
        return {name: np.asarray(value) for name, value in state.items()}

    def restore(self, state: State, rng: np.random.Generator) -> None:
        if "images" in state:
            state = self._from_images(state.pop("vectors"), state.pop("images"), rng)
        if state["rows"].dtype == np.float64:
            self.use_float64()
        self.basis = KrylovBasis.holding(state.pop("rows"), state["relation"], self.limits.capacity)
        self.mean, self.n_starts = state["lead"], int(state["n_starts"])
        if self.basis.rows.dtype != self.limits.dtype:
            # A float32 basis, where this budget calls for float64.
            self.start_again(descending(self.basis.projected)[1], rng)

    def _from_images(self, vectors: Array, images: Array, rng: np.random.Generator) -> State:
        """Convert the state of release 0.1.0: a basis that begins with m, and its images."""
        lead = vectors[:1] @ self.first
        projected = images @ vectors.T
        images -= projected @ vectors
        projected = (projected + projected.T) / 2
        projected[0, 0] += lead @ lead
        _, lengths, directions = np.linalg.svd(images, full_matrices=False)
        rank = max(int(np.sum(lengths > proof.ROUNDING * self.variance)), self.limits.width)
        basis = KrylovBasis.holding(vectors, projected, len(vectors) + rank)
        basis.add(directions[:rank], rng)
        relation = np.vstack([projected, basis.waiting @ images.T])
        n_starts = np.array(max(len(basis.waiting), self.limits.width) - 1)
        return {"rows": basis.rows, "relation": relation, "lead": lead, "n_starts": n_starts}


def solve(context: Context, problem: Problem, limits: Limits, seed: int) -> Solver[Solution]:
    """Start or resume a basis, and grow it until it gives the axes or reaches a limit."""
    n_rows, step, sample = context.shape[0], 0, None
    if (state := (yield from resume(context))) is not None:
        squared_weight = float(state.get("squared_weight", state["weight"]))
        columns = Columns(float(state["weight"]), state["mean"], state["variance"], squared_weight)
        step, seed = int(state["step"]), int(state["seed"])
    else:
        first: list[Solver[Any]] = [once(Reduction(column_moments, phase="column means"))]
        if limits.sample_entries:
            first.append(sample_by_length(limits.sample_entries, seed))
        found = yield from together(first)
        columns, sample = Columns.of(found.pop(0)), found.pop() if found else None
    search, rng = _Search(problem, limits, columns, n_rows), np.random.default_rng([seed, step, 1])
    if state is not None:
        search.restore(state, rng)
    elif sample is not None:
        guesses, noise, search.limits, rng = on_worker(search.guess_from, sample, rng)
        search.start(rng, len(guesses), guesses, noise)
        del guesses
    else:
        search.start(rng)
    del sample

    # If an eigenvalue may have more copies than were found, the search starts again from more
    # random vectors. This is the result before that, in case the new search does worse.
    earlier: Solution | None = None
    while True:
        ritz, shortfall, step = yield from _iterate(context, search, step, seed)
        rng, limits = np.random.default_rng([seed, step, 2]), search.limits
        is_last = step >= limits.max_iter
        if ritz.needs_float64 and not is_last:
            search.use_float64()
            search.start_again(ritz.pairs.vectors, rng)
            continue
        if ritz.needs_float64:
            shortfall = "max_iter"
        elif ritz.done and ritz.n_starts > search.n_starts:
            shortfall = "max_iter" if is_last else "basis"
            if search.by_mean:
                shortfall = "ties"
            if not is_last and 2 * (ritz.n_starts + limits.width) < limits.capacity:
                earlier = yield from search.close(ritz, shortfall)
                search.start(rng, ritz.n_starts)
                continue
        context.save(partial(search.state, step, seed), force=True)
        if earlier is not None and shortfall and ritz.n_proved < earlier.n_proved:
            return replace(earlier, n_steps=step)
        return replace((yield from search.close(ritz, shortfall)), n_steps=step)


def _iterate(
    context: Context, search: _Search, step: int, seed: int
) -> Solver[tuple[_Ritz, str, int]]:
    """Grow a basis until it is done or cannot go on. Return its pairs, shortfall and step."""
    basis, limits = search.basis, search.limits
    width, count = limits.width, search.problem.count or 1
    progress, last_gain, next_check, proved = 0, step, 0, np.zeros(0)
    while True:
        is_last = step >= limits.max_iter or not len(basis.waiting)
        is_full = not basis.has_room(width)
        if len(basis) and (is_last or is_full or (step >= next_check and len(basis) >= count)):
            quick = not (is_last or is_full or limits.patience)
            if len(basis) < THREADED_SIZE:
                (ritz,) = map_threads(search.ritz, [quick])
            else:
                ritz = search.ritz(quick)
            if ritz.done or ritz.needs_float64:
                return ritz, "", step
            # A restart weakens MVCA's bound, but an axis that was proved before it stays proved.
            held = ritz.chosen_values[: len(proved)]
            if ritz.n_proved >= len(proved):
                proved = ritz.chosen_values[: ritz.n_proved]
            elif search.by_mean and len(held) == len(proved):
                is_same = np.abs(held - proved) <= limits.tol * proved
                ritz = replace(ritz, n_proved=max(ritz.n_proved, _n_before(~is_same)))
            if (reached := ritz.n_proved + min(ritz.n_converged, count)) > progress:
                progress, last_gain = reached, step
            if is_last:
                return ritz, "max_iter", step
            if search.by_mean and limits.patience and step - last_gain >= limits.patience:
                return ritz, "stalled", step
            # Limit convergence checks to 25% of the run time, but check again before the basis has
            # grown by half.
            wait = min(3 * (len(basis) / limits.balanced_size) ** 2, len(basis) / (2 * width))
            next_check = step + 1 + int(wait)
            if is_full and not search.make_room(ritz):
                return ritz, "basis", step
        step += 1
        yield from search.step(f"Krylov step {step}", np.random.default_rng([seed, step]))
        context.save(partial(search.state, step, seed))


def _n_before(flags: Array) -> int:
    """Return the index of the first true flag, or their number if none is true."""
    return int(np.append(flags, True).argmax())

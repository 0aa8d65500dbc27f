"""Block Lanczos, for matrices with both sides large.

The basis begins with the mean and always spans it, so the Ritz pairs say where all of ‖m‖² lies.
`proof` turns that into a bound on the axes not yet found.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, State
from mvca_dask._core.combining import each
from mvca_dask._core.reduction import Context, Reduction, Solver
from mvca_dask._methods.spectral import eigen, proof
from mvca_dask._methods.spectral.moments import column_moments
from mvca_dask._methods.spectral.operators import Operator, OverColumns, OverRows
from mvca_dask._methods.spectral.problem import Columns, Eigenpairs, Problem, Solution, signed
from mvca_dask._solvers.lanczos import KrylovBasis, combine
from mvca_dask._solvers.resuming import resume

# A residual below this share of its eigenvalue leaves no doubt that is worth another step.
EXACT = 1e-10
# Residuals are relative to their own eigenvalue, or to this share of the variance if that is more.
SMALL_EIGENVALUE = 1e-5
STRICT_TOL = 1e-8


@dataclass(frozen=True)
class Limits:
    #: The vectors multiplied in a step, and the most that the basis may hold.
    width: int
    capacity: int
    tol: float
    max_iter: int
    #: Work with the N×N matrix, not the d×d one.
    over_rows: bool = False
    #: Give up after so many steps that prove no further axis of MVCA's.
    patience: int | None = None
    #: The size of basis whose eigenproblem takes as long as a step does.
    cheap_size: int = 256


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


class _Search:
    """A basis on its way to the axes."""

    def __init__(self, problem: Problem, limits: Limits, columns: Columns, n_rows: int) -> None:
        self.problem, self.limits, self.columns = problem, limits, columns
        kind = OverRows if limits.over_rows else OverColumns
        self.operator: Operator = kind(problem, columns, n_rows)
        self.by_mean = problem.by_mean and problem.has_mean(columns)
        self.variance = float(np.sum(columns.variance / problem.spreads(columns) ** 2))
        self.basis = KrylovBasis(limits.capacity, len(self.operator.lead))
        #: The coordinates of the operator's `lead` in the first rows of the basis.
        self.lead = np.zeros(0)
        self.n_starts = 0

    def start(self, n_starts: int, rng: np.random.Generator) -> Solver[None]:
        """Begin afresh, from the mean and so many random vectors."""
        lead = self.operator.lead
        self.basis = KrylovBasis(self.basis.capacity, len(lead))
        if lead.any():
            yield from self.basis.add(lead[None], rng)
        self.lead, self.n_starts = np.einsum("ij,j->i", self.basis.rows, lead), n_starts
        yield from self.basis.add(self.operator.random(n_starts, rng), rng)

    def step(self, number: int, rng: np.random.Generator) -> Solver[None]:
        first = not len(self.basis)
        block = self.basis.waiting[: self.limits.width]
        images, corner = yield from self.operator.times(block, f"Krylov step {number}", first=first)
        yield from self.basis.extend(images, rng)
        self.basis.projected[0, 0] += corner

    def ritz(self, quick: bool) -> _Ritz:
        problem, basis, tol = self.problem, self.basis, self.limits.tol
        pairs = eigen.of_projection(basis.projected, self.lead, rooted=self.operator.rooted)
        coupled = basis.coupling @ pairs.vectors.T
        residuals = np.linalg.norm(coupled, axis=0)
        floor = SMALL_EIGENVALUE * self.variance
        allowed = np.maximum(tol * pairs.values, min(tol, STRICT_TOL) * floor)
        n = int(np.append(residuals > allowed, True).argmax())
        chosen, enough = problem.choose(pairs.leading(n), self.columns)
        n_proved = len(chosen)
        if self.by_mean and n < problem.most:
            exact = residuals <= np.maximum(EXACT * pairs.values, STRICT_TOL * floor)
            doubt = proof.doubts(pairs.values, pairs.along_mean, (residuals * ~exact)[:n])
            weights = pairs.vectors[n:, : len(self.lead)] @ self.lead
            rest = proof.Unresolved(
                pairs.values[n:],
                coupled[:, n:],
                weights * (pairs.along_mean[n:] != 0),
                problem.trace(self.columns),
                self.variance,
                self.operator.rooted,
            )
            n_proved = proof.count_proved(
                np.abs(pairs.along_mean[:n]), doubt, chosen, rest, quick=quick
            )
        done = (enough and n_proved == len(chosen)) or n >= problem.most
        n_needed = int(chosen.max(initial=0)) + 1
        tied = -np.diff(pairs.values[:n_needed]) <= 4 * allowed[: n_needed - 1]
        # So many random vectors find at most so many copies of an eigenvalue. A run that long may
        # be missing some, which matters unless it reaches to the last axis needed.
        runs = np.diff(np.flatnonzero(np.append(True, ~tied)))
        saturated = np.flatnonzero(runs >= self.n_starts)
        if len(saturated) and len(basis.waiting):
            if not self.by_mean:
                n_proved = min(n_proved, int(runs[: saturated[0] + 1].sum()))
            return _Ritz(pairs, residuals, n, n_proved, done, n_needed)
        return _Ritz(pairs, residuals, n, n_proved, done, self.n_starts)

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

    def state(self, step: int, seed: int) -> State:
        columns = self.columns
        scalars = {"weight": columns.weight, "step": step, "seed": seed, "n_starts": self.n_starts}
        arrays = {"mean": columns.mean, "variance": columns.variance, "lead": self.lead}
        arrays |= {"rows": self.basis.rows, "relation": self.basis.relation}
        return arrays | {name: np.array(value) for name, value in scalars.items()}

    def restore(self, state: State, rng: np.random.Generator) -> Solver[None]:
        if "images" in state:
            state = yield from self._from_images(state.pop("vectors"), state.pop("images"), rng)
        self.basis = KrylovBasis.holding(state.pop("rows"), state["relation"], self.basis.capacity)
        self.lead, self.n_starts = state["lead"], int(state["n_starts"])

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
    if (state := (yield from resume(context))) is not None:
        columns = Columns(float(state["weight"]), state["mean"], state["variance"])
        step, seed = int(state["step"]), int(state["seed"])
    else:
        columns, step = (yield Reduction(column_moments, phase="column means")).columns(), 0
    search = _Search(problem, limits, columns, context.shape[0])
    rng = np.random.default_rng([seed, step, 1])
    if state is not None:
        yield from search.restore(state, rng)
    else:
        yield from search.start(limits.width - int(search.operator.lead.any()), rng)

    shortfall, most_proved, last_gain = "", 0, step
    while True:
        basis, rng = search.basis, np.random.default_rng([seed, step])
        is_last = step >= limits.max_iter or not len(basis.waiting)
        is_full = not basis.has_room(limits.width)
        # Looking takes a quarter of the time at most.
        is_due = step % (1 + int(3 * (len(basis) / limits.cheap_size) ** 2)) == 0
        if len(basis) and (is_last or is_full or (is_due and len(basis) >= (problem.count or 1))):
            # As a task, with one BLAS thread.
            (ritz,) = yield from each(search.ritz, [not (is_last or is_full or limits.patience)])
            if ritz.n_proved > most_proved or not search.by_mean:
                most_proved, last_gain = ritz.n_proved, step
            if ritz.done and ritz.n_starts == search.n_starts:
                break
            if ritz.done and not is_last and 2 * (ritz.n_starts + limits.width) < limits.capacity:
                yield from search.start(ritz.n_starts, rng)
            elif ritz.done:
                shortfall = "" if search.by_mean else "max_iter" if is_last else "basis"
                break
            elif shortfall := (
                "max_iter" * is_last
                or "stalled" * (step - last_gain >= (limits.patience or limits.max_iter))
                or "basis" * (is_full and not (yield from search.make_room(ritz)))
            ):
                break
        step += 1
        yield from search.step(step, rng)
        context.save(partial(search.state, step, seed))
    context.save(lambda: search.state(step, seed), force=True)

    n_known = min(max(ritz.n_converged, problem.count or 1), problem.most)
    pairs = ritz.pairs.leading(n_known)
    chosen, _ = problem.choose(pairs, columns)
    vectors = np.empty((len(chosen), basis.dimension))
    yield from combine(pairs.vectors[chosen], basis.rows[: len(basis)], vectors)
    del basis, search.basis
    axes = yield from search.operator.axes(vectors, pairs.values[chosen])
    return Solution(
        "krylov",
        columns,
        pairs.values,
        np.square(pairs.along_mean),
        chosen,
        signed(axes, pairs.along_mean[chosen] if problem.by_mean else None),
        # The relation's own rounding is not in these.
        np.maximum(ritz.residuals[chosen] / (pairs.values[0] or 1), np.finfo(float).eps),
        (most_proved if search.by_mean else ritz.n_proved) if shortfall else len(chosen),
        shortfall,
        step,
    )

"""Many small non-negative least-squares problems at once, each solved to its KKT conditions.

A problem is min ½wᵀGw − bᵀw over w ≥ 0, and a variable is *free* if it is not held at zero. Each
slot of a SIMD vector holds one problem, so every step of Cholesky's method is one vector operation.
Block principal pivoting corrects a first guess at the free variables. Lawson and Hanson's active
set method, which cannot cycle, takes over the few problems that remain.

A Gram matrix G is *packed*: its lower triangle, row by row, as p = k(k + 1)/2 values.
"""

from functools import cache
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.simd import if_less, loader, sqrt, store
from mvca_dask._kernels.tiles import aligned

Arrays = tuple[Array, ...]

SIMD_WIDTH = 32
#: The steps for the first guess, and the rounds of block pivoting that may follow it.
GUESSING_STEPS, PIVOTING_ROUNDS = 3, 10
#: For each type: the share of its diagonal that is added to G, which is singular if components are
#: dependent, and the share of b by which the KKT conditions may fail.
TOLERANCES = {"float64": (1e-13, 1e-11), "float32": (0.0, 1e-6)}

load = loader(SIMD_WIDTH)
#: Given k, returns the row and the column of each value of a packed matrix.
triangle = cache(np.tril_indices)


def pack(matrix: Array) -> Array:
    """Return a symmetric matrix packed, (1, p), for all problems to share."""
    return np.asarray(matrix[triangle(len(matrix))][None])


def pairs(rows: Array) -> Array:
    """Return each row's packed outer product with itself, (n, p)."""
    left, right = triangle(rows.shape[1])
    return np.asarray(rows[:, left] * rows[:, right])


@cache
def _places(size: int) -> Array:
    """Return where each entry of a symmetric matrix lies once it is packed."""
    places = np.empty((size, size), np.intp)
    places[triangle(size)] = places[triangle(size)[::-1]] = np.arange(size * (size + 1) // 2)
    return places


def unpack(grams: Array, size: int) -> Array:
    return np.asarray(grams[0, _places(size)])


def multiply(grams: Array, vectors: Array) -> Array:
    """Return Gw for every problem."""
    size = vectors.shape[1]
    if len(grams) == 1:
        return np.asarray(vectors @ unpack(grams, size).astype(vectors.dtype))
    return np.stack([np.vecdot(grams[:, row], vectors) for row in _places(size)], axis=1)


class BatchSolver:
    """Takes packed G, (n, p), or (1, p) if shared. For float32 it must be well conditioned."""

    def __init__(self, grams: Array, size: int, dtype: np.dtype[Any]) -> None:
        self._grams = np.ascontiguousarray(grams, dtype)
        shared = len(grams) == 1
        self._splitting = np.asarray(_splitting(unpack(grams, size)) if shared else [], dtype)
        # Working arrays, with a column for each slot.
        heights = grams.shape[1], grams.shape[1], size, size, size, size
        gram, *work = (aligned((height, SIMD_WIDTH), dtype) for height in heights)
        work[-2][:] = 0  # `_guess` reads the trial solution before it has written one.
        self._gram, self._work = self._grams[0] if shared else gram, tuple(work)

    def solve(self, targets: Array) -> Array:
        """Return the (n, k) solutions, given b, (n, k)."""
        targets = np.ascontiguousarray(targets, self._grams.dtype)
        solutions, free = np.empty_like(targets), np.ones(targets.shape, np.bool_)
        open_problems = np.arange(len(targets))
        problems = self._grams, targets, solutions, free
        for round_number in range(PIVOTING_ROUNDS + 6 * targets.shape[1] + 20):
            if round_number == PIVOTING_ROUNDS:
                solutions[open_problems], free[open_problems] = 0, False
            splitting = self._splitting if round_number == 0 else self._splitting[:0]
            options = splitting, round_number >= PIVOTING_ROUNDS, *TOLERANCES[targets.dtype.name]
            n_open = _round(problems, open_problems, options, self._gram, self._work)
            if not n_open:
                break
            open_problems = open_problems[:n_open]
        return solutions


def solve(grams: Array, targets: Array) -> Array:
    return BatchSolver(grams, targets.shape[1], np.dtype(np.float64)).solve(targets)


def _splitting(gram: Array) -> Array:
    """Return G⁻¹, (G + R)⁻¹ and the diagonal R of `_guess`, flat and end to end."""
    diagonal = gram.diagonal()
    scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    values, vectors = np.linalg.eigh(scales[:, None] * gram * scales)
    values = np.maximum(values, 1e-9)
    damping = 2 * np.sqrt(values[0] * values[len(values) // 2])
    vectors *= scales[:, None]
    inverses = [vectors / (values + shift) @ vectors.T for shift in (0, damping)]
    return np.concatenate([*inverses, damping * diagonal], axis=None)


def solve_on_simplex(grams: Array, targets: Array, squares: Array) -> Array:
    """Solve with Σw = 1 as well. `squares` is ‖x‖² for each row x that is being fitted.

    On the simplex the cost is ½wᵀAw with A = G − b1ᵀ − 1bᵀ + c11ᵀ, for any c. The minimiser of
    ½uᵀAu − Σu over u ≥ 0 is a multiple of w, and `solve` can find it.
    """
    left, right = triangle(targets.shape[1])
    shifted = grams - targets[:, left] - targets[:, right] + squares[:, None]
    margin = shifted[:, left == right].mean(axis=1, keepdims=True)
    directions = solve(shifted + np.where(margin > 0, margin, 1), np.ones(targets.shape))
    return np.asarray(directions / directions.sum(axis=1, keepdims=True))


@kernel
def _round(problems: Arrays, open_problems: Array, options: Any, gram: Array, work: Arrays) -> int:
    """Solve each open problem on its free variables, and choose the next ones.

    Return how many problems are not yet solved, and list them first in `open_problems`. Unless
    `splitting` is empty, start from a guess. `gram` is 1-D if all problems share it.
    """
    grams, targets, solutions, free = problems
    splitting, active_set, ridge, slack = options
    _, target, mask, trial, residual = work
    size, n_problems, n_open = targets.shape[1], len(open_problems), 0
    for first in range(0, n_problems, SIMD_WIDTH):
        for slot in range(SIMD_WIDTH):
            problem = np.uint64(open_problems[min(first + slot, n_problems - 1)])
            if gram.ndim == 2:
                for place in range(grams.shape[1]):
                    gram[place, slot] = grams[problem, place]
            for i in range(size):
                target[i, slot] = targets[problem, i]
            if not len(splitting):
                for i in range(size):
                    mask[i, slot] = free[problem, i]
        if len(splitting):
            _guess(splitting, target, mask, trial, residual)
        _solve_free(gram, ridge, slack, work)
        for slot in range(min(SIMD_WIDTH, n_problems - first)):
            problem = np.uint64(open_problems[first + slot])
            changed = target[0, slot] > 0
            if active_set:
                changed = _active_set_step(trial, residual, slot, solutions, free, problem)
            else:
                for i in range(size):
                    solutions[problem, i] = trial[i, slot]
                if changed:
                    for i in range(size):
                        free[problem, i] = mask[i, slot] > 0
            open_problems[n_open] = problem
            n_open += changed
    return n_open


@kernel
def _guess(splitting: Array, target: Array, mask: Array, trial: Array, residual: Array) -> None:
    """Mark as free the variables that a few steps of Douglas–Rachford splitting leave positive.

    From v = G⁻¹b, a step moves v by (G + R)⁻¹(b + R|v|) − max(v, 0), over-relaxed by 1.7. Without
    the guess, passes over Fashion-MNIST and over word counts took 15 to 45% longer.
    """
    size = len(target)
    for step in range(GUESSING_STEPS + 1):
        for i in range(size):
            value = load(trial, i, 0)
            damped = load(splitting, 2 * size * size + i, 0) * if_less(0, value, value, 0 - value)
            store(residual, i, 0, load(target, i, 0) + damped if step else load(target, i, 0))
        for i in range(size):
            row = (size + i) * size if step else i * size
            image = load(splitting, row, 0) * load(residual, 0, 0)
            for j in range(1, size):
                image += load(splitting, row + j, 0) * load(residual, j, 0)
            if step:
                value = load(trial, i, 0)
                image = value + 1.7 * (image - if_less(0, value, value, 0))
            store(trial, i, 0, image)
            store(mask, i, 0, if_less(0, image, 1, 0))


@kernel
def _solve_free(gram: Array, ridge: float, slack: float, work: Arrays) -> None:
    """Solve Gw = b into `trial`, holding w at zero where `mask` is 0.

    `residual` becomes b − Gw for the held variables, `mask` the variables to free next, and the
    first row of `target` the number of changes to `mask`.
    """
    factor, target, mask, trial, residual = work
    size = len(target)
    # Cholesky's factor, by columns. Its diagonal holds reciprocals, or 0 for a held variable.
    for j in range(size):
        own = j * (j + 1) >> 1
        pivot, rest = load(gram, own + j, 0), load(target, j, 0)
        least = ridge * pivot
        for t in range(j):
            entry = load(factor, own + t, 0)
            pivot -= entry * entry
            rest -= entry * load(residual, t, 0)
        pivot = if_less(0, pivot, pivot, 0) + least
        scale = if_less(0, pivot, load(mask, j, 0) / sqrt(pivot), 0)
        store(factor, own + j, 0, scale)
        store(residual, j, 0, rest * scale)
        row = own
        for i in range(j + 1, size):
            row += i
            entry = load(gram, row + j, 0)
            for t in range(j):
                entry -= load(factor, row + t, 0) * load(factor, own + t, 0)
            store(factor, row + j, 0, entry * scale)
    for i in range(size - 1, -1, -1):
        rest = load(residual, i, 0)
        for j in range(size - 1, i, -1):
            rest -= load(factor, (j * (j + 1) >> 1) + i, 0) * load(trial, j, 0)
        store(trial, i, 0, rest * load(factor, i * (i + 3) >> 1, 0))
    changes = load(mask, 0, 0) * 0
    for i in range(size):
        rest, row = load(target, i, 0), i * (i + 1) >> 1
        rest *= if_less(0, rest, 1 - slack, 1)
        for j in range(size):
            place = row + j if j < i else (j * (j + 1) >> 1) + i
            rest -= load(gram, place, 0) * load(trial, j, 0)
        was_free = load(mask, i, 0)
        rest *= 1 - was_free
        is_free = if_less(0, load(trial, i, 0) + rest, 1, 0)
        changes += (is_free - was_free) * (is_free - was_free)
        store(residual, i, 0, rest)
        store(mask, i, 0, is_free)
    store(target, 0, 0, changes)


@kernel
def _active_set_step(
    trial: Array, residual: Array, slot: int, solutions: Array, free: Array, problem: np.uint64
) -> bool:
    """Move towards `trial` while w ≥ 0, or else free one variable. Return whether to go on."""
    reach, blocker, best = 1.0, -1, 0
    for i in range(len(trial)):
        now = solutions[problem, i]
        if free[problem, i] and trial[i, slot] <= 0:
            share = now / (now - trial[i, slot]) if now > 0 else 0.0
            if share <= reach:
                reach, blocker = share, i
        if residual[i, slot] > residual[best, slot]:
            best = i
    for i in range(len(trial)):
        moved = solutions[problem, i] + reach * (trial[i, slot] - solutions[problem, i])
        solutions[problem, i] = moved if moved > 0 and i != blocker else 0.0
    if blocker >= 0:
        # A variable that was just freed and cannot rise was freed by rounding alone.
        free[problem, blocker] = False
        return reach > 0
    free[problem, best] |= residual[best, slot] > 0
    return residual[best, slot] > 0  # type: ignore[no-any-return]

"""NMF of a sparse sample in memory, by many cheap steps that keep W between them.

A pass of the main solver finds the best W from scratch. Here X and Xᵀ are both in memory, so W and
H can each take a cheap float32 step in turn, with momentum (Ang and Gillis 2019).
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._core.process import map_threads
from mvca_dask._kernels import simd
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.sparse_products import AHEAD, padded_copy
from mvca_dask._kernels.tiles import Csr, aligned, for_kernel, tiles, with_values
from mvca_dask._methods.nmf import Objective
from mvca_dask._methods.nnls import Arrays
from mvca_dask._solvers.method import Stopping

#: A step is cut into this many pieces for the threads, however many threads there are.
N_PIECES = 4
#: With fewer entries a step takes under a millisecond, and cutting it costs more than it saves.
LEAST_TO_CUT = 2**19
#: A step updates each row this many times.
INNER_STEPS = 2
#: Convergence is judged by the objective's mean fall over this many iterations.
WINDOW = 8
#: float32 cannot resolve an objective below this share of the data's size.
CLOSE_FIT = 1e-3
#: Under the divergence an entry is at least this share of its component's mean, so it can grow.
LEAST_ENTRY = 1e-9
SIMD_WIDTH = 16

load = simd.loader(SIMD_WIDTH)


def converge(
    objective: Objective, H: Array, sample: Block, stopping: Stopping
) -> tuple[Array, list[float], bool]:
    """Return a better H, the objective after each iteration, and whether it has converged."""
    k, divergence = len(H), objective.divergence
    # Scaling x and its fit by c scales the loss by c^degree. So weights can go into the values.
    degree = 1 if divergence else 2
    columns = objective.column_weights(H.shape[1]) ** (1 / degree)
    rows, unit = _scaled(sp.csr_array(sample.rows), sample.counts ** (1 / degree), columns, degree)
    if not unit:
        return H, [], False
    # The part of the loss that depends on X alone: Σ x·log(x) − x, or ½Σx².
    constant = rows.nnz / 2
    if divergence:
        constant = _long_dot(rows.data, np.log(np.maximum(rows.data, 1e-37))) - rows.nnz

    start = H * columns
    lengths = np.linalg.norm(start, degree, axis=1, keepdims=True)
    start /= np.where(lengths > 0, lengths, 1)
    level = rows.nnz / len(sample) / k if divergence else 0.0
    scores = _Factor(rows, np.broadcast_to(level, (len(sample), k)), divergence)
    components = _Factor(rows.T.tocsr(), start.T, divergence)
    for _ in range(2):
        scores.step(components, 0.0, scored=False)

    history: list[float] = []
    momentum, most_momentum = 0.5, 1.0
    last, converged, best = np.inf, False, start.T
    while not converged and len(history) < stopping.max_iter:
        scores.step(components, momentum, scored=False)
        now = constant + components.step(scores, momentum, scored=True)
        if now <= last:
            momentum = min(1.05 * momentum, most_momentum)
            most_momentum = min(1.01 * most_momentum, 1.0)
        else:
            momentum, most_momentum = momentum / 1.5, momentum
            scores.drop_momentum()
            components.drop_momentum()
        last, least = now, history[-1] if history else np.inf
        if now < least:
            best = components.stepped[:, :k].copy()
        if not now > CLOSE_FIT * rows.nnz:
            break
        history.append(min(now, least))
        if len(history) > WINDOW:
            converged = history[-WINDOW - 1] - history[-1] <= WINDOW * stopping.tol * history[-1]
    # If no row uses some component, the main solver must go on, since it can restart that one.
    converged &= bool(scores.stepped[:, :k].any(axis=0).all())
    found = np.where(columns > 0, best.T * lengths / np.where(columns > 0, columns, 1), H)
    return found, [value * unit**degree for value in history], converged


def _scaled(rows: Rows, by_row: Array, by_column: Array, degree: int) -> tuple[Rows, float]:
    """Return float32 rows times these factors, and the unit in which the mean |x|^degree is 1."""
    values, tops = np.empty(rows.nnz, np.float32), (by_row.max(), by_column.max())
    # Each factor is divided by its largest value, to stay within float32's range.
    largest = np.float64(np.abs(rows.data).max(initial=0) or 1)
    np.divide(rows.data, largest, out=values)
    values *= np.repeat((by_row / (tops[0] or 1)).astype(np.float32), np.diff(rows.indptr))
    values *= (by_column / tops[1]).astype(np.float32)[rows.indices]
    size = (np.sum(np.abs(values) ** degree, dtype=np.float64) / max(rows.nnz, 1)) ** (1 / degree)
    values /= size or 1
    return with_values(rows, values), float(size * largest * tops[0] * tops[1])


def _long_dot(first: Array, second: Array) -> float:
    """Take a float32 dot product in pieces, so that it keeps its digits."""
    return sum(float(first[at] @ second[at]) for at in tiles(len(first), 2**14))


class _Factor:
    """W with the rows of X, or Hᵀ with those of Xᵀ."""

    def __init__(self, rows: Rows, factor: Array, divergence: bool) -> None:
        self._k, self._divergence = factor.shape[1], divergence
        #: The last step's result, and that extrapolated by momentum. Zeros pad their rows.
        self.stepped, self.ahead = padded_copy(factor, np.float32), padded_copy(factor, np.float32)
        work = rows.indptr + self._k * np.arange(len(rows.indptr))
        n_pieces = N_PIECES if work[-1] >= LEAST_TO_CUT else 1
        edges = np.unique(work.searchsorted(np.linspace(0, work[-1], n_pieces + 1)))
        places = [slice(*pair) for pair in pairwise(edges.tolist())]
        self._pieces = [(place, for_kernel(view_rows(rows, place))) for place in places]
        self.moments = self._moments_of(self.ahead)

    def step(self, other: "_Factor", momentum: float, scored: bool) -> float:
        """Improve this factor. If `scored`, return the loss before the step, less a constant."""
        step = self._em_step if self._divergence else self._descent_step
        found = map_threads(partial(step, other, momentum, scored), self._pieces)
        before, self.moments = self.moments, np.asarray(sum(moments for _, moments in found))
        # The loss is Σy − Σ x·log(y), or ½Σy² − Σxy. The moments give its first term.
        first = np.vdot(before, other.moments) * (1 if self._divergence else 0.5)
        return float(first - sum(second for second, _ in found))

    def drop_momentum(self) -> None:
        self.ahead[:] = self.stepped
        self.moments = self._moments_of(self.ahead)

    def _moments_of(self, factor: Array) -> Array:
        """Return a factor's column sums under the divergence, and otherwise its Gram matrix."""
        left = np.ones((1, len(factor)), np.float32) if self._divergence else factor.T
        # Long sums lose digits in float32.
        parts = [left[:, at] @ factor[at] for at in tiles(len(factor), 2048)]
        return np.asarray(np.sum(parts, axis=0, dtype=np.float64))

    def _em_step(
        self, other: "_Factor", momentum: float, scored: bool, piece: tuple[slice, Csr]
    ) -> tuple[float, Array]:
        place, rows = piece
        stepped, ahead = self.stepped[place], self.ahead[place]
        scales = np.zeros((2, ahead.shape[1]), np.float32)
        scales[0, : self._k] = 1 / other.moments[0, : self._k]
        scales[1] = LEAST_ENTRY * self.moments[0] / len(self.ahead)
        fits = np.empty(len(rows.data), np.float32)
        _multiply(rows, scales, momentum, simd.width_of(ahead), (other.ahead, stepped, ahead, fits))
        gain = _long_dot(np.log(fits, out=fits), rows.data) if scored else 0.0
        return gain, self._moments_of(ahead)

    def _descent_step(
        self, other: "_Factor", momentum: float, scored: bool, piece: tuple[slice, Csr]
    ) -> tuple[float, Array]:
        (place, rows), k = piece, self._k
        stepped, ahead, gram = self.stepped[place], self.ahead[place], other.moments[:k, :k]
        scales = 1 / np.where(gram.diagonal() > 0, gram.diagonal(), np.inf)
        couplings = (gram * scales[:, None] * (1 - np.eye(k))).astype(np.float32).ravel()
        products = aligned((SIMD_WIDTH, ahead.shape[1]), np.float32)
        transposed = aligned((2 * k, SIMD_WIDTH), np.float32)
        arrays = other.ahead, stepped, ahead, couplings, products, transposed
        gain = _descend(rows, scales.astype(np.float32), momentum, simd.width_of(ahead), arrays)
        return gain, self._moments_of(ahead)


@kernel
def _multiply(X: Csr, scales: Array, momentum: float, width: Any, arrays: Arrays) -> None:
    """Take multiplicative steps for the divergence. `fits` gets WH before them, where x > 0."""
    indptr, indices, values = X
    other, stepped, ahead, fits = arrays
    last = np.uint64(len(indices) - 1)
    inverse_masses, least = simd.load_row(scales, 0, width), simd.load_row(scales, 1, width)
    for row in range(len(ahead)):
        own = simd.load_row(ahead, row, width)
        for step in range(INNER_STEPS):
            above = own * 0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                theirs = simd.load_row(other, indices[entry], width)
                fit = simd.total(own * theirs) + np.float32(1e-30)
                above += theirs * (values[entry] / fit)
                if step == 0:
                    fits[entry] = fit
                    simd.prefetch_row(other, indices[min(entry + AHEAD, last)], width)
            own *= above * inverse_masses
            own = simd.if_less(least, own, own, least)
        growth = own / (simd.load_row(stepped, row, width) + 1e-30)
        growth = simd.if_less(growth, 0.25, 0.25, simd.if_less(4, growth, 4, growth))
        simd.store(stepped, row, 0, own)
        simd.store(ahead, row, 0, own * simd.power(growth, momentum))


@kernel
def _descend(X: Csr, scales: Array, momentum: float, width: Any, arrays: Arrays) -> float:
    """Take steps of coordinate descent, a row in each SIMD slot. Return Σ X∘WH before them."""
    indptr, indices, values = X
    other, stepped, ahead, couplings, products, transposed = arrays
    last, k, gain = np.uint64(len(indices) - 1), len(scales), 0.0
    for first in range(0, len(ahead), SIMD_WIDTH):
        count = min(SIMD_WIDTH, len(ahead) - first)
        for place in range(SIMD_WIDTH):
            row = np.uint64(first + min(place, count - 1))
            product = simd.load_row(ahead, row, width) * 0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + np.uint64(1)])):
                simd.prefetch_row(other, indices[min(entry + AHEAD, last)], width)
                product += values[entry] * simd.load_row(other, indices[entry], width)
            simd.store(products, place, 0, product)
            if place < count:
                gain += simd.total(product * simd.load_row(ahead, row, width))
            for i in range(k):
                transposed[i, place] = ahead[row, i]
                transposed[np.uint64(k + i), place] = products[place, i]
        for _ in range(INNER_STEPS):
            for i in range(k):
                value = load(transposed, k + i, 0) * scales[i]
                for j in range(k):
                    value -= load(couplings, i * k + j, 0) * load(transposed, j, 0)
                simd.store(transposed, i, 0, simd.if_less(0, value, value, 0))
        for place in range(count):
            for i in range(k):
                products[place, i] = transposed[i, place]
        for place in range(count):
            own = simd.load_row(products, place, width)
            further = own + momentum * (own - simd.load_row(stepped, first + place, width))
            simd.store(stepped, first + place, 0, own)
            simd.store(ahead, first + place, 0, simd.if_less(0, further, further, 0))
    return gain

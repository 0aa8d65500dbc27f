"""NMF of sparse rows that the driver holds, by many cheap steps that keep W between them.

A pass of the main solver finds W from nothing, exactly. With the rows and their transpose at
hand, a rough step of each factor costs a small part of that, and momentum makes up for the rest
(Ang and Gillis 2019).
"""

from functools import partial
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, view_rows
from mvca_dask._core.passes import Solver, each
from mvca_dask._kernels.compiled import Csr, for_kernel, kernel
from mvca_dask._kernels.simd import (
    ROW_MULTIPLE,
    if_less,
    load_row,
    loader,
    power,
    prefetch_row,
    store,
    total,
    width_of,
)
from mvca_dask._kernels.sparse_products import AHEAD
from mvca_dask._kernels.tiles import aligned, runs, tiles, with_values
from mvca_dask._methods.nmf.objective import Objective
from mvca_dask._solvers.old_method import Stopping

N_PIECES = 4
SIMD_WIDTH = 16
# The objective has settled when it gains too little over so many iterations.
WINDOW = 8
# float32 cannot follow an objective below this share of the data's size.
CLOSE_FIT = 1e-3
# Under the divergence, the least that an entry may be beside its factor's mean.
LEAST = 1e-9
INNER_STEPS = 2

load = loader(SIMD_WIDTH)


class _Side:
    """The rows of X with W, or its columns with Hᵀ."""

    def __init__(self, rows: Rows, factor: Array, divergence: bool) -> None:
        self._k, self._divergence = factor.shape[1], divergence
        #: The last step's result, and that carried further by momentum.
        self.plain, self.bold = both = aligned(
            (2, len(factor), self._k + -self._k % ROW_MULTIPLE), np.float32
        )
        both[:], both[..., : self._k] = 0, factor
        work = rows.indptr + self._k * np.arange(len(rows.indptr))
        edges = np.unique(work.searchsorted(np.linspace(0, work[-1], N_PIECES + 1)))
        places = [slice(*pair) for pair in pairwise(edges.tolist())]
        self._pieces = [(place, for_kernel(view_rows(rows, place))) for place in places]
        self.moments = self._moments_of(self.bold)

    def step(self, other: "_Side", stride: float, scored: bool) -> Solver[float]:
        """Improve this factor. Return the objective before the step, less a constant."""
        step = self._em_step if self._divergence else self._descent
        found = yield from each(partial(step, other, stride, scored), self._pieces)
        before, self.moments = self.moments, np.asarray(sum(moments for _, moments in found))
        weight = 1 if self._divergence else 0.5
        return float(weight * np.vdot(before, other.moments) - sum(gain for gain, _ in found))

    def drop_momentum(self) -> None:
        self.bold[:] = self.plain
        self.moments = self._moments_of(self.bold)

    def _moments_of(self, factor: Array) -> Array:
        """Return all that the other side needs of the entries that X does not store."""
        left = np.ones((1, len(factor)), np.float32) if self._divergence else factor.T
        # Long sums lose digits in float32.
        parts = [left[:, at] @ factor[at] for at in tiles(len(factor), 2048)]
        return np.asarray(np.sum(parts, axis=0, dtype=np.float64))

    def _em_step(
        self, other: "_Side", stride: float, scored: bool, piece: tuple[slice, Csr]
    ) -> tuple[float, Array]:
        place, rows = piece
        scales = np.zeros((2, self.bold.shape[1]), np.float32)
        scales[0, : self._k] = 1 / other.moments[0, : self._k]
        scales[1] = LEAST * self.moments[0] / len(self.bold)
        fits, bold = np.empty(len(rows.data), np.float32), self.bold[place]
        _multiply(rows, other.bold, scales, stride, width_of(bold), self.plain[place], bold, fits)
        gain = 0.0
        if scored:
            logs = np.log(fits, out=fits)
            gain = sum(float(logs[at] @ rows.data[at]) for at in tiles(len(fits), 2**14))
        return gain, self._moments_of(bold)

    def _descent(
        self, other: "_Side", stride: float, scored: bool, piece: tuple[slice, Csr]
    ) -> tuple[float, Array]:
        place, rows = piece
        gram, bold = other.moments[: self._k, : self._k], self.bold[place]
        scales = 1 / np.where(gram.diagonal() > 0, gram.diagonal(), np.inf)
        couplings = gram * scales[:, None] * (1 - np.eye(self._k))
        gain = _descend(
            rows, other.bold, couplings.astype(np.float32).ravel(), scales.astype(np.float32),
            stride, width_of(bold), self.plain[place], bold,
            aligned((SIMD_WIDTH, bold.shape[1]), np.float32),
            aligned((2 * self._k, SIMD_WIDTH), np.float32),
        )  # fmt: skip
        return gain, self._moments_of(bold)


def converge(
    objective: Objective, H: Array, sample: Block, stopping: Stopping
) -> Solver[tuple[Array, list[float], bool]]:
    """Return a better H, the objective after each iteration, and whether that has settled."""
    divergence = objective.divergence
    # Either loss is homogeneous, so the weights of rows and columns go into the values.
    degree, rows = 1 if divergence else 2, sp.csr_array(sample.rows)
    weights = np.ones(H.shape[1]) if objective.feature_weight is None else objective.feature_weight
    columns = weights ** (1 / degree)
    factors = sample.counts ** (1 / degree)
    pieces = list(runs(rows.indptr, 2**16))

    def weighted(place: slice) -> Array:
        some = view_rows(rows, place)
        by_row = np.repeat(factors[place], np.diff(some.indptr))
        return np.asarray(by_row * some.data * columns[some.indices])

    if not (size := float(sum(np.sum(np.abs(weighted(place)) ** degree) for place in pieces))):
        return H, [], False
    # Scaled so that the mean of the values, or of their squares, is 1.
    unit, values = (size / rows.nnz) ** (1 / degree), np.empty(rows.nnz, np.float32)
    constant = -rows.nnz if divergence else rows.nnz / 2
    for place in pieces:
        values[rows.indptr[place.start] : rows.indptr[place.stop]] = some = weighted(place) / unit
        constant += float(some @ np.log(some + (some == 0))) if divergence else 0
    rows = with_values(rows, values)

    start = H * columns
    lengths = np.linalg.norm(start, degree, axis=1, keepdims=True)
    start /= np.where(lengths > 0, lengths, 1)
    level = len(rows.data) / len(sample) / len(H) if divergence else 0.0
    by_row = _Side(rows, np.broadcast_to(level, (len(sample), len(H))), divergence)
    by_column = _Side(rows.T.tocsr(), start.T, divergence)
    for _ in range(2):
        yield from by_row.step(by_column, 0.0, False)

    history: list[float] = []
    stride, ceiling, last, settled, best = 0.5, 1.0, np.inf, False, start.T
    while not settled and len(history) < stopping.max_iter:
        yield from by_row.step(by_column, stride, False)
        now = constant + (yield from by_column.step(by_row, stride, True))
        if now <= last:
            stride, ceiling = min(1.05 * stride, ceiling), min(1.01 * ceiling, 1.0)
        else:
            stride, ceiling = stride / 1.5, stride
            by_row.drop_momentum()
            by_column.drop_momentum()
        last, least = now, history[-1] if history else np.inf
        if now < least:
            best = by_column.plain[:, : len(H)].copy()
        history.append(min(now, least))
        if len(history) > WINDOW:
            settled = history[-WINDOW - 1] - history[-1] <= WINDOW * stopping.tol * history[-1]
        if not now > CLOSE_FIT * len(rows.data):
            history.pop()
            settled = False
            break
    # A component that no row uses is for the main solver to revive.
    settled &= bool(by_row.plain[:, : len(H)].any(axis=0).all())
    found = np.where(columns > 0, best.T * lengths / np.where(columns > 0, columns, 1), H)
    return found, [value * unit**degree for value in history], settled


@kernel
def _multiply(
    rows: Csr,
    other: Array,
    scales: Array,
    stride: float,
    width: tuple[int, ...],
    plain: Array,
    bold: Array,
    fits: Array,
) -> None:
    """Take Lee and Seung's steps for the divergence. `fits` is WH at the entries, before them."""
    indptr, indices, values = rows
    last = np.uint64(len(indices) - 1)
    inverse_masses, least = load_row(scales, 0, width), load_row(scales, 1, width)
    for row in range(len(bold)):
        own = load_row(bold, row, width)
        for step in range(INNER_STEPS):
            pull = own * 0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                theirs = load_row(other, indices[entry], width)
                fit = total(own * theirs) + np.float32(1e-30)
                pull += theirs * (values[entry] / fit)
                if step == 0:
                    fits[entry] = fit
                    prefetch_row(other, indices[min(entry + AHEAD, last)], width)
            own *= pull * inverse_masses
            own = if_less(least, own, own, least)
        growth = own / (load_row(plain, row, width) + 1e-30)
        growth = if_less(growth, 0.25, 0.25, if_less(4, growth, 4, growth))
        store(plain, row, 0, own)
        store(bold, row, 0, own * power(growth, stride))


@kernel
def _descend(
    rows: Csr,
    other: Array,
    couplings: Array,
    scales: Array,
    stride: float,
    width: tuple[int, ...],
    plain: Array,
    bold: Array,
    products: Array,
    turned: Array,
) -> float:
    """Sweep the coordinates of several rows at once. Return Σ X∘WH, before the sweeps."""
    indptr, indices, values = rows
    last, k, gain = np.uint64(len(indices) - 1), len(scales), 0.0
    for first in range(0, len(bold), SIMD_WIDTH):
        count = min(SIMD_WIDTH, len(bold) - first)
        for place in range(SIMD_WIDTH):
            row = np.uint64(first + min(place, count - 1))
            product = load_row(bold, row, width) * 0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + np.uint64(1)])):
                prefetch_row(other, indices[min(entry + AHEAD, last)], width)
                product += values[entry] * load_row(other, indices[entry], width)
            store(products, place, 0, product)
            if place < count:
                gain += total(product * load_row(bold, row, width))
            for i in range(k):
                turned[i, place] = bold[row, i]
                turned[np.uint64(k + i), place] = products[place, i]
        for _ in range(INNER_STEPS):
            for i in range(k):
                value = load(turned, k + i, 0) * scales[i]
                for j in range(k):
                    value -= load(couplings, i * k + j, 0) * load(turned, j, 0)
                store(turned, i, 0, if_less(0, value, value, 0))
        for place in range(count):
            for i in range(k):
                products[place, i] = turned[i, place]
        for place in range(count):
            own = load_row(products, place, width)
            further = own + stride * (own - load_row(plain, first + place, width))
            store(plain, first + place, 0, own)
            store(bold, first + place, 0, if_less(0, further, further, 0))
    return gain

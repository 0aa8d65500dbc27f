"""How many axes of a sample stand above noise, judged against a copy with shuffled columns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh

from mvca_dask._core.block import Array, Block, Rows
from mvca_dask._kernels.columns import column_moments

# A sample must beat its noise copy by this factor, plus a term that shrinks as the sample grows.
# Set on simulated Gaussian, uniform, Poisson and log-normal noise of 40 to 5,000 rows and 1 to 500
# columns.
MARGIN = 1.05
# An eigenvalue this many times the next one is a step in the spectrum.
STEP = 2.0
# Eigenvalues below this share of the first are rounding error.
ROUNDING = 1e-12
# Up to this size a Gram matrix is formed and decomposed. Beyond it, ARPACK finds the leading part.
SMALL_GRAM = 256


class Rank(NamedTuple):
    #: How many axes about the mean stand above noise.
    centred: int
    #: The same about the origin: one more if the mean lies off those axes, but 0 if there are none.
    uncentred: int


def shuffled(block: Block, rng: np.random.Generator) -> Block:
    """Return the rows with each column permuted on its own. Sparse rows stay sparse."""
    rows = block.rows
    if not sp.issparse(rows):
        return replace(block, rows=np.ascontiguousarray(rng.permuted(rows, axis=0)), memo=None)
    columns = sp.csc_array(rows)
    sizes = np.diff(columns.indptr)
    for start, size in zip(columns.indptr[:-1][sizes > 0], sizes[sizes > 0], strict=True):
        columns.indices[start : start + size] = rng.choice(len(block), size, replace=False)
    return replace(block, rows=columns.tocsr(), memo=None)


def rank(block: Block, most: int, rng: np.random.Generator) -> Rank:
    """Count the axes that stand above noise, up to `most`, by deflated parallel analysis.

    An axis counts if its variance exceeds that of the first axis of a shuffled copy. The copy's
    columns are scaled to what the earlier axes leave, or a dominant axis would pass for noise and
    hide the rest (Dobriban and Owen, 2019).
    """
    block = block.take(np.flatnonzero(block.counts))
    (n_rows, n_columns), data = block.rows.shape, Centred(block)
    values, axes = data.axes(most + 3, rng)
    copy = Centred(shuffled(Block(data.rows), rng))
    own, copied = data.variances, copy.variances
    margin = MARGIN + 3 / np.sqrt(max(effective_rows(block.counts), n_columns))

    def noise_after(j: int) -> float:
        """Return the largest eigenvalue of noise with the variances that the first j axes leave."""
        squares = axes[:, :j] ** 2
        # Removing j axes also removes noise: from each column a share equal to its leverage, and
        # j of the n − 1 degrees of freedom. Dividing by what is kept undoes that.
        kept = (1 - squares.sum(axis=1)) * (1 - j / (n_rows - 1))
        left = np.maximum(own - squares @ values[:j], 0) / np.maximum(kept, 1e-9)
        scales = np.sqrt(left / np.where(copied > 0, copied, np.inf))
        return float(copy.axes(1, rng, scales)[0].max(initial=0))

    noise = ROUNDING * values.max(initial=0)
    # Find the last axis that stands above noise.
    for j in reversed(range(min(most, len(values)))):
        if _steps_down_to_floor(values, j, margin) and j < n_columns / 2:
            break  # Shuffling would not show these axes if each were a single column.
        # The noise level only grows as j falls, so compute it anew only if the last one is beaten.
        if values[j] > margin * noise:
            noise = noise_after(j)
            if values[j] > margin * noise:
                break
    else:
        return Rank(0, 0)
    off_axes = data.mean - axes[:, : j + 1] @ (data.mean @ axes[:, : j + 1])
    next_value = values[j + 1] if j + 1 < len(values) else 0
    is_off = off_axes @ off_axes > max(STEP * next_value, ROUNDING * data.mean @ data.mean)
    return Rank(j + 1, j + 1 + bool(is_off))


def _steps_down_to_floor(values: Array, j: int, margin: float) -> bool:
    """Whether eigenvalue j is far above the next few, and those are level, as noise's are."""
    floor = values[j + 1 : j + 4]
    if len(floor) < 2 or floor[-1] <= ROUNDING * values[0]:
        return False
    return bool(values[j] > STEP * margin * floor[0] and floor[0] < margin**2 * floor[-1])


def steps(eigenvalues: Array, count: int) -> Array:
    """Return the logarithm of the ratio of each of the leading eigenvalues to the next."""
    leading = np.zeros(count + 1)
    leading[: len(eigenvalues)] = np.sort(eigenvalues)[::-1][: count + 1]
    return -np.diff(np.log(np.maximum(leading, ROUNDING * (leading[0] or 1))))


def count_before_step(log_ratios: Array) -> int:
    """Return how many eigenvalues precede the largest of their `steps`, or 0 if none is a STEP.

    The first step is ignored, because a kernel's first eigenvalue always stands alone.
    """
    later = log_ratios[1:]
    return int(later.argmax()) + 2 if later.max(initial=0) > np.log(STEP) else 0


def effective_rows(weights: Array) -> float:
    """Return Kish's effective sample size, (Σw)²/Σw²."""
    return float(weights.sum() ** 2 / (weights @ weights))


class Centred:
    """A = diag(√w)·(X − mean), with weights w that sum to 1, so that AᵀA is the covariance.

    It is held as rows − outer(roots, offset), so that sparse rows stay sparse.
    """

    def __init__(self, block: Block) -> None:
        moments = column_moments(block)
        self.mean, self.variances = moments.mean, moments.variance
        self.roots = np.sqrt(block.counts / moments.weight)
        if sp.issparse(block.rows):
            self.rows: Rows = sp.csr_array(sp.diags_array(self.roots) @ block.rows)
            self.offset = self.mean
        else:
            self.rows = block.rows - self.mean
            self.rows *= self.roots[:, None]
            self.offset = np.zeros_like(self.mean)

    def axes(
        self, count: int, rng: np.random.Generator, scales: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the leading eigenvalues and (d, count) eigenvectors of BᵀB, B = A·diag(scales)."""
        (n_rows, n_columns), rows, roots = self.rows.shape, self.rows, self.roots
        factors = np.ones(n_columns) if scales is None else scales
        count = min(count, n_rows - 1, n_columns)
        if not count or not (self.variances * factors).any():
            return np.zeros(0), np.zeros((n_columns, 0))

        def times(V: Array) -> Array:
            V = factors[:, None] * V
            return np.asarray(rows @ V - np.outer(roots, self.offset @ V))

        def transpose_times(U: Array) -> Array:
            return np.asarray(factors[:, None] * (rows.T @ U - np.outer(self.offset, roots @ U)))

        size, wide = min(n_rows, n_columns), n_rows < n_columns

        def gram(V: Array) -> Array:
            V = V.reshape(size, -1)
            return times(transpose_times(V)) if wide else transpose_times(times(V))

        if size <= max(SMALL_GRAM, 3 * count):
            parts = np.array_split(np.eye(size), size // 16 + 1, axis=1)
            values, vectors = np.linalg.eigh(np.hstack([gram(part) for part in parts]))
        else:
            operator = LinearOperator((size, size), gram, dtype=np.float64)
            values, vectors = eigsh(operator, count, v0=rng.standard_normal(size), tol=1e-3)
        order = np.argsort(-values)[:count]
        axes = np.linalg.qr(transpose_times(vectors[:, order]))[0] if wide else vectors[:, order]
        return np.maximum(values[order], 0), axes

"""The direct solvers, which form a square matrix and decompose it with LAPACK.

"tall" accumulates the d×d scatter matrix in one pass. "wide" accumulates the (N + 1)×(N + 1) matrix
AAᵀ that `operators` defines, with a pass for each slab of columns. Sparse kernels are imported when
first needed, because importing numba is slow and dense data does not need it.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State, stack_blocks
from mvca_dask._core.passes import Context, Needs, Reduction, Solver
from mvca_dask._kernels.columns import Moments, column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES, aligned, tile_rows, tiles
from mvca_dask._methods import spectral
from mvca_dask._methods.linear import Centring
from mvca_dask._methods.spectral import Columns, Problem, Solution, proof
from mvca_dask._methods.spectral.operators import OverRows

# Below this many multiplications, float32 products would save only hundredths of a second.
LARGE_PRODUCT = 2**31
# float32 products err at random by about 1e-7 of the variances of their two columns. They are
# trusted for an eigenvalue that is at least this share of the variances of its axis's columns.
FLOAT32_RANGE = 1e-2


def tall_needs(n_columns: int) -> Needs:
    square = 8 * n_columns**2
    tile = max(size * n_columns * _product_rows(n_columns, size) for size in (4, 8))
    return Needs(
        task=SCRATCH_BYTES // 2 + 2 * square + tile,
        summary=square,
        accumulates=True,
        driver=5 * square,
        advice=f"The tall solver holds a few {n_columns}×{n_columns} matrices; solver='krylov' "
        "does not.",
    )


def solve_tall(
    context: Context, problem: Problem, is_dense_float32: bool, earlier: Moments | None = None
) -> Solver[Solution]:
    """Solve in one pass, or in two if float32 products turn out too coarse for the axes kept.

    For `partial_fit`, `earlier` is the moments of the rows that came before these.
    """
    n_rows, n_columns = context.shape
    is_large = n_rows * n_columns**2 > LARGE_PRODUCT
    # The last eigenvalues are often too near zero for float32.
    is_few = (problem.count or 0) <= n_columns // 2
    if is_dense_float32 and is_large and is_few and not context.weighted:
        moments = yield from accumulate(n_columns, np.float32, earlier)
        # Squares can leave float32's range.
        if 1e-20 < moments.scatter.diagonal().max() < np.inf:
            solution = from_moments(moments, problem)
            if _float32_resolves(solution, problem):
                return solution
            del solution
        del moments
    return from_moments((yield from accumulate(n_columns, np.float64, earlier)), problem)


def accumulate(n_columns: int, dtype: type, earlier: Moments | None = None) -> Solver[Moments]:
    accumulator = partial(ScatterSums, n_columns, dtype)
    moments: Moments = yield Reduction(accumulator=accumulator, phase="accumulating")
    return moments + earlier if earlier else moments


def memory_of(moments: Moments) -> State:
    """Return the moments as a model keeps and saves them."""
    names = "weight", "mean", "scatter", "squared_weight"
    return {name: np.asarray(getattr(moments, name)) for name in names}


def remembered(memory: State, offset: Array | float) -> Moments:
    """Undo `memory_of`, and subtract an offset from the rows."""
    weight, mean = float(memory["weight"]), memory["mean"] - offset
    # Release 0.1.0 saved no Σw², and took every weight as a number of repeats.
    squared_weight = float(memory.get("squared_weight", weight))
    return Moments(weight, squared_weight, np.full(len(mean), weight), mean, memory["scatter"])


def _float32_resolves(solution: Solution, problem: Problem) -> bool:
    columns, chosen = solution.columns, solution.chosen
    variances = columns.variance / problem.spreads(columns) ** 2
    if not (solution.values[chosen] >= FLOAT32_RANGE * (solution.axes**2 @ variances)).all():
        return False
    if not problem.follows_mean(columns):
        return True
    # Rounding mixes axes whose eigenvalues are close, and must not change which of them win.
    along = np.sqrt(solution.mean_values)
    errors = np.full(len(along), 4 * np.finfo(np.float32).eps * variances.max())
    doubt = proof.doubts(solution.values, along, errors)
    return len(proof.unbeaten(along, doubt, chosen)) == len(chosen)


def from_moments(moments: Moments, problem: Problem) -> Solution:
    columns = Columns.of(moments)
    spreads = problem.spreads(columns)
    covariance = moments.scatter / (moments.weight * spreads)
    covariance /= spreads[:, None]
    mean = problem.origin_to_mean(columns)
    pairs = spectral.of_covariance(covariance, mean, None if problem.by_mean else problem.count)
    chosen, _ = problem.choose(pairs, columns)
    axes = pairs.vectors[chosen]
    images = axes @ covariance + np.outer(axes @ mean, mean)
    residuals = np.linalg.norm(images - pairs.values[chosen, None] * axes, axis=1)
    axes = spectral.with_weightless(axes, images, problem.weightless(columns))
    solution = problem.solution("tall", columns, pairs, chosen, axes, residuals)
    return replace(solution, memory=memory_of(moments))


class ScatterSums:
    """Accumulates the mean and the d×d scatter in float64. Dense products may be in float32.

    A point near its own mean is subtracted from each block first, so that nothing cancels.
    """

    def __init__(self, n_columns: int, dtype: type = np.float64) -> None:
        self._dtype, self._weight, self._mean = dtype, 0.0, np.zeros(n_columns)
        self._squared_weight = 0.0
        #: Only the lower triangle is updated.
        self._scatter = np.zeros((n_columns, n_columns))

    def add(self, block: Block) -> None:
        if not (weight := float(block.counts.sum())):
            return
        add_products = self._add_sparse if sp.issparse(block.rows) else self._add_dense
        mean, offset = add_products(block, weight)
        # Rank-one updates make the products a scatter about the block's own mean, and then make
        # the sum a scatter about the mean of all the rows so far.
        self._add_outer(-weight, offset)
        self._add_outer(self._weight * weight / (self._weight + weight), mean - self._mean)
        self._weight += weight
        self._squared_weight += float(block.counts @ block.counts)
        self._mean += (mean - self._mean) * (weight / self._weight)

    def summary(self) -> Moments:
        known, scatter = np.full(len(self._mean), self._weight), _mirrored(self._scatter)
        return Moments(self._weight, self._squared_weight, known, self._mean, scatter)

    def _add_outer(self, factor: float, vector: Array) -> None:
        scipy.linalg.blas.dsyr(factor, vector, a=self._scatter.T, overwrite_a=True)

    def _add_dense(self, block: Block, weight: float) -> tuple[Array, Array]:
        """Add Σw(x − p)(x − p)ᵀ for a point p. Return the block's mean m, and m − p."""
        rows, weights = block.rows, block.weights
        n_rows, n_columns = rows.shape
        dtype = self._dtype if rows.dtype == self._dtype else np.float64
        size = min(_product_rows(n_columns, np.dtype(dtype).itemsize), n_rows)
        buffer = aligned((size, n_columns), dtype)
        # The point is the mean of about 128 rows, at even steps of weight.
        if weights is None:
            some = rows[:: max(1, n_rows // 128)]
        else:
            totals = np.cumsum(weights)
            some = rows[np.searchsorted(totals, totals[-1] * (np.arange(128) + 0.5) / 128)]
        shift = (some[0] + (some - some[0]).mean(axis=0, dtype=np.float64)).astype(dtype)
        # For short rows, repeat the shift, so that NumPy's inner loop runs over the whole tile.
        shifts = np.tile(shift, (size if n_columns <= 16 else 1, 1))
        roots: Array = np.ones(size, dtype)
        sums = np.zeros(n_columns)
        for place in tiles(n_rows, size):
            tile = buffer[: place.stop - place.start]
            np.subtract(rows[place], shifts[: len(tile)], out=tile)
            if weights is not None:
                roots = np.sqrt(weights[place])
                tile *= roots[:, None]
            sums += roots[: len(tile)] @ tile
            self._scatter += tile.T @ tile
        return shift + sums / weight, sums / weight

    def _add_sparse(self, block: Block, weight: float) -> tuple[Array, Array]:
        from mvca_dask._kernels.sparse_products import add_lower_products

        columns, counts = column_moments(block), block.counts
        origin, sums = Centring.at(columns.mean, columns.variance), np.zeros(len(self._mean))
        for place, tile in origin.shifted(block.rows):
            add_lower_products(tile, counts[place], self._scatter)
            sums += counts[place] @ tile
        return columns.mean, sums / weight


def _product_rows(n_columns: int, itemsize: int) -> int:
    """Return the rows of a tile: enough that adding up its d×d product costs little beside it."""
    least = min(max((6 if itemsize == 4 else 2) * n_columns, 256), 4096)
    return tile_rows(itemsize * n_columns / 2, least, 2**14)


def _mirrored(matrix: Array) -> Array:
    """Copy the lower triangle over the upper."""
    for place in tiles(len(matrix), 128):
        corner = matrix[place, place]
        corner[:] = np.tril(corner) + np.tril(corner, -1).T
        matrix[place, place.stop :] = matrix[place.stop :, place].T
    return matrix


def wide_needs(shape: tuple[int, int], n_axes: int, slab_bytes: int) -> Needs:
    square, axes = 8 * (shape[0] + 1) ** 2, 8 * n_axes * shape[1]
    return Needs(
        task=SCRATCH_BYTES + axes,
        summary=axes,
        row=16 * n_axes,
        # A slab and its product are held once, by whichever task ends the pass.
        driver=5 * square + 3 * axes + 2 * slab_bytes + 64 * shape[1],
        advice=f"The wide solver holds a few {shape[0]}×{shape[0]} matrices and the axes; "
        "solver='krylov' with fewer components holds less.",
    )


def solve_wide(context: Context, problem: Problem, n_slabs: int) -> Solver[Solution]:
    """Sum AAᵀ over slabs of columns, decompose it, and form the axes in one more pass."""
    n_rows, n_columns = context.shape
    gram = np.zeros((n_rows + 1, n_rows + 1))
    parts = []
    for number, slab in enumerate(tiles(n_columns, -(-n_columns // n_slabs)), 1):
        phase, some = f"columns {number} of {n_slabs}", None if n_slabs == 1 else slab
        roots = None if problem.roots is None else problem.roots[slab]
        finish = partial(_slab_gram, replace(problem, roots=roots))
        part, product = yield Reduction(_keep, phase=phase, finish=finish, columns=some)
        parts.append(part)
        gram += product
        del product
    mean = np.concatenate([part.mean for part in parts])
    variance = np.concatenate([part.variance for part in parts])
    columns = replace(parts[0], mean=mean, variance=variance)
    count = None if problem.by_mean else problem.count
    pairs = spectral.of_projection(gram, np.ones(1), over_rows=True, count=count)
    chosen, _ = problem.choose(pairs, columns)
    vectors, values = pairs.vectors[chosen], pairs.values[chosen]
    residuals = np.linalg.norm(vectors @ gram - values[:, None] * vectors, axis=1)
    axes = yield from OverRows(problem, columns, n_rows, sparse=False).axes(vectors, values)
    return problem.solution("wide", columns, pairs, chosen, axes, residuals)


def _keep(block: Block) -> list[Block]:
    # A view of some columns would keep all the others alive.
    narrowed = not sp.issparse(block.rows) and not block.rows.flags.c_contiguous
    return [replace(block, rows=block.rows.copy() if narrowed else block.rows, memo=None)]


def _slab_gram(problem: Problem, blocks: list[Block]) -> tuple[Columns, Array]:
    """Return the means and variances of some whole columns, and their part of AAᵀ."""
    slab = stack_blocks(blocks)
    rows = slab.rows
    columns = Columns.of(column_moments(slab))
    spreads, mean = problem.spreads(columns), problem.origin_to_mean(columns)
    roots = np.sqrt(slab.counts / columns.weight)
    gram = np.zeros((len(slab) + 1, len(slab) + 1))
    if not sp.issparse(rows):
        for place in tiles(rows.shape[1], tile_rows(8 * len(slab), min(len(slab), 1024))):
            factor = np.empty((len(gram), place.stop - place.start))
            factor[0] = mean[place]
            np.subtract(rows[:, place], columns.mean[place], out=factor[1:])
            factor[1:] *= roots[:, None]
            factor[1:] /= spreads[place]
            gram += factor @ factor.T
        return columns, gram
    from mvca_dask._kernels.sparse_products import add_lower_products

    origin = Centring.at(columns.mean, columns.variance)
    rows = origin.shifted_whole(rows)
    # A's first row is the mean. It is left empty in this product, and filled in at the end.
    starts = np.append(rows.indptr[:1], rows.indptr)
    by_column = sp.csc_array((rows.data, rows.indices, starts), (rows.shape[1], len(gram))).tocsr()
    add_lower_products(by_column, spreads**-2, gram)
    body, centre = _mirrored(gram)[1:, 1:], origin.rest / spreads
    # Centre afterwards: (x − c)·(y − c) = x·y − a(x) − a(y), where a(x) = x·c − c·c/2.
    along = rows @ (centre / spreads) - centre @ centre / 2
    body -= along
    body -= along[:, None]
    body *= roots
    body *= roots[:, None]
    gram[0, 0] = mean @ mean
    gram[0, 1:] = gram[1:, 0] = roots * (rows @ (mean / spreads) - centre @ mean)
    return columns, gram

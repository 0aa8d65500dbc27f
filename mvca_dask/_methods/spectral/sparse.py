"""Products of sparse rows with themselves, which SciPy would build as sparse intermediates."""

import numpy as np

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.sparse_products import SIMD_WIDTH, SparseFactors, SparseSums
from mvca_dask._kernels.tiles import tiles, with_values

# The entries of a tile, which every column of the product reads again, stay in the CPU's cache.
TILE_ENTRIES = 2**18


def gram(rows: Rows, counts: Array) -> Array:
    """Return Σw·xxᵀ, (d, d)."""
    n_rows, n_columns = rows.shape
    upper = np.zeros((n_columns, n_columns))
    for place in tiles(n_rows, max(1, n_rows * TILE_ENTRIES // max(rows.nnz, 1))):
        tile = view_rows(rows, place)
        by_column = with_values(tile, np.arange(tile.nnz, dtype=np.int32)).tocsc()
        _add_upper(
            tile.indptr, tile.indices, tile.data, counts[place],
            by_column.indptr, by_column.indices, by_column.data, upper,
        )  # fmt: skip
    diagonal = upper.diagonal().copy()
    product = upper + upper.T
    np.fill_diagonal(product, diagonal)
    return product


def covariance_product(rows: Rows, counts: Array, vectors: Array, centres: Array) -> Array:
    """Return Σw·x(xᵀV − c), (d, b)."""
    images = np.empty(vectors.shape)
    # A few vectors at a time, over all the rows, are what the CPU's cache can hold.
    for some in tiles(len(centres), SIMD_WIDTH):
        scores = SparseFactors(vectors[:, some]).times(rows)
        scores -= centres[some]
        scores *= counts[:, None]
        sums = SparseSums(*vectors[:, some].shape)
        sums.add(rows, scores)
        images[:, some] = sums.total
    return images


@kernel
def _add_upper(
    indptr: Array,
    indices: Array,
    values: Array,
    counts: Array,
    column_starts: Array,
    column_rows: Array,
    column_entries: Array,
    upper: Array,
) -> None:
    # Column by column, so that all the writes of the inner loops go to one row of the result.
    for column in range(len(upper)):
        target = upper[column]
        for place in range(column_starts[column], column_starts[column + 1]):
            row, first = column_rows[place], np.uint64(column_entries[place])
            factor = counts[row] * values[first]
            for entry in range(first, np.uint64(indptr[row + 1])):
                target[np.uint32(indices[entry])] += factor * values[entry]

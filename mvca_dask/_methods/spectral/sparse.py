"""Sums over sparse rows, for which SciPy would build large intermediates."""

import numpy as np

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.tiles import runs, with_values

# The entries of a tile, which every column of the product reads again, stay in the CPU's cache.
TILE_ENTRIES = 2**17


def column_sums(rows: Rows, counts: Array, centre: Array) -> Array:
    """Return Σw, Σw(x − c) and Σw(x − c)² over each column's stored entries, (3, d)."""
    sums = np.zeros((len(centre), 4))
    sums[:, 3] = centre
    _add_powers(rows.indptr, rows.indices, rows.data, counts, sums)
    return sums.T[:3]


def add_lower_products(rows: Rows, counts: Array, lower: Array) -> None:
    """Add the lower triangle of Σw·xxᵀ, for rows whose entries are in order."""
    for place in runs(rows.indptr, TILE_ENTRIES):
        tile = view_rows(rows, place)
        by_column = with_values(tile, np.arange(tile.nnz, dtype=np.int32)).tocsc()
        _add_lower(
            tile.indptr, tile.indices, tile.data, counts[place],
            by_column.indptr, by_column.indices, by_column.data, lower,
        )  # fmt: skip


@kernel
def _add_powers(indptr: Array, indices: Array, values: Array, counts: Array, sums: Array) -> None:
    for row in range(len(counts)):
        count = counts[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = np.uint32(indices[entry])
            gap = values[entry] - sums[column, 3]
            sums[column, 0] += count
            sums[column, 1] += count * gap
            sums[column, 2] += count * gap * gap


@kernel
def _add_lower(
    indptr: Array,
    indices: Array,
    values: Array,
    counts: Array,
    column_starts: Array,
    column_rows: Array,
    column_entries: Array,
    lower: Array,
) -> None:
    # Column by column, so that all the writes of the inner loops go to one row of the result.
    for column in range(len(lower)):
        target = lower[column]
        for place in range(column_starts[column], column_starts[column + 1]):
            row, last = column_rows[place], np.uint64(column_entries[place])
            factor = counts[row] * values[last]
            for entry in range(np.uint64(indptr[row]), last + np.uint64(1)):
                target[np.uint32(indices[entry])] += factor * values[entry]

"""The compiled loops of columns.py, and Pearson residuals. Importing them imports numba."""

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.tiles import Csr


@kernel
def add_to_columns(
    indptr: Array,
    indices: Array | None,
    values: Array,
    order: Array,
    groups: Array,
    counts: Array,
    tables: Array,
    missing: Array,
) -> None:
    """Add the rows at `order` to their groups' tables. `ColumnSums` says what those hold."""
    for row in order:
        count, start, group = counts[row], np.uint64(indptr[row]), groups[row]
        for entry in range(start, np.uint64(indptr[row + 1])):
            column = np.uint32(entry - start) if indices is None else np.uint32(indices[entry])
            value, before = np.float64(values[entry]), tables[group, column, 0]
            if np.isnan(value):
                missing[group, column] += count
                continue
            if before == 0:
                tables[group, column, 3] = value
            weight, gap = before + count, value - tables[group, column, 3]
            first = tables[group, column, 1] + count * gap
            second = tables[group, column, 2] + count * gap * gap
            if first * first > 0.99 * weight * second:
                # The centre is ten deviations from the mean, so move it there.
                tables[group, column, 3] += first / weight
                first, second = 0.0, second - first * first / weight
            tables[group, column, 0] = weight
            tables[group, column, 1], tables[group, column, 2] = first, second
            if tables.shape[2] > 4:
                tables[group, column, 4] += value != 0
                tables[group, column, 5] = min(tables[group, column, 5], value)
                tables[group, column, 6] = max(tables[group, column, 6], value)


@kernel
def renumber(rows: Csr, places: Array, ends: Array, new_indices: Array, new_values: Array) -> None:
    """Copy each entry to column places[its column], or drop it if that is −1. `ends` is indptr."""
    (indptr, indices, values), count = rows, np.uint64(0)
    for row in range(1, len(indptr)):
        for entry in range(np.uint64(indptr[row - 1]), np.uint64(indptr[row])):
            place = places[np.uint32(indices[entry])]
            # Always write, and let the next entry overwrite a dropped one. That avoids a branch.
            new_indices[count], new_values[count] = place, values[entry]
            count += np.uint64(place >= 0)
        ends[row] = count


@kernel
def pearson_residuals(rows: Array, shares: Array, theta: float, limit: float, out: Array) -> None:
    """Fill `out` with (x − μ)/√(μ + μ²/θ), within ±`limit`. It is 0 where x and μ are.

    The expected count μ is the row's total times the column's share of all the counts.
    """
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(shares)):
            total += rows[row, column]
        for column in range(len(shares)):
            expected = total * shares[column]
            deviation = np.sqrt(expected * (1 + expected * (1 / theta)) + 1e-300)
            out[row, column] = min(max((rows[row, column] - expected) / deviation, -limit), limit)

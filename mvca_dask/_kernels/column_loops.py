"""The compiled loops of columns.py, and Pearson residuals. Importing them imports numba."""

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.simd import prefetch
from mvca_dask._kernels.tiles import Csr

#: The sums of many groups outgrow the CPU's cache, so they are fetched this many entries ahead.
#: That halves the time for 100 groups of single cells.
AHEAD = np.uint64(32)


@kernel
def add_to_columns(
    indptr: Array,
    indices: Array | None,
    values: Array,
    order: Array | None,
    groups: Array | None,
    counts: Array,
    table: Array,
    missing: Array,
    weights: Array,
) -> None:
    """Add the rows, in this order, to their groups' sums. `ColumnSums` says what those are."""
    n_columns = np.uint64(len(table) // len(weights))
    for place in range(len(counts)):
        row = np.uint64(place) if order is None else np.uint64(order[place])
        group = np.uint64(0) if groups is None else np.uint64(groups[row])
        start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + np.uint64(1)])
        count, base = counts[row], group * n_columns
        if count == 0:
            continue
        for entry in range(start, stop):
            at = base + (np.uint32(entry - start) if indices is None else np.uint32(indices[entry]))
            if groups is not None and indices is not None:
                coming = indices[min(entry + AHEAD, stop - np.uint64(1))]
                prefetch(table, np.intp(base + np.uint32(coming)), 0)
            value = np.float64(values[entry])
            gap = value - table[at, 3]
            if np.isnan(gap):
                if np.isnan(value):
                    missing[at] += count
                    continue
                table[at, 3] = value  # A column's first value is its first centre.
                gap = value - table[at, 3]
            table[at, 0] += count
            table[at, 1] += count * gap
            table[at, 2] += count * gap * gap
            if table.shape[1] > 4:
                table[at, 4] += value != 0
                table[at, 5], table[at, 6] = min(table[at, 5], value), max(table[at, 6], value)
        weights[group, 0] += count
        weights[group, 1] += count * count
        weights[group, 2] += count * (stop - start)
        # Move the centres to the means whenever the entries' weight has grown 16-fold, but not so
        # early that it would cost more than adding them did.
        if weights[group, 2] > 16 * max(weights[group, 3], count * n_columns):
            weights[group, 3] = weights[group, 2]
            for own in range(base, base + n_columns):
                shift = table[own, 1] / table[own, 0] if table[own, 0] else 0.0
                table[own, 3] += shift
                table[own, 1], table[own, 2] = 0.0, table[own, 2] - shift * table[own, 1]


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
    """Fill `out` with (x − μ)/√(μ + μ²/θ), within ±`limit`. It is 0 where μ is.

    The expected count μ is the row's total times the column's share of all the counts.
    """
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(shares)):
            total += rows[row, column]
        for column in range(len(shares)):
            expected = total * shares[column]
            deviation = np.sqrt(expected * (1 + expected * (1 / theta)))
            residual = min(max((rows[row, column] - expected) / deviation, -limit), limit)
            out[row, column] = residual if expected > 0 else 0.0

"""Choosing columns, and summing each one up."""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.compiled import Csr, for_kernel, inlined, kernel, read_only

#: What `tally` keeps of a column. The sums are about its first value, so that they do not cancel.
FIRST, COUNT, SUM, SQUARES, NONZERO, LEAST, MOST, MISSING = range(8)


def renumbered(rows: Rows, columns: Array) -> Rows:
    """Return distinct columns of CSR rows, with no entry where one is −1. Nothing is sorted."""
    places = np.full(rows.shape[1], -1, np.int32)
    places[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
    ends = np.zeros(len(rows.indptr), rows.indptr.dtype)
    indices, values = np.empty(rows.nnz + 1, ends.dtype), np.empty(rows.nnz + 1, rows.dtype)
    _renumber(for_kernel(rows), places, ends, indices, values)
    # SciPy copies what is left of these arrays if that is under half of them.
    kept = slice(ends[-1])
    return sp.csr_array((values[kept], indices[kept], ends), (rows.shape[0], len(columns)))


def tally(rows: Rows, values: Array | None = None) -> Array:
    """Return (8, d) facts about the stored values, or about others in their places."""
    facts = np.zeros((rows.shape[1], 8))
    facts[:, LEAST], facts[:, MOST] = np.inf, -np.inf
    if sp.issparse(rows):
        given = rows.data if values is None else values
        _tally_entries(read_only(rows.indices), read_only(given), facts)
    else:
        _tally_rows(read_only(rows if values is None else values), facts)
    return facts.T


@kernel
def _renumber(
    rows: Csr,
    places: Array,
    ends: Array,
    new_indices: Array,
    new_values: Array,
) -> None:
    (indptr, indices, values), count = rows, np.uint64(0)
    for row in range(1, len(indptr)):
        for entry in range(np.uint64(indptr[row - 1]), np.uint64(indptr[row])):
            place = places[np.uint32(indices[entry])]
            new_indices[count], new_values[count] = place, values[entry]
            count += np.uint64(place >= 0)
        ends[row] = count


@inlined
def _add(value: float, facts: Array, column: np.uint32) -> None:
    if value != value:
        facts[column, MISSING] += 1
        return
    first = facts[column, FIRST] if facts[column, COUNT] else value
    facts[column, FIRST] = first
    facts[column, COUNT] += 1
    facts[column, SUM] += value - first
    facts[column, SQUARES] += (value - first) ** 2
    facts[column, NONZERO] += value != 0
    facts[column, LEAST] = min(facts[column, LEAST], value)
    facts[column, MOST] = max(facts[column, MOST], value)


@kernel
def _tally_entries(indices: Array, values: Array, facts: Array) -> None:
    for entry in range(len(values)):
        _add(np.float64(values[entry]), facts, np.uint32(indices[entry]))


@kernel
def _tally_rows(rows: Array, facts: Array) -> None:
    for row in range(len(rows)):
        for column in range(len(facts)):
            _add(np.float64(rows[row, column]), facts, np.uint32(column))

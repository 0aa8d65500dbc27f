"""Each cluster's sum of offsets from its centre, Σw(x − c), for the rows of one label each."""

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.layouts import Csr, KernelRows, by_layout, for_kernel, read_only
from mvca_dask._methods.cluster.packed import Packed, direct_distance


def add_by_label(
    block: Block, labels: Array, packed: Packed, weights: Array, offsets: Array, costs: Array
) -> None:
    """Add to each cluster's Σw and Σw(x − c), and fill `costs` with the squared distances.

    Sparse rows are added as they are. `take_centres` subtracts Σw·c from their sums afterwards.
    """
    rows, counts = for_kernel(block.rows), read_only(block.counts)
    # A wide cluster's centre and sums stay in the CPU's cache only if its rows come together.
    order = np.argsort(labels, kind="stable") if sp.issparse(block.rows) else np.arange(len(block))
    _add_by_label(rows, order, counts, labels, packed, weights, offsets, costs)


def own_distances(block: Block, labels: Array, packed: Packed) -> Array:
    """Return each row's squared distance from the centre that its label names."""
    distances = np.empty(len(block))
    _measure(for_kernel(block.rows), labels, packed, distances)
    return distances


def _join_dense(
    rows: Array, row: int, weight: float, packed: Packed, centre: int, sums: Array
) -> float:
    cost = 0.0
    for column in range(rows.shape[1]):
        difference = rows[row, column] - packed.centres[centre, column]
        sums[centre, column] += weight * difference
        cost += difference * difference
    return cost


def _join_sparse(
    rows: Csr, row: int, weight: float, packed: Packed, centre: int, sums: Array
) -> float:
    for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
        sums[centre, np.uint64(rows.indices[entry])] += weight * rows.data[entry]
    return float(direct_distance(rows, row, packed.centres, packed.lengths, centre))


#: ``join(rows, row, weight, packed, centre, sums)`` adds a row's offset from a centre to
#: `sums[centre]`, and returns its squared length. A sparse row is added as it is.
join = by_layout(_join_dense, _join_sparse)


@kernel
def _add_by_label(
    rows: KernelRows,
    order: Array,
    counts: Array,
    labels: Array,
    packed: Packed,
    weights: Array,
    sums: Array,
    costs: Array,
) -> None:
    for row in order:
        label = np.uint32(labels[row])
        weights[label] += counts[row]
        costs[row] = join(rows, row, counts[row], packed, label, sums) if counts[row] else 0


@kernel
def _measure(rows: KernelRows, labels: Array, packed: Packed, distances: Array) -> None:
    for row in range(len(labels)):
        label = np.uint32(labels[row])
        distances[row] = direct_distance(rows, row, packed.centres, packed.lengths, label)


@kernel
def take_centres(centres: Array, weights: Array, sums: Array) -> None:
    for cluster in range(len(sums)):
        for column in range(sums.shape[1]):
            sums[cluster, column] -= weights[cluster] * centres[cluster, column]

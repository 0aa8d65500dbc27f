"""Each cluster's sum of offsets from its centre, Σw(x − c), for the rows of one label each."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block
from mvca_dask._kernels.compiled import kernel
from mvca_dask._kernels.layouts import Csr, KernelRows, by_layout, for_kernel, read_only
from mvca_dask._methods.cluster.packed import Packed, direct_distance


@dataclass
class Offsets:
    """Some rows of a (k, d) array whose others are zero.

    A block with fewer rows than there are clusters would otherwise be dwarfed by its summary.
    """

    k: int
    clusters: Array
    values: Array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if len(self.clusters) == self.k:
            return np.array(self.values, dtype, copy=copy)
        whole = np.zeros((self.k, self.values.shape[1]), dtype)
        whole[self.clusters] = self.values
        return whole

    def __iadd__(self, other: "Offsets | Array") -> Self:
        if isinstance(other, np.ndarray):
            other = Offsets(self.k, np.arange(self.k), other)
        self.values, self.clusters = np.asarray(self), np.arange(self.k)
        _add_rows(other.values, other.clusters, 1.0, self.values)
        return self

    def __add__(self, other: "Offsets | Array") -> "Offsets":
        total = Offsets(self.k, np.arange(self.k), np.array(self))
        total += other
        return total


def sum_by_label(block: Block, labels: Array, packed: Packed, costs: Array) -> tuple[Array, Any]:
    """Return each cluster's Σw and Σw(x − c), and fill `costs` with the squared distances."""
    k, n_columns = packed.centres.shape
    weights = np.bincount(labels, block.counts, k)
    clusters = np.flatnonzero(weights)
    slots = np.zeros(k, np.int64)
    slots[clusters] = np.arange(len(clusters))
    values = np.zeros((len(clusters), n_columns))
    _sum_by_label(
        for_kernel(block.rows), read_only(block.counts), labels, slots, packed, values, costs
    )
    if sp.issparse(block.rows):
        _take_centres(packed.centres, clusters, weights, values)
    return weights, Offsets(k, clusters, values)


def _join_dense(
    rows: Array, row: int, weight: float, packed: Packed, centre: int, sums: Array, slot: int
) -> float:
    cost = 0.0
    for column in range(rows.shape[1]):
        difference = rows[row, column] - packed.centres[centre, column]
        sums[slot, column] += weight * difference
        cost += difference * difference
    return cost


def _join_sparse(
    rows: Csr, row: int, weight: float, packed: Packed, centre: int, sums: Array, slot: int
) -> float:
    for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
        sums[slot, np.uint64(rows.indices[entry])] += weight * rows.data[entry]
    return float(direct_distance(rows, row, packed.centres, packed.lengths, centre))


#: ``join(rows, row, weight, packed, centre, sums, slot)`` adds a row's offset from a centre to
#: `sums[slot]`, and returns its squared length. A sparse row is added as it is.
join = by_layout(_join_dense, _join_sparse)


@kernel
def _sum_by_label(
    rows: KernelRows,
    counts: Array,
    labels: Array,
    slots: Array,
    packed: Packed,
    sums: Array,
    costs: Array,
) -> None:
    for row in range(len(labels)):
        label = np.uint32(labels[row])
        costs[row] = (
            join(rows, row, counts[row], packed, label, sums, slots[label]) if counts[row] else 0
        )


@kernel
def _take_centres(centres: Array, clusters: Array, weights: Array, sums: Array) -> None:
    for slot, cluster in enumerate(clusters):
        for column in range(sums.shape[1]):
            sums[slot, column] -= weights[cluster] * centres[cluster, column]


@kernel
def _add_rows(values: Array, places: Array, factor: float, total: Array) -> None:
    for row, place in enumerate(places):
        for column in range(total.shape[1]):
            total[place, column] += factor * values[row, column]

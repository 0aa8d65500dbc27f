"""k-means by Lloyd's iteration. Under the cosine metric, rows and centres have unit length.

From pass to pass a block keeps Hamerly's bounds on each row's distances, which show most rows to
have kept their centre, so that those are skipped. The labels are always those that direct float64
distances would give, whatever the precision of the products.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, Rows, State, view_rows
from mvca_dask._core.passes import Accumulator, Context, Needs, Solver
from mvca_dask._kernels import tiles
from mvca_dask._kernels.compiled import by_layout, inlined, kernel
from mvca_dask._kernels.simd import if_less, store
from mvca_dask._kernels.tiles import Csr, KernelRows, for_kernel, read_only, tile_rows
from mvca_dask._methods.cluster import growth, packed
from mvca_dask._methods.cluster.centres import MANY_VALUES, CentreMethod
from mvca_dask._methods.cluster.packed import SIMD_WIDTH, Centres, Packed, TileArrays, load
from mvca_dask._solvers.method import Stopping, Totals

# A block keeps sums of its own if it has this many rows a cluster. The sums are then small beside
# the rows, and a row that keeps its centre is not read at all.
ROWS_TO_KEEP_SUMS = 64
# Kept sums whose cost has shrunk by this factor have lost too many digits, and are made anew.
MOST_SHRINKAGE = 1e-4


@dataclass(frozen=True)
class KMeansMethod(CentreMethod):
    def needs(self, n_columns: int) -> Needs:
        usual = super().needs(n_columns)
        centres = usual.summary
        if centres <= MANY_VALUES * 8:
            return replace(usual, task=usual.task - 3 * centres, accumulates=True)
        # The threads share the centres and their packed layout. The driver also keeps the centres
        # from before momentum was added, and holds two sets more while it updates them.
        shared = 13 * centres // 8
        return replace(
            usual,
            task=tiles.SCRATCH_BYTES + 56 * n_columns + 64 * self.n_clusters + centres,
            driver=shared + centres,
            shared=shared,
            accumulates=True,
            peak=4 * centres,
        )

    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        return _Lloyd(packed.as_centres(model["centres"]), costs)

    def refine(
        self, model: State, sample: Block, whole: bool, stopping: Stopping
    ) -> tuple[State, list[float], bool]:
        if self.seeding != "growth":
            return model, [], False
        return {"centres": growth.polish(sample, model["centres"], self.cosine)}, [], not whole

    def update(self, model: State, totals: Totals) -> State:
        return self._model(self._means(model, totals))

    def extrapolate(self, model: State, before: State, momentum: float) -> State | None:
        if self.seeding != "growth":
            return None
        centres = model["centres"] - before["centres"]
        centres *= momentum
        centres += model["centres"]
        return self._model(centres)

    def advance(self, model: State, totals: Totals, context: Context) -> Solver[State]:
        weights = totals.sums["weights"].copy()
        empty = np.flatnonzero(weights == 0)
        if not len(empty) or totals.objective == 0:
            return self.update(model, totals)
        # An empty cluster takes over the row that is farthest from its centre.
        worst = (yield from self.evaluate(model, "finding the worst rows", len(empty))).worst
        assert worst is not None
        far = worst.block
        owners, distances, _ = packed.two_nearest(far.rows, model["centres"])
        centres = self._means(model, totals)
        for place in range(len(far)):
            cluster, owner, count = empty[place], owners[place], far.counts[place]
            if distances[place] > 0 and weights[owner] > count * (1 + 1e-9) > 0:
                centres[cluster] = tiles.dense(far.rows[place : place + 1])[0]
                weights[owner] -= count
                centres[owner] -= count / weights[owner] * (centres[cluster] - centres[owner])
        return self._model(centres)

    def _model(self, centres: Array) -> State:
        if self.cosine:
            lengths = np.sqrt(np.vecdot(centres, centres))
            centres /= np.where(lengths > 0, lengths, 1)[:, None]
        return {"centres": centres}


class _Lloyd:
    """One task's Σw, Σw(x − c) and Σw‖x − c‖² over the rows nearest to each centre c."""

    def __init__(self, centres: Centres, costs: list[Array] | None) -> None:
        self._centres, self._costs, self._is_first = centres, costs, True
        self._weights, self._objective = np.zeros(len(centres)), 0.0
        self._offsets, self._sparse = np.zeros(centres.values.shape), False

    def add(self, block: Block) -> None:
        centres, k, rows = self._centres, len(self._centres), block.rows
        self._sparse = sp.issparse(rows)
        keeps_sums = not self._sparse and len(block) >= ROWS_TO_KEEP_SUMS * k
        memo, key = block.memo, f"lloyd-{k}"
        state = memo.take(key) if memo else None
        if keeps_sums and self._costs is not None:
            state = None  # The costs come from the upper bounds, which are tight only when new.
        if state is not None:
            state.assign(rows, block.weights, centres)
        if state is None or not state.accurate:
            state = Assignment(len(block), centres, keeps_sums=keeps_sums)
            state.assign(rows, block.weights, centres)
        if keeps_sums:
            self._weights += state.sums.weights
            self._offsets += state.sums.offsets
            self._objective += state.sums.costs.sum()
        else:
            costs = self.add_labelled(block, state.bounds.labels)
        if self._costs is not None:
            self._costs.append(np.square(state.bounds.upper) if keeps_sums else costs)
        # Bounds keep the centres that they were found for in memory. The first block pays for it.
        if memo and centres.values.size <= max(MANY_VALUES, rows.size):
            nbytes = 20 * len(block) + state.sums.offsets.nbytes
            memo.put(key, state, nbytes + centres.values.nbytes * self._is_first)
        self._is_first = False

    def add_labelled(self, block: Block, labels: Array) -> Array:
        """Add every row to the sums of its cluster, and return the squared distances."""
        rows, counts, costs = for_kernel(block.rows), read_only(block.counts), np.empty(len(block))
        layout = self._centres.packed_for(block.rows, np.int16)
        # A wide cluster's centre and sums stay in the CPU's cache only if its rows come together.
        order = np.argsort(labels, kind="stable") if self._sparse else np.arange(len(block))
        _add_by_label(rows, order, counts, labels, layout, self._weights, self._offsets, costs)
        self._objective += float(counts @ costs)
        return costs

    def summary(self) -> Totals:
        if self._sparse:  # Sparse rows were summed as Σwx, to keep them sparse.
            for cluster, centre in enumerate(self._centres.values):
                self._offsets[cluster] -= self._weights[cluster] * centre
        return Totals(float(self._objective), {"weights": self._weights, "offsets": self._offsets})


def _join_dense(
    rows: Array, row: int, weight: float, layout: Packed, centre: int, sums: Array
) -> float:
    cost = 0.0
    for column in range(rows.shape[1]):
        difference = rows[row, column] - layout.centres[centre, column]
        sums[centre, column] += weight * difference
        cost += difference * difference
    return cost


def _join_sparse(
    rows: Csr, row: int, weight: float, layout: Packed, centre: int, sums: Array
) -> float:
    for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
        sums[centre, np.uint64(rows.indices[entry])] += weight * rows.data[entry]
    return float(packed.direct_distance(rows, row, layout.centres, layout.lengths, centre))


#: ``_join(rows, row, weight, layout, centre, sums)`` adds a row's offset from a centre to
#: `sums[centre]`, and returns its squared length. A sparse row is added as it is.
_join = by_layout(_join_dense, _join_sparse)


@kernel
def _add_by_label(
    rows: KernelRows,
    order: Array,
    counts: Array,
    labels: Array,
    layout: Packed,
    weights: Array,
    sums: Array,
    costs: Array,
) -> None:
    for row in order:
        label = np.uint32(labels[row])
        weights[label] += counts[row]
        costs[row] = _join(rows, row, counts[row], layout, label, sums) if counts[row] else 0


class Bounds(NamedTuple):
    labels: Array
    #: At least the distance to the row's own centre, and at most that to any other.
    upper: Array
    lower: Array


class ClusterSums(NamedTuple):
    """For each cluster: its rows that count, Σw, Σw(x − c) and Σw‖x − c‖²."""

    members: Array
    weights: Array
    offsets: Array
    costs: Array


class Assignment:
    """The labels of a block's rows and, if it `keeps_sums`, each cluster's sums."""

    def __init__(self, n_rows: int, centres: Centres, *, keeps_sums: bool) -> None:
        self._centres = centres.values
        self.bounds = Bounds(np.full(n_rows, -1, np.int32), np.empty(n_rows), np.empty(n_rows))
        k = len(centres) * keeps_sums
        offsets = np.zeros((k, centres.values.shape[1]))
        self.sums = ClusterSums(np.zeros(k, np.int64), np.zeros(k), offsets, np.zeros(k))
        self._peak_cost = 0.0

    @property
    def accurate(self) -> bool:
        return bool(self.sums.costs.sum() >= MOST_SHRINKAGE * self._peak_cost)

    def assign(self, rows: Rows, weights: Array | None, centres: Centres) -> None:
        """Bring the labels and sums up to date with new centres."""
        sums, before = self.sums, self._centres
        self._centres = centres.values
        # The rows whose label may have changed, which at first is all of them.
        stale = np.arange(len(self.bounds.labels))
        if self.bounds.labels[0] >= 0:
            steps = centres.values - before
            squares = np.vecdot(steps, steps)
            stale = stale[: _loosen(self.bounds, np.sqrt(squares), stale)]
            if len(sums.weights):
                # ‖x − c − s‖² = ‖x − c‖² + ‖s‖² − 2s·(x − c), for a centre that moves by s.
                sums.costs[:] += sums.weights * squares
                self._peak_cost = max(self._peak_cost, sums.costs.sum())
                sums.costs[:] -= 2 * np.vecdot(steps, sums.offsets)
                sums.offsets[:] -= sums.weights[:, None] * steps
        counts = read_only(np.empty(0) if weights is None else weights)
        # Each layout takes over the rows that are left when the one before gives up.
        for layout in centres.layouts_for(rows):
            work, error = packed.tile_arrays(layout), packed.rounding_error(layout)
            found = np.empty((3, SIMD_WIDTH), work.tile.dtype)
            n_done = _assign(
                for_kernel(rows), stale, counts, layout, work, error, found, self.bounds, sums
            )
            if not len(stale := stale[n_done:]):
                break
        if not sums.members.all():
            for array in sums:
                array[sums.members == 0] = 0


@kernel
def _loosen(bounds: Bounds, moves: Array, stale: Array) -> int:
    """Widen the bounds by the centres' moves. List and count the rows whose bounds now cross."""
    most = second = 0.0
    for move in moves:
        most, second = max(most, move), max(second, min(most, move))
    labels, upper, lower = bounds
    n_stale = 0
    for row in range(len(labels)):
        move = moves[np.uint32(labels[row])]
        upper[row] += move
        lower[row] -= second if move == most else most
        stale[np.uint64(n_stale)] = row
        n_stale += upper[row] >= lower[row]
    return n_stale


@inlined
def _two_smallest(layout: Packed, work: TileArrays, start: int, error: float, found: Array) -> None:
    """Fill `found`, (3, SIMD_WIDTH): nearest centre, and lower bounds on two least distances."""
    squares = load(work.squares, 0, start) * (1 - error)
    label, best, second = if_less(0, 1, 0, squares), squares + np.inf, squares + np.inf
    for centre in range(len(layout.squares)):
        score = layout.squares[centre] * (1 - error) - 2 * load(work.products, centre, start)
        loser = if_less(score, best, best, score)
        second = if_less(loser, second, loser, second)
        label = if_less(score, best, centre, label)
        best = if_less(score, best, score, best)
    store(found, 0, 0, label)
    store(found, 1, 0, best + squares)
    store(found, 2, 0, second + squares)


@kernel
def _assign(
    rows: KernelRows,
    stale: Array,
    counts: Array,
    layout: Packed,
    work: TileArrays,
    error: float,
    found: Array,
    bounds: Bounds,
    sums: ClusterSums,
) -> int:
    """Label the `stale` rows, and update their bounds and the sums. Return how many are done.

    That is all of them, unless rough products leave too many that need direct distances. `error`
    bounds that of a distance from a product, as a share of ‖x‖² + ‖c‖².
    """
    centres, lengths = layout.centres, layout.lengths
    place, n_measured = len(work.tile) - 1, 0
    # Measuring one centre takes as long as a rounded product with 16 of them does.
    most_measured = len(layout.squares) / (32 if len(layout.axes) else 16)
    is_rough = len(layout.pairs) + len(layout.axes) > 0
    for position in range(len(stale)):
        place = place + 1 if place + 1 < len(work.tile) else 0
        row, within = np.uint64(stale[position]), place % SIMD_WIDTH
        if place == 0:
            if is_rough and n_measured > (position + 256) * most_measured:
                return position
            packed.fill(rows, stale, position, layout, work)
        if within == 0:
            _two_smallest(layout, work, place, error, found)
        # `own` is at least the distance to centre `new`, and `other` at most that to any other.
        old, new, square = bounds.labels[row], int(found[0, within]), work.squares[0, place]
        own = found[1, within] + 2 * error * (square + layout.squares[new])
        if len(layout.axes):
            own += 4 * layout.factors[new, -1] * work.projected[-1, place]
        other: Any = np.float64(found[2, within])
        if not other > own:
            own = packed.direct_distance(rows, row, centres, lengths, new)
            n_measured += 1
        if not other > own:
            # Too close to call: measure every centre that may be the nearest.
            first, other = new, np.inf
            for centre in range(len(layout.squares)):
                if centre == first:
                    continue
                distance = (square + layout.squares[centre]) * (1 - error)
                distance -= 2 * work.products[centre, place]
                if not distance > own:
                    distance = packed.direct_distance(rows, row, centres, lengths, centre)
                    n_measured += 1
                if distance < own or (distance == own and centre < new):
                    new, own, other = centre, distance, own
                elif distance < other:
                    other = distance
        bounds.labels[row] = new
        bounds.upper[row], bounds.lower[row] = math.sqrt(own), math.sqrt(other)
        count = counts[row] if len(counts) else 1.0
        if old == new or count == 0 or not len(sums.weights):
            continue
        # The row leaves one cluster's sums, unless it had none, and joins the other's.
        for sign in range(1 if old < 0 else -1, 2, 2):
            cluster, weight = np.uint32(old if sign < 0 else new), sign * count
            cost = _join(rows, row, weight, layout, cluster, sums.offsets)
            sums.members[cluster] += sign
            sums.weights[cluster] += weight
            sums.costs[cluster] += weight * cost
    return len(stale)


def nearest_labels(centres: Centres, block: Block) -> Array:
    """Return each row's nearest centre, using any bounds that the last pass left."""
    state = block.memo.take(f"lloyd-{len(centres)}") if block.memo else None
    state = state or Assignment(len(block), centres, keeps_sums=False)
    # With no weight on any row, the sums cost nothing.
    state.assign(block.rows, np.zeros(len(block)), centres)
    return state.bounds.labels


def distances_to(centres: Centres, block: Block) -> Array:
    return np.sqrt(packed.squared_distances(block.rows, centres), order="C")


def on_unit_sphere(block: Block, counted: Array | None = None) -> Block:
    """Scale rows to unit length. A row of zeros has no angle, and gets a weight of zero.

    So does a row that is zero in the `counted` columns, or its other columns would be magnified.
    """
    rows = block.rows
    if counted is not None:
        kept = abs(rows) @ counted > 0
        if sp.issparse(rows):
            rows = tiles.with_values(rows, rows.data * kept.repeat(np.diff(rows.indptr)))
        else:
            rows = rows * kept[:, None]
    filled = rows.count_nonzero(axis=1) > 0 if sp.issparse(rows) else rows.any(axis=1)
    weights = block.weights if filled.all() else filled * block.counts
    return replace(block, rows=tiles.unit_rows(rows), weights=weights)


#: Squared distances and the rows' indices, each (k, n), nearest first.
Nearest = tuple[Array, Array]


def nearest_rows(centres: Centres, count: int, block: Block) -> Nearest:
    """Return the `count` rows nearest to each centre, of those that have any weight."""
    found = np.empty((len(centres), 0)), np.empty((len(centres), 0), np.int64)
    counts = block.counts
    for place in tiles.tiles(len(block), tile_rows(8 * len(centres), count)):
        distances = packed.squared_distances(view_rows(block.rows, place), centres).T
        distances[:, counts[place] == 0] = np.inf
        index = np.arange(place.start, place.stop) + block.start
        if found[0].shape[1] == count:
            # Most rows beat none of those so far.
            contenders = (distances < found[0][:, -1:]).any(axis=0)
            distances, index = distances[:, contenders], index[contenders]
        found = merge_nearest(count, found, (distances, np.broadcast_to(index, distances.shape)))
    return found


def merge_nearest(count: int, first: Nearest, second: Nearest) -> Nearest:
    """Keep the `count` nearest of both. Of two rows that are as near, the earlier comes first."""
    distances, rows = (np.hstack(pair) for pair in zip(first, second, strict=True))
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(rows, order, 1)


def labels_and_distances(centres: Centres, block: Block) -> Array:
    """Return (n, 2): each row's label and distance. That is NaN for a row of weight zero."""
    labels = nearest_labels(centres, block)
    costs = _Lloyd(centres, None).add_labelled(block, labels)
    return np.column_stack([labels, np.where(block.counts > 0, np.sqrt(costs), np.nan)])

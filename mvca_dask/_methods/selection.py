"""Choosing k: criteria for models that have converged on a sample, gathered in one pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Block, State
from mvca_dask._kernels.tiles import dense, tiles
from mvca_dask._methods.cluster.packed import squared_distances, two_nearest
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.scoring import FactorSums, Scorer
from mvca_dask._solvers.old_method import Method
from mvca_dask._solvers.sampling import uniform_by_index

HELD_OUT_ROWS = 0.25
N_FOLDS = 5
# With more held-out rows than this, each hides one fold of its columns, not each fold in turn.
MANY_ROWS = 20_000
SILHOUETTE_ROWS = 2000
LEAST_BEND = 0.05
# Of held-out errors this close to the least, the one with the fewest components wins.
CLOSE_ENOUGH = 1.01
# An elbow in the held-out error must bend this much. Samson's and Reuters' bend by under 0.15.
CLEAR_BEND = 0.3


def cluster_sums(method: Method, model: State, block: Block) -> Array:
    """Return the weight, the objective and, for fuzzy c-means, Σu²."""
    totals = method.summarise(model, replace(block, memo=None))
    return np.array([block.counts.sum(), totals.objective, totals.sums.get("sharpness", 0.0)])


def is_held_out(index: Array, seed: int) -> Array:
    return uniform_by_index(index, seed) <= HELD_OUT_ROWS


def held_out_sums(method: Alternating, H: Array, seed: int, n_rows: int, block: Block) -> Array:
    """Return the weight of the held-out rows, and the loss on entries that no fit has seen.

    This is Owen and Perry's bi-cross-validation. H was fitted without these rows, and each row's
    W is solved without the columns on which it is then judged.
    """
    objective = method.objective
    weights = np.ones(H.shape[1]) if objective.feature_weight is None else objective.feature_weight
    counted = np.flatnonzero(weights)
    folds = np.full(len(weights), -1)
    folds[counted] = np.random.default_rng(seed).permutation(len(counted)) % N_FOLDS
    index = np.arange(block.start, block.stop)
    held = is_held_out(index, seed)
    one_fold_each = n_rows * HELD_OUT_ROWS > MANY_ROWS
    loss = 0.0
    for fold in range(min(N_FOLDS, len(counted))):
        rows = block.take(np.flatnonzero(held & ((index % N_FOLDS == fold) | (not one_fold_each))))
        if len(rows):
            seen, hidden = (
                replace(objective, feature_weight=weights * part)
                for part in (folds != fold, folds == fold)
            )
            sweep = FactorSums(hidden, H)
            sweep.add(rows, given=Scorer(seen, H)(rows))
            loss += sweep.summary().sums["error"]
    return np.array([block.counts[held].sum(), loss * (N_FOLDS if one_fold_each else 1)])


def silhouette(sample: Block, centres: Array, rng: np.random.Generator) -> float:
    """Return the mean silhouette of some rows of the sample, or NaN for a single cluster."""
    some = sample.take(np.sort(rng.permutation(len(sample))[:SILHOUETTE_ROWS]))
    labels, counts = two_nearest(some.rows, centres)[0], some.counts
    # Clusters with none of these rows take no part, however many they are.
    labels = np.unique(labels, return_inverse=True)[1]
    members = sp.csr_array((counts, (np.arange(len(some)), labels)))
    sizes = members.sum(axis=0)
    if np.count_nonzero(sizes) < 2:
        return float("nan")
    sums = np.zeros(members.shape)
    for place in tiles(len(some), max(1, min(128, 2**18 // centres.shape[1]))):
        sums += np.sqrt(squared_distances(some.rows, dense(some.rows[place]))) @ members[place]
    own = np.arange(len(some)), labels
    others = sizes[labels] - counts
    inside = sums[own] / np.where(others > 0, others, 1)
    means = np.where(sizes > 0, sums / np.where(sizes > 0, sizes, 1), np.inf)
    means[own] = np.inf
    outside = means.min(axis=1)
    widths = (outside - inside) / np.maximum(np.maximum(inside, outside), np.finfo(float).tiny)
    return float(np.average(widths * (others > 0), weights=counts))


def xie_beni(mean_objective: float, centres: Array) -> float:
    """Return the clusters' spread over their least separation, or NaN for a single cluster."""
    separation = float(two_nearest(centres, centres)[2].min())
    if len(centres) == 1:
        return float("nan")
    return mean_objective / separation if separation else float("inf")


def bends(ks: Sequence[int], left_over: Array, eligible: Sequence[int]) -> Array:
    """Return how much more slowly what is left over falls after each k, on a log scale."""
    floor = max(1e-12 * left_over.max(), np.finfo(float).tiny)
    slopes = np.diff(np.log(np.maximum(left_over, floor))) / np.diff(ks)
    found = dict(zip(ks[1:-1], np.diff(slopes), strict=True))
    return np.array([found.get(k, -np.inf) for k in eligible])


def is_sharp(bends: Array) -> bool:
    """Whether one bend is real, and well ahead of the others."""
    *_, second, first = np.sort(np.append(bends, 0))
    return bool(first > max(LEAST_BEND, 1.5 * second))


def enough_factors(ks: list[int], errors: Array, rank: int) -> int | None:
    """Return the k that leaves only noise, given how many centred axes stand above it.

    Sources whose shares sum to 1 are one more than those axes. If every k leaves more than noise,
    as on most real data, only a clear elbow names one.
    """
    # On data with no noise, every k that is large enough errs by what the solver leaves.
    enough = int((errors <= CLOSE_ENOUGH * errors.min() + 1e-3 * errors.max()).argmax())
    if ks[enough] >= rank:
        return ks[enough]
    # Where noise is most of the error, as in sparse counts, a real source gains less than 1%.
    if (least := ks[errors.argmin()]) in (rank, rank + 1):
        return int(least)
    found = bends(ks, np.minimum.accumulate(errors), ks)
    k = ks[found.argmax()]
    # Two sources span the first axis, which dominates whatever follows it.
    return int(k) if k > 2 and found.max() > CLEAR_BEND and is_sharp(found) else None


def shared_span(first: Array, second: Array) -> float:
    """Return the mean squared cosine of the angles between the spans of two sets of columns."""
    bases = [np.linalg.qr(scores)[0] for scores in (first, second)]
    return float(np.square(bases[0].T @ bases[1]).sum() / first.shape[1])

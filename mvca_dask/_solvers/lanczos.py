"""The basis of a block Lanczos iteration, for any symmetric operator C.

The basis has orthonormal rows: V, which C has multiplied, and then P, which wait for it. They
keep the relation VC = HV + BᵀP, so the images VC need not be stored, and the residual of a Ritz
vector yV has the length of By.

The rows may be float32. Their inner products are then added up in float64, and the relation holds
to float32's rounding of the largest eigenvalue.

Sweeps of the basis go by strips of columns on the engine's threads. BLAS's own would spin through
the next pass.
"""

import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array
from mvca_dask._core.passes import Solver, each
from mvca_dask._kernels.tiles import tiles

# What is left of a unit row after a projection is rounding if it is shorter than so many epsilons.
LOST = 45
# Unit rows whose Gram matrix has no smaller eigenvalue than this become orthonormal in one round:
# to 1e-13 in float64, and to about its rounding in float32. The key is the size of a value.
INDEPENDENT = {8: 1e-3, 4: 0.1}


class KrylovBasis:
    def __init__(self, capacity: int, dimension: int, dtype: DTypeLike = np.float64) -> None:
        self.capacity, self.dimension = capacity, dimension
        self._rows = np.empty((capacity, dimension), dtype)
        #: H above B, (V and P, V).
        self._relation = np.empty((0, 0))

    @classmethod
    def holding(cls, rows: Array, relation: Array, capacity: int) -> "KrylovBasis":
        """Return the basis that had these `rows` and this `relation`."""
        basis = cls(max(capacity, len(rows)), rows.shape[1], rows.dtype)
        basis._rows[: len(rows)], basis._relation = rows, relation
        return basis

    def __len__(self) -> int:
        """The number of rows in V."""
        return int(self._relation.shape[1])

    @property
    def relation(self) -> Array:
        return self._relation

    @property
    def rows(self) -> Array:
        return self._rows[: len(self._relation)]

    @property
    def waiting(self) -> Array:
        """P, oldest first."""
        return self.rows[len(self) :]

    @property
    def projected(self) -> Array:
        """H = VCVᵀ."""
        return self._relation[: len(self)]

    @property
    def coupling(self) -> Array:
        """B = PCVᵀ."""
        return self._relation[len(self) :]

    def has_room(self, n_rows: int) -> bool:
        return min(len(self.rows) + n_rows, self.dimension) <= self.capacity

    def add(self, directions: Array, rng: np.random.Generator) -> Solver[None]:
        """Have as many more rows wait, which with the basis span the directions."""
        n_rows = len(self.rows)
        n_new = min(len(directions), self.dimension - n_rows)
        if n_new:
            # Where fewer dimensions are left than there are directions, P takes them all.
            out = self._rows[n_rows : n_rows + n_new]
            out[:] = directions if n_new == len(directions) else 0
            yield from _orthonormalise(out, self.rows, rng)
            self._relation = np.pad(self._relation, ((0, n_new), (0, 0)))

    def extend(self, images: Array, rng: np.random.Generator) -> Solver[None]:
        """Move the first rows of P to V, given their images under C, which are overwritten."""
        old, new, n_rows = len(self), len(self) + len(images), len(self.rows)
        known = self._relation[old:new]
        # In exact arithmetic the images meet only the rows that B ties them to, and P.
        first = int(np.append(known.any(axis=0), True).argmax())
        products = yield from _inner(images, self.rows[first:])
        yield from combine(products, self.rows[first:], images, taken_from=images)
        yield from self.add(images, rng)
        relation = np.pad(self._relation, ((0, 0), (0, len(images))))
        relation[:old, old:] = known.T
        relation[old:n_rows, old:] = products[:, old - first :].T
        relation[n_rows:, old:] = yield from _inner(self.rows[n_rows:], images)
        corner = relation[old:new, old:]
        corner[:] = (corner + corner.T) / 2
        self._relation = relation

    def restart(self, ritz: Array, spared: Array | None = None) -> Solver[None]:
        """Shrink V to some Ritz vectors, given by their coordinates in V.

        `spared` is one more unit vector of V, at right angles to them. It waits again, at the head
        of P, since its image is no longer in the basis.
        """
        turn = ritz if spared is None else np.vstack([ritz, spared])
        size, n_waiting, factors = len(self), len(self.waiting), turn.astype(self._rows.dtype)

        def rewrite(strip: slice) -> None:
            for place in tiles(strip.stop - strip.start, 512):
                rows = self._rows[:, strip][:, place]
                rows[: len(turn)] = factors @ rows[:size]
                rows[len(turn) : len(turn) + n_waiting] = rows[size : size + n_waiting]

        yield from each(rewrite, _strips(self.dimension))
        self._relation = np.vstack([turn @ self.projected, self.coupling]) @ ritz.T


def combine(
    factors: Array, rows: Array, out: Array, taken_from: Array | None = None
) -> Solver[None]:
    """Fill `out` with factors @ rows, or with what that leaves of `taken_from`."""
    factors = factors.astype(rows.dtype, copy=False)

    def fill(strip: slice) -> None:
        if taken_from is None:
            np.matmul(factors, rows[:, strip], out=out[:, strip])
        else:
            np.subtract(taken_from[:, strip], factors @ rows[:, strip], out=out[:, strip])

    yield from each(fill, _strips(rows.shape[1]))


def _inner(first: Array, second: Array) -> Solver[Array]:
    parts = yield from each(lambda at: first[:, at] @ second[:, at].T, _strips(first.shape[1]))
    return np.asarray(np.sum(parts, axis=0, dtype=np.float64))


def _strips(dimension: int) -> list[slice]:
    count = 2 ** min((dimension // 8192).bit_length(), 4)
    return list(tiles(dimension, -(-dimension // count)))


def _orthonormalise(block: Array, against: Array, rng: np.random.Generator) -> Solver[None]:
    """Make the rows orthonormal, to span what they have outside `against`, or else at random."""
    rounding = LOST * float(np.finfo(block.dtype).eps)
    for _ in range(10):
        overlaps = yield from _inner(block, against)
        yield from combine(overlaps, against, block, taken_from=block)
        gram = yield from _inner(block, block)
        squares = gram.diagonal() + np.vecdot(overlaps, overlaps)
        if (lost := gram.diagonal() <= rounding**2 * squares).any():
            block[lost] = rng.standard_normal((lost.sum(), block.shape[1]))
            continue
        lengths = np.sqrt(squares)
        values, turn = np.linalg.eigh(gram / np.outer(lengths, lengths))
        # The floor leaves a faint direction short, to be lengthened next round, but loses none.
        yield from combine((turn / np.sqrt(np.maximum(values, rounding))).T / lengths, block, block)
        if values[0] > INDEPENDENT[block.itemsize]:
            return

"""The basis of a block Lanczos iteration, for any symmetric matrix C.

The basis has orthonormal rows: first V, which have been multiplied by C, and then P, which are
waiting to be. They keep the relation VC = HV + BᵀP. So the images VC need not be stored, and for an
eigenvector y of H, the Ritz vector yV has a residual of length ‖By‖.

The rows may be float32. Their inner products are then added up in float64, and the relation holds
to float32's rounding of the largest eigenvalue.

Products with the basis are cut into strips of columns for `map_threads`. BLAS's own threads would
go on spinning after each product, and slow the next pass.
"""

import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array
from mvca_dask._core.process import map_threads
from mvca_dask._kernels.tiles import tiles

# What a projection leaves of a unit row is only rounding if it is shorter than this many epsilons.
LOST = 45
# One round makes unit rows orthonormal if their Gram matrix has no eigenvalue below this: to 1e-13
# in float64, and to about its rounding in float32. The key is the bytes of a value.
INDEPENDENT = {8: 1e-3, 4: 0.1}


class KrylovBasis:
    def __init__(self, capacity: int, dimension: int, dtype: DTypeLike = np.float64) -> None:
        self.capacity, self.dimension = capacity, dimension
        self._rows = np.empty((capacity, dimension), dtype)
        #: H stacked on B: a row for each row of V and P, and a column for each row of V.
        self.relation = np.empty((0, 0))

    @classmethod
    def holding(cls, rows: Array, relation: Array, capacity: int) -> "KrylovBasis":
        """Take over `rows`. They grow in place if they own their memory, so keep no view of it."""
        basis = cls(0, rows.shape[1], rows.dtype)
        basis.capacity, basis.relation = max(capacity, len(rows)), relation
        basis._rows = np.require(rows, requirements=["C_CONTIGUOUS", "OWNDATA"])
        basis._rows.resize((basis.capacity, basis.dimension), refcheck=False)
        return basis

    def __len__(self) -> int:
        """The number of rows in V."""
        return int(self.relation.shape[1])

    @property
    def rows(self) -> Array:
        """V stacked on P."""
        return self._rows[: len(self.relation)]

    @property
    def waiting(self) -> Array:
        """P, oldest first."""
        return self.rows[len(self) :]

    @property
    def projected(self) -> Array:
        """H = VCVᵀ."""
        return self.relation[: len(self)]

    def has_room(self, n_rows: int) -> bool:
        return min(len(self.rows) + n_rows, self.dimension) <= self.capacity

    def vectors(self, coordinates: Array) -> Array:
        vectors = np.empty((len(coordinates), self.dimension), self._rows.dtype)
        _combine(coordinates, self._rows[: len(self)], vectors)
        return vectors

    def add(self, directions: Array, rng: np.random.Generator) -> None:
        """Append the directions to P, made orthonormal to the basis and to each other."""
        n_rows = len(self.rows)
        n_new = min(len(directions), self.dimension - n_rows)
        if n_new:
            # If the directions outnumber the dimensions left, random rows fill those dimensions.
            out = self._rows[n_rows : n_rows + n_new]
            out[:] = directions if n_new == len(directions) else 0
            _orthonormalise(out, self.rows, rng)
            self.relation = np.pad(self.relation, ((0, n_new), (0, 0)))

    def extend(self, images: Array, rng: np.random.Generator) -> None:
        """Move the first rows of P to V, given their images under C, which are overwritten."""
        old, new, n_rows = len(self), len(self) + len(images), len(self.rows)
        known = self.relation[old:new]
        # In exact arithmetic the images are orthogonal to the rows of V whose entry in B is zero.
        first = int(np.append(known.any(axis=0), True).argmax())
        products = _inner(images, self.rows[first:])
        _combine(products, self.rows[first:], images, subtract=True)
        self.add(images, rng)
        relation = np.pad(self.relation, ((0, 0), (0, len(images))))
        relation[:old, old:] = known.T
        relation[old:n_rows, old:] = products[:, old - first :].T
        relation[n_rows:, old:] = _inner(self.rows[n_rows:], images)
        corner = relation[old:new, old:]
        corner[:] = (corner + corner.T) / 2
        self.relation = relation

    def restart(self, ritz: Array, spared: Array | None = None) -> None:
        """Shrink V to some Ritz vectors, given by their coordinates in V.

        `spared` gives one more unit vector in the span of V, orthogonal to them. It goes to the
        head of P to be multiplied again, since the basis no longer spans its image.
        """
        turn = ritz if spared is None else np.vstack([ritz, spared])
        size, n_waiting, factors = len(self), len(self.waiting), turn.astype(self._rows.dtype)

        def rewrite(strip: slice) -> None:
            for place in tiles(strip.stop - strip.start, 512):
                rows = self._rows[:, strip][:, place]
                rows[: len(turn)] = factors @ rows[:size]
                rows[len(turn) : len(turn) + n_waiting] = rows[size : size + n_waiting]

        map_threads(rewrite, _strips(self.dimension))
        self.relation = np.vstack([turn @ self.projected, self.relation[size:]]) @ ritz.T


def _combine(factors: Array, rows: Array, out: Array, subtract: bool = False) -> None:
    """Set `out` to factors @ rows, or subtract that from it."""
    factors = factors.astype(rows.dtype, copy=False)

    def fill(strip: slice) -> None:
        if subtract:
            out[:, strip] -= factors @ rows[:, strip]
        else:
            np.matmul(factors, rows[:, strip], out=out[:, strip])

    map_threads(fill, _strips(rows.shape[1]))


def _inner(first: Array, second: Array) -> Array:
    """Return first @ second.T in float64."""
    parts = map_threads(lambda at: first[:, at] @ second[:, at].T, _strips(first.shape[1]))
    return np.asarray(np.sum(parts, axis=0, dtype=np.float64))


def _strips(dimension: int) -> list[slice]:
    count = 2 ** min((dimension // 8192).bit_length(), 4)
    return list(tiles(dimension, -(-dimension // count)))


def _orthonormalise(block: Array, against: Array, rng: np.random.Generator) -> None:
    """Make the rows orthonormal and orthogonal to `against`, in place.

    A row that lies in the span of `against` is replaced by a random one.
    """
    rounding = LOST * float(np.finfo(block.dtype).eps)
    for _ in range(10):
        overlaps = _inner(block, against)
        _combine(overlaps, against, block, subtract=True)
        gram = _inner(block, block)
        squares = gram.diagonal() + np.vecdot(overlaps, overlaps)
        if (lost := gram.diagonal() <= rounding**2 * squares).any():
            block[lost] = rng.standard_normal((lost.sum(), block.shape[1]))
            continue
        lengths = np.sqrt(squares)
        values, turn = np.linalg.eigh(gram / np.outer(lengths, lengths))
        # Bounding the eigenvalues below leaves a weak direction too short. The next round mends it.
        _combine((turn / np.sqrt(np.maximum(values, rounding))).T / lengths, block, block)
        if values[0] > INDEPENDENT[block.itemsize]:
            return

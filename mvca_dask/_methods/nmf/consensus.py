"""NMF from the components that recur over many random starts."""

from dataclasses import dataclass

import numpy as np

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Solver
from mvca_dask._kernels.tiles import unit_rows
from mvca_dask._methods import agreement, noise
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._solvers.old_fitting import rehearse
from mvca_dask._solvers.old_method import Schedule
from mvca_dask._solvers.sampling import Sample, random_rows

# How many fits are made to a shuffled copy of the sample.
NOISE_FITS = 4
# A start sees at least so many rows for each component, if there are as many.
FEWEST_ROWS = 2


@dataclass(frozen=True)
class Consensus(Alternating):
    """Every start converges on half of the one sample, so none costs a read."""

    @property
    def repairs(self) -> bool:
        return False

    def find_starts(
        self, sample: Sample, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[State]]:
        block = sample.block.take(np.flatnonzero(sample.block.counts))
        n_fits = max(schedule.n_init, 2)
        fits = yield from self._fits_to_halves(block, n_fits, rng, schedule)
        H = unit_rows(agreement.consensus(fits))
        # Columns of large variance give components that recur in noise too.
        copy = noise.shuffled(block, rng)
        del block
        rivals = yield from self._fits_to_halves(copy, min(n_fits, NOISE_FITS), rng, schedule)
        # Fits lie nearer to their own median than to the truth: this is Bessel's correction.
        spread = (1 - agreement.stability(H, fits, rivals)) * np.sqrt(n_fits / (n_fits - 1))
        stability = np.maximum(1 - spread, 0)
        # A median has zeros where most of the fits do, which multiplicative steps could not leave.
        return [{"H": H + 1e-4 * (H.mean() or 1), "stability": stability}]

    def _fits_to_halves(
        self, block: Block, count: int, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[Array]]:
        """Return the components from random starts, each on its own half of the rows."""
        fits, size = [], max(len(block) // 2, min(len(block), FEWEST_ROWS * self.n_components))
        for _ in range(count):
            index = random_rows(len(block), size, rng)
            half = Sample(block.take(index), index, whole=False)
            found = yield from rehearse(self, schedule, half, self.starts(half.block, rng, 1))
            fits.append(unit_rows(found.model["H"]))
        return fits

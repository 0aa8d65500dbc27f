"""NMF from the components that recur over many random starts."""

from dataclasses import dataclass, replace

import numpy as np

from mvca_dask._core.block import State
from mvca_dask._core.reduction import Solver
from mvca_dask._kernels.tiles import unit_rows
from mvca_dask._methods import agreement
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._solvers.rehearsal import rehearse
from mvca_dask._solvers.sampling import Sample
from mvca_dask._solvers.schedule import Schedule


@dataclass(frozen=True)
class Consensus(Alternating):
    """Every start converges on the one sample, so none costs a read."""

    @property
    def repairs(self) -> bool:
        return False

    def find_starts(
        self, sample: Sample, rng: np.random.Generator, schedule: Schedule
    ) -> Solver[list[State]]:
        fits, rough = [], replace(sample, whole=False)
        for _ in range(schedule.n_init):
            found = yield from rehearse(self, schedule, rough, self.starts(sample.block, rng, 1))
            fits.append(unit_rows(found.model["H"]))
        H = unit_rows(agreement.consensus(fits))
        stability = agreement.stability(H, fits)
        # A median has zeros where most of the fits do, which multiplicative steps could not leave.
        return [{"H": H + 1e-4 * (H.mean() or 1), "stability": stability}]

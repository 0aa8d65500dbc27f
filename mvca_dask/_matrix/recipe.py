"""How a matrix's columns were chosen and scaled, which a model remembers."""

from dataclasses import dataclass, field

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import check_columns
from mvca_dask._matrix.scaling import Scaling


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that turns a raw source into the columns of a fit. It holds nothing of the rows."""

    #: The axes that became columns, their labels, and which places were kept.
    features: Axes
    #: Where those axes were in the source, counted from its end: -1 is the last.
    positions: tuple[int, ...] = (-1,)
    scaling: Scaling = field(default_factory=Scaling)
    #: The variable that was read, which is looked for first in a source of several.
    variable: str | None = None
    #: The columns of a table that were left out by name.
    dropped: tuple[str, ...] = ()

    def check_prepared(self, other: "Recipe", owner: str) -> None:
        """Refuse a matrix that was prepared in another way."""
        check_columns(self.features, other.features, owner)
        fitted, given = self.scaling, other.scaling
        steps = {
            "the columns that are kept": _same(self.features.keep, other.features.keep),
            "feature_scale": _same(fitted.feature_scale, given.feature_scale),
            "normalize": fitted.normalize == given.normalize,
            "row_total": fitted.row_total == given.row_total,
            "log1p": fitted.log1p == given.log1p,
        }
        if different := [step for step, same in steps.items() if not same]:
            raise InputError(
                f"This Matrix was not prepared like the one that {owner} was fitted to: they "
                f"differ in {' and '.join(different)}. Open it in the same way, or pass the raw "
                "source, which is then prepared for you."
            )


def _same(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second)

"""How a matrix's columns were chosen and prepared, which a model remembers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import check_columns
from mvca_dask._matrix.steps import Choice, Step, differences


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that turns a raw source into the columns of a fit. It holds nothing of the rows."""

    #: The source's axes that became columns, their labels, and which places are read.
    raw: Axes
    #: Where those axes were in the source, counted from its end: -1 is the last.
    positions: tuple[int, ...] = (-1,)
    steps: tuple[Step, ...] = ()
    #: The variable that was read, which is looked for first in a source of several.
    variable: str | None = None
    #: The columns of a table that were left out by name.
    dropped: tuple[str, ...] = ()
    #: Whether new data may have the named columns in any order, and others besides.
    by_name: bool = False

    @cached_property
    def features(self) -> Axes:
        """The columns that the steps leave."""
        axes = self.raw
        for step in self.steps:
            axes = axes.chosen(step.columns) if isinstance(step, Choice) else axes
        return axes

    @property
    def words(self) -> str:
        return ", then ".join(word for step in self.steps for word in step.words)

    def check_prepared(self, other: "Recipe", owner: str) -> None:
        """Refuse a matrix that was prepared in another way."""
        check_columns(self.raw, other.raw, owner)
        different = differences(self.steps, other.steps)
        if not np.array_equal(np.asarray(self.raw.keep), np.asarray(other.raw.keep)):
            different.insert(0, "the columns that are kept")
        if different:
            raise InputError(
                f"This Matrix was not prepared like the one that {owner} was fitted to: they "
                f"differ in {' and '.join(different)}. Open it in the same way, or pass the raw "
                "source, which is then prepared for you."
            )

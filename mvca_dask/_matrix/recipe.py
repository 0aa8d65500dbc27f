"""How a matrix's columns were chosen and prepared, which a model remembers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import check_columns
from mvca_dask._matrix.scaling import Scaling
from mvca_dask._matrix.steps import Choice, Step, differences

LOGGED = "is logged already, as its uns['log1p'] says"
CHOOSE_LAYER = (
    "Name the raw values with `variable` (--variable), such as 'layers/counts' or 'raw/X', in "
    "open_matrix or annotate. 'X' takes X as it is."
)


@dataclass(frozen=True)
class History:
    """What had been done to a fit's data, which later steps must neither forget nor repeat."""

    #: Whether an AnnData's X was logged. None for another source, or a variable that was named.
    logged: bool | None = None
    #: The digest of the model whose scores the values were.
    scores_of: str | None = None
    #: How many rows the source had, if some were left out by more than `min_nonzero`.
    rows_before: int | None = None
    #: The fewest values that a row needed, if the command line chose the rows so.
    min_nonzero: int | None = None


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that turns a raw source into the columns of a fit."""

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
    history: History = History()

    def __post_init__(self) -> None:
        if self.history.logged and any(step.log1p for step in self.scalings):
            raise InputError(f"X {LOGGED}, and would be logged twice. {CHOOSE_LAYER}")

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

    @property
    def scalings(self) -> list[Scaling]:
        return [step for step in self.steps if isinstance(step, Scaling)]

    def noting(self, **facts: Any) -> "Recipe":
        """Return the recipe with more in its history."""
        return replace(self, history=replace(self.history, **facts))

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

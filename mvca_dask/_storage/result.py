"""A fitted model as plain data, between an estimator and its store."""

from dataclasses import dataclass, field
from typing import Any

from mvca_dask._core.block import Array
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Result:
    """A fitted model as plain data."""

    #: The estimator's class name.
    method: str
    #: JSON values, or NumPy arrays.
    parameters: dict[str, Any]
    #: Each fitted array with the names of its dimensions. "feature" runs over kept columns.
    arrays: dict[str, tuple[tuple[str, ...], Array]]
    #: Fitted JSON scalars and lists.
    values: dict[str, Any]
    recipe: Recipe
    #: (n,) or (n, k) results for the kept rows, as NumPy or dask arrays.
    rows: dict[str, Any] = field(default_factory=dict)
    #: The axes of those rows, and where they came from. Writing takes both from its `matrix`
    #: if it is given one.
    samples: Axes | None = None
    origin: Origin | None = None
    #: The version of the package that wrote a result that was read.
    package_version: str | None = None
    #: What `partial_fit` needs of the rows so far.
    memory: dict[str, Array] = field(default_factory=dict)
    #: For the last model of a pipeline: the names of all its steps, and the models before it.
    names: tuple[str, ...] = ()
    earlier: tuple["Result", ...] = ()

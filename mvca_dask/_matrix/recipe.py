"""How a matrix's columns were chosen and scaled, which a model remembers."""

from dataclasses import dataclass, field

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.scaling import Scaling
from mvca_dask._sources.coordinates import is_text
from mvca_dask._sources.stored import read_all
from mvca_dask._sources.variable import shape_text

_LISTED = 5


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

    def check_columns(self, features: Axes, owner: str) -> None:
        """Refuse a source whose columns, before any are left out, are not the fit's."""
        fitted = self.features
        if len(fitted.dims) == len(features.dims):
            for fitted_dim, dim in zip(fitted.dims, features.dims, strict=True):
                if fitted_dim in fitted.coordinates and dim in features.coordinates:
                    expected = read_all(fitted.coordinates[fitted_dim].values)
                    _check_labels(expected, read_all(features.coordinates[dim].values), dim)
        if features.size != fitted.size:
            raise InputError(
                f"X has {features.size} features, but {owner} is expecting {fitted.size} "
                "features as input."
            )
        if len(features.shape) == len(fitted.shape) and features.shape != fitted.shape:
            raise InputError(
                f"X's features have the shape {shape_text(features.shape)}, but {owner} was "
                f"fitted to {shape_text(fitted.shape)}."
            )

    def check_prepared(self, other: "Recipe", owner: str) -> None:
        """Refuse a matrix that was prepared in another way."""
        self.check_columns(other.features, owner)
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


def _check_labels(expected: Array, given: Array, dim: str) -> None:
    if is_text(expected) and is_text(given):
        if not np.array_equal(expected, given):
            raise InputError(_names_message(set(expected), set(given)))
    elif not is_text(expected) and not is_text(given) and expected.shape == given.shape:
        # Wide enough for a grid that was saved again in single precision.
        differs = ~np.isclose(expected, given, rtol=1e-6, atol=0, equal_nan=True)
        if differs.any():
            place = np.flatnonzero(differs)[0]
            raise InputError(
                f"The coordinate {dim!r} differs from the fit's: its value {place} is "
                f"{given[place]}, where the fit had {expected[place]}."
            )


def _names_message(expected: set[str], given: set[str]) -> str:
    # scikit-learn's estimator checks look for these phrases.
    lines = ["The feature names should match those that were passed during fit."]
    for title, names in (
        ("Feature names unseen at fit time:", given - expected),
        ("Feature names seen at fit time, yet now missing:", expected - given),
    ):
        if names:
            lines += [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
            lines += ["- ..."] * (len(names) > _LISTED)
    if expected == given:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join(lines) + "\n"

"""The labels along an array's axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._sources.stored import Stored, chunk_boxes, read_all, read_box

_LABELS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along some axes: numbers or text. Times are numbers with CF's `units`."""

    dims: tuple[str, ...]
    #: The labels of rows stay in their store until they are needed.
    values: Array | Stored
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def loaded(self) -> "Coordinate":
        return replace(self, values=read_all(self.values))

    def first_difference(self, other: "Coordinate") -> tuple[int, Any, Any] | None:
        """Return the first place where two vectors of like labels differ, and the two labels."""
        text = is_text(self.values)
        units = {str(c.attrs.get("units")) for c in (self, other)}
        # Times that count from different dates cannot be compared as numbers.
        shifted = len(units) > 1 and any(" since " in unit for unit in units)
        if text != is_text(other.values) or shifted:
            return None
        for box in chunk_boxes(self.values.shape, (_LABELS_AT_ONCE,)):
            ours, theirs = read_box(self.values, box), read_box(other.values, box)
            same = ours == theirs
            if "f" in (ours.dtype.kind, theirs.dtype.kind):
                # Wide enough for a grid that was saved again in single precision.
                slack = 1e-6 * abs(np.nan_to_num(ours, posinf=0, neginf=0)).max()
                same = np.isclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)
            if not same.all():
                place = int(same.argmin())
                return box[0].start + place, ours.item(place), theirs.item(place)
        return None

    def holds(self, label: Any) -> bool:
        boxes = chunk_boxes(self.values.shape, (_LABELS_AT_ONCE,))
        return any((read_box(self.values, box) == label).any() for box in boxes)


def is_text(values: Array | Stored) -> bool:
    return values.dtype.kind in "OSTU"


def as_labels(values: Any) -> Array:
    """Return numbers as they are, and anything else as an object array of `str`."""
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, dtype=object).reshape(array.shape)


def plain_attributes(attributes: Mapping[Any, Any]) -> dict[str, str]:
    """Return the attributes that say what a coordinate's values mean."""
    meaningful = ("units", "calendar", "long_name", "standard_name", "axis", "positive")
    return {name: str(attributes[name]) for name in meaningful if name in attributes}

"""Colours that the colour-blind can tell apart, and which label gets which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mvca_dask._core.block import Array

# Petroff's accessible sequence of ten (arXiv:2107.02270).
_PETROFF = "3f90da ffa90e bd1f01 94a4a2 832db6 a96b59 e76300 b9ac70 717581 92dadd"
_TEN = np.array([list(bytes.fromhex(code)) for code in _PETROFF.split()]) / 255
#: (20, 3) those ten, then each of them darker.
PALETTE: Array = np.vstack([_TEN, 0.5 * _TEN])
BLUE, ORANGE, RED, GREY = (tuple(colour) for colour in PALETTE[:4])
OTHERS = (0.82, 0.82, 0.82)
MARKERS = "os^Dv"


@dataclass(frozen=True)
class Key:
    """The labels that have a colour of their own. Any others share a last entry."""

    #: In ascending order.
    labels: Array
    names: list[str]
    #: (entries, 3)
    colours: Array

    @classmethod
    def of(cls, counts: Mapping[int, int], names: Sequence[str] | None = None) -> "Key":
        """`counts` has each label's rows, and `names` each label's text, if it stands for one."""
        labels = np.array(sorted(counts), np.int64)
        if len(labels) > len(PALETTE):
            commonest = np.argsort([-counts[label] for label in labels], kind="stable")
            labels = np.sort(labels[commonest[: len(PALETTE) - 1]])
        # A cluster keeps its colour from plot to plot, even where another is absent.
        by_number = ((labels >= 0) & (labels < len(PALETTE))).all()
        colours = PALETTE[labels] if by_number else PALETTE[: len(labels)]
        texts = [str(label if names is None else names[label]) for label in labels]
        if n_others := len(counts) - len(labels):
            return cls(labels, [*texts, f"{n_others:,} others"], np.vstack([colours, OTHERS]))
        return cls(labels, texts, colours)

    def entries(self, labels: Array) -> Array:
        """Return the entry of the key for each label."""
        places = self.labels.searchsorted(labels).clip(max=len(self.labels) - 1)
        return np.where(self.labels[places] == labels, places, len(self.labels))

    def patches(self) -> list[Any]:
        from matplotlib.patches import Patch

        return [Patch(color=tuple(colour)) for colour in self.colours]


def colour_scale(values: Array) -> dict[str, Any]:
    """Return a sequential scale for values of one sign, and otherwise one that is white at zero."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    reach = max(-low, high)
    if min(-low, high) > 0.02 * reach:
        return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    return {"cmap": "viridis", "vmin": low, "vmax": high if high > low else low + 1}

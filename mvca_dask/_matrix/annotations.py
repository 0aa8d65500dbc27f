"""What a source says of its rows and columns besides their names: cell types, genes' symbols."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes, decoded, picked
from mvca_dask._matrix.matching import feature_labels, is_named, listed
from mvca_dask._sources.stack import Joined
from mvca_dask._sources.variable import Annotations, Variable, read_all

if TYPE_CHECKING:
    import pandas as pd

#: The annotation that says which file a row came from.
SOURCE = "source"


def of_features(features: Axes) -> "pd.DataFrame":
    """Return the kept columns' coordinates and annotations. Their names are only the index."""
    import pandas as pd

    kept = features.kept()
    names = [name for name in kept.coordinates if not (is_named(kept) and name in kept.dims)]
    columns = {name: decoded(kept.spread(name)).to_numpy() for name in names}
    columns |= {name: read_all(values) for name, values in kept.annotations.items()}
    return pd.DataFrame(columns, feature_labels(features))


def of_rows(samples: Axes, name: str, source: str) -> Array | Variable:
    """Return one annotation or coordinate of the kept rows. `source` names a single file."""
    if name in samples.annotations:
        alone = replace(samples, coordinates={}, annotations={name: samples.annotations[name]})
        return alone.kept().annotations[name]
    if name in samples.coordinates:
        alone = replace(samples, coordinates={name: samples.coordinates[name]}, annotations={})
        labels = alone.kept().spread(name)
        return decoded(labels).to_numpy() if "units" in labels.attrs else labels.values
    if name == SOURCE:
        return np.broadcast_to(np.array(source, object), samples.n_kept)
    known = dict.fromkeys([*samples.annotations, *samples.coordinates, SOURCE])
    raise InputError(
        f"The rows have no annotation {name!r}. They have {listed(known, 30)}. Of several sources, "
        "only those that all have are kept."
    )


def joined(parts: Sequence[Annotations]) -> Annotations:
    """Return, end to end, the annotations that all the parts have."""
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: Joined([part[name] for part in parts]) for name in shared}


def of_joined_columns(
    parts: Sequence[Axes], places: Sequence[Array | None], size: int
) -> Annotations:
    """Take each of a stack's columns from the first file that has it, at its `places` there."""
    index, used, n_before = np.full(size, -1), [], 0
    for part, own in zip(parts, places, strict=True):
        own = np.arange(size) if own is None else own
        if (new := (index < 0) & (own >= 0)).any():
            index[new], n_before = n_before + own[new], n_before + part.size
            used.append(part.annotations)
    return {name: picked(values, index) for name, values in joined(used).items()}


def loaded(axes: Axes) -> Axes:
    """Read the annotations, so that a model needs no file. A damaged one must not lose a fit."""
    found = {}
    for name, values in axes.annotations.items():
        with suppress(InputError, OSError):
            found[name] = read_all(values)
    return replace(axes, annotations=found)

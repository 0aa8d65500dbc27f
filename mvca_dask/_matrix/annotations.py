"""What a source says of its rows and columns besides their names: cell types, genes' symbols."""

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._formats.annotations import pieces, typed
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
    index = kept.dims if is_named(kept) or features.counted else ()
    names = [name for name in kept.coordinates if name not in index]
    columns = {name: decoded(kept.spread(name)).to_numpy() for name in names}
    about = _readable(kept.annotations, load=True)
    return pd.DataFrame({**columns, **about}, feature_labels(features))


def of_rows(samples: Axes, name: str, source: str) -> Array | Variable:
    """Return one annotation or coordinate of the kept rows. `source` names a single file."""
    if name in samples.annotations:
        alone = replace(samples, coordinates={}, annotations={name: samples.annotations[name]})
        return typed(alone.kept().annotations[name])
    # The names of a table's rows are also found by their heading.
    heading = samples.own and samples.own.attrs.get("long_name")
    coordinates = {heading: samples.own} if heading and samples.own else {}
    if name in (coordinates := {**coordinates, **samples.coordinates}):
        alone = replace(samples, coordinates={name: coordinates[name]}, annotations={})
        labels = alone.kept().spread(name)
        return decoded(labels).to_numpy() if "units" in labels.attrs else labels.values
    if name == SOURCE:
        return np.broadcast_to(np.array(source, object), samples.n_kept)
    known = dict.fromkeys([*samples.annotations, *coordinates, SOURCE])
    raise InputError(
        f"The rows have no annotation {name!r}. They have {listed(known, 30)}. Of several sources, "
        "only those that all have are kept."
    )


def joined(axes: Axes, parts: Sequence[Axes]) -> Axes:
    """Give `axes`, which are the parts end to end, the annotations that all the parts have."""
    every = [part.annotations for part in parts]
    shared = [name for name in every[0] if all(name in own for own in every)]
    found = {name: Joined([own[name] for own in every], keep_numbers=True) for name in shared}
    withheld = frozenset(name for part in parts for name in part.withheld)
    return replace(axes, annotations=found, withheld=withheld)


def of_joined_columns(axes: Axes, parts: Sequence[Axes], places: Sequence[Array | None]) -> Axes:
    """Annotate each of a stack's columns from the first file that has it, at its `places` there."""
    index, used, n_before = np.full(axes.size, -1), [], 0
    for part, own in zip(parts, places, strict=True):
        own = np.arange(axes.size) if own is None else own
        if (new := (index < 0) & (own >= 0)).any():
            index[new], n_before = n_before + own[new], n_before + part.size
            used.append(part)
    axes = joined(axes, used)
    return replace(axes, annotations={n: picked(v, index) for n, v in axes.annotations.items()})


def to_write(axes: Axes, *, load: bool = False) -> Annotations:
    """Return the annotations that a copy, an export or a model keeps."""
    kept = {name: values for name, values in axes.annotations.items() if name not in axes.withheld}
    return _readable(kept, load=load)


def _readable(annotations: Annotations, *, load: bool) -> Annotations:
    """Return them as numbers or text. A damaged one is left out, so that it stops no other work."""
    found: dict[str, Array | Variable] = {}
    for name, values in annotations.items():
        try:
            if not load:
                deque(pieces(values), maxlen=0)
            found[name] = read_all(typed(read_all(values))) if load else typed(values)
        except (InputError, OSError) as error:
            warnings.warn(f"The annotation {name!r} is left out. {error}", FitWarning, stacklevel=2)
    return found


def loaded(axes: Axes) -> Axes:
    """Read the annotations, so that a model needs no file."""
    return replace(axes, annotations=to_write(axes, load=True))

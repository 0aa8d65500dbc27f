"""Match columns by name, and turn what stands in square brackets into places."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.coordinates import Coordinate, is_text
from mvca_dask._sources.stored import read_all


def index_of(axes: Axes) -> Any:
    """Return the labels of every place of a single axis as a pandas index, or None."""
    if len(axes.dims) > 1 or axes.dims[0] not in axes.coordinates:
        return None
    import pandas as pd

    return pd.Index(read_all(axes.coordinates[axes.dims[0]].values))


def is_named(axes: Axes) -> bool:
    own = axes.coordinates.get(axes.dims[0]) if len(axes.dims) == 1 else None
    return own is not None and is_text(own.values)


def places_of(wanted: Any, own: Any, source: str, needed: Array | None = None) -> Array | None:
    """Return where each wanted name is among a source's own, or −1. None if they are the same.

    Only the `needed` ones are looked for.
    """
    if wanted.equals(own):
        return None
    needed = np.ones(len(wanted), bool) if needed is None else needed
    twice = own.duplicated(keep=False)
    doubtful = wanted.isin(own[twice]) | (wanted.duplicated(keep=False) & wanted.isin(own))
    if (doubtful := doubtful & needed).any():
        raise InputError(
            f"The columns of {source} cannot be matched by name, since several are called "
            f"{listed(wanted[doubtful].unique())}. Make the names unique."
        )
    found = own[~twice].get_indexer(wanted)
    places = np.append(np.flatnonzero(~twice), -1)[found]
    return np.where(needed, places, -1).astype(np.int32)


def with_index(axes: Axes, index: Any) -> Axes:
    """Return an axis of the same name with other labels, and no other coordinate."""
    (dim,) = axes.dims
    own: Coordinate = replace(axes.coordinates[dim], values=index.to_numpy())
    return Axes((dim,), (len(index),), {dim: own})


def listed(names: Iterable[Any]) -> str:
    names = list(names)
    shown = ", ".join(
        repr(name if isinstance(name, str) else np.asarray(name).item()) for name in names[:5]
    )
    return shown + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def chosen_places(key: Any, axes: Axes, side: str) -> Array:
    """Return places among the kept ones, given a slice, positions, flags or names."""
    size = axes.n_kept
    if isinstance(key, slice):
        try:
            places = np.arange(*key.indices(size))
        except TypeError:
            raise InputError(f"A slice of {side} takes positions. Give names in a list.") from None
    else:
        places = _listed_places(key, axes, side)
    if not len(places):
        raise InputError(f"This choice leaves no {side}.")
    return places


def _listed_places(key: Any, axes: Axes, side: str) -> Array:
    given, size = np.atleast_1d(key), axes.n_kept
    if given.ndim > 1:
        raise InputError(f"The choice of {side} must be flat, not of the shape {given.shape}.")
    if given.dtype.kind == "b":
        if len(given) != size:
            raise InputError(f"There are {size} {side}, but {len(given)} flags to choose them by.")
        return np.flatnonzero(given)
    if given.dtype.kind in "iu" or not len(given):
        if ((given < -size) | (given >= size)).any():
            raise InputError(f"A position is outside the {size} {side}.")
        return np.asarray(given.astype(np.int64) % size)
    if not is_text(given) or axes.names is None:
        kinds = "position, flag or name" if axes.names is not None else "position or flag"
        raise InputError(f"These {side} are chosen by {kinds}, not by {listed(given[:1])}.")
    import pandas as pd

    distinct, order = np.unique(given.astype(object), return_inverse=True)
    places = places_of(pd.Index(distinct), pd.Index(axes.names), "the matrix")
    places = np.arange(size) if places is None else places
    if (places < 0).any():
        raise InputError(f"None of the {side} is called {listed(distinct[places < 0])}.")
    return np.asarray(places[order].astype(np.int64))

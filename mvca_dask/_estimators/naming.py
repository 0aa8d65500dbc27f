"""Results under the names of their rows and columns: in data frames, and in an AnnData."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.joining import index_of, is_named, places_of
from mvca_dask._matrix.matrix import labelled
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._matrix.unflattening import unflatten
from mvca_dask._storage.exports.annotated import slot_of, vectors_slot
from mvca_dask._storage.exports.pieces import Fit


def row_index(samples: Axes) -> Any:
    """Return the labels of the kept rows, or None if they have none."""
    if len(samples.dims) > 1 or samples.dims[0] not in samples.coordinates:
        return None
    kept = samples.kept()
    own = Axes(kept.dims, kept.shape, {kept.dims[0]: kept.coordinates[kept.dims[0]]})
    return labelled(np.broadcast_to(False, own.shape), own).get_index(own.dims[0]).rename(None)


def top_features(vectors: Array, features: Axes, n: int) -> pd.DataFrame:
    places = np.argsort(-np.abs(vectors), axis=1, kind="stable")[:, :n]
    names = index_of(features.kept()) if len(features.dims) == 1 else None
    if names is None:
        names = np.arange(features.size)[slice(None) if features.keep is None else features.keep]
    columns = {
        "component": np.arange(len(vectors)).repeat(places.shape[1]),
        "feature": np.asarray(names)[places].ravel(),
        "weight": np.take_along_axis(vectors, places, 1).ravel(),
    }
    return pd.DataFrame(columns)


def variable_in(annotated: Any, recipe: Recipe) -> str | None:
    """Return the embedding that a model of unnamed columns must mean, if it cannot mean X."""
    if recipe.raw.coordinates or annotated.n_vars == recipe.raw.size or recipe.variable:
        return None
    fitting = [name for name, rows in annotated.obsm.items() if rows.shape[1:] == recipe.raw.shape]
    if len(fitting) > 1:
        raise InputError(
            f"The model could apply to any of obsm's {', '.join(fitting)}. Choose one, as in "
            f"variable='obsm/{fitting[0]}'."
        )
    return f"obsm/{fitting[0]}" if fitting else None


def annotate(annotated: Any, rows: dict[str, Any], fit: Fit, *, of_genes: bool) -> None:
    for name, values in da.compute(rows)[0].items():
        if name == "labels":
            assert fit.vectors is not None
            values = pd.Categorical.from_codes(values, np.arange(len(fit.vectors)).astype(str))
        slot, key = slot_of(name, fit.key)
        getattr(annotated, slot)[key] = values
    if fit.vectors is None or not of_genes:
        return
    # As in scanpy, a gene that took no part has zeros.
    weights = np.nan_to_num(unflatten(fit.vectors.T, fit.features))
    if is_named(fit.features):
        places = places_of(annotated.var_names, index_of(fit.features), "the model")
        weights = weights if places is None else weights[places] * (places >= 0)[:, None]
    if len(weights) == annotated.n_vars:
        annotated.varm[vectors_slot(fit.key)] = weights

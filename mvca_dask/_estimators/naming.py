"""Results under the names of their rows and columns: in data frames, and in an AnnData."""

from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.joining import index_of, is_named, places_of
from mvca_dask._matrix.lineage import model_of
from mvca_dask._matrix.matrix import labelled
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._matrix.unflattening import unflatten
from mvca_dask._storage.exports.annotated import slot_of, vectors_slot
from mvca_dask._storage.exports.pieces import Fit

#: The key, within `uns[key]`, that says which model wrote the scores.
_WRITER = "mvca_dask"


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


def variable_in(annotated: Any, recipe: Recipe, was_fitted_to: Callable[[Any], bool]) -> str | None:
    """Return the embedding that a model must mean, or None if it does not mean one.

    Each fit of a PCA has axes of its own, so another's scores have the right shape and no meaning.
    """
    wanted, named = recipe.history.scores_of, recipe.variable or ""
    if named.startswith("obsm/X_"):
        fitting = [name for name in annotated.obsm if f"obsm/{name}" == named]
    elif named or recipe.raw.coordinates or (annotated.n_vars == recipe.raw.size and not wanted):
        return None
    else:
        fitting = [n for n, rows in annotated.obsm.items() if rows.shape[1:] == recipe.raw.shape]
    if not fitting and not wanted:
        return None
    writers = {name: _writer_of(annotated, name) for name in fitting}
    trusted = [name for name in fitting if wanted and writers[name] == wanted]
    trusted = trusted[:1] or [name for name in fitting if was_fitted_to(annotated.obsm[name])]
    if not trusted and not wanted:
        trusted = [name for name in fitting if writers[name]]
    if len(trusted) > 1:
        raise InputError(
            f"The model could apply to any of obsm's {', '.join(trusted)}. Choose one, as in "
            f"variable='obsm/{trusted[0]}'."
        )
    if not trusted:
        held = f"obsm's {', '.join(fitting)} may be another fit's" if fitting else "obsm has none"
        raise InputError(
            f"The model was fitted to scores, and {held}. First call annotate with the model that "
            "gave those scores. Or say that some are on the same axes, as in "
            f"variable='obsm/{(*fitting, 'X_pca')[0]}'."
        )
    return f"obsm/{trusted[0]}"


def _writer_of(annotated: Any, name: str) -> str | None:
    """Return the digest of the model that gave an embedding, if it is one of this package's."""
    scores, about = annotated.obsm[name], annotated.uns.get(name.removeprefix("X_"))
    if not isinstance(about, Mapping) or _WRITER not in about:
        return model_of(scores)
    # Any choice of the cells stays within the range, and scores that replaced ours would not.
    low, high = about[_WRITER]["range"]
    kept = len(low) == scores.shape[1] and not np.any((scores < low) | (scores > high))
    return str(about[_WRITER]["model"]) if kept else model_of(scores)


def annotate(
    annotated: Any,
    rows: dict[str, Any],
    fit: Fit,
    digest: str,
    about: Mapping[str, Array],
    *,
    of_genes: bool,
) -> None:
    """Write the results, and replace or remove what described earlier ones of the same key."""
    for name, values in da.compute(rows)[0].items():
        slot, key = slot_of(name, fit.key)
        if name == "labels":
            assert fit.vectors is not None
            values = pd.Categorical.from_codes(values, np.arange(len(fit.vectors)).astype(str))
            annotated.uns.pop(f"{key}_colors", None)
        getattr(annotated, slot)[key] = values
        if slot == "obsm":
            extremes = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
            annotated.uns[fit.key] = {**about, _WRITER: {"model": digest, "range": extremes}}
    annotated.varm.pop(vectors_slot(fit.key), None)
    if fit.vectors is None or not of_genes:
        return
    # As in scanpy, a gene that took no part has zeros.
    weights = np.nan_to_num(unflatten(fit.vectors.T, fit.features))
    if is_named(fit.features):
        places = places_of(annotated.var_names, index_of(fit.features), "the model")
        weights = weights if places is None else weights[places] * (places >= 0)[:, None]
    if len(weights) == annotated.n_vars:
        annotated.varm[vectors_slot(fit.key)] = weights

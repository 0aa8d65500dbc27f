"""Writing a model's results into an AnnData, and finding the scores there that it applies to."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import unflatten
from mvca_dask._matrix.matching import index_of, is_named, places_of
from mvca_dask._matrix.origin import model_of
from mvca_dask._storage.h5ad import Components, anndata_slot, vectors_slot

#: The key, within `uns[key]`, that says which model wrote the scores.
_WRITER = "mvca_dask"


def default_variable(model: Any, annotated: Any) -> str | None:
    """Return the entry of an AnnData's obsm that a model applies to, or None for its usual input.

    Each fit of a PCA has axes of its own, so another fit's scores have the right shape and give
    wrong answers. So scores are taken only on evidence that they are the right ones.
    """
    recipe = model._recipe
    # The digest of the model whose scores were fitted, and the variable that was, if known.
    producer, variable = recipe.history.scores_of, str(recipe.variable or "")
    has_columns_of_X = annotated.n_vars == recipe.raw.size and not producer
    if variable.startswith("obsm/X_"):
        names = [name for name in annotated.obsm if f"obsm/{name}" == variable]
    elif variable or recipe.raw.coordinates or has_columns_of_X:
        return None
    else:
        names = [n for n, rows in annotated.obsm.items() if rows.shape[1:] == recipe.raw.shape]
    if not names and not producer:
        return None

    # The evidence, from the strongest to the weakest.
    writers = {name: _writer_of(annotated, name) for name in names}
    trusted = [name for name in names if producer and writers[name] == producer][:1]
    if not trusted:
        trusted = [name for name in names if _reproduces_fit(model, annotated.obsm[name])]
    if not trusted and not producer:
        trusted = [name for name in names if writers[name]]
    if len(trusted) > 1:
        raise InputError(
            f"The model could apply to any of obsm's {', '.join(trusted)}. Choose one, as in "
            f"variable='obsm/{trusted[0]}'."
        )
    if not trusted:
        held = f"obsm's {', '.join(names)} may be another fit's" if names else "obsm has none"
        raise InputError(
            f"The model was fitted to scores, and {held}. First call annotate with the model that "
            "gave those scores. Or say that some are on the same axes, as in "
            f"variable='obsm/{names[0] if names else 'X_pca'}'."
        )
    return f"obsm/{trusted[0]}"


def _reproduces_fit(model: Any, X: Any) -> bool:
    """Whether a clustering gives X the labels or the objective of its fit."""
    if not hasattr(model, "cluster_centers_"):
        return False
    labels = getattr(model, "labels_", ())
    if len(labels) == len(X) and np.array_equal(labels, model.predict(X)):
        return True
    objective = model.inertia_ if hasattr(model, "inertia_") else model.objective_
    return bool(np.isclose(-model.score(X), objective, rtol=1e-5, atol=0))


def _writer_of(annotated: Any, name: str) -> str | None:
    """Return the digest of the model that gave an embedding, if it is one of this package's."""
    scores, about = annotated.obsm[name], annotated.uns.get(name.removeprefix("X_"))
    if not isinstance(about, Mapping) or _WRITER not in about:
        return model_of(scores)[0]
    # A subset of the cells stays within the recorded range. Another tool's scores would not.
    low, high = about[_WRITER]["range"]
    kept = len(low) == scores.shape[1] and not np.any((scores < low) | (scores > high))
    return str(about[_WRITER]["model"]) if kept else model_of(scores)[0]


def annotate(
    annotated: Any, rows: Any, components: Components, digest: str, *, of_genes: bool
) -> None:
    """Write results into an AnnData. `of_genes` says that the model's columns are its variables."""
    key, vectors, features = components.key, components.vectors, components.features
    for name, values in da.compute(rows)[0].items():
        slot, entry = anndata_slot(name, key)
        if name == "labels":
            assert vectors is not None
            values = pd.Categorical.from_codes(values, np.arange(len(vectors)).astype(str))
            annotated.uns.pop(f"{entry}_colors", None)
        getattr(annotated, slot)[entry] = values
        if slot == "obsm":
            extremes = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
            annotated.uns[key] = {**components.about, _WRITER: {"model": digest, "range": extremes}}
    annotated.varm.pop(vectors_slot(key), None)
    if vectors is None or not of_genes:
        return
    # As in scanpy, a gene that the fit left out has zeros.
    weights = np.nan_to_num(unflatten(vectors.T, features))
    if is_named(features):
        places = places_of(annotated.var_names, index_of(features), "the model")
        weights = weights if places is None else weights[places] * (places >= 0)[:, None]
    if len(weights) == annotated.n_vars:
        annotated.varm[vectors_slot(key)] = weights

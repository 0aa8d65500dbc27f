"""A model's components or centres, and tracing them back through the models before it.

A model of another's scores has that one's axes as its columns, which mean nothing to a reader.
"""

import copy
import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.origin import note_model
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._storage.exports import export_rows
from mvca_dask._storage.h5ad import INPUT, Components


def components_of(model: Any, key: str | None = None) -> Components:
    """Return the model's components or centres, with what an export needs to label them."""
    names = [name for name, dims in model._ARRAYS.items() if dims == ("component", "feature")]
    vectors, about = getattr(model, f"{names[0]}_") if names else None, {}
    if hasattr(model, "explained_variance_"):
        about["variance"] = model.explained_variance_
        about["variance_ratio"] = model.explained_variance_ratio_
    key = key or model._KEY or type(model).__name__.lower()
    return Components(key, vectors, model._recipe.features, about)


def digest_of(model: Any) -> str:
    """Identify a fitted model by a hash of some of its values, which saving does not change."""
    arrays: list[Any] = [components_of(model).vectors]
    if arrays[0] is None:
        saved = model._saved_arrays().items()
        arrays = [values for name, (_, values) in saved if name != "feature_weight"]
    samples = [np.asarray(values).flat[:: 1 + np.size(values) // 1024] for values in arrays]
    return hashlib.sha256(np.concatenate(samples).astype("<f8").tobytes()).hexdigest()[:16]


def note_output(model: Any, output: Any) -> None:
    """Note which model gave these scores. It is copied, since it may be fitted again."""
    frozen = copy.copy(model)
    for large in ("_memory", "labels_"):
        vars(frozen).pop(large, None)
    note_model(output, digest_of(model), frozen)


def producer_of(recipe: Recipe) -> Any:
    """Return the model whose scores, unchanged, a recipe's columns are. Otherwise None."""
    return None if recipe.steps or recipe.raw.keep is not None else recipe.producer


def traced_back(model: Any) -> Components:
    """Return the components or centres among the columns of the earliest model that can say."""
    found, earlier = components_of(model), producer_of(model._recipe)
    # A centre is a point. A component, or a centre under the cosine metric, is a direction.
    is_point = hasattr(model, "cluster_centers_") and getattr(model, "metric", "") != "cosine"
    while found.vectors is not None and hasattr(earlier, "inverse_transform"):
        rows = earlier.inverse_transform(
            np.vstack([np.zeros_like(found.vectors[0]), found.vectors])
        )
        vectors = rows[1:] if is_point else rows[1:] - rows[0]
        found = replace(found, vectors=vectors, features=earlier._recipe.features)
        earlier = producer_of(earlier._recipe)
    return found


def export_results(
    model: Any,
    rows: Mapping[str, Any],
    matrix: Matrix,
    path: str | os.PathLike[str],
    given: Matrix,
    *,
    overwrite: bool,
) -> list[Path]:
    """Export results for the rows of `matrix`, which reached the model as `given`."""
    own, earlier = components_of(model), producer_of(given._recipe)
    if earlier is not None and str(path).lower().endswith(".h5ad") and "components" not in rows:
        # scanpy needs the scores beside the labels, and the genes behind them.
        traced = copy.copy(model)
        traced._recipe = replace(model._recipe, producer=earlier)
        own, before = traced_back(traced), traced_back(earlier)
        if before.key != own.key:
            own, rows = replace(own, earlier=before), {**rows, INPUT: given.to_dask()}
    return export_rows(rows, matrix, path, overwrite=overwrite, model=own)

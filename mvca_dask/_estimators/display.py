"""A fitted model under the names of its rows and columns: in tables and in HTML."""

from html import escape
from typing import Any

import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._matrix.axes import Axes, labelled
from mvca_dask._matrix.matching import feature_labels

#: The most components that a summary lists, and how many columns it names for each.
MOST_ROWS = 12
_NAMES_SHOWN = 3
#: The fitted values that a summary shows, by the words that it uses for them.
_FACTS = {
    "columns": "n_features_in_",
    "components": "n_components_",
    "solver": "solver_",
    "method": "method_",
    "fuzziness": "m_",
    "axes proved": "n_proved_",
    "ranks certain": "ranks_certain_",
    "iterations": "n_iter_",
    "converged": "converged_",
    "passes over the rows": "n_passes_",
    "error as a share of the data": "relative_error_",
    "inertia": "inertia_",
    "objective": "objective_",
    "partition coefficient": "partition_coefficient_",
    "reconstruction error": "reconstruction_err_",
    "truncation error": "truncation_error_",
}
_PER_COMPONENT = {
    "eigenvalue rank": "eigenvalue_ranks_",
    "eigenvalue": "eigenvalues_",
    "mean vector value": "mean_vector_values_",
    "share of the mean": "mean_vector_ratio_",
    "entropy value": "entropy_values_",
    "stability": "stability_",
    "off its curve": "misfits_",
    "variance": "explained_variance_",
    "share of the variance": "explained_variance_ratio_",
}


def row_index(samples: Axes) -> Any:
    """Return the labels of the kept rows, or None if they have none."""
    if len(samples.dims) > 1 or samples.dims[0] not in samples.coordinates:
        return None
    kept = samples.kept()
    own = Axes(kept.dims, kept.shape, {kept.dims[0]: kept.coordinates[kept.dims[0]]})
    return labelled(np.broadcast_to(False, own.shape), own).get_index(own.dims[0]).rename(None)


def top_features(
    vectors: Array, features: Axes, n: int, *, contrast: bool, signed: bool
) -> pd.DataFrame:
    """Return `Estimator.top_features`. An axis's sign is arbitrary, but centres are `signed`."""
    merits = vectors if contrast and signed else np.abs(vectors)
    if contrast:
        merits = merits - (merits.sum(axis=0) - merits) / max(len(merits) - 1, 1)
    places = np.argsort(-merits, axis=1, kind="stable")[:, :n]
    columns = {
        "component": np.arange(len(vectors)).repeat(places.shape[1]),
        "feature": np.asarray(feature_labels(features))[places].ravel(),
        "weight": np.take_along_axis(vectors, places, 1).ravel(),
    }
    if contrast:
        columns["contrast"] = np.take_along_axis(merits, places, 1).ravel()
    return pd.DataFrame(columns)


def facts(model: Any) -> dict[str, str]:
    """Return a model's scalar results as text, by their titles."""
    found = {word: getattr(model, name) for word, name in _FACTS.items() if hasattr(model, name)}
    if found.get("solver") in ("tall", "wide"):
        # Direct solvers do not iterate.
        for word in ("iterations", "converged", "axes proved", "ranks certain"):
            found.pop(word, None)
    return {word: _shown(word, value) for word, value in found.items()}


def per_component(model: Any, most_rows: int) -> tuple[dict[str, list[str]], int]:
    """Return the columns of a table with a row for each component, and how many it leaves out."""
    columns: dict[str, list[str]] = {}
    for word, name in _PER_COMPONENT.items():
        if hasattr(model, name):
            columns[word] = [_shown(word, value) for value in getattr(model, name)[:most_rows]]
    clusters = hasattr(model, "cluster_centers_")
    vectors = model.cluster_centers_ if clusters else getattr(model, "components_", None)
    if vectors is not None and hasattr(model, "feature_names_in_"):
        title, sizes = "largest columns", np.abs(vectors[:most_rows])
        if clusters and len(vectors) > 1:
            # The same columns tend to be the largest in every centre.
            title, sizes = "most above the mean centre", vectors[:most_rows] - vectors.mean(axis=0)
        tops = [np.argsort(-row, kind="stable")[:_NAMES_SHOWN] for row in sizes]
        names = model.feature_names_in_
        columns[title] = [
            ", ".join(names[top[row[top] > 0]]) for row, top in zip(sizes, tops, strict=True)
        ]
    if not columns:
        return {}, 0
    width = len(model.get_feature_names_out())
    numbers = [str(index) for index in range(min(width, most_rows))]
    return {"cluster" if clusters else "component": numbers, **columns}, width - len(numbers)


def _shown(word: str, value: Any) -> str:
    if "share" in word or word.startswith("off"):
        # MVCA's first axis often holds over 99.99%, which must not read as all.
        digits = 8 if value > 0.9999 else 4
        return "" if np.isnan(value) else f"{100 * value:.{digits}g}%"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def summary_html(model: Any) -> str:
    """Return what a notebook shows of a fitted model."""
    columns, n_more = per_component(model, MOST_ROWS)
    parts = [
        f"<p><code>{escape(repr(model))}</code>, fitted</p>",
        pd.DataFrame([facts(model)]).to_html(index=False, border=0),
        pd.DataFrame(columns).to_html(index=False, border=0) if columns else "",
        f"<p>and {n_more:,} more</p>" if n_more else "",
        *(f"<p><strong>Warning:</strong> {escape(note)}</p>" for note in model.warnings_),
    ]
    # Jupyter would otherwise typeset what lies between two dollar signs in the names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

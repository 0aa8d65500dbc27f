"""A fitted model under the names of its rows and columns: in tables, HTML and an AnnData."""

from collections.abc import Mapping
from html import escape
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes, labelled, unflatten
from mvca_dask._matrix.matching import index_of, is_named, places_of
from mvca_dask._matrix.matrix import model_of
from mvca_dask._storage.exports import Components, anndata_slot, vectors_slot

#: The key, within `uns[key]`, that says which model wrote the scores.
_WRITER = "mvca_dask"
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


def default_variable(model: Any, annotated: Any) -> str | None:
    """Return the entry of an AnnData's obsm that a model applies to, or None for its usual input.

    Each fit of a PCA has axes of its own, so another fit's scores have the right shape and give
    wrong answers. So scores are taken only on evidence that they are the right ones.
    """
    recipe = model._recipe
    # The digest of the model whose scores were fitted, and the variable that was, if known.
    producer, variable = recipe.history.scores_of, recipe.variable or ""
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
        return model_of(scores)
    # A subset of the cells stays within the recorded range. Another tool's scores would not.
    low, high = about[_WRITER]["range"]
    kept = len(low) == scores.shape[1] and not np.any((scores < low) | (scores > high))
    return str(about[_WRITER]["model"]) if kept else model_of(scores)


def annotate(
    model: Any, annotated: Any, rows: Any, components: Components, digest: str, *, of_genes: bool
) -> None:
    """Write results into an AnnData. `of_genes` says that the model's columns are its variables."""
    about = {
        name: getattr(model, f"explained_{name}_")
        for name in ("variance", "variance_ratio")
        if hasattr(model, f"explained_{name}_")
    }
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
            annotated.uns[key] = {**about, _WRITER: {"model": digest, "range": extremes}}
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


def _table(columns: Mapping[str, list[str]]) -> str:
    head = "".join(f"<th>{escape(title)}</th>" for title in columns)
    cells = ([f"<td>{escape(cell)}</td>" for cell in column] for column in columns.values())
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def summary_html(model: Any) -> str:
    """Return what a notebook shows of a fitted model."""
    columns, n_more = per_component(model, MOST_ROWS)
    parts = [
        f"<p><code>{escape(repr(model))}</code>, fitted</p>",
        _table({word: [value] for word, value in facts(model).items()}),
        _table(columns) if columns else "",
        f"<p>and {n_more:,} more</p>" if n_more else "",
        *(f"<p><strong>Warning:</strong> {escape(note)}</p>" for note in model.warnings_),
    ]
    # Jupyter would otherwise typeset what lies between two dollar signs in the names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

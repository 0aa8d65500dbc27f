"""A fitted model in a few facts and a table, as a notebook and a report show it."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils import estimator_html_repr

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


class Displayed:
    """IPython's display protocol. Until it is fitted, a model shows scikit-learn's diagram."""

    def _repr_html_(self) -> str | None:
        if get_config()["display"] == "text":
            return None
        return _summary(self) if hasattr(self, "n_passes_") else str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        html = self._repr_html_()
        return {"text/plain": repr(self)} | ({} if html is None else {"text/html": html})


def as_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def facts(model: Any) -> dict[str, str]:
    found = {word: getattr(model, name) for word, name in _FACTS.items() if hasattr(model, name)}
    if found.get("solver") in ("tall", "wide"):
        # These solve directly, so these say nothing.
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
    return _percent(value) if "share" in word or word.startswith("off") else as_text(value)


def _percent(share: float) -> str:
    if np.isnan(share):
        return ""
    # MVCA's first axis often holds over 99.99%, which must not read as all.
    return f"{100 * share:.{8 if share > 0.9999 else 4}g}%"


def _row(cells: Iterable[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _table(columns: Mapping[str, list[str]]) -> str:
    body = "".join(_row(cells, "td") for cells in zip(*columns.values(), strict=True))
    return f"<table><thead>{_row(columns, 'th')}</thead><tbody>{body}</tbody></table>"


def _summary(model: Any) -> str:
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

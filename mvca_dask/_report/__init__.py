"""One self-contained HTML page about a saved result, made from the template `page.html`."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np

from mvca_dask._core.errors import InputError
from mvca_dask._estimators import display
from mvca_dask._estimators.base import PathLike
from mvca_dask._estimators.loading import estimator_of
from mvca_dask._matrix.axes import Axes
from mvca_dask._report.figures import figures_of
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import shape_text
from mvca_dask._storage.result_reader import read_result
from mvca_dask._storage.results import Result
from mvca_dask._storage.staging import check_file, writing_file
from mvca_dask.plot._canvas import require

#: How many components or clusters the table lists.
MOST_ROWS = 30
#: Each method's name, and what it does in a sentence.
_METHODS = {
    "MVCA": (
        "Mean vector component analysis",
        "It keeps the axes that preserve most of the mean row's length and direction. These need "
        "not be the axes of most variance, and the scores are not centred.",
    ),
    "PCA": ("Principal component analysis", "It keeps the axes along which the rows vary most."),
    "KernelECA": (
        "Kernel entropy component analysis",
        "It keeps the axes of a kernel's feature space that preserve most of the entropy estimate.",
    ),
    "NMF": (
        "Non-negative matrix factorisation",
        "It writes each row as a sum of non-negative components. A row's scores are the amounts.",
    ),
    "ConsensusNMF": (
        "Consensus NMF",
        "It writes each row as a sum of the non-negative components that recur over many starts. "
        "A stability near 1 marks a component that every start finds.",
    ),
    "Unmixing": (
        "Unmixing",
        "It finds the pure sources of which the rows are mixtures. A row's scores are the amounts.",
    ),
    "KMeans": ("k-means", "It puts each row in the cluster whose centre is nearest."),
    "FuzzyCMeans": (
        "Fuzzy c-means",
        "It gives each row a membership of every cluster. These sum to 1, and the largest is the "
        "row's label.",
    ),
}


def write_report(
    result_path: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write an HTML page about a saved result. It appears whole or not at all.

    `storage_options` is used to open the result, and is never shown on the page.
    """
    require("matplotlib")
    require("jinja2")
    import jinja2

    source, target = Location.of(result_path, storage_options), Location.of(output)
    # Requiring the suffix also stops a mistyped command from overwriting the data.
    if not target.local or target.path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write {target}: a report is a file on a disk, ending in .html.")
    check_file(target.path, overwrite=overwrite, inputs=[source])
    result = read_result(result_path, storage_options)
    model = estimator_of(result)
    title, explanation = _METHODS[result.method]
    table, n_more = display.per_component(model, MOST_ROWS)
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = template.render(
        title=title,
        explanation=explanation,
        location=str(source),
        version=result.package_version,
        warnings=model.warnings_,
        sections={
            "Data": _data(result),
            "Fit": {k: v for k, v in display.facts(model).items() if k != "columns"},
            "Parameters": shown_parameters(result),
        },
        table=table,
        n_more=n_more,
        figures=[figure for step in (*result.earlier, result) for figure in figures_of(step)],
        has_rows=bool(result.rows),
    )
    with writing_file(target.path, overwrite=overwrite) as path:
        path.write_text(page, "utf-8", errors="replace")


def _data(result: Result) -> dict[str, str]:
    """Return what is known of the data that the model, or a pipeline's first step, was given."""
    recipe = (*result.earlier, result)[0].recipe
    found = {
        "source": result.origin and result.origin.description,
        "variable": recipe.variable,
        "rows": result.samples and _extent(result.samples),
        "columns": _extent(recipe.features),
        "columns dropped": ", ".join(map(str, recipe.dropped)),
        "prepared": recipe.words,
        "pipeline": ", then ".join(one.method for one in (*result.earlier, result) if result.names),
        "saved for each row": ", ".join(result.rows),
    }
    return {word: text for word, text in found.items() if text}


def _extent(axes: Axes) -> str:
    text = f"{axes.n_kept:,}" + (f" of {axes.size:,}" if axes.keep is not None else "")
    if len(axes.dims) == 1:
        return text
    return f"{text} ({', '.join(axes.dims)}: {shape_text(axes.shape)})"


def shown_parameters(result: Result) -> dict[str, Any]:
    """Return the parameters that are set, with each array replaced by its shape."""
    return {
        name: f"an array of {shape_text(value.shape)}" if isinstance(value, np.ndarray) else value
        for name, value in result.parameters.items()
        if value is not None
    }

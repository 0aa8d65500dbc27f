"""One self-contained HTML page about a saved result, made from the template `page.html`."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import numpy as np

from mvca_dask import plot
from mvca_dask._core.errors import InputError
from mvca_dask._estimators import display, tracing
from mvca_dask._estimators.base import PathLike
from mvca_dask._estimators.loading import load, steps_of
from mvca_dask._matrix.axes import Axes, labelled, unflatten_lazily
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import shape_text
from mvca_dask._storage.folder import check_file, writing_file
from mvca_dask._storage.result_reader import read_result
from mvca_dask._storage.results import Result
from mvca_dask.plot._canvas import MOST_PANELS, require
from mvca_dask.plot._components import fullest_cuts, natural_kind
from mvca_dask.plot._scores import over_time

#: How many components or clusters the table lists.
MOST_ROWS = 30
# Text stays text, so that the browser's fonts draw names in any script. The fixed salt makes the
# SVG's identifiers, and so the page, the same on every run.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "mvca-dask", "savefig.dpi": 160}
_CAPTIONS = {
    "curves": "Each is a curve over the columns.",
    "images": "Each is drawn in the source's shape, on a colour scale of its own.",
    "words": "The columns that weigh most in each.",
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
    from matplotlib import pyplot

    source, target = Location.of(result_path, storage_options), Location.of(output)
    # Requiring the suffix also stops a mistyped command from overwriting the data.
    if not target.local or target.path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write {target}: a report is a file on a disk, ending in .html.")
    check_file(target.path, overwrite=overwrite, inputs=[source])
    result = read_result(result_path, storage_options)
    models = [model for _, model in steps_of(load(result_path, storage_options=storage_options))]
    pyplot.switch_backend("agg")  # No window opens, and no display is needed.
    with pyplot.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figures = [
            {"title": title, "caption": caption, "image": _data_url(axes, step)}
            for step, own in zip((*result.earlier, result), models, strict=True)
            for title, caption, axes in _figures(step, own)
        ]
    table, n_more = display.per_component(models[-1], MOST_ROWS)
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = template.render(
        method=result.method,
        location=str(source),
        version=result.package_version,
        warnings=models[-1].warnings_,
        sections={
            "Data": data_facts(result),
            "Fit": {k: v for k, v in display.facts(models[-1]).items() if k != "columns"},
            "Parameters": shown_parameters(result),
        },
        table=table,
        n_more=n_more,
        figures=figures,
        has_rows=bool(result.rows),
    )
    with writing_file(target.path, overwrite=overwrite) as path:
        path.write_text(page, "utf-8", errors="replace")


def data_facts(result: Result) -> dict[str, str]:
    """Return what is known of the data that the model, or a pipeline's first step, was given."""
    recipe = (*result.earlier, result)[0].recipe
    rows = [f"{name} ({shape_text(values.shape)})" for name, values in result.rows.items()]
    found = {
        "source": result.origin and result.origin.description,
        "variable": ", ".join(np.ravel(recipe.variable or "")),
        "rows": result.samples and _extent(result.samples),
        "columns": _extent(recipe.features),
        "columns dropped": ", ".join(map(str, recipe.dropped)),
        "prepared": recipe.words,
        "pipeline": ", then ".join(one.method for one in (*result.earlier, result) if result.names),
        "saved for each row": ", ".join(rows),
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


def _figures(result: Result, model: Any) -> Iterator[tuple[str, str, Any]]:
    """Draw one model and the rows saved with it. Yield each figure's title, caption and axes."""
    if hasattr(model, "spectrum_"):
        caption = (
            "PCA would keep the axes from left to right, in the order of their eigenvalues (the "
            "line). This method keeps those with the tallest bars, which bear the numbers of "
            "their components."
        )
        yield "Spectrum", caption, plot.spectrum(model)
    elif hasattr(model, "explained_variance_"):
        yield "Spectrum", "How much of the variance the components hold.", plot.spectrum(model)

    clusters, traced = hasattr(model, "cluster_centers_"), tracing.traced_back(model)
    if (values := traced.vectors) is not None:
        kind = natural_kind(values, traced.features)
        title, caption = "Centres" if clusters else "Components", _CAPTIONS[kind]
        if clusters and kind == "words" and len(values) > 1:
            caption = "The columns in which each differs most from the mean of the centres."
        yield title, caption + _first_of(len(values)), plot.components(model)
    for index, misfit in enumerate(getattr(model, "misfits_", ())):
        if np.isfinite(misfit):
            caption = f"Scaled to the samples (rings), component {index} is {misfit:.1%} off them."
            axes = plot.components(model, kind="curves", which=[index])
            yield "Scaling to a curve", caption, axes

    rows, samples = result.rows, result.samples
    if samples is not None and sum(size > 1 for size in samples.shape) > 1:
        yield from _maps(rows, samples)
    for name, noun in (("scores", "component"), ("memberships", "cluster")):
        if samples and name in rows and (grid := over_time(rows[name], samples, noun)) is not None:
            caption = "Where rows crowd, the line is their mean and the band is their range."
            yield f"{name.capitalize()} over time", caption + _first_of(rows[name].shape[1]), grid
    if "labels" in rows:
        yield "Cluster sizes", "How many rows have each label.", plot.sizes(rows["labels"])
    if "scores" in rows and rows["scores"].shape[1] > 1:
        caption = "The rows along each pair of the leading components."
        if hasattr(model, "spectrum_"):
            caption += " Rows that differ only in size lie on one ray from the origin."
        yield "Scores", caption, plot.pairs(rows["scores"], max_points=5000)
    if len(getattr(model, "history_", ())) > 1:
        caption = "What the method minimises. Iterations on a sample, if any, came before these."
        yield "Convergence", caption, plot.convergence(model)


def _maps(results: Mapping[str, Any], samples: Axes) -> Iterator[tuple[str, str, Any]]:
    """Draw the rows' results as images, for rows that are the pixels or voxels of one."""
    at = fullest_cuts(samples)
    masked = "" if samples.keep is None else " Places that were left out are {}."
    for name, rows in results.items():
        values = unflatten_lazily(rows, samples)
        if name == "labels":
            caption = "Each place's cluster." + masked.format("white")
            yield "Label map", caption, plot.label_map(labelled(values, samples), at=at)
        else:
            image = labelled(values, samples, after=("component",)).rename(name)
            title = f"{name.removesuffix('s').capitalize()} maps"
            caption = f"Each place's {name}, on a colour scale for each map."
            caption += masked.format("grey") + _first_of(rows.shape[1])
            yield title, caption, plot.component_maps(image, at=at)


def _first_of(count: int) -> str:
    return f" These are the first {MOST_PANELS} of {count:,}." if count > MOST_PANELS else ""


def _data_url(axes: Any, result: Result) -> str:
    """Encode the figure of these axes as SVG, and close it. A scan's maps get its voxels' shape."""
    from matplotlib import pyplot

    geometry = result.origin and result.origin.geometry
    for panel in np.ravel(axes):
        if geometry and panel.get_xlabel() == "x" and panel.get_ylabel() in ("y", ""):
            width, height = np.linalg.norm(np.array(geometry["affine"])[:3, :2], axis=0)
            panel.set_aspect(height / width if width and height else 1)
    svg = io.BytesIO()
    panel.figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    pyplot.close(panel.figure)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

"""Which figures a report shows for a result, and their drawing as embedded SVG images."""

import base64
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mvca_dask import plot
from mvca_dask._estimators.loading import estimator_of
from mvca_dask._matrix.axes import Axes, labelled, unflatten_lazily
from mvca_dask._storage.results import Result
from mvca_dask.plot._canvas import DETACHED, MOST_PANELS
from mvca_dask.plot._components import fullest_cuts, natural_kind

# Text stays text, so that the browser's fonts draw names in any script. The fixed salt makes the
# SVG's identifiers, and so the page, the same on every run.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "mvca-dask", "savefig.dpi": 160}
_CAPTIONS = {
    "curves": "Each is a curve over the columns.",
    "images": "Each is drawn in the source's shape, on a colour scale of its own.",
    "words": "The columns that weigh most in each.",
}


class Figure(NamedTuple):
    title: str
    caption: str
    #: A data URL.
    image: str


def figures_of(result: Result) -> list[Figure]:
    """Draw the figures of one model and of the rows saved with it, in the page's order."""
    from matplotlib import style

    model = estimator_of(result)
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figures = [*_of_model(model, result), *_of_rows(model, result)]
        if len(getattr(model, "history_", ())) > 1:
            caption = (
                "What the method minimises. Iterations on a sample, if any, came before these."
            )
            figures.append(_figure("Convergence", caption, plot.convergence(model, ax=DETACHED)))
    return figures


def _of_model(model: Any, result: Result) -> Iterator[Figure]:
    if hasattr(model, "spectrum_"):
        caption = (
            "PCA would keep the axes from left to right, in the order of their eigenvalues (the "
            "line). This method keeps those with the tallest bars, which bear the numbers of "
            "their components."
        )
        yield _figure("Spectrum", caption, plot.spectrum(model, ax=DETACHED))
    elif hasattr(model, "explained_variance_"):
        caption = "How much of the variance the components hold."
        yield _figure("Spectrum", caption, plot.spectrum(model, ax=DETACHED))

    clusters = hasattr(model, "cluster_centers_")
    values = model.cluster_centers_ if clusters else getattr(model, "components_", None)
    if values is not None:
        kind = natural_kind(values, result.recipe.features)
        caption = _CAPTIONS[kind]
        if clusters and kind == "words" and len(values) > 1:
            caption = "The columns in which each differs most from the mean of the centres."
        axes = _with_voxel_shape(plot.components(model, ax=DETACHED), result)
        title = "Centres" if clusters else "Components"
        yield _figure(title, caption + _first_of(len(values)), axes)

    for index in np.flatnonzero(np.isfinite(getattr(model, "misfits_", ()))).tolist():
        caption = (
            f"Component {index} was scaled to the samples, drawn as rings, and is "
            f"{model.misfits_[index]:.1%} off them."
        )
        axes = plot.components(model, kind="curves", which=[index], ax=DETACHED)
        yield _figure("Scaling to a curve", caption, axes)


def _of_rows(model: Any, result: Result) -> Iterator[Figure]:
    rows, samples = result.rows, result.samples
    if samples is None:
        return
    if sum(size > 1 for size in samples.shape) > 1:
        yield from _maps(result, samples)
    if "labels" in rows:
        axes = plot.sizes(rows["labels"], ax=DETACHED)
        yield _figure("Cluster sizes", "How many rows have each label.", axes)
    if "scores" in rows and rows["scores"].shape[1] > 1:
        caption = "The rows along each pair of the leading components."
        if hasattr(model, "spectrum_"):
            caption += " Rows that differ only in size lie on one ray from the origin."
        yield _figure("Scores", caption, plot.pairs(rows["scores"], max_points=5000, ax=DETACHED))


def _maps(result: Result, samples: Axes) -> Iterator[Figure]:
    """Draw the rows' results as images, for rows that are the pixels or voxels of one."""
    at = fullest_cuts(samples)
    masked = "" if samples.keep is None else " Places that were left out are {}."
    for name, rows in result.rows.items():
        values = unflatten_lazily(rows, samples)
        axes: Any
        if name == "labels":
            axes = plot.label_map(labelled(values, samples), at=at, ax=DETACHED)
            title, caption = "Label map", "Each place's cluster." + masked.format("white")
        else:
            image = labelled(values, samples, after=("component",)).rename(name)
            axes = plot.component_maps(image, at=at, ax=DETACHED)
            title = f"{name.removesuffix('s').capitalize()} maps"
            caption = f"Each place's {name}, on a colour scale for each map."
            caption += masked.format("grey") + _first_of(rows.shape[1])
        yield _figure(title, caption, _with_voxel_shape(axes, result))


def _with_voxel_shape(axes: Any, result: Result) -> Any:
    """Give any maps of a scan the aspect ratio of its voxels, and return the axes."""
    geometry = result.origin and result.origin.geometry
    for panel in np.ravel(axes):
        if geometry and {panel.get_xlabel(), panel.get_ylabel()} <= {"x", "y", ""}:
            width, height = np.linalg.norm(np.array(geometry["affine"])[:3, :2], axis=0)
            panel.set_aspect(height / width if width and height else 1)
    return axes


def _first_of(count: int) -> str:
    return f" These are the first {MOST_PANELS} of {count:,}." if count > MOST_PANELS else ""


def _figure(title: str, caption: str, axes: Any) -> Figure:
    """Encode the matplotlib figure that holds these axes."""
    svg = io.BytesIO()
    np.ravel(axes)[0].figure.savefig(
        svg, format="svg", bbox_inches="tight", metadata={"Date": None}
    )
    encoded = base64.b64encode(svg.getvalue()).decode()
    return Figure(title, caption, f"data:image/svg+xml;base64,{encoded}")

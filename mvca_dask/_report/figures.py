"""The figures that suit a result, as images that a page can hold."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mvca_dask import plot
from mvca_dask._matrix.axes import Axes, unflatten_lazily
from mvca_dask._matrix.matrix import labelled
from mvca_dask._storage.result_reader import Result
from mvca_dask.plot._canvas import DETACHED, MOST_PANELS
from mvca_dask.plot._components import fullest_cuts, natural_kind

# Text stays text, so that the browser's fonts draw names in any script.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "mvca-dask", "savefig.dpi": 160}
_KINDS = {
    "curves": "Each is a curve over the columns.",
    "images": "Each is drawn in the source's shape, on a colour scale of its own.",
    "words": "The columns that weigh most in each.",
}


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    #: A data URL.
    image: str


@dataclass(frozen=True)
class _Wanted:
    title: str
    caption: str
    draw: Callable[..., Any]


def figures_of(model: Any, result: Result) -> list[Figure]:
    wanted = [*_of_spectrum(model), *_of_components(model, result), *_of_scaling(model)]
    wanted += _of_rows(model, result)
    if len(getattr(model, "history_", ())) > 1:
        caption = "What the method minimises. Iterations on a sample, if any, came before these."
        wanted.append(_Wanted("Convergence", caption, partial(plot.convergence, model)))
    return [Figure(one.title, one.caption, _image(one)) for one in wanted]


def _of_spectrum(model: Any) -> Iterator[_Wanted]:
    draw = partial(plot.spectrum, model)
    if hasattr(model, "spectrum_"):
        caption = (
            "PCA would keep the axes from left to right, in the order of their eigenvalues (the "
            "line). This method keeps those with the tallest bars, which bear the numbers of "
            "their components."
        )
        yield _Wanted("Spectrum", caption, draw)
    elif hasattr(model, "explained_variance_"):
        yield _Wanted("Spectrum", "How much of the variance the components hold.", draw)


def _of_components(model: Any, result: Result) -> Iterator[_Wanted]:
    clusters = hasattr(model, "cluster_centers_")
    values = model.cluster_centers_ if clusters else getattr(model, "components_", None)
    if values is None:
        return
    features = result.recipe.features
    kind = natural_kind(values, features)
    draw = partial(_in_space, result, partial(plot.components, model))
    title = "Centres" if clusters else "Components"
    caption = _KINDS[kind]
    if clusters and kind == "words" and len(values) > 1:
        caption = "The columns in which each differs most from the mean of the centres."
    yield _Wanted(title, caption + _first_of(len(values)), draw)


def _of_scaling(model: Any) -> Iterator[_Wanted]:
    for index in np.flatnonzero(np.isfinite(getattr(model, "misfits_", ()))).tolist():
        caption = (
            f"Component {index} was scaled to the samples, drawn as rings, and is "
            f"{model.misfits_[index]:.1%} off them."
        )
        draw = partial(plot.components, model, kind="curves", which=[index])
        yield _Wanted("Scaling to a curve", caption, draw)


def _of_rows(model: Any, result: Result) -> Iterator[_Wanted]:
    rows, samples = result.rows, result.samples
    if samples is None:
        return
    if sum(size > 1 for size in samples.shape) > 1:
        yield from _maps(result, samples)
    if "labels" in rows:
        draw = partial(plot.sizes, rows["labels"])
        yield _Wanted("Cluster sizes", "How many rows have each label.", draw)
    if "scores" in rows and rows["scores"].shape[1] > 1:
        caption = "The rows along each pair of the leading components."
        if hasattr(model, "spectrum_"):
            caption += " Rows that differ only in size lie on one ray from the origin."
        yield _Wanted("Scores", caption, partial(plot.pairs, rows["scores"], max_points=5000))


def _maps(result: Result, samples: Axes) -> Iterator[_Wanted]:
    at = fullest_cuts(samples)
    masked = "" if samples.keep is None else " Places that were left out are {}."
    for name, rows in result.rows.items():
        folded = labelled(
            unflatten_lazily(rows, samples), samples, after=("component",) * (rows.ndim - 1)
        )
        if name == "labels":
            draw = partial(_in_space, result, partial(plot.label_map, folded, at=at))
            yield _Wanted("Label map", "Each place's cluster." + masked.format("white"), draw)
        else:
            draw = partial(
                _in_space, result, partial(plot.component_maps, folded.rename(name), at=at)
            )
            k = rows.shape[1]
            caption = f"Each place's {name}, on a colour scale for each map."
            caption += masked.format("grey") + _first_of(k)
            title = f"{name.removesuffix('s').capitalize()} maps"
            yield _Wanted(title, caption, draw)


def _in_space(result: Result, draw: Callable[..., Any], ax: Any) -> Any:
    """Draw, and give any maps of a scan the true shape of its voxels."""
    geometry = result.origin and result.origin.geometry
    axes = draw(ax=ax)
    for panel in np.ravel(axes):
        if geometry and {panel.get_xlabel(), panel.get_ylabel()} <= {"x", "y", ""}:
            width, height = np.linalg.norm(np.array(geometry["affine"])[:3, :2], axis=0)
            panel.set_aspect(height / width if width and height else 1)
    return axes


def _first_of(count: int) -> str:
    return f" These are the first {MOST_PANELS} of {count:,}." if count > MOST_PANELS else ""


def _image(wanted: _Wanted) -> str:
    from matplotlib import style

    encoded = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = np.ravel(wanted.draw(ax=DETACHED))[0].figure
        canvas.savefig(encoded, format="svg", bbox_inches="tight", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(encoded.getvalue()).decode()}"

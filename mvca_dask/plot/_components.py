"""A model's components or centres, as curves, images or their largest columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes as Features
from mvca_dask._matrix.axes import labelled, unflatten
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import PALETTE, VERBATIM, shown
from mvca_dask.plot._maps import COMPONENT, Plane, plane_dims, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KINDS = ("auto", "curves", "images", "words")
#: With more unnamed columns than this, "auto" draws curves only if they are smooth.
MOST_UNORDERED = 100
_COLOURS = [tuple(colour) for colour in PALETTE]
_DASHES = ("-", "--", "-.", ":")


def components(
    model: Any,
    *,
    kind: str = "auto",
    which: Iterable[int] | None = None,
    names: Sequence[Any] | None = None,
    n_words: int = 10,
    shape: Sequence[int] | None = None,
    at: Mapping[str, int] | None = None,
    ax: Any = None,
) -> "Axes | Array":
    """Draw a model's components, or its cluster centres, in the form of the source's columns.

    Parameters
    ----------
    model : fitted estimator
        Any but KernelECA, whose axes are not in the space of the columns.
    kind : {"auto", "curves", "images", "words"}, default "auto"
        "words" lists the columns that weigh most, or in which a centre differs most from the mean
        of the centres. "auto" draws images where the columns came from two or more axes, words
        where they have names or are many and in no order, and otherwise curves: against time for
        a BIDS scan. A curve that was rescaled is drawn with its samples.
    which : iterable of int, optional
        The components to draw. By default the first ten.
    names : sequence of str, optional
        For words: a name for each column, such as a vocabulary.
    n_words : int, default 10
        For words: how many to list.
    shape : sequence of int, optional
        For images: the shape of one, where the source holds them flat.
    at : dict, optional
        For images: where to cut a volume, as in :func:`label_map`.
    ax : Axes or array of Axes, optional
        Images and words take one to divide, or one for each component.

    Returns
    -------
    Axes or ndarray of Axes
        One for curves, and otherwise one for each component.
    """
    values = canvas.fitted(
        model, "components_", "cluster_centers_", need="components among the columns"
    )
    features = model._recipe.features
    if kind not in KINDS:
        raise InputError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    if kind == "auto":
        given = "words" if names is not None else "images" if shape is not None else None
        kind = given or natural_kind(values, features)
    owners = {"names": (names, "words"), "shape": (shape, "images"), "at": (at, "images")}
    for option, (value, owner) in owners.items():
        if value is not None and kind != owner:
            raise InputError(f"{option} is for kind={owner!r}, but these are drawn as {kind}.")
    indices = canvas.chosen(which, len(values))
    noun = "component" if hasattr(model, "components_") else "centre"
    titles = [f"{noun} {index}" for index in indices]
    if kind == "curves":
        return _curves(canvas.one_axes(ax), model, values, indices, titles, features)
    if kind == "images":
        return _plane(values[indices], features, shape, at).draw_each(ax, titles)
    canvas.check_count("n_words", n_words)
    measure = "weight" if noun == "component" else "value"
    if noun == "centre" and len(values) > 1:
        # The same columns tend to be the largest in every centre.
        values, measure = values - values.mean(axis=0), "centre − mean centre"
    axes = _words(ax, values, indices, titles, _names(names, features), n_words)
    for panel in axes:
        panel.set_xlabel(measure)
    return axes


def natural_kind(values: Array, features: Features) -> str:
    """Return what kind="auto" draws for (k, columns) components."""
    if sum(size > 1 for size in features.shape) > 1:
        return "images"
    if _positions(features) is not None:
        return "curves"
    if features.names is not None:
        return "words"
    # Unrelated neighbours' mean squared difference is twice the variance. Over half that is rough.
    rough = np.square(np.diff(values)).sum() > values.shape[1] * values.var(axis=1).sum()
    return "words" if rough and values.shape[1] > MOST_UNORDERED else "curves"


def fullest_cuts(axes: Features) -> dict[str, int]:
    """Return the `at` of the slice in which the mask keeps the most pixels."""
    if axes.keep is None:
        return {}
    drawn = plane_dims(dict(zip(axes.dims, axes.shape, strict=True)))
    counts = axes.keep.reshape(axes.shape).sum(axis=tuple(map(axes.dims.index, drawn)))
    # Of equally full slices, the middle one.
    ties = np.argwhere(counts == counts.max())
    cut = [dim for dim in axes.dims if dim not in drawn]
    return dict(zip(cut, ties[len(ties) // 2].tolist(), strict=True))


def _positions(features: Features) -> tuple[Array, str] | None:
    """Return where each of the source's columns lies along its one axis, and that axis's title."""
    whole = Features(features.dims, features.shape, features.coordinates)
    if (starts := whole.labels("frame_start")) is not None:
        durations = whole.labels("frame_duration")
        return (starts + (0 if durations is None else durations / 2)) / 60, "time (min)"
    dim = features.dims[int(np.argmax(features.shape))]
    if (labels := whole.labels(dim)) is None:
        return None
    try:
        # A table's header may be numbers, such as wavelengths.
        numbers = labels.astype(float)
    except ValueError:
        return None
    steps = np.diff(numbers)
    in_order = (steps > 0).all() or (steps < 0).all()
    return (numbers, titled(dim, features.coordinates[dim].attrs)) if in_order else None


def _curves(
    ax: "Axes", model: Any, values: Array, indices: list[int], titles: list[str], features: Features
) -> "Axes":
    counted = "frame" if features.dims == ("frame",) else "column"
    along = _positions(features) if features.size in features.shape else None
    x, title = along or (np.arange(features.size), counted)
    lines, marker = [], "." if len(x) <= 40 else ""
    for index in indices:
        # A column that was left out is a gap.
        curve = unflatten(values[index], features).ravel()
        dashes = _DASHES[index % len(_DASHES)]
        lines += ax.plot(x, curve, color=_COLOURS[index % len(_COLOURS)], ls=dashes, marker=marker)
    for index in indices:
        if hasattr(model, "misfits_") and np.isfinite(misfit := model.misfits_[index]):
            samples = unflatten(model.reference_curves_[index], features).ravel()
            lines += ax.plot(x, samples, "o", color=_COLOURS[index % len(_COLOURS)], mfc="none")
            titles = [*titles, f"samples for {index}: {misfit:.1%} off"]
    if values[indices].min() < 0 < values[indices].max():
        ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    if x.dtype.kind == "i":
        canvas.whole_ticks(ax.xaxis)
    ax.set_xlabel(title, **VERBATIM)
    ax.set_ylabel("value")
    canvas.legend(ax, lines, titles)
    return ax


def _plane(
    values: Array, features: Features, shape: Sequence[int] | None, at: Mapping[str, int] | None
) -> Plane:
    """Fold (k, columns) components into images, and return one slice of them."""
    if shape is not None:
        sides = tuple(np.ravel(shape).tolist())
        whole = all(isinstance(side, int) and side > 0 for side in sides)
        if not whole or len(sides) < 2 or math.prod(sides) != features.size:
            raise InputError(f"The {features.size} columns are no image of shape {shape!r}.")
        dims = ("y", "x") if len(sides) == 2 else tuple(f"dim_{i}" for i in range(len(sides)))
        features = Features(dims, sides, keep=features.keep)
    if len(features.shape) < 2:
        raise InputError("The columns came from one axis. Give the shape of an image as shape.")
    images = labelled(unflatten(values, features, 1), features, before=(COMPONENT,))
    return Plane.of(images, fullest_cuts(features) if at is None else at)


def _names(names: Sequence[Any] | None, features: Features) -> Array:
    """Return a name for each column of the fit. `names` may include the columns left out."""
    kept = np.arange(features.size) if features.keep is None else np.flatnonzero(features.keep)
    if names is None:
        own = features.names
        return np.char.add("column ", kept.astype(str)) if own is None else own
    given = np.asarray(names, object)
    if given.shape not in ((features.size,), kept.shape):
        raise InputError(f"names must name each of the {len(kept)} columns, but has {given.size}.")
    return given[kept] if len(given) == features.size else given


def _words(
    ax: Any, values: Array, indices: list[int], titles: list[str], names: Array, count: int
) -> Array:
    """Draw the `count` largest weights of each component as bars, a panel each."""
    count = min(count, len(names))
    axes = canvas.panels(
        ax, len(indices), canvas.even_columns(len(indices), 3), (3.2, 1.1 + 0.19 * count)
    )
    for panel, index, title in zip(axes, indices, titles, strict=True):
        weights = values[index]
        top = np.arange(count)  # Where every column is listed, one order lets panels be compared.
        if count < len(names):
            top = np.argsort(-np.abs(weights), kind="stable")[:count]
            top = top[np.argsort(-weights[top], kind="stable")]
        panel.barh(range(count), weights[top], color=_COLOURS[index % len(_COLOURS)])
        panel.set_yticks(range(count), [shown(name) for name in names[top]], **VERBATIM)
        panel.axvline(0, color="0.3", linewidth=0.8)
        panel.set_ylim(count - 0.4, -0.6)
        panel.set_title(title, size="medium")
        panel.tick_params(labelsize="small")
        if count == len(names) and panel is not axes[0]:
            panel.sharex(axes[0])
    return axes

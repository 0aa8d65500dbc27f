"""Components and per-row results in the form of their source: as curves, images or words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._estimators import parameters, tracing
from mvca_dask._matrix.axes import Axes as Features
from mvca_dask._matrix.axes import labelled, unflatten
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import LIGHT_GREY, PALETTE, VERBATIM, Key, shown

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

COMPONENT = "component"
#: A longer side is subsampled to at most this many pixels.
MOST_PIXELS = 1000
#: Names of axes that are drawn horizontally, and vertically.
_ACROSS = ("x", "lon", "longitude")
_UP = ("y", "lat", "latitude")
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
        Any but KernelECA, whose axes are not in the space of the columns. A model of another's
        scores, as in a pipeline, is drawn in the columns of that one's input.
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
        For images: where to cut a volume, as in :func:`label_map`. Variables that are side by side
        get a panel each, unless this chooses one.
    ax : Axes or array of Axes, optional
        Curves take and return one. Images and words take one to divide, or one for each
        component, and return an array.
    """
    canvas.fitted(model, "components_", "cluster_centers_", need="components among the columns")
    traced = tracing.traced_back(model)
    values, features = np.asarray(traced.vectors), traced.features
    if parameters.choice("kind", kind, KINDS) == "auto":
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
        return _images(ax, values[indices], titles, features, shape, at)

    parameters.count("n_words", n_words)
    words = _names(names, features)
    measure = "weight" if noun == "component" else "value"
    if noun == "centre" and len(values) > 1:
        # The same columns tend to be the largest in every centre.
        values, measure = values - values.mean(axis=0), "centre − mean centre"
    count, n_columns = min(n_words, len(words)), canvas.even_columns(len(indices), 3)
    axes = canvas.panels(ax, len(indices), n_columns, (3.2, 1.1 + 0.19 * count))
    for panel, index, title in zip(axes, indices, titles, strict=True):
        _draw_words(panel, values[index], words, count, _COLOURS[index % len(_COLOURS)])
        panel.set_title(title, size="medium")
        panel.set_xlabel(measure)
        if count == len(words) and panel is not axes[0]:
            panel.sharex(axes[0])
    return axes


def label_map(
    labels: Any, *, at: Mapping[str, int] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw one slice of an image of labels. Only the chunks that the slice crosses are read.

    Parameters
    ----------
    labels : xarray.DataArray or array, with two or more axes
        As from ``matrix.unflatten(model.labels_)``, or a saved result's ``labels``. Masked places,
        which hold -1 or NaN, stay blank.
    at : dict, optional
        Where to cut, such as ``{"z": 12}``. An axis that must be cut and is not named is cut in
        the middle. The axes of a plain array are ``dim_0``, ``dim_1`` and so on.
    """
    array = _with_axes(labels)
    if COMPONENT in array.dims:
        raise InputError("These have a value for each component; component_maps draws them.")
    plane = Plane(array, at)
    inside = plane.values >= 0
    numbers = canvas.whole_numbers(plane.values[inside])
    if not numbers.size:
        raise InputError("This slice is wholly masked. Choose another with at.")
    key = Key(dict(zip(*np.unique(numbers, return_counts=True), strict=True)))
    picture = np.zeros((*inside.shape, 4))
    picture[inside, :3], picture[inside, 3] = key.colours[key.entries(numbers)], 1
    ax = canvas.one_axes(ax)
    plane.draw(ax, picture)
    ax.set_title(plane.where, **VERBATIM)
    canvas.legend(ax, key.patches(), key.names, title="label")
    return ax


def component_maps(
    values: Any,
    *,
    which: Iterable[int] | None = None,
    at: Mapping[str, int] | None = None,
    ax: Any = None,
) -> Array:
    """Draw one slice of each component's memberships or scores, a panel each.

    Parameters
    ----------
    values : xarray.DataArray or array
        As from ``matrix.unflatten(model.transform(matrix))``, or a saved result's ``memberships``
        or ``scores``. The components run along ``component``, or else along the last axis.
    which, at, ax
        As in :func:`components`.
    """
    array = _with_axes(values)
    if COMPONENT not in array.dims:
        array = array.rename({array.dims[-1]: COMPONENT})
    indices = canvas.chosen(which, array.sizes[COMPONENT])
    plane = Plane(array.isel({COMPONENT: indices}), at)
    noun = "cluster" if array.name == "memberships" else "component"
    return plane.draw_each(ax, [f"{noun} {index}" for index in indices])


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
    drawn = _plane_dims(dict(zip(axes.dims, axes.shape, strict=True)))
    counts = np.reshape(axes.keep, axes.shape).sum(axis=tuple(map(axes.dims.index, drawn)))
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
    return (numbers, _titled(dim, features.coordinates[dim].attrs)) if _in_order(numbers) else None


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
    # The samples of a model that was traced back lie among other columns.
    rescaled = hasattr(model, "misfits_") and model.n_features_in_ == features.n_kept
    for index in (i for i in indices if rescaled and np.isfinite(model.misfits_[i])):
        samples = unflatten(model.reference_curves_[index], features).ravel()
        lines += ax.plot(x, samples, "o", color=_COLOURS[index % len(_COLOURS)], mfc="none")
        titles = [*titles, f"samples for {index}: {model.misfits_[index]:.1%} off"]
    if values[indices].min() < 0 < values[indices].max():
        ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    if x.dtype.kind == "i":
        canvas.whole_ticks(ax.xaxis)
    ax.set_xlabel(title, **VERBATIM)
    ax.set_ylabel("value")
    canvas.legend(ax, lines, titles)
    return ax


def _images(
    ax: Any, values: Array, titles: list[str], features: Features, shape: Any, at: Any
) -> Array:
    """Fold (k, columns) components into images, and draw one slice of each."""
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
    cuts = fullest_cuts(features) if at is None else at
    if features.dims[0] != "variable" or len(features.dims) < 3 or "variable" in (at or ()):
        return Plane(images, cuts).draw_each(ax, titles)
    # Draw a row of panels for each component, with a column for each variable.
    names, cuts = images["variable"].values, {d: i for d, i in cuts.items() if d != "variable"}
    images = images.stack(panel=(COMPONENT, "variable"), create_index=False)
    images = images.drop_vars("variable", errors="ignore").rename(panel=COMPONENT)
    titles = [f"{title}, {shown(name)}" for title in titles for name in names]
    return Plane(images, cuts).draw_each(ax, titles, len(names))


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


def _draw_words(ax: "Axes", weights: Array, names: Array, count: int, colour: Any) -> None:
    top = np.arange(count)  # Where every column is listed, one order lets panels be compared.
    if count < len(names):
        top = np.argsort(-np.abs(weights), kind="stable")[:count]
        top = top[np.argsort(-weights[top], kind="stable")]
    ax.barh(range(count), weights[top], color=colour)
    ax.set_yticks(range(count), [shown(name) for name in names[top]], **VERBATIM)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_ylim(count - 0.4, -0.6)
    ax.tick_params(labelsize="small")


def _plane_dims(sizes: Mapping[Any, int]) -> list[Any]:
    """Return the two axes that a map shows: the spatial ones by name, or else the last two."""
    dims = [dim for dim, size in sizes.items() if size > 1]
    dims = dims if len(dims) > 1 else list(sizes)
    spatial = [dim for dim in dims if str(dim).lower() in _ACROSS + _UP]
    return spatial if len(spatial) == 2 else dims[-2:]


class Plane:
    """A 2-D slice, in memory: at the indices in `at`, and at the middle of any other extra axis."""

    def __init__(self, array: "xr.DataArray", at: Mapping[str, int] | None) -> None:
        sizes = {dim: size for dim, size in array.sizes.items() if dim != COMPONENT}
        cuts: dict[Any, int] = dict(at or {})
        for dim, place in cuts.items():
            if dim not in sizes:
                raise InputError(f"at names {dim!r}, but the axes are {list(sizes)}.")
            if not isinstance(place, int | np.integer) or not 0 <= place < sizes[dim]:
                raise InputError(f"at[{dim!r}] must be from 0 to {sizes[dim] - 1}, not {place!r}.")
        free = {dim: size for dim, size in sizes.items() if dim not in cuts}
        if len(free) < 2:
            raise InputError(
                f"A map needs two axes, but this has {len(free)} to draw. Fold per-row results "
                "back into their image first, with matrix.unflatten."
            )
        down, across = _plane_dims(free)
        # A scan is stored as (x, y, z), where a picture is (row, column).
        transposed = str(down).lower() in _ACROSS or list(sizes)[:3] == ["x", "y", "z"]
        down, across = (across, down) if transposed else (down, across)
        #: Whether the vertical axis grows upwards, and not downwards as a picture's rows do.
        self.upwards = transposed or (down in array.coords and _in_order(array[down]))
        cuts |= {dim: size // 2 for dim, size in free.items() if dim not in (down, across)}
        array = array.isel(cuts).transpose(..., down, across)
        for dim in (down, across):
            if dim not in array.coords or not _in_order(array[dim]):
                array = array.assign_coords({dim: np.arange(sizes[dim])})
            array = array.isel({dim: slice(None, None, math.ceil(sizes[dim] / MOST_PIXELS))})
        #: ([component,] vertical, horizontal)
        self.values = array.to_numpy()
        self.x, self.y = array[across], array[down]
        self.aspect = np.ptp(_edges(self.y)) / np.ptp(_edges(self.x))
        self.where = ", ".join(_place(array, dim, cuts[dim]) for dim in cuts if sizes[dim] > 1)

    def draw(self, ax: "Axes", values: Array, **scale: Any) -> Any:
        """Draw values or colours on this slice's coordinates, and return the mesh."""
        ax.yaxis.set_inverted(not self.upwards)
        # A strip would be too thin to see at its true shape.
        ax.set_aspect("equal" if 0.2 <= self.aspect <= 5 else "auto")
        for axis, coordinate in ((ax.xaxis, self.x), (ax.yaxis, self.y)):
            axis.set_label_text(_titled(coordinate.name, coordinate.attrs), **VERBATIM)
            if coordinate.dtype.kind in "iu":
                canvas.whole_ticks(axis)
        return ax.pcolormesh(_edges(self.x), _edges(self.y), values, rasterized=True, **scale)

    def draw_each(self, ax: Any, titles: Sequence[str], n_columns: int = 0) -> Array:
        """Draw each component in a panel with its own colour bar, and return the panels."""
        shape = float(np.clip(self.aspect, 0.4, 1.6))
        n_columns = n_columns or canvas.even_columns(len(titles), 4 if shape > 0.7 else 2)
        width = min(9 / n_columns, 4.4 if shape <= 0.7 else 3.4) + 0.2
        axes = canvas.panels(ax, len(titles), n_columns, (width, 0.75 + (width - 0.95) * shape))
        for index, (panel, image, title) in enumerate(zip(axes, self.values, titles, strict=True)):
            finite = image[np.isfinite(image)].astype(float)
            low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
            reach = max(-low, high)
            if min(-low, high) > 0.02 * reach:  # Values of both signs are white at zero.
                mesh = self.draw(panel, image, cmap="RdBu_r", vmin=-reach, vmax=reach)
            else:
                mesh = self.draw(panel, image, cmap="viridis")
            panel.set_facecolor(LIGHT_GREY)  # A masked place is not a zero, which may be white.
            bar = panel.figure.colorbar(mesh, cax=panel.inset_axes((1.04, 0, 0.05, 1)))
            for axes_ in (panel, bar.ax):
                axes_.tick_params(labelsize="small")
            panel.set_title(", ".join(filter(None, [title, self.where])), size="medium", **VERBATIM)
            if index % n_columns:
                panel.set_ylabel("")
        return axes


def _titled(name: object, attributes: Mapping[Any, Any]) -> str:
    """Return an axis's name with its units."""
    return shown(name) + (f" ({shown(attributes['units'])})" if "units" in attributes else "")


def _place(cut: "xr.DataArray", dim: Any, index: int) -> str:
    """Say where an axis was cut: the index, and the coordinate there if the axis has any."""
    if dim not in cut.coords:
        return f"{shown(dim)} = {index}"
    value = cut[dim].to_numpy()
    if value.dtype.kind == "M":
        return f"{shown(dim)}[{index}] = {np.datetime_as_string(value, 'auto')}"
    return f"{shown(dim)}[{index}] = {shown(f'{value:.4g}' if value.dtype.kind == 'f' else value)}"


def _with_axes(values: Any) -> "xr.DataArray":
    """Return any array of numbers as a DataArray, without reading it."""
    import xarray as xr

    if not getattr(values, "shape", None) and not isinstance(values, list):
        raise InputError(f"A map takes an array, not a {type(values).__name__}.")
    if not isinstance(values, xr.DataArray):
        stored = hasattr(values, "chunks") and not isinstance(values, da.Array)
        values = xr.DataArray(da.from_array(values) if stored else values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"A map takes numbers, not {values.dtype}.")
    return xr.DataArray(values.astype(np.int8) if values.dtype == bool else values)


def _in_order(values: Any) -> bool:
    """Whether these are numbers that strictly rise, or strictly fall."""
    if values.dtype.kind not in "iuf":
        return False
    steps = np.diff(np.asarray(values, float))
    return bool((steps > 0).all() or (steps < 0).all())


def _edges(coordinate: "xr.DataArray") -> Array:
    """Return the n + 1 edges of the pixels that have these n centres."""
    centres: Array = coordinate.to_numpy().astype(float)
    if len(centres) == 1:
        return np.linspace(centres[0] - 0.5, centres[0] + 0.5, 2)
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return np.asarray((padded[:-1] + padded[1:]) / 2)
